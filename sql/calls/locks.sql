-- Calls that locked as they went could deadlock with another batch. So a batch first takes all its
-- locks, in the order of one admission: tickets, owners, rate windows, lease keys. Or it skips the
-- calls whose locks are not free, and so waits for nobody.

-- Each lock that the calls need, in lock order. What is not valid is left for its call to refuse.
create function weir_private.locks_of(calls jsonb[]) returns weir_private.lock[]
language plpgsql as $$
begin
  return array(
    with needs as materialized (
      -- A report waits for nothing but its ticket.
      select c.place::integer, c.call, t.ticket_id, t.owner, t.hits,
             c.call ->> 'call' in ('report_usage', 'report_hold', 'abandon_admission') as is_report
      from unnest(calls) with ordinality c (call, place)
      left join lateral (
        select * from weir_private.read_ticket(
          weir_private.id_of_ticket(c.call ->> 'ticket') collate "C")
        where c.call ? 'ticket' offset 0) t on true
    ), wanted as (
      select n.place, w.rank, w.kind, w.key collate "C", w.per from needs n, lateral (
        values (1, 'ticket', n.ticket_id, null), (2, 'owner', n.call ->> 'to_owner', null),
               (2, 'owner', coalesce(n.call ->> 'owner', n.call ->> 'from_owner',
                                     n.call #>> '{request,credits,owner}', n.owner), null)
        union all
        select 3, 'rate', rate ->> 'key', rate ->> 'per'
        from jsonb_path_query(
          coalesce(n.hits, n.call #> '{request,rates}', n.call -> 'limits'), '$[*]') rate
        where n.ticket_id is null or n.call -> 'costs' ? (rate ->> 'key')
        union all
        select 4, 'lease', lease ->> 'key', null
        from jsonb_path_query(n.call -> 'request', '$.leases[*]') lease
      ) w (rank, kind, key, per)
      where weir_private.is_key(w.key) and (w.kind <> 'rate' or w.per is not null)
        and (w.kind = 'ticket' or not n.is_report)
    )
    select weir_private.new_lock(kind, key, per, places) from (
      select rank, kind, key, case when per is not null then weir.parse_duration(per) end as per,
             array_agg(place) as places
      from wanted group by rank, kind, key, wanted.per offset 0) locks
    order by rank, key, per);
end
$$;

-- Takes, in one statement, the locks whose rows exist and are free. Returns the others.
create function weir_private.locks_not_free(locks weir_private.lock[]) returns weir_private.lock[]
language plpgsql as $$
begin
  return array(select l from unnest(locks) l where case l.kind
    when 'ticket' then (select true from weir_private.ticket t
                        where t.ticket_id = l.key for no key update skip locked)
    when 'owner' then (select true from weir_private.credit_owners o
                       where o.owner = l.key for no key update skip locked)
    when 'rate' then (select true from weir_private.rate_buckets b
                      where b.key = l.key and b.per = l.per for no key update skip locked)
    when 'lease' then (select true from weir_private.lease_keys k
                       where k.key = l.key for no key update skip locked)
  end is null);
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
  foreach v_lock in array weir_private.locks_not_free(v_locks) loop
    continue when v_missing[v_lock.places[1]] is not null and cardinality(v_lock.places) = 1;
    v_is_taken := weir_private.take_free_lock(v_lock.kind, v_lock.key, v_lock.per);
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
  perform weir_private.lock_ticket_of_key(id collate "C") from (
    select weir_private.id_of_key(
      weir_private.needs_in(nullif(call -> 'request', 'null'), locking => true),
      call ->> 'idempotency_key')
    from unnest(calls) call
    where call ->> 'call' = 'try_admit' and call ->> 'idempotency_key' is not null order by 1
  ) keyed (id);
  perform weir_private.take_lock(l) from unnest(weir_private.locks_of(calls)) l;
end
$$;
