-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.


-- The hand-written part of the unreleased migration that runs before any code changes: it takes the
-- locks, and brings the tables from the last released format to what sql/ has.
-- Takes every lock that the upgrade needs, before it changes anything. Callers queue behind a lock
-- that is asked for, so each try is short, and gives all its locks back if it fails. The tries last
-- about twelve seconds in all, unless the caller has a lock_timeout, which allows one try.
do $$
declare
  v_timeout text := pg_catalog.current_setting('lock_timeout');
  v_waits_ms integer[] := '{50, 100, 200, 400, 800, 1600, 3200}';
  v_lock record;
begin
  if pg_catalog.current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
    raise exception 'upgrading pgweir needs a READ COMMITTED transaction'
    using errcode = '22023', detail = '{"code": "needs_read_committed"}';
  end if;

  for v_try in 1 .. pg_catalog.cardinality(v_waits_ms) loop
    begin
      perform pg_catalog.set_config(
        'lock_timeout', coalesce(nullif(v_timeout, '0'), v_waits_ms[v_try]::text), true);
      -- In the order that calls take them. LOCK on a view would also lock the catalogs under it.
      for v_lock in
        select c.oid::regclass as relation, case
          when c.relkind = 'v' then 'alter view %s reset (check_option)'
          when c.relnamespace = 'weir_private'::regnamespace then 'lock table %s'
          else 'lock table %s in exclusive mode'
        end as statement
        from pg_catalog.pg_class c
        where (c.relnamespace::regnamespace::text in ('weir', 'weir_private')
               and c.relkind in ('r', 'v'))
           or c.oid in (
             select pg_catalog.to_regclass(table_name) from weir.lifecycles where attached)
        order by c.relnamespace = 'weir_private'::regnamespace, c.relkind = 'r',
                 pg_catalog.array_position(
                   '{records,quota_locks,credit_owners,rate_buckets,lease_keys}', c.relname::text),
                 c.relname
      loop
        execute pg_catalog.format(v_lock.statement, v_lock.relation);
      end loop;
      perform pg_catalog.set_config('lock_timeout', v_timeout, true);
      return;
    exception when lock_not_available or deadlock_detected then
      exit when v_timeout <> '0' or v_try = pg_catalog.cardinality(v_waits_ms);
      perform pg_catalog.pg_sleep(v_waits_ms[v_try] / 1000.0);
    end;
  end loop;
  raise exception
    'pgweir was not upgraded: another transaction keeps % in use; try again once it has ended',
    v_lock.relation
  using errcode = '55P03', detail = '{"code": "lock_timeout"}';
end
$$;


-- What cannot change in place waits here until the new code has taken over.
create schema weir_retired;

-- Changes to the schemas and tables of sql/core.

create schema if not exists weir_caller;
comment on schema weir_caller is 'pgweir: the part of each write that has its caller''s rights.';

alter table weir_private.schema_versions set schema weir_retired;

-- Format 1 kept a migration tool's bookkeeping, unless it was installed as plain SQL.
do $$
declare
  v_table regclass;
begin
  for v_table in
    select oid from pg_catalog.pg_class
    where relnamespace = 'weir_private'::regnamespace and relkind = 'r' and relname like '%yoyo%'
  loop
    execute pg_catalog.format('drop table %s', v_table);
  end loop;
end
$$;

alter table weir_private.settings
alter column max_reason_length drop not null,
alter column max_reason_length drop default,
alter column rate_key_prefix drop not null,
alter column rate_key_prefix drop default,
alter column keep_finished_jobs drop not null,
alter column keep_finished_jobs drop default,
add constraint reason_length_is_sane check (max_reason_length between 1 and 100000);

-- Changes to the tables of sql/credits.

alter table weir_private.credit_holds add column holder text;

alter table weir_private.credit_entries
add constraint entry_changes_the_balance check (amount <> 0) not valid;

alter table weir_private.credit_draws
add constraint draw_changes_the_grant check (amount <> 0) not valid;

alter table weir_private.credit_holds
add constraint capture_is_not_negative check (captured >= 0) not valid,
add constraint settled_hold_has_answer check ((captured is null) = (settlement is null)) not valid;

alter table weir_private.credit_pins
add constraint reservation_is_positive check (amount > 0) not valid;

alter table weir_private.credit_currencies
add constraint scale_fits_bigint check (scale between 0 and 18);

-- Changes to the tables of sql/limits.

-- Changes to the tables of sql/jobs.

-- Changes to the tables of sql/lifecycles.



alter function weir.add_credits set schema weir_retired;
alter function weir.add_money set schema weir_retired;
alter function weir.capture_hold set schema weir_retired;
alter function weir.configure set schema weir_retired;
alter function weir.deduct_credits set schema weir_retired;
alter function weir.deduct_money set schema weir_retired;
alter function weir.hold_credits set schema weir_retired;
alter function weir.modify_credits set schema weir_retired;
alter function weir.modify_money set schema weir_retired;
alter function weir.refund_credits set schema weir_retired;
alter function weir.release_hold set schema weir_retired;
alter function weir.revoke_grant set schema weir_retired;
alter function weir.set_credits set schema weir_retired;
alter function weir.set_money set schema weir_retired;
alter function weir.transfer_credits set schema weir_retired;
alter function weir.try_capture_hold set schema weir_retired;
alter function weir.try_deduct_credits set schema weir_retired;
alter function weir.try_deduct_money set schema weir_retired;
alter function weir.try_hold_credits set schema weir_retired;
alter function weir.try_modify_credits set schema weir_retired;
alter function weir.try_modify_money set schema weir_retired;
alter function weir.try_set_credits set schema weir_retired;
alter function weir.try_set_money set schema weir_retired;
alter function weir.try_transfer_credits set schema weir_retired;
alter function weir_private.grants_in_line set schema weir_retired;
alter function weir_private.lock_definitions set schema weir_retired;
alter function weir_private.pin_grants set schema weir_retired;
alter function weir_private.stored_account set schema weir_retired;

create or replace function weir.schema_version() returns integer
language sql stable
return 2;

create function weir_private.duration_problem(value text) returns text
language sql immutable as $$
  select format('%s is not a duration: %s', weir_private.quoted(value), problem)
  from (
    select case
      when value ~ '[0-9][^0-9a-zA-Z.:+-]+[0-9]{3}([^0-9]|$)' then
        format('write numbers without separators, as in %s', weir_private.quoted(
          regexp_replace(value, '([0-9])[^0-9a-zA-Z.:+-]+(?=[0-9]{3})', '\1', 'g')))
      when value ~ '[0-9],[0-9]' then
        format('write decimals with a point, as in %s',
               weir_private.quoted(regexp_replace(value, '([0-9]),(?=[0-9])', '\1.', 'g')))
      when value !~ '^\s*P' and regexp_replace(
             value, '[0-9]+:[0-9:.]+|[0-9.]+\s*[a-zA-Z]+', '', 'g') ~ '[0-9]' then
        'give each number a unit, as in "1 day 5 hours"'
    end
  ) found (problem)
  where problem is not null
$$;

create function weir.parse_duration(value text) returns interval
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' as $$
declare
  v_problem text;
begin
  if value !~ '^[0-9]+([.][0-9]+)? [a-z]+$' then  -- the usual form needs no closer look
    v_problem := weir_private.duration_problem(value);
  end if;
  if v_problem is not null then
    perform weir_private.bad_argument('invalid_duration', v_problem);
  end if;
  return value::interval;
end
$$;

comment on function weir.parse_duration is
'Reads text such as "90 days" as a cast to interval does, but refuses text that the cast would
misread, such as "1,5 hours" or a number without a unit.';

create or replace view weir.settings as
select
  coalesce(chosen.max_reason_length, 1000) as max_reason_length,
  coalesce(chosen.rate_key_prefix, 'weir') as rate_key_prefix,
  coalesce(chosen.keep_finished_jobs, '1 day') as keep_finished_jobs
from (values (true)) as one (only_row)
left join weir_private.settings as chosen on one.only_row = chosen.only_row;

comment on view weir.settings is 'What weir.configure has set, or else the defaults.';

create function weir_private.lock_configuration() returns void
language sql as $$
  insert into weir_private.settings (only_row) values (true)
  on conflict (only_row) do update set only_row = true
$$;

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null,
  keep_finished_jobs interval default null
) returns setof weir.settings
language plpgsql rows 1 set search_path = pg_catalog, pg_temp as $$
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;
  perform weir_private.valid_name('rate_key_prefix', coalesce(rate_key_prefix, '-')),
          weir_private.valid_duration('keep_finished_jobs', coalesce(keep_finished_jobs, '1 day'));

  perform weir_private.lock_configuration();
  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = coalesce(configure.rate_key_prefix, s.rate_key_prefix),
      keep_finished_jobs = coalesce(configure.keep_finished_jobs, s.keep_finished_jobs);
  return query select * from weir.settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, the prefix of the rate limit keys that
transitions use, and how long the sweep leaves completed and skipped jobs. What is left out stays as
it was. Returns the settings.';

create or replace function weir_private.valid_reason(reason text) returns text
language plpgsql stable as $$
begin
  return weir_private.valid_text(
    'reason', reason, (select s.max_reason_length from weir.settings s));
end
$$;

create or replace function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = lock_owner.owner
  returning o.version into v_version;

  if not found then
    insert into weir_private.credit_owners as o (owner, version) values (lock_owner.owner, ids)
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

create or replace function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (grant_id bigint, expires_at timestamptz, remaining bigint, free bigint)
language sql stable as $$
  select g.grant_id, g.expires_at, g.remaining, greatest(g.remaining - reserved.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at
  ) reserved
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

create function weir_private.grants_in_line(
  owner text, bucket text, at timestamptz, reserved_too boolean default false
) returns table (grant_id bigint, starts numeric, ends numeric)
language sql stable as $$
  select g.grant_id, sum(size) over in_line - size, sum(size) over in_line
  from weir_private.live_grants(owner, bucket, at) g,
       lateral (select case when reserved_too then g.remaining else g.free end) usable (size)
  where size > 0
  window in_line as (order by g.expires_at, g.grant_id rows unbounded preceding)
$$;

create function weir_private.new_draw(
  owner text, entry_id bigint, grant_id bigint, amount numeric, covers_debt boolean default false
) returns weir_private.credit_draws language plpgsql immutable as $$
declare
  v_draw weir_private.credit_draws;
begin
  v_draw.owner := owner;
  v_draw.entry_id := entry_id;
  v_draw.grant_id := grant_id;
  v_draw.amount := amount::bigint;
  v_draw.covers_debt := covers_debt;
  return v_draw;
end
$$;

create or replace function weir_private.record_draws(draws weir_private.credit_draws[]) returns void
language plpgsql as $$
declare
  v_sum record;
begin
  insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
  select owner, entry_id, grant_id, covers_debt, amount from unnest(draws);

  -- A join planned while the table was small could scan it all, so each grant is updated by key.
  for v_sum in
    select owner, grant_id, sum(amount) as total from unnest(draws) group by owner, grant_id
  loop
    update weir_private.credit_grants g set remaining = g.remaining + v_sum.total
    where g.owner = v_sum.owner and g.grant_id = v_sum.grant_id;
  end loop;
end
$$;

create or replace function weir_private.draw_on_grants(
  owner text, bucket text, first_entry_id bigint, at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select weir_private.new_draw(
      e.owner, e.entry_id, g.grant_id, greatest(e.starts, g.starts) - least(e.ends, g.ends))
    from (
      select e.owner, e.entry_id,
             e.amount - sum(e.amount) over in_line as starts, -sum(e.amount) over in_line as ends
      from weir_private.credit_entries e
      where e.owner = draw_on_grants.owner and e.bucket = draw_on_grants.bucket
        and (e.created_at, e.entry_id) >= (at, first_entry_id) and e.amount < 0
      window in_line as (order by e.created_at, e.entry_id rows unbounded preceding)
    ) e
    join weir_private.grants_in_line(draw_on_grants.owner, bucket, at) g
      on g.starts < e.ends and e.starts < g.ends));
end
$$;

create or replace function weir_private.cover_debt(
  owner text, bucket text, entry_id bigint, balance bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_debt numeric;
begin
  select sum(g.remaining) - greatest(balance, 0) into v_debt
  from weir_private.live_grants(owner, bucket, at) g;

  if v_debt > 0 then
    perform weir_private.record_draws(array(
      select weir_private.new_draw(
        owner, entry_id, g.grant_id, g.starts - least(g.ends, v_debt), covers_debt => true)
      from weir_private.grants_in_line(owner, bucket, at, reserved_too => true) g
      where g.starts < v_debt));
  end if;
end
$$;

create or replace function weir_private.open_grant(
  owner text, bucket text, entry_id bigint, amount bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.note_extras(owner, bucket);
  insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
  values (owner, entry_id, bucket, expires_at, 0);

  perform weir_private.record_draws(
    array[weir_private.new_draw(owner, entry_id, entry_id, amount)]);
end
$$;

create or replace function weir_private.record_expiries(owner text, not_before timestamptz, at timestamptz)
returns boolean language plpgsql as $$
declare
  v_count bigint := (select count(*) from weir_private.due_expiries(owner, at));
  v_first_id bigint;
  v_draws weir_private.credit_draws[];
  v_buckets text[];
begin
  if v_count = 0 then
    return false;
  end if;
  v_first_id := weir_private.lock_owner(owner, v_count);

  with entries as (
    insert into weir_private.credit_entries as e
      (owner, entry_id, bucket, amount, kind, created_at, refers_to)
    select record_expiries.owner,
           v_first_id - 1 + row_number() over (order by d.expired_at, d.grant_id),
           d.bucket, -d.amount, 'expiry', greatest(d.expired_at, not_before), d.grant_id
    from weir_private.due_expiries(record_expiries.owner, at) d
    returning e.bucket, weir_private.new_draw(e.owner, e.entry_id, e.refers_to, e.amount)
  )
  select array_agg(draw), array_agg(distinct bucket) into v_draws, v_buckets
  from entries as recorded (bucket, draw);

  perform weir_private.record_draws(v_draws);
  perform weir_private.append_subtotals(owner, bucket) from unnest(v_buckets) bucket;
  return true;
end
$$;

create or replace function weir.configure_credits(
  minimum_balance bigint default null,
  allow_overdraft boolean default null,
  bucket text default null,
  owner text default null,
  unset text[] default null
) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_keep_minimum boolean := not coalesce('minimum_balance' = any (unset), false);
  v_keep_overdraft boolean := not coalesce('allow_overdraft' = any (unset), false);
begin
  if not unset <@ array['minimum_balance', 'allow_overdraft'] then
    perform weir_private.bad_argument(
      'unknown_setting', 'unset takes the names minimum_balance and allow_overdraft');
  end if;

  if owner is null then
    insert into weir_private.credit_defaults as s (bucket, minimum_balance, allow_overdraft)
    values (case when bucket is null then '' else weir_private.valid_name('bucket', bucket) end,
            minimum_balance, allow_overdraft)
    on conflict on constraint credit_defaults_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  else
    perform weir_private.lock_owner(weir_private.valid_key('owner', owner) collate "C");
    perform weir_private.note_extras(owner collate "C", weir_private.bucket_or_default(bucket));
    insert into weir_private.credit_owner_settings as s
      (owner, bucket, minimum_balance, allow_overdraft)
    values (owner, weir_private.bucket_or_default(bucket), minimum_balance, allow_overdraft)
    on conflict on constraint credit_owner_settings_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  end if;
end
$$;

create or replace function weir_private.last_entry_time(owner text) returns timestamptz
language plpgsql stable as $$
declare
  v_last weir_private.credit_entries;
begin
  select * into v_last from weir_private.credit_entries e
  where e.owner = last_entry_time.owner order by e.entry_id desc limit 1;
  return v_last.created_at;
end
$$;

create function weir_private.stored_account(
  owner text, bucket text, next_id bigint, now timestamptz
) returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
begin
  select stored_account.owner, stored_account.bucket, next_id,
         greatest(now, weir_private.last_entry_time(stored_account.owner)),
         ledger.balance,
         (ledger.balance - (
           select coalesce(sum(h.amount), 0) from weir_private.credit_holds h
           where h.owner = stored_account.owner and h.bucket = stored_account.bucket
             and h.captured is null and h.expires_at > now))::bigint,
         guard.minimum_balance, guard.allow_overdraft, ledger.uncovered,
         exists (select from weir_private.credit_grants g
                 where g.owner = stored_account.owner and g.live)
  into v_account.owner, v_account.bucket, v_account.next_id, v_account.at, v_account.balance,
       v_account.available, v_account.minimum_balance, v_account.allow_overdraft,
       v_account.uncovered, v_account.has_grants
  from weir_private.ledger_sum(owner, bucket) ledger, weir_private.guard_of(owner, bucket) guard;
  return v_account;
end
$$;

create or replace function weir_private.settled_account(owner text, bucket text, next_id bigint, ids bigint)
returns weir_private.account language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_account weir_private.account;
begin
  v_account := weir_private.stored_account(owner, bucket, next_id, v_now);

  if v_account.has_grants then
    if weir_private.record_expiries(owner, weir_private.last_entry_time(owner), v_now) then
      next_id := weir_private.lock_owner(owner, ids);
      v_account := weir_private.stored_account(owner, bucket, next_id, v_now);
    end if;
  end if;
  return v_account;
end
$$;

create or replace function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_id bigint;
  v_now timestamptz;
  v_extras_in text[];
  v_is_plain boolean;
  v_has_defaults boolean;
  v_last weir_private.credit_subtotals;
  v_account weir_private.account;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = open_account.owner
  returning o.version - ids + 1, weir_private.now(), o.extras_in, o.extras_in is null,
            exists (select from weir_private.credit_defaults)
  into v_id, v_now, v_extras_in, v_is_plain, v_has_defaults;
  if not v_is_plain and bucket <> all (v_extras_in) then
    perform from weir_private.credit_grants g
    where g.owner = open_account.owner and g.live and g.expires_at <= v_now limit 1;
    v_is_plain := not found;  -- what has expired in any bucket must be recorded first
  end if;
  if v_is_plain is not true then
    return weir_private.settled_account(
      owner, bucket, coalesce(v_id, weir_private.lock_owner(owner, ids)), ids);
  end if;

  select * into v_last from weir_private.subtotals(owner, bucket) limit 1;
  select (coalesce(v_last.balance, 0) + coalesce(sum(e.amount), 0))::bigint, count(*),
         coalesce(max(e.entry_id), v_last.entry_id), coalesce(max(e.created_at), v_last.created_at)
  into v_account.balance, v_account.uncovered, v_last.entry_id, v_last.created_at
  from weir_private.entries_after(owner, bucket, v_last.created_at, v_last.entry_id) e;
  if v_last.entry_id is distinct from v_id - 1 then  -- another bucket may have a later entry
    v_last.created_at := weir_private.last_entry_time(owner);
  end if;

  v_account.owner := owner;
  v_account.bucket := bucket;
  v_account.next_id := v_id;
  v_account.at := greatest(v_now, v_last.created_at);
  v_account.available := v_account.balance;
  v_account.has_grants := false;
  if v_has_defaults then
    select g.minimum_balance, g.allow_overdraft
    into v_account.minimum_balance, v_account.allow_overdraft
    from weir_private.guard_of(owner, bucket) g;
  else
    v_account.minimum_balance := 0;
    v_account.allow_overdraft := false;
  end if;
  return v_account;
end
$$;

create or replace function weir_private.view_account(owner text, bucket text, now timestamptz)
returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
  v_expired bigint;
begin
  v_account := weir_private.stored_account(owner, bucket, null, now);

  if v_account.has_grants then
    select coalesce(sum(d.amount), 0) into v_expired
    from weir_private.due_expiries(owner, now) d where d.bucket = v_account.bucket;
    v_account.balance := v_account.balance - v_expired;
    v_account.available := v_account.available - v_expired;
  end if;
  return v_account;
end
$$;

create or replace function weir_private.credit_accepted(
  account weir_private.account, change bigint, entry_id bigint
) returns weir.credit_result language plpgsql immutable as $$
declare
  v_result weir.credit_result;
begin
  v_result.ok := true;
  v_result.entry_id := entry_id;
  v_result.requested := change;
  v_result.available := account.available;
  v_result.minimum_balance := account.minimum_balance;
  v_result.replayed := false;
  if (account.balance < 0) <> (change < 0) then
    v_result.balance := account.balance + change;
  else
    v_result.balance := weir_private.checked_bigint(account.balance::numeric + change);
  end if;
  return v_result;
end
$$;

create or replace function weir_private.credit_refused(account weir_private.account, change bigint)
returns weir.credit_result language plpgsql immutable as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, 0, null);
begin
  v_result.ok := false;
  v_result.requested := change;
  return v_result;
end
$$;

create or replace function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_account weir_private.account := weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now());
begin
  if weir_private.passes_guard(v_account, v_change, allow_overdraft) then
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.credit_refused(v_account, v_change);
end
$$;

create or replace function weir_private.remember(owner text, idempotency_key text, request jsonb, result jsonb)
returns void language plpgsql as $$
begin
  if idempotency_key is not null then
    insert into weir_private.credit_requests (owner, idempotency_key, request, result)
    values (owner, idempotency_key, request, result);
  end if;
end
$$;

create or replace function weir_private.append_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text,
  metadata jsonb,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, change, account.next_id);
begin
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata,
    expires_at, refers_to, other_owner)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner);

  if account.uncovered >= weir_private.subtotal_spacing() - 1 then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, v_result.balance, account.owner, account.bucket);
  end if;
  return v_result;
end
$$;

create function weir.add_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.change_credits(
    'add', owner collate "C", amount, description, bucket, metadata, idempotency_key, null,
    expires_at, caller => null, raising => true);
end
$$;

comment on function weir.add_credits is
'Adds a positive amount. With `expires_at`, what is left of it then leaves the balance.';

create function weir_caller.deduct_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, raising boolean
) returns weir.credit_result language sql
return weir_private.change_credits(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising);

create function weir.deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.deduct_credits is
'Deducts a positive amount. Raises WR001 if that would leave the bucket below its minimum.';

create function weir.try_deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_deduct_credits is
'Like weir.deduct_credits, but returns a refusal as a row with `ok` false.';

create function weir_caller.modify_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, raising boolean
) returns weir.credit_result language sql
return weir_private.change_credits(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising);

create function weir.modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.modify_credits is
'Applies a signed, non-zero amount. A negative one meets the guard.';

create function weir.try_modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_modify_credits is
'Like weir.modify_credits, but returns a refusal as a row with `ok` false.';

create function weir_caller.set_credits(
  owner text, balance bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, raising boolean
) returns weir.credit_result language sql
return weir_private.change_credits(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising);

create function weir.set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_credits(
    owner, balance, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.set_credits is
'Appends the difference to the given balance, if any. A negative difference meets the guard.';

create function weir.try_set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_credits(
    owner, balance, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_set_credits is
'Like weir.set_credits, but returns a refusal as a row with `ok` false.';

create or replace function weir.credit_buckets(owner text) returns setof text
language sql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
  with recursive hops (owner, bucket) as (
    select weir_private.valid_key('owner', owner) collate "C", '' collate "C"
    union all
    select hops.owner,
           (select e.bucket from weir_private.credit_entries e
            where e.owner = hops.owner and e.bucket > hops.bucket order by e.bucket limit 1)
    from hops where hops.bucket is not null
  )
  select bucket from hops where bucket <> ''
$$;

alter type weir.hold_result add attribute status text collate "default";

comment on type weir.hold_result is
'The columns of weir.credit_result, and the hold. A hold writes no entry, so `entry_id` is null.
`status` is open, lapsed, captured or released. In a replay, it and `expires_at` are as of now.';

create function weir_private.hold_status(captured bigint, expires_at timestamptz, at timestamptz)
returns text language sql immutable
return case
  when captured > 0 then 'captured'
  when captured = 0 then 'released'
  when expires_at <= at then 'lapsed'
  else 'open'
end;

create function weir_private.reserve_grants(
  account weir_private.account, amount bigint, held_until timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
  select account.owner, g.grant_id, account.next_id, least(g.ends, amount) - g.starts, held_until
  from weir_private.grants_in_line(account.owner, account.bucket, account.at) g
  where g.starts < amount;
end
$$;

create or replace function weir_private.place_hold(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, caller name, raising boolean
) returns weir.hold_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_result weir.hold_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  ttl := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  perform weir_private.check_write(description, metadata, idempotency_key, allow_overdraft, caller);

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));
  v_request := weir_private.credit_request('hold', v_account.bucket, amount);
  v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
  if v_result.replayed then
    select h.expires_at, weir_private.hold_status(h.captured, h.expires_at, v_account.at)
    into v_result.expires_at, v_result.status
    from weir_private.credit_holds h
    where h.owner = v_account.owner and h.hold_id = v_result.hold_id;
    return v_result;
  end if;

  if not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_account, -amount, raising)));
  end if;
  perform weir_private.checked_bigint(v_account.available::numeric - amount);

  v_result := jsonb_populate_record(
    v_result, to_jsonb(weir_private.credit_accepted(v_account, 0, null)));
  v_result.requested := -amount;
  v_result.hold_id := v_account.next_id;
  v_result.expires_at := weir_private.add_utc(v_account.at, ttl);
  v_result.status := 'open';
  perform weir_private.note_extras(owner, v_account.bucket);
  insert into weir_private.credit_holds (
    owner, hold_id, bucket, amount, description, metadata, created_at, expires_at)
  values (
    owner, v_result.hold_id, v_account.bucket, amount, description, metadata, v_account.at,
    v_result.expires_at);
  if v_account.has_grants then
    perform weir_private.reserve_grants(v_account, amount, v_result.expires_at);
  end if;

  perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir_caller.hold_credits(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  current_user, raising);

create function weir.hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.hold_credits is
'Reserves an amount until it is captured or released, or `ttl` passes. That lowers what is
available, but not the balance. Raises WR001 if a deduction of the amount would be refused.';

create function weir.try_hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_hold_credits is
'Like weir.hold_credits, but returns a refusal as a row with `ok` false.';

create function weir_private.prolong_hold(
  hold weir_private.credit_holds, ttl interval, at timestamptz
) returns timestamptz language plpgsql as $$
declare
  v_until timestamptz := greatest(
    hold.expires_at, weir_private.add_utc(at, weir_private.valid_duration('ttl', ttl)));
begin
  if hold.captured is not null then
    perform weir_private.reject_settled(hold);
  elsif at >= hold.expires_at then
    perform weir_private.bad_argument(
      'hold_lapsed',
      format('hold %s lapsed at %s', hold.hold_id, weir_private.utc_text(hold.expires_at)));
  end if;

  update weir_private.credit_holds h set expires_at = v_until
  where h.owner = hold.owner and h.hold_id = hold.hold_id;
  update weir_private.credit_pins p set held_until = v_until
  where p.owner = hold.owner and p.hold_id = hold.hold_id;
  return v_until;
end
$$;

create or replace function weir.extend_hold(owner text, hold_id bigint, ttl interval) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds := weir_private.lock_hold(owner collate "C", hold_id);
begin
  return weir_private.prolong_hold(v_hold, ttl, weir_private.now());
end
$$;

create or replace view weir.credit_holds as
select
  owner, hold_id, bucket, amount,
  weir_private.hold_status(captured, expires_at, (select weir_private.now())) as status,
  captured, description, metadata, created_at, expires_at
from weir_private.credit_holds;

create function weir_private.covered_by(hold weir_private.credit_holds, at timestamptz)
returns bigint language sql immutable
return case when at < (hold).expires_at then (hold).amount else 0 end;

create function weir_private.account_without(hold weir_private.credit_holds)
returns weir_private.account language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(hold.owner, hold.bucket);
begin
  v_account.available := v_account.available + weir_private.covered_by(hold, v_account.at);
  return v_account;
end
$$;

create function weir_private.write_capture(
  hold weir_private.credit_holds, account weir_private.account, amount bigint,
  description text default null, metadata jsonb default null, unpaid bigint default 0
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result;
begin
  delete from weir_private.credit_pins p where p.owner = hold.owner and p.hold_id = hold.hold_id;
  if amount = 0 then
    v_result := weir_private.credit_accepted(account, 0, null);
  else
    v_result := weir_private.append_entry(
      account, 'capture', -amount, coalesce(description, hold.description),
      coalesce(metadata, hold.metadata), refers_to => hold.hold_id);
  end if;
  if account.has_grants then
    perform weir_private.spend_grants(account, v_result.balance);
    v_result.balance := weir_private.balance_after_expiries(account);
  end if;

  update weir_private.credit_holds h
  set captured = write_capture.amount,
      settlement = to_jsonb(v_result) || jsonb_build_object('unpaid', unpaid)
  where h.owner = hold.owner and h.hold_id = hold.hold_id;
  return v_result;
end
$$;

create or replace function weir_private.settle_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_account weir_private.account;
  v_result weir.credit_result;
begin
  perform weir_private.check_write(description, metadata, null, allow_overdraft, caller);

  v_hold := weir_private.lock_hold(owner, hold_id);
  amount := weir_private.valid_number('amount', coalesce(amount, v_hold.amount), 0);
  if v_hold.captured = amount then
    return jsonb_populate_record(v_result, v_hold.settlement || '{"replayed": true}');
  elsif v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  end if;

  v_account := weir_private.account_without(v_hold);
  if amount > weir_private.covered_by(v_hold, v_account.at)
     and not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    return weir_private.refuse_change(v_account, -amount, raising);
  end if;
  return weir_private.write_capture(v_hold, v_account, amount, description, metadata);
end
$$;

create function weir_caller.capture_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, raising boolean
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising);

create function weir.capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.capture_hold(
    owner, hold_id, amount, allow_overdraft, description, metadata, raising => true);
end
$$;

comment on function weir.capture_hold is
'Deducts `amount`, by default all that was held, and frees the rest. Any excess over the hold meets
the guard, and so does everything once the hold has lapsed; a refusal raises WR001 and leaves the
hold as it was. The same settlement again is a replay.';

create function weir.try_capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.capture_hold(
    owner, hold_id, amount, allow_overdraft, description, metadata, raising => false);
end
$$;

comment on function weir.try_capture_hold is
'Like weir.capture_hold, but returns a refusal as a row with `ok` false.';

create function weir.release_hold(owner text, hold_id bigint) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.settle_hold(
    owner collate "C", hold_id, amount => 0, allow_overdraft => null, description => null,
    metadata => null, caller => null, raising => true);
end
$$;

comment on function weir.release_hold is 'Frees all of a hold.';

create type weir.hold_claim as (
  expires_at timestamptz,
  seconds_left double precision
);

comment on type weir.hold_claim is 'When a claimed hold will lapse, and how long that is from now.';

create type weir.finished_hold as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  unpaid bigint
);

comment on type weir.finished_hold is
'The columns of weir.credit_result for what was captured, and how much more was used than could be
taken. `ok` is false if anything is unpaid.';

create function weir.claim_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
  v_hold weir_private.credit_holds := weir_private.lock_hold(owner collate "C", hold_id);
  v_now timestamptz := weir_private.now();
  v_claim weir.hold_claim;
begin
  v_claim.expires_at := weir_private.prolong_hold(v_hold, coalesce(ttl, '15 minutes'), v_now);
  v_claim.seconds_left := date_part('epoch', v_claim.expires_at - v_now);

  if v_hold.holder is null then
    update weir_private.credit_holds h set holder = v_holder
    where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  elsif v_hold.holder <> v_holder then
    perform weir_private.bad_argument(
      'hold_in_use', format('hold %s is already in use by other work', hold_id),
      jsonb_build_object('hold_id', hold_id));
  end if;
  return next v_claim;
end
$$;

comment on function weir.claim_hold is
'Call it before work that a hold will pay for. It gives the hold to `holder`, any text that is
unique to this run of the work, and keeps it for at least `ttl` from now. Raises hold_settled,
hold_lapsed, or hold_in_use if it has another holder.';

create function weir.renew_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off set lock_timeout = '250ms' as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_hold_id bigint := weir_private.valid_number('hold_id', hold_id, 1);
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
begin
  -- The transaction that made an uncommitted claim has the owner's lock, so look before waiting.
  perform from weir_private.credit_holds h
  where h.owner = v_owner and h.hold_id = v_hold_id and h.holder = v_holder;
  if found then
    return query select * from weir.claim_hold(v_owner, v_hold_id, v_holder, ttl);
  end if;
end
$$;

comment on function weir.renew_hold is
'Repeats weir.claim_hold from another connection, while the work goes on. It returns no row unless
the holder''s claim is committed, and waits at most 250 ms for the owner''s lock, which the work
itself may have.';

create function weir_private.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean, caller name
) returns weir.finished_hold
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_account weir_private.account;
  v_payable bigint := weir_private.valid_number('used', used, 0);
  v_result weir.finished_hold;
begin
  perform weir_private.check_write(null, null, null, allow_overdraft, caller);
  v_hold := weir_private.lock_hold(owner, hold_id);
  if v_hold.holder is distinct from weir_private.valid_key('holder', holder) then
    perform weir_private.bad_argument(
      'hold_not_claimed',
      format('hold %s was not claimed by %s', hold_id, weir_private.quoted(holder)),
      jsonb_build_object('hold_id', hold_id));
  end if;

  if v_hold.captured is null then
    v_account := weir_private.account_without(v_hold);
    if not weir_private.passes_guard(v_account, -used, allow_overdraft) then
      v_payable := least(used, greatest(
        weir_private.covered_by(v_hold, v_account.at),
        v_account.available::numeric - v_account.minimum_balance))::bigint;
    end if;
    v_result := jsonb_populate_record(v_result, to_jsonb(
      weir_private.write_capture(v_hold, v_account, v_payable, unpaid => used - v_payable)));
    v_result.unpaid := used - v_payable;
  else
    v_result := jsonb_populate_record(v_result, v_hold.settlement || '{"replayed": true}');
    if v_hold.captured + v_result.unpaid <> used then
      perform weir_private.reject_settled(v_hold);
    end if;
  end if;
  v_result.ok := v_result.unpaid = 0;
  return v_result;
end
$$;

create function weir_caller.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean
) returns weir.finished_hold language sql
return weir_private.finish_hold(
  owner collate "C", hold_id, holder, used, allow_overdraft, current_user);

create function weir.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean default null
) returns setof weir.finished_hold language plpgsql rows 1 as $$
begin
  return next weir_caller.finish_hold(owner, hold_id, holder, used, allow_overdraft);
end
$$;

comment on function weir.finish_hold is
'Settles a claimed hold for work that is already done. Where weir.capture_hold would be refused, it
takes what can be taken and returns the rest as `unpaid`, since an error would undo the charge. The
same call again is a replay.';

create or replace function weir_private.return_to_grants(
  account weir_private.account, deduction_id bigint, starts numeric, ends numeric
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select weir_private.new_draw(
      account.owner, account.next_id, paid.grant_id,
      least(paid.upto, ends) - greatest(paid.upto - paid.size, starts))
    from (
      select d.grant_id, -sum(d.amount) as size,
             -sum(sum(d.amount)) over (order by g.expires_at, d.grant_id) as upto
      from weir_private.credit_draws d
      join weir_private.credit_grants g on g.owner = d.owner and g.grant_id = d.grant_id
      where d.owner = account.owner and d.entry_id = deduction_id
      group by g.expires_at, d.grant_id
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto));
end
$$;

create function weir.refund_credits(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_deduction weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('refund', null, amount, entry_id::text);
  v_account weir_private.account;
  v_refundable numeric;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);
  if v_deduction.amount > 0 or v_deduction.kind not in ('deduct', 'modify', 'set', 'capture') then
    perform weir_private.bad_argument(
      'not_a_deduction', format('entry %s is not a deduction, so it has no refund', entry_id));
  end if;

  v_account := weir_private.open_account(v_owner, v_deduction.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return next v_result;
    return;
  end if;

  v_refundable := -v_deduction.amount::numeric - weir_private.reversed(v_deduction, 'refund');
  amount := coalesce(amount, v_refundable);
  if amount not between 1 and v_refundable then
    perform weir_private.bad_argument(
      'refund_too_large', format('entry %s has %s left to refund', entry_id, v_refundable),
      jsonb_build_object('refundable', v_refundable));
  end if;

  -- The last credit spent comes back first, as if the deduction had been that much smaller.
  v_result := weir_private.append_entry(
    v_account, 'refund', amount, description, metadata, refers_to => entry_id);
  perform weir_private.return_to_grants(v_account, entry_id, v_refundable - amount, v_refundable);
  perform weir_private.cover_debt(
    v_owner, v_account.bucket, v_result.entry_id, v_result.balance, v_account.at);
  v_result.balance := weir_private.balance_after_expiries(v_account);

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction, and refunded credit keeps the expiry that it had.';

create function weir.revoke_grant(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_addition weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('revoke', null, amount, entry_id::text);
  v_account weir_private.account;
  v_left bigint;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);

  v_account := weir_private.open_account(v_owner, v_addition.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return next v_result;
    return;
  end if;

  select weir_private.left_of_addition(a.owner, a.bucket, a.entry_id, a.lasting, (
           select coalesce(sum(n.lasting), 0) from weir_private.additions n
           where a.lasting > 0 and n.owner = a.owner and n.bucket = a.bucket
             and n.entry_id > a.entry_id))
  into v_left
  from weir_private.additions a where a.owner = v_owner and a.entry_id = v_addition.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  elsif amount > v_left then
    perform weir_private.bad_argument(
      'revocation_too_large', format('only %s is left of entry %s', v_left, entry_id),
      jsonb_build_object('remaining', v_left));
  end if;

  amount := coalesce(amount, v_left);
  if amount = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  else
    v_result := weir_private.append_entry(
      v_account, 'revoke', -amount, description, metadata, refers_to => entry_id);
    perform weir_private.record_draws(
      array[weir_private.new_draw(v_owner, v_result.entry_id, entry_id, -amount)])
    where v_addition.expires_at is not null;
  end if;

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that, and leaves the others alone. Neither
the guard nor a hold stands in its way. What was already spent stays spent.';

create or replace function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.transfer_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
  v_transferable bigint;
  v_result weir.transfer_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  bucket := weir_private.bucket_or_default(bucket);
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if weir_private.valid_key('from_owner', from_owner)
     = weir_private.valid_key('to_owner', to_owner) then
    perform weir_private.bad_argument('same_owner', 'a transfer needs two different owners');
  end if;

  -- In sorted order, so that transfers in opposite directions cannot deadlock.
  perform weir_private.lock_owner(least(from_owner, to_owner), ids => 0);
  perform weir_private.lock_owner(greatest(from_owner, to_owner), ids => 0);
  v_from := weir_private.open_account(from_owner, bucket);
  v_request := weir_private.credit_request('transfer', bucket, amount, to_owner);
  v_result := weir_private.replay(v_result, from_owner, idempotency_key, v_request);
  if v_result.replayed then
    return v_result;
  end if;

  v_transferable := weir_private.transferable(v_from);
  if amount > v_transferable or not weir_private.passes_guard(v_from, -amount, allow_overdraft) then
    v_from.available := least(v_from.available, v_transferable);
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_from, -amount, raising)));
  end if;

  v_to := weir_private.open_account(to_owner, bucket);
  perform weir_private.append_entry(
    v_to, 'transfer', amount, description, metadata,
    refers_to => v_from.next_id, other_owner => from_owner);
  v_result := jsonb_populate_record(v_result, to_jsonb(weir_private.append_entry(
    v_from, 'transfer', -amount, description, metadata,
    refers_to => v_to.next_id, other_owner => to_owner)));
  v_result.to_entry_id := v_to.next_id;

  perform weir_private.remember(from_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir.transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, raising => true);
end
$$;

comment on function weir.transfer_credits is
'Moves credit that does not expire to the same bucket of another owner, as two linked entries.
Raises WR001 if the sender lacks it. The idempotency key belongs to the sender.';

create function weir.try_transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, raising => false);
end
$$;

comment on function weir.try_transfer_credits is
'Like weir.transfer_credits, but returns a refusal as a row with `ok` false.';

create or replace function weir_private.parse_changes(changes jsonb) returns weir_private.batch_change[]
language plpgsql as $$
declare
  v_item jsonb;
  v_place integer;
  v_change weir_private.batch_change;
  v_changes weir_private.batch_change[] := array[]::weir_private.batch_change[];
  v_detail text;
begin
  for v_item, v_place in
    select item, place::integer
    from jsonb_array_elements(weir_private.valid_batch('changes', changes))
      with ordinality i (item, place)
  loop
    v_item := weir_private.valid_item(
      v_item, '{owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft}');
    v_change.owner := v_item ->> 'owner';
    v_change.amount := (v_item ->> 'amount')::bigint;
    v_change.description := v_item ->> 'description';
    v_change.metadata := nullif(v_item -> 'metadata', 'null');
    v_change.idempotency_key := v_item ->> 'idempotency_key';
    v_change.allow_overdraft := (v_item ->> 'allow_overdraft')::boolean;
    v_change.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
    if weir_private.valid_key('owner', v_change.owner) is not null
       and weir_private.valid_amount('modify', v_change.amount) is not null
       and weir_private.valid_notes(
         v_change.description, v_change.metadata, v_change.idempotency_key) then
      v_changes[v_place] := v_change;
    end if;
  end loop;
  return v_changes;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create or replace function weir_private.decide_changes(changes weir_private.batch_change[])
returns weir_private.batch_outcome[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_accounts weir_private.account[];
  v_key_places integer[];  -- where in this batch each key was used up
  v_now timestamptz;
  v_id bigint;
  v_result weir.credit_result;
  v_outcome weir_private.batch_outcome;
  v_outcomes weir_private.batch_outcome[] :=
    array_fill(null::weir_private.batch_outcome, array[cardinality(changes)]);
  v_detail text;
begin
  for v_step in
    select c.ordinality as place,
           row_number() over (partition by c.owner order by c.ordinality) = 1 as opens_owner,
           count(*) over (partition by c.owner) as owner_changes,
           dense_rank() over (order by c.owner, c.bucket)::integer as account,
           dense_rank() over (order by c.owner, c.idempotency_key)::integer as key
    from unnest(changes) with ordinality c
    order by c.owner, c.ordinality
  loop
    v_place := v_step.place;
    v_change := changes[v_place];
    if v_step.opens_owner then
      v_account := weir_private.open_account(v_change.owner, v_change.bucket, v_step.owner_changes);
      v_now := v_account.at;
      v_id := v_account.next_id;
    else
      v_account := coalesce(
        v_accounts[v_step.account],
        weir_private.view_account(v_change.owner, v_change.bucket, v_now));
      v_id := v_id + 1;
    end if;

    v_result := case when v_change.idempotency_key is not null then
      weir_private.replay_change(v_change, v_outcomes[v_key_places[v_step.key]]) end;
    if v_result.replayed is null then
      if weir_private.passes_guard(v_account, v_change.amount, v_change.allow_overdraft) then
        v_result := weir_private.credit_accepted(v_account, v_change.amount, v_id);
        v_account.balance := v_result.balance;
        v_account.available := v_account.available + v_change.amount;
        v_key_places[v_step.key] := v_place;
      else
        v_result := weir_private.credit_refused(v_account, v_change.amount);
      end if;
    end if;
    v_accounts[v_step.account] := v_account;
    v_outcome.place := v_place;
    v_outcome.change := v_change;
    v_outcome.at := v_now;
    v_outcome.result := v_result;
    v_outcomes[v_place] := v_outcome;
  end loop;
  return v_outcomes;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create or replace function weir_private.write_changes(outcomes weir_private.batch_outcome[]) returns void
language plpgsql as $$
declare
  v_share record;
begin
  for v_share in
    with accepted as (
      select (o.change).*, o.at, o.result from unnest(outcomes) o
      where (o.result).ok and not (o.result).replayed
    ), entries as (
      insert into weir_private.credit_entries
        (owner, entry_id, bucket, amount, kind, description, metadata, created_at)
      select owner, (result).entry_id, bucket, amount, 'modify', description, metadata, at
      from accepted
    ), requests as (
      insert into weir_private.credit_requests (owner, idempotency_key, request, result)
      select owner, idempotency_key, weir_private.credit_request('modify', bucket, amount),
             to_jsonb(result)
      from accepted where idempotency_key is not null
    )
    select a.owner, a.bucket, a.at, array_agg((result).entry_id order by (result).entry_id) as ids,
           array_agg((result).balance order by (result).entry_id) as balances,
           exists (select from weir_private.credit_grants g
                   where g.owner = a.owner and g.bucket = a.bucket and g.live) as has_grants
    from accepted a group by a.owner, a.bucket, a.at
  loop
    perform weir_private.append_subtotals(v_share.owner, v_share.bucket);
    if v_share.has_grants then
      perform weir_private.spend_grants_in_batch(
        v_share.owner, v_share.bucket, v_share.at, v_share.ids, v_share.balances);
    end if;
  end loop;
end
$$;

create or replace function weir_private.modify_batch(changes jsonb, atomic boolean, raising boolean)
returns setof weir.batch_result
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_outcomes weir_private.batch_outcome[] :=
    weir_private.decide_changes(weir_private.parse_changes(changes));
  v_refusal jsonb;
begin
  if atomic then
    select jsonb_build_object('position', o.place) || weir_private.shortfall(
             (o.change).owner, (o.change).bucket, r.requested, r.available, r.minimum_balance)
    into v_refusal
    from unnest(v_outcomes) o, lateral (select (o.result).*) r
    where not r.ok limit 1;
  end if;

  if v_refusal is null then
    perform weir_private.write_changes(v_outcomes);
    return query
    select r.ok, r.entry_id, r.requested, r.available, r.minimum_balance, r.balance, r.replayed,
           o.place as position, not r.ok as refused
    from unnest(v_outcomes) o, lateral (select (o.result).*) r;
  elsif raising then
    perform weir_private.fail_at(
      'change', (v_refusal -> 'position')::integer, 'WR001', v_refusal ->> 'message',
      (v_refusal - 'message')::text);
  else
    return query
    select false as ok, null::bigint as entry_id, r.requested, r.available, r.minimum_balance,
           case when not r.ok then r.balance end as balance, false as replayed,
           o.place as position, not r.ok as refused
    from unnest(v_outcomes) o, lateral (select (o.result).*) r;
  end if;
end
$$;

create or replace function weir.configure_money(bucket text, currency text, scale integer) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_new weir_private.credit_currencies;
begin
  v_new.bucket := weir_private.valid_name('bucket', bucket);
  v_new.currency := weir_private.valid_name('currency', currency);
  v_new.scale := weir_private.valid_number('scale', scale, 0, 18)::integer;
  if exists (select from weir_private.credit_currencies c where c = v_new) then
    return;
  end if;
  perform weir_private.require_read_committed('setting a currency');

  -- The delete waits for money calls in progress, and fails those that have an older snapshot.
  delete from weir_private.credit_currencies c where c.bucket = v_new.bucket;
  if exists (select from weir_private.credit_entries e where e.bucket = v_new.bucket) then
    perform weir_private.bad_argument(
      'currency_fixed',
      format('bucket %s has entries, so its currency and scale are fixed',
             weir_private.quoted(bucket)));
  end if;
  insert into weir_private.credit_currencies (bucket, currency, scale)
  values (v_new.bucket, v_new.currency, v_new.scale);
end
$$;

create or replace function weir_private.change_money(
  operation text, owner text, amount numeric, currency text, description text, bucket text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, expires_at timestamptz,
  caller name, raising boolean
) returns weir.money_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text := weir_private.bucket_or_default(bucket);
  v_unit numeric;
  v_minor weir.credit_result;
  v_result weir.money_result;
begin
  -- Keeps the scale from changing under this call.
  perform from weir_private.credit_currencies c where c.bucket = v_bucket for key share;
  v_unit := weir_private.minor_unit(v_bucket, currency);

  v_minor := weir_private.change_credits(
    operation, owner, weir_private.in_minor_units(amount, v_unit), description, v_bucket, metadata,
    idempotency_key, allow_overdraft, expires_at, caller, raising => false);
  v_result.ok := v_minor.ok;
  v_result.entry_id := v_minor.entry_id;
  v_result.requested := v_minor.requested * v_unit;
  v_result.available := v_minor.available * v_unit;
  v_result.minimum_balance := v_minor.minimum_balance * v_unit;
  v_result.balance := v_minor.balance * v_unit;
  v_result.replayed := v_minor.replayed;
  v_result.currency := currency;

  if raising and not v_result.ok then
    perform weir_private.refuse('WR001', weir_private.shortfall(
      owner, v_bucket, v_result.requested, v_result.available, v_result.minimum_balance));
  end if;
  return v_result;
end
$$;

create function weir.add_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null
) returns setof weir.money_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.change_money(
    'add', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
    null, expires_at, caller => null, raising => true);
end
$$;

comment on function weir.add_money is 'weir.add_credits, for a money bucket.';

create function weir_caller.deduct_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising);

create function weir.deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.deduct_money is 'weir.deduct_credits, for a money bucket.';

create function weir.try_deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_deduct_money is 'weir.try_deduct_credits, for a money bucket.';

create function weir_caller.modify_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising);

create function weir.modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.modify_money is 'weir.modify_credits, for a money bucket.';

create function weir.try_modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_modify_money is 'weir.try_modify_credits, for a money bucket.';

create function weir_caller.set_money(
  owner text, balance numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising);

create function weir.set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_money(
    owner, balance, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => true);
end
$$;

comment on function weir.set_money is 'weir.set_credits, for a money bucket.';

create function weir.try_set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.set_money(
    owner, balance, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    raising => false);
end
$$;

comment on function weir.try_set_money is 'weir.try_set_credits, for a money bucket.';

create or replace function weir_private.old_jobs(at timestamptz) returns setof weir_private.jobs
language sql stable as $$
  select * from weir_private.jobs
  where phase in ('completed', 'skipped') and finished_at <= (
    select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
$$;

create or replace function weir_private.rate_key(
  lifecycle text, transition text, scope text, actor text, subject text
) returns text language sql stable as $$
  select s.rate_key_prefix || (
    select string_agg(':' || replace(replace(coalesce(part, ''), '%', '%25'), ':', '%3A'), '')
    from unnest(array[
      lifecycle, transition, scope, case when scope <> 'subject' then actor end,
      case when scope <> 'actor' or actor is null then subject end]) part)
  from weir.settings s
$$;

create or replace function weir_private.define(definition jsonb, path text[]) returns weir.definition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
  v_old weir_private.lifecycles;
  v_new weir_private.lifecycles;
begin
  perform weir_private.lock_configuration();
  perform weir_private.require_no_problems(
    array(select p from weir_private.problems_of(v_draft) p));
  v_new := weir_private.compile_lifecycle(v_draft);

  select * into v_old from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  if v_old.attached and v_old.definition = v_new.definition
     and not exists (select from weir_private.idle_triggers(v_old)) then
    return (v_old.lifecycle, v_old.revision, false)::weir.definition_result;
  end if;

  perform weir_private.lock_table(v_new.table_sql);
  if not v_new.definition -> 'states'
    ?& array(select jsonb_object_keys(v_old.definition -> 'states')) then
    perform weir_private.require_read_committed('dropping a state');
    perform weir_private.require_no_problems(
      array(select p from weir_private.dropped_states(v_new) p));
  end if;
  perform weir_private.generate(weir_private.store_rules(v_draft, v_new));
  return (v_new.lifecycle, v_new.revision, true)::weir.definition_result;
end
$$;

create function weir_private.recompile_lifecycles() returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.generate_accessors();
  select weir_private.generate(l) from weir_private.lifecycles l where l.attached;
$$;

create or replace function weir.detach_lifecycle(lifecycle text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  perform weir_private.lock_configuration();
  v_lifecycle := weir_private.find_lifecycle(lifecycle);
  perform weir_private.lock_table(v_lifecycle.table_sql) where v_lifecycle.attached;
  perform weir_private.drop_triggers(v_lifecycle, keeping => '{}');
  perform weir_private.clear_rules(v_lifecycle.lifecycle);
  perform weir_private.generate_accessors();
  update weir_private.lifecycles l set attached = false where l.lifecycle = v_lifecycle.lifecycle;
end
$$;

create or replace view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'check_health', 'parse_duration', 'schema_version', 'settings',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'money_balance', 'money_buckets', 'verify_credits',
    'breakers', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'queues',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'subject_status'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'claim_hold', 'finish_hold', 'renew_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limits',
    'enqueue_job', 'enqueue_jobs',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'cancel_schedule', 'freeze_subject', 'schedule_transition', 'set_expiry', 'unfreeze_subject',
    'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

create or replace view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_caller', 'weir_private')
),

objects (object, owner, acl) as (
  select 'schema ' || nspname, nspowner, nspacl from schemas
  union all
  select 'table ' || c.oid::regclass, c.relowner, c.relacl
  from pg_class as c inner join schemas as s on c.relnamespace = s.oid
  union all
  select
    'routine ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner))
  from pg_proc as p inner join schemas as s on p.pronamespace = s.oid
)

select distinct objects.object, item.grantee
from objects, aclexplode(objects.acl) as item
where item.grantee <> objects.owner;

create or replace function weir_private.privileges_of(level text) returns setof text
language sql stable as $$
  with recursive names as (
    select a.name from weir_private.public_access a, weir_private.levels l
    where l.level = privileges_of.level and a.rank <= l.rank
  ), views as (
    select c.oid from pg_class c join names on names.name = c.relname
    where c.relnamespace = 'weir'::regnamespace and c.relkind = 'v'
  ), reached (catalog, oid) as (
    select 'pg_class'::regclass::oid, oid from views
    union
    select p.tableoid, p.oid from pg_proc p join names on p.proname in (name, 'try_' || name)
    where p.pronamespace in ('weir'::regnamespace, 'weir_caller'::regnamespace)
    union
    select d.refclassid, d.refobjid
    from reached, lateral (
      select tableoid, oid from pg_rewrite
      where reached.catalog = 'pg_class'::regclass and ev_class = reached.oid
      union all
      select tableoid, oid from pg_proc
      where reached.catalog = 'pg_proc'::regclass and oid = reached.oid and not prosecdef
    ) body (catalog, oid)
    join pg_depend d on d.classid = body.catalog and d.objid = body.oid
  )
  values ('usage on schema weir, weir_caller')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
$$;

create or replace function weir_private.reset_access(levels jsonb default '{}') returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  perform weir_private.lock_configuration();
  select coalesce(jsonb_object_agg(role, level), '{}') || levels into levels
  from weir.access_levels;
  perform weir_private.revoke_all_access();
  for v_grant in
    select l.key as role, privilege
    from jsonb_each_text(jsonb_strip_nulls(levels)) l, weir_private.privileges_of(l.value) privilege
  loop
    execute format('grant %s to %I', v_grant.privilege, v_grant.role);
  end loop;
end
$$;

-- The hand-written part of the unreleased migration that runs once the new code is in place.

do $$ begin perform weir_private.recompile_lifecycles(); end $$;

-- Drops the retired code. CASCADE would take along whatever else still depends on it, which by now
-- can only be the user's, so any such object fails the upgrade first.
do $$
declare
  v_schema oid := 'weir_retired'::regnamespace;
  v_obstacles text;
  v_messages text := pg_catalog.current_setting('client_min_messages');
begin
  with recursive retired (classid, objid) as (
    select d.classid, d.objid from pg_catalog.pg_depend d
    where d.refclassid = 'pg_catalog.pg_namespace'::regclass and d.refobjid = v_schema
    union
    select d.classid, d.objid
    from retired r
    join pg_catalog.pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
    where d.deptype in ('a', 'i')
  )
  select pg_catalog.string_agg(distinct pg_catalog.format(
    E'\n  %s uses %s',
    pg_catalog.regexp_replace(
      pg_catalog.pg_describe_object(d.classid, d.objid, d.objsubid), '^rule _RETURN on ', ''),
    pg_catalog.replace(
      pg_catalog.pg_describe_object(d.refclassid, d.refobjid, 0), 'weir_retired.', '')), '')
  into v_obstacles
  from retired r
  join pg_catalog.pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
  where (d.classid, d.objid) not in (select * from retired);

  if v_obstacles is not null then
    raise exception
      'pgweir was not upgraded, since these objects use parts of it that must be made anew; '
      'drop them, upgrade, and create them again:%', v_obstacles
    using errcode = '2BP01', detail = '{"code": "upgrade_blocked"}';
  end if;

  perform pg_catalog.set_config('client_min_messages', 'warning', true);
  drop schema weir_retired cascade;
  perform pg_catalog.set_config('client_min_messages', v_messages, true);
end
$$;


do $$ begin perform weir_private.reset_access(); end $$;
