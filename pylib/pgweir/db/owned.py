"""The executor for transactions that the wrapper owns, and so may retry."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

from pgweir.calls.call import Call, Dialogue, Rows
from pgweir.calls.executor import Executor, finished
from pgweir.db.borrowed import Borrowed
from pgweir.db.deadlines import deadlines
from pgweir.db.driver import means_lost
from pgweir.db.links import OwnConnection, PsycopgLink, send
from pgweir.db.options import Options
from pgweir.db.pools import Connection, Pool
from pgweir.db.retries import Attempts, transaction_attempts
from pgweir.db.sources import Source
from pgweir.errors import InvalidArgument, OutcomeUnknown, WeirError

T = TypeVar("T")


class Owned(Executor):
    """Runs each call in a transaction of its own.

    `side` serves the side calls of longer transactions. It has its own pool, because transactions
    that each hold one of this pool's connections would otherwise wait for ever for a second.
    """

    def __init__(self, pool: Pool, options: Options, side: Executor | None = None) -> None:
        self.pool, self.options, self.side = pool, options, side or self

    def fetch(self, call: Call[Any]) -> Rows:
        deadline = self.options.deadline(call)
        attempts = Attempts(self.options.attempts, call.repeatable, deadline)
        while True:
            try:
                return self._send(call, deadline)
            except Exception as error:
                time.sleep(attempts.pause_after(error))

    def _send(self, call: Call[Any], deadline: float) -> Rows:
        pool, connection = self.pool.take(deadline)
        try:
            deadlines.start(connection, deadline)
            link = connection.link if type(connection) is OwnConnection else PsycopgLink(connection)
            statement = self.options.statement(call, deadline)
            if not (role := taking_up(self.pool.source)) and connection.autocommit:
                return send(link, *statement, self.options)
            with connection.transaction():
                if role:
                    connection.execute(role.encode(), prepare=False)
                return send(link, *statement, self.options)
        except psycopg.Error as error:
            raise_if_lost(connection, error)
            raise
        finally:
            deadlines.stop(connection)
            self.pool.give_back(pool, connection)

    def converse(self, dialogue: Dialogue[T]) -> T:
        with transaction_attempts(self.options.attempts, dialogue.repeatable) as attempts:
            return attempts.run(lambda: self.transact(lambda inner: inner.converse(dialogue)))

    def transact(self, work: Callable[["InTransaction"], T], isolation: str | None = None) -> T:
        """Calls `work` once in a transaction, with an executor for it."""
        with self._transaction(self.options.opening(isolation)) as connection:
            inner = InTransaction(connection, self.options, self.side)
            try:
                result = finished(work(inner), "use AsyncWeir")
            finally:
                inner.has_ended = True
            raise_if_aborted(connection)
        inner.is_committed = True
        return result

    @contextmanager
    def _transaction(self, opening: str) -> Iterator[Connection]:
        """Its beginning and its end have a deadline each. What the user sends between has none."""
        pool, connection = self.pool.take(deadline := self.options.deadline())
        try:
            with deadlines(connection, deadline), connection.transaction():
                connection.execute(
                    f"{opening};{taking_up(self.pool.source)}".encode(), prepare=False
                )
                deadlines.stop(connection)
                try:
                    yield connection
                finally:
                    deadlines.start(connection, self.options.deadline())
        except psycopg.Error as error:
            raise_if_lost(connection, error)
            raise
        finally:
            self.pool.give_back(pool, connection)

    def for_keeper(self) -> Executor:
        return self._keepers if self.side is self else self.side.for_keeper()

    @cached_property
    def _keepers(self) -> Executor:
        return Owned(Pool(self.pool.source, self.options, 1), self.options)

    def close(self) -> None:
        self.pool.close()
        if self.side is not self:
            self.side.close()


class Lent:
    """A connection that is a transaction's only while that lasts. Then it may be anyone's."""

    has_ended = False
    is_committed = False

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @property
    def connection(self) -> Any:
        """The connection. Raises InvalidArgument once the transaction has ended."""
        if self.has_ended:
            raise InvalidArgument(
                "the transaction that this came from has ended; use the client itself",
                {"code": "transaction_ended"},
            )
        return self._connection


class InTransaction(Lent, Borrowed):
    """Sends calls in a transaction of the wrapper's. After its commit, each commits by itself."""

    def __init__(self, connection: Connection, options: Options, side: Executor) -> None:
        Lent.__init__(self, connection)
        Borrowed.__init__(self, PsycopgLink(connection), options, side)

    def fetch(self, call: Call[Any]) -> Rows:
        if call.side:
            return super().fetch(call)
        if self.is_committed:
            return self.for_side_calls().fetch(call)
        with deadlines(self.connection, self.options.deadline(call)):
            return super().fetch(call)

    def converse(self, dialogue: Dialogue[T]) -> T:
        if self.is_committed:
            return self.for_side_calls().converse(dialogue)
        return Executor.converse(self, dialogue)

    def is_broken(self) -> bool:
        return not self.has_ended and super().is_broken()


def taking_up(source: Source) -> str:
    """The statement with which a transaction takes up the source's role, if it has one."""
    role = source.role()
    return f"set local role {sql.Identifier(role).as_string()}" if role else ""


def raise_if_lost(connection: psycopg.BaseConnection[Any], error: Exception) -> None:
    """Raises OutcomeUnknown if the error says only that the connection was lost or cut."""
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        connection.pgconn.finish()  # After a failover, a new connection may reach the new primary.
    elif means_lost(connection, error):
        is_late = deadlines.has_cut(connection)
        cause = "the server did not answer in time" if is_late else "the connection was lost"
        raise OutcomeUnknown(
            f"{cause} in mid-call, so the outcome is unknown; "
            "a call with an idempotency key is safe to repeat",
            {"timed_out": is_late},
        ) from error


def raise_if_aborted(connection: psycopg.BaseConnection[Any]) -> None:
    """COMMIT would roll an aborted transaction back, and report success."""
    if connection.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise WeirError(
            "the function caught a database error and carried on, so nothing was committed",
            {"code": "transaction_aborted"},
        )
