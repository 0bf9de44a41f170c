-- What may be done with a subject now, for drawing its buttons.

create type weir.transition_option as (
  transition text,
  to_state text,
  ok boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transition_option is
'One way out of a state, as weir.check_transition sees it.';

-- Asks about each transition that starts from the subject's state.
create function weir_private.list_options(
  subject weir_private.subject, request weir_private.request
) returns setof weir.transition_option
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.transition_result;
  v_option weir.transition_option;
begin
  perform weir_private.require_subject(subject), weir_private.check_audit(request.actor, null);
  for request.transition in
    select t.transition from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle and ($1).state = any (t.from_states) order by t.transition
  loop
    v_result := (weir_private.decide_transition(subject, request)).answer.result;
    v_option.transition := request.transition;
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
return weir_private.list_options(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, actor => actor,
    system => system is true));

comment on function weir.list_transitions is
'Every way out of the subject''s state, by name, with its denials. Takes no lock.';
