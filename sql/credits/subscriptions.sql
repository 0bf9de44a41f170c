-- Putting owners on plans, by events that may come twice or out of order.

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
