-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.


-- The hand-written part of the unreleased migration that runs before any code changes: it takes the
-- locks, and brings the tables from the last released format to what sql/ has.
-- Takes every lock that the upgrade needs, before it changes anything. Callers queue behind a lock
-- that is asked for, so each try is short, and gives all its locks back if it fails. The tries last
-- about twelve seconds in all, unless the caller has a lock_timeout, which allows one try.
do $$
declare
  v_timeout text := pg_catalog.current_setting('lock_timeout');
  v_waits_ms integer[] := '{50, 100, 200, 400, 800, 1600, 3200}';
  v_lock record;
begin
  if pg_catalog.current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
    raise exception 'upgrading pgweir needs a READ COMMITTED transaction'
    using errcode = '22023', detail = '{"code": "needs_read_committed"}';
  end if;

  for v_try in 1 .. pg_catalog.cardinality(v_waits_ms) loop
    begin
      perform pg_catalog.set_config(
        'lock_timeout', coalesce(nullif(v_timeout, '0'), v_waits_ms[v_try]::text), true);
      -- In the order that calls take them. LOCK on a view would also lock the catalogs under it.
      for v_lock in
        select c.oid::regclass as relation, case
          when c.relkind = 'v' then 'alter view %s reset (check_option)'
          when c.relnamespace = 'weir_private'::regnamespace then 'lock table %s'
          else 'lock table %s in exclusive mode'
        end as statement
        from pg_catalog.pg_class c
        where (c.relnamespace::regnamespace::text in ('weir', 'weir_private')
               and c.relkind in ('r', 'v'))
           or c.oid in (
             select pg_catalog.to_regclass(table_name) from weir.lifecycles where attached)
        order by c.relnamespace = 'weir_private'::regnamespace, c.relkind = 'r',
                 pg_catalog.array_position(
                   '{records,quota_locks,credit_owners,rate_buckets,lease_keys}', c.relname::text),
                 c.relname
      loop
        execute pg_catalog.format(v_lock.statement, v_lock.relation);
      end loop;
      perform pg_catalog.set_config('lock_timeout', v_timeout, true);
      return;
    exception when lock_not_available or deadlock_detected then
      exit when v_timeout <> '0' or v_try = pg_catalog.cardinality(v_waits_ms);
      perform pg_catalog.pg_sleep(v_waits_ms[v_try] / 1000.0);
    end;
  end loop;
  raise exception
    'pgweir was not upgraded: another transaction keeps % in use; try again once it has ended',
    v_lock.relation
  using errcode = '55P03', detail = '{"code": "lock_timeout"}';
end
$$;


-- What cannot change in place waits here until the new code has taken over.
create schema weir_retired;

-- Changes to the schemas and tables of sql/core.

create schema if not exists weir_caller;
comment on schema weir_caller is 'pgweir: the part of each write that has its caller''s rights.';

alter table weir_private.schema_versions set schema weir_retired;

-- Format 1 kept a migration tool's bookkeeping, unless it was installed as plain SQL.
do $$
declare
  v_table regclass;
begin
  for v_table in
    select oid from pg_catalog.pg_class
    where relnamespace = 'weir_private'::regnamespace and relkind = 'r' and relname like '%yoyo%'
  loop
    execute pg_catalog.format('drop table %s', v_table);
  end loop;
end
$$;

alter table weir_private.settings
alter column max_reason_length drop not null,
alter column max_reason_length drop default,
alter column rate_key_prefix drop not null,
alter column rate_key_prefix drop default,
alter column keep_finished_jobs drop not null,
alter column keep_finished_jobs drop default,
add constraint reason_length_is_sane check (max_reason_length between 1 and 100000);

-- Changes to the tables of sql/credits.

-- Changes to the tables of sql/limits.

-- Changes to the tables of sql/jobs.

-- Changes to the tables of sql/lifecycles.



alter function weir.configure set schema weir_retired;
alter function weir_private.lock_definitions set schema weir_retired;

create or replace function weir.schema_version() returns integer
language sql stable
return 2;

create function weir_private.duration_problem(value text) returns text
language sql immutable as $$
  select format('%s is not a duration: %s', weir_private.quoted(value), problem)
  from (
    select case
      when value ~ '[0-9][^0-9a-zA-Z.:+-]+[0-9]{3}([^0-9]|$)' then
        format('write numbers without separators, as in %s', weir_private.quoted(
          regexp_replace(value, '([0-9])[^0-9a-zA-Z.:+-]+(?=[0-9]{3})', '\1', 'g')))
      when value ~ '[0-9],[0-9]' then
        format('write decimals with a point, as in %s',
               weir_private.quoted(regexp_replace(value, '([0-9]),(?=[0-9])', '\1.', 'g')))
      when value !~ '^\s*P' and regexp_replace(
             value, '[0-9]+:[0-9:.]+|[0-9.]+\s*[a-zA-Z]+', '', 'g') ~ '[0-9]' then
        'give each number a unit, as in "1 day 5 hours"'
    end
  ) found (problem)
  where problem is not null
$$;

create function weir.parse_duration(value text) returns interval
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' as $$
declare
  v_problem text;
begin
  if value !~ '^[0-9]+([.][0-9]+)? [a-z]+$' then  -- the usual form needs no closer look
    v_problem := weir_private.duration_problem(value);
  end if;
  if v_problem is not null then
    perform weir_private.bad_argument('invalid_duration', v_problem);
  end if;
  return value::interval;
end
$$;

comment on function weir.parse_duration is
'Reads text such as "90 days" as a cast to interval does, but refuses text that the cast would
misread, such as "1,5 hours" or a number without a unit.';

create or replace view weir.settings as
select
  coalesce(chosen.max_reason_length, 1000) as max_reason_length,
  coalesce(chosen.rate_key_prefix, 'weir') as rate_key_prefix,
  coalesce(chosen.keep_finished_jobs, '1 day') as keep_finished_jobs
from (values (true)) as one (only_row)
left join weir_private.settings as chosen on one.only_row = chosen.only_row;

comment on view weir.settings is 'What weir.configure has set, or else the defaults.';

create function weir_private.lock_configuration() returns void
language sql as $$
  insert into weir_private.settings (only_row) values (true)
  on conflict (only_row) do update set only_row = true
$$;

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null,
  keep_finished_jobs interval default null
) returns setof weir.settings
language plpgsql rows 1 set search_path = pg_catalog, pg_temp as $$
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;
  perform weir_private.valid_name('rate_key_prefix', coalesce(rate_key_prefix, '-')),
          weir_private.valid_duration('keep_finished_jobs', coalesce(keep_finished_jobs, '1 day'));

  perform weir_private.lock_configuration();
  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = coalesce(configure.rate_key_prefix, s.rate_key_prefix),
      keep_finished_jobs = coalesce(configure.keep_finished_jobs, s.keep_finished_jobs);
  return query select * from weir.settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, the prefix of the rate limit keys that
transitions use, and how long the sweep leaves completed and skipped jobs. What is left out stays as
it was. Returns the settings.';

create or replace function weir_private.valid_reason(reason text) returns text
language plpgsql stable as $$
begin
  return weir_private.valid_text(
    'reason', reason, (select s.max_reason_length from weir.settings s));
end
$$;

create or replace function weir_private.old_jobs(at timestamptz) returns setof weir_private.jobs
language sql stable as $$
  select * from weir_private.jobs
  where phase in ('completed', 'skipped') and finished_at <= (
    select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
$$;

create or replace function weir_private.rate_key(
  lifecycle text, transition text, scope text, actor text, subject text
) returns text language sql stable as $$
  select s.rate_key_prefix || (
    select string_agg(':' || replace(replace(coalesce(part, ''), '%', '%25'), ':', '%3A'), '')
    from unnest(array[
      lifecycle, transition, scope, case when scope <> 'subject' then actor end,
      case when scope <> 'actor' or actor is null then subject end]) part)
  from weir.settings s
$$;

create or replace function weir_private.define(definition jsonb, path text[]) returns weir.definition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
  v_old weir_private.lifecycles;
  v_new weir_private.lifecycles;
begin
  perform weir_private.lock_configuration();
  perform weir_private.require_no_problems(
    array(select p from weir_private.problems_of(v_draft) p));
  v_new := weir_private.compile_lifecycle(v_draft);

  select * into v_old from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  if v_old.attached and v_old.definition = v_new.definition
     and not exists (select from weir_private.idle_triggers(v_old)) then
    return (v_old.lifecycle, v_old.revision, false)::weir.definition_result;
  end if;

  perform weir_private.lock_table(v_new.table_sql);
  if not v_new.definition -> 'states'
    ?& array(select jsonb_object_keys(v_old.definition -> 'states')) then
    perform weir_private.require_read_committed('dropping a state');
    perform weir_private.require_no_problems(
      array(select p from weir_private.dropped_states(v_new) p));
  end if;
  perform weir_private.generate(weir_private.store_rules(v_draft, v_new));
  return (v_new.lifecycle, v_new.revision, true)::weir.definition_result;
end
$$;

create function weir_private.recompile_lifecycles() returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.generate_accessors();
  select weir_private.generate(l) from weir_private.lifecycles l where l.attached;
$$;

create or replace function weir.detach_lifecycle(lifecycle text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  perform weir_private.lock_configuration();
  v_lifecycle := weir_private.find_lifecycle(lifecycle);
  perform weir_private.lock_table(v_lifecycle.table_sql) where v_lifecycle.attached;
  perform weir_private.drop_triggers(v_lifecycle, keeping => '{}');
  perform weir_private.clear_rules(v_lifecycle.lifecycle);
  perform weir_private.generate_accessors();
  update weir_private.lifecycles l set attached = false where l.lifecycle = v_lifecycle.lifecycle;
end
$$;

create or replace view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'check_health', 'parse_duration', 'schema_version', 'settings',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'money_balance', 'money_buckets', 'verify_credits',
    'breakers', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'queues',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'subject_status'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limits',
    'enqueue_job', 'enqueue_jobs',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'cancel_schedule', 'freeze_subject', 'schedule_transition', 'set_expiry', 'unfreeze_subject',
    'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

create or replace view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_caller', 'weir_private')
),

objects (object, owner, acl) as (
  select 'schema ' || nspname, nspowner, nspacl from schemas
  union all
  select 'table ' || c.oid::regclass, c.relowner, c.relacl
  from pg_class as c inner join schemas as s on c.relnamespace = s.oid
  union all
  select
    'routine ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner))
  from pg_proc as p inner join schemas as s on p.pronamespace = s.oid
)

select distinct objects.object, item.grantee
from objects, aclexplode(objects.acl) as item
where item.grantee <> objects.owner;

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
  values ('usage on schema weir, weir_caller')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
$$;

create or replace function weir_private.reset_access(levels jsonb default '{}') returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  perform weir_private.lock_configuration();
  select coalesce(jsonb_object_agg(role, level), '{}') || levels into levels
  from weir.access_levels;
  perform weir_private.revoke_all_access();
  for v_grant in
    select l.key as role, privilege
    from jsonb_each_text(jsonb_strip_nulls(levels)) l, weir_private.privileges_of(l.value) privilege
  loop
    execute format('grant %s to %I', v_grant.privilege, v_grant.role);
  end loop;
end
$$;

-- The hand-written part of the unreleased migration that runs once the new code is in place.

do $$ begin perform weir_private.recompile_lifecycles(); end $$;

-- Drops the retired code. CASCADE would take along whatever else still depends on it, which by now
-- can only be the user's, so any such object fails the upgrade first.
do $$
declare
  v_schema oid := 'weir_retired'::regnamespace;
  v_obstacles text;
  v_messages text := pg_catalog.current_setting('client_min_messages');
begin
  with recursive retired (classid, objid) as (
    select d.classid, d.objid from pg_catalog.pg_depend d
    where d.refclassid = 'pg_catalog.pg_namespace'::regclass and d.refobjid = v_schema
    union
    select d.classid, d.objid
    from retired r
    join pg_catalog.pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
    where d.deptype in ('a', 'i')
  )
  select pg_catalog.string_agg(distinct pg_catalog.format(
    E'\n  %s uses %s',
    pg_catalog.regexp_replace(
      pg_catalog.pg_describe_object(d.classid, d.objid, d.objsubid), '^rule _RETURN on ', ''),
    pg_catalog.replace(
      pg_catalog.pg_describe_object(d.refclassid, d.refobjid, 0), 'weir_retired.', '')), '')
  into v_obstacles
  from retired r
  join pg_catalog.pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
  where (d.classid, d.objid) not in (select * from retired);

  if v_obstacles is not null then
    raise exception
      'pgweir was not upgraded, since these objects use parts of it that must be made anew; '
      'drop them, upgrade, and create them again:%', v_obstacles
    using errcode = '2BP01', detail = '{"code": "upgrade_blocked"}';
  end if;

  perform pg_catalog.set_config('client_min_messages', 'warning', true);
  drop schema weir_retired cascade;
  perform pg_catalog.set_config('client_min_messages', v_messages, true);
end
$$;


do $$ begin perform weir_private.reset_access(); end $$;
