-- Runs a rollback with the caller's rights. `raising` says whether a refusal is an error.
create function weir_caller.rollback_transition(
  lifecycle text, subject text, actor text, reason text, to_history_id bigint, system boolean,
  expected_version bigint, idempotency_key text, raising boolean
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'rollback', case when raising then 'apply' else 'try' end,
  actor => actor, reason => reason, system => system, expected_version => expected_version,
  idempotency_key => idempotency_key, to_history_id => to_history_id));

create function weir.rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_caller.rollback_transition(
    lifecycle, subject, actor, reason, to_history_id, system, expected_version, idempotency_key,
    raising => true);
end
$$;

comment on function weir.rollback_transition is
'Undoes the last transition that still stands, or all after a history row, or raises WR003. It
restores the entry time, tallies, stamps, snapshots and expiry, refunds charges, and runs
compensations.';

create function weir.try_rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_caller.rollback_transition(
    lifecycle, subject, actor, reason, to_history_id, system, expected_version, idempotency_key,
    raising => false);
end
$$;

comment on function weir.try_rollback_transition is
'Like weir.rollback_transition, but returns a refusal as a row with `ok` false.';

create function weir.check_rollback(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, false, 'rollback', 'check', null, actor, reason, null, null, system,
  expected_version, idempotency_key, to_history_id => to_history_id));

comment on function weir.check_rollback is
'What weir.try_rollback_transition would answer now. Takes no lock and writes nothing.';
