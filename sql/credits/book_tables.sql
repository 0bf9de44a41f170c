-- What the books need besides the ledger.

-- One row: the instant before which no report changes.
create table weir_private.credit_books (
  closed_until timestamptz constraint credit_books_pkey primary key
);

insert into weir_private.credit_books (closed_until) values ('-infinity');

-- How far each closing has got, so that one that was interrupted goes on from there.
create table weir_private.closings (
  until timestamptz constraint closings_pkey primary key,
  closed_by text not null,
  after_owner text collate "C",
  finished_at timestamptz
);

-- The entries that have a `counts_at`, by the instant under which usage reports show them.
create table weir_private.late_entries (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  reported_at timestamptz not null,
  entry_id bigint not null,
  constraint late_entries_pkey primary key (owner, bucket, reported_at, entry_id)
);

-- Credit that was there from `since` to `until` and expired unused. It pays for work of that time
-- which is billed late. A row with a calendar stands for idle periods, which each lost `amount`.
create table weir_private.unused_credit (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  until timestamptz not null,
  grant_id bigint not null,
  since timestamptz not null,
  amount bigint not null constraint unused_is_not_negative check (amount >= 0),
  anchor timestamptz,
  every interval,
  time_zone text,
  constraint unused_credit_pkey primary key (owner, bucket, until, grant_id, since)
);

-- What a late spend has taken of that, and not had refunded.
create table weir_private.revived_credit (
  owner text collate "C" not null,
  entry_id bigint not null,
  until timestamptz not null,
  grant_id bigint not null,
  since timestamptz not null,
  amount bigint not null constraint revived_is_not_negative check (amount >= 0),
  constraint revived_credit_pkey primary key (owner, entry_id, until, grant_id, since)
);

-- Additions with a `starts_at`. The entry that one becomes refers to its `addition_id`.
create table weir_private.scheduled_credits (
  owner text collate "C" not null,
  addition_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null constraint scheduled_is_not_negative check (amount >= 0),
  is_waiting boolean not null,
  created_at timestamptz not null,
  starts_at timestamptz not null,
  expires_at timestamptz,
  priority integer not null,
  category text,
  description text,
  metadata jsonb,
  constraint scheduled_credits_pkey primary key (owner, addition_id)
);

create index scheduled_credits_due on weir_private.scheduled_credits (starts_at) where is_waiting;

create table weir_private.allowance_watches (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  share numeric not null,
  job text collate "C" not null,
  reached_until timestamptz,  -- as in budget_watches
  constraint allowance_watches_pkey primary key (owner, bucket, share, job)
);
