-- Changes to the tables of sql/lifecycles.

alter table weir_private.lifecycles
add constraint revisions_count_from_one check (revision >= 1),
add constraint key_kind_is_known check (key_kind in ('integer', 'uuid', 'text'));

alter table weir_private.lifecycles rename is_deleted to deletion_test;

-- What was compiled from the definitions is made anew once the new code is there.
truncate weir_private.states, weir_private.transitions;
drop table weir_private.accessor_branches;

create table weir_private.accessor_branches (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  section text not null,
  code text not null,
  primary key (lifecycle, section)
);

alter type weir_private.quota rename attribute counter to quota_id;
alter table weir_private.quota_locks rename counter to quota_id;
alter table weir_private.quota_locks add batch_in xid8;

-- PostgreSQL 18 names a NOT NULL constraint after its column, and keeps that name in a rename.
do $$
begin
  if exists (
    select from pg_catalog.pg_constraint
    where conrelid = 'weir_private.quota_locks'::regclass
      and conname = 'quota_locks_counter_not_null'
  ) then
    alter table weir_private.quota_locks
    rename constraint quota_locks_counter_not_null to quota_locks_quota_id_not_null;
  end if;
end
$$;

create table weir_private.quota_bounds (
  in_transaction xid8 not null,
  quota_id bigint not null,
  scope_hash bigint not null,
  step bigint generated always as identity,
  scope text collate "C",
  at_most bigint,
  at_least bigint,
  spell text collate "C",
  constraint quota_bounds_pkey primary key (in_transaction, quota_id, scope_hash, step)
);

create table weir_private.batch_items (
  in_transaction xid8 not null,
  key text collate "C" not null,
  per interval not null,
  step bigint generated always as identity,
  item jsonb not null,
  constraint batch_items_pkey primary key (in_transaction, key, per, step)
);

alter table weir_private.states
add ttl_sql text,
add constraint ttl_has_one_source check (num_nonnulls(ttl, ttl_sql, expires_at) <= 1),
add constraint ttl_has_a_way_out
check (expires_via is not null or num_nonnulls(ttl, ttl_sql, expires_at) = 0);

alter table weir_private.transitions
drop quotas,
add guard_names text[],
add has_stay_rules boolean not null,
add has_quotas boolean not null,
add stamps text[],
add ttl interval,
add computes_ttl boolean not null,
add cost_spender text[],
add constraint run_by_is_known check (run_by in ('user', 'system', 'any')),
add constraint hooks_are_effects check (has_effects or not has_hooks);

alter table weir_private.records
add permit tid,
add earlier_permits text[] collate "C";

alter table weir_private.history add constraint charge_has_owner_and_entry
check ((charged_owner is null) = (charge_entry_id is null)) not valid;

alter table weir_private.schedules
add constraint schedule_kind_is_known check (kind in ('expiry', 'warning', 'transition')) not valid,
add constraint schedule_status_is_known
check (status in ('pending', 'waiting', 'running', 'failed')) not valid;

create table weir_private.imports (
  lifecycle text collate "C" not null,
  in_transaction xid8 not null,
  backend_pid integer not null,
  actor text,
  reason text,
  constraint imports_pkey primary key (in_transaction, backend_pid, lifecycle)
);

alter table weir_private.records add expiry_is_set boolean, add has_stay_schedules boolean;
alter table weir_private.history add prior_expiry_is_set boolean;
alter table weir_private.schedules
add ends_with_stay boolean not null default false,
add ended_by bigint;

drop index weir_private.schedules_due;
create index schedules_due on weir_private.schedules (lifecycle, due_at) where due_at < 'infinity';

create table weir_private.sweep_progress (
  lifecycle text collate "C" constraint sweep_progress_pkey primary key,
  is_passing boolean not null,
  last_subject text,
  stepped_at timestamptz not null,
  missed text[] not null,
  missed_error text,
  retry_missed_at timestamptz,
  fault text,
  faulty_since timestamptz,
  rests_until timestamptz,
  constraint fault_has_a_start check ((fault is null) = (faulty_since is null))
);

create table weir_private.bound_columns (
  lifecycle text collate "C" not null,
  name text not null,
  table_oid oid not null,
  number smallint not null,
  place smallint not null,
  type_sql text not null,
  is_nullable boolean not null,
  labels jsonb,
  primary key (lifecycle, name)
);

create table weir_private.renames (
  lifecycle text collate "C" not null,
  kind text not null,
  old_name text collate "C" not null,
  before_id bigint not null,
  new_name text collate "C" not null,
  old_document jsonb,
  primary key (lifecycle, kind, old_name, before_id),
  constraint rename_kind_is_known check (kind in ('state', 'transition', 'column'))
);

-- A lifecycle whose table was dropped has nothing to be compiled for.
do $$
declare
  v_lifecycle text;
begin
  for v_lifecycle in
    update weir_private.lifecycles l set attached = false
    where attached and pg_catalog.to_regclass(table_sql) is null and not exists (
      select from pg_catalog.pg_trigger
      where tgname = pg_catalog.format('_weir_%s_guard', l.number))
    returning lifecycle
  loop
    raise warning 'the table of lifecycle % is gone, so it is now detached',
      weir_private.quoted(v_lifecycle);
  end loop;
end
$$;

-- The triggers get new names, so the old ones go, with the functions that they run.
do $$
declare
  v_function regprocedure;
  v_messages text := pg_catalog.current_setting('client_min_messages');
begin
  perform pg_catalog.set_config('client_min_messages', 'warning', true);
  for v_function in
    select p.oid from pg_catalog.pg_proc p, weir_private.lifecycles l
    where p.pronamespace = 'weir_private'::regnamespace
      and pg_catalog.starts_with(p.proname, pg_catalog.format('_weir_%s_', l.number))
  loop
    execute pg_catalog.format('drop function %s cascade', v_function);
  end loop;
  perform pg_catalog.set_config('client_min_messages', v_messages, true);
end
$$;
