"""The data that the benchmarks start from."""

import json
import time

from bench.harness import Bench

OWNERS, LISTINGS_PER_USER, QUOTA = 1000, 10, 6
_OWNED_TABLES = """
    select c.oid::regclass::text,
           string_agg(quote_ident(a.attname), ', ') filter (where a.attname <> 'owner')
    from pg_class c join pg_attribute a on a.attrelid = c.oid
    where c.relnamespace = 'weir_private'::regnamespace and c.relkind = 'r'
      and a.attnum > 0 and not a.attisdropped and a.attgenerated = ''
    group by c.oid having bool_or(a.attname = 'owner')"""


def fund(bench: Bench, owners: int = OWNERS) -> None:
    bench.run(f"""select count(*) from generate_series(1, {owners}) n,
                  weir.add_credits('user:' || n, 10000000000)""")


def add_history(bench: Bench, owner: str, entries: int) -> None:
    for start in range(0, entries, 10_000):
        changes = [{"owner": owner, "amount": 10**6}] * min(entries - start, 10_000)
        bench.run("select count(*) from weir.modify_credits_batch(%s)", json.dumps(changes))


def copy_first_owner(bench: Bench, owners: int) -> None:
    """Gives `user:2` up to this number a copy of every row that `user:1` has."""
    for table, columns in bench.db.execute(_OWNED_TABLES).fetchall():
        bench.run(f"""insert into {table} (owner, {columns})
                      select 'user:' || copy, {columns}
                      from generate_series(2, {owners}) copy, {table} where owner = 'user:1'
                      order by copy""")


def ledger_floor(bench: Bench) -> None:
    bench.run("""
        create table floor_owners (like weir_private.credit_owners including all)
          with (fillfactor = 50);
        create table floor_entries (like weir_private.credit_entries including all);
        insert into floor_owners select * from weir_private.credit_owners;
        insert into floor_entries select * from weir_private.credit_entries""")


def listings_table(bench: Bench, name: str, rows: int, one_user: bool = False) -> None:
    """Each user has five active listings, which are even, and the rest closed."""
    per_user = max(rows, LISTINGS_PER_USER) if one_user else LISTINGS_PER_USER
    bench.run(f"""
        create table {name} (id bigint not null, user_id integer not null, status text not null);
        insert into {name}
        select n, n / {per_user},
               case when n % 2 = 0 and n % {per_user} < 10 then 'active' else 'closed' end
        from generate_series(0, {rows - 1}) n;
        alter table {name} add primary key (id);
        create index on {name} (user_id) where status = 'active'""")


def listings(bench: Bench, name: str, rows: int, one_user: bool = False) -> float:
    """A table and a lifecycle of this name. Returns the seconds that attaching took."""
    listings_table(bench, name, rows, one_user)
    definition = {
        "name": name,
        "table": name,
        "key": "id",
        "column": "status",
        "initial": "closed",
        "states": {"closed": {}, "active": {"quotas": [{"max": QUOTA, "scope": ["user_id"]}]}},
        "transitions": {
            "reopen": {"from": ["closed"], "to": "active"},
            "close": {"from": ["active"], "to": "closed"},
        },
    }
    start = time.perf_counter()
    bench.run("select weir.define_lifecycle(%s)", json.dumps(definition))
    seconds = time.perf_counter() - start
    # The state of a table long in use, which adoption would take minutes to reach.
    bench.run(f"""
        insert into weir_private.records (
          lifecycle, subject, state, version, entered_at, first_history_id, counters)
        select '{name}', id, status, 0, now(), 0, '{{}}' from {name};
        insert into weir_private.quota_locks
        select distinct (quota).quota_id, hash_record_extended(row(user_id), 0), 1
        from {name}, weir_private.quotas_of('{name}')""")
    return seconds
