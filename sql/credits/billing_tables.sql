-- What the work under a hold says it has used. It is written without the owner's lock, and deleted
-- once it is billed.
create table weir_private.usage_reports (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  used bigint not null constraint usage_is_not_negative check (used >= 0),  -- in all, so far
  is_final boolean not null,    -- the work has ended, so this need not wait for the hold to lapse
  occurred_at timestamptz,
  due_at timestamptz not null,  -- it is not billed before this
  description text,
  metadata jsonb,
  constraint usage_reports_pkey primary key (owner, hold_id)
) with (fillfactor = 50);

create index usage_reports_due on weir_private.usage_reports (due_at);

-- What a hold's work used and could not be charged. A row stays until it is paid.
create table weir_private.unpaid_usage (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null constraint unpaid_is_positive check (amount > 0),
  spender text[] collate "C",
  occurred_at timestamptz not null,
  description text,
  metadata jsonb,
  constraint unpaid_usage_pkey primary key (owner, hold_id)
);
