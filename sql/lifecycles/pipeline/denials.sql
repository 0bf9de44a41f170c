-- An array with one denial, so that denials are collected with ||.
create function weir_private.denial(
  code text, message text, figures jsonb default '{}', retry_at timestamptz default null
) returns jsonb language sql stable
return jsonb_build_array(
  jsonb_build_object('code', code, 'message', message) || figures
  || jsonb_strip_nulls(jsonb_build_object('retry_at', weir_private.utc_text(retry_at))));

-- The denial of a subject that is not there, or that the caller may not see.
create function weir_private.unknown_subject(subject weir_private.subject) returns jsonb
language sql stable
return weir_private.denial('unknown_subject', format(
  'lifecycle %s has no subject %s',
  weir_private.quoted((subject).lifecycle), weir_private.quoted((subject).subject)));

create function weir_private.deleted_subject() returns jsonb
language sql stable
return weir_private.denial('deleted', 'it is deleted');

-- Raises a refused result as WR002, or for a rollback as WR003. The detail has the whole result.
create function weir_private.raise_denial(
  lifecycle text, subject text, transition text, is_rollback boolean, result weir.transition_result
) returns void language sql set timezone = 'UTC' as $$
  select weir_private.fail(
    case when is_rollback then 'WR003' else 'WR002' end,
    case when is_rollback then 'rollback_denied' else 'transition_denied' end,
    format('cannot %s %s %s: %s',
           case when is_rollback then 'roll back'
                else format('apply %s to', weir_private.quoted(transition)) end,
           lifecycle, weir_private.quoted(subject), string_agg(d ->> 'message', '; ')),
    to_jsonb(result)
      || jsonb_build_object('lifecycle', lifecycle, 'subject', subject, 'transition', transition))
  from jsonb_array_elements(result.denials) d
$$;

-- A refusal in the form that the request wants: raised, or as a decision. `waiting_helps` is false
-- if something else will stand in the way by the time that these denials are lifted.
create function weir_private.refuse_move(
  subject weir_private.subject, request weir_private.request, to_state text, version bigint,
  denials jsonb, waiting_helps boolean default true
) returns weir_private.decision language plpgsql as $$
declare
  v_result weir.transition_result := weir_private.new_result(
    ok => false, from_state => subject.state, to_state => to_state, version => version,
    denials => denials,
    retry_at => case when waiting_helps then weir_private.lifted_at(denials) end);
begin
  if request.raising then
    perform weir_private.raise_denial(
      subject.lifecycle, subject.subject, request.transition, request.is_rollback, v_result);
  end if;
  return weir_private.new_decision(weir_private.new_answer(v_result));
end
$$;

-- The answer to a request that only asks whether a move would be allowed.
create function weir_private.allow_move(subject weir_private.subject, to_state text, version bigint)
returns weir_private.decision language sql immutable
return weir_private.new_decision(weir_private.new_answer(weir_private.new_result(
  ok => true, from_state => (subject).state, to_state => to_state, version => version)));
