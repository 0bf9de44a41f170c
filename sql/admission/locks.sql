-- Taking a lock of any kind that an admission needs, with or without waiting for it.

create type weir_private.lock as (
  kind text,  -- ticket, owner, rate or lease
  key text collate "C",
  per interval,  -- of a rate's window
  places integer[]  -- of the calls that need it
);

create function weir_private.new_lock(kind text, key text, per interval, places integer[])
returns weir_private.lock language sql immutable
return row(kind, key, per, places)::weir_private.lock;

-- Takes the lock, and makes its row if there is none.
create function weir_private.take_lock(wanted weir_private.lock) returns void
language plpgsql as $$
begin
  case wanted.kind
  when 'ticket' then
    perform weir_private.lock_ticket_row(wanted.key);
  when 'owner' then
    perform weir_private.lock_owner(wanted.key, ids => 0);
  when 'rate' then
    perform weir_private.lock_windows(
      array[weir_private.valid_rate_limit(wanted.key, 0, wanted.per, 1)], skip_locked => false);
  when 'lease' then
    perform weir_private.lock_lease_key(wanted.key, interval '15 minutes');
  end case;
end
$$;

-- Takes the lock if its row exists and is free. Returns whether it did, or null if there is no row.
create function weir_private.take_free_lock(kind text, key text, per interval) returns boolean
language plpgsql as $$
#variable_conflict use_variable
begin
  case kind
  when 'ticket' then
    return (weir_private.lock_ticket_if_free(key)).ticket_id is not null;
  when 'owner' then
    return weir_private.lock_owner_if_free(key);
  when 'rate' then
    perform from weir_private.rate_buckets b
    where b.key = key and b.per = per for no key update skip locked;
    return found
      or (select false from weir_private.rate_buckets b where b.key = key and b.per = per);
  when 'lease' then
    perform from weir_private.lease_keys k where k.key = key for no key update skip locked;
    return found or (select false from weir_private.lease_keys k where k.key = key);
  end case;
end
$$;

-- Takes the lock unless that means a wait of more than `patience`, and returns whether it did.
create function weir_private.take_lock_soon(wanted weir_private.lock, patience text)
returns boolean language plpgsql set lock_timeout = 0 as $$
begin
  perform set_config('lock_timeout', patience, true);
  perform weir_private.take_lock(wanted);
  return true;
exception when lock_not_available then
  return false;
end
$$;

-- Takes a lock for a settlement, and returns whether it did. With `waits`, it allows a second.
create function weir_private.take_lock_if_soon(kind text, key text, per interval, waits boolean)
returns boolean language plpgsql as $$
declare
  v_is_taken boolean := weir_private.take_free_lock(kind, key, per);
begin
  if v_is_taken or not v_is_taken and not waits then
    return v_is_taken;
  end if;
  return weir_private.take_lock_soon(
    weir_private.new_lock(kind, key, per, null), case when waits then '1s' else '2ms' end);
end
$$;
