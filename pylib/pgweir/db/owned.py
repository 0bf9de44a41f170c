"""The executor for transactions that the wrapper owns, and so may retry."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.executor import AsyncExecutor, Executor, awaited
from pgweir.db import probe
from pgweir.db.borrowed import Borrowed
from pgweir.db.deadlines import deadlines
from pgweir.db.driver import means_lost
from pgweir.db.links import OwnConnection, PsycopgLink
from pgweir.db.pools import Connection, Pool
from pgweir.db.retries import Attempts, retried
from pgweir.db.sources import Source
from pgweir.db.waiting import entered
from pgweir.errors import InvalidArgument, OutcomeUnknown, WeirError

T = TypeVar("T")
_CANCELLING_SECONDS = 1


class Owned(AsyncExecutor):
    """Runs each call in a transaction of its own. In asyncio, that runs in a task of its own.

    `side` serves the side calls of longer transactions. It has its own pool, because transactions
    that each hold one of this pool's connections would otherwise wait for ever for a second.
    """

    def __init__(self, pool: Pool, side: AsyncExecutor | None = None) -> None:
        self.pool, self.side = pool, side or self
        self.options, self._waiting = pool.options, pool.waiting

    async def fetch(self, call: Call[Any]) -> Rows:
        deadline = self.options.deadline(call)
        attempts = Attempts(self.options.attempts, call.repeatable, deadline)
        while True:
            ending: list[bool] = []  # True from when it gives back its connection
            try:
                return await self._waiting.cancelled_once(
                    self._send(call, deadline, ending), partial(any, ending), _CANCELLING_SECONDS
                )
            except Exception as error:
                await self._waiting.sleep(attempts.pause_after(error))

    async def _send(self, call: Call[Any], deadline: float, ending: list[bool]) -> Rows:
        pool, connection = await self.pool.take(deadline)
        try:
            deadlines.start(connection, deadline)
            link = connection.link if type(connection) is OwnConnection else PsycopgLink(connection)
            statement = self.options.statement(call, deadline)
            opening = self._lowering(call, connection) + taking_up(self.pool.source)
            if not opening and connection.autocommit:
                return await link.send(*statement, self.options)
            async with entered(connection.transaction()):
                if opening:
                    await awaited(connection.execute(opening.encode(), prepare=False))
                return await link.send(*statement, self.options)
        except psycopg.Error as error:
            raise_if_lost(connection, error, call.repeatable)
            raise
        finally:
            ending.append(True)
            deadlines.stop(connection)
            await self.pool.give_back(pool, connection, _was_cut(connection))

    def _lowering(self, call: Call[Any], connection: Connection) -> str:
        """What can be batched runs no code of the user's, so a higher level only adds conflicts."""
        answer = probe.known(connection, self.options) if call.batch else None
        is_high = answer and answer.isolation != "read committed"
        return "set transaction isolation level read committed;" if is_high else ""

    async def converse(self, dialogue: Dialogue[T]) -> T:
        return await retried(
            lambda: self.transact(lambda inner: inner.converse(dialogue)),
            Attempts(self.options.attempts, dialogue.repeatable),
            self._waiting,
        )

    async def transact(
        self, work: Callable[["InTransaction"], Awaitable[T]], isolation: str | None = None
    ) -> T:
        """Calls `work` once in a transaction, in the caller's task, with an executor for it."""

        def end(*exception: Any) -> Awaitable[object]:
            ending = transaction.__aexit__(*exception or (None, None, None))
            return self._waiting.despite_cancellation(ending)

        transaction = self._transaction(self.options.opening(isolation))
        connection = await self._waiting.take_or_give_back(
            transaction.__aenter__(), lambda _: end(), interrupt=True
        )
        inner = InTransaction(connection, self)
        try:
            try:
                result = await work(inner)
            finally:
                inner.has_ended = True
            raise_if_aborted(connection)
        except BaseException:
            await end(*sys.exc_info())
            raise
        await end()
        inner.is_committed = True
        return result

    @asynccontextmanager
    async def _transaction(self, opening: str) -> AsyncIterator[Connection]:
        """Its beginning and its end have a deadline each. What the user sends between has none."""
        pool, connection = await self.pool.take(deadline := self.options.deadline())
        try:
            with deadlines(connection, deadline):
                async with entered(connection.transaction()):
                    opening = f"{opening};{taking_up(self.pool.source)}"
                    await awaited(connection.execute(opening.encode(), prepare=False))
                    deadlines.stop(connection)
                    try:
                        yield connection
                    finally:
                        deadlines.start(connection, self.options.deadline())
        except psycopg.Error as error:
            raise_if_lost(connection, error)
            raise
        finally:
            giving_back = self.pool.give_back(pool, connection, _was_cut(connection))
            await self._waiting.despite_cancellation(giving_back)

    async def for_keeper(self) -> AsyncExecutor | Executor:
        return self._keepers if self.side is self else await self.side.for_keeper()

    @cached_property
    def _keepers(self) -> AsyncExecutor | Executor:
        return self._waiting.executor(Owned(type(self.pool)(self.pool.source, self.options, 1)))

    async def close(self) -> None:
        await self.pool.close()
        if self.side is not self:
            await self.side.close()


class InTransaction(Borrowed):
    """Sends calls in a transaction of the wrapper's. After its commit, each commits by itself."""

    has_ended = False
    is_committed = False

    def __init__(self, connection: Connection, owner: Owned) -> None:
        super().__init__(PsycopgLink(connection), owner.options, owner.side)
        self._connection = connection

    @property
    def connection(self) -> Connection:
        """The connection. Once the transaction has ended it may be anyone's, so this raises."""
        if self.has_ended:
            raise InvalidArgument(
                "the transaction that this came from has ended; use the client itself",
                {"code": "transaction_ended"},
            )
        return self._connection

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

    def joins_transaction(self) -> bool:
        return not self.is_committed


def _was_cut(connection: Connection) -> bool:
    """Whether it is closed, and not by the cancellation that is being handled."""
    return connection.closed and not isinstance(sys.exception(), asyncio.CancelledError)


def taking_up(source: Source) -> str:
    """The statement with which a transaction takes up the source's role, if it has one."""
    role = source.role()
    return f"set local role {sql.Identifier(role).as_string()}" if role else ""


def raise_if_lost(connection: Connection, error: Exception, is_repeatable: bool = False) -> None:
    """Raises OutcomeUnknown if the error says only that the connection was lost or cut."""
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        connection.pgconn.finish()  # After a failover, a new connection may reach the new primary.
    elif means_lost(connection, error):
        is_late = deadlines.has_cut(connection)
        cause = "the server did not answer in time" if is_late else "the connection was lost"
        which = "this call" if is_repeatable else "a call with an idempotency key"
        raise OutcomeUnknown(
            f"{cause} in mid-call, so the outcome is unknown; {which} is safe to repeat",
            {"timed_out": is_late},
        ) from error


def raise_if_aborted(connection: Connection) -> None:
    """COMMIT would roll an aborted transaction back, and report success."""
    if connection.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise WeirError(
            "the function caught a database error and carried on, so nothing was committed",
            {"code": "transaction_aborted"},
        )
