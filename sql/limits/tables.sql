-- `sweep_at` is when the sweep should next look at a row. Only the sweep moves it, so the updates
-- on the hot paths touch no indexed column.

-- One row is a window: a key and a `per`, with its recent hits in slices, oldest first. hits[i] of
-- them stop counting at ends[i]. `generation` changes whenever the hits are forgotten, so that a
-- correction of an earlier cost cannot give back hits that others have spent since.
create table weir_private.rate_buckets (
  key text collate "C" not null,
  per interval not null,
  sweep_at timestamptz not null,
  hits bigint[] not null,
  ends timestamptz[] not null,
  generation uuid,
  max_hits bigint,          -- that of its last hit, for operators
  was_nearly_full boolean,  -- set once, so that its index costs the hot paths nothing
  constraint rate_buckets_pkey primary key (key, per)
) with (fillfactor = 50);

alter table weir_private.rate_buckets
add constraint each_slice_has_an_end check (cardinality(hits) = cardinality(ends)) not valid;

create index rate_buckets_due on weir_private.rate_buckets (sweep_at);

create index rate_buckets_nearly_full on weir_private.rate_buckets (key) where was_nearly_full;

-- The lock row of a lease key. Holders have rows of their own, so renewing never waits for it.
create table weir_private.lease_keys (
  key text collate "C" constraint lease_keys_pkey primary key,
  last_token bigint not null,
  sweep_at timestamptz not null
) with (fillfactor = 50);

create index lease_keys_due on weir_private.lease_keys (sweep_at);

create table weir_private.lease_holders (
  key text collate "C" not null,
  token bigint not null,
  acquired_at timestamptz not null,
  expires_at timestamptz not null,
  belongs_to text,  -- a role, since a token follows the clock and so is no secret
  max_holders bigint,  -- how many its caller allowed, for operators
  primary key (key, token)
) with (fillfactor = 50);

create table weir_private.breakers (
  key text collate "C" constraint breakers_pkey primary key,
  failures bigint not null,
  decays_at timestamptz not null,
  sweep_at timestamptz not null,
  max_failures bigint  -- that of its last failure, for operators
) with (fillfactor = 50);

alter table weir_private.breakers
add constraint failures_are_not_negative check (failures >= 0) not valid;

create index breakers_due on weir_private.breakers (sweep_at);
