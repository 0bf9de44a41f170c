-- What one admission took. The caller's ticket is `ticket_id` followed by `secret`. With an
-- idempotency key or a holder the id is a hash of that, so the primary key also finds the request.
create table weir_private.ticket (
  ticket_id text collate "C" constraint ticket_pkey primary key,  -- 32 hex digits
  secret uuid not null,
  expires_at timestamptz not null,
  sweep_at timestamptz,  -- when the sweep is to correct the rates to `costs`, if it is to
  request jsonb,         -- kept, as are `holder` and `limits`, only with an idempotency key
  holder text collate "C",
  hold_id bigint,        -- null if the request named no credits
  hits jsonb not null,   -- in lock order: key, per, cost, ends_at, generation
  slots jsonb not null,  -- in lock order: key, token
  limits jsonb,          -- the first answer's
  settlement jsonb,      -- the answer that a repeat gets; null while it is pending
  owner text collate "C",
  bucket text collate "C",
  spender text[] collate "C",
  reserved bigint,
  unit numeric,          -- the caller's figure for 1 in the ledger; null unless it is money
  -- The last report, or the settlement.
  used bigint constraint ticket_use_is_not_negative check (used >= 0),
  costs bigint[],        -- in the order of `hits`
  is_settled boolean not null default false
) with (fillfactor = 70);

create index ticket_by_expiry on weir_private.ticket (expires_at);

create index ticket_due on weir_private.ticket (sweep_at) where sweep_at is not null;
