-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.
-- Locks governed tables in exclusive mode.
-- Locks weir_private.accessor_branches in exclusive mode.
-- Locks weir_private.batch_items in exclusive mode.
-- Locks weir_private.bound_columns in exclusive mode.
-- Locks weir_private.breakers in exclusive mode.
-- Locks weir_private.budget_watches in exclusive mode.
-- Locks weir_private.column_images in exclusive mode.
-- Locks weir_private.credit_allowances in exclusive mode.
-- Locks weir_private.credit_budgets in exclusive mode.
-- Locks weir_private.credit_draws in exclusive mode.
-- Locks weir_private.credit_entries in exclusive mode.
-- Locks weir_private.credit_grants in exclusive mode.
-- Locks weir_private.credit_owners in exclusive mode.
-- Locks weir_private.credit_pins in exclusive mode.
-- Locks weir_private.credit_subtotals in exclusive mode.
-- Locks weir_private.credit_watches in exclusive mode.
-- Locks weir_private.history in exclusive mode.
-- Locks weir_private.imports in exclusive mode.
-- Locks weir_private.job_gates in exclusive mode.
-- Locks weir_private.jobs in exclusive mode.
-- Locks weir_private.lease_holders in exclusive mode.
-- Locks weir_private.lease_keys in exclusive mode.
-- Locks weir_private.lifecycles in exclusive mode.
-- Locks weir_private.quota_bounds in exclusive mode.
-- Locks weir_private.quota_locks in exclusive mode.
-- Locks weir_private.rate_buckets in exclusive mode.
-- Locks weir_private.receipt_secret in exclusive mode.
-- Locks weir_private.records in exclusive mode.
-- Locks weir_private.renames in exclusive mode.
-- Locks weir_private.schedules in exclusive mode.
-- Locks weir_private.settings in exclusive mode.
-- Locks weir_private.states in exclusive mode.
-- Locks weir_private.sweep_progress in exclusive mode.
-- Locks weir_private.tickets in exclusive mode.
-- Locks weir_private.transition_requests in exclusive mode.
-- Locks weir_private.transitions in exclusive mode.

create schema weir_retired_3;

-- The hand-written part of the unreleased migration that runs before any code changes. It brings
-- the tables from the last released format to what sql/ has.

-- The second migration left this behind if calls were waiting for it.
do $$
begin
  if to_regproc('weir_private.wake_workers') is not null then
    drop function weir_private.wake_workers;
  end if;
end
$$;

-- Format 1 let a row be inserted in any state that no transition charges for entering. Running
-- programs rely on that, so it is written into its definitions, until they are next defined.
update weir_private.lifecycles as l
set definition = l.definition || jsonb_build_object('insert_states', array(
  select s.state from jsonb_object_keys(l.definition -> 'states') as s (state)
  where s.state = l.initial or not exists (
    select from jsonb_each(l.definition -> 'transitions') as t
    where t.value ? 'costs' and t.value ->> 'to' = s.state
      and weir_private.from_states(l.definition, t.value) <> array[s.state]
  )
))
where current_setting('pgweir.old_version', true) = '1'
  and l.attached and not l.definition ? 'insert_states';


alter function weir_private.fail_waiting_calls set schema weir_retired_3;
alter function weir_private.phase_at set schema weir_retired_3;
alter function weir_private.read_clock_while_planning set schema weir_retired_3;
alter function weir_private.reject_old_call set schema weir_retired_3;

set local citus.enable_ddl_propagation = off;

create or replace function weir.schema_version() returns integer
language sql stable
return 3;

create function weir_private.waiting_phase(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready'::weir_private.job_phase else 'scheduled' end;

create or replace function weir_private.fold_job(new weir_private.jobs, on_duplicate text, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_twin weir_private.jobs;
begin
  -- Callers that would change nothing share the lock, and so need not wait for one another.
  if on_duplicate = 'keep' then
    select j.job_id into v_twin.job_id from weir_private.jobs j
    where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
      and j.run_at <= new.run_at and j.priority >= new.priority
    limit 1 for share;
    if found then
      return v_twin.job_id;
    end if;
  end if;

  -- A job that came back from a run may wait beside a newer twin. The newer one takes the change.
  select * into v_twin from weir_private.jobs j
  where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
  order by j.claim limit 1 for no key update;
  if not found then
    return null;
  end if;

  if on_duplicate <> 'debounce' then
    new.run_at := least(new.run_at, v_twin.run_at);
  end if;
  if on_duplicate <> 'keep' then
    -- The attempts that were spent, and the limit that was met, belong to the old arguments.
    v_twin.args := new.args;
    v_twin.attempts := 0;
    v_twin.limit_key := new.limit_key;
    v_twin.replaced_at := at;
  end if;
  update weir_private.jobs j
  set args = v_twin.args, attempts = v_twin.attempts, limit_key = v_twin.limit_key,
      run_at = new.run_at, priority = greatest(j.priority, new.priority),
      replaced_at = v_twin.replaced_at,
      phase = case when j.phase = 'parked' and j.limit_key = v_twin.limit_key then j.phase
                   else weir_private.waiting_phase(new.run_at, at) end
  where j.job_id = v_twin.job_id;
  return v_twin.job_id;
end
$$;

create or replace function weir_private.insert_job(
  new weir_private.jobs, at timestamptz, on_duplicate text default null
) returns weir.enqueue_result language plpgsql as $$
declare
  v_result weir.enqueue_result;
begin
  new := weir_private.valid_job(new, at);
  on_duplicate := weir_private.valid_on_duplicate(on_duplicate, new.dedupe_key);
  -- A rival may insert the same dedupe key between the look and the insert; then look again.
  loop
    if new.dedupe_key is not null then
      v_result.job_id := weir_private.fold_job(new, on_duplicate, at);
      if v_result.job_id is not null then
        v_result.created := false;
        return v_result;
      end if;
    end if;

    insert into weir_private.jobs as j (
      job, args, queue, priority, run_at, max_attempts, backoff, dedupe_key, limit_key, phase,
      created_at, replaced_at, traceparent)
    values (
      new.job, new.args, new.queue, new.priority, new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.waiting_phase(new.run_at, at), at,
      case when on_duplicate <> 'keep' then at end, weir_private.traceparent())
    on conflict (dedupe_key, job) where dedupe_key is not null and phase <= 'ready' and claim = 0
      do nothing
    returning j.job_id into v_result.job_id;
    if found then
      v_result.created := true;
      return v_result;
    end if;
  end loop;
end
$$;

create or replace function weir_private.open_gate(gate weir_private.job_gates, max_jobs bigint, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(gate.waits_for, at);
  v_ids bigint[] := weir_private.lock_jobs_at_gate(gate, 'parked', least(v_limit.room, max_jobs));
begin
  update weir_private.jobs j set phase = weir_private.waiting_phase(j.run_at, at)
  where j.job_id = any (v_ids);

  -- The pause gives the jobs just let out time to take the room that was counted for them.
  update weir_private.job_gates g
  set opens_at = case when v_limit.room > 0 then at + interval '0.1 seconds'
                      else v_limit.retry_at end
  where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue)
    and exists (
      select from weir_private.jobs j
      where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked'));
  if not found then
    delete from weir_private.job_gates g
    where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue);
  end if;
  return cardinality(v_ids);
end
$$;

create or replace function weir_private.end_run(
  job weir_private.jobs, ending weir_private.job_outcome, at timestamptz
) returns void language plpgsql as $$
declare
  v_twin_id bigint;
begin
  if ending.outcome in ('failed', 'buried', 'lapsed') then
    job.errors := weir_private.with_error(job.errors, job.attempts, ending.error, at);
  elsif ending.outcome in ('deferred', 'released') then
    job.attempts := job.attempts - 1;
  end if;

  job.cancel_requested := job.cancel_requested or ending.outcome = 'cancelled';
  if job.cancel_requested then
    job.phase := 'skipped';
    ending.reason := 'cancelled';
  elsif ending.outcome = 'skipped' then
    job.phase := 'skipped';
  elsif ending.outcome in ('deferred', 'released') then
    job.run_at := coalesce(ending.run_at, job.run_at);
  elsif ending.outcome = 'buried' or job.attempts >= job.max_attempts then
    job.phase := 'buried';
  elsif ending.outcome = 'failed' then
    job.run_at := greatest(
      weir_private.add_utc(at, weir_private.backoff_after(job.attempts, job.backoff)),
      ending.run_at);
  end if;

  -- A job that went back to wait could run after its newer twin, and its stale arguments would win.
  if job.phase = 'running' and job.dedupe_key is not null then
    v_twin_id := weir_private.newer_twin(job);
    if v_twin_id is not null then
      job.phase := 'skipped';
      ending.reason := format('superseded by job %s', v_twin_id);
    end if;
  end if;

  update weir_private.jobs j
  set phase = case when job.phase <> 'running' then job.phase
                   when ending.waits_for is not null then 'parked'
                   else weir_private.waiting_phase(job.run_at, at) end,
      finished_at = case when job.phase <> 'running' then at end,
      run_at = weir_private.valid_instant('run_at', job.run_at),
      attempts = job.attempts, errors = job.errors, reason = left(ending.reason, 1000),
      limit_key = coalesce(ending.limit_key, j.limit_key), claimed_until = null,
      recovered = j.recovered or ending.outcome = 'lapsed', cancel_requested = job.cancel_requested
  where j.job_id = job.job_id;
end
$$;

create or replace function weir_private.generate_accessors() returns void
language sql as $$
  select weir_private.write_section(p.oid, section)
  from (values
    ('lock_subject', 'lock_subject'), ('write_subject', 'write_subject'),
    ('write_subject', 'run_hooks'), ('read_facts', 'read_facts'),
    ('try_lock_subject', 'try_lock_subject')
  ) sections (accessor, section)
  join pg_proc p on p.proname = accessor::name and p.pronamespace = 'weir_private'::regnamespace
  where p.prosrc ~ 'Generated from here on'  -- not a namesake that an upgrade has retired
$$;

create or replace function weir_private.recompile_lifecycles() returns void
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.generate_accessors();
  for v_lifecycle in select * from weir_private.lifecycles where attached order by number loop
    if weir_private.bound_table(v_lifecycle) is null then
      perform weir.detach_lifecycle(v_lifecycle.lifecycle);
      raise warning 'the table of lifecycle % is gone, so it is now detached',
        weir_private.quoted(v_lifecycle.lifecycle);
      continue;
    end if;
    v_problems := weir_private.recompile(v_lifecycle);
    perform weir_private.fail('WR102', 'invalid_definition', format(
      'pgweir was not upgraded, since lifecycle %s no longer fits (%s); detach it, define it '
      'again as its table now is, and then upgrade',
      weir_private.quoted(v_lifecycle.lifecycle), v_problems))
    where v_problems is not null;
  end loop;
end
$$;

create function weir_private.reject_old_call(at timestamptz) returns timestamptz
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail('40001', 'upgraded', 'pgweir was upgraded during this call; retry it');
  return at;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir_private.retired_schemas as
select oid, nspname, xmin as made_by from pg_namespace where nspname ~ '^weir_retired(_[0-9]+)?$';

set local citus.enable_ddl_propagation = off;

create function weir_private.turn_away_waiting_calls() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_waiters integer[] := array(
    select pid from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid)));
begin
  if v_waiters = '{}' or pg_get_function_sqlbody('weir_private.now'::regproc) is null then
    return;
  end if;
  execute format($clock$
    create or replace function weir_private.now() returns timestamptz language sql volatile
    return case
      when statement_timestamp() <= %1$L and clock_timestamp() > %1$L
        and (pg_trigger_depth() = 0 or pg_backend_pid() = any (%2$L::integer[]))
        then weir_private.reject_old_call(clock_timestamp())
      else clock_timestamp()
    end$clock$,
    weir_private.utc_text(clock_timestamp()),
    array(select l.pid from pg_locks l join pg_class c on c.oid = l.relation
          where not l.granted and c.relnamespace = 'weir_private'::regnamespace));
end
$$;

create function weir_private.restore_clock() returns void
language plpgsql as $$
begin
  if pg_get_function_sqlbody('weir_private.now'::regproc) ~ 'reject_old_call' then
    create or replace function weir_private.now() returns timestamptz
    language sql volatile return clock_timestamp();
  end if;
end
$$;

create function weir_private.require_unused_old_code() returns void
language sql as $$
  with recursive retired (classid, objid) as (
    select d.classid, d.objid from pg_depend d join weir_private.retired_schemas s
      on d.refclassid = 'pg_namespace'::regclass and d.refobjid = s.oid
    union
    select d.classid, d.objid
    from retired r join pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
    where d.deptype in ('a', 'i')
  )
  select weir_private.fail('2BP01', 'upgrade_blocked',
    'pgweir was not upgraded, since these objects use parts of it that must be made anew; '
    'drop them, upgrade, and create them again:' || string_agg(distinct format(
      E'\n  %s uses %s',
      regexp_replace(pg_describe_object(d.classid, d.objid, d.objsubid), '^rule _RETURN on ', ''),
      regexp_replace(pg_describe_object(d.refclassid, d.refobjid, 0), 'weir_retired\w*\.', '', 'g')
    ), ''))
  from retired r join pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
  where (d.classid, d.objid) not in (select * from retired)
  having count(*) > 0
$$;

create function weir_private.disable_function(old pg_proc) returns void
language plpgsql as $$
declare
  v_is_expanded boolean := old.provolatile = 'i' and not old.proretset
    and (select typtype <> 'p' from pg_type where oid = old.prorettype);
begin
  execute format(
    'create or replace function %s.%I(%s) returns %s ', old.pronamespace::regnamespace, old.proname,
    pg_get_function_arguments(old.oid), pg_get_function_result(old.oid)
  ) || case
    when v_is_expanded then format(
      'language sql immutable '
      'return case when weir_private.reject_old_call(null) is null then null::%s end',
      old.prorettype::regtype)
    else 'language plpgsql security definer set search_path = pg_catalog, pg_temp '
         'as ''begin perform weir_private.reject_old_call(null); end'''
  end;
end
$$;

create function weir_private.argument_counts(function pg_proc) returns int4range
language plpgsql immutable as $$
begin
  return int4range(function.pronargs - function.pronargdefaults, function.pronargs, '[]');
end
$$;

create function weir_private.disable_retired_code() returns void
language plpgsql as $$
declare
  v_old pg_proc;
begin
  foreach v_old in array array(
    select p from pg_proc p join weir_private.retired_schemas s on s.oid = p.pronamespace
    where p.prokind = 'f'
  ) loop
    perform weir_private.disable_function(v_old);
    continue when exists (
      select from pg_proc p
      where p.proname = v_old.proname and p.pronamespace = 'weir_private'::regnamespace
        and weir_private.argument_counts(p) && weir_private.argument_counts(v_old));
    execute format('comment on function %1$s is ''Retired.''; '
                   'alter function %1$s set schema weir_private', v_old.oid::regprocedure);
  end loop;
end
$$;

create function weir_private.has_calls_from_before(upgrade xid) returns boolean
language sql as $$
  select pg_stat_clear_snapshot();
  select exists (
    select from pg_stat_activity
    where datname = current_database() and usesysid is not null and pid <> pg_backend_pid()
      and age(backend_xmin) >= age(upgrade))
$$;

create function weir_private.drop_leftovers(at_once boolean default false) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp set client_min_messages = warning as $$
declare
  v_upgrades xid[] := array(
    select made_by from weir_private.retired_schemas
    union all
    select xmin from pg_proc
    where oid = 'weir_private.now'::regproc and pg_get_function_sqlbody(oid) ~ 'reject_old_call');
  v_statement text;
begin
  if v_upgrades = '{}' then
    return true;
  elsif not at_once and (
    exists (select from unnest(v_upgrades) u where weir_private.has_calls_from_before(u))
    or not pg_try_advisory_xact_lock(x'706777656972'::bigint)  -- the lock of the migrations
  ) then
    return false;
  end if;

  perform set_config('citus.multi_shard_modify_mode', 'sequential', true);
  perform weir_private.restore_clock();
  foreach v_statement in array array(
    select 'drop function if exists ' || oid::regprocedure from pg_proc
    where pronamespace = 'weir_private'::regnamespace
      and obj_description(oid, 'pg_proc') = 'Retired.'
    union all
    select format('drop schema if exists %I cascade', nspname) from weir_private.retired_schemas
  ) loop
    execute v_statement;
  end loop;
  return true;
end
$$;

create function weir_private.retire_old_code() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.restore_clock();
  perform weir_private.require_unused_old_code();
  if not weir_private.drop_leftovers() then
    perform weir_private.disable_retired_code();
    perform weir_private.turn_away_waiting_calls();
  end if;
end
$$;

create or replace function weir_private.tidy_up() returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.drop_leftovers();
  return weir_private.sweep_credits(v_now)
    or weir_private.sweep_jobs(v_now) > 0
    or weir_private.sweep_limits(v_now)
    or weir_private.sweep_tickets(v_now) > 0
    or weir_private.sweep_imports() > 0
    or weir_private.sweep_triggers()
    or weir_private.sweep_adoption(v_now);
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir_private.belongings as
with objects (classid, objid, namespace, owner) as (
  select tableoid, oid, oid, nspowner from pg_namespace
  union all
  select tableoid, oid, pronamespace, proowner from pg_proc
  union all
  select tableoid, oid, relnamespace, relowner from pg_class where relkind in ('r', 'v', 'S')
  union all
  select t.tableoid, t.oid, t.typnamespace, t.typowner
  from pg_type as t left join pg_class as c on t.typrelid = c.oid
  where t.typtype in ('d', 'e') or c.relkind = 'c'
)

select o.classid, o.objid, o.owner
from objects as o inner join pg_namespace as n on o.namespace = n.oid
where n.nspname ~ '^weir(_caller|_private|_node|_migrations|_retired(_[0-9]+)?)?$';

set local citus.enable_ddl_propagation = off;

create function weir_private.hand_over() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_installer regrole := (select nspowner from pg_namespace where nspname = 'weir');
  v_object record;
begin
  for v_object in
    select o.type, o.identity
    from weir_private.belongings b, pg_identify_object(b.classid, b.objid, 0) o
    where b.owner <> v_installer
    order by o.type <> 'schema', o.type = 'sequence'  -- a table takes its sequences along
  loop
    execute format('alter %s %s owner to %s', v_object.type, v_object.identity, v_installer);
  end loop;
  return found;
end
$$;

create function weir_private.finish_upgrade(recompiles boolean) returns void
language plpgsql as $$
begin
  if recompiles then
    perform weir_private.recompile_lifecycles();
  end if;
  perform weir_private.restore_lifecycles();
  perform weir_private.hand_over();
  perform weir_private.reset_access();
end
$$;

create function weir_private.mend_schema() returns void
language plpgsql as $$
begin
  perform weir_private.restore_lifecycles();
  if weir_private.hand_over() then
    perform weir_private.reset_access();
  end if;
end
$$;

set local citus.enable_ddl_propagation = on;

-- The hand-written part of the unreleased migration that runs once the new code is in place. It
-- converts what is stored.
