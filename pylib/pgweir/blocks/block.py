"""A hold, a ticket or a slot for one `with` block: kept alive as it runs, given up as it ends."""

import asyncio
import math
import os
import time
from abc import abstractmethod
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar

from pgweir.blocks.ending import Ending
from pgweir.blocks.keeper import Keeper
from pgweir.blocks.sender import send_from_a_thread
from pgweir.blocks.unused import give_back
from pgweir.calls.call import Call, side_call
from pgweir.calls.cancellation import despite_cancellation, take_or_give_back
from pgweir.calls.executor import AsyncExecutor, Executor, at_once
from pgweir.calls.group import CallGroup, E
from pgweir.errors import InvalidArgument, Refused, sqlstate_of

SyncBlock = TypeVar("SyncBlock", bound="Block[Executor]")
AsyncBlock = TypeVar("AsyncBlock", bound="Block[AsyncExecutor]")

_IN_FAILED_TRANSACTION = "25P02"


class Block(CallGroup[E], Ending):
    """Subclasses supply the calls. An end that does not get through is handed to the keeper."""

    _noun: ClassVar[str]
    """What messages and codes call it."""
    _keepers: Executor | AsyncExecutor
    """The executor for its keeper, once that has been looked up."""
    _term = 0.0
    """In seconds; 0 until the block is known to be this caller's."""
    _process = 0
    """The id of the process that entered it; 0 until then."""
    _was_lost = False

    def __init__(self, executor: E, label: str) -> None:
        super().__init__(executor)
        self._label = label

    @property
    def lost(self) -> bool:
        """Whether it has lapsed or was taken away, or may have, with no renewal confirmed."""
        return self._was_lost if self._has_ended else time.monotonic() >= self._lapses_at

    def _opening(self) -> list[Call[Any]]:
        """Calls to make before the body, which raise if it must not run."""
        return [side_call(self._renewing())] if time.monotonic() >= self._due_at else []

    @abstractmethod
    def _renewing(self) -> Call[None]:
        """A call that renews it. Its decoder calls `_lasts`, `_lapse` or `_put_off`."""

    @abstractmethod
    def _finishing(self) -> Call[None]:
        """The call that ends the block. Its decoder calls the result of `_storing`."""

    def _resending(self) -> Call[None]:
        """The same for the keeper, which must not wait or raise a refusal."""
        return self._finishing()

    @abstractmethod
    def _abandoning(self) -> list[Call[Any]]:
        """Calls that give up what no block will use."""

    def _is_settled(self) -> bool:
        return False

    def _keeper(self) -> Keeper:
        return Keeper.of(self._keepers)

    def _upkeep(self) -> Call[None]:
        return self._resending() if self._is_handed_over() else self._renewing()

    def _lasts(self, seconds: float, asked_at: float) -> None:
        """Notes how long the server keeps it. That counts from no earlier than `asked_at`."""
        if not self._is_handed_over():
            self._term, self._lapses_at = seconds, asked_at + seconds
            self._due_at = asked_at + min(max(seconds / 3, 0.01), 3600)

    def _lapse(self) -> None:
        if not self._is_handed_over():
            self._lapses_at, self._due_at = 0, math.inf

    def _put_off(self, refusal: Exception | None = None) -> None:
        if self._is_handed_over():
            super()._put_off(refusal)
        elif refusal:
            self._lapse()
        else:
            self._due_at = time.monotonic() + min(max(self._term / 12, 0.01), 5)

    def _hand_over(self, after: float = 0) -> None:
        self._handed_over_at = time.monotonic()
        self._lapses_at, self._due_at = math.inf, self._handed_over_at + after
        self._keeper().keep(self)

    def _mark_ended(self) -> None:
        if not self._has_ended:
            self._changes += 1
            self._was_lost, self._has_ended = self.lost, True

    def _ending(self) -> Call[None] | None:
        """The call that ends it, unless that is done, or this is a fork of its process."""
        if self._process != os.getpid() or self._is_done():
            return None
        self._mark_ended()
        return self._finishing()

    async def _send_end(
        self, executor: AsyncExecutor, call: Call[None], body_error: object
    ) -> None:
        """The block is renewed until this is over, since its end may have to wait its turn."""
        may_hand_over = call.side or not executor.joins_transaction()
        try:
            if may_hand_over or body_error is None or not await executor.is_broken():
                await executor.run(call)
        except BaseException as error:
            if not may_hand_over or isinstance(error, Refused | InvalidArgument):
                if getattr(error, "code", None) == "unknown_ticket":
                    self._give_up(error)
                self._finish(self._changes)
                # A block's own error goes through an aborted transaction, so that it is retried.
                if body_error is None or sqlstate_of(error) != _IN_FAILED_TRANSACTION:
                    raise
            elif not isinstance(error, Exception):
                raise
        finally:
            if may_hand_over and not self._is_done():
                self._hand_over()
            else:
                self._keeper().forget(self, only_if_done=may_hand_over)

    def _end(self: "Block[Executor]", body_error: object = None) -> None:
        """Ends the block. It may be called again, for what has been used since."""
        if call := self._ending():
            at_once(self._send_end(self._executor.inner, call, body_error))

    async def _end_async(self: "Block[AsyncExecutor]", body_error: object = None) -> None:
        if call := self._ending():
            await despite_cancellation(self._send_end(self._executor, call, body_error))

    def __enter__(self: SyncBlock) -> SyncBlock:
        self._enter_once()
        executor: object = self._executor
        if isinstance(executor, AsyncExecutor):
            send_from_a_thread(self._keepers, self._abandoning())
            wrong_with(self._noun, executor)
        self._keepers = self._executor.for_keeper()
        for call in self._opening():
            self._executor.run(call)
        self._keeper().keep(self)
        return self

    def __exit__(self: "Block[Executor]", *exception: object) -> None:
        self._end(exception[1])

    async def __aenter__(self: AsyncBlock) -> AsyncBlock:
        self._enter_once()
        executor: object = self._executor
        if isinstance(executor, Executor):
            with suppress(InvalidArgument):
                for call in self._abandoning():
                    executor.run(call)
            wrong_with(self._noun, executor)
        if opening := self._opening():
            try:
                await despite_cancellation(self._run_all(opening))
            except asyncio.CancelledError:
                with suppress(Exception):  # The caller stays cancelled.
                    await despite_cancellation(self._abandon())
                raise
        self._keeper().keep(self)
        return self

    async def __aexit__(self: "Block[AsyncExecutor]", *exception: object) -> None:
        await self._end_async(exception[1])

    async def _run_all(self: "Block[AsyncExecutor]", calls: list[Call[Any]]) -> None:
        for call in calls:
            await self._executor.run(call)

    async def _abandon(self: "Block[AsyncExecutor]") -> None:
        await give_back(self._executor, self._abandoning())

    def _enter_once(self) -> None:
        if self._process:
            raise InvalidArgument(
                f"{self._label} has been entered before; take a new one for each block",
                {"code": f"{self._noun}_{'settled' if self._is_settled() else 'in_use'}"},
            )
        self._process, self._entered_at = os.getpid(), time.monotonic()


class Pending(Generic[AsyncBlock]):
    """What `AsyncWeir` has not asked the server for yet. Enter it with `async with`, or await it.

    A task that is cancelled meanwhile waits for the server's answer, and gives back what it got.
    """

    __slots__ = ("_block", "_executor", "_noun", "_started", "_taking")  # so setting `used` fails

    def __init__(self, executor: AsyncExecutor, taking: Call[AsyncBlock], noun: str) -> None:
        self._executor, self._taking, self._noun, self._started = executor, taking, noun, False

    def __await__(self) -> Generator[Any, None, AsyncBlock]:
        return self._take().__await__()

    async def __aenter__(self) -> AsyncBlock:
        return await (await self._take()).__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        await self._block.__aexit__(*exception)

    if not TYPE_CHECKING:

        def __enter__(self):
            wrong_with(self._noun, self._executor)

        def __exit__(self, *exception):
            """Never reached, but Python looks for it before it calls `__enter__`."""

    async def _take(self) -> AsyncBlock:
        if self._started:
            raise InvalidArgument(
                f"this {self._noun} has been awaited or entered before; take one for each block",
                {"code": f"{self._noun}_in_use"},
            )
        self._started = True
        keepers = await self._executor.for_keeper()
        self._block = await take_or_give_back(self._executor.run(self._taking), Block._abandon)
        self._block._keepers = keepers
        return self._block


def wrong_with(noun: str, executor: object) -> NoReturn:
    """Raises wrong_kind_of_with, and names the statement that this executor's client takes."""
    is_async = isinstance(executor, AsyncExecutor)
    client, statement = ("AsyncWeir", "async with") if is_async else ("Weir", "with")
    raise InvalidArgument(
        f"a {noun} of {client} is entered with `{statement} ...`", {"code": "wrong_kind_of_with"}
    )
