"""A hold, a ticket or a slot for one `with` block: kept alive as it runs, given up as it ends."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar

from pgweir.blocks.keeper import Keeper, send_from_a_thread
from pgweir.calls.call import Call, side_call
from pgweir.calls.cancellation import despite_cancellation, take_or_give_back
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.group import CallGroup, E
from pgweir.errors import InvalidArgument, sqlstate_of

SyncBlock = TypeVar("SyncBlock", bound="Block[Executor]")
AsyncBlock = TypeVar("AsyncBlock", bound="Block[AsyncExecutor]")

_IN_FAILED_TRANSACTION = "25P02"


class Block(CallGroup[E], ABC):
    """Subclasses supply the calls."""

    _noun: ClassVar[str]
    """What messages and codes call it."""
    _keepers: Executor | AsyncExecutor
    """The executor for its keeper, once that has been looked up."""

    def __init__(self, executor: E, label: str) -> None:
        super().__init__(executor)
        self._label, self._entered = label, False
        self._term = 0.0  # seconds; 0 until the block is known to be this caller's
        self._renews_at = self._lapses_at = math.inf

    @property
    def lost(self) -> bool:
        """Whether it has lapsed or was taken away, or may have, with no renewal confirmed."""
        return time.monotonic() >= self._lapses_at

    def _opening(self) -> list[Call[Any]]:
        """Calls to make before the body, which raise if it must not run."""
        return [side_call(self._renewing())] if time.monotonic() >= self._renews_at else []

    @abstractmethod
    def _renewing(self) -> Call[None]:
        """A call that renews it. Its decoder calls `_lasts` or `_put_off`."""

    @abstractmethod
    def _finishing(self) -> Call[Any]:
        """The call that ends the block."""

    @abstractmethod
    def _abandoning(self) -> list[Call[Any]]:
        """Calls that give up what no block will use."""

    def _is_settled(self) -> bool:
        return False

    def _lasts(self, seconds: float, asked_at: float) -> None:
        """Notes how long the server keeps it. That counts from no earlier than `asked_at`."""
        self._term, self._lapses_at = seconds, asked_at + seconds
        self._renews_at = asked_at + min(max(seconds / 3, 0.01), 3600)

    def _put_off(self, has_ended: bool) -> None:
        if has_ended:
            self._lapses_at, self._renews_at = 0, math.inf
        else:
            self._renews_at = time.monotonic() + min(max(self._term / 12, 0.01), 5)

    def _stop_keeping(self) -> None:
        Keeper.of(self._keepers).forget(self)
        self._lapses_at = 0 if self.lost else math.inf

    def __enter__(self: SyncBlock) -> SyncBlock:
        self._enter_once()
        executor: object = self._executor
        if isinstance(executor, AsyncExecutor):
            send_from_a_thread(self._keepers, self._abandoning())
            wrong_with(self._noun, executor)
        self._keepers = self._executor.for_keeper()
        for call in self._opening():
            self._executor.run(call)
        Keeper.of(self._keepers).keep(self)
        return self

    def __exit__(self: "Block[Executor]", *exception: object) -> None:
        self._stop_keeping()
        finishing, error = self._finishing(), exception[1]
        if error is None or finishing.side or not self._executor.is_broken():
            with _not_hiding(error):
                self._executor.run(finishing)

    async def __aenter__(self: AsyncBlock) -> AsyncBlock:
        self._enter_once()
        executor: object = self._executor
        if isinstance(executor, Executor):
            with suppress(InvalidArgument):
                for call in self._abandoning():
                    executor.run(call)
            wrong_with(self._noun, executor)
        if opening := self._opening():
            await take_or_give_back(self._run_all(opening), lambda _: self._abandon())
        Keeper.of(self._keepers).keep(self)
        return self

    async def __aexit__(self: "Block[AsyncExecutor]", *exception: object) -> None:
        self._stop_keeping()
        await despite_cancellation(self._finish(exception[1]))

    async def _run_all(self: "Block[AsyncExecutor]", calls: list[Call[Any]]) -> None:
        for call in calls:
            await self._executor.run(call)

    async def _abandon(self: "Block[AsyncExecutor]") -> None:
        await self._run_all(self._abandoning())

    async def _finish(self: "Block[AsyncExecutor]", body_error: object) -> None:
        finishing = self._finishing()
        if body_error is None or finishing.side or not await self._executor.is_broken():
            with _not_hiding(body_error):
                await self._executor.run(finishing)

    def _enter_once(self) -> None:
        if self._entered:
            raise InvalidArgument(
                f"{self._label} has been entered before; take a new one for each block",
                {"code": f"{self._noun}_{'settled' if self._is_settled() else 'in_use'}"},
            )
        self._entered = True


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


@contextmanager
def _not_hiding(body_error: object) -> Iterator[None]:
    """Lets a block's own error through if its transaction is aborted, so that it can be retried."""
    try:
        yield
    except Exception as error:
        if body_error is None or sqlstate_of(error) != _IN_FAILED_TRANSACTION:
            raise


def wrong_with(noun: str, executor: object) -> NoReturn:
    """Raises wrong_kind_of_with, and names the statement that this executor's client takes."""
    is_async = isinstance(executor, AsyncExecutor)
    client, statement = ("AsyncWeir", "async with") if is_async else ("Weir", "with")
    raise InvalidArgument(
        f"a {noun} of {client} is entered with `{statement} ...`", {"code": "wrong_kind_of_with"}
    )
