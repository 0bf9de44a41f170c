"""Writes the facts that the Python package needs about the SQL functions."""

import json
import re
from itertools import takewhile
from typing import Any

import psycopg

from pgweir.calls.catalog import CATALOG
from pgweir.cluster import scratch_database
from pgweir.db.dsn import connect
from scripts.migration.catalog import read_code
from scripts.migration.locks import written_by

_FUNCTIONS = """
select proname, array(
         select array[proargnames[place], typname::text]
         from unnest(proargtypes::oid[]) with ordinality a (type, place)
         join pg_type t on t.oid = a.type order by place),
       coalesce(weir_private.keys_of_call(proname), weir_private.keys_of_call('try_' || proname))
         is not null
from pg_proc where pronamespace = 'weir'::regnamespace and proname !~ '^try_' order by 1"""
# The kind of key that a parameter is, if its function writes this table.
_KINDS = {
    "owner": {"credit_owners": "owner"},
    "from_owner": {"credit_owners": "owner"},
    "to_owner": {"credit_owners": "owner"},
    "key": {"rate_buckets": "rate", "lease_keys": "lease", "breakers": "breaker"},
}
_SLOW = re.compile(
    r"(verify|redact|prune|adopt|sweep)_\w+|\w+_(lifecycle|access|batch)"
    r"|apply_transitions|check_health|configure_money|credit_usage|enqueue_jobs"
    r"|(retry|cancel)_jobs|cancel_job_group"
)


def _locks(parameters: dict[str, str], written: set[str]) -> list[str]:
    return [
        kind
        for name in takewhile(_KINDS.__contains__, parameters)
        for table, kind in _KINDS[name].items()
        if f"weir_private.{table}" in written
    ]


def catalog_text(db: psycopg.Connection[Any]) -> str:
    code, lines = read_code(db), []
    for name, pairs, is_batched in db.execute(_FUNCTIONS).fetchall():
        facts: dict[str, Any] = {"parameters": dict(pairs)}
        if _SLOW.fullmatch(name):
            facts["is_slow"] = True
        elif locks := _locks(dict(pairs), written_by([f"function weir.{name}"], code)):
            facts["locks"] = locks
        if is_batched or name == "spend_rate_limit":
            facts["batch"] = "run_calls" if is_batched else "spend_rate_limit_batch"
        lines.append(f"{json.dumps(name)}: {json.dumps(facts)}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    with scratch_database() as dsn, connect(dsn) as connection:
        CATALOG.write_text(catalog_text(connection), encoding="utf-8")
