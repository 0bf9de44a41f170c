-- The public forms of a rollback. Each puts the steps of pipeline/steps.sql together.

create function weir_caller.rollback_transition(
  lifecycle text, subject text, actor text, reason text, to_history_id bigint, system boolean,
  expected_version bigint, idempotency_key text, raising boolean
) returns weir_caller.answer language sql
return weir_private.apply_decision(weir_private.decide_rollback(
  weir_private.lock_subject(lifecycle, subject, locks => true),
  weir_private.new_request(
    caller => current_user, writes => true, raising => raising, is_rollback => true,
    actor => actor, reason => reason, to_history_id => to_history_id, system => system is true,
    expected_version => expected_version, idempotency_key => idempotency_key)));

create function weir.rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_caller.rollback_transition(
    lifecycle, subject, actor, reason, to_history_id, system, expected_version, idempotency_key,
    raising => true)).result;
end
$$;

comment on function weir.rollback_transition is
'Undoes the last transition that still stands, or all after a history row, or raises WR003. It
restores the entry time, tallies, stamps, snapshots and expiry, refunds charges, reverses
transfers, and runs compensations. Giving credit back needs the manage level, unless the transition
has `rollback_within`.';

create function weir.try_rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
declare
  v_answer weir_caller.answer := weir_caller.rollback_transition(
    lifecycle, subject, actor, reason, to_history_id, system, expected_version, idempotency_key,
    raising => false);
  v_refusal pg_catalog.text;
begin
  if v_answer.needs_savepoint then
    begin
      v_answer.result := weir.rollback_transition(
        lifecycle, subject, actor, reason, to_history_id, system, expected_version,
        idempotency_key);
    exception when sqlstate 'WR003' then
      get stacked diagnostics v_refusal = pg_exception_detail;
      v_answer.result :=
        pg_catalog.jsonb_populate_record(v_answer.result, v_refusal::pg_catalog.jsonb);
    end;
  end if;
  return next v_answer.result;
end
$$;

comment on function weir.try_rollback_transition is
'Like weir.rollback_transition, but returns a refusal as a row with `ok` false.';

create function weir.check_rollback(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return (weir_private.decide_rollback(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, is_rollback => true, actor => actor,
    reason => reason, to_history_id => to_history_id, system => system is true,
    expected_version => expected_version, idempotency_key => idempotency_key))).answer.result;

comment on function weir.check_rollback is
'What weir.try_rollback_transition would answer now. Takes no lock and writes nothing.';
