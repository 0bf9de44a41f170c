-- One decision for a request: lock everything, judge everything, then take all of it or nothing.
-- Every call in this directory locks in one order: the ticket, the credit owner, the windows by key
-- and `per`, and the leases by key.

-- Takes what is needed until `ttl` has passed, or nothing. Returns the answer, still without its
-- ticket, and the columns of the ticket's row that say what was taken.
create function weir_private.take_needs(
  needs weir_private.needs, costs jsonb, ttl interval, description text, metadata jsonb,
  out answer weir.admission, out taken weir_private.ticket, out at timestamptz
) language plpgsql as $$
declare
  v_credits weir_private.credit_need := needs.credits;
  v_account weir_private.account;
  v_windows weir_private.rate_buckets[];
  v_counted record;
  v_tokens bigint[];
  v_lease_times timestamptz[];
  v_rates weir.rate_result[];
  v_credit_denials jsonb := '[]'::jsonb;
  v_lease_denials jsonb := '[]'::jsonb;
  v_full_until timestamptz;
begin
  if v_credits.owner is not null then
    v_account := weir_private.open_account(v_credits.owner, v_credits.bucket);
    needs := weir_private.with_plan(needs, costs);
  end if;
  if v_credits.amount > 0 then
    v_credit_denials := weir_private.credit_denials(v_account, v_credits);
  end if;
  v_windows := weir_private.lock_windows(needs.rates, skip_locked => false);
  for i in 1 .. cardinality(needs.leases) loop
    v_tokens[i] := weir_private.lock_lease_key(needs.leases[i].key, ttl);
  end loop;
  at := weir_private.now();

  v_counted := weir_private.count_hits(needs.rates, v_windows);
  v_rates := v_counted.results;
  for i in 1 .. cardinality(needs.leases) loop
    v_lease_times[i] := weir_private.now_for(needs.leases[i].key);
    v_full_until :=
      weir_private.lease_full_until(needs.leases[i].key, needs.leases[i].slots, v_lease_times[i]);
    if v_full_until is not null then
      v_lease_denials := v_lease_denials
        || weir_private.with_name(weir_private.lease_denial(needs.leases[i].key, v_full_until));
    end if;
  end loop;
  answer := weir_private.verdict(v_credit_denials, v_rates, v_counted.changed, v_lease_denials);
  if not answer.ok then  -- Nothing is spent, so the figures are those from before the costs.
    answer := weir_private.verdict(v_credit_denials, v_counted.unspent, v_windows, v_lease_denials);
    return;
  end if;

  taken.expires_at := weir_private.add_utc(at, ttl);
  taken.hits := '[]';
  taken.slots := '[]';
  taken.is_settled := false;
  if v_credits.owner is not null then
    taken.owner := v_credits.owner;
    taken.bucket := v_credits.bucket;
    taken.spender := v_credits.spender;
    taken.reserved := v_credits.amount;
    taken.unit := v_credits.unit;
    taken.hold_id := (weir_private.open_hold(
      v_account, v_credits.amount, greatest(taken.expires_at - v_account.at, ttl), description,
      metadata, v_credits.spender)).hold_id;
  end if;
  perform weir_private.save_windows(v_counted.changed);
  for i in 1 .. cardinality(needs.rates) loop
    taken.hits := taken.hits || jsonb_build_object(
      'key', needs.rates[i].key, 'per', weir_private.duration_text(needs.rates[i].per),
      'cost', needs.rates[i].cost, 'ends_at', v_rates[i].reset_at,
      'generation', v_windows[i].generation);
  end loop;
  for i in 1 .. cardinality(needs.leases) loop
    perform weir_private.add_lease_holder(
      needs.leases[i].key, needs.leases[i].slots, v_tokens[i], v_lease_times[i],
      weir_private.add_utc(v_lease_times[i], ttl));
    taken.slots :=
      taken.slots || jsonb_build_object('key', needs.leases[i].key, 'token', v_tokens[i]);
  end loop;
end
$$;

-- The id of the ticket for an idempotency key. Customers may choose the same keys, so a key belongs
-- to the request's owner, or without credits, to its rate and lease keys.
create function weir_private.id_of_key(needs weir_private.needs, idempotency_key text)
returns text language sql stable as $$
  select weir_private.id_from(convert_to(jsonb_build_array(
    idempotency_key,
    coalesce(to_jsonb((needs.credits).owner), to_jsonb(array(
      select key from unnest(needs.rates) union select key from unnest(needs.leases) order by 1)))
  )::text, 'UTF8'))
$$;

-- The id of the first ticket that a holder takes without a key. Without a holder it is random.
create function weir_private.held_ticket_id(of_owner text, holder text) returns text
language sql
return weir_private.id_from(coalesce(
  convert_to(jsonb_build_array('holder', of_owner)::text || holder, 'UTF8'),
  uuid_send(gen_random_uuid())));

-- Both forms of weir.admit: replays a repeated key, or decides and issues a ticket.
create function weir_private.admit(
  request jsonb, ttl interval, idempotency_key text, holder text, description text, metadata jsonb
) returns weir.admission language plpgsql as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  v_needs weir_private.needs := weir_private.needs_in(request, locking => true);
  v_credits weir_private.credit_need := v_needs.credits;
  v_keyed weir_private.ticket;
  v_ticket weir_private.ticket;
  v_answer weir.admission;
  v_outcome record;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  holder := case when holder is not null then weir_private.valid_key('holder', holder) end;
  if idempotency_key is not null then
    v_keyed :=
      weir_private.lock_ticket_of_key(weir_private.id_of_key(v_needs, idempotency_key));
    if v_keyed.limits is not null then
      perform weir_private.require_same_request(idempotency_key, v_keyed.request, request);
      v_answer := weir_private.verdict('[]', '{}', null, '[]');
      v_answer.limits := v_keyed.limits;
      v_answer.unit := v_credits.unit;
      v_answer.replayed := (v_keyed.holder = holder collate "C") is not true;
      return weir_private.with_ticket(v_answer, v_keyed, weir_private.now());
    end if;
    -- Rivals wait for this transaction all the same, and a refusal leaves the key unused.
    perform weir_private.delete_ticket(v_keyed.ticket_id);
  end if;

  v_outcome := weir_private.take_needs(v_needs, request -> 'costs', v_ttl, description, metadata);
  v_answer := v_outcome.answer;
  if not v_answer.ok then
    return v_answer;
  end if;
  v_answer.unit := v_credits.unit;
  v_ticket := v_outcome.taken;
  if idempotency_key is not null then
    v_ticket.request := request;
    v_ticket.holder := holder;
    v_ticket.limits := v_answer.limits;
  end if;
  v_ticket.secret := gen_random_uuid();
  v_ticket.ticket_id :=
    coalesce(v_keyed.ticket_id, weir_private.held_ticket_id(v_credits.owner, holder));
  while not weir_private.add_ticket(v_ticket) loop
    v_ticket.ticket_id := weir_private.held_ticket_id(v_credits.owner, null);
  end loop;
  return weir_private.with_ticket(v_answer, v_ticket, v_outcome.at);
end
$$;

create function weir.admit(
  request jsonb, ttl interval default '15 minutes', idempotency_key text default null,
  holder text default null, description text default null, metadata jsonb default null
) returns setof weir.admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.require_admission(
    weir_private.admit(request, ttl, idempotency_key, holder, description, metadata));
end
$$;

comment on function weir.admit is
'Takes all that the request names, or raises its first denial and takes nothing: a hold for
`credits`, the cost of each of `rates`, and a slot of each of `leases`. With credits it also meets
the rates and slots of their owner''s plan; a rate costs 1 unless `costs` has its name. The ticket
lapses after `ttl`. A repeated idempotency key gives the first ticket, as `replayed` unless
`holder`, any text that is unique to this run of the work, is also the same. `description` and
`metadata` go on the hold, and on the entry unless the settlement has its own.';

create function weir.try_admit(
  request jsonb, ttl interval default '15 minutes', idempotency_key text default null,
  holder text default null, description text default null, metadata jsonb default null
) returns setof weir.admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.admit(request, ttl, idempotency_key, holder, description, metadata);
end
$$;

comment on function weir.try_admit is
'Like weir.admit, but returns a refusal as a row with `ok` false.';
