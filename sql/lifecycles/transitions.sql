-- Runs a transition with the caller's rights. `raising` says whether a refusal is an error.
create function weir_caller.apply_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text,
  raising boolean
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'transition', case when raising then 'apply' else 'try' end, transition,
  actor, reason, payload, changes, system, expected_version, idempotency_key, receipt));

create function weir.apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_caller.apply_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt, raising => true);
end
$$;

comment on function weir.apply_transition is
'Moves a subject, or raises WR002 with every denial. `changes` sets other columns in the same write.
`system` needs the manage level. With a `receipt` it spends no rate limit hits; with the word
"required" there, a transition that has hits to spend is denied as receipt_required.';

create function weir.try_apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_caller.apply_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt, raising => false);
end
$$;

comment on function weir.try_apply_transition is
'Like weir.apply_transition, but returns a refusal as a row with `ok` false.';

create function weir.check_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, false, 'transition', 'check', transition, actor, reason, payload, changes,
  system, expected_version, idempotency_key, receipt));

comment on function weir.check_transition is
'What weir.try_apply_transition would answer now. Takes no lock, writes nothing, runs no hooks.';

-- Takes a transition's locks with the caller's rights, and returns what it would answer.
create function weir_caller.prepare_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text
) returns weir.transition_result language sql
return weir_private.run_call(weir_private.new_call(
  lifecycle, subject, true, 'transition', 'prepare', transition, actor, reason, payload, changes,
  system, expected_version, idempotency_key, receipt));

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
'Like weir.check_transition, but takes the locks, so that the answer holds for the transaction. It
is the step before weir.spend_transition_hits.';

create type weir.transition_option as (
  transition text,
  to_state text,
  ok boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transition_option is
'One way out of a state, as weir.check_transition sees it.';

-- Decides, as a dry run, each transition that starts from the subject's state.
create function weir_private.list_options(call weir_private.call)
returns setof weir.transition_option
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.transition_result;
  v_option weir.transition_option;
begin
  perform weir_private.require_subject(call);
  for call.transition in
    select t.transition from weir_private.transitions t
    where t.lifecycle = call.lifecycle and call.state = any (t.from_states) order by t.transition
  loop
    v_result := (weir_private.decide(call)).result;
    v_option.transition := call.transition;
    v_option.to_state := v_result.to_state;
    v_option.ok := v_result.ok;
    v_option.denials := v_result.denials;
    v_option.retry_at := v_result.retry_at;
    return next v_option;
  end loop;
end
$$;

create function weir.list_transitions(
  lifecycle text, subject text, actor text default null, system boolean default false
) returns setof weir.transition_option language sql
return weir_private.list_options(weir_private.lock_subject(weir_private.new_call(
  lifecycle, subject, false, 'transition', 'check', actor => actor, system => system)));

comment on function weir.list_transitions is
'Every way out of the subject''s state, by name, with its denials. Takes no lock.';

create function weir.override_state(
  lifecycle text, subject text, state text, actor text default null, reason text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_private.run_call(weir_private.new_call(
    lifecycle, subject, true, 'override', 'apply', actor => actor, reason => reason,
    to_state => state));
end
$$;

comment on function weir.override_state is
'Puts a subject in a state past every rule, quotas included, and logs it. It runs no hooks and sets
no stamps, but starts the state''s ttl.';
