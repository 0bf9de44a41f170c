-- An array with one denial, so that denials are collected with ||.
create function weir_private.denial(
  code text, message text, figures jsonb default '{}', retry_at timestamptz default null
) returns jsonb language sql stable
return jsonb_build_array(
  jsonb_build_object('code', code, 'message', message) || figures
  || jsonb_strip_nulls(jsonb_build_object('retry_at', weir_private.utc_text(retry_at))));

-- The denial, as a single object, for a row that the caller cannot see.
create function weir_private.unknown_subject(call weir_private.call) returns jsonb
language sql stable
return weir_private.denial('unknown_subject', format(
  'lifecycle %s has no subject %s',
  weir_private.quoted((call).lifecycle), weir_private.quoted((call).subject))) -> 0;

-- When waiting will have lifted all of them; null if it cannot.
create function weir_private.lifted_at(denials jsonb) returns timestamptz
language sql stable as $$
  select max((d ->> 'retry_at')::timestamptz) from jsonb_array_elements(denials) d
  having bool_and(d ? 'retry_at')
$$;

-- The call, with a refusal as its result.
create function weir_private.denied(call weir_private.call, version bigint, denials jsonb)
returns weir_private.call language plpgsql as $$
begin
  call.result := weir_private.allowed(call, version, null);
  call.result.ok := false;
  call.result.denials := denials;
  call.result.retry_at := weir_private.lifted_at(denials);
  return call;
end
$$;

-- The result of a call that nothing has denied.
create function weir_private.allowed(call weir_private.call, version bigint, history_id bigint)
returns weir.transition_result language plpgsql immutable as $$
declare
  v_result weir.transition_result;
begin
  v_result.ok := true;
  v_result.from_state := call.state;
  v_result.to_state := call.to_state;
  v_result.version := version;
  v_result.history_id := history_id;
  v_result.replayed := false;
  v_result.denials := '[]';
  return v_result;
end
$$;

-- Raises the call's refusal as WR002, or as WR003 for a rollback.
create function weir_private.raise_denial(call weir_private.call) returns void
language sql set timezone = 'UTC' as $$
  select weir_private.fail(
    case call.operation when 'rollback' then 'WR003' else 'WR002' end,
    case call.operation when 'rollback' then 'rollback_denied' else 'transition_denied' end,
    format('cannot %s %s %s: %s',
           case call.operation when 'rollback' then 'roll back'
                               else format('apply %s to', weir_private.quoted(call.transition)) end,
           call.lifecycle, weir_private.quoted(call.subject), string_agg(d ->> 'message', '; ')),
    to_jsonb(call.result) || jsonb_build_object(
      'lifecycle', call.lifecycle, 'subject', call.subject, 'transition', call.transition))
  from jsonb_array_elements((call.result).denials) d
$$;
