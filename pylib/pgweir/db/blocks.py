"""What a `with` block takes from the server: kept alive as it runs, and given up as it ends."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar

from pgweir.db.call import Call, side_call
from pgweir.db.cancellation import despite_cancellation
from pgweir.db.executor import AsyncExecutor, Executor
from pgweir.db.group import CallGroup, E
from pgweir.db.renewals import renewals
from pgweir.errors import InvalidArgument, LockTimeout, sqlstate_of

SyncBlock = TypeVar("SyncBlock", bound="Block[Executor]")
AsyncBlock = TypeVar("AsyncBlock", bound="Block[AsyncExecutor]")

_IN_FAILED_TRANSACTION = "25P02"
logger = logging.getLogger("pgweir")
_releases: set[asyncio.Task[None]] = set()  # asyncio itself keeps only a weak reference to a task


class Block(CallGroup[E], ABC):
    """A hold, a ticket or a slot, for one `with` block. Subclasses supply the calls."""

    _noun: ClassVar[str]
    """What messages and codes call it."""

    def __init__(self, executor: E, label: str) -> None:
        super().__init__(executor)
        self._label, self._entered = label, False
        self._renew_in = 0.0  # seconds; 0 until the block is known to be this caller's

    def _opening(self) -> list[Call[Any]]:
        """Calls to make before the body, which raise if it must not run."""
        return []

    @abstractmethod
    def _renewing(self) -> Call[float | None]:
        """A call that renews it, and gives the seconds until the next renewal; None for no more."""

    @abstractmethod
    def _finishing(self) -> Call[Any]:
        """The call that ends the block."""

    @abstractmethod
    def _abandoning(self) -> list[Call[Any]]:
        """Calls that give up what no block will use."""

    def _is_settled(self) -> bool:
        return False

    def _lasts(self, seconds_left: float) -> float:
        """Notes how long the server will keep it, and returns when to renew."""
        self._renew_in = min(max(seconds_left / 3, 0.01), 3600)
        return self._renew_in

    def __enter__(self: SyncBlock) -> SyncBlock:
        self._enter_once()
        untyped: Any = self
        if isinstance(untyped._executor, AsyncExecutor):
            _releases.add(task := asyncio.create_task(untyped._abandon_in_background()))
            task.add_done_callback(_releases.discard)
            wrong_with(self._noun, self._executor)
        self._executor.for_side_calls()  # Found now, since only this thread may ask the connection.
        for call in self._opening():
            self._executor.run(call)
        renewals.start(self._renew, self._renew_in)
        return self

    def __exit__(self: "Block[Executor]", *exception: object) -> None:
        renewals.stop(self._renew)
        finishing, error = self._finishing(), exception[1]
        if error is None or finishing.side or not self._executor.is_broken():
            with _not_hiding(error):
                self._executor.run(finishing)

    async def __aenter__(self: AsyncBlock) -> AsyncBlock:
        self._enter_once()
        untyped: Any = self
        if isinstance(untyped._executor, Executor):
            with suppress(InvalidArgument):
                for call in self._abandoning():
                    untyped._executor.run(call)
            wrong_with(self._noun, self._executor)
        try:
            await despite_cancellation(self._open())
        except asyncio.CancelledError:
            await despite_cancellation(self._abandon(self._executor))
            raise
        self._renewer = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self: "Block[AsyncExecutor]", *exception: object) -> None:
        self._renewer.cancel()
        await despite_cancellation(self._finish(exception[1]))

    async def _open(self: "Block[AsyncExecutor]") -> None:
        await self._executor.for_side_calls()  # Found now, while the block's connection is free.
        for call in self._opening():
            await self._executor.run(call)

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

    def _renew(self: "Block[Executor]") -> float | None:
        # The block may be using its own connection just now, so a renewal is a side call.
        try:
            return self._executor.run(side_call(self._renewing()))
        except Exception as error:
            return self._retry_in(error)

    async def _keep_alive(self: "Block[AsyncExecutor]") -> None:
        delay: float | None = self._renew_in
        while delay is not None:
            await asyncio.sleep(delay)
            try:
                delay = await self._executor.run(side_call(self._renewing()))
            except Exception as error:
                delay = self._retry_in(error)

    def _retry_in(self, error: Exception) -> float | None:
        """When to repeat a failed renewal; None if it has been settled or has lapsed."""
        if isinstance(error, InvalidArgument):
            return None
        if not isinstance(error, LockTimeout):
            logger.warning("could not renew %s: %s", self._label, error)
        return self._renew_in / 4

    async def _abandon(self, executor: AsyncExecutor) -> None:
        with suppress(InvalidArgument):
            for call in self._abandoning():
                await executor.run(call)

    async def _abandon_in_background(self: "Block[AsyncExecutor]") -> None:
        # The error that was raised meanwhile may close the client, so no pool is used. It may also
        # end `asyncio.run`, which cancels every task once and then waits for it.
        try:
            await self._abandon(await self._executor.unpooled())
        except asyncio.CancelledError:
            await self._abandon(await self._executor.unpooled())
            raise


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

        async def take() -> None:
            self._block = await self._executor.run(self._taking)

        # A call that is cut short may still commit, and nobody would know what it took.
        try:
            await despite_cancellation(take())
        except asyncio.CancelledError:
            if hasattr(self, "_block"):
                await despite_cancellation(self._block._abandon(self._executor))
            raise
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
