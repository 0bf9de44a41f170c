-- Usage that reaches the ledger after the fact: what was left unpaid, and what nothing admitted.

create view weir.unpaid_usage as
select owner, hold_id, bucket, amount, spender, description, metadata, occurred_at
from weir_private.unpaid_usage;

comment on view weir.unpaid_usage is
'What finished work used beyond what the guard and the budgets let it be charged. A row stays until
weir.collect_unpaid has charged all of it.';

create type weir.collection as (
  collected bigint,
  unpaid bigint,
  balance bigint
);

comment on type weir.collection is
'What weir.collect_unpaid charged, what is still unpaid in the bucket, and the balance after it.';

create function weir.collect_unpaid(owner text, bucket text default 'default')
returns setof weir.collection
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_result weir.collection;
  v_owed record;
  v_bill weir.finished_hold;
begin
  v_result.collected := 0;
  v_result.unpaid := 0;
  v_result.balance := v_account.balance;
  for v_owed in
    select u.*, h.used, h.is_provisional from weir_private.unpaid_usage u
    join weir_private.credit_holds h on h.owner = u.owner and h.hold_id = u.hold_id
    where u.owner = v_account.owner and u.bucket = v_account.bucket order by u.hold_id
  loop
    v_bill := weir_private.bill_usage(weir_private.new_report(
      v_account.owner, v_owed.hold_id, v_account.bucket, v_owed.used, not v_owed.is_provisional,
      v_owed.occurred_at, description => v_owed.description, metadata => v_owed.metadata));
    v_result.collected := v_result.collected + (v_owed.amount - v_bill.unpaid);
    v_result.unpaid := v_result.unpaid + v_bill.unpaid;
    v_result.balance := v_bill.balance;
  end loop;
  return next v_result;
end
$$;

comment on function weir.collect_unpaid is
'Charges as much of the bucket''s unpaid usage as the guard and the budgets now allow, oldest first.
Each entry has the spender, the notes and the `occurred_at` of its work.';

-- When work was done. Another machine's clock may be ahead, so a time to come is taken as `now`.
create function weir_private.valid_occurrence(occurred_at timestamptz, now timestamptz)
returns timestamptz language plpgsql as $$
begin
  if not isfinite(occurred_at) or occurred_at > now + interval '24 hours' then
    perform weir_private.bad_argument(
      'invalid_value', format('occurred_at must be a time in the past, not %s', occurred_at),
      jsonb_build_object('argument', 'occurred_at'));
  end if;
  return least(occurred_at, now);
end
$$;

create function weir.record_usage(
  owner text, amount bigint, occurred_at timestamptz default null, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  spender text[] default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_spender text[] :=
    weir_private.check_write(description, metadata, idempotency_key, null, spender, null);
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_request jsonb :=
    weir_private.credit_request('record_usage', v_account.bucket, amount, null, v_spender);
  v_result weir.credit_result;
begin
  v_result :=
    weir_private.replay(v_result, v_account.owner, idempotency_key collate "C", v_request);
  if v_result.replayed is null then
    v_result := weir_private.credit_accepted(v_account, v_change, v_account.next_id);
    perform weir_private.post_entry(
      v_account, 'deduct' collate "C", v_change, description, metadata, v_spender,
      occurred_at => weir_private.valid_occurrence(occurred_at, v_account.at));
    perform weir_private.remember(v_account.owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return next v_result;
end
$$;

comment on function weir.record_usage is
'Deducts for work that is already done. No guard or budget refuses it, so it may leave a debt. The
entry keeps `occurred_at`, and counts in the period when it is written.';
