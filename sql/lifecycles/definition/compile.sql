-- Turns a valid document into the rows of rules.sql. Nothing here writes.

create function weir_private.function_sql(
  draft weir_private.draft, name text, takes_context boolean
) returns text language sql stable as $$
  select name_sql from weir_private.find_function(name, draft.path, draft.relation, takes_context)
$$;

-- A literal, {"column": ...} or {"function": ...} as an expression.
create function weir_private.source_sql(draft weir_private.draft, source jsonb, type text)
returns text language sql stable
return case
  when jsonb_typeof(source) <> 'object' then quote_literal(source #>> '{}')
  when source ? 'column' then 't.' || quote_ident(source ->> 'column')
  else weir_private.function_sql(draft, source ->> 'function', false) || '(t.*)'
end || '::pg_catalog.' || type;

create function weir_private.expiry_sql(draft weir_private.draft, ttl jsonb) returns text
language sql stable as $$
  select case source.type
    when 'interval'::regtype then
      format('weir_private.add_utc(($2).at, %s)', weir_private.source_sql(draft, ttl, 'interval'))
    else weir_private.source_sql(draft, ttl, 'timestamptz')
  end
  from (
    select type from weir_private.find_column(draft.relation, ttl ->> 'column')
    union all
    select type
    from weir_private.find_function(ttl ->> 'function', draft.path, draft.relation, false)
  ) source
$$;

-- A boolean guard allows only with true.
create function weir_private.guard_sql(draft weir_private.draft, name text) returns text
language sql stable as $$
  select format(
    'pg_catalog.jsonb_build_object(''guard'', %L, ''code'', %s)', name,
    format(case f.type when 'text'::regtype then '%s(t.*, $2)'
                       else 'case when %s(t.*, $2) then null else ''guard_failed'' end' end,
                       f.name_sql))
  from weir_private.find_function(name, draft.path, draft.relation, true) f
$$;

create function weir_private.compile_lifecycle(draft weir_private.draft)
returns weir_private.lifecycles language sql as $$
  select d ->> 'name', old.number, coalesce(old.revision, 0) + 1, d, true,
         coalesce(old.first_attached_at, now), now,
         concat_ws(', ', weir_private.column_list(draft.path, ''), 'pg_temp'),
         n.nspname, c.relname, format('%I.%I', n.nspname, c.relname),
         key.name, kind,
         case kind when 'integer' then '::pg_catalog.int8'
                   else concat('::', key.type_sql, ' collate ' || key.collation_sql) end,
         key.equals, state.name, state.type_sql, d ->> 'initial',
         (select format('t.%I is %s', name, case category when 'B' then 'true' else 'not null' end)
          from weir_private.find_column(draft.relation, d ->> 'soft_delete')),
         weir_private.source_sql(draft, d -> 'entered_at', 'timestamptz'),
         coalesce(d ->> 'direct_writes' = 'log', false),
         weir_private.texts(d -> 'enqueues_on_failure')
  from (select draft.definition, weir_private.now()) given (d, now)
  join pg_class c on c.oid = draft.relation
  join pg_namespace n on n.oid = c.relnamespace
  cross join weir_private.find_column(draft.relation, d ->> 'key') key
  cross join weir_private.find_column(draft.relation, d ->> 'column') state
  cross join weir_private.key_kind(key.type, key.category) kind
  left join weir_private.lifecycles old on old.lifecycle = d ->> 'name'
$$;

-- A quota without a name is called after its state and scope: "active per user_id".
create function weir_private.compile_quotas(draft weir_private.draft, state text)
returns weir_private.quota[] language sql stable as $$
  select array_agg(quota order by (quota).counter, index)
  from weir_private.items(draft.definition -> 'states' -> state -> 'quotas') q,
       weir_private.texts(q.value -> 'scope') scope,
       lateral (select (
         draft.definition ->> 'name', state,
         coalesce(q.value ->> 'name', concat(state, ' per ' || array_to_string(scope, ', '))),
         hashtextextended(jsonb_build_array(
           draft.definition -> 'name', state, scope, draft.definition -> 'soft_delete')::text, 0),
         scope,
         case when jsonb_typeof(q.value -> 'max') = 'number' then (q.value -> 'max')::bigint end,
         case when jsonb_typeof(q.value -> 'max') = 'object' then
           weir_private.source_sql(draft, q.value -> 'max', 'int8') end,
         q.value ->> 'checked' is distinct from 'on_entry')::weir_private.quota) compiled (quota)
$$;

-- By default a row may be inserted in any state that no transition charges for entering.
create function weir_private.is_insertable(definition jsonb, state text) returns boolean
language sql immutable as $$
  select coalesce(
    definition -> 'insert_states' ? state,
    state = definition ->> 'initial' or not exists (
      select from weir_private.members(definition -> 'transitions') t
      where t.value ? 'costs' and t.value ->> 'to' = state
        and weir_private.from_states(definition, t.value) <> array[state]))
$$;

create function weir_private.compile_states(draft weir_private.draft, revision integer)
returns setof weir_private.states language sql stable as $$
  select draft.definition ->> 'name', state, revision, coalesce((s -> 'terminal')::boolean, false),
         weir_private.is_insertable(draft.definition, state),
         (s ->> 'min_dwell')::interval, (s ->> 'sealed_after')::interval,
         case when jsonb_typeof(s -> 'ttl') = 'string' then (s ->> 'ttl')::interval end,
         weir_private.expiry_sql(draft, s -> 'ttl'),
         coalesce((s ->> 'grace')::interval, '0'),
         weir_private.texts(s -> 'warn_before')::interval[],
         s ->> 'expires_via', weir_private.texts(s -> 'enqueues_on_warning'),
         weir_private.texts(s -> 'stamps'),
         weir_private.function_sql(draft, s ->> 'on_enter', true),
         weir_private.function_sql(draft, s ->> 'on_exit', true),
         weir_private.compile_quotas(draft, state)
  from weir_private.members(draft.definition -> 'states') m (state, s)
$$;

create function weir_private.compile_transitions(draft weir_private.draft, revision integer)
returns setof weir_private.transitions language sql stable as $$
  select draft.definition ->> 'name', transition, revision,
         sources.have_checks or t ?| array[
           'requires_actor', 'requires_reason', 'not_before', 'not_after', 'cooldown',
           'max_occurrences', 'guards'],
         has_hooks or t ?| '{snapshots,enqueues}' or target ?| '{stamps,ttl}',
         has_hooks, from_states, t ->> 'to', coalesce(t ->> 'run_by', 'user'),
         weir_private.compile_quotas(draft, t ->> 'to'),
         coalesce(weir_private.texts(t -> 'ignores'), '{}'),
         coalesce((t -> 'requires_actor')::boolean, false),
         coalesce((t -> 'requires_reason')::boolean, false),
         coalesce((t -> 'irreversible')::boolean, false),
         weir_private.source_sql(draft, t -> 'not_before', 'timestamptz'),
         weir_private.source_sql(draft, t -> 'not_after', 'timestamptz'),
         (t ->> 'cooldown')::interval, (t -> 'max_occurrences')::bigint,
         (select array_agg(weir_private.guard_sql(draft, g.value #>> '{}') order by g.index)
          from weir_private.items(t -> 'guards') g),
         (select array_agg(r) from jsonb_populate_recordset(
            null::weir_private.transition_rate, t -> 'rate_limits') r),
         weir_private.source_sql(draft, t #> '{costs,amount}', 'int8'),
         format('pg_catalog.textcat(%L, %s)', coalesce(t #>> '{costs,owner,prefix}', ''),
                weir_private.source_sql(draft, t #> '{costs,owner}', 'text')),
         coalesce(t #>> '{costs,bucket}', 'default'),
         weir_private.function_sql(draft, t ->> 'handler', true),
         weir_private.function_sql(draft, t ->> 'compensation', true),
         weir_private.texts(t -> 'snapshots'), (t ->> 'rollback_within')::interval,
         weir_private.texts(t -> 'enqueues')
  from weir_private.members(draft.definition -> 'transitions') m (transition, t),
       weir_private.from_states(draft.definition, t) from_states,
       lateral (select draft.definition -> 'states' -> (t ->> 'to')) target (target),
       lateral (
         select coalesce(bool_or(s.value ?| '{min_dwell,sealed_after}'), false),
                coalesce(bool_or(s.value ? 'on_exit'), false)
         from weir_private.members(draft.definition -> 'states') s where s.key = any (from_states)
       ) sources (have_checks, have_hooks),
       lateral (select sources.have_hooks or t ? 'handler' or target ? 'on_enter') h (has_hooks)
$$;
