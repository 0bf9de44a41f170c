"""Keeps alive what running `with` blocks have taken, for threads and tasks alike.

A keeper has a thread and a connection of its own, so neither a blocked event loop nor a full pool
holds it up. It sends what is due together, skips what is locked, and waits for a locked key only
briefly, when nothing else is due.
"""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, ClassVar, Protocol, TypeVar
from weakref import WeakKeyDictionary, ref

from pgweir.calls.batches import Skipped, answer_to, as_batch
from pgweir.calls.call import Call, LockKey
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.errors import InvalidArgument, LockTimeout, WeirError

T = TypeVar("T")
log = logging.getLogger("pgweir")
_MAX_BATCH = 200
_LOCK_SECONDS = 0.05
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 0.5, 3


class Kept(Protocol):
    """What the keeper needs of a block. Its instants are of the monotonic clock."""

    _label: str
    _renews_at: float
    _lapses_at: float

    def _renewing(self) -> Call[None]:
        """The call that renews it. Its decoder moves `_renews_at` on."""

    def _put_off(self, has_ended: bool) -> None:
        """Hears that a renewal was not made, and whether the server says that none can be."""


class Keeper:
    """The keeper of one client's blocks. One that ends before it is due costs a set's entry."""

    _all: ClassVar[WeakKeyDictionary[Executor | AsyncExecutor, "Keeper"]] = WeakKeyDictionary()

    def __init__(self, executor: Executor | AsyncExecutor) -> None:
        self._executor = ref(executor)
        self._changed = threading.Condition()
        self._blocks: set[Kept] = set()
        self._locked: dict[LockKey, list[Kept]] = {}
        self._wakes_at = math.inf
        self._thread: threading.Thread | None = None
        self._is_connected = False

    @classmethod
    def of(cls, executor: Executor | AsyncExecutor) -> "Keeper":
        """The keeper that uses this result of `for_keeper`."""
        return cls._all.get(executor) or cls._all.setdefault(executor, cls(executor))

    def keep(self, block: Kept) -> None:
        """Renews the block whenever it is due, until it is forgotten."""
        with self._changed:
            self._blocks.add(block)
            if self._thread is None:
                thread = threading.Thread(None, self._run, "pgweir-keeper", [self._executor()])
                thread.daemon = True
                thread.start()
                self._thread = thread
            elif block._renews_at < self._wakes_at:
                self._changed.notify()

    def forget(self, block: Kept) -> None:
        """Stops that. A renewal that has begun runs to its end."""
        with self._changed:
            self._blocks.discard(block)
            if self._is_connected and not self._blocks:
                self._changed.notify()

    def _run(self, executor: Executor | AsyncExecutor) -> None:
        with Sender(executor) as sender:
            while work := self._wait_for_work():
                self._is_connected = True
                self._renew(sender, *work)

    def _wait_for_work(self) -> tuple[list[Kept], LockKey | None] | None:
        """The blocks to renew, and the key to wait for. With no block left, the thread ends."""
        with self._changed:
            while self._blocks:
                now = time.monotonic()
                if due := [block for block in self._blocks if block._renews_at <= now]:
                    return sorted(due, key=lambda block: block._lapses_at)[:_MAX_BATCH], None
                if self._locked:
                    key = next(iter(self._locked))
                    if waiting := list(self._blocks.intersection(self._locked.pop(key))):
                        return waiting[:_MAX_BATCH], key
                    continue
                self._wakes_at = min(block._renews_at for block in self._blocks)
                self._changed.wait(min(self._wakes_at - now, 3600))
            self._thread, self._is_connected = None, False
            return None

    def _renew(self, sender: "Sender", blocks: list[Kept], wait_for: LockKey | None) -> None:
        calls = [block._renewing() for block in blocks]
        batch = as_batch(calls, wait_for)
        # A silent connection is given up while there is still time to renew on another.
        patience = (min(block._lapses_at for block in blocks) - time.monotonic()) / 3
        batch.timeout = min(max(patience, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)
        batch.lock_timeout = _LOCK_SECONDS
        try:
            rows = sender.run(batch)
        except Exception as error:
            self._recover(blocks, error)
            return
        for block, made, row in zip(blocks, calls, rows, strict=True):
            if isinstance(answer := answer_to(made, row), Skipped):
                block._put_off(has_ended=False)
                if wait_for is None:
                    self._locked.setdefault(answer.key, []).append(block)
            else:
                made.decode(answer)

    def _recover(self, blocks: list[Kept], error: Exception) -> None:
        """An error that names one block is that one's alone. The others are still due."""
        position = error.details.get("position") if isinstance(error, WeirError) else None
        failed = [blocks[position - 1]] if position else blocks
        has_ended = bool(position) and isinstance(error, InvalidArgument)
        if not (has_ended or isinstance(error, LockTimeout)):
            log.warning("could not renew %s: %s", _named(failed), error)
        for block in failed:
            block._put_off(has_ended)


class Sender(ExitStack):
    """Runs calls of either kind of executor from a plain thread, and then closes its connection."""

    def __init__(self, executor: Executor | AsyncExecutor) -> None:
        super().__init__()
        self._executor = executor
        self._runner = self.enter_context(asyncio.Runner()) if self._is_async() else None
        self.callback(lambda: self._finished(executor.close()))

    def _is_async(self) -> bool:
        return isinstance(self._executor, AsyncExecutor)

    def run(self, call: Call[T]) -> T:
        """Sends the call, and returns its result."""
        result: T = self._finished(self._executor.run(call))
        return result

    def _finished(self, result: Any) -> Any:
        return self._runner.run(result) if self._runner else result


def send_from_a_thread(executor: Executor | AsyncExecutor, calls: Sequence[Call[Any]]) -> None:
    """Makes these calls where nothing can be awaited. It blocks, and drops any error."""

    def send() -> None:
        with Sender(executor) as sender, suppress(WeirError):
            for call in calls:
                call.lock_timeout = 1
                sender.run(call)

    thread = threading.Thread(target=send)
    thread.start()
    thread.join()


def _named(blocks: list[Kept]) -> str:
    return blocks[0]._label + (f" and {len(blocks) - 1} more" if blocks[1:] else "")


# A forked child has no such threads, and its parent's blocks are not its to renew.
os.register_at_fork(after_in_child=Keeper._all.clear)
