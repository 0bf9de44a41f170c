"""Runs traffic.py beside an upgrade, and checks what came of its calls."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT

SET_UP = """
create table traffic (id bigint primary key, status text, author bigint default random() * 1e15);
create index on traffic (author);
select weir.define_lifecycle('{
  "name": "traffic", "table": "traffic", "key": "id", "column": "status", "initial": "open",
  "states": {"open": {"quotas": [{"max": 1, "scope": ["author"]}]}, "closed": {}},
  "transitions": {
    "close": {"from": ["open"], "to": "closed"},
    "reopen": {"from": ["closed"], "to": "open", "costs": {"amount": 1, "owner": "traffic:3"},
               "rate_limits": [{"max_hits": 1000000, "per": "1 day", "scope": "subject"}]}}}');
insert into traffic (id) select generate_series(1, 5);
grant all on traffic to public;
select weir.add_credits(owner, 1000000) from unnest('{traffic,traffic:3}'::text[]) owner;
select weir.add_credits('traffic', 1000000, expires_at => '2999-01-01Z');
"""
PLAN = """
select weir.set_allowance('traffic:plan', 1000000);
select weir.set_budget('traffic:plan', '{traffic}', 1000000);
"""
EFFECTS = """
with entries as materialized (
  select owner, kind from weir.credit_entries
  where owner in ('traffic', 'traffic:plan') and amount = -1
), hits as materialized (select hits from weir.rate_limits where key = 'traffic')
select jsonb_object_agg(name, effects) filter (where effects > 0) from (
  select case when owner = 'traffic:plan' then 'admit' else replace(kind, 'capture', 'hold') end,
         count(*)
  from entries group by 1
  union all select 'hit', sum(hits) from hits
  union all select 'enqueue', count(*) from weir.jobs where job = 'traffic'
  union all select 'insert', count(*) from traffic where id >= 100
  union all select 'move', count(*) from weir.lifecycle_history
  where lifecycle = 'traffic' and subject = '1' and kind = 'transition'
) counted (name, effects)"""


@contextmanager
def traffic(db, dsn, old_format, old_python):
    """The released package keeps calling. Each call must succeed, and have its effect once."""

    def wait_for_more():
        print(file=callers.stdin, flush=True)
        callers.stdout.readline()

    db.run(SET_UP + (PLAN if old_format > 1 else ""))
    program = [Path(__file__).with_name("traffic.py"), str(old_format)]
    with old_python(dsn, *program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as callers:
        wait_for_more()
        yield
        wait_for_more()
        report = json.loads(callers.communicate()[0])

    assert not report["package"].startswith(str(ROOT / "pylib"))
    assert report["errors"] == []
    effects = db.value(EFFECTS)
    assert len(effects) == (7 if old_format == 1 else 8)
    assert effects == {name: report["done"][name] for name in effects}
