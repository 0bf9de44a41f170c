-- A plan's budgets become budgets of its subscriber, unless the owner has the same one of its own.

-- The spenders on this path that a limit for each `prefix` applies to. Without a prefix it is the
-- whole owner.
create function weir_private.spenders_matching(spender text[], prefix text) returns setof text[]
language sql immutable as $$
  select '{}' where coalesce(prefix, '') = ''
  union all
  select spender[:depth] from generate_subscripts(spender, 1) depth
  where prefix <> '' and starts_with(spender[depth], prefix)
$$;

-- One spender's budget under a planned one, with nothing used yet.
create function weir_private.budget_from(
  planned weir_private.planned_budgets, spender text[], at timestamptz
) returns weir_private.credit_budgets language plpgsql stable as $$
declare
  v_budget weir_private.credit_budgets := jsonb_populate_record(
    null::weir_private.credit_budgets,
    to_jsonb(planned) || '{"used": 0, "from_plan": true}');
begin
  v_budget.spender := spender;
  v_budget.path := weir_private.path_of(spender);
  v_budget.period_end :=
    weir_private.period_edge(planned.anchor, planned.every, planned.time_zone, at, 1);
  return v_budget;
end
$$;

-- The budgets that the plan gives this spender's path, and that nothing has been spent under yet.
create function weir_private.unopened_budgets(account weir_private.account, spender text[])
returns setof weir_private.credit_budgets language plpgsql stable as $$
declare
  v_missing record;
begin
  for v_missing in
    select p as planned, matching from weir_private.planned_budgets p,
      weir_private.spenders_matching(spender, p.prefix) matching
    where p.owner = account.owner and p.bucket = account.bucket and p.prefix <> '' and not exists (
      select from weir_private.credit_budgets b
      where b.owner = account.owner and b.bucket = account.bucket
        and b.path = weir_private.path_of(matching) and (b.every, b.months) = (p.every, p.months)
      offset 0)
  loop
    return next weir_private.budget_from(v_missing.planned, v_missing.matching, account.at);
  end loop;
end
$$;

-- Gives each spender who has spent in this period its budget under a planned one.
create function weir_private.open_planned_budgets(
  planned weir_private.planned_budgets, at timestamptz
) returns void language plpgsql as $$
declare
  v_spent record;
  v_budget weir_private.credit_budgets := weir_private.budget_from(planned, '{}', at);
begin
  for v_spent in
    select matching, sum(s.amount) as amount
    from (select * from weir_private.budget_spending(v_budget, 0) union all select '{}', 0) s,
         weir_private.spenders_matching(s.spender, planned.prefix) matching
    group by 1
  loop
    v_budget := weir_private.budget_from(planned, v_spent.matching, at);
    v_budget.used := weir_private.checked_bigint(case
      when weir_private.last_clearing_id(v_budget) = 0 then v_spent.amount
      else weir_private.spent_under(v_budget) end);
    perform weir_private.add_budget(v_budget);
  end loop;
end
$$;

-- Makes a locked owner's budgets match its planned ones. Those that stay keep what they counted.
create function weir_private.follow_planned_budgets(owner text, at timestamptz) returns void
language plpgsql as $$
#variable_conflict use_variable
declare
  v_budget weir_private.credit_budgets;
  v_planned weir_private.planned_budgets;
begin
  for v_budget in
    delete from weir_private.credit_budgets b where b.owner = owner and b.from_plan returning *
  loop
    select p.max into v_budget.max from weir_private.planned_budgets p
    where p.owner = owner and (p.bucket, p.every::text, p.anchor, p.time_zone)
        = (v_budget.bucket, v_budget.every::text, v_budget.anchor, v_budget.time_zone)
      and v_budget.spender in (select weir_private.spenders_matching(v_budget.spender, p.prefix));
    if found then
      perform weir_private.add_budget(v_budget);
    else
      perform weir_private.note_budgets(owner, v_budget.bucket);
    end if;
  end loop;
  for v_planned in select * from weir_private.planned_budgets p where p.owner = owner loop
    perform weir_private.open_planned_budgets(v_planned, at);
    perform weir_private.note_budgets(owner, v_planned.bucket);
  end loop;
end
$$;

-- Gives a locked owner the budgets of its plan, if their time has come.
create function weir_private.carry_due_budgets(owner text, at timestamptz) returns void
language plpgsql as $$
#variable_conflict use_variable
declare
  v_plan text collate "C";
  v_planned weir_private.planned_budgets;
begin
  update weir_private.subscriptions s set budgets_due_at = null
  where s.owner = owner and s.budgets_due_at <= at returning s.plan into v_plan;
  if not found then
    return;
  end if;
  delete from weir_private.planned_budgets p where p.owner = owner;
  for v_planned in
    select * from jsonb_populate_recordset(v_planned, weir_private.plan_terms(v_plan) -> 'budgets')
  loop
    insert into weir_private.planned_budgets (
      owner, bucket, prefix, every, months, max, anchor, time_zone)
    values (
      owner, v_planned.bucket, v_planned.prefix, v_planned.every,
      weir_private.months_in(v_planned.every), v_planned.max, v_planned.anchor,
      v_planned.time_zone);
  end loop;
  perform weir_private.follow_planned_budgets(owner, at);
end
$$;
