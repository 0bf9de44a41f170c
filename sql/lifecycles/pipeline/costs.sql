-- A transition's charge. The account is locked when it is checked and stays locked until the entry
-- is written, so the check is the decision.
create type weir_private.charge as (
  account weir_private.account,
  amount bigint,  -- null if there is nothing to pay
  spender text[] collate "C",
  denials jsonb
);

-- Works out the charge, and whether its owner can pay. Locks the account unless it is a dry run.
create function weir_private.check_cost(
  subject weir_private.subject, rule weir_private.transitions, facts weir_private.facts
) returns weir_private.charge language plpgsql as $$
declare
  v_charge weir_private.charge;
begin
  v_charge.denials := '[]'::jsonb;
  if facts.cost_amount = 0 then
    return v_charge;
  elsif facts.cost_amount is null then
    perform weir_private.reject_null_limit('the cost', subject.subject);
  elsif facts.cost_owner is null then
    perform weir_private.reject_null_limit('the owner to charge', subject.subject);
  elsif array_position(facts.cost_spender, null) is not null then
    perform weir_private.reject_null_limit('a key of the spender', subject.subject);
  elsif facts.cost_spender is not null then
    v_charge.spender := weir_private.valid_spender(facts.cost_spender);
  end if;
  v_charge.amount := weir_private.valid_number('amount', facts.cost_amount, 0);
  facts.cost_owner := weir_private.valid_key('owner', facts.cost_owner);

  v_charge.account := case
    when not subject.is_locked then weir_private.view_account(
      facts.cost_owner, rule.cost_bucket, weir_private.now_for(facts.cost_owner))
    else weir_private.open_account(facts.cost_owner, rule.cost_bucket)
  end;
  v_charge.denials := coalesce(weir_private.denials_of(
    v_charge.account, 'deduct', -v_charge.amount, null, v_charge.spender), '[]');
  return v_charge;
end
$$;

-- Writes the ledger entry of a charge that check_cost has allowed. It does not name the subject,
-- since every reader sees the ledger; the move's history row names the entry. Returns its id.
create function weir_private.take_charge(rule weir_private.transitions, charge weir_private.charge)
returns bigint language plpgsql as $$
begin
  return (weir_private.post_entry(
    charge.account, 'deduct', -charge.amount, format('%s %s', rule.transition, rule.lifecycle),
    jsonb_build_object('lifecycle', rule.lifecycle, 'transition', rule.transition), charge.spender
  )).next_id - 1;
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
