-- The one pipeline. Steps that write or lock the user's table run as the caller, under the caller's
-- grants, policies and search_path. Steps that judge, or touch our tables, run as the installer.
--
--   lock_subject   caller     locks the row, and reads its state
--   decide_...     installer  reads the row's facts and asks the rules; if they allow the move,
--                             charges for it, appends history and moves the record
--   write_subject  caller     updates the row, and runs the hooks
--   finish         installer  checks what those did; schedules, enqueues; answers
--
-- A role may execute each step but cannot name any, so it gets them only as they are put together
-- here and in schema weir_caller.

-- Raises the refusal of a move whose hook failed, which undoes the move.
create function weir_private.raise_hook_failure(outcome weir_private.outcome) returns void
language plpgsql as $$
declare
  v_decision weir_private.decision := outcome.decision;
  v_allowed weir.transition_result := (v_decision.answer).result;
begin
  perform weir_private.raise_denial(
    v_decision.lifecycle, v_decision.subject, (v_decision.effects).context.transition,
    (v_decision.effects).is_rollback,
    weir_private.new_result(
      ok => false, from_state => v_allowed.from_state, to_state => v_allowed.to_state,
      version => v_allowed.version - 1,
      denials => weir_private.denial(
        'handler_failed', 'a handler failed: ' || outcome.hook_error,
        jsonb_build_object('error', outcome.hook_error, 'sqlstate', outcome.hook_sqlstate))));
end
$$;

create function weir_private.finish(outcome weir_private.outcome) returns weir_caller.answer
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_decision weir_private.decision := outcome.decision;
begin
  if outcome.hook_sqlstate is not null then
    perform weir_private.raise_hook_failure(outcome);
  elsif outcome.written_state is distinct from v_decision.to_state then
    perform weir_private.reject_write(
      v_decision.lifecycle, v_decision.subject,
      'a trigger or policy on its table kept the state from changing');
  end if;

  if v_decision.outer_entering is not null then
    if weir_private.needs_recount() then
      perform weir_private.recount_entry(
        v_decision.lifecycle, v_decision.subject, v_decision.to_state);
    end if;
    v_decision.outer_entering := weir_private.set_entering(v_decision.outer_entering);
  end if;
  if v_decision.effects is distinct from null then
    perform weir_private.finish_effects(
      v_decision.subject, v_decision.effects, (v_decision.answer).result.history_id);
  end if;
  return v_decision.answer;
end
$$;

-- The steps that follow a decision to write.
create function weir_private.apply_decision(decision weir_private.decision)
returns weir_caller.answer language sql
return weir_private.finish(weir_private.write_subject(decision));
