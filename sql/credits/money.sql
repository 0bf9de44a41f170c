create type weir.money_result as (
  ok boolean,
  entry_id bigint,
  requested numeric,
  available numeric,
  minimum_balance numeric,
  balance numeric,
  replayed boolean,
  currency text,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.money_result is 'The columns of weir.credit_result in whole currency units.';

-- change_balance for a money bucket: the amount, the result and a refusal are in whole currency
-- units, and the ledger is in minor ones.
create function weir_private.change_money(
  operation text, owner text, amount numeric, currency text, description text, bucket text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, terms weir_private.grant_terms,
  spender text[], caller name, raising boolean
) returns weir.money_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text := weir_private.bucket_or_default(bucket);
  v_unit numeric;
  v_minor weir.credit_result;
  v_result weir.money_result;
begin
  perform weir_private.lock_currency(v_bucket);
  v_unit := weir_private.minor_unit(v_bucket, currency);

  v_minor := weir_private.change_balance(
    operation, owner, weir_private.in_minor_units(amount, v_unit), description, v_bucket, metadata,
    idempotency_key, allow_overdraft, terms, spender, caller, raising => false);
  v_result.ok := v_minor.ok;
  v_result.entry_id := v_minor.entry_id;
  v_result.requested := v_minor.requested * v_unit;
  v_result.available := v_minor.available * v_unit;
  v_result.minimum_balance := v_minor.minimum_balance * v_unit;
  v_result.balance := v_minor.balance * v_unit;
  v_result.replayed := v_minor.replayed;
  v_result.currency := currency;
  v_result.denials :=
    case when v_minor.ok then '[]' else weir_private.denials_in_units(v_minor.denials, v_unit) end;
  v_result.retry_at := v_minor.retry_at;

  if raising and not v_result.ok then
    perform weir_private.raise_denials(v_result.denials);
  end if;
  return v_result;
end
$$;

create function weir.money_balance(
  owner text, currency text, bucket text default 'default', as_of timestamptz default null
) returns numeric
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select weir.credit_balance(owner, bucket, as_of)
    * weir_private.minor_unit(weir_private.bucket_or_default(bucket) collate "C", currency)
$$;

comment on function weir.money_balance is 'weir.credit_balance, for a money bucket.';

create function weir.add_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null, priority integer default null,
  starts_at timestamptz default null, category text default null
) returns setof weir.money_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.change_money(
    'add', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
    null, weir_private.terms_of(expires_at, priority, starts_at, category), spender => null,
    caller => null, raising => true);
end
$$;

comment on function weir.add_money is 'weir.add_credits, for a money bucket.';

-- Both forms of weir.deduct_money, with the role that called them.
create function weir_caller.deduct_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.deduct_money is 'weir.deduct_credits, for a money bucket.';

create function weir.try_deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_deduct_money is 'weir.try_deduct_credits, for a money bucket.';

-- Both forms of weir.modify_money, with the role that called them.
create function weir_caller.modify_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.modify_money is 'weir.modify_credits, for a money bucket.';

create function weir.try_modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_modify_money is 'weir.try_modify_credits, for a money bucket.';

-- Both forms of weir.set_money, with the role that called them.
create function weir_caller.set_money(
  owner text, balance numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, null, current_user, raising);

create function weir.set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_money(
    owner, balance, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.set_money is 'weir.set_credits, for a money bucket.';

create function weir.try_set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_money(
    owner, balance, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_set_money is 'weir.try_set_credits, for a money bucket.';
