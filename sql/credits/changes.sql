-- Add, deduct, modify and set: one function, which differs by how the amount is read.

-- Always raises. It has a result type so that valid_amount can use it in an expression.
create function weir_private.reject_zero() returns bigint
language plpgsql as $$
begin
  perform weir_private.bad_argument('invalid_amount', 'amount must not be zero');
  return null;
end
$$;

-- Returns the amount if the operation takes it, and otherwise raises.
create function weir_private.valid_amount(operation text, amount bigint) returns bigint
language sql
return case
  when operation in ('add', 'deduct') then weir_private.valid_number('amount', amount, 1)
  when operation = 'set' then weir_private.valid_number('balance', amount, -9223372036854775808)
  when amount = 0 then weir_private.reject_zero()
  else weir_private.valid_number('amount', amount, -9223372036854775808)
end;

-- Applies one change to an open account: replays a repeated key, or decides and posts the entry.
-- `operation` is add, deduct, modify or set. A refusal is raised if `raising`, and is otherwise the
-- result.
create function weir_private.apply_change(
  inout account weir_private.account, operation text, amount bigint, description text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, terms weir_private.grant_terms,
  spender text[], raising boolean, out result weir.credit_result
) language plpgsql as $$
declare
  v_request jsonb;
  v_change bigint;
  v_denials jsonb;
begin
  if idempotency_key is not null then
    v_request := weir_private.credit_request(operation, account.bucket, amount, null, spender);
    result := weir_private.replay(result, account.owner, idempotency_key, v_request);
    if result.replayed then
      return;
    end if;
  end if;

  v_change := case operation
    when 'deduct' then -amount
    when 'set' then weir_private.checked_bigint(amount::numeric - account.balance)
    else amount
  end;
  if account.defers and not weir_private.passes_guard(account, v_change, allow_overdraft) then
    account := weir_private.save_account(account);  -- the denial reads the grants
  end if;
  v_denials := weir_private.denials_of(account, operation, v_change, allow_overdraft, spender);
  if v_denials is not null then
    result := weir_private.refuse_change(account, v_change, v_denials, raising);
    return;
  end if;

  result := weir_private.credit_accepted(
    account, v_change, case when v_change <> 0 then account.next_id end);
  if not terms is null then
    account := weir_private.post_addition(account, v_change, description, metadata, terms);
    result := weir_private.as_posted(result, account);
  elsif v_change <> 0 then
    account :=
      weir_private.post_entry(account, operation, v_change, description, metadata, spender);
    if account.balance <> result.balance then
      result := weir_private.as_posted(result, account);
    end if;
  end if;
  if idempotency_key is not null then
    perform weir_private.remember(account.owner, idempotency_key, v_request, to_jsonb(result));
  end if;
end
$$;

-- Checks the arguments, locks the owner, and applies the change. `caller` is the role that must be
-- allowed an overdraft that the call asks for. A refusal is raised if `raising`.
create function weir_private.change_balance(
  operation text, owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, terms weir_private.grant_terms,
  spender text[], caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  if (amount > 0) is not true then
    amount := weir_private.valid_amount(operation, amount);
  end if;
  if not (description, metadata, idempotency_key, allow_overdraft, spender) is null then
    spender := weir_private.check_write(
      description, metadata, idempotency_key, allow_overdraft, spender, caller);
  end if;

  return (weir_private.apply_change(
    weir_private.open_account(
      weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket)),
    operation, amount, description, metadata, idempotency_key, allow_overdraft, terms, spender,
    raising)).result;
end
$$;
