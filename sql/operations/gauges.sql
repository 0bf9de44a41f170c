-- What `pgweir metrics` serves. Each query reads a partial index or a small table, so finished jobs
-- and settled holds cost nothing, however many there are.

-- Unfinished and buried jobs by queue, name and state. A scheduled job whose time has come counts
-- as due, since only a worker makes it ready, and there may be none. For the same reason a
-- throttled one has been due since its gate was.
create function weir_private.job_counts(at timestamptz)
returns table (queue text, job text, state text, jobs bigint, due_since timestamptz)
language sql stable as $$
  select j.queue, j.job, 'due', count(*), min(j.run_at)
  from weir_private.jobs j where j.phase = 'ready' group by j.queue, j.job
  union all
  select s.queue, s.job, part.state, part.jobs, part.due_since
  from (
    select j.queue, j.job, count(*) as jobs, count(*) filter (where j.run_at <= at) as due,
           min(j.run_at) as first_at
    from weir_private.jobs j where j.phase = 'scheduled' group by j.queue, j.job
  ) s, lateral (
    values ('due', s.due, s.first_at), ('scheduled', s.jobs - s.due, null)
  ) part (state, jobs, due_since)
  where part.jobs > 0
  union all
  select j.queue, j.job, 'throttled', count(*), (
    select min(g.opens_at) from weir_private.job_gates g
    where (g.queue, g.job) = (j.queue, j.job) and isfinite(g.opens_at) and g.opens_at <= at)
  from weir_private.jobs j where j.phase = 'parked' group by j.job, j.queue
  union all
  select j.queue, j.job, 'running', count(*), null
  from weir_private.jobs j where j.phase = 'running' group by j.queue, j.job
  union all
  select j.queue, j.job, 'buried', count(*), null
  from weir_private.jobs j where j.phase = 'buried' group by j.queue, j.job
$$;

create function weir_private.count_open_holds(at timestamptz) returns bigint
language sql stable as $$
  select count(*) from weir_private.credit_holds where captured is null and expires_at > at
$$;

create function weir_private.count_open_tickets(at timestamptz) returns bigint
language sql stable as $$
  select count(*) from weir_private.ticket where expires_at > at and not is_settled
$$;

-- By bucket, in the ledger's units: what is unpaid, and what is reported and not yet charged.
create function weir_private.sum_usage() returns table (name text, bucket text, amount numeric)
language sql stable as $$
  select 'unpaid_usage', u.bucket, sum(u.amount) from weir_private.unpaid_usage u group by u.bucket
  union all
  select 'reported_usage', r.bucket, sum(r.used) from weir_private.usage_reports r group by r.bucket
$$;

create function weir_private.count_failing_breakers() returns bigint
language sql as $$ select count(*) from weir.breakers $$;

-- The rows of weir.gauges. It is a function because a view cannot have planner settings.
create function weir_private.read_gauges()
returns table (name text, labels jsonb, value double precision)
language sql security definer set search_path = pg_catalog, pg_temp :by_key as $$
  with clock (at) as (select weir_private.now()),
  counts as (select * from weir_private.job_counts((select at from clock)))
  select 'jobs', jsonb_build_object('queue', queue, 'job_name', job, 'state', state), sum(jobs)
  from counts group by queue, job, state
  union all
  select 'queue_age_seconds', jsonb_build_object('queue', queue),
         coalesce(extract(epoch from (select at from clock) - min(due_since)), 0)
  from counts group by queue
  union all
  select 'queue_paused', jsonb_build_object('queue', queue), 1 from weir_private.paused_queues
  union all
  select gauge.name, jsonb_build_object('lifecycle', l.lifecycle), gauge.value
  from weir_private.lifecycles l, clock, lateral (
    select count(*) as overdue, min(s.due_at) as since from weir_private.schedules s
    where s.lifecycle = l.lifecycle and s.due_at <= clock.at and s.due_at < 'infinity'
  ) due, lateral (
    values ('overdue_schedules', due.overdue),
           ('schedule_age_seconds', coalesce(extract(epoch from clock.at - due.since), 0))
  ) gauge (name, value)
  where l.attached
  union all
  select 'overdue_periodic_jobs', '{}', count(*) from weir_private.periodic_jobs
  where next_tick_at <= (select at from clock)
  union all
  select 'open_holds', '{}', weir_private.count_open_holds((select at from clock))
  union all
  select 'open_tickets', '{}', weir_private.count_open_tickets((select at from clock))
  union all
  select u.name, jsonb_build_object('bucket', u.bucket), u.amount from weir_private.sum_usage() u
  union all
  select 'failing_breakers', '{}', weir_private.count_failing_breakers()
  union all
  -- A breaker's threshold is its caller's. The database knows it only from the jobs that wait.
  select 'open_breakers', '{}', count(distinct g.waits_for ->> 'breaker')
  from weir_private.job_gates g
  where case when g.waits_for ? 'breaker'
    then (weir_private.room_at_gate(g.waits_for, (select at from clock))).room = 0 end
$$;

create view weir.gauges as
select g.name, g.labels, g.value from weir_private.read_gauges() as g;

comment on view weir.gauges is
'Figures for monitoring: the depth and age of queues, overdue schedules, open holds and tickets,
unpaid usage, and breakers. `labels` holds only states and the names of queues, jobs, buckets and
lifecycles.';
