-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.
-- Locks governed tables in exclusive mode.
-- Locks weir.jobs in access exclusive mode.
-- Locks weir.leases in access exclusive mode.
-- Locks weir.periodic_jobs in access exclusive mode.
-- Locks weir.rate_limits in access exclusive mode.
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
-- Locks weir_private.history in access exclusive mode.
-- Locks weir_private.imports in exclusive mode.
-- Locks weir_private.job_gates in exclusive mode.
-- Locks weir_private.jobs in access exclusive mode.
-- Locks weir_private.lease_holders in access exclusive mode.
-- Locks weir_private.lease_keys in exclusive mode.
-- Locks weir_private.levels in access exclusive mode.
-- Locks weir_private.lifecycles in exclusive mode.
-- Locks weir_private.public_access in access exclusive mode.
-- Locks weir_private.quota_bounds in exclusive mode.
-- Locks weir_private.quota_locks in exclusive mode.
-- Locks weir_private.rate_buckets in exclusive mode.
-- Locks weir_private.receipt_secret in access exclusive mode.
-- Locks weir_private.records in exclusive mode.
-- Locks weir_private.redactions in access exclusive mode.
-- Locks weir_private.renames in exclusive mode.
-- Locks weir_private.schedules in access exclusive mode.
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

alter table weir_private.lease_holders add column belongs_to text;
alter table weir_private.jobs add column belongs_to text collate "C";

drop index weir_private.jobs_new_by_dedupe_key;

create unique index jobs_new_by_dedupe_key on weir_private.jobs (dedupe_key, job, belongs_to)
where dedupe_key is not null and phase <= 'ready' and claim = 0;

alter table weir_private.receipt_secret add primary key (secret);
alter table weir_private.records alter column subject set statistics 1;

-- Each sequence of ids goes on from where it is.
alter sequence weir_private.history_ids
minvalue -9223372036854775808 start with -9223372036854775808;

do $$
declare
  v_old record;
  v_next bigint;
begin
  for v_old in
    select * from (values ('jobs', 'job'), ('schedules', 'schedule'), ('redactions', 'redaction'))
      t (relation, noun)
  loop
    v_next := pg_catalog.nextval(
      pg_catalog.pg_get_serial_sequence('weir_private.' || v_old.relation, v_old.noun || '_id'));
    execute pg_catalog.format(
      'alter table weir_private.%1$s alter column %2$s_id drop identity; '
      'create sequence weir_private.%2$s_ids minvalue -9223372036854775808; '
      'alter sequence weir_private.%2$s_ids restart with %3$s', v_old.relation, v_old.noun, v_next);
  end loop;
end
$$;


alter function weir_private.add_lease_holder set schema weir_retired_3;
alter function weir_private.fail_waiting_calls set schema weir_retired_3;
alter function weir_private.phase_at set schema weir_retired_3;
alter function weir_private.progress_findings set schema weir_retired_3;
alter function weir_private.read_clock_while_planning set schema weir_retired_3;
alter function weir_private.reject_old_call set schema weir_retired_3;
alter function weir_private.take_charge set schema weir_retired_3;
alter function weir_private.take_lease set schema weir_retired_3;

set local citus.enable_ddl_propagation = off;

create or replace function weir.schema_version() returns integer
language sql stable
return 3;

create function weir_private.skip_ids(ids regclass) returns bigint
language plpgsql as $$
begin
  return setval(ids, (extract(epoch from weir_private.now()) * 1000000)::bigint);
end
$$;

create function weir_private.first_id_after_move(ids regclass) returns bigint
language plpgsql as $$
declare
  v_id bigint;
begin
  perform pg_advisory_xact_lock('pg_class'::regclass::integer, ids::integer);
  v_id := nextval(ids);
  return case when v_id > 0 then v_id else weir_private.skip_ids(ids) end;
end
$$;

create function weir_private.next_id(ids regclass) returns bigint
language sql
return coalesce(nullif(greatest(nextval(ids), 0), 0), weir_private.first_id_after_move(ids));

create or replace function weir_private.lock_configuration() returns void
language plpgsql as $$
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  insert into weir_private.settings (only_row) values (true)
  on conflict (only_row) do update set only_row = true;
end
$$;

create function weir_private.level_monitor() returns text language sql return 'monitor';

create function weir_private.can_manage(caller name) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return has_function_privilege(caller, 'weir_private.level_manage()', 'execute');
end
$$;

create or replace function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not weir_private.can_manage(caller) then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;

create function weir_private.level_holder(caller name) returns text
language plpgsql stable as $$
begin
  return coalesce((
    select holder from pg_proc marker, aclexplode(marker.proacl) item,
                       pg_get_userbyid(item.grantee) holder
    where marker.oid = 'weir_private.level_use()'::regprocedure
      and item.grantee <> 0 and pg_has_role(caller, item.grantee, 'usage')
    order by item.grantee = marker.proowner desc, holder = caller desc, holder limit 1), caller);
end
$$;

create function weir_private.may_handle(caller name, belongs_to text) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return belongs_to is not distinct from caller or weir_private.can_manage(caller) or (
    has_function_privilege(caller, 'weir_private.level_use()', 'execute') and (
      belongs_to is null or pg_has_role(caller, to_regrole(quote_ident(belongs_to)), 'member')
    )) is true;
end
$$;

create function weir_private.grants_are_lost() returns boolean
language plpgsql immutable as $$
begin
  return has_function_privilege('public', 'weir_private.grants_are_lost()', 'execute');
end
$$;

create function weir_private.require_installer() returns void
language plpgsql as $$
declare
  v_role name := coalesce(nullif(current_setting('role'), 'none'), session_user);
begin
  perform weir_private.fail(
    '42501', 'access_denied',
    format('role %s has no level, since pgweir was restored without its grants; the installing '
           'role must grant the levels again', weir_private.quoted(v_role)),
    jsonb_build_object('role', v_role))
  from pg_namespace where nspname = 'weir' and not pg_has_role(v_role, nspowner, 'member');
end
$$;

create function weir_private.add_lease_holder(
  key text, token bigint, at timestamptz, expires_at timestamptz, belongs_to text default null
) returns void language plpgsql as $$
begin
  belongs_to := coalesce(belongs_to, current_user);
  insert into weir_private.lease_holders (key, token, acquired_at, expires_at, belongs_to)
  values (key, token, at, expires_at, belongs_to);
end
$$;

create function weir_private.take_lease(
  key text, ttl interval, slots integer, caller name, raising boolean
) returns weir.lease_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_slots bigint := weir_private.valid_slots(slots);
  v_token bigint := weir_private.lock_lease_key(v_key, v_ttl);
  v_now timestamptz := weir_private.now();
  v_result weir.lease_result;
begin
  v_result.retry_at := weir_private.lease_full_until(v_key, v_slots, v_now);
  v_result.ok := v_result.retry_at is null;
  if v_result.ok then
    v_result.token := v_token;
    v_result.expires_at := weir_private.add_utc(v_now, v_ttl);
    v_result.seconds_left := date_part('epoch', v_result.expires_at - v_now);
    perform weir_private.add_lease_holder(
      v_key, v_token, v_now, v_result.expires_at, weir_private.level_holder(caller));
  elsif raising then
    perform weir_private.refuse('WR005', weir_private.lease_denial(v_key, v_result.retry_at));
  end if;
  return v_result;
end
$$;

create function weir_caller.acquire_lease(key text, ttl interval, slots integer, raising boolean)
returns weir.lease_result language sql
return weir_private.take_lease(key, ttl, slots, current_user, raising);

create or replace function weir.try_acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result language plpgsql rows 1 as $$
begin
  return next weir_caller.acquire_lease(key, ttl, slots, raising => false);
end
$$;

create or replace function weir.acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result language plpgsql rows 1 as $$
begin
  return next weir_caller.acquire_lease(key, ttl, slots, raising => true);
end
$$;

create function weir_private.lock_own_lease(key text, token bigint, caller name) returns boolean
language plpgsql as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_holder weir_private.lease_holders;
begin
  select * into v_holder from weir_private.lease_holders h
  where h.key = v_key and h.token = v_token for update;
  return found and v_holder.expires_at > weir_private.now()
    and weir_private.may_handle(caller, v_holder.belongs_to);
end
$$;

create function weir_private.renew_lease(key text, token bigint, ttl interval, caller name)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_expires_at timestamptz;
begin
  if not weir_private.lock_own_lease(key, token, caller) then
    return false;
  end if;
  v_expires_at := weir_private.add_utc(weir_private.now(), v_ttl);
  update weir_private.lease_holders h set expires_at = v_expires_at
  where h.key = renew_lease.key and h.token = renew_lease.token;
  return true;
end
$$;

create function weir_caller.renew_lease(key text, token bigint, ttl interval)
returns boolean language sql
return weir_private.renew_lease(key collate "C", token, ttl, current_user);

create or replace function weir.renew_lease(key text, token bigint, ttl interval) returns boolean
language plpgsql as $$
begin
  return weir_caller.renew_lease(key, token, ttl);
end
$$;

comment on function weir.renew_lease is
'Makes a lease last `ttl` from now. Returns false if it has lapsed or been released, or if it is
another role''s and the caller lacks the manage level.';

create function weir_private.release_lease(key text, token bigint, caller name) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  if not weir_private.lock_own_lease(key, token, caller) then
    return false;
  end if;
  delete from weir_private.lease_holders h
  where h.key = release_lease.key and h.token = release_lease.token;
  return true;
end
$$;

create function weir_caller.release_lease(key text, token bigint) returns boolean language sql
return weir_private.release_lease(key collate "C", token, current_user);

create or replace function weir.release_lease(key text, token bigint) returns boolean
language plpgsql as $$
begin
  return weir_caller.release_lease(key, token);
end
$$;

comment on function weir.release_lease is
'Frees a slot. Returns false if the lease had lapsed or been released, or if it is another role''s
and the caller lacks the manage level.';

set local citus.enable_ddl_propagation = on;

create or replace view weir.leases as
select
  key, case when (select weir_private.can_manage(current_user)) then token end as token,
  acquired_at, expires_at
from weir_private.lease_holders
where expires_at > (select weir_private.now());

comment on view weir.leases is
'The leases that are held now. `token` is null below the manage level.';

create or replace view weir.jobs as
select
  j.job_id, j.job, case when viewer.may_see then j.args end as args, j.queue,
  case
    when j.phase <= 'ready' then 'pending'
    when j.phase = 'skipped' and j.cancel_requested then 'cancelled'
    else j.phase::text
  end as status,
  j.attempts,
  greatest(j.run_at, case when j.phase = 'parked' then (
    select g.opens_at from weir_private.job_gates as g
    where g.job = j.job and g.limit_key = j.limit_key and g.queue = j.queue
  ) end) as run_at,
  case when viewer.may_see then j.errors -> -1 ->> 'error' end as last_error,
  j.priority, j.max_attempts,
  case when viewer.may_see then j.dedupe_key end as dedupe_key,
  case when viewer.may_see then j.limit_key end as limit_key,
  case when viewer.may_see then j.reason end as reason,
  j.worker, j.claim, j.claimed_until, j.created_at, j.finished_at,
  coalesce(case when viewer.may_see then j.errors end, '[]') as errors,
  -- Clients of format 1 call each row `result`, and a column of that name would take its place.
  case when viewer.may_see then j.result end as return_value,
  case when viewer.may_see then j.progress end as progress,
  j.cancel_requested, j.belongs_to
from weir_private.jobs as j
cross join lateral (
  select
    (select weir_private.can_manage(current_user))
    or weir_private.may_handle(current_user, j.belongs_to) as may_see
) as viewer;

comment on view weir.jobs is
'`status` is pending, running, completed, skipped, cancelled or buried. `reason` says why a job was
skipped or deferred. `errors` has the last twenty. `max_attempts` is null until the first claim if
it was left to the worker. `return_value` is a completed job''s result, and `progress` the last that
its latest run reported. A running job with `cancel_requested` has yet to be stopped. Arguments,
keys, reasons, errors, results and progress show only to the role in `belongs_to` and to the manage
level.';

set local citus.enable_ddl_propagation = off;

create function weir_private.waiting_phase(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready'::weir_private.job_phase else 'scheduled' end;

create function weir_private.share_keys(one_role text, other_role text) returns boolean
language sql immutable
return (one_role = other_role) is not false;

create or replace function weir_private.fold_job(new weir_private.jobs, on_duplicate text, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_twin weir_private.jobs;
begin
  -- Callers that would change nothing share the lock, and so need not wait for one another.
  if on_duplicate = 'keep' then
    select j.job_id into v_twin.job_id from weir_private.jobs j
    where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
      and weir_private.share_keys(j.belongs_to, new.belongs_to)
      and j.run_at <= new.run_at and j.priority >= new.priority
    limit 1 for share;
    if found then
      return v_twin.job_id;
    end if;
  end if;

  -- A job that came back from a run may wait beside a newer twin. The newer one takes the change.
  select * into v_twin from weir_private.jobs j
  where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
    and weir_private.share_keys(j.belongs_to, new.belongs_to)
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
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  new := weir_private.valid_job(new, at);
  new.belongs_to := coalesce(new.belongs_to, current_user);  -- pgweir's own are the installer's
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
      created_at, replaced_at, traceparent, belongs_to)
    values (
      new.job, new.args, new.queue, new.priority, new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.waiting_phase(new.run_at, at), at,
      case when on_duplicate <> 'keep' then at end, weir_private.traceparent(), new.belongs_to)
    on conflict (dedupe_key, job, belongs_to)
      where dedupe_key is not null and phase <= 'ready' and claim = 0 do nothing
    returning j.job_id into v_result.job_id;
    if found then
      v_result.created := true;
      return v_result;
    end if;
  end loop;
end
$$;

create function weir_private.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text, caller name
) returns weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key;
  v_job.belongs_to := weir_private.level_holder(caller);
  return weir_private.insert_job(v_job, weir_private.now(), on_duplicate);
end
$$;

create function weir_caller.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text
) returns weir.enqueue_result language sql
return weir_private.enqueue_job(
  job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate,
  current_user);

create or replace function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default 'default',
  priority integer default 0,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null,
  on_duplicate text default 'keep'
) returns setof weir.enqueue_result language plpgsql rows 1 as $$
begin
  return next weir_caller.enqueue_job(
    job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate);
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`max_attempts` and `backoff` default to what the worker has for the job, or else to 3 and 2 seconds.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be. If the
role has a job with this name and `dedupe_key` waiting, none is added, and that one gets the higher
priority. With an `on_duplicate` of keep it also gets the earlier time; with replace, the earlier
time and the new arguments; with debounce, the new time and the new arguments.';

create function weir_private.enqueue_jobs(jobs jsonb, caller name) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set timezone = 'UTC' set datestyle = 'ISO, YMD'
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_role text := weir_private.level_holder(caller);
  v_item jsonb;
  v_job weir_private.jobs;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    v_job := weir_private.parse_job(v_item);
    v_job.belongs_to := v_role;
    return next weir_private.insert_job(v_job, v_now, v_item ->> 'on_duplicate');
  end loop;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

create or replace function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result language sql
return weir_private.enqueue_jobs(jobs, current_user);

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

create or replace function weir_private.newer_twin(old weir_private.jobs) returns bigint
language plpgsql stable as $$
begin
  return (
    select j.job_id from weir_private.jobs j
    where j.dedupe_key = old.dedupe_key and j.job = old.job and j.replaced_at is not null
      and (j.replaced_at, j.job_id) > (coalesce(old.replaced_at, old.created_at), old.job_id)
      and weir_private.share_keys(j.belongs_to, old.belongs_to) and not j.cancel_requested
    order by j.replaced_at desc, j.job_id desc limit 1);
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

set local citus.enable_ddl_propagation = on;

create or replace view weir.periodic_jobs as
select
  name, job ->> 'job' as job, cron, time_zone,
  case when weir_private.can_manage(current_user) then coalesce(job -> 'args', '{}') end as args,
  next_tick_at, last_tick_at, last_job_id, seen_at
from weir_private.periodic_jobs;

comment on view weir.periodic_jobs is
'The schedules that workers have declared. One whose `seen_at` is over a minute old has no worker,
and does not tick. `args` is null below the manage level.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = lock_owner.owner
  returning o.version into v_version;

  if not found then
    insert into weir_private.credit_owners as o (owner, version, due_at)
    values (lock_owner.owner, ids, 'infinity')
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

create or replace function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_now timestamptz;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  loop
    update weir_private.credit_owners o set version = o.version + ids
    where o.owner = open_account.owner returning * into v_row;
    if not found then
      perform weir_private.lock_owner(owner, ids => 0);
      continue;
    end if;

    v_now := coalesce(v_now, weir_private.now());
    exit when v_now < v_row.due_at;
    -- Its entries take later ids, so the call then takes new ones, which keeps ids in ledger order.
    perform weir_private.catch_up(owner, v_now);
  end loop;
  return weir_private.stored_account(v_row, bucket, v_row.version - ids + 1, v_now);
end
$$;

create or replace function weir_private.post_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text default null,
  metadata jsonb default null,
  spender text[] default null,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null,
  grant_id bigint default null
) returns weir_private.account language plpgsql as $$
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  account.balance := account.balance + change;
  account.available := account.available + change;
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata,
    expires_at, refers_to, other_owner, spender)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner, spender);

  account.uncovered := account.uncovered + 1;
  if account.uncovered >= weir_private.subtotal_spacing() then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, account.balance, account.owner, account.bucket);
    account.uncovered := 0;
  end if;

  if not (grant_id, expires_at) is null then
    perform weir_private.post_to_grant(account, change, grant_id, expires_at);
  elsif account.has_grants then
    if change < 0 and kind not in ('transfer', 'revoke') then
      account := weir_private.pay_from_grants(account, -change);
    end if;
  end if;
  if account.rules is not null then
    if weir_private.has_rule(account.rules, 'watches') and not weir_private.may_be_offset(kind) then
      perform weir_private.check_watches(
        account.owner, account.bucket, account.balance, account.at);
    end if;
    if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change)
    then
      if account.defers then
        account.spent := weir_private.add_spending(account.spent, spender, -change::numeric);
      else
        perform weir_private.count_spending(account, weir_private.paths_of(spender), -change);
      end if;
    end if;
  end if;
  account.next_id := account.next_id + 1;
  if (account.drawn, account.spent) is null then
    return account;
  -- The sums are copied with each entry, so even a batch saves them before they grow large.
  elsif account.defers and (pg_column_size(account.spent) > 2000) is not true then
    return account;
  end if;
  return weir_private.save_account(account);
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

create or replace function weir_private.first_record(lifecycle text, subject text, state text)
returns weir_private.records language plpgsql as $$
declare
  v_record weir_private.records;
begin
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := 0;
  v_record.expiry_is_set := false;
  v_record.counters := '{}'::jsonb;
  v_record.first_history_id := weir_private.next_id('weir_private.history_ids');
  v_record.head_id := v_record.first_history_id;
  return v_record;
end
$$;

create or replace function weir_private.adopt(record weir_private.records) returns weir_private.records
language plpgsql as $$
declare
  v_stale_first_id bigint;
begin
  if record.first_history_id is not null then
    return record;
  end if;
  if record.version > 0 then
    select r.first_history_id into v_stale_first_id from weir_private.records r
    where r.lifecycle = record.lifecycle and r.subject = record.subject;
    delete from weir_private.schedules s
    where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay;
  end if;
  record.first_history_id :=
    coalesce(v_stale_first_id, weir_private.next_id('weir_private.history_ids'));
  record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(record);
  if record.expires_at is not null or v_stale_first_id is not null then
    perform weir_private.schedule_expiry(record);
  end if;
  return record;
end
$$;

create function weir_private.take_charge(rule weir_private.transitions, charge weir_private.charge)
returns void language plpgsql as $$
begin
  charge.account := weir_private.post_entry(
    charge.account, 'deduct', -charge.amount, format('%s %s', rule.transition, rule.lifecycle),
    jsonb_build_object('lifecycle', rule.lifecycle, 'transition', rule.transition), charge.spender);
  if (charge.account).defers then
    perform weir_private.carry_account(charge.account);
  end if;
end
$$;

create or replace function weir_private.decide_transition(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_decision weir_private.decision;
  v_rule weir_private.transitions;
  v_record weir_private.records;
  v_context weir.transition_context;
  v_facts weir_private.facts;
  v_denials jsonb;
  v_charge weir_private.charge;
  v_result weir.transition_result;
  v_effects weir_private.effects;
begin
  if weir_private.needs_screening(subject, request) then
    v_decision := weir_private.screen_request(subject, request);
    if v_decision.answer is distinct from null then
      return v_decision;
    end if;
  end if;

  select * into v_rule from weir_private.transitions t
  where t.lifecycle = subject.lifecycle and t.transition = request.transition;
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  if (subject.state = any (v_rule.from_states) and v_rule.revision >= subject.revision) is not true
  then
    return weir_private.refuse_move(
      subject, request, v_rule.to_state, v_record.version,
      weir_private.wrong_start(subject, request.transition, v_rule));
  -- Hits must stay spent if a hook fails, so they are decided before the savepoint.
  elsif v_rule.has_hooks and request.writes and not request.raising
    and (v_rule.rate_limits is null or request.system or request.receipt is not null) then
    return weir_private.new_decision(weir_private.new_answer(null, true, request.receipt));
  end if;

  v_context := weir_private.new_context(
    lifecycle => subject.lifecycle, transition => request.transition, from_state => subject.state,
    to_state => v_rule.to_state, actor => request.actor, reason => request.reason,
    payload => request.payload, system => request.system, at => weir_private.now());
  v_facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, request.transition, v_context,
    enters => nullif(v_rule.to_state, subject.state), locks => subject.is_locked,
    wants_columns => request.writes and (v_rule.stamps || v_rule.snapshots) is not null);
  if v_facts.is_deleted then
    return weir_private.refuse_move(
      subject, request, v_rule.to_state, v_record.version, weir_private.deleted_subject());
  elsif v_rule.has_hooks then
    v_denials := weir_private.hook_denials(
      subject.lifecycle, request.caller, weir_private.hooks_of(v_rule, v_context));
    if v_denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_denials);
    end if;
  end if;

  if v_rule.has_checks or not weir_private.may_run(v_rule.run_by, request.system)
     or request.expected_version <> v_record.version or v_context.at < v_record.frozen_until
     or v_facts.full_quotas is not null then
    v_charge :=
      weir_private.judge_transition(subject, request, v_rule, v_record, v_facts, v_context.at);
    if v_charge.denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_charge.denials,
        waiting_helps => weir_private.rule_denials(
          request, v_rule, v_record, v_facts, weir_private.lifted_at(v_charge.denials)) = '[]');
    elsif v_rule.has_hooks and request.writes and not request.raising then
      return weir_private.new_decision(weir_private.new_answer(null, true, weir_private.new_receipt(
        subject.lifecycle, subject.subject, request.transition, request.actor, v_record.version)));
    elsif request.writes and v_charge.amount is not null then
      perform weir_private.take_charge(v_rule, v_charge);
    end if;
  end if;
  if not request.writes then
    return weir_private.allow_move(subject, v_rule.to_state, v_record.version);
  end if;

  v_result := weir_private.record_move(
    v_record, v_context,
    case when request.system and weir_private.is_expiring(subject) then 'expiry'
         else 'transition' end,
    v_facts.row_version, v_rule.ttl, (v_charge.account).owner, (v_charge.account).next_id);
  if v_rule.has_effects or request.changes is not null then
    v_effects := weir_private.effects_of(v_rule, v_context, request.changes, v_facts.columns);
  end if;
  if request.idempotency_key is not null then
    perform weir_private.remember_request(subject, request, v_result);
  end if;
  return weir_private.new_decision(
    weir_private.new_answer(v_result), subject.lifecycle, subject.subject, v_rule.to_state,
    outer_entering => case when v_rule.has_quotas and v_rule.to_state <> subject.state then
      weir_private.mark_entering(subject.lifecycle, subject.subject, v_rule.to_state) end,
    effects => v_effects);
end
$$;

create or replace function weir_private.follow_renames(
  old weir_private.lifecycles, new weir_private.lifecycles
) returns void language plpgsql as $$
declare
  v_states jsonb := weir_private.new_names(new.definition, 'state');
  v_transitions jsonb := weir_private.new_names(new.definition, 'transition');
begin
  if v_states = '{}' and v_transitions = '{}' then
    return;
  end if;
  perform weir_private.require_read_committed('renaming a state or a transition');
  perform weir_private.rename_in_rows(old, new, v_states) where v_states <> '{}';
  perform weir_private.rename_in_records(new.lifecycle, v_states, v_transitions),
          weir_private.rename_in_rate_keys(new.lifecycle, v_transitions);
  insert into weir_private.renames (lifecycle, kind, old_name, before_id, new_name, old_document)
  select new.lifecycle, p.kind, p.old_name, before_id, p.new_name,
         weir_private.without_renames(old.definition)
  from weir_private.pending_renames(new.definition) p,
       weir_private.next_id('weir_private.history_ids') before_id;
end
$$;

create or replace function weir_private.follow_columns(lifecycle weir_private.lifecycles) returns void
language sql as $$
  with renamed as materialized (
    select b.name, c.name as new_name
    from weir_private.bound_columns b, to_regclass(($1).table_sql) relation,
         weir_private.find_column(
           relation, weir_private.present_column(b.lifecycle, b.name, relation)) c
    where b.lifecycle = ($1).lifecycle and c.name <> b.name
      and c.name in (select weir_private.remembered_columns(b.lifecycle))
      -- In a copy of the table, a place tells nothing while the old name is still there.
      and (b.table_oid = relation or not exists (
        select from weir_private.find_column(relation, b.name)))
  )
  insert into weir_private.renames (lifecycle, kind, old_name, before_id, new_name)
  select ($1).lifecycle, 'column', name,
         (select weir_private.next_id('weir_private.history_ids')), new_name
  from renamed;
  select weir_private.bind_columns(lifecycle);
$$;

create or replace function weir_private.validate(definition jsonb, path text[])
returns setof weir.definition_finding
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD'
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  return query select 'error', p.* from weir_private.problems_of(v_draft) p;
  if not found then
    return query
    select 'error', p.* from weir_private.dropped_states(weir_private.compile_lifecycle(v_draft)) p
    union all
    select 'warning', p.* from weir_private.warnings_of(v_draft) p;
  end if;
end
$$;

create function weir_private.kept_definition(lifecycle weir_private.lifecycles) returns jsonb
language plpgsql stable as $$
declare
  v_keeper regproc :=
    to_regproc('weir_private.' || weir_private.generated_name(lifecycle, 'definition'));
  v_kept jsonb;
begin
  if v_keeper is not null then
    execute format('select %s()', v_keeper) into v_kept;
  end if;
  return v_kept;
end
$$;

create function weir_private.is_subscriber() returns boolean
language sql stable as $$
  select exists (
    select from pg_subscription_rel r join pg_class c on c.oid = r.srrelid
    where c.relnamespace = 'weir_private'::regnamespace)
$$;

create function weir_private.stale_lifecycles() returns setof weir_private.lifecycles
language sql stable as $$
  select * from weir_private.lifecycles l
  where l.attached and (weir_private.kept_definition(l) -> 'revision')::integer <> l.revision
$$;

create or replace function weir_private.lost_lifecycles() returns setof weir_private.lifecycles
language plpgsql stable as $$
declare
  v_lost weir_private.lifecycles;
  v_number integer;
  v_name text;
begin
  for v_number, v_name in
    select code.number, substring(p.prosrc from 'on_truncate[(]E?''((?:[^'']|'''')*)''[)]')
    from pg_proc p,
         cast(substring(p.proname from '^_weir_([0-9]+)_record$') as integer) code (number)
    where p.pronamespace = 'weir_private'::regnamespace and p.proname ~ '^_weir_[0-9]+_record$'
      and not exists (select from weir_private.lifecycles l where l.number = code.number)
    order by code.number
  loop
    v_lost := null;
    v_lost.number := v_number;
    v_lost.lifecycle := replace(replace(v_name, '''''', ''''), E'\\\\', E'\\');
    return next jsonb_populate_record(v_lost, coalesce(weir_private.kept_definition(v_lost), '{}'));
  end loop;
end
$$;

create function weir_private.restorable_lifecycles() returns setof weir_private.lifecycles
language sql stable as $$
  select * from (
    select * from weir_private.lost_lifecycles() where definition is not null
    union all select * from weir_private.stale_lifecycles()
  ) l
  where not weir_private.is_subscriber()
$$;

create or replace function weir_private.restore_lifecycles() returns setof text
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lost weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.lock_configuration()
  where exists (select from weir_private.restorable_lifecycles());
  for v_lost in select * from weir_private.restorable_lifecycles() loop
    v_problems := weir_private.recompile(v_lost);
    if v_problems is null then
      return next v_lost.lifecycle;
    else
      raise warning 'lifecycle % was not restored (%); mend it and define it again',
        weir_private.quoted(v_lost.lifecycle), v_problems;
    end if;
  end loop;
end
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
    -- Without its functions, as in an upgrade from format 1, the table may only have a new name.
    if weir_private.bound_table(v_lifecycle) is null and to_regproc(
      'weir_private.' || weir_private.generated_name(v_lifecycle, 'record')) is not null
    then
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
select oid, nspname, xmin as made_by from pg_namespace
where nspname ~ '^weir_retired(_[0-9]+)?$';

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

create function weir_private.hidden_rate_keys(readable text[], caller name) returns text[]
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select array(
    select regexp_replace(prefix, E'[%_\\\\]', E'\\\\\\&', 'g') || '%'
    from weir_private.lifecycles l,
         left(weir_private.rate_key(l.lifecycle, '', '', '', ''), -4) prefix
    where l.lifecycle <> all (readable) and not weir_private.can_manage(caller))
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.rate_limits with (security_barrier) as
select b.key, b.per, sum(slice.hits)::bigint as hits, max(slice.ends_at) as reset_at
from weir_private.rate_buckets as b, unnest(b.hits, b.ends) as slice (hits, ends_at)
where slice.ends_at > (select weir_private.now()) and b.key not like all((
  select weir_private.hidden_rate_keys(coalesce(array_agg(r.lifecycle), '{}'), current_user)
  from weir_private.readable_lifecycles as r
  where r.sees_every_row
)::text[])
group by b.key, b.per;

comment on view weir.rate_limits is
'The windows that have hits now. Below the manage level, those of a lifecycle''s transitions show
only to roles that may see every row of its table.';

create or replace view weir_private.levels (level, rank, marker) as
values
  ('monitor', 0, 'weir_private.level_monitor()'),
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

create or replace view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('monitor', array['gauges', 'schema_version']),
  ('read', array[
    'check_health', 'parse_duration', 'settings',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'credit_allowances', 'credit_budgets', 'money_balance', 'money_buckets', 'verify_credits',
    'credit_draws', 'credit_requests', 'credit_usage', 'credit_watches', 'budget_watches',
    'find_allowance', 'find_request', 'list_budgets', 'list_draws', 'list_grants',
    'credit_accounts', 'id_in_bucket', 'in_currency', 'to_minor_units',
    'breakers', 'check_admission', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'queues',
    'periodic_jobs',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'subject_status', 'subjects', 'list_page_statuses', 'list_page_transitions'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'claim_hold', 'finish_hold', 'renew_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limit_batch', 'spend_rate_limits', 'run_calls',
    'admit', 'extend_admission', 'renew_admission', 'settle_admission',
    'enqueue_job', 'enqueue_jobs',
    'apply_transitions',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'cancel_allowance', 'remove_budget', 'set_allowance', 'set_budget',
    'set_minimum_balance', 'unwatch_budget', 'unwatch_credits', 'watch_budget', 'watch_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'has_jobs', 'jobs_to_stop', 'report_progress', 'worker_claims',
    'declare_periodic_jobs', 'delete_periodic_job', 'tick_periodic_job',
    'begin_import', 'cancel_schedule', 'end_import', 'freeze_subject', 'schedule_transition',
    'set_expiry', 'unfreeze_subject',
    'extend_expiry', 'retry_schedule', 'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.privileges_of(level text) returns setof text
language sql stable as $$
  with recursive names as (
    select a.name from weir_private.public_access a, weir_private.levels l
    where l.level = privileges_of.level and a.rank <= l.rank
  ), views as (
    select c.oid from pg_class c join names on names.name = c.relname
    where c.relnamespace = 'weir'::regnamespace and c.relkind = 'v'
  ), reached (catalog, oid) as (
    select 'pg_class'::regclass::oid, oid from views
    union
    select p.tableoid, p.oid from pg_proc p join names on p.proname in (name, 'try_' || name)
    where p.pronamespace in ('weir'::regnamespace, 'weir_caller'::regnamespace)
    union
    select d.refclassid, d.refobjid
    from reached, lateral (
      select tableoid, oid from pg_rewrite
      where reached.catalog = 'pg_class'::regclass and ev_class = reached.oid
      union all
      select tableoid, oid from pg_proc
      where reached.catalog = 'pg_proc'::regclass and oid = reached.oid and not prosecdef
    ) body (catalog, oid)
    join pg_depend d on d.classid = body.catalog and d.objid = body.oid
  )
  values ('usage on schema weir')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
  union all
  select * from (
    values ('usage on schema weir_caller'), ('execute on routine weir_caller.require_fit')
    union all select * from weir_private.node_privileges()
  ) for_calls
  where level <> 'monitor'
$$;

create or replace function weir.grant_access(role text, level text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_unsafe text;
begin
  if level is null or level not in (select l.level from weir_private.levels l) then
    perform weir_private.bad_argument(
      'unknown_level',
      format('level must be monitor, read, use or manage, not %s', weir_private.quoted(level)));
  end if;
  perform weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), level));

  v_unsafe := (select min(unsafe) from weir_private.roles_that_could_forge(role) unsafe);
  if v_unsafe is not null then
    perform weir_private.bad_argument(
      'unsafe_role',
      format('role %s can reach schema weir_private, as members of pg_read_all_data and '
             'pg_write_all_data can, so a level would let it forge records',
             weir_private.quoted(v_unsafe)),
      jsonb_build_object('role', v_unsafe));
  end if;
end
$$;

comment on function weir.grant_access is
'Sets a role''s level to monitor, read, use or manage; each includes the one before. Levels survive
upgrades. Any other grant on pgweir''s objects is removed.';

comment on function weir.reset_access is
'Makes the grants on pgweir''s objects match the roles'' levels, and removes all others. It takes
away the rights that a restore with --no-acl gives to PUBLIC, as weir.grant_access also does.';

create function weir_private.sequences_behind() returns setof regclass
language sql as $$
  select ids from (values
    ('weir_private.job_ids'::regclass, (select max(job_id) from weir_private.jobs)),
    ('weir_private.schedule_ids', (select max(schedule_id) from weir_private.schedules)),
    ('weir_private.redaction_ids', (select max(redaction_id) from weir_private.redactions)),
    ('weir_private.history_ids', greatest(
      (select max(greatest(first_history_id, head_id)) from weir_private.records),
      (select max(before_id) from weir_private.renames),
      (select history_id from weir_private.history order by created_at desc limit 1)))
  ) used (ids, highest)
  join (
    select tableoid, last_value, is_called from weir_private.job_ids
    union all select tableoid, last_value, is_called from weir_private.schedule_ids
    union all select tableoid, last_value, is_called from weir_private.redaction_ids
    union all select tableoid, last_value, is_called from weir_private.history_ids
  ) state on state.tableoid = used.ids
  where last_value > 0 and last_value - (not is_called)::integer < highest
$$;

create function weir.skip_used_ids() returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.skip_ids(ids) from weir_private.sequences_behind() ids
$$;

comment on function weir.skip_used_ids is
'Moves ahead each of pgweir''s sequences that was set so low that it would repeat ids.';

create function weir_private.make_way_for_copy() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if exists (select from pg_subscription_rel where srrelid = tg_relid and srsubstate = 'd') then
    execute format('delete from %s', tg_relid::regclass);
  end if;
  return null;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir_private.belongings as
with objects (classid, objid, namespace, owner) as (
  select tableoid, oid, oid as namespace, nspowner from pg_namespace
  union all
  select tableoid, oid, pronamespace, proowner from pg_proc
  union all
  select tableoid, oid, relnamespace, relowner from pg_class
  where relkind in ('r', 'v', 'S')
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

create or replace function weir_private.trigger_findings() returns setof weir.health_finding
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
  select 'triggers', 'warning', format('lifecycle %s is detached', lifecycle)
  from weir_private.lifecycles where not attached
  union all
  select 'triggers', 'problem', format('trigger %s on %s is disabled', tgname, tgrelid::regclass)
  from pg_trigger
  where tgfoid = 'weir_private.refuse_rewrite'::regproc and tgenabled not in ('O', 'A')
$$;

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
$$;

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

create function weir_private.check_health(patience interval, caller name)
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all
         select * from weir_private.progress_findings(overdue, weir_private.can_manage(caller))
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

create or replace function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding language sql
return weir_private.check_health(patience, current_user);

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, wrong owners, an unfinished move by logical replication, blocked processes,
and Citus workers that are out of step. Work is stalled once it is `patience` overdue.';

set local citus.enable_ddl_propagation = on;

-- The hand-written part of the unreleased migration that runs once the new code is in place. It
-- converts what is stored.

alter table weir_private.jobs
alter column job_id set default weir_private.next_id('weir_private.job_ids');

alter table weir_private.schedules
alter column schedule_id set default weir_private.next_id('weir_private.schedule_ids');

alter table weir_private.redactions
alter column redaction_id set default weir_private.next_id('weir_private.redaction_ids');

alter table weir_private.history
alter column history_id set default weir_private.next_id('weir_private.history_ids');

-- The tables that defining, restoring or granting writes to. Only replication fires these triggers.
do $$
declare
  v_table text;
begin
  foreach v_table in array array[
    'settings', 'lifecycles', 'states', 'transitions', 'accessor_branches', 'bound_columns',
    'sweep_progress', 'receipt_secret'
  ] loop
    execute format(
      'create trigger make_way_for_copy before insert on weir_private.%1$I '
      'for each statement execute function weir_private.make_way_for_copy(); '
      'alter table weir_private.%1$I enable replica trigger make_way_for_copy', v_table);
  end loop;
end
$$;


-- The installing role's default privileges must not give anyone the new level.
do $$
declare
  v_role text;
begin
  for v_role in select role from weir.access_levels where level = 'monitor' loop
    execute pg_catalog.format('revoke all on routine weir_private.level_monitor from %I', v_role);
  end loop;
end
$$;
