-- Reading and writing an allowance's row.

-- All null if the bucket has never had one.
create function weir_private.stored_allowance(owner text, bucket text)
returns weir_private.credit_allowances language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances;
begin
  select * into v_allowance from weir_private.credit_allowances a
  where a.owner = stored_allowance.owner and a.bucket = stored_allowance.bucket;
  return v_allowance;
end
$$;

-- Stores the allowance, and makes its grant the one that renews, at the end of its period.
create function weir_private.store_allowance(allowance weir_private.credit_allowances) returns void
language plpgsql as $$
declare
  v_old weir_private.credit_allowances :=
    weir_private.stored_allowance(allowance.owner, allowance.bucket);
begin
  if v_old::text = allowance::text then
    return;
  end if;
  update weir_private.credit_grants g set renews = false
  where g.owner = allowance.owner and g.grant_id = nullif(v_old.grant_id, allowance.grant_id);
  update weir_private.credit_grants g
  set renews = true, period_start = allowance.period_start, expires_at = allowance.period_end
  where g.owner = allowance.owner and g.grant_id = allowance.grant_id;

  delete from weir_private.credit_allowances a
  where a.owner = allowance.owner and a.bucket = allowance.bucket;
  insert into weir_private.credit_allowances (
    owner, bucket, amount, every, anchor, time_zone, rollover_max, overage_max, cancelled,
    from_plan, reset_anchor, period_start, period_end, period_amount, period_rollover_max,
    period_overage_max, rollover, granted, used_earlier, overage, counts_after, grant_id,
    rolls_after)
  values (
    allowance.owner, allowance.bucket, allowance.amount, allowance.every, allowance.anchor,
    allowance.time_zone, allowance.rollover_max, allowance.overage_max, allowance.cancelled,
    allowance.from_plan, allowance.reset_anchor, allowance.period_start, allowance.period_end,
    allowance.period_amount, allowance.period_rollover_max, allowance.period_overage_max,
    allowance.rollover, allowance.granted, allowance.used_earlier, allowance.overage,
    allowance.counts_after, allowance.grant_id, allowance.rolls_after);
end
$$;

-- What the stored period has used, given what is left of its grant.
create function weir_private.allowance_used(
  allowance weir_private.credit_allowances, remaining bigint
) returns bigint language sql immutable
return (allowance).used_earlier + (allowance).granted - remaining;

-- The entries that belong to the allowance's period.
create function weir_private.period_entries(allowance weir_private.credit_allowances)
returns setof weir_private.credit_entries language sql stable as $$
  select * from weir_private.credit_entries e
  where e.owner = allowance.owner and e.bucket = allowance.bucket
    and e.created_at >= allowance.period_start and e.entry_id > allowance.counts_after
$$;

-- What allowance grants that ended within the period have repaid of debt. That has no entries.
create function weir_private.repaid_within(allowance weir_private.credit_allowances) returns bigint
language plpgsql stable as $$
declare
  v_grants bigint[] := array(
    select g.grant_id from weir_private.credit_grants g
    where g.owner = allowance.owner and g.grant_id > allowance.counts_after
      and g.bucket = allowance.bucket and g.from_allowance and g.expires_at > allowance.period_start
    order by 1);
begin
  return (
    select coalesce(-sum(d.amount), 0) from weir_private.credit_draws d
    where d.owner = allowance.owner and d.entry_id > v_grants[1] and d.covers_debt
      and d.grant_id = any (v_grants) and not exists (
        select from weir_private.credit_entries e
        where e.owner = allowance.owner and e.entry_id = d.entry_id));
end
$$;

-- The allowance with its usage and its overage counted from the ledger. After a change of calendar,
-- the period is no longer the life of one grant. What a hold kept past a grant's date never counts.
create function weir_private.recounted(allowance weir_private.credit_allowances)
returns weir_private.credit_allowances language plpgsql stable as $$
declare
  v_spent numeric;
begin
  select coalesce(-sum(d.amount), 0) into v_spent
  from weir_private.period_entries(allowance) e,
       weir_private.net_draws(allowance.owner, e.entry_id) d
  join weir_private.credit_grants g on g.owner = allowance.owner and g.grant_id = d.grant_id
  where e.amount < 0 and e.kind not in ('allowance', 'expiry') and g.from_allowance
    and g.expires_at > e.created_at;
  allowance.used_earlier := v_spent + weir_private.repaid_within(allowance) - allowance.granted
    + weir_private.left_in_grant(allowance.owner, allowance.grant_id);
  select coalesce(sum(e.amount), 0) into allowance.overage
  from weir_private.period_entries(allowance) e where e.kind = 'overage';
  return allowance;
end
$$;
