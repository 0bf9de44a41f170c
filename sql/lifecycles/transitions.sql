-- The public forms of a transition. Each puts the steps of pipeline/steps.sql together.

-- The package of format 1 says `require_receipt` by passing the word "required" as its receipt.
create function weir_caller.apply_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text,
  require_receipt boolean, raising boolean
) returns weir_caller.answer language sql
return weir_private.apply_decision(weir_private.decide_transition(
  weir_private.lock_subject(lifecycle, subject, locks => true),
  weir_private.new_request(
    caller => current_user, writes => true, raising => raising, transition => transition,
    actor => actor, reason => reason, payload => payload, changes => changes,
    system => system is true, expected_version => expected_version,
    idempotency_key => idempotency_key, receipt => nullif(receipt, 'required'),
    require_receipt => require_receipt or receipt is not null)));

create function weir.apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null,
  receipt text default null, require_receipt boolean default false
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_caller.apply_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt, require_receipt, raising => true)).result;
end
$$;

comment on function weir.apply_transition is
'Moves a subject, or raises WR002 with every denial. `changes` sets other columns in the same write.
`system` needs the manage level. With a `receipt` it spends no rate limit hits. With
`require_receipt` it spends none either, and is denied as receipt_required if it needs a receipt.';

create function weir.try_apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null,
  receipt text default null, require_receipt boolean default false
) returns setof weir.transition_result language plpgsql rows 1 as $$
declare
  v_answer weir_caller.answer := weir_caller.apply_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt, require_receipt, raising => false);
  v_refusal pg_catalog.text;
begin
  if v_answer.needs_savepoint then
    begin
      v_answer.result := weir.apply_transition(
        lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
        idempotency_key, v_answer.receipt);
    exception when sqlstate 'WR002' then
      get stacked diagnostics v_refusal = pg_exception_detail;
      v_answer.result :=
        pg_catalog.jsonb_populate_record(v_answer.result, v_refusal::pg_catalog.jsonb);
    end;
  end if;
  return next v_answer.result;
end
$$;

comment on function weir.try_apply_transition is
'Like weir.apply_transition, but returns a refusal as a row with `ok` false.';

-- Decides a transition without making it.
create function weir_private.foretell_transition(
  subject weir_private.subject, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text
) returns weir.transition_result language sql
return (weir_private.decide_transition(subject, weir_private.new_request(
  caller => current_user, writes => false, raising => false, transition => transition,
  actor => actor, reason => reason, payload => payload, changes => changes,
  system => system is true, expected_version => expected_version,
  idempotency_key => idempotency_key, receipt => receipt))).answer.result;

create function weir.check_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.foretell_transition(
  weir_private.lock_subject(lifecycle, subject, locks => false), transition, actor, reason, payload,
  changes, system, expected_version, idempotency_key, receipt);

comment on function weir.check_transition is
'What weir.try_apply_transition would answer now. Takes no lock, writes nothing, runs no hooks.';

create function weir_caller.prepare_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text
) returns weir.transition_result language sql
return weir_private.foretell_transition(
  weir_private.lock_subject(lifecycle, subject, locks => true), transition, actor, reason, payload,
  changes, system, expected_version, idempotency_key, receipt);

create function weir.prepare_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_caller.prepare_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt);
end
$$;

comment on function weir.prepare_transition is
'Like weir.check_transition, but takes the locks, so that the answer holds for the transaction.';

create function weir.override_state(
  lifecycle text, subject text, state text, actor text default null, reason text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_private.apply_decision(weir_private.decide_override(
    weir_private.lock_subject(lifecycle, subject, locks => true),
    weir_private.new_request(
      caller => current_user, writes => true, raising => true, actor => actor, reason => reason),
    state))).result;
end
$$;

comment on function weir.override_state is
'Puts a subject in a state past every rule, quotas included, and logs it. It runs no hooks and sets
no stamps, but starts the state''s ttl.';
