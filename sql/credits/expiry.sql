-- Credit that has expired by `at` but has no entry yet. Readers subtract it; writers record it.
-- A grant shrinks to what holds have reserved at its own date, and again as each such hold ends.
-- What an allowance's current grant loses at its own date is part of the renewal, and left out.
create function weir_private.due_expiries(owner text, at timestamptz)
returns table (
  bucket text, grant_id bigint, from_allowance boolean, expired_at timestamptz, amount bigint
) language sql stable as $$
  select g.bucket, g.grant_id, g.from_allowance, step.instant, step.amount::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select instant, lag(kept, 1, g.remaining::numeric) over (order by instant) - kept as amount
    from (
      select instant, least(g.remaining, sum(freed) over ()
                                         - sum(freed) over (order by instant)) as kept
      from (
        select g.expires_at, 0
        union all
        select p.held_until, sum(p.amount) from weir_private.credit_pins p
        where p.owner = due_expiries.owner and p.grant_id = g.grant_id
          and p.held_until > g.expires_at
        group by p.held_until
      ) ends (instant, freed)
    ) shrinking
  ) step
  where g.owner = due_expiries.owner and g.live and g.expires_at <= at
    and step.instant <= at and step.amount > 0 and not (g.renews and step.instant = g.expires_at)
$$;
