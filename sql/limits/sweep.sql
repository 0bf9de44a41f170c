-- Each sweep_ function looks at one row whose `sweep_at` has come, unless it is locked. It deletes
-- the row if it has lapsed, and else puts it off until it could lapse. It says whether it did
-- either. Deleting these lock rows is safe for old snapshots: whatever one missed has lapsed too.

create function weir_private.sweep_window(key text, per interval) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_lapses_at timestamptz;
begin
  select b.ends[cardinality(b.ends)] into v_lapses_at from weir_private.rate_buckets b
  where b.key = sweep_window.key and b.per = sweep_window.per and b.sweep_at <= v_now
  for update skip locked;
  if v_lapses_at > v_now then
    update weir_private.rate_buckets b set sweep_at = v_lapses_at
    where b.key = sweep_window.key and b.per = sweep_window.per;
  elsif found then
    delete from weir_private.rate_buckets b
    where b.key = sweep_window.key and b.per = sweep_window.per;
  end if;
  return found;
end
$$;

create function weir_private.sweep_breaker(key text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_lapses_at timestamptz;
begin
  select b.decays_at into v_lapses_at from weir_private.breakers b
  where b.key = sweep_breaker.key and b.sweep_at <= v_now for update skip locked;
  if v_lapses_at > v_now then
    update weir_private.breakers b set sweep_at = v_lapses_at where b.key = sweep_breaker.key;
  elsif found then
    delete from weir_private.breakers b where b.key = sweep_breaker.key;
  end if;
  return found;
end
$$;

-- A key stays while it has holders, and until the time has passed its last token.
create function weir_private.sweep_lease_key(key text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_token bigint;
  v_lapses_at timestamptz;
begin
  select k.last_token into v_token from weir_private.lease_keys k
  where k.key = sweep_lease_key.key and k.sweep_at <= v_now for update skip locked;
  if not found then
    return false;
  end if;
  delete from weir_private.lease_holders h
  where h.key = sweep_lease_key.key and h.expires_at <= v_now;
  select greatest(
    max(h.expires_at),
    v_now + (v_token + 1 - weir_private.microseconds(v_now)) * interval '1 microsecond')
  into v_lapses_at from weir_private.lease_holders h where h.key = sweep_lease_key.key;

  if v_lapses_at > v_now then
    update weir_private.lease_keys k set sweep_at = v_lapses_at where k.key = sweep_lease_key.key;
  else
    delete from weir_private.lease_keys k where k.key = sweep_lease_key.key;
  end if;
  return true;
end
$$;

-- The first 100 windows, lease keys and breakers whose `sweep_at` has come.
create function weir_private.limits_due(at timestamptz)
returns table (kind text, key text, per interval) language sql stable as $$
  (select 'window', b.key, b.per from weir_private.rate_buckets b
   where b.sweep_at <= at order by b.sweep_at limit 100)
  union all
  (select 'lease', k.key, null from weir_private.lease_keys k
   where k.sweep_at <= at order by k.sweep_at limit 100)
  union all
  (select 'breaker', b.key, null from weir_private.breakers b
   where b.sweep_at <= at order by b.sweep_at limit 100)
$$;

-- Sweeps one batch, and says whether there was anything to do.
create function weir_private.sweep_limits(at timestamptz) returns boolean
language sql as $$
  select count(*) > 0 from weir_private.limits_due(at) due
  where case due.kind
    when 'window' then weir_private.sweep_window(due.key collate "C", due.per)
    when 'lease' then weir_private.sweep_lease_key(due.key collate "C")
    else weir_private.sweep_breaker(due.key collate "C")
  end
$$;
