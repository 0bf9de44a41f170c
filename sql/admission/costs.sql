-- Correcting the rates that a ticket spent from to what its work really cost.

-- The cost of each of the ticket's rates, in their order: as given, or else as last reported, or as
-- reserved. Raises if `costs` names another key. A correction may pass the limit, so it has a bound
-- of its own, lest a window overflow.
create function weir_private.true_costs(ticket weir_private.tickets, costs jsonb) returns bigint[]
language plpgsql as $$
begin
  if costs not in ('null', '{}') then
    costs := weir_private.valid_costs(
      costs, array(select hit ->> 'key' from jsonb_array_elements(ticket.hits) hit));
  elsif ticket.costs is not null or ticket.hits = '[]' then
    return coalesce(ticket.costs, '{}');
  end if;
  return array(
    select weir_private.valid_number(
      'cost', coalesce(
        weir_private.whole_number(costs, h.key),
        weir_private.whole_number(costs, weir_private.planned_name(h.key)), ticket.costs[h.place],
        h.cost),
      0, greatest(h.cost, 1000000000000000))
    from rows from (jsonb_to_recordset(ticket.hits) as (key text, cost bigint))
      with ordinality h (key, cost, place));
end
$$;

-- Corrects each rate whose window can be locked, and leaves the others to the sweep. Returns the
-- ticket with its `hits` as they now stand.
create function weir_private.correct_rates(ticket weir_private.tickets, waits boolean)
returns weir_private.tickets language plpgsql as $$
declare
  v_hit jsonb;
  v_rate weir_private.rate_limit;
begin
  ticket.sweep_at := null;
  for i in 1 .. cardinality(ticket.costs) loop
    v_hit := ticket.hits -> (i - 1);
    v_rate.cost := (v_hit ->> 'cost')::bigint;
    continue when ticket.costs[i] = v_rate.cost;
    v_rate.key := v_hit ->> 'key';
    v_rate.per := (v_hit ->> 'per')::interval;
    if weir_private.take_lock_if_soon('rate', v_rate.key, v_rate.per, waits) then
      perform weir_private.correct_hits(
        v_rate, ticket.costs[i] - v_rate.cost, (v_hit ->> 'ends_at')::timestamptz,
        (v_hit ->> 'generation')::uuid);
      ticket.hits :=
        jsonb_set(ticket.hits, array[(i - 1)::text, 'cost'], to_jsonb(ticket.costs[i]));
    else
      waits := false;
      ticket.sweep_at := weir_private.now() + interval '1 second';
    end if;
  end loop;
  return ticket;
end
$$;

-- Corrects the rates of one ticket that has lapsed or was settled without them. Says whether there
-- was one.
create function weir_private.sweep_costs(at timestamptz) returns boolean
language plpgsql as $$
declare
  v_ticket weir_private.tickets;
begin
  select * into v_ticket from weir_private.tickets t where t.sweep_at <= at
  order by t.sweep_at limit 1 for no key update skip locked;
  if not found then
    return false;
  end if;
  v_ticket := weir_private.correct_rates(v_ticket, waits => false);
  update weir_private.tickets t set hits = v_ticket.hits, sweep_at = v_ticket.sweep_at
  where t.ticket_id = v_ticket.ticket_id;
  return true;
end
$$;
