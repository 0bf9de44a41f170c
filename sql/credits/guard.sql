-- The decision: whether an account may take a change, and if not, why.

-- The overdraft guard. The call's own `allow_overdraft`, unless null, overrules the settings.
create function weir_private.passes_guard(
  account weir_private.account, change bigint, allow_overdraft boolean
) returns boolean language sql immutable
return change >= 0
  or coalesce(allow_overdraft, (account).allow_overdraft)
  or (account).available::numeric + change >= (account).minimum_balance;

-- The same, with the overage that the account may still use.
create function weir_private.passes_with_overage(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean
) returns boolean language sql stable
return weir_private.passes_guard(account, change, allow_overdraft)
  or (account).available::numeric + weir_private.overage_left(account, kind) + change
    >= (account).minimum_balance;

-- The denial with a sentence made from its figures.
create function weir_private.with_message(denial jsonb) returns jsonb
language plpgsql stable as $$
declare
  v_bucket text collate "C" := denial ->> 'bucket';
  v_money weir_private.credit_currencies := weir_private.find_currency(v_bucket);
  v_place text := format(
    '%s%s in bucket %s: tried to take %s', weir_private.quoted(denial ->> 'owner'),
    ', spender ' || nullif(denial ->> 'spender', '[]'), weir_private.quoted(v_bucket),
    weir_private.amount_text(v_money, -(denial -> 'requested')::numeric));
begin
  return denial || jsonb_build_object('message', case denial ->> 'code'
    when 'insufficient_credits' then format(
      'insufficient credits for %s, but %s is available%s%s%s', v_place,
      weir_private.amount_text(v_money, (denial -> 'available')::numeric),
      ', with ' || weir_private.amount_text(v_money, (denial -> 'overage_left')::numeric)
        || ' of overage left',
      ' and the minimum is '
        || weir_private.amount_text(v_money, nullif((denial -> 'minimum_balance')::numeric, 0)),
      '; another ' || weir_private.amount_text(v_money, (denial -> 'expiring')::numeric)
        || ' cannot be transferred, because it expires')
    else format(
      'budget exceeded for %s, but %s of %s per %s is used%s', v_place,
      weir_private.amount_text(v_money, (denial -> 'used')::numeric),
      weir_private.amount_text(v_money, (denial -> 'max')::numeric), denial ->> 'every',
      ' and ' || weir_private.amount_text(v_money, nullif((denial -> 'held')::numeric, 0))
        || ' is held')
  end);
end
$$;

-- The next renewal of the account's allowance, if the change would pass the guard after it.
create function weir_private.affordable_at(account weir_private.account, change bigint)
returns timestamptz language plpgsql stable as $$
declare
  v_renewal timestamptz;
begin
  select greatest(
    a.period_end, case when a.period_end <= account.at then
      weir_private.period_edge(a.anchor, a.every, a.time_zone, account.at, 1) end)
  into v_renewal from weir_private.credit_allowances a
  where a.owner = account.owner and a.bucket = account.bucket and not a.cancelled;

  if found then
    account := weir_private.view_account(account.owner, account.bucket, v_renewal);
    return case when weir_private.passes_with_overage(account, 'deduct', change, false)
      then v_renewal end;
  end if;
  return null;
end
$$;

-- The guard's denial. An allowance cannot be transferred, so its renewal is no help to a transfer.
create function weir_private.shortfall(account weir_private.account, kind text, change bigint)
returns jsonb language plpgsql stable as $$
begin
  return weir_private.with_message(jsonb_strip_nulls(jsonb_build_object(
    'code', 'insufficient_credits', 'owner', account.owner, 'bucket', account.bucket,
    'requested', change, 'available', account.available, 'minimum_balance', account.minimum_balance,
    'overage_left', case when weir_private.has_rule(account.rules, 'overage')
      then weir_private.overage_left(account, kind) end,
    'retry_at', case when kind <> 'transfer' and weir_private.has_rule(account.rules, 'allowance')
      then weir_private.utc_text(weir_private.affordable_at(account, change)) end)));
end
$$;

-- The slow path of denials_of. `except_hold` is the hold that the change would settle.
create function weir_private.list_denials(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean, spender text[],
  except_hold bigint
) returns jsonb language plpgsql stable as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change) then
    v_denials := weir_private.budget_denials(account, -change::numeric, spender, except_hold);
  end if;
  if not weir_private.passes_with_overage(account, kind, change, allow_overdraft) then
    v_denials := v_denials || weir_private.shortfall(account, kind, change);
  end if;
  return nullif(v_denials, '[]');
end
$$;

-- Every reason why the account may not take this signed change, budgets first; null if it may.
create function weir_private.denials_of(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean, spender text[]
) returns jsonb language sql stable
return case
  when weir_private.has_rule((account).rules, 'budgets')
    or not weir_private.passes_guard(account, change, allow_overdraft)
  then weir_private.list_denials(account, kind, change, allow_overdraft, spender, null)
end;

-- The result of a change that was allowed, given the account before it.
create function weir_private.credit_accepted(
  account weir_private.account, change bigint, entry_id bigint
) returns weir.credit_result language sql immutable
return weir_private.new_credit_result(
  ok => true, entry_id => entry_id, requested => change, available => (account).available,
  minimum_balance => (account).minimum_balance,
  balance => weir_private.checked_sum((account).balance, change));

-- Raises the first denial, as WR006 if it is a budget's and else as WR001, with the rest beside it.
create function weir_private.raise_denials(denials jsonb) returns void
language sql as $$
  select weir_private.refuse(
    case denials -> 0 ->> 'code' when 'budget_exceeded' then 'WR006' else 'WR001' end,
    denials -> 0 || jsonb_build_object(
      'denials', denials, 'retry_at', weir_private.utc_text(weir_private.lifted_at(denials))))
$$;

-- A refusal in either of its forms: raised, or returned as a row.
create function weir_private.refuse_change(
  account weir_private.account, change bigint, denials jsonb, raising boolean
) returns weir.credit_result language plpgsql as $$
begin
  if raising then
    perform weir_private.raise_denials(denials);
  end if;
  return weir_private.new_credit_result(
    ok => false, entry_id => null, requested => change, available => account.available,
    minimum_balance => account.minimum_balance, balance => account.balance, denials => denials,
    retry_at => weir_private.lifted_at(denials));
end
$$;

create function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null,
  spender text[] default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_account weir_private.account := weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now());
  v_spender text[] := weir_private.valid_spender(spender);
  v_denials jsonb :=
    weir_private.denials_of(v_account, 'deduct' collate "C", v_change, allow_overdraft, v_spender);
begin
  if v_denials is null then
    v_account.balance :=
      v_account.balance + weir_private.overage_for(v_account, 'deduct' collate "C", amount);
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.refuse_change(v_account, v_change, v_denials, raising => false);
end
$$;

comment on function weir.check_deduction is
'What weir.try_deduct_credits would answer now. Takes no lock and writes nothing.';
