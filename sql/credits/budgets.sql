-- Setting and reading budgets. budget_counts.sql has how they count and refuse.

-- Stores a budget of a locked owner, unless it has the same one already.
create function weir_private.add_budget(budget weir_private.credit_budgets) returns void
language plpgsql as $$
begin
  insert into weir_private.credit_budgets (
    owner, bucket, path, spender, every, months, anchor, time_zone, period_end, max, used,
    from_plan)
  values (
    budget.owner, budget.bucket, budget.path, budget.spender, budget.every, budget.months,
    budget.anchor, budget.time_zone, budget.period_end, budget.max, budget.used, budget.from_plan)
  on conflict do nothing;
  perform weir_private.check_budget_watches(budget.owner, budget.bucket, budget.path);
end
$$;

-- Tells later calls which kinds of budget the bucket has.
create function weir_private.note_budgets(owner text, bucket text) returns void
language plpgsql as $$
#variable_conflict use_variable
declare
  v_has_planned boolean := exists (
    select from weir_private.planned_budgets p
    where p.owner = owner and p.bucket = bucket and p.prefix <> '');
  v_has_stored boolean := exists (
    select from weir_private.credit_budgets b where b.owner = owner and b.bucket = bucket);
begin
  perform weir_private.note_rule(owner, bucket, 'planned_budgets', v_has_planned),
          weir_private.note_rule(owner, bucket, 'budgets', v_has_planned or v_has_stored);
end
$$;

-- Deletes one budget of a locked owner, and returns it; all null if there was none.
create function weir_private.take_out_budget(
  account weir_private.account, spender text[], every interval
) returns weir_private.credit_budgets language plpgsql as $$
declare
  v_path text collate "C" := weir_private.path_of(coalesce(spender, '{}'));
  v_budget weir_private.credit_budgets;
begin
  delete from weir_private.credit_budgets b
  where b.owner = account.owner and b.bucket = account.bucket and b.path = v_path
    and b.every = take_out_budget.every and b.months = weir_private.months_in(take_out_budget.every)
  returning * into v_budget;
  return v_budget;
end
$$;

create function weir.set_budget(
  owner text, spender text[], max bigint, every interval default '1 month',
  bucket text default 'default', anchor timestamptz default null, time_zone text default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_old weir_private.credit_budgets;
  v_new weir_private.credit_budgets;
begin
  v_new.owner := v_account.owner;
  v_new.bucket := v_account.bucket;
  v_new.spender := coalesce(weir_private.valid_spender(spender), '{}');
  v_new.every := weir_private.valid_every(coalesce(every, '1 month'));
  v_old := weir_private.take_out_budget(v_account, v_new.spender, v_new.every);
  v_new.time_zone := weir_private.valid_zone(coalesce(time_zone, v_old.time_zone, 'UTC'));
  v_new.anchor := weir_private.valid_instant('anchor', coalesce(
    anchor, nullif(v_old.anchor, weir_private.calendar_anchor(v_old.time_zone)),
    weir_private.calendar_anchor(v_new.time_zone)));
  v_new.period_end :=
    weir_private.period_edge(v_new.anchor, v_new.every, v_new.time_zone, v_account.at, 1);
  v_new.path := weir_private.path_of(v_new.spender);
  v_new.months := weir_private.months_in(v_new.every);
  v_new.max := weir_private.valid_limit('max', set_budget.max);
  v_new.from_plan := false;
  v_new.used := case
    when (v_new.anchor, v_new.time_zone, v_new.period_end, v_new.every::text)
       = (v_old.anchor, v_old.time_zone, v_old.period_end, v_old.every::text) then v_old.used
    else weir_private.checked_bigint(weir_private.spent_under(v_new))
  end;
  perform weir_private.add_budget(v_new), weir_private.note_budgets(v_new.owner, v_new.bucket);
end
$$;

comment on function weir.set_budget is
'Caps what a spender, and all below it, may spend from the bucket in each period; an empty spender
is the whole owner. What the current period has already spent counts. `anchor` and `time_zone` stay
as they were if left out; at first, periods are the days, weeks or months of the calendar in UTC.';

create function weir.remove_budget(
  owner text, spender text[], every interval default '1 month', bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_old weir_private.credit_budgets := weir_private.take_out_budget(
    v_account, weir_private.valid_spender(spender),
    weir_private.valid_every(coalesce(every, '1 month')));
begin
  if v_old.from_plan then
    perform weir_private.reject_planned('budget', v_account.owner);
  end if;
  delete from weir_private.cleared_budgets c
  where c.owner = v_account.owner and c.bucket = v_account.bucket
    and (c.path, c.every, c.months) = (v_old.path, v_old.every, v_old.months);
  perform weir_private.drop_budget_watches(v_old),
          weir_private.follow_planned_budgets(v_account.owner, v_account.at),
          weir_private.note_budgets(v_account.owner, v_account.bucket);
  return v_old.owner is not null;
end
$$;

comment on function weir.remove_budget is
'Removes one of an owner''s own budgets, and says whether it was there. If the owner''s plan has the
same one, that applies again.';

create function weir.clear_budget(
  owner text, spender text[], every interval default '1 month', bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_budget weir_private.credit_budgets := weir_private.take_out_budget(
    v_account, weir_private.valid_spender(spender),
    weir_private.valid_every(coalesce(every, '1 month')));
begin
  if v_budget.owner is null then
    return false;
  end if;
  v_budget.used := 0;
  insert into weir_private.cleared_budgets (owner, bucket, path, every, months, counts_after)
  values (
    v_budget.owner, v_budget.bucket, v_budget.path, v_budget.every, v_budget.months,
    v_account.next_id)
  on conflict on constraint cleared_budgets_pkey do update set counts_after = excluded.counts_after;
  perform weir_private.add_budget(v_budget);
  return true;
end
$$;

comment on function weir.clear_budget is
'Makes a budget forget what its current period has used, and says whether there is such a budget.';

-- A row of credit_budgets as it is now. It is taken as a record, since Citus refuses a table whose
-- views pass its row type to a function.
create function weir_private.budget_now(stored record)
returns table (used bigint, held bigint, period_start timestamptz, period_end timestamptz)
language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_budget weir_private.credit_budgets := stored;
  v_now timestamptz := weir_private.now();
begin
  v_budget := weir_private.budget_at(v_budget, v_now);
  used := v_budget.used;
  held := weir_private.held_by(v_budget.owner, v_budget.bucket, v_budget.spender, v_now);
  period_end := v_budget.period_end;
  period_start :=
    weir_private.period_edge(v_budget.anchor, v_budget.every, v_budget.time_zone, period_end, -1);
  return next;
end
$$;

create view weir.credit_budgets as
select
  owner, bucket, spender, every, max, (n).used, (n).held, (n).period_start, (n).period_end, anchor,
  time_zone, from_plan
from (select b.*, weir_private.budget_now(b) as n from weir_private.credit_budgets as b) as budgets;

comment on view weir.credit_budgets is
'Each budget in its current period. It has room for `max` less `used` and `held`.';
