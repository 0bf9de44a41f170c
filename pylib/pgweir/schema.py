"""Installing and upgrading the schema, from the migrations that ship with the package."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psycopg
from yoyo import read_migrations
from yoyo.backends.core.postgresql import PostgresqlPsycopgBackend
from yoyo.connections import parse_uri

from pgweir.db.dsn import connect
from pgweir.errors import WeirError

MIGRATIONS = Path(__file__).parent / "migrations"
_OLDEST_SERVER = 150000
_MIGRATION_LOCK = int.from_bytes(b"pgweir")


def _number(migration_name: str) -> int:
    return int(migration_name.split("_")[1])


def _migration_files() -> dict[int, Path]:
    return {_number(path.name): path for path in sorted(MIGRATIONS.glob("*.sql"))}


def latest_version() -> int:
    return max(_migration_files())


def migration_sql(after_version: int = 0) -> str:
    """The SQL that takes a schema at that version to the latest. Run it in one transaction."""
    return "\n".join(
        path.read_text(encoding="utf-8")
        for version, path in _migration_files().items()
        if version > after_version
    )


def install_sql() -> str:
    """One statement that applies whichever migrations the database lacks, under migrate's lock."""
    steps = "".join(
        f"if v_version < {version} then "
        f"execute $migration${path.read_text(encoding='utf-8')}$migration$; end if;\n"
        for version, path in _migration_files().items()
    )
    return f"""do $pgweir$
declare
  v_version integer := 0;
begin
  perform pg_advisory_xact_lock({_MIGRATION_LOCK});
  if to_regprocedure('weir.schema_version()') is not null then
    v_version := weir.schema_version();
  end if;
{steps}end
$pgweir$"""


def installed_version(connection: psycopg.Connection[Any]) -> int:
    """The database's schema version, or 0 if pgweir is not installed."""
    cursor = psycopg.Cursor(connection, row_factory=psycopg.rows.scalar_row)
    if not cursor.execute("select to_regprocedure('weir.schema_version()')").fetchone():
        return 0
    return int(cursor.execute("select weir.schema_version()").fetchall()[0])


def migrate(dsn: str = "") -> list[str]:
    """Applies the migrations that the database lacks, and returns their names.

    Safe to run twice, from several processes at once, and after being killed. It holds a session
    lock, so it needs a direct connection, not one through a transaction pooler.
    """
    with connect(dsn, prepare_threshold=None) as connection:
        if connection.info.server_version < _OLDEST_SERVER:
            raise WeirError("pgweir needs PostgreSQL 15 or newer", {"code": "server_too_old"})
        connection.execute("select pg_advisory_lock(%s)", [_MIGRATION_LOCK])
        connection.execute("create schema if not exists weir_private")
        return _apply(_Backend(connection), installed_version(connection))


def _apply(backend: Any, version: int) -> list[str]:
    backend.init_database()
    backend.break_lock()  # yoyo's lock is a row, which outlives a killed process
    migrations = read_migrations(str(MIGRATIONS))  # type: ignore[no-untyped-call]
    # A migration records its version in its own transaction. yoyo's mark comes later, or never if
    # the SQL was applied by another tool, so the version is what counts.
    backend.mark_migrations(backend.to_apply(migrations).filter(lambda m: _number(m.id) <= version))
    pending = migrations.filter(lambda m: _number(m.id) > version)
    backend.unmark_migrations(backend.to_rollback(pending))
    backend.apply_migrations(pending)
    return [migration.id for migration in pending]


class _Backend(PostgresqlPsycopgBackend):
    """Keeps yoyo on the connection that holds the lock, so that the two can only die together."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._locked = connection
        self.schema = "weir_private"
        super().__init__(parse_uri("postgresql+psycopg://"), "_yoyo_migration")  # type: ignore[no-untyped-call]

    def connect(self, dburi: object) -> psycopg.Connection[Any]:
        return self._locked

    def copy(self) -> AbstractContextManager["_Backend"]:
        return nullcontext(self)
