"""Work that must end properly, however often its task is cancelled.

A task of its own protects such work, but is too dear for every call. So the work that every call
does starts in the caller's task, and moves to another only when it needs the protection.
"""

import asyncio
import sys
import types
import weakref
from collections.abc import Coroutine, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")


async def despite_cancellation(work: Coroutine[Any, Any, T]) -> T:
    """Runs to the end even if the task is cancelled meanwhile, and is cancelled afterwards."""
    return await _outlast(asyncio.create_task(work))


async def eagerly_despite_cancellation(work: Coroutine[Any, Any, T]) -> T:
    """The same for work that seldom waits, and that sets no timeout on the task that starts it."""
    try:
        awaited = work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result

    async def rest() -> T:
        return await _resumed(work, awaited)

    return await despite_cancellation(rest())


def finish_cancel_requests(connection: object) -> None:
    """Lets only one cancellation reach each statement on an async psycopg connection.

    At the first, psycopg asks the server to cancel the statement. At a second it would drop that
    request half-way, which costs the connection and can crash PgBouncer.
    """
    if isinstance(connection, psycopg.AsyncConnection) and "wait" not in vars(connection):
        wait = weakref.WeakMethod(connection.wait)  # A cycle would keep a dropped connection open.

        def guarded(*arguments: Any, **options: Any) -> Any:
            method: Any = wait()
            return _cancelled_once(method(*arguments, **options))

        vars(connection)["wait"] = guarded


@types.coroutine
def _cancelled_once(work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
    """Awaits the work in this task until a cancellation comes, and from then on in another."""
    caller: Any = asyncio.current_task()
    earlier = caller.cancelling()
    try:
        awaited = work.send(None)
        while True:
            try:
                yield awaited
            except asyncio.CancelledError as error:
                cancellation = error
                break
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    return (yield from _wind_down(work, cancellation, caller, earlier).__await__())


async def _wind_down(
    work: Coroutine[Any, Any, T],
    cancellation: asyncio.CancelledError,
    caller: asyncio.Task[Any],
    earlier: int,
) -> T:
    """Passes the cancellation to the work in a new task, which later ones do not reach."""
    withdrawn = False

    async def rest() -> T:
        nonlocal withdrawn
        requests = caller.cancelling()
        try:
            awaited = work.throw(cancellation)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            # A timeout inside the work also cancels the caller, but takes that back at once.
            withdrawn = requests > caller.cancelling() <= earlier
        return await _resumed(work, awaited)

    task = asyncio.create_task(rest())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError as error:
        if withdrawn:
            task.cancel()  # The work has yet to hear of a real cancellation.
        return await _outlast(task, error)
    return await _outlast(task, None if withdrawn else cancellation)


@types.coroutine
def _resumed(work: Coroutine[Any, Any, T], awaited: object) -> Generator[Any, None, T]:
    """Awaits the rest of a coroutine that another task ran until it waited for `awaited`."""
    try:
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result


async def _outlast(task: asyncio.Task[T], cancellation: asyncio.CancelledError | None = None) -> T:
    """Waits for the task to end, and only then raises the latest cancellation, if there was one."""
    while not task.done():
        with _anyio_shield() if cancellation else nullcontext():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        raise cancellation from (None if task.cancelled() else task.exception())
    return task.result()


def _anyio_shield() -> AbstractContextManager[object]:
    # anyio cancels a task again on every turn of the loop, so waiting would keep a core busy.
    # Only its own shield stops that. If the program has not imported anyio, none is needed.
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()
