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
  status text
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

-- Sets aside the grants that a deduction of this amount would have taken.
create function weir_private.reserve_grants(
  account weir_private.account, amount bigint, held_until timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
  select account.owner, g.grant_id, account.next_id, least(g.ends, amount) - g.starts, held_until
  from weir_private.grants_in_line(account.owner, account.bucket, account.at) g
  where g.starts < amount;
end
$$;

-- Locks the owner, replays a repeated key, asks the guard, and stores the hold with its
-- reservations. `caller` and `raising` are as in change_credits.
create function weir_private.place_hold(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, caller name, raising boolean
) returns weir.hold_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_result weir.hold_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  ttl := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  perform weir_private.check_write(description, metadata, idempotency_key, allow_overdraft, caller);

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));
  v_request := weir_private.credit_request('hold', v_account.bucket, amount);
  v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
  if v_result.replayed then
    select h.expires_at, weir_private.hold_status(h.captured, h.expires_at, v_account.at)
    into v_result.expires_at, v_result.status
    from weir_private.credit_holds h
    where h.owner = v_account.owner and h.hold_id = v_result.hold_id;
    return v_result;
  end if;

  if not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_account, -amount, raising)));
  end if;
  perform weir_private.checked_bigint(v_account.available::numeric - amount);

  v_result := jsonb_populate_record(
    v_result, to_jsonb(weir_private.credit_accepted(v_account, 0, null)));
  v_result.requested := -amount;
  v_result.hold_id := v_account.next_id;
  v_result.expires_at := weir_private.add_utc(v_account.at, ttl);
  v_result.status := 'open';
  perform weir_private.note_extras(owner, v_account.bucket);
  insert into weir_private.credit_holds (
    owner, hold_id, bucket, amount, description, metadata, created_at, expires_at)
  values (
    owner, v_result.hold_id, v_account.bucket, amount, description, metadata, v_account.at,
    v_result.expires_at);
  if v_account.has_grants then
    perform weir_private.reserve_grants(v_account, amount, v_result.expires_at);
  end if;

  perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

-- Both forms of weir.hold_credits, with the role that called them.
create function weir_caller.hold_credits(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  current_user, raising);

create function weir.hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.hold_credits is
'Reserves an amount until it is captured or released, or `ttl` passes. That lowers what is
available, but not the balance. Raises WR001 if a deduction of the amount would be refused.';

create function weir.try_hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_hold_credits is
'Like weir.hold_credits, but returns a refusal as a row with `ok` false.';

-- Returns a hold, or raises unknown_hold. Locks its owner first, so that it cannot change after it
-- is read.
create function weir_private.lock_hold(owner text, hold_id bigint)
returns weir_private.credit_holds language plpgsql as $$
declare
  v_hold weir_private.credit_holds;
begin
  hold_id := weir_private.valid_number('hold_id', hold_id, 1);
  perform weir_private.lock_owner(weir_private.valid_key('owner', owner), ids => 0);

  select * into v_hold from weir_private.credit_holds h
  where h.owner = lock_hold.owner and h.hold_id = lock_hold.hold_id;
  if not found then
    perform weir_private.bad_argument(
      'unknown_hold', format('%s has no hold %s', weir_private.quoted(owner), hold_id));
  end if;
  return v_hold;
end
$$;

-- Raises hold_settled, and says how the hold was settled.
create function weir_private.reject_settled(hold weir_private.credit_holds) returns void
language sql as $$
  select weir_private.bad_argument(
    'hold_settled',
    format('hold %s was already %s', hold.hold_id,
           case hold.captured when 0 then 'released' else 'captured for ' || hold.captured end),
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
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
  captured, description, metadata, created_at, expires_at
from weir_private.credit_holds;

comment on view weir.credit_holds is 'Every hold. `status` is open, lapsed, captured or released.';
