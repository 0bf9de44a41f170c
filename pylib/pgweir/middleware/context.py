"""What middleware knows about one run of a job, and how it turns a job away."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from pgweir.client import AsyncWeir, Weir
from pgweir.db.values import aware
from pgweir.errors import Refused


class Clients(Protocol):
    weir: Weir
    async_weir: AsyncWeir


class Supervisor(Protocol):
    """The worker's process that can renew and kill, however stuck the job's own process is."""

    claim_seconds: float

    def renewing(
        self, job_id: int, key: str, token: int, ttl: float, since: float
    ) -> AbstractContextManager[None]: ...
    def killing_after(self, job_id: int, seconds: float) -> AbstractContextManager[None]: ...


class Defer(Refused):
    """Raise this in a job or its middleware to run it again later, without spending an attempt."""

    code = "deferred"

    @classmethod
    def until(cls, instant: datetime, reason: str = "deferred") -> "Defer":
        return cls(reason, {"retry_at": aware(instant).isoformat()})


@dataclass(frozen=True)
class Limit:
    """A limit that a job may have to wait for, as `weir.finish_jobs` wants it described."""

    kind: str
    key: str
    figures: Mapping[str, Any]

    @property
    def waits_for(self) -> dict[str, Any]:
        return {self.kind: self.key, **self.figures}

    @property
    def limit_key(self) -> str:
        text = f"{self.kind}:{self.key}"
        return text if len(text) <= 250 else hashlib.sha256(text.encode()).hexdigest()


@dataclass(eq=False, slots=True)
class JobContext:
    name: str
    args: Mapping[str, Any]
    """Every argument by name, defaults included. For reading: changes do not reach the function."""
    clients: Clients = field(repr=False)
    call: tuple[tuple[Any, ...], Mapping[str, Any]] = field(repr=False)
    job_id: int = 0
    """0 outside the queue."""
    attempt: int = 1
    recovered: bool = False
    """An earlier claim on this job lapsed, so it may have run in part."""
    supervisor: Supervisor | None = field(default=None, repr=False)
    started: bool = False
    """Whether the function itself has been called."""
    skip_reason: str | None = None
    waiting: tuple[Refused, Limit] | None = None

    @property
    def weir(self) -> Weir:
        return self.clients.weir

    @property
    def async_weir(self) -> AsyncWeir:
        return self.clients.async_weir

    def skip(self, reason: str) -> None:
        """Says why. Return from `handle` without calling `call_next` to skip the job."""
        self.skip_reason = reason

    def wait_for(self, limit: Limit | None, refusal: Refused) -> None:
        """If this refusal reaches the worker, the job waits for the limit and spends no attempt."""
        if limit and refusal.retry_at:
            self.waiting = (refusal, limit)
