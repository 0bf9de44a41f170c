-- Usage that a settlement could not charge, and collecting it later.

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
