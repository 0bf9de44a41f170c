-- Turns a valid document into the rows of rules.sql. Nothing here writes.

-- The qualified, quoted name of one of the user's functions.
create function weir_private.function_sql(
  draft weir_private.draft, name text, takes_context boolean
) returns text language sql stable as $$
  select name_sql from weir_private.find_function(name, draft.path, draft.relation, takes_context)
$$;

-- A literal, {"column": ...} or {"function": ...} as an expression.
create function weir_private.source_sql(draft weir_private.draft, source jsonb, type text)
returns text language sql stable
return case
  when jsonb_typeof(source) = 'number' and type = 'int8' then quote_literal(source::bigint)
  when jsonb_typeof(source) <> 'object' then quote_literal(source #>> '{}')
  when source ? 'column' then 't.' || weir_private.name_sql(source ->> 'column')
  else weir_private.function_sql(draft, source ->> 'function', false) || '(t.*)'
end || '::pg_catalog.' || type;

-- A cost's owner, or a key of its spender, as an expression. It is null if the source is.
create function weir_private.prefixed_sql(draft weir_private.draft, source jsonb) returns text
language sql stable
return format('pg_catalog.textcat(%L, ', coalesce(source ->> 'prefix', ''))
  || weir_private.source_sql(draft, source, 'text') || ')';

-- The evaluator's statements for a transition's legs; null if it has none. Nothing else is worked
-- out for a leg whose amount is 0.
create function weir_private.legs_sql(draft weir_private.draft, transition jsonb) returns text
language sql stable as $legs$
  select string_agg(format($$
    facts.legs[%1$s].kind := %3$L;
    facts.legs[%1$s].amount := %2$s;
    if facts.legs[%1$s].amount <> 0 then
      facts.legs[%1$s] := weir_private.new_leg(
        kind => %3$L, payer => %4$s, payee => %5$s, amount => facts.legs[%1$s].amount,
        bucket => %6$L, spender => %7$s);
    end if;$$,
    place, weir_private.source_sql(draft, leg -> 'amount', 'int8'),
    case when leg ? 'to' then 'transfer' else 'deduct' end,
    weir_private.prefixed_sql(draft, coalesce(leg -> 'from', leg -> 'owner')),
    coalesce(weir_private.prefixed_sql(draft, leg -> 'to'), 'null'),
    coalesce(leg ->> 'bucket', 'default'),
    coalesce('array[' || (
      select string_agg(weir_private.prefixed_sql(draft, k.value), ', ' order by k.index)
      from weir_private.items(leg -> 'spender') k) || ']', 'null')), '' order by place)
  from jsonb_array_elements(
    coalesce(transition -> 'transfers', '[]') || coalesce(transition -> 'costs', '[]')
  ) with ordinality legs (leg, place)
$legs$;

-- What turns a subject into a value that a column of keys can be compared with.
create function weir_private.key_cast(kind text, type_sql text, collation_sql text) returns text
language sql stable
return case kind
  when 'integer' then '::pg_catalog.int8' else concat('::', type_sql, ' collate ' || collation_sql)
end;

-- A quota's max as an expression. An owner whose plan lacks the value has the default, or else 0.
create function weir_private.max_sql(draft weir_private.draft, source jsonb) returns text
language sql stable
return case
  when source ? 'plan' then format(
    'coalesce(weir.plan_value(%s, %L), %s)', weir_private.prefixed_sql(draft, source -> 'owner'),
    source ->> 'plan', coalesce((source -> 'default')::bigint, 0))
  else weir_private.source_sql(draft, source, 'int8')
end;

-- The type of a {"column": ...} or {"function": ...}; null for anything else.
create function weir_private.source_type(draft weir_private.draft, source jsonb) returns regtype
language sql stable as $$
  select type from weir_private.find_column(draft.relation, source ->> 'column')
  union all
  select type
  from weir_private.find_function(source ->> 'function', draft.path, draft.relation, false)
$$;

-- A guard as an expression that gives a denial's code, or null. A boolean one must give true.
create function weir_private.guard_sql(draft weir_private.draft, name text) returns text
language sql stable as $$
  select format(case f.type
    when 'text'::regtype then '%s(t.*, context)'
    else 'case when %s(t.*, context) then null else ''guard_failed'' end'
  end, f.name_sql)
  from weir_private.find_function(name, draft.path, draft.relation, true) f
$$;

-- The lifecycle's row at its next revision. `number` is null if the lifecycle is new.
create function weir_private.compile_lifecycle(draft weir_private.draft)
returns weir_private.lifecycles language plpgsql as $$
declare
  v_document jsonb := draft.definition;
  v_key record;
  v_state record;
  v_new weir_private.lifecycles;
begin
  select * into v_key from weir_private.find_column(draft.relation, v_document ->> 'key');
  select * into v_state from weir_private.find_column(draft.relation, v_document ->> 'column');
  v_new.lifecycle := v_document ->> 'name';
  select l.number, l.revision, l.first_attached_at
  into v_new.number, v_new.revision, v_new.first_attached_at
  from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  select n.nspname, c.relname into v_new.table_schema, v_new.table_name
  from pg_class c join pg_namespace n on n.oid = c.relnamespace where c.oid = draft.relation;

  v_new.revision := coalesce(v_new.revision, 0) + 1;
  v_new.definition := v_document;
  v_new.attached := true;
  v_new.defined_at := weir_private.now();
  v_new.first_attached_at := coalesce(v_new.first_attached_at, v_new.defined_at);
  v_new.search_path := concat_ws(', ', weir_private.column_list(draft.path, ''), 'pg_temp');
  v_new.table_sql := format('%I.%I', v_new.table_schema, v_new.table_name);
  v_new.key_column := v_key.name;
  v_new.key_kind := weir_private.key_kind(v_key.type, v_key.category);
  v_new.key_cast := weir_private.key_cast(v_new.key_kind, v_key.type_sql, v_key.collation_sql);
  v_new.key_equals := v_key.equals;
  v_new.state_column := v_state.name;
  v_new.state_type := v_state.type_sql;
  v_new.initial := v_document ->> 'initial';
  v_new.deletion_test := (
    select weir_private.name_sql(name)
      || case category when 'B' then ' is true' else ' is not null' end
    from weir_private.find_column(draft.relation, v_document ->> 'soft_delete'));
  v_new.entered_at := weir_private.source_sql(draft, v_document -> 'entered_at', 'timestamptz');
  v_new.logs_direct_writes := coalesce(v_document ->> 'direct_writes' = 'log', false);
  v_new.enqueues_on_failure := weir_private.texts(v_document -> 'enqueues_on_failure');
  v_new.parent_test := (
    select format('t.%s %s ($1[1])%s', weir_private.name_sql(name), equals, weir_private.key_cast(
      weir_private.key_kind(type, category), type_sql, collation_sql))
    from weir_private.find_column(draft.relation, v_document #>> '{parent,column}'));
  return v_new;
end
$$;

-- A state's quotas in lock order, or null. One without a name is called after its state and scope:
-- "active per user_id".
create function weir_private.compile_quotas(draft weir_private.draft, state text)
returns weir_private.quota[] language plpgsql stable as $$
declare
  v_given jsonb;
  v_quota weir_private.quota;
  v_quotas weir_private.quota[];
begin
  v_quota.lifecycle := draft.definition ->> 'name';
  v_quota.state := state;
  for v_given in
    select q.value from weir_private.items(draft.definition -> 'states' -> state -> 'quotas') q
  loop
    v_quota.scope := weir_private.texts(v_given -> 'scope');
    v_quota.name := coalesce(
      v_given ->> 'name', concat(state, ' per ' || array_to_string(v_quota.scope, ', ')));
    v_quota.quota_id := hashtextextended(jsonb_build_array(
      v_quota.lifecycle, state, v_quota.scope, draft.definition -> 'soft_delete')::text, 0);
    v_quota.max :=
      case when jsonb_typeof(v_given -> 'max') = 'number' then (v_given -> 'max')::bigint end;
    v_quota.max_sql :=
      case when v_quota.max is null then weir_private.max_sql(draft, v_given -> 'max') end;
    v_quota.holds_plain_writes := v_given ->> 'checked' is distinct from 'on_entry';
    v_quotas := v_quotas || v_quota;
  end loop;
  return (select array_agg(v_quotas[place] order by v_quotas[place].quota_id, place)
          from generate_subscripts(v_quotas, 1) place);
end
$$;

-- The states that a row may be inserted in. By default, those that it could reach from the initial
-- one with no payment, system-only step or guard, whether that is in SQL or in the client. A
-- requirement on its family counts as a guard.
create function weir_private.insertable_states(definition jsonb) returns text[]
language sql immutable as $$
  with recursive reached (state) as (
    select definition ->> 'initial'
    union
    select t.value ->> 'to' from reached, weir_private.members(definition -> 'transitions') t
    where reached.state = any (weir_private.from_states(definition, t.value))
      and not t.value ?| '{costs,requires_parent,requires_children}'
      and coalesce(t.value -> 'guards', '[]') || coalesce(t.value -> 'transfers', '[]') = '[]'
      and t.value ->> 'run_by' is distinct from 'system'
      and t.value -> 'guarded_by_client' is distinct from 'true'
  )
  select case
    when definition ? 'insert_states' then weir_private.texts(definition -> 'insert_states')
    else array(select state from reached)
  end
$$;

-- A row for each state of the document.
create function weir_private.compile_states(draft weir_private.draft, revision integer)
returns setof weir_private.states language plpgsql stable as $$
declare
  v_given jsonb;
  v_insertable text[] := coalesce(weir_private.insertable_states(draft.definition), '{}');
  v_ttl_type regtype;
  v_state weir_private.states;
begin
  v_state.lifecycle := draft.definition ->> 'name';
  v_state.revision := revision;
  for v_state.state, v_given in
    select m.key, m.value from weir_private.members(draft.definition -> 'states') m
  loop
    v_state.terminal := coalesce((v_given -> 'terminal')::boolean, false);
    v_state.insertable := v_state.state = any (v_insertable);
    v_state.min_dwell := (v_given ->> 'min_dwell')::interval;
    v_state.sealed_after := (v_given ->> 'sealed_after')::interval;
    v_state.ttl := case jsonb_typeof(v_given -> 'ttl')
      when 'string' then (v_given ->> 'ttl')::interval end;
    v_ttl_type := weir_private.source_type(draft, v_given -> 'ttl');
    v_state.ttl_sql := case when v_ttl_type = 'interval'::regtype then
      weir_private.source_sql(draft, v_given -> 'ttl', 'interval') end;
    v_state.expires_at := case when v_ttl_type <> 'interval'::regtype then
      weir_private.source_sql(draft, v_given -> 'ttl', 'timestamptz') end;
    v_state.grace := coalesce((v_given ->> 'grace')::interval, '0');
    v_state.warn_before := weir_private.texts(v_given -> 'warn_before')::interval[];
    v_state.expires_via := v_given ->> 'expires_via';
    v_state.enqueues_on_warning := weir_private.texts(v_given -> 'enqueues_on_warning');
    v_state.stamps := weir_private.texts(v_given -> 'stamps');
    v_state.on_enter := weir_private.function_sql(draft, v_given ->> 'on_enter', true);
    v_state.on_exit := weir_private.function_sql(draft, v_given ->> 'on_exit', true);
    v_state.quotas := weir_private.compile_quotas(draft, v_state.state);
    return next v_state;
  end loop;
end
$$;

-- A row for each transition of the document.
create function weir_private.compile_transitions(draft weir_private.draft, revision integer)
returns setof weir_private.transitions language plpgsql stable as $$
declare
  v_given jsonb;
  v_sources jsonb;  -- the keys that any of its from_states has
  v_target jsonb;
  v_rule weir_private.transitions;
begin
  v_rule.lifecycle := draft.definition ->> 'name';
  v_rule.revision := revision;
  v_rule.parent := draft.definition #>> '{parent,lifecycle}';
  for v_rule.transition, v_given in
    select m.key, m.value from weir_private.members(draft.definition -> 'transitions') m
  loop
    v_rule.from_states := weir_private.from_states(draft.definition, v_given);
    v_rule.to_state := v_given ->> 'to';
    v_target := draft.definition -> 'states' -> v_rule.to_state;
    select coalesce(jsonb_agg(key), '[]') into v_sources
    from unnest(v_rule.from_states) state,
         jsonb_object_keys(draft.definition -> 'states' -> state) key;

    v_rule.has_stay_rules := v_sources ?| '{min_dwell,sealed_after}';
    v_rule.has_checks := v_rule.has_stay_rules or v_given ?| array[
      'requires_actor', 'requires_reason', 'not_before', 'not_after', 'cooldown',
      'max_occurrences', 'guards', 'costs', 'transfers', 'rate_limits', 'requires_parent',
      'requires_children'];
    v_rule.has_hooks := v_sources ? 'on_exit' or v_given ? 'handler' or v_target ? 'on_enter';
    v_rule.computes_ttl := v_target @? '$.ttl ? (@.type() == "object")';
    v_rule.has_effects := v_rule.has_hooks or v_given ?| '{snapshots,enqueues}'
      or v_target ? 'stamps' or v_rule.computes_ttl;
    v_rule.has_quotas := v_target @? '$.quotas[*]';
    v_rule.stamps := weir_private.texts(v_target -> 'stamps');
    v_rule.ttl := case jsonb_typeof(v_target -> 'ttl')
      when 'string' then (v_target ->> 'ttl')::interval end;
    v_rule.run_by := coalesce(v_given ->> 'run_by', 'user');
    v_rule.ignores := coalesce(weir_private.texts(v_given -> 'ignores'), '{}');
    v_rule.requires_actor := coalesce((v_given -> 'requires_actor')::boolean, false);
    v_rule.requires_reason := coalesce((v_given -> 'requires_reason')::boolean, false);
    v_rule.irreversible := coalesce((v_given -> 'irreversible')::boolean, false);
    v_rule.not_before := weir_private.source_sql(draft, v_given -> 'not_before', 'timestamptz');
    v_rule.not_after := weir_private.source_sql(draft, v_given -> 'not_after', 'timestamptz');
    v_rule.cooldown := (v_given ->> 'cooldown')::interval;
    v_rule.max_occurrences := (v_given -> 'max_occurrences')::bigint;
    v_rule.guard_names := weir_private.texts(v_given -> 'guards');
    v_rule.guards := (
      select array_agg(weir_private.guard_sql(draft, g.value #>> '{}') order by g.index)
      from weir_private.items(v_given -> 'guards') g);
    v_rule.rate_limits := (
      select array_agg(jsonb_populate_record(
        null::weir_private.transition_rate,
        r.value || jsonb_build_object('max_hits', (r.value -> 'max_hits')::bigint)
      ) order by r.index)
      from weir_private.items(v_given -> 'rate_limits') r);
    v_rule.legs := weir_private.legs_sql(draft, v_given);
    v_rule.requires_parent := weir_private.texts(v_given -> 'requires_parent');
    v_rule.requires_children := v_given -> 'requires_children';
    v_rule.handler := weir_private.function_sql(draft, v_given ->> 'handler', true);
    v_rule.compensation := weir_private.function_sql(draft, v_given ->> 'compensation', true);
    v_rule.snapshots := weir_private.texts(v_given -> 'snapshots');
    v_rule.rollback_within := (v_given ->> 'rollback_within')::interval;
    v_rule.enqueues := weir_private.texts(v_given -> 'enqueues');
    return next v_rule;
  end loop;
end
$$;
