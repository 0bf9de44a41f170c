-- How spending goes through a bucket's grants, soonest expiry first. It reads only those it needs.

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

-- Takes `amount` from the free grants, as far as those reach, in the name of the account's next id.
-- With `held_until`, that is a hold's, and the credit is reserved rather than drawn.
create function weir_private.take_from_grants(
  account weir_private.account, amount bigint, held_until timestamptz default null
) returns weir_private.account language plpgsql as $$
declare
  v_part bigint;
begin
  loop
    if (account.grant_free > 0) is not true then
      if account.drawn is not null then
        account := weir_private.save_draws(account);
      end if;
      exit when account.grant_id = 0;
      select g.grant_id, g.expires_at, g.free
      into account.grant_id, account.grant_expires_at, account.grant_free
      from weir_private.live_grants(account.owner, account.bucket, account.at) g
      where (g.expires_at, g.grant_id)
              > (coalesce(account.grant_expires_at, '-infinity'), coalesce(account.grant_id, 0))
        and g.free > 0
      order by g.expires_at, g.grant_id limit 1;
      if not found then
        account.grant_id := 0;
        exit;
      end if;
    end if;

    v_part := least(amount, account.grant_free);
    if held_until is null then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
      values (account.owner, account.next_id, account.grant_id, false, -v_part);
      account.drawn := coalesce(account.drawn, 0) + v_part;
    else
      insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
      values (account.owner, account.grant_id, account.next_id, v_part, held_until);
    end if;
    account.grant_free := account.grant_free - v_part;
    exit when amount = v_part;
    amount := amount - v_part;
  end loop;
  return account;
end
$$;

-- Pays for the entry being posted. Nearly always nothing is held and the first grant has enough,
-- which takes one statement.
create function weir_private.pay_from_grants(account weir_private.account, amount bigint)
returns weir_private.account language plpgsql as $$
declare
  v_grant_id bigint;
begin
  if account.available = account.balance and account.defers is null then
    update weir_private.credit_grants g set remaining = g.remaining - amount
    where g.owner = account.owner and g.remaining >= amount and g.grant_id = (
      select f.grant_id from weir_private.credit_grants f
      where f.owner = account.owner and f.bucket = account.bucket and f.live
      order by f.expires_at, f.grant_id limit 1)
    returning g.grant_id into v_grant_id;
    if found then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
      values (account.owner, account.next_id, v_grant_id, false, -amount);
      return account;
    end if;
  end if;

  account := weir_private.take_from_grants(account, amount);
  if account.grant_id = 0 and account.available < account.balance then  -- the rest is reserved
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, account.balance);
  end if;
  return account;
end
$$;
