-- Marks on balances and budgets. Whoever writes these rows holds the owner's lock.

create table weir_private.credit_watches (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  below bigint not null,
  job text collate "C" not null,
  is_below boolean not null,  -- when the watch last looked
  due_at timestamptz,         -- of a repeat, or a renewal that may lower the balance
  repeat_every interval,
  fired_at timestamptz,
  constraint credit_watches_pkey primary key (owner, bucket, below, job)
);

create index credit_watches_due on weir_private.credit_watches (due_at) where due_at is not null;

-- The first five columns are the budget's key.
create table weir_private.budget_watches (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  path text collate "C" not null,
  every interval not null,
  months integer not null,
  share numeric not null,
  job text collate "C" not null,
  reached_until timestamptz,  -- the end of the period that reached the share; null while under it
  constraint budget_watches_pkey primary key (owner, bucket, path, every, months, share, job)
);
