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

-- Owners with an entry from the future. On Citus, a worker that is down is left to node_findings.
create function weir_private.clock_findings(patience interval) returns setof weir.health_finding
language plpgsql as $$
declare
  v_limit timestamptz := weir_private.add_utc(weir_private.now(), patience);
begin
  return query
  select 'clock', 'warning', format(
    '%s owner(s), such as %s, wrote while the clock was ahead; until %s their entries bear that '
    'time, and their holds do not lapse', count(*), weir_private.quoted(min(o.owner)),
    weir_private.utc_text(max(o.at))) collate "default"
  from (select e.owner, max(e.created_at) as at from weir_private.credit_entries e
        where e.created_at > v_limit group by e.owner) o
  having count(*) > 0;
exception when connection_failure then
  return;
end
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
  from weir_private.lost_lifecycles() lost where not weir_private.is_subscriber()
  union all
  select 'triggers', 'problem', format('lifecycle %s, at %s: %s', l.lifecycle, p.path, p.message)
  from weir_private.lifecycles l, weir_private.family_problems(l.definition) p where l.attached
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

-- Objects of ours that are not the installing role's, as after an upgrade by one of its members,
-- and tables with a lifecycle that it may not read in full.
create function weir_private.ownership_findings() returns setof weir.health_finding
language sql as $$
  select 'ownership', 'problem', format(
    '%s object(s) belong to role %s and not to the installing role, such as %s; run '
    '`pgweir migrate`', count(*), o.owner::regrole, min(pg_describe_object(o.classid, o.objid, 0)))
  from weir_private.belongings o
  where o.owner <> (select nspowner from pg_namespace where nspname = 'weir')
  group by o.owner
  union all
  select 'ownership', 'problem', format(
    'the installing role %s may not select from %s, the table of lifecycle %s',
    n.nspowner::regrole, l.table_sql, l.lifecycle)
  from weir_private.lifecycles l, pg_namespace n
  where n.nspname = 'weir' and l.attached
    and not has_any_column_privilege(n.nspowner, to_regclass(l.table_sql), 'select')
  union all
  select 'ownership', 'problem', format(
    'row-level security on %s applies to the installing role %I, so lifecycle %s cannot work; give '
    'that role BYPASSRLS', l.table_sql, current_user, l.lifecycle)
  from weir_private.lifecycles l where l.attached and row_security_active(to_regclass(l.table_sql))
$$;

-- What a move has left undone, and sequences that are behind.
create function weir_private.replication_findings() returns setof weir.health_finding
language sql as $$
  select 'replication', 'problem',
         format('sequence %s would repeat ids; weir.skip_used_ids() moves it on', ids)
  from weir_private.sequences_behind() ids
  union all
  select 'replication', 'warning',
         'this database is a subscriber; send it no calls, and run no worker or sweep on it, '
         'until the subscription is dropped'
  where weir_private.is_subscriber()
  union all
  select 'replication', 'problem',
         format('%s table(s) %s, such as %s', count(*), fault, min(relation::text))
  from (
    select oid::regclass from pg_class
    where relnamespace = 'weir_private'::regnamespace and relkind = 'r'
    union
    select to_regclass(table_sql) from weir_private.lifecycles where attached
  ) needed (relation), lateral (
    -- A partitioned table may be subscribed to as a whole, or by its partitions.
    select case when count(*) = 0 then 'are in no subscription'
                when bool_or(srsubstate not in ('s', 'r')) then 'are not copied yet' end
    from pg_subscription_rel
    where srrelid = relation or srrelid in (select weir_private.descendants(relation))
  ) state (fault)
  where weir_private.is_subscriber() and relation is not null and fault is not null
  group by fault
  union all
  select 'replication', 'problem', format(
    'lifecycle %s was defined again after the schema was copied; run `pgweir migrate` once the '
    'subscription is dropped', lifecycle)
  from weir_private.stale_lifecycles()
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

create function weir_private.check_health(patience interval, caller name)
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all
         select * from weir_private.progress_findings(overdue, weir_private.can_manage(caller))
         union all select * from weir_private.clock_findings(patience)
         union all select * from weir_private.queue_findings(overdue)
         union all select * from weir_private.trigger_findings()
         union all select * from weir_private.index_findings()
         union all select * from weir_private.grant_findings()
         union all select * from weir_private.ownership_findings()
         union all select * from weir_private.replication_findings()
         union all select * from weir_private.lock_findings()
         union all select * from weir_private.node_findings(overdue)
       ) f
$$;

create function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding language sql
return weir_private.check_health(patience, current_user);

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, wrong owners, an unfinished move by logical replication, blocked processes,
entries from the future, and Citus workers that are out of step. Work is stalled once it is
`patience` overdue.';
