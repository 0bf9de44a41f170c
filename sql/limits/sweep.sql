-- Each function looks at one batch of rows whose `sweep_at` has come, deletes the lapsed ones, puts
-- the rest off until they could lapse, and returns how many it saw. Deleting these lock rows is
-- safe for old snapshots: whatever such a snapshot missed has lapsed too.

create function weir_private.sweep_rate_buckets(at timestamptz) returns bigint
language sql as $$
  with due as (
    select key, per, coalesce(ends[cardinality(ends)], at) as lapses_at
    from weir_private.rate_buckets where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked
  ), lapsed as (
    delete from weir_private.rate_buckets b using due
    where (b.key, b.per) = (due.key, due.per) and due.lapses_at <= at
  ), live as (
    update weir_private.rate_buckets b set sweep_at = due.lapses_at from due
    where (b.key, b.per) = (due.key, due.per) and due.lapses_at > at
  )
  select count(*) from due
$$;

create function weir_private.sweep_breakers(at timestamptz) returns bigint
language sql as $$
  with due as (
    select key, decays_at from weir_private.breakers where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked
  ), lapsed as (
    delete from weir_private.breakers b using due where b.key = due.key and due.decays_at <= at
  ), live as (
    update weir_private.breakers b set sweep_at = due.decays_at from due
    where b.key = due.key and due.decays_at > at
  )
  select count(*) from due
$$;

create function weir_private.sweep_leases(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_keys text[] collate "C" := array(
    select key from weir_private.lease_keys where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked);
begin
  delete from weir_private.lease_holders where key = any (v_keys) and expires_at <= at;

  -- A key stays while it has holders, and until the time has passed its last token.
  update weir_private.lease_keys k
  set sweep_at = greatest(
    (select max(h.expires_at) from weir_private.lease_holders h where h.key = k.key),
    at + (k.last_token + 1 - weir_private.microseconds(at)) * interval '1 microsecond')
  where k.key = any (v_keys);
  delete from weir_private.lease_keys where key = any (v_keys) and sweep_at <= at;
  return cardinality(v_keys);
end
$$;
