-- Expiring grants. Credit that does not expire needs no tracking: it is the balance less what the
-- grants have left.

-- A bucket's grants with credit left. `free` leaves out what open holds have reserved.
create function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (grant_id bigint, expires_at timestamptz, remaining bigint, free bigint)
language sql stable as $$
  select g.grant_id, g.expires_at, g.remaining, greatest(g.remaining - reserved.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = live_grants.owner and p.grant_id = g.grant_id and p.held_until > at
  ) reserved
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

-- Stores a draw, and applies it: what an entry took from a grant (negative) or gave to it.
create function weir_private.record_draw(
  owner text, entry_id bigint, grant_id bigint, amount bigint, covers_debt boolean default false
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
  values (owner, entry_id, grant_id, covers_debt, amount);

  update weir_private.credit_grants g set remaining = g.remaining + amount
  where g.owner = record_draw.owner and g.grant_id = record_draw.grant_id;
end
$$;

-- Grants that held more than the balance would overdraw it when they expired, so this draws any
-- excess from them, soonest expiry first, in the name of `entry_id`. Thus a new grant first repays
-- debt, and an overdraft uses up reserved credit before it makes a debt.
create function weir_private.cover_debt(owner text, bucket text, entry_id bigint, balance bigint)
returns void language plpgsql as $$
declare
  v_grant record;
begin
  for v_grant in
    select g.grant_id, least(g.remaining, sum(g.remaining) over latest_first - greatest(balance, 0))
                         as excess
    from weir_private.credit_grants g
    where g.owner = cover_debt.owner and g.bucket = cover_debt.bucket and g.live
    window latest_first as (order by g.expires_at desc, g.grant_id desc rows unbounded preceding)
  loop
    if v_grant.excess > 0 then
      perform weir_private.record_draw(
        owner, entry_id, v_grant.grant_id, -v_grant.excess::bigint, covers_debt => true);
    end if;
  end loop;
end
$$;

-- Creates an addition's grant, empty until a draw fills it.
create function weir_private.open_grant(
  owner text, bucket text, entry_id bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.note_grant(owner, bucket, due_at => expires_at);
  insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
  values (owner, entry_id, bucket, expires_at, 0);
end
$$;
