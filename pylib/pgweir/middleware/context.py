"""What middleware knows about one run of a job, and how it turns a job away."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from pgweir.calls.values import aware, document, unfit
from pgweir.client import AsyncWeir, Weir
from pgweir.errors import InvalidArgument, Refused

_LARGEST_PROGRESS_BYTES = 16 * 1024


class Clients(Protocol):
    """Where middleware finds its database: in practice, the `Jobs` that it runs under."""

    weir: Weir
    async_weir: AsyncWeir


class Supervisor(Protocol):
    """The worker's process that can renew and kill, however stuck the job's own process is."""

    claim_seconds: float

    def renewing(
        self, job_id: int, key: str, token: int, ttl: float, since: float
    ) -> AbstractContextManager[None]:
        """Renews a lease during the block. `since` is when it was asked for (monotonic clock)."""

    def killing_after(self, job_id: int, seconds: float) -> AbstractContextManager[None]:
        """Kills the job's process if the block outlasts `seconds` and will not stop."""

    def progress(self, job_id: int, value: Any, /) -> None:
        """Stores plain JSON as the job's progress, soon, and without making the job wait."""


class Defer(Refused):
    """Raise this in a job or its middleware to run it again later, without spending an attempt."""

    code = "deferred"

    @classmethod
    def until(cls, instant: datetime, reason: str = "deferred") -> "Defer":
        """The exception to raise so that the job runs again at `instant`, an aware datetime."""
        return cls(reason, {"retry_at": aware(instant).isoformat()})


@dataclass(frozen=True)
class Limit:
    """A limit that a job may have to wait for."""

    kind: str
    """"rate", "lease" or "breaker"."""
    key: str
    """The key of that rate limit, lease or breaker."""
    figures: Mapping[str, Any]
    """What the queue needs to tell when there is room, such as `{"slots": 3}`."""

    @property
    def waits_for(self) -> dict[str, Any]:
        """The limit as `weir.finish_jobs` wants it described."""
        return {self.kind: self.key, **self.figures}

    @property
    def limit_key(self) -> str:
        """What the jobs that wait for this limit share. One too long for a key is hashed."""
        text = f"{self.kind}:{self.key}"
        return text if len(text) <= 250 else hashlib.sha256(text.encode()).hexdigest()


@dataclass(eq=False, slots=True)
class JobContext:
    """One run of a job, as its middleware sees it."""

    name: str
    """The job's name, or for a wrapped function, the name that `wrap` gave it."""
    args: Mapping[str, Any]
    """Every argument by name, defaults included. For reading: changes do not reach the function."""
    clients: Clients = field(repr=False)
    """The source of `weir` and `async_weir`."""
    call: tuple[tuple[Any, ...], Mapping[str, Any]] = field(repr=False)
    """The positional and keyword arguments, as the function will get them."""
    job_id: int = 0
    """The job's id in the queue, or 0 for a call outside the queue."""
    attempt: int = 1
    """Which attempt this is, counting from 1."""
    recovered: bool = False
    """An earlier claim on this job lapsed, so it may have run in part."""
    group_id: int | None = field(default=None, kw_only=True)
    """The group that the job is a member of, or whose `then` or `on_failure` it is."""
    supervisor: Supervisor | None = field(default=None, repr=False)
    """The worker's main process, or None for a call outside a worker."""
    started: bool = False
    """Whether the function itself has been called."""
    skip_reason: str | None = None
    """What `skip` was given."""
    waiting: tuple[Refused, Limit, bool] | None = None
    """What `wait_for` was given."""

    @property
    def weir(self) -> Weir:
        """A client of the jobs' database, for `handle`."""
        return self.clients.weir

    @property
    def async_weir(self) -> AsyncWeir:
        """A client of the jobs' database, for `handle_async`."""
        return self.clients.async_weir

    def skip(self, reason: str) -> None:
        """Records why the job is skipped. Then return from `handle` without `call_next`."""
        self.skip_reason = reason

    def report_progress(self, value: object) -> None:
        """Stores up to 16 KiB of JSON as the job's `progress`, if it came from the queue."""
        written = document(value, "progress") or "null"
        if len(written.encode()) > _LARGEST_PROGRESS_BYTES:
            raise unfit("progress", f"has more than {_LARGEST_PROGRESS_BYTES} bytes")
        if self.supervisor:
            self.supervisor.progress(self.job_id, json.loads(written))

    def wait_for(self, limit: Limit | None, refusal: Refused, spend_attempt: bool = False) -> None:
        """If this refusal reaches the worker, the job and its like wait for the limit.

        It spends no attempt, unless `spend_attempt` is set. The others never do.
        """
        if limit and refusal.retry_at:
            self.waiting = (refusal, limit, spend_attempt)


_running_job: ContextVar[JobContext | None] = ContextVar("_running_job", default=None)
_running_in_process: set[JobContext] = set()


@contextmanager
def running(job: JobContext) -> Iterator[None]:
    """Makes this the current job during the block."""
    token = _running_job.set(job)
    _running_in_process.add(job)
    try:
        yield
    finally:
        _running_in_process.discard(job)
        _running_job.reset(token)


def current_job() -> JobContext | None:
    """The queued job that this code runs in, with its id and attempt; None outside of one."""
    return _running_job.get()


def report_progress(value: object) -> None:
    """Stores up to 16 KiB of JSON as the running job's `progress`. Outside a job, does nothing.

    It does not wait for the database, so call it as often as you like, from `async def` too.
    Raises InvalidArgument in a thread that a job started without its context.
    """
    if job := _running_job.get():
        job.report_progress(value)
    elif _running_in_process:
        raise InvalidArgument(
            "report_progress cannot tell which job this thread works for: "
            "get current_job() in the job itself, and call its report_progress in the thread"
        )
