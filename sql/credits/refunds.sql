-- How much of an entry has been undone by entries of one kind.
create function weir_private.reversed(entry weir_private.credit_entries, kind text) returns numeric
language sql stable as $$
  select coalesce(abs(sum(e.amount)), 0) from weir_private.credit_entries e
  where e.owner = entry.owner and e.refers_to = entry.entry_id and e.kind = reversed.kind
$$;

-- Gives part of a deduction back to the grants that paid for it. `starts` and `ends` count the
-- credit that is not yet refunded, soonest expiry first. A change of plan can move an expiry, and
-- so that order; earlier refunds are therefore taken off each grant, or one could be repaid twice.
create function weir_private.return_to_grants(
  account weir_private.account, deduction_id bigint, starts numeric, ends numeric
) returns void language plpgsql as $$
declare
  v_part record;
begin
  for v_part in
    select paid.grant_id, least(paid.upto, ends) - greatest(paid.upto - paid.size, starts) as amount
    from (
      select d.grant_id, -sum(d.amount) as size,
             -sum(sum(d.amount)) over (order by g.expires_at, d.grant_id) as upto
      from (
        select deduction_id
        union all
        select r.entry_id from weir_private.credit_entries r
        where r.owner = account.owner and r.refers_to = deduction_id and r.kind = 'refund'
      ) e (entry_id)
      cross join lateral (
        select * from weir_private.credit_draws d
        where d.owner = account.owner and d.entry_id = e.entry_id
          and (d.entry_id = deduction_id or not d.covers_debt)
        offset 0  -- keeps the planner from reading all the owner's draws
      ) d
      join weir_private.credit_grants g on g.owner = account.owner and g.grant_id = d.grant_id
      group by g.expires_at, d.grant_id
      having sum(d.amount) < 0
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto
  loop
    perform weir_private.record_draw(
      account.owner, account.next_id, v_part.grant_id, v_part.amount::bigint);
  end loop;
end
$$;

create function weir.refund_credits(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_deduction weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('refund', null, amount, entry_id::text);
  v_account weir_private.account;
  v_refundable numeric;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);
  if v_deduction.amount > 0 or v_deduction.kind not in ('deduct', 'modify', 'set', 'capture') then
    perform weir_private.bad_argument(
      'not_a_deduction', format('entry %s is not a deduction, so it has no refund', entry_id));
  end if;

  v_account := weir_private.open_account(v_owner, v_deduction.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return next v_result;
    return;
  end if;

  v_refundable := -v_deduction.amount::numeric - weir_private.reversed(v_deduction, 'refund');
  amount := coalesce(amount, v_refundable);
  if amount not between 1 and v_refundable then
    perform weir_private.bad_argument(
      'refund_too_large',
      format('entry %s has %s left to refund', entry_id,
             weir_private.amount_text(weir_private.find_currency(v_account.bucket), v_refundable)),
      jsonb_build_object('refundable', v_refundable));
  end if;

  -- The last credit spent comes back first, as if the deduction had been that much smaller.
  v_result := weir_private.credit_accepted(v_account, amount, v_account.next_id);
  perform weir_private.post_entry(
    v_account, 'refund' collate "C", amount, description, metadata, v_deduction.spender,
    refers_to => entry_id);
  perform weir_private.return_to_grants(v_account, entry_id, v_refundable - amount, v_refundable);
  perform weir_private.cover_debt(v_owner, v_account.bucket, v_result.entry_id, v_result.balance);
  perform weir_private.refund_budgets(v_deduction, amount);
  v_result.balance := weir_private.balance_after_expiries(v_account, rolls_over => false);

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction, and refunded credit keeps the expiry that it had.';
