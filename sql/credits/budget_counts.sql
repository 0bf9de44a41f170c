-- How budgets count spending, and refuse it. The owner's lock covers all of an owner's budgets.

-- What the budget has counted in the period that includes `at`.
create function weir_private.budget_used(budget weir_private.credit_budgets, at timestamptz)
returns bigint language sql immutable
return case when at < (budget).period_end then (budget).used else 0 end;

create function weir_private.budget_period_end(budget weir_private.credit_budgets, at timestamptz)
returns timestamptz language sql immutable
return case
  when at < (budget).period_end then (budget).period_end
  else weir_private.period_edge((budget).anchor, (budget).every, (budget).time_zone, at, 1)
end;

-- The id at which the budget was last cleared; 0 if it never was.
create function weir_private.last_clearing_id(budget weir_private.credit_budgets) returns bigint
language plpgsql stable as $$
begin
  return coalesce((
    select c.counts_after from weir_private.cleared_budgets c
    where c.owner = budget.owner and c.bucket = budget.bucket and c.path = budget.path
      and c.every = budget.every and c.months = budget.months), 0);
end
$$;

-- What each spend of the budget's stored period counts, net of its refunds, whoever made it.
create function weir_private.budget_spending(budget weir_private.credit_budgets, after_id bigint)
returns table (spender text[], amount numeric) language plpgsql stable as $$
declare
  v_start timestamptz :=
    weir_private.period_edge(budget.anchor, budget.every, budget.time_zone, budget.period_end, -1);
begin
  return query
  select e.spender collate "default", -e.amount::numeric - (
    select coalesce(sum(r.amount), 0) from weir_private.credit_entries r
    where r.owner = budget.owner and r.refers_to = e.entry_id and r.kind = 'refund')
  from weir_private.credit_entries e
  where e.owner = budget.owner and e.bucket = budget.bucket and e.created_at >= v_start
    and coalesce(e.counts_at, e.created_at) >= v_start and e.entry_id > after_id
    and coalesce(e.counts_at, e.created_at) < budget.period_end
    and weir_private.is_spending(e.kind, e.amount);
end
$$;

-- What the ledger shows as spent under the budget, in its stored period.
create function weir_private.spent_under(budget weir_private.credit_budgets) returns numeric
language plpgsql stable as $$
declare
  v_after bigint := weir_private.last_clearing_id(budget);
begin
  return (select coalesce(sum(s.amount), 0) from weir_private.budget_spending(budget, v_after) s
          where weir_private.is_within(s.spender, budget.spender));
end
$$;

-- The budget in the period that includes `at`. If a wrong clock has moved it past that period, the
-- ledger says what was used.
create function weir_private.budget_at(budget weir_private.credit_budgets, at timestamptz)
returns weir_private.credit_budgets language plpgsql stable as $$
declare
  v_stored_end timestamptz := budget.period_end;
begin
  budget.used := weir_private.budget_used(budget, at);
  budget.period_end :=
    weir_private.period_edge(budget.anchor, budget.every, budget.time_zone, at, 1);
  if budget.period_end < v_stored_end then
    budget.used := weir_private.spent_under(budget);
  end if;
  return budget;
end
$$;

-- What the open holds of a spender, and of those below it, add up to.
create function weir_private.held_by(
  owner text, bucket text, spender text[], at timestamptz, except_hold bigint default null
) returns numeric language plpgsql stable as $$
begin
  return (
    select coalesce(sum(h.amount), 0) from weir_private.credit_holds h
    where h.owner = held_by.owner and h.bucket = held_by.bucket
      and h.captured is null and h.expires_at > at and h.hold_id is distinct from except_hold
      and weir_private.is_within(h.spender, held_by.spender));
end
$$;

-- The budgets of these paths. Most owners have few, so given `path = any (...)` the planner would
-- read all of an owner's and filter them. Here and in the updates, each path is looked up alone.
create function weir_private.budgets_on(owner text, bucket text, paths text[])
returns setof weir_private.credit_budgets language sql stable as $$
  select found.* from unnest(paths) wanted (path), lateral (
    select * from weir_private.credit_budgets b
    where b.owner = budgets_on.owner and b.bucket = budgets_on.bucket and b.path = wanted.path
    offset 0) found
$$;

-- A denial for each budget of the spender that has no room for `amount`, outermost first.
create function weir_private.budget_denials(
  account weir_private.account, amount numeric, spender text[], except_hold bigint
) returns jsonb language plpgsql stable as $$
declare
  v_paths text[] := weir_private.paths_of(spender);
  v_all_held numeric := account.balance::numeric - account.available;
  v_at timestamptz := account.at;
begin
  -- Nearly always there is room even for all the bucket's holds, whoever placed them.
  perform from weir_private.budgets_on(account.owner, account.bucket, v_paths) b
  where b.max - b.used - coalesce((account.spent -> b.path)::bigint, 0) < v_all_held + amount;
  if not found and weir_private.has_rule(account.rules, 'planned_budgets') then
    perform from weir_private.planned_budgets p
    where p.owner = account.owner and p.bucket = account.bucket and p.max < v_all_held + amount;
  end if;
  if weir_private.has_rule(account.rules, 'ahead') then
    v_at := weir_private.now();
  elsif not found then
    return '[]'::jsonb;
  end if;

  return (
    select coalesce(jsonb_agg(weir_private.with_message(jsonb_strip_nulls(jsonb_build_object(
      'code', 'budget_exceeded', 'owner', b.owner, 'bucket', b.bucket, 'spender', b.spender,
      'every', weir_private.duration_text(b.every), 'requested', -amount, 'max', b.max,
      'used', so_far.used, 'held', held,
      'retry_at', case when amount <= b.max then weir_private.utc_text(b.period_end) end
    ))) order by cardinality(b.spender), b.every), '[]')
    from unnest(
           array(select s from weir_private.budgets_on(account.owner, account.bucket, v_paths) s)
           || array(select u from weir_private.unopened_budgets(account, spender) u)) stored,
         weir_private.budget_at(stored, v_at) b,
         weir_private.held_by(b.owner, b.bucket, b.spender, account.at, except_hold) held,
         lateral (select b.used + coalesce((account.spent -> b.path)::numeric, 0)) so_far (used)
    where so_far.used + held + amount > b.max);
end
$$;

-- Adds `amount` to the budgets of these paths, each in its current period, unless it `counts_at` a
-- time before that.
create function weir_private.count_spending(
  account weir_private.account, paths text[], amount bigint, counts_at timestamptz default null
) returns void language plpgsql as $$
declare
  v_path text collate "C";
begin
  foreach v_path in array paths loop
    update weir_private.credit_budgets b
    set used = weir_private.budget_used(b, account.at) + case
          when counts_at is null then amount
          when counts_at < weir_private.period_edge(b.anchor, b.every, b.time_zone, account.at, 0)
            then 0
          else amount
        end,
        period_end = weir_private.budget_period_end(b, account.at)
    where b.owner = account.owner and b.bucket = account.bucket and b.path = v_path;
    if weir_private.has_rule(account.rules, 'budget_watches') then
      perform weir_private.check_budget_watches(account.owner, account.bucket, v_path);
    end if;
  end loop;
end
$$;

-- Counts the spending that a batch has summed in the account.
create function weir_private.save_spending(account weir_private.account)
returns weir_private.account language plpgsql as $$
begin
  perform weir_private.count_spending(account, array[s.key], s.value::bigint)
  from jsonb_each(account.spent) s;
  account.spent := null;
  return account;
end
$$;

-- Adds `amount` to the sums of the spender's paths.
create function weir_private.add_spending(spent jsonb, spender text[], amount numeric) returns jsonb
language plpgsql stable as $$
declare
  v_path text;
begin
  foreach v_path in array weir_private.paths_of(spender) loop
    spent := coalesce(spent, '{}')
      || jsonb_build_object(v_path, coalesce((spent -> v_path)::numeric, 0) + amount);
  end loop;
  return spent;
end
$$;

-- Gives a refund back to the budgets that still count its deduction.
create function weir_private.refund_budgets(deduction weir_private.credit_entries, amount bigint)
returns void language plpgsql as $$
declare
  v_path text collate "C";
begin
  foreach v_path in array weir_private.paths_of(deduction.spender) loop
    update weir_private.credit_budgets b set used = b.used - amount
    where b.owner = deduction.owner and b.bucket = deduction.bucket and b.path = v_path
      and weir_private.is_spending(deduction.kind, deduction.amount)
      and b.period_end = weir_private.period_edge(
        b.anchor, b.every, b.time_zone, coalesce(deduction.counts_at, deduction.created_at), 1)
      and not exists (
        select from weir_private.cleared_budgets c
        where c.owner = deduction.owner and c.counts_after >= deduction.entry_id
          and (c.bucket, c.path, c.every, c.months) = (b.bucket, b.path, b.every, b.months));
    if found then
      perform weir_private.check_budget_watches(deduction.owner, deduction.bucket, v_path);
    end if;
  end loop;
end
$$;
