-- Reading and writing an owner's subscription, and reading and locking its plan.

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

create function weir_private.has_subscribed(owner text) returns boolean
language plpgsql stable as $$
begin
  perform from weir_private.subscriptions s where s.owner = has_subscribed.owner;
  return found;
end
$$;

create function weir_private.plan_at(
  earlier_plan text, plan text, starts_at timestamptz, at timestamptz
) returns text language sql immutable
return case when at < starts_at then earlier_plan else plan end;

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
