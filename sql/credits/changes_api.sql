-- The public forms of change_balance. Each returns a set of one row, since PostgreSQL would
-- otherwise run `select (f()).*`, and so the write, once for each column.

create function weir.add_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null, priority integer default null,
  starts_at timestamptz default null, category text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.change_balance(
    'add', owner collate "C", amount, description, bucket, metadata, idempotency_key, null,
    weir_private.terms_of(expires_at, priority, starts_at, category), spender => null,
    caller => null, raising => true);
end
$$;

comment on function weir.add_credits is
'Adds a positive amount. With `expires_at`, what is left of it then leaves the balance. Credit of
a lower `priority`, from 0 to 100 and by default 50, is spent first. With a `starts_at` to come, it
joins the balance then, and `entry_id` stands for it. `category` names it in reports.';

-- Both forms of weir.deduct_credits, with the role that called them.
create function weir_caller.deduct_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, spender text[], raising boolean
) returns weir.credit_result language sql
return weir_private.change_balance(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.deduct_credits is
'Deducts a positive amount. Raises WR006 if a budget of the spender has no room for it, or else
WR001 if it would leave the bucket below its minimum.';

create function weir.try_deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_deduct_credits is
'Like weir.deduct_credits, but returns a refusal as a row with `ok` false.';

-- Both forms of weir.modify_credits, with the role that called them.
create function weir_caller.modify_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, spender text[], raising boolean
) returns weir.credit_result language sql
return weir_private.change_balance(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.modify_credits is
'Applies a signed, non-zero amount. A negative one meets the guard.';

create function weir.try_modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_modify_credits is
'Like weir.modify_credits, but returns a refusal as a row with `ok` false.';

-- Both forms of weir.set_credits, with the role that called them.
create function weir_caller.set_credits(
  owner text, balance bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, raising boolean
) returns weir.credit_result language sql
return weir_private.change_balance(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, null, current_user, raising);

create function weir.set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_credits(
    owner, balance, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.set_credits is
'Appends the difference to the given balance, if any. A negative difference meets the guard.';

create function weir.try_set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_credits(
    owner, balance, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_set_credits is
'Like weir.set_credits, but returns a refusal as a row with `ok` false.';
