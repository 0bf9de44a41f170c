"""The jobs ran as they were meant to. Each query counts violations."""

CHECKS = {
    "every job ran, and completed unless it was cancelled": """
        select count(*) from weir.jobs j left join (select distinct job, key from runs) r
          on r.job = j.job
          and r.key = coalesce(args ->> 'key', args ->> 'history_id', job_id::text)
        where (r.key is null or status <> case
            when args -> 'cancelled' = 'true' then 'cancelled' else 'completed' end)
          and not (j.job = 'tick' and status in ('pending', 'running'))
          and not exists (select from groups g where g.group_id = j.group_id and failures > 0)""",
    "each group ended once, with `then` or else with `on_failure`": """
        select count(*) from groups left join (
          select args ->> 'group', string_agg(job, ' ') from weir.jobs
          where args ? 'group' group by 1
        ) endings (key, jobs) using (key)
        where jobs is distinct from case failures when 0 then 'then' else 'on_failure' end""",
    "no `then` came before the last member of its group had ended": """
        select count(*) from groups g
        join weir.jobs ending on ending.job = 'then' and ending.args ->> 'group' = g.key
        join weir.jobs member on member.group_id = g.group_id
        where not exists (
          select from runs r where r.job = 'member' and r.key = member.job_id::text
            and r.ended_at < ending.created_at)""",
    "no subprocess outlived its job": "select count(*) from runs where job = 'orphan'",
    # Each second without a job adds one to `missed`, and a second with two takes one off. That may
    # happen once, since the job of a late tick can be written just after the next second begins.
    "the schedule ticked, and never faster than once a second": """
        select count(*) filter (where missed < most - 1) + (count(*) = 0)::integer from (
          select missed, max(missed) over (order by created_at) from (
            select created_at,
                   floor(extract(epoch from created_at)) - row_number() over (order by created_at)
            from weir.jobs where job = 'tick'
          ) ticks (created_at, missed)
        ) running (missed, most)""",
    "no two jobs of one key overlapped": """
        select count(*) from (
          select started_at < lag(ended_at) over (partition by lane order by started_at)
          from runs where lane is not null
        ) pairs (overlap) where overlap""",
}
