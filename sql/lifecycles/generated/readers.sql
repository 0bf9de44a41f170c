-- The two functions behind read_facts that each lifecycle has. Its reader reads the row and counts
-- quotas. Its evaluator works out the definition's expressions, which may call the user's
-- functions, under settings that no caller can change. In both, `t` is the row.

-- Assigns an expression to a field of the facts; null if there is no expression.
create function weir_private.fact_sql(field text, expression text) returns text
language sql immutable
return E'\n    facts.' || field || ' := ' || expression || ';';

-- Runs `code` if a parameter has this value; null if there is no code.
create function weir_private.when_sql(parameter text, value text, code text) returns text
language sql stable
return format(E'\n  if %s = %L then', parameter, value) || nullif(code, '') || E'\n  end if;';

-- What the evaluator works out for each value of each parameter of read_facts.
create function weir_private.evaluations(lifecycle weir_private.lifecycles)
returns table (parameter text, value text, code text) language sql stable as $$
  select * from (
    select 'transition', t.transition, concat(
      weir_private.fact_sql('opens_at', t.not_before),
      weir_private.fact_sql('deadline', t.not_after),
      weir_private.fact_sql('guard_codes', 'array[' || array_to_string(t.guards, ', ') || ']'),
      t.legs)
    from weir_private.transitions t where t.lifecycle = ($1).lifecycle
    union all
    select 'enters', (q.quota).state, string_agg(weir_private.fact_sql(
      format('maxes[%s]', q.place), (q.quota).max_sql), '' order by q.place)
    from weir_private.quotas_of(lifecycle.lifecycle) q group by (q.quota).state
    union all
    select 'stay_in', s.state, concat(
      weir_private.fact_sql('ttl', s.ttl_sql), weir_private.fact_sql('expires_at', s.expires_at))
    from weir_private.states s where s.lifecycle = ($1).lifecycle
    union all
    select 'wants_entry', 'true', weir_private.fact_sql('entered_at', lifecycle.entered_at)
    union all
    select 'wants_columns', 'true', weir_private.fact_sql('columns', string_agg(
      format('pg_catalog.jsonb_build_object(%L, t.%s)', name, weir_private.name_sql(name)),
      ' || ' order by name))
    from weir_private.remembered_columns(lifecycle.lifecycle) name
  ) e (parameter, value, code)
  where code <> ''
  order by 1, 2
$$;

create function weir_private.generate_evaluator(lifecycle weir_private.lifecycles) returns void
language sql as $generate$
  select weir_private.generate_function(
    weir_private.generated_name(lifecycle, 'evaluate'),
    't record, transition text, context weir.transition_context, enters text, stay_in text, '
    'wants_entry boolean, wants_columns boolean, out facts weir_private.facts',
    format(
      $$set search_path = %s set timezone = 'UTC' set datestyle = 'ISO, YMD'
      set intervalstyle = 'iso_8601' set extra_float_digits = 3 set row_security = off
      set plan_cache_mode = auto set enable_seqscan = on set enable_bitmapscan = on$$,
      lifecycle.search_path),
    format(E'begin%s\nend', string_agg(weir_private.when_sql(parameter, value, code), '')))
  from weir_private.evaluations(lifecycle)
$generate$;

-- Counts the rows `o` of the scope that `t` is in, as far as v_limit. Null is a scope of its own.
-- The test for it cannot use an index in a cached plan, so only such a scope is planned afresh.
create function weir_private.count_sql(lifecycle weir_private.lifecycles, quota weir_private.quota)
returns text language sql stable as $count$
  select case
    when quota.scope is null then format(E'%s into v_used;', format(counting, '', 'v_limit'))
    else format($$if num_nulls(%s) = 0 then
        %s into v_used;
      else
        execute %L into v_used using v_limit, %1$s;
      end if;$$,
      weir_private.column_list(quota.scope), format(counting, equal, 'v_limit'),
      format(counting, equal_or_null, '$1'))
  end
  from format(
    'select count(*) from (select from %s limit %%2$s) counted', replace(format(
      '%s o where %s', lifecycle.table_sql, weir_private.is_counted(lifecycle, quota.state, 'o')
    ), '%', '%%') || '%1$s') counting,
  lateral (
    select string_agg(format(' and o.%1$s %2$s t.%1$s', name_sql, c.equals), ''),
           string_agg(format(' and (o.%1$s %2$s $%3$s or o.%1$s is null and $%3$s is null)',
                             name_sql, c.equals, place + 1), '')
    from unnest(quota.scope) with ordinality s (column_name, place),
         weir_private.name_sql(column_name),
         weir_private.find_column(to_regclass(lifecycle.table_sql), column_name) c
  ) scope (equal, equal_or_null)
$count$;

-- Locks one quota's scope, counts it in a later statement, and notes the quota if it is full. The
-- hash follows each type's own equality, so 1.0 and 1.00 take the same lock. Inside a batch, the
-- notes of quota_bounds.sql may spare the count.
create function weir_private.quota_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer
) returns text language sql stable
return format($$
    if coalesce(has_entered, %1$s) = %1$s then
      v_limit := %2$s + num_nonnulls(has_entered);
      if locks and weir_private.lock_quota(%3$s, hash_record_extended(row(%4$s), 0)) then
        declare
          v_hash bigint := hash_record_extended(row(%4$s), 0);
          v_scope text collate "C" := row(%4$s)::text;
          v_stretch text :=
            case when has_entered is null then weir_private.stretch_of(subject) end;
        begin
          v_used := weir_private.recall_use(%3$s, v_hash, v_scope, v_stretch, v_limit, %6$L);
          if v_used is null then
            %5$s
            perform weir_private.note_use(%3$s, v_hash, v_scope, v_stretch, v_limit, v_used);
          end if;
        end;
      else
        %5$s
      end if;
      if v_used >= v_limit then
        v_used := v_used - num_nonnulls(has_entered);
        facts.full_quotas := facts.full_quotas
          || weir_private.new_full_quota(%1$s, max => %2$s, used => v_used);
      end if;
    end if;$$,
  place,
  coalesce((quota).max::text, format(
    'weir_private.valid_max(facts.maxes[%s], %L, subject)', place, (quota).name)),
  quote_literal((quota).quota_id), weir_private.column_list((quota).scope),
  weir_private.count_sql(lifecycle, quota), (quota).holds_plain_writes);

-- A count that a policy filters would be too low.
create function weir_private.reject_filtered_table(table_sql text) returns void
language sql as $$
  select weir_private.fail('42501', 'access_denied', format(
    '%s cannot be read in full: row-level security applies to role %I, which needs BYPASSRLS',
    table_sql, current_user))
$$;

-- The whole row is read only if an expression needs it, since that fetches its long values too.
create function weir_private.reader_body(lifecycle weir_private.lifecycles) returns text
language sql stable as $body$
  select format($$#variable_conflict use_variable
declare
  t record;
  v_whole record;
  v_limit bigint;
  v_used bigint;
begin
  if row_security_active(%2$L::regclass) then
    perform weir_private.reject_filtered_table(%2$L);
  elsif restored is not null%1$s then
    select o.ctid, o.*::%2$s as row into v_whole from %2$s o where %3$s;
    if not found then
      return;
    end if;
    t := case when restored is null then v_whole.row
              else jsonb_populate_record(v_whole.row, restored) end;%4$s
    facts := weir_private.%5$I(t, transition, context, enters, stay_in, wants_entry, wants_columns);
    facts.row_version := v_whole.ctid;
  else
    select o.ctid, %6$s into t from %2$s o where %3$s;
    if not found then
      return;
    end if;
    facts.row_version := t.ctid;%4$s
  end if;
  facts.state := %7$s;%8$s%10$s%9$s
end$$,
    (select string_agg(format(' or %s = %L', parameter, value), '')
     from weir_private.evaluations(lifecycle)),
    lifecycle.table_sql, weir_private.key_is(lifecycle, 'subject', 'o'),
    E'\n    if ' || weir_private.is_deleted(lifecycle)
      || E' then\n      transition := null;\n      enters := null;\n    end if;',
    weir_private.generated_name(lifecycle, 'evaluate'),
    weir_private.column_list(array(
      select unnest(array[lifecycle.state_column, lifecycle.definition ->> 'soft_delete',
                          lifecycle.definition #>> '{parent,column}'])
      union select unnest((q.quota).scope) from weir_private.quotas_of(lifecycle.lifecycle) q
    ), 'o.'),
    weir_private.state_sql(lifecycle),
    E'\n  facts.is_deleted := ' || weir_private.is_deleted(lifecycle) || ';',
    (select string_agg(weir_private.when_sql('enters', state, code), '' order by state)
     from (
       select (q.quota).state,
              string_agg(weir_private.quota_sql(lifecycle, q.quota, q.place), '' order by q.place)
       from weir_private.quotas_of(lifecycle.lifecycle) q group by 1
     ) entries (state, code)),
    E'\n  facts.parent_key := ' || weir_private.parent_sql(lifecycle) || ';')
$body$;

create function weir_private.generate_reader(lifecycle weir_private.lifecycles) returns void
language sql as $$
  select weir_private.generate_function(
    weir_private.generated_name(lifecycle, 'read'),
    'subject text, transition text, context weir.transition_context, enters text, locks boolean, '
    'has_entered integer, stay_in text, wants_entry boolean, wants_columns boolean, '
    'restored jsonb, out facts weir_private.facts',
    '', weir_private.reader_body(lifecycle))
$$;
