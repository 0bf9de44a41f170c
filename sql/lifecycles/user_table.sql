-- SQL text about the user's table, which is always called `t`. Some of it runs under the caller's
-- search_path, so every operator, type and function in it is qualified.

-- The condition that finds a subject's row.
create function weir_private.key_is(lifecycle weir_private.lifecycles, subject_sql text)
returns text language sql stable
return format('t.%I %s (%s)%s',
              (lifecycle).key_column, (lifecycle).key_equals, subject_sql, (lifecycle).key_cast);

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

-- A row's state, as an expression. A null in the state column counts as the initial state.
create function weir_private.state_sql(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql stable
return format('coalesce(%s.%I::pg_catalog.text, %L)',
              row_sql, (lifecycle).state_column, (lifecycle).initial);

-- The row is in this state, in a form that can use an index.
create function weir_private.state_is(lifecycle weir_private.lifecycles, state text) returns text
language sql stable as $$
  select format(
    case when state = lifecycle.initial and not a.attnotnull then
      '(t.%1$I = %2$L or t.%1$I is null)'
    else 't.%I = %L' end,
    lifecycle.state_column, state)
  from pg_attribute a
  where a.attrelid = to_regclass(lifecycle.table_sql) and a.attname = lifecycle.state_column
$$;

-- The row counts towards this state's quotas.
create function weir_private.is_counted(lifecycle weir_private.lifecycles, state text) returns text
language sql stable
return weir_private.state_is(lifecycle, state)
  || coalesce(' and not (' || (lifecycle).is_deleted || ')', '');

-- The columns, quoted and joined by commas; null if there are none.
create function weir_private.column_list(columns text[], prefix text default 't.') returns text
language sql stable as $$
  select string_agg(prefix || quote_ident(name), ', ') from unnest(columns) name
$$;

-- Runs a query that may call the user's functions, and returns its one value. It sees every row,
-- or fails, and no setting of the caller's can change the answer. $1 is the subject. The planner
-- gets its defaults back, since the settings of our entry points suit only lookups by key.
create function weir_private.ask(
  lifecycle weir_private.lifecycles, query text, subject anyelement,
  context weir.transition_context default null, restored jsonb default null
) returns jsonb language plpgsql
set search_path = pg_catalog, pg_temp set row_security = off set timezone = 'UTC'
set datestyle = 'ISO, YMD' set intervalstyle = 'iso_8601' set extra_float_digits = 3
set enable_seqscan = on set enable_bitmapscan = on set plan_cache_mode = auto as $$
declare
  v_answer jsonb;
begin
  perform set_config('search_path', lifecycle.search_path, true);
  execute query into v_answer using subject, context, restored;
  return v_answer;
end
$$;

-- The value of an expression for a subject's row, with the columns of `restored` laid over it.
create function weir_private.evaluate(
  lifecycle text, subject text, expression text,
  context weir.transition_context default null, restored jsonb default null
) returns jsonb language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_row text := format(
    'from %s t where %s', v_lifecycle.table_sql, weir_private.key_is(v_lifecycle, '$1'));
begin
  if restored is not null then
    v_row := format(
      'from pg_catalog.jsonb_populate_record((select t.*::%s %s), $3) t', v_lifecycle.table_sql,
      v_row);
  end if;
  return weir_private.ask(
    v_lifecycle, format('select pg_catalog.to_jsonb(%s) %s', expression, v_row), subject, context,
    restored);
end
$$;

-- A number or a key that a definition takes from a column or a function. Null is an error there.
create function weir_private.evaluate_required(
  what text, lifecycle text, subject text, expression text, restored jsonb default null
) returns text language plpgsql as $$
declare
  v_value text := weir_private.evaluate(lifecycle, subject, expression, null, restored) #>> '{}';
begin
  if v_value is null then
    perform weir_private.bad_argument(
      'null_limit', format('%s is null for subject %s', what, weir_private.quoted(subject)));
  end if;
  return v_value;
end
$$;

-- Like evaluate, for a timestamp. A null expression gives null.
create function weir_private.evaluate_instant(
  lifecycle text, subject text, expression text, context weir.transition_context default null
) returns timestamptz language sql as $$
  select (weir_private.evaluate(lifecycle, subject, expression, context) #>> '{}')::timestamptz
  where expression is not null
$$;

-- These columns of a subject's row, as a JSON object.
create function weir_private.read_columns(lifecycle text, subject text, columns text[])
returns jsonb language sql as $$
  select case when cardinality(columns) > 0 then weir_private.evaluate(
    lifecycle, subject, format('(select c from (select %s) c)', weir_private.column_list(columns)))
  else '{}' end
$$;
