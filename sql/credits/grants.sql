-- Grants: additions that expire, or have a priority or a category. Other credit needs no tracking,
-- since it is the balance less what the grants have left.

create function weir_private.needs_grant(expires_at timestamptz, priority integer, category text)
returns boolean language sql immutable
return expires_at is not null or priority <> 50 or category is not null;

-- A bucket's grants with credit left. `free` leaves out what open holds have reserved.
create function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (
  grant_id bigint, priority integer, expires_at timestamptz, remaining bigint, free bigint
) language sql stable as $$
  select g.grant_id, g.priority, g.expires_at, g.remaining,
         greatest(g.remaining - reserved.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = live_grants.owner and p.grant_id = g.grant_id and p.held_until > at
  ) reserved
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

-- What a grant has left, as stored; `otherwise` if there is no such grant.
create function weir_private.left_in_grant(owner text, grant_id bigint, otherwise bigint default 0)
returns bigint language plpgsql stable as $$
begin
  return coalesce(
    (select g.remaining from weir_private.credit_grants g
     where g.owner = left_in_grant.owner and g.grant_id = left_in_grant.grant_id), otherwise);
end
$$;

-- All null if there is none with this id.
create function weir_private.scheduled_credit(owner text, addition_id bigint)
returns weir_private.scheduled_credits language plpgsql stable as $$
declare
  v_addition weir_private.scheduled_credits;
begin
  select * into v_addition from weir_private.scheduled_credits s
  where s.owner = scheduled_credit.owner and s.addition_id = scheduled_credit.addition_id;
  return v_addition;
end
$$;

-- Stores a draw, and applies it: what an entry took from a grant (negative) or gave to it.
create function weir_private.record_draw(
  owner text, entry_id bigint, grant_id bigint, amount bigint, covers_debt boolean default false,
  place integer default null
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
  values (owner, entry_id, grant_id, covers_debt, amount, place);

  update weir_private.credit_grants g set remaining = g.remaining + amount
  where g.owner = record_draw.owner and g.grant_id = record_draw.grant_id;
end
$$;

-- What a spend has taken from each grant and not had refunded. `place` is the order of taking.
create function weir_private.net_draws(owner text, entry_id bigint)
returns table (grant_id bigint, amount numeric, place integer) language sql stable as $$
  select d.grant_id, sum(d.amount), min(d.place)
  from (
    select net_draws.entry_id
    union all
    select r.entry_id from weir_private.credit_entries r
    where r.owner = net_draws.owner and r.refers_to = net_draws.entry_id and r.kind = 'refund'
  ) e (entry_id)
  cross join lateral (
    select * from weir_private.credit_draws d
    where d.owner = net_draws.owner and d.entry_id = e.entry_id
      and (d.entry_id = net_draws.entry_id or not d.covers_debt)
    offset 0  -- keeps the planner from reading all the owner's draws
  ) d
  group by d.grant_id
$$;

-- Lowers the newest reservations of a grant until they are no more than it has left. Higher terms
-- would otherwise fill them again, and lower ones could not take that back.
create function weir_private.trim_pins(account weir_private.account, grant_id bigint) returns void
language plpgsql as $$
declare
  v_left bigint := weir_private.left_in_grant(account.owner, grant_id);
  v_pin weir_private.credit_pins;
begin
  for v_pin in
    select * from weir_private.credit_pins p
    where p.owner = account.owner and p.grant_id = trim_pins.grant_id and p.held_until > account.at
    order by p.hold_id
  loop
    if v_left <= 0 then
      delete from weir_private.credit_pins p
      where p.owner = account.owner and p.grant_id = v_pin.grant_id and p.hold_id = v_pin.hold_id;
    elsif v_left < v_pin.amount then
      update weir_private.credit_pins p set amount = v_left
      where p.owner = account.owner and p.grant_id = v_pin.grant_id and p.hold_id = v_pin.hold_id;
    end if;
    v_left := v_left - v_pin.amount;
  end loop;
end
$$;

-- Grants that held more than the balance would overdraw it when they expired, so this draws the
-- difference from them, in the name of `entry_id`. Thus a new grant first repays debt. An allowance
-- does so only as its period ends, so that until then a change of terms, or a payment, finds the
-- debt as it was. But a spend of `spent` uses up any reserved credit before it makes a debt.
create function weir_private.cover_debt(
  account weir_private.account, entry_id bigint, spent bigint default null
) returns void language plpgsql as $$
declare
  v_debt numeric;
  v_place integer;
  v_grant weir_private.credit_grants;
begin
  select spent + coalesce(sum(d.amount), 0), count(*) + 1 into v_debt, v_place
  from weir_private.credit_draws d
  where d.owner = account.owner and d.entry_id = cover_debt.entry_id;
  select least(sum(g.remaining) - account.balance, v_debt) into v_debt
  from weir_private.credit_grants g
  where g.owner = account.owner and g.bucket = account.bucket and g.live;
  for v_grant in
    select * from weir_private.credit_grants g
    where v_debt > 0 and g.owner = account.owner and g.bucket = account.bucket and g.live
      and (spent is not null or not g.renews)
    order by g.priority, g.expires_at, g.grant_id
  loop
    exit when v_debt <= 0;
    perform weir_private.record_draw(
      account.owner, entry_id, v_grant.grant_id, -least(v_debt, v_grant.remaining)::bigint,
      covers_debt => true, place => v_place);
    v_place := v_place + 1;
    if v_grant.renews then
      perform weir_private.trim_pins(account, v_grant.grant_id);
    end if;
    v_debt := v_debt - v_grant.remaining;
  end loop;
end
$$;

-- Creates the grant of the entry that is posted next, empty until a draw fills it.
create function weir_private.open_grant(
  account weir_private.account, expires_at timestamptz, priority integer, category text,
  from_allowance boolean default false
) returns void language plpgsql as $$
begin
  expires_at := coalesce(expires_at, 'infinity');
  perform weir_private.note_grant(account.owner, account.bucket, due_at => expires_at);
  insert into weir_private.credit_grants (
    owner, grant_id, bucket, expires_at, remaining, from_allowance, priority, category)
  values (
    account.owner, account.next_id, account.bucket, expires_at, 0, from_allowance,
    coalesce(priority, 50), category);
end
$$;
