-- Undoing the payments of moves: the newest move first, and its legs from the last to the first.

-- The refund of what is left of a charge. Its amount is the part that could then be transferred.
create function weir_private.refund_leg(move weir_private.history) returns weir_private.leg
language plpgsql stable as $$
declare
  v_entry weir_private.credit_entries;
  v_leg weir_private.leg;
begin
  v_entry := weir_private.find_entry(move.charged_owner, move.charge_entry_id);
  v_leg.kind := 'refund';
  v_leg.payee := move.charged_owner;
  v_leg.bucket := v_entry.bucket;
  v_leg.amount := weir_private.lasting_part(v_entry);
  return v_leg;
end
$$;

-- The legs that undo these moves' payments.
create function weir_private.legs_to_undo(moves weir_private.history[]) returns weir_private.leg[]
language plpgsql stable as $$
declare
  v_move weir_private.history;
  v_leg weir_private.leg;
  v_legs weir_private.leg[] := array[]::weir_private.leg[];
begin
  foreach v_move in array moves loop
    if v_move.charged_owner is not null then
      v_legs := v_legs || weir_private.refund_leg(v_move);
    end if;
    for v_leg.kind, v_leg.payer, v_leg.payee, v_leg.amount, v_leg.bucket in
      select 'transfer', t.value ->> 'to', t.value ->> 'from', (t.value -> 'amount')::bigint,
             t.value ->> 'bucket'
      from weir_private.items(v_move.transfers) t order by t.index desc
    loop
      v_legs := v_legs || v_leg;
    end loop;
  end loop;
  return v_legs;
end
$$;

-- Gives back whatever is left of a move's charge.
create function weir_private.refund_charge(move weir_private.history) returns void
language plpgsql as $$
declare
  v_entry weir_private.credit_entries :=
    weir_private.find_entry(move.charged_owner, move.charge_entry_id);
begin
  if weir_private.reversed(v_entry, 'refund') < -v_entry.amount then
    perform weir.refund_credits(
      v_entry.owner, v_entry.entry_id, description => 'rollback of ' || v_entry.description,
      metadata => v_entry.metadata);
  end if;
end
$$;

-- Undoes the payments, once judge_legs has locked and allowed legs_to_undo. Returns the transfers.
create function weir_private.repay(moves weir_private.history[]) returns jsonb
language plpgsql as $$
declare
  v_move weir_private.history;
  v_transfers jsonb := '[]'::jsonb;
begin
  foreach v_move in array moves loop
    perform weir_private.refund_charge(v_move) where v_move.charged_owner is not null;
    continue when v_move.transfers is null;
    v_transfers := v_transfers || weir_private.make_transfers(
      weir_private.legs_to_undo(array[v_move]),
      format('rollback of %s %s', v_move.transition, v_move.lifecycle),
      jsonb_build_object('lifecycle', v_move.lifecycle, 'transition', v_move.transition),
      allow_overdraft => false);
  end loop;
  return nullif(v_transfers, '[]');
end
$$;
