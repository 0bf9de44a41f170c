-- What time does to an allowance, as functions that write nothing. due.sql strings them together.

-- One thing that happens to a bucket by itself. `kind` is that of an entry (add, allowance or
-- expiry), or else:
--   repayment  a grant pays off debt, which leaves the balance as it is
--   idle       periods pass that change nothing, and each loses `amount` unused
--   state      the last step: the allowance as it is left, with `amount` remaining
create type weir_private.step as (
  bucket text collate "C",
  at timestamptz,
  kind text,
  amount bigint,
  grant_id bigint,         -- negative for one that an earlier step opens, until ids are given out
  expires_at timestamptz,  -- if the step opens the grant, or prolongs it
  since timestamptz,       -- when the periods began whose credit is lost
  rolled_over bigint,      -- the part of an expiry that the allowance gives again
  addition_id bigint,
  allowance weir_private.credit_allowances,
  entry_id bigint
);

create function weir_private.new_step(
  bucket text, at timestamptz, kind text, amount bigint, grant_id bigint,
  expires_at timestamptz default null, since timestamptz default null,
  rolled_over bigint default null, addition_id bigint default null,
  allowance weir_private.credit_allowances default null
) returns weir_private.step language plpgsql immutable as $$
declare
  v_step weir_private.step;
begin
  select bucket, at, kind, amount, grant_id, expires_at, since, rolled_over, addition_id
  into v_step.bucket, v_step.at, v_step.kind, v_step.amount, v_step.grant_id, v_step.expires_at,
       v_step.since, v_step.rolled_over, v_step.addition_id;
  v_step.allowance := allowance;
  return v_step;
end
$$;

-- A bucket as the steps so far leave it.
create type weir_private.outlook as (
  allowance weir_private.credit_allowances,
  remaining bigint,  -- of the allowance's grant
  debt bigint,       -- what the balance lacks of that
  kept bigint,       -- what holds keep of the grant whose period ended first
  opened integer,    -- how many grants the steps have opened
  steps weir_private.step[]
);

-- How much more the period was granted than its terms allow; negative if it was granted less.
create function weir_private.excess(allowance weir_private.credit_allowances) returns bigint
language sql immutable
return (allowance).granted + (allowance).used_earlier - (allowance).period_amount
  - (allowance).rollover;

-- When the allowance next has something to do; null once it is cancelled and has no credit.
create function weir_private.next_boundary(allowance weir_private.credit_allowances)
returns timestamptz language sql immutable
return case when not (allowance).cancelled or (allowance).grant_id is not null
  then (allowance).period_end end;

-- What holds have reserved of the allowance's grant beyond `at`.
create function weir_private.reserved_of(allowance weir_private.credit_allowances, at timestamptz)
returns bigint language plpgsql stable as $$
begin
  return case when allowance.grant_id > 0 then (
    select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
    where p.owner = allowance.owner and p.grant_id = allowance.grant_id and p.held_until > at
  ) else 0 end;
end
$$;

-- Brings the grant to what the terms leave, but takes back nothing that is used or held. All that
-- an allowance gives goes through here, so it depends on the terms alone, not on the way to them.
create function weir_private.fit_to_terms(outlook weir_private.outlook, at timestamptz)
returns weir_private.outlook language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances := outlook.allowance;
  v_change bigint := coalesce(-weir_private.excess(v_allowance), 0);
  v_expires_at timestamptz;
begin
  if v_change < 0 then
    v_change := greatest(
      v_change, least(weir_private.reserved_of(v_allowance, at) - outlook.remaining, 0));
  end if;
  if v_change = 0 then
    return outlook;
  elsif v_allowance.grant_id is null then
    outlook.opened := outlook.opened + 1;
    v_allowance.grant_id := -outlook.opened;
    v_expires_at := v_allowance.period_end;
  end if;
  v_allowance.granted := v_allowance.granted + v_change;
  outlook.allowance := v_allowance;
  outlook.remaining := outlook.remaining + v_change;
  outlook.steps := outlook.steps || weir_private.new_step(
    v_allowance.bucket, at, 'allowance', v_change, v_allowance.grant_id, v_expires_at);
  return outlook;
end
$$;

-- The allowance in a new period of its terms, the one that includes `at`.
create function weir_private.renewed(
  allowance weir_private.credit_allowances, at timestamptz, rollover bigint
) returns weir_private.credit_allowances language plpgsql immutable as $$
declare
  v_number bigint :=
    weir_private.period_number(allowance.anchor, allowance.every, allowance.time_zone, at);
begin
  allowance.period_start :=
    weir_private.period_start(allowance.anchor, allowance.every, allowance.time_zone, v_number);
  if allowance.period_start < allowance.period_end then  -- It overlaps the last, but starts afresh.
    allowance.counts_after := null;
  end if;
  allowance.period_end :=
    weir_private.period_start(allowance.anchor, allowance.every, allowance.time_zone, v_number + 1);
  allowance.period_amount := allowance.amount;
  allowance.period_rollover_max := allowance.rollover_max;
  allowance.period_overage_max := allowance.overage_max;
  allowance.rollover := rollover;
  allowance.used_earlier := 0;
  allowance.overage := 0;
  return allowance;
end
$$;

-- Whether the next period would be just like this one, if `free` is left of it.
create function weir_private.is_idle(allowance weir_private.credit_allowances, free bigint)
returns boolean language sql immutable
return free = (allowance).granted
  and free = (allowance).amount + least(free, (allowance).rollover_max)
  and (allowance).period_rollover_max = (allowance).rollover_max
  and (allowance).used_earlier = 0 and not (allowance).cancelled
  and (allowance).period_start = weir_private.period_edge(
    (allowance).anchor, (allowance).every, (allowance).time_zone, (allowance).period_end, -1)
  and (allowance).period_end = weir_private.period_edge(
    (allowance).anchor, (allowance).every, (allowance).time_zone, (allowance).period_end, 0);

-- Ends the allowance's period. What is left first repays debt, and what holds have not reserved
-- then expires or rolls over. An idle grant instead goes on to the period that includes `until`, so
-- a dormant owner costs neither entries nor time.
create function weir_private.end_period(outlook weir_private.outlook, until timestamptz)
returns weir_private.outlook language plpgsql stable as $$
declare
  v_old weir_private.credit_allowances := outlook.allowance;
  v_repaid bigint := least(outlook.debt, outlook.remaining);
  v_reserved bigint := weir_private.reserved_of(v_old, v_old.period_end);
  v_free bigint := greatest(outlook.remaining - v_repaid - v_reserved, 0);
  v_rollover bigint :=
    case when v_old.cancelled then 0 else least(v_free, v_old.period_rollover_max) end;
  v_new weir_private.credit_allowances := v_old;
begin
  if weir_private.is_idle(v_old, v_free) then
    v_new := weir_private.renewed(v_old, until, v_rollover);
    outlook.allowance := v_new;
    outlook.steps := outlook.steps || weir_private.new_step(
      v_old.bucket, v_new.period_start, 'idle', v_old.amount, v_old.grant_id, v_new.period_end,
      v_old.period_start, allowance => v_old);
    return outlook;
  end if;

  outlook.steps := outlook.steps
    || weir_private.new_step(v_old.bucket, v_old.period_end, 'repayment', -v_repaid, v_old.grant_id)
    || weir_private.new_step(
      v_old.bucket, v_old.period_end, 'expiry', -v_free, v_old.grant_id,
      since => v_old.period_start, rolled_over => v_rollover);
  outlook.debt := outlook.debt - v_repaid;
  outlook.kept := coalesce(outlook.kept, outlook.remaining - v_repaid - v_free);
  outlook.remaining := 0;
  if v_old.cancelled then
    select 0, 0, 0 into v_new.period_amount, v_new.rollover, v_new.used_earlier;
  else
    v_new := weir_private.renewed(v_old, v_old.period_end, v_rollover);
  end if;
  if v_reserved > 0 and weir_private.excess(v_old) > 0 then  -- Holds keep more than the terms gave.
    v_new.rolls_after := v_old.grant_id;
  end if;
  v_new.grant_id := null;
  v_new.granted := 0;
  outlook.allowance := v_new;
  return weir_private.fit_to_terms(outlook, v_old.period_end);
end
$$;
