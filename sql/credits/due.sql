-- Expiries, renewals and scheduled additions take effect at their instant, but nothing runs then.
-- Readers work out the steps that are due, and the owner's next write records those same steps,
-- with the same ids and times.

-- Credit that has expired by `at` but has no entry yet. A grant shrinks to what holds have reserved
-- at its own date, and again as each such hold ends; `kept` is what that leaves. What an
-- allowance's current grant loses at its own date is end_period's business, and left out.
create function weir_private.due_expiries(owner text, at timestamptz)
returns table (
  bucket text, grant_id bigint, from_allowance boolean, expired_at timestamptz, amount bigint,
  kept bigint
) language sql stable as $$
  select g.bucket, g.grant_id, g.from_allowance, step.instant, step.amount::bigint,
         step.kept::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select instant, kept,
           lag(kept, 1, g.remaining::numeric) over (order by instant) - kept as amount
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

-- The bucket as it is stored.
create function weir_private.stored_outlook(owner text, bucket text) returns weir_private.outlook
language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances := weir_private.stored_allowance(owner, bucket);
  v_outlook weir_private.outlook;
begin
  v_outlook.allowance := v_allowance;
  v_outlook.remaining := weir_private.left_in_grant(owner, v_allowance.grant_id);
  -- No other grant has credit left while there is a debt.
  select least(greatest(v_outlook.remaining::numeric - l.balance, 0), 9223372036854775807), 0
  into v_outlook.debt, v_outlook.opened from weir_private.ledger_sum(owner, bucket) l;
  return v_outlook;
end
$$;

-- Takes expired credit away. What a hold kept of an earlier period may still roll over.
create function weir_private.expire_credit(
  outlook weir_private.outlook, bucket text, at timestamptz, grant_id bigint, amount bigint,
  from_allowance boolean
) returns weir_private.outlook language plpgsql immutable as $$
declare
  v_allowance weir_private.credit_allowances := outlook.allowance;
  v_rolled_over bigint;
begin
  if from_allowance and not v_allowance.cancelled
     and grant_id > coalesce(v_allowance.rolls_after, 0) then
    v_rolled_over :=
      greatest(least(amount, v_allowance.period_rollover_max - v_allowance.rollover), 0);
    v_allowance.rollover := v_allowance.rollover + v_rolled_over;
    outlook.allowance := v_allowance;
  end if;
  outlook.steps := outlook.steps
    || weir_private.new_step(bucket, at, 'expiry', -amount, grant_id, rolled_over => v_rolled_over);
  return outlook;
end
$$;

-- Starts a scheduled addition, which first repays debt, and may itself expire by `until`.
create function weir_private.start_credit(
  outlook weir_private.outlook, addition weir_private.scheduled_credits, until timestamptz
) returns weir_private.outlook language plpgsql immutable as $$
declare
  v_repaid bigint := least(outlook.debt, addition.amount);
  v_grant_id bigint;
begin
  if weir_private.needs_grant(addition.expires_at, addition.priority, addition.category) then
    outlook.opened := outlook.opened + 1;
    v_grant_id := -outlook.opened;
  end if;
  outlook.debt := outlook.debt - v_repaid;
  outlook.steps := outlook.steps || weir_private.new_step(
    addition.bucket, addition.starts_at, 'add', addition.amount, v_grant_id, addition.expires_at,
    addition_id => addition.addition_id);
  if v_grant_id is not null then
    outlook.steps := outlook.steps || weir_private.new_step(
      addition.bucket, addition.starts_at, 'repayment', -v_repaid, v_grant_id);
  end if;
  if addition.expires_at <= until then
    outlook.steps := outlook.steps || weir_private.new_step(
      addition.bucket, addition.expires_at, 'expiry', v_repaid - addition.amount, v_grant_id);
  end if;
  return outlook;
end
$$;

-- All that happens to one bucket by `until`. Steps of no amount are included.
create function weir_private.bucket_steps(owner text, bucket text, until timestamptz)
returns setof weir_private.step language plpgsql stable as $$
declare
  v_outlook weir_private.outlook := weir_private.stored_outlook(owner, bucket);
  v_stored weir_private.credit_allowances := v_outlook.allowance;
  v_event record;
begin
  for v_event in
    select d.expired_at as at, 'expiry' as kind, d.grant_id as id, d.amount, d.kept,
           d.from_allowance
    from weir_private.due_expiries(owner, until) d where d.bucket = bucket_steps.bucket
    union all
    select s.starts_at, 'start', s.addition_id, null, null, null
    from weir_private.scheduled_credits s
    where s.owner = bucket_steps.owner and s.bucket = bucket_steps.bucket and s.is_waiting
      and s.starts_at <= until
    union all  -- As each hold ends, more of a lowered allowance can be taken back.
    select p.held_until, 'stop', null, null, null, null from weir_private.credit_pins p
    where weir_private.excess(v_stored) > 0 and p.owner = bucket_steps.owner
      and p.grant_id = v_stored.grant_id and p.held_until < until
    union all
    select until, 'stop', null, null, null, null
    order by at, kind, id
  loop
    while weir_private.next_boundary(v_outlook.allowance) <= v_event.at loop
      v_outlook := weir_private.end_period(v_outlook, v_event.at);
      return query select * from unnest(v_outlook.steps);
      v_outlook.steps := null;
    end loop;

    if v_event.kind = 'start' then
      v_outlook := weir_private.start_credit(
        v_outlook, weir_private.scheduled_credit(owner, v_event.id), until);
    elsif v_event.kind = 'expiry' then
      if v_event.id = v_stored.grant_id then  -- It may have repaid debt since it was stored.
        v_event.amount := greatest(v_outlook.kept - v_event.kept, 0);
        v_outlook.kept := v_outlook.kept - v_event.amount;
      end if;
      v_outlook := weir_private.expire_credit(
        v_outlook, bucket, v_event.at, v_event.id, v_event.amount, v_event.from_allowance);
    end if;
    v_outlook := weir_private.fit_to_terms(v_outlook, v_event.at);
    return query select * from unnest(v_outlook.steps);
    v_outlook.steps := null;
  end loop;

  if v_stored.owner is not null then
    return next weir_private.new_step(
      bucket, until, 'state', v_outlook.remaining, (v_outlook.allowance).grant_id,
      allowance => v_outlook.allowance);
  end if;
end
$$;

create function weir_private.is_entry(step_kind text) returns boolean
language sql immutable
return step_kind in ('add', 'allowance', 'expiry');

-- What the steps that are due by `at` do to the bucket's balance.
create function weir_private.due_change(owner text, bucket text, at timestamptz) returns bigint
language plpgsql stable as $$
begin
  return (
    select coalesce(sum(s.amount), 0)
    from weir_private.bucket_steps(owner, bucket, least(at, '9999-12-31 00:00+00')) s
    where weir_private.is_entry(s.kind));
end
$$;

-- The steps of all an owner's buckets in ledger order, with ids that go on from `last_id`. None is
-- earlier than the last entry, or than `not_before`.
create function weir_private.due_steps(
  owner text, last_id bigint, until timestamptz, not_before timestamptz default null
) returns setof weir_private.step language plpgsql stable as $$
begin
  not_before := greatest(not_before, weir_private.last_entry_time(owner));
  return query
  select s.bucket collate "C", greatest(s.at, not_before), s.kind, s.amount,
         case when s.grant_id < 0 then first_value(s.id) over of_grant else s.grant_id end,
         s.expires_at, s.since, s.rolled_over, s.addition_id, s.allowance,
         case when s.kind not in ('idle', 'state') then s.id end
  from (
    select s.*, last_id + count(*) filter (where s.kind not in ('idle', 'state')) over (
      order by s.at, s.bucket, s.ordinality rows unbounded preceding) as id
    from unnest(array(
      select a.bucket from weir_private.credit_allowances a where a.owner = due_steps.owner
      union
      select g.bucket from weir_private.credit_grants g
      where g.owner = due_steps.owner and g.live and g.expires_at <= until
      union
      select c.bucket from weir_private.scheduled_credits c
      where c.owner = due_steps.owner and c.is_waiting
    )) b (bucket), weir_private.bucket_steps(owner, b.bucket, until) with ordinality s
    where s.amount <> 0 or s.kind = 'state' or s.kind = 'idle' and s.grant_id is not null
  ) s
  window of_grant as (partition by s.bucket, s.grant_id order by s.ordinality)
  order by s.at, s.bucket, s.ordinality;
end
$$;

-- The steps that are due now, for a reader.
create function weir_private.unrecorded_steps(owner text) returns setof weir_private.step
language plpgsql stable as $$
declare
  v_now timestamptz := weir_private.now();
  v_last_id bigint;
begin
  select o.version into v_last_id from weir_private.credit_owners o
  where o.owner = unrecorded_steps.owner and o.due_at <= v_now;
  if found then
    return query select * from weir_private.due_steps(owner, v_last_id, v_now);
  end if;
end
$$;

-- The entries that the owner's next write will record.
create function weir_private.due_entries(owner text)
returns table (
  entry_id bigint, bucket text, amount bigint, kind text, description text, metadata jsonb,
  created_at timestamptz, expires_at timestamptz, refers_to bigint, category text,
  rolled_over bigint
) language plpgsql rows 2 stable security definer set search_path = pg_catalog, pg_temp
:by_key as $$
begin
  return query
  select s.entry_id, s.bucket collate "default", s.amount, s.kind, c.description, c.metadata, s.at,
         s.expires_at, coalesce(s.addition_id, nullif(s.grant_id, s.entry_id)), c.category,
         nullif(s.rolled_over, 0)
  from weir_private.unrecorded_steps(owner) s
  left join weir_private.scheduled_credit(owner, s.addition_id) c on true
  where weir_private.is_entry(s.kind);
end
$$;

-- The function is in a select list, since Citus runs none in FROM on several shards.
create view weir.credit_entries as
select
  entry_id, owner, bucket, amount, kind, description, metadata, created_at,
  expires_at, refers_to, other_owner, spender, occurred_at, category, rolled_over
from weir_private.credit_entries
union all
select
  (e).entry_id, owner, (e).bucket collate "C", (e).amount, (e).kind, (e).description, (e).metadata,
  (e).created_at, (e).expires_at, (e).refers_to, null, null, null, (e).category, (e).rolled_over
from (
  select owner, weir_private.due_entries(owner) as e from weir_private.credit_owners
  where due_at <= (select weir_private.now())
) as due;

comment on view weir.credit_entries is
'The ledger, with the expiries, renewals and scheduled additions that are due and not yet stored.
`kind` is add, deduct, modify, set, capture, refund, revoke, transfer, allowance, overage or expiry.
`refers_to` is the hold captured, the deduction refunded or funded, the addition that was scheduled,
revoked, adjusted or expired, or the entry of `other_owner` in a transfer. `occurred_at` is set for
work that was billed after the fact. `rolled_over` is the part of an expiry that was given again.';
