-- A spend may be funded by entries that come just before it and refer to it: credit that had
-- expired unused when the work was done, and overage.

-- Notes credit that expired unused. Without `since`, it was there for all of its grant's life.
create function weir_private.keep_unused(
  owner text, bucket text, grant_id bigint, since timestamptz, until timestamptz, amount bigint,
  anchor timestamptz default null, every interval default null, time_zone text default null
) returns void language plpgsql as $$
begin
  since := coalesce(
    since, (select g.period_start from weir_private.credit_grants g
            where g.owner = keep_unused.owner and g.grant_id = keep_unused.grant_id),
    (weir_private.find_entry(owner, grant_id)).created_at);
  if amount > 0 and since < until then
    insert into weir_private.unused_credit as u (
      owner, bucket, until, grant_id, since, amount, anchor, every, time_zone)
    values (owner, bucket, until, grant_id, since, amount, anchor, every, time_zone)
    on conflict on constraint unused_credit_pkey do update set amount = u.amount + excluded.amount;
  end if;
end
$$;

create function weir_private.unused_at(owner text, bucket text, at timestamptz)
returns setof weir_private.unused_credit language sql stable as $$
  select * from weir_private.unused_credit u
  where u.owner = unused_at.owner and u.bucket = unused_at.bucket and u.since <= at and at < u.until
$$;

-- How much of `amount`, for work that was done at `at`, credit that has since expired would pay.
create function weir_private.revivable(account weir_private.account, amount bigint, at timestamptz)
returns bigint language plpgsql stable as $$
begin
  return (select least(revivable.amount, coalesce(sum(u.amount), 0))
          from weir_private.unused_at(account.owner, account.bucket, at) u);
end
$$;

-- The account as the guard should see it for such work. What is revived is its own, even in debt.
create function weir_private.with_revivable(
  account weir_private.account, amount bigint, at timestamptz
) returns weir_private.account language plpgsql stable as $$
begin
  amount := weir_private.revivable(account, amount, at);
  if amount > 0 then
    account.available := amount + greatest(
      account.available, account.minimum_balance - weir_private.overage_left(account, 'capture'));
    account.balance := greatest(account.balance + amount, account.available);
  end if;
  return account;
end
$$;

-- Takes that much out of the unused credit. Of idle periods, only the one of `at` pays.
create function weir_private.take_unused(
  account weir_private.account, amount bigint, at timestamptz, spend_id bigint
) returns void language plpgsql as $$
declare
  v_row weir_private.unused_credit;
  v_since timestamptz;
  v_until timestamptz;
begin
  for v_row in
    select * from weir_private.unused_at(account.owner, account.bucket, at) u
    order by u.until, u.grant_id, u.since
  loop
    delete from weir_private.unused_credit u
    where u.owner = account.owner and u.bucket = account.bucket and u.until = v_row.until
      and u.grant_id = v_row.grant_id and u.since = v_row.since;
    v_since := v_row.since;
    v_until := v_row.until;
    if v_row.every is not null then
      v_since := weir_private.period_edge(v_row.anchor, v_row.every, v_row.time_zone, at, 0);
      v_until := weir_private.period_edge(v_row.anchor, v_row.every, v_row.time_zone, at, 1);
      perform weir_private.keep_unused(
        v_row.owner, v_row.bucket, v_row.grant_id, span.since, span.until, v_row.amount,
        v_row.anchor, v_row.every, v_row.time_zone)
      from (values (v_row.since, v_since), (v_until, v_row.until)) span (since, until);
    end if;
    perform weir_private.keep_unused(
      v_row.owner, v_row.bucket, v_row.grant_id, v_since, v_until, v_row.amount - amount);
    insert into weir_private.revived_credit (owner, entry_id, until, grant_id, since, amount)
    values (v_row.owner, spend_id, v_until, v_row.grant_id, v_since, least(amount, v_row.amount));
    amount := amount - v_row.amount;
    exit when amount <= 0;
  end loop;
end
$$;

-- How much more overage the period allows, for a change of this kind.
create function weir_private.overage_left(account weir_private.account, kind text) returns bigint
language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances;
begin
  if kind in ('set', 'transfer') or not weir_private.has_rule(account.rules, 'overage') then
    return 0;
  end if;
  v_allowance := weir_private.stored_allowance(account.owner, account.bucket);
  return case
    when account.at >= v_allowance.period_end
      then case when v_allowance.cancelled then 0 else v_allowance.overage_max end
    when v_allowance.period_overage_max = 0 then 0  -- even after a refund of earlier overage
    else greatest(v_allowance.period_overage_max - v_allowance.overage, 0)
  end;
end
$$;

-- The overage that spending `amount` would take. It goes by the balance, not by what is available,
-- so that no overage is billed for credit which a hold then leaves unused.
create function weir_private.overage_for(account weir_private.account, kind text, amount bigint)
returns bigint language sql stable
return greatest(0, least(
  amount, weir_private.overage_left(account, kind),
  greatest((account).minimum_balance, 0) + amount::numeric - (account).balance))::bigint;

-- Posts an entry that funds a spend, or if negative takes that back, under an id of its own.
create function weir_private.post_funding(
  account weir_private.account, kind text, change bigint, spend_id bigint, spender text[]
) returns weir_private.account language plpgsql as $$
begin
  if change = 0 then
    return account;
  elsif kind = 'overage' then
    update weir_private.credit_allowances a set overage = a.overage + change
    where a.owner = account.owner and a.bucket = account.bucket;
  end if;
  perform weir_private.lock_owner(account.owner, ids => 1);
  return weir_private.post_entry(account, kind, change, spender => spender, refers_to => spend_id);
end
$$;

-- Funds the spend that is posted next.
create function weir_private.fund_spend(
  account weir_private.account, kind text, amount bigint, spender text[], occurred_at timestamptz
) returns weir_private.account language plpgsql as $$
declare
  v_revived bigint := case when occurred_at is null then 0
    else weir_private.revivable(account, amount, occurred_at) end;
  v_overage bigint := weir_private.overage_for(account, kind, amount - v_revived);
  v_spend_id bigint := account.next_id + (v_revived > 0)::integer + (v_overage > 0)::integer;
begin
  if v_revived > 0 then
    perform weir_private.take_unused(account, v_revived, occurred_at, v_spend_id);
  end if;
  account := weir_private.post_funding(account, 'expiry', v_revived, v_spend_id, spender);
  return weir_private.post_funding(account, 'overage', v_overage, v_spend_id, spender);
end
$$;
