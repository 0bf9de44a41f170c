-- SQL text about the user's table, whose row is called `t` unless a function is told otherwise.
-- Some of it runs under the caller's search_path, so its operators, types and functions are
-- qualified. Every column is qualified too, so that none can be taken for a variable of ours.

-- A column's name, always in quotes. quote_ident would leave PL/pgSQL's reserved words bare.
create function weir_private.name_sql(name text) returns text
language sql immutable
return '"' || replace(name, '"', '""') || '"';

-- Columns, each with a prefix and with commas between them; null if there are none.
create function weir_private.column_list(columns text[], prefix text default 't.') returns text
language sql stable as $$
  select string_agg(prefix || weir_private.name_sql(name), ', ') from unnest(columns) name
$$;

-- The row has this subject as its key.
create function weir_private.key_is(
  lifecycle weir_private.lifecycles, subject_sql text, row_sql text default 't'
) returns text language sql stable
return format('%s.%s %s (%s)%s', row_sql, weir_private.name_sql((lifecycle).key_column),
              (lifecycle).key_equals, subject_sql, (lifecycle).key_cast);

-- The row's key as a subject.
create function weir_private.subject_sql(
  lifecycle weir_private.lifecycles, row_sql text default 't'
) returns text language sql stable
return format('%s.%s::pg_catalog.text collate pg_catalog."C"',
              row_sql, weir_private.name_sql((lifecycle).key_column));

-- The key of the row's parent, as a subject; null if the lifecycle has no parent.
create function weir_private.parent_sql(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql immutable
return row_sql || '.' || weir_private.name_sql((lifecycle).definition #>> '{parent,column}')
  || '::pg_catalog.text collate pg_catalog."C"';

-- The subject if it can be cast to the key's type, and else null, which matches no row.
create function weir_private.castable(lifecycle weir_private.lifecycles, subject_sql text)
returns text language sql stable
return case (lifecycle).key_kind
  when 'integer' then format($$case
      when %1$s operator(pg_catalog.!~) '^[+-]?[0-9]+$' then null
      when pg_catalog.length(%1$s) operator(pg_catalog.<) 19 then %1$s
      when pg_catalog.length(%1$s) operator(pg_catalog.>) 250 then null
      when pg_catalog.numrange(-9223372036854775808, 9223372036854775808)
        operator(pg_catalog.@>) %1$s::numeric then %1$s
    end$$, subject_sql)
  when 'uuid' then format($$case
      when pg_catalog.length(%1$s) operator(pg_catalog.=) 32
        and %1$s operator(pg_catalog.~) '^[0-9a-fA-F]+$' then %1$s
    end$$, format($$pg_catalog.translate(%s, '{-}', '')$$, subject_sql))
  else subject_sql
end;

-- The row's state. A null in the state column counts as the initial state.
create function weir_private.state_sql(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql stable
return format('coalesce(%s.%s::pg_catalog.text, %L)',
              row_sql, weir_private.name_sql((lifecycle).state_column), (lifecycle).initial);

-- The row is in this state, in a form that can use an index.
create function weir_private.state_is(
  lifecycle weir_private.lifecycles, state text, row_sql text default 't'
) returns text language sql stable as $$
  select format(
    case when state = lifecycle.initial and not a.attnotnull then
      '(%1$s.%2$s = %3$L or %1$s.%2$s is null)'
    else '%s.%s = %L' end,
    row_sql, weir_private.name_sql(lifecycle.state_column), state)
  from pg_attribute a
  where a.attrelid = to_regclass(lifecycle.table_sql) and a.attname = lifecycle.state_column
$$;

-- The row is soft-deleted; null if the lifecycle has no such column.
create function weir_private.is_deleted(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql immutable
return '(' || row_sql || '.' || (lifecycle).deletion_test || ')';

-- The row counts towards this state's quotas.
create function weir_private.is_counted(
  lifecycle weir_private.lifecycles, state text, row_sql text default 't'
) returns text language sql stable
return weir_private.state_is(lifecycle, state, row_sql)
  || coalesce(' and not ' || weir_private.is_deleted(lifecycle, row_sql), '');

-- In a row trigger: the UPDATE changed this column, by its type's own equality.
create function weir_private.has_changed(lifecycle weir_private.lifecycles, column_name text)
returns text language sql stable as $$
  select format('not coalesce(old.%1$s %2$s new.%1$s, num_nulls(old.%1$s, new.%1$s) = 2)',
                weir_private.name_sql(column_name), c.equals)
  from weir_private.find_column(to_regclass(lifecycle.table_sql), column_name) c
$$;

-- Runs a query over many rows, which may call the user's functions, and returns its one value. It
-- sees every row, or fails, and no setting of the caller's can change the answer. $1 is `subjects`.
create function weir_private.ask(
  lifecycle weir_private.lifecycles, query text, subjects text[] default null
) returns jsonb language plpgsql
set search_path = pg_catalog, pg_temp set row_security = off set timezone = 'UTC'
set datestyle = 'ISO, YMD' set intervalstyle = 'iso_8601' set extra_float_digits = 3
set enable_seqscan = on set enable_bitmapscan = on set plan_cache_mode = auto as $$
declare
  v_answer jsonb;
begin
  perform set_config('search_path', lifecycle.search_path, true);
  execute query into v_answer using subjects;
  return v_answer;
end
$$;
