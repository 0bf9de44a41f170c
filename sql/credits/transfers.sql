create type weir.transfer_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  to_entry_id bigint,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transfer_result is
'The columns of weir.credit_result for the sender, and the entry that the receiver got.';

-- The credit that neither expires nor is held; null if the bucket has no expiring credit.
create function weir_private.transferable(account weir_private.account) returns bigint
language plpgsql stable as $$
begin
  return (
    select greatest(least(account.available - sum(g.free), account.balance - sum(g.remaining)), 0)
    from weir_private.live_grants(account.owner, account.bucket, account.at) g
    where g.expires_at < 'infinity' having count(*) > 0);
end
$$;

-- Why the account may not send `amount`; null if it may. A shortfall gives as available only what
-- can be transferred, and the rest as `expiring`.
create function weir_private.transfer_denials(
  account weir_private.account, amount bigint, allow_overdraft boolean, spender text[]
) returns jsonb language plpgsql stable as $$
declare
  v_denials jsonb :=
    weir_private.denials_of(account, 'transfer', -amount, allow_overdraft, spender);
  v_transferable bigint := case when account.has_grants then weir_private.transferable(account) end;
  v_expiring numeric;
  v_shortfall jsonb;
begin
  if (amount > v_transferable or v_denials @> '[{"code": "insufficient_credits"}]') is not true then
    return v_denials;
  end if;
  v_expiring := account.available::numeric - v_transferable;
  account.available := least(account.available, v_transferable);
  v_shortfall := weir_private.shortfall(account, 'transfer', -amount);
  if v_expiring > 0 then
    v_shortfall :=
      weir_private.with_message(v_shortfall || jsonb_build_object('expiring', v_expiring));
  end if;
  return coalesce(jsonb_path_query_array(v_denials, '$[*] ? (@.code == "budget_exceeded")'), '[]')
    || v_shortfall;
end
$$;

create function weir_private.new_transfer_result(
  ok boolean, entry_id bigint, requested bigint, available bigint, minimum_balance bigint,
  balance bigint, replayed boolean, to_entry_id bigint, denials jsonb, retry_at timestamptz
) returns weir.transfer_result language sql immutable
return row(
  ok, entry_id, requested, available, minimum_balance, balance, replayed, to_entry_id, denials,
  retry_at);

-- Locks both owners, decides for the sender, and posts two entries that refer to each other. A
-- refusal is raised if `raising`, and is otherwise the result.
create function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.transfer_result
language plpgsql :by_key as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
  v_denials jsonb;
  v_result weir.transfer_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  bucket := weir_private.bucket_or_default(bucket);
  if not (description, metadata, idempotency_key, spender) is null then
    spender :=
      weir_private.check_write(description, metadata, idempotency_key, null, spender, null);
  end if;

  -- In sorted order, so that transfers in opposite directions cannot deadlock.
  if weir_private.valid_key('from_owner', from_owner) < weir_private.valid_key('to_owner', to_owner)
  then
    v_from := weir_private.open_account(from_owner, bucket);
    v_to := weir_private.open_account(to_owner, bucket);
  elsif from_owner > to_owner then
    v_to := weir_private.open_account(to_owner, bucket);
    v_from := weir_private.open_account(from_owner, bucket);
  else
    perform weir_private.bad_argument('same_owner', 'a transfer needs two different owners');
  end if;
  if idempotency_key is not null then
    v_request := weir_private.credit_request('transfer', bucket, amount, to_owner, spender);
    v_result := weir_private.replay(v_result, from_owner, idempotency_key, v_request);
    if v_result.replayed then
      return v_result;
    end if;
  end if;

  v_denials := weir_private.transfer_denials(v_from, amount, allow_overdraft, spender);
  if v_denials is not null then
    v_from.available := least(v_from.available, weir_private.transferable(v_from));
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_from, -amount, v_denials, raising)));
  end if;

  v_result := weir_private.new_transfer_result(
    ok => true, entry_id => v_from.next_id, requested => -amount, available => v_from.available,
    minimum_balance => v_from.minimum_balance,
    balance => weir_private.checked_sum(v_from.balance, -amount), replayed => false,
    to_entry_id => v_to.next_id, denials => '[]', retry_at => null);
  if v_to.balance > 9223372036854775807 - amount then
    perform weir_private.checked_sum(v_to.balance, amount);
  end if;
  v_from := weir_private.post_entry(
    v_from, 'transfer', -amount, description, metadata, spender,
    refers_to => v_result.to_entry_id, other_owner => to_owner);
  v_to := weir_private.post_entry(
    v_to, 'transfer', amount, description, metadata,
    refers_to => v_result.entry_id, other_owner => from_owner);
  if idempotency_key is not null then
    perform weir_private.remember(from_owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

create function weir.transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, spender, raising => true);
end
$$;

comment on function weir.transfer_credits is
'Moves credit that does not expire to the same bucket of another owner, as two linked entries.
Raises WR001 if the sender lacks it. The idempotency key belongs to the sender.';

create function weir.try_transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, spender, raising => false);
end
$$;

comment on function weir.try_transfer_credits is
'Like weir.transfer_credits, but returns a refusal as a row with `ok` false.';
