-- A watch enqueues a job when a balance falls below its mark. post_entry shows it each new balance,
-- and catch_up those that last beyond their instant.

-- Whether another entry of the same instant may take this one back: a renewal follows an expiry,
-- and a refund may expire at once. Watches wait for catch_up, which ends each such call.
create function weir_private.may_be_offset(kind text) returns boolean
language sql immutable
return kind in ('expiry', 'allowance', 'refund', 'overage');

-- The ledger's one way to the queue, which on Citus is on another node.
create function weir_private.enqueue_for_watch(job text, args jsonb) returns void
language plpgsql as $$
begin
  perform weir.enqueue_job(job collate "default", args);
end
$$;

-- Notes which side of each mark the balance was on at `at`, and enqueues a job for each that it
-- fell below, or that is due to repeat `now`.
create function weir_private.check_watches(
  owner text, bucket text, balance bigint, at timestamptz, now timestamptz default null
) returns void language plpgsql as $$
declare
  v_watch weir_private.credit_watches;
begin
  now := coalesce(now, at);
  for v_watch in
    update weir_private.credit_watches w set is_below = balance < w.below, fired_at = now
    where w.owner = check_watches.owner and w.bucket = check_watches.bucket
      and (w.is_below <> (balance < w.below)
           or w.is_below and weir_private.add_utc(w.fired_at, w.repeat_every) <= at)
    returning w.*
  loop
    if v_watch.repeat_every is not null then
      perform weir_private.schedule_watches(owner, bucket);
    end if;
    continue when not v_watch.is_below;
    perform weir_private.enqueue_for_watch(v_watch.job, jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'below', v_watch.below, 'balance', balance,
      'at', weir_private.utc_text(at)));
  end loop;
end
$$;

-- Has the sweep come when a watch is to repeat, and at the next renewal if that can lower the
-- balance: when the period has more than the next can. Any other dormant owner costs it nothing.
create function weir_private.schedule_watches(owner text, bucket text) returns void
language plpgsql as $$
declare
  v_allowance weir_private.credit_allowances := weir_private.stored_allowance(owner, bucket);
  v_falls_at timestamptz := case
    when v_allowance.cancelled or v_allowance.granted
      > v_allowance.amount + least(v_allowance.rollover_max, v_allowance.period_rollover_max)
    then weir_private.next_boundary(v_allowance) end;
begin
  update weir_private.credit_watches w
  set due_at = least(
    v_falls_at, case when w.is_below then weir_private.add_utc(w.fired_at, w.repeat_every) end)
  where w.owner = schedule_watches.owner and w.bucket = schedule_watches.bucket
    and (w.due_at is distinct from v_falls_at or w.repeat_every is not null);
end
$$;

-- Shows a locked owner's watches the balance that each instant left, for the entries after
-- `after_id`, and last the balance at `at`.
create function weir_private.review_watches(owner text, after_id bigint, at timestamptz)
returns void language plpgsql as $$
declare
  v_bucket text collate "C";
  v_balance bigint;
  v_step record;
begin
  for v_bucket in
    select distinct w.bucket from weir_private.credit_watches w where w.owner = review_watches.owner
  loop
    select ledger.balance into v_balance from weir_private.ledger_sum(owner, v_bucket) ledger;
    for v_step in
      with recorded as materialized (
        select e.bucket, e.created_at, e.amount from weir_private.credit_entries e
        where e.owner = review_watches.owner and e.entry_id > after_id)
      select r.created_at,
             sum(sum(r.amount)) over (order by r.created_at desc) - sum(r.amount) as later
      from recorded r where r.bucket = v_bucket group by r.created_at order by r.created_at
    loop
      perform weir_private.check_watches(
        owner, v_bucket, (v_balance - v_step.later)::bigint, v_step.created_at, at);
    end loop;
    perform weir_private.check_watches(owner, v_bucket, v_balance, at);
    perform weir_private.schedule_watches(owner, v_bucket);
  end loop;
  for v_bucket in
    select distinct w.bucket from weir_private.allowance_watches w
    where w.owner = review_watches.owner
  loop
    perform weir_private.check_allowance_watches(owner, v_bucket);
  end loop;
end
$$;

-- Tells later calls which kinds of watch the bucket has.
create function weir_private.note_watches(owner text, bucket text) returns void
language plpgsql as $$
#variable_conflict use_variable
declare
  v_on_balance boolean := exists (
    select from weir_private.credit_watches w where w.owner = owner and w.bucket = bucket);
  v_on_allowance boolean := exists (
    select from weir_private.allowance_watches w where w.owner = owner and w.bucket = bucket);
  v_on_budget boolean := exists (
    select from weir_private.budget_watches w where w.owner = owner and w.bucket = bucket);
begin
  perform weir_private.note_rule(owner, bucket, 'watches', v_on_balance),
          weir_private.note_rule(owner, bucket, 'allowance_watches', v_on_allowance),
          weir_private.note_rule(owner, bucket, 'budget_watches', v_on_budget);
end
$$;

create function weir.watch_credits(
  owner text, below bigint, job text, bucket text default 'default',
  repeat_every interval default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  below := weir_private.valid_number('below', below, -9223372036854775808);
  job := weir_private.valid_name('job', job);
  if repeat_every is not null then
    repeat_every := weir_private.valid_every(repeat_every);
  end if;
  insert into weir_private.credit_watches as w (
    owner, bucket, below, job, is_below, repeat_every, fired_at)
  values (
    v_account.owner, v_account.bucket, below, job, v_account.balance < below, repeat_every,
    v_account.at)
  on conflict on constraint credit_watches_pkey do update
    set repeat_every = excluded.repeat_every, fired_at = coalesce(w.fired_at, excluded.fired_at);
  perform weir_private.note_watches(v_account.owner, v_account.bucket);
  perform weir_private.schedule_watches(v_account.owner, v_account.bucket);
end
$$;

comment on function weir.watch_credits is
'Enqueues `job` when the balance falls below the mark, by any cause. With `repeat_every`, it does so
again at that interval for as long as the balance stays below; otherwise the balance must first be
back at the mark. The job''s arguments are `owner`, `bucket`, `below`, `balance` and `at`.';

create function weir.unwatch_credits(
  owner text, below bigint, job text, bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_below bigint := weir_private.valid_number('below', below, -9223372036854775808);
  v_job text collate "C" := weir_private.valid_name('job', job);
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  delete from weir_private.credit_watches w
  where w.owner = v_account.owner and w.bucket = v_account.bucket
    and w.below = v_below and w.job = v_job;
  if not found then
    return false;
  end if;
  perform weir_private.note_watches(v_account.owner, v_account.bucket);
  return true;
end
$$;

comment on function weir.unwatch_credits is 'Removes one watch, and says whether it was there.';

create view weir.credit_watches as
select
  owner, bucket, below, job, weir.credit_balance(owner, bucket) < below as is_below, repeat_every
from weir_private.credit_watches;

comment on view weir.credit_watches is
'Each watch on a balance. While `is_below`, it enqueues nothing more, unless it repeats.';
