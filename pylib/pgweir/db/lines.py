"""The bookkeeping of calls that wait for the same lock. It does no I/O; see `db.gathering`.

A line exists while one statement is in flight for it. Calls that arrive meanwhile wait in it, and
then go as one batch. Rate hits on different keys also share the lane: a line whose batches wait for
no lock, and which hands a key that is locked over to its own line.
"""

import asyncio
import concurrent.futures
import copy
import math
import time
from collections import deque
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from pgweir.db.batches import as_batch, can_batch
from pgweir.db.call import Call, Line, Rows
from pgweir.errors import LockTimeout, OutcomeUnknown, Unavailable, WeirError, sqlstate_of

MAX_BATCH = 100
MAX_WAITING = 10_000
_LANE: Line = ("lane",)
_MAX_LONE_HITS = 2
_TIMEOUT_STEPS = 10


@dataclass(slots=True, eq=False)
class Waiter:
    """A call that waits in a line. Its future is done once it is answered, or its caller left."""

    call: Call[Any]
    future: asyncio.Future[Rows] | concurrent.futures.Future[Rows]
    arrived_at: float = field(default_factory=time.monotonic)
    context: Context = field(default_factory=copy_context)
    max_batch: int = MAX_BATCH
    """Halved whenever its batch fails, until the call that is at fault goes alone."""


@dataclass(slots=True)
class Turn:
    """The one statement that is in flight for a line, and those who wait for its answer."""

    line: Line
    waiters: list[Waiter]
    call: Call[Any]
    is_batch: bool
    answers: list[tuple[Waiter, Rows]] = field(default_factory=list)

    def deliver(self) -> None:
        """Wakes the callers that `Lines.finish` found an answer for."""
        for waiter, rows in self.answers:
            if not waiter.future.done():
                waiter.future.set_result(rows)


class Lines:
    """The lines of one executor, in one process or event loop. It is not thread-safe."""

    def __init__(self, lock_timeout_ms: int) -> None:
        self._lock_timeout_ms = lock_timeout_ms
        self._waiting: dict[Line, deque[Waiter]] = {}
        self._rate_lines = 0

    def start_alone(self, line: Line) -> bool:
        """Opens the line if its call may go at once, as itself. `next_turn` must then follow."""
        if line in self._waiting:
            return False
        if line[0] == "rate" and (self._rate_lines >= _MAX_LONE_HITS or _LANE in self._waiting):
            return False
        self._open(line)
        return True

    def join(self, line: Line, waiter: Waiter) -> list[Line]:
        """Adds a call that may not start alone. Returns the lines that now need `next_turn`."""
        if line not in self._waiting:
            line = _LANE
        opened = self._open(line)
        if len(self._waiting[line]) >= MAX_WAITING:
            self._waiting[line] = deque(w for w in self._waiting[line] if not w.future.done())
        if len(self._waiting[line]) >= MAX_WAITING:
            raise Unavailable(
                f"{MAX_WAITING:,} calls are already waiting for their turn, so this one was not "
                "sent; make fewer at a time",
                {"code": "too_many_waiting", "max_waiting": MAX_WAITING},
            )
        self._waiting[line].append(waiter)
        return opened

    def next_turn(self, line: Line) -> Turn | None:
        """What to send next, now that nothing is in flight. With nothing left, the line closes."""
        waiters = _take(self._waiting[line])
        if not waiters:
            del self._waiting[line]
            self._rate_lines -= line[0] == "rate"
            return None
        is_batch = len(waiters) > 1 or line == _LANE
        first = waiters[0]
        made = as_batch([w.call for w in waiters], line == _LANE) if is_batch else first.call
        if (left_ms := self._timeout_left_ms(first)) < self._lock_timeout_ms:
            made = replace(made, lock_timeout_ms=left_ms)
        return Turn(line, waiters, made, is_batch)

    def finish(self, turn: Turn, outcome: Rows | BaseException) -> list[Line]:
        """Notes each call's answer, fails it, or puts it back. Returns the lines that it opened."""
        if isinstance(outcome, BaseException):
            return self._recover(turn, outcome)
        skipped = []
        answers = [[row] if row else [] for row in outcome] if turn.is_batch else [outcome]
        for waiter, rows in zip(turn.waiters, answers, strict=True):
            if not rows and turn.line == _LANE:
                skipped.append(waiter)
            else:
                turn.answers.append((waiter, rows))
        return self._leave_lane(skipped) if skipped else []

    def _recover(self, turn: Turn, error: BaseException) -> list[Line]:
        waiters, waiting = turn.waiters, self._waiting[turn.line]
        again: list[Waiter] = []
        if isinstance(error, Unavailable):
            _fail([*waiters, *waiting], error)  # In turns, each would wait for the pool anew.
        elif isinstance(error, OutcomeUnknown):
            # A statement that is repeatable as a whole has had its attempts already.
            again = [] if turn.call.repeatable else [w for w in waiters if w.call.repeatable]
        elif turn.line == _LANE and _wrote_nothing(error):
            return self._leave_lane(waiters)
        elif isinstance(error, LockTimeout):
            again = waiters[1:]
            _fail([w for w in (*again, *waiting) if self._is_overdue(w)], error)
        elif turn.is_batch and _wrote_nothing(error):
            again = waiters
            for waiter in again:
                waiter.max_batch = len(again) // 2
        _fail([waiter for waiter in waiters if waiter not in again], error)
        waiting.extendleft(reversed(again))
        return []

    def _leave_lane(self, waiters: list[Waiter]) -> list[Line]:
        """Moves these hits to their keys' own lines, and later hits on those keys behind them."""
        leaving = {waiter.call.line for waiter in waiters}
        everyone, self._waiting[_LANE] = [*waiters, *self._waiting[_LANE]], deque()
        opened = []
        for waiter in everyone:
            own = waiter.call.line
            line = own if own and own in leaving else _LANE
            opened += self._open(line)
            self._waiting[line].append(waiter)
        return opened

    def _open(self, line: Line) -> list[Line]:
        if line in self._waiting:
            return []
        self._waiting[line] = deque()
        self._rate_lines += line[0] == "rate"
        return [line]

    def _is_overdue(self, waiter: Waiter) -> bool:
        return 0 < self._lock_timeout_ms <= _waited_ms(waiter)

    def _timeout_left_ms(self, waiter: Waiter) -> int:
        # Each value makes another statement to prepare, so it goes down in a few steps.
        step = math.ceil(self._lock_timeout_ms / _TIMEOUT_STEPS) or 1
        return max(self._lock_timeout_ms - int(_waited_ms(waiter) // step) * step, step)


def _waited_ms(waiter: Waiter) -> float:
    return (time.monotonic() - waiter.arrived_at) * 1000


def _take(waiting: deque[Waiter]) -> list[Waiter]:
    """Removes the first calls that can go as one statement, and drops those whose callers left."""
    taken: list[Waiter] = []
    room = MAX_BATCH
    while waiting and len(taken) < room:
        waiter = waiting[0]
        if not waiter.future.done():
            if not taken:
                room = waiter.max_batch if can_batch(waiter.call) else 1
            elif not can_batch(waiter.call):
                break
            taken.append(waiter)
        waiting.popleft()
    return taken


def _wrote_nothing(error: BaseException) -> bool:
    return isinstance(error, WeirError) or sqlstate_of(error) is not None


def _fail(waiters: list[Waiter], error: BaseException) -> None:
    for waiter in waiters:
        if not waiter.future.done():
            waiter.future.set_exception(_own_copy(error) if len(waiters) > 1 else error)


def _own_copy(error: BaseException) -> BaseException:
    """Callers that raised one object would add to each other's tracebacks."""
    if not isinstance(error, WeirError):
        return error
    own = copy.copy(error)
    own.__cause__ = error.__cause__
    return own
