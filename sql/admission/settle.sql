-- Settling a ticket. The work is done by then, so nothing is refused: an error would undo the
-- charge and keep the slots.

create type weir.settled_admission as (
  ok boolean,
  entry_id bigint,
  charged numeric,
  unpaid numeric,
  balance numeric,
  replayed boolean,
  denials jsonb
);

comment on type weir.settled_admission is
'What was charged, how much more was used than could be taken, and the balance after it, in the
units of the request. `ok` is false if anything is unpaid, and `denials` then says why. `balance` is
null if no credit was held or used.';

-- Charges as much of `used` as can be taken, and gives in `denials` why the rest cannot. A ticket
-- that reserved nothing has no hold to capture, so it pays by a deduction.
create function weir_private.charge_ticket(
  need weir_private.credit_need, hold_id bigint, used bigint, description text, metadata jsonb
) returns weir.credit_result language plpgsql as $$
declare
  v_hold weir_private.credit_holds;
  v_result weir.credit_result;
begin
  if hold_id is null then
    v_hold.owner := need.owner;
    v_hold.bucket := need.bucket;
    v_hold.spender := need.spender;
  else
    v_hold := weir_private.lock_hold(need.owner, hold_id);
    if v_hold.captured is not null then
      perform weir_private.reject_settled(v_hold);
    end if;
  end if;

  v_result := weir_private.capture_payable(v_hold, used, null, description, metadata);
  v_result.denials := weir_private.denials_for(need, nullif(v_result.denials, '[]'));
  return v_result;
end
$$;

-- The true cost of each of the ticket's rates, in their order. Raises if `costs` names another key.
-- A correction may pass the limit, so it has a bound of its own, lest a window overflow.
create function weir_private.true_costs(hits jsonb, costs jsonb) returns bigint[]
language plpgsql as $$
declare
  v_keys text[];
begin
  if costs <> 'null' then
    v_keys := array(select hit ->> 'key' from jsonb_array_elements(hits) hit);
    costs := weir_private.valid_item(costs, v_keys);
  elsif hits = '[]' then
    return array[]::bigint[];
  end if;
  return array(
    select weir_private.valid_number(
      'cost', coalesce(weir_private.whole_number(costs, h.key), h.cost), 0,
      greatest(h.cost, 1000000000000000))
    from jsonb_to_recordset(hits) h (key text, cost bigint));
end
$$;

-- Corrects each rate that a ticket spent from to its true cost.
create function weir_private.correct_rates(hits jsonb, costs bigint[]) returns void
language plpgsql as $$
declare
  v_hit jsonb;
  v_rate weir_private.rate_limit;
begin
  for i in 1 .. cardinality(costs) loop
    v_hit := hits -> (i - 1);
    v_rate.cost := (v_hit ->> 'cost')::bigint;
    continue when costs[i] = v_rate.cost;
    v_rate.key := v_hit ->> 'key';
    v_rate.per := (v_hit ->> 'per')::interval;
    perform weir_private.correct_hits(
      v_rate, costs[i] - v_rate.cost, (v_hit ->> 'ends_at')::timestamptz,
      (v_hit ->> 'generation')::uuid);
  end loop;
end
$$;

create function weir.settle_admission(
  ticket text, credits numeric default null, costs jsonb default null,
  description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_ticket weir_private.tickets := weir_private.lock_ticket(ticket);
  v_need weir_private.credit_need := weir_private.credit_need_in(v_ticket.request, locking => true);
  v_unit numeric := coalesce(v_need.unit, 1);
  v_used bigint := coalesce(v_need.amount, 0);
  v_costs bigint[] := weir_private.true_costs(v_ticket.hits, costs);
  v_settled_as jsonb;
  v_charge weir.credit_result;
  v_result weir.settled_admission;
begin
  perform weir_private.valid_notes(description, metadata, null);
  if credits is not null then
    v_used := weir_private.ledger_amount('credits', credits::text, v_need.unit);
  end if;
  if v_used > 0 and v_need.owner is null then
    perform weir_private.bad_argument(
      'ticket_has_no_credits', 'this ticket was admitted without credits, so it cannot charge any');
  end if;

  v_settled_as := jsonb_build_object('credits', v_used * v_unit, 'costs', v_costs);
  if v_ticket.settled_as = v_settled_as then
    v_result := jsonb_populate_record(v_result, v_ticket.settlement);
    v_result.replayed := true;
    return next v_result;
    return;
  elsif v_ticket.settled_as is not null then
    perform weir_private.reject_settled_ticket(v_ticket);
  end if;

  if v_ticket.hold_id is not null or v_used > 0 then
    v_charge := weir_private.charge_ticket(
      v_need, v_ticket.hold_id, v_used, coalesce(description, v_ticket.description),
      coalesce(metadata, v_ticket.metadata));
  end if;
  perform weir_private.correct_rates(v_ticket.hits, v_costs);
  if v_ticket.slots <> '[]' then
    perform weir.release_lease(s.key, s.token)
    from jsonb_to_recordset(v_ticket.slots) s (key text, token bigint);
  end if;

  v_result.entry_id := v_charge.entry_id;
  v_result.charged := coalesce(-v_charge.requested, 0) * v_unit;
  v_result.unpaid := v_used * v_unit - v_result.charged;
  v_result.balance := v_charge.balance * v_unit;
  v_result.ok := v_result.unpaid = 0;
  v_result.replayed := false;
  v_result.denials := coalesce(v_charge.denials, '[]');
  update weir_private.tickets t
  set settled_as = v_settled_as, settlement = to_jsonb(v_result), description = null,
      metadata = null
  where t.ticket_id = v_ticket.ticket_id;
  return next v_result;
end
$$;

comment on function weir.settle_admission is
'Charges `credits`, corrects each rate to its cost in `costs`, an object by key, and frees the
slots. What is left out stays as reserved. Of an overrun it takes what the guard and the budgets
allow, and returns the rest as `unpaid`. The same settlement again is a replay, and any other raises
ticket_settled.';
