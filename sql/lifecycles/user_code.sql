-- Whether code of the user's can run during a move. A batch takes short cuts only where none can.

-- The lifecycle's table and its partitions.
create function weir_private.tables_of(lifecycle weir_private.lifecycles) returns regclass[]
language sql stable
return to_regclass((lifecycle).table_sql)
  || array(select relid from pg_partition_tree(to_regclass((lifecycle).table_sql)));

-- Whether an UPDATE of a row sets off a rule or a trigger of the user's, or may cascade to a table
-- that has one. The key never changes, so a reference to it alone cascades nothing.
create function weir_private.has_user_triggers(lifecycle weir_private.lifecycles) returns boolean
language sql stable as $$
  select exists (
    select from pg_class c
    where c.oid = any (weir_private.tables_of(lifecycle))
      and (c.relhasrules or exists (
        select from pg_trigger g join pg_proc p on p.oid = g.tgfoid
        left join pg_constraint k on k.oid = g.tgconstraint
        where g.tgrelid = c.oid and case
          when not g.tgisinternal then p.pronamespace <> 'weir_private'::regnamespace
          else k.confrelid = c.oid and k.confupdtype in ('c', 'n', 'd') and k.confkey <> array(
            select attnum from pg_attribute
            where attrelid = c.oid and attname = lifecycle.key_column)
        end)))
$$;

-- Whether the transition asks a function of the user's, which may read anything: a guard, a value
-- that the definition computes, or one in a policy or a constraint of the table.
create function weir_private.asks_user_code(
  lifecycle weir_private.lifecycles, rule weir_private.transitions
) returns boolean language sql stable as $$
  select (cardinality(rule.guards) > 0) is true
    or jsonb_path_exists(jsonb_build_array(
      lifecycle.definition -> 'transitions' -> rule.transition,
      lifecycle.definition -> 'states' -> rule.to_state, lifecycle.definition -> 'entered_at',
      array(select lifecycle.definition -> 'states' -> state -> 'ttl'
            from unnest(rule.from_states) state)), '$.**.function')
    or exists (
      select from pg_depend part join pg_depend uses using (classid, objid)
      where part.refclassid = 'pg_class'::regclass
        and part.refobjid = any (weir_private.tables_of(lifecycle))
        and classid in ('pg_policy'::regclass, 'pg_constraint'::regclass)
        and uses.refclassid = 'pg_proc'::regclass)
$$;
