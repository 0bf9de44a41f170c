"""Installing, upgrading and distributing the schema, from the SQL that ships with the package."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psycopg

from pgweir.db.dsn import connect
from pgweir.errors import SchemaMissing, WeirError
from pgweir.text import printable

MIGRATIONS = Path(__file__).parent / "migrations"
_OLDEST_SERVER = 150000
_LOCK = f"pg_catalog.pg_advisory_xact_lock({int.from_bytes(b'pgweir')})"
# A query, since to_regprocedure could answer from a cache that was filled before the lock was held.
_IS_INSTALLED = """exists (
    select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
    where n.nspname = 'weir' and p.proname = 'schema_version')"""
_IS_DISTRIBUTED = "pg_catalog.to_regclass('weir_node.routes') is not null"
_CITUS_CODE = ("originals", "tables", "routing", "plumbing", "plan", "code", "levels", "health")
# Format 1 kept its version in a row, which a schema-only restore leaves out.
_VERSION = "coalesce(weir.schema_version(), 1)"


@cache
def _migration_files() -> dict[int, Path]:
    return {int(path.name.split("_")[1]): path for path in sorted(MIGRATIONS.glob("*.sql"))}


def latest_version() -> int:
    """The schema version that this package needs."""
    return max(_migration_files())


def _citus_sql(*names: str) -> str:
    folder = Path(__file__).parent / "citus"
    return "\n".join((folder / f"{name}.sql").read_text(encoding="utf-8") for name in names)


def _adapt_again() -> str:
    """PL/pgSQL for the end of an upgrade, whose new code a distributed database must adapt."""
    return f"""if {_IS_DISTRIBUTED} then
    execute $citus${_citus_sql("role", *_CITUS_CODE, "apply")}$citus$;
  end if;"""


def migration_sql(after_version: int = 0) -> str:
    """The SQL that takes a schema at that version to the latest. Run it in one transaction."""
    steps = [
        path.read_text(encoding="utf-8")
        for version, path in _migration_files().items()
        if version > after_version
    ]
    last = f"do $pgweir$ begin {_adapt_again()} end $pgweir$;"
    return "\n".join([_citus_sql("before"), *steps, last] if steps else [])


def install_sql() -> str:
    """One statement that applies whichever migrations the database lacks, one caller at a time.

    It also gives back the lifecycles that a schema-only restore has left without their rows,
    and makes a database that was dumped from Citus a plain one.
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
{_citus_sql("before")}  if {_IS_INSTALLED} then
    v_version := {_VERSION};
  end if;
{steps}  if v_version = {latest_version()} then
    perform weir_private.restore_lifecycles();
    return;
  end if;
  {_adapt_again()}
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
    with _connect(dsn) as connection, connection.transaction():
        version = _lock_schema(connection)
        _execute(connection, install_sql())
    return [path.stem for number, path in _migration_files().items() if number > version]


def distribute(dsn: str = "") -> None:
    """Spreads credits by owner and limits by key over the workers of a Citus cluster.

    The rows move in one transaction, which calls wait for. It is safe to run again, and to kill.
    Raises WeirError, and changes nothing, if the cluster is not ready or it cannot get its locks.
    """
    with _connect(dsn) as connection:
        with connection.transaction():
            if _lock_schema(connection) != latest_version():
                raise SchemaMissing("pgweir's schema is not up to date; run `pgweir migrate`")
            _execute(connection, _citus_sql("before", "role", "checks"))
            if not connection.execute(f"select {_IS_DISTRIBUTED}").fetchone():
                _execute(connection, _citus_sql(*_CITUS_CODE, "prepare"))
        try:
            with connection.transaction():
                _lock_schema(connection)
                _execute(connection, _citus_sql(*_CITUS_CODE, "apply"))
        except WeirError:
            migrate(dsn)  # which undoes the first step
            raise
        _execute(connection, "select weir_node.prepare_workers()")


@contextmanager
def _connect(dsn: str) -> Iterator[psycopg.Connection[Any]]:
    with connect(dsn, prepare_threshold=None, row_factory=psycopg.rows.scalar_row) as connection:
        if connection.info.server_version < _OLDEST_SERVER:
            raise WeirError("pgweir needs PostgreSQL 15 or newer", {"code": "server_too_old"})
        connection.add_notice_handler(_log_warning)
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        yield connection


def _lock_schema(connection: psycopg.Connection[Any]) -> int:
    """Waits for others who change the schema, and returns its version; 0 if it is not there."""
    connection.execute(f"select {_LOCK}")
    is_installed = connection.execute(f"select {_IS_INSTALLED}").fetchone()
    return int(connection.execute(f"select {_VERSION}").fetchall()[0]) if is_installed else 0


def _log_warning(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        logging.getLogger("pgweir").warning("%s", printable(notice.message_primary or ""))


def _execute(connection: psycopg.Connection[Any], script: str) -> None:
    try:
        connection.execute(script.encode())
    except psycopg.Error as error:
        detail = error.diag.message_detail or ""
        if detail.startswith('{"code"'):  # the script's own refusal, which may have many lines
            raise WeirError(str(error.diag.message_primary), json.loads(detail)) from error
        raise
