-- How entries draw on expiring grants. Credit that does not expire needs no tracking: it is the
-- balance less what the grants have left. The caller holds the owner's lock throughout.

-- A bucket's grants with credit left. `free` leaves out what open holds have reserved.
create function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (grant_id bigint, expires_at timestamptz, remaining bigint, free bigint)
language sql stable as $$
  select g.grant_id, g.expires_at, g.remaining, greatest(g.remaining - reserved.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at
  ) reserved
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

-- The same grants laid end to end in spending order, soonest expiry first: grants of 30 and 50 are
-- 0 to 30 and 30 to 80. Spending an amount takes from each the part that lies below that amount.
create function weir_private.grants_in_line(
  owner text, bucket text, at timestamptz, reserved_too boolean default false
) returns table (grant_id bigint, starts numeric, ends numeric)
language sql stable as $$
  select g.grant_id, sum(size) over in_line - size, sum(size) over in_line
  from weir_private.live_grants(owner, bucket, at) g,
       lateral (select case when reserved_too then g.remaining else g.free end) usable (size)
  where size > 0
  window in_line as (order by g.expires_at, g.grant_id rows unbounded preceding)
$$;

-- A row for record_draws: what an entry took from a grant (negative) or gave to it.
create function weir_private.new_draw(
  owner text, entry_id bigint, grant_id bigint, amount numeric, covers_debt boolean default false
) returns weir_private.credit_draws language plpgsql immutable as $$
declare
  v_draw weir_private.credit_draws;
begin
  v_draw.owner := owner;
  v_draw.entry_id := entry_id;
  v_draw.grant_id := grant_id;
  v_draw.amount := amount::bigint;
  v_draw.covers_debt := covers_debt;
  return v_draw;
end
$$;

-- Stores the draws and applies them. This is the only way that a grant's `remaining` changes.
create function weir_private.record_draws(draws weir_private.credit_draws[]) returns void
language plpgsql as $$
declare
  v_sum record;
begin
  insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
  select owner, entry_id, grant_id, covers_debt, amount from unnest(draws);

  -- A join planned while the table was small could scan it all, so each grant is updated by key.
  for v_sum in
    select owner, grant_id, sum(amount) as total from unnest(draws) group by owner, grant_id
  loop
    update weir_private.credit_grants g set remaining = g.remaining + v_sum.total
    where g.owner = v_sum.owner and g.grant_id = v_sum.grant_id;
  end loop;
end
$$;

-- Takes the deductions from `first_entry_id` on out of the free grants, as far as those reach.
create function weir_private.draw_on_grants(
  owner text, bucket text, first_entry_id bigint, at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select weir_private.new_draw(
      e.owner, e.entry_id, g.grant_id, greatest(e.starts, g.starts) - least(e.ends, g.ends))
    from (
      select e.owner, e.entry_id,
             e.amount - sum(e.amount) over in_line as starts, -sum(e.amount) over in_line as ends
      from weir_private.credit_entries e
      where e.owner = draw_on_grants.owner and e.bucket = draw_on_grants.bucket
        and (e.created_at, e.entry_id) >= (at, first_entry_id) and e.amount < 0
      window in_line as (order by e.created_at, e.entry_id rows unbounded preceding)
    ) e
    join weir_private.grants_in_line(draw_on_grants.owner, bucket, at) g
      on g.starts < e.ends and e.starts < g.ends));
end
$$;

-- Grants that held more than the balance would overdraw it when they expired, so this draws any
-- excess from them, in the name of `entry_id`. Thus a new grant first repays debt, and an overdraft
-- uses up reserved credit before it makes a debt.
create function weir_private.cover_debt(
  owner text, bucket text, entry_id bigint, balance bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_debt numeric;
begin
  select sum(g.remaining) - greatest(balance, 0) into v_debt
  from weir_private.live_grants(owner, bucket, at) g;

  if v_debt > 0 then
    perform weir_private.record_draws(array(
      select weir_private.new_draw(
        owner, entry_id, g.grant_id, g.starts - least(g.ends, v_debt), covers_debt => true)
      from weir_private.grants_in_line(owner, bucket, at, reserved_too => true) g
      where g.starts < v_debt));
  end if;
end
$$;

-- Creates the grant of an addition, and fills it with a draw of the whole amount.
create function weir_private.open_grant(
  owner text, bucket text, entry_id bigint, amount bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.note_extras(owner, bucket);
  insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
  values (owner, entry_id, bucket, expires_at, 0);

  perform weir_private.record_draws(
    array[weir_private.new_draw(owner, entry_id, entry_id, amount)]);
end
$$;
