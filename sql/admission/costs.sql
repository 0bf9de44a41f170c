-- Correcting the rates that a ticket spent from to what its work really cost.

-- The cost of each of the ticket's rates, in their order: as given, or else as last reported, or as
-- reserved. Raises if `costs` names another key. A correction may pass the limit, so it has a bound
-- of its own, lest a window overflow.
create function weir_private.true_costs(ticket weir_private.ticket, costs jsonb) returns bigint[]
language plpgsql as $$
declare
  v_keys text[] := array[]::text[];
  v_reserved bigint;
  v_cost bigint;
  v_costs bigint[] := array[]::bigint[];
begin
  for i in 1 .. jsonb_array_length(ticket.hits) loop
    v_keys[i] := ticket.hits -> (i - 1) ->> 'key';
  end loop;
  if costs <> 'null' then
    costs := weir_private.valid_costs(costs, v_keys);
  end if;
  for i in 1 .. cardinality(v_keys) loop
    v_reserved := (ticket.hits -> (i - 1) -> 'cost')::bigint;
    v_cost := weir_private.whole_number(costs, case when costs ->> v_keys[i] is null
      then weir_private.planned_name(v_keys[i]) else v_keys[i] end);
    v_cost := coalesce(v_cost, ticket.costs[i], v_reserved);
    v_costs[i] :=
      weir_private.valid_number('cost', v_cost, 0, greatest(v_reserved, 1000000000000000));
  end loop;
  return v_costs;
end
$$;

-- Corrects each rate whose window can be locked, and leaves the others to the sweep. Returns the
-- ticket with its `hits` as they now stand.
create function weir_private.correct_rates(ticket weir_private.ticket, waits boolean)
returns weir_private.ticket language plpgsql as $$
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
  v_id text collate "C";
  v_ticket weir_private.ticket;
begin
  foreach v_id in array array(
    select t.ticket_id from weir_private.ticket t where t.sweep_at <= at
    order by t.sweep_at limit 100
  ) loop
    v_ticket := weir_private.lock_ticket_if_free(v_id);
    if v_ticket.sweep_at <= at then
      perform weir_private.save_ticket(weir_private.correct_rates(v_ticket, waits => false));
      return true;
    end if;
  end loop;
  return false;
end
$$;
