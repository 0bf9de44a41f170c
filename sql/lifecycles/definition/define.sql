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

create function weir_private.clear_rules(lifecycle text) returns void
language sql as $$
  delete from weir_private.states s where s.lifecycle = clear_rules.lifecycle;
  delete from weir_private.transitions t where t.lifecycle = clear_rules.lifecycle;
  delete from weir_private.accessor_branches b where b.lifecycle = clear_rules.lifecycle;
$$;

create function weir_private.generate(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
begin
  insert into weir_private.accessor_branches
  select lifecycle.lifecycle, weir_private.lock_branch(lifecycle),
         weir_private.write_branch(lifecycle),
         string_agg(distinct weir_private.scope_branch(lifecycle, q.quota), ''),
         string_agg(distinct weir_private.count_branch(lifecycle, q.quota), '')
  from weir_private.quotas_of(lifecycle.lifecycle) q;
  perform weir_private.generate_accessors(), weir_private.generate_triggers(lifecycle);
end
$$;

create function weir_private.store_rules(draft weir_private.draft, new weir_private.lifecycles)
returns weir_private.lifecycles language plpgsql as $$
begin
  perform weir_private.clear_rules(new.lifecycle);
  delete from weir_private.lifecycles l where l.lifecycle = new.lifecycle;
  new.number := coalesce(new.number, nextval('weir_private.lifecycles_number_seq'));
  insert into weir_private.lifecycles overriding system value values (new.*);
  insert into weir_private.states select * from weir_private.compile_states(draft, new.revision);
  insert into weir_private.transitions
  select * from weir_private.compile_transitions(draft, new.revision);
  return new;
end
$$;

create function weir_private.define(definition jsonb, path text[]) returns weir.definition_result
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

-- Makes every attached lifecycle's code anew. Each upgrade ends with this.
create function weir_private.recompile_lifecycles() returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.generate_accessors();
  select weir_private.generate(l) from weir_private.lifecycles l where l.attached;
$$;

create function weir.define_lifecycle(definition jsonb) returns weir.definition_result
language sql
return weir_private.define(definition, current_schemas(false));

comment on function weir.define_lifecycle is
'Validates a definition, and attaches it to its table or replaces the one there. Raises WR102 with
every problem. Counters and history are kept. It locks the table against writes, briefly, and reads
it only if a state is dropped.';

create function weir.detach_lifecycle(lifecycle text) returns void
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

comment on function weir.detach_lifecycle is
'Takes the triggers off the table, so that it can be altered. Records, schedules and history stay
for when the lifecycle is defined again.';

create function weir.drop_lifecycle(lifecycle text) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir.detach_lifecycle(lifecycle);
  delete from weir_private.records where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.schedules where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.transition_requests where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.lifecycles where lifecycle = drop_lifecycle.lifecycle;
$$;

comment on function weir.drop_lifecycle is
'Detaches a lifecycle and deletes its records and schedules. Its history stays until it is pruned.';
