create type weir.transfer_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  to_entry_id bigint
);

comment on type weir.transfer_result is
'The columns of weir.credit_result for the sender, and the entry that the receiver got.';

-- The credit that neither expires nor is held; null if the bucket has no expiring credit.
create function weir_private.transferable(account weir_private.account) returns bigint
language sql stable as $$
  select greatest(least(account.available - sum(g.free), account.balance - sum(g.remaining)), 0)
  from weir_private.live_grants(account.owner, account.bucket, account.at) g
  having count(*) > 0
$$;

-- Locks both owners, asks the sender's guard, and appends two entries that refer to each other. A
-- refusal raises WR001 if `raising`, and is otherwise the result.
create function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.transfer_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
  v_transferable bigint;
  v_result weir.transfer_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  bucket := weir_private.bucket_or_default(bucket);
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if weir_private.valid_key('from_owner', from_owner)
     = weir_private.valid_key('to_owner', to_owner) then
    perform weir_private.bad_argument('same_owner', 'a transfer needs two different owners');
  end if;

  -- In sorted order, so that transfers in opposite directions cannot deadlock.
  perform weir_private.lock_owner(least(from_owner, to_owner), ids => 0);
  perform weir_private.lock_owner(greatest(from_owner, to_owner), ids => 0);
  v_from := weir_private.open_account(from_owner, bucket);
  v_request := weir_private.credit_request('transfer', bucket, amount, to_owner);
  v_result := weir_private.replay(v_result, from_owner, idempotency_key, v_request);
  if v_result.replayed then
    return v_result;
  end if;

  v_transferable := weir_private.transferable(v_from);
  if amount > v_transferable or not weir_private.passes_guard(v_from, -amount, allow_overdraft) then
    v_from.available := least(v_from.available, v_transferable);
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_from, -amount, raising)));
  end if;

  v_to := weir_private.open_account(to_owner, bucket);
  perform weir_private.append_entry(
    v_to, 'transfer', amount, description, metadata,
    refers_to => v_from.next_id, other_owner => from_owner);
  v_result := jsonb_populate_record(v_result, to_jsonb(weir_private.append_entry(
    v_from, 'transfer', -amount, description, metadata,
    refers_to => v_to.next_id, other_owner => to_owner)));
  v_result.to_entry_id := v_to.next_id;

  perform weir_private.remember(from_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir.transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, raising => true);
end
$$;

comment on function weir.transfer_credits is
'Moves credit that does not expire to the same bucket of another owner, as two linked entries.
Raises WR001 if the sender lacks it. The idempotency key belongs to the sender.';

create function weir.try_transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, raising => false);
end
$$;

comment on function weir.try_transfer_credits is
'Like weir.transfer_credits, but returns a refusal as a row with `ok` false.';
