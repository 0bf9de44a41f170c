-- The values that pass between the steps of steps.sql: what was asked, what was decided, and what
-- happened. Each new_ function builds its type from arguments that are named as the fields are.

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

create function weir_private.new_context(
  lifecycle text, transition text, from_state text, to_state text, actor text, reason text,
  payload jsonb, system boolean, at timestamptz
) returns weir.transition_context language sql immutable
return row(
  lifecycle, transition, from_state, to_state, actor, reason, payload, system, at
)::weir.transition_context;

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

create function weir_private.new_result(
  ok boolean, from_state text, to_state text, version bigint, history_id bigint default null,
  replayed boolean default false, denials jsonb default '[]', retry_at timestamptz default null
) returns weir.transition_result language sql immutable
return row(
  ok, from_state, to_state, version, history_id, replayed, denials, retry_at
)::weir.transition_result;

-- A row of the user's table, as the caller found it.
create type weir_private.subject as (
  lifecycle text collate "C",
  subject text collate "C",  -- the key, as the row spells it
  state text collate "C",    -- null if the caller sees no such row
  revision integer,          -- of the generated code; null if that does not know the lifecycle
  is_locked boolean
);

-- What was asked.
create type weir_private.request as (
  caller name,
  writes boolean,   -- false if the caller only wants the answer
  raising boolean,  -- whether a refusal is an error
  transition text collate "C",
  actor text,
  reason text,
  payload jsonb,
  changes jsonb,
  system boolean,
  expected_version bigint,
  idempotency_key text collate "C",
  receipt text,
  require_receipt boolean,
  to_history_id bigint,
  is_rollback boolean
);

create function weir_private.new_request(
  caller name, writes boolean, raising boolean, transition text default null,
  actor text default null, reason text default null, payload jsonb default null,
  changes jsonb default null, system boolean default false, expected_version bigint default null,
  idempotency_key text default null, receipt text default null,
  require_receipt boolean default false, to_history_id bigint default null,
  is_rollback boolean default false
) returns weir_private.request language sql immutable
return row(
  caller, writes, raising, transition, actor, reason, payload, changes, system, expected_version,
  idempotency_key, receipt, require_receipt, to_history_id, is_rollback
)::weir_private.request;

-- One of the user's functions, by its qualified name, and the context to call it with.
create type weir_private.hook as (
  name text collate "C",
  context weir.transition_context
);

-- What a move does besides setting the state.
create type weir_private.effects as (
  context weir.transition_context,
  sets_stamps boolean,
  changes jsonb,                -- other columns to set, stamps included
  update_sql text,              -- the statement that sets them
  hooks weir_private.hook[],
  starts_stay boolean,          -- the new stay's expiry has yet to be worked out
  columns_before jsonb,         -- for a rollback
  snapshots text[],
  enqueues text[],
  is_rollback boolean
);

-- What the public function is told. A hook that fails must be undone without an error, so a try_
-- form with hooks gets no result: it is told to make the call again inside a savepoint.
create type weir_caller.answer as (
  result weir.transition_result,
  needs_savepoint boolean,
  receipt text  -- for that second call, if the first has spent the hits
);

create function weir_private.new_answer(
  result weir.transition_result, needs_savepoint boolean default false, receipt text default null
) returns weir_caller.answer language sql immutable
return row(result, needs_savepoint, receipt)::weir_caller.answer;

-- What was decided. All but the answer is null unless there is a move to make.
create type weir_private.decision as (
  answer weir_caller.answer,
  lifecycle text collate "C",
  subject text collate "C",
  to_state text collate "C",
  outer_entering text,  -- see mark_entering; null if this move made no mark
  effects weir_private.effects
);

create function weir_private.new_decision(
  answer weir_caller.answer, lifecycle text default null, subject text default null,
  to_state text default null, outer_entering text default null,
  effects weir_private.effects default null
) returns weir_private.decision language sql immutable
return row(answer, lifecycle, subject, to_state, outer_entering, effects)::weir_private.decision;

-- What happened when the caller made the move.
create type weir_private.outcome as (
  decision weir_private.decision,
  written_state text collate "C",  -- null if no row was written
  hook_error text,
  hook_sqlstate text
);

-- A quota that has no room for a subject.
create type weir_private.full_quota as (
  place integer,  -- among the quotas of its state
  max bigint,
  used bigint     -- counted no further than is needed to decide
);

create function weir_private.new_full_quota(place integer, max bigint, used bigint)
returns weir_private.full_quota language sql immutable
return row(place, max, used)::weir_private.full_quota;

-- One movement of credit that comes with a move.
create type weir_private.leg as (
  kind text,  -- transfer; deduct, which has no payee; or refund, which has no payer
  payer text collate "C",
  payee text collate "C",
  amount bigint,
  bucket text collate "C",
  spender text[] collate "C"
);

create function weir_private.new_leg(
  kind text, payer text, payee text, amount bigint, bucket text, spender text[]
) returns weir_private.leg language sql immutable
return row(kind, payer, payee, amount, bucket, spender)::weir_private.leg;

-- What a subject's row says, for the rules to judge. See read_facts for what fills in which part.
create type weir_private.facts as (
  state text collate "C",  -- null if the row is gone
  row_version tid,
  is_deleted boolean,
  guard_codes text[],      -- one for each guard; null where it allows
  opens_at timestamptz,
  deadline timestamptz,
  legs weir_private.leg[],
  parent_key text collate "C",
  maxes bigint[],          -- one for each quota whose max is computed
  full_quotas weir_private.full_quota[],
  ttl interval,
  expires_at timestamptz,
  entered_at timestamptz,
  columns jsonb
);
