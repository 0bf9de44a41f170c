-- A call that waits for an upgrade's locks has begun in the old code, and would go on in the new.
-- No rule can be trusted across that, so the call is failed with 40001, and its client starts it
-- again. What does this is left over after the upgrade, until those calls have ended.
--
-- A step moves the code that it cannot change in place to schemas named weir_retired_<version>.

-- It claims to be immutable so that, given a constant, it fails a statement while that is planned.
create function weir_private.reject_old_call(at timestamptz) returns timestamptz
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail('40001', 'upgraded', 'pgweir was upgraded during this call; retry it');
  return at;
end
$$;

create view weir_private.retired_schemas as
select oid, nspname, xmin as made_by from pg_namespace
where nspname ~ '^weir_retired(_[0-9]+(_caller|_private)?)?$';

-- Has the clock, which a write reads once it has its lock, fail the statements that span this
-- instant. A plain write that waits for a governed table has run none of our code yet, so triggers
-- are spared, unless they wait for a table of ours. A test's clock has no SQL body, and stays.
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

-- Undoes turn_away_waiting_calls.
create function weir_private.restore_clock() returns void
language plpgsql as $$
begin
  if pg_get_function_sqlbody('weir_private.now'::regproc) ~ 'reject_old_call' then
    create or replace function weir_private.now() returns timestamptz
    language sql volatile return clock_timestamp();
  end if;
end
$$;

-- Raises unless the retired code can be dropped without taking along an object of the user's.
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

-- The statement that makes a retired function fail whoever still reaches it. One that the planner
-- may expand fails there, since the rest of an old statement may no longer be valid.
create function weir_private.disabling_sql(old pg_proc) returns text
language plpgsql stable as $$
declare
  v_is_expanded boolean := old.provolatile = 'i' and not old.proretset
    and (select typtype <> 'p' from pg_type where oid = old.prorettype);
begin
  return format(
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

-- How many arguments a call of the function may have.
create function weir_private.argument_counts(function pg_proc) returns int4range
language plpgsql immutable as $$
begin
  return int4range(function.pronargs - function.pronargdefaults, function.pronargs, '[]');
end
$$;

-- Disables the retired functions. Old code looks most of them up by name, so each goes back to
-- where it will look, unless a call of the present function of that name could then be ambiguous.
create function weir_private.disable_retired_code() returns void
language plpgsql as $$
declare
  v_old pg_proc;
begin
  foreach v_old in array array(
    select p from pg_proc p join weir_private.retired_schemas s on s.oid = p.pronamespace
    where p.prokind = 'f'
  ) loop
    perform weir_private.execute_here(weir_private.disabling_sql(v_old));
    continue when exists (
      select from pg_proc p
      where p.proname = v_old.proname and p.pronamespace = 'weir_private'::regnamespace
        and weir_private.argument_counts(p) && weir_private.argument_counts(v_old));
    execute format('comment on function %1$s is ''Retired.''; '
                   'alter function %1$s set schema weir_private', v_old.oid::regprocedure);
  end loop;
end
$$;

-- Whether another statement is running that may have begun before this transaction committed.
create function weir_private.has_calls_from_before(upgrade xid) returns boolean
language sql as $$
  select pg_stat_clear_snapshot();
  select exists (
    select from pg_stat_activity
    where datname = current_database() and usesysid is not null and pid <> pg_backend_pid()
      and age(backend_xmin) >= age(upgrade))
$$;

-- Drops what upgrades have left for old calls, unless one may still be running. Returns whether
-- nothing is left. Callers queue behind a lock that it asks for, so it soon gives up.
create function weir_private.drop_leftovers(at_once boolean default false) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp set client_min_messages = warning
set lock_timeout = '100ms' as $$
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
    union all
    select 'drop table if exists ' || oid::regclass from pg_class
    where relnamespace = 'weir_private'::regnamespace
      and obj_description(oid, 'pg_class') = 'Retired.'
  ) loop
    execute v_statement;
  end loop;
  return true;
exception when lock_not_available then
  if at_once then
    raise;
  end if;
  return false;
end
$$;

-- The last thing that an upgrade does.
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
