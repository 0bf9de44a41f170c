-- Credit that has expired by `at` but has no entry yet. Readers subtract it; writers record it.
-- A grant shrinks to what holds have reserved at its own date, and again as each such hold ends.
create function weir_private.due_expiries(owner text, at timestamptz)
returns table (bucket text, grant_id bigint, expired_at timestamptz, amount bigint)
language sql stable as $$
  select g.bucket, g.grant_id, step.instant, step.amount::bigint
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
        where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > g.expires_at
        group by p.held_until
      ) ends (instant, freed)
    ) shrinking
  ) step
  where g.owner = due_expiries.owner and g.live and g.expires_at <= at
    and step.instant <= at and step.amount > 0
$$;

-- Appends the owner's due expiries, in all buckets, and says whether there were any. Every write
-- does this first, so an entry can bear the instant of the expiry itself and times still rise.
create function weir_private.record_expiries(owner text, not_before timestamptz, at timestamptz)
returns boolean language plpgsql as $$
declare
  v_count bigint := (select count(*) from weir_private.due_expiries(owner, at));
  v_first_id bigint;
  v_draws weir_private.credit_draws[];
  v_buckets text[];
begin
  if v_count = 0 then
    return false;
  end if;
  v_first_id := weir_private.lock_owner(owner, v_count);

  with entries as (
    insert into weir_private.credit_entries as e
      (owner, entry_id, bucket, amount, kind, created_at, refers_to)
    select record_expiries.owner,
           v_first_id - 1 + row_number() over (order by d.expired_at, d.grant_id),
           d.bucket, -d.amount, 'expiry', greatest(d.expired_at, not_before), d.grant_id
    from weir_private.due_expiries(record_expiries.owner, at) d
    returning e.bucket, weir_private.new_draw(e.owner, e.entry_id, e.refers_to, e.amount)
  )
  select array_agg(draw), array_agg(distinct bucket) into v_draws, v_buckets
  from entries as recorded (bucket, draw);

  perform weir_private.record_draws(v_draws);
  perform weir_private.append_subtotals(owner, bucket) from unnest(v_buckets) bucket;
  return true;
end
$$;
