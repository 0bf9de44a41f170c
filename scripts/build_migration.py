"""Writes the unreleased migration: sql/upgrade/, around the difference between two databases.

One database has the released migrations, and the other is built from sql/. Code that can change in
place does, so users' views on it stay. The rest moves to the schema weir_retired, which frees its
names without touching what depends on it, and is dropped once the new code is there.
"""

import re
import subprocess
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import psycopg

from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from scripts.migration.catalog import Code, read_code
from scripts.migration.source import code_statements, expand

ROOT = Path(__file__).parent.parent
INSTALL = ROOT / "sql" / "install.sql"
UPGRADE = ROOT / "sql" / "upgrade"
MIGRATION = ROOT / "migrations" / "pgweir_0002_upgrade.sql"
RELEASED = [path for path in sorted(MIGRATION.parent.glob("*.sql")) if path != MIGRATION]
HEADER = "-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.\n"
_ROUTINE = re.compile(r"(create|create or replace|comment on) (function|procedure) ")


def retire(db: psycopg.Connection[Any], wanted: dict[str, Code]) -> Iterator[str]:
    """Retires what is gone or cannot change in place, and then what has that in its signature."""
    while statements := [
        f"alter {key} set schema weir_retired;"
        for key, code in sorted(read_code(db).items())
        if key not in wanted or not code.can_become(wanted[key])
    ]:
        db.execute("".join(statements).encode())
        yield "\n".join(statements)


def renew(present: dict[str, Code], wanted: dict[str, Code]) -> Iterator[str]:
    """The statements of sql/, in their order, for the code that is missing or differs."""
    for verb, key, statement in code_statements(expand(INSTALL)):
        old, new = present.get(key), wanted[key]
        if old is None:
            yield statement
        elif verb == "comment on":
            if old.comment != new.comment:
                yield statement
        elif key.startswith("type"):
            for column in new.interface[len(old.interface) :]:
                yield f"alter {key} add attribute {column};"
        elif (old.interface, old.definition) != (new.interface, new.definition):
            yield statement.replace("create", "create or replace", 1)


def keep_functions_local(statements: Iterable[str]) -> Iterator[str]:
    """Keeps Citus from sending functions to its workers before they have been adapted to it."""
    for are_functions, run in groupby(statements, lambda text: bool(_ROUTINE.match(text))):
        if are_functions:
            yield "set local citus.enable_ddl_propagation = off;"
        yield from run
        if are_functions:
            yield "set local citus.enable_ddl_propagation = on;"


def database(cluster: Cluster, name: str, *scripts: Path) -> psycopg.Connection[Any]:
    """A connection to a new database, in which psql has run the scripts."""
    with connect(cluster.dsn()) as server:
        server.execute(f"create database {name}".encode())
    files = [f"--file={script}" for script in scripts]
    psql = [str(cluster.binaries / "psql"), "-qX1", "-vON_ERROR_STOP=1", *files, cluster.dsn(name)]
    subprocess.run(psql, check=True, stdout=subprocess.DEVNULL)
    return connect(cluster.dsn(name))


def migration_text() -> str:
    """The whole migration, worked out on a private server."""
    before, after = expand(UPGRADE / "before.sql"), expand(UPGRADE / "after.sql")
    with (
        Cluster({"fsync": "off"}) as cluster,
        database(cluster, "current", INSTALL) as current,
        database(cluster, "released", *RELEASED) as released,
    ):
        wanted = read_code(current)
        released.execute(before.encode())
        retired = list(retire(released, wanted))
        renewed = keep_functions_local(renew(read_code(released), wanted))
        return "\n\n".join([HEADER, before, *retired, *renewed, after])


if __name__ == "__main__":
    MIGRATION.write_text(migration_text(), encoding="utf-8")
