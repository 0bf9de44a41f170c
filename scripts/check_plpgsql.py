"""Runs plpgsql_check on every PL/pgSQL function, in a scratch database."""

import sys

from pgweir.cluster import scratch_database
from pgweir.db.dsn import connect

# With a lifecycle in place, the code that is generated for it gets checked too.
LIFECYCLE = """
create table posts (id bigint primary key, author text, status text, deleted boolean);
select weir.define_lifecycle('{
  "name": "post", "table": "posts", "key": "id", "column": "status", "soft_delete": "deleted",
  "initial": "draft", "transitions": {},
  "states": {"draft": {"quotas": [{"max": 1, "scope": ["author"]}]}}}')
"""

# A trigger function is checked against each table that uses it. The fields of a `record`
# parameter are unknown until it is called, so such a function cannot be checked. Newer versions
# also warn of a function that calls a more volatile one, as ours do to raise or to read the clock.
PROBLEMS = """
select p.oid::regproc, c.lineno, c.level, c.message
from pg_proc p
join pg_language l on l.oid = p.prolang and l.lanname = 'plpgsql'
left join pg_trigger t on t.tgfoid = p.oid
cross join plpgsql_check_function_tb(
  p.oid, coalesce(t.tgrelid, 0), fatal_errors => false, extra_warnings => false,
  oldtable => t.tgoldtable, newtable => t.tgnewtable) c
where p.pronamespace::regnamespace::text ~ '^weir(_caller|_private|_node|_shard_1.*)?$'
  and (p.prorettype <> 'trigger'::regtype or t.oid is not null)
  and not 'record'::regtype = any (p.proargtypes)
  and c.message !~ '^routine is marked as '
order by p.proname, c.lineno
"""


def main() -> None:
    with scratch_database() as dsn, connect(dsn) as connection:
        connection.execute("create extension plpgsql_check")
        connection.execute(LIFECYCLE)
        problems = connection.execute(PROBLEMS).fetchall()
    for function, line, level, message in problems:
        print(f"{function}:{line}: {level}: {message}")
    print(f"plpgsql_check: {len(problems)} problems")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
