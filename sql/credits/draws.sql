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
