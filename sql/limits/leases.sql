create type weir.lease_result as (
  ok boolean,
  token bigint,
  expires_at timestamptz,
  retry_at timestamptz,
  seconds_left double precision
);

comment on type weir.lease_result is
'`token` rises for ever, so it can fence. `retry_at` is when a slot lapses if nobody renews it.
`seconds_left` is the time until `expires_at`, by the server''s clock.';

-- An instant as microseconds since 1970.
create function weir_private.microseconds(instant timestamptz) returns bigint
language sql stable
return (extract(epoch from instant) * 1000000)::bigint;

-- How many slots are free, and if none is, when one will be.
create function weir_private.lease_room(key text, slots bigint, at timestamptz)
returns table (room bigint, retry_at timestamptz) language sql stable as $$
  select greatest(slots - count(*), 0), (array_agg(h.expires_at order by h.expires_at desc))[slots]
  from weir_private.lease_holders h
  where h.key = lease_room.key and h.expires_at > at
$$;

-- A null number of slots is 1.
create function weir_private.valid_slots(slots bigint) returns bigint
language sql immutable
return weir_private.valid_number('slots', coalesce(slots, 1), 1, 10000);

-- Locks a key's row, which it creates if need be, and returns the next token.
create function weir_private.lock_lease_key(key text, ttl interval) returns bigint
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_token bigint;
begin
  -- A counter would start again once the sweep has removed this row, so tokens follow the clock.
  insert into weir_private.lease_keys as k (key, last_token, sweep_at)
  values (key, weir_private.microseconds(v_now), weir_private.add_utc(v_now, ttl))
  on conflict on constraint lease_keys_pkey do update
    set last_token = greatest(k.last_token + 1, excluded.last_token)
  returning k.last_token into v_token;
  return v_token;
end
$$;

-- Null if a key that the caller has locked has a free slot, and otherwise when it will have one.
create function weir_private.lease_full_until(key text, slots bigint, at timestamptz)
returns timestamptz language plpgsql as $$
begin
  perform from weir_private.lease_holders h
  where h.key = lease_full_until.key offset slots - 1 limit 1;
  if not found then
    return null;
  end if;
  -- A holder that looks lapsed may have an uncommitted renewal. Deleting its row waits for that
  -- renewal, where merely ignoring the row would give its slot away.
  delete from weir_private.lease_holders h
  where h.key = lease_full_until.key and h.expires_at <= at;
  return (select r.retry_at from weir_private.lease_room(key, slots, at) r);
end
$$;

-- Fills a slot that lease_full_until has found free. Without `belongs_to` it is the installing
-- role's, as are the slots of a ticket.
create function weir_private.add_lease_holder(
  key text, slots bigint, token bigint, at timestamptz, expires_at timestamptz,
  belongs_to text default null
) returns void language plpgsql as $$
begin
  belongs_to := coalesce(belongs_to, current_user);
  insert into weir_private.lease_holders (
    key, token, acquired_at, expires_at, belongs_to, max_holders)
  values (key, token, at, expires_at, belongs_to, slots);
end
$$;

-- A refusal as a denial: `code`, `message`, the key and when a slot lapses.
create function weir_private.lease_denial(key text, retry_at timestamptz) returns jsonb
language sql stable
return jsonb_build_object(
  'code', 'lease_held',
  'message', format(
    'lease %s is held until %s', weir_private.quoted(key), weir_private.utc_text(retry_at)),
  'key', key,
  'retry_at', weir_private.utc_text(retry_at));

-- Takes a slot if one is free. A refusal is raised if `raising`, and is otherwise the result. Locks
-- the key's row either way.
create function weir_private.take_lease(
  key text, ttl interval, slots integer, caller name, raising boolean
) returns weir.lease_result
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_slots bigint := weir_private.valid_slots(slots);
  v_token bigint := weir_private.lock_lease_key(v_key, v_ttl);
  v_now timestamptz := weir_private.now();
  v_result weir.lease_result;
begin
  v_result.retry_at := weir_private.lease_full_until(v_key, v_slots, v_now);
  v_result.ok := v_result.retry_at is null;
  if v_result.ok then
    v_result.token := v_token;
    v_result.expires_at := weir_private.add_utc(v_now, v_ttl);
    v_result.seconds_left := date_part('epoch', v_result.expires_at - v_now);
    perform weir_private.add_lease_holder(
      v_key, v_slots, v_token, v_now, v_result.expires_at, weir_private.level_holder(caller));
  elsif raising then
    perform weir_private.refuse('WR005', weir_private.lease_denial(v_key, v_result.retry_at));
  end if;
  return v_result;
end
$$;

-- Both forms of weir.acquire_lease, with the role that called them.
create function weir_caller.acquire_lease(key text, ttl interval, slots integer, raising boolean)
returns weir.lease_result language sql
return weir_private.take_lease(key, ttl, slots, current_user, raising);

create function weir.try_acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result language plpgsql rows 1 as $$
begin
  return next weir_caller.acquire_lease(key, ttl, slots, raising => false);
end
$$;

comment on function weir.try_acquire_lease is
'Like weir.acquire_lease, but returns a refusal as a row with `ok` false.';

create function weir.acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result language plpgsql rows 1 as $$
begin
  return next weir_caller.acquire_lease(key, ttl, slots, raising => true);
end
$$;

comment on function weir.acquire_lease is
'Takes one of a key''s slots for `ttl`. Raises WR005 if all are held.';

-- Locks a holder's row, and returns whether it has not lapsed and is the caller's to change.
create function weir_private.lock_own_lease(key text, token bigint, caller name) returns boolean
language plpgsql as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_holder weir_private.lease_holders;
begin
  select * into v_holder from weir_private.lease_holders h
  where h.key = v_key and h.token = v_token for update;
  return found and v_holder.expires_at > weir_private.now()
    and weir_private.may_handle(caller, v_holder.belongs_to);
end
$$;

create function weir_private.renew_lease(key text, token bigint, ttl interval, caller name)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_expires_at timestamptz;
begin
  if not weir_private.lock_own_lease(key, token, caller) then
    return false;
  end if;
  v_expires_at := weir_private.add_utc(weir_private.now(), v_ttl);
  update weir_private.lease_holders h set expires_at = v_expires_at
  where h.key = renew_lease.key and h.token = renew_lease.token;
  return true;
end
$$;

-- weir.renew_lease, with the role that called it.
create function weir_caller.renew_lease(key text, token bigint, ttl interval)
returns boolean language sql
return weir_private.renew_lease(key collate "C", token, ttl, current_user);

create function weir.renew_lease(key text, token bigint, ttl interval) returns boolean
language plpgsql as $$
begin
  return weir_caller.renew_lease(key, token, ttl);
end
$$;

comment on function weir.renew_lease is
'Makes a lease last `ttl` from now. Returns false if it has lapsed or been released, or if it is
another role''s and the caller lacks the manage level.';

create function weir_private.remove_lease_holder(key text, token bigint) returns boolean
language plpgsql as $$
begin
  delete from weir_private.lease_holders h
  where h.key = remove_lease_holder.key and h.token = remove_lease_holder.token;
  return found;
end
$$;

create function weir_private.release_lease(key text, token bigint, caller name) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  if not weir_private.lock_own_lease(key, token, caller) then
    return false;
  end if;
  return weir_private.remove_lease_holder(key, token);
end
$$;

-- weir.release_lease, with the role that called it.
create function weir_caller.release_lease(key text, token bigint) returns boolean language sql
return weir_private.release_lease(key collate "C", token, current_user);

create function weir.release_lease(key text, token bigint) returns boolean
language plpgsql as $$
begin
  return weir_caller.release_lease(key, token);
end
$$;

comment on function weir.release_lease is
'Frees a slot. Returns false if the lease had lapsed or been released, or if it is another role''s
and the caller lacks the manage level.';

create function weir.break_lease(key text) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_ends timestamptz[];
begin
  with broken as (
    delete from weir_private.lease_holders h where h.key = v_key returning h.expires_at)
  select array_agg(expires_at) into v_ends from broken;
  return (select count(*) from unnest(v_ends) ends_at where ends_at > weir_private.now());
end
$$;

comment on function weir.break_lease is
'Takes a key from all its holders, and returns how many there were. Each learns of it when it next
renews, so the work may overlap until then.';

create view weir.leases as
select
  key, case when (select weir_private.can_manage(current_user)) then token end as token,
  acquired_at, expires_at, max_holders as slots
from weir_private.lease_holders
where expires_at > (select weir_private.now());

comment on view weir.leases is
'The leases that are held now. `token` is null below the manage level.';
