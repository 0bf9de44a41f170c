-- Setting, changing and reading allowances. These only store terms: outlook.sql has what follows.

create function weir_private.valid_on_change(on_change text) returns text
language plpgsql as $$
begin
  if on_change not in ('keep_usage', 'next_period', 'reset') then
    perform weir_private.bad_argument(
      'invalid_on_change',
      format('on_change must be keep_usage, next_period or reset, not %s',
             weir_private.quoted(on_change)));
  end if;
  return on_change;
end
$$;

create function weir_private.valid_limit(argument text, amount bigint) returns bigint
language sql immutable
return weir_private.valid_number(argument, amount, 0, 1000000000000000000);

-- The bucket's allowance. If it has none, or a cancelled one has run out, a blank one whose empty
-- period ends at `starts_at`.
create function weir_private.allowance_to_change(
  account weir_private.account, starts_at timestamptz
) returns weir_private.credit_allowances language plpgsql stable as $$
declare
  v_old weir_private.credit_allowances :=
    weir_private.stored_allowance(account.owner, account.bucket);
  v_blank weir_private.credit_allowances;
begin
  if v_old.period_end > account.at then
    return v_old;
  end if;
  return jsonb_populate_record(v_blank, jsonb_build_object(
    'owner', account.owner, 'bucket', account.bucket, 'anchor', starts_at,
    'period_start', account.at, 'period_end', starts_at, 'counts_after', account.next_id,
    'reset_anchor', v_old.reset_anchor
  ) || '{"amount": 0, "every": "1 month", "time_zone": "UTC", "rollover_max": 0, "overage_max": 0,
         "period_amount": 0, "period_rollover_max": 0, "period_overage_max": 0, "rollover": 0,
         "granted": 0, "used_earlier": 0, "overage": 0}');
end
$$;

-- Stores an allowance whose terms have changed, with the current period as `on_change` leaves it.
-- The caller then catches up, which gives or takes the credit.
create function weir_private.put_allowance(
  account weir_private.account, allowance weir_private.credit_allowances, on_change text
) returns void language plpgsql as $$
declare
  v_in_force weir_private.credit_allowances;
begin
  if on_change = 'reset' then
    allowance.period_end := account.at;
    allowance.counts_after := account.next_id;
    allowance.overage := 0;
  elsif on_change = 'keep_usage' and allowance.period_end > account.at then
    v_in_force := weir_private.renewed(allowance, account.at, allowance.rollover);
    allowance.period_amount :=  -- An allowance that ends now withholds its rollover too.
      case when allowance.cancelled then -allowance.rollover else allowance.amount end;
    allowance.period_rollover_max := allowance.rollover_max;
    allowance.period_overage_max := allowance.overage_max;
    allowance.period_end := v_in_force.period_end;
    if allowance.period_start <> v_in_force.period_start then
      allowance.period_start := v_in_force.period_start;
      allowance := weir_private.recounted(allowance);
    end if;
  end if;
  perform weir_private.store_allowance(allowance);
  perform weir_private.note_rule(
            account.owner, account.bucket, 'allowance', not allowance.cancelled),
          weir_private.note_rule(
            account.owner, account.bucket, 'overage',
            allowance.overage_max + allowance.period_overage_max > 0);
end
$$;

-- Cancels the allowance. Unless that waits for the next period, nothing is left of this one.
create function weir_private.end_allowance(
  account weir_private.account, allowance weir_private.credit_allowances, on_change text
) returns void language plpgsql as $$
begin
  allowance.cancelled := true;
  if on_change <> 'next_period' then
    select 0, 0 into allowance.amount, allowance.overage_max;
  end if;
  perform weir_private.put_allowance(account, allowance, on_change);
end
$$;

create function weir.set_allowance(
  owner text, amount bigint, every interval default null, bucket text default 'default',
  anchor timestamptz default null, time_zone text default null, rollover_max bigint default null,
  on_change text default 'keep_usage', overage_max bigint default null,
  idempotency_key text default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_old weir_private.credit_allowances :=
    weir_private.allowance_to_change(v_account, v_account.at);
  v_new weir_private.credit_allowances := v_old;
begin
  on_change := weir_private.valid_on_change(coalesce(on_change, 'keep_usage'));
  v_new.amount := weir_private.valid_limit('amount', amount);
  v_new.every := weir_private.valid_every(coalesce(every, v_old.every));
  v_new.anchor := weir_private.valid_instant('anchor', coalesce(anchor, v_old.anchor));
  v_new.time_zone := weir_private.valid_zone(coalesce(time_zone, v_old.time_zone));
  v_new.rollover_max :=
    weir_private.valid_limit('rollover_max', coalesce(rollover_max, v_old.rollover_max));
  v_new.overage_max :=
    weir_private.valid_limit('overage_max', coalesce(overage_max, v_old.overage_max));
  v_new.cancelled := false;
  v_new.from_plan := false;
  if weir_private.is_repeat(
       v_account.owner, idempotency_key collate "C",
       weir_private.credit_request('set_allowance', v_account.bucket, amount))
     or on_change = 'reset' and anchor <= v_old.reset_anchor then
    return;
  end if;

  if on_change = 'reset' then
    v_new.reset_anchor := greatest(coalesce(anchor, v_account.at), v_old.reset_anchor);
    if (v_new.amount, v_new.every::text, v_new.anchor, v_new.time_zone)
       = (v_old.period_amount, v_old.every::text, v_old.anchor, v_old.time_zone)
       and v_old.period_end = (weir_private.renewed(v_old, v_account.at, 0)).period_end then
      on_change := 'keep_usage';  -- It is the same call again.
      v_new.reset_anchor := coalesce(anchor, v_old.reset_anchor);
    else
      v_new.anchor := coalesce(anchor, v_account.at);
      -- A period that has begun since the payment is the one that it paid for.
      if anchor < v_account.at and anchor <= v_old.period_start
         and anchor = (weir_private.renewed(v_new, v_account.at, 0)).period_start then
        on_change := 'keep_usage';
      end if;
    end if;
  end if;
  perform weir_private.put_allowance(v_account, v_new, on_change);
  perform weir_private.catch_up(v_account.owner, v_account.at, not_before => v_account.at);
end
$$;

comment on function weir.set_allowance is
'Gives the bucket `amount` for each period, from the current one on. Up to `rollover_max` of what is
left comes on top, and up to `overage_max` may be spent beyond the balance. What is left out stays
as it was; at first it is a month, from now, in UTC, with neither. `on_change` is keep_usage,
next_period or reset. A reset whose `anchor` is no later than an earlier one''s changes nothing.';

create function weir.cancel_allowance(owner text, bucket text default 'default') returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_allowance weir_private.credit_allowances :=
    weir_private.stored_allowance(v_account.owner, v_account.bucket);
begin
  if v_allowance.cancelled is not false then
    return false;
  elsif v_allowance.from_plan then
    perform weir_private.reject_planned('allowance', v_account.owner);
  end if;
  perform weir_private.end_allowance(v_account, v_allowance, 'next_period');
  perform weir_private.carry_allowances(v_account, 'next_period', only_bucket => v_account.bucket);
  return true;
end
$$;

comment on function weir.cancel_allowance is
'Stops the renewals of an owner''s own allowance, and says whether there was one. This period stays
as it is. If the owner''s plan has an allowance for the bucket, that takes over from the next.';

-- A bucket's allowance as it is now.
create function weir_private.allowance_now(owner text, bucket text)
returns table (
  amount bigint, period_start timestamptz, period_end timestamptz, used bigint, remaining bigint,
  rollover bigint, rollover_max bigint, overage bigint, overage_max bigint
) language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp
:by_key as $$
begin
  return query
  select greatest((s.allowance).period_amount, 0), (s.allowance).period_start,
         (s.allowance).period_end,
         weir_private.allowance_used(s.allowance, s.amount), s.amount, (s.allowance).rollover,
         (s.allowance).period_rollover_max, (s.allowance).overage, (s.allowance).period_overage_max
  from weir_private.bucket_steps(owner, bucket, weir_private.now()) s where s.kind = 'state';
end
$$;

-- The function is in a select list, since Citus runs none in FROM on several shards.
create view weir.credit_allowances as
select
  owner, bucket, (n).amount, every, (n).period_start, (n).period_end, (n).used, (n).remaining,
  (n).rollover, (n).rollover_max, amount as next_amount, anchor, time_zone, (n).overage,
  (n).overage_max, from_plan
from (
  select
    owner, bucket, every, anchor, time_zone, from_plan,
    case when cancelled then 0 else amount end as amount,
    weir_private.allowance_now(owner, bucket) as n
  from weir_private.credit_allowances
  where not cancelled or from_plan and period_end > (select weir_private.now())
    and period_amount + period_overage_max > 0
) as allowances;

comment on view weir.credit_allowances is
'Each allowance in its current period. `remaining` includes `rollover`, and what holds have
reserved. `overage` is what the period has spent beyond the balance, less refunds. `next_amount`
differs from `amount` while a change waits for the next period. A plan''s allowance that is to end
is listed until it does.';
