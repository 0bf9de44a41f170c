"""Work that must end properly, however often its caller is cancelled. It gets a task of its own."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

T = TypeVar("T")
_left_running: set[asyncio.Task[Any]] = set()  # asyncio keeps only a weak reference to a task


async def despite_cancellation(work: Coroutine[Any, Any, T]) -> T:
    """Runs to the end even if the caller is cancelled meanwhile, and is cancelled afterwards."""
    return await cancelled_once(work, is_ending=lambda: True)


async def take_or_give_back(
    taking: Coroutine[Any, Any, T],
    give_back: Callable[[T], Awaitable[object]],
    interrupt: bool = False,
) -> T:
    """Takes something, and if the caller is cancelled meanwhile, gives back whatever it got.

    A call that is cut short may still commit, and nobody would know what it took. So the taking
    runs to its end, unless it is safe to `interrupt`. An error meanwhile becomes the cause of the
    cancellation.
    """

    async def undo() -> None:
        await give_back(await task)

    task = asyncio.create_task(taking)
    try:
        return await _shielded(task)
    except asyncio.CancelledError as cancelled:
        if interrupt:
            task.cancel()
        await _outlast(undoing := asyncio.create_task(undo()))
        raise cancelled from None if undoing.cancelled() else undoing.exception()


async def cancelled_once(
    work: Coroutine[Any, Any, T],
    is_ending: Callable[[], bool] = lambda: False,
    patience: float | None = None,
) -> T:
    """Passes only the first cancellation on to the work, and gives it `patience` seconds to end.

    At the first, psycopg asks the server to cancel its statement. At a second it would drop that
    request half-way, which costs the connection and can crash PgBouncer. Work that `is_ending`
    is not cancelled at all.
    """
    task = asyncio.create_task(work)
    try:
        return await _shielded(task)
    except asyncio.CancelledError:
        if not is_ending():
            task.cancel()
        await _outlast(task, patience)
        raise


async def _shielded(task: asyncio.Future[T]) -> T:
    """Like `asyncio.shield`, which from Python 3.14 logs an error that its caller did not see."""
    await asyncio.wait([task])
    return task.result()


async def _outlast(task: asyncio.Task[Any], seconds: float | None = None) -> None:
    """Waits for the task through further cancellations, and drops its outcome."""
    waiting = asyncio.ensure_future(asyncio.wait([leave_running(task)], timeout=seconds))
    while not waiting.done():
        with _anyio_shield(), suppress(asyncio.CancelledError):
            await asyncio.shield(waiting)


def leave_running(task: asyncio.Task[T]) -> asyncio.Task[T]:
    """Keeps the task until it ends, whether or not anyone awaits it."""
    _left_running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _left_running.discard(task)
    if not task.cancelled():
        task.exception()  # asyncio would otherwise log it as unseen.


def _anyio_shield() -> AbstractContextManager[object]:
    # anyio cancels a task again on every turn of the loop, so waiting would keep a core busy.
    # Only its own shield stops that. If the program has not imported anyio, none is needed.
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()
