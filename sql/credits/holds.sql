create type weir.hold_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  hold_id bigint,
  expires_at timestamptz,
  status text,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.hold_result is
'The columns of weir.credit_result, and the hold. A hold writes no entry, so `entry_id` is null.
`status` is open, lapsed, captured or released. In a replay, it and `expires_at` are as of now.';

-- What has become of a hold by `at`: open, lapsed, captured or released.
create function weir_private.hold_status(captured bigint, expires_at timestamptz, at timestamptz)
returns text language sql immutable
return case
  when captured > 0 then 'captured'
  when captured = 0 then 'released'
  when expires_at <= at then 'lapsed'
  else 'open'
end;

create function weir_private.new_hold_result(
  ok boolean, entry_id bigint, requested bigint, available bigint, minimum_balance bigint,
  balance bigint, replayed boolean, hold_id bigint, expires_at timestamptz, status text,
  denials jsonb, retry_at timestamptz
) returns weir.hold_result language sql immutable
return row(
  ok, entry_id, requested, available, minimum_balance, balance, replayed, hold_id, expires_at,
  status, denials, retry_at);

-- Stores a hold that denials_of has allowed, and reserves the grants that a deduction would take.
create function weir_private.open_hold(
  account weir_private.account, amount bigint, ttl interval, description text, metadata jsonb,
  spender text[]
) returns weir.hold_result language plpgsql as $$
declare
  v_until timestamptz := weir_private.add_utc(account.at, ttl);
  v_result weir.hold_result := weir_private.new_hold_result(
    ok => true, entry_id => null, requested => -amount, available => account.available,
    minimum_balance => account.minimum_balance, balance => account.balance, replayed => false,
    hold_id => account.next_id, expires_at => v_until, status => 'open', denials => '[]',
    retry_at => null);
begin
  account.available := weir_private.checked_sum(account.available, -amount);
  insert into weir_private.credit_holds (
    owner, hold_id, bucket, amount, description, metadata, created_at, expires_at, spender)
  values (
    account.owner, account.next_id, account.bucket, amount, description, metadata, account.at,
    v_until, spender);

  if account.has_grants and amount > 0 then
    account := weir_private.reserve_from_grants(account, amount, v_until);
  end if;
  if not weir_private.has_rule(account.rules, 'holds') then
    perform weir_private.note_rule(account.owner, account.bucket, 'holds', true);
  end if;
  return v_result;
end
$$;

-- Locks the owner, replays a repeated key, decides, and opens the hold. `caller` and `raising` are
-- as in change_balance.
create function weir_private.place_hold(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], caller name, raising boolean
) returns weir.hold_result
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_denials jsonb;
  v_result weir.hold_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  ttl := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  if not (description, metadata, idempotency_key, allow_overdraft, spender) is null then
    spender := weir_private.check_write(
      description, metadata, idempotency_key, allow_overdraft, spender, caller);
  end if;

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));
  if idempotency_key is not null then
    v_request := weir_private.credit_request('hold', v_account.bucket, amount, null, spender);
    v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
    if v_result.replayed then
      select h.expires_at, weir_private.hold_status(h.captured, h.expires_at, v_account.at)
      into v_result.expires_at, v_result.status
      from weir_private.credit_holds h
      where h.owner = v_account.owner and h.hold_id = v_result.hold_id;
      return v_result;
    end if;
  end if;

  v_denials := weir_private.denials_of(v_account, 'hold', -amount, allow_overdraft, spender);
  if v_denials is not null then
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_account, -amount, v_denials, raising)));
  end if;

  v_result := weir_private.open_hold(v_account, amount, ttl, description, metadata, spender);
  if idempotency_key is not null then
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

-- An empty hold, for work that reserved nothing to be billed to. The key finds it again.
create function weir_private.hold_nothing(
  owner text, bucket text, spender text[], idempotency_key text
) returns weir.hold_result language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(owner, bucket);
  v_request jsonb := weir_private.credit_request('hold', bucket, 0, null, spender);
  v_result weir.hold_result;
begin
  v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
  if v_result.replayed is null then
    v_result := weir_private.open_hold(v_account, 0, '15 minutes', null, null, spender);
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

-- Both forms of weir.hold_credits, with the role that called them.
create function weir_caller.hold_credits(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  spender, current_user, raising);

create function weir.hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.hold_credits is
'Reserves an amount until it is captured or released, or `ttl` passes. That lowers what is
available, but not the balance. It is refused as a deduction of the amount would be.';

create function weir.try_hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_hold_credits is
'Like weir.hold_credits, but returns a refusal as a row with `ok` false.';

-- One of the owner's holds. Raises unknown_hold if there is none.
create function weir_private.find_hold(owner text, hold_id bigint) returns weir_private.credit_holds
language plpgsql stable as $$
declare
  v_hold weir_private.credit_holds;
begin
  select * into v_hold from weir_private.credit_holds h
  where h.owner = find_hold.owner and h.hold_id = find_hold.hold_id;
  if not found then
    perform weir_private.bad_argument('unknown_hold', format(
      '%s has no hold %s', weir_private.quoted(weir_private.valid_key('owner', owner)),
      weir_private.valid_number('hold_id', hold_id, 1)));
  end if;
  return v_hold;
end
$$;

-- The same, but locks its owner first, so that it cannot change after it is read.
create function weir_private.lock_hold(owner text, hold_id bigint)
returns weir_private.credit_holds language plpgsql as $$
begin
  perform weir_private.lock_owner(weir_private.valid_key('owner', owner), ids => 0);
  return weir_private.find_hold(owner, hold_id);
end
$$;

-- Raises hold_settled, and says how the hold was settled.
create function weir_private.reject_settled(hold weir_private.credit_holds) returns void
language sql as $$
  select weir_private.bad_argument(
    'hold_settled',
    format('hold %s was already %s', hold.hold_id, case hold.captured
      when 0 then 'released'
      else 'captured for '
        || weir_private.amount_text(weir_private.find_currency(hold.bucket), hold.captured)
    end),
    jsonb_build_object('hold_id', hold.hold_id, 'captured', hold.captured))
$$;

-- Keeps a locked hold and its reservations for at least `ttl` after `at`, and returns when it will
-- lapse. Raises hold_settled or hold_lapsed unless it is open.
create function weir_private.prolong_hold(
  hold weir_private.credit_holds, ttl interval, at timestamptz
) returns timestamptz language plpgsql as $$
declare
  v_until timestamptz := greatest(
    hold.expires_at, weir_private.add_utc(at, weir_private.valid_duration('ttl', ttl)));
begin
  if hold.captured is not null then
    perform weir_private.reject_settled(hold);
  elsif at >= hold.expires_at then
    perform weir_private.bad_argument(
      'hold_lapsed',
      format('hold %s lapsed at %s', hold.hold_id, weir_private.utc_text(hold.expires_at)));
  end if;

  update weir_private.credit_holds h set expires_at = v_until
  where h.owner = hold.owner and h.hold_id = hold.hold_id;
  update weir_private.credit_pins p set held_until = v_until
  where p.owner = hold.owner and p.hold_id = hold.hold_id;
  return v_until;
end
$$;

create function weir.extend_hold(owner text, hold_id bigint, ttl interval) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_hold weir_private.credit_holds := weir_private.lock_hold(owner collate "C", hold_id);
begin
  return weir_private.prolong_hold(v_hold, ttl, weir_private.now());
end
$$;

comment on function weir.extend_hold is
'Keeps an open hold for at least `ttl` from now, and returns when it will lapse.';

create view weir.credit_holds as
select
  owner, hold_id, bucket, amount,
  weir_private.hold_status(captured, expires_at, (select weir_private.now())) as status,
  captured, description, metadata, created_at, expires_at, spender
from weir_private.credit_holds;

comment on view weir.credit_holds is 'Every hold. `status` is open, lapsed, captured or released.';
