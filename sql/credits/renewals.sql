-- What time does to an allowance. Nothing runs at a boundary: readers add up the steps that are
-- due, and the owner's next write records those same steps.

create type weir_private.renewal as (
  at timestamptz,
  change bigint,     -- to the balance
  leftover bigint,   -- of the grant that this step replaces; null if the grant goes on
  remaining bigint,  -- of the allowance, after the step
  allowance weir_private.credit_allowances  -- after the step
);

-- What rolls over into the last of so many periods in which nothing is spent. `position` is what
-- was left before the first, or if negative, the debt that the allowance repays first.
create function weir_private.rollover_after(
  allowance weir_private.credit_allowances, "position" numeric, periods bigint
) returns bigint language sql immutable
return least("position" + (periods - 1) * (allowance).amount::numeric, (allowance).rollover_max);

-- The allowance in the last of so many new periods, given what rolls over into that.
create function weir_private.renewed(
  allowance weir_private.credit_allowances, number bigint, rolled_over bigint
) returns weir_private.credit_allowances language plpgsql immutable as $$
begin
  allowance.period_start := weir_private.period_start(
    allowance.anchor, allowance.every, allowance.time_zone, number);
  allowance.period_end := weir_private.period_start(
    allowance.anchor, allowance.every, allowance.time_zone, number + 1);
  allowance.period_amount := allowance.amount;
  allowance.used_earlier := 0;
  allowance.rollover := greatest(rolled_over, 0);
  allowance.granted := allowance.amount + allowance.rollover;
  return allowance;
end
$$;

-- How much more the period was granted than a lowered plan allows. It is taken back as soon as it
-- is neither used nor held, or a hold or a refund would keep the old plan's credit past the
-- change.
create function weir_private.excess(allowance weir_private.credit_allowances) returns bigint
language sql immutable
return (allowance).granted + (allowance).used_earlier - (allowance).period_amount
  - (allowance).rollover;

-- The reservations that keep an excess from being taken back.
create function weir_private.held_excess(allowance weir_private.credit_allowances)
returns setof weir_private.credit_pins language sql stable as $$
  select * from weir_private.credit_pins p
  where weir_private.excess(allowance) > 0
    and p.owner = allowance.owner and p.grant_id = allowance.grant_id
$$;

-- The steps that bring a stored allowance up to `until`, in order. There are three kinds: a
-- boundary; the end of a hold from an earlier period, whose unused credit may still roll over; and
-- taking back an excess. Idle periods are one step, so the cost is flat; with `each_change`, only
-- if they leave the balance as it is.
create function weir_private.due_renewals(
  allowance weir_private.credit_allowances, until timestamptz, each_change boolean default false
) returns setof weir_private.renewal language plpgsql stable as $$
declare
  v_step weir_private.renewal;
  v_position bigint;
  v_reserved bigint;  -- by holds that outlast the stored period
  v_freed record;
  v_first bigint;
  v_last bigint;
  v_rolled_over bigint;
  v_kept bigint;
  v_taken bigint;
begin
  select coalesce(g.remaining, least(ledger.balance, 0)), coalesce(g.remaining - g.free, 0)
  into v_position, v_reserved
  from weir_private.ledger_sum(allowance.owner, allowance.bucket) ledger
  left join weir_private.live_grants(allowance.owner, allowance.bucket, allowance.period_end) g
    on g.expires_at = allowance.period_end and g.grant_id = allowance.grant_id;

  for v_freed in
    select d.expired_at as at, d.amount from weir_private.due_expiries(allowance.owner, until) d
    where d.bucket = allowance.bucket and d.from_allowance
    union all
    select p.held_until, 0 from weir_private.held_excess(allowance) p where p.held_until < until
    union all
    select until, 0
    order by at, amount desc
  loop
    while allowance.period_end <= v_freed.at loop
      v_position := v_position - v_reserved;
      v_reserved := 0;
      v_first := weir_private.period_number(
        allowance.anchor, allowance.every, allowance.time_zone, allowance.period_end);
      v_last := case
        when each_change
          and weir_private.rollover_after(allowance, v_position, 1) + allowance.amount
            <> v_position
        then v_first
        else weir_private.period_number(
          allowance.anchor, allowance.every, allowance.time_zone, v_freed.at)
      end;
      v_rolled_over := weir_private.rollover_after(allowance, v_position, v_last - v_first + 1);

      v_step.at := allowance.period_end;
      v_step.change := v_rolled_over + allowance.amount - v_position;
      v_step.leftover := case when v_position < allowance.granted then greatest(v_position, 0) end;
      allowance := weir_private.renewed(allowance, v_last, v_rolled_over);
      v_position := v_position + v_step.change;
      v_step.remaining := greatest(v_position, 0);
      v_step.allowance := allowance;
      return next v_step;
    end loop;

    v_kept := greatest(least(v_freed.amount, allowance.rollover_max - allowance.rollover), 0);
    allowance.rollover := allowance.rollover + v_kept;
    allowance.granted := allowance.granted + v_kept;
    v_position := v_position + v_kept;
    v_taken := 0;
    if weir_private.excess(allowance) > 0 then
      select greatest(
        least(weir_private.excess(allowance), v_position - coalesce(sum(p.amount), 0)), 0)
      into v_taken from weir_private.held_excess(allowance) p where p.held_until > v_freed.at;
      allowance.granted := allowance.granted - v_taken;
      v_position := v_position - v_taken;
    end if;

    if v_kept + v_taken > 0 then
      v_step.change := v_kept - v_taken;
      v_step.at := v_freed.at;
      v_step.leftover := null;
      v_step.remaining := v_position;
      v_step.allowance := allowance;
      return next v_step;
    end if;
  end loop;
end
$$;

-- Posts `change` to the allowance's grant, or opens one with it, and stores the allowance.
create function weir_private.fund_allowance(
  account weir_private.account, allowance weir_private.credit_allowances, change bigint
) returns weir_private.account language plpgsql as $$
begin
  if change <> 0 and allowance.grant_id is null then
    allowance.grant_id := account.next_id;
    account := weir_private.post_entry(
      account, 'allowance', change, expires_at => allowance.period_end);
  elsif change <> 0 then
    account := weir_private.post_entry(
      account, 'allowance', change, refers_to => allowance.grant_id,
      grant_id => allowance.grant_id);
  end if;

  update weir_private.credit_grants g
  set expires_at = allowance.period_end, from_allowance = true, renews = not allowance.cancelled
  where g.owner = allowance.owner and g.grant_id = allowance.grant_id;
  update weir_private.credit_allowances a
  set amount = allowance.amount, every = allowance.every, anchor = allowance.anchor,
      time_zone = allowance.time_zone, rollover_max = allowance.rollover_max,
      cancelled = allowance.cancelled, period_start = allowance.period_start,
      period_end = allowance.period_end, period_amount = allowance.period_amount,
      rollover = allowance.rollover, granted = allowance.granted,
      used_earlier = allowance.used_earlier, grant_id = allowance.grant_id
  where a.owner = allowance.owner and a.bucket = allowance.bucket;
  return account;
end
$$;

-- Records one step. A grant that nobody has touched goes on into the new period, so a period that
-- changes nothing adds no entry. Any other expires, and a new one takes its place.
create function weir_private.record_renewal(account weir_private.account, step weir_private.renewal)
returns weir_private.account language plpgsql as $$
declare
  v_allowance weir_private.credit_allowances := step.allowance;
begin
  select a.grant_id into v_allowance.grant_id from weir_private.credit_allowances a
  where a.owner = account.owner and a.bucket = account.bucket;

  if step.leftover is not null then
    if step.leftover > 0 then
      account := weir_private.post_expiry(account, v_allowance.grant_id, step.leftover);
    end if;
    update weir_private.credit_grants g set renews = false
    where g.owner = account.owner and g.grant_id = v_allowance.grant_id;
    v_allowance.grant_id := null;
  end if;
  return weir_private.fund_allowance(
    account, v_allowance, step.change + coalesce(step.leftover, 0));
end
$$;
