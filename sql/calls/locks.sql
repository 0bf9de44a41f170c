-- Calls that locked as they went could deadlock with another batch. So a batch first takes all its
-- locks, in the order of one admission: tickets, owners, windows, lease keys.

-- Locks the tickets that the calls settle or name by a key. Returns the requests of all the
-- admissions and settlements.
create function weir_private.lock_tickets_of(calls jsonb[]) returns jsonb[]
language plpgsql as $$
declare
  v_step record;
  v_requests jsonb[] := array[]::jsonb[];
begin
  for v_step in
    with admissions as (
      select c.call, c.place, nullif(c.call -> 'request', 'null') as request
      from unnest(calls) with ordinality c (call, place) where c.call ->> 'call' = 'try_admit'
    ), keyed as materialized (
      select d.request, weir_private.needs_in(d.request, locking => true) as needs
      from (select distinct request from admissions where call ->> 'idempotency_key' is not null) d
    )
    select a.call, a.place, a.request, id, replace(id::text, '-', '') collate "C" as ticket
    from admissions a left join keyed k on k.request = a.request
      and a.call ->> 'idempotency_key' is not null,
      lateral (select case when k.request is not null then
        weir_private.keyed_ticket_id(k.needs, a.call ->> 'idempotency_key') end) named (id)
    union all
    select c.call, c.place, null, null, c.call ->> 'ticket'
    from unnest(calls) with ordinality c (call, place) where c.call ->> 'call' = 'settle_admission'
    order by ticket, place
  loop
    if v_step.id is not null then
      perform weir_private.lock_keyed_ticket(
        v_step.id, v_step.request,
        case when v_step.call ->> 'holder' is not null
          then weir_private.valid_key('holder', v_step.call ->> 'holder') end);
    elsif v_step.call ->> 'call' = 'settle_admission' then
      v_step.request := (weir_private.lock_ticket(v_step.ticket)).request;
    end if;
    v_requests := v_requests || v_step.request;
  end loop;
  return v_requests;
end
$$;

-- Takes every lock that the calls may need. A lone owner or lease key is left to its call.
create function weir_private.lock_for_calls(calls jsonb[]) returns void
language plpgsql as $$
declare
  v_admits boolean :=
    exists (select from unnest(calls) c where c ->> 'call' in ('try_admit', 'settle_admission'));
  v_needs weir_private.needs[];
  v_owners text[];
  v_leases text[];
begin
  if v_admits then
    v_needs := array(
      select weir_private.needs_in(d.request, locking => true)
      from (select distinct unnest(weir_private.lock_tickets_of(calls))) d (request));
  end if;
  v_owners := array(
    select o.owner from (
      select (c ->> 'owner') collate "C" from unnest(calls) c
      union select (n.credits).owner from unnest(v_needs) n) o (owner)
    where weir_private.is_key(o.owner) order by o.owner);
  if v_admits or cardinality(v_owners) > 1 then
    perform weir_private.lock_owner(owner, ids => 0) from unnest(v_owners) owner;
  end if;
  if v_admits then
    perform weir_private.lock_windows(array(
      select distinct on (r.key, r.per) r from unnest(v_needs) n, unnest(n.rates) r
      order by r.key, r.per), skip_locked => false);
    v_leases := array(select distinct l.key from unnest(v_needs) n, unnest(n.leases) l order by 1);
    perform weir_private.lock_lease_key(key, interval '15 minutes')
    from unnest(v_leases) key where cardinality(v_leases) > 1;
  end if;
end
$$;
