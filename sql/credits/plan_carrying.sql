-- Allowances and budgets are copied from a plan to each subscriber, under its lock. Rates, slots
-- and values are read from the plan itself.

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
