-- The credit that a move takes: its transfers in their order, and then its cost. Each is a leg. The
-- owners are locked when the legs are judged, and stay locked, so the check is the decision.

create type weir_private.payment as (
  legs weir_private.leg[],  -- only those that move something
  last_account weir_private.account,  -- of the last leg's payer
  denials jsonb
);

-- What a payment wrote, for the move's history row.
create type weir_private.paid as (
  charged_owner text,
  charge_entry_id bigint,
  transfers jsonb
);

-- The legs that move something. Raises if the row gave one a bad amount or key.
create function weir_private.valid_legs(legs weir_private.leg[], subject text)
returns weir_private.leg[] language plpgsql as $$
declare
  v_leg weir_private.leg;
  v_legs weir_private.leg[] := array[]::weir_private.leg[];
begin
  foreach v_leg in array legs loop
    continue when v_leg.amount = 0 or v_leg.payer = v_leg.payee;
    if v_leg.amount is null then
      perform weir_private.reject_null_limit(
        case v_leg.kind when 'deduct' then 'the cost' else 'the amount to transfer' end, subject);
    elsif v_leg.amount < 0 then
      perform weir_private.bad_argument('invalid_amount', format(
        'the amount to pay is negative for subject %s', weir_private.quoted(subject)));
    elsif v_leg.payer is null then
      perform weir_private.reject_null_limit('the owner to charge', subject);
    elsif v_leg.payee is null and v_leg.kind = 'transfer' then
      perform weir_private.reject_null_limit('the owner to pay', subject);
    elsif array_position(v_leg.spender, null) is not null then
      perform weir_private.reject_null_limit('a key of the spender', subject);
    elsif v_leg.spender is not null then
      v_leg.spender := weir_private.valid_spender(v_leg.spender);
    end if;
    v_leg.payer := weir_private.valid_key('owner', v_leg.payer);
    v_leg.payee :=
      case when v_leg.payee is not null then weir_private.valid_key('owner', v_leg.payee) end;
    v_legs := v_legs || v_leg;
  end loop;
  return v_legs;
end
$$;

-- Locks everyone whom the legs name, in order. A key that is not valid is left to valid_legs.
create function weir_private.lock_parties(legs weir_private.leg[]) returns void
language plpgsql as $$
declare
  v_owner text collate "C";
begin
  for v_owner in
    select party from unnest(legs) l, unnest(array[l.payer, l.payee]) party
    where weir_private.is_key(party) group by 1 order by 1
  loop
    perform weir_private.lock_owner(v_owner, ids => 0);
  end loop;
end
$$;

-- The payer's account as these earlier legs would leave it.
create function weir_private.after_legs(account weir_private.account, legs weir_private.leg[])
returns weir_private.account language plpgsql as $$
declare
  v_leg weir_private.leg;
  v_change bigint;
begin
  foreach v_leg in array legs loop
    v_change :=
      case account.owner when v_leg.payer then -v_leg.amount when v_leg.payee then v_leg.amount end;
    continue when v_change is null or v_leg.bucket <> account.bucket;
    account.balance := weir_private.checked_sum(account.balance, v_change);
    account.available := weir_private.checked_sum(account.available, v_change);
    if v_change < 0 then
      account.spent := weir_private.add_spending(account.spent, v_leg.spender, v_leg.amount);
    end if;
  end loop;
  return account;
end
$$;

-- Judges each leg as if those before it had been paid. Locks the owners if asked to.
create function weir_private.judge_legs(
  legs weir_private.leg[], locks boolean, allow_overdraft boolean default null,
  out denials jsonb, out last_account weir_private.account
) language plpgsql as $$
declare
  v_leg weir_private.leg;
begin
  denials := '[]';
  if locks and (cardinality(legs) > 1 or legs[1].payee is not null) then
    perform weir_private.lock_parties(legs);
  end if;
  for i in 1 .. cardinality(legs) loop
    v_leg := legs[i];
    continue when v_leg.kind = 'refund';
    last_account := case when locks then weir_private.open_account(v_leg.payer, v_leg.bucket)
      else weir_private.view_account(v_leg.payer, v_leg.bucket, weir_private.now_for(v_leg.payer))
    end;
    if i > 1 then
      last_account := weir_private.after_legs(last_account, legs[:i - 1]);
    end if;
    denials := denials || coalesce(case v_leg.kind
      when 'deduct' then weir_private.denials_of(
        last_account, 'deduct', -v_leg.amount, allow_overdraft, v_leg.spender)
      else weir_private.transfer_denials(last_account, v_leg.amount, allow_overdraft, null)
    end, '[]');
  end loop;
end
$$;

-- Makes the transfers among the legs, and lists them for history.
create function weir_private.make_transfers(
  legs weir_private.leg[], description text, metadata jsonb, allow_overdraft boolean default null
) returns jsonb language plpgsql as $$
declare
  v_leg weir_private.leg;
  v_made jsonb;
begin
  foreach v_leg in array legs loop
    continue when v_leg.kind <> 'transfer';
    v_made := coalesce(v_made, '[]') || jsonb_build_object(
      'from', v_leg.payer, 'to', v_leg.payee, 'amount', v_leg.amount, 'bucket', v_leg.bucket,
      'entry_id', (weir_private.transfer(
        v_leg.payer, v_leg.payee, v_leg.amount, description, v_leg.bucket, metadata, null,
        allow_overdraft, null, raising => true)).entry_id);
  end loop;
  return v_made;
end
$$;

-- Writes the legs that judge_legs has allowed. The entries do not name the subject, since every
-- reader sees the ledger; the move's history row names the entries.
create function weir_private.pay(rule weir_private.transitions, payment weir_private.payment)
returns weir_private.paid language plpgsql as $$
declare
  v_description text := format('%s %s', rule.transition, rule.lifecycle);
  v_metadata jsonb :=
    jsonb_build_object('lifecycle', rule.lifecycle, 'transition', rule.transition);
  v_last weir_private.leg := payment.legs[cardinality(payment.legs)];
  v_paid weir_private.paid;
begin
  if payment.legs[1].kind = 'transfer' then
    v_paid.transfers := weir_private.make_transfers(payment.legs, v_description, v_metadata);
  end if;
  if v_last.kind = 'deduct' then
    if v_paid.transfers is not null then
      payment.last_account := weir_private.open_account(v_last.payer, v_last.bucket);
    end if;
    v_paid.charged_owner := v_last.payer;
    v_paid.charge_entry_id := (weir_private.post_entry(
      payment.last_account, 'deduct', -v_last.amount, v_description, v_metadata, v_last.spender
    )).next_id - 1;
  end if;
  return v_paid;
end
$$;
