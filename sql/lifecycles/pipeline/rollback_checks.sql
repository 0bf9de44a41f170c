-- The moves that a rollback would undo, newest first: the last one, or all after `to_history_id`.
-- Each move points at the one before it, and a rollback only winds the record's pointer back, so
-- rollbacks and what they undid are never in this chain.
create function weir_private.moves_to_undo(record weir_private.records, to_history_id bigint)
returns weir_private.history[] language sql stable as $$
  with recursive chain as (
    select h as move from weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
      = (record.lifecycle, record.subject, record.head_id)
      and h.history_id > coalesce(to_history_id, 0)
    union all
    select h from chain, weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
          = (record.lifecycle, record.subject, (chain.move).prior_head_id)
      and h.history_id > to_history_id
  )
  select array_agg(weir_private.with_present_names(move) order by (move).history_id desc)
  from chain
$$;

-- Whether undoing the moves back to `oldest` ends at this history row. A row that was itself a
-- move must be the very one before. Any other, such as a freeze, must lie in the stay before.
create function weir_private.leads_back_to(
  record weir_private.records, oldest weir_private.history, history_id bigint
) returns boolean language sql stable as $$
  select exists (
    select from weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
          = (record.lifecycle, record.subject, leads_back_to.history_id)
      and h.history_id >= record.first_history_id
      and (weir_private.with_present_names(h)).to_state = oldest.from_state
      and case when h.prior_entered_at is not null then h.history_id = oldest.prior_head_id
               else h.history_id >= coalesce(oldest.prior_head_id, 0) end)
$$;

-- Why these moves cannot be undone, whoever asks and whenever. The first reason stops the rest.
create function weir_private.no_way_back(
  record weir_private.records, moves weir_private.history[], to_history_id bigint
) returns jsonb language plpgsql as $$
declare
  v_move weir_private.history;
  v_rule weir_private.transitions;
begin
  if moves is null then
    return weir_private.denial('nothing_to_roll_back', 'there is no move to undo');
  elsif to_history_id is not null
     and not weir_private.leads_back_to(record, moves[cardinality(moves)], to_history_id) then
    return weir_private.denial('unknown_history', format(
      'history row %s is not on the way that it took to its state', to_history_id));
  end if;

  foreach v_move in array moves loop
    if v_move.kind <> 'transition' then
      return weir_private.denial(
        'not_a_transition', format('its %s cannot be undone', replace(v_move.kind, '_', ' ')),
        jsonb_build_object('kind', v_move.kind, 'history_id', v_move.history_id));
    end if;
    -- A transition that shares neither end with the move has only taken over its name.
    v_rule := weir_private.find_transition(record.lifecycle, v_move.transition);
    if (v_move.from_state = any (v_rule.from_states) or v_move.to_state = v_rule.to_state)
         is not true
       or (weir_private.find_state(record.lifecycle, v_move.from_state)).state is null then
      return weir_private.denial('unknown_transition', format(
        'the definition no longer has %s from %s',
        weir_private.quoted(v_move.transition), weir_private.quoted(v_move.from_state)));
    end if;
  end loop;
  return null;
end
$$;

-- What stands against undoing one move. `restored` is the row's columns as they were before it.
create function weir_private.undo_denials(
  request weir_private.request, move weir_private.history, rule weir_private.transitions,
  context weir.transition_context, restored jsonb
) returns jsonb language plpgsql as $$
declare
  v_name text := weir_private.quoted(move.transition);
  v_figures jsonb :=
    jsonb_build_object('transition', move.transition, 'history_id', move.history_id);
  v_denials jsonb := weir_private.actor_denials(request, rule);
begin
  if rule.irreversible then
    v_denials :=
      v_denials || weir_private.denial('irreversible', v_name || ' is irreversible', v_figures);
  end if;
  if rule.handler is not null and rule.compensation is null then
    v_denials := v_denials || weir_private.denial(
      'no_compensation', v_name || ' has a handler but no compensation', v_figures);
  end if;
  if context.at >= weir_private.add_utc(move.created_at, rule.rollback_within) then
    v_denials := v_denials || weir_private.denial(
      'rollback_window_passed', format('the time to undo %s has passed', v_name), v_figures);
  elsif rule.rollback_within is null and num_nonnulls(move.charged_owner, move.transfers) > 0
    and not weir_private.can_manage(request.caller) then
    if request.writes then
      perform weir_private.require_manage(request.caller, 'roll back a payment');
    end if;
    v_denials := v_denials || weir_private.denial(
      'access_denied', format('undoing %s gives credit back, which needs the manage level', v_name),
      v_figures);
  end if;

  -- Whoever made the move has passed its guards. Anyone else must show that they could have.
  if request.actor is distinct from move.actor and not request.system then
    v_denials := v_denials || weir_private.guard_denials(rule, (weir_private.read_facts(
      move.lifecycle, move.subject, move.transition, context,
      restored => restored || jsonb_build_object(
        (weir_private.find_lifecycle(move.lifecycle)).state_column, move.from_state))).guard_codes);
  end if;
  return v_denials;
end
$$;

-- A denial for each snapshot column that is no longer as the move left it.
create function weir_private.snapshot_denials(after jsonb, columns jsonb) returns jsonb
language sql as $$
  select coalesce(jsonb_agg(weir_private.denial(
    'snapshot_changed', format('column %s has changed since', weir_private.quoted(was.key)),
    jsonb_build_object('column', was.key)) -> 0), '[]')
  from jsonb_each(after) was where columns -> was.key <> was.value
$$;
