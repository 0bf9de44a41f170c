"""Keeps running `with` blocks alive, reports their usage, and ends those that could not end.

A keeper has a thread and a connection of its own, so neither a blocked event loop nor a full pool
holds it up. It sends what is due together, skips what is locked, and waits for a locked key only
briefly, when nothing else is due.
"""

import atexit
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

from pgweir.blocks.ending import Ending
from pgweir.blocks.sender import Sender
from pgweir.calls.batches import Skipped, answer_to, as_batch
from pgweir.calls.call import Call, LockKey
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.errors import InvalidArgument, LockTimeout, WeirError
from pgweir.forks import after_fork

log = logging.getLogger("pgweir")
MAX_BLOCKS = 100_000
DRAIN_SECONDS = 5.0
_MAX_BATCH, _MAX_REPORTS = 200, 1000
_LOCK_SECONDS = 0.05
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 0.5, 3
# Together under two seconds, which is the most that a kill may cost.
_REPORT_SECONDS, _YOUNGEST_REPORTED = 1.5, 0.3


class Keeper:
    """The keeper of one client's blocks. One that ends before it is due costs a set's entry."""

    _all: ClassVar[WeakKeyDictionary[Executor | AsyncExecutor, "Keeper"]] = WeakKeyDictionary()

    def __init__(self, executor: Executor | AsyncExecutor) -> None:
        self._executor = ref(executor)
        self._changed = threading.Condition()
        self._blocks: set[Ending] = set()
        self._locked: dict[LockKey, list[Ending]] = {}
        self._wakes_at = self._reports_at = math.inf
        self._thread: threading.Thread | None = None
        self._is_connected = False
        self._drainers = 0
        # Under a test's transaction, a report would only disturb the connection that it shares.
        self._turn = math.inf if executor.joins_transaction() else _REPORT_SECONDS

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @classmethod
    def of(cls, executor: Executor | AsyncExecutor) -> "Keeper":
        """The keeper that uses this result of `for_keeper`."""
        keeper = cls._all.get(executor)
        return cls._all.setdefault(executor, cls(executor)) if keeper is None else keeper

    def keep(self, block: Ending) -> None:
        """Sends the block's upkeep whenever it is due, until it is done or forgotten."""
        with self._changed:
            if len(self._blocks) >= MAX_BLOCKS and block._is_handed_over():
                self._blocks.discard(block)
                block._give_up(f"{MAX_BLOCKS:,} others are waiting to be sent")
                return
            self._blocks.add(block)
            if self._thread is None:
                self._reports_at = time.monotonic() + self._turn
                thread = threading.Thread(None, self._run, "pgweir-keeper", [self._executor()])
                thread.daemon = True
                thread.start()
                self._thread = thread
            elif block._due_at < self._wakes_at:
                self._changed.notify_all()

    def forget(self, block: Ending, only_if_done: bool = False) -> None:
        """Stops that. A statement that has begun runs to its end."""
        with self._changed:
            if not only_if_done or block._is_done():
                self._blocks.discard(block)
            if self._drainers or (self._is_connected and not self._blocks):
                self._changed.notify_all()

    def drain(self) -> None:
        """Waits until the server has all that the blocks have used, and gives up on what it lacks.

        A block that is still open goes on.
        """
        self._wait_until_saved(self._hurry(process_ends=False), time.monotonic() + DRAIN_SECONDS)

    def _hurry(self, process_ends: bool) -> dict[Ending, int]:
        """Has all sent now. Returns how many changes each block has to save."""
        with self._changed:
            for block in self._blocks:
                block._hurry(process_ends)
            self._drainers, self._reports_at = self._drainers + 1, 0
            self._changed.notify_all()
            return {block: block._changes for block in self._blocks}

    def _wait_until_saved(self, wanted: dict[Ending, int], deadline: float) -> None:
        def unsaved() -> list[Ending]:
            return [block for block in self._blocks if block._saved < wanted.get(block, 0)]

        with self._changed:
            try:
                self._changed.wait_for(lambda: not unsaved(), deadline - time.monotonic())
            finally:
                self._drainers -= 1
            for block in unsaved():
                if block._is_handed_over():
                    block._give_up(f"the server did not take it within {DRAIN_SECONDS:g} seconds")
                    self.forget(block)

    def _run(self, executor: Executor | AsyncExecutor) -> None:
        with Sender(executor) as sender:
            while work := self._wait_for_work():
                self._is_connected = True
                work(sender)
                with self._changed:
                    self._changed.notify_all()

    def _wait_for_work(self) -> Callable[[Sender], None] | None:
        """What to send next. With no block left, the thread ends."""
        with self._changed:
            while self._blocks:
                now = time.monotonic()
                if self._reports_at <= now and (changed := self._to_report(now)):
                    return partial(self._report, changed)
                if due := [block for block in self._blocks if block._due_at <= now]:
                    due.sort(key=lambda block: (block._lapses_at, block._due_at))
                    return partial(self._send_upkeep, due, None)
                if self._locked:
                    key = next(iter(self._locked))
                    if waiting := list(self._blocks.intersection(self._locked.pop(key))):
                        return partial(self._send_upkeep, waiting, key)
                    continue
                self._wakes_at = min(self._reports_at, *[b._due_at for b in self._blocks])
                self._changed.wait(min(self._wakes_at - now, 3600))
            self._thread, self._is_connected = None, False
            return None

    def _to_report(self, now: float) -> list[Ending]:
        self._reports_at = now + (0.2 if self._drainers else self._turn)
        entered_by = now if self._drainers else now - _YOUNGEST_REPORTED
        changed = [b for b in self._blocks if b._saved < b._changes and b._entered_at <= entered_by]
        return [block for block in changed if not block._is_handed_over()]

    def _report(self, blocks: list[Ending], sender: Sender) -> None:
        """What is skipped or fails here is still unsaved at the next turn."""
        while blocks:
            some, blocks = blocks[:_MAX_REPORTS], blocks[_MAX_REPORTS:]
            try:
                self._send(sender, [block._reporting() for block in some], None)
            except Exception as error:
                if not (position := _position_in(error)):
                    log.warning("could not report the usage of %s: %s", _named(some), error)
                    self._reports_at = max(self._reports_at, time.monotonic() + 0.2)
                    return
                blocks += some[: position - 1] + some[position:]

    def _send_upkeep(self, due: list[Ending], wait_for: LockKey | None, sender: Sender) -> None:
        blocks = due[:_MAX_BATCH]
        renewed = {block for block in blocks if not block._is_handed_over()}
        try:
            skips = self._send(sender, [block._upkeep() for block in blocks], wait_for)
        except Exception as error:
            self._recover(due, renewed, error)
            return
        for block, key in zip(blocks, skips, strict=True):
            if key is None:
                self.forget(block, only_if_done=True)
                continue
            block._put_off()
            if wait_for is None:
                self._locked.setdefault(key, []).append(block)

    def _send(
        self, sender: Sender, calls: list[Call[Any]], wait_for: LockKey | None
    ) -> list[LockKey | None]:
        """Makes the calls in one statement. Returns for each the key that it was skipped for."""
        batch = as_batch(calls, wait_for)
        # A silent connection is given up while there is still time to renew on another.
        with self._changed:
            lapses = [block._lapses_at for block in self._blocks if block._due_at < math.inf]
        patience = (min(lapses, default=math.inf) - time.monotonic()) / 3
        batch.timeout = min(max(patience, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)
        batch.lock_timeout = _LOCK_SECONDS
        answers = list(map(answer_to, calls, sender.run(batch)))
        for made, answer in zip(calls, answers, strict=True):
            if not isinstance(answer, Skipped):
                made.decode(answer)
        return [answer.key if isinstance(answer, Skipped) else None for answer in answers]

    def _recover(self, due: list[Ending], renewed: set[Ending], error: Exception) -> None:
        """An error that names one block is that one's alone. The others are still due."""
        position = _position_in(error)
        failed = [due[position - 1]] if position else due
        is_refusal = position and isinstance(error, InvalidArgument)
        if not (is_refusal or isinstance(error, LockTimeout)):
            log.warning("could not renew or end %s: %s", _named(failed), error)
        for block in failed:
            if block in renewed and block._is_handed_over():
                continue  # It has ended meanwhile, and what failed was not its end.
            block._put_off(error if is_refusal else None)
            self.forget(block, only_if_done=True)


def _position_in(error: Exception) -> int | None:
    return error.details.get("position") if isinstance(error, WeirError) else None


def _named(blocks: list[Ending]) -> str:
    return blocks[0]._label + (f" and {len(blocks) - 1} more" if blocks[1:] else "")


@atexit.register
def _drain_all() -> None:
    deadline = time.monotonic() + DRAIN_SECONDS
    for keeper, wanted in [(keeper, keeper._hurry(True)) for keeper in list(Keeper._all.values())]:
        keeper._wait_until_saved(wanted, deadline)


# A forked child has no such threads, and its parent's blocks are not its to renew.
after_fork(Keeper._all.clear)
