"""The locks that a migration declares: on what it alters, and on what its old code can write.

The second kind makes sure that no write is past its first lock when the new code takes over.
"""

import re
from collections.abc import Iterable
from typing import Any

import psycopg

from scripts.migration.catalog import Code

_NAME = re.compile(r"\bweir\w*\.\w+")
_WRITTEN = re.compile(r"\b(?:insert\s+into|update|delete\s+from)\s+(weir_private\.\w+)", re.I)
_RELATIONS = """
select oid, oid::regclass::text from pg_class
where relkind in ('r', 'v') and relnamespace::regnamespace::text in ('weir', 'weir_private')"""
_HELD = """
select relation, case when bool_or(mode = 'AccessExclusiveLock') then 'access ' else '' end
from pg_locks
where pid = pg_backend_pid() and mode ~ '^(Share|ShareRowExclusive|(Access)?Exclusive)Lock'
group by relation"""


def altered_by(db: psycopg.Connection[Any], script: str) -> dict[str, str]:
    """The mode of each lock that keeps writers out while the script runs. It is rolled back."""
    names = dict(db.execute(_RELATIONS).fetchall())
    with db.transaction(force_rollback=True):
        db.execute(script.encode())
        return {names[oid]: f"{kind}exclusive" for oid, kind in db.execute(_HELD) if oid in names}


def written_by(keys: Iterable[str], code: dict[str, Code]) -> set[str]:
    """The tables that these pieces of code can write, through whatever they call."""
    texts = {key.split()[1]: piece.definition or "" for key, piece in code.items()}
    reached: set[str] = set()
    ahead = {key.split()[1] for key in keys}
    while ahead:
        reached |= ahead
        ahead = {name for user in ahead for name in _NAME.findall(texts[user]) if name in texts}
        ahead -= reached
    return {table for name in reached for table in _WRITTEN.findall(texts[name])}
