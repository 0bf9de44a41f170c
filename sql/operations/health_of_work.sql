-- The checks of health.sql that find work which is not getting done.

-- On Citus this asks every worker. One that is down is left to node_findings to report.
create function weir_private.keys_wait_for_sweep(overdue timestamptz) returns boolean
language plpgsql as $$
declare
  v_oldest_ticket timestamptz;
begin
  v_oldest_ticket := (select min(expires_at) from weir_private.ticket);
  return v_oldest_ticket < weir_private.forgets_tickets_before(overdue) is true
    or exists (select from weir_private.limits_due(overdue))
    or weir_private.next_owner_due(overdue) is not null
    or weir_private.next_subscriber_due(overdue, '{}') is not null;
exception when connection_failure then
  return false;
end
$$;

-- Schedules and upkeep that were due before `overdue`, schedules that have failed, and a closing
-- that was interrupted.
create function weir_private.sweep_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'sweep', 'problem', format(
    'stalled: %s schedule(s) of lifecycle %s are overdue, the oldest since %s',
    count(*), lifecycle, weir_private.utc_text(min(due_at)))
  from weir_private.schedules join weir_private.lifecycles using (lifecycle)
  where due_at < overdue and due_at < 'infinity' and attached group by lifecycle
  union all
  select 'sweep', 'warning',
         'stalled: expired grants, changed plans, lapsed limits or old jobs wait for it'
  where weir_private.keys_wait_for_sweep(overdue)
     or (select true from weir_private.old_jobs(overdue) j order by j.finished_at limit 1)
  union all
  select 'sweep', 'warning',
         format(
           '%s schedule(s) of lifecycle %s have failed; see weir.schedules', count(*), lifecycle)
  from weir_private.schedules where status = 'failed' group by lifecycle
  union all
  select 'books', 'warning', format(
    'the closing until %s has not finished; run it again', weir_private.utc_text(until))
  from weir_private.closings
  where finished_at is null and until = (select max(until) from weir_private.closings)
$$;

-- Lifecycles that the sweep cannot work on, and adoption that has got no further since `overdue`.
-- That is a problem where rows should be expiring. An error may quote a row, so it is given only
-- with `shows_errors`.
create function weir_private.progress_findings(overdue timestamptz, shows_errors boolean)
returns setof weir.health_finding language sql as $$
  select 'sweep', case when f.is_problem then 'problem' else 'warning' end, f.message
  from weir_private.sweep_progress p
  join weir_private.lifecycles l on l.lifecycle = p.lifecycle
  cross join lateral (select l.definition @? '$.states.*.ttl') rules (has_ttl)
  cross join lateral (
    select case when not shows_errors then 'the manage level sees why' end) withheld (note)
  cross join lateral (
    select p.faulty_since < overdue, format(
      'lifecycle %s is passed over, and tried again, since %s: %s',
      l.lifecycle, weir_private.utc_text(p.faulty_since), coalesce(withheld.note, p.fault))
    where p.fault is not null and (p.is_passing or p.missed <> '{}' or exists (
      select from weir_private.schedules s
      where s.lifecycle = l.lifecycle and s.due_at < 'infinity'
        and s.due_at <= greatest(p.rests_until, weir_private.now())))
    union all
    select has_ttl, format(
      'stalled: rows of lifecycle %s wait to be adopted, since %s',
      l.lifecycle, weir_private.utc_text(p.stepped_at))
    where case when p.is_passing and p.stepped_at < overdue then
      weir_private.may_have_rows_to_adopt(l, p.last_subject) end
    union all
    select has_ttl and p.stepped_at < overdue, format(
      'stalled: %s row(s) of lifecycle %s could not be adopted; %s', cardinality(p.missed),
      l.lifecycle, coalesce(withheld.note, p.missed_error, 'they were locked'))
    where p.missed <> '{}' and (p.missed_error is not null or p.stepped_at < overdue)
  ) f (is_problem, message)
  where l.attached
$$;

-- The queues and names that may have overdue jobs, and of which none has run since `overdue`. A
-- backlog that workers are getting through, or that waits at a gate, is not read.
create function weir_private.neglected_kinds(overdue timestamptz)
returns table (queue text, job text) language sql stable as $$
  (
    select k.queue, k.job from weir_private.ready_kinds() k
    union select k.queue, k.job from weir_private.scheduled_kinds() k where k.due_at < overdue
    union select k.queue, k.job from weir_private.gated_kinds() k where k.due_at < overdue
    union select j.queue, j.job from weir_private.jobs j where j.phase = 'running'
  )
  except select j.queue, j.job from weir_private.jobs j
  where j.phase = 'running' and j.claimed_until >= overdue
  except select j.queue, j.job from weir_private.jobs j
  where j.phase in ('completed', 'skipped') and j.finished_at >= overdue
  except select j.queue, j.job from weir_private.jobs j
  where j.phase = 'buried' and j.finished_at >= overdue
$$;

-- Stalled and paused queues, buried jobs, and groups that nobody has closed.
create function weir_private.queue_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'queue', 'problem', format(
    'stalled: no worker has taken %s job(s) named %s in queue %s, the oldest due since %s',
    count(*), k.job, k.queue, weir_private.utc_text(min(due.since)))
  from weir_private.neglected_kinds(overdue) k, lateral (
    select j.run_at from weir_private.jobs j
    where (j.queue, j.job) = (k.queue, k.job) and (
      (j.phase = 'ready' or j.phase = 'scheduled') and j.run_at < overdue and j.created_at < overdue
      or j.phase = 'running')
    union all
    select g.opens_at from weir_private.job_gates g, lateral (
      select from weir_private.jobs j
      where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked')
        and j.run_at < overdue and j.created_at < overdue offset 0) parked
    where (g.queue, g.job) = (k.queue, k.job) and isfinite(g.opens_at) and g.opens_at < overdue
  ) due (since)
  where k.queue not in (select p.queue from weir_private.paused_queues p)
  group by k.queue, k.job
  union all
  select 'queue', 'warning', format(
    '%s group(s) of jobs, such as %s, have been open for a day', count(*), min(group_id))
  from weir_private.job_groups
  where closed_at is null and created_at < overdue - interval '24 hours' having count(*) > 0
  union all
  select 'queue', 'warning', format('queue %s is paused', queue) from weir_private.paused_queues
  union all
  select 'queue', 'warning', format('%s job(s) named %s are buried', count(*), job)
  from weir_private.jobs where phase = 'buried' group by job
$$;
