create type weir.transition_context as (
  lifecycle text,
  transition text,
  from_state text,
  to_state text,
  actor text,
  reason text,
  payload jsonb,
  system boolean,
  at timestamptz
);

comment on type weir.transition_context is 'The second argument of guards, handlers and hooks.';

create type weir.transition_result as (
  ok boolean,
  from_state text,
  to_state text,
  version bigint,
  history_id bigint,
  replayed boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transition_result is
'`denials` is an array of objects with `code`, `message`, figures, and `retry_at` where waiting
would help. The result''s own `retry_at` is set when waiting would lift them all. `version` is the
one that the call left.';

-- A call of the user's function, as a statement that takes the subject and the context.
create type weir_private.hook as (
  statement text,
  context weir.transition_context
);

-- One call on its way through the steps of steps.sql. Each step fills in its part.
create type weir_private.call as (
  lifecycle text collate "C",
  subject text collate "C",  -- as given, until lock_subject replaces it with the row's own key
  locks boolean,             -- false for a dry run
  operation text,            -- transition, rollback or override
  mode text,                 -- apply, try, prepare or check
  caller name,
  transition text collate "C",
  actor text,
  reason text,
  payload jsonb,
  changes jsonb,
  system boolean,
  expected_version bigint,
  idempotency_key text collate "C",
  receipt text,
  to_history_id bigint,
  to_state text collate "C",
  -- lock_subject
  revision integer,          -- of the generated code; null if it does not know the lifecycle
  state text collate "C",    -- null if the caller sees no such row
  -- decide
  at timestamptz,
  result weir.transition_result,
  writes boolean,
  update_sql text,           -- if the write sets more than the state
  hooks weir_private.hook[],
  delegates boolean,
  quotas weir_private.quota[],
  scopes jsonb[],
  has_effects boolean,
  before jsonb,
  -- write_subject and run_hooks
  written_state text collate "C",
  error text,
  error_state text
);

-- A call as its caller gave it. This runs with the caller's rights, so its body cannot name the
-- type: the result is an OUT parameter.
create function weir_private.new_call(
  lifecycle text, subject text, locks boolean, operation text default null, mode text default null,
  transition text default null, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default null,
  expected_version bigint default null, idempotency_key text default null,
  receipt text default null, to_history_id bigint default null, to_state text default null,
  out call weir_private.call
) language plpgsql stable as $$
begin
  call.lifecycle := lifecycle;
  call.subject := subject;
  call.locks := locks;
  call.operation := operation;
  call.mode := mode;
  call.caller := current_user;
  call.transition := transition;
  call.actor := actor;
  call.reason := reason;
  call.payload := payload;
  call.changes := changes;
  call.system := coalesce(system, false);
  call.expected_version := expected_version;
  call.idempotency_key := idempotency_key;
  call.receipt := receipt;
  call.to_history_id := to_history_id;
  call.to_state := to_state;
end
$$;

-- What guards and hooks are told about the call.
create function weir_private.context_of(call weir_private.call) returns weir.transition_context
language plpgsql immutable as $$
declare
  v_context weir.transition_context;
begin
  v_context.lifecycle := call.lifecycle;
  v_context.transition := call.transition;
  v_context.from_state := call.state;
  v_context.to_state := call.to_state;
  v_context.actor := call.actor;
  v_context.reason := call.reason;
  v_context.payload := call.payload;
  v_context.system := call.system;
  v_context.at := call.at;
  return v_context;
end
$$;

-- Raises if the call's actor, idempotency key, payload, changes or reason is out of bounds.
create function weir_private.check_options(call weir_private.call) returns void
language plpgsql as $$
begin
  perform weir_private.valid_key('actor', coalesce(call.actor, '-')),
          weir_private.valid_key('idempotency_key', coalesce(call.idempotency_key, '-')),
          weir_private.valid_document('payload', call.payload, 16384),
          weir_private.valid_document('changes', call.changes, 16384),
          case when call.reason is not null then weir_private.valid_reason(call.reason) end;
end
$$;

-- Raises unless the lifecycle is attached, the options are valid and the subject was found. It is
-- for the calls that cannot return a refusal.
create function weir_private.require_subject(call weir_private.call) returns void
language plpgsql as $$
begin
  perform weir_private.attached_lifecycle(call.lifecycle, call.revision),
          weir_private.valid_key('subject', call.subject), weir_private.check_options(call);
  if call.state is null then
    perform weir_private.refuse('22023', weir_private.unknown_subject(call));
  end if;
end
$$;
