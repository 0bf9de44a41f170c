"""Installing, upgrading and distributing the schema, from the SQL that ships with the package."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from pgweir.db.dsn import connect
from pgweir.errors import SchemaMissing, WeirError
from pgweir.schema import scripts
from pgweir.schema.scripts import MIGRATIONS, install_sql, latest_version
from pgweir.text import printable

__all__ = ["MIGRATIONS", "distribute", "install_sql", "latest_version", "migrate"]


def migrate(dsn: str = "") -> list[str]:
    """Applies the migrations that the database lacks, and returns their names.

    It is one transaction, and leaves nothing on its connection. So it is safe to run through a
    pooler, twice, or from several processes at once, and safe to kill. Raises WeirError, and
    changes nothing, if it cannot get its locks or an object of yours is in the way.
    """
    from pgweir.schema.steps import apply_missing  # here, since no client needs yoyo loaded

    with _connect(dsn) as connection:
        with connection.transaction():
            version = _begin(connection)
            applied = apply_missing(connection, version) if version < latest_version() else []
            connection.execute(scripts.finish_sql().encode())
        connection.execute(scripts.clean_up_sql().encode())
        if applied and _is_distributed(connection):
            _copy_code_to_shards(connection)
    return applied


def distribute(dsn: str = "") -> None:
    """Spreads credits by owner and limits by key over the workers of a Citus cluster.

    The rows move in one transaction, which calls wait for. It is safe to run again, and to kill.
    Raises WeirError, and changes nothing, if the cluster is not ready or it cannot get its locks.
    """
    with _connect(dsn) as connection:
        with connection.transaction():
            _begin_distributing(connection)
            connection.execute(scripts.citus_sql("role", "checks").encode())
            if not _is_distributed(connection):
                connection.execute(scripts.citus_sql(*scripts.CITUS_CODE, "prepare").encode())
        try:
            with connection.transaction():
                connection.execute(f"select {scripts.LOCK}")
                connection.execute(scripts.citus_sql(*scripts.CITUS_CODE, "apply").encode())
                connection.execute("select weir_private.turn_away_waiting_calls()")
        except psycopg.Error:
            migrate(dsn)  # which undoes the first step
            raise
        connection.execute("select weir_node.prepare_workers()")
        connection.execute(scripts.clean_up_sql().encode())
        _copy_code_to_shards(connection)


def _is_distributed(connection: psycopg.Connection[Any]) -> bool:
    return bool(connection.execute(f"select where {scripts.IS_DISTRIBUTED}").rowcount)


def _copy_code_to_shards(connection: psycopg.Connection[Any]) -> None:
    template = scripts.citus_sql("enlist", "generated/copies")
    with connection.transaction():
        connection.execute(f"select {scripts.LOCK}")
        connection.execute("select weir_node.make_copies(%s)", [template])


def _begin(connection: psycopg.Connection[Any]) -> int:
    """Waits for others who change the schema, and returns its version; 0 if it is not there."""
    connection.execute(scripts.begin_sql().encode())
    return int(connection.execute(f"select {scripts.OLD_VERSION}").fetchall()[0][0])


def _begin_distributing(connection: psycopg.Connection[Any]) -> None:
    version = _begin(connection)
    if version != latest_version():
        cure = "run `pgweir migrate`" if version < latest_version() else "use a newer package"
        raise SchemaMissing(f"pgweir's schema is at version {version}; {cure}")


@contextmanager
def _connect(dsn: str) -> Iterator[psycopg.Connection[Any]]:
    """A connection on which a script's own refusal, which may have many lines, is a WeirError."""
    with connect(dsn) as connection:
        connection.add_notice_handler(_log_warning)
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        try:
            yield connection
        except psycopg.Error as error:
            detail = error.diag.message_detail or ""
            if detail.startswith('{"code"'):
                raise WeirError(str(error.diag.message_primary), json.loads(detail)) from error
            raise


def _log_warning(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        logging.getLogger("pgweir").warning("%s", printable(notice.message_primary or ""))
