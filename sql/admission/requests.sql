-- Reading an admission's JSON request. Nothing is locked until all of it has proved valid.

-- The credit that a request asks for. All is null if it asks for none.
create type weir_private.credit_need as (
  owner text collate "C",
  bucket text collate "C",
  amount bigint,  -- in the ledger's own units
  spender text[],
  unit numeric    -- the caller's figure for 1 in the ledger, such as 0.01; null unless it is money
);

create type weir_private.slot_need as (
  key text collate "C",
  slots bigint
);

-- A whole request, with its rates and leases in lock order.
create type weir_private.needs as (
  credits weir_private.credit_need,
  rates weir_private.rate_limit[],
  leases weir_private.slot_need[]
);

-- The caller's amount in the ledger's units. Raises rather than rounds.
create function weir_private.ledger_amount(argument text, amount text, unit numeric) returns bigint
language plpgsql as $$
declare
  v_item jsonb;
  v_whole bigint;
begin
  if unit is null then
    v_item := jsonb_build_object(argument, amount);
    v_whole := weir_private.whole_number(v_item, argument);
  elsif amount !~ '^[+-]?[0-9]{1,40}([.][0-9]{1,40})?([eE][+-]?[0-9]{1,2})?$' then
    perform weir_private.bad_argument(
      'invalid_value', format('%s must be a number, not %s', argument, weir_private.quoted(amount)),
      jsonb_build_object('argument', argument));
  else
    v_whole := weir_private.in_minor_units(amount::numeric, unit);
  end if;
  return weir_private.valid_number(argument, v_whole, 0);
end
$$;

-- The request's `credits`. Without an amount it asks for the least, so that an owner who has
-- nothing is refused. With `locking`, a money bucket's scale cannot change under the call.
create function weir_private.credits_in(request jsonb, locking boolean)
returns weir_private.credit_need language plpgsql as $$
declare
  v_item jsonb := nullif(request -> 'credits', 'null');
  v_need weir_private.credit_need;
begin
  if v_item is null then
    return v_need;
  end if;
  v_item := weir_private.valid_item(v_item, '{owner,amount,bucket,spender,currency}');
  v_need.owner := weir_private.valid_key('owner', v_item ->> 'owner');
  v_need.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
  if v_item ? 'spender' then
    v_need.spender := weir_private.spender_in(v_item -> 'spender');
  end if;
  if v_item ->> 'currency' is not null then
    if locking then
      perform weir_private.lock_currency(v_need.bucket);
    end if;
    v_need.unit := weir_private.minor_unit(v_need.bucket, v_item ->> 'currency');
  end if;
  v_need.amount := case when v_item ->> 'amount' is null then 1
    else weir_private.ledger_amount('amount', v_item ->> 'amount', v_need.unit) end;
  return v_need;
end
$$;

-- One of the request's lists, which is empty if it was left out. The request's own limit is the
-- tighter one, so its length needs no check.
create function weir_private.list_in(request jsonb, part text) returns jsonb
language sql
return case when jsonb_typeof(request -> part) = 'array' then request -> part
  else weir_private.valid_batch(part, coalesce(nullif(request -> part, 'null'), '[]')) end;

-- The request's `leases`, in lock order. A key that is named twice takes one slot.
create function weir_private.leases_in(request jsonb) returns weir_private.slot_need[]
language plpgsql as $$
declare
  v_items jsonb := weir_private.list_in(request, 'leases');
  v_item jsonb;
  v_lease weir_private.slot_need;
  v_leases weir_private.slot_need[] := array[]::weir_private.slot_need[];
begin
  for i in 1 .. jsonb_array_length(v_items) loop
    v_item := weir_private.valid_item(v_items -> (i - 1), '{key,slots}');
    v_lease.key := weir_private.valid_key('key', v_item ->> 'key');
    v_lease.slots := weir_private.whole_number(v_item, 'slots');
    v_lease.slots := weir_private.valid_slots(v_lease.slots);
    v_leases[i] := v_lease;
  end loop;
  return weir_private.merged_leases(v_leases);
end
$$;

create function weir_private.merged_leases(leases weir_private.slot_need[])
returns weir_private.slot_need[] language plpgsql immutable as $$
begin
  if cardinality(leases) < 2 then
    return leases;
  end if;
  return array(select distinct on (l.key) l from unnest(leases) l order by l.key, l.slots);
end
$$;

-- The request as needs, or a coded error.
create function weir_private.needs_in(request jsonb, locking boolean) returns weir_private.needs
language plpgsql as $$
declare
  v_needs weir_private.needs;
  v_items jsonb;
  v_rates weir_private.rate_limit[] := array[]::weir_private.rate_limit[];
begin
  if request is null then
    perform weir_private.reject_null('request');
  end if;
  request := weir_private.valid_document('request', request, 16384);
  request := weir_private.valid_item(request, '{credits,rates,leases,costs}');
  v_items := weir_private.list_in(request, 'rates');
  for i in 1 .. jsonb_array_length(v_items) loop
    v_rates[i] := weir_private.parse_rate_limit(v_items -> (i - 1));
  end loop;
  v_needs.rates := weir_private.merged_rate_limits(v_rates);
  v_needs.leases := weir_private.leases_in(request);
  v_needs.credits := weir_private.credits_in(request, locking);
  return v_needs;
end
$$;
