"""A registered function, and the ways to enqueue it."""

import copy
import traceback
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from pgweir.calls.arguments import batch_item
from pgweir.calls.executor import Executor
from pgweir.calls.values import Duration, known_keywords, text
from pgweir.client import Calls, Transaction
from pgweir.errors import InvalidArgument
from pgweir.jobs.calls import Enqueued, EnqueueOptions, sql_options
from pgweir.jobs.conversion import Conversion
from pgweir.jobs.handles import JobHandle
from pgweir.middleware.context import JobContext
from pgweir.middleware.pipeline import Pipeline, at_least_one

if TYPE_CHECKING:
    from pgweir.jobs.registry import Jobs

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class PreparedJob:
    """A job with its arguments and options, for a group to enqueue later."""

    item: Mapping[str, Any]
    """The job as `weir.enqueue_jobs` takes it."""


class Job(Generic[P, R_co]):
    """A registered function. Calling it runs it here and now, through its middleware."""

    def __init__(
        self,
        jobs: "Jobs",
        pipeline: Pipeline,
        timeout: float | None,
        retries: Callable[[BaseException], bool],
    ) -> None:
        update_wrapper(self, pipeline.function, updated=())
        self._jobs, self.pipeline, self.timeout = jobs, pipeline, timeout
        self.name, self.retries = pipeline.name, retries
        self.conversion = Conversion(pipeline.name, pipeline.function)
        self.enqueue_options: EnqueueOptions = {}
        self._connection: object = None
        self._was_imported = _is_importing()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        result: R_co = self.pipeline.run(self.pipeline.context(self._jobs, args, kwargs))
        return result

    @property
    def declared_options(self) -> dict[str, object]:
        """The options that a worker records, for those who enqueue the job without them."""
        names = ("queue", "priority", "max_attempts", "backoff")
        return {name: self.enqueue_options.get(name) for name in names}

    def options(self, **options: Unpack[EnqueueOptions]) -> Self:
        """A copy that enqueues with these options."""
        known_keywords(options, EnqueueOptions.__annotations__)
        if (attempts := options.get("max_attempts")) is not None:
            at_least_one("max_attempts", attempts)
        job = copy.copy(self)
        job.enqueue_options = self.enqueue_options | options
        return job

    def using(self, connection: object) -> Self:
        """A copy that enqueues in your transaction: a connection, or the `tx` of `weir.run`."""
        job = copy.copy(self)
        job._connection = connection_of(connection)
        return job

    @overload
    def enqueue(
        self: "Job[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobHandle[T]: ...
    @overload
    def enqueue(self: "Job[P, T]", /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[T]: ...
    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[Any]:
        """Queues one run. Raises InvalidJob if an argument would not arrive equal."""
        return self._handle(self._client().enqueue(**self._item(args, kwargs)))

    @overload
    async def enqueue_async(
        self: "Job[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue_async(
        self: "Job[P, T]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobHandle[T]: ...
    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[Any]:
        """`enqueue` for asyncio."""
        weir = self._jobs.async_weir
        client = weir if self._connection is None else weir.using(self._connection)
        return self._handle(await client.enqueue(**self._item(args, kwargs)))

    @overload
    def enqueue_many(
        self: "Job[P, Coroutine[Any, Any, T]]", arguments: Iterable[Mapping[str, Any]]
    ) -> list[JobHandle[T]]: ...
    @overload
    def enqueue_many(
        self: "Job[P, T]", arguments: Iterable[Mapping[str, Any]]
    ) -> list[JobHandle[T]]: ...
    def enqueue_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[JobHandle[Any]]:
        """One job for each mapping of keyword arguments, up to 10,000, in one call."""
        items = [self._item((), kwargs) for kwargs in arguments]
        return [self._handle(enqueued) for enqueued in self._client().enqueue_many(items)]

    @overload
    def handle(self: "Job[P, Coroutine[Any, Any, T]]", job_id: int) -> JobHandle[T]: ...
    @overload
    def handle(self: "Job[P, T]", job_id: int) -> JobHandle[T]: ...
    def handle(self, job_id: int) -> JobHandle[Any]:
        """The handle of a run of this job that was enqueued elsewhere."""
        return self._handle(Enqueued(job_id, created=False))

    def _handle(self, enqueued: Enqueued) -> JobHandle[Any]:
        return JobHandle(enqueued.job_id, enqueued.created, self._jobs, self.conversion, self.name)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> PreparedJob:
        """This job with its arguments, as the `then` or `on_failure` of a group."""
        item = self._item(args, kwargs)
        call = {name: item.pop(name) for name in ("job", "args")}
        return PreparedJob(call | batch_item(sql_options(item)))

    def periodic(
        self,
        cron: str,
        args: Mapping[str, Any] | None = None,
        *,
        time_zone: str = "UTC",
        name: str | None = None,
        max_delay: Duration | None = None,
    ) -> None:
        """Has workers enqueue this job, with its options, once at each tick of a cron expression.

        Call it where the jobs are declared. `name` tells a job's schedules apart, and defaults to
        the job's. A tick that is more than `max_delay` late is skipped.
        """
        if self._was_imported and not _is_importing():
            raise InvalidArgument(
                "a worker learns of `periodic` only by importing your jobs, so this call would do "
                "nothing; at run time, use `set_periodic`"
            )
        name = self.name if name is None else name
        if name in self._jobs.schedules:
            raise InvalidArgument(f"there is already a schedule named {name!r}; pass another name")
        job: Job[..., Any] = self
        texts = {"name": name, "cron": cron, "time_zone": time_zone}
        schedule = {key: text(key, value) for key, value in texts.items()}
        later = {"job": job.prepare(**args or {}).item, "max_delay": max_delay}
        self._jobs.schedules[name] = schedule | later

    def set_periodic(
        self,
        name: str,
        cron: str,
        args: Mapping[str, Any] | None = None,
        *,
        time_zone: str = "UTC",
        max_delay: Duration | None = None,
    ) -> datetime | None:
        """A client's `set_periodic_job` for this job, with its options. It checks `args`."""
        item = self._item((), args or {})
        return self._client().set_periodic_job(
            name, cron=cron, time_zone=time_zone, max_delay=max_delay, **item
        )

    def context(self, args: str, notes: str | None = None) -> JobContext:
        """The context for a run with this JSON text. Raises InvalidJob if it does not fit."""
        return self.pipeline.context(self._jobs, (), self.conversion.decode(args, notes))

    def _client(self) -> Calls[Executor]:
        weir = self._jobs.weir
        return weir if self._connection is None else weir.using(self._connection)

    def _item(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        by_name = self.pipeline.by_name(args, kwargs)
        plain, notes = self.conversion.encode(by_name)
        limit_key = self.pipeline.limit_key(self.pipeline.context(self._jobs, (), by_name))
        item = {"job": self.name, "args": plain, "limit_key": limit_key, **self.enqueue_options}
        return item | {"arg_notes": notes} if notes else item


def connection_of(given: object) -> object:
    """What a client's `using` takes, given that or the `tx` of `weir.run`."""
    return given.connection if isinstance(given, Transaction) else given


def _is_importing() -> bool:
    return any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        for frame, _ in traceback.walk_stack(None)
    )
