-- Settling a hold. A release is a capture of nothing.

-- How much of a capture at `at` is spared the guard, which the hold passed when it was placed.
create function weir_private.covered_by(hold weir_private.credit_holds, at timestamptz)
returns bigint language sql immutable
return case when (hold).captured is null and at < (hold).expires_at then (hold).amount else 0 end;

-- Why `amount` may not be captured; null if it may. What the hold covers is never refused.
create function weir_private.capture_denials(
  hold weir_private.credit_holds, account weir_private.account, amount bigint,
  allow_overdraft boolean
) returns jsonb language sql stable
return case when amount > weir_private.covered_by(hold, (account).at) then
  weir_private.list_denials(
    account, 'capture', -amount, allow_overdraft, (hold).spender, except_hold => (hold).hold_id)
end;

-- Frees the hold's reservations, and deducts `amount` without asking.
create function weir_private.write_capture(
  hold weir_private.credit_holds, account weir_private.account, amount bigint, description text,
  metadata jsonb, occurred_at timestamptz default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, -amount, null);
  v_may_lose_some boolean;
begin
  if account.has_grants then
    delete from weir_private.credit_pins p where p.owner = hold.owner and p.hold_id = hold.hold_id;
    select g.expires_at <= account.at into v_may_lose_some from weir_private.credit_grants g
    where g.owner = hold.owner and g.live order by g.expires_at limit 1;
    if not v_may_lose_some then
      select weir_private.excess(a) > 0 into v_may_lose_some
      from weir_private.credit_allowances a where a.owner = hold.owner and a.bucket = hold.bucket;
    end if;
  end if;

  if amount > 0 then
    account := weir_private.post_entry(
      account, 'capture', -amount, coalesce(description, hold.description),
      coalesce(metadata, hold.metadata), hold.spender, refers_to => hold.hold_id,
      extras => weir_private.new_extras(occurred_at => occurred_at));
    v_result := weir_private.as_posted(v_result, account);
  end if;
  if v_may_lose_some then
    v_result.balance := weir_private.settled_balance(account);
  end if;
  return v_result;
end
$$;

-- Captures `amount` of a hold, or replays the same capture. A refusal leaves the hold as it was.
-- `caller` and `raising` are as in change_balance.
create function weir_private.settle_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  -- A hold's bucket is fixed. The rest may change until the owner is locked, so it is read again.
  v_account weir_private.account :=
    weir_private.open_account(owner, (weir_private.find_hold(owner, hold_id)).bucket);
  v_hold weir_private.credit_holds := weir_private.find_hold(owner, hold_id);
  v_denials jsonb;
  v_result weir.credit_result;
begin
  if not (description, metadata, allow_overdraft) is null then
    perform weir_private.check_write(description, metadata, null, allow_overdraft, null, caller);
  end if;
  amount := weir_private.valid_number('amount', coalesce(amount, v_hold.amount), 0);
  if v_hold.captured = amount then
    return weir_private.as_replay(null::weir.credit_result, v_hold.settlement);
  elsif v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  end if;

  v_account.available := v_account.available + weir_private.covered_by(v_hold, v_account.at);
  v_denials := weir_private.capture_denials(v_hold, v_account, amount, allow_overdraft);
  if v_denials is not null then
    return weir_private.refuse_change(v_account, -amount, v_denials, raising);
  end if;
  v_result := weir_private.write_capture(v_hold, v_account, amount, description, metadata);
  update weir_private.credit_holds h
  set captured = settle_hold.amount, settlement = to_jsonb(v_result)
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  return v_result;
end
$$;

-- Both forms of weir.capture_hold, with the role that called them.
create function weir_caller.capture_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, raising boolean
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising);

create function weir.capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.capture_hold(
    owner, hold_id, amount, allow_overdraft, description, metadata, raising => true);
end
$$;

comment on function weir.capture_hold is
'Deducts `amount`, by default all that was held, and frees the rest. Any excess over the hold meets
the guard and the budgets, and so does everything once the hold has lapsed; a refusal is raised, and
leaves the hold as it was. The same settlement again is a replay.';

create function weir.try_capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.capture_hold(
    owner, hold_id, amount, allow_overdraft, description, metadata, raising => false);
end
$$;

comment on function weir.try_capture_hold is
'Like weir.capture_hold, but returns a refusal as a row with `ok` false.';

create function weir.release_hold(owner text, hold_id bigint) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.settle_hold(
    owner collate "C", hold_id, amount => 0, allow_overdraft => null, description => null,
    metadata => null, caller => null, raising => true);
end
$$;

comment on function weir.release_hold is 'Frees all of a hold.';
