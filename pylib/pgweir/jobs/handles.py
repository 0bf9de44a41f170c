"""What `enqueue` returns for a registered job: its id, and the way to its result."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Generic, TypeVar

from pgweir.errors import InvalidArgument, WeirError
from pgweir.jobs.calls import Enqueued
from pgweir.jobs.conversion import Conversion
from pgweir.jobs.records import JobRecord
from pgweir.middleware.context import Clients
from pgweir.middleware.pipeline import InvalidJob

T = TypeVar("T", covariant=True)


class JobNotCompleted(WeirError):
    """The job was buried, skipped or cancelled. `details` has its `job_id` and `status`."""

    code = "job_not_completed"


class JobLost(WeirError):
    """What a burial is logged with if the job raised nothing: its process or its worker died."""

    code = "job_lost"


@dataclass(frozen=True, slots=True)
class JobHandle(Enqueued, Generic[T]):
    """A job in the queue. If it was enqueued in your transaction, commit before you use this."""

    _clients: Clients = field(repr=False, compare=False)
    _conversion: Conversion = field(repr=False, compare=False)
    _name: str = field(repr=False, compare=False)

    def read(self) -> JobRecord:
        """The job as it stands now, with its status and progress."""
        return self._clients.weir.get_job(self.job_id)

    async def read_async(self) -> JobRecord:
        """`read` for asyncio."""
        return await self._clients.async_weir.get_job(self.job_id)

    def result(self, timeout: float | timedelta | None = None) -> T:
        """Waits for the job to end, and returns what its function returned.

        Raises JobNotCompleted if it ended in another way, and TimeoutError after `timeout`
        seconds, which leaves the job as it is. Raises InvalidJob if its result could not be stored,
        and InvalidArgument if the id is another job's.
        """
        return self._result_of(self._clients.weir.wait_for_job(self.job_id, timeout))

    async def result_async(self, timeout: float | timedelta | None = None) -> T:
        """`result` for asyncio."""
        return self._result_of(await self._clients.async_weir.wait_for_job(self.job_id, timeout))

    def cancel(self) -> None:
        """Cancels the job, and has its worker stop it. Raises InvalidArgument if it is too late."""
        self._clients.weir.cancel_job(self.job_id)

    async def cancel_async(self) -> None:
        """`cancel` for asyncio."""
        await self._clients.async_weir.cancel_job(self.job_id)

    def _result_of(self, job: JobRecord) -> T:
        title = f"job {job.job_id} ({job.job})"
        if job.job != self._name:
            raise InvalidArgument(f"the id {job.job_id} belongs to {job.job}, not to {self._name}")
        if job.status != "completed":
            cause = job.last_error if job.status == "buried" else job.reason
            raise JobNotCompleted(
                f"{title} was {job.status}"
                + (f": {cause}" if cause and cause != job.status else ""),
                {"job_id": job.job_id, "status": job.status},
            )
        if job.reason:
            raise InvalidJob(f"{title} completed, but {job.reason}")
        try:
            result: T = self._conversion.result.decode(job.result)
        except ValueError as error:
            problem = f"completed, but stored no result that fits its annotation: {error}"
            raise InvalidJob(f"{title} {problem}") from None
        return result
