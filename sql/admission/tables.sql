-- What one admission took. The caller's ticket is `ticket_id` followed by `secret`. With an
-- idempotency key the id is a hash of that key, so the primary key also finds a repeated request.
create table weir_private.tickets (
  ticket_id uuid constraint tickets_pkey primary key,
  secret uuid not null,
  expires_at timestamptz not null,
  sweep_at timestamptz not null,
  request jsonb not null,
  holder text collate "C",
  hold_id bigint,        -- null if no credit was reserved
  description text,      -- with metadata, kept until settlement if there is no hold to keep them
  metadata jsonb,
  hits jsonb not null,   -- in lock order: key, per, cost, ends_at, generation
  slots jsonb not null,  -- in lock order: key, token
  limits jsonb,          -- the first answer's, kept only with an idempotency key
  settled_as jsonb,      -- the credits and costs that a repeated settlement must agree on
  settlement jsonb,
  constraint settled_ticket_has_answer check ((settled_as is null) = (settlement is null))
) with (fillfactor = 70);

create index tickets_due on weir_private.tickets (sweep_at);
