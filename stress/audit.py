"""What must be true afterwards. Each query counts violations."""

from pathlib import Path
from typing import Any

import psycopg

from stress.client import HITS_PER_KEY

_WRITTEN = """
with written (key, times) as (
  select description, count(*) from weir.credit_entries where description ~ '^[0-9]' group by 1
  union all
  select metadata ->> 'key', count(*) / 2.0 from weir.credit_entries
  where kind = 'transfer' group by 1
  union all
  select reason, count(*) from weir.lifecycle_history where reason is not null group by 1
  union all
  select args ->> 'key', count(*) from weir.jobs
  where job in ('exclusive', 'spawn') group by 1
)"""

CHECKS = {
    "every acknowledged write is there": f"""{_WRITTEN}
        select count(*) from acknowledged a left join written using (key)
        left join listings l on a.kind = 'row:' || l.id
        where a.kind not in ('refused', 'hit') and times is null and l.id is null""",
    "no write is there twice, in part, or after a refusal": f"""{_WRITTEN}
        select count(*) from written left join acknowledged using (key)
        where times <> 1 or kind = 'refused'""",
    "no balance was ever below zero": """
        select count(*) from (
          select sum(amount) over (partition by owner order by entry_id) from weir.credit_entries
        ) running (balance) where balance < 0""",
    "all that is derived from the ledger agrees": "select count(*) from weir.verify_credits()",
    "no transition ever passed the quota": """
        select count(*) from (
          select sum((to_state = 'active')::integer - (from_state = 'active')::integer)
                   over (partition by subject::bigint % 8 order by history_id)
          from weir.lifecycle_history where from_state is not null
        ) running (active) where active > 3""",
    "no plain insert passed the quota": """
        select count(*) from (
          select from listings where status = 'featured' group by user_id having count(*) > 20
        ) too_full""",
    "every row is in the state that its history ends in": """
        select count(*) from listings l where status is distinct from (
          select to_state from weir.subject_history('listing', l.id::text, null, 1))""",
    "every publish has its charge and its job": """
        select count(*) from weir.lifecycle_history h
        left join weir.credit_entries e on (e.owner, e.entry_id) = (charged_owner, charge_entry_id)
        left join weir.jobs j on (j.args -> 'history_id')::bigint = h.history_id
        where h.kind = 'transition' and transition = 'publish'
          and (e.amount is null or j.job is null)""",
    "no rate limit was passed, and no acknowledged hit lost": f"""
        select count(*) filter (where hits > {HITS_PER_KEY})
          + (coalesce(sum(hits), 0)
             < (select count(*) from acknowledged where kind = 'hit'))::integer
        from weir.rate_limits""",
    "every job ran, and completed unless it was cancelled": """
        select count(*) from weir.jobs j left join (select distinct job, key from runs) r
          on r.job = j.job
          and r.key = coalesce(args ->> 'key', args ->> 'history_id', job_id::text)
        where (r.key is null or status <> case
            when args -> 'cancelled' = 'true' then 'cancelled' else 'completed' end)
          and not (j.job = 'tick' and status in ('pending', 'running'))""",
    "no subprocess outlived its job": "select count(*) from runs where job = 'orphan'",
    "the schedule ticked, and no tick made two jobs": """
        select count(*) - count(distinct date_trunc('second', created_at)) + (count(*) = 0)::integer
        from weir.jobs where job = 'tick'""",
    "no two jobs of one key overlapped": """
        select count(*) from (
          select started_at < lag(ended_at) over (partition by lane order by started_at)
          from runs where lane is not null
        ) pairs (overlap) where overlap""",
}


def audit(db: psycopg.Connection[Any], journal: Path) -> dict[str, int]:
    with db.cursor().copy("copy acknowledged from stdin") as copy:
        copy.write(journal.read_bytes())
    db.execute("analyze")
    with db.transaction():
        # The sweep still runs, and a function would otherwise see a later moment than its query.
        db.execute("set transaction isolation level repeatable read")
        return {name: db.execute(query.encode()).fetchall()[0][0] for name, query in CHECKS.items()}
