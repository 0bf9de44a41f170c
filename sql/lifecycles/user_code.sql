-- Whether code of the user's can run during a move. If so, a batch counts quota scopes more often.

-- Whether an UPDATE of a row sets off a rule or a trigger of the user's, or may cascade to a table
-- that has one. The key never changes, so a reference to it alone cascades nothing.
create function weir_private.has_user_triggers(lifecycle weir_private.lifecycles) returns boolean
language sql stable as $$
  select exists (
    select from pg_class c
    where c.oid = any (to_regclass(lifecycle.table_sql)
        || array(select relid from pg_partition_tree(to_regclass(lifecycle.table_sql))))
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
