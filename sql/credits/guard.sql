create type weir.credit_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean
);

comment on type weir.credit_result is
'`requested` is the signed change. `available` is what the bucket had when the guard decided, less
open holds. `balance` is what the call left. `entry_id` is null if no entry was written.';

-- The overdraft guard: whether the account may take this signed change. The call's own
-- `allow_overdraft`, unless null, overrules the settings.
create function weir_private.passes_guard(
  account weir_private.account, change bigint, allow_overdraft boolean
) returns boolean language sql immutable
return change >= 0
  or coalesce(allow_overdraft, (account).allow_overdraft)
  or (account).available::numeric + change >= (account).minimum_balance;

-- The value as a bigint. Raises balance_overflow where the cast would raise an error with no code.
create function weir_private.checked_bigint(value numeric) returns bigint
language plpgsql immutable as $$
begin
  if value not between -9223372036854775808 and 9223372036854775807 then
    perform weir_private.bad_argument(
      'balance_overflow', 'the change would take the balance out of the range of bigint');
  end if;
  return value::bigint;
end
$$;

-- The result of a change that passed the guard. Raises balance_overflow; numbers of opposite signs
-- cannot overflow, which spares most deductions that check.
create function weir_private.credit_accepted(
  account weir_private.account, change bigint, entry_id bigint
) returns weir.credit_result language plpgsql immutable as $$
declare
  v_result weir.credit_result;
begin
  v_result.ok := true;
  v_result.entry_id := entry_id;
  v_result.requested := change;
  v_result.available := account.available;
  v_result.minimum_balance := account.minimum_balance;
  v_result.replayed := false;
  if (account.balance < 0) <> (change < 0) then
    v_result.balance := account.balance + change;
  else
    v_result.balance := weir_private.checked_bigint(account.balance::numeric + change);
  end if;
  return v_result;
end
$$;

-- The result of a change that the guard refused, which leaves the balance as it was.
create function weir_private.credit_refused(account weir_private.account, change bigint)
returns weir.credit_result language plpgsql immutable as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, 0, null);
begin
  v_result.ok := false;
  v_result.requested := change;
  return v_result;
end
$$;

-- Why a change was refused, as a denial: `code`, `message` and the figures.
create function weir_private.shortfall(
  owner text, bucket text, requested numeric, available numeric, minimum_balance numeric
) returns jsonb language sql stable
return jsonb_build_object(
  'code', 'insufficient_credits',
  'message',
    format('insufficient credits for %s in bucket %s: tried to take %s, but %s is available',
           weir_private.quoted(owner), weir_private.quoted(bucket), -requested, available)
    || case when minimum_balance <> 0 then ' and the minimum is ' || minimum_balance else '' end,
  'owner', owner, 'bucket', bucket, 'requested', requested, 'available', available,
  'minimum_balance', minimum_balance);

-- A refusal in either of its forms: raised, or returned as a row.
create function weir_private.refuse_change(
  account weir_private.account, change bigint, raising boolean
) returns weir.credit_result language plpgsql as $$
begin
  if raising then
    perform weir_private.refuse('WR001', weir_private.shortfall(
      account.owner, account.bucket, change, account.available, account.minimum_balance));
  end if;
  return weir_private.credit_refused(account, change);
end
$$;

create function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_account weir_private.account := weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now());
begin
  if weir_private.passes_guard(v_account, v_change, allow_overdraft) then
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.credit_refused(v_account, v_change);
end
$$;

comment on function weir.check_deduction is
'What weir.try_deduct_credits would answer now. Takes no lock and writes nothing.';
