-- Putting owners on plans. Allowances and budgets are copied to each subscriber, under its lock.
-- Rates, slots and values are read from the plan itself.

create function weir_private.stored_subscription(owner text) returns weir_private.subscriptions
language plpgsql stable as $$
declare
  v_subscription weir_private.subscriptions;
begin
  select * into v_subscription from weir_private.subscriptions s
  where s.owner = stored_subscription.owner;
  return v_subscription;
end
$$;

create function weir_private.plan_at(
  earlier_plan text, plan text, starts_at timestamptz, at timestamptz
) returns text language sql immutable
return case when at < starts_at then earlier_plan else plan end;

create function weir_private.has_subscribed(owner text) returns boolean
language plpgsql stable as $$
begin
  perform from weir_private.subscriptions s where s.owner = has_subscribed.owner;
  return found;
end
$$;

-- The rates, slots and values of the plan that the owner is on now.
create function weir_private.limits_of(owner text) returns setof weir_private.plan_limits
language plpgsql stable as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return query
  select l.* from weir_private.subscriptions s join weir_private.plan_limits l
    on l.plan = weir_private.plan_at(s.earlier_plan, s.plan, s.starts_at, v_now)
  where s.owner = limits_of.owner;
end
$$;

-- Null for no plan.
create function weir_private.plan_terms(plan text) returns jsonb
language plpgsql stable as $$
begin
  return (select p.terms from weir_private.plans p where p.plan = plan_terms.plan);
end
$$;

create function weir_private.reject_planned(what text, owner text) returns void
language sql as $$
  select weir_private.bad_argument('set_by_plan', format(
    'this %s comes from the plan of %s; change the plan, or override it with one of the owner''s '
    'own', what, weir_private.quoted(owner)))
$$;

-- The span of the current periods of the allowances that a plan has given the owner; null if none.
create function weir_private.planned_period(owner text, at timestamptz) returns tstzrange
language plpgsql stable as $$
begin
  return (select tstzrange(min(a.period_start), max(a.period_end))
          from weir_private.credit_allowances a
          where a.owner = planned_period.owner and a.from_plan and a.period_end > at
          having count(*) > 0);
end
$$;

-- When a change is due that waits for the period in which it was decided: at `at`, if that period
-- is over. An owner with no planned allowance has months from its anchor.
create function weir_private.due_after_period(
  subscription weir_private.subscriptions, decided_at timestamptz, at timestamptz
) returns timestamptz language plpgsql stable as $$
declare
  v_period tstzrange := coalesce(
    weir_private.planned_period(subscription.owner, at), tstzrange(
      weir_private.period_edge(subscription.anchor, '1 month', 'UTC', at, 0),
      weir_private.period_edge(subscription.anchor, '1 month', 'UTC', at, 1)));
begin
  return case when decided_at < lower(v_period) then at else upper(v_period) end;
end
$$;

-- Gives the owner its plan's allowances, and ends those of an earlier plan. The owner's own stay.
-- A bucket that has none yet gets its first period at `starts_at`.
create function weir_private.carry_allowances(
  account weir_private.account, on_change text, starts_at timestamptz default null,
  only_bucket text default null
) returns void language plpgsql as $$
declare
  v_subscription weir_private.subscriptions := weir_private.stored_subscription(account.owner);
  v_terms jsonb := weir_private.plan_terms(v_subscription.plan) -> 'allowances';
  v_allowance weir_private.credit_allowances;
  v_bucket text collate "C";
begin
  foreach v_bucket in array array(
    select jsonb_object_keys(v_terms) union
    select a.bucket from weir_private.credit_allowances a
    where a.owner = account.owner and a.from_plan and a.period_end > account.at
  ) loop
    account.bucket := v_bucket;
    v_allowance := weir_private.allowance_to_change(account, greatest(starts_at, account.at));
    continue when v_bucket <> only_bucket or not (v_allowance.from_plan or v_allowance.cancelled);
    if v_terms -> v_bucket is null then
      perform weir_private.end_allowance(account, v_allowance, on_change);
      continue;
    end if;
    v_allowance.anchor := v_subscription.anchor;
    perform weir_private.put_allowance(account, jsonb_populate_record(
      v_allowance, v_terms -> v_bucket || '{"cancelled": false, "from_plan": true}'), on_change);
  end loop;
end
$$;

create function weir_private.store_subscription(subscription weir_private.subscriptions)
returns void language plpgsql as $$
begin
  insert into weir_private.subscriptions (
    owner, plan, earlier_plan, starts_at, as_of, anchor, terms_since, budgets_due_at)
  values (
    subscription.owner, subscription.plan, subscription.earlier_plan, subscription.starts_at,
    subscription.as_of, subscription.anchor, subscription.terms_since, subscription.budgets_due_at)
  on conflict on constraint subscriptions_pkey do update
    set plan = excluded.plan, earlier_plan = excluded.earlier_plan, starts_at = excluded.starts_at,
        as_of = excluded.as_of, anchor = excluded.anchor, terms_since = excluded.terms_since,
        budgets_due_at = excluded.budgets_due_at;
end
$$;

-- Stores the subscription, and brings its plan's terms to the owner at `terms_at`. If that is now,
-- it `resets` the period or else keeps its usage.
create function weir_private.carry_plan(
  account weir_private.account, subscription weir_private.subscriptions, terms_at timestamptz,
  resets boolean default false
) returns void language plpgsql as $$
begin
  subscription.terms_since :=
    (select p.terms_since from weir_private.plans p where p.plan = subscription.plan);
  subscription.budgets_due_at := terms_at;
  perform weir_private.store_subscription(subscription);
  perform weir_private.carry_allowances(
    account,
    case when terms_at > account.at then 'next_period' when resets then 'reset'
      else 'keep_usage' end,
    terms_at);
  perform weir_private.catch_up(account.owner, account.at, not_before => account.at);
end
$$;

-- Keeps the plan from being dropped.
create function weir_private.lock_plan(plan text) returns void
language plpgsql as $$
begin
  perform from weir_private.plans p where p.plan = lock_plan.plan for key share;
end
$$;

-- Locks the plan, or raises unknown_plan.
create function weir_private.require_plan(plan text) returns void
language plpgsql as $$
begin
  perform weir_private.lock_plan(plan);
  if weir_private.plan_terms(plan) is null then
    perform weir_private.bad_argument(
      'unknown_plan', format('there is no plan %s', weir_private.quoted(plan)));
  end if;
end
$$;

-- Whether an event is older than the last that was applied, or is one of that time again.
create function weir_private.is_stale_event(
  subscription weir_private.subscriptions, plan text, as_of timestamptz
) returns boolean language plpgsql stable as $$
begin
  return as_of < subscription.as_of or exists (
    select from weir_private.subscription_changes c
    where c.owner = subscription.owner and c.as_of = is_stale_event.as_of
      and c.plan is not distinct from is_stale_event.plan);
end
$$;

-- Applies an event that `happened` then, and returns when its plan is in force.
create function weir_private.apply_event(
  account weir_private.account, subscription weir_private.subscriptions, plan text,
  happened timestamptz, on_change text
) returns timestamptz language plpgsql as $$
declare
  v_old weir_private.subscriptions := subscription;
  v_period tstzrange := weir_private.planned_period(account.owner, account.at);
begin
  subscription.earlier_plan :=
    weir_private.plan_at(v_old.earlier_plan, v_old.plan, v_old.starts_at, account.at);
  if plan = v_old.plan and plan = subscription.earlier_plan and on_change <> 'reset' then
    perform weir_private.store_subscription(subscription);  -- New terms come as they were to.
    return account.at;
  end if;

  subscription.plan := plan;
  subscription.starts_at := account.at;
  if on_change = 'reset' or v_period is null and subscription.earlier_plan is null
     and weir_private.plan_at(v_old.earlier_plan, v_old.plan, v_old.starts_at, happened) is null
  then
    subscription.anchor := happened;
  end if;
  if on_change = 'next_period' and subscription.earlier_plan is not null then
    subscription.starts_at := weir_private.due_after_period(subscription, happened, account.at);
  end if;
  -- A period that has begun since the payment is the one that it paid for.
  perform weir_private.carry_plan(
    account, subscription, subscription.starts_at, resets => on_change = 'reset'
      and (plan is null or happened = account.at or (happened <= lower(v_period)) is not true));
  return subscription.starts_at;
end
$$;

-- Puts the owner on a plan, or with null on none. Returns false for a stale event or a repeat.
create function weir_private.change_plan(
  owner text, plan text, as_of timestamptz, on_change text, idempotency_key text
) returns boolean language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(owner, 'default');
  v_new weir_private.subscriptions := weir_private.stored_subscription(owner);
  v_happened timestamptz := weir_private.valid_occurrence(as_of, v_account.at, 'as_of');
  v_starts_at timestamptz;
begin
  if weir_private.is_repeat(
       owner, idempotency_key, weir_private.credit_request('subscribe', null, null, plan))
     or weir_private.is_stale_event(v_new, plan, as_of) then
    return false;
  elsif on_change = 'reset' and as_of is null
    and plan = weir_private.plan_at(v_new.earlier_plan, v_new.plan, v_new.starts_at, v_account.at)
  then
    on_change := 'keep_usage';  -- It is the same call again.
  end if;
  v_new.owner := owner;
  v_new.as_of := coalesce(as_of, greatest(v_account.at, v_new.as_of));
  v_starts_at := weir_private.apply_event(v_account, v_new, plan, v_happened, on_change);
  insert into weir_private.subscription_changes (
    owner, change_id, plan, as_of, on_change, created_at, starts_at)
  values (owner, v_account.next_id, plan, v_new.as_of, on_change, v_account.at, v_starts_at);
  return true;
end
$$;

create function weir.subscribe(
  owner text, plan text, as_of timestamptz default null, on_change text default 'keep_usage',
  idempotency_key text default null
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  perform weir_private.require_plan(weir_private.valid_name('plan', plan) collate "C");
  return weir_private.change_plan(
    weir_private.valid_key('owner', owner) collate "C", plan, as_of,
    weir_private.valid_on_change(coalesce(on_change, 'keep_usage')), idempotency_key);
end
$$;

comment on function weir.subscribe is
'Puts the owner on a plan. `on_change` is as in weir.set_allowance. `as_of` is when the payment
provider says that this happened. A call with an older one than the last applied, and a repeat,
change nothing and return false.';

create function weir.unsubscribe(
  owner text, as_of timestamptz default null, on_change text default 'next_period',
  idempotency_key text default null
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return weir_private.change_plan(
    weir_private.valid_key('owner', owner) collate "C", null, as_of,
    weir_private.valid_on_change(coalesce(on_change, 'next_period')), idempotency_key);
end
$$;

comment on function weir.unsubscribe is
'Like weir.subscribe, to no plan. By default the owner keeps the plan until its period ends.';

create function weir.plan_value(owner text, name text) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_name text collate "C" := weir_private.valid_name('name', name);
begin
  return (select l.max
          from weir_private.limits_of(weir_private.valid_key('owner', owner) collate "C") l
          where l.kind = 'values' and l.name = v_name);
end
$$;

comment on function weir.plan_value is
'One of the `values` of the owner''s plan; null if it has no plan, or the plan no such value.';

create view weir.subscriptions as
select
  owner, in_force as plan, nullif(plan, in_force) as next_plan,
  case when plan is null or plan <> in_force then starts_at end as changes_at, as_of
from (
  -- The clock is joined, since among the columns it would keep an ORDER BY from using the index.
  select s.*, weir_private.plan_at(s.earlier_plan, s.plan, s.starts_at, clock.at) as in_force
  from weir_private.subscriptions as s, (select weir_private.now() as at) as clock
) as subscribed
where in_force is not null;

comment on view weir.subscriptions is
'Each owner that is on a plan now. If `changes_at` is set, `next_plan` takes over then, or if that
is null, the subscription ends.';

create view weir.subscription_changes as
select owner, change_id, plan, as_of, on_change, created_at, starts_at
from weir_private.subscription_changes;

comment on view weir.subscription_changes is
'Every call of weir.subscribe or weir.unsubscribe that was applied. `plan` is null for the latter.';
