"""`db.owned` for asyncio. Whatever uses a connection runs in a task of its own."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, TypeVar

import psycopg

from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.cancellation import cancelled_once, despite_cancellation, take_or_give_back
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.db.async_pools import AsyncPool, Connection
from pgweir.db.borrowed import AsyncBorrowed
from pgweir.db.deadlines import deadlines
from pgweir.db.links import AsyncPsycopgLink, send_async
from pgweir.db.options import Options
from pgweir.db.owned import Lent, raise_if_aborted, raise_if_lost, taking_up
from pgweir.db.retries import Attempts, transaction_attempts

T = TypeVar("T")
_CANCELLING_SECONDS = 1


class AsyncOwned(AsyncExecutor):
    """`Owned` for asyncio."""

    def __init__(
        self, pool: AsyncPool, options: Options, side: AsyncExecutor | None = None
    ) -> None:
        self.pool, self.options, self.side = pool, options, side or self

    async def fetch(self, call: Call[Any]) -> Rows:
        deadline = self.options.deadline(call)
        attempts = Attempts(self.options.attempts, call.repeatable, deadline)
        while True:
            is_over = asyncio.Event()
            try:
                return await cancelled_once(
                    self._send(call, deadline, is_over), is_over.is_set, _CANCELLING_SECONDS
                )
            except Exception as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def _send(self, call: Call[Any], deadline: float, is_over: asyncio.Event) -> Rows:
        (pool, connection), lost = await self.pool.take(deadline), False
        try:
            deadlines.start(connection, deadline)
            link, statement = AsyncPsycopgLink(connection), self.options.statement(call, deadline)
            if not (role := taking_up(self.pool.source)) and connection.autocommit:
                return await send_async(link, *statement, self.options)
            async with connection.transaction():
                if role:
                    await connection.execute(role.encode(), prepare=False)
                return await send_async(link, *statement, self.options)
        except psycopg.Error as error:
            lost = True
            raise_if_lost(connection, error)
            raise
        finally:
            is_over.set()
            deadlines.stop(connection)
            await self.pool.give_back(pool, connection, lost and connection.closed)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        with transaction_attempts(self.options.attempts, dialogue.repeatable) as attempts:
            return await attempts.run_async(
                lambda: self.transact(lambda inner: inner.converse(dialogue))
            )

    async def transact(
        self, work: Callable[["AsyncInTransaction"], Awaitable[T]], isolation: str | None = None
    ) -> T:
        """Calls `work` once in a transaction, in the caller's task, with an executor for it."""

        def end(error: BaseException | None = None) -> Awaitable[object]:
            kind = None if error is None else type(error)
            return despite_cancellation(transaction.__aexit__(kind, error, None))

        transaction = self._transaction(self.options.opening(isolation))
        connection = await take_or_give_back(
            transaction.__aenter__(), lambda _: end(), interrupt=True
        )
        inner = AsyncInTransaction(connection, self.options, self.side)
        try:
            try:
                result = await work(inner)
            finally:
                inner.has_ended = True
            raise_if_aborted(connection)
        except BaseException as error:
            await end(error)
            raise
        await end()
        inner.is_committed = True
        return result

    @asynccontextmanager
    async def _transaction(self, opening: str) -> AsyncIterator[Connection]:
        (pool, connection), lost = await self.pool.take(deadline := self.options.deadline()), False
        try:
            with deadlines(connection, deadline):
                async with connection.transaction():
                    opening = f"{opening};{taking_up(self.pool.source)}"
                    await connection.execute(opening.encode(), prepare=False)
                    deadlines.stop(connection)
                    try:
                        yield connection
                    finally:
                        deadlines.start(connection, self.options.deadline())
        except psycopg.Error as error:
            lost = True
            raise_if_lost(connection, error)
            raise
        finally:
            lost = lost and connection.closed
            await despite_cancellation(self.pool.give_back(pool, connection, lost))

    async def for_keeper(self) -> AsyncExecutor | Executor:
        return self._keepers if self.side is self else await self.side.for_keeper()

    @cached_property
    def _keepers(self) -> AsyncExecutor:
        return AsyncOwned(AsyncPool(self.pool.source, self.options, 1), self.options)

    async def close(self) -> None:
        await self.pool.close()
        if self.side is not self:
            await self.side.close()


class AsyncInTransaction(Lent, AsyncBorrowed):
    """`InTransaction` for asyncio."""

    def __init__(self, connection: Connection, options: Options, side: AsyncExecutor) -> None:
        Lent.__init__(self, connection)
        AsyncBorrowed.__init__(self, AsyncPsycopgLink(connection), options, side)

    async def fetch(self, call: Call[Any]) -> Rows:
        if call.side:
            return await super().fetch(call)
        if self.is_committed:
            return await (await self.for_side_calls()).fetch(call)
        with deadlines(self.connection, self.options.deadline(call)):
            return await super().fetch(call)

    async def converse(self, dialogue: Dialogue[T]) -> T:
        if self.is_committed:
            return await (await self.for_side_calls()).converse(dialogue)
        return await AsyncExecutor.converse(self, dialogue)

    async def is_broken(self) -> bool:
        return not self.has_ended and await super().is_broken()
