-- How much of an entry has been undone, or funded, by entries of one kind.
create function weir_private.reversed(entry weir_private.credit_entries, kind text) returns numeric
language sql stable as $$
  select coalesce(abs(sum(e.amount)), 0) from weir_private.credit_entries e
  where e.owner = entry.owner and e.refers_to = entry.entry_id and e.kind = reversed.kind
$$;

-- How much of what is left of a deduction would come back as credit that does not expire.
create function weir_private.lasting_part(deduction weir_private.credit_entries) returns bigint
language plpgsql stable as $$
begin
  return (
    select greatest(0, coalesce(sum(d.amount), 0) - deduction.amount
      - weir_private.reversed(deduction, 'refund') - weir_private.reversed(deduction, 'overage'))
    from weir_private.net_draws(deduction.owner, deduction.entry_id) d
    join weir_private.credit_grants g on g.owner = deduction.owner and g.grant_id = d.grant_id
    where g.expires_at < 'infinity');
end
$$;

-- Gives part of a deduction back to the grants that paid for it. `starts` and `ends` count what
-- they have paid and not had back, in the order of paying.
create function weir_private.return_to_grants(
  refund_id bigint, deduction weir_private.credit_entries, starts numeric, ends numeric
) returns void language plpgsql as $$
declare
  v_part record;
begin
  for v_part in
    select paid.grant_id, least(paid.upto, ends) - greatest(paid.upto - paid.size, starts) as amount
    from (
      select d.grant_id, -d.amount as size,
             -sum(d.amount) over (order by d.place, g.priority, g.expires_at, d.grant_id) as upto
      from weir_private.net_draws(deduction.owner, deduction.entry_id) d
      join weir_private.credit_grants g on g.owner = deduction.owner and g.grant_id = d.grant_id
      where d.amount < 0
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto
  loop
    perform weir_private.record_draw(
      deduction.owner, refund_id, v_part.grant_id, v_part.amount::bigint);
  end loop;
end
$$;

-- Takes back `amount` of the expired credit that funded a deduction, the last taken first. It can
-- then pay for other work of its time, such as the same work booked rightly.
create function weir_private.return_unused(
  account weir_private.account, deduction weir_private.credit_entries, amount bigint
) returns weir_private.account language plpgsql as $$
declare
  v_row weir_private.revived_credit;
  v_left bigint := amount;
begin
  for v_row in
    select * from weir_private.revived_credit r
    where v_left > 0 and r.owner = deduction.owner and r.entry_id = deduction.entry_id
    order by r.until desc, r.grant_id desc, r.since desc
  loop
    v_row.amount := least(v_row.amount, v_left);
    update weir_private.revived_credit r set amount = r.amount - v_row.amount
    where (r.owner, r.entry_id, r.until, r.grant_id, r.since)
        = (deduction.owner, v_row.entry_id, v_row.until, v_row.grant_id, v_row.since);
    perform weir_private.keep_unused(
      account.owner, account.bucket, v_row.grant_id, v_row.since, v_row.until, v_row.amount);
    v_left := v_left - v_row.amount;
  end loop;
  return weir_private.post_funding(
    account, 'expiry', -amount, deduction.entry_id, deduction.spender);
end
$$;

-- Writes off what a refund has returned to grants that are past their date. It does not roll over.
create function weir_private.expire_returned(account weir_private.account)
returns weir_private.account language plpgsql as $$
declare
  v_due record;
begin
  for v_due in
    select d.grant_id, sum(d.amount)::bigint as amount, min(d.expired_at) as at
    from weir_private.due_expiries(account.owner, account.at) d group by 1 order by 1
  loop
    perform weir_private.lock_owner(account.owner, ids => 1),
            weir_private.keep_unused(
              account.owner, account.bucket, v_due.grant_id, null, v_due.at, v_due.amount);
    account := weir_private.post_entry(
      account, 'expiry', -v_due.amount, refers_to => v_due.grant_id, grant_id => v_due.grant_id);
  end loop;
  return account;
end
$$;

-- Posts a refund, as if the deduction had been that much smaller: overage comes back first, then
-- credit that has no grant, then the grants', and last what had expired. Returns the balance.
create function weir_private.post_refund(
  account weir_private.account, deduction weir_private.credit_entries, amount bigint,
  refundable numeric, description text, metadata jsonb
) returns bigint language plpgsql as $$
declare
  v_refund_id bigint := account.next_id;
  v_counts_at timestamptz := coalesce(deduction.counts_at, deduction.created_at);
  v_revived numeric := weir_private.reversed(deduction, 'expiry');
  v_allowance weir_private.credit_allowances :=
    weir_private.stored_allowance(account.owner, account.bucket);
begin
  account := weir_private.post_entry(
    account, 'refund', amount, description, metadata, deduction.spender,
    refers_to => deduction.entry_id, extras => weir_private.new_extras(
      counts_at => case when v_counts_at < weir_private.closed_until() then v_counts_at end));
  perform weir_private.return_to_grants(
    v_refund_id, deduction, refundable - amount - v_revived, refundable - v_revived);
  if v_allowance.used_earlier <> 0 then
    perform weir_private.store_allowance(weir_private.recounted(v_allowance));
  end if;
  account := weir_private.post_funding(
    account, 'overage', -least(amount, weir_private.reversed(deduction, 'overage'))::bigint,
    deduction.entry_id, deduction.spender);
  account := weir_private.return_unused(
    account, deduction, greatest(v_revived - (refundable - amount), 0)::bigint);
  perform weir_private.cover_debt(account, v_refund_id),
          weir_private.refund_budgets(deduction, amount);
  return weir_private.settled_balance(weir_private.expire_returned(account));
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

  v_result := weir_private.credit_accepted(v_account, amount, v_account.next_id);
  v_result.balance := weir_private.post_refund(
    v_account, v_deduction, amount, v_refundable, description collate "C", metadata);
  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction. They lower its overage first, and refunded credit keeps its expiry.';
