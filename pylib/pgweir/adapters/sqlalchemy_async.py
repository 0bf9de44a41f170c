"""Calls on SQLAlchemy's async connections and Sessions, each of which wraps a plain one."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from pgweir.adapters.sqlalchemy import SqlAlchemyLink
from pgweir.calls.cancellation import despite_cancellation

T = TypeVar("T")


class AsyncSqlAlchemyLink(SqlAlchemyLink):
    """An AsyncConnection, an AsyncSession or an async_scoped_session."""

    TARGETS = (AsyncConnection, AsyncSession, async_scoped_session)

    def _current(self) -> Any:
        return self._target() if isinstance(self._target, async_scoped_session) else self._target

    async def _run(self, step: Callable[..., T], *arguments: object) -> T:
        result: T = await self._current().run_sync(step, *arguments)
        return result

    async def _clean_up(self, step: Callable[..., None]) -> None:
        await despite_cancellation(self._current().run_sync(step))
