-- The kinds of trigger that a lifecycle needs. `runs` names the generated function.
create function weir_private.trigger_kinds(lifecycle weir_private.lifecycles)
returns table (name text, events text, rest text, runs text) language sql stable as $$
  select t.name, t.events, t.rest,
         case when t.name in (select weir_private.trigger_roles()) then t.name else 'record' end
  from (
    select c.relkind = 'p', weir_private.quota_statements(lifecycle, '', null) is not null,
           weir_private.quota_statements(lifecycle, '', '') is not null,
           format(case lifecycle.key_kind
                    when 'text' then 'old.%1$I::text collate "C" is distinct from new.%1$I::text'
                    else 'old.%1$I is distinct from new.%1$I' end, lifecycle.key_column)
    from pg_class c where c.oid = to_regclass(lifecycle.table_sql)
  ) root (is_partitioned, limits_inserts, limits_updates, key_changed),
  lateral (values
    -- This one names no column, so no ALTER can drop it or leave it watching the wrong one.
    (true, 'fit', 'before insert or update or delete or truncate', 'for each statement'),
    (true, 'initial', 'before insert',
     format('for each row when (new.%I is null)', lifecycle.state_column)),
    (true, 'keep', 'before update',
     format('for each row when (new.%1$I is null and old.%1$I is not null)',
            lifecycle.state_column)),
    (true, 'born', 'after insert or delete', 'for each row'),
    (true, 'guard', 'after update',
     format('for each row when (old.%1$I is distinct from new.%1$I or %2$s%3$s)',
            lifecycle.state_column, key_changed,
            concat(' or ' || weir_private.is_deleted(lifecycle, 'old'),
                   ' or ' || weir_private.ttl_edited_sql(lifecycle)))),
    (lifecycle.definition ? 'parent', 'family', 'after insert or update or delete', 'for each row'),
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

-- A table's partitions and inheritance children, at any depth. Unlike pg_partition_tree, it locks
-- none of them.
create function weir_private.descendants(relation oid) returns setof regclass
language sql stable as $$
  with recursive tree (relation) as (
    select inhrelid from pg_inherits where inhparent = descendants.relation
    union
    select inhrelid from tree join pg_inherits on inhparent = tree.relation
  )
  select relation::regclass from tree
$$;

-- Every trigger that the lifecycle needs, table by table. Partitions inherit row triggers, but need
-- statement triggers of their own. An inheritance child gets only the one that refuses its writes.
create function weir_private.wanted_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, events text, rest text, runs text)
language sql stable as $$
  select relation, weir_private.trigger_name(lifecycle, t.name), t.events, t.rest,
         weir_private.generated_name(lifecycle, t.runs)
  from to_regclass(lifecycle.table_sql) root, weir_private.trigger_kinds(lifecycle) t,
       lateral (select root union select weir_private.descendants(root)) tables (relation)
  where relation = root or t.name = 'fit'
     or (t.rest like '%for each statement' and (select relispartition from pg_class
                                                where oid = relation))
$$;

-- Makes the functions that the lifecycle's triggers run, with the installer's rights, and drops
-- those that it no longer needs. A quota's trigger reads only the rows that it is given. The fit
-- trigger runs for every statement, so it qualifies each name instead of paying for a search_path.
create function weir_private.generate_trigger_functions(lifecycle weir_private.lifecycles)
returns void language plpgsql as $$
declare
  v_roles text[] := array(select distinct runs from weir_private.trigger_kinds(lifecycle));
begin
  perform weir_private.drop_functions(
    lifecycle, keeping => v_roles || '{read,evaluate,definition}'::text[]);
  perform weir_private.generate_function(
    weir_private.generated_name(lifecycle, role), '',
    'returns trigger security definer' || case
      when role = 'fit' then ''
      when role like 'quota%' then ' set search_path = pg_catalog, pg_temp'
      else ' set search_path = pg_catalog, pg_temp set enable_seqscan = off'
        ' set plan_cache_mode = force_generic_plan set enable_bitmapscan = off set jit = off'
    end,
    case role
      when 'record' then weir_private.record_trigger_body(lifecycle)
      when 'family' then weir_private.family_trigger_body(lifecycle)
      when 'fit' then format(E'begin%s\n  return null;\nend', weir_private.fit_sql(lifecycle))
      else weir_private.quota_trigger_body(lifecycle, role)
    end)
  from unnest(v_roles) role;
end
$$;

-- Puts the triggers on the table and its partitions. Any that were disabled are enabled again.
-- `only_on` limits it to one of those tables.
create function weir_private.generate_triggers(
  lifecycle weir_private.lifecycles, only_on regclass default null
) returns void language plpgsql as $$
declare
  v_trigger record;
begin
  for v_trigger in
    select * from weir_private.wanted_triggers(lifecycle) w
    where w.relation = coalesce(only_on, w.relation)
  loop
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

-- Gives its triggers to one partition or child that was added after the definition, and says
-- whether it did. Writers queue behind the lock that this asks for, so a table that is in use is
-- soon left for the next sweep. weir.check_health reports one that never gets them. Rows that came
-- with it fired no trigger, so unless it is empty, adoption starts anew.
create function weir_private.sweep_triggers() returns boolean
language plpgsql set lock_timeout = '50ms' as $$
declare
  v_bare record;
begin
  for v_bare in
    select l as lifecycle, relation
    from weir_private.lifecycles l, weir_private.descendants(to_regclass(l.table_sql)) relation
    where l.attached and has_table_privilege(relation, 'trigger') and not exists (
      select from pg_trigger
      where tgrelid = relation and tgname = weir_private.trigger_name(l, 'fit'))
  loop
    begin
      continue when weir_private.bound_table(v_bare.lifecycle)
        <> to_regclass((v_bare.lifecycle).table_sql);
      perform weir_private.generate_triggers(v_bare.lifecycle, only_on => v_bare.relation);
      perform weir_private.restart_sweep((v_bare.lifecycle).lifecycle)
      where pg_relation_size(v_bare.relation) > 0;
      return true;
    exception when lock_not_available or syntax_error_or_access_rule_violation then
      continue;
    end;
  end loop;
  return false;
end
$$;
