-- What `pgweir doctor` reports. Each check returns nothing when all is well.

create type weir.health_finding as (
  topic text,
  severity text,
  message text
);

comment on type weir.health_finding is
'`severity` is problem if a limit may not hold or work is not getting done, and else warning.';

-- On Citus this asks every worker. One that is down is left to node_findings to report.
create function weir_private.keys_wait_for_sweep(overdue timestamptz) returns boolean
language plpgsql as $$
begin
  return exists (select from weir_private.limits_due(overdue))
    or weir_private.next_owner_due(overdue) is not null;
exception when connection_failure then
  return false;
end
$$;

-- Schedules and upkeep that were due before `overdue`, and schedules that have failed.
create function weir_private.sweep_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'sweep', 'problem', format(
    'stalled: %s schedule(s) of lifecycle %s are overdue, the oldest since %s',
    count(*), lifecycle, weir_private.utc_text(min(due_at)))
  from weir_private.schedules join weir_private.lifecycles using (lifecycle)
  where due_at < overdue and due_at < 'infinity' and attached group by lifecycle
  union all
  select 'sweep', 'warning', 'stalled: expired grants, lapsed limits or old jobs wait for it'
  where weir_private.keys_wait_for_sweep(overdue)
     or exists (select from weir_private.tickets where sweep_at < overdue)
     or exists (select from weir_private.old_jobs(overdue))
  union all
  select 'sweep', 'warning',
         format(
           '%s schedule(s) of lifecycle %s have failed; see weir.schedules', count(*), lifecycle)
  from weir_private.schedules where status = 'failed' group by lifecycle
$$;

-- Lifecycles that the sweep cannot work on, and adoption that has got no further since `overdue`.
-- That is a problem where rows should be expiring.
create function weir_private.progress_findings(overdue timestamptz)
returns setof weir.health_finding language sql as $$
  select 'sweep', case when f.is_problem then 'problem' else 'warning' end, f.message
  from weir_private.sweep_progress p
  join weir_private.lifecycles l on l.lifecycle = p.lifecycle
  cross join lateral (select l.definition @? '$.states.*.ttl') rules (has_ttl)
  cross join lateral (
    select p.faulty_since < overdue, format(
      'lifecycle %s is passed over, and tried again, since %s: %s',
      l.lifecycle, weir_private.utc_text(p.faulty_since), p.fault)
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
      l.lifecycle, coalesce(p.missed_error, 'they were locked'))
    where p.missed <> '{}' and (p.missed_error is not null or p.stepped_at < overdue)
  ) f (is_problem, message)
  where l.attached
$$;

-- Stalled and paused queues, and buried jobs. A backlog that workers are getting through is not a
-- stall.
create function weir_private.queue_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'queue', 'problem', format(
    'stalled: no worker has taken %s job(s) named %s in queue %s, the oldest due since %s',
    count(*) filter (where is_overdue), job, queue,
    weir_private.utc_text(min(run_at) filter (where is_overdue)))
  from weir.jobs,
       lateral (select (status = 'pending' and greatest(run_at, created_at) < overdue)
                       or claimed_until < overdue) due (is_overdue)
  where queue not in (select p.queue from weir_private.paused_queues p)
  group by queue, job
  having bool_or(is_overdue) and coalesce(max(coalesce(claimed_until, finished_at)) < overdue, true)
  union all
  select 'queue', 'warning', format('queue %s is paused', queue) from weir_private.paused_queues
  union all
  select 'queue', 'warning', format('%s job(s) named %s are buried', count(*), job)
  from weir_private.jobs where phase = 'buried' group by job
$$;

-- Lifecycles that are not being enforced, and append-only triggers that are disabled.
create function weir_private.trigger_findings() returns setof weir.health_finding
language sql as $$
  select 'triggers', 'problem', message
  from weir_private.lifecycles l, weir_private.misfit(l) message
  where l.attached and message is not null
  union all
  select 'triggers',
         case when t.is_missing and t.relation <> to_regclass(l.table_sql) then 'warning'
              else 'problem' end,
         format('trigger %s on %s is %s; define lifecycle %s again', t.name, t.relation,
                case when t.is_missing then 'missing' else 'disabled' end, l.lifecycle)
  from weir_private.lifecycles l, weir_private.idle_triggers(l) t
  where l.attached and weir_private.misfit(l) is null
  union all
  select 'triggers', 'problem', weir_private.lost_message(lost)
  from weir_private.lost_lifecycles() lost
  union all
  select 'triggers', 'warning', format('lifecycle %s is detached', lifecycle)
  from weir_private.lifecycles where not attached
  union all
  select 'triggers', 'problem', format('trigger %s on %s is disabled', tgname, tgrelid::regclass)
  from pg_trigger
  where tgfoid = 'weir_private.refuse_rewrite'::regproc and tgenabled not in ('O', 'A')
$$;

-- Quotas that have no index to count by.
create function weir_private.index_findings() returns setof weir.health_finding
language sql as $$
  select distinct 'indexes', 'warning',
         format('a quota of lifecycle %s has no index to count by; run: %s', l.lifecycle, fix)
  from weir_private.lifecycles l, weir_private.quotas_of(l.lifecycle) q,
       weir_private.missing_index(l, q.quota) fix
  where fix is not null
$$;

-- Rights of PUBLIC, and roles with a level that could forge records.
create function weir_private.grant_findings() returns setof weir.health_finding
language sql as $$
  select 'grants', 'problem', format(
    'PUBLIC has rights on %s object(s), such as %s; weir.reset_access() removes them',
    count(*), min(object))
  from weir_private.granted where grantee = 0 having count(*) > 0
  union all
  select distinct 'grants', 'problem',
         format(
           'role %s has a level and can reach schema weir_private, so it could forge records', r)
  from weir.access_levels a, weir_private.roles_that_could_forge(a.role) r
$$;

-- Processes that wait for a lock. Their queries are left out, since the caller may have no right to
-- read them.
create function weir_private.lock_findings() returns setof weir.health_finding
language sql as $$
  select 'locks', 'warning', format(
    'process %s (%s) is blocked by process %s (%s)',
    waiter.pid, waiter.usename, blocker_pid, concat_ws(', ', blocker.usename, blocker.state))
  from pg_stat_activity waiter
  cross join unnest(pg_blocking_pids(waiter.pid)) blocker_pid
  left join pg_stat_activity blocker on blocker.pid = blocker_pid
  where waiter.datname = current_database()
$$;

-- What is wrong on the workers of a Citus cluster. `pgweir distribute` gives it a body.
create function weir_private.node_findings(overdue timestamptz) returns setof weir.health_finding
language plpgsql as $$ begin return; end $$;

create function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all select * from weir_private.progress_findings(overdue)
         union all select * from weir_private.queue_findings(overdue)
         union all select * from weir_private.trigger_findings()
         union all select * from weir_private.index_findings()
         union all select * from weir_private.grant_findings()
         union all select * from weir_private.lock_findings()
         union all select * from weir_private.node_findings(overdue)
       ) f
$$;

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, blocked processes, and Citus workers that are out of step. Work is stalled
once it is `patience` overdue.';
