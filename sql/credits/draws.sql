-- How spending goes through a bucket's grants: by priority, and then soonest expiry first. Credit
-- that has no grant comes last of priority 50. It reads only the grants that it needs.

-- Applies the draws that the account has summed to the row of its grant.
create function weir_private.save_draws(account weir_private.account) returns weir_private.account
language plpgsql as $$
begin
  update weir_private.credit_grants g set remaining = g.remaining - account.drawn
  where g.owner = account.owner and g.grant_id = account.grant_id;
  account.drawn := null;
  return account;
end
$$;

-- The grants with free credit that come after the one that the account is at.
create function weir_private.later_grants(account weir_private.account, after_priority integer)
returns table (grant_id bigint, expires_at timestamptz, free bigint, priority integer)
language sql stable as $$
  select g.grant_id, g.expires_at, g.free, g.priority
  from weir_private.live_grants(account.owner, account.bucket, account.at) g
  where g.free > 0 and (g.priority, g.expires_at, g.grant_id) > (
    after_priority, coalesce(account.grant_expires_at, '-infinity'), coalesce(account.grant_id, 0))
$$;

-- Takes `amount` from the free grants, as far as those reach, in the name of the account's next id.
-- With `held_until`, that is a hold's, and the credit is reserved rather than drawn. The account's
-- `available` is already lowered by it.
create function weir_private.take_from_grants(
  account weir_private.account, amount bigint, held_until timestamptz default null,
  lasting_only boolean default false
) returns weir_private.account language plpgsql as $$
declare
  v_priority integer := -1;
  v_is_late boolean := false;  -- past the credit that has no grant
  v_place integer := 0;
  v_part bigint;
begin
  while amount > 0 and account.grant_id is distinct from 0 loop
    if (account.grant_free > 0) is not true then
      if account.drawn is not null then
        account := weir_private.save_draws(account);
      end if;
      if v_priority < 0 and account.grant_id is not null then
        select g.priority into v_priority from weir_private.credit_grants g
        where g.owner = account.owner and g.grant_id = account.grant_id;
      end if;
      select g.grant_id, g.expires_at, g.free, g.priority
      into account.grant_id, account.grant_expires_at, account.grant_free, v_priority
      from weir_private.later_grants(account, v_priority) g
      where g.expires_at = 'infinity' or not lasting_only
      order by g.priority, g.expires_at, g.grant_id limit 1;
      if not found then
        account.grant_id := 0;
        exit;
      elsif v_priority > 50 and not v_is_late then
        v_is_late := true;
        select least(amount, sum(g.free) - account.available) into amount
        from weir_private.live_grants(account.owner, account.bucket, account.at) g;
        exit when amount <= 0;
      end if;
    end if;

    v_part := least(amount, account.grant_free);
    v_place := v_place + 1;
    if held_until is null then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
      values (account.owner, account.next_id, account.grant_id, false, -v_part, v_place);
      account.drawn := coalesce(account.drawn, 0) + v_part;
    else
      insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
      values (account.owner, account.grant_id, account.next_id, v_part, held_until);
    end if;
    account.grant_free := account.grant_free - v_part;
    amount := amount - v_part;
  end loop;

  if v_is_late and account.grant_id <> 0 then  -- The next spend must weigh that credit again.
    account := weir_private.save_account(account);
    account.grant_id := null;
    account.grant_expires_at := null;
    account.grant_free := null;
  end if;
  return account;
end
$$;

-- The id of the bucket's first grant, if that comes before the credit that has no grant, and has
-- `amount` free even if every hold has reserved from it. Nearly always it does.
create function weir_private.ample_grant(account weir_private.account, amount bigint)
returns setof bigint language sql stable as $$
  select g.grant_id from (
    select f.grant_id, f.priority, f.remaining from weir_private.credit_grants f
    where f.owner = account.owner and f.bucket = account.bucket and f.live
    order by f.priority, f.expires_at, f.grant_id limit 1) g
  where g.priority <= 50 and g.remaining - amount >= account.balance::numeric - account.available
$$;

-- Reserves grants for the hold being opened. The account's `available` is already lowered by it.
create function weir_private.reserve_from_grants(
  account weir_private.account, amount bigint, held_until timestamptz
) returns weir_private.account language plpgsql as $$
begin
  insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
  select account.owner, ample, account.next_id, amount, held_until
  from weir_private.ample_grant(account, 0) ample;
  return case when found then account
    else weir_private.take_from_grants(account, amount, held_until) end;
end
$$;

-- Pays for the entry being posted.
create function weir_private.pay_from_grants(
  account weir_private.account, amount bigint, lasting_only boolean
) returns weir_private.account language plpgsql as $$
declare
  v_grant_id bigint;
begin
  if (account.defers, account.grant_id) is null and not lasting_only then
    update weir_private.credit_grants g set remaining = g.remaining - amount
    where g.owner = account.owner
      and g.grant_id = (select ample from weir_private.ample_grant(account, amount) ample)
    returning g.grant_id into v_grant_id;
    if found then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
      values (account.owner, account.next_id, v_grant_id, false, -amount, 1);
      return account;
    end if;
  end if;

  account := weir_private.take_from_grants(account, amount, null, lasting_only);
  if account.grant_id = 0 and account.available < account.balance then  -- the rest is reserved
    perform weir_private.cover_debt(account, account.next_id, spent => amount);
  end if;
  return account;
end
$$;
