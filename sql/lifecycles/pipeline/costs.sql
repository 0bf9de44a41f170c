-- A transition's charge. The account is locked when it is checked and stays locked until the entry
-- is written, so the check is the decision.
create type weir_private.charge as (
  account weir_private.account,
  amount bigint,
  denials jsonb
);

-- Works out the charge, and whether its owner can pay. Locks the account unless it is a dry run.
create function weir_private.check_cost(call weir_private.call, rule weir_private.transitions)
returns weir_private.charge language plpgsql as $$
declare
  v_amount bigint := weir_private.valid_number('amount', weir_private.evaluate_required(
    'the cost', call.lifecycle, call.subject, rule.cost_amount)::bigint, 0);
  v_owner text collate "C";
  v_account weir_private.account;
  v_charge weir_private.charge;
begin
  v_charge.denials := '[]';
  if v_amount = 0 then
    return v_charge;
  end if;
  v_owner := weir_private.valid_key('owner', weir_private.evaluate_required(
    'the owner to charge', call.lifecycle, call.subject, rule.cost_owner));
  v_account := case
    when call.locks then weir_private.open_account(v_owner, rule.cost_bucket)
    else weir_private.view_account(v_owner, rule.cost_bucket, call.at)
  end;

  v_charge.account := v_account;
  v_charge.amount := v_amount;
  if weir_private.passes_guard(v_account, -v_amount, null) is not true then
    v_charge.denials := jsonb_build_array(weir_private.shortfall(
      v_owner, v_account.bucket, -v_amount, v_account.available, v_account.minimum_balance));
  end if;
  return v_charge;
end
$$;

-- Writes the ledger entry of a charge that check_cost has allowed.
create function weir_private.take_charge(call weir_private.call, charge weir_private.charge)
returns void language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.append_entry(
    charge.account, 'deduct', -charge.amount, format('%s %s', call.transition, call.lifecycle),
    jsonb_build_object(
      'lifecycle', call.lifecycle, 'subject', call.subject, 'transition', call.transition));
begin
  if (charge.account).has_grants then
    perform weir_private.spend_grants(charge.account, v_result.balance);
  end if;
end
$$;

-- Gives back whatever is left of the charges of the moves undone, in lock order.
create function weir_private.refund_charges(moves weir_private.history[]) returns void
language plpgsql as $$
declare
  v_move weir_private.history;
  v_entry weir_private.credit_entries;
begin
  for v_move in
    select * from unnest(moves) m where m.charged_owner is not null
    order by m.charged_owner collate "C"
  loop
    perform weir_private.lock_owner(v_move.charged_owner, ids => 0);
    v_entry := weir_private.find_entry(v_move.charged_owner, v_move.charge_entry_id);
    if weir_private.reversed(v_entry, 'refund') < -v_entry.amount then
      perform weir.refund_credits(
        v_entry.owner, v_entry.entry_id, description => 'rollback of ' || v_entry.description,
        metadata => v_entry.metadata);
    end if;
  end loop;
end
$$;
