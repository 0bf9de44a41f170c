-- Whether the table, its key and its state column are fit for a lifecycle. These run as the
-- installer, whose rights the triggers and the counts will have.

-- Why the table is not fit for a lifecycle; null if it is.
create function weir_private.table_problem(draft weir_private.draft) returns text
language sql stable as $$
  select case
    when c.oid is null then format('there is no table %s', draft.definition ->> 'table')
    when c.relkind not in ('r', 'p') or c.relpersistence = 't' then 'must be an ordinary table'
    when c.relispartition then 'is a partition; name the partitioned table'
    when c.relkind = 'r'
      and exists (select from pg_inherits where c.oid in (inhrelid, inhparent)) then
      'uses inheritance, so its key need not be unique'
    when not (has_schema_privilege(c.relnamespace, 'usage') and has_table_privilege(c.oid, 'select')
              and has_table_privilege(c.oid, 'update')
              and has_table_privilege(c.oid, 'trigger')) then
      format(
        'role %I needs USAGE on its schema, and SELECT, UPDATE and TRIGGER on it', current_user)
    when row_security_active(c.oid) then format(
      'cannot be counted in full: row-level security applies to role %I, which needs BYPASSRLS',
      current_user)
  end
  from (select) nothing left join pg_class c on c.oid = draft.relation
  where draft.definition ? 'table'
$$;

-- integer, uuid or text; null for a type that cannot be a key.
create function weir_private.key_kind(type regtype, category "char") returns text
language sql immutable
return case
  when type in ('smallint'::regtype, 'integer', 'bigint') then 'integer'
  when type = 'uuid'::regtype then 'uuid'
  when category = 'S' then 'text'
end;

-- Why the key column cannot name subjects; null if it can.
create function weir_private.key_problem(draft weir_private.draft) returns text
language plpgsql as $$
declare
  v_key record;
  v_has_nulls boolean;
begin
  select * into v_key from weir_private.find_column(draft.relation, draft.definition ->> 'key');
  if not found then
    return null;
  elsif weir_private.key_kind(v_key.type, v_key.category) is null then
    return format('must be an integer, uuid or text column, not %s', v_key.type);
  elsif not weir_private.is_unique(draft.relation, v_key.number) then
    return 'is not unique: it needs a unique constraint of its own that is not deferrable';
  elsif v_key.is_nullable and weir_private.table_problem(draft) is null then
    execute format(
      'select exists (select from %s where %I is null)', draft.relation::regclass, v_key.name)
    into v_has_nulls;
  end if;
  return case when v_has_nulls then 'is null in some rows' end;
end
$$;

-- Records belong to the rows of one table, by one key and for one column. An attached lifecycle may
-- follow each of these to a new name, or keep the name for a replacement, but not change both.
create function weir_private.succession_problems(draft weir_private.draft)
returns setof weir_private.problem language sql stable as $$
  select part, format(
    'is not the %s that the records belong to, %s; drop the lifecycle to start afresh, or detach '
    'it to keep them', part, old_name)
  from weir_private.lifecycles l, lateral (
    select 'table', l.table_sql
    where draft.relation <> all (array_remove(
      array[weir_private.bound_table(l), to_regclass(l.table_sql)]::oid[], null))
    union all
    select part, old_name
    from (values ('key', l.key_column), ('column', l.state_column)) columns (part, old_name)
    where draft.definition ->> part <> all (array_remove(
      weir_private.guarded_columns(l, draft.relation)
        || array[old_name, weir_private.present_column(l.lifecycle, old_name, draft.relation)],
      null))
  ) changed (part, old_name)
  where l.lifecycle = draft.definition ->> 'name' and l.attached and draft.relation is not null
$$;

-- The problems of the table and of its key, state and soft-delete columns. Some messages are null.
create function weir_private.table_problems(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select 'table', weir_private.table_problem(draft)
  union all
  select 'key', weir_private.key_problem(draft)
  union all
  select 'column', case
    when c.category <> 'E' and c.type not in ('text'::regtype, 'varchar') then
      format('must be text, varchar or an enum, not %s', c.type)
    when c.name = draft.definition ->> 'key' or not c.is_writable then 'cannot be written'
    else (select format('is governed by lifecycle %s already', weir_private.quoted(l.lifecycle))
          from weir_private.lifecycles l
          where l.attached and l.lifecycle <> draft.definition ->> 'name'
            and weir_private.bound_table(l) = draft.relation
            and c.name = case
              when weir_private.misfit(l) is null then l.state_column
              else weir_private.present_column(l.lifecycle, l.state_column, draft.relation) end
          limit 1)
  end
  from weir_private.find_column(draft.relation, draft.definition ->> 'column') c
  union all
  select 'states.' || s.key, case
    when length(s.key) > c.max_length then format('is longer than the column''s %s', c.max_length)
    when c.category = 'E'
      and s.key not in (select enumlabel from pg_enum where enumtypid = c.type) then
      format('is not a value of enum %s', c.type)
  end
  from weir_private.find_column(draft.relation, draft.definition ->> 'column') c,
       weir_private.members(draft.definition -> 'states') s
  union all
  select 'soft_delete', 'must be a boolean, or a column that is null until the row is deleted'
  from weir_private.find_column(draft.relation, draft.definition ->> 'soft_delete') c
  where c.category <> 'B' and not c.is_nullable
  union all
  select 'parent.column', format('must be an integer, uuid or text column, not %s', c.type)
  from weir_private.find_column(draft.relation, draft.definition #>> '{parent,column}') c
  where weir_private.key_kind(c.type, c.category) is null
  union all
  select 'parent.insert_while', 'must name a state'
  where draft.definition #> '{parent,insert_while}' = '[]'
  union all
  select * from weir_private.succession_problems(draft)
$$;
