-- The checks of single values. Each returns what is wrong, or null.

-- `kind` is duration or instant.
create function weir_private.time_problem(value text, kind text) returns text
language plpgsql as $$
begin
  -- PostgreSQL would take a bare number for seconds, and "tomorrow" for a fixed day.
  if kind = 'duration' and value ~ '[A-Za-z:]' then
    if weir_private.duration_problem(value) is not null then
      return weir_private.duration_problem(value);
    end if;
    perform weir_private.valid_duration('it', value::interval);
    return null;
  elsif kind = 'instant'
    and value ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]+ ?(Z|[+-][0-9:]+)$' then
    perform weir_private.valid_instant('it', value::timestamptz);
    return null;
  end if;
  raise data_exception;
exception when data_exception then
  return format(
    case kind when 'duration' then '%s is not a duration above zero, such as "90 days"'
              else '%s is not an instant with its zone, such as "2030-01-31T12:00:00Z"' end,
    weir_private.quoted(value));
end
$$;

-- `kind` is what the column is for: scope, stamp, snapshot, or column for any use.
create function weir_private.column_problem(draft weir_private.draft, name text, kind text)
returns text language sql as $$
  select case
    when c.name is null then format('the table has no column %s', weir_private.quoted(wanted))
    when exists (select from pg_attribute
                 where attrelid = draft.relation and attnum = c.number and attgenerated = 'v') then
      format('column %s is virtual, so triggers cannot read it; make it STORED',
             weir_private.quoted(wanted))
    when kind = 'column' then null
    when wanted = draft.definition ->> 'column' then 'must not be the state column'
    when kind = 'scope' then case when not weir_private.is_hashable(c.type_sql) then
      format('a column of type %s cannot be a scope, since it has no hash to lock by', c.type) end
    when wanted = draft.definition ->> 'key' or not c.is_writable then
      format('column %s cannot be written', weir_private.quoted(wanted))
    when kind = 'stamp' and c.type not in ('timestamptz'::regtype, 'timestamp', 'date') then
      format('column %s is %s, not a timestamp', weir_private.quoted(wanted), c.type)
  end
  from (select column_problem.name) given (wanted)
  left join weir_private.find_column(draft.relation, wanted) c on true
  where draft.relation is not null
$$;

-- The function must exist and, unless `types` is null, return one of them.
create function weir_private.function_problem(
  draft weir_private.draft, name text, takes_context boolean, types text[]
) returns text language sql as $$
  select case
    when f.name_sql is null then format(
      'there is no function %s(%s%s)', name, draft.relation::regclass,
      case when takes_context then ', weir.transition_context' end)
    when f.type::text <> all (types) then format(
      '%s returns %s, not %s', name, f.type, array_to_string(types, ' or '))
  end
  from (select) nothing
  left join weir_private.find_function(name, draft.path, draft.relation, takes_context) f on true
  where draft.relation is not null
$$;

-- For a {"column": ...} or {"function": ...} that stands for a value of this kind.
create function weir_private.source_problem(draft weir_private.draft, source jsonb, kind text)
returns text language plpgsql as $$
declare
  v_types text[] :=
    (select s.types from weir_private.source_kinds s where s.kind = source_problem.kind);
  v_bare jsonb := case when kind = 'owner' then source - 'prefix' else source end;
  v_type regtype;
begin
  if (select count(*) <> 1 or bool_or(m.key not in ('column', 'function'))
      from weir_private.members(v_bare) m)
     or source @? '$.* ? (@.type() != "string")' then
    return 'must have either "column" or "function", as text, and no unknown key';
  elsif source ? 'function' then
    return weir_private.function_problem(draft, source ->> 'function', false, v_types);
  end if;

  v_type := (select c.type from weir_private.find_column(draft.relation, source ->> 'column') c);
  return coalesce(
    weir_private.column_problem(draft, source ->> 'column', 'column'),
    case when v_type::text <> all (v_types) then format(
      'column %s is %s, not %s', weir_private.quoted(source ->> 'column'), v_type,
      array_to_string(v_types, ' or ')) end);
end
$$;

-- For any value that the grammar does not take further apart.
create function weir_private.leaf_problem(draft weir_private.draft, value jsonb, kind text)
returns text language plpgsql as $$
declare
  v_text text := value #>> '{}';
  v_literal_kind text := (
    select s.literal_kind from weir_private.source_kinds s where s.kind = leaf_problem.kind);
begin
  if v_literal_kind is not null and jsonb_typeof(value) = 'object' then
    return weir_private.source_problem(draft, value, kind);
  end if;
  kind := coalesce(v_literal_kind, kind);

  return case
    when kind = 'term' then null
    when kind = 'boolean' then
      case when jsonb_typeof(value) <> 'boolean' then 'must be true or false' end
    when kind = 'count' then
      case when value::text !~ '^[0-9]{1,18}([.]0+)?$' then
        'must be a whole number, 0 or more' end
    when kind in ('duration', 'instant') then weir_private.time_problem(v_text, kind)
    when jsonb_typeof(value) <> 'string' then 'must be text'
    when kind = 'name' and length(v_text) not between 1 and 64 then 'must have 1 to 64 characters'
    when kind = 'key' and length(v_text) not between 1 and 250 then 'must have 1 to 250 characters'
    when kind like 'one of %' and v_text <> all (string_to_array(substr(kind, 8), ', ')) then
      'must be ' || kind
    when kind = 'state name' and draft.definition -> 'states' -> v_text is null then
      format('there is no state %s', weir_private.quoted(v_text))
    when kind = 'transition name' and draft.definition -> 'transitions' -> v_text is null then
      format('there is no transition %s', weir_private.quoted(v_text))
    when kind in ('column', 'scope', 'stamp', 'snapshot') then
      weir_private.column_problem(draft, v_text, kind)
    when kind = 'guard' then weir_private.function_problem(draft, v_text, true, '{boolean,text}')
    when kind = 'hook' then weir_private.function_problem(draft, v_text, true, null)
  end;
end
$$;
