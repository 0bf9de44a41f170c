"""The block in which a transaction may load rows past the rules for plain writes."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Generic

from pgweir.calls.call import Call, Rows, scalar, select
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.group import E
from pgweir.errors import InvalidArgument


class Import(Generic[E]):
    """What `Lifecycle.importing` returns. Use it in `with`, or for an async client `async with`."""

    def __init__(self, executor: E, beginning: Call[None], ending: Call[None]) -> None:
        self._executor, self._beginning, self._ending = executor, beginning, ending

    def __enter__(self: "Import[Executor]") -> None:
        _require_kind(self._executor, Executor, "async with")
        self._executor.run(self._beginning)
        self._executor.run(_STILL_OPEN)

    def __exit__(self: "Import[Executor]", kind: object, error: object, traceback: object) -> None:
        with _after(error):
            self._executor.run(self._ending)

    async def __aenter__(self: "Import[AsyncExecutor]") -> None:
        _require_kind(self._executor, AsyncExecutor, "with")
        await self._executor.run(self._beginning)
        await self._executor.run(_STILL_OPEN)

    async def __aexit__(
        self: "Import[AsyncExecutor]", kind: object, error: object, traceback: object
    ) -> None:
        with _after(error):
            await self._executor.run(self._ending)


def _require_kind(executor: object, kind: type, otherwise: str) -> None:
    if not isinstance(executor, kind):
        raise InvalidArgument(
            f"with this client, use `{otherwise}` for an import", {"code": "wrong_kind_of_with"}
        )


def _after(error: object) -> AbstractContextManager[None]:
    """The block's error may have aborted the transaction, and must not be hidden by a second."""
    return nullcontext() if error is None else suppress(Exception)


def _require_transaction(rows: Rows) -> None:
    if not scalar(rows)["is_open"]:
        raise InvalidArgument(
            "an import lasts for one transaction, and none is open; "
            "use weir.run(...), or weir.using(connection) inside a transaction",
            {"code": "needs_transaction"},
        )


# Beginning an import gives the transaction an id. In autocommit, the next statement has none.
_STILL_OPEN = select(
    "select pg_catalog.pg_current_xact_id_if_assigned() is not null as is_open",
    _require_transaction,
)
