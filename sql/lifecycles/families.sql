-- Parents and children. The parent's row is the lock of the whole family: the parent's moves hold
-- it, and every move or write of a child takes it, after the child's own row.

-- Locks a parent for one of its children, and returns its state; null if it is gone or deleted.
-- Updating its record makes a move of the parent with an older snapshot fail with 40001.
create function weir_private.lock_parent(lifecycle text, key text, locks boolean) returns text
language plpgsql as $$
declare
  v_parent weir_private.subject := weir_private.lock_subject(lifecycle, key, locks);
begin
  if v_parent.revision is null then
    perform weir_private.attached_lifecycle(lifecycle), weir_private.reject_old_snapshot();
  end if;
  if (weir_private.read_facts(lifecycle, v_parent.subject)).is_deleted then
    return null;
  elsif locks and v_parent.state is not null then
    perform weir_private.claim_record(v_parent, null, null) where not exists (
      select from weir_private.records r
      where r.lifecycle = v_parent.lifecycle and r.subject = v_parent.subject);
    update weir_private.records r set children_in = pg_current_xact_id()
    where r.lifecycle = v_parent.lifecycle and r.subject = v_parent.subject
      and r.children_in is distinct from pg_current_xact_id();
  end if;
  return v_parent.state;
end
$$;

-- Raises unless another lifecycle has these states. Definitions are made one at a time, so what one
-- says of another is checked when it is used.
create function weir_private.require_states(lifecycle text, states text[]) returns void
language sql as $$
  select weir_private.declared_state(lifecycle, state, null) from unnest(states) state
$$;

-- Locks the parent, and returns a denial unless it is in one of `states`. Null asks for none.
create function weir_private.parent_denials(lifecycle text, key text, states text[], locks boolean)
returns jsonb language plpgsql as $$
declare
  v_state text collate "C" :=
    case when key is not null then weir_private.lock_parent(lifecycle, key, locks) end;
begin
  if states is null or v_state = any (states) then
    return '[]'::jsonb;
  end if;
  perform weir_private.require_states(lifecycle, states);
  return weir_private.denial(
    'wrong_parent_state',
    case when v_state is null then format('it has no %s', lifecycle) else format(
      'its %s is %s, and must be %s', lifecycle, weir_private.quoted(v_state),
      (select string_agg(weir_private.quoted(state), ' or ') from unnest(states) state)) end,
    jsonb_build_object('parent', lifecycle, 'state', v_state, 'required', states));
end
$$;

-- The same for a subject's parent, once these columns are laid over its row.
create function weir_private.own_parent_denials(
  subject weir_private.subject, parent text, states text[], changes jsonb
) returns jsonb language sql
return weir_private.parent_denials(
  parent collate "C",
  (weir_private.read_facts((subject).lifecycle, (subject).subject, restored => changes)).parent_key,
  states, (subject).is_locked);

-- What the trigger on a child's table does. A row `joins` its new parent if it is inserted, moved
-- there, or no longer deleted.
create function weir_private.on_child_write(
  lifecycle text, parent text, old_key text, new_key text, joins boolean, states text[]
) returns void language plpgsql as $$
declare
  v_denials jsonb;
begin
  if old_key <> new_key or new_key is null and old_key is not null then
    perform weir_private.lock_subjects(parent, array_remove(array[old_key, new_key], null));
    perform weir_private.lock_parent(parent, old_key, locks => true);
  end if;
  if new_key is not null then
    v_denials := weir_private.parent_denials(
      parent, new_key, case when joins then states end, locks => true);
  end if;
  if v_denials <> '[]' and not exists (select from weir_private.open_import(lifecycle)) then
    perform weir_private.refuse('WR107', v_denials -> 0 || jsonb_build_object(
      'lifecycle', lifecycle,
      'message', format('cannot add this %s: %s', lifecycle, v_denials -> 0 ->> 'message')));
  end if;
end
$$;

-- How many of a subject's children are in each state but these; null if none is.
create function weir_private.children_outside(
  subject weir_private.subject, children text, states text[]
) returns jsonb language plpgsql as $$
declare
  v_child weir_private.lifecycles := weir_private.attached_lifecycle(children);
begin
  if v_child.definition #>> '{parent,lifecycle}' is distinct from subject.lifecycle then
    perform weir_private.bad_argument('not_a_child', format(
      'lifecycle %s does not name %s as its parent', weir_private.quoted(children),
      weir_private.quoted(subject.lifecycle)));
  end if;
  -- Looking any subject up has its generated code check that it still fits its table.
  if (weir_private.lock_subject(children, '0', locks => false)).revision > v_child.revision then
    perform weir_private.reject_old_snapshot();
  end if;
  return weir_private.ask(v_child, format(
    'select pg_catalog.jsonb_object_agg(state, count) from ('
    'select %s as state, pg_catalog.count(*) from %s t where %s%s group by 1) counted '
    'where state <> all (%L::pg_catalog.text[])',
    weir_private.state_sql(v_child), v_child.table_sql, v_child.parent_test,
    ' and not ' || weir_private.is_deleted(v_child), states), array[subject.subject]);
end
$$;

-- A denial for each lifecycle in `required` that has children of the subject in other states.
create function weir_private.children_denials(subject weir_private.subject, required jsonb)
returns jsonb language plpgsql as $$
declare
  v_children text collate "C";
  v_states text[];
  v_found jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  for v_children, v_states in
    select m.key, weir_private.texts(m.value) from weir_private.members(required) m
  loop
    v_found := weir_private.children_outside(subject, v_children, v_states);
    continue when v_found is null;
    perform weir_private.require_states(v_children, v_states);
    v_denials := v_denials || weir_private.denial(
      'children_not_ready',
      format('every %s must be %s, but %s', v_children,
             (select string_agg(weir_private.quoted(state), ' or ') from unnest(v_states) state),
             (select string_agg(format('%s: %s', weir_private.quoted(m.key), m.value), ', ')
              from weir_private.members(v_found) m)),
      jsonb_build_object('children', v_children, 'required', v_states, 'found', v_found));
  end loop;
  return v_denials;
end
$$;

-- A rollback may return a parent only to a state that its children would let it enter somehow.
create function weir_private.reentry_denials(subject weir_private.subject, state text)
returns jsonb language plpgsql as $$
declare
  v_required jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  for v_required in
    select t.requires_children from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle and t.to_state = state and t.from_states <> array[state]
      and not (weir_private.find_state(t.lifecycle, state)).insertable
    order by t.transition
  loop
    v_denials := weir_private.children_denials($1, v_required);
    exit when v_denials = '[]';
  end loop;
  return v_denials;
end
$$;
