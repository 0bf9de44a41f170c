-- Every key here starts with the owner, and ids come from the owner's version, so that the
-- tables can be distributed by owner. Keys use the "C" collation: exact, and cheap to compare.
-- Checks on tables that grow without bound are NOT VALID, so that an upgrade does not scan them.

-- The owner's lock row. A transaction with an old snapshot would not notice later writers if it
-- were deleted and made again, so it is never deleted.
create table weir_private.credit_owners (
  owner text collate "C" constraint credit_owners_pkey primary key,
  version bigint not null,
  -- The rest spares a call the lookups that would find nothing.
  extras_in text[] collate "C",  -- the buckets that have ever had a grant
  rules jsonb,                   -- what else each bucket has: {"default": ["holds", "budgets"]}
  due_at timestamptz not null default '-infinity'  -- nothing expires or renews before this
) with (fillfactor = 50);

-- The one source of truth. Ids and times rise together, so (created_at, entry_id) is ledger order.
create table weir_private.credit_entries (
  entry_id bigint not null,
  amount bigint not null,
  created_at timestamptz not null,
  owner text collate "C" not null,
  bucket text collate "C" not null,
  kind text not null,
  description text,
  metadata jsonb,
  expires_at timestamptz,  -- of an expiring addition
  refers_to bigint,        -- the deduction, addition or hold concerned, or a transfer's other entry
  other_owner text,        -- of a transfer
  spender text[] collate "C",
  occurred_at timestamptz,  -- of work that was billed later
  counts_at timestamptz,    -- when budgets count it, if not when it was written; see late_entries
  category text,            -- of an addition
  rolled_over bigint,       -- of an expiry: the part that the allowance gave again
  primary key (owner, entry_id)
);

alter table weir_private.credit_entries
add constraint entry_changes_the_balance check (amount <> 0) not valid;

create index credit_entries_in_order
on weir_private.credit_entries (owner, bucket, created_at, entry_id);

-- For the totals of all owners over time.
create index credit_entries_by_time on weir_private.credit_entries
using brin (created_at) with (autosummarize = on);

create index credit_entries_reversals
on weir_private.credit_entries (owner, refers_to) where refers_to is not null;

create trigger append_only before update or delete or truncate on weir_private.credit_entries
for each statement execute function weir_private.refuse_rewrite();

-- A cache: the sum of a bucket's entries up to and including one. Deleting rows changes no answer.
create table weir_private.credit_subtotals (
  entry_id bigint not null,
  created_at timestamptz not null,
  balance bigint not null,
  owner text collate "C" not null,
  bucket text collate "C" not null,
  primary key (owner, bucket, created_at, entry_id)
);

-- What each idempotency key asked for, and the answer it got.
create table weir_private.credit_requests (
  owner text collate "C" not null,
  idempotency_key text collate "C" not null,
  request jsonb not null,
  result jsonb not null,
  primary key (owner, idempotency_key)
);

create trigger append_only before update or delete or truncate on weir_private.credit_requests
for each statement execute function weir_private.refuse_rewrite();

-- In both tables of settings, null leaves the choice to the next less specific row.
create table weir_private.credit_defaults (
  bucket text collate "C" constraint credit_defaults_pkey primary key,  -- '' for every bucket
  minimum_balance bigint,
  allow_overdraft boolean
);

create table weir_private.credit_owner_settings (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  minimum_balance bigint,
  allow_overdraft boolean,
  constraint credit_owner_settings_pkey primary key (owner, bucket)
);

-- See grants.sql. `remaining` is derived: it is the sum of the grant's draws.
create table weir_private.credit_grants (
  owner text collate "C" not null,
  grant_id bigint not null,  -- the entry that added it
  bucket text collate "C" not null,
  expires_at timestamptz not null,
  remaining bigint not null constraint grant_is_not_overdrawn check (remaining >= 0),
  live boolean generated always as (remaining > 0) stored,  -- lets most draws skip the indexes
  from_allowance boolean not null default false,
  renews boolean not null default false,  -- it is the current grant of an allowance
  priority integer not null default 50,
  category text,
  period_start timestamptz,  -- if it is an allowance's
  primary key (owner, grant_id)
) with (fillfactor = 80);

create index credit_grants_live on weir_private.credit_grants (owner, expires_at) where live;

create index credit_grants_in_line
on weir_private.credit_grants (owner, bucket, priority, expires_at, grant_id) where live;

-- For the sweep, which leaves a renewal to the owner's next write. Only the sweep's query states
-- the second condition, so a query for one owner cannot pick this index and read every owner's
-- grants.
create index credit_grants_due on weir_private.credit_grants (expires_at) where live and not renews;

-- What an entry took from a grant (negative) or gave to it. A repayment at the end of an
-- allowance's period has an id of its own, but no entry.
create table weir_private.credit_draws (
  owner text collate "C" not null,
  entry_id bigint not null,
  grant_id bigint not null,
  covers_debt boolean not null,
  amount bigint not null,
  place integer,  -- among the draws of a spend
  primary key (owner, entry_id, grant_id, covers_debt)
);

alter table weir_private.credit_draws
add constraint draw_changes_the_grant check (amount <> 0) not valid;

create trigger append_only before update or delete or truncate on weir_private.credit_draws
for each statement execute function weir_private.refuse_rewrite();

-- Credit set aside for a later capture. A hold is open until it is settled or `expires_at` passes.
create table weir_private.credit_holds (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null,  -- 0 for work that reserved nothing
  description text,
  metadata jsonb,
  created_at timestamptz not null,
  expires_at timestamptz not null,
  captured bigint,   -- null until the hold is settled; 0 for a release
  settlement jsonb,  -- the answer that a repeat gets
  holder text,       -- who has claimed it, if anyone
  spender text[] collate "C",
  used bigint,       -- what its work was last billed for; null if it was settled by its id
  is_provisional boolean,  -- whether that was only its last report, when it lapsed
  primary key (owner, hold_id)
);

alter table weir_private.credit_holds
add constraint hold_is_not_negative check (amount >= 0) not valid,
add constraint capture_is_not_negative check (captured >= 0) not valid,
add constraint settled_hold_has_answer check ((captured is null) = (settlement is null)) not valid;

create index credit_holds_open
on weir_private.credit_holds (owner, expires_at) where captured is null;

-- Reservations: the part of a grant that a hold has set aside. It outlives the grant's date until
-- the hold ends.
create table weir_private.credit_pins (
  owner text collate "C" not null,
  grant_id bigint not null,
  hold_id bigint not null,
  amount bigint not null,
  held_until timestamptz not null,
  primary key (owner, grant_id, held_until, hold_id)
);

alter table weir_private.credit_pins
add constraint reservation_is_positive check (amount > 0) not valid;

create index credit_pins_by_hold on weir_private.credit_pins (owner, hold_id);
