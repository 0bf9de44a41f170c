"""The tables agree with what each client was told. Each query counts violations."""

WRITTEN = """
    create temporary table written (key, place, amount) as
    select description, owner, amount from weir.credit_entries where description ~ '^[0-9]'
    union all
    select reason, subject, 0 from weir_private.history where reason is not null
    union all
    select args ->> 'key', job, 0 from weir.jobs where args ? 'key'
    union all
    select key, 'listings', 0 from listings where key is not null
    union all
    select key, owner, 0 from plan_changes
    union all
    select key, 'groups', 0 from groups;

    create temporary table totals as
    select key, count(*) as times, count(distinct place) as places, sum(amount) as amount
    from written group by key;
    analyze totals"""
"""Gathers the rows that bear a key. A key starts with a digit, and belongs once in each place."""

DOUBT_LAST_BLOCKS = """
    update journal set outcome = 'unknown' from killed_clients k
    where kind like '% block' and outcome <> 'error' and split_part(key, '.', 2) = k.pid::text
      and extract(epoch from k.killed_at) - ended_at between -1 and 15"""
"""A block that meets a fault leaves its end to the keeper, which a kill soon after takes along."""

CHECKS = {
    "no call failed in an unexpected way": "select count(*) from journal where outcome = 'error'",
    "every acknowledged write is there": """
        select count(*) from journal left join totals using (key)
        where outcome = 'accepted' and coalesce(times, 0) <> writes""",
    "no write is there twice": "select count(*) from totals where times > places",
    "nothing was written by a call that was refused or aborted": """
        select count(*) from journal join totals using (key)
        where outcome in ('refused', 'aborted')""",
    "each ticket, hold block and late usage was charged what it used": """
        select count(*) from journal left join totals using (key)
        where outcome in ('accepted', 'cancelled') and used <> -coalesce(amount, 0)""",
    "no block left its hold or ticket open, even if cancelled": """
        select count(*) from journal join weir.credit_holds on description = key
        where outcome in ('accepted', 'cancelled', 'refused')
          and used is not null and captured is null""",
    "no block left its lease held, even if cancelled": """
        select count(*) from journal join weir_private.lease_holders using (key)
        where outcome in ('accepted', 'cancelled', 'refused')""",
}
