"""Installing and upgrading the schema, from the migrations that ship with the package."""

import json
import logging
from functools import cache
from pathlib import Path

import psycopg

from pgweir.db.dsn import connect
from pgweir.errors import WeirError
from pgweir.text import printable

MIGRATIONS = Path(__file__).parent / "migrations"
_OLDEST_SERVER = 150000
_LOCK = f"pg_catalog.pg_advisory_xact_lock({int.from_bytes(b'pgweir')})"
# A query, since to_regprocedure could answer from a cache that was filled before the lock was held.
_IS_INSTALLED = """exists (
    select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
    where n.nspname = 'weir' and p.proname = 'schema_version')"""
# Format 1 kept its version in a row, which a schema-only restore leaves out.
_VERSION = "coalesce(weir.schema_version(), 1)"


@cache
def _migration_files() -> dict[int, Path]:
    return {int(path.name.split("_")[1]): path for path in sorted(MIGRATIONS.glob("*.sql"))}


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
    """One statement that applies whichever migrations the database lacks, one caller at a time.

    It also gives back the lifecycles that a schema-only restore has left without their rows.
    """
    steps = "".join(
        f"  if v_version < {version} then "
        f"execute $migration${path.read_text(encoding='utf-8')}$migration$; end if;\n"
        for version, path in _migration_files().items()
    )
    return f"""do $pgweir$
declare
  v_version integer := 0;
  v_detail text;
begin
  perform {_LOCK};
  if {_IS_INSTALLED} then
    v_version := {_VERSION};
  end if;
{steps}  if v_version = {latest_version()} then
    perform weir_private.restore_lifecycles();
  end if;
exception when others then  -- raised anew, or its context would quote a whole migration
  get stacked diagnostics v_detail = pg_exception_detail;
  raise exception using errcode = sqlstate, message = sqlerrm, detail = v_detail;
end
$pgweir$"""


def migrate(dsn: str = "") -> list[str]:
    """Applies the migrations that the database lacks, and returns their names.

    It is one transaction, and leaves nothing on its connection. So it is safe to run through a
    pooler, twice, or from several processes at once, and safe to kill. Raises WeirError, and
    changes nothing, if it cannot get its locks or an object of yours is in the way.
    """
    with connect(dsn, prepare_threshold=None, row_factory=psycopg.rows.scalar_row) as connection:
        if connection.info.server_version < _OLDEST_SERVER:
            raise WeirError("pgweir needs PostgreSQL 15 or newer", {"code": "server_too_old"})
        connection.add_notice_handler(_log_warning)
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        with connection.transaction():
            connection.execute(f"select {_LOCK}")
            is_installed = connection.execute(f"select {_IS_INSTALLED}").fetchone()
            version = connection.execute(f"select {_VERSION}").fetchall()[0] if is_installed else 0
            _install(connection)
    return [path.stem for number, path in _migration_files().items() if number > version]


def _log_warning(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        logging.getLogger("pgweir").warning("%s", printable(notice.message_primary or ""))


def _install(connection: psycopg.Connection[object]) -> None:
    try:
        connection.execute(install_sql())
    except psycopg.Error as error:
        detail = error.diag.message_detail or ""
        if detail.startswith('{"code"'):  # the migration's own refusal, which may have many lines
            raise WeirError(str(error.diag.message_primary), json.loads(detail)) from error
        raise
