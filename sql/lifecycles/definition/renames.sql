-- What follows when a definition renames a state, a transition or a column.

-- A document without its renamed_from keys.
create function weir_private.without_renames(definition jsonb) returns jsonb
language sql immutable as $$
  select definition || jsonb_object_agg(part, coalesce((
    select jsonb_object_agg(m.key, case jsonb_typeof(m.value)
      when 'object' then m.value - 'renamed_from' else m.value end)
    from weir_private.members(definition -> part) m), '{}'))
  from unnest('{states,transitions}'::text[]) part
$$;

-- The renames that a document asks of the stored one. One that the stored document has too is done
-- already. But a swap is undone by the same words, so it counts again if the rest of the document
-- goes back to what it was before that swap.
create function weir_private.pending_renames(definition jsonb)
returns table (kind text, old_name text, new_name text) language sql stable as $$
  select k.kind, m.value ->> 'renamed_from', m.key
  from weir_private.lifecycles l, unnest('{state,transition}'::text[]) k (kind),
       weir_private.members($1 -> (k.kind || 's')) m,
       lateral (select l.definition -> (k.kind || 's')) stored (names)
  where l.lifecycle = $1 ->> 'name' and stored.names ? (m.value ->> 'renamed_from')
    and (stored.names -> m.key -> 'renamed_from' is distinct from m.value -> 'renamed_from' or (
      weir_private.without_renames($1) <> weir_private.without_renames(l.definition)
      and weir_private.without_renames($1) = (
        select r.old_document from weir_private.renames r
        where r.lifecycle = l.lifecycle and r.kind = k.kind and r.old_name = m.key
        order by r.before_id desc limit 1)))
$$;

-- The pending renames of one kind, as an object from old names to new ones.
create function weir_private.new_names(definition jsonb, kind text) returns jsonb
language sql stable as $$
  select coalesce(jsonb_object_agg(p.old_name, p.new_name), '{}')
  from weir_private.pending_renames(definition) p where p.kind = new_names.kind
$$;

-- A row for each renamed_from, whose message is null if nothing is wrong with it.
create function weir_private.rename_problems(definition jsonb) returns setof weir_private.problem
language sql stable as $$
  select format('%ss.%s.renamed_from', k.kind, m.key), case
    when old_name = m.key then 'must be another name than its own'
    when count(*) over (partition by k.kind, old_name) > 1 then
      format('another %s is renamed from %s too', k.kind, weir_private.quoted(old_name))
    when names ? old_name and not names ? m.key and l.definition -> (k.kind || 's') ? m.key then
      format('there is a %s %s already, and two cannot be merged',
             k.kind, weir_private.quoted(m.key))
  end
  from unnest('{state,transition}'::text[]) k (kind)
  cross join weir_private.new_names($1, k.kind) names
  cross join weir_private.members($1 -> (k.kind || 's')) m
  cross join lateral (select m.value ->> 'renamed_from') given (old_name)
  left join weir_private.lifecycles l on l.lifecycle = $1 ->> 'name'
  where old_name is not null
$$;

-- Writes the new names into the user's table. That is no move, so our triggers are silenced until
-- their functions are generated again. A null stays while it still stands for the same state.
create function weir_private.rename_in_rows(
  old weir_private.lifecycles, new weir_private.lifecycles, names jsonb
) returns void language plpgsql as $$
declare
  v_column text := weir_private.name_sql(new.state_column);
  v_values jsonb;
  v_target text;
begin
  select jsonb_object_agg(label, value) into v_values
  from jsonb_each_text(names), weir_private.present_label(old, key, new.table_sql::regclass) label
  where label <> value;
  v_target := format(
    'case when t.%1$s is null then %2$L else %3$L::jsonb ->> t.%1$s::text end',
    v_column, nullif(names ->> old.initial, new.initial), v_values);

  perform weir_private.generate_function(
    weir_private.generated_name(old, runs), '', 'returns trigger', 'begin return new; end')
  from weir_private.trigger_roles() runs;
  perform weir_private.fail(
    'WR102', 'invalid_definition', 'a trigger on the table kept a state from being renamed')
  where weir_private.ask(new, format(
    'with wanted as (select t.%1$s as key, %2$s as state from %3$s t where %2$s is not null), '
    'written as (update %3$s t set %4$s = w.state::%5$s from wanted w where t.%1$s %6$s w.key '
    'returning t.%4$s::text = w.state as took) '
    'select to_jsonb((select count(*) from wanted) <> count(*) filter (where took)) from written',
    weir_private.name_sql(new.key_column), v_target, new.table_sql, v_column, new.state_type,
    new.key_equals))::boolean;
end
$$;

-- Moves the hits of renamed transitions to their new keys.
create function weir_private.rename_in_rate_keys(lifecycle text, names jsonb) returns void
language sql as $$
  -- The last three parts of these keys are empty.
  select weir_private.move_windows(jsonb_object_agg(
    left(weir_private.rate_key(lifecycle, key, '', '', ''), -2),
    left(weir_private.rate_key(lifecycle, value, '', '', ''), -2)))
  from jsonb_each_text(names)
$$;

-- An object with the names under these keys replaced by their new ones.
create function weir_private.with_new_names(object jsonb, keys text[], names jsonb) returns jsonb
language sql immutable as $$
  select object || coalesce(jsonb_object_agg(key, names -> (object ->> key)), '{}')
  from unnest(keys) key where names ? (object ->> key)
$$;

-- Writes the new names into records, schedules and idempotency keys. A tally that a dropped
-- transition left under a new name is forgotten.
create function weir_private.rename_in_records(lifecycle text, states jsonb, transitions jsonb)
returns void language sql as $$
  update weir_private.records r
  set state = coalesce(states ->> r.state, r.state), counters = (
    select coalesce(jsonb_object_agg(coalesce(transitions ->> c.key, c.key), c.value), '{}')
    from jsonb_each(r.counters) c
    where transitions ? c.key or c.key not in (select value from jsonb_each_text(transitions)))
  where r.lifecycle = $1 and (states ? r.state or r.counters ?| array(
    select unnest(array[key, value]) from jsonb_each_text(transitions)));

  update weir_private.schedules s set transition = transitions ->> s.transition
  where s.lifecycle = $1 and transitions ? s.transition;

  update weir_private.transition_requests q
  set request = weir_private.with_new_names(q.request, '{transition}', transitions),
      result = weir_private.with_new_names(q.result, '{from_state,to_state}', states)
  where q.lifecycle = $1 and (transitions ? (q.request ->> 'transition')
    or states ?| array[q.result ->> 'from_state', q.result ->> 'to_state']);
$$;

-- Applies the pending renames, before `new` replaces `old`. The caller has locked the table.
create function weir_private.follow_renames(
  old weir_private.lifecycles, new weir_private.lifecycles
) returns void language plpgsql as $$
declare
  v_states jsonb := weir_private.new_names(new.definition, 'state');
  v_transitions jsonb := weir_private.new_names(new.definition, 'transition');
begin
  if v_states = '{}' and v_transitions = '{}' then
    return;
  end if;
  perform weir_private.require_read_committed('renaming a state or a transition');
  perform weir_private.rename_in_rows(old, new, v_states) where v_states <> '{}';
  perform weir_private.rename_in_records(new.lifecycle, v_states, v_transitions),
          weir_private.rename_in_rate_keys(new.lifecycle, v_transitions);
  insert into weir_private.renames (lifecycle, kind, old_name, before_id, new_name, old_document)
  select new.lifecycle, p.kind, p.old_name, before_id, p.new_name,
         weir_private.without_renames(old.definition)
  from weir_private.pending_renames(new.definition) p,
       weir_private.next_id('weir_private.history_ids') before_id;
end
$$;

-- Notes the bound columns that the lifecycle now remembers under another name, and binds anew.
create function weir_private.follow_columns(lifecycle weir_private.lifecycles) returns void
language sql as $$
  with renamed as materialized (
    select b.name, c.name as new_name
    from weir_private.bound_columns b, to_regclass(($1).table_sql) relation,
         weir_private.find_column(
           relation, weir_private.present_column(b.lifecycle, b.name, relation)) c
    where b.lifecycle = ($1).lifecycle and c.name <> b.name
      and c.name in (select weir_private.remembered_columns(b.lifecycle))
      -- In a copy of the table, a place tells nothing while the old name is still there.
      and (b.table_oid = relation or not exists (
        select from weir_private.find_column(relation, b.name)))
  )
  insert into weir_private.renames (lifecycle, kind, old_name, before_id, new_name)
  select ($1).lifecycle, 'column', name,
         (select weir_private.next_id('weir_private.history_ids')), new_name
  from renamed;
  select weir_private.bind_columns(lifecycle);
$$;
