"""A call that waits in a line, and what its caller is told when time runs out."""

import copy
import sys
import time
from collections.abc import Callable, Collection
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

from pgweir.calls.call import Call, Rows
from pgweir.errors import LockTimeout, OutcomeUnknown, Unavailable, WeirError, after_lost_attempt


@dataclass(slots=True, eq=False)
class Waiter:
    """A call, from its arrival until it is answered or its caller leaves."""

    call: Call[Any]
    arrived_at: float = field(default_factory=time.monotonic)
    context: Context = field(default_factory=copy_context)
    deadline: float = 0
    gives_up_lock_at: float = 0
    max_batch: int = sys.maxsize
    """Halved whenever its batch fails, until the call that is at fault goes as itself."""
    met_lock: bool = False
    lost: OutcomeUnknown | None = None
    """What ended an earlier attempt, which may have been committed."""
    is_done: bool = False
    outcome: Rows | BaseException = ()
    wake: Callable[[], object] | None = None

    def answer(self, outcome: Rows | BaseException) -> None:
        """Gives the caller its rows or its error, unless it has had one or has left."""
        if not self.is_done:
            self.outcome, self.is_done = outcome, True
            if self.wake:
                self.wake()

    def result(self) -> Rows:
        """Returns the rows, or raises the error."""
        if isinstance(self.outcome, BaseException):
            raise after_lost_attempt(self.lost, self.outcome)
        return self.outcome

    def expire(self, now: float, is_behind_lock: bool) -> bool:
        """Fails a call that is in a line if its time is up. Returns whether it is done."""
        if (is_behind_lock or self.met_lock) and now >= min(self.gives_up_lock_at, self.deadline):
            self.answer(LockTimeout.of_call())
        elif now >= self.deadline:
            message = "the calls before this one took all its time, so it was not sent"
            self.answer(Unavailable(message, {"pool_is_full": True}))
        return self.is_done

    def expire_in_flight(self, now: float) -> None:
        """The same for a call in a statement, whose other calls may have more time."""
        if now > self.deadline + 0.2:  # The statement's own timeout knows more, so it goes first.
            message = "the server did not answer in time, so the outcome is unknown"
            self.answer(OutcomeUnknown(message, {"timed_out": True}))


def fail(waiters: Collection[Waiter], error: BaseException) -> None:
    """Answers each with the error. Callers that raised one object would mix their tracebacks."""
    for waiter in waiters:
        own = error
        if isinstance(error, WeirError) and len(waiters) > 1:
            own = copy.copy(error)
            own.__cause__ = error.__cause__
        waiter.answer(own)
