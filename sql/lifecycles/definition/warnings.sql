-- What is allowed, but probably not meant. These read the table, so defining does not run them.

-- Rows by state, for these states or for all the others. Reads the whole table.
create function weir_private.count_by_state(
  lifecycle weir_private.lifecycles, states text[], among boolean
) returns table (state text, row_count bigint) language plpgsql set row_security = off as $$
begin
  return query execute format(
    'select %1$s collate "default", count(*) from %2$s t where (%1$s = any ($1)) = $2 '
    'group by 1 order by 2 desc, 1 limit 100', weir_private.state_sql(lifecycle),
    lifecycle.table_sql)
  using states, among;
end
$$;

-- The states that no chain of transitions reaches from the initial state or from insert_states.
create function weir_private.unreachable_states(definition jsonb) returns setof text
language sql immutable as $$
  with recursive reached (state) as (
    select unnest(weir_private.texts(definition -> 'insert_states') || (definition ->> 'initial'))
    union
    select t.value ->> 'to' from reached, weir_private.members(definition -> 'transitions') t
    where reached.state = any (weir_private.from_states(definition, t.value))
  )
  select key from weir_private.members(definition -> 'states') except select state from reached
$$;

-- The statement that makes the quota's count quick; null if an index for it is there.
create function weir_private.missing_index(
  lifecycle weir_private.lifecycles, quota weir_private.quota
) returns text language sql stable as $$
  select format(
    'create index %son %s (%s) where %s', case c.relkind when 'r' then 'concurrently ' end,
    lifecycle.table_sql, weir_private.column_list(wanted, ''),
    format('%I = %L', lifecycle.state_column, quota.state)
      || case when weir_private.state_is(lifecycle, quota.state) like '(%' then
           format(' or %I is null', lifecycle.state_column) else '' end)
  from pg_class c, coalesce(quota.scope, array[lifecycle.state_column]) wanted
  where c.oid = to_regclass(lifecycle.table_sql) and not exists (
    select from pg_index i, pg_get_expr(i.indpred, i.indrelid) predicate
    where i.indrelid = c.oid and i.indisvalid
      and coalesce(strpos(predicate, quote_literal(quota.state)) > 0, true)
      and ((quota.scope is null and predicate is not null) or wanted <@ array(
        select a.attname::text
        from unnest(i.indkey) with ordinality k (number, place)
        join pg_attribute a on a.attrelid = c.oid and a.attnum = k.number
        where k.place <= cardinality(wanted) + (i.indkey[0] = (
          select attnum from pg_attribute
          where attrelid = c.oid and attname = lifecycle.state_column
        ))::integer)))
$$;

-- The room that a rate limit's key leaves for an actor, or for a subject of unknown length.
create function weir_private.room_in_rate_key(
  lifecycle weir_private.lifecycles, transition text, scope text
) returns integer language sql stable
return 250 - length(weir_private.rate_key(
  (lifecycle).lifecycle, transition, scope, '',
  repeat('0', case (lifecycle).key_kind when 'integer' then 20 when 'uuid' then 36 else 0 end)));

-- The warnings about a definition that has no problems.
create function weir_private.warnings_of(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select w.* from weir_private.compile_lifecycle(draft) l, lateral (
    select 'states.' || state, 'cannot be reached from the initial state'
    from weir_private.unreachable_states(draft.definition) state
    union all
    select 'column', format('%s row(s) have the undeclared value %s, and cannot move',
                            row_count, weir_private.quoted(state))
    from weir_private.count_by_state(
      l, array(select jsonb_object_keys(
        (draft.definition -> 'states') || weir_private.new_names(draft.definition, 'state'))),
      among => false)
    union all
    select 'table', format(
      'function %s has a SQL-standard body, which binds the row type, so PostgreSQL may refuse to '
      'alter the table; write its body in quotes', p.oid::regproc)
    from pg_proc p join pg_class c on c.reltype = any (p.proargtypes)
    where c.oid = draft.relation and p.prosqlbody is not null
    union all
    select distinct format('states.%s.quotas', s.state), 'has no index to count by; run: ' || fix
    from weir_private.compile_states(draft, 0) s, generate_subscripts(s.quotas, 1) place,
         weir_private.missing_index(l, s.quotas[place]) fix
    where fix is not null
    union all
    select format('transitions.%s.rate_limits', t.transition), format(
      'the key for scope %s may not fit: it has room for %s characters of actor and subject',
      r.scope, greatest(room, 0))
    from weir_private.compile_transitions(draft, 0) t, unnest(t.rate_limits) r,
         weir_private.room_in_rate_key(l, t.transition, r.scope) room
    where room < case when r.scope <> 'subject' then 100 else 0 end
                 + case when r.scope <> 'actor' and l.key_kind = 'text' then 150 else 0 end
  ) w
$$;

-- States that the new definition drops, though rows are in them.
create function weir_private.dropped_states(lifecycle weir_private.lifecycles)
returns setof weir_private.problem language sql as $$
  select 'states.' || used.state, format('cannot be dropped: %s row(s) are in it', used.row_count)
  from (
    select array_agg(state)
    from (select definition from weir_private.lifecycles l where l.lifecycle = ($1).lifecycle) old,
         jsonb_object_keys(old.definition -> 'states') state
    where not lifecycle.definition -> 'states' ? state
      and not weir_private.new_names(($1).definition, 'state') ? state
    having count(*) > 0
  ) dropped (states), weir_private.count_by_state(lifecycle, dropped.states, among => true) used
$$;

create type weir.definition_finding as (
  severity text,
  path text,
  message text
);

comment on type weir.definition_finding is '`severity` is error or warning.';

-- A definition's errors, or if it has none, its warnings. Writes nothing.
create function weir_private.validate(definition jsonb, path text[])
returns setof weir.definition_finding
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' :planned_afresh as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  return query select 'error', p.* from weir_private.problems_of(v_draft) p;
  if not found then
    return query
    select 'error', p.* from weir_private.dropped_states(weir_private.compile_lifecycle(v_draft)) p
    union all
    select 'warning', p.* from weir_private.warnings_of(v_draft) p
    union all
    select 'warning', p.* from weir_private.family_problems(v_draft.definition) p;
  end if;
end
$$;

create function weir.validate_lifecycle(definition jsonb) returns setof weir.definition_finding
language sql
return weir_private.validate(definition, current_schemas(false));

comment on function weir.validate_lifecycle is
'The errors that weir.define_lifecycle would raise, or if there are none, warnings: unreachable
states, undeclared values in the table, missing quota indexes, rate keys that may not fit,
functions that bind the row type, and a parent or children that are not as it says.';
