"""What must be true after a run, worked out from the journal and the rows that were written."""

from pathlib import Path
from typing import Any

import psycopg

from stress.audit import credits, jobs, lifecycles, limits, orders, streams, subscriptions, writes
from stress.audit.allowances import count_wrong_balances

_SUBJECTS = writes, credits, subscriptions, streams, lifecycles, orders, limits, jobs
_QUERIES = {name: sql for subject in _SUBJECTS for name, sql in subject.CHECKS.items()}


def audit(db: psycopg.Connection[Any], journal: Path) -> dict[str, int]:
    """The number of violations of each check. Leaves the journal in a temporary table."""
    _load(db, journal)
    with db.transaction():
        # The sweep still runs, and a function would otherwise see a later moment than its query.
        db.execute("set transaction isolation level repeatable read")
        db.execute(writes.WRITTEN)
        found = {name: db.execute(sql.encode()).fetchall()[0][0] for name, sql in _QUERIES.items()}
        return found | {"every allowance had the balance of its model": count_wrong_balances(db)}


def _load(db: psycopg.Connection[Any], journal: Path) -> None:
    db.execute("""
        create temporary table journal (
          kind text, key text, outcome text, writes integer, used bigint, limit_key text,
          hits integer, since numeric, until numeric, delivered integer, abandoned integer,
          happened_at timestamptz, error text, ended_at numeric)""")
    with db.cursor().copy("copy journal from stdin") as copy:
        copy.write(journal.read_bytes())
    db.execute(writes.DOUBT_LAST_BLOCKS)
    db.execute("set work_mem = '256MB'; set jit = off; analyze")
