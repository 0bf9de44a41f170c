create type weir.definition_result as (
  lifecycle text,
  revision integer,
  changed boolean
);

comment on type weir.definition_result is '`changed` is false if all was in place already.';

-- Waits out every transaction that has written or locked a row under the old rules. Later writers
-- queue behind this lock, so unless the caller has a lock_timeout, it gives up after five seconds.
create function weir_private.lock_table(table_sql text) returns void
language plpgsql as $$
declare
  v_timeout text := current_setting('lock_timeout');
begin
  if to_regclass(table_sql) is not null then
    perform set_config('lock_timeout', case v_timeout when '0' then '5s' else v_timeout end, true);
    execute format('lock table %s in exclusive mode', table_sql);
    perform set_config('lock_timeout', v_timeout, true);
  end if;
end
$$;

-- Deletes a lifecycle's states, transitions and accessor branches, but not its own row.
create function weir_private.clear_rules(lifecycle text) returns void
language sql as $$
  delete from weir_private.states s where s.lifecycle = clear_rules.lifecycle;
  delete from weir_private.transitions t where t.lifecycle = clear_rules.lifecycle;
  delete from weir_private.accessor_branches b where b.lifecycle = clear_rules.lifecycle;
$$;

-- Makes a lifecycle's generated functions from its stored rules. It does not touch the triggers.
create function weir_private.generate(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
begin
  perform weir_private.follow_columns(lifecycle);
  perform weir_private.generate_evaluator(lifecycle), weir_private.generate_reader(lifecycle),
          weir_private.store_branches(lifecycle), weir_private.generate_accessors(),
          weir_private.generate_trigger_functions(lifecycle),
          weir_private.keep_definition(lifecycle);
end
$$;

-- A number for a new lifecycle's generated names. A schema-only restore winds the sequence back but
-- keeps the generated functions, which must not be overwritten.
create function weir_private.free_number() returns integer
language plpgsql as $$
declare
  v_new weir_private.lifecycles;
begin
  loop
    v_new.number := nextval('weir_private.lifecycles_number_seq');
    exit when to_regproc('weir_private.' || weir_private.generated_name(v_new, 'record')) is null
      and not exists (select from weir_private.lifecycles l where l.number = v_new.number);
  end loop;
  return v_new.number;
end
$$;

-- Replaces a lifecycle's rows with those compiled from the draft. Returns `new`, numbered.
create function weir_private.store_rules(draft weir_private.draft, new weir_private.lifecycles)
returns weir_private.lifecycles language plpgsql as $$
begin
  perform weir_private.clear_rules(new.lifecycle);
  delete from weir_private.lifecycles l where l.lifecycle = new.lifecycle;
  new.number := coalesce(new.number, weir_private.free_number());
  insert into weir_private.lifecycles (
    lifecycle, number, revision, definition, attached, first_attached_at, defined_at, search_path,
    table_schema, table_name, table_sql, key_column, key_kind, key_cast, key_equals, state_column,
    state_type, initial, deletion_test, entered_at, logs_direct_writes, enqueues_on_failure,
    parent_test)
  overriding system value values (
    new.lifecycle, new.number, new.revision, new.definition, new.attached, new.first_attached_at,
    new.defined_at, new.search_path, new.table_schema, new.table_name, new.table_sql,
    new.key_column, new.key_kind, new.key_cast, new.key_equals, new.state_column, new.state_type,
    new.initial, new.deletion_test, new.entered_at, new.logs_direct_writes,
    new.enqueues_on_failure, new.parent_test);

  insert into weir_private.states (
    lifecycle, state, revision, terminal, insertable, min_dwell, sealed_after, ttl, expires_at,
    grace, warn_before, expires_via, enqueues_on_warning, stamps, on_enter, on_exit, quotas,
    ttl_sql)
  select
    lifecycle, state, revision, terminal, insertable, min_dwell, sealed_after, ttl, expires_at,
    grace, warn_before, expires_via, enqueues_on_warning, stamps, on_enter, on_exit, quotas,
    ttl_sql
  from weir_private.compile_states(draft, new.revision);

  insert into weir_private.transitions (
    lifecycle, transition, revision, has_checks, has_effects, has_hooks, from_states, to_state,
    run_by, ignores, requires_actor, requires_reason, irreversible, not_before, not_after,
    cooldown, max_occurrences, guards, rate_limits, legs, parent, requires_parent, handler,
    compensation, snapshots, rollback_within, enqueues, guard_names, has_stay_rules, has_quotas,
    stamps, ttl, computes_ttl, requires_children)
  select
    lifecycle, transition, revision, has_checks, has_effects, has_hooks, from_states, to_state,
    run_by, ignores, requires_actor, requires_reason, irreversible, not_before, not_after,
    cooldown, max_occurrences, guards, rate_limits, legs, parent, requires_parent, handler,
    compensation, snapshots, rollback_within, enqueues, guard_names, has_stay_rules, has_quotas,
    stamps, ttl, computes_ttl, requires_children
  from weir_private.compile_transitions(draft, new.revision);
  perform weir_private.ensure_receipt_secret(), weir_private.restart_sweep(new.lifecycle);
  return new;
end
$$;

-- Takes the triggers off a table whose name has gone to another, as when a copy is swapped in.
-- Warns if the key column is not the one that was guarded.
create function weir_private.leave_old_table(
  old weir_private.lifecycles, new weir_private.lifecycles
) returns void language plpgsql as $$
declare
  v_table regclass := weir_private.bound_table(old);
begin
  if v_table <> new.table_sql::regclass then
    perform weir_private.lock_table(v_table::text);
    perform weir_private.drop_functions(old, keeping => '{}');
  elsif weir_private.guarded_columns(old, v_table) @> array[new.key_column] then
    return;
  end if;
  raise warning 'lifecycle % keeps its records for what is now column % of %; if those are other '
    'subjects, drop the lifecycle and define it again',
    weir_private.quoted(new.lifecycle), weir_private.quoted(new.key_column), new.table_sql;
end
$$;

-- Validates, stores and attaches a definition, whose unqualified names are looked for on `path`.
create function weir_private.define(definition jsonb, path text[]) returns weir.definition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' :planned_afresh as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
  v_old weir_private.lifecycles;
  v_new weir_private.lifecycles;
  v_result weir.definition_result;
begin
  perform weir_private.lock_configuration();
  perform weir_private.require_no_problems(
    array(select p from weir_private.problems_of(v_draft) p));
  v_new := weir_private.compile_lifecycle(v_draft);

  select * into v_old from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  v_result.lifecycle := v_new.lifecycle;
  if v_old.attached and v_old.definition = v_new.definition and v_old.table_sql = v_new.table_sql
     and weir_private.misfit(v_old) is null
     and not exists (select from weir_private.idle_triggers(v_old)) then
    v_result.revision := v_old.revision;
    v_result.changed := false;
    return v_result;
  end if;

  perform weir_private.lock_table(v_new.table_sql);
  if not v_new.definition -> 'states'
    ?& array(select jsonb_object_keys(v_old.definition -> 'states')) then
    perform weir_private.require_read_committed('dropping a state');
    perform weir_private.require_no_problems(
      array(select p from weir_private.dropped_states(v_new) p));
  end if;
  perform weir_private.leave_old_table(v_old, v_new) where v_old.attached;
  perform weir_private.follow_renames(v_old, v_new);
  perform weir_private.drop_lost_code(v_new.lifecycle);
  v_new := weir_private.store_rules(v_draft, v_new);
  perform weir_private.generate(v_new);
  perform weir_private.generate_triggers(v_new);
  v_result.revision := v_new.revision;
  v_result.changed := true;
  return v_result;
end
$$;

create function weir.define_lifecycle(definition jsonb) returns setof weir.definition_result
language plpgsql rows 1 as $$
begin
  return next weir_private.define(definition, pg_catalog.current_schemas(false));
end
$$;

comment on function weir.define_lifecycle is
'Validates a definition, and attaches it to its table or replaces the one there. Raises WR102 with
every problem. Tallies and history are kept. It locks the table against writes, briefly, and reads
it only if a state is dropped or renamed. After an ALTER of the table, call it again.';

create function weir.detach_lifecycle(lifecycle text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  perform weir_private.lock_configuration();
  if weir_private.drop_lost_code(lifecycle) then
    perform weir_private.generate_accessors();
    return;
  end if;
  v_lifecycle := weir_private.find_lifecycle(lifecycle);
  perform weir_private.lock_table(weir_private.bound_table(v_lifecycle)::text)
  where v_lifecycle.attached;
  perform weir_private.drop_functions(v_lifecycle, keeping => '{}');
  perform weir_private.clear_rules(v_lifecycle.lifecycle);
  perform weir_private.generate_accessors();
  update weir_private.lifecycles l set attached = false where l.lifecycle = v_lifecycle.lifecycle;
end
$$;

comment on function weir.detach_lifecycle is
'Takes the triggers off the table, so that it can be altered. Records, schedules and history stay
for when the lifecycle is defined again.';

create function weir.drop_lifecycle(lifecycle text) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir.detach_lifecycle(lifecycle);
  delete from weir_private.records where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.schedules where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.transition_requests where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.sweep_progress where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.renames where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.bound_columns where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.lifecycles where lifecycle = drop_lifecycle.lifecycle;
$$;

comment on function weir.drop_lifecycle is
'Detaches a lifecycle and deletes its records and schedules. Its history stays until it is pruned.';
