"""Writes the unreleased migration: sql/upgrade/, around the difference between two databases.

One database has the released migrations, and the other is built from sql/. Code that can change in
place does, so users' views on it stay. The rest moves to a schema for retired code, which frees its
names without touching what depends on it. sql/operations/old_calls.sql takes it from there.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import psycopg

from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from pgweir.schema.scripts import expand, latest_version, step_files
from scripts.migration.catalog import Code, read_code
from scripts.migration.locks import altered_by, written_by
from scripts.migration.source import code_statements

ROOT = Path(__file__).parent.parent
SQL = ROOT / "sql"
*RELEASED, MIGRATION = step_files().values()
RETIRED = f"weir_retired_{latest_version()}"
HEADER = "-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.\n"
_ROUTINE = re.compile(r"(create|create or replace|comment on) (function|procedure) ")


def retire(db: psycopg.Connection[Any], wanted: dict[str, Code]) -> Iterator[str]:
    """Retires what is gone or cannot change in place, and then what has that in its signature."""
    while statements := [
        f"alter {key} set schema {RETIRED}{key.split()[1].split('.')[0].removeprefix('weir')};"
        for key, code in sorted(read_code(db).items())
        if key not in wanted or not code.can_become(wanted[key])
    ]:
        db.execute("".join(statements).encode())
        yield "\n".join(statements)


def renew(present: dict[str, Code], wanted: dict[str, Code]) -> Iterator[str]:
    """The statements of sql/, in their order, for the code that is missing or differs."""
    for verb, key, statement in code_statements(expand(SQL / "install.sql")):
        old, new = present.get(key), wanted[key]
        if old is None:
            yield statement
        elif verb == "comment on":
            if old.comment != new.comment:
                yield statement
        elif key.startswith("type"):
            for column in new.interface[len(old.interface) :]:
                yield f"alter {key} add attribute {column};"
        elif old.differs_from(new):
            yield statement.replace("create", "create or replace", 1)


def keep_functions_local(statements: Iterable[str]) -> Iterator[str]:
    """Keeps Citus from sending functions to its workers before they have been adapted to it."""
    for are_functions, run in groupby(statements, lambda text: bool(_ROUTINE.match(text))):
        if are_functions:
            yield "set local citus.enable_ddl_propagation = off;"
        yield from run
        if are_functions:
            yield "set local citus.enable_ddl_propagation = on;"


def steps(released: psycopg.Connection[Any], wanted: dict[str, Code]) -> str:
    """The statements that take the released schema to the wanted one."""
    schemas = "".join(f"create schema {RETIRED}{part};\n" for part in ("", "_caller", "_private"))
    before = f"{schemas}\n{expand(SQL / 'upgrade' / 'before.sql')}"
    with released.transaction(force_rollback=True):
        released.execute(before.encode())
        retired = list(retire(released, wanted))
        renewed = keep_functions_local(renew(read_code(released), wanted))
        return "\n\n".join([before, *retired, *renewed, expand(SQL / "upgrade" / "after.sql")])


def lock_lines(released: psycopg.Connection[Any], wanted: dict[str, Code], script: str) -> str:
    """The lines that declare the script's locks, which are taken before any step runs."""
    old = read_code(released)
    changed = {key for key in old if key not in wanted or old[key].differs_from(wanted[key])}
    modes = dict.fromkeys(written_by(changed, old), "exclusive") | altered_by(released, script)
    created = re.findall(r"^create \w+ ([\w.]+)", expand(SQL / "lifecycles" / "install.sql"), re.M)
    if set(created) & {*modes, *(key.split()[1] for key in changed)}:
        modes["governed tables"] = "exclusive"
    return "".join(f"-- Locks {name} in {mode} mode.\n" for name, mode in sorted(modes.items()))


def database(cluster: Cluster, name: str, *scripts: Path) -> psycopg.Connection[Any]:
    """A connection to a new database, in which the scripts have run."""
    with connect(cluster.dsn()) as server:
        server.execute(f"create database {name}".encode())
    db = connect(cluster.dsn(name))
    for script in scripts:
        db.execute(expand(script).encode())
    return db


def migration_text() -> str:
    """The whole migration, worked out on a private server."""
    with (
        Cluster({"fsync": "off"}) as cluster,
        database(cluster, "current", SQL / "install.sql") as current,
        database(cluster, "released", *RELEASED) as released,
    ):
        wanted = read_code(current)
        script = steps(released, wanted)
        return f"{HEADER}{lock_lines(released, wanted, script)}\n{script}"


if __name__ == "__main__":
    MIGRATION.write_text(migration_text(), encoding="utf-8")
