-- Calls that locked as they went could deadlock with another batch. So a batch first takes all its
-- locks, in the order of one admission: tickets, owners, rate windows, lease keys. Or it skips the
-- calls whose locks are not free, and so waits for nobody.

create type weir_private.lock as (
  kind text,  -- ticket, owner, rate or lease
  key text collate "C",
  per interval,  -- of a rate's window
  places integer[]  -- of the calls that need it
);

create function weir_private.new_lock(kind text, key text, per interval, places integer[])
returns weir_private.lock language sql immutable
return row(kind, key, per, places)::weir_private.lock;

-- The id in a ticket; null if it is not the text of one.
create function weir_private.id_of_ticket(ticket text) returns uuid
language sql immutable
return case when ticket collate "C" ~ '^[0-9a-f]{64}$' then left(ticket, 32)::uuid end;

-- Each lock that the calls need, in lock order. What is not valid is left for its call to refuse.
create function weir_private.locks_of(calls jsonb[]) returns weir_private.lock[]
language plpgsql as $$
begin
  return array(
    with needs as materialized (
      select c.place::integer, c.call, t.ticket_id, coalesce(t.request, c.call -> 'request') request
      from unnest(calls) with ordinality c (call, place)
      left join weir_private.tickets t
        on t.ticket_id = weir_private.id_of_ticket(c.call ->> 'ticket')
    ), wanted as (
      select n.place, w.rank, w.kind, w.key collate "C", w.per from needs n, lateral (
        values (1, 'ticket', n.ticket_id::text, null), (2, 'owner', n.call ->> 'to_owner', null),
               (2, 'owner', coalesce(n.call ->> 'owner', n.call ->> 'from_owner',
                                     n.request #>> '{credits,owner}'), null)
        union all
        select 3, 'rate', rate ->> 'key', rate ->> 'per'
        from jsonb_path_query(coalesce(n.request -> 'rates', n.call -> 'limits'), '$[*]') rate
        where n.ticket_id is null or n.call -> 'costs' ? (rate ->> 'key')
        union all
        select 4, 'lease', lease ->> 'key', null
        from jsonb_path_query(n.call -> 'request', '$.leases[*]') lease
      ) w (rank, kind, key, per)
      where weir_private.is_key(w.key) and (w.kind <> 'rate' or w.per is not null)
    )
    select weir_private.new_lock(kind, key, weir.parse_duration(per), array_agg(place))
    from wanted group by rank, kind, key, per order by rank, key, weir.parse_duration(per));
end
$$;

-- Takes the lock, and makes its row if there is none.
create function weir_private.take_lock(wanted weir_private.lock) returns void
language plpgsql as $$
begin
  case wanted.kind
  when 'ticket' then
    perform from weir_private.tickets t where t.ticket_id = wanted.key::uuid for no key update;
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
  when 'owner' then
    perform from weir_private.credit_owners o where o.owner = key for no key update skip locked;
    return found or (select false from weir_private.credit_owners o where o.owner = key);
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

-- Takes the locks that are free, after waiting for those of `wait_for`, a kind and a key. Returns
-- for each call a lock that it could not have, in that form, or null.
create function weir_private.lock_what_is_free(calls jsonb[], wait_for jsonb) returns jsonb[]
language plpgsql as $$
declare
  v_locks weir_private.lock[] := weir_private.locks_of(calls);
  v_lock weir_private.lock;
  v_missing jsonb[] := array_fill(null::jsonb, array[cardinality(calls)]);
  v_short_waits integer := 0;
  v_is_taken boolean;
  v_place integer;
begin
  if wait_for is not null then
    perform weir_private.take_lock(l) from unnest(v_locks) l
    where jsonb_build_array(l.kind, l.key) = wait_for;
    v_short_waits := 2;  -- Else a call with two busy keys might never find both free at once.
  end if;
  foreach v_lock in array v_locks loop
    continue when v_missing[v_lock.places[1]] is not null and cardinality(v_lock.places) = 1;
    if v_lock.kind = 'ticket' then
      perform from weir_private.tickets t
      where t.ticket_id = v_lock.key::uuid for no key update skip locked;
      v_is_taken := found;
    else
      v_is_taken := weir_private.take_free_lock(v_lock.kind, v_lock.key, v_lock.per);
    end if;
    if v_is_taken is null then  -- An insert cannot skip a row that another is inserting too.
      v_is_taken := weir_private.take_lock_soon(v_lock, '2ms');
    elsif not v_is_taken and v_short_waits > 0 then
      v_is_taken := weir_private.take_lock_soon(v_lock, '20ms');
      v_short_waits := v_short_waits - 1;
    end if;
    continue when v_is_taken;
    foreach v_place in array v_lock.places loop
      v_missing[v_place] :=
        coalesce(v_missing[v_place], jsonb_build_array(v_lock.kind, v_lock.key));
    end loop;
  end loop;
  return v_missing;
end
$$;

-- Waits for every lock that the calls may need. An admission's idempotency key names a ticket too.
create function weir_private.lock_for_calls(calls jsonb[]) returns void
language plpgsql as $$
begin
  perform weir_private.lock_keyed_ticket(
    id, call -> 'request',
    case when call ->> 'holder' is not null
      then weir_private.valid_key('holder', call ->> 'holder') end)
  from (
    select call, weir_private.keyed_ticket_id(
      weir_private.needs_in(nullif(call -> 'request', 'null'), locking => true),
      call ->> 'idempotency_key')
    from unnest(calls) with ordinality c (call, place)
    where call ->> 'call' = 'try_admit' and call ->> 'idempotency_key' is not null
    order by 2, place
  ) keyed (call, id);
  perform weir_private.take_lock(l) from unnest(weir_private.locks_of(calls)) l;
end
$$;
