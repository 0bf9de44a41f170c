-- What pgweir keeps about subjects. Whoever writes a subject's rows here holds the lock on its row
-- in the user's table.

create table weir_private.records (
  version bigint not null,
  entered_at timestamptz not null,
  first_history_id bigint not null,  -- history before this belongs to an earlier row with the key
  head_id bigint,                    -- the last move that has not been rolled back
  moved_in xid8,                     -- the transaction that last moved or adopted it
  frozen_until timestamptz,          -- infinity until it is lifted
  expires_at timestamptz,            -- infinity if it was removed for this stay
  warned_until timestamptz,          -- when the last warning that fired was due
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  state text collate "C" not null,
  counters jsonb not null,           -- the tallies: {transition: [occurrences, time of the last]}
  frozen_reason text,
  permit tid,                        -- permits.sql explains this column and the next.
  earlier_permits text[] collate "C",
  expiry_is_set boolean,             -- by hand, for this stay; null in a record from format 1
  has_stay_schedules boolean,        -- whether any schedule may end with this stay
  children_in xid8,                  -- the transaction that last locked it for a child
  constraint records_pkey primary key (lifecycle, subject)
) with (fillfactor = 80);

-- weir.subjects is no security barrier, so the planner shows a caller's operator the keys in these
-- statistics. The least that still counts the subjects keeps three keys, and not two hundred.
alter table weir_private.records alter column subject set statistics 1;

create sequence weir_private.history_ids minvalue -9223372036854775808;  -- see core/ids.sql
alter sequence weir_private.history_ids restart with 1;

create table weir_private.history (
  history_id bigint not null default weir_private.next_id('weir_private.history_ids'),
  created_at timestamptz not null,
  version bigint not null,
  system boolean not null default false,
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  kind text not null,
  transition text,
  from_state text,
  to_state text,
  actor text,
  reason text,
  payload jsonb,
  charged_owner text,
  charge_entry_id bigint,
  -- The record as it was before this move, for a rollback.
  prior_head_id bigint,
  prior_entered_at timestamptz,
  prior_expires_at timestamptz,
  prior_warned_until timestamptz,
  prior_counter jsonb,  -- this transition's tally
  prior_expiry_is_set boolean,
  transfers jsonb,  -- a list of from, to, amount, bucket and the sender's entry_id
  primary key (lifecycle, subject, history_id)
);

alter table weir_private.history add constraint charge_has_owner_and_entry
check ((charged_owner is null) = (charge_entry_id is null)) not valid;

create index history_by_age on weir_private.history (created_at);

-- The user's columns around a move. They are not in history, since `after` is known only once the
-- handlers have run, and since no view should show them. A redaction leaves JSON null in both.
create table weir_private.column_images (
  history_id bigint primary key,
  before jsonb not null,  -- stamps and snapshots
  after jsonb not null    -- snapshots
);

-- Idempotency keys. They are not in history either, or pruning would make an old request new.
create table weir_private.transition_requests (
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  idempotency_key text collate "C" not null,
  request jsonb not null,
  result jsonb not null,
  primary key (lifecycle, subject, idempotency_key)
);

create sequence weir_private.schedule_ids minvalue -9223372036854775808;  -- see core/ids.sql
alter sequence weir_private.schedule_ids restart with 1;

create table weir_private.schedules (
  schedule_id bigint primary key default weir_private.next_id('weir_private.schedule_ids'),
  run_at timestamptz not null,
  due_at timestamptz,  -- of the next attempt; infinity while it waits for the subject
  attempts integer not null default 0,
  lifecycle text collate "C" not null,
  subject text collate "C" not null,
  kind text not null,  -- expiry, warning or transition
  status text not null default 'pending',
  transition text,
  actor text,
  reason text,
  last_error text,
  ends_with_stay boolean not null default false,
  ended_by bigint  -- the move that ended its stay; it is kept until it is due, for a rollback
);

alter table weir_private.schedules
add constraint schedule_kind_is_known check (kind in ('expiry', 'warning', 'transition')) not valid,
add constraint schedule_status_is_known
check (status in ('pending', 'waiting', 'running', 'failed')) not valid;

create index schedules_due on weir_private.schedules (lifecycle, due_at) where due_at < 'infinity';
create index schedules_by_subject on weir_private.schedules (lifecycle, subject);
create index schedules_failed on weir_private.schedules (schedule_id) where status = 'failed';

-- One lock row for each quota and scope. Like a credit owner's, it is updated, and it stays.
create table weir_private.quota_locks (
  quota_id bigint not null,
  scope_hash bigint not null,
  version bigint not null,
  batch_in xid8,  -- the last transaction that locked it for a batch
  constraint quota_locks_pkey primary key (quota_id, scope_hash)
) with (fillfactor = 50);
