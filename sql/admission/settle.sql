-- Reporting and settling a ticket. The work is done by then, so nothing is refused, and nothing
-- waits long: what cannot be written now is stored, and the database finishes it.

create type weir.settled_admission as (
  ok boolean,
  entry_id bigint,
  charged numeric,
  unpaid numeric,
  balance numeric,
  replayed boolean,
  denials jsonb,
  pending boolean
);

comment on type weir.settled_admission is
'What was charged, how much more was used than could be taken, and the balance after it, in the
units of the request. `ok` is false if anything is unpaid, and `denials` then says why. `pending`
means that the usage is stored, and will be charged later; the amounts are then 0. `balance` is null
if it is pending, or the request named no credits.';

-- A bill in the caller's units. A null one is `pending`, or else stands for no credits.
create function weir_private.settlement_of(
  bill weir.finished_hold, owner text, unit numeric, pending boolean
) returns weir.settled_admission language plpgsql stable as $$
declare
  v_unit numeric := coalesce(unit, 1);
  v_result weir.settled_admission;
begin
  v_result.ok := bill.ok is not false;
  v_result.entry_id := bill.entry_id;
  v_result.charged := coalesce(-bill.requested, 0) * v_unit;
  v_result.unpaid := coalesce(bill.unpaid, 0) * v_unit;
  v_result.balance := bill.balance * v_unit;
  v_result.replayed := false;
  v_result.denials := weir_private.denials_for(owner, unit, nullif(bill.denials, '[]'));
  v_result.pending := pending;
  return v_result;
end
$$;

-- Usage in the ledger's units. This alone is rounded, and upwards.
create function weir_private.usage_in_ledger_units(credits numeric, unit numeric) returns bigint
language plpgsql as $$
declare
  v_units numeric := credits * div(1, coalesce(unit, 1));
begin
  if v_units between 0 and 9223372036854775807 then
    return ceil(v_units)::bigint;
  end if;
  return weir_private.ledger_amount('credits', credits::text, unit);  -- says what is wrong
end
$$;

-- The ticket with these figures in place of its last ones. A final report fills in from what was
-- reserved.
create function weir_private.with_usage(
  ticket weir_private.ticket, credits numeric, costs jsonb, is_final boolean
) returns weir_private.ticket language plpgsql as $$
begin
  if credits is not null then
    ticket.used := weir_private.usage_in_ledger_units(credits, ticket.unit);
  elsif is_final then
    ticket.used := coalesce(ticket.used, ticket.reserved, 0);
  end if;
  if ticket.used > 0 and ticket.owner is null then
    perform weir_private.bad_argument(
      'ticket_has_no_credits', 'this ticket was admitted without credits, so it cannot charge any');
  end if;
  ticket.costs := weir_private.true_costs(ticket, costs);
  return ticket;
end
$$;

create function weir_private.report_of(
  ticket weir_private.ticket, is_final boolean, description text, metadata jsonb
) returns weir_private.usage_reports language sql immutable
return weir_private.new_report(
  (ticket).owner, (ticket).hold_id, (ticket).bucket, (ticket).used, is_final, null,
  (ticket).expires_at, description, metadata);

-- Charges the ticket's usage, corrects its rates and frees its slots. With `waits`, it waits for a
-- second for a lock, but for no other after it has missed one.
create function weir_private.finish_ticket(
  ticket weir_private.ticket, description text, metadata jsonb, waits boolean
) returns weir.settled_admission language plpgsql as $$
declare
  v_report weir_private.usage_reports :=
    weir_private.report_of(ticket, true, description, metadata);
  v_bill weir.finished_hold;
  v_result weir.settled_admission;
begin
  if ticket.hold_id is not null then
    if weir_private.take_lock_if_soon('owner', ticket.owner, null, waits) then
      v_bill := weir_private.bill_usage(v_report);
    else
      waits := false;
      perform weir_private.store_report(v_report);
    end if;
  end if;
  ticket := weir_private.correct_rates(ticket, waits);
  for i in 0 .. jsonb_array_length(ticket.slots) - 1 loop
    perform weir_private.remove_lease_holder(
      (ticket.slots -> i ->> 'key') collate "C", (ticket.slots -> i -> 'token')::bigint);
  end loop;

  v_result := weir_private.settlement_of(
    v_bill, ticket.owner, ticket.unit, pending => ticket.hold_id is not null and v_bill.ok is null);
  ticket.slots := '[]';
  ticket.is_settled := true;
  ticket.settlement := case when not v_result.pending then to_jsonb(v_result) end;
  perform weir_private.save_ticket(ticket);
  return v_result;
end
$$;

-- Settles a ticket that was `stored` with the figures that it is `given`, or replays that.
create function weir_private.settle_ticket(
  stored weir_private.ticket, given weir_private.ticket, description text, metadata jsonb,
  waits boolean
) returns weir.settled_admission language plpgsql as $$
declare
  v_is_repeat boolean :=
    stored.is_settled and (stored.used, stored.costs) = (given.used, given.costs);
  v_result weir.settled_admission;
begin
  if v_is_repeat and stored.settlement is not null then
    v_result := jsonb_populate_record(v_result, '{"pending": false}' || stored.settlement);
  else
    v_result := weir_private.finish_ticket(given, description, metadata, waits);
  end if;
  v_result.replayed := v_is_repeat;
  return v_result;
end
$$;

create function weir_private.settle_admission(
  ticket text, credits numeric, costs jsonb, description text, metadata jsonb
) returns weir.settled_admission language plpgsql as $$
declare
  v_stored weir_private.ticket := weir_private.lock_ticket_of(ticket);
  v_given weir_private.ticket := weir_private.with_usage(v_stored, credits, costs, true);
begin
  if not (description, metadata) is null then
    perform weir_private.valid_notes(description, metadata, null);
  end if;
  if v_stored.is_settled and (v_stored.used, v_stored.costs) <> (v_given.used, v_given.costs) then
    perform weir_private.reject_settled_ticket(v_stored);
  end if;
  return weir_private.settle_ticket(v_stored, v_given, description, metadata, waits => true);
end
$$;

create function weir.settle_admission(
  ticket text, credits numeric default null, costs jsonb default null,
  description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.settle_admission(ticket, credits, costs, description, metadata);
end
$$;

comment on function weir.settle_admission is
'Charges `credits`, rounded up, corrects each rate to its cost in `costs`, an object by key, and
frees the slots. What is left out is as last reported, or else as reserved. Of an overrun it takes
what the guard and the budgets allow, and keeps the rest as `unpaid`. If the owner stays locked for
a second, the answer is `pending`. The same settlement again is a replay, and any other raises
ticket_settled.';

create function weir.report_usage(
  ticket text, credits numeric default null, costs jsonb default null,
  description text default null, metadata jsonb default null, final boolean default false
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_stored weir_private.ticket := weir_private.lock_ticket_of(ticket);
  v_given weir_private.ticket := weir_private.with_usage(v_stored, credits, costs, final);
begin
  perform weir_private.valid_notes(description, metadata, null);
  if v_stored.is_settled then
    v_given.used := greatest(v_given.used, v_stored.used);
  end if;
  if final or v_stored.is_settled then
    return next weir_private.settle_ticket(
      v_stored, case when final then v_given else v_stored end, description, metadata, false);
    return;
  end if;

  if v_given.hold_id is not null and v_given.used is not null then
    perform weir_private.store_report(
      weir_private.report_of(v_given, false, description, metadata));
  end if;
  if costs <> '{}' then
    v_given.sweep_at := v_given.expires_at;
  end if;
  perform weir_private.save_ticket(v_given);
  return next weir_private.settlement_of(null, v_given.owner, v_given.unit, pending => true);
end
$$;

comment on function weir.report_usage is
'Stores all that the work has used so far, which is charged if the ticket lapses. It waits for no
owner, rate or lease, and changes nothing once the ticket is settled. With `final` it settles, still
without waiting. A final report on a settled ticket can raise the charge, and never lowers it.';
