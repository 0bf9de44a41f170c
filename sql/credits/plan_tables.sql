-- A bucket's allowance: its terms, and the period that it was last brought up to.
create table weir_private.credit_allowances (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  amount bigint not null,         -- of each period from the next on
  every interval not null,
  anchor timestamptz not null,
  time_zone text not null,
  rollover_max bigint not null,
  cancelled boolean not null,     -- the row stays, so that a new allowance knows what was used
  period_start timestamptz not null,
  period_end timestamptz not null,
  period_amount bigint not null,
  rollover bigint not null,       -- what rolled over into this period
  granted bigint not null,        -- put into this period's grant; what it lacks of that is used
  used_earlier bigint not null default 0,  -- corrects that after a change of calendar
  grant_id bigint,                -- null while nothing is granted
  overage_max bigint not null,
  period_rollover_max bigint not null,
  period_overage_max bigint not null,
  overage bigint not null,        -- derived: the sum of the period's overage entries
  counts_after bigint not null,   -- entries up to this id belong to no later period
  reset_anchor timestamptz,       -- the latest of its resets
  from_plan boolean not null,
  rolls_after bigint,             -- what holds kept of grants up to this one does not roll over
  constraint credit_allowances_pkey primary key (owner, bucket),
  constraint allowance_is_not_negative check (least(amount, rollover_max, rollover, granted) >= 0)
) with (fillfactor = 80);

-- `used` is derived: it is what the ledger shows as spent in the period that ends at `period_end`.
create table weir_private.credit_budgets (
  max bigint not null,
  used bigint not null,
  period_end timestamptz not null,
  anchor timestamptz not null,
  every interval not null,
  months integer not null,        -- in `every`; as intervals, a month and 30 days are equal
  owner text collate "C" not null,
  bucket text collate "C" not null,
  path text collate "C" not null, -- the spender as a short key
  spender text[] collate "C" not null,
  time_zone text not null,
  from_plan boolean not null,
  constraint credit_budgets_pkey primary key (owner, bucket, path, every, months)
) with (fillfactor = 70);
