-- The kinds of trigger that a lifecycle needs. `runs` names the generated function.
create function weir_private.trigger_kinds(lifecycle weir_private.lifecycles)
returns table (name text, events text, rest text, runs text) language sql stable as $$
  select t.name, t.events, t.rest, case when t.name like 'quota%' then t.name else 'record' end
  from (
    select c.relkind = 'p', weir_private.quota_statements(lifecycle, '', null) is not null,
           weir_private.quota_statements(lifecycle, '', '') is not null,
           format(case lifecycle.key_kind
                    when 'text' then 'old.%1$I::text collate "C" is distinct from new.%1$I::text'
                    else 'old.%1$I is distinct from new.%1$I' end, lifecycle.key_column)
    from pg_class c where c.oid = to_regclass(lifecycle.table_sql)
  ) root (is_partitioned, limits_inserts, limits_updates, key_changed),
  lateral (values
    (true, 'initial', 'before insert',
     format('for each row when (new.%I is null)', lifecycle.state_column)),
    (true, 'born', 'after insert or delete', 'for each row'),
    (true, 'guard', 'after update',
     format('for each row when (old.%1$I is distinct from new.%1$I or %2$s%3$s)',
            lifecycle.state_column, key_changed,
            concat(' or ' || weir_private.is_deleted(lifecycle, 'old'),
                   ' or ' || weir_private.ttl_edited_sql(lifecycle)))),
    (true, 'truncate', 'after truncate', 'for each statement'),
    -- A row that changes partition fires no AFTER UPDATE trigger.
    (is_partitioned, 'key', 'before update', format('for each row when (%s)', key_changed)),
    (limits_updates and is_partitioned, 'quota_row', 'after insert or update', 'for each row'),
    (limits_inserts, 'quota_insert', 'after insert',
     'referencing new table new_rows for each statement'),
    (limits_updates, 'quota_update', 'after update',
     'referencing old table old_rows new table new_rows for each statement')
  ) t (is_wanted, name, events, rest)
  where t.is_wanted
$$;

-- Every trigger that the lifecycle needs, table by table. Partitions inherit row triggers, but need
-- statement triggers of their own.
create function weir_private.wanted_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, events text, rest text, runs text)
language sql stable as $$
  select relation, weir_private.trigger_name(lifecycle, t.name), t.events, t.rest,
         weir_private.generated_name(lifecycle, t.runs)
  from to_regclass(lifecycle.table_sql) root, weir_private.trigger_kinds(lifecycle) t,
       lateral (select root union select relid from pg_partition_tree(root)) tables (relation)
  where relation = root or t.rest like '%for each statement'
$$;

-- Makes the functions that the lifecycle's triggers run, with the installer's rights, and drops
-- those that it no longer needs. A quota's trigger reads only the rows that it is given.
create function weir_private.generate_trigger_functions(lifecycle weir_private.lifecycles)
returns void language plpgsql as $$
declare
  v_roles text[] := array(select distinct runs from weir_private.trigger_kinds(lifecycle));
begin
  perform weir_private.drop_functions(
    lifecycle, keeping => v_roles || '{read,evaluate,definition}'::text[]);
  perform weir_private.generate_function(
    weir_private.generated_name(lifecycle, role), '',
    'returns trigger security definer set search_path = pg_catalog, pg_temp' || case role
      when 'record' then ' set plan_cache_mode = force_generic_plan set enable_seqscan = off'
        ' set enable_bitmapscan = off set jit = off'
      else ''
    end,
    case role when 'record' then weir_private.record_trigger_body(lifecycle)
              else weir_private.quota_trigger_body(lifecycle, role) end)
  from unnest(v_roles) role;
end
$$;

-- Puts the triggers on the table and its partitions. Any that were disabled are enabled again.
create function weir_private.generate_triggers(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
declare
  v_trigger record;
begin
  for v_trigger in select * from weir_private.wanted_triggers(lifecycle) loop
    execute format(
      'create or replace trigger %I %s on %s %s execute function weir_private.%I()',
      v_trigger.name, v_trigger.events, v_trigger.relation, v_trigger.rest, v_trigger.runs);
  end loop;
end
$$;

-- The triggers that are missing, or that do not fire.
create function weir_private.idle_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, is_missing boolean)
language sql stable as $$
  select w.relation, w.name, true from weir_private.wanted_triggers(lifecycle) w
  where not exists (select from pg_trigger t where t.tgrelid = w.relation and t.tgname = w.name)
  union all
  select t.tgrelid, t.tgname, false from pg_trigger t
  where starts_with(t.tgname, weir_private.trigger_name(lifecycle, ''))
    and t.tgenabled not in ('O', 'A')
$$;
