-- Setting, changing and reading allowances. renewals.sql has what time does to them.

-- What the allowance's earlier grants have paid for since its period began. Only a change to a
-- longer period finds any; without it, a day on a daily plan would wipe out the month's usage.
create function weir_private.paid_earlier(allowance weir_private.credit_allowances) returns bigint
language plpgsql stable as $$
begin
  return (
    select greatest(-sum(d.amount), 0)
    from weir_private.credit_entries e
    join weir_private.credit_draws d on d.owner = e.owner and d.entry_id = e.entry_id
    join weir_private.credit_grants g on g.owner = d.owner and g.grant_id = d.grant_id
    where e.owner = allowance.owner and e.bucket = allowance.bucket
      and e.created_at >= allowance.period_start
      and g.from_allowance and g.grant_id is distinct from allowance.grant_id
      and (d.covers_debt or e.kind not in ('allowance', 'expiry')));
end
$$;

-- Moves the allowance to the current period of its new calendar, and to its new amount. It is given
-- what it then lacks; catch_up takes back an excess.
create function weir_private.resize_allowance(
  account weir_private.account, allowance weir_private.credit_allowances
) returns void language plpgsql as $$
declare
  v_start timestamptz := weir_private.period_edge(
    allowance.anchor, allowance.every, allowance.time_zone, account.at, 0);
  v_lacking bigint;
begin
  if v_start <> allowance.period_start then
    allowance.period_start := v_start;
    allowance.used_earlier := weir_private.paid_earlier(allowance);
  end if;
  allowance.period_end := weir_private.period_edge(
    allowance.anchor, allowance.every, allowance.time_zone, account.at, 1);
  allowance.period_amount := allowance.amount;

  v_lacking := greatest(-weir_private.excess(allowance), 0);
  allowance.granted := allowance.granted + v_lacking;
  perform weir_private.fund_allowance(account, allowance, v_lacking);
end
$$;

-- The bucket's allowance. If it has none, or a cancelled one has run out, stores and returns a
-- blank one that starts now.
create function weir_private.allowance_to_change(account weir_private.account)
returns weir_private.credit_allowances language plpgsql as $$
declare
  v_allowance weir_private.credit_allowances;
begin
  delete from weir_private.credit_allowances a
  where a.owner = account.owner and a.bucket = account.bucket and a.cancelled
    and a.period_end <= account.at;
  insert into weir_private.credit_allowances (
    owner, bucket, amount, every, anchor, time_zone, rollover_max, cancelled, period_start,
    period_end, period_amount, rollover, granted)
  values (
    account.owner, account.bucket, 0, '0', account.at, 'UTC', 0, false, account.at, account.at,
    0, 0, 0)
  on conflict do nothing;

  select * into v_allowance from weir_private.credit_allowances a
  where a.owner = account.owner and a.bucket = account.bucket;
  return v_allowance;
end
$$;

create function weir.set_allowance(
  owner text, amount bigint, every interval default '1 month', bucket text default 'default',
  anchor timestamptz default null, time_zone text default null, rollover_max bigint default 0,
  on_change text default 'keep_usage'
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_account weir_private.account;
  v_old weir_private.credit_allowances;
  v_new weir_private.credit_allowances;
begin
  on_change := coalesce(on_change, 'keep_usage');
  if on_change not in ('keep_usage', 'next_period', 'reset') then
    perform weir_private.bad_argument(
      'invalid_on_change',
      format('on_change must be keep_usage, next_period or reset, not %s',
             weir_private.quoted(on_change)));
  end if;

  v_account := weir_private.open_account(v_owner, weir_private.bucket_or_default(bucket));
  v_old := weir_private.allowance_to_change(v_account);
  v_new := v_old;
  v_new.amount := weir_private.valid_number('amount', amount, 0, 1000000000000000000);
  v_new.every := weir_private.valid_every(coalesce(every, '1 month'));
  v_new.anchor := weir_private.valid_instant('anchor', coalesce(anchor, v_old.anchor));
  v_new.time_zone := weir_private.valid_zone(coalesce(time_zone, v_old.time_zone));
  v_new.rollover_max :=
    weir_private.valid_number('rollover_max', coalesce(rollover_max, 0), 0, 1000000000000000000);
  v_new.cancelled := false;

  if v_old.period_end <= v_account.at
     or (v_new.amount, v_new.every::text, v_new.anchor, v_new.time_zone)
        = (v_old.period_amount, v_old.every::text, v_old.anchor, v_old.time_zone) then
    on_change := 'next_period';  -- it is new, and its first period is due now; or nothing changes
  elsif on_change = 'reset' then
    v_new.anchor := coalesce(anchor, v_account.at);
    v_new.period_end := v_account.at;
  end if;
  if on_change = 'keep_usage' then
    perform weir_private.resize_allowance(v_account, v_new);
  else
    perform weir_private.fund_allowance(v_account, v_new, 0);
  end if;

  perform weir_private.note_rule(v_owner, v_account.bucket, 'allowance', true);
  perform weir_private.catch_up(v_owner, v_account.at);
end
$$;

comment on function weir.set_allowance is
'Gives the bucket `amount` for each period, from the current one on. Up to `rollover_max` of what is
left comes on top. `anchor` and `time_zone` stay as they were if left out; at first they are now and
UTC. If the amount or the calendar changes, `on_change` is keep_usage, next_period or reset.';

create function weir.cancel_allowance(owner text, bucket text default 'default') returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_allowance weir_private.credit_allowances;
begin
  select * into v_allowance from weir_private.credit_allowances a
  where a.owner = v_account.owner and a.bucket = v_account.bucket and not a.cancelled;
  if not found then
    return false;
  end if;

  v_allowance.cancelled := true;
  perform weir_private.fund_allowance(v_account, v_allowance, 0);
  perform weir_private.note_rule(v_account.owner, v_account.bucket, 'allowance', false);
  return true;
end
$$;

comment on function weir.cancel_allowance is
'Stops the renewals, and says whether there was an allowance. This period''s credit stays until the
period ends.';

-- A row of credit_allowances as it is now: after its last due step, or else as it is stored. It is
-- taken as a record, since Citus refuses a table whose views pass its row type to a function.
create function weir_private.allowance_now(stored record)
returns table (
  amount bigint, period_start timestamptz, period_end timestamptz, used bigint, remaining bigint,
  rollover bigint
) language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp
:by_key as $$
declare
  v_allowance weir_private.credit_allowances := stored;
  v_step weir_private.renewal;
begin
  select coalesce(sum(g.remaining), 0) into remaining from weir_private.credit_grants g
  where g.owner = v_allowance.owner and g.grant_id = v_allowance.grant_id;
  for v_step in select * from weir_private.due_renewals(v_allowance, weir_private.now()) loop
    v_allowance := v_step.allowance;
    remaining := v_step.remaining;
  end loop;

  amount := v_allowance.period_amount;
  period_start := v_allowance.period_start;
  period_end := v_allowance.period_end;
  used := v_allowance.used_earlier + v_allowance.granted - remaining;
  rollover := v_allowance.rollover;
  return next;
end
$$;

-- The function is in a select list, since Citus runs none in FROM on several shards.
create view weir.credit_allowances as
select
  owner, bucket, (n).amount, every, (n).period_start, (n).period_end, (n).used, (n).remaining,
  (n).rollover, rollover_max, amount as next_amount, anchor, time_zone
from (
  select a.*, weir_private.allowance_now(a) as n from weir_private.credit_allowances as a
  where not a.cancelled
) as allowances;

comment on view weir.credit_allowances is
'Each allowance in its current period. `remaining` includes `rollover`, and what holds have
reserved. `next_amount` differs from `amount` while a change waits for the next period.';
