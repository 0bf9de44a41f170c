-- The one pipeline. Steps that touch the user's table run as the caller, under the caller's grants,
-- policies and search_path. Steps that touch our tables run as the installer.
--
--   lock_subject    caller     locks the row, and reads its state      (generated)
--   decide          installer  checks the rules; moves the record, appends history, charges
--   write_subject   caller     updates the row                         (generated)
--   run_hooks       caller     runs handlers, hooks and compensations
--   finish          installer  checks what those did; schedules, enqueues; answers
--
-- A role may execute each step but cannot name any, so it gets them only in this order.

-- What a repeat under the same idempotency key must match.
create function weir_private.request_of(call weir_private.call) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', (call).operation, 'transition', (call).transition,
  'to_history_id', (call).to_history_id));

-- The first result of the call's idempotency key, marked as replayed; null if the key is new.
create function weir_private.replay_call(call weir_private.call) returns weir.transition_result
language plpgsql as $$
declare
  v_first weir_private.transition_requests;
begin
  select * into v_first from weir_private.transition_requests q
  where q.lifecycle = call.lifecycle and q.subject = call.subject
    and q.idempotency_key = call.idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(
    call.idempotency_key, v_first.request, weir_private.request_of(call));
  return jsonb_populate_record(call.result, v_first.result || '{"replayed": true}');
end
$$;

-- Checks a call whose row lock_subject has read, and returns it with its result. If it is allowed
-- and no dry run, all of our own tables are written, and `writes` asks for the user's row to
-- follow.
create function weir_private.decide(call weir_private.call) returns weir_private.call
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_record weir_private.records;
begin
  call.subject := weir_private.valid_key('subject', call.subject);
  if not (call.actor, call.reason, call.payload, call.changes, call.idempotency_key) is null then
    perform weir_private.check_options(call);
    perform weir_private.check_changes(call) where call.changes is not null;
  end if;
  if call.system and call.locks then
    perform weir_private.require_manage(call.caller, 'make a system call');
  end if;
  if call.state is null then
    perform weir_private.attached_lifecycle(call.lifecycle, call.revision);
    perform weir_private.require_subject(call) where call.operation = 'override';
    return weir_private.denied(call, null, jsonb_build_array(weir_private.unknown_subject(call)));
  end if;

  if call.idempotency_key is not null then
    call.result := weir_private.replay_call(call);
    if (call.result).replayed then
      return call;
    end if;
  end if;

  call.at := weir_private.now();
  v_record := weir_private.read_record(call.lifecycle, call.subject, call.state);
  call := case call.operation
    when 'transition' then weir_private.decide_transition(call, v_record)
    when 'rollback' then weir_private.decide_rollback(call, v_record)
    else weir_private.decide_override(call, v_record)
  end;

  if call.writes and call.changes is not null then
    call.update_sql := weir_private.update_with_changes(call);
  end if;
  if call.writes and call.idempotency_key is not null then
    insert into weir_private.transition_requests (
      lifecycle, subject, idempotency_key, request, result)
    values (
      call.lifecycle, call.subject, call.idempotency_key, weir_private.request_of(call),
      to_jsonb(call.result));
  end if;
  return call;
end
$$;

-- Runs the call's hooks, and notes an error of theirs in the call. A try_ call with hooks is
-- delegated: it is made again here as a raising one, so that a hook's failure undoes all of it.
-- This has the caller's rights and search_path: it uses no operator, and cannot name weir_private.
create function weir_private.run_hooks(call weir_private.call) returns weir_private.call
language plpgsql as $$
declare
  v_hook record;
begin
  if call.delegates then
    begin
      call.result := case
        when call.transition is null then weir_caller.rollback_transition(
          call.lifecycle, call.subject, call.actor, call.reason, call.to_history_id, call.system,
          call.expected_version, call.idempotency_key, raising => true)
        else weir_caller.apply_transition(
          call.lifecycle, call.subject, call.transition, call.actor, call.reason, call.payload,
          call.changes, call.system, call.expected_version, call.idempotency_key, call.receipt,
          raising => true)
      end;
    exception when sqlstate 'WR002' or sqlstate 'WR003' then
      get stacked diagnostics call.error = pg_exception_detail;
    end;
  elsif call.hooks is not null and call.written_state is not null then
    begin
      for v_hook in select * from pg_catalog.unnest(call.hooks) loop
        execute v_hook.statement using call.subject, v_hook.context;
      end loop;
    exception
      when transaction_rollback or insufficient_resources or program_limit_exceeded
        or operator_intervention or lock_not_available or system_error or internal_error
        or sqlstate 'WR104' or sqlstate 'WR105' then
        raise;
      when others then
        get stacked diagnostics call.error = message_text, call.error_state = returned_sqlstate;
    end;
  end if;
  return call;
end
$$;

-- The result of a call whose hooks failed, or whose delegate was refused.
create function weir_private.failed_result(call weir_private.call) returns weir.transition_result
language plpgsql as $$
begin
  if call.delegates then
    return jsonb_populate_record(null::weir.transition_result, call.error::jsonb);
  end if;
  return (weir_private.denied(call, (call.result).version - 1, weir_private.denial(
    'handler_failed', 'a handler failed: ' || call.error,
    jsonb_build_object('error', call.error, 'sqlstate', call.error_state)))).result;
end
$$;

-- Checks that the write and the hooks kept to what was decided, and completes the effects. Returns
-- the result, or raises a refusal that the caller asked to have raised or that must undo a write.
create function weir_private.finish(call weir_private.call) returns weir.transition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  if call.error is not null then
    call.result := weir_private.failed_result(call);
  elsif call.writes then
    if call.written_state is distinct from call.to_state then
      perform weir_private.reject_write(
        call.lifecycle, call.subject,
        'a trigger or policy on its table kept the state from changing');
    end if;
    if call.quotas is not null then
      perform weir_private.require_same_scopes(call);
    end if;
    if call.has_effects then
      perform weir_private.finish_effects(call);
    end if;
  end if;

  if not (call.result).ok and (call.mode = 'apply' or call.writes) then
    perform weir_private.raise_denial(call);
  end if;
  return call.result;
end
$$;

-- Takes a new call through every step.
create function weir_private.run_call(call weir_private.call) returns weir.transition_result
language sql
return weir_private.finish(weir_private.run_hooks(weir_private.write_subject(
  weir_private.decide(weir_private.lock_subject(call)))));
