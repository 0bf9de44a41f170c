-- How the sweep brings a plan that was defined again to its subscribers, one at a time.

-- An owner, other than those `passed`, whose plan got new terms or whose budgets were due by `at`.
create function weir_private.next_subscriber_due(at timestamptz, passed text[]) returns text
language plpgsql stable as $$
declare
  v_plan record;
  v_owner text;
begin
  for v_plan in
    select p.plan, p.terms_since from weir_private.plans p where p.terms_at <= at
  loop
    select s.owner into v_owner from weir_private.subscriptions s
    where s.plan = v_plan.plan and s.terms_since < v_plan.terms_since and s.owner <> all (passed)
    limit 1;
    if found then
      return v_owner;
    end if;
  end loop;
  return (select s.owner from weir_private.subscriptions s
          where s.budgets_due_at <= at and s.owner <> all (passed) limit 1);
end
$$;

-- Brings a plan that was defined again to one locked subscriber, and says whether it had to. A
-- change that is waiting stays waiting.
create function weir_private.carry_new_terms(owner text) returns boolean
language plpgsql as $$
declare
  v_subscription weir_private.subscriptions := weir_private.stored_subscription(owner);
  v_plan weir_private.plans;
  v_account weir_private.account;
begin
  select * into v_plan from weir_private.plans p
  where p.plan = v_subscription.plan and p.terms_since > v_subscription.terms_since;
  if not found then
    return false;
  end if;
  v_account := weir_private.open_account(owner, 'default');
  perform weir_private.carry_plan(v_account, v_subscription, case
    when v_subscription.starts_at > v_account.at then v_subscription.starts_at
    when v_plan.on_change = 'keep_usage' then v_account.at
    else weir_private.due_after_period(v_subscription, v_plan.terms_at, v_account.at)
  end);
  return true;
end
$$;
