create function weir.rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'rollback', 'apply', null, actor, reason, null, null, system,
  expected_version, idempotency_key, to_history_id => to_history_id));

comment on function weir.rollback_transition is
'Undoes the last transition that still stands, or all after a history row, or raises WR003. It
restores the entry time, counters, stamps, snapshots and expiry, refunds charges, and runs
compensations.';

create function weir.try_rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'rollback', 'try', null, actor, reason, null, null, system,
  expected_version, idempotency_key, to_history_id => to_history_id));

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
