"""Calls on SQLAlchemy's async connections and Sessions, each of which wraps a plain one."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from pgweir.adapters.sqlalchemy import SqlAlchemyLink, autocommits, roll_back_if_open
from pgweir.calls.call import Rows
from pgweir.calls.cancellation import despite_cancellation
from pgweir.db.links import AsyncLink

T = TypeVar("T")


class AsyncSqlAlchemyLink(AsyncLink):
    """An AsyncConnection, an AsyncSession or an async_scoped_session."""

    TARGETS = (AsyncConnection, AsyncSession, async_scoped_session)

    def __init__(self, target: AsyncConnection | AsyncSession | async_scoped_session[Any]) -> None:
        self._target = target

    def _current(self) -> AsyncConnection | AsyncSession:
        return self._target() if isinstance(self._target, async_scoped_session) else self._target

    async def _run(self, step: Callable[[SqlAlchemyLink], T]) -> T:
        return await self._current().run_sync(lambda plain: step(SqlAlchemyLink(plain)))

    async def driver_connection(self) -> object:
        return await self._run(SqlAlchemyLink.driver_connection)

    async def parameters(self) -> dict[str, str]:
        return await self._run(SqlAlchemyLink.parameters)

    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        return await self._run(lambda link: link.fetch(sql, arguments, prepare))

    @asynccontextmanager
    async def transaction_if_none(self) -> AsyncIterator[None]:
        target, connection = self._current(), await self._run(SqlAlchemyLink.connection)
        if not await target.run_sync(lambda _: autocommits(connection)):
            yield
            return
        try:
            await target.run_sync(lambda _: connection.exec_driver_sql("begin"))
            yield
            await target.run_sync(lambda _: connection.exec_driver_sql("commit"))
        finally:
            await despite_cancellation(target.run_sync(lambda _: roll_back_if_open(connection)))

    async def is_broken(self) -> bool:
        return await self._run(SqlAlchemyLink.is_broken)
