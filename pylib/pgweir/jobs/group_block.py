"""The block that opens a group of jobs, and closes it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.client import Calls
from pgweir.errors import InvalidArgument
from pgweir.jobs.groups import JobGroupRecord
from pgweir.middleware.context import Clients

Item = Mapping[str, Any] | None


class JobGroup:
    """What `Jobs.group` returns. Its block, `with` or `async with`, opens and closes the group.

    An exception in the block cancels the group, since some of its members would be missing.
    """

    def __init__(self, clients: Clients, connection: object, then: Item, on_failure: Item) -> None:
        self._clients, self._connection, self._jobs = clients, connection, (then, on_failure)
        self._group_id: int | None = None

    @property
    def group_id(self) -> int:
        """The id, for the `group` option, and for a client's `get_job_group` elsewhere."""
        if self._group_id is None:
            raise InvalidArgument("the group is not open yet: use it in a `with` statement")
        return self._group_id

    def read(self) -> JobGroupRecord:
        """The group as it stands now, with its counts."""
        return self._weir().get_job_group(self.group_id)

    async def read_async(self) -> JobGroupRecord:
        """`read` for asyncio."""
        return await self._async_weir().get_job_group(self.group_id)

    def cancel(self) -> None:
        """Ends the group and cancels its members. Raises InvalidArgument if it has completed."""
        self._weir().cancel_job_group(self.group_id)

    async def cancel_async(self) -> None:
        """`cancel` for asyncio."""
        await self._async_weir().cancel_job_group(self.group_id)

    def __enter__(self) -> Self:
        self._group_id = self._weir().open_job_group(*self._jobs)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None:
                return self._weir().close_job_group(self.group_id)
            with suppress(Exception):  # as in a transaction that has failed, and takes it along
                self.cancel()
        finally:
            self._connection = None  # It may go back to a pool.

    async def __aenter__(self) -> Self:
        self._group_id = await self._async_weir().open_job_group(*self._jobs)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None:
                return await self._async_weir().close_job_group(self.group_id)
            with suppress(Exception):
                await self.cancel_async()
        finally:
            self._connection = None

    def _weir(self) -> Calls[Executor]:
        weir = self._clients.weir
        return weir if self._connection is None else weir.using(self._connection)

    def _async_weir(self) -> Calls[AsyncExecutor]:
        weir = self._clients.async_weir
        return weir if self._connection is None else weir.using(self._connection)
