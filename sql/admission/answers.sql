-- What an admission answers, and the form that only looks.

create type weir.admission as (
  ok boolean,
  ticket text,
  denials jsonb,
  retry_at timestamptz,
  limits jsonb,
  replayed boolean,
  status text,
  expires_at timestamptz,
  seconds_left double precision,
  unit numeric,
  hold_id bigint
);

comment on type weir.admission is
'`denials` has every reason for a refusal, each with its `key`, and `retry_at` is when waiting will
have lifted them all. `limits` has each rate''s `key`, `max_hits`, `per_seconds`, `remaining`,
`reset_at` and `refills_at`. A plan''s rates and slots also have their `name`, in both lists.
`status` is open, or in a replay perhaps lapsed or settled. For money, `unit` is
the smallest amount that the ticket can be settled with. `hold_id` is that of its credits.';

-- The ledger's denials in the caller's units, each with the owner as its key. Null gives none.
create function weir_private.denials_for(owner text, unit numeric, denials jsonb) returns jsonb
language plpgsql stable as $$
begin
  if denials is null then
    return '[]'::jsonb;
  elsif unit is not null then
    denials := weir_private.denials_in_units(denials, unit);
  end if;
  return (select jsonb_agg(denial || jsonb_build_object('key', owner) order by place)
          from jsonb_array_elements(denials) with ordinality d (denial, place));
end
$$;

-- Why the account may not hold what is needed; an empty list if it may.
create function weir_private.credit_denials(
  account weir_private.account, need weir_private.credit_need
) returns jsonb language sql stable
return weir_private.denials_for(
  (need).owner, (need).unit,
  weir_private.denials_of(account, 'hold', -(need).amount, null, (need).spender));

-- When a result's `remaining` next grows: when the oldest slice that counts against it has left.
create function weir_private.refills_at(result weir.rate_result, recent weir_private.rate_buckets)
returns timestamptz language plpgsql immutable as $$
declare
  v_taken bigint := result.max_hits - greatest(result.remaining, 0);
  v_at timestamptz := result.reset_at;
begin
  for i in reverse coalesce(cardinality(recent.ends), 0) .. 1 loop
    exit when v_taken <= 0;
    v_taken := v_taken - recent.hits[i];
    v_at := recent.ends[i];
  end loop;
  return v_at;
end
$$;

-- The answer, still without a ticket, given what the credits, the rates and the leases said.
create function weir_private.verdict(
  credit_denials jsonb, rates weir.rate_result[], windows weir_private.rate_buckets[],
  lease_denials jsonb
) returns weir.admission language plpgsql stable as $$
declare
  v_rate weir.rate_result;
  v_answer weir.admission;
begin
  v_answer.denials := credit_denials;
  v_answer.limits := '[]';
  for i in 1 .. cardinality(rates) loop
    v_rate := rates[i];
    if not v_rate.ok then
      v_answer.denials :=
        v_answer.denials || weir_private.with_name(weir_private.rate_denial(v_rate));
    end if;
    v_answer.limits := v_answer.limits || jsonb_build_object(
      'key', v_rate.key, 'max_hits', v_rate.max_hits, 'per_seconds', date_part('epoch', v_rate.per),
      'remaining', v_rate.remaining, 'reset_at', weir_private.utc_text(v_rate.reset_at),
      'refills_at', weir_private.utc_text(weir_private.refills_at(v_rate, windows[i])));
    if weir_private.planned_name(v_rate.key) is not null then
      v_answer.limits := jsonb_set(
        v_answer.limits, '{-1,name}', to_jsonb(weir_private.planned_name(v_rate.key)));
    end if;
  end loop;
  v_answer.denials := v_answer.denials || lease_denials;
  v_answer.ok := v_answer.denials = '[]';
  v_answer.replayed := false;
  if not v_answer.ok then
    v_answer.retry_at := weir_private.lifted_at(v_answer.denials);
  end if;
  return v_answer;
end
$$;

-- Returns the answer, or raises its first denial, with all the denials and limits beside it.
create function weir_private.require_admission(answer weir.admission) returns weir.admission
language plpgsql as $$
begin
  if not answer.ok then
    perform weir_private.refuse(
      case answer.denials -> 0 ->> 'code'
        when 'insufficient_credits' then 'WR001' when 'rate_limited' then 'WR004'
        when 'lease_held' then 'WR005' when 'budget_exceeded' then 'WR006'
      end,
      answer.denials -> 0 || jsonb_build_object(
        'denials', answer.denials, 'limits', answer.limits,
        'retry_at', weir_private.utc_text(answer.retry_at)));
  end if;
  return answer;
end
$$;

create function weir.check_admission(request jsonb) returns weir.admission
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_needs weir_private.needs := weir_private.needs_in(request, locking => false);
  v_credits weir_private.credit_need := v_needs.credits;
begin
  if v_credits.owner is not null then
    v_needs := weir_private.with_plan(v_needs, request -> 'costs');
  end if;
  return weir_private.verdict(
    case when v_credits.amount > 0 then weir_private.credit_denials(
      weir_private.view_account(
        v_credits.owner, v_credits.bucket, weir_private.now_for(v_credits.owner)),
      v_credits) else '[]' end,
    array(select weir_private.peek_rate_limit(rate) from unnest(v_needs.rates) rate),
    array(select weir_private.read_window(rate) from unnest(v_needs.rates) rate),
    to_jsonb(array(
      select weir_private.with_name(weir_private.lease_denial(l.key, r.retry_at))
      from unnest(v_needs.leases) l,
           weir_private.lease_room(l.key, l.slots, weir_private.now_for(l.key)) r
      where r.room = 0 order by l.key)));
end
$$;

comment on function weir.check_admission is
'Whether weir.try_admit would admit the request now, and if not, why. Takes no lock and writes
nothing, so there is no ticket, and `remaining` is the room before the cost.';
