import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from pgweir.errors import WeirError
from pgweir.middleware import pipeline
from pgweir.middleware.alarm import Deadline, Interrupt, interrupt_at
from pgweir.middleware.context import JobContext
from pgweir.middleware.pipeline import AsyncCallNext, CallNext, Middleware

_CANCELLATION_HEAD_START_SECONDS = 0.1


class JobTimeout(WeirError, TimeoutError):
    """The function ran past its Timeout, or past the worker's."""

    code = "job_timeout"


class TimeoutNotEnforceable(WeirError):
    """Timeout was put around a plain function outside the main thread, which no signal reaches."""

    code = "timeout_not_enforceable"


class Timeout(Middleware):
    """Stops the function with JobTimeout after `seconds`, and cancels its running query.

    Of nested timeouts, the earliest wins. In the worker, a function that cannot be interrupted is
    killed with its process.
    """

    def __init__(self, seconds: float | timedelta) -> None:
        self._seconds = pipeline.seconds("seconds", seconds)

    def handle(self, job: JobContext, call_next: CallNext) -> Any:
        if not _in_main_thread():
            raise TimeoutNotEnforceable(
                f"job {job.name}: Timeout can stop a plain function only in the main thread"
            )
        with self._watched(job):
            return run_within(self._seconds, job, call_next)

    async def handle_async(self, job: JobContext, call_next: AsyncCallNext) -> Any:
        # A task that never awaits cannot be cancelled, so a signal follows the cancellation.
        at = time.monotonic() + self._seconds + _CANCELLATION_HEAD_START_SECONDS
        deadline = Deadline(at, asyncio.current_task())
        signalled = interrupt_at(deadline) if _in_main_thread() else nullcontext()
        with self._watched(job), _as_timeout(self._seconds, job, deadline), signalled:
            return await await_within(self._seconds, job, call_next)

    def _watched(self, job: JobContext) -> AbstractContextManager[None]:
        if job.supervisor:
            return job.supervisor.killing_after(job.job_id, self._seconds)
        return nullcontext()


def run_within(seconds: float, job: JobContext, call: CallNext) -> Any:
    """Returns `call()`, or interrupts it with JobTimeout. For the main thread only."""
    deadline = Deadline(ends := time.monotonic() + seconds)
    with _as_timeout(seconds, job, deadline), interrupt_at(deadline):
        result = call()
    if time.monotonic() > ends:  # the function caught the interrupt and went on
        raise timed_out(job.name, seconds)
    return result


async def await_within(seconds: float, job: JobContext, call: AsyncCallNext) -> Any:
    """Returns `await call()`, or cancels it and raises JobTimeout."""
    ends = time.monotonic() + seconds
    try:
        async with asyncio.timeout(seconds) as timeout:
            result = await call()
    except TimeoutError as error:
        if timeout.expired():
            raise timed_out(job.name, seconds) from error
        raise
    if time.monotonic() > ends:  # the function ignored the cancellation, or never awaited
        raise timed_out(job.name, seconds)
    return result


def timed_out(job: str, seconds: float) -> JobTimeout:
    """The error for a job that ran too long. It is returned, and not raised."""
    return JobTimeout(f"job {job} timed out after {seconds:g} seconds")


@contextmanager
def _as_timeout(seconds: float, job: JobContext, deadline: Deadline) -> Iterator[None]:
    try:
        yield
    except Interrupt as interrupt:
        if interrupt.deadline is not deadline:
            raise  # it belongs to an outer timeout, which will report it
        raise timed_out(job.name, seconds).with_traceback(interrupt.__traceback__) from None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
