-- A watch on a budget enqueues a job when what is used reaches a share of the max.

-- The end of the budget's stored period if that has reached the share, and otherwise null.
create function weir_private.reached_until(budget weir_private.credit_budgets, share numeric)
returns timestamptz language sql immutable
return case when (budget).used >= greatest(share * (budget).max, 1) then (budget).period_end end;

-- Follows a change to the budgets on one path: enqueues a job for each share that is newly
-- reached, and readies the watches whose budget is under theirs again.
create function weir_private.check_budget_watches(owner text, bucket text, path text)
returns void language plpgsql as $$
declare
  v_watch record;
begin
  for v_watch in
    update weir_private.budget_watches w
    set reached_until = weir_private.reached_until(b, w.share)
    from weir_private.credit_budgets b
    where w.owner = check_budget_watches.owner and w.bucket = check_budget_watches.bucket
      and w.path = check_budget_watches.path and b.owner = check_budget_watches.owner
      and (b.bucket, b.path, b.every, b.months) = (w.bucket, w.path, w.every, w.months)
      and w.reached_until is distinct from weir_private.reached_until(b, w.share)
    returning w.job, w.share, w.reached_until, b.spender, b.every, b.max, b.used
  loop
    continue when v_watch.reached_until is null;
    perform weir_private.enqueue_for_watch(v_watch.job, jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'spender', v_watch.spender,
      'every', weir_private.duration_text(v_watch.every), 'share', v_watch.share,
      'max', v_watch.max, 'used', v_watch.used,
      'period_end', weir_private.utc_text(v_watch.reached_until)));
  end loop;
end
$$;

-- Deletes a budget's watches, or only the one with this share and job. Says whether there was any.
create function weir_private.drop_budget_watches(
  budget weir_private.credit_budgets, share numeric default null, job text default null
) returns boolean language plpgsql as $$
begin
  delete from weir_private.budget_watches w
  where (w.owner, w.bucket, w.path, w.every, w.months)
      = (budget.owner, budget.bucket, budget.path, budget.every, budget.months)
    and (w.share = drop_budget_watches.share and w.job = drop_budget_watches.job) is not false;
  if not found then
    return false;
  end if;
  perform weir_private.note_watches(budget.owner, budget.bucket);
  return true;
end
$$;

-- Locks the owner, and returns one budget. If there is none, it has only its key, and no `max`.
create function weir_private.lock_budget(owner text, spender text[], every interval, bucket text)
returns weir_private.credit_budgets language plpgsql as $$
declare
  v_key weir_private.credit_budgets;
  v_budget weir_private.credit_budgets;
begin
  v_key.path := weir_private.path_of(coalesce(weir_private.valid_spender(spender), '{}'));
  v_key.every := weir_private.valid_every(coalesce(every, '1 month'));
  v_key.months := weir_private.months_in(v_key.every);
  v_key.bucket := weir_private.bucket_or_default(bucket);
  v_key.owner := weir_private.valid_key('owner', owner);
  perform weir_private.open_account(v_key.owner, v_key.bucket, ids => 0);
  select * into v_budget from weir_private.credit_budgets b
  where b.owner = v_key.owner and b.bucket = v_key.bucket and b.path = v_key.path
    and b.every = v_key.every and b.months = v_key.months;
  return case when found then v_budget else v_key end;
end
$$;

create function weir_private.valid_share(share numeric) returns numeric
language plpgsql as $$
begin
  if share is null then
    perform weir_private.reject_null('share');
  elsif share <= 0 or share > 1 or min_scale(share) > 20 then
    perform weir_private.bad_argument(
      'invalid_share', 'share must be above 0 and at most 1, with at most 20 decimals, such as 0.8',
      '{"argument": "share"}');
  end if;
  return trim_scale(share);
end
$$;

create function weir.watch_budget(
  owner text, spender text[], share numeric, job text, every interval default '1 month',
  bucket text default 'default'
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_share numeric := weir_private.valid_share(share);
  v_job text := weir_private.valid_name('job', job);
  v_budget weir_private.credit_budgets :=
    weir_private.lock_budget(owner collate "C", spender, every, bucket);
begin
  if v_budget.max is null then
    perform weir_private.bad_argument('unknown_budget', format(
      '%s has no budget per %s for spender %s in bucket %s', weir_private.quoted(owner),
      weir_private.duration_text(coalesce(every, '1 month')), to_json(coalesce(spender, '{}')),
      weir_private.quoted(weir_private.bucket_or_default(bucket))));
  end if;
  insert into weir_private.budget_watches (
    owner, bucket, path, every, months, share, job, reached_until)
  values (
    v_budget.owner, v_budget.bucket, v_budget.path, v_budget.every, v_budget.months, v_share, v_job,
    weir_private.reached_until(v_budget, v_share))
  on conflict do nothing;
  perform weir_private.note_watches(v_budget.owner, v_budget.bucket);
end
$$;

comment on function weir.watch_budget is
'Enqueues `job` when what a budget has used reaches `share` of its max: once in each period, unless
a refund or a higher max takes it back under. The job''s arguments are `owner`, `bucket`, `spender`,
`every`, `share`, `max`, `used` and `period_end`. The watch goes with weir.remove_budget, and waits
while the owner is on a plan that lacks the budget.';

create function weir.unwatch_budget(
  owner text, spender text[], share numeric, job text, every interval default '1 month',
  bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return weir_private.drop_budget_watches(
    weir_private.lock_budget(owner collate "C", spender, every, bucket),
    weir_private.valid_share(share), weir_private.valid_name('job', job) collate "C");
end
$$;

comment on function weir.unwatch_budget is 'Removes one watch, and says whether it was there.';

create view weir.budget_watches as
select
  w.owner, w.bucket, b.spender, w.every, w.share, w.job,
  coalesce(w.reached_until = b.period_end and b.period_end > weir_private.now(), false)
    as is_reached
from weir_private.budget_watches as w
inner join weir_private.credit_budgets as b
  on (w.owner, w.bucket, w.path, w.every, w.months)
    = (b.owner, b.bucket, b.path, b.every, b.months);

comment on view weir.budget_watches is
'Each watch on a budget. While `is_reached`, it enqueues nothing more.';
