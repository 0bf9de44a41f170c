"""Installing and upgrading the schema, from the migrations that ship with the package."""

import json
from pathlib import Path
from typing import Any

import psycopg

from pgweir.db.dsn import connect
from pgweir.errors import WeirError

MIGRATIONS = Path(__file__).parent / "migrations"
_OLDEST_SERVER = 150000
_MIGRATION_LOCK = int.from_bytes(b"pgweir")
# A query, where to_regprocedure could answer from a cache that is older than the lock.
_IS_INSTALLED = """exists (
  select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
  where n.nspname = 'weir' and p.proname = 'schema_version')"""
# Format 1 kept its version in a row, which a schema-only restore leaves out.
_VERSION = "coalesce(weir.schema_version(), 1)"


def _number(migration_name: str) -> int:
    return int(migration_name.split("_")[1])


def _migration_files() -> dict[int, Path]:
    return {_number(path.name): path for path in sorted(MIGRATIONS.glob("*.sql"))}


def latest_version() -> int:
    """The schema version that this package needs."""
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
  if {_IS_INSTALLED} then
    v_version := {_VERSION};
  end if;
{steps}end
$pgweir$"""


def installed_version(connection: psycopg.Connection[Any]) -> int:
    """The database's schema version, or 0 if pgweir is not installed."""
    cursor = psycopg.Cursor(connection, row_factory=psycopg.rows.scalar_row)
    if not cursor.execute(f"select {_IS_INSTALLED}").fetchone():
        return 0
    return int(cursor.execute(f"select {_VERSION}").fetchall()[0])


def migrate(dsn: str = "") -> list[str]:
    """Applies the migrations that the database lacks, and returns their names.

    It is one transaction and leaves nothing on its connection. So it is safe through a pooler,
    twice, from several processes at once, and when it is killed.
    """
    with connect(dsn, prepare_threshold=None) as connection:
        if connection.info.server_version < _OLDEST_SERVER:
            raise WeirError("pgweir needs PostgreSQL 15 or newer", {"code": "server_too_old"})
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        with connection.transaction():
            connection.execute("select pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
            version = installed_version(connection)
            _apply(connection, migration_sql(version))
    return [path.stem for number, path in _migration_files().items() if number > version]


def _apply(connection: psycopg.Connection[Any], script: str) -> None:
    try:
        connection.execute(script.encode())
    except psycopg.Error as error:
        detail = error.diag.message_detail or ""
        if detail.startswith('{"code"'):  # the migration's own refusal, in several lines
            raise WeirError(str(error.diag.message_primary), json.loads(detail)) from error
        raise
