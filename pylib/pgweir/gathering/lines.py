"""Which waiting calls go in which statement. This does no I/O, and is not thread-safe.

A *line* is a queue of calls with one statement in flight at a time. Calls on free keys wait in a
shared line, whose statements wait for no lock. A call that is skipped there moves to the line of
the key that was locked, whose statements wait for that key alone.

Calls other than rate hits take the server several times as long as the client, so they have two
shared lines.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import cycle
from operator import attrgetter

from pgweir.calls.batches import OF_ANY_CALLS, Skipped, answer_to, as_batch
from pgweir.calls.call import Call, LockKey, Rows
from pgweir.errors import LockTimeout, OutcomeUnknown, Unavailable, WeirError, sqlstate_of
from pgweir.gathering.waiters import Waiter, fail

MAX_BATCH = 100
MAX_WAITING = 10_000
TICK_SECONDS = 0.1
_MAX_ALONE = 2
_SHARED = ("shared", "also shared")
_OWN_BAD_LUCK = {"pool_is_full", "timed_out"}  # Other calls may have more time.
_DEADLINE = attrgetter("deadline")
# How long one statement waits for a lock. It is sent again for as long as its callers have time,
# so one that stays unanswered much longer is not waiting for a lock, and need not hold up its line.
_WAIT_IF_FREE, _WAIT_IF_LOCKED, _WAIT_IF_CROWDED, _SILENCE_SECONDS = 0.1, 1.0, 0.005, 1.0


@dataclass(slots=True, eq=False)
class Line:
    """The calls that wait for one key, or a shared line of one batch function."""

    key: LockKey
    waiting: deque[Waiter] = field(default_factory=deque)
    is_locked: bool = False
    """Whether another transaction was found to hold the key."""


@dataclass(slots=True, eq=False)
class Statement:
    """What is in flight for a line, and those who wait for its answer."""

    line: Line
    waiters: list[Waiter]
    call: Call[object]
    waits_long: bool
    silent_at: float
    """When its line goes on without it; 0 once that has happened."""


class Lines:
    """The lines of one executor, in one process or event loop. Timeouts are in seconds.

    At most `max_long_waits` statements wait for locked keys, so that other keys find a connection.
    One more may wait for a key that is no owner, lest locked owners hold up a shared rate.
    """

    def __init__(self, lock_timeout: float, timeout: float, max_long_waits: int) -> None:
        self._lock_timeout, self._timeout, self._turns = lock_timeout, timeout, cycle(_SHARED)
        self._spare_long_waits = max_long_waits
        self._lines: dict[LockKey, Line] = {}
        self._ready: deque[Line] = deque()  # with nothing in flight
        self._crowded_out: deque[Line] = deque()  # the same, but there is no long wait to spare
        self._in_flight: set[Statement] = set()
        self._counts: dict[LockKey, int] = {}  # of the calls that have this as their first key
        self._shared_by: dict[LockKey, str] = {}  # the shared line that those calls take, in order
        self._ticks_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._lines or self._in_flight)

    def add(self, waiter: Waiter) -> Statement | None:
        """Takes in a call. If it need not wait, returns the statement for its caller to send."""
        call, key = waiter.call, waiter.call.keys[0]
        waiter.deadline = waiter.arrived_at + (call.timeout or self._timeout)
        waiter.gives_up_lock_at = waiter.arrived_at + (call.lock_timeout or self._lock_timeout)
        self._counts[key] = self._counts.get(key, 0) + 1
        if not self._lines or self._may_go_alone(call):
            line = self._lines[key] = Line(key)
            return self._statement(line, [waiter])
        if self._counts[key] > MAX_WAITING and call.may_be_shed:
            raise Unavailable(
                f"{MAX_WAITING:,} calls are already waiting for their turn, so this one was not "
                "sent; make fewer at a time",
                {"code": "too_many_waiting", "max_waiting": MAX_WAITING},
            )
        self._place(waiter)
        return None

    def remove(self, waiter: Waiter) -> None:
        """Notes that the caller has left, answered or not. Its call will not be sent again."""
        waiter.is_done, key = True, waiter.call.keys[0]
        if others := self._counts.pop(key, 1) - 1:
            self._counts[key] = others
        else:
            self._shared_by.pop(key, None)

    def _may_go_alone(self, call: Call[object]) -> bool:
        if not self._lines.keys().isdisjoint(call.keys):
            return False
        return not call.batch or (
            not any((kind, call.batch) in self._lines for kind in _SHARED)
            and sum(not statement.waits_long for statement in self._in_flight) < _MAX_ALONE
        )

    def _place(self, waiter: Waiter) -> None:
        call = waiter.call
        line = None
        for key in call.keys:
            if key in self._lines and not (line and line.is_locked):
                line = self._lines[key]
        line = line or self._line(self._shared_line(call) if call.batch else call.keys[0])
        line.waiting.append(waiter)

    def _shared_line(self, call: Call[object]) -> LockKey:
        if call.batch != OF_ANY_CALLS:
            return _SHARED[0], call.batch
        if (key := call.keys[0]) not in self._shared_by:
            self._shared_by[key] = next(self._turns)
        return self._shared_by[key], call.batch

    def _line(self, key: LockKey) -> Line:
        if key not in self._lines:
            self._lines[key] = Line(key)
            self._ready.append(self._lines[key])
        return self._lines[key]

    def next_statements(self) -> list[Statement]:
        """What to send now. A line with nothing left in it closes."""
        statements = []
        while (may_wait := self._spare_long_waits > 0 and self._crowded_out) or self._ready:
            line = (self._crowded_out if may_wait else self._ready).popleft()
            spare = self._spare_long_waits + (line.key[0] != "owner")
            if line.is_locked and line.waiting and spare <= 0:
                self._crowded_out.append(line)
            elif waiters := _take(line.waiting):
                statements.append(self._statement(line, waiters))
            else:
                del self._lines[line.key]
        return statements

    def _statement(self, line: Line, waiters: list[Waiter]) -> Statement:
        first, now, is_shared = waiters[0], time.monotonic(), line.key[0] in _SHARED
        call = first.call
        wait = _WAIT_IF_LOCKED if line.is_locked else _WAIT_IF_FREE
        # As itself, a call with several keys could not tell which of them is locked.
        must_tell = call.batch and call.keys[1:] and (first.met_lock or line.is_locked)
        if is_shared or len(waiters) > 1 or (must_tell and first.max_batch):
            call = as_batch([waiter.call for waiter in waiters], None if is_shared else line.key)
        elif first.met_lock and not line.is_locked:
            wait = _WAIT_IF_CROWDED
        call.lock_timeout = max(min(wait, first.gives_up_lock_at - now), 0.001)
        call.timeout = max(max(map(_DEADLINE, waiters)) - now, 0.001)
        statement = Statement(line, waiters, call, line.is_locked, now + wait + _SILENCE_SECONDS)
        self._spare_long_waits -= statement.waits_long
        self._in_flight.add(statement)
        return statement

    def finish(self, statement: Statement, outcome: Rows | BaseException) -> None:
        """Answers each call of the statement, fails it, or puts it back in a line."""
        self._in_flight.remove(statement)
        self._release(statement)
        if isinstance(outcome, BaseException):
            self._recover(statement, outcome)
            return
        statement.line.is_locked = False
        if statement.call is statement.waiters[0].call:
            statement.waiters[0].answer(outcome)
            return
        skipped = []
        for waiter, row in zip(statement.waiters, outcome, strict=True):
            if isinstance(answer := answer_to(waiter.call, row), Skipped):
                skipped.append((waiter, answer.key))
            else:
                waiter.answer(answer)
        self._move_to_locked_keys(statement.line, skipped)

    def _release(self, statement: Statement) -> None:
        if statement.silent_at:
            statement.silent_at = 0
            self._spare_long_waits += statement.waits_long
            self._ready.append(statement.line)

    def _move_to_locked_keys(self, line: Line, skipped: list[tuple[Waiter, LockKey]]) -> None:
        """Moves these calls to their keys' lines, and later calls on those keys behind them."""
        for waiter, key in reversed(skipped):
            waiter.met_lock = self._line(key).is_locked = True
            self._line(key).waiting.appendleft(waiter)
        if keys := {key for _, key in skipped} - {line.key}:
            later, line.waiting = line.waiting, deque()
            for waiter in later:
                locked = keys.intersection(waiter.call.keys)
                (self._line(min(locked)) if locked else line).waiting.append(waiter)

    def _recover(self, statement: Statement, error: BaseException) -> None:
        line, waiters = statement.line, statement.waiters
        is_batch = statement.call is not waiters[0].call
        again: list[Waiter] = []
        if isinstance(error, LockTimeout):
            self._after_lock_timeout(statement, error, is_batch)
            return
        if isinstance(error, Unavailable) and not error.details.keys() & _OWN_BAD_LUCK:
            fail(line.waiting, error)  # In turns, each would wait to hear the same.
        elif isinstance(error, OutcomeUnknown):
            again = [waiter for waiter in waiters if waiter.call.repeatable and not waiter.lost]
            for waiter in again:
                waiter.lost = error
        elif is_batch:
            again = waiters if _is_one_calls_fault(error) else []
            for waiter in again:
                waiter.max_batch = len(again) // 2
        fail([waiter for waiter in waiters if waiter not in again], error)
        for waiter in reversed(again):
            key = line.key if waiter.max_batch else waiter.call.keys[0]
            self._line(key).waiting.appendleft(waiter)

    def _after_lock_timeout(self, statement: Statement, error: LockTimeout, is_batch: bool) -> None:
        line, first, now = statement.line, statement.waiters[0], time.monotonic()
        fail([waiter for waiter in statement.waiters if now >= waiter.gives_up_lock_at], error)
        if line.key[0] in _SHARED:
            self._move_to_locked_keys(line, [(w, w.call.keys[0]) for w in statement.waiters])
        elif not is_batch and first.call.batch and first.call.keys[1:]:
            first.met_lock = True
            self._line(line.key).waiting.appendleft(first)
        else:
            self._move_to_locked_keys(line, [(waiter, line.key) for waiter in statement.waiters])

    def tick(self) -> None:
        """Fails the calls whose time is up, and gets the lines past whatever holds them up."""
        if (now := time.monotonic()) < self._ticks_at:
            return
        self._ticks_at = now + TICK_SECONDS / 2
        for statement in self._in_flight:
            if now > statement.silent_at:
                self._release(statement)
            for waiter in statement.waiters:
                waiter.expire_in_flight(now)
        for line in self._lines.values():
            line.waiting = deque(w for w in line.waiting if not w.expire(now, line.is_locked))
        for _ in range(len(self._crowded_out)):  # Their keys may be free by now.
            line = self._lines.pop(self._crowded_out.popleft().key)
            for waiter in line.waiting:
                self._place(waiter)


def _take(waiting: deque[Waiter]) -> list[Waiter]:
    """Removes the first calls that can go as one statement, and drops those whose callers left."""
    taken: list[Waiter] = []
    room = MAX_BATCH
    while waiting and len(taken) < room:
        waiter = waiting[0]
        if not waiter.is_done:
            if not taken:
                room = min(waiter.max_batch, MAX_BATCH) if waiter.call.batch else 1
            elif waiter.call.batch != taken[0].call.batch:
                break
            taken.append(waiter)
        waiting.popleft()
    return taken


def _is_one_calls_fault(error: BaseException) -> bool:
    """Whether a batch wrote nothing, and its other calls may do better without one of them."""
    if isinstance(error, Unavailable) or sqlstate_of(error) == "57014":  # a statement timeout
        return False
    return isinstance(error, WeirError) or sqlstate_of(error) is not None
