"""pgweir's migrations as yoyo steps, and a yoyo backend that applies them in one transaction."""

import uuid
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Any

import psycopg
from yoyo.backends.core.postgresql import PostgresqlPsycopgBackend
from yoyo.connections import parse_uri
from yoyo.migrations import Migration, MigrationList

from pgweir.schema import scripts


def apply_step(version: int, connection: Any) -> None:
    """What a file in `migrations/` does, on a connection of psycopg or psycopg2.

    Stock yoyo commits after each step, and a schema between two steps is of no use to callers. So
    there the first step that is missing brings the others along, and they then find nothing to do.
    """
    is_ours = isinstance(connection, _OpenTransaction)
    _run(connection, scripts.step_sql(version) if is_ours else scripts.install_sql(version - 1))


def clean_up(connection: Any) -> None:
    """What stock yoyo does once the steps are committed."""
    _run(connection, scripts.clean_up_sql())


def apply_missing(connection: psycopg.Connection[Any], version: int) -> list[str]:
    """Applies and records the steps after this version, in the open transaction. Returns their ids.

    Other tools apply the same SQL and leave no record, so the records first follow the version.
    """
    steps = {  # not by yoyo's own reader, which takes a folder's name for a pattern
        number: Migration(path.stem, str(scripts.MIGRATIONS / f"{path.stem}.py"), None)
        for number, path in scripts.step_files().items()
    }
    there = MigrationList(step for number, step in steps.items() if number <= version)
    missing = MigrationList(step for number, step in steps.items() if number > version)

    connection.execute("set local client_min_messages = warning")
    # First, since yoyo drops a table of its own, for which Citus would wait for callers for ever.
    connection.execute(scripts.locks_sql().encode())
    connection.execute("create schema if not exists weir_migrations")
    backend = _Backend(connection)
    backend.mark_migrations(backend.to_apply(there))
    backend.unmark_migrations(backend.to_rollback(missing))
    pending = backend.to_apply(missing)
    backend.apply_migrations(pending)
    return [step.id for step in pending]


def _run(connection: Any, script: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(script)


class _OpenTransaction:
    """All that yoyo needs of a connection, which cannot end the transaction that it is in."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.cursor = connection.cursor

    def commit(self) -> None:
        """Does nothing. yoyo calls this after it has made its tables."""


class _Backend(PostgresqlPsycopgBackend):  # type: ignore[misc]
    """yoyo inside our transaction, with its tables in schema `weir_migrations`."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._given = connection
        super().__init__(parse_uri("postgresql+psycopg://"), "_yoyo_migration")

    def connect(self, dburi: object) -> _OpenTransaction:
        return _OpenTransaction(self._given)

    def init_connection(self, connection: object) -> None:
        self._given.execute("set local search_path = weir_migrations, pg_temp")

    def copy(self) -> AbstractContextManager["_Backend"]:
        return nullcontext(self)

    def transaction(self, rollback_on_exit: bool = False) -> AbstractContextManager[object]:
        return self._given.transaction(force_rollback=rollback_on_exit)

    def lock(self, timeout: int = 0) -> AbstractContextManager[None]:
        """No lock: the transaction has one. yoyo's is a row, which outlives a killed process."""
        return nullcontext()

    def get_log_data(self, migration: Any = None, operation: str = "apply") -> dict[str, Any]:
        """A row of yoyo's log, with the database's user. The system's may have no name."""
        return {
            "id": str(uuid.uuid4()),
            "migration_id": migration and migration.id,
            "migration_hash": migration and migration.hash,
            "username": self._given.info.user,
            "hostname": None,
            "created_at_utc": datetime.now(UTC).replace(tzinfo=None),
            "operation": operation,
        }
