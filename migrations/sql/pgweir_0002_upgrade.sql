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
          else 'lock table %s'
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

-- A redaction notes its transaction here while it updates append-only tables. A table is the key,
-- since any role could set a setting.
create table weir_private.redacting (in_transaction xid8 primary key);

-- The log of redactions.
create table weir_private.redactions (
  redaction_id bigint generated always as identity primary key,
  redacted_at timestamptz not null,
  rows_changed bigint not null,
  redacted_by text not null,
  owner text collate "C",
  lifecycle text collate "C",
  subject text collate "C",
  actor text collate "C",
  constraint redaction_has_one_target check (num_nonnulls(owner, subject, actor) = 1)
);

create trigger append_only before update or delete or truncate on weir_private.redactions
for each statement execute function weir_private.refuse_rewrite();


-- Changes to the tables of sql/credits.

alter table weir_private.credit_holds add column holder text, add column spender text[] collate "C";

alter table weir_private.credit_entries add column spender text[] collate "C";

-- With `due_at` in the past, each owner's next write works out the true one.
alter table weir_private.credit_owners
add column rules jsonb,
add column due_at timestamptz not null default '-infinity';

update weir_private.credit_owners as o set rules = own.rules
from (
  select owner, pg_catalog.jsonb_object_agg(bucket, rules) as rules
  from (
    select owner, bucket, pg_catalog.jsonb_agg(rule) as rules
    from (
      select owner, bucket, 'settings' as rule from weir_private.credit_owner_settings
      union
      select owner, bucket, 'holds' as rule from weir_private.credit_holds
      where captured is null
    ) as kept
    group by owner, bucket
  ) as by_bucket
  group by owner
) as own
where o.owner = own.owner;

alter table weir_private.credit_grants
add column from_allowance boolean not null default false,
add column renews boolean not null default false;

drop index weir_private.credit_grants_due;
create index credit_grants_due on weir_private.credit_grants (expires_at) where live and not renews;

create index credit_grants_in_line
on weir_private.credit_grants (owner, bucket, expires_at, grant_id) where live;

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

-- A bucket's allowance: its terms, and the period that it was last brought up to.
create table weir_private.credit_allowances (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  amount bigint not null,         -- of each period from the next on
  every interval not null,
  anchor timestamptz not null,
  time_zone text not null,
  rollover_max bigint not null,
  cancelled boolean not null,     -- the row stays, so that a new allowance knows what was used
  period_start timestamptz not null,
  period_end timestamptz not null,
  period_amount bigint not null,
  rollover bigint not null,       -- carried into this period
  granted bigint not null,        -- put into this period's grant; what it lacks of that is used
  used_earlier bigint not null default 0,  -- in this period, under another calendar
  grant_id bigint,                -- null while nothing is granted
  constraint credit_allowances_pkey primary key (owner, bucket),
  constraint allowance_is_not_negative check (least(amount, rollover_max, rollover, granted) >= 0)
) with (fillfactor = 80);

-- `used` is derived: it is what the ledger shows as spent in the period that ends at `period_end`.
create table weir_private.credit_budgets (
  max bigint not null,
  used bigint not null,
  period_end timestamptz not null,
  anchor timestamptz not null,
  every interval not null,
  months integer not null,        -- in `every`; as intervals, a month and 30 days are equal
  owner text collate "C" not null,
  bucket text collate "C" not null,
  path text collate "C" not null, -- the spender as a short key
  spender text[] collate "C" not null,
  time_zone text not null,
  constraint credit_budgets_pkey primary key (owner, bucket, path, every, months)
) with (fillfactor = 70);

-- Marks on balances and budgets. Whoever writes these rows holds the owner's lock.

create table weir_private.credit_watches (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  below bigint not null,
  job text collate "C" not null,
  is_below boolean not null,  -- when the watch last looked
  due_at timestamptz,         -- of a renewal that may lower the balance
  constraint credit_watches_pkey primary key (owner, bucket, below, job)
);

create index credit_watches_due on weir_private.credit_watches (due_at) where due_at is not null;

-- The first five columns are the budget's key.
create table weir_private.budget_watches (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  path text collate "C" not null,
  every interval not null,
  months integer not null,
  share numeric not null,
  job text collate "C" not null,
  reached_until timestamptz,  -- the end of the period that reached the share; null while under it
  constraint budget_watches_pkey primary key (owner, bucket, path, every, months, share, job)
);


-- Changes to the tables of sql/limits.

alter table weir_private.rate_buckets
add constraint each_slice_has_an_end check (cardinality(hits) = cardinality(ends)) not valid;

alter table weir_private.breakers
add constraint failures_are_not_negative check (failures >= 0) not valid;

alter table weir_private.rate_buckets add column generation uuid;

-- What one admission took. The caller's ticket is `ticket_id` followed by `secret`. With an
-- idempotency key the id is a hash of that key, so the primary key also finds a repeated request.
create table weir_private.tickets (
  ticket_id uuid constraint tickets_pkey primary key,
  secret uuid not null,
  expires_at timestamptz not null,
  sweep_at timestamptz not null,
  request jsonb not null,
  holder text collate "C",
  hold_id bigint,        -- null if no credit was reserved
  description text,      -- with metadata, kept until settlement if there is no hold to keep them
  metadata jsonb,
  hits jsonb not null,   -- in lock order: key, per, cost, ends_at, generation
  slots jsonb not null,  -- in lock order: key, token
  limits jsonb,          -- the first answer's, kept only with an idempotency key
  settled_as jsonb,      -- the credits and costs that a repeated settlement must agree on
  settlement jsonb,
  constraint settled_ticket_has_answer check ((settled_as is null) = (settlement is null))
) with (fillfactor = 70);

create index tickets_due on weir_private.tickets (sweep_at);


-- Changes to the tables of sql/jobs.

alter table weir_private.jobs
add column cancel_requested boolean not null default false,
add column progress jsonb,
add column result jsonb,
add column replaced_at timestamptz,
add column traceparent text,
add constraint only_running_jobs_are_claimed
check ((phase = 'running') = (claimed_until is not null)) not valid,
add constraint only_ended_jobs_are_finished
check ((phase > 'running') = (finished_at is not null)) not valid,
add constraint attempts_are_not_negative check (attempts >= 0) not valid;

-- These start with no finished job in them, so each build passes over those and sorts none of them.
drop index
  weir_private.jobs_scheduled, weir_private.jobs_new_by_dedupe_key, weir_private.job_gates_due;

create index jobs_scheduled on weir_private.jobs (queue, job, run_at) where phase = 'scheduled';

create unique index jobs_new_by_dedupe_key on weir_private.jobs (dedupe_key, job)
where dedupe_key is not null and phase <= 'ready' and claim = 0;

create index jobs_replacing on weir_private.jobs (dedupe_key, job, replaced_at, job_id)
where replaced_at is not null;

create index job_gates_due on weir_private.job_gates (queue, job, opens_at)
where isfinite(opens_at);

-- A gate's `per` is read again at each look, and text that is now refused would fail every claim.
update weir_private.job_gates
set waits_for = waits_for || pg_catalog.jsonb_build_object(
  'per', weir_private.duration_text((waits_for ->> 'per')::interval)
)
where waits_for ? 'rate' and waits_for ->> 'per' !~ '^[0-9.]+ seconds$';

-- The table of sql/jobs/periodic.sql.

create table weir_private.periodic_jobs (
  name text collate "C" primary key,
  cron text not null,
  time_zone text not null,
  job jsonb not null,
  changed_at timestamptz not null,
  seen_at timestamptz not null,
  next_tick_at timestamptz,
  last_tick_at timestamptz,
  last_job_id bigint,
  constraint a_tick_has_its_job check ((last_tick_at is null) = (last_job_id is null))
);

-- Changes to the tables of sql/lifecycles.

alter table weir_private.lifecycles
add constraint revisions_count_from_one check (revision >= 1),
add constraint key_kind_is_known check (key_kind in ('integer', 'uuid', 'text'));

alter table weir_private.lifecycles rename is_deleted to deletion_test;

-- What was compiled from the definitions is made anew once the new code is there.
truncate weir_private.states, weir_private.transitions;
drop table weir_private.accessor_branches;

create table weir_private.accessor_branches (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  section text not null,
  code text not null,
  primary key (lifecycle, section)
);

alter type weir_private.quota rename attribute counter to quota_id;
alter table weir_private.quota_locks rename counter to quota_id;
alter table weir_private.quota_locks add batch_in xid8;

-- PostgreSQL 18 names a NOT NULL constraint after its column, and keeps that name in a rename.
do $$
begin
  if exists (
    select from pg_catalog.pg_constraint
    where conrelid = 'weir_private.quota_locks'::regclass
      and conname = 'quota_locks_counter_not_null'
  ) then
    alter table weir_private.quota_locks
    rename constraint quota_locks_counter_not_null to quota_locks_quota_id_not_null;
  end if;
end
$$;

create table weir_private.quota_bounds (
  in_transaction xid8 not null,
  quota_id bigint not null,
  scope_hash bigint not null,
  step bigint generated always as identity,
  scope text collate "C",
  at_most bigint,
  at_least bigint,
  spell text collate "C",
  constraint quota_bounds_pkey primary key (in_transaction, quota_id, scope_hash, step)
);

create table weir_private.batch_items (
  in_transaction xid8 not null,
  key text collate "C" not null,
  per interval not null,
  step bigint generated always as identity,
  item jsonb not null,
  constraint batch_items_pkey primary key (in_transaction, key, per, step)
);

alter table weir_private.states
add ttl_sql text,
add constraint ttl_has_one_source check (num_nonnulls(ttl, ttl_sql, expires_at) <= 1),
add constraint ttl_has_a_way_out
check (expires_via is not null or num_nonnulls(ttl, ttl_sql, expires_at) = 0);

alter table weir_private.transitions
drop quotas,
add guard_names text[],
add has_stay_rules boolean not null,
add has_quotas boolean not null,
add stamps text[],
add ttl interval,
add computes_ttl boolean not null,
add cost_spender text[],
add constraint run_by_is_known check (run_by in ('user', 'system', 'any')),
add constraint hooks_are_effects check (has_effects or not has_hooks);

alter table weir_private.records
add permit tid,
add earlier_permits text[] collate "C";

alter table weir_private.history add constraint charge_has_owner_and_entry
check ((charged_owner is null) = (charge_entry_id is null)) not valid;

alter table weir_private.schedules
add constraint schedule_kind_is_known check (kind in ('expiry', 'warning', 'transition')) not valid,
add constraint schedule_status_is_known
check (status in ('pending', 'waiting', 'running', 'failed')) not valid;

create table weir_private.imports (
  lifecycle text collate "C" not null,
  in_transaction xid8 not null,
  backend_pid integer not null,
  actor text,
  reason text,
  constraint imports_pkey primary key (in_transaction, backend_pid, lifecycle)
);

alter table weir_private.records add expiry_is_set boolean, add has_stay_schedules boolean;
alter table weir_private.history add prior_expiry_is_set boolean;
alter table weir_private.schedules
add ends_with_stay boolean not null default false,
add ended_by bigint;

drop index weir_private.schedules_due;
create index schedules_due on weir_private.schedules (lifecycle, due_at) where due_at < 'infinity';

create table weir_private.sweep_progress (
  lifecycle text collate "C" constraint sweep_progress_pkey primary key,
  is_passing boolean not null,
  last_subject text,
  stepped_at timestamptz not null,
  missed text[] not null,
  missed_error text,
  retry_missed_at timestamptz,
  fault text,
  faulty_since timestamptz,
  rests_until timestamptz,
  constraint fault_has_a_start check ((fault is null) = (faulty_since is null))
);

create table weir_private.bound_columns (
  lifecycle text collate "C" not null,
  name text not null,
  table_oid oid not null,
  number smallint not null,
  place smallint not null,
  type_sql text not null,
  is_nullable boolean not null,
  labels jsonb,
  primary key (lifecycle, name)
);

create table weir_private.renames (
  lifecycle text collate "C" not null,
  kind text not null,
  old_name text collate "C" not null,
  before_id bigint not null,
  new_name text collate "C" not null,
  old_document jsonb,
  primary key (lifecycle, kind, old_name, before_id),
  constraint rename_kind_is_known check (kind in ('state', 'transition', 'column'))
);

-- A lifecycle whose table was dropped has nothing to be compiled for.
do $$
declare
  v_lifecycle text;
begin
  for v_lifecycle in
    update weir_private.lifecycles l set attached = false
    where attached and pg_catalog.to_regclass(table_sql) is null and not exists (
      select from pg_catalog.pg_trigger
      where tgname = pg_catalog.format('_weir_%s_guard', l.number))
    returning lifecycle
  loop
    raise warning 'the table of lifecycle % is gone, so it is now detached',
      weir_private.quoted(v_lifecycle);
  end loop;
end
$$;

-- The triggers get new names, so the old ones go, with the functions that they run.
do $$
declare
  v_function regprocedure;
  v_messages text := pg_catalog.current_setting('client_min_messages');
begin
  perform pg_catalog.set_config('client_min_messages', 'warning', true);
  for v_function in
    select p.oid from pg_catalog.pg_proc p, weir_private.lifecycles l
    where p.pronamespace = 'weir_private'::regnamespace
      and pg_catalog.starts_with(p.proname, pg_catalog.format('_weir_%s_', l.number))
  loop
    execute pg_catalog.format('drop function %s cascade', v_function);
  end loop;
  perform pg_catalog.set_config('client_min_messages', v_messages, true);
end
$$;



alter function weir.acquire_lease set schema weir_retired;
alter function weir.add_credits set schema weir_retired;
alter function weir.add_money set schema weir_retired;
alter function weir.adopt_subjects set schema weir_retired;
alter function weir.apply_transition set schema weir_retired;
alter function weir.capture_hold set schema weir_retired;
alter function weir.check_deduction set schema weir_retired;
alter function weir.configure set schema weir_retired;
alter function weir.deduct_credits set schema weir_retired;
alter function weir.deduct_money set schema weir_retired;
alter function weir.define_lifecycle set schema weir_retired;
alter function weir.enqueue_job set schema weir_retired;
alter function weir.hold_credits set schema weir_retired;
alter function weir.modify_credits set schema weir_retired;
alter function weir.modify_money set schema weir_retired;
alter function weir.override_state set schema weir_retired;
alter function weir.prepare_transition set schema weir_retired;
alter function weir.refund_credits set schema weir_retired;
alter function weir.release_hold set schema weir_retired;
alter function weir.revoke_grant set schema weir_retired;
alter function weir.rollback_transition set schema weir_retired;
alter function weir.set_credits set schema weir_retired;
alter function weir.set_money set schema weir_retired;
alter function weir.spend_rate_limit set schema weir_retired;
alter function weir.spend_rate_limits set schema weir_retired;
alter function weir.spend_transition_hits set schema weir_retired;
alter function weir.transfer_credits set schema weir_retired;
alter function weir.try_acquire_lease set schema weir_retired;
alter function weir.try_apply_transition set schema weir_retired;
alter function weir.try_capture_hold set schema weir_retired;
alter function weir.try_deduct_credits set schema weir_retired;
alter function weir.try_deduct_money set schema weir_retired;
alter function weir.try_hold_credits set schema weir_retired;
alter function weir.try_modify_credits set schema weir_retired;
alter function weir.try_modify_money set schema weir_retired;
alter function weir.try_rollback_transition set schema weir_retired;
alter function weir.try_set_credits set schema weir_retired;
alter function weir.try_set_money set schema weir_retired;
alter function weir.try_spend_rate_limit set schema weir_retired;
alter function weir.try_spend_rate_limits set schema weir_retired;
alter function weir.try_spend_transition_hits set schema weir_retired;
alter function weir.try_transfer_credits set schema weir_retired;
alter function weir_private.actor_denials set schema weir_retired;
alter function weir_private.add_schedule set schema weir_retired;
alter function weir_private.adopt_row set schema weir_retired;
alter function weir_private.allowed set schema weir_retired;
alter function weir_private.append_entry set schema weir_retired;
alter function weir_private.append_grant set schema weir_retired;
alter function weir_private.append_subtotals set schema weir_retired;
alter function weir_private.ask set schema weir_retired;
alter function weir_private.balance_after_expiries set schema weir_retired;
alter function weir_private.canonical_subject set schema weir_retired;
alter function weir_private.change_credits set schema weir_retired;
alter function weir_private.change_money set schema weir_retired;
alter function weir_private.check_changes set schema weir_retired;
alter function weir_private.check_cost set schema weir_retired;
alter function weir_private.check_options set schema weir_retired;
alter function weir_private.check_write set schema weir_retired;
alter function weir_private.claim_record set schema weir_retired;
alter function weir_private.close_gate set schema weir_retired;
alter function weir_private.context_of set schema weir_retired;
alter function weir_private.context_of_move set schema weir_retired;
alter function weir_private.count_branch set schema weir_retired;
alter function weir_private.count_scope set schema weir_retired;
alter function weir_private.cover_debt set schema weir_retired;
alter function weir_private.credit_refused set schema weir_retired;
alter function weir_private.credit_request set schema weir_retired;
alter function weir_private.decide set schema weir_retired;
alter function weir_private.decide_changes set schema weir_retired;
alter function weir_private.decide_override set schema weir_retired;
alter function weir_private.decide_rollback set schema weir_retired;
alter function weir_private.decide_transition set schema weir_retired;
alter function weir_private.denied set schema weir_retired;
alter function weir_private.draw_on_grants set schema weir_retired;
alter function weir_private.drop_triggers set schema weir_retired;
alter function weir_private.due_expiries set schema weir_retired;
alter function weir_private.end_run set schema weir_retired;
alter function weir_private.entries_after set schema weir_retired;
alter function weir_private.evaluate set schema weir_retired;
alter function weir_private.evaluate_instant set schema weir_retired;
alter function weir_private.evaluate_required set schema weir_retired;
alter function weir_private.expired_grants set schema weir_retired;
alter function weir_private.expiry_sql set schema weir_retired;
alter function weir_private.failed_result set schema weir_retired;
alter function weir_private.finish set schema weir_retired;
alter function weir_private.finish_effects set schema weir_retired;
alter function weir_private.for_lifecycle set schema weir_retired;
alter function weir_private.generate_trigger_function set schema weir_retired;
alter function weir_private.generate_triggers set schema weir_retired;
alter function weir_private.grants_in_line set schema weir_retired;
alter function weir_private.guard_denials set schema weir_retired;
alter function weir_private.history_of set schema weir_retired;
alter function weir_private.hooks_for set schema weir_retired;
alter function weir_private.insert_job set schema weir_retired;
alter function weir_private.is_counted set schema weir_retired;
alter function weir_private.is_entering set schema weir_retired;
alter function weir_private.is_expiring set schema weir_retired;
alter function weir_private.is_insertable set schema weir_retired;
alter function weir_private.judge_hits set schema weir_retired;
alter function weir_private.key_is set schema weir_retired;
alter function weir_private.ledger_sum set schema weir_retired;
alter function weir_private.list_options set schema weir_retired;
alter function weir_private.lock_definitions set schema weir_retired;
alter function weir_private.lock_quota set schema weir_retired;
alter function weir_private.lock_subject set schema weir_retired;
alter function weir_private.move_expiry set schema weir_retired;
alter function weir_private.new_call set schema weir_retired;
alter function weir_private.no_way_back set schema weir_retired;
alter function weir_private.note_extras set schema weir_retired;
alter function weir_private.open_gate set schema weir_retired;
alter function weir_private.open_grant set schema weir_retired;
alter function weir_private.open_schedule set schema weir_retired;
alter function weir_private.park_jobs set schema weir_retired;
alter function weir_private.peek_rate_limit set schema weir_retired;
alter function weir_private.peek_rate_limits set schema weir_retired;
alter function weir_private.pin_grants set schema weir_retired;
alter function weir_private.place_hold set schema weir_retired;
alter function weir_private.plan_effects set schema weir_retired;
alter function weir_private.plan_undo set schema weir_retired;
alter function weir_private.quota_denial set schema weir_retired;
alter function weir_private.quota_denials set schema weir_retired;
alter function weir_private.quotas_reentered set schema weir_retired;
alter function weir_private.raise_denial set schema weir_retired;
alter function weir_private.rate_denials set schema weir_retired;
alter function weir_private.read_columns set schema weir_retired;
alter function weir_private.read_quota set schema weir_retired;
alter function weir_private.read_scope set schema weir_retired;
alter function weir_private.record_draws set schema weir_retired;
alter function weir_private.record_expiries set schema weir_retired;
alter function weir_private.record_move set schema weir_retired;
alter function weir_private.refuse_change set schema weir_retired;
alter function weir_private.reject_scope_change set schema weir_retired;
alter function weir_private.remove_schedule set schema weir_retired;
alter function weir_private.replay_call set schema weir_retired;
alter function weir_private.replay_change set schema weir_retired;
alter function weir_private.request_of set schema weir_retired;
alter function weir_private.require_receipt set schema weir_retired;
alter function weir_private.require_same_scopes set schema weir_retired;
alter function weir_private.require_subject set schema weir_retired;
alter function weir_private.rule_denials set schema weir_retired;
alter function weir_private.run_call set schema weir_retired;
alter function weir_private.run_hooks set schema weir_retired;
alter function weir_private.scope_branch set schema weir_retired;
alter function weir_private.set_freeze set schema weir_retired;
alter function weir_private.settled_account set schema weir_retired;
alter function weir_private.shortfall set schema weir_retired;
alter function weir_private.snapshot_denials set schema weir_retired;
alter function weir_private.spend_from set schema weir_retired;
alter function weir_private.spend_grants set schema weir_retired;
alter function weir_private.spend_grants_in_batch set schema weir_retired;
alter function weir_private.standing_denials set schema weir_retired;
alter function weir_private.start_rollback set schema weir_retired;
alter function weir_private.start_transition set schema weir_retired;
alter function weir_private.state_is set schema weir_retired;
alter function weir_private.status_of set schema weir_retired;
alter function weir_private.stored_account set schema weir_retired;
alter function weir_private.subtotals set schema weir_retired;
alter function weir_private.sweep_breakers set schema weir_retired;
alter function weir_private.sweep_leases set schema weir_retired;
alter function weir_private.sweep_rate_buckets set schema weir_retired;
alter function weir_private.take_charge set schema weir_retired;
alter function weir_private.time_denials set schema weir_retired;
alter function weir_private.transfer set schema weir_retired;
alter function weir_private.transition_denied set schema weir_retired;
alter function weir_private.try_lock_subject set schema weir_retired;
alter function weir_private.undo_denials set schema weir_retired;
alter function weir_private.unknown_subject set schema weir_retired;
alter function weir_private.update_sql set schema weir_retired;
alter function weir_private.update_with_changes set schema weir_retired;
alter function weir_private.usage_of set schema weir_retired;
alter function weir_private.wait_denial set schema weir_retired;
alter function weir_private.wake_workers set schema weir_retired;
alter function weir_private.was_moved set schema weir_retired;
alter function weir_private.with_hits set schema weir_retired;
alter function weir_private.write_changes set schema weir_retired;
alter function weir_private.write_subject set schema weir_retired;
alter function weir_private.wrong_start set schema weir_retired;
alter type weir_private.batch_outcome set schema weir_retired;
alter type weir_private.call set schema weir_retired;
alter type weir_private.charge set schema weir_retired;
alter type weir_private.hook set schema weir_retired;
alter type weir_private.quota_reading set schema weir_retired;
alter type weir_private.schedule_run set schema weir_retired;
alter view weir_private.credit_problems set schema weir_retired;

alter function weir_private.attempt_schedule set schema weir_retired;
alter function weir_private.claim_schedule set schema weir_retired;
alter function weir_private.fail_schedule set schema weir_retired;
alter function weir_private.settle_schedule set schema weir_retired;
alter type weir_private.undo_plan set schema weir_retired;

set local citus.enable_ddl_propagation = off;

create or replace function weir.schema_version() returns integer
language sql stable
return 2;

create function weir_private.now_for(key text) returns timestamptz
language sql volatile
return weir_private.now();

create or replace function weir_private.duration_text(duration interval) returns text
language sql stable set intervalstyle = 'postgres'
return replace(duration::text, 'mon', 'month');

create function weir_private.reject_old_call() returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail('40001', 'upgraded', 'pgweir was upgraded during this call; retry it');
  return null;
end
$$;

create function weir_private.read_clock_while_planning() returns boolean
language plpgsql immutable as $$
begin
  return weir_private.now() is not null;
end
$$;

create function weir_private.fail_waiting_calls() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  if pg_get_function_sqlbody('weir_private.now'::regproc) is null or not exists (
    select from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid))
  ) then
    return false;
  end if;
  execute format($clock$
    create or replace function weir_private.now() returns timestamptz language sql volatile
    return case
      when statement_timestamp() <= %1$L and clock_timestamp() > %1$L
        then weir_private.reject_old_call()
      else clock_timestamp()
    end$clock$, weir_private.utc_text(clock_timestamp()));
  return true;
end
$$;

create function weir_private.is_key(value text) returns boolean
language sql immutable
return length(value) between 1 and 250;

create or replace function weir_private.valid_key(argument text, value text) returns text
language sql immutable
return case
  when weir_private.is_key(value) then value
  else weir_private.reject_text(argument, value, 'key', 250)
end;

create or replace function weir_private.valid_instant(argument text, value timestamptz) returns timestamptz
language plpgsql as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value not between '0001-01-02 00:00+00' and '9999-12-31 00:00+00' then
    perform weir_private.bad_argument(
      'invalid_instant',
      format('%s must be between 0001-01-02 and 9999-12-31, at midnight UTC', argument),
      jsonb_build_object('argument', argument));
  end if;
  return value;
end
$$;

create or replace function weir_private.reject_number(argument text, value numeric, low bigint, high bigint)
returns bigint language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_' || argument,
    argument || case  -- the first two name no figure, which for money would be in minor units
      when value < low and low = 0 then ' must not be negative'
      when value < low and low = 1 then ' must be positive'
      when value < low then format(' must be at least %s, not %s', low, value)
      else format(' must be at most %s, not %s', high, value)
    end,
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.is_spelt_out(value text) returns boolean
language plpgsql immutable as $$
declare
  v_number text := '([0-9]+[.]?[0-9]*|[.][0-9]+)';
  v_time text := '[0-9]+:[0-9]+(:[0-9]+([.][0-9]+)?)?(?![0-9:.])';
begin
  return value ~* any (array[
    -- 1 day, 5 hours    1h30m    3 days 04:05:06    @ 2 mins ago
    format('^\s*@?\s*(([+-]\s*)?(%s\s*[a-z]+|%s(?!,[0-9]))[\s,]*)+(ago\s*)?$', v_number, v_time),
    -- ISO 8601: P1DT5H    P0001-02-03T04:05:06
    format('^P(?=.*[0-9])(-?%1$s[YMWD])*(T(-?%1$s[HMS])+)?$', v_number),
    format('^P[0-9]{4}-[0-9]{2}-[0-9]{2}(T%s)?$', v_time),
    -- The SQL standard, if a time shows what the other numbers are: 3 4:05:06    +1-2 +3 +4:05:06
    format('^\s*([0-9]+ |[+-][0-9]+-[0-9]+ [+-][0-9]+ [+-])%s\s*$', v_time),
    '^\s*@?\s*0\s*$']);
end
$$;

create function weir_private.duration_advice(value text) returns text
language sql stable as $$
  select case
    when value ~ '[0-9][.][0-9]+[,.][0-9]|[0-9],[0-9]+[.][0-9]' then
      'write numbers without separators and decimals with a point, as in "1500.5 seconds"'
    when value ~ '[0-9],[0-9]{3}(?![0-9])' and value !~ ',[0-9]+,[0-9]' then
      format('write %s or %s, whichever is meant', joined, pointed)
    when value ~ '[0-9][^0-9a-zA-Z.:+-]+[0-9]{3}(?![0-9])' then
      format('write numbers without separators, as in %s', joined)
    when value ~ '[0-9],[0-9]' then format('write decimals with a point, as in %s', pointed)
    else 'give each number a unit, as in "1 day 5 hours" or "1 year 2 months"'
  end
  from weir_private.quoted(
         regexp_replace(value, '(?<=[0-9])[^0-9a-zA-Z.:+-]+(?=[0-9]{3})', '', 'g')) joined,
       weir_private.quoted(regexp_replace(value, '(?<=[0-9]),(?=[0-9])', '.', 'g')) pointed
$$;

create function weir_private.duration_problem(value text) returns text
language plpgsql stable as $$
declare
  v_opening text := weir_private.quoted(value) || ' is not a duration: ';
begin
  if not weir_private.is_spelt_out(value) then
    return v_opening || weir_private.duration_advice(value);
  end if;
  perform value::interval;
  return null;
exception
  when datetime_field_overflow or interval_field_overflow then
    return v_opening || 'a number in it is out of range';
  when data_exception then
    return v_opening || 'use seconds, minutes, hours, days, weeks, months or years, each once';
end
$$;

create function weir.parse_duration(value text) returns interval
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' as $$
declare
  v_problem text;
begin
  -- The usual form is always right, and so is spared the subtransaction of a closer look.
  if value !~ '^[0-9]{1,7}([.][0-9]{1,6})? (second|minute|hour|day)s?$' then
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
misread, such as "1,5 hours" or a number without a unit. Null gives null.';

create function weir_private.check_batch_size(argument text, size integer) returns void
language plpgsql as $$
begin
  if size > 10000 then
    perform weir_private.bad_argument(
      'batch_too_large', format('%s has %s items; the limit is 10000', argument, size));
  end if;
end
$$;

create or replace function weir_private.valid_batch(argument text, items jsonb) returns jsonb
language plpgsql as $$
begin
  if items is null then
    perform weir_private.reject_null(argument);
  elsif jsonb_typeof(items) <> 'array' then
    perform weir_private.bad_argument('invalid_batch', format('%s must be a JSON array', argument));
  end if;
  perform weir_private.check_batch_size(argument, jsonb_array_length(items));
  return items;
end
$$;

create function weir_private.unusual_whole_number(key text, value text) returns bigint
language plpgsql immutable as $$
begin
  if value !~ '^[+-]?[0-9]+([.]0+)?$' then
    perform weir_private.bad_argument(
      'invalid_value', format('%s must be a whole number, not %s', key, weir_private.quoted(value)),
      jsonb_build_object('argument', key));
  elsif abs(value::numeric) > 9223372036854775807 then
    perform weir_private.bad_argument(
      'invalid_value', format('%s is out of range', key), jsonb_build_object('argument', key));
  end if;
  return value::numeric;
end
$$;

create function weir_private.whole_number(item jsonb, key text) returns bigint
language sql immutable
return case
  when item ->> key !~ '^-?[0-9]{1,18}$' then weir_private.unusual_whole_number(key, item ->> key)
  else (item ->> key)::bigint
end;

set local citus.enable_ddl_propagation = on;

create or replace view weir.settings as
select
  coalesce(chosen.max_reason_length, 1000) as max_reason_length,
  coalesce(chosen.rate_key_prefix, 'weir') as rate_key_prefix,
  coalesce(chosen.keep_finished_jobs, '1 day') as keep_finished_jobs
from (values (true)) as one (only_row)
left join weir_private.settings as chosen on one.only_row = chosen.only_row;

comment on view weir.settings is 'What weir.configure has set, or else the defaults.';

set local citus.enable_ddl_propagation = off;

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
transitions use, and how long the sweep leaves completed, skipped and cancelled jobs. What is left
out stays as it was. Returns the settings.';

create or replace function weir_private.valid_reason(reason text) returns text
language plpgsql stable as $$
begin
  return weir_private.valid_text(
    'reason', reason, (select s.max_reason_length from weir.settings s));
end
$$;

create or replace function weir_private.refuse_rewrite() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_table text := regexp_replace(tg_table_name, '_[0-9]+$', '');  -- a Citus shard has a number
begin
  if tg_op = 'UPDATE' and v_table in ('credit_entries', 'history') then
    perform from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
    if found then
      return null;
    end if;
  end if;
  perform weir_private.fail(
    'WR106', 'append_only', format('%s is append-only: %s is not allowed', v_table, tg_op),
    jsonb_build_object('table', v_table, 'operation', tg_op));
  return null;
end
$$;

create or replace function weir_private.require_same_request(idempotency_key text, first jsonb, repeat jsonb)
returns void language plpgsql as $$
begin
  if first <> repeat then
    perform weir_private.fail(
      'WR101', 'idempotency_conflict',
      format('idempotency key %s was first used for a request that differs in: %s',
             weir_private.quoted(idempotency_key),
             (select string_agg(key, ', ' order by key) from jsonb_object_keys(first || repeat) key
              where first -> key is distinct from repeat -> key)),
      jsonb_build_object('idempotency_key', idempotency_key, 'first', first, 'repeat', repeat));
  end if;
end
$$;

create function weir_private.months_in(every interval) returns integer
language sql immutable
return (12 * date_part('year', every) + date_part('month', every))::integer;

create function weir_private.valid_every(every interval) returns interval
language plpgsql as $$
begin
  if weir_private.valid_duration('every', every) < '1 minute'
     or weir_private.months_in(every) < 0 or date_part('day', every) < 0
     or every < date_trunc('day', every) then
    perform weir_private.bad_argument(
      'invalid_duration',
      format('every must be at least a minute, with no negative part, not %s',
             weir_private.duration_text(every)),
      '{"argument": "every"}');
  end if;
  return every;
end
$$;

create function weir_private.valid_zone(time_zone text) returns text
language plpgsql as $$
begin
  if time_zone = 'UTC' then
    return time_zone;
  elsif time_zone
    ~* '^(UTC|GMT|Etc/GMT([+-]?(\d|1[0-2])|-1[34])|[a-z_-]{1,30}(/[a-z_-]{1,30}){1,2})$'
  then
    perform timezone(time_zone, timestamp '2001-01-01');
    return time_zone;
  end if;
  raise invalid_parameter_value;
exception when invalid_parameter_value then
  perform weir_private.bad_argument(
    'unknown_time_zone',
    format('unknown time zone %s; use UTC or a name such as Europe/Berlin',
           weir_private.quoted(time_zone)),
    '{"argument": "time_zone"}');
  return null;
end
$$;

create function weir_private.calendar_anchor(time_zone text) returns timestamptz
language sql immutable
return timezone(time_zone, timestamp '2001-01-01');

create function weir_private.period_start(
  anchor timestamptz, every interval, time_zone text, number bigint
) returns timestamptz language plpgsql immutable as $$
declare
  v_days interval := number * date_trunc('day', every);
begin
  if v_days <> '0' then  -- going by the zone's clock would move an anchor in a repeated hour
    anchor := timezone(time_zone, timezone(time_zone, anchor) + v_days);
  end if;
  return anchor + number * (every - date_trunc('day', every));
end
$$;

create function weir_private.period_number(
  anchor timestamptz, every interval, time_zone text, at timestamptz
) returns bigint language plpgsql immutable as $$
declare
  v_number bigint := floor(date_part('epoch', at - anchor) / (
    weir_private.months_in(every) * 2629746.0
    + date_part('epoch', every - date_trunc('month', every))));
begin
  while weir_private.period_start(anchor, every, time_zone, v_number) > at loop
    v_number := v_number - 1;
  end loop;
  while weir_private.period_start(anchor, every, time_zone, v_number + 1) <= at loop
    v_number := v_number + 1;
  end loop;
  return v_number;
end
$$;

create function weir_private.period_edge(
  anchor timestamptz, every interval, time_zone text, at timestamptz, ahead integer
) returns timestamptz language plpgsql immutable as $$
begin
  return weir_private.period_start(
    anchor, every, time_zone, weir_private.period_number(anchor, every, time_zone, at) + ahead);
end
$$;

set local citus.enable_ddl_propagation = on;

alter type weir.rate_result add attribute key text collate "default";

alter type weir.rate_result add attribute max_hits bigint;

alter type weir.rate_result add attribute per interval;

comment on type weir.rate_result is
'`retry_at` is when a refused cost will fit; null if it never will. `reset_at` is when every hit so
far will have left the window. `key`, `max_hits` and `per` say which limit the figures belong to.';

set local citus.enable_ddl_propagation = off;

create function weir_private.judge_hits(
  recent weir_private.rate_buckets, max_hits bigint, cost bigint, at timestamptz
) returns weir.rate_result language plpgsql immutable as $$
declare
  v_last integer := cardinality(recent.ends);
  v_room bigint := max_hits;
  v_result weir.rate_result;
begin
  -- Newest first: the slice that leaves too little room is the one to wait for.
  for i in reverse v_last .. width_bucket(at, recent.ends) + 1 loop
    v_room := v_room - recent.hits[i];
    if v_room < cost and cost <= max_hits then
      v_result.retry_at := coalesce(v_result.retry_at, recent.ends[i]);
    end if;
  end loop;
  v_result.ok := v_room >= cost;
  v_result.remaining := greatest(v_room, 0);
  v_result.reset_at := greatest(recent.ends[v_last], at);
  v_result.key := recent.key;
  v_result.max_hits := max_hits;
  v_result.per := recent.per;
  return v_result;
end
$$;

create function weir_private.with_hits(
  recent weir_private.rate_buckets, cost bigint, at timestamptz
) returns weir_private.rate_buckets language plpgsql immutable as $$
declare
  v_first integer := width_bucket(at, recent.ends) + 1;
  v_last integer := cardinality(recent.ends);
  v_ends_at timestamptz := weir_private.add_utc(at, recent.per);
begin
  if v_first <= v_last and recent.ends[v_last] >= date_bin(
    greatest((v_ends_at - at) / 20, interval '1 microsecond'), v_ends_at, timestamptz 'epoch'
  ) then
    recent.hits := recent.hits[v_first:v_last - 1] || (recent.hits[v_last] + cost);
    recent.ends := recent.ends[v_first:v_last - 1] || greatest(recent.ends[v_last], v_ends_at);
  else
    recent.hits := recent.hits[v_first:] || cost;
    recent.ends := recent.ends[v_first:] || v_ends_at;
  end if;
  return recent;
end
$$;

create function weir_private.with_slice_changed(
  recent weir_private.rate_buckets, ends_at timestamptz, change bigint
) returns weir_private.rate_buckets language plpgsql immutable as $$
declare
  v_slice integer := width_bucket(ends_at - interval '1 microsecond', recent.ends) + 1;
begin
  if recent.hits[v_slice] + change > 0 then
    recent.hits[v_slice] := recent.hits[v_slice] + change;
  else
    recent.hits := recent.hits[:v_slice - 1] || recent.hits[v_slice + 1:];
    recent.ends := recent.ends[:v_slice - 1] || recent.ends[v_slice + 1:];
  end if;
  return recent;
end
$$;

create or replace function weir_private.valid_rate_limit(key text, max_hits bigint, per interval, cost bigint)
returns weir_private.rate_limit language plpgsql immutable as $$
declare
  v_rate weir_private.rate_limit;
begin
  v_rate.key := weir_private.valid_key('key', key);
  v_rate.max_hits := weir_private.valid_number('max_hits', max_hits, 0);
  v_rate.per := weir_private.valid_duration('per', per);
  v_rate.cost := weir_private.valid_number('cost', coalesce(cost, 1), 1);
  return v_rate;
end
$$;

create or replace function weir_private.lock_bucket(rate weir_private.rate_limit)
returns weir_private.rate_buckets language plpgsql as $$
declare
  v_window weir_private.rate_buckets;
begin
  select * into v_window from weir_private.rate_buckets b
  where b.key = rate.key and b.per = rate.per for no key update;

  if not found then
    v_window.sweep_at := weir_private.add_utc(weir_private.now(), rate.per);
    insert into weir_private.rate_buckets as b (key, per, sweep_at, hits, ends, generation)
    values (rate.key, rate.per, v_window.sweep_at, '{}', '{}', gen_random_uuid())
    on conflict on constraint rate_buckets_pkey do update set hits = b.hits
    returning * into v_window;
  end if;
  return v_window;
end
$$;

create function weir_private.save_window(recent weir_private.rate_buckets) returns void
language plpgsql as $$
begin
  update weir_private.rate_buckets b set hits = recent.hits, ends = recent.ends
  where b.key = recent.key and b.per = recent.per;
end
$$;

create function weir_private.spend_from(
  recent weir_private.rate_buckets, rate weir_private.rate_limit, at timestamptz
) returns weir.rate_result language plpgsql as $$
declare
  v_result weir.rate_result := weir_private.judge_hits(recent, rate.max_hits, rate.cost, at);
begin
  if not v_result.ok then
    return v_result;
  end if;
  recent := weir_private.with_hits(recent, rate.cost, at);
  update weir_private.rate_buckets b set hits = recent.hits, ends = recent.ends
  where b.key = rate.key and b.per = rate.per;
  v_result.remaining := v_result.remaining - rate.cost;
  v_result.reset_at := recent.ends[cardinality(recent.ends)];
  return v_result;
end
$$;

create function weir_private.spend_one(rate weir_private.rate_limit) returns weir.rate_result
language plpgsql as $$
declare
  v_window weir_private.rate_buckets := weir_private.lock_bucket(rate);
begin
  return weir_private.spend_from(v_window, rate, weir_private.now());
end
$$;

create function weir_private.correct_hits(
  rate weir_private.rate_limit, change bigint, ends_at timestamptz, generation uuid
) returns void language plpgsql as $$
declare
  v_window weir_private.rate_buckets := weir_private.lock_bucket(rate);
  v_now timestamptz := weir_private.now();
begin
  if v_now < ends_at and v_window.generation is not distinct from generation then
    v_window := weir_private.with_slice_changed(v_window, ends_at, change);
  elsif change > 0 then
    v_window := weir_private.with_hits(v_window, change, v_now);
  else
    return;
  end if;
  perform weir_private.save_window(v_window);
end
$$;

create function weir_private.peek_rate_limit(rate weir_private.rate_limit) returns weir.rate_result
language plpgsql stable as $$
declare
  v_window weir_private.rate_buckets;
begin
  select * into v_window from weir_private.rate_buckets b
  where b.key = rate.key and b.per = rate.per;
  if not found then
    v_window.key := rate.key;
    v_window.per := rate.per;
    v_window.ends := '{}';
  end if;
  return weir_private.judge_hits(v_window, rate.max_hits, rate.cost, weir_private.now());
end
$$;

create or replace function weir_private.rate_denial(result weir.rate_result) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'code', 'rate_limited',
  'message', case
    when (result).retry_at is null
      then 'the cost is more than the rate limit ever allows for '
        || weir_private.quoted((result).key)
    else 'rate limit reached for ' || weir_private.quoted((result).key)
      || '; try again at ' || weir_private.utc_text((result).retry_at)
  end,
  'key', (result).key,
  'max_hits', (result).max_hits,
  'remaining', (result).remaining,
  'retry_at', weir_private.utc_text((result).retry_at)));

create function weir.try_spend_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.spend_one(weir_private.valid_rate_limit(key, max_hits, per, cost));
end
$$;

comment on function weir.try_spend_rate_limit is
'Like weir.spend_rate_limit, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.require_rate(
    weir_private.spend_one(weir_private.valid_rate_limit(key, max_hits, per, cost)));
end
$$;

comment on function weir.spend_rate_limit is
'Counts `cost` hits, unless some span of `per` would then have more than `max_hits`; that raises
WR004 and spends nothing. Each `per` of a key is a window of its own.';

create or replace function weir.check_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns weir.rate_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return weir_private.peek_rate_limit(weir_private.valid_rate_limit(key, max_hits, per, cost));
end
$$;

create or replace function weir.reset_rate_limit(key text, per interval default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_generation uuid := gen_random_uuid();
begin
  update weir_private.rate_buckets b set hits = '{}', ends = '{}', generation = v_generation
  where b.key = v_key and b.per = coalesce(reset_rate_limit.per, b.per) and b.hits <> '{}';
  return found;
end
$$;

create function weir_private.move_windows(starts jsonb) returns void
language plpgsql as $$
declare
  v_starts text[] := array(select unnest(array[key, value]) from jsonb_each_text(starts));
  v_windows weir_private.rate_buckets[];
  v_window weir_private.rate_buckets;
begin
  for v_window in
    delete from weir_private.rate_buckets b where b.key ^@ any (v_starts) returning b.*
  loop
    v_windows := array_append(v_windows, v_window);
  end loop;
  insert into weir_private.rate_buckets (key, per, sweep_at, hits, ends, generation)
  select s.value || substr(w.key, length(s.key) + 1), w.per, w.sweep_at, w.hits, w.ends,
         w.generation
  from unnest(v_windows) w join jsonb_each_text(starts) s on starts_with(w.key, s.key);
end
$$;

set local citus.enable_ddl_propagation = on;

comment on view weir.rate_limits is 'The windows that have hits now.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.merged_rate_limits(rates weir_private.rate_limit[])
returns weir_private.rate_limit[] language plpgsql immutable as $$
begin
  if cardinality(rates) < 2 then
    return rates;
  end if;
  return array(
    select weir_private.valid_rate_limit(r.key, min(r.max_hits), r.per, sum(r.cost)::bigint)
    from unnest(rates) r group by r.key, r.per order by r.key, r.per);
end
$$;

create or replace function weir_private.combined(results weir.rate_result[]) returns weir.rate_result
language sql immutable as $$
  select r from unnest(results) r
  order by r.ok, r.retry_at desc nulls first, r.remaining, r.reset_at desc, r.key collate "C", r.per
  limit 1
$$;

create function weir_private.peek_rate_limits(rates weir_private.rate_limit[])
returns weir.rate_result language sql stable as $$
  select weir_private.combined(array(
    select weir_private.peek_rate_limit(rate)
    from unnest(weir_private.merged_rate_limits(rates)) rate))
$$;

create or replace function weir_private.spend_all(rates weir_private.rate_limit[]) returns weir.rate_result
language plpgsql as $$
declare
  v_windows weir_private.rate_buckets[];
  v_results weir.rate_result[];
  v_verdict weir.rate_result;
  v_times timestamptz[];
begin
  rates := weir_private.merged_rate_limits(rates);
  for i in 1 .. cardinality(rates) loop
    v_windows[i] := weir_private.lock_bucket(rates[i]);
  end loop;

  for i in 1 .. cardinality(rates) loop
    v_times[i] := weir_private.now_for(rates[i].key);
    v_results[i] :=
      weir_private.judge_hits(v_windows[i], rates[i].max_hits, rates[i].cost, v_times[i]);
  end loop;
  v_verdict := weir_private.combined(v_results);
  if not v_verdict.ok then
    return v_verdict;
  end if;
  for i in 1 .. cardinality(rates) loop
    v_results[i] := weir_private.spend_from(v_windows[i], rates[i], v_times[i]);
  end loop;
  return weir_private.combined(v_results);
end
$$;

create or replace function weir_private.parse_rate_limit(item jsonb) returns weir_private.rate_limit
language plpgsql as $$
begin
  item := weir_private.valid_item(item, '{key,max_hits,per,cost}');
  return weir_private.valid_rate_limit(
    item ->> 'key', weir_private.whole_number(item, 'max_hits'),
    weir.parse_duration(item ->> 'per'), weir_private.whole_number(item, 'cost'));
end
$$;

create function weir_private.parse_hits(argument text, item text, hits jsonb)
returns weir_private.rate_limit[] language plpgsql as $$
declare
  v_count integer := jsonb_array_length(weir_private.valid_batch(argument, hits));
  v_item jsonb;
  v_terms jsonb;
  v_rate weir_private.rate_limit;
  v_rates weir_private.rate_limit[] := array[]::weir_private.rate_limit[];
  v_detail text;
begin
  for place in 1 .. v_count loop
    v_item := hits -> (place - 1);
    if (case when jsonb_typeof(v_item) = 'object' then v_item - 'key' = v_terms end) then
      v_rate.key := weir_private.valid_key('key', v_item ->> 'key');
    else
      v_rate := weir_private.parse_rate_limit(v_item);
      v_terms := v_item - 'key';
    end if;
    v_rates[place] := v_rate;
  end loop;
  return v_rates;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at(
    item, case when v_item is not null then cardinality(v_rates) + 1 end, sqlstate, sqlerrm,
    v_detail);
  return null;
end
$$;

create or replace function weir_private.parse_rate_limits(limits jsonb) returns weir_private.rate_limit[]
language plpgsql as $$
begin
  if limits = '[]' then
    perform weir_private.bad_argument('invalid_batch', 'limits must not be empty');
  end if;
  return weir_private.parse_hits('limits', 'limit', limits);
end
$$;

create function weir.try_spend_rate_limits(limits jsonb) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.spend_all(weir_private.parse_rate_limits(limits));
end
$$;

comment on function weir.try_spend_rate_limits is
'Like weir.spend_rate_limits, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limits(limits jsonb) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.require_rate(
    weir_private.spend_all(weir_private.parse_rate_limits(limits)));
end
$$;

comment on function weir.spend_rate_limits is
'Spends from all the limits, or raises WR004 and spends from none. Each is an object with `key`,
`max_hits`, `per` and optionally `cost`. The result is that of the limit that refuses for longest,
or if none refuses, of the one with the least room.';

create function weir_private.create_free_windows(rates weir_private.rate_limit[]) returns void
language plpgsql set lock_timeout = '2ms' as $$
begin
  perform weir_private.lock_bucket(rate) from unnest(rates) rate;
exception when lock_not_available then
  if cardinality(rates) > 1 then
    perform weir_private.create_free_windows(rates[:cardinality(rates) / 2]);
    perform weir_private.create_free_windows(rates[cardinality(rates) / 2 + 1:]);
  end if;
end
$$;

create function weir_private.lock_free_windows(rates weir_private.rate_limit[])
returns weir_private.rate_buckets[] language plpgsql as $$
begin
  return array(
    select (select b from weir_private.rate_buckets b
            where b.key = r.key and b.per = r.per for no key update skip locked)
    from unnest(rates) r);
end
$$;

create function weir_private.window_exists(rate weir_private.rate_limit) returns boolean
language plpgsql stable as $$
begin
  perform from weir_private.rate_buckets b where b.key = rate.key and b.per = rate.per;
  return found;
end
$$;

create function weir_private.lock_windows(rates weir_private.rate_limit[], skip_locked boolean)
returns weir_private.rate_buckets[] language plpgsql as $$
declare
  v_windows weir_private.rate_buckets[];
begin
  if skip_locked is not true then
    return array(select weir_private.lock_bucket(rate) from unnest(rates) rate);
  end if;
  v_windows := weir_private.lock_free_windows(rates);
  if num_nulls(variadic v_windows) = 0 then
    return v_windows;
  end if;
  perform weir_private.create_free_windows(array(
    select rate from unnest(rates) rate where not weir_private.window_exists(rate)));
  return weir_private.lock_free_windows(rates);
end
$$;

create function weir_private.save_windows(windows weir_private.rate_buckets[]) returns void
language plpgsql as $$
begin
  insert into weir_private.rate_buckets (key, per, sweep_at, hits, ends)
  select w.key, w.per, w.sweep_at, w.hits, w.ends from unnest(windows) w where w.key is not null
  on conflict on constraint rate_buckets_pkey do update
    set hits = excluded.hits, ends = excluded.ends;
end
$$;

create function weir.spend_rate_limit_batch(hits jsonb, skip_locked boolean default false)
returns setof json
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_rates weir_private.rate_limit[] := weir_private.parse_hits('hits', 'hit', hits);
  v_rate weir_private.rate_limit;
  v_firsts weir_private.rate_limit[];  -- one hit of each window, in lock order
  v_ranks integer[];                   -- for each hit, the place of its window in that order
  v_windows weir_private.rate_buckets[];
  v_window weir_private.rate_buckets;
  v_spent weir_private.rate_buckets[];
  v_result weir.rate_result;
  v_times timestamptz[];
  v_now timestamptz;
begin
  select array_agg(v_rates[h.place] order by h.rank) filter (where h.is_first),
         array_agg(h.rank order by h.place)
  into v_firsts, v_ranks
  from (select r.ordinality::integer as place, dense_rank() over by_window as rank,
               rank() over by_window = row_number() over by_window as is_first
        from unnest(v_rates) with ordinality r
        window by_window as (order by r.key, r.per)) h;
  v_windows := weir_private.lock_windows(v_firsts, skip_locked);
  v_times := array(select weir_private.now_for(rate.key) from unnest(v_firsts) rate);

  for place in 1 .. cardinality(v_rates) loop
    v_rate := v_rates[place];
    v_window := v_windows[v_ranks[place]];
    if v_window.key is null then
      return next null;
      continue;
    end if;
    v_now := v_times[v_ranks[place]];
    v_result := weir_private.judge_hits(v_window, v_rate.max_hits, v_rate.cost, v_now);
    if v_result.ok then
      v_window := weir_private.with_hits(v_window, v_rate.cost, v_now);
      v_windows[v_ranks[place]] := v_window;
      v_spent[v_ranks[place]] := v_window;
      v_result.remaining := v_result.remaining - v_rate.cost;
      v_result.reset_at := v_window.ends[cardinality(v_window.ends)];
    end if;
    return next to_json(v_result);
  end loop;

  perform weir_private.save_windows(v_spent);
end
$$;

comment on function weir.spend_rate_limit_batch is
'Judges up to 10,000 hits, each by itself and in order, and returns for each what
weir.try_spend_rate_limit would, as JSON. A hit is an object with `key`, `max_hits`, `per` and
optionally `cost`. With `skip_locked`, the hits of a window that another transaction has locked
answer null and spend nothing.';

set local citus.enable_ddl_propagation = on;

alter type weir.lease_result add attribute seconds_left double precision;

comment on type weir.lease_result is
'`token` rises for ever, so it can fence. `retry_at` is when a slot lapses if nobody renews it.
`seconds_left` is the time until `expires_at`, by the server''s clock.';

set local citus.enable_ddl_propagation = off;

create function weir_private.valid_slots(slots bigint) returns bigint
language sql immutable
return weir_private.valid_number('slots', coalesce(slots, 1), 1, 10000);

create function weir_private.lock_lease_key(key text, ttl interval) returns bigint
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_token bigint;
begin
  -- A counter would start again once the sweep has removed this row, so tokens follow the clock.
  insert into weir_private.lease_keys as k (key, last_token, sweep_at)
  values (key, weir_private.microseconds(v_now), weir_private.add_utc(v_now, ttl))
  on conflict on constraint lease_keys_pkey do update
    set last_token = greatest(k.last_token + 1, excluded.last_token)
  returning k.last_token into v_token;
  return v_token;
end
$$;

create function weir_private.lease_full_until(key text, slots bigint, at timestamptz)
returns timestamptz language plpgsql as $$
begin
  -- A holder that looks lapsed may have an uncommitted renewal. Deleting its row waits for that
  -- renewal, where merely ignoring the row would give its slot away.
  delete from weir_private.lease_holders h
  where h.key = lease_full_until.key and h.expires_at <= at;
  return (select r.retry_at from weir_private.lease_room(key, slots, at) r);
end
$$;

create function weir_private.add_lease_holder(
  key text, token bigint, at timestamptz, expires_at timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.lease_holders (key, token, acquired_at, expires_at)
  values (key, token, at, expires_at);
end
$$;

create function weir_private.lease_denial(key text, retry_at timestamptz) returns jsonb
language sql stable
return jsonb_build_object(
  'code', 'lease_held',
  'message', format(
    'lease %s is held until %s', weir_private.quoted(key), weir_private.utc_text(retry_at)),
  'key', key,
  'retry_at', weir_private.utc_text(retry_at));

create function weir_private.take_lease(key text, ttl interval, slots integer)
returns weir.lease_result language plpgsql as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_slots bigint := weir_private.valid_slots(slots);
  v_token bigint := weir_private.lock_lease_key(v_key, v_ttl);
  v_now timestamptz := weir_private.now();
  v_result weir.lease_result;
begin
  v_result.retry_at := weir_private.lease_full_until(v_key, v_slots, v_now);
  v_result.ok := v_result.retry_at is null;
  if v_result.ok then
    v_result.token := v_token;
    v_result.expires_at := weir_private.add_utc(v_now, v_ttl);
    v_result.seconds_left := date_part('epoch', v_result.expires_at - v_now);
    perform weir_private.add_lease_holder(v_key, v_token, v_now, v_result.expires_at);
  end if;
  return v_result;
end
$$;

create function weir.try_acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.take_lease(key, ttl, slots);
end
$$;

comment on function weir.try_acquire_lease is
'Like weir.acquire_lease, but returns a refusal as a row with `ok` false.';

create function weir.acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_result weir.lease_result := weir_private.take_lease(key, ttl, slots);
begin
  if not v_result.ok then
    perform weir_private.refuse('WR005', weir_private.lease_denial(key, v_result.retry_at));
  end if;
  return next v_result;
end
$$;

comment on function weir.acquire_lease is
'Takes one of a key''s slots for `ttl`. Raises WR005 if all are held.';

create or replace function weir.renew_lease(key text, token bigint, ttl interval) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_now timestamptz;
begin
  perform from weir_private.lease_holders h where h.key = v_key and h.token = v_token for update;
  v_now := weir_private.now();
  update weir_private.lease_holders h set expires_at = weir_private.add_utc(v_now, v_ttl)
  where h.key = v_key and h.token = v_token and h.expires_at > v_now;
  return found;
end
$$;

create or replace function weir.release_lease(key text, token bigint) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_expires_at timestamptz;
begin
  delete from weir_private.lease_holders h where h.key = v_key and h.token = v_token
  returning h.expires_at into v_expires_at;
  return found and v_expires_at > weir_private.now();
end
$$;

create or replace function weir.break_lease(key text) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_ends timestamptz[];
begin
  with broken as (
    delete from weir_private.lease_holders h where h.key = v_key returning h.expires_at)
  select array_agg(expires_at) into v_ends from broken;
  return (select count(*) from unnest(v_ends) ends_at where ends_at > weir_private.now());
end
$$;

create or replace function weir.record_failure(key text, decay interval) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_decay interval := weir_private.valid_duration('decay', decay);
  v_now timestamptz := weir_private.now();
  v_failures bigint;
begin
  -- This only locks the key's row, so that the time is read after any wait.
  insert into weir_private.breakers as b (key, failures, decays_at, sweep_at)
  values (v_key, 0, v_now, weir_private.add_utc(v_now, v_decay))
  on conflict on constraint breakers_pkey do update set failures = b.failures;
  v_now := weir_private.now();

  update weir_private.breakers b
  set failures = case when v_now < b.decays_at then b.failures + 1 else 1 end,
      decays_at = weir_private.add_utc(v_now, v_decay)
  where b.key = v_key
  returning b.failures into v_failures;
  return v_failures;
end
$$;

create or replace function weir.check_breaker(key text, max_failures bigint) returns weir.breaker_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_max bigint := weir_private.valid_number('max_failures', max_failures, 1);
  v_result weir.breaker_result;
begin
  select b.failures, case when b.failures >= v_max then b.decays_at end
  into v_result.failures, v_result.retry_at from weir.breakers b where b.key = v_key;
  v_result.failures := coalesce(v_result.failures, 0);
  v_result.ok := v_result.failures < v_max;
  return v_result;
end
$$;

create or replace function weir.reset_breaker(key text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_now timestamptz := weir_private.now();
begin
  delete from weir_private.breakers b where b.key = v_key and b.decays_at > v_now;
  return found;
end
$$;

create function weir_private.sweep_window(key text, per interval) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_lapses_at timestamptz;
begin
  select b.ends[cardinality(b.ends)] into v_lapses_at from weir_private.rate_buckets b
  where b.key = sweep_window.key and b.per = sweep_window.per and b.sweep_at <= v_now
  for update skip locked;
  if v_lapses_at > v_now then
    update weir_private.rate_buckets b set sweep_at = v_lapses_at
    where b.key = sweep_window.key and b.per = sweep_window.per;
  elsif found then
    delete from weir_private.rate_buckets b
    where b.key = sweep_window.key and b.per = sweep_window.per;
  end if;
  return found;
end
$$;

create function weir_private.sweep_breaker(key text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_lapses_at timestamptz;
begin
  select b.decays_at into v_lapses_at from weir_private.breakers b
  where b.key = sweep_breaker.key and b.sweep_at <= v_now for update skip locked;
  if v_lapses_at > v_now then
    update weir_private.breakers b set sweep_at = v_lapses_at where b.key = sweep_breaker.key;
  elsif found then
    delete from weir_private.breakers b where b.key = sweep_breaker.key;
  end if;
  return found;
end
$$;

create function weir_private.sweep_lease_key(key text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_token bigint;
  v_lapses_at timestamptz;
begin
  select k.last_token into v_token from weir_private.lease_keys k
  where k.key = sweep_lease_key.key and k.sweep_at <= v_now for update skip locked;
  if not found then
    return false;
  end if;
  delete from weir_private.lease_holders h
  where h.key = sweep_lease_key.key and h.expires_at <= v_now;
  select greatest(
    max(h.expires_at),
    v_now + (v_token + 1 - weir_private.microseconds(v_now)) * interval '1 microsecond')
  into v_lapses_at from weir_private.lease_holders h where h.key = sweep_lease_key.key;

  if v_lapses_at > v_now then
    update weir_private.lease_keys k set sweep_at = v_lapses_at where k.key = sweep_lease_key.key;
  else
    delete from weir_private.lease_keys k where k.key = sweep_lease_key.key;
  end if;
  return true;
end
$$;

create function weir_private.limits_due(at timestamptz)
returns table (kind text, key text, per interval) language sql stable as $$
  (select 'window', b.key, b.per from weir_private.rate_buckets b
   where b.sweep_at <= at order by b.sweep_at limit 100)
  union all
  (select 'lease', k.key, null from weir_private.lease_keys k
   where k.sweep_at <= at order by k.sweep_at limit 100)
  union all
  (select 'breaker', b.key, null from weir_private.breakers b
   where b.sweep_at <= at order by b.sweep_at limit 100)
$$;

create function weir_private.sweep_limits(at timestamptz) returns boolean
language sql as $$
  select count(*) > 0 from weir_private.limits_due(at) due
  where case due.kind
    when 'window' then weir_private.sweep_window(due.key collate "C", due.per)
    when 'lease' then weir_private.sweep_lease_key(due.key collate "C")
    else weir_private.sweep_breaker(due.key collate "C")
  end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.jobs as
select
  j.job_id, j.job, j.args, j.queue,
  case
    when j.phase <= 'ready' then 'pending'
    when j.phase = 'skipped' and j.cancel_requested then 'cancelled'
    else j.phase::text
  end as status,
  j.attempts,
  greatest(j.run_at, case when j.phase = 'parked' then (
    select g.opens_at from weir_private.job_gates as g
    where g.job = j.job and g.limit_key = j.limit_key and g.queue = j.queue
  ) end) as run_at,
  j.errors -> -1 ->> 'error' as last_error,
  j.priority, j.max_attempts, j.dedupe_key, j.limit_key, j.reason, j.worker, j.claim,
  j.claimed_until, j.created_at, j.finished_at,
  coalesce(j.errors, '[]') as errors,
  -- Clients of format 1 call each row `result`, and a column of that name would take its place.
  j.result as return_value, j.progress, j.cancel_requested
from weir_private.jobs as j;

comment on view weir.jobs is
'`status` is pending, running, completed, skipped, cancelled or buried. `reason` says why a job was
skipped or deferred. `errors` has the last twenty. `max_attempts` is null until the first claim if
it was left to the worker. `return_value` is a completed job''s result, and `progress` the last that
its latest run reported. A running job with `cancel_requested` has yet to be stopped.';

comment on type weir.enqueue_result is
'`created` is false if the call was folded into a waiting job with its name and `dedupe_key`.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.valid_job(job weir_private.jobs, at timestamptz)
returns weir_private.jobs language plpgsql as $$
begin
  job.job := weir_private.valid_name('job', job.job);
  job.queue := weir_private.valid_name('queue', coalesce(job.queue, 'default'));
  job.args := weir_private.valid_document('args', coalesce(job.args, '{}'), 1048576);
  if jsonb_typeof(job.args) <> 'object' then
    perform weir_private.bad_argument('invalid_args', 'args must be a JSON object');
  end if;
  if num_nonnulls(job.run_at, job.max_attempts, job.backoff, job.dedupe_key, job.limit_key) > 0 then
    perform weir_private.valid_instant('run_at', coalesce(job.run_at, at)),
            weir_private.valid_number('max_attempts', coalesce(job.max_attempts, 1), 1),
            weir_private.valid_duration('backoff', coalesce(job.backoff, '1 second')),
            weir_private.valid_key('dedupe_key', coalesce(job.dedupe_key, '-')),
            weir_private.valid_key('limit_key', coalesce(job.limit_key, '-'));
  end if;
  job.run_at := coalesce(job.run_at, at);
  job.priority := coalesce(job.priority, 0);
  return job;
end
$$;

create or replace function weir_private.phase_at(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready'::weir_private.job_phase else 'scheduled' end;

create function weir_private.valid_on_duplicate(on_duplicate text, dedupe_key text) returns text
language plpgsql as $$
begin
  if on_duplicate not in ('keep', 'replace', 'debounce') then
    perform weir_private.bad_argument('invalid_on_duplicate', format(
      'on_duplicate must be keep, replace or debounce, not %s', weir_private.quoted(on_duplicate)));
  elsif on_duplicate <> 'keep' and dedupe_key is null then
    perform weir_private.bad_argument(
      'invalid_on_duplicate', format('on_duplicate is %s, which needs a dedupe_key', on_duplicate));
  end if;
  return coalesce(on_duplicate, 'keep');
end
$$;

create function weir_private.fold_job(new weir_private.jobs, on_duplicate text, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_twin weir_private.jobs;
begin
  -- Callers that would change nothing share the lock, and so need not wait for one another.
  if on_duplicate = 'keep' then
    select j.job_id into v_twin.job_id from weir_private.jobs j
    where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
      and j.run_at <= new.run_at and j.priority >= new.priority
    limit 1 for share;
    if found then
      return v_twin.job_id;
    end if;
  end if;

  -- A job that came back from a run may wait beside a newer twin. The newer one takes the change.
  select * into v_twin from weir_private.jobs j
  where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
  order by j.claim limit 1 for no key update;
  if not found then
    return null;
  end if;

  if on_duplicate <> 'debounce' then
    new.run_at := least(new.run_at, v_twin.run_at);
  end if;
  if on_duplicate <> 'keep' then
    -- The attempts that were spent, and the limit that was met, belong to the old arguments.
    v_twin.args := new.args;
    v_twin.attempts := 0;
    v_twin.limit_key := new.limit_key;
    v_twin.replaced_at := at;
  end if;
  update weir_private.jobs j
  set args = v_twin.args, attempts = v_twin.attempts, limit_key = v_twin.limit_key,
      run_at = new.run_at, priority = greatest(j.priority, new.priority),
      replaced_at = v_twin.replaced_at,
      phase = case when j.phase = 'parked' and j.limit_key = v_twin.limit_key then j.phase
                   else weir_private.phase_at(new.run_at, at) end
  where j.job_id = v_twin.job_id;
  return v_twin.job_id;
end
$$;

create function weir_private.traceparent() returns text language sql stable
return substring(
  current_setting('pgweir.traceparent', true), '^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$'
);

create function weir_private.insert_job(
  new weir_private.jobs, at timestamptz, on_duplicate text default null
) returns weir.enqueue_result language plpgsql as $$
declare
  v_result weir.enqueue_result;
begin
  new := weir_private.valid_job(new, at);
  on_duplicate := weir_private.valid_on_duplicate(on_duplicate, new.dedupe_key);
  -- A rival may insert the same dedupe key between the look and the insert; then look again.
  loop
    if new.dedupe_key is not null then
      v_result.job_id := weir_private.fold_job(new, on_duplicate, at);
      if v_result.job_id is not null then
        v_result.created := false;
        return v_result;
      end if;
    end if;

    insert into weir_private.jobs as j (
      job, args, queue, priority, run_at, max_attempts, backoff, dedupe_key, limit_key, phase,
      created_at, replaced_at, traceparent)
    values (
      new.job, new.args, new.queue, new.priority, new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.phase_at(new.run_at, at), at,
      case when on_duplicate <> 'keep' then at end, weir_private.traceparent())
    on conflict (dedupe_key, job) where dedupe_key is not null and phase <= 'ready' and claim = 0
      do nothing
    returning j.job_id into v_result.job_id;
    if found then
      v_result.created := true;
      return v_result;
    end if;
  end loop;
end
$$;

create function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default 'default',
  priority integer default 0,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null,
  on_duplicate text default 'keep'
) returns setof weir.enqueue_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key;
  return next weir_private.insert_job(v_job, weir_private.now(), on_duplicate);
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`max_attempts` and `backoff` default to what the worker has for the job, or else to 3 and 2 seconds.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be. If a job
with this name and `dedupe_key` is waiting, none is added, and that one gets the higher priority.
With an `on_duplicate` of keep it also gets the earlier time; with replace, the earlier time and the
new arguments; with debounce, the new time and the new arguments.';

create function weir_private.parse_job(item jsonb) returns weir_private.jobs
language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  item := weir_private.valid_item(item, array[
    'job', 'args', 'queue', 'priority', 'run_at', 'max_attempts', 'dedupe_key', 'backoff',
    'limit_key', 'on_duplicate']);
  v_job := jsonb_populate_record(v_job, item - '{priority,max_attempts,backoff}'::text[]);
  v_job.priority := weir_private.whole_number(item, 'priority');
  v_job.max_attempts := weir_private.whole_number(item, 'max_attempts');
  if item ? 'backoff' then
    v_job.backoff := weir.parse_duration(item ->> 'backoff');
  end if;
  return v_job;
end
$$;

create or replace function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set timezone = 'UTC' set datestyle = 'ISO, YMD'
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    return next weir_private.insert_job(
      weir_private.parse_job(v_item), v_now, v_item ->> 'on_duplicate');
  end loop;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

create or replace function weir_private.room_at_gate(
  waits_for jsonb, at timestamptz, out room bigint, out retry_at timestamptz
) language plpgsql as $$
begin
  if waits_for ? 'rate' then
    select r.remaining, r.retry_at into room, retry_at from weir.check_rate_limit(
      waits_for ->> 'rate', weir_private.whole_number(waits_for, 'max_hits'),
      weir.parse_duration(waits_for ->> 'per')) r;
  elsif waits_for ? 'lease' then
    select l.room, l.retry_at into room, retry_at from weir_private.lease_room(
      waits_for ->> 'lease', coalesce(weir_private.whole_number(waits_for, 'slots'), 1),
      weir_private.now_for(waits_for ->> 'lease')) l;
  elsif waits_for ? 'breaker' then
    select case when b.ok then 1000 else 0 end, b.retry_at into room, retry_at
    from weir.check_breaker(
      waits_for ->> 'breaker', weir_private.whole_number(waits_for, 'max_failures')) b;
  else
    perform weir_private.bad_argument(
      'invalid_waits_for', 'waits_for must name a rate, a lease or a breaker');
  end if;
  -- A lease may be released early, and an operator may reset any limit.
  retry_at := least(retry_at, at + case when waits_for ? 'lease' then interval '1 second'
                                        else interval '1 minute' end);
end
$$;

create function weir_private.lock_jobs_at_gate(
  gate weir_private.job_gates, in_phase weir_private.job_phase, max_jobs bigint
) returns bigint[] language plpgsql as $$
begin
  -- A plan that knew the phase could read all the ready jobs of this name, whatever their limit
  -- key. With the phase as a parameter, only the index by limit fits.
  return array(
    select j.job_id from weir_private.jobs j
    where (j.job, j.limit_key, j.queue, j.phase) = (gate.job, gate.limit_key, gate.queue, in_phase)
      and j.phase in ('parked', 'ready')
    order by j.priority desc, j.run_at, j.job_id limit max_jobs for update skip locked);
end
$$;

create function weir_private.close_gate(
  job text, limit_key text, queue text, waits_for jsonb, max_jobs bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(waits_for, at);
  v_gate weir_private.job_gates;
  v_ids bigint[];
begin
  insert into weir_private.job_gates as g (job, limit_key, queue, waits_for, opens_at)
  values (job, weir_private.valid_key('limit_key', limit_key), queue, waits_for,
          case when v_limit.room > 0 then at else v_limit.retry_at end)
  on conflict on constraint job_gates_pkey do update
    set waits_for = excluded.waits_for, opens_at = excluded.opens_at
  returning * into v_gate;
  v_ids := weir_private.lock_jobs_at_gate(v_gate, 'ready', max_jobs);
  update weir_private.jobs j set phase = 'parked' where j.job_id = any (v_ids);
end
$$;

create function weir_private.open_gate(gate weir_private.job_gates, max_jobs bigint, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(gate.waits_for, at);
  v_ids bigint[] := weir_private.lock_jobs_at_gate(gate, 'parked', least(v_limit.room, max_jobs));
begin
  update weir_private.jobs j set phase = weir_private.phase_at(j.run_at, at)
  where j.job_id = any (v_ids);

  -- The pause gives the jobs just let out time to take the room that was counted for them.
  update weir_private.job_gates g
  set opens_at = case when v_limit.room > 0 then at + interval '0.1 seconds'
                      else v_limit.retry_at end
  where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue)
    and exists (
      select from weir_private.jobs j
      where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked'));
  if not found then
    delete from weir_private.job_gates g
    where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue);
  end if;
  return cardinality(v_ids);
end
$$;

create or replace function weir.unlabelled_jobs(job text, max_jobs integer default 1000)
returns table (job_id bigint, args jsonb)
language sql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
  -- Every parked job has a limit key. Naming both phases keeps the plan off the index of ready
  -- jobs, where it would read past those that are labelled.
  select j.job_id, j.args from weir_private.jobs j
  where j.job = weir_private.valid_name('job', unlabelled_jobs.job) and j.limit_key is null
    and j.phase in ('parked', 'ready')
  limit weir_private.valid_number('max_jobs', max_jobs, 1, 10000)
$$;

create or replace function weir.label_jobs(labels jsonb) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_label record;
  v_count bigint := 0;
begin
  for v_label in
    select j.job_id, weir_private.valid_key('limit_key', l.limit_key) as limit_key,
           exists (select from weir_private.job_gates g
                   where (g.job, g.limit_key, g.queue) = (j.job, l.limit_key, j.queue)
                   for no key update skip locked) as gated
    from (
      select weir_private.whole_number(item, 'job_id') as job_id, item ->> 'limit_key' as limit_key
      from jsonb_array_elements(weir_private.valid_batch('labels', labels)) item) l
    -- Without the limit, a cached plan could look for each id in the index of ready jobs.
    cross join lateral (
      select j.job_id, j.job, j.queue, j.phase from weir_private.jobs j where j.job_id = l.job_id
      limit 1 for update skip locked) j
    where j.phase = 'ready'
  loop
    update weir_private.jobs j
    set limit_key = v_label.limit_key,
        phase = case when v_label.gated then 'parked' else j.phase end
    where j.job_id = v_label.job_id;
    v_count := v_count + 1;
  end loop;
  return v_count;
end
$$;

set local citus.enable_ddl_propagation = on;

alter type weir_private.job_outcome add attribute result jsonb;

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.backoff_after(attempt integer, first_step interval) returns interval
language sql
return interval '1 second' * (0.75 + random() / 2) * least(
  extract(epoch from first_step)::float8 * 2 ^ least(attempt - 1, 60),
  greatest(extract(epoch from first_step)::float8, 3600));

create or replace function weir_private.with_error(errors jsonb, attempt integer, error text, at timestamptz)
returns jsonb language sql stable
return case when jsonb_array_length(errors) >= 20 then errors - 0 else coalesce(errors, '[]') end
  || jsonb_build_object(
    'attempt', attempt, 'at', weir_private.utc_text(at),
    'error', case when length(error) > 8000
                  then left(error, 3996) || E'\n[...]\n' || right(error, 3997)
                  else coalesce(error, 'no error was given') end);

create function weir_private.newer_twin(old weir_private.jobs) returns bigint
language plpgsql stable as $$
begin
  return (
    select j.job_id from weir_private.jobs j
    where j.dedupe_key = old.dedupe_key and j.job = old.job and j.replaced_at is not null
      and (j.replaced_at, j.job_id) > (coalesce(old.replaced_at, old.created_at), old.job_id)
      and not j.cancel_requested
    order by j.replaced_at desc, j.job_id desc limit 1);
end
$$;

create function weir_private.end_run(
  job weir_private.jobs, ending weir_private.job_outcome, at timestamptz
) returns void language plpgsql as $$
declare
  v_twin_id bigint;
begin
  if ending.outcome in ('failed', 'buried', 'lapsed') then
    job.errors := weir_private.with_error(job.errors, job.attempts, ending.error, at);
  elsif ending.outcome in ('deferred', 'released') then
    job.attempts := job.attempts - 1;
  end if;

  job.cancel_requested := job.cancel_requested or ending.outcome = 'cancelled';
  if job.cancel_requested then
    job.phase := 'skipped';
    ending.reason := 'cancelled';
  elsif ending.outcome = 'skipped' then
    job.phase := 'skipped';
  elsif ending.outcome in ('deferred', 'released') then
    job.run_at := coalesce(ending.run_at, job.run_at);
  elsif ending.outcome = 'buried' or job.attempts >= job.max_attempts then
    job.phase := 'buried';
  elsif ending.outcome = 'failed' then
    job.run_at := greatest(
      weir_private.add_utc(at, weir_private.backoff_after(job.attempts, job.backoff)),
      ending.run_at);
  end if;

  -- A job that went back to wait could run after its newer twin, and its stale arguments would win.
  if job.phase = 'running' and job.dedupe_key is not null then
    v_twin_id := weir_private.newer_twin(job);
    if v_twin_id is not null then
      job.phase := 'skipped';
      ending.reason := format('superseded by job %s', v_twin_id);
    end if;
  end if;

  update weir_private.jobs j
  set phase = case when job.phase <> 'running' then job.phase
                   when ending.waits_for is not null then 'parked'
                   else weir_private.phase_at(job.run_at, at) end,
      finished_at = case when job.phase <> 'running' then at end,
      run_at = weir_private.valid_instant('run_at', job.run_at),
      attempts = job.attempts, errors = job.errors, reason = left(ending.reason, 1000),
      limit_key = coalesce(ending.limit_key, j.limit_key), claimed_until = null,
      recovered = j.recovered or ending.outcome = 'lapsed', cancel_requested = job.cancel_requested
  where j.job_id = job.job_id;
end
$$;

create function weir_private.parse_claims(argument text, items jsonb)
returns weir_private.job_outcome[] language plpgsql as $$
begin
  return array(
    select jsonb_populate_record(null::weir_private.job_outcome, item || jsonb_build_object(
      'job_id', weir_private.whole_number(item, 'job_id'),
      'claim', weir_private.whole_number(item, 'claim')))
    from jsonb_array_elements(weir_private.valid_batch(argument, items)) item);
end
$$;

create function weir_private.result_refusal(result jsonb) returns text
language sql stable
return case when octet_length(result::text) > 1048576 then format(
  'its result was not stored: it has %s bytes; the limit is 1048576', octet_length(result::text))
end;

create or replace function weir_private.parse_outcomes(outcomes jsonb) returns weir_private.job_outcome[]
language plpgsql as $$
declare
  v_outcomes weir_private.job_outcome[] := weir_private.parse_claims('outcomes', outcomes);
begin
  perform weir_private.fail_at(
    'outcome', o.ordinality::integer, '22023',
    'it needs job_id, claim, and an outcome of completed, skipped, failed, buried, cancelled, '
    'deferred or released; waits_for needs a limit_key', null)
  from unnest(v_outcomes) with ordinality o
  where num_nulls(o.job_id, o.claim, o.outcome) > 0
     or o.outcome not in (
       'completed', 'skipped', 'failed', 'buried', 'cancelled', 'deferred', 'released')
     or (o.waits_for is not null and o.limit_key is null);
  return v_outcomes;
end
$$;

create or replace function weir_private.end_runs(outcomes weir_private.job_outcome[], at timestamptz)
returns bigint[] language plpgsql as $$
declare
  v_outcome weir_private.job_outcome;
  v_job weir_private.jobs;
  v_ended bigint[];
begin
  foreach v_outcome in array outcomes loop
    select * into v_job from weir_private.jobs j where j.job_id = v_outcome.job_id for update;
    if v_job.claim = v_outcome.claim and v_job.claimed_until > at then
      perform weir_private.end_run(v_job, v_outcome, at);
      v_ended := v_ended || v_job.job_id;
    end if;
  end loop;

  -- Parking a whole backlog would hold up the worker's renewals, so the gates share one batch. What
  -- is left of a backlog meets the limit in its turn, and parks the next batch.
  perform weir_private.close_gate(
    closing.job, closing.limit_key, closing.queue, waits_for, 1000 / count(*) over (), at)
  from (
    select distinct on (j.job, j.limit_key, j.queue) j.job, j.limit_key, j.queue, o.waits_for
    from unnest(outcomes) o, lateral (
      select * from weir_private.jobs j where j.job_id = o.job_id limit 1) j
    where o.waits_for is not null and o.job_id = any (v_ended)
    order by j.job, j.limit_key, j.queue
  ) closing;
  return v_ended;
end
$$;

create function weir_private.lock_claimed_jobs(claims weir_private.job_outcome[], at timestamptz)
returns bigint[] language plpgsql as $$
begin
  return array(
    select held.job_id from unnest(claims) c, lateral (
      select j.job_id from weir_private.jobs j
      where j.job_id = c.job_id and j.claim = c.claim and j.claimed_until > at
      for no key update) held);
end
$$;

create or replace function weir.finish_jobs(outcomes jsonb) returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_outcomes weir_private.job_outcome[] := weir_private.parse_outcomes(outcomes);
  v_now timestamptz := weir_private.now();
  v_finished bigint[] := weir_private.lock_claimed_jobs(
    array(select o from unnest(v_outcomes) o where o.outcome = 'completed'), v_now);
  v_results jsonb := (
    select jsonb_object_agg(o.job_id, o.result) from unnest(v_outcomes) o
    where o.outcome = 'completed' and o.result is not null);
  v_reasons jsonb := (
    select jsonb_object_agg(o.job_id, left(o.reason, 1000)) from unnest(v_outcomes) o
    where o.outcome = 'completed' and o.result is null and o.reason is not null);
  v_limit_keys text[];
begin
  with completed as (
    update weir_private.jobs j
    set phase = 'completed', finished_at = v_now, claimed_until = null,
        reason = coalesce(
          weir_private.result_refusal(v_results -> j.job_id::text), v_reasons ->> j.job_id::text),
        result = case when weir_private.result_refusal(v_results -> j.job_id::text) is null
                      then v_results -> j.job_id::text end
    where j.job_id = any (v_finished)
    returning j.job_id, j.limit_key
  )
  select array_agg(job_id), array_agg(limit_key) filter (where limit_key is not null)
  into v_finished, v_limit_keys from completed;

  if v_finished is null or cardinality(v_finished) < cardinality(v_outcomes) then
    v_finished := v_finished || weir_private.end_runs(
      array(select o from unnest(v_outcomes) o where o.outcome <> 'completed' order by o.job_id),
      v_now);
  end if;
  if v_limit_keys is not null then
    perform weir_private.nudge_gates(v_limit_keys, v_now);
  end if;
  return query select unnest(v_finished);
end
$$;

comment on function weir.finish_jobs is
'Ends claims, and returns the ids of the jobs whose claim still stood. Each object has `job_id`,
`claim` and `outcome`: completed, with any `result` of up to 1 MiB, or the `reason` that it is
missing; skipped, with a `reason`; failed, or buried to fail for good, with an `error`; cancelled;
or deferred or released, which spend no attempt. A deferral or a failure may give `run_at`, or
`limit_key` and `waits_for`. A job that was asked to stop ends as cancelled, unless it completed.
One that would wait again is skipped if a replace or debounce call has made a newer twin.';

create function weir_private.scheduled_kinds()
returns table (queue text, job text, due_at timestamptz) language sql stable as $$
  with recursive hops (queue, job, due_at) as (
    values ('' collate "C", '' collate "C", null::timestamptz)
    union all
    select next.* from hops, lateral (
      select j.queue, j.job, j.run_at from weir_private.jobs j
      where j.phase = 'scheduled' and (j.queue, j.job) > (hops.queue, hops.job)
      order by j.queue, j.job, j.run_at limit 1) next
  )
  select * from hops where queue <> ''
$$;

create function weir_private.gated_kinds()
returns table (queue text, job text, due_at timestamptz) language sql stable as $$
  with recursive hops (queue, job, due_at) as (
    values ('' collate "C", '' collate "C", null::timestamptz)
    union all
    select next.* from hops, lateral (
      select g.queue, g.job, g.opens_at from weir_private.job_gates g
      where isfinite(g.opens_at) and (g.queue, g.job) > (hops.queue, hops.job)
      order by g.queue, g.job, g.opens_at limit 1) next
  )
  select * from hops where queue <> ''
$$;

create or replace function weir_private.next_due(queues text[], jobs text[]) returns timestamptz
language plpgsql stable as $$
begin
  return least(
    (select min(j.claimed_until) from weir_private.jobs j where j.phase = 'running'),
    (select min(k.due_at) from weir_private.scheduled_kinds() k
     where weir_private.is_served(k.queue, k.job, queues, jobs)),
    (select min(k.due_at) from weir_private.gated_kinds() k
     where weir_private.is_served(k.queue, k.job, queues, jobs)));
end
$$;

create function weir_private.open_due_gates(queue text, job text, max_jobs bigint, at timestamptz)
returns void language plpgsql as $$
declare
  v_gate weir_private.job_gates;
begin
  for v_gate in
    select * from weir_private.job_gates g
    where g.queue = open_due_gates.queue and g.job = open_due_gates.job
      and isfinite(g.opens_at) and g.opens_at <= at
    order by g.opens_at limit 100 for update skip locked
  loop
    max_jobs := max_jobs - weir_private.open_gate(v_gate, max_jobs, at);
    exit when max_jobs = 0;
  end loop;
end
$$;

create or replace function weir_private.ready_due_jobs(queues text[], jobs text[], at timestamptz) returns void
language plpgsql as $$
begin
  perform weir_private.recover_jobs(at);

  update weir_private.jobs scheduled set phase = 'ready'
  where scheduled.job_id = any (array(
    select due.job_id
    from (
      select k.queue, k.job, 1 + 999 / count(*) over () as share
      from weir_private.scheduled_kinds() k
      where k.due_at <= at and weir_private.is_served(k.queue, k.job, queues, jobs)) kind
    cross join lateral (
      select j.job_id from weir_private.jobs j
      where j.phase = 'scheduled' and j.queue = kind.queue and j.job = kind.job and j.run_at <= at
      order by j.run_at limit kind.share for update skip locked) due));

  perform weir_private.open_due_gates(k.queue, k.job, 1 + 999 / count(*) over (), at)
  from weir_private.gated_kinds() k
  where k.due_at <= at and weir_private.is_served(k.queue, k.job, queues, jobs);
end
$$;

create or replace function weir.seconds_to_next_job(queues text[] default null, jobs text[] default null)
returns double precision
language sql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
  select extract(epoch from weir_private.next_due(queues, jobs) - weir_private.now())
$$;

comment on function weir.seconds_to_next_job is
'How long until time alone could give a worker a job; null if it never could. New jobs are not
announced, so an idle worker also calls weir.claim_jobs, about ten times a second.';

set local citus.enable_ddl_propagation = on;

alter type weir.claimed_job add attribute traceparent text collate "default";

comment on type weir.claimed_job is
'`claim` must be handed back to renew or finish the job. `recovered` says that an earlier claim
lapsed, so the job may have run in part. `traceparent` is the setting `pgweir.traceparent` as it
stood at the enqueue.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.lock_next_jobs(queues text[], jobs text[], wanted bigint)
returns bigint[] language plpgsql as $$
declare
  v_depth bigint := wanted;
  v_line bigint[];
  v_locked bigint[];
begin
  loop
    v_line := array(select * from weir_private.first_in_line(queues, jobs, v_depth));
    v_locked := array(
      select free.job_id from unnest(v_line) id, lateral (
        -- A plan cached while the table was empty could scan the whole index of ready jobs for
        -- each id. Comparing the phase as text rules that index out, and leaves the primary key.
        select j.job_id from weir_private.jobs j where j.job_id = id and j.phase::text = 'ready'
        for update skip locked) free
      limit wanted);
    exit when cardinality(v_locked) = wanted or cardinality(v_line) < v_depth;
    v_depth := v_depth * 4;
  end loop;
  return v_locked;
end
$$;

create or replace function weir.claim_jobs(
  worker text,
  max_jobs integer default 1,
  ttl interval default '30 seconds',
  queues text[] default null,
  jobs text[] default null,
  defaults jsonb default null
) returns setof weir.claimed_job
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_worker text := weir_private.valid_key('worker', worker);
  v_count bigint := weir_private.valid_number('max_jobs', max_jobs, 1, 10000);
  v_now timestamptz := weir_private.now();
  v_until timestamptz := weir_private.add_utc(v_now, weir_private.valid_duration('ttl', ttl));
  v_ids bigint[];
begin
  if weir_private.next_due(queues, jobs) <= v_now then
    perform weir_private.ready_due_jobs(queues, jobs, v_now);
  end if;
  v_ids := weir_private.lock_next_jobs(queues collate "C", jobs, v_count);

  return query
  update weir_private.jobs j
  set phase = 'running', claim = j.claim + 1, attempts = j.attempts + 1, worker = v_worker,
      claimed_until = v_until, progress = null,
      max_attempts = coalesce(
        j.max_attempts, weir_private.whole_number(defaults -> j.job, 'max_attempts'), 3),
      backoff = coalesce(
        j.backoff, weir.parse_duration(defaults -> j.job ->> 'backoff'), '2 seconds')
  where j.job_id = any (v_ids)
  returning j.job_id, j.claim, j.job collate "default", j.args, j.queue collate "default",
            j.attempts, j.max_attempts, j.recovered, j.traceparent;
end
$$;

create function weir.has_jobs(queues text[] default null, jobs text[] default null) returns boolean
language sql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
  select exists (
    select from (
      select k.queue, k.job from weir_private.ready_kinds() k
      union all
      select k.queue, k.job from weir_private.scheduled_kinds() k
      union all
      select j.queue, j.job from weir_private.jobs j where j.phase = 'running'
      union all
      select k.queue, k.job from weir_private.gated_kinds() k, lateral (
        select from weir_private.job_gates g, lateral (
          select from weir_private.jobs j
          where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked')
          limit 1) parked
        where g.queue = k.queue and g.job = k.job and isfinite(g.opens_at) limit 1) occupied
    ) kind
    where weir_private.is_served(kind.queue, kind.job, queues, jobs))
$$;

comment on function weir.has_jobs is
'Whether any job of these queues and names is pending or running; null means all.';

create or replace function weir.renew_jobs(claims jsonb, ttl interval default '30 seconds')
returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_until timestamptz := weir_private.add_utc(v_now, weir_private.valid_duration('ttl', ttl));
  v_ids bigint[] :=
    weir_private.lock_claimed_jobs(weir_private.parse_claims('claims', claims), v_now);
begin
  return query
  update weir_private.jobs j set claimed_until = v_until where j.job_id = any (v_ids)
  returning j.job_id;
end
$$;

create function weir.report_progress(job_id bigint, claim integer, progress jsonb) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_progress jsonb := weir_private.valid_document('progress', progress, 16384);
  v_claim weir_private.job_outcome;
  v_ids bigint[];
begin
  v_claim.job_id := weir_private.valid_number('job_id', job_id, 1);
  v_claim.claim := weir_private.valid_number('claim', claim, 1);
  v_ids := weir_private.lock_claimed_jobs(array[v_claim], weir_private.now());
  update weir_private.jobs j set progress = v_progress where j.job_id = any (v_ids);
  return found;
end
$$;

comment on function weir.report_progress is
'Stores up to 16 KiB as a running job''s `progress`. Returns false, and stores nothing, if the claim
no longer stands.';

create function weir.worker_claims(worker text)
returns table (job_id bigint, claim integer, job text, cancel_requested boolean)
language sql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
  select j.job_id, j.claim, j.job, j.cancel_requested from weir_private.jobs j
  where j.phase = 'running' and j.worker = weir_private.valid_key('worker', worker_claims.worker)
$$;

comment on function weir.worker_claims is
'The jobs that are running under this worker''s name. A worker that lost the answer to a claim finds
them here.';

create function weir.jobs_to_stop(worker text) returns setof bigint
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select c.job_id from weir.worker_claims(worker) c where c.cancel_requested
$$;

comment on function weir.jobs_to_stop is
'The ids of this worker''s running jobs that weir.cancel_job has marked. It should stop each, and
finish it as cancelled.';

create or replace function weir.retry_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'retried', '{buried,skipped,cancelled,pending}');
  update weir_private.jobs j
  set phase = 'ready', run_at = weir_private.now(), finished_at = null, reason = null,
      attempts = case when j.phase <= 'ready' then j.attempts else 0 end, claim = j.claim + 1,
      cancel_requested = false
  where j.job_id = retry_job.job_id;
$$;

comment on function weir.retry_job is
'Gives a buried, skipped or cancelled job all its attempts again, or makes a pending one due now.';

create or replace function weir.cancel_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'cancelled', '{pending,running,buried}');
  update weir_private.jobs j set cancel_requested = true where j.job_id = cancel_job.job_id;
  update weir_private.jobs j
  set phase = 'skipped', reason = 'cancelled', finished_at = weir_private.now()
  where j.job_id = cancel_job.job_id and j.phase <> 'running';
$$;

comment on function weir.cancel_job is
'Ends a pending or buried job as cancelled. A running one is marked for its worker to stop, and ends
as cancelled unless it completes first.';

create or replace function weir.delete_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(
    job_id, 'deleted', '{pending,completed,skipped,cancelled,buried}');
  delete from weir_private.jobs j where j.job_id = delete_job.job_id;
$$;

create or replace function weir.pause_queue(queue text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  insert into weir_private.paused_queues (queue, paused_at)
  values (weir_private.valid_name('queue', queue), weir_private.now())
  on conflict do nothing;
  return found;
end
$$;

create or replace function weir.resume_queue(queue text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_queue text collate "C" := weir_private.valid_name('queue', queue);
begin
  delete from weir_private.paused_queues p where p.queue = v_queue;
  return found;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir.periodic_jobs as
select
  name, job ->> 'job' as job, cron, time_zone, coalesce(job -> 'args', '{}') as args,
  next_tick_at, last_tick_at, last_job_id, seen_at
from weir_private.periodic_jobs;

comment on view weir.periodic_jobs is
'The schedules that workers have declared. One whose `seen_at` is over a minute old has no worker,
and does not tick.';

create type weir.periodic_turn as (
  name text,
  tick_after timestamptz,
  seconds_left double precision
);

comment on type weir.periodic_turn is
'If `tick_after` is set, call weir.tick_periodic_job with the first tick after it. If not, the next
tick is `seconds_left` away.';

set local citus.enable_ddl_propagation = off;

create function weir_private.parse_periodic_job(item jsonb, at timestamptz)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_new weir_private.periodic_jobs;
begin
  item := weir_private.valid_item(item, '{name,cron,time_zone,job}');
  v_new.name := weir_private.valid_key('name', item ->> 'name');
  v_new.cron := weir_private.valid_key('cron', item ->> 'cron');
  v_new.time_zone := weir_private.valid_key('time_zone', coalesce(item ->> 'time_zone', 'UTC'));
  v_new.job := item -> 'job';
  v_new.seen_at := at;
  perform weir_private.valid_job(weir_private.parse_job(v_new.job), at),
          weir_private.valid_on_duplicate(v_new.job ->> 'on_duplicate', v_new.job ->> 'dedupe_key');
  return v_new;
end
$$;

create function weir_private.store_periodic_job(new weir_private.periodic_jobs, starting boolean)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_stored weir_private.periodic_jobs;
begin
  select * into v_stored from weir_private.periodic_jobs p where p.name = new.name;
  if not starting and v_stored.seen_at > new.seen_at - interval '10 seconds' then
    return v_stored;
  end if;

  insert into weir_private.periodic_jobs as p (name, cron, time_zone, job, changed_at, seen_at)
  values (new.name, new.cron, new.time_zone, new.job, new.seen_at, new.seen_at)
  on conflict on constraint periodic_jobs_pkey do update
  set cron = new.cron, time_zone = new.time_zone, job = new.job, seen_at = new.seen_at,
      changed_at = case when p.cron = new.cron and p.time_zone = new.time_zone then p.changed_at
                        else greatest(new.seen_at, p.last_tick_at) end,
      -- A tick that the old schedule still owes is kept.
      next_tick_at = case when p.cron = new.cron and p.time_zone = new.time_zone
                            or p.next_tick_at <= new.seen_at then p.next_tick_at end
  where starting or p.seen_at < new.seen_at - interval '1 minute'
     or (p.cron = new.cron and p.time_zone = new.time_zone and p.job = new.job);

  select * into v_stored from weir_private.periodic_jobs p where p.name = new.name;
  return v_stored;
end
$$;

create function weir.declare_periodic_jobs(schedules jsonb, starting boolean default false)
returns setof weir.periodic_turn
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_new weir_private.periodic_jobs;
  v_stored weir_private.periodic_jobs;
  v_turn weir.periodic_turn;
begin
  for v_item in
    select item from jsonb_array_elements(weir_private.valid_batch('schedules', schedules)) item
    order by item ->> 'name' collate "C"
  loop
    v_new := weir_private.parse_periodic_job(v_item, v_now);
    v_stored := weir_private.store_periodic_job(v_new, coalesce(starting, false));
    continue when v_stored.cron <> v_new.cron or v_stored.time_zone <> v_new.time_zone;
    v_turn.name := v_stored.name;
    v_turn.tick_after := case when v_stored.next_tick_at is null then v_stored.changed_at
                              when v_stored.next_tick_at <= v_now then v_now end;
    v_turn.seconds_left := greatest(extract(epoch from v_stored.next_tick_at - v_now), 0);
    return next v_turn;
  end loop;
end
$$;

comment on function weir.declare_periodic_jobs is
'A worker calls this about once a second with its schedules, each an object with `name`, `cron`,
`time_zone` and a `job` as for weir.enqueue_jobs. It passes `starting` the first time, which makes
its schedules replace others of their names. Returns a row for each of its schedules that holds.';

create function weir.tick_periodic_job(
  name text, cron text, time_zone text, next_tick_at timestamptz
) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_name text collate "C" := weir_private.valid_key('name', name);
  v_cron text := weir_private.valid_key('cron', cron);
  v_zone text := weir_private.valid_key('time_zone', time_zone);
  v_next timestamptz := weir_private.valid_instant('next_tick_at', next_tick_at);
  v_stored weir_private.periodic_jobs;
  v_now timestamptz;
  v_job_id bigint;
begin
  select * into v_stored from weir_private.periodic_jobs p
  where p.name = v_name and p.cron = v_cron and p.time_zone = v_zone for update;
  v_now := weir_private.now();

  if v_stored.next_tick_at is null and v_next > v_stored.changed_at then
    update weir_private.periodic_jobs p set next_tick_at = v_next where p.name = v_name;
  -- A next tick that has passed already would make up for the same downtime a second time.
  elsif v_stored.next_tick_at <= v_now and v_next > v_now then
    select job_id into v_job_id from weir.enqueue_jobs(jsonb_build_array(v_stored.job));
    update weir_private.periodic_jobs p
    set next_tick_at = v_next, last_tick_at = v_now, last_job_id = v_job_id
    where p.name = v_name;
  end if;
  return v_job_id;
end
$$;

comment on function weir.tick_periodic_job is
'If a tick of this schedule is due, enqueues one job, however many ticks were missed, and moves on
to `next_tick_at`. Returns the job''s id to one caller, and null to all others.';

create function weir.delete_periodic_job(name text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_name text collate "C" := weir_private.valid_key('name', name);
begin
  delete from weir_private.periodic_jobs p where p.name = v_name;
  return found;
end
$$;

comment on function weir.delete_periodic_job is
'Forgets a schedule, and returns whether there was one. A worker that has it declares it anew.';

create or replace function weir_private.old_jobs(at timestamptz) returns setof weir_private.jobs
language sql stable as $$
  select * from weir_private.jobs
  where phase in ('completed', 'skipped') and finished_at <= (
    select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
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
    insert into weir_private.credit_owners as o (owner, version, due_at)
    values (lock_owner.owner, ids, 'infinity')
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

create function weir_private.note_grant(owner text, bucket text, due_at timestamptz)
returns void language plpgsql as $$
begin
  update weir_private.credit_owners o
  set extras_in = array_remove(o.extras_in, bucket) || bucket,
      due_at = least(o.due_at, note_grant.due_at)
  where o.owner = note_grant.owner
    and (note_grant.due_at < o.due_at or (bucket = any (o.extras_in)) is not true);
end
$$;

create function weir_private.note_rule(owner text, bucket text, rule text, applies boolean)
returns void language plpgsql as $$
declare
  v_added jsonb := case when applies then jsonb_build_array(rule) else '[]' end;
begin
  update weir_private.credit_owners o
  set rules = jsonb_set(
    coalesce(o.rules, '{}'), array[bucket], (coalesce(o.rules -> bucket, '[]') - rule) || v_added)
  where o.owner = note_rule.owner and weir_private.has_rule(o.rules -> bucket, rule) <> applies;
end
$$;

create function weir_private.has_rule(rules jsonb, rule text) returns boolean
language sql immutable
return (rules ? rule) is true;

create function weir_private.is_up_to(
  created_at timestamptz, entry_id bigint, until_time timestamptz, until_id bigint
) returns boolean language sql immutable as $$
  select (created_at, entry_id)
    <= (coalesce(until_time, 'infinity'), coalesce(until_id, 9223372036854775807))
$$;

create function weir_private.last_subtotal(
  owner text, bucket text, until_time timestamptz default null, until_id bigint default null
) returns setof weir_private.credit_subtotals language sql stable as $$
  select * from weir_private.credit_subtotals s
  where s.owner = last_subtotal.owner and s.bucket = last_subtotal.bucket
    and weir_private.is_up_to(s.created_at, s.entry_id, until_time, until_id)
  order by s.created_at desc, s.entry_id desc limit 1
$$;

create function weir_private.entries_after(
  owner text, bucket text, after_time timestamptz, after_id bigint,
  until_time timestamptz default null, until_id bigint default null
) returns table (entry_id bigint, created_at timestamptz, amount bigint) language sql stable as $$
  select e.entry_id, e.created_at, e.amount from weir_private.credit_entries e
  where e.owner = entries_after.owner and e.bucket = entries_after.bucket
    and (e.created_at, e.entry_id) > (coalesce(after_time, '-infinity'), coalesce(after_id, 0))
    and weir_private.is_up_to(e.created_at, e.entry_id, until_time, until_id)
$$;

create function weir_private.ledger_sum(
  owner text, bucket text, until_time timestamptz default null, until_id bigint default null
) returns table (balance bigint)
language sql stable as $$
  select (coalesce(s.balance, 0) + coalesce(tail.total, 0))::bigint
  from (select) nothing
  left join weir_private.last_subtotal(owner, bucket, until_time, until_id) s on true
  cross join lateral (
    select sum(e.amount) as total
    from weir_private.entries_after(
      ledger_sum.owner, ledger_sum.bucket, s.created_at, s.entry_id, until_time, until_id) e
  ) tail
$$;

create function weir_private.default_guards() returns setof weir_private.credit_defaults
language sql stable as $$ select * from weir_private.credit_defaults $$;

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
    bucket := case when bucket is null then '' else weir_private.valid_name('bucket', bucket) end;
    insert into weir_private.credit_defaults as s (bucket, minimum_balance, allow_overdraft)
    values (bucket, minimum_balance, allow_overdraft)
    on conflict on constraint credit_defaults_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  else
    bucket := weir_private.bucket_or_default(bucket);
    perform weir_private.lock_owner(weir_private.valid_key('owner', owner) collate "C");
    perform weir_private.note_rule(owner collate "C", bucket, 'settings', true);
    insert into weir_private.credit_owner_settings as s
      (owner, bucket, minimum_balance, allow_overdraft)
    values (owner, bucket, minimum_balance, allow_overdraft)
    on conflict on constraint credit_owner_settings_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  end if;
end
$$;

create function weir.set_minimum_balance(
  owner text, minimum_balance bigint, bucket text default 'default'
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir.configure_credits(
    minimum_balance, bucket => bucket, owner => weir_private.valid_key('owner', owner),
    unset => '{minimum_balance}');
end
$$;

comment on function weir.set_minimum_balance is
'Sets how low one owner''s bucket may go; a negative minimum is a line of credit. Null removes it,
so that the bucket''s or everyone''s applies again.';

create function weir_private.read_defaults()
returns table (bucket text, minimum_balance bigint, allow_overdraft boolean)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select d.bucket, d.minimum_balance, d.allow_overdraft from weir_private.credit_defaults d
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_settings as
select null as owner, nullif(bucket collate "C", '') as bucket, minimum_balance, allow_overdraft
from weir_private.read_defaults()
where minimum_balance is not null or allow_overdraft is not null
union all
select owner, bucket, minimum_balance, allow_overdraft
from weir_private.credit_owner_settings
where minimum_balance is not null or allow_overdraft is not null;

set local citus.enable_ddl_propagation = off;

create function weir_private.valid_spender(spender text[]) returns text[]
language plpgsql immutable as $$
declare
  v_key text;
begin
  if array_ndims(spender) > 1 or cardinality(spender) > 8 then
    perform weir_private.bad_argument(
      'invalid_spender', 'spender must be a flat list of at most 8 keys',
      '{"argument": "spender"}');
  end if;
  foreach v_key in array coalesce(spender, '{}') loop
    if v_key is null then
      perform weir_private.bad_argument(
        'missing_argument', 'no key in spender may be null', '{"argument": "spender"}');
    end if;
    v_key := weir_private.valid_key('spender', v_key);
  end loop;
  return nullif(spender[:], '{}');  -- the slice makes it start at 1
end
$$;

create function weir_private.spender_in(value jsonb) returns text[]
language plpgsql immutable as $$
begin
  if value <> 'null'
     and (jsonb_typeof(value) <> 'array' or value @? 'strict $[*] ? (@.type() != "string")')
  then
    perform weir_private.bad_argument(
      'invalid_spender', 'spender must be a JSON array of strings', '{"argument": "spender"}');
  end if;
  return weir_private.valid_spender(
    array(select jsonb_array_elements_text(nullif(value, 'null'))));
end
$$;

create function weir_private.hashed_path(spender text[]) returns text
language plpgsql stable as $$
begin
  return encode(sha256(convert_to(spender::text, 'UTF8')), 'hex');
end
$$;

create function weir_private.path_of(spender text[]) returns text
language sql stable
return case
  when octet_length(spender::text) <= 500 then spender::text else weir_private.hashed_path(spender)
end;

create function weir_private.paths_of(spender text[]) returns text[]
language plpgsql stable as $$
declare
  v_paths text[] := array['{}'];
begin
  for v_depth in 1 .. coalesce(cardinality(spender), 0) loop
    v_paths := v_paths || weir_private.path_of(spender[:v_depth]);
  end loop;
  return v_paths;
end
$$;

create function weir_private.is_within(spender text[], prefix text[]) returns boolean
language sql immutable
return coalesce(spender[1:cardinality(prefix)], '{}') = prefix;

create function weir_private.is_spending(kind text, change bigint) returns boolean
language sql immutable
return change < 0 and kind in ('deduct', 'modify', 'hold', 'capture', 'transfer');

create function weir_private.spending(owner text, bucket text, since timestamptz, until timestamptz)
returns table (created_at timestamptz, spender text[], metadata jsonb, amount numeric)
language sql stable as $$
  select e.created_at, e.spender, e.metadata, -e.amount::numeric - (
    select coalesce(sum(r.amount), 0) from weir_private.credit_entries r
    where r.owner = spending.owner and r.refers_to = e.entry_id and r.kind = 'refund')
  from weir_private.credit_entries e
  where e.owner = spending.owner and e.bucket = spending.bucket
    and e.created_at >= since and e.created_at < until
    and weir_private.is_spending(e.kind, e.amount)
$$;

set local citus.enable_ddl_propagation = on;

alter type weir.credit_result add attribute denials jsonb;

alter type weir.credit_result add attribute retry_at timestamp with time zone;

comment on type weir.credit_result is
'`requested` is the signed change. `available` is what the bucket had when the guard decided, less
open holds. `balance` is what the call left. `entry_id` is null if no entry was written. `denials`
has every reason for a refusal, and `retry_at` is when they will all have lifted, if that is
known.';

set local citus.enable_ddl_propagation = off;

create function weir_private.new_credit_result(
  ok boolean, entry_id bigint, requested bigint, available bigint, minimum_balance bigint,
  balance bigint, replayed boolean default false, denials jsonb default '[]',
  retry_at timestamptz default null
) returns weir.credit_result language sql immutable
return row(
  ok, entry_id, requested, available, minimum_balance, balance, replayed, denials, retry_at);

create function weir_private.as_replay(shape anyelement, result jsonb) returns anyelement
language sql stable as $$
  select jsonb_populate_record(shape, '{"denials": []}' || result || '{"replayed": true}')
$$;

create function weir_private.checked_sum(balance bigint, change bigint) returns bigint
language sql immutable
return case
  when (balance < 0) <> (change < 0) then balance + change
  else weir_private.checked_bigint(balance::numeric + change)
end;

create or replace function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (grant_id bigint, expires_at timestamptz, remaining bigint, free bigint)
language sql stable as $$
  select g.grant_id, g.expires_at, g.remaining, greatest(g.remaining - reserved.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = live_grants.owner and p.grant_id = g.grant_id and p.held_until > at
  ) reserved
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

create function weir_private.record_draw(
  owner text, entry_id bigint, grant_id bigint, amount bigint, covers_debt boolean default false
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
  values (owner, entry_id, grant_id, covers_debt, amount);

  update weir_private.credit_grants g set remaining = g.remaining + amount
  where g.owner = record_draw.owner and g.grant_id = record_draw.grant_id;
end
$$;

create function weir_private.cover_debt(owner text, bucket text, entry_id bigint, balance bigint)
returns void language plpgsql as $$
declare
  v_grant record;
begin
  for v_grant in
    select g.grant_id, least(g.remaining, sum(g.remaining) over latest_first - greatest(balance, 0))
                         as excess
    from weir_private.credit_grants g
    where g.owner = cover_debt.owner and g.bucket = cover_debt.bucket and g.live
    window latest_first as (order by g.expires_at desc, g.grant_id desc rows unbounded preceding)
  loop
    if v_grant.excess > 0 then
      perform weir_private.record_draw(
        owner, entry_id, v_grant.grant_id, -v_grant.excess::bigint, covers_debt => true);
    end if;
  end loop;
end
$$;

create function weir_private.open_grant(
  owner text, bucket text, entry_id bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.note_grant(owner, bucket, due_at => expires_at);
  insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
  values (owner, entry_id, bucket, expires_at, 0);
end
$$;

create function weir_private.due_expiries(owner text, at timestamptz)
returns table (
  bucket text, grant_id bigint, from_allowance boolean, expired_at timestamptz, amount bigint
) language sql stable as $$
  select g.bucket, g.grant_id, g.from_allowance, step.instant, step.amount::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select instant, lag(kept, 1, g.remaining::numeric) over (order by instant) - kept as amount
    from (
      select instant, least(g.remaining, sum(freed) over ()
                                         - sum(freed) over (order by instant)) as kept
      from (
        select g.expires_at, 0
        union all
        select p.held_until, sum(p.amount) from weir_private.credit_pins p
        where p.owner = due_expiries.owner and p.grant_id = g.grant_id
          and p.held_until > g.expires_at
        group by p.held_until
      ) ends (instant, freed)
    ) shrinking
  ) step
  where g.owner = due_expiries.owner and g.live and g.expires_at <= at
    and step.instant <= at and step.amount > 0 and not (g.renews and step.instant = g.expires_at)
$$;

set local citus.enable_ddl_propagation = on;

alter type weir_private.account add attribute rules jsonb;

alter type weir_private.account add attribute grant_id bigint;

alter type weir_private.account add attribute grant_expires_at timestamp with time zone;

alter type weir_private.account add attribute grant_free bigint;

alter type weir_private.account add attribute defers boolean;

alter type weir_private.account add attribute drawn bigint;

alter type weir_private.account add attribute spent jsonb;

set local citus.enable_ddl_propagation = off;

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
  lock_row weir_private.credit_owners, bucket text, next_id bigint, now timestamptz
) returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
  v_last weir_private.credit_subtotals;
  v_has_defaults boolean;
begin
  select * into v_last from weir_private.last_subtotal(lock_row.owner, bucket);
  select (coalesce(v_last.balance, 0) + coalesce(sum(e.amount), 0))::bigint, count(*),
         max(e.created_at) filter (where e.entry_id = next_id - 1),
         lock_row.owner, stored_account.bucket, next_id, 0::bigint, false,
         exists (select from weir_private.default_guards())
  into v_account.balance, v_account.uncovered, v_account.at, v_account.owner,
       v_account.bucket, v_account.next_id, v_account.minimum_balance, v_account.allow_overdraft,
       v_has_defaults
  from weir_private.entries_after(lock_row.owner, bucket, v_last.created_at, v_last.entry_id) e;
  if v_account.at is null then  -- the owner's last entry is a subtotal's, or in another bucket
    v_account.at := case when v_last.entry_id = next_id - 1 then v_last.created_at
                         else weir_private.last_entry_time(lock_row.owner) end;
  end if;
  v_account.at := greatest(now, v_account.at);
  v_account.available := v_account.balance;
  if lock_row.extras_in is not null then
    v_account.has_grants := bucket = any (lock_row.extras_in);
  end if;
  if lock_row.rules is null and not v_has_defaults then
    return v_account;
  end if;

  v_account.rules := lock_row.rules -> bucket;
  if weir_private.has_rule(v_account.rules, 'holds') then
    select (v_account.balance - coalesce(sum(h.amount), 0))::bigint into v_account.available
    from weir_private.credit_holds h
    where h.owner = lock_row.owner and h.bucket = stored_account.bucket
      and h.captured is null and h.expires_at > v_account.at;
  end if;
  if v_has_defaults or weir_private.has_rule(v_account.rules, 'settings') then
    select g.minimum_balance, g.allow_overdraft
    into v_account.minimum_balance, v_account.allow_overdraft
    from weir_private.guard_of(lock_row.owner, bucket) g;
  end if;
  return v_account;
end
$$;

create or replace function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_now timestamptz;
begin
  loop
    update weir_private.credit_owners o set version = o.version + ids
    where o.owner = open_account.owner returning * into v_row;
    if not found then
      perform weir_private.lock_owner(owner, ids => 0);
      continue;
    end if;

    v_now := coalesce(v_now, weir_private.now());
    exit when v_now < v_row.due_at;
    -- Its entries take later ids, so the call then takes new ones, which keeps ids in ledger order.
    perform weir_private.catch_up(owner, v_now);
  end loop;
  return weir_private.stored_account(v_row, bucket, v_row.version - ids + 1, v_now);
end
$$;

create or replace function weir_private.view_account(owner text, bucket text, now timestamptz)
returns weir_private.account language plpgsql stable as $$
declare
  v_row weir_private.credit_owners;
  v_account weir_private.account;
  v_due bigint;
begin
  select * into v_row from weir_private.credit_owners o where o.owner = view_account.owner;
  v_row.owner := owner;
  v_account := weir_private.stored_account(v_row, bucket, null, now);

  if v_row.due_at <= now then
    v_due := weir_private.due_change(owner, bucket, now);
    v_account.balance := v_account.balance + v_due;
    v_account.available := v_account.available + v_due;
  end if;
  return v_account;
end
$$;

create function weir_private.save_draws(account weir_private.account) returns weir_private.account
language plpgsql as $$
begin
  update weir_private.credit_grants g set remaining = g.remaining - account.drawn
  where g.owner = account.owner and g.grant_id = account.grant_id;
  account.drawn := null;
  return account;
end
$$;

create function weir_private.take_from_grants(
  account weir_private.account, amount bigint, held_until timestamptz default null
) returns weir_private.account language plpgsql as $$
declare
  v_part bigint;
begin
  loop
    if (account.grant_free > 0) is not true then
      if account.drawn is not null then
        account := weir_private.save_draws(account);
      end if;
      exit when account.grant_id = 0;
      select g.grant_id, g.expires_at, g.free
      into account.grant_id, account.grant_expires_at, account.grant_free
      from weir_private.live_grants(account.owner, account.bucket, account.at) g
      where (g.expires_at, g.grant_id)
              > (coalesce(account.grant_expires_at, '-infinity'), coalesce(account.grant_id, 0))
        and g.free > 0
      order by g.expires_at, g.grant_id limit 1;
      if not found then
        account.grant_id := 0;
        exit;
      end if;
    end if;

    v_part := least(amount, account.grant_free);
    if held_until is null then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
      values (account.owner, account.next_id, account.grant_id, false, -v_part);
      account.drawn := coalesce(account.drawn, 0) + v_part;
    else
      insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
      values (account.owner, account.grant_id, account.next_id, v_part, held_until);
    end if;
    account.grant_free := account.grant_free - v_part;
    exit when amount = v_part;
    amount := amount - v_part;
  end loop;
  return account;
end
$$;

create function weir_private.pay_from_grants(account weir_private.account, amount bigint)
returns weir_private.account language plpgsql as $$
declare
  v_grant_id bigint;
begin
  if account.available = account.balance and account.defers is null then
    update weir_private.credit_grants g set remaining = g.remaining - amount
    where g.owner = account.owner and g.remaining >= amount and g.grant_id = (
      select f.grant_id from weir_private.credit_grants f
      where f.owner = account.owner and f.bucket = account.bucket and f.live
      order by f.expires_at, f.grant_id limit 1)
    returning g.grant_id into v_grant_id;
    if found then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
      values (account.owner, account.next_id, v_grant_id, false, -amount);
      return account;
    end if;
  end if;

  account := weir_private.take_from_grants(account, amount);
  if account.grant_id = 0 and account.available < account.balance then  -- the rest is reserved
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, account.balance);
  end if;
  return account;
end
$$;

create function weir_private.budget_used(budget weir_private.credit_budgets, at timestamptz)
returns bigint language sql immutable
return case when at < (budget).period_end then (budget).used else 0 end;

create function weir_private.budget_period_end(budget weir_private.credit_budgets, at timestamptz)
returns timestamptz language sql immutable
return case
  when at < (budget).period_end then (budget).period_end
  else weir_private.period_edge((budget).anchor, (budget).every, (budget).time_zone, at, 1)
end;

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

create function weir_private.budgets_on(owner text, bucket text, paths text[])
returns setof weir_private.credit_budgets language sql stable as $$
  select found.* from unnest(paths) wanted (path), lateral (
    select * from weir_private.credit_budgets b
    where b.owner = budgets_on.owner and b.bucket = budgets_on.bucket and b.path = wanted.path
    offset 0) found
$$;

create function weir_private.budget_denials(
  account weir_private.account, amount numeric, spender text[], except_hold bigint
) returns jsonb language plpgsql stable as $$
declare
  v_paths text[] := weir_private.paths_of(spender);
  v_all_held numeric := account.balance::numeric - account.available;
begin
  -- Nearly always there is room even for all the bucket's holds, whoever placed them.
  perform from weir_private.budgets_on(account.owner, account.bucket, v_paths) b
  where b.max - b.used - coalesce((account.spent -> b.path)::bigint, 0) < v_all_held + amount;
  if not found then
    return '[]'::jsonb;
  end if;

  return (
    select coalesce(jsonb_agg(weir_private.with_message(jsonb_strip_nulls(jsonb_build_object(
      'code', 'budget_exceeded', 'owner', b.owner, 'bucket', b.bucket, 'spender', b.spender,
      'every', weir_private.duration_text(b.every), 'requested', -amount, 'max', b.max,
      'used', so_far.used, 'held', held,
      'retry_at', case when amount <= b.max then
        weir_private.utc_text(weir_private.budget_period_end(b, account.at)) end
    ))) order by cardinality(b.spender), b.every), '[]')
    from weir_private.budgets_on(account.owner, account.bucket, v_paths) b,
         weir_private.held_by(b.owner, b.bucket, b.spender, account.at, except_hold) held,
         lateral (select weir_private.budget_used(b, account.at)
                         + coalesce((account.spent -> b.path)::numeric, 0)) so_far (used)
    where so_far.used + held + amount > b.max);
end
$$;

create function weir_private.count_spending(
  account weir_private.account, paths text[], amount bigint
) returns void language plpgsql as $$
declare
  v_path text collate "C";
begin
  foreach v_path in array paths loop
    update weir_private.credit_budgets b
    set used = weir_private.budget_used(row(b.*), account.at) + amount,
        period_end = weir_private.budget_period_end(row(b.*), account.at)
    where b.owner = account.owner and b.bucket = account.bucket and b.path = v_path;
    if weir_private.has_rule(account.rules, 'budget_watches') then
      perform weir_private.check_budget_watches(account.owner, account.bucket, v_path);
    end if;
  end loop;
end
$$;

create function weir_private.save_spending(account weir_private.account)
returns weir_private.account language plpgsql as $$
begin
  perform weir_private.count_spending(account, array[s.key], s.value::bigint)
  from jsonb_each(account.spent) s;
  account.spent := null;
  return account;
end
$$;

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

create function weir_private.refund_budgets(deduction weir_private.credit_entries, amount bigint)
returns void language plpgsql as $$
declare
  v_path text collate "C";
begin
  foreach v_path in array weir_private.paths_of(deduction.spender) loop
    update weir_private.credit_budgets b set used = b.used - amount
    where b.owner = deduction.owner and b.bucket = deduction.bucket and b.path = v_path
      and weir_private.is_spending(deduction.kind, deduction.amount)
      and b.period_end
        = weir_private.period_edge(b.anchor, b.every, b.time_zone, deduction.created_at, 1);
    if found then
      perform weir_private.check_budget_watches(deduction.owner, deduction.bucket, v_path);
    end if;
  end loop;
end
$$;

create function weir_private.check_write(
  description text, metadata jsonb, idempotency_key text, allow_overdraft boolean, spender text[],
  caller name
) returns text[] language plpgsql as $$
begin
  if weir_private.valid_notes(description, metadata, idempotency_key) and allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
  return case when spender is not null then weir_private.valid_spender(spender) end;
end
$$;

create function weir_private.post_to_grant(
  account weir_private.account, change bigint, grant_id bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  if expires_at is not null then
    grant_id := account.next_id;
    perform weir_private.open_grant(account.owner, account.bucket, grant_id, expires_at);
  end if;
  perform weir_private.record_draw(account.owner, account.next_id, grant_id, change);
  if change > 0 and account.balance < change then
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, account.balance);
  end if;
end
$$;

create function weir_private.save_account(account weir_private.account) returns weir_private.account
language sql
return case
  when (account).spent is null then
    case when (account).drawn is null then account else weir_private.save_draws(account) end
  when (account).drawn is null then weir_private.save_spending(account)
  else weir_private.save_spending(weir_private.save_draws(account))
end;

create function weir_private.post_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text default null,
  metadata jsonb default null,
  spender text[] default null,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null,
  grant_id bigint default null
) returns weir_private.account language plpgsql as $$
begin
  account.balance := account.balance + change;
  account.available := account.available + change;
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata,
    expires_at, refers_to, other_owner, spender)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner, spender);

  account.uncovered := account.uncovered + 1;
  if account.uncovered >= weir_private.subtotal_spacing() then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, account.balance, account.owner, account.bucket);
    account.uncovered := 0;
  end if;

  if not (grant_id, expires_at) is null then
    perform weir_private.post_to_grant(account, change, grant_id, expires_at);
  elsif account.has_grants then
    if change < 0 and kind not in ('transfer', 'revoke') then
      account := weir_private.pay_from_grants(account, -change);
    end if;
  end if;
  if account.rules is not null then
    if weir_private.has_rule(account.rules, 'watches') and not weir_private.may_be_offset(kind) then
      perform weir_private.check_watches(
        account.owner, account.bucket, account.balance, account.at);
    end if;
    if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change)
    then
      if account.defers then
        account.spent := weir_private.add_spending(account.spent, spender, -change::numeric);
      else
        perform weir_private.count_spending(account, weir_private.paths_of(spender), -change);
      end if;
    end if;
  end if;
  account.next_id := account.next_id + 1;
  if (account.drawn, account.spent) is null then
    return account;
  -- The sums are copied with each entry, so even a batch saves them before they grow large.
  elsif account.defers and (pg_column_size(account.spent) > 2000) is not true then
    return account;
  end if;
  return weir_private.save_account(account);
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_entries as
select
  entry_id, owner, bucket, amount, kind, description, metadata, created_at,
  expires_at, refers_to, other_owner, spender
from weir_private.credit_entries;

comment on view weir.credit_entries is
'The ledger. `kind` is add, deduct, modify, set, capture, refund, revoke, transfer, allowance or
expiry. `refers_to` is the hold captured, the deduction refunded, the addition that was revoked,
adjusted or expired, or the entry of `other_owner` in a transfer.';

create type weir_private.renewal as (
  at timestamptz,
  change bigint,     -- to the balance
  leftover bigint,   -- of the grant that this step replaces; null if the grant goes on
  remaining bigint,  -- of the allowance, after the step
  allowance weir_private.credit_allowances  -- after the step
);

set local citus.enable_ddl_propagation = off;

create function weir_private.carried(
  allowance weir_private.credit_allowances, "position" numeric, periods bigint
) returns bigint language sql immutable
return least("position" + (periods - 1) * (allowance).amount::numeric, (allowance).rollover_max);

create function weir_private.renewed(
  allowance weir_private.credit_allowances, number bigint, carried bigint
) returns weir_private.credit_allowances language plpgsql immutable as $$
begin
  allowance.period_start := weir_private.period_start(
    allowance.anchor, allowance.every, allowance.time_zone, number);
  allowance.period_end := weir_private.period_start(
    allowance.anchor, allowance.every, allowance.time_zone, number + 1);
  allowance.period_amount := allowance.amount;
  allowance.used_earlier := 0;
  allowance.rollover := greatest(carried, 0);
  allowance.granted := allowance.amount + allowance.rollover;
  return allowance;
end
$$;

create function weir_private.excess(allowance weir_private.credit_allowances) returns bigint
language sql immutable
return (allowance).granted + (allowance).used_earlier - (allowance).period_amount
  - (allowance).rollover;

create function weir_private.held_excess(allowance weir_private.credit_allowances)
returns setof weir_private.credit_pins language sql stable as $$
  select * from weir_private.credit_pins p
  where weir_private.excess(allowance) > 0
    and p.owner = allowance.owner and p.grant_id = allowance.grant_id
$$;

create function weir_private.due_renewals(
  allowance weir_private.credit_allowances, until timestamptz, each_change boolean default false
) returns setof weir_private.renewal language plpgsql stable as $$
declare
  v_step weir_private.renewal;
  v_position bigint;
  v_reserved bigint;  -- by holds that outlast the stored period
  v_freed record;
  v_first bigint;
  v_last bigint;
  v_carried bigint;
  v_kept bigint;
  v_taken bigint;
begin
  select coalesce(g.remaining, least(ledger.balance, 0)), coalesce(g.remaining - g.free, 0)
  into v_position, v_reserved
  from weir_private.ledger_sum(allowance.owner, allowance.bucket) ledger
  left join weir_private.live_grants(allowance.owner, allowance.bucket, allowance.period_end) g
    on g.expires_at = allowance.period_end and g.grant_id = allowance.grant_id;

  for v_freed in
    select d.expired_at as at, d.amount from weir_private.due_expiries(allowance.owner, until) d
    where d.bucket = allowance.bucket and d.from_allowance
    union all
    select p.held_until, 0 from weir_private.held_excess(allowance) p where p.held_until < until
    union all
    select until, 0
    order by at, amount desc
  loop
    while allowance.period_end <= v_freed.at loop
      v_position := v_position - v_reserved;
      v_reserved := 0;
      v_first := weir_private.period_number(
        allowance.anchor, allowance.every, allowance.time_zone, allowance.period_end);
      v_last := case
        when each_change
          and weir_private.carried(allowance, v_position, 1) + allowance.amount <> v_position
        then v_first
        else weir_private.period_number(
          allowance.anchor, allowance.every, allowance.time_zone, v_freed.at)
      end;
      v_carried := weir_private.carried(allowance, v_position, v_last - v_first + 1);

      v_step.at := allowance.period_end;
      v_step.change := v_carried + allowance.amount - v_position;
      v_step.leftover := case when v_position < allowance.granted then greatest(v_position, 0) end;
      allowance := weir_private.renewed(allowance, v_last, v_carried);
      v_position := v_position + v_step.change;
      v_step.remaining := greatest(v_position, 0);
      v_step.allowance := allowance;
      return next v_step;
    end loop;

    v_kept := greatest(least(v_freed.amount, allowance.rollover_max - allowance.rollover), 0);
    allowance.rollover := allowance.rollover + v_kept;
    allowance.granted := allowance.granted + v_kept;
    v_position := v_position + v_kept;
    v_taken := 0;
    if weir_private.excess(allowance) > 0 then
      select greatest(
        least(weir_private.excess(allowance), v_position - coalesce(sum(p.amount), 0)), 0)
      into v_taken from weir_private.held_excess(allowance) p where p.held_until > v_freed.at;
      allowance.granted := allowance.granted - v_taken;
      v_position := v_position - v_taken;
    end if;

    if v_kept + v_taken > 0 then
      v_step.change := v_kept - v_taken;
      v_step.at := v_freed.at;
      v_step.leftover := null;
      v_step.remaining := v_position;
      v_step.allowance := allowance;
      return next v_step;
    end if;
  end loop;
end
$$;

create function weir_private.fund_allowance(
  account weir_private.account, allowance weir_private.credit_allowances, change bigint
) returns weir_private.account language plpgsql as $$
begin
  if change <> 0 and allowance.grant_id is null then
    allowance.grant_id := account.next_id;
    account := weir_private.post_entry(
      account, 'allowance', change, expires_at => allowance.period_end);
  elsif change <> 0 then
    account := weir_private.post_entry(
      account, 'allowance', change, refers_to => allowance.grant_id,
      grant_id => allowance.grant_id);
  end if;

  update weir_private.credit_grants g
  set expires_at = allowance.period_end, from_allowance = true, renews = not allowance.cancelled
  where g.owner = allowance.owner and g.grant_id = allowance.grant_id;
  update weir_private.credit_allowances a
  set amount = allowance.amount, every = allowance.every, anchor = allowance.anchor,
      time_zone = allowance.time_zone, rollover_max = allowance.rollover_max,
      cancelled = allowance.cancelled, period_start = allowance.period_start,
      period_end = allowance.period_end, period_amount = allowance.period_amount,
      rollover = allowance.rollover, granted = allowance.granted,
      used_earlier = allowance.used_earlier, grant_id = allowance.grant_id
  where a.owner = allowance.owner and a.bucket = allowance.bucket;
  return account;
end
$$;

create function weir_private.record_renewal(account weir_private.account, step weir_private.renewal)
returns weir_private.account language plpgsql as $$
declare
  v_allowance weir_private.credit_allowances := step.allowance;
begin
  select a.grant_id into v_allowance.grant_id from weir_private.credit_allowances a
  where a.owner = account.owner and a.bucket = account.bucket;

  if step.leftover is not null then
    if step.leftover > 0 then
      account := weir_private.post_expiry(account, v_allowance.grant_id, step.leftover);
    end if;
    update weir_private.credit_grants g set renews = false
    where g.owner = account.owner and g.grant_id = v_allowance.grant_id;
    v_allowance.grant_id := null;
  end if;
  return weir_private.fund_allowance(
    account, v_allowance, step.change + coalesce(step.leftover, 0));
end
$$;

create function weir_private.due_change(owner text, bucket text, at timestamptz) returns bigint
language plpgsql stable as $$
begin
  at := least(at, '9999-12-31 00:00+00');
  return (
    select coalesce(sum(r.change), 0)
    from weir_private.credit_allowances a, weir_private.due_renewals(row(a.*), due_change.at) r
    where a.owner = due_change.owner and a.bucket = due_change.bucket and not a.cancelled
  ) - (
    select coalesce(sum(d.amount), 0) from weir_private.due_expiries(owner, at) d
    where d.bucket = due_change.bucket);
end
$$;

create function weir_private.post_expiry(
  account weir_private.account, grant_id bigint, amount bigint
) returns weir_private.account language sql
return weir_private.post_entry(
  account, 'expiry', -amount, refers_to => grant_id, grant_id => grant_id);

create function weir_private.next_credit_event(owner text, at timestamptz) returns timestamptz
language plpgsql stable as $$
begin
  return least(
    'infinity',
    (select min(a.period_end) from weir_private.credit_allowances a
     where a.owner = next_credit_event.owner and not a.cancelled),
    (select min(p.held_until)
     from weir_private.credit_allowances a, weir_private.held_excess(row(a.*)) p
     where a.owner = next_credit_event.owner and not a.cancelled and p.held_until > at),
    (select g.expires_at from weir_private.credit_grants g
     where g.owner = next_credit_event.owner and g.live and g.expires_at > at
     order by g.expires_at limit 1),
    (select min(p.held_until) from weir_private.credit_grants g
     join weir_private.credit_pins p on p.owner = g.owner and p.grant_id = g.grant_id
     where g.owner = next_credit_event.owner and g.live and g.expires_at <= at
       and p.held_until > at));
end
$$;

create function weir_private.catch_up(
  owner text, at timestamptz, renews boolean default true, not_before timestamptz default null
) returns void language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_due record;
  v_next_id bigint;
  v_account weir_private.account;
begin
  select * into v_row from weir_private.credit_owners o where o.owner = catch_up.owner;
  v_next_id := v_row.version + 1;

  for v_due in
    select d.bucket, d.expired_at as at, d.grant_id, d.amount, null::bigint as place,
           null::weir_private.renewal as renewal
    from weir_private.due_expiries(owner, at) d
    union all
    select a.bucket, (r.step).at, null, null, r.place, r.step
    from weir_private.credit_allowances a, lateral (
      select step, row_number() over ()
      from weir_private.due_renewals(row(a.*), catch_up.at, each_change => true) step
    ) r (step, place)
    where a.owner = catch_up.owner and not a.cancelled and renews
    order by at, bucket, grant_id, place
  loop
    if v_account.bucket is distinct from v_due.bucket then
      v_account := weir_private.stored_account(v_row, v_due.bucket, v_next_id, v_due.at);
    end if;
    v_account.at := greatest(v_account.at, v_due.at, not_before);
    v_account := case
      when v_due.place is null then
        weir_private.post_expiry(v_account, v_due.grant_id, v_due.amount)
      else weir_private.record_renewal(v_account, v_due.renewal)
    end;
    v_next_id := v_account.next_id;
  end loop;

  update weir_private.credit_owners o
  set version = v_next_id - 1, due_at = weir_private.next_credit_event(catch_up.owner, at)
  where o.owner = catch_up.owner;
  if v_row.rules is not null then
    perform weir_private.review_watches(owner, v_row.version, at);
  end if;
end
$$;

create function weir_private.balance_after_expiries(
  account weir_private.account, rolls_over boolean
) returns bigint language plpgsql as $$
begin
  if not rolls_over then
    perform weir_private.catch_up(
      account.owner, account.at, renews => false, not_before => account.at);
  end if;
  if rolls_over or weir_private.has_rule(account.rules, 'allowance') then
    perform weir_private.catch_up(account.owner, account.at, not_before => account.at);
  end if;
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;

create function weir_private.read_currencies()
returns table (bucket text, currency text, scale integer)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select c.bucket, c.currency, c.scale from weir_private.credit_currencies c
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.money_buckets as
select bucket collate "C" as bucket, currency collate "C" as currency, scale
from weir_private.read_currencies();

set local citus.enable_ddl_propagation = off;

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
  if exists (select 1 from weir_private.credit_entries e where e.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_holds h where h.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_allowances a where a.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_budgets b where b.bucket = v_new.bucket) then
    perform weir_private.bad_argument(
      'currency_fixed',
      format('bucket %s has amounts in it, so its currency and scale are fixed',
             weir_private.quoted(bucket)));
  end if;
  insert into weir_private.credit_currencies (bucket, currency, scale)
  values (v_new.bucket, v_new.currency, v_new.scale);
end
$$;

comment on function weir.configure_money is
'Gives a bucket, for all owners, a currency and a number of decimals. They are fixed once the bucket
has entries, holds, allowances or budgets.';

create function weir_private.lock_currency(bucket text) returns void
language plpgsql as $$
begin
  perform from weir_private.credit_currencies c where c.bucket = lock_currency.bucket for key share;
end
$$;

create function weir_private.unit_of(kept weir_private.credit_currencies) returns numeric
language sql immutable
return ('1e-' || (kept).scale::text)::numeric;

create or replace function weir_private.minor_unit(bucket text, currency text) returns numeric
language plpgsql stable as $$
declare
  v_kept weir_private.credit_currencies;
begin
  select * into v_kept from weir_private.credit_currencies c where c.bucket = minor_unit.bucket;
  if not found then
    perform weir_private.bad_argument(
      'not_a_money_bucket',
      format('bucket %s has no currency; see weir.configure_money', weir_private.quoted(bucket)));
  elsif v_kept.currency <> weir_private.valid_name('currency', currency) then
    perform weir_private.bad_argument(
      'currency_mismatch',
      format('bucket %s holds %s, not %s', weir_private.quoted(bucket),
             weir_private.quoted(v_kept.currency), weir_private.quoted(currency)));
  end if;
  return weir_private.unit_of(v_kept);
end
$$;

create function weir_private.find_currency(bucket text) returns weir_private.credit_currencies
language plpgsql stable as $$
declare
  v_kept weir_private.credit_currencies;
begin
  select * into v_kept from weir_private.credit_currencies c where c.bucket = find_currency.bucket;
  return v_kept;
end
$$;

create function weir_private.amount_text(kept weir_private.credit_currencies, amount numeric)
returns text language sql immutable
return coalesce(
  (amount * weir_private.unit_of(kept))::text || ' ' || (kept).currency, amount::text);

create function weir_private.denials_in_units(denials jsonb, unit numeric) returns jsonb
language sql stable as $$
  select coalesce(jsonb_agg(denial || (
    select jsonb_object_agg(key, value::numeric * unit) from jsonb_each(denial)
    where jsonb_typeof(value) = 'number') order by place), '[]')
  from jsonb_array_elements(denials) with ordinality d (denial, place)
$$;

create function weir.to_minor_units(amount numeric, currency text, bucket text default 'default')
returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  if not current_setting('transaction_read_only')::boolean then
    perform weir_private.lock_currency(v_bucket);
  end if;
  return weir_private.in_minor_units(amount, weir_private.minor_unit(v_bucket, currency));
end
$$;

comment on function weir.to_minor_units is
'An amount of money as the bucket''s ledger counts it, for any credit function to take: 1.50 is 150
at a scale of 2. Raises if the bucket holds another currency, or the amount would need rounding.';

create function weir.in_currency(answer jsonb, currency text, bucket text default 'default')
returns jsonb
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_unit numeric :=
    weir_private.minor_unit(weir_private.bucket_or_default(bucket) collate "C", currency);
begin
  if jsonb_typeof(answer) = 'number' then
    return to_jsonb(answer::numeric * v_unit);
  elsif jsonb_typeof(answer) is distinct from 'object' then
    return answer;
  end if;

  if answer -> 'denials' <> '[]' and jsonb_typeof(answer -> 'denials') = 'array' then
    answer := jsonb_set(
      answer, '{denials}', weir_private.denials_in_units(answer -> 'denials', v_unit));
  end if;
  return answer || (
    select coalesce(jsonb_object_agg(name, (answer -> name)::numeric * v_unit), '{}')
    from unnest(array[
      'amount', 'available', 'balance', 'below', 'captured', 'held', 'max', 'minimum_balance',
      'next_amount', 'remaining', 'requested', 'rollover', 'rollover_max', 'unpaid', 'used']) name
    where jsonb_typeof(answer -> name) = 'number');
end
$$;

comment on function weir.in_currency is
'A credit function''s answer, or a row of a credit view, as JSON in whole currency units. It
converts the amounts and the denials, and leaves ids and metadata alone.';

create function weir.id_in_bucket(owner text, id bigint, bucket text default 'default')
returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_wanted text collate "C" := weir_private.bucket_or_default(bucket);
  v_actual text collate "C";
begin
  select e.bucket into v_actual from weir_private.credit_entries e
  where e.owner = v_owner and e.entry_id = id
  union all
  select h.bucket from weir_private.credit_holds h where h.owner = v_owner and h.hold_id = id;

  if v_actual <> v_wanted then
    perform weir_private.bad_argument(
      'wrong_bucket',
      format('entry or hold %s is in bucket %s, not %s', id, weir_private.quoted(v_actual),
             weir_private.quoted(v_wanted)));
  end if;
  return id;
end
$$;

comment on function weir.id_in_bucket is
'Returns the id of an entry or a hold, or raises if it is in another of the owner''s buckets, where
an amount from weir.to_minor_units would mean something else.';

create function weir_private.with_message(denial jsonb) returns jsonb
language plpgsql stable as $$
declare
  v_bucket text collate "C" := denial ->> 'bucket';
  v_money weir_private.credit_currencies := weir_private.find_currency(v_bucket);
  v_place text := format(
    '%s%s in bucket %s: tried to take %s', weir_private.quoted(denial ->> 'owner'),
    ', spender ' || nullif(denial ->> 'spender', '[]'), weir_private.quoted(v_bucket),
    weir_private.amount_text(v_money, -(denial -> 'requested')::numeric));
begin
  return denial || jsonb_build_object('message', case denial ->> 'code'
    when 'insufficient_credits' then format(
      'insufficient credits for %s, but %s is available%s%s', v_place,
      weir_private.amount_text(v_money, (denial -> 'available')::numeric),
      ' and the minimum is '
        || weir_private.amount_text(v_money, nullif((denial -> 'minimum_balance')::numeric, 0)),
      '; another ' || weir_private.amount_text(v_money, (denial -> 'expiring')::numeric)
        || ' cannot be transferred, because it expires')
    else format(
      'budget exceeded for %s, but %s of %s per %s is used%s', v_place,
      weir_private.amount_text(v_money, (denial -> 'used')::numeric),
      weir_private.amount_text(v_money, (denial -> 'max')::numeric), denial ->> 'every',
      ' and ' || weir_private.amount_text(v_money, nullif((denial -> 'held')::numeric, 0))
        || ' is held')
  end);
end
$$;

create function weir_private.affordable_at(account weir_private.account, change bigint)
returns timestamptz language plpgsql stable as $$
declare
  v_renewal timestamptz;
begin
  select greatest(
    a.period_end, case when a.period_end <= account.at then
      weir_private.period_edge(a.anchor, a.every, a.time_zone, account.at, 1) end)
  into v_renewal from weir_private.credit_allowances a
  where a.owner = account.owner and a.bucket = account.bucket and not a.cancelled;

  if found then
    account := weir_private.view_account(account.owner, account.bucket, v_renewal);
    return case when weir_private.passes_guard(account, change, false) then v_renewal end;
  end if;
  return null;
end
$$;

create function weir_private.shortfall(account weir_private.account, kind text, change bigint)
returns jsonb language plpgsql stable as $$
begin
  return weir_private.with_message(jsonb_strip_nulls(jsonb_build_object(
    'code', 'insufficient_credits', 'owner', account.owner, 'bucket', account.bucket,
    'requested', change, 'available', account.available, 'minimum_balance', account.minimum_balance,
    'retry_at', case when kind <> 'transfer' and weir_private.has_rule(account.rules, 'allowance')
      then weir_private.utc_text(weir_private.affordable_at(account, change)) end)));
end
$$;

create function weir_private.list_denials(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean, spender text[],
  except_hold bigint
) returns jsonb language plpgsql stable as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change) then
    v_denials := weir_private.budget_denials(account, -change::numeric, spender, except_hold);
  end if;
  if not weir_private.passes_guard(account, change, allow_overdraft) then
    v_denials := v_denials || weir_private.shortfall(account, kind, change);
  end if;
  return nullif(v_denials, '[]');
end
$$;

create function weir_private.denials_of(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean, spender text[]
) returns jsonb language sql stable
return case
  when weir_private.has_rule((account).rules, 'budgets')
    or not weir_private.passes_guard(account, change, allow_overdraft)
  then weir_private.list_denials(account, kind, change, allow_overdraft, spender, null)
end;

create or replace function weir_private.credit_accepted(
  account weir_private.account, change bigint, entry_id bigint
) returns weir.credit_result language sql immutable
return weir_private.new_credit_result(
  ok => true, entry_id => entry_id, requested => change, available => (account).available,
  minimum_balance => (account).minimum_balance,
  balance => weir_private.checked_sum((account).balance, change));

create function weir_private.raise_denials(denials jsonb) returns void
language sql as $$
  select weir_private.refuse(
    case denials -> 0 ->> 'code' when 'budget_exceeded' then 'WR006' else 'WR001' end,
    denials -> 0 || jsonb_build_object(
      'denials', denials, 'retry_at', weir_private.utc_text(weir_private.lifted_at(denials))))
$$;

create function weir_private.refuse_change(
  account weir_private.account, change bigint, denials jsonb, raising boolean
) returns weir.credit_result language plpgsql as $$
begin
  if raising then
    perform weir_private.raise_denials(denials);
  end if;
  return weir_private.new_credit_result(
    ok => false, entry_id => null, requested => change, available => account.available,
    minimum_balance => account.minimum_balance, balance => account.balance, denials => denials,
    retry_at => weir_private.lifted_at(denials));
end
$$;

create function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null,
  spender text[] default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_account weir_private.account := weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now());
  v_spender text[] := weir_private.valid_spender(spender);
  v_denials jsonb :=
    weir_private.denials_of(v_account, 'deduct' collate "C", v_change, allow_overdraft, v_spender);
begin
  if v_denials is null then
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.refuse_change(v_account, v_change, v_denials, raising => false);
end
$$;

comment on function weir.check_deduction is
'What weir.try_deduct_credits would answer now. Takes no lock and writes nothing.';

create function weir_private.credit_request(
  operation text, bucket text, amount bigint, target text default null, spender text[] default null
) returns jsonb language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', operation, 'bucket', bucket, 'amount', amount, 'target', target,
  'spender', spender));

create or replace function weir_private.replay(
  shape anyelement, owner text, idempotency_key text, request jsonb
) returns anyelement language plpgsql as $$
declare
  v_first weir_private.credit_requests;
begin
  select * into v_first from weir_private.credit_requests r
  where r.owner = replay.owner and r.idempotency_key = replay.idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(idempotency_key, v_first.request, request);
  return weir_private.as_replay(shape, v_first.result);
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

create function weir_private.change_credits(
  operation text, owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, expires_at timestamptz, spender text[],
  caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_change bigint;
  v_denials jsonb;
  v_result weir.credit_result;
begin
  if (amount > 0) is not true then
    amount := weir_private.valid_amount(operation, amount);
  end if;
  if not (description, metadata, idempotency_key, allow_overdraft, spender) is null then
    spender := weir_private.check_write(
      description, metadata, idempotency_key, allow_overdraft, spender, caller);
  end if;

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));

  if idempotency_key is not null then
    v_request := weir_private.credit_request(operation, v_account.bucket, amount, null, spender);
    v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
    if v_result.replayed then
      return v_result;
    end if;
  end if;

  if operation = 'set' then
    v_change := weir_private.checked_bigint(amount::numeric - v_account.balance);
  else
    v_change := case operation when 'deduct' then -amount else amount end;
  end if;
  v_denials := weir_private.denials_of(v_account, operation, v_change, allow_overdraft, spender);
  if v_denials is not null then
    return weir_private.refuse_change(v_account, v_change, v_denials, raising);
  elsif expires_at is not null then
    expires_at := weir_private.valid_future('expires_at', expires_at, v_account.at);
  end if;

  v_result := weir_private.credit_accepted(
    v_account, v_change, case when v_change <> 0 then v_account.next_id end);
  if v_change <> 0 then
    v_account := weir_private.post_entry(
      v_account, operation, v_change, description, metadata, spender, expires_at);
  end if;
  if idempotency_key is not null then
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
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
    expires_at, spender => null, caller => null, raising => true);
end
$$;

comment on function weir.add_credits is
'Adds a positive amount. With `expires_at`, what is left of it then leaves the balance.';

create function weir_caller.deduct_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, spender text[], raising boolean
) returns weir.credit_result language sql
return weir_private.change_credits(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.deduct_credits is
'Deducts a positive amount. Raises WR006 if a budget of the spender has no room for it, or else
WR001 if it would leave the bucket below its minimum.';

create function weir.try_deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_deduct_credits is
'Like weir.deduct_credits, but returns a refusal as a row with `ok` false.';

create function weir_caller.modify_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, spender text[], raising boolean
) returns weir.credit_result language sql
return weir_private.change_credits(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.modify_credits is
'Applies a signed, non-zero amount. A negative one meets the guard.';

create function weir.try_modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.credit_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_credits(
    owner, amount, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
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
  allow_overdraft, null, null, current_user, raising);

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

create or replace function weir.credit_balance(
  owner text, bucket text default 'default', as_of timestamptz default null
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_at timestamptz := coalesce(as_of, weir_private.now());
  v_balance bigint;
  v_due_at timestamptz;
begin
  select ledger.balance, (select o.due_at from weir_private.credit_owners o where o.owner = v_owner)
  into v_balance, v_due_at
  from weir_private.ledger_sum(v_owner, v_bucket, as_of) ledger;

  if v_due_at <= v_at then
    return v_balance + weir_private.due_change(v_owner, v_bucket, v_at);
  end if;
  return v_balance;
end
$$;

create or replace function weir.credit_buckets(owner text) returns setof text
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := '';
begin
  loop
    select e.bucket into v_bucket from weir_private.credit_entries e
    where e.owner = v_owner and e.bucket > v_bucket order by e.bucket limit 1;
    exit when not found;
    return next v_bucket;
  end loop;
end
$$;

create function weir.credit_accounts(
  after_owner text default '', after_bucket text default '', max_accounts integer default 100
) returns table (owner text, bucket text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  owner := coalesce(after_owner, '');
  bucket := coalesce(after_bucket, '');
  for place in 1 .. weir_private.valid_number('max_accounts', coalesce(max_accounts, 100), 1, 10000)
  loop
    select e.owner, e.bucket into owner, bucket from weir_private.credit_entries e
    where (e.owner, e.bucket) > (credit_accounts.owner, credit_accounts.bucket)
    order by e.owner, e.bucket limit 1;
    exit when not found;
    return next;
  end loop;
end
$$;

comment on function weir.credit_accounts is
'A page of the owners and buckets that have entries, in order. For the next page, pass the last row.
It does not read the entries.';

set local citus.enable_ddl_propagation = on;

alter type weir.statement_line add attribute spender text[] collate "default";

set local citus.enable_ddl_propagation = off;

create or replace function weir.credit_statement(
  owner text,
  bucket text default 'default',
  after_entry_id bigint default null,
  max_entries integer default 100,
  newest_first boolean default false
) returns setof weir.statement_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_count bigint := weir_private.valid_number('max_entries', coalesce(max_entries, 100), 1, 10000);
  v_time timestamptz := case when newest_first then 'infinity'::timestamptz else '-infinity' end;
  v_id bigint := coalesce(after_entry_id, 0);
begin
  if v_id <> 0 then
    v_time := (weir_private.find_entry(v_owner, v_id)).created_at;
  end if;

  return query
  with page as (
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first is not true
       and (e.created_at, e.entry_id) > (v_time, v_id)
     order by e.created_at, e.entry_id limit v_count)
    union all
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first
       and (e.created_at, e.entry_id) < (v_time, v_id)
     order by e.created_at desc, e.entry_id desc limit v_count)
  ), opening as materialized (
    select ledger.balance
    from (select min(p.created_at), min(p.entry_id) from page p) first (created_at, entry_id),
         weir_private.ledger_sum(v_owner, v_bucket, first.created_at, first.entry_id - 1) ledger
  )
  select p.entry_id, p.bucket collate "default", p.amount,
         (opening.balance + sum(p.amount) over (order by p.entry_id))::bigint,
         p.kind, p.description, p.metadata, p.created_at, p.spender collate "default"
  from page p, opening
  order by case when newest_first then -p.entry_id else p.entry_id end;
end
$$;

comment on function weir.credit_statement is
'A page of a bucket''s entries with a running balance. For the next page, pass the last line''s id
as `after_entry_id`. An expiry or a renewal gets its line with the owner''s next write.';

set local citus.enable_ddl_propagation = on;

create type weir.usage_line as (
  period_start timestamptz,
  period_end timestamptz,
  spender text[],
  value text,
  amount numeric,
  entries bigint
);

comment on type weir.usage_line is
'What one group spent in one period, less refunds, and in how many entries. `spender` is set in a
report by spender, and `value` in one by a metadata key; it is null for entries without that key.';

set local citus.enable_ddl_propagation = off;

create function weir_private.period_edges(
  since timestamptz, until timestamptz, every interval, time_zone text
) returns timestamptz[] language plpgsql as $$
declare
  v_anchor timestamptz := weir_private.calendar_anchor(time_zone);
  v_first bigint := weir_private.period_number(v_anchor, every, time_zone, since);
  v_last bigint :=
    weir_private.period_number(v_anchor, every, time_zone, until - interval '1 microsecond');
begin
  if v_last - v_first >= 100000 then
    perform weir_private.bad_argument(
      'too_many_periods',
      format('the report would span %s periods; the limit is 100000', v_last - v_first + 1));
  end if;
  return array(
    select weir_private.period_start(v_anchor, every, time_zone, number)
    from generate_series(v_first, v_last + 1) number order by number);
end
$$;

create function weir.credit_usage(
  owner text, since timestamptz, until timestamptz default null, every interval default '1 day',
  by text default null, bucket text default 'default', time_zone text default 'UTC'
) returns setof weir.usage_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_since timestamptz := weir_private.valid_instant('since', since);
  v_until timestamptz := weir_private.valid_instant('until', coalesce(
    until, greatest(weir_private.now() + interval '1 microsecond', v_since)));
  v_by text := case when $5 is not null then weir_private.valid_key('by', $5) end;
  v_edges timestamptz[] := weir_private.period_edges(
    v_since, v_until, weir_private.valid_every(coalesce(every, '1 day')),
    weir_private.valid_zone(coalesce(time_zone, 'UTC')));
begin
  if v_until < v_since then
    perform weir_private.bad_argument(
      'invalid_range', 'until must not be before since', '{"argument": "until"}');
  end if;

  return query
  select v_edges[g.period], v_edges[g.period + 1], g.spender collate "default",
         g.value collate "default", g.amount, g.entries
  from (
    select width_bucket(s.created_at, v_edges) as period,
           case when v_by = 'spender' then coalesce(s.spender, '{}') end collate "C" as spender,
           case when v_by <> 'spender' then s.metadata ->> v_by end collate "C" as value,
           sum(s.amount) as amount, count(*) as entries
    from weir_private.spending(v_owner, v_bucket, v_since, v_until) s
    group by 1, 2, 3
  ) g
  order by g.period, g.spender, g.value;
end
$$;

comment on function weir.credit_usage is
'Sums a bucket''s spending from `since` up to, but not including, `until` (by default now), for each
period of the calendar in `time_zone` that has any. `by` is ''spender'' or a metadata key. Spending
is what budgets count: a refund lowers the period that paid.';

set local citus.enable_ddl_propagation = on;

create view weir.credit_draws as
select d.owner, d.entry_id, d.grant_id, g.bucket, d.amount, g.expires_at, d.covers_debt
from weir_private.credit_draws as d
inner join weir_private.credit_grants as g on d.owner = g.owner and d.grant_id = g.grant_id;

comment on view weir.credit_draws is
'What each entry took from a grant (negative) or gave to it. The rest of the entry''s amount is
credit that does not expire. `covers_debt` marks what a grant lost to an overdraft.';

create view weir.credit_requests as
select
  owner, idempotency_key,
  request ->> 'operation' as operation,
  (result ->> 'entry_id')::bigint as entry_id,
  (result ->> 'hold_id')::bigint as hold_id
from weir_private.credit_requests;

comment on view weir.credit_requests is
'Each idempotency key that an owner has used, with the entry or the hold that its call made.';

set local citus.enable_ddl_propagation = off;

create function weir_private.may_be_offset(kind text) returns boolean
language sql immutable
return kind in ('expiry', 'allowance', 'refund');

create function weir_private.enqueue_for_watch(job text, args jsonb) returns void
language plpgsql as $$
begin
  perform weir.enqueue_job(job collate "default", args);
end
$$;

create function weir_private.check_watches(owner text, bucket text, balance bigint, at timestamptz)
returns void language plpgsql as $$
declare
  v_watch weir_private.credit_watches;
begin
  for v_watch in
    update weir_private.credit_watches w set is_below = not w.is_below
    where w.owner = check_watches.owner and w.bucket = check_watches.bucket
      and w.is_below <> (balance < w.below)
    returning w.*
  loop
    continue when not v_watch.is_below;
    perform weir_private.enqueue_for_watch(v_watch.job, jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'below', v_watch.below, 'balance', balance,
      'at', weir_private.utc_text(at)));
  end loop;
end
$$;

create function weir_private.schedule_watches(owner text, bucket text) returns void
language plpgsql as $$
declare
  v_due_at timestamptz;
begin
  select a.period_end into v_due_at from weir_private.credit_allowances a
  where a.owner = schedule_watches.owner and a.bucket = schedule_watches.bucket
    and not a.cancelled and a.granted > a.amount + a.rollover_max;
  update weir_private.credit_watches w set due_at = v_due_at
  where w.owner = schedule_watches.owner and w.bucket = schedule_watches.bucket
    and w.due_at is distinct from v_due_at;
end
$$;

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
        owner, v_bucket, (v_balance - v_step.later)::bigint, v_step.created_at);
    end loop;
    perform weir_private.check_watches(owner, v_bucket, v_balance, at);
    perform weir_private.schedule_watches(owner, v_bucket);
  end loop;
end
$$;

create function weir.watch_credits(
  owner text, below bigint, job text, bucket text default 'default'
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  below := weir_private.valid_number('below', below, -9223372036854775808);
  job := weir_private.valid_name('job', job);
  insert into weir_private.credit_watches (owner, bucket, below, job, is_below)
  values (v_account.owner, v_account.bucket, below, job, v_account.balance < below)
  on conflict do nothing;
  perform weir_private.note_rule(v_account.owner, v_account.bucket, 'watches', true);
  perform weir_private.schedule_watches(v_account.owner, v_account.bucket);
end
$$;

comment on function weir.watch_credits is
'Enqueues `job` when the balance falls below the mark, by any cause, and again only once it has been
back at the mark or above. A balance that is below it already must rise first. The job''s arguments
are `owner`, `bucket`, `below`, `balance` and `at`. The same call again changes nothing.';

create function weir.unwatch_credits(
  owner text, below bigint, job text, bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
  perform weir_private.note_rule(v_account.owner, v_account.bucket, 'watches', exists (
    select from weir_private.credit_watches w
    where w.owner = v_account.owner and w.bucket = v_account.bucket));
  return true;
end
$$;

comment on function weir.unwatch_credits is 'Removes one watch, and says whether it was there.';

set local citus.enable_ddl_propagation = on;

create view weir.credit_watches as
select owner, bucket, below, job, weir.credit_balance(owner, bucket) < below as is_below
from weir_private.credit_watches;

comment on view weir.credit_watches is
'Each watch on a balance. While `is_below`, it enqueues nothing more.';

alter type weir.hold_result add attribute status text collate "default";

alter type weir.hold_result add attribute denials jsonb;

alter type weir.hold_result add attribute retry_at timestamp with time zone;

comment on type weir.hold_result is
'The columns of weir.credit_result, and the hold. A hold writes no entry, so `entry_id` is null.
`status` is open, lapsed, captured or released. In a replay, it and `expires_at` are as of now.';

set local citus.enable_ddl_propagation = off;

create function weir_private.hold_status(captured bigint, expires_at timestamptz, at timestamptz)
returns text language sql immutable
return case
  when captured > 0 then 'captured'
  when captured = 0 then 'released'
  when expires_at <= at then 'lapsed'
  else 'open'
end;

create function weir_private.new_hold_result(
  ok boolean, entry_id bigint, requested bigint, available bigint, minimum_balance bigint,
  balance bigint, replayed boolean, hold_id bigint, expires_at timestamptz, status text,
  denials jsonb, retry_at timestamptz
) returns weir.hold_result language sql immutable
return row(
  ok, entry_id, requested, available, minimum_balance, balance, replayed, hold_id, expires_at,
  status, denials, retry_at);

create function weir_private.open_hold(
  account weir_private.account, amount bigint, ttl interval, description text, metadata jsonb,
  spender text[]
) returns weir.hold_result language plpgsql as $$
declare
  v_until timestamptz := weir_private.add_utc(account.at, ttl);
  v_result weir.hold_result := weir_private.new_hold_result(
    ok => true, entry_id => null, requested => -amount, available => account.available,
    minimum_balance => account.minimum_balance, balance => account.balance, replayed => false,
    hold_id => account.next_id, expires_at => v_until, status => 'open', denials => '[]',
    retry_at => null);
begin
  account.available := weir_private.checked_sum(account.available, -amount);
  insert into weir_private.credit_holds (
    owner, hold_id, bucket, amount, description, metadata, created_at, expires_at, spender)
  values (
    account.owner, account.next_id, account.bucket, amount, description, metadata, account.at,
    v_until, spender);

  if account.has_grants then
    account := weir_private.take_from_grants(account, amount, held_until => v_until);
  end if;
  if not weir_private.has_rule(account.rules, 'holds') then
    perform weir_private.note_rule(account.owner, account.bucket, 'holds', true);
  end if;
  return v_result;
end
$$;

create function weir_private.place_hold(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], caller name, raising boolean
) returns weir.hold_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_denials jsonb;
  v_result weir.hold_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  ttl := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  if not (description, metadata, idempotency_key, allow_overdraft, spender) is null then
    spender := weir_private.check_write(
      description, metadata, idempotency_key, allow_overdraft, spender, caller);
  end if;

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));
  if idempotency_key is not null then
    v_request := weir_private.credit_request('hold', v_account.bucket, amount, null, spender);
    v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
    if v_result.replayed then
      select h.expires_at, weir_private.hold_status(h.captured, h.expires_at, v_account.at)
      into v_result.expires_at, v_result.status
      from weir_private.credit_holds h
      where h.owner = v_account.owner and h.hold_id = v_result.hold_id;
      return v_result;
    end if;
  end if;

  v_denials := weir_private.denials_of(v_account, 'hold', -amount, allow_overdraft, spender);
  if v_denials is not null then
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_account, -amount, v_denials, raising)));
  end if;

  v_result := weir_private.open_hold(v_account, amount, ttl, description, metadata, spender);
  if idempotency_key is not null then
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

create function weir_caller.hold_credits(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  spender, current_user, raising);

create function weir.hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.hold_credits is
'Reserves an amount until it is captured or released, or `ttl` passes. That lowers what is
available, but not the balance. It is refused as a deduction of the amount would be.';

create function weir.try_hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.hold_result language plpgsql rows 1 as $$
begin
  return next weir_caller.hold_credits(
    owner, amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_hold_credits is
'Like weir.hold_credits, but returns a refusal as a row with `ok` false.';

create function weir_private.find_hold(owner text, hold_id bigint) returns weir_private.credit_holds
language plpgsql stable as $$
declare
  v_hold weir_private.credit_holds;
begin
  select * into v_hold from weir_private.credit_holds h
  where h.owner = find_hold.owner and h.hold_id = find_hold.hold_id;
  if not found then
    perform weir_private.bad_argument('unknown_hold', format(
      '%s has no hold %s', weir_private.quoted(weir_private.valid_key('owner', owner)),
      weir_private.valid_number('hold_id', hold_id, 1)));
  end if;
  return v_hold;
end
$$;

create or replace function weir_private.lock_hold(owner text, hold_id bigint)
returns weir_private.credit_holds language plpgsql as $$
begin
  perform weir_private.lock_owner(weir_private.valid_key('owner', owner), ids => 0);
  return weir_private.find_hold(owner, hold_id);
end
$$;

create or replace function weir_private.reject_settled(hold weir_private.credit_holds) returns void
language sql as $$
  select weir_private.bad_argument(
    'hold_settled',
    format('hold %s was already %s', hold.hold_id, case hold.captured
      when 0 then 'released'
      else 'captured for '
        || weir_private.amount_text(weir_private.find_currency(hold.bucket), hold.captured)
    end),
    jsonb_build_object('hold_id', hold.hold_id, 'captured', hold.captured))
$$;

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

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_holds as
select
  owner, hold_id, bucket, amount,
  weir_private.hold_status(captured, expires_at, (select weir_private.now())) as status,
  captured, description, metadata, created_at, expires_at, spender
from weir_private.credit_holds;

set local citus.enable_ddl_propagation = off;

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

create function weir_private.capture_denials(
  hold weir_private.credit_holds, account weir_private.account, amount bigint,
  allow_overdraft boolean
) returns jsonb language sql stable
return case when amount > weir_private.covered_by(hold, (account).at) then
  weir_private.list_denials(
    account, 'capture', -amount, allow_overdraft, (hold).spender, except_hold => (hold).hold_id)
end;

create function weir_private.payable(used bigint, covered bigint, denials jsonb) returns bigint
language sql stable as $$
  select least(payable.used, greatest(covered, coalesce(
    min(coalesce(d.available - d.minimum_balance, d.max - d.used - d.held)), payable.used)))::bigint
  from jsonb_to_recordset(denials)
    d (available numeric, minimum_balance numeric, max numeric, used numeric, held numeric)
$$;

create function weir_private.write_capture(
  hold weir_private.credit_holds, account weir_private.account, amount bigint,
  description text default null, metadata jsonb default null, unpaid bigint default 0,
  denials jsonb default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(
    account, -amount, case when amount > 0 then account.next_id end);
  v_may_lose_some boolean;
begin
  with freed as (
    delete from weir_private.credit_pins p where p.owner = hold.owner and p.hold_id = hold.hold_id)
  select exists (select from weir_private.credit_grants g
                 where g.owner = hold.owner and g.live and g.expires_at <= account.at)
      or exists (select from weir_private.credit_allowances a
                 where a.owner = hold.owner and a.bucket = hold.bucket
                   and weir_private.excess(row(a.*)) > 0)
  into v_may_lose_some;

  if amount > 0 then
    account := weir_private.post_entry(
      account, 'capture', -amount, coalesce(description, hold.description),
      coalesce(metadata, hold.metadata), hold.spender, refers_to => hold.hold_id);
  end if;
  if denials is not null then
    v_result.denials := denials;
    v_result.retry_at := weir_private.lifted_at(denials);
  end if;
  if v_may_lose_some then
    v_result.balance := weir_private.balance_after_expiries(account, rolls_over => true);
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
  -- A hold's bucket is fixed. The rest may change until the owner is locked, so it is read again.
  v_account weir_private.account :=
    weir_private.open_account(owner, (weir_private.find_hold(owner, hold_id)).bucket);
  v_hold weir_private.credit_holds := weir_private.find_hold(owner, hold_id);
  v_denials jsonb;
begin
  if not (description, metadata, allow_overdraft) is null then
    perform weir_private.check_write(description, metadata, null, allow_overdraft, null, caller);
  end if;
  amount := weir_private.valid_number('amount', coalesce(amount, v_hold.amount), 0);
  if v_hold.captured = amount then
    return weir_private.as_replay(null::weir.credit_result, v_hold.settlement);
  elsif v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  end if;

  v_account.available := v_account.available + weir_private.covered_by(v_hold, v_account.at);
  v_denials := weir_private.capture_denials(v_hold, v_account, amount, allow_overdraft);
  if v_denials is not null then
    return weir_private.refuse_change(v_account, -amount, v_denials, raising);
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
the guard and the budgets, and so does everything once the hold has lapsed; a refusal is raised, and
leaves the hold as it was. The same settlement again is a replay.';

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

set local citus.enable_ddl_propagation = on;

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
  unpaid bigint,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.finished_hold is
'The columns of weir.credit_result for what was captured, and how much more was used than could be
taken. `ok` is false if anything is unpaid, and `denials` says why.';

set local citus.enable_ddl_propagation = off;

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
  v_denials jsonb;
  v_result weir.finished_hold;
begin
  perform weir_private.check_write(null, null, null, allow_overdraft, null, caller);
  v_hold := weir_private.lock_hold(owner, hold_id);
  if v_hold.holder is distinct from weir_private.valid_key('holder', holder) then
    perform weir_private.bad_argument(
      'hold_not_claimed',
      format('hold %s was not claimed by %s', hold_id, weir_private.quoted(holder)),
      jsonb_build_object('hold_id', hold_id));
  end if;

  if v_hold.captured is null then
    v_account := weir_private.account_without(v_hold);
    v_denials := weir_private.capture_denials(v_hold, v_account, used, allow_overdraft);
    v_payable :=
      weir_private.payable(used, weir_private.covered_by(v_hold, v_account.at), v_denials);
    v_result := jsonb_populate_record(v_result, to_jsonb(weir_private.write_capture(
      v_hold, v_account, v_payable, unpaid => used - v_payable, denials => v_denials)));
    v_result.unpaid := used - v_payable;
  else
    v_result := weir_private.as_replay(v_result, v_hold.settlement);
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
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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

create function weir_private.allowance_now(stored record)
returns table (
  amount bigint, period_start timestamptz, period_end timestamptz, used bigint, remaining bigint,
  rollover bigint
) language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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

set local citus.enable_ddl_propagation = on;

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

set local citus.enable_ddl_propagation = off;

create function weir_private.spent_under(budget weir_private.credit_budgets) returns numeric
language plpgsql stable as $$
begin
  return (
    select coalesce(sum(s.amount), 0)
    from weir_private.spending(
      budget.owner, budget.bucket,
      weir_private.period_edge(
        budget.anchor, budget.every, budget.time_zone, budget.period_end, -1),
      budget.period_end) s
    where weir_private.is_within(s.spender, budget.spender));
end
$$;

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
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
  v_new.max := weir_private.valid_number('max', set_budget.max, 0, 1000000000000000000);
  v_new.used := case
    when (v_new.anchor, v_new.time_zone, v_new.period_end, v_new.every::text)
       = (v_old.anchor, v_old.time_zone, v_old.period_end, v_old.every::text) then v_old.used
    else weir_private.checked_bigint(weir_private.spent_under(v_new))
  end;

  insert into weir_private.credit_budgets (
    owner, bucket, path, spender, every, months, anchor, time_zone, period_end, max, used)
  values (
    v_new.owner, v_new.bucket, v_new.path, v_new.spender, v_new.every, v_new.months, v_new.anchor,
    v_new.time_zone, v_new.period_end, v_new.max, v_new.used);
  perform weir_private.note_rule(v_new.owner, v_new.bucket, 'budgets', true);
  perform weir_private.check_budget_watches(v_new.owner, v_new.bucket, v_new.path);
end
$$;

comment on function weir.set_budget is
'Caps what a spender, and all below it, may spend from the bucket in each period; an empty spender
is the whole owner. What the current period has already spent counts. `anchor` and `time_zone` stay
as they were if left out; at first, periods are the days, weeks or months of the calendar in UTC.';

create function weir.remove_budget(
  owner text, spender text[], every interval default '1 month', bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_old weir_private.credit_budgets := weir_private.take_out_budget(
    v_account, weir_private.valid_spender(spender),
    weir_private.valid_every(coalesce(every, '1 month')));
begin
  perform weir_private.note_rule(v_account.owner, v_account.bucket, 'budgets', exists (
    select from weir_private.credit_budgets b
    where b.owner = v_account.owner and b.bucket = v_account.bucket));
  perform weir_private.drop_budget_watches(v_old);
  return v_old.owner is not null;
end
$$;

comment on function weir.remove_budget is 'Removes one budget, and says whether it was there.';

create function weir_private.budget_now(stored record)
returns table (used bigint, held bigint, period_start timestamptz, period_end timestamptz)
language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_budget weir_private.credit_budgets := stored;
  v_now timestamptz := weir_private.now();
begin
  used := weir_private.budget_used(v_budget, v_now);
  held := weir_private.held_by(v_budget.owner, v_budget.bucket, v_budget.spender, v_now);
  period_end := weir_private.budget_period_end(v_budget, v_now);
  period_start :=
    weir_private.period_edge(v_budget.anchor, v_budget.every, v_budget.time_zone, period_end, -1);
  return next;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir.credit_budgets as
select
  owner, bucket, spender, every, max, (n).used, (n).held, (n).period_start, (n).period_end, anchor,
  time_zone
from (select b.*, weir_private.budget_now(b) as n from weir_private.credit_budgets as b) as budgets;

comment on view weir.credit_budgets is
'Each budget in its current period. It has room for `max` less `used` and `held`.';

set local citus.enable_ddl_propagation = off;

create function weir_private.reached_until(budget weir_private.credit_budgets, share numeric)
returns timestamptz language sql immutable
return case when (budget).used >= greatest(share * (budget).max, 1) then (budget).period_end end;

create function weir_private.check_budget_watches(owner text, bucket text, path text)
returns void language plpgsql as $$
declare
  v_watch record;
begin
  for v_watch in
    update weir_private.budget_watches w
    set reached_until = weir_private.reached_until(row(b.*), w.share)
    from weir_private.credit_budgets b
    where w.owner = check_budget_watches.owner and w.bucket = check_budget_watches.bucket
      and w.path = check_budget_watches.path and b.owner = check_budget_watches.owner
      and (b.bucket, b.path, b.every, b.months) = (w.bucket, w.path, w.every, w.months)
      and w.reached_until is distinct from weir_private.reached_until(row(b.*), w.share)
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
  perform weir_private.note_rule(budget.owner, budget.bucket, 'budget_watches', exists (
    select from weir_private.budget_watches w
    where w.owner = budget.owner and w.bucket = budget.bucket));
  return true;
end
$$;

create function weir_private.lock_budget(owner text, spender text[], every interval, bucket text)
returns weir_private.credit_budgets language plpgsql as $$
declare
  v_path text collate "C" :=
    weir_private.path_of(coalesce(weir_private.valid_spender(spender), '{}'));
  v_every interval := weir_private.valid_every(coalesce(every, '1 month'));
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_budget weir_private.credit_budgets;
begin
  perform weir_private.lock_owner(weir_private.valid_key('owner', owner), ids => 0);
  select * into v_budget from weir_private.credit_budgets b
  where b.owner = lock_budget.owner and b.bucket = v_bucket and b.path = v_path
    and b.every = v_every and b.months = weir_private.months_in(v_every);
  return v_budget;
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
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_share numeric := weir_private.valid_share(share);
  v_job text := weir_private.valid_name('job', job);
  v_budget weir_private.credit_budgets :=
    weir_private.lock_budget(owner collate "C", spender, every, bucket);
begin
  if v_budget.owner is null then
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
  perform weir_private.note_rule(v_budget.owner, v_budget.bucket, 'budget_watches', true);
end
$$;

comment on function weir.watch_budget is
'Enqueues `job` when what a budget has used reaches `share` of its max: once in each period, unless
a refund or a higher max takes it back under. The job''s arguments are `owner`, `bucket`, `spender`,
`every`, `share`, `max`, `used` and `period_end`. The watch goes when its budget is removed.';

create function weir.unwatch_budget(
  owner text, spender text[], share numeric, job text, every interval default '1 month',
  bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return weir_private.drop_budget_watches(
    weir_private.lock_budget(owner collate "C", spender, every, bucket),
    weir_private.valid_share(share), weir_private.valid_name('job', job) collate "C");
end
$$;

comment on function weir.unwatch_budget is 'Removes one watch, and says whether it was there.';

set local citus.enable_ddl_propagation = on;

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

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.return_to_grants(
  account weir_private.account, deduction_id bigint, starts numeric, ends numeric
) returns void language plpgsql as $$
declare
  v_part record;
begin
  for v_part in
    select paid.grant_id, least(paid.upto, ends) - greatest(paid.upto - paid.size, starts) as amount
    from (
      select d.grant_id, -sum(d.amount) as size,
             -sum(sum(d.amount)) over (order by g.expires_at, d.grant_id) as upto
      from (
        select deduction_id
        union all
        select r.entry_id from weir_private.credit_entries r
        where r.owner = account.owner and r.refers_to = deduction_id and r.kind = 'refund'
      ) e (entry_id)
      cross join lateral (
        select * from weir_private.credit_draws d
        where d.owner = account.owner and d.entry_id = e.entry_id
          and (d.entry_id = deduction_id or not d.covers_debt)
        offset 0  -- keeps the planner from reading all the owner's draws
      ) d
      join weir_private.credit_grants g on g.owner = account.owner and g.grant_id = d.grant_id
      group by g.expires_at, d.grant_id
      having sum(d.amount) < 0
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto
  loop
    perform weir_private.record_draw(
      account.owner, account.next_id, v_part.grant_id, v_part.amount::bigint);
  end loop;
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
      'refund_too_large',
      format('entry %s has %s left to refund', entry_id,
             weir_private.amount_text(weir_private.find_currency(v_account.bucket), v_refundable)),
      jsonb_build_object('refundable', v_refundable));
  end if;

  -- The last credit spent comes back first, as if the deduction had been that much smaller.
  v_result := weir_private.credit_accepted(v_account, amount, v_account.next_id);
  perform weir_private.post_entry(
    v_account, 'refund' collate "C", amount, description, metadata, v_deduction.spender,
    refers_to => entry_id);
  perform weir_private.return_to_grants(v_account, entry_id, v_refundable - amount, v_refundable);
  perform weir_private.cover_debt(v_owner, v_account.bucket, v_result.entry_id, v_result.balance);
  perform weir_private.refund_budgets(v_deduction, amount);
  v_result.balance := weir_private.balance_after_expiries(v_account, rolls_over => false);

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction, and refunded credit keeps the expiry that it had.';

create or replace function weir_private.left_of_addition(
  owner text, bucket text, entry_id bigint, lasting numeric, newer numeric
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return coalesce(
    (select n.remaining from weir_private.credit_allowances a, weir_private.allowance_now(a) n
     where a.owner = left_of_addition.owner and a.grant_id = entry_id and not a.cancelled),
    (select g.remaining - (select coalesce(sum(d.amount), 0)
                           from weir_private.due_expiries(left_of_addition.owner, v_now) d
                           where d.grant_id = g.grant_id)
     from weir_private.credit_grants g
     where g.owner = left_of_addition.owner and g.grant_id = left_of_addition.entry_id),
    (select greatest(least(ledger.balance - expiring.total - newer, lasting), 0)
     from weir_private.ledger_sum(owner, bucket) ledger,
          (select coalesce(sum(g.remaining), 0)
           from weir_private.live_grants(owner, bucket, v_now) g) expiring (total)));
end
$$;

create function weir_private.expiry_of_grant(owner text, grant_id bigint) returns timestamptz
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return coalesce(
    (select n.period_end from weir_private.credit_allowances a, weir_private.allowance_now(a) n
     where a.owner = expiry_of_grant.owner and a.grant_id = expiry_of_grant.grant_id
       and not a.cancelled),
    (select g.expires_at from weir_private.credit_grants g
     where g.owner = expiry_of_grant.owner and g.grant_id = expiry_of_grant.grant_id));
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir_private.additions as
select
  e.owner, e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.expires_at,
  case when e.expires_at is null then e.amount + coalesce(sum(r.amount), 0) else 0 end as lasting
from weir_private.credit_entries as e
left join weir_private.credit_entries as r
  on e.owner = r.owner and e.entry_id = r.refers_to and r.kind = 'revoke'
where e.amount > 0 and e.kind <> 'refund' and (e.kind <> 'allowance' or e.refers_to is null)
group by
  e.owner, e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.expires_at;

create or replace view weir.credit_grants as
select
  owner, entry_id, bucket, amount,
  weir_private.left_of_addition(owner, bucket, entry_id, lasting, newer) as remaining,
  case when expires_at is not null then weir_private.expiry_of_grant(owner, entry_id) end
    as expires_at,
  description, metadata, created_at
from (
  select *, sum(lasting) over (partition by owner, bucket order by entry_id desc) - lasting as newer
  from weir_private.additions
) as ranked;

set local citus.enable_ddl_propagation = off;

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
  v_lasting numeric;
  v_newer numeric;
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

  select a.lasting into v_lasting from weir_private.additions a
  where a.owner = v_owner and a.entry_id = v_addition.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  end if;
  select coalesce(sum(n.lasting), 0) into v_newer from weir_private.additions n
  where v_lasting > 0 and n.owner = v_owner and n.bucket = v_addition.bucket
    and n.entry_id > v_addition.entry_id;
  v_left := weir_private.left_of_addition(v_owner, v_addition.bucket, entry_id, v_lasting, v_newer);
  if amount > v_left then
    perform weir_private.bad_argument(
      'revocation_too_large',
      format('only %s is left of entry %s',
             weir_private.amount_text(weir_private.find_currency(v_account.bucket), v_left),
             entry_id),
      jsonb_build_object('remaining', v_left));
  end if;

  amount := coalesce(amount, v_left);
  v_result := weir_private.credit_accepted(
    v_account, -amount, case when amount > 0 then v_account.next_id end);
  if amount > 0 then
    perform weir_private.post_entry(
      v_account, 'revoke' collate "C", -amount, description, metadata, refers_to => entry_id,
      grant_id => case when v_addition.expires_at is not null then entry_id end);
  end if;

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that, and leaves the others alone. Neither
the guard nor a hold stands in its way. What was already spent stays spent.';

set local citus.enable_ddl_propagation = on;

alter type weir.transfer_result add attribute denials jsonb;

alter type weir.transfer_result add attribute retry_at timestamp with time zone;

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.transferable(account weir_private.account) returns bigint
language plpgsql stable as $$
begin
  return (
    select greatest(least(account.available - sum(g.free), account.balance - sum(g.remaining)), 0)
    from weir_private.live_grants(account.owner, account.bucket, account.at) g
    having count(*) > 0);
end
$$;

create function weir_private.refuse_transfer(
  account weir_private.account, amount bigint, transferable bigint, denials jsonb, raising boolean
) returns weir.transfer_result language plpgsql as $$
declare
  v_is_short boolean := amount > transferable or denials @> '[{"code": "insufficient_credits"}]';
  v_expiring numeric := account.available::numeric - transferable;
  v_shortfall jsonb;
begin
  account.available := least(account.available, transferable);
  denials :=
    coalesce(jsonb_path_query_array(denials, '$[*] ? (@.code == "budget_exceeded")'), '[]');
  if v_is_short then
    v_shortfall := weir_private.shortfall(account, 'transfer', -amount);
    if v_expiring > 0 then
      v_shortfall :=
        weir_private.with_message(v_shortfall || jsonb_build_object('expiring', v_expiring));
    end if;
    denials := denials || v_shortfall;
  end if;
  return jsonb_populate_record(
    null::weir.transfer_result,
    to_jsonb(weir_private.refuse_change(account, -amount, denials, raising)));
end
$$;

create function weir_private.new_transfer_result(
  ok boolean, entry_id bigint, requested bigint, available bigint, minimum_balance bigint,
  balance bigint, replayed boolean, to_entry_id bigint, denials jsonb, retry_at timestamptz
) returns weir.transfer_result language sql immutable
return row(
  ok, entry_id, requested, available, minimum_balance, balance, replayed, to_entry_id, denials,
  retry_at);

create function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.transfer_result
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
  v_transferable bigint;
  v_denials jsonb;
  v_result weir.transfer_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  bucket := weir_private.bucket_or_default(bucket);
  if not (description, metadata, idempotency_key, spender) is null then
    spender :=
      weir_private.check_write(description, metadata, idempotency_key, null, spender, null);
  end if;

  -- In sorted order, so that transfers in opposite directions cannot deadlock.
  if weir_private.valid_key('from_owner', from_owner) < weir_private.valid_key('to_owner', to_owner)
  then
    v_from := weir_private.open_account(from_owner, bucket);
    v_to := weir_private.open_account(to_owner, bucket);
  elsif from_owner > to_owner then
    v_to := weir_private.open_account(to_owner, bucket);
    v_from := weir_private.open_account(from_owner, bucket);
  else
    perform weir_private.bad_argument('same_owner', 'a transfer needs two different owners');
  end if;
  if idempotency_key is not null then
    v_request := weir_private.credit_request('transfer', bucket, amount, to_owner, spender);
    v_result := weir_private.replay(v_result, from_owner, idempotency_key, v_request);
    if v_result.replayed then
      return v_result;
    end if;
  end if;

  v_denials := weir_private.denials_of(v_from, 'transfer', -amount, allow_overdraft, spender);
  if v_from.has_grants then
    v_transferable := weir_private.transferable(v_from);
  end if;
  if v_denials is not null or amount > v_transferable then
    return weir_private.refuse_transfer(v_from, amount, v_transferable, v_denials, raising);
  end if;

  v_result := weir_private.new_transfer_result(
    ok => true, entry_id => v_from.next_id, requested => -amount, available => v_from.available,
    minimum_balance => v_from.minimum_balance,
    balance => weir_private.checked_sum(v_from.balance, -amount), replayed => false,
    to_entry_id => v_to.next_id, denials => '[]', retry_at => null);
  if v_to.balance > 9223372036854775807 - amount then
    perform weir_private.checked_sum(v_to.balance, amount);
  end if;
  v_from := weir_private.post_entry(
    v_from, 'transfer', -amount, description, metadata, spender,
    refers_to => v_result.to_entry_id, other_owner => to_owner);
  v_to := weir_private.post_entry(
    v_to, 'transfer', amount, description, metadata,
    refers_to => v_result.entry_id, other_owner => from_owner);
  if idempotency_key is not null then
    perform weir_private.remember(from_owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

create function weir.transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, spender, raising => true);
end
$$;

comment on function weir.transfer_credits is
'Moves credit that does not expire to the same bucket of another owner, as two linked entries.
Raises WR001 if the sender lacks it. The idempotency key belongs to the sender.';

create function weir.try_transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.transfer_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.transfer(
    from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
    allow_overdraft, spender, raising => false);
end
$$;

comment on function weir.try_transfer_credits is
'Like weir.transfer_credits, but returns a refusal as a row with `ok` false.';

set local citus.enable_ddl_propagation = on;

alter type weir_private.batch_change add attribute spender text[] collate "C";

set local citus.enable_ddl_propagation = off;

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
      v_item, '{owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft,spender}');
    v_change.owner := v_item ->> 'owner';
    v_change.amount := weir_private.whole_number(v_item, 'amount');
    v_change.description := v_item ->> 'description';
    v_change.metadata := nullif(v_item -> 'metadata', 'null');
    v_change.idempotency_key := v_item ->> 'idempotency_key';
    v_change.allow_overdraft := (v_item ->> 'allow_overdraft')::boolean;
    v_change.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
    v_change.spender :=
      case when v_item ? 'spender' then weir_private.spender_in(v_item -> 'spender') end;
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

set local citus.enable_ddl_propagation = on;

alter type weir.batch_result add attribute denials jsonb;

alter type weir.batch_result add attribute retry_at timestamp with time zone;

comment on type weir.batch_result is
'The columns of weir.credit_result, and the change''s position, from 1. `refused` marks the changes
that were turned down; in an atomic batch one of those makes `ok` false for all.';

set local citus.enable_ddl_propagation = off;

create function weir_private.switch_bucket(
  account weir_private.account, bucket text, earlier weir_private.account
) returns weir_private.account language plpgsql as $$
begin
  if earlier.owner is null then
    earlier := weir_private.view_account(account.owner, bucket, account.at);
    earlier.defers := true;
  end if;
  earlier.next_id := account.next_id;
  return earlier;
end
$$;

create function weir_private.apply_changes(changes weir_private.batch_change[], operation text)
returns weir.credit_result[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_others weir_private.account[];  -- the owner's other buckets, by their rank in the batch
  v_request jsonb;
  v_denials jsonb;
  v_result weir.credit_result;
  v_results weir.credit_result[] := array_fill(v_result, array[cardinality(changes)]);
  v_detail text;
begin
  for v_step in
    select c.*, lag(c.account) over by_owner as last_account,
           count(*) over (partition by c.owner) as owner_changes,
           c.place = max(c.place) over (partition by c.account) as is_last
    from (select c.owner, c.ordinality::integer as place,
                 dense_rank() over (order by c.owner, c.bucket)::integer as account
          from unnest(changes) with ordinality c) c
    window by_owner as (partition by c.owner order by c.place)
    order by c.owner, c.place
  loop
    v_place := v_step.place;
    v_change := changes[v_place];
    if v_step.last_account is null then
      v_account := weir_private.open_account(v_change.owner, v_change.bucket, v_step.owner_changes);
      v_account.defers := true;
    elsif v_step.last_account <> v_step.account then
      v_others[v_step.last_account] := v_account;
      v_account := weir_private.switch_bucket(v_account, v_change.bucket, v_others[v_step.account]);
    end if;

    v_result := null;
    if v_change.idempotency_key is not null then
      v_request := weir_private.credit_request(
        operation, v_change.bucket,
        case operation when 'deduct' then -v_change.amount else v_change.amount end, null,
        v_change.spender);
      v_result :=
        weir_private.replay(v_result, v_change.owner, v_change.idempotency_key, v_request);
    end if;
    if v_result.replayed is null then
      if not weir_private.passes_guard(v_account, v_change.amount, v_change.allow_overdraft) then
        v_account := weir_private.save_account(v_account);  -- the denial reads the grants
      end if;
      v_denials := weir_private.denials_of(
        v_account, operation, v_change.amount, v_change.allow_overdraft, v_change.spender);
      if v_denials is null then
        v_result := weir_private.credit_accepted(v_account, v_change.amount, v_account.next_id);
        v_account := weir_private.post_entry(
          v_account, operation, v_change.amount, v_change.description, v_change.metadata,
          v_change.spender);
        if v_change.idempotency_key is not null then
          perform weir_private.remember(
            v_change.owner, v_change.idempotency_key, v_request, to_jsonb(v_result));
        end if;
      else
        v_result := weir_private.refuse_change(v_account, v_change.amount, v_denials, false);
      end if;
    end if;
    if v_result.replayed or not v_result.ok then
      v_account.next_id := v_account.next_id + 1;  -- each change uses up an id, as it does alone
    end if;
    v_results[v_place] := v_result;
    if v_step.is_last then
      v_account := weir_private.save_account(v_account);
    end if;
  end loop;
  return v_results;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create or replace function weir_private.modify_batch(changes jsonb, atomic boolean, raising boolean)
returns setof weir.batch_result
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_results weir.credit_result[];
  v_refused integer;
  v_detail text;
begin
  begin
    v_results := weir_private.apply_changes(weir_private.parse_changes(changes), 'modify');
    if atomic then
      select min(r.ordinality) into v_refused
      from unnest(v_results) with ordinality r where not r.ok;
    end if;
    if v_refused is not null then
      perform weir_private.raise_denials((v_results[v_refused]).denials);
    end if;
  exception when sqlstate 'WR001' or sqlstate 'WR006' then
    get stacked diagnostics v_detail = pg_exception_detail;
    if raising then
      perform weir_private.fail_at('change', v_refused, sqlstate, sqlerrm, v_detail);
    end if;
  end;

  return query
  select r.ok and stands as ok, case when stands then r.entry_id end as entry_id, r.requested,
         r.available, r.minimum_balance, case when stands or not r.ok then r.balance end as balance,
         r.replayed and stands as replayed, r.ordinality::integer as position, not r.ok as refused,
         r.denials, r.retry_at
  from unnest(v_results) with ordinality r, (select v_refused is null) batch (stands);
end
$$;

comment on function weir.modify_credits_batch is
'Applies up to 10,000 changes as if in the order given, and returns a row for each. A change is an
object with the arguments of weir.modify_credits. A refused change has `ok` false, and the others go
ahead; with `atomic`, it is raised and none does.';

set local citus.enable_ddl_propagation = on;

alter type weir.money_result add attribute denials jsonb;

alter type weir.money_result add attribute retry_at timestamp with time zone;

set local citus.enable_ddl_propagation = off;

create function weir_private.change_money(
  operation text, owner text, amount numeric, currency text, description text, bucket text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, expires_at timestamptz,
  spender text[], caller name, raising boolean
) returns weir.money_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text := weir_private.bucket_or_default(bucket);
  v_unit numeric;
  v_minor weir.credit_result;
  v_result weir.money_result;
begin
  perform weir_private.lock_currency(v_bucket);
  v_unit := weir_private.minor_unit(v_bucket, currency);

  v_minor := weir_private.change_credits(
    operation, owner, weir_private.in_minor_units(amount, v_unit), description, v_bucket, metadata,
    idempotency_key, allow_overdraft, expires_at, spender, caller, raising => false);
  v_result.ok := v_minor.ok;
  v_result.entry_id := v_minor.entry_id;
  v_result.requested := v_minor.requested * v_unit;
  v_result.available := v_minor.available * v_unit;
  v_result.minimum_balance := v_minor.minimum_balance * v_unit;
  v_result.balance := v_minor.balance * v_unit;
  v_result.replayed := v_minor.replayed;
  v_result.currency := currency;
  v_result.denials :=
    case when v_minor.ok then '[]' else weir_private.denials_in_units(v_minor.denials, v_unit) end;
  v_result.retry_at := v_minor.retry_at;

  if raising and not v_result.ok then
    perform weir_private.raise_denials(v_result.denials);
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
    null, expires_at, spender => null, caller => null, raising => true);
end
$$;

comment on function weir.add_money is 'weir.add_credits, for a money bucket.';

create function weir_caller.deduct_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.deduct_money is 'weir.deduct_credits, for a money bucket.';

create function weir.try_deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.deduct_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_deduct_money is 'weir.try_deduct_credits, for a money bucket.';

create function weir_caller.modify_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create function weir.modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => true);
end
$$;

comment on function weir.modify_money is 'weir.modify_credits, for a money bucket.';

create function weir.try_modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null, spender text[] default null
) returns setof weir.money_result language plpgsql rows 1 as $$
begin
  return next weir_caller.modify_money(
    owner, amount, currency, description, bucket, metadata, idempotency_key, allow_overdraft,
    spender, raising => false);
end
$$;

comment on function weir.try_modify_money is 'weir.try_modify_credits, for a money bucket.';

create function weir_caller.set_money(
  owner text, balance numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, null, current_user, raising);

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

create function weir_private.next_owner_due(at timestamptz, passed text[] default '{}')
returns text language plpgsql stable as $$
declare
  v_owner text;
begin
  select g.owner into v_owner from weir_private.credit_grants g
  where g.live and not g.renews and g.expires_at <= at and g.owner <> all (passed)
    and g.remaining > (
      select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
      where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at)
  order by g.expires_at limit 1;
  if not found then
    select w.owner into v_owner from weir_private.credit_watches w
    where w.due_at <= at and w.owner <> all (passed) order by w.due_at limit 1;
  end if;
  return v_owner;
end
$$;

create function weir_private.sweep_owner(owner text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform from weir_private.credit_owners o
  where o.owner = sweep_owner.owner and o.due_at <= v_now for no key update skip locked;
  if not found then
    return false;
  end if;
  perform weir_private.catch_up(owner, v_now);
  delete from weir_private.credit_pins p
  where p.owner = sweep_owner.owner and p.held_until <= v_now;
  return true;
end
$$;

create or replace function weir_private.sweep_credits(at timestamptz) returns boolean
language plpgsql as $$
declare
  v_passed text[] := array[]::text[];
  v_owner text collate "C";
begin
  loop
    v_owner := weir_private.next_owner_due(at, v_passed);
    exit when v_owner is null or weir_private.sweep_owner(v_owner);
    v_passed := v_passed || v_owner;
  end loop;
  return v_owner is not null;
end
$$;

create function weir_private.first_expiry(owner text) returns timestamptz
language sql stable as $$
  select min(d.expired_at) from weir_private.due_expiries(first_expiry.owner, 'infinity') d
$$;

create function weir_private.ledger_problems(of_owner text) returns setof weir.credit_problem
language sql stable as $$
  select owner collate "default", bucket collate "default", problem, entry_id, expected::numeric,
         actual::numeric
  from (
  select s.owner, s.bucket, 'subtotal', s.entry_id, s.expected, s.balance
  from (
    select
      owner, bucket, entry_id, max(balance) as balance,
      sum(sum(amount)) over (partition by owner, bucket order by created_at, entry_id) as expected
    from (
      select owner, bucket, created_at, entry_id, amount, null as balance
      from weir_private.credit_entries
      union all
      select owner, bucket, created_at, entry_id, null as amount, balance
      from weir_private.credit_subtotals
    ) as merged
    group by owner, bucket, created_at, entry_id
  ) as s
  where s.balance is not null and s.balance is distinct from s.expected

  union all
  select e.owner, null, 'version', max(e.entry_id), max(e.entry_id), o.version
  from weir_private.credit_entries as e
  left join weir_private.credit_owners as o on e.owner = o.owner
  group by e.owner, o.version
  having coalesce(o.version, 0) < max(e.entry_id)

  union all
  select extras.owner, extras.bucket, 'extras_in', null, 1, 0
  from (select distinct owner, bucket from weir_private.credit_grants) as extras
  left join weir_private.credit_owners as o on extras.owner = o.owner
  where (extras.bucket = any (o.extras_in)) is not true

  union all
  select kept.owner, kept.bucket, 'rules', null, 1, 0
  from (
    select owner, bucket, 'settings' as rule from weir_private.credit_owner_settings
    union
    select owner, bucket, 'holds' as rule from weir_private.credit_holds
    where captured is null
    union
    select owner, bucket, 'budgets' as rule from weir_private.credit_budgets
    union
    select owner, bucket, 'allowance' as rule from weir_private.credit_allowances
    where not cancelled
    union
    select owner, bucket, 'watches' as rule from weir_private.credit_watches
    union
    select owner, bucket, 'budget_watches' as rule from weir_private.budget_watches
  ) as kept
  left join weir_private.credit_owners as o on kept.owner = o.owner
  where not weir_private.has_rule(o.rules -> kept.bucket, kept.rule)

  union all
  select o.owner, null, 'due_at', null, null, null
  from weir_private.credit_owners as o
  where o.due_at > weir_private.next_credit_event(o.owner, weir_private.now())
    or o.due_at > weir_private.first_expiry(o.owner)

  union all
  select b.owner, b.bucket, 'budget_used', null, weir_private.spent_under(row(b.*)), b.used
  from weir_private.credit_budgets as b
  where weir_private.spent_under(row(b.*)) <> b.used

  union all
  select a.owner, a.bucket, 'allowance_granted', a.grant_id, funded.total, a.granted
  from weir_private.credit_allowances as a
  cross join lateral (
    select coalesce(sum(e.amount), 0) as total from weir_private.credit_entries as e
    where e.owner = a.owner and e.kind = 'allowance' and a.grant_id in (e.entry_id, e.refers_to)
  ) as funded
  where funded.total <> a.granted

  union all
  select a.owner, a.bucket, 'allowance_period', a.grant_id, null, null
  from weir_private.credit_allowances as a
  inner join weir_private.credit_grants as g on a.owner = g.owner and a.grant_id = g.grant_id
  where g.expires_at <> a.period_end or g.renews = a.cancelled or not g.from_allowance

  union all
  select g.owner, g.bucket, 'grant_without_allowance', g.grant_id, null, g.remaining
  from weir_private.credit_grants as g
  left join weir_private.credit_allowances as a on g.owner = a.owner and g.grant_id = a.grant_id
  where g.renews and a.owner is null

  union all
  select e.owner, e.bucket, 'grant_remaining', e.entry_id, coalesce(d.total, 0), g.remaining
  from weir_private.credit_entries as e
  left join weir_private.credit_grants as g
    on e.owner = g.owner and e.entry_id = g.grant_id
      and e.bucket = g.bucket and (e.expires_at = g.expires_at or g.from_allowance)
  left join (
    select owner, grant_id, sum(amount) as total from weir_private.credit_draws
    group by owner, grant_id
  ) as d on e.owner = d.owner and e.entry_id = d.grant_id
  where e.expires_at is not null and g.remaining is distinct from coalesce(d.total, 0)

  union all
  select g.owner, g.bucket, 'grant_without_entry', g.grant_id, null, g.remaining
  from weir_private.credit_grants as g
  left join weir_private.credit_entries as e on g.owner = e.owner and g.grant_id = e.entry_id
  where e.expires_at is null

  union all
  select g.owner, g.bucket, 'grants_exceed_balance', null, ledger.balance, g.total
  from (
    select owner, bucket, sum(remaining) as total from weir_private.credit_grants
    group by owner, bucket
  ) as g
  cross join lateral (
    select sum(e.amount) as balance from weir_private.credit_entries as e
    where e.owner = g.owner and e.bucket = g.bucket
  ) as ledger
  where g.total > greatest(ledger.balance, 0)

  union all
  select d.owner, e.bucket, 'draws', d.entry_id, e.amount, sum(d.amount)
  from weir_private.credit_draws as d
  left join weir_private.credit_entries as e on d.owner = e.owner and d.entry_id = e.entry_id
  group by d.owner, d.entry_id, e.bucket, e.amount, e.kind
  having e.amount is null
    or sum(d.amount) not between least(e.amount, 0) and greatest(e.amount, 0)
    or (e.kind in ('expiry', 'revoke') and sum(d.amount) <> e.amount)

  union all
  select h.owner, h.bucket, 'hold_capture', h.hold_id, -e.amount, h.captured
  from weir_private.credit_holds as h
  left join weir_private.credit_entries as e
    on h.owner = e.owner and h.hold_id = e.refers_to and e.kind = 'capture'
  where coalesce(h.captured, 0) <> coalesce(-e.amount, 0)

  union all
  select p.owner, h.bucket, 'hold_pins', p.hold_id, h.amount, sum(p.amount)
  from weir_private.credit_pins as p
  left join weir_private.credit_holds as h
    on p.owner = h.owner and p.hold_id = h.hold_id
      and p.held_until = h.expires_at and h.captured is null
  group by p.owner, p.hold_id, h.bucket, h.amount
  having sum(p.amount) > coalesce(h.amount, 0)

  union all
  select e.owner, e.bucket, 'refunds_exceed_deduction', e.entry_id, -e.amount::numeric,
         sum(r.amount)
  from weir_private.credit_entries as r
  inner join weir_private.credit_entries as e on r.owner = e.owner and r.refers_to = e.entry_id
  where r.kind = 'refund'
  group by e.owner, e.entry_id
  having sum(r.amount) + e.amount > 0

  union all
  select
    r.owner, e.bucket, 'idempotency_result', (r.result ->> 'entry_id')::bigint, e.amount,
    (r.result ->> 'requested')::numeric
  from weir_private.credit_requests as r
  left join weir_private.credit_entries as e
    on r.owner = e.owner and (r.result ->> 'entry_id')::bigint = e.entry_id
  where r.result ->> 'entry_id' is not null
    and e.amount is distinct from (r.result ->> 'requested')::bigint
  ) found (owner, bucket, problem, entry_id, expected, actual)
  where of_owner is null or owner = of_owner
$$;

create function weir_private.transfer_problems(of_owner text) returns setof weir.credit_problem
language sql stable as $$
  with own as materialized (
    select e.owner, e.bucket, e.entry_id, e.amount, e.other_owner, e.refers_to
    from weir_private.credit_entries e
    where e.kind = 'transfer' and (of_owner is null or e.owner = of_owner)
  ), mirrors as materialized (
    select own.owner, own.entry_id, other.amount
    from own join weir_private.credit_entries other
      on (other.owner, other.entry_id, other.refers_to)
       = (own.other_owner, own.refers_to, own.entry_id)
  )
  select own.owner, own.bucket, 'transfer', own.entry_id, -own.amount::numeric, m.amount::numeric
  from own left join mirrors m on (m.owner, m.entry_id) = (own.owner, own.entry_id)
  where m.amount is distinct from -own.amount
$$;

create or replace function weir.verify_credits(owner text default null) returns setof weir.credit_problem
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := owner;
begin
  return query select * from weir_private.ledger_problems(v_owner);
  return query select * from weir_private.transfer_problems(v_owner);
end
$$;

create function weir.find_allowance(owner text, bucket text default 'default')
returns setof weir.credit_allowances
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query select * from weir.credit_allowances v
  where v.owner = v_owner and v.bucket = v_bucket;
end
$$;

comment on function weir.find_allowance is 'A bucket''s row of weir.credit_allowances, if any.';

create function weir.list_budgets(owner text, bucket text default 'default')
returns setof weir.credit_budgets
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query select * from weir.credit_budgets v
  where v.owner = v_owner and v.bucket = v_bucket;
end
$$;

comment on function weir.list_budgets is 'A bucket''s rows of weir.credit_budgets.';

create function weir.list_grants(owner text, bucket text default 'default')
returns setof weir.credit_grants
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query select * from weir.credit_grants v
  where v.owner = v_owner and v.bucket = v_bucket;
end
$$;

comment on function weir.list_grants is 'A bucket''s rows of weir.credit_grants.';

create function weir.list_draws(owner text, entry_id bigint)
returns setof weir.credit_draws
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return query select * from weir.credit_draws v
  where v.owner = v_owner and v.entry_id = list_draws.entry_id;
end
$$;

comment on function weir.list_draws is 'An entry''s rows of weir.credit_draws.';

create function weir.find_request(owner text, idempotency_key text)
returns setof weir.credit_requests
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return query select * from weir.credit_requests v
  where v.owner = v_owner and v.idempotency_key = find_request.idempotency_key;
end
$$;

comment on function weir.find_request is 'A key''s row of weir.credit_requests, if any.';

set local citus.enable_ddl_propagation = on;

create type weir_private.credit_need as (
  owner text collate "C",
  bucket text collate "C",
  amount bigint,  -- in the ledger's own units
  spender text[],
  unit numeric    -- the caller's figure for 1 in the ledger, such as 0.01; null unless it is money
);

create type weir_private.slot_need as (
  key text collate "C",
  slots bigint
);

create type weir_private.needs as (
  credits weir_private.credit_need,
  rates weir_private.rate_limit[],
  leases weir_private.slot_need[]
);

set local citus.enable_ddl_propagation = off;

create function weir_private.ledger_amount(argument text, amount text, unit numeric) returns bigint
language plpgsql as $$
declare
  v_item jsonb := jsonb_build_object(argument, amount);
  v_whole bigint;
begin
  if unit is null then
    v_whole := weir_private.whole_number(v_item, argument);
  elsif amount !~ '^[+-]?[0-9]{1,40}([.][0-9]{1,40})?([eE][+-]?[0-9]{1,2})?$' then
    perform weir_private.bad_argument(
      'invalid_value', format('%s must be a number, not %s', argument, weir_private.quoted(amount)),
      jsonb_build_object('argument', argument));
  else
    v_whole := weir_private.in_minor_units(amount::numeric, unit);
  end if;
  return weir_private.valid_number(argument, v_whole, 0);
end
$$;

create function weir_private.credit_need_in(request jsonb, locking boolean)
returns weir_private.credit_need language plpgsql as $$
declare
  v_item jsonb := nullif(request -> 'credits', 'null');
  v_need weir_private.credit_need;
begin
  if v_item is null then
    return v_need;
  end if;
  v_item := weir_private.valid_item(v_item, '{owner,amount,bucket,spender,currency}');
  v_need.owner := weir_private.valid_key('owner', v_item ->> 'owner');
  v_need.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
  if v_item ? 'spender' then
    v_need.spender := weir_private.spender_in(v_item -> 'spender');
  end if;
  if v_item ->> 'currency' is not null then
    if locking then
      perform weir_private.lock_currency(v_need.bucket);
    end if;
    v_need.unit := weir_private.minor_unit(v_need.bucket, v_item ->> 'currency');
  end if;
  v_need.amount := weir_private.ledger_amount('amount', v_item ->> 'amount', v_need.unit);
  return v_need;
end
$$;

create function weir_private.list_in(request jsonb, part text) returns jsonb
language sql
return weir_private.valid_batch(part, coalesce(nullif(request -> part, 'null'), '[]'));

create function weir_private.needs_in(request jsonb, locking boolean) returns weir_private.needs
language plpgsql as $$
declare
  v_needs weir_private.needs;
  v_lease weir_private.slot_need;
begin
  if request is null then
    perform weir_private.reject_null('request');
  end if;
  request := weir_private.valid_document('request', request, 16384);
  request := weir_private.valid_item(request, '{credits,rates,leases}');

  v_needs.rates := '{}';
  if request ? 'rates' then
    v_needs.rates := weir_private.merged_rate_limits(array(
      select weir_private.parse_rate_limit(item)
      from jsonb_array_elements(weir_private.list_in(request, 'rates')) item));
  end if;
  v_needs.leases := '{}';
  if request ? 'leases' then
    for v_lease in
      select weir_private.valid_key('key', item ->> 'key') collate "C",
             min(weir_private.valid_slots(weir_private.whole_number(item, 'slots')))
      from jsonb_array_elements(weir_private.list_in(request, 'leases')) given,
           weir_private.valid_item(given, '{key,slots}') item
      group by 1 order by 1
    loop
      v_needs.leases := v_needs.leases || v_lease;
    end loop;
  end if;
  v_needs.credits := weir_private.credit_need_in(request, locking);
  return v_needs;
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir.admission as (
  ok boolean,
  ticket text,
  denials jsonb,
  retry_at timestamptz,
  limits jsonb,
  replayed boolean,
  status text,
  expires_at timestamptz,
  seconds_left double precision,
  unit numeric
);

comment on type weir.admission is
'`denials` has every reason for a refusal, each with its `key`, and `retry_at` is when waiting will
have lifted them all. `limits` has each rate''s `key`, `max_hits`, `per_seconds`, `remaining` and
`reset_at`. `status` is open, or in a replay perhaps lapsed or settled. For money, `unit` is the
smallest amount that the ticket can be settled with.';

set local citus.enable_ddl_propagation = off;

create function weir_private.denials_for(need weir_private.credit_need, denials jsonb) returns jsonb
language plpgsql stable as $$
begin
  if denials is null then
    return '[]'::jsonb;
  elsif need.unit is not null then
    denials := weir_private.denials_in_units(denials, need.unit);
  end if;
  return (select jsonb_agg(denial || jsonb_build_object('key', need.owner) order by place)
          from jsonb_array_elements(denials) with ordinality d (denial, place));
end
$$;

create function weir_private.credit_denials(
  account weir_private.account, need weir_private.credit_need
) returns jsonb language sql stable
return weir_private.denials_for(
  need, weir_private.denials_of(account, 'hold', -(need).amount, null, (need).spender));

create function weir_private.verdict(
  credit_denials jsonb, rates weir.rate_result[], lease_denials jsonb
) returns weir.admission language plpgsql stable as $$
declare
  v_rate weir.rate_result;
  v_answer weir.admission;
begin
  v_answer.denials := credit_denials;
  v_answer.limits := '[]';
  foreach v_rate in array rates loop
    if not v_rate.ok then
      v_answer.denials := v_answer.denials || weir_private.rate_denial(v_rate);
    end if;
    v_answer.limits := v_answer.limits || jsonb_build_object(
      'key', v_rate.key, 'max_hits', v_rate.max_hits, 'per_seconds', date_part('epoch', v_rate.per),
      'remaining', v_rate.remaining, 'reset_at', weir_private.utc_text(v_rate.reset_at));
  end loop;
  v_answer.denials := v_answer.denials || lease_denials;
  v_answer.ok := v_answer.denials = '[]';
  v_answer.replayed := false;
  if not v_answer.ok then
    v_answer.retry_at := weir_private.lifted_at(v_answer.denials);
  end if;
  return v_answer;
end
$$;

create function weir_private.require_admission(answer weir.admission) returns weir.admission
language plpgsql as $$
begin
  if not answer.ok then
    perform weir_private.refuse(
      case answer.denials -> 0 ->> 'code'
        when 'insufficient_credits' then 'WR001' when 'rate_limited' then 'WR004'
        when 'lease_held' then 'WR005' when 'budget_exceeded' then 'WR006'
      end,
      answer.denials -> 0 || jsonb_build_object(
        'denials', answer.denials, 'limits', answer.limits,
        'retry_at', weir_private.utc_text(answer.retry_at)));
  end if;
  return answer;
end
$$;

create function weir.check_admission(request jsonb) returns weir.admission
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_needs weir_private.needs := weir_private.needs_in(request, locking => false);
  v_credits weir_private.credit_need := v_needs.credits;
begin
  return weir_private.verdict(
    case when v_credits.amount > 0 then weir_private.credit_denials(
      weir_private.view_account(
        v_credits.owner, v_credits.bucket, weir_private.now_for(v_credits.owner)),
      v_credits) else '[]' end,
    array(select weir_private.peek_rate_limit(rate) from unnest(v_needs.rates) rate),
    to_jsonb(array(
      select weir_private.lease_denial(l.key, r.retry_at)
      from unnest(v_needs.leases) l,
           weir_private.lease_room(l.key, l.slots, weir_private.now_for(l.key)) r
      where r.room = 0 order by l.key)));
end
$$;

comment on function weir.check_admission is
'Whether weir.try_admit would admit the request now, and if not, why. Takes no lock and writes
nothing, so there is no ticket, and `remaining` is the room before the cost.';

set local citus.enable_ddl_propagation = on;

create type weir.ticket_term as (
  expires_at timestamptz,
  seconds_left double precision,
  lost_leases text[]
);

comment on type weir.ticket_term is
'When a ticket will lapse, how long that is from now, and the keys whose slot was taken from it.';

set local citus.enable_ddl_propagation = off;

create function weir_private.ticket_kept_until(expires_at timestamptz) returns timestamptz
language sql immutable
return weir_private.add_utc(expires_at, interval '1 day');

create function weir_private.with_ticket(
  answer weir.admission, ticket weir_private.tickets, at timestamptz
) returns weir.admission language plpgsql immutable as $$
begin
  answer.ticket := encode(uuid_send(ticket.ticket_id) || uuid_send(ticket.secret), 'hex');
  answer.status := case
    when ticket.settlement is not null then 'settled'
    when ticket.expires_at <= at then 'lapsed'
    else 'open'
  end;
  answer.expires_at := ticket.expires_at;
  answer.seconds_left := greatest(date_part('epoch', ticket.expires_at - at), 0);
  return answer;
end
$$;

create function weir_private.lock_ticket(ticket text) returns weir_private.tickets
language plpgsql as $$
declare
  v_id uuid;
  v_ticket weir_private.tickets;
begin
  if ticket is null then
    perform weir_private.reject_null('ticket');
  elsif length(ticket) = 64 and ticket collate "C" !~ '[^0-9a-f]' then
    v_id := left(ticket, 32)::uuid;
    select * into v_ticket from weir_private.tickets t
    where t.ticket_id = v_id and t.secret = right(ticket, 32)::uuid for no key update;
  end if;
  if v_ticket.ticket_id is null then
    perform weir_private.bad_argument(
      'unknown_ticket', 'this ticket was never issued, or lapsed more than a day ago');
  end if;
  return v_ticket;
end
$$;

create function weir_private.reject_settled_ticket(ticket weir_private.tickets) returns void
language sql as $$
  select weir_private.bad_argument(
    'ticket_settled', format('this ticket was already settled, as %s', ticket.settled_as),
    ticket.settled_as)
$$;

create function weir.extend_admission(ticket text, ttl interval default '15 minutes')
returns setof weir.ticket_term
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  v_ticket weir_private.tickets := weir_private.lock_ticket(ticket);
  v_hold weir_private.credit_holds;
  v_now timestamptz;
  v_term weir.ticket_term;
begin
  if v_ticket.settlement is not null then
    perform weir_private.reject_settled_ticket(v_ticket);
  elsif v_ticket.hold_id is not null then
    v_hold := weir_private.lock_hold(
      (v_ticket.request #>> '{credits,owner}') collate "C", v_ticket.hold_id);
  end if;
  v_now := weir_private.now();
  if v_ticket.expires_at <= v_now then
    perform weir_private.bad_argument(
      'ticket_lapsed', 'this ticket lapsed at ' || weir_private.utc_text(v_ticket.expires_at));
  elsif v_ticket.hold_id is not null then
    perform weir_private.prolong_hold(v_hold, v_ttl, weir_private.now_for(v_hold.owner));
  end if;

  v_term.expires_at := greatest(v_ticket.expires_at, weir_private.add_utc(v_now, v_ttl));
  v_term.seconds_left := date_part('epoch', v_term.expires_at - v_now);
  v_term.lost_leases := array(
    select s.key from jsonb_to_recordset(v_ticket.slots) s (key text, token bigint)
    where not weir.renew_lease(s.key, s.token, v_term.expires_at - v_now));
  update weir_private.tickets t set expires_at = v_term.expires_at
  where t.ticket_id = v_ticket.ticket_id;
  return next v_term;
end
$$;

comment on function weir.extend_admission is
'Keeps an open ticket, with its hold and its slots, for at least `ttl` from now. Raises
unknown_ticket, ticket_settled or ticket_lapsed.';

create function weir.renew_admission(ticket text, ttl interval default '15 minutes')
returns setof weir.ticket_term
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set lock_timeout = '250ms' as $$
begin
  return query select * from weir.extend_admission(ticket, ttl);
end
$$;

comment on function weir.renew_admission is
'weir.extend_admission for a loop that keeps many tickets alive. It waits at most 250 ms for a lock,
so that one busy owner cannot make the other tickets lapse.';

create function weir_private.sweep_tickets(at timestamptz) returns bigint
language sql as $$
  with due as (
    select ticket_id, weir_private.ticket_kept_until(expires_at) as kept_until
    from weir_private.tickets where sweep_at <= at
    order by sweep_at limit 1000 for update skip locked
  ), forgotten as (
    delete from weir_private.tickets t using due
    where t.ticket_id = due.ticket_id and due.kept_until <= at
  ), kept as (
    update weir_private.tickets t set sweep_at = due.kept_until from due
    where t.ticket_id = due.ticket_id and due.kept_until > at
  )
  select count(*) from due
$$;

create function weir_private.take_needs(
  needs weir_private.needs, ttl interval, description text, metadata jsonb,
  out answer weir.admission, out taken weir_private.tickets, out at timestamptz
) language plpgsql as $$
declare
  v_credits weir_private.credit_need := needs.credits;
  v_account weir_private.account;
  v_windows weir_private.rate_buckets[];
  v_rate_times timestamptz[];
  v_tokens bigint[];
  v_lease_times timestamptz[];
  v_rates weir.rate_result[] := array[]::weir.rate_result[];
  v_credit_denials jsonb := '[]'::jsonb;
  v_lease_denials jsonb := '[]'::jsonb;
  v_full_until timestamptz;
begin
  if v_credits.amount > 0 then
    v_account := weir_private.open_account(v_credits.owner, v_credits.bucket);
    v_credit_denials := weir_private.credit_denials(v_account, v_credits);
  end if;
  for i in 1 .. cardinality(needs.rates) loop
    v_windows[i] := weir_private.lock_bucket(needs.rates[i]);
  end loop;
  for i in 1 .. cardinality(needs.leases) loop
    v_tokens[i] := weir_private.lock_lease_key(needs.leases[i].key, ttl);
  end loop;
  at := weir_private.now();

  for i in 1 .. cardinality(needs.rates) loop
    v_rate_times[i] := weir_private.now_for(needs.rates[i].key);
    v_rates[i] := weir_private.judge_hits(
      v_windows[i], needs.rates[i].max_hits, needs.rates[i].cost, v_rate_times[i]);
  end loop;
  for i in 1 .. cardinality(needs.leases) loop
    v_lease_times[i] := weir_private.now_for(needs.leases[i].key);
    v_full_until :=
      weir_private.lease_full_until(needs.leases[i].key, needs.leases[i].slots, v_lease_times[i]);
    if v_full_until is not null then
      v_lease_denials :=
        v_lease_denials || weir_private.lease_denial(needs.leases[i].key, v_full_until);
    end if;
  end loop;
  if v_credit_denials || v_lease_denials <> '[]'
     or exists (select from unnest(v_rates) where not ok)
  then
    answer := weir_private.verdict(v_credit_denials, v_rates, v_lease_denials);
    return;
  end if;

  taken.expires_at := weir_private.add_utc(at, ttl);
  taken.hits := '[]';
  taken.slots := '[]';
  if v_credits.amount > 0 then
    taken.hold_id := (weir_private.open_hold(
      v_account, v_credits.amount, greatest(taken.expires_at - v_account.at, ttl), description,
      metadata, v_credits.spender)).hold_id;
  elsif v_credits.amount = 0 then
    taken.description := description;
    taken.metadata := metadata;
  end if;
  for i in 1 .. cardinality(needs.rates) loop
    v_rates[i] := weir_private.spend_from(v_windows[i], needs.rates[i], v_rate_times[i]);
    taken.hits := taken.hits || jsonb_build_object(
      'key', needs.rates[i].key, 'per', weir_private.duration_text(needs.rates[i].per),
      'cost', needs.rates[i].cost, 'ends_at', v_rates[i].reset_at,
      'generation', v_windows[i].generation);
  end loop;
  for i in 1 .. cardinality(needs.leases) loop
    perform weir_private.add_lease_holder(
      needs.leases[i].key, v_tokens[i], v_lease_times[i],
      weir_private.add_utc(v_lease_times[i], ttl));
    taken.slots :=
      taken.slots || jsonb_build_object('key', needs.leases[i].key, 'token', v_tokens[i]);
  end loop;
  answer := weir_private.verdict('[]', v_rates, '[]');
end
$$;

create function weir_private.keyed_ticket_id(needs weir_private.needs, idempotency_key text)
returns uuid language sql stable as $$
  select encode(substr(sha256(convert_to(jsonb_build_array(
    idempotency_key,
    coalesce(to_jsonb((needs.credits).owner), to_jsonb(array(
      select key from unnest(needs.rates) union select key from unnest(needs.leases) order by 1)))
  )::text, 'UTF8')), 1, 16), 'hex')::uuid
$$;

create function weir_private.lock_keyed_ticket(id uuid, request jsonb, holder text)
returns weir_private.tickets language plpgsql as $$
declare
  v_ticket weir_private.tickets;
begin
  insert into weir_private.tickets as t (
    ticket_id, secret, expires_at, sweep_at, request, holder, hits, slots)
  values (id, gen_random_uuid(), 'infinity', 'infinity', request, holder, '[]', '[]')
  on conflict on constraint tickets_pkey do update set secret = t.secret
  returning * into v_ticket;
  return v_ticket;
end
$$;

create function weir_private.admit(
  request jsonb, ttl interval, idempotency_key text, holder text, description text, metadata jsonb
) returns weir.admission language plpgsql as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  v_needs weir_private.needs := weir_private.needs_in(request, locking => true);
  v_keyed weir_private.tickets;
  v_ticket weir_private.tickets;
  v_answer weir.admission;
  v_outcome record;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if idempotency_key is not null then
    v_keyed := weir_private.lock_keyed_ticket(
      weir_private.keyed_ticket_id(v_needs, idempotency_key), request,
      case when holder is not null then weir_private.valid_key('holder', holder) end);
    if v_keyed.limits is not null then
      perform weir_private.require_same_request(idempotency_key, v_keyed.request, request);
      v_answer := weir_private.verdict('[]', '{}', '[]');
      v_answer.limits := v_keyed.limits;
      v_answer.unit := (v_needs.credits).unit;
      v_answer.replayed := (v_keyed.holder = holder collate "C") is not true;
      return weir_private.with_ticket(v_answer, v_keyed, weir_private.now());
    end if;
  end if;

  v_outcome := weir_private.take_needs(v_needs, v_ttl, description, metadata);
  v_answer := v_outcome.answer;
  if not v_answer.ok then
    -- A refusal leaves its idempotency key unused.
    delete from weir_private.tickets t where t.ticket_id = v_keyed.ticket_id;
    return v_answer;
  end if;
  v_answer.unit := (v_needs.credits).unit;
  v_ticket := v_outcome.taken;
  insert into weir_private.tickets (
    ticket_id, secret, expires_at, sweep_at, request, holder, hold_id, description, metadata,
    hits, slots, limits)
  values (
    coalesce(v_keyed.ticket_id, gen_random_uuid()), gen_random_uuid(), v_ticket.expires_at,
    weir_private.ticket_kept_until(v_ticket.expires_at), request, v_keyed.holder, v_ticket.hold_id,
    v_ticket.description, v_ticket.metadata, v_ticket.hits, v_ticket.slots,
    case when idempotency_key is not null then v_answer.limits end)
  on conflict on constraint tickets_pkey do update
    set expires_at = excluded.expires_at, sweep_at = excluded.sweep_at, hold_id = excluded.hold_id,
        description = excluded.description, metadata = excluded.metadata, hits = excluded.hits,
        slots = excluded.slots, limits = excluded.limits
  returning * into v_ticket;
  return weir_private.with_ticket(v_answer, v_ticket, v_outcome.at);
end
$$;

create function weir.admit(
  request jsonb, ttl interval default '15 minutes', idempotency_key text default null,
  holder text default null, description text default null, metadata jsonb default null
) returns setof weir.admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.require_admission(
    weir_private.admit(request, ttl, idempotency_key, holder, description, metadata));
end
$$;

comment on function weir.admit is
'Takes all that the request names, or raises its first denial and takes nothing: a hold for
`credits`, the cost of each of `rates`, and a slot of each of `leases`. The ticket lapses after
`ttl`. A repeated idempotency key gives the first ticket, as `replayed` unless `holder`, any text
that is unique to this run of the work, is also the same. `description` and `metadata` go on the
hold, and on the entry unless the settlement has its own.';

create function weir.try_admit(
  request jsonb, ttl interval default '15 minutes', idempotency_key text default null,
  holder text default null, description text default null, metadata jsonb default null
) returns setof weir.admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return next weir_private.admit(request, ttl, idempotency_key, holder, description, metadata);
end
$$;

comment on function weir.try_admit is
'Like weir.admit, but returns a refusal as a row with `ok` false.';

set local citus.enable_ddl_propagation = on;

create type weir.settled_admission as (
  ok boolean,
  entry_id bigint,
  charged numeric,
  unpaid numeric,
  balance numeric,
  replayed boolean,
  denials jsonb
);

comment on type weir.settled_admission is
'What was charged, how much more was used than could be taken, and the balance after it, in the
units of the request. `ok` is false if anything is unpaid, and `denials` then says why. `balance` is
null if no credit was held or used.';

set local citus.enable_ddl_propagation = off;

create function weir_private.charge_ticket(
  need weir_private.credit_need, hold_id bigint, used bigint, description text, metadata jsonb
) returns weir.credit_result language plpgsql as $$
declare
  v_hold weir_private.credit_holds;
  v_account weir_private.account;
  v_denials jsonb;
  v_amount bigint := used;
  v_result weir.credit_result;
begin
  if hold_id is null then
    v_hold.owner := need.owner;
    v_hold.bucket := need.bucket;
    v_hold.spender := need.spender;
  else
    v_hold := weir_private.lock_hold(need.owner, hold_id);
    if v_hold.captured is not null then
      perform weir_private.reject_settled(v_hold);
    end if;
  end if;

  v_account := weir_private.account_without(v_hold);
  v_denials := weir_private.capture_denials(v_hold, v_account, used, allow_overdraft => null);
  if v_denials is not null then
    v_amount := weir_private.payable(
      used, weir_private.covered_by(v_hold, v_account.at), v_denials);
  end if;

  if hold_id is not null then
    v_result := weir_private.write_capture(
      v_hold, v_account, v_amount, description, metadata, unpaid => used - v_amount);
  elsif v_amount > 0 then
    v_result := weir_private.credit_accepted(v_account, -v_amount, v_account.next_id);
    perform weir_private.post_entry(
      v_account, 'deduct', -v_amount, description, metadata, need.spender);
  else
    v_result := weir_private.credit_accepted(v_account, 0, entry_id => null);
  end if;
  v_result.denials := weir_private.denials_for(need, v_denials);
  return v_result;
end
$$;

create function weir_private.true_costs(hits jsonb, costs jsonb) returns bigint[]
language plpgsql as $$
declare
  v_keys text[];
begin
  if costs <> 'null' then
    v_keys := array(select hit ->> 'key' from jsonb_array_elements(hits) hit);
    costs := weir_private.valid_item(costs, v_keys);
  elsif hits = '[]' then
    return array[]::bigint[];
  end if;
  return array(
    select weir_private.valid_number(
      'cost', coalesce(weir_private.whole_number(costs, h.key), h.cost), 0,
      greatest(h.cost, 1000000000000000))
    from jsonb_to_recordset(hits) h (key text, cost bigint));
end
$$;

create function weir_private.correct_rates(hits jsonb, costs bigint[]) returns void
language plpgsql as $$
declare
  v_hit jsonb;
  v_rate weir_private.rate_limit;
begin
  for i in 1 .. cardinality(costs) loop
    v_hit := hits -> (i - 1);
    v_rate.cost := (v_hit ->> 'cost')::bigint;
    continue when costs[i] = v_rate.cost;
    v_rate.key := v_hit ->> 'key';
    v_rate.per := (v_hit ->> 'per')::interval;
    perform weir_private.correct_hits(
      v_rate, costs[i] - v_rate.cost, (v_hit ->> 'ends_at')::timestamptz,
      (v_hit ->> 'generation')::uuid);
  end loop;
end
$$;

create function weir.settle_admission(
  ticket text, credits numeric default null, costs jsonb default null,
  description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_ticket weir_private.tickets := weir_private.lock_ticket(ticket);
  v_need weir_private.credit_need := weir_private.credit_need_in(v_ticket.request, locking => true);
  v_unit numeric := coalesce(v_need.unit, 1);
  v_used bigint := coalesce(v_need.amount, 0);
  v_costs bigint[] := weir_private.true_costs(v_ticket.hits, costs);
  v_settled_as jsonb;
  v_charge weir.credit_result;
  v_result weir.settled_admission;
begin
  perform weir_private.valid_notes(description, metadata, null);
  if credits is not null then
    v_used := weir_private.ledger_amount('credits', credits::text, v_need.unit);
  end if;
  if v_used > 0 and v_need.owner is null then
    perform weir_private.bad_argument(
      'ticket_has_no_credits', 'this ticket was admitted without credits, so it cannot charge any');
  end if;

  v_settled_as := jsonb_build_object('credits', v_used * v_unit, 'costs', v_costs);
  if v_ticket.settled_as = v_settled_as then
    v_result := jsonb_populate_record(v_result, v_ticket.settlement);
    v_result.replayed := true;
    return next v_result;
    return;
  elsif v_ticket.settled_as is not null then
    perform weir_private.reject_settled_ticket(v_ticket);
  end if;

  if v_ticket.hold_id is not null or v_used > 0 then
    v_charge := weir_private.charge_ticket(
      v_need, v_ticket.hold_id, v_used, coalesce(description, v_ticket.description),
      coalesce(metadata, v_ticket.metadata));
  end if;
  perform weir_private.correct_rates(v_ticket.hits, v_costs);
  if v_ticket.slots <> '[]' then
    perform weir.release_lease(s.key, s.token)
    from jsonb_to_recordset(v_ticket.slots) s (key text, token bigint);
  end if;

  v_result.entry_id := v_charge.entry_id;
  v_result.charged := coalesce(-v_charge.requested, 0) * v_unit;
  v_result.unpaid := v_used * v_unit - v_result.charged;
  v_result.balance := v_charge.balance * v_unit;
  v_result.ok := v_result.unpaid = 0;
  v_result.replayed := false;
  v_result.denials := coalesce(v_charge.denials, '[]');
  update weir_private.tickets t
  set settled_as = v_settled_as, settlement = to_jsonb(v_result), description = null,
      metadata = null
  where t.ticket_id = v_ticket.ticket_id;
  return next v_result;
end
$$;

comment on function weir.settle_admission is
'Charges `credits`, corrects each rate to its cost in `costs`, an object by key, and frees the
slots. What is left out stays as reserved. Of an overrun it takes what the guard and the budgets
allow, and returns the rest as `unpaid`. The same settlement again is a replay, and any other raises
ticket_settled.';

create function weir_private.lock_tickets_of(calls jsonb[]) returns jsonb[]
language plpgsql as $$
declare
  v_step record;
  v_requests jsonb[] := array[]::jsonb[];
begin
  for v_step in
    with admissions as (
      select c.call, c.place, nullif(c.call -> 'request', 'null') as request
      from unnest(calls) with ordinality c (call, place) where c.call ->> 'call' = 'try_admit'
    ), keyed as materialized (
      select d.request, weir_private.needs_in(d.request, locking => true) as needs
      from (select distinct request from admissions where call ->> 'idempotency_key' is not null) d
    )
    select a.call, a.place, a.request, id, replace(id::text, '-', '') collate "C" as ticket
    from admissions a left join keyed k on k.request = a.request
      and a.call ->> 'idempotency_key' is not null,
      lateral (select case when k.request is not null then
        weir_private.keyed_ticket_id(k.needs, a.call ->> 'idempotency_key') end) named (id)
    union all
    select c.call, c.place, null, null, c.call ->> 'ticket'
    from unnest(calls) with ordinality c (call, place) where c.call ->> 'call' = 'settle_admission'
    order by ticket, place
  loop
    if v_step.id is not null then
      perform weir_private.lock_keyed_ticket(
        v_step.id, v_step.request,
        case when v_step.call ->> 'holder' is not null
          then weir_private.valid_key('holder', v_step.call ->> 'holder') end);
    elsif v_step.call ->> 'call' = 'settle_admission' then
      v_step.request := (weir_private.lock_ticket(v_step.ticket)).request;
    end if;
    v_requests := v_requests || v_step.request;
  end loop;
  return v_requests;
end
$$;

create function weir_private.lock_for_calls(calls jsonb[]) returns void
language plpgsql as $$
declare
  v_admits boolean :=
    exists (select from unnest(calls) c where c ->> 'call' in ('try_admit', 'settle_admission'));
  v_needs weir_private.needs[];
  v_owners text[];
  v_leases text[];
begin
  if v_admits then
    v_needs := array(
      select weir_private.needs_in(d.request, locking => true)
      from (select distinct unnest(weir_private.lock_tickets_of(calls))) d (request));
  end if;
  v_owners := array(
    select o.owner from (
      select (c ->> 'owner') collate "C" from unnest(calls) c
      union select (n.credits).owner from unnest(v_needs) n) o (owner)
    where weir_private.is_key(o.owner) order by o.owner);
  if v_admits or cardinality(v_owners) > 1 then
    perform weir_private.lock_owner(owner, ids => 0) from unnest(v_owners) owner;
  end if;
  if v_admits then
    perform weir_private.lock_windows(array(
      select distinct on (r.key, r.per) r from unnest(v_needs) n, unnest(n.rates) r
      order by r.key, r.per), skip_locked => false);
    v_leases := array(select distinct l.key from unnest(v_needs) n, unnest(n.leases) l order by 1);
    perform weir_private.lock_lease_key(key, interval '15 minutes')
    from unnest(v_leases) key where cardinality(v_leases) > 1;
  end if;
end
$$;

create function weir_private.parse_deductions(calls jsonb[]) returns weir_private.batch_change[]
language plpgsql as $$
declare
  v_item jsonb := calls[1];
  v_change weir_private.batch_change;
  v_changes weir_private.batch_change[] := array[]::weir_private.batch_change[];
begin
  v_change.owner := weir_private.valid_key('owner', v_item ->> 'owner');
  v_change.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
  v_change.allow_overdraft := (v_item ->> 'allow_overdraft')::boolean;
  foreach v_item in array calls loop
    v_change.amount := weir_private.whole_number(v_item, 'amount');
    v_change.amount := -weir_private.valid_amount('deduct', v_change.amount);
    v_change.description := v_item ->> 'description';
    v_change.metadata := nullif(v_item -> 'metadata', 'null');
    v_change.idempotency_key := v_item ->> 'idempotency_key';
    v_change.spender :=
      case when v_item ? 'spender' then weir_private.spender_in(v_item -> 'spender') end;
    if weir_private.valid_notes(v_change.description, v_change.metadata, v_change.idempotency_key)
    then
      v_changes := array_append(v_changes, v_change);
    end if;
  end loop;
  return v_changes;
end
$$;

create function weir_private.account_for_run(
  account weir_private.account, changes weir_private.batch_change[]
) returns weir_private.account language plpgsql as $$
declare
  v_total bigint;
  v_keys_are_new boolean;
begin
  if account.rules ?| '{budgets,watches}' then
    return null;
  end if;
  select sum(c.amount), count(c.idempotency_key) = count(distinct c.idempotency_key) and count((
    select 1 from weir_private.credit_requests r
    where r.owner = account.owner and r.idempotency_key = c.idempotency_key)) = 0
  into v_total, v_keys_are_new from unnest(changes) c;
  if not v_keys_are_new
     or not weir_private.passes_guard(account, v_total, changes[1].allow_overdraft) then
    return null;
  elsif account.has_grants then
    select g.grant_id, g.free, -v_total into account.grant_id, account.grant_free, account.drawn
    from weir_private.live_grants(account.owner, account.bucket, account.at) g
    where g.free > 0 order by g.expires_at, g.grant_id limit 1;
    if coalesce(account.grant_free < account.drawn, account.available < account.balance) then
      return null;
    end if;
  end if;
  return account;
end
$$;

create function weir_private.post_run(
  account weir_private.account, changes weir_private.batch_change[]
) returns json[] language plpgsql as $$
declare
  v_uncovered bigint := least(account.uncovered, weir_private.subtotal_spacing() - 1);
  v_before bigint := account.next_id - 1;  -- plus a change's place gives its id
  v_balances bigint[];
  v_answers json[];
begin
  select array_agg(account.balance + c.so_far order by c.place),
         array_agg(to_json(weir_private.new_credit_result(
           ok => true, entry_id => v_before + c.place, requested => c.amount,
           available => account.available + (c.so_far - c.amount),
           minimum_balance => account.minimum_balance, balance => account.balance + c.so_far
         )) order by c.place)
  into v_balances, v_answers
  from (select c.amount, c.ordinality as place,
               (sum(c.amount) over (order by c.ordinality rows unbounded preceding))::bigint
                 as so_far
        from unnest(changes) with ordinality c) c;

  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata, spender)
  select v_before + c.ordinality, c.amount, account.at, account.owner, account.bucket, 'deduct',
         c.description, c.metadata, c.spender
  from unnest(changes) with ordinality c;

  insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
  select v_before + place, account.at, v_balances[place], account.owner, account.bucket
  from generate_series(weir_private.subtotal_spacing() - v_uncovered, cardinality(changes),
                       weir_private.subtotal_spacing()) place;

  if account.grant_id is not null then
    insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount)
    select account.owner, v_before + c.ordinality, account.grant_id, false, c.amount
    from unnest(changes) with ordinality c;
  end if;

  insert into weir_private.credit_requests (owner, idempotency_key, request, result)
  select account.owner, c.idempotency_key,
         weir_private.credit_request('deduct', account.bucket, -c.amount, null, c.spender),
         c.unnest::jsonb
  from unnest(changes, v_answers) c
  where c.idempotency_key is not null;
  account := weir_private.save_account(account);
  return v_answers;
end
$$;

create function weir_private.run_deductions(owner text, calls jsonb[]) returns json[]
language plpgsql as $$
declare
  v_changes weir_private.batch_change[];
  v_account weir_private.account;
begin
  v_changes := weir_private.parse_deductions(calls);
  v_account := weir_private.account_for_run(
    weir_private.open_account(owner, v_changes[1].bucket), v_changes);
  if v_account.owner is not null then
    perform weir_private.lock_owner(owner, ids => cardinality(calls) - 1);
    return weir_private.post_run(v_account, v_changes);
  end if;
  perform weir_private.lock_owner(owner, ids => -1);  -- gives back the unused id
  return array(select to_json(r) from unnest(weir_private.apply_changes(v_changes, 'deduct')) r);
exception when data_exception or sqlstate 'WR101' then
  return null;
end
$$;

create function weir_private.keys_of_call(name text) returns text[]
language sql immutable
return case
  when name = 'add_credits'
    then '{call,owner,amount,description,bucket,metadata,idempotency_key,expires_at}'::text[]
  when name in ('try_deduct_credits', 'try_modify_credits')
    then '{call,owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft,spender}'
  when name = 'try_set_credits'
    then '{call,owner,balance,description,bucket,metadata,idempotency_key,allow_overdraft}'
  when name = 'try_hold_credits'
    then '{call,owner,amount,ttl,bucket,description,metadata,idempotency_key}'::text[]
      || '{allow_overdraft,spender}'::text[]
  when name = 'try_capture_hold'
    then '{call,owner,hold_id,amount,allow_overdraft,description,metadata}'
  when name = 'release_hold' then '{call,owner,hold_id}'
  when name = 'claim_hold' then '{call,owner,hold_id,holder,ttl}'
  when name = 'finish_hold' then '{call,owner,hold_id,holder,used,allow_overdraft}'
  when name = 'try_admit' then '{call,request,ttl,idempotency_key,holder,description,metadata}'
  when name = 'settle_admission' then '{call,ticket,credits,costs,description,metadata}'
end;

create function weir_private.check_call(item jsonb, caller name) returns void
language plpgsql as $$
declare
  v_name text := item ->> 'call';
  v_keys text[] := weir_private.keys_of_call(v_name);
begin
  if v_keys is null and jsonb_typeof(item) = 'object' then
    perform weir_private.bad_argument(
      'unknown_call', format('`call` must name a function that can be batched, not %s',
                             coalesce(weir_private.quoted(v_name), 'null')));
  end if;
  item := weir_private.valid_item(item, v_keys);
  if not has_function_privilege(caller, ('weir.' || v_name)::regproc, 'execute') then
    perform weir_private.require_manage(caller, 'call ' || v_name);
  elsif (item ->> 'allow_overdraft')::boolean then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
end
$$;

create function weir_private.run_call(item jsonb) returns json
language plpgsql as $$
declare
  v_owner text := item ->> 'owner';
  v_amount bigint := weir_private.whole_number(item, 'amount');
  v_hold_id bigint := weir_private.whole_number(item, 'hold_id');
  v_description text := item ->> 'description';
  v_bucket text := item ->> 'bucket';
  v_metadata jsonb := nullif(item -> 'metadata', 'null');
  v_key text := item ->> 'idempotency_key';
  v_overdraft boolean := (item ->> 'allow_overdraft')::boolean;
  v_spender text[] :=
    case when item ? 'spender' then weir_private.spender_in(item -> 'spender') end;
  v_ttl interval := case when item ? 'ttl' then weir.parse_duration(item ->> 'ttl') end;
begin
  case item ->> 'call'
  when 'try_deduct_credits' then
    return to_json(weir.try_deduct_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key, v_overdraft, v_spender));
  when 'try_hold_credits' then
    return to_json(weir.try_hold_credits(
      v_owner, v_amount, v_ttl, v_bucket, v_description, v_metadata, v_key, v_overdraft,
      v_spender));
  when 'try_capture_hold' then
    return to_json(weir.try_capture_hold(
      v_owner, v_hold_id, v_amount, v_overdraft, v_description, v_metadata));
  when 'claim_hold' then
    return to_json(weir.claim_hold(v_owner, v_hold_id, item ->> 'holder', v_ttl));
  when 'finish_hold' then
    return to_json(weir.finish_hold(
      v_owner, v_hold_id, item ->> 'holder', weir_private.whole_number(item, 'used'), v_overdraft));
  when 'release_hold' then
    return to_json(weir.release_hold(v_owner, v_hold_id));
  when 'try_admit' then
    return to_json(weir.try_admit(
      nullif(item -> 'request', 'null'), v_ttl, v_key, item ->> 'holder', v_description,
      v_metadata));
  when 'settle_admission' then
    return to_json(weir.settle_admission(
      item ->> 'ticket', (item ->> 'credits')::numeric, nullif(item -> 'costs', 'null'),
      v_description, v_metadata));
  when 'add_credits' then
    return to_json(weir.add_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key,
      (item ->> 'expires_at')::timestamptz));
  when 'try_modify_credits' then
    return to_json(weir.try_modify_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key, v_overdraft, v_spender));
  when 'try_set_credits' then
    return to_json(weir.try_set_credits(
      v_owner, weir_private.whole_number(item, 'balance'), v_description, v_bucket, v_metadata,
      v_key, v_overdraft));
  end case;
end
$$;

create function weir_private.run_starts(calls jsonb[]) returns integer[]
language plpgsql immutable as $$
declare
  v_terms jsonb;
  v_last_terms jsonb;
  v_starts integer[] := array[]::integer[];
begin
  for place in 1 .. cardinality(calls) loop
    v_terms := case when calls[place] ->> 'call' = 'try_deduct_credits'
      then calls[place] - '{amount,description,metadata,idempotency_key,spender}'::text[] end;
    if (v_terms = v_last_terms) is not true then
      v_starts := array_append(v_starts, place);
      v_last_terms := v_terms;
    end if;
  end loop;
  return v_starts;
end
$$;

create function weir_private.run_calls(calls jsonb, caller name) returns json[]
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_calls jsonb[] := array(select jsonb_array_elements(weir_private.valid_batch('calls', calls)));
  v_firsts integer[] := weir_private.run_starts(v_calls);
  v_heads jsonb[] := array[]::jsonb[];  -- the first call of each run, which stands for the others
  v_run jsonb[];
  v_run_answers json[];
  v_answers json[] := array[]::json[];
  v_place integer;
  v_detail text;
begin
  foreach v_place in array v_firsts loop
    perform weir_private.check_call(v_calls[v_place], caller);
    v_heads := array_append(v_heads, v_calls[v_place]);
  end loop;
  v_place := null;
  perform weir_private.lock_for_calls(v_heads);

  for run in 1 .. cardinality(v_firsts) loop
    v_run := v_calls[v_firsts[run]:coalesce(v_firsts[run + 1] - 1, cardinality(v_calls))];
    v_run_answers := case when cardinality(v_run) > 2
      then weir_private.run_deductions((v_run[1] ->> 'owner') collate "C", v_run) end;
    for i in 1 .. cardinality(v_run) loop
      v_place := v_firsts[run] + i - 1;
      v_answers[v_place] := coalesce(v_run_answers[i], weir_private.run_call(v_run[i]));
    end loop;
  end loop;
  return v_answers;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('call', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create function weir_caller.run_calls(calls jsonb) returns json[] language sql
return weir_private.run_calls(calls, current_user);

create function weir.run_calls(calls jsonb) returns setof json
language plpgsql as $$
begin
  return query select pg_catalog.unnest(weir_caller.run_calls(calls));
end
$$;

comment on function weir.run_calls is
'Makes up to 10,000 calls in order, and returns the answer of each as JSON. A call is an object with
its arguments by name, and as `call` one of add_credits, try_deduct_credits, try_modify_credits,
try_set_credits, try_hold_credits, try_capture_hold, release_hold, claim_hold, finish_hold,
try_admit and settle_admission. Each needs the level that it needs alone. An error undoes all.';

create or replace function weir_private.find_lifecycle(lifecycle text, code_revision integer default null)
returns weir_private.lifecycles language plpgsql stable as $$
declare
  v_name text collate "C" := weir_private.valid_name('lifecycle', lifecycle);
  v_lifecycle weir_private.lifecycles;
begin
  select * into v_lifecycle from weir_private.lifecycles l where l.lifecycle = v_name;
  if not found then
    perform weir_private.bad_argument('definition_lost', weir_private.lost_message(lost))
    from weir_private.lost_lifecycles() lost where lost.lifecycle = v_name;
  end if;
  if code_revision > coalesce(v_lifecycle.revision, 0) then
    perform weir_private.reject_old_snapshot();
  elsif v_lifecycle.lifecycle is null then
    perform weir_private.bad_argument(
      'unknown_lifecycle', format('there is no lifecycle %s', weir_private.quoted(lifecycle)));
  end if;
  return v_lifecycle;
end
$$;

create function weir_private.remembered_columns(lifecycle text) returns setof text
language sql stable as $$
  select unnest(s.stamps) from weir_private.states s where s.lifecycle = $1
  union
  select unnest(t.snapshots) from weir_private.transitions t where t.lifecycle = $1
  union
  select unnest((q.quota).scope) from weir_private.quotas_of($1) q
$$;

create function weir_private.new_context(
  lifecycle text, transition text, from_state text, to_state text, actor text, reason text,
  payload jsonb, system boolean, at timestamptz
) returns weir.transition_context language sql immutable
return row(
  lifecycle, transition, from_state, to_state, actor, reason, payload, system, at
)::weir.transition_context;

create function weir_private.new_result(
  ok boolean, from_state text, to_state text, version bigint, history_id bigint default null,
  replayed boolean default false, denials jsonb default '[]', retry_at timestamptz default null
) returns weir.transition_result language sql immutable
return row(
  ok, from_state, to_state, version, history_id, replayed, denials, retry_at
)::weir.transition_result;

set local citus.enable_ddl_propagation = on;

create type weir_private.subject as (
  lifecycle text collate "C",
  subject text collate "C",  -- the key, as the row spells it
  state text collate "C",    -- null if the caller sees no such row
  revision integer,          -- of the generated code; null if that does not know the lifecycle
  is_locked boolean
);

create type weir_private.request as (
  caller name,
  writes boolean,   -- false if the caller only wants the answer
  raising boolean,  -- whether a refusal is an error
  transition text collate "C",
  actor text,
  reason text,
  payload jsonb,
  changes jsonb,
  system boolean,
  expected_version bigint,
  idempotency_key text collate "C",
  receipt text,
  require_receipt boolean,
  to_history_id bigint,
  is_rollback boolean
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_request(
  caller name, writes boolean, raising boolean, transition text default null,
  actor text default null, reason text default null, payload jsonb default null,
  changes jsonb default null, system boolean default false, expected_version bigint default null,
  idempotency_key text default null, receipt text default null,
  require_receipt boolean default false, to_history_id bigint default null,
  is_rollback boolean default false
) returns weir_private.request language sql immutable
return row(
  caller, writes, raising, transition, actor, reason, payload, changes, system, expected_version,
  idempotency_key, receipt, require_receipt, to_history_id, is_rollback
)::weir_private.request;

set local citus.enable_ddl_propagation = on;

create type weir_private.hook as (
  name text collate "C",
  context weir.transition_context
);

create type weir_private.effects as (
  context weir.transition_context,
  sets_stamps boolean,
  changes jsonb,                -- other columns to set, stamps included
  update_sql text,              -- the statement that sets them
  hooks weir_private.hook[],
  starts_stay boolean,          -- the new stay's expiry has yet to be worked out
  columns_before jsonb,         -- for a rollback
  snapshots text[],
  enqueues text[],
  is_rollback boolean
);

create type weir_caller.answer as (
  result weir.transition_result,
  needs_savepoint boolean,
  receipt text  -- for that second call, if the first has spent the hits
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_answer(
  result weir.transition_result, needs_savepoint boolean default false, receipt text default null
) returns weir_caller.answer language sql immutable
return row(result, needs_savepoint, receipt)::weir_caller.answer;

set local citus.enable_ddl_propagation = on;

create type weir_private.decision as (
  answer weir_caller.answer,
  lifecycle text collate "C",
  subject text collate "C",
  to_state text collate "C",
  outer_entering text,  -- see mark_entering; null if this move made no mark
  effects weir_private.effects
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_decision(
  answer weir_caller.answer, lifecycle text default null, subject text default null,
  to_state text default null, outer_entering text default null,
  effects weir_private.effects default null
) returns weir_private.decision language sql immutable
return row(answer, lifecycle, subject, to_state, outer_entering, effects)::weir_private.decision;

set local citus.enable_ddl_propagation = on;

create type weir_private.outcome as (
  decision weir_private.decision,
  written_state text collate "C",  -- null if no row was written
  hook_error text,
  hook_sqlstate text
);

create type weir_private.full_quota as (
  place integer,  -- among the quotas of its state
  max bigint,
  used bigint     -- counted no further than is needed to decide
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_full_quota(place integer, max bigint, used bigint)
returns weir_private.full_quota language sql immutable
return row(place, max, used)::weir_private.full_quota;

set local citus.enable_ddl_propagation = on;

create type weir_private.facts as (
  state text collate "C",  -- null if the row is gone
  row_version tid,
  is_deleted boolean,
  guard_codes text[],      -- one for each guard; null where it allows
  opens_at timestamptz,
  deadline timestamptz,
  cost_amount bigint,
  cost_owner text collate "C",
  cost_spender text[] collate "C",
  maxes bigint[],          -- one for each quota whose max is computed
  full_quotas weir_private.full_quota[],
  ttl interval,
  expires_at timestamptz,
  entered_at timestamptz,
  columns jsonb
);

set local citus.enable_ddl_propagation = off;

create function weir_private.is_unique(relation oid, number smallint) returns boolean
language plpgsql stable as $$
begin
  return (
    select exists (
      select from pg_index i
      where i.indrelid = relation and i.indisunique and i.indisvalid and i.indimmediate
        and i.indnkeyatts = 1 and i.indkey[0] = number and i.indpred is null));
end
$$;

create function weir_private.name_sql(name text) returns text
language sql immutable
return '"' || replace(name, '"', '""') || '"';

create or replace function weir_private.column_list(columns text[], prefix text default 't.') returns text
language sql stable as $$
  select string_agg(prefix || weir_private.name_sql(name), ', ') from unnest(columns) name
$$;

create function weir_private.key_is(
  lifecycle weir_private.lifecycles, subject_sql text, row_sql text default 't'
) returns text language sql stable
return format('%s.%s %s (%s)%s', row_sql, weir_private.name_sql((lifecycle).key_column),
              (lifecycle).key_equals, subject_sql, (lifecycle).key_cast);

create function weir_private.subject_sql(
  lifecycle weir_private.lifecycles, row_sql text default 't'
) returns text language sql stable
return format('%s.%s::pg_catalog.text collate pg_catalog."C"',
              row_sql, weir_private.name_sql((lifecycle).key_column));

create or replace function weir_private.state_sql(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql stable
return format('coalesce(%s.%s::pg_catalog.text, %L)',
              row_sql, weir_private.name_sql((lifecycle).state_column), (lifecycle).initial);

create function weir_private.state_is(
  lifecycle weir_private.lifecycles, state text, row_sql text default 't'
) returns text language sql stable as $$
  select format(
    case when state = lifecycle.initial and not a.attnotnull then
      '(%1$s.%2$s = %3$L or %1$s.%2$s is null)'
    else '%s.%s = %L' end,
    row_sql, weir_private.name_sql(lifecycle.state_column), state)
  from pg_attribute a
  where a.attrelid = to_regclass(lifecycle.table_sql) and a.attname = lifecycle.state_column
$$;

create function weir_private.is_deleted(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql immutable
return '(' || row_sql || '.' || (lifecycle).deletion_test || ')';

create function weir_private.is_counted(
  lifecycle weir_private.lifecycles, state text, row_sql text default 't'
) returns text language sql stable
return weir_private.state_is(lifecycle, state, row_sql)
  || coalesce(' and not ' || weir_private.is_deleted(lifecycle, row_sql), '');

create function weir_private.has_changed(lifecycle weir_private.lifecycles, column_name text)
returns text language sql stable as $$
  select format('not coalesce(old.%1$s %2$s new.%1$s, num_nulls(old.%1$s, new.%1$s) = 2)',
                weir_private.name_sql(column_name), c.equals)
  from weir_private.find_column(to_regclass(lifecycle.table_sql), column_name) c
$$;

create function weir_private.ask(
  lifecycle weir_private.lifecycles, query text, subjects text[] default null
) returns jsonb language plpgsql
set search_path = pg_catalog, pg_temp set row_security = off set timezone = 'UTC'
set datestyle = 'ISO, YMD' set intervalstyle = 'iso_8601' set extra_float_digits = 3
set enable_seqscan = on set enable_bitmapscan = on set plan_cache_mode = auto as $$
declare
  v_answer jsonb;
begin
  perform set_config('search_path', lifecycle.search_path, true);
  execute query into v_answer using subjects;
  return v_answer;
end
$$;

create function weir_private.lock_subject(
  lifecycle text, subject text, locks boolean, out seen weir_private.subject
) language plpgsql as $$
#variable_conflict use_variable
declare
  v_key pg_catalog.text := subject;
begin
  -- ======================== Generated from here on: lock_subject =======================
  -- ======================== Generated up to here: lock_subject =========================
  seen.lifecycle := lifecycle;
  seen.subject := subject;
  seen.is_locked := locks;
end
$$;

create function weir_private.write_subject(
  decision weir_private.decision, out outcome weir_private.outcome
) language plpgsql as $$
#variable_conflict use_variable
declare
  v_hook record;
begin
  outcome.decision := decision;
  if (decision.effects).update_sql is not null then
    execute (decision.effects).update_sql into outcome.written_state
    using decision.subject, decision.to_state, (decision.effects).changes;
  -- ======================== Generated from here on: write_subject ======================
  -- ======================== Generated up to here: write_subject ========================
  end if;

  if (decision.effects).hooks is not null and outcome.written_state is not null then
    begin
      for v_hook in select * from pg_catalog.unnest((decision.effects).hooks) loop
  -- ======================== Generated from here on: run_hooks ==========================
  -- ======================== Generated up to here: run_hooks ============================
      end loop;
    exception
      when transaction_rollback or insufficient_resources or program_limit_exceeded
        or operator_intervention or lock_not_available or system_error or internal_error
        or sqlstate 'WR104' or sqlstate 'WR105' then
        raise;
      when others then
        get stacked diagnostics
          outcome.hook_error = message_text, outcome.hook_sqlstate = returned_sqlstate;
    end;
  end if;
end
$$;

create function weir_private.read_facts(
  lifecycle text, subject text, transition text default null,
  context weir.transition_context default null, enters text default null,
  locks boolean default false, has_entered integer default null, stay_in text default null,
  wants_entry boolean default false, wants_columns boolean default false,
  restored jsonb default null
) returns weir_private.facts language plpgsql as $$
begin
  -- ======================== Generated from here on: read_facts =========================
  -- ======================== Generated up to here: read_facts ===========================
  perform weir_private.reject_old_snapshot();
  return null;
end
$$;

create function weir_private.try_lock_subject(lifecycle text, subject text) returns boolean
language plpgsql set row_security = off as $$
#variable_conflict use_variable
begin
  -- ======================== Generated from here on: try_lock_subject ===================
  -- ======================== Generated up to here: try_lock_subject =====================
  perform weir_private.reject_old_snapshot();
  return false;
end
$$;

create function weir_private.write_section(accessor regproc, section text) returns void
language plpgsql as $$
declare
  v_body text := (select prosrc from pg_proc where oid = accessor);
  v_marker text := '  -- ' || repeat('=', 24) || ' Generated %s: %s ';
  v_from text := rpad(format(v_marker, 'from here on', section), 90, '=');
  v_to text := rpad(format(v_marker, 'up to here', section), 90, '=');
begin
  perform weir_private.execute_here(format(
    '%s as %L', split_part(pg_get_functiondef(accessor), E'\nAS $', 1),
    concat(split_part(v_body, v_from, 1), v_from,
           (select string_agg(b.code, '' order by b.lifecycle) from weir_private.accessor_branches b
            where b.section = write_section.section),
           E'\n', v_to, split_part(v_body, v_to, 2))));
end
$$;

create or replace function weir_private.generate_accessors() returns void
language sql as $$
  select weir_private.write_section(('weir_private.' || accessor)::regproc, section)
  from (values
    ('lock_subject', 'lock_subject'), ('write_subject', 'write_subject'),
    ('write_subject', 'run_hooks'), ('read_facts', 'read_facts'),
    ('try_lock_subject', 'try_lock_subject')
  ) sections (accessor, section)
$$;

create function weir_private.trigger_name(lifecycle weir_private.lifecycles, role text) returns text
language sql stable
return format('!weir_%s_%s', (lifecycle).number, role);

create function weir_private.trigger_roles() returns setof text
language sql immutable as $$
  select unnest('{fit,record,quota_row,quota_insert,quota_update}'::text[])
$$;

create function weir_private.execute_here(statement text) returns void
language plpgsql as $$
declare
  v_propagation text := current_setting('citus.enable_ddl_propagation', true);
begin
  perform set_config('citus.enable_ddl_propagation', 'off', true);
  execute statement;
  perform set_config('citus.enable_ddl_propagation', v_propagation, true);
end
$$;

create function weir_private.generate_function(name text, parameters text, options text, body text)
returns void language plpgsql as $$
begin
  perform weir_private.execute_here(format(
    'create or replace function weir_private.%1$I(%2$s) %3$s language plpgsql as %4$L; '
    'revoke all on function weir_private.%1$I from public', name, parameters, options, body));
end
$$;

create function weir_private.drop_functions(lifecycle weir_private.lifecycles, keeping text[])
returns void language plpgsql set client_min_messages = warning as $$
declare
  v_role text;
begin
  for v_role in values ('read'), ('evaluate'), ('definition')
    union all select weir_private.trigger_roles()
  loop
    continue when v_role = any (keeping);
    execute format('drop function if exists weir_private.%I cascade',
                   weir_private.generated_name(lifecycle, v_role));
  end loop;
end
$$;

create function weir_private.bind_columns(lifecycle weir_private.lifecycles) returns void
language sql as $$
  delete from weir_private.bound_columns b where b.lifecycle = ($1).lifecycle;
  insert into weir_private.bound_columns (
    lifecycle, name, table_oid, number, place, type_sql, is_nullable, labels)
  select lifecycle.lifecycle, c.name, relation, c.number,
         (select count(*) from pg_attribute
          where attrelid = relation and attnum between 1 and c.number and not attisdropped),
         concat(c.type_sql, ' collate ' || c.collation_sql), c.is_nullable,
         (select jsonb_object_agg(enumlabel, oid) from pg_enum where enumtypid = c.type)
  from to_regclass(lifecycle.table_sql) relation, (
    select unnest(array[lifecycle.key_column, lifecycle.definition ->> 'soft_delete'])
    union select weir_private.remembered_columns(lifecycle.lifecycle)
    union select jsonb_path_query(
      lifecycle.definition, '$.**.column ? (@.type() == "string")') #>> '{}'
  ) named (name), weir_private.find_column(relation, named.name) c;
$$;

create function weir_private.bound_table(lifecycle weir_private.lifecycles) returns regclass
language plpgsql stable as $$
begin
  return (
    select coalesce(
      (select min(tgrelid) from pg_depend d join pg_trigger t on t.oid = d.objid
       where d.classid = 'pg_trigger'::regclass and d.refclassid = 'pg_proc'::regclass
         and d.refobjid = to_regproc(
           'weir_private.' || weir_private.generated_name(lifecycle, 'record'))
         and tgname = weir_private.trigger_name(lifecycle, 'born') and tgparentid = 0),
      to_regclass(lifecycle.table_sql)));
end
$$;

create function weir_private.guarded_columns(lifecycle weir_private.lifecycles, relation oid)
returns text[] language plpgsql stable as $$
begin
  return (
    select array(
      select a.attname::text from pg_trigger t
      join pg_depend d on d.classid = t.tableoid and d.objid = t.oid and d.refobjid = relation
      join pg_attribute a on a.attrelid = relation and a.attnum = d.refobjsubid
      where t.tgrelid = relation and t.tgname = weir_private.trigger_name(lifecycle, 'guard')));
end
$$;

create function weir_private.present_column(lifecycle text, name text, relation oid) returns text
language sql stable as $$
  select a.attname::text from weir_private.bound_columns b
  join pg_attribute a on a.attrelid = relation and not a.attisdropped
    and a.attnum = case b.table_oid when relation then b.number else b.place end
  where b.lifecycle = $1 and b.name = $2
$$;

create function weir_private.present_label(
  lifecycle weir_private.lifecycles, state text, relation oid
) returns text language sql stable as $$
  select coalesce((
    select e.enumlabel::text from weir_private.bound_columns b
    join pg_enum e on e.oid = (b.labels ->> state)::oid
    where b.lifecycle = ($1).lifecycle and b.name = ($1).state_column and b.table_oid = relation
  ), state)
$$;

create function weir_private.column_misfit(lifecycle weir_private.lifecycles, relation oid)
returns text language plpgsql stable as $$
begin
  return (
    select format('column %s %s', weir_private.quoted(b.name), change)
    from weir_private.bound_columns b
    left join weir_private.find_column(relation, b.name) c on true, lateral (select case
      when c.name is null then 'was renamed or dropped'
      when b.table_oid = relation and c.number not in (b.number, b.place) then
        'is now another column'
      when concat(c.type_sql, ' collate ' || c.collation_sql) <> b.type_sql then 'has another type'
      when b.name in (
          ($1).key_column, ($1).state_column, ($1).definition ->> 'soft_delete')
        and b.name <> all (weir_private.guarded_columns($1, relation)) then
        'is not watched by the guard trigger'
      when b.name = ($1).key_column and not weir_private.is_unique(relation, c.number) then
        'needs a unique constraint of its own'
      when b.name = ($1).state_column and c.is_nullable <> b.is_nullable then
        'has gained or lost NOT NULL'
      when b.name = ($1).state_column and c.category = 'E' then (
        select format('had its value %s renamed, which needs renamed_from',
                      weir_private.quoted(min(state)))
        from jsonb_object_keys(($1).definition -> 'states') state
        where weir_private.present_label($1, state, relation) <> state
           or not exists (select from pg_enum where enumtypid = c.type and enumlabel = state)
        having count(*) > 0)
    end) found (change)
    where b.lifecycle = ($1).lifecycle and change is not null
    order by c.number = b.number nulls first, b.number limit 1);
end
$$;

create function weir_private.misfit(lifecycle weir_private.lifecycles) returns text
language plpgsql stable as $$
declare
  v_table regclass := to_regclass(lifecycle.table_sql);
begin
  return format('lifecycle %s no longer fits table %s: ',
                weir_private.quoted(lifecycle.lifecycle), lifecycle.table_sql)
    || case
      when weir_private.bound_table(lifecycle) is distinct from v_table then
        'that table is now called ' || weir_private.bound_table(lifecycle)
      when v_table is null then 'that table is gone'
      else coalesce(
        (select format('%s is a child of %s, so keys need not be unique; end that with NO INHERIT '
                       'or DETACH PARTITION', inhrelid::regclass, inhparent::regclass)
         from pg_inherits join pg_class c on c.oid = v_table
         where inhrelid = v_table or (inhparent = v_table and c.relkind = 'r') limit 1),
        weir_private.column_misfit(lifecycle, v_table))
    end || '; define the lifecycle again';
end
$$;

create function weir_private.require_fit(lifecycle text, code_revision integer) returns boolean
language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle, code_revision);
begin
  perform weir_private.reject_old_snapshot() from pg_attribute a
  where a.attrelid = to_regclass(v_lifecycle.table_sql) and a.attnum > 0 and a.attname <> (
    pg_identify_object_as_address('pg_class'::regclass, a.attrelid, a.attnum)).object_names[3];
  perform weir_private.bad_argument(
    'lifecycle_outdated', message, jsonb_build_object('lifecycle', lifecycle))
  from weir_private.misfit(v_lifecycle) message where message is not null;
  return true;
end
$$;

create function weir_caller.require_fit(lifecycle text, code_revision integer, relation regclass)
returns boolean language plpgsql immutable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return weir_private.require_fit(lifecycle, code_revision);
end
$$;

create function weir_private.labels_changed_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $$
  select format('not (pg_catalog.enum_range(null::%s)::pg_catalog.text[] operator(pg_catalog.@>) '
                '%L%s)', lifecycle.state_type, array_agg(label), string_agg(in_order, ''))
  from (
    select e.enumlabel::text,
           ' and pg_catalog.enum_lt(' || lag(value) over (order by e.enumsortorder) || ', ' || value
             || ')'
    from pg_enum e,
         format('%L::pg_catalog.text::%s', e.enumlabel, lifecycle.state_type) value
    where e.enumtypid = to_regtype(lifecycle.state_type)
      and lifecycle.definition -> 'states' ? e.enumlabel
  ) labels (label, in_order)
  having count(*) > 0
$$;

create function weir_private.fit_sql(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
    if pg_catalog.to_regclass(%3$L) is null then
      perform weir_caller.require_fit(%1$L, %2$s, pg_catalog.to_regclass(%3$L));
    elsif not weir_caller.require_fit(%1$L, %2$s, %3$L::pg_catalog.regclass) then
      null;%4$s
    end if;$$,
  (lifecycle).lifecycle, (lifecycle).revision, (lifecycle).table_sql,
  E'\n    elsif ' || weir_private.labels_changed_sql(lifecycle) || format($$ then
      perform weir_caller.require_fit(%L, %s, pg_catalog.to_regclass(%L));$$,
    (lifecycle).lifecycle, (lifecycle).revision, (lifecycle).table_sql));

create function weir_private.present_name(lifecycle text, kind text, name text, history_id bigint)
returns text language plpgsql stable as $$
declare
  v_rename weir_private.renames;
begin
  select * into v_rename from weir_private.renames r
  where r.lifecycle = present_name.lifecycle and r.kind = present_name.kind
    and r.old_name = name collate "C" and r.before_id > history_id
  order by r.before_id limit 1;
  if not found then
    return name;
  end if;
  return weir_private.present_name(lifecycle, kind, v_rename.new_name, v_rename.before_id);
end
$$;

create function weir_private.with_present_names(move weir_private.history)
returns weir_private.history language plpgsql stable as $$
begin
  move.transition :=
    weir_private.present_name(move.lifecycle, 'transition', move.transition, move.history_id);
  move.from_state :=
    weir_private.present_name(move.lifecycle, 'state', move.from_state, move.history_id);
  move.to_state :=
    weir_private.present_name(move.lifecycle, 'state', move.to_state, move.history_id);
  return move;
end
$$;

create function weir_private.with_present_columns(move weir_private.history, columns jsonb)
returns jsonb language sql stable as $$
  select coalesce(jsonb_object_agg(
    weir_private.present_name(move.lifecycle, 'column', key, move.history_id), value), '{}')
  from jsonb_each(columns)
$$;

create function weir_private.fact_sql(field text, expression text) returns text
language sql immutable
return E'\n    facts.' || field || ' := ' || expression || ';';

create function weir_private.when_sql(parameter text, value text, code text) returns text
language sql stable
return format(E'\n  if %s = %L then', parameter, value) || nullif(code, '') || E'\n  end if;';

create function weir_private.evaluations(lifecycle weir_private.lifecycles)
returns table (parameter text, value text, code text) language sql stable as $$
  select * from (
    select 'transition', t.transition, concat(
      weir_private.fact_sql('opens_at', t.not_before),
      weir_private.fact_sql('deadline', t.not_after),
      weir_private.fact_sql('guard_codes', 'array[' || array_to_string(t.guards, ', ') || ']'),
      weir_private.fact_sql('cost_amount', t.cost_amount),
      weir_private.fact_sql(
        'cost_owner', 'case when facts.cost_amount <> 0 then ' || t.cost_owner || ' end'),
      weir_private.fact_sql(
        'cost_spender', 'case when facts.cost_amount <> 0 then array['
          || array_to_string(t.cost_spender, ', ') || '] end'))
    from weir_private.transitions t where t.lifecycle = ($1).lifecycle
    union all
    select 'enters', (q.quota).state, string_agg(weir_private.fact_sql(
      format('maxes[%s]', q.place), (q.quota).max_sql), '' order by q.place)
    from weir_private.quotas_of(lifecycle.lifecycle) q group by (q.quota).state
    union all
    select 'stay_in', s.state, concat(
      weir_private.fact_sql('ttl', s.ttl_sql), weir_private.fact_sql('expires_at', s.expires_at))
    from weir_private.states s where s.lifecycle = ($1).lifecycle
    union all
    select 'wants_entry', 'true', weir_private.fact_sql('entered_at', lifecycle.entered_at)
    union all
    select 'wants_columns', 'true', weir_private.fact_sql('columns', string_agg(
      format('pg_catalog.jsonb_build_object(%L, t.%s)', name, weir_private.name_sql(name)),
      ' || ' order by name))
    from weir_private.remembered_columns(lifecycle.lifecycle) name
  ) e (parameter, value, code)
  where code <> ''
  order by 1, 2
$$;

create function weir_private.generate_evaluator(lifecycle weir_private.lifecycles) returns void
language sql as $generate$
  select weir_private.generate_function(
    weir_private.generated_name(lifecycle, 'evaluate'),
    't record, transition text, context weir.transition_context, enters text, stay_in text, '
    'wants_entry boolean, wants_columns boolean, out facts weir_private.facts',
    format(
      $$set search_path = %s set timezone = 'UTC' set datestyle = 'ISO, YMD'
      set intervalstyle = 'iso_8601' set extra_float_digits = 3 set row_security = off
      set plan_cache_mode = auto set enable_seqscan = on set enable_bitmapscan = on$$,
      lifecycle.search_path),
    format(E'begin%s\nend', string_agg(weir_private.when_sql(parameter, value, code), '')))
  from weir_private.evaluations(lifecycle)
$generate$;

create function weir_private.count_sql(lifecycle weir_private.lifecycles, quota weir_private.quota)
returns text language sql stable as $count$
  select case
    when quota.scope is null then format(E'%s into v_used;', format(counting, '', 'v_limit'))
    else format($$if num_nulls(%s) = 0 then
        %s into v_used;
      else
        execute %L into v_used using v_limit, %1$s;
      end if;$$,
      weir_private.column_list(quota.scope), format(counting, equal, 'v_limit'),
      format(counting, equal_or_null, '$1'))
  end
  from format(
    'select count(*) from (select from %s limit %%2$s) counted', replace(format(
      '%s o where %s', lifecycle.table_sql, weir_private.is_counted(lifecycle, quota.state, 'o')
    ), '%', '%%') || '%1$s') counting,
  lateral (
    select string_agg(format(' and o.%1$s %2$s t.%1$s', name_sql, c.equals), ''),
           string_agg(format(' and (o.%1$s %2$s $%3$s or o.%1$s is null and $%3$s is null)',
                             name_sql, c.equals, place + 1), '')
    from unnest(quota.scope) with ordinality s (column_name, place),
         weir_private.name_sql(column_name),
         weir_private.find_column(to_regclass(lifecycle.table_sql), column_name) c
  ) scope (equal, equal_or_null)
$count$;

create function weir_private.quota_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer
) returns text language sql stable
return format($$
    if coalesce(has_entered, %1$s) = %1$s then
      v_limit := %2$s + num_nonnulls(has_entered);
      if locks and weir_private.lock_quota(%3$s, hash_record_extended(row(%4$s), 0)) then
        declare
          v_hash bigint := hash_record_extended(row(%4$s), 0);
          v_scope text collate "C" := row(%4$s)::text;
          v_spell text := case when has_entered is null then weir_private.spell_of(subject) end;
        begin
          v_used := weir_private.recall_use(%3$s, v_hash, v_scope, v_spell, v_limit, %6$L);
          if v_used is null then
            %5$s
            perform weir_private.note_use(%3$s, v_hash, v_scope, v_spell, v_limit, v_used);
          end if;
        end;
      else
        %5$s
      end if;
      if v_used >= v_limit then
        v_used := v_used - num_nonnulls(has_entered);
        facts.full_quotas := facts.full_quotas
          || weir_private.new_full_quota(%1$s, max => %2$s, used => v_used);
      end if;
    end if;$$,
  place,
  coalesce((quota).max::text, format(
    'weir_private.valid_max(facts.maxes[%s], %L, subject)', place, (quota).name)),
  quote_literal((quota).quota_id), weir_private.column_list((quota).scope),
  weir_private.count_sql(lifecycle, quota), (quota).holds_plain_writes);

create function weir_private.reject_filtered_table(table_sql text) returns void
language sql as $$
  select weir_private.fail('42501', 'access_denied', format(
    '%s cannot be read in full: row-level security applies to role %I, which needs BYPASSRLS',
    table_sql, current_user))
$$;

create function weir_private.reader_body(lifecycle weir_private.lifecycles) returns text
language sql stable as $body$
  select format($$#variable_conflict use_variable
declare
  t record;
  v_whole record;
  v_limit bigint;
  v_used bigint;
begin
  if row_security_active(%2$L::regclass) then
    perform weir_private.reject_filtered_table(%2$L);
  elsif restored is not null%1$s then
    select o.ctid, o.*::%2$s as row into v_whole from %2$s o where %3$s;
    if not found then
      return;
    end if;
    t := case when restored is null then v_whole.row
              else jsonb_populate_record(v_whole.row, restored) end;%4$s
    facts := weir_private.%5$I(t, transition, context, enters, stay_in, wants_entry, wants_columns);
    facts.row_version := v_whole.ctid;
  else
    select o.ctid, %6$s into t from %2$s o where %3$s;
    if not found then
      return;
    end if;
    facts.row_version := t.ctid;%4$s
  end if;
  facts.state := %7$s;%8$s%9$s
end$$,
    (select string_agg(format(' or %s = %L', parameter, value), '')
     from weir_private.evaluations(lifecycle)),
    lifecycle.table_sql, weir_private.key_is(lifecycle, 'subject', 'o'),
    E'\n    if ' || weir_private.is_deleted(lifecycle)
      || E' then\n      transition := null;\n      enters := null;\n    end if;',
    weir_private.generated_name(lifecycle, 'evaluate'),
    weir_private.column_list(array(
      select unnest(array[lifecycle.state_column, lifecycle.definition ->> 'soft_delete'])
      union select unnest((q.quota).scope) from weir_private.quotas_of(lifecycle.lifecycle) q
    ), 'o.'),
    weir_private.state_sql(lifecycle),
    E'\n  facts.is_deleted := ' || weir_private.is_deleted(lifecycle) || ';',
    (select string_agg(weir_private.when_sql('enters', state, code), '' order by state)
     from (
       select (q.quota).state,
              string_agg(weir_private.quota_sql(lifecycle, q.quota, q.place), '' order by q.place)
       from weir_private.quotas_of(lifecycle.lifecycle) q group by 1
     ) entries (state, code)))
$body$;

create function weir_private.generate_reader(lifecycle weir_private.lifecycles) returns void
language sql as $$
  select weir_private.generate_function(
    weir_private.generated_name(lifecycle, 'read'),
    'subject text, transition text, context weir.transition_context, enters text, locks boolean, '
    'has_entered integer, stay_in text, wants_entry boolean, wants_columns boolean, '
    'restored jsonb, out facts weir_private.facts',
    '', weir_private.reader_body(lifecycle))
$$;

create or replace function weir_private.lock_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
  if lifecycle operator(pg_catalog.=) %1$L then%6$s%2$s
    if locks then
      %3$s for no key update;
    else
      %3$s;
    end if;
    if found then
      return;
    end if;
    seen.revision := %4$s;
    subject := coalesce((v_key%5$s)::pg_catalog.text, subject);
  end if;$$,
  (lifecycle).lifecycle,
  case when (lifecycle).key_kind <> 'text' then format($$
    if subject operator(pg_catalog.!~) %L then
      v_key := %s;
    end if;$$,
    case (lifecycle).key_kind
      when 'integer' then '^[0-9]{1,18}$' else '^[0-9a-f]{8}(?:-[0-9a-f]{4}){4}[0-9a-f]{8}$'
    end, weir_private.castable(lifecycle, 'subject')) end,
  format($$select lifecycle, t.%s::pg_catalog.text, %s, %s, locks
      into seen.lifecycle, seen.subject, seen.state, seen.revision, seen.is_locked
      from %s t where %s$$,
    weir_private.name_sql((lifecycle).key_column), weir_private.state_sql(lifecycle),
    (lifecycle).revision, (lifecycle).table_sql, weir_private.key_is(lifecycle, 'v_key')),
  (lifecycle).revision, (lifecycle).key_cast, weir_private.fit_sql(lifecycle));

create function weir_private.update_sql(
  lifecycle weir_private.lifecycles, subject_sql text, state_sql text, more text
) returns text language sql stable
return format(
  'update %s t set %s = %s::%s%s where %s returning %s',
  (lifecycle).table_sql, weir_private.name_sql((lifecycle).state_column), state_sql,
  (lifecycle).state_type, more, weir_private.key_is(lifecycle, subject_sql),
  weir_private.state_sql(lifecycle));

create function weir_private.stamps_sql(lifecycle weir_private.lifecycles, stamps text[])
returns text language sql stable as $$
  select string_agg(format(
    case c.type when 'timestamptz'::regtype then ', %s = %s'
                else ', %s = pg_catalog.timezone(''UTC'', %s)' end,
    weir_private.name_sql(c.name), '(decision.effects).context.at'), '')
  from (select distinct unnest(stamps)) s (stamp),
       weir_private.find_column(to_regclass(lifecycle.table_sql), stamp) c
$$;

create or replace function weir_private.write_branch(lifecycle weir_private.lifecycles) returns text
language sql stable as $branch$
  select string_agg(format($$
  elsif decision.lifecycle operator(pg_catalog.=) %L%s then
    %s
    into outcome.written_state;$$,
    lifecycle.lifecycle,
    ' and (decision.effects).sets_stamps and decision.to_state operator(pg_catalog.=) '
      || quote_literal(state),
    weir_private.update_sql(
      lifecycle, 'decision.subject', 'decision.to_state',
      weir_private.stamps_sql(lifecycle, stamps))), '' order by state nulls last)
  from (
    select s.state, s.stamps from weir_private.states s
    where s.lifecycle = ($1).lifecycle and s.stamps is not null
    union all
    select null, null
  ) updates
$branch$;

create function weir_private.hooks_branch(lifecycle weir_private.lifecycles) returns text
language sql stable as $branch$
  select string_agg(format($$
        if decision.lifecycle operator(pg_catalog.=) %L
          and v_hook.name operator(pg_catalog.=) %L then
          perform %2$s(t.*, v_hook.context) from %s t where %s;
        end if;$$,
    lifecycle.lifecycle, name, lifecycle.table_sql,
    weir_private.key_is(lifecycle, 'decision.subject')), '' order by name)
  from (
    select unnest(array[s.on_enter, s.on_exit]) from weir_private.states s
    where s.lifecycle = ($1).lifecycle
    union
    select unnest(array[t.handler, t.compensation]) from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle
  ) hooks (name)
  where name is not null
$branch$;

create function weir_private.facts_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
  if lifecycle = %L then
    return weir_private.%I(
      subject, transition, context, enters, locks, has_entered, stay_in, wants_entry, wants_columns,
      restored);
  end if;$$, (lifecycle).lifecycle, weir_private.generated_name(lifecycle, 'read'));

create function weir_private.try_lock_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
  if lifecycle = %L then%s
    perform from %s t where %s for no key update skip locked;
    return found;
  end if;$$,
  (lifecycle).lifecycle, weir_private.fit_sql(lifecycle), (lifecycle).table_sql,
  weir_private.key_is(lifecycle, 'subject'));

create function weir_private.store_branches(lifecycle weir_private.lifecycles) returns void
language sql as $$
  insert into weir_private.accessor_branches (lifecycle, section, code)
  select lifecycle.lifecycle, section, code
  from (values
    ('lock_subject', weir_private.lock_branch(lifecycle)),
    ('write_subject', weir_private.write_branch(lifecycle)),
    ('run_hooks', weir_private.hooks_branch(lifecycle)),
    ('read_facts', weir_private.facts_branch(lifecycle)),
    ('try_lock_subject', weir_private.try_lock_branch(lifecycle))
  ) branches (section, code)
  where code is not null
$$;

create function weir_private.keep_permit(record weir_private.records) returns text[]
language sql stable
return ((record).permit::text || (record).state) || (record).earlier_permits[:7];

create function weir_private.had_permit(lifecycle text, subject text, row_version tid, state text)
returns boolean language plpgsql as $$
begin
  perform from weir_private.records r
  where r.lifecycle = had_permit.lifecycle and r.subject = had_permit.subject
    and r.moved_in = pg_current_xact_id()
    and row_version::text || had_permit.state = any (r.earlier_permits);
  return found;
end
$$;

create function weir_private.entered_by_pipeline(lifecycle text, subject text) returns boolean
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return coalesce((
    select h.kind <> 'direct_write' from weir_private.history h
    where h.lifecycle = entered_by_pipeline.lifecycle and h.subject = entered_by_pipeline.subject
      and h.from_state <> h.to_state
    order by h.history_id desc limit 1), false);
end
$$;

create function weir_private.unknown_subject(subject weir_private.subject) returns jsonb
language sql stable
return weir_private.denial('unknown_subject', format(
  'lifecycle %s has no subject %s',
  weir_private.quoted((subject).lifecycle), weir_private.quoted((subject).subject)));

create function weir_private.deleted_subject() returns jsonb
language sql stable
return weir_private.denial('deleted', 'it is deleted');

create function weir_private.raise_denial(
  lifecycle text, subject text, transition text, is_rollback boolean, result weir.transition_result
) returns void language sql set timezone = 'UTC' as $$
  select weir_private.fail(
    case when is_rollback then 'WR003' else 'WR002' end,
    case when is_rollback then 'rollback_denied' else 'transition_denied' end,
    format('cannot %s %s %s: %s',
           case when is_rollback then 'roll back'
                else format('apply %s to', weir_private.quoted(transition)) end,
           lifecycle, weir_private.quoted(subject), string_agg(d ->> 'message', '; ')),
    to_jsonb(result)
      || jsonb_build_object('lifecycle', lifecycle, 'subject', subject, 'transition', transition))
  from jsonb_array_elements(result.denials) d
$$;

create function weir_private.refuse_move(
  subject weir_private.subject, request weir_private.request, to_state text, version bigint,
  denials jsonb, waiting_helps boolean default true
) returns weir_private.decision language plpgsql as $$
declare
  v_result weir.transition_result := weir_private.new_result(
    ok => false, from_state => subject.state, to_state => to_state, version => version,
    denials => denials,
    retry_at => case when waiting_helps then weir_private.lifted_at(denials) end);
begin
  if request.raising then
    perform weir_private.raise_denial(
      subject.lifecycle, subject.subject, request.transition, request.is_rollback, v_result);
  end if;
  return weir_private.new_decision(weir_private.new_answer(v_result));
end
$$;

create function weir_private.allow_move(subject weir_private.subject, to_state text, version bigint)
returns weir_private.decision language sql immutable
return weir_private.new_decision(weir_private.new_answer(weir_private.new_result(
  ok => true, from_state => (subject).state, to_state => to_state, version => version)));

create function weir_private.within_years(instant timestamptz) returns timestamptz
language sql immutable
return case
  when instant < '0001-01-02 00:00+00' then '0001-01-02 00:00+00'
  when instant > '9999-12-31 00:00+00' and isfinite(instant) then '9999-12-31 00:00+00'
  else instant
end;

create or replace function weir_private.expiry_of_stay(
  state weir_private.states, subject text, entered_at timestamptz
) returns timestamptz language plpgsql as $$
declare
  v_facts weir_private.facts;
begin
  if state.ttl_sql is null and state.expires_at is null then
    return weir_private.within_years(weir_private.add_utc(entered_at, state.ttl));
  end if;
  v_facts := weir_private.read_facts(state.lifecycle, subject, stay_in => state.state);
  return weir_private.within_years(
    coalesce(v_facts.expires_at, weir_private.add_utc(entered_at, v_facts.ttl)));
end
$$;

create function weir_private.cancel_expiry(lifecycle text, subject text) returns void
language plpgsql as $$
begin
  delete from weir_private.schedules s
  where s.lifecycle = cancel_expiry.lifecycle and s.subject = cancel_expiry.subject
    and s.kind <> 'transition';
end
$$;

create function weir_private.add_expiry(
  lifecycle text, subject text, state text, expires_at timestamptz, warned_until timestamptz
) returns void language plpgsql as $$
declare
  v_state weir_private.states;
  v_run_at timestamptz;
begin
  select * into v_state from weir_private.states s
  where s.lifecycle = add_expiry.lifecycle and s.state = add_expiry.state;
  if v_state.expires_via is null then
    return;
  end if;

  v_run_at := weir_private.within_years(weir_private.add_utc(expires_at, v_state.grace));
  insert into weir_private.schedules (lifecycle, subject, kind, transition, run_at, due_at)
  values (lifecycle, subject, 'expiry', v_state.expires_via, v_run_at, v_run_at);
  if v_state.warn_before is not null then
    insert into weir_private.schedules (lifecycle, subject, kind, transition, run_at, due_at)
    select distinct lifecycle, subject, 'warning', v_state.expires_via, warns_at, warns_at
    from unnest(v_state.warn_before) lead,
         weir_private.within_years(weir_private.add_utc(expires_at, -lead)) warns_at
    where warns_at > coalesce(warned_until, '-infinity');
  end if;
end
$$;

create or replace function weir_private.schedule_expiry(record weir_private.records) returns void
language plpgsql as $$
begin
  perform weir_private.cancel_expiry(record.lifecycle, record.subject);
  perform weir_private.add_expiry(
    record.lifecycle, record.subject, record.state, record.expires_at, record.warned_until)
  where record.expires_at < 'infinity';
end
$$;

create or replace function weir_private.save_record(record weir_private.records) returns void
language plpgsql as $$
begin
  insert into weir_private.records (
    lifecycle, subject, version, entered_at, first_history_id, head_id, moved_in, frozen_until,
    expires_at, warned_until, state, counters, frozen_reason, permit, earlier_permits,
    expiry_is_set, has_stay_schedules)
  values (
    record.lifecycle, record.subject, record.version, record.entered_at, record.first_history_id,
    record.head_id, record.moved_in, record.frozen_until, record.expires_at, record.warned_until,
    record.state, record.counters, record.frozen_reason, record.permit, record.earlier_permits,
    record.expiry_is_set, record.has_stay_schedules)
  on conflict on constraint records_pkey do update set
    version = excluded.version, entered_at = excluded.entered_at,
    first_history_id = excluded.first_history_id, head_id = excluded.head_id,
    moved_in = excluded.moved_in, frozen_until = excluded.frozen_until,
    expires_at = excluded.expires_at, warned_until = excluded.warned_until, state = excluded.state,
    counters = excluded.counters, frozen_reason = excluded.frozen_reason,
    permit = excluded.permit, earlier_permits = excluded.earlier_permits,
    expiry_is_set = excluded.expiry_is_set, has_stay_schedules = excluded.has_stay_schedules;
end
$$;

create function weir_private.first_record(lifecycle text, subject text, state text)
returns weir_private.records language plpgsql as $$
declare
  v_record weir_private.records;
begin
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := 0;
  v_record.expiry_is_set := false;
  v_record.counters := '{}'::jsonb;
  v_record.first_history_id := nextval('weir_private.history_ids');
  v_record.head_id := v_record.first_history_id;
  return v_record;
end
$$;

create or replace function weir_private.presumed_record(
  lifecycle text, subject text, state text, stale weir_private.records
) returns weir_private.records language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_record weir_private.records;
begin
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := coalesce(stale.version + 1, 0);
  v_record.counters := coalesce(stale.counters, '{}');
  v_record.expiry_is_set := false;
  v_record.frozen_until := stale.frozen_until;
  v_record.frozen_reason := stale.frozen_reason;
  v_record.earlier_permits := case
    when stale.moved_in = pg_current_xact_id_if_assigned() then weir_private.keep_permit(stale) end;
  v_record.entered_at := case when stale.version is null then v_lifecycle.first_attached_at
                              else v_lifecycle.defined_at end;
  if v_lifecycle.entered_at is not null then
    v_record.entered_at := weir_private.within_years(coalesce(
      (weir_private.read_facts(lifecycle, subject, wants_entry => true)).entered_at,
      v_record.entered_at));
  end if;
  v_record.expires_at := weir_private.expiry_of_stay(
    weir_private.find_state(lifecycle, state), subject, v_record.entered_at);
  return v_record;
end
$$;

create or replace function weir_private.adopt(record weir_private.records) returns weir_private.records
language plpgsql as $$
declare
  v_stale_first_id bigint;
begin
  if record.first_history_id is not null then
    return record;
  end if;
  if record.version > 0 then
    select r.first_history_id into v_stale_first_id from weir_private.records r
    where r.lifecycle = record.lifecycle and r.subject = record.subject;
    delete from weir_private.schedules s
    where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay;
  end if;
  record.first_history_id := coalesce(v_stale_first_id, nextval('weir_private.history_ids'));
  record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(record);
  if record.expires_at is not null or v_stale_first_id is not null then
    perform weir_private.schedule_expiry(record);
  end if;
  return record;
end
$$;

create function weir_private.claim_record(subject weir_private.subject, actor text, reason text)
returns weir_private.records language plpgsql as $$
begin
  perform weir_private.require_subject(subject), weir_private.check_audit(actor, reason);
  return weir_private.adopt(
    weir_private.read_record(subject.lifecycle, subject.subject, subject.state));
end
$$;

create or replace function weir_private.enqueue_for(
  lifecycle text, subject text, jobs text[], transition text, history_id bigint
) returns void language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  v_job.args := jsonb_build_object(
    'lifecycle', lifecycle, 'subject', subject, 'transition', transition, 'history_id', history_id);
  foreach v_job.job in array coalesce(jobs, '{}') loop
    perform weir_private.insert_job(v_job, weir_private.now());
  end loop;
end
$$;

create function weir_private.ttl_column(lifecycle weir_private.lifecycles, state text) returns text
language sql immutable
return (lifecycle).definition #>> array['states', state, 'ttl', 'column'];

create function weir_private.was_expiry_set(record weir_private.records, by_column timestamptz)
returns boolean language plpgsql as $$
declare
  v_is_whole boolean;
begin
  perform from weir_private.history h
  where h.lifecycle = record.lifecycle and h.subject = record.subject
    and h.history_id >= record.first_history_id and h.created_at >= record.entered_at
    and h.kind = 'expiry_moved' and h.to_state = record.state
    and coalesce((h.payload ->> 'expires_at')::timestamptz, 'infinity') = record.expires_at;
  if found then
    return true;
  end if;
  select h.created_at <= record.entered_at or h.history_id <= record.first_history_id
  into v_is_whole from weir_private.history h order by h.created_at limit 1;
  return coalesce(v_is_whole is not true and record.expires_at > by_column, false);
end
$$;

create function weir_private.with_column_expiry(record weir_private.records)
returns weir_private.records language plpgsql as $$
declare
  v_by_column timestamptz;
begin
  if record.expiry_is_set or weir_private.ttl_column(
    weir_private.find_lifecycle(record.lifecycle), record.state) is null then
    return record;
  end if;
  v_by_column := weir_private.expiry_of_stay(
    weir_private.find_state(record.lifecycle, record.state), record.subject, record.entered_at);
  record.expiry_is_set :=
    coalesce(record.expiry_is_set, weir_private.was_expiry_set(record, v_by_column));
  if not record.expiry_is_set then
    record.expires_at := v_by_column;
  end if;
  return record;
end
$$;

create function weir_private.follow_ttl_column(record weir_private.records) returns boolean
language plpgsql as $$
declare
  v_new weir_private.records := weir_private.with_column_expiry(record);
  v_has_moved boolean := v_new.expires_at is distinct from record.expires_at;
begin
  perform weir_private.save_record(v_new) where v_new is distinct from record;
  perform weir_private.schedule_expiry(v_new) where v_has_moved;
  return v_has_moved;
end
$$;

create function weir_private.on_ttl_edit(lifecycle text, subject text, state text) returns void
language plpgsql as $$
declare
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = on_ttl_edit.lifecycle and r.subject = on_ttl_edit.subject;
  if found then
    perform weir_private.follow_ttl_column(v_record);
  elsif (weir_private.read_facts(lifecycle, subject)).state = state then
    perform weir_private.adopt(weir_private.read_record(lifecycle, subject, state));
  end if;
end
$$;

create function weir_private.ttl_edited_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $$
  select string_agg(format(
    '(old.%1$s::text is distinct from new.%1$s::text and %2$s)',
    weir_private.name_sql(name), weir_private.state_is(lifecycle, state, 'new')),
    ' or ' order by state)
  from jsonb_object_keys(lifecycle.definition -> 'states') state,
       weir_private.ttl_column(lifecycle, state) name
  where name is not null
$$;

create function weir_private.restart_sweep(lifecycle text) returns void
language sql as $$
  insert into weir_private.sweep_progress (lifecycle, is_passing, stepped_at, missed)
  values (restart_sweep.lifecycle, true, weir_private.now(), '{}')
  on conflict on constraint sweep_progress_pkey do update set
    is_passing = true, last_subject = null, stepped_at = excluded.stepped_at, missed = '{}',
    missed_error = null, retry_missed_at = null, fault = null, faulty_since = null,
    rests_until = null;
$$;

create function weir_private.is_table_fault(error_state text, detail text) returns boolean
language sql immutable
return starts_with(error_state, '42') or error_state in ('55P03', '0A000', '3F000')
  or (error_state = '22023' and strpos(detail, '"lifecycle_outdated"') > 0);

create function weir_private.note_fault(lifecycle text, fault text, rests boolean default false)
returns void language plpgsql as $$
begin
  update weir_private.sweep_progress p
  set fault = note_fault.fault,
      faulty_since = case when note_fault.fault is not null then
        coalesce(p.faulty_since, weir_private.now()) end,
      rests_until = case when rests then weir_private.now() + interval '1 minute' end
  where p.lifecycle = (
    select free.lifecycle from weir_private.sweep_progress free
    where free.lifecycle = note_fault.lifecycle
      and (rests or free.fault is distinct from note_fault.fault)
    for update skip locked);
end
$$;

create function weir_private.try_lock_table(lifecycle weir_private.lifecycles) returns boolean
language plpgsql as $$
begin
  execute format('lock table %s in row exclusive mode nowait', lifecycle.table_sql);
  return true;
exception when lock_not_available then
  perform weir_private.note_fault(
    lifecycle.lifecycle, format('another transaction has locked table %s', lifecycle.table_sql));
  return false;
end
$$;

create function weir_private.open_import(lifecycle text) returns setof weir_private.imports
language sql stable as $$
  select * from weir_private.imports i
  where i.in_transaction = pg_current_xact_id_if_assigned() and i.backend_pid = pg_backend_pid()
    and i.lifecycle = open_import.lifecycle
$$;

create function weir.begin_import(lifecycle text, actor text default null, reason text default null)
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
begin
  perform weir_private.check_audit(actor, reason);
  insert into weir_private.imports (lifecycle, in_transaction, backend_pid, actor, reason)
  values (v_lifecycle.lifecycle, pg_current_xact_id(), pg_backend_pid(), actor, reason)
  on conflict on constraint imports_pkey do update
    set actor = excluded.actor, reason = excluded.reason;
end
$$;

comment on function weir.begin_import is
'Until the transaction ends, lets it insert rows in any state, write the state directly, and exceed
quotas. Each such row or write is logged as an import, with this actor and reason. Transitions still
meet every rule.';

create function weir.end_import(lifecycle text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_name text collate "C" := (weir_private.find_lifecycle(lifecycle)).lifecycle;
begin
  delete from weir_private.imports i
  where i.in_transaction = pg_current_xact_id_if_assigned() and i.lifecycle = v_name;
  return found;
end
$$;

comment on function weir.end_import is
'Ends an import before its transaction does. Returns whether there was one.';

create function weir_private.sweep_imports() returns bigint
language sql as $$
  with ended as (
    delete from weir_private.imports
    where in_transaction is distinct from pg_current_xact_id_if_assigned()
    returning lifecycle
  )
  select count(*) from ended
$$;

create function weir_private.last_bound(quota_id bigint, scope_hash bigint)
returns weir_private.quota_bounds language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id();
  v_bound weir_private.quota_bounds;
begin
  select * into v_bound from weir_private.quota_bounds b
  where b.in_transaction = v_transaction and b.quota_id = last_bound.quota_id
    and b.scope_hash = last_bound.scope_hash
  order by b.step desc limit 1;
  return v_bound;
end
$$;

create function weir_private.spell_of(subject text) returns text
language sql stable
return case
  when current_setting('pgweir.batch_subject', true) = subject
    then current_setting('pgweir.batch_spell', true)
end;

create function weir_private.note_use(
  quota_id bigint, scope_hash bigint, scope text default null, spell text default null,
  max bigint default null, used bigint default null
) returns void language plpgsql as $$
begin
  insert into weir_private.quota_bounds (
    in_transaction, quota_id, scope_hash, scope, at_most, at_least, spell)
  values (
    pg_current_xact_id(), quota_id, scope_hash, scope,
    case when spell is not null and used < max then used + 1 end,
    case when used >= max then used end, spell);
end
$$;

create function weir_private.recall_use(
  quota_id bigint, scope_hash bigint, scope text, spell text, max bigint, holds_plain_writes boolean
) returns bigint language plpgsql as $$
declare
  v_bound weir_private.quota_bounds := weir_private.last_bound(quota_id, scope_hash);
begin
  if spell is null or v_bound.scope is distinct from scope collate "C" then
    return null;
  elsif v_bound.at_most < max and (holds_plain_writes or v_bound.spell = spell collate "C") then
    perform weir_private.note_use(quota_id, scope_hash, scope, spell, max, v_bound.at_most);
    return v_bound.at_most;
  end if;
  return case when v_bound.at_least >= max and v_bound.spell = spell collate "C" then max end;
end
$$;

create function weir_private.forget_bounds() returns void
language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id();
begin
  delete from weir_private.quota_bounds b where b.in_transaction = v_transaction;
end
$$;

create function weir_private.carry(key text, per interval, item jsonb) returns void
language plpgsql as $$
begin
  insert into weir_private.batch_items (in_transaction, key, per, item)
  values (pg_current_xact_id(), key, per, item);
end
$$;

create function weir_private.carried_item(key text, per interval) returns jsonb
language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id_if_assigned();
begin
  return (
    select c.item from weir_private.batch_items c
    where c.in_transaction = v_transaction and c.key = carried_item.key and c.per = carried_item.per
    order by c.step desc limit 1);
end
$$;

create function weir_private.may_be_in_batch() returns boolean
language sql stable
return coalesce(current_setting('pgweir.batch_subject', true) <> '', false);

create function weir_private.carry_account(account weir_private.account) returns void
language sql
return weir_private.carry((account).owner, interval '0', to_jsonb(account));

create function weir_private.batch_account(owner text, bucket text, amount bigint)
returns weir_private.account language plpgsql as $$
declare
  v_account weir_private.account := jsonb_populate_record(
    null::weir_private.account, weir_private.carried_item(owner, interval '0'));
begin
  if v_account.bucket is distinct from bucket collate "C" then
    return weir_private.open_account(owner, bucket);
  elsif v_account.drawn is not null and not weir_private.passes_guard(v_account, -amount, null) then
    v_account := weir_private.save_account(v_account);  -- the denial reads the grants
    perform weir_private.carry_account(v_account);
  end if;
  return v_account;
end
$$;

create function weir_private.judge_batch_hits(rates weir_private.rate_limit[], spends boolean)
returns weir.rate_result language plpgsql as $$
declare
  v_rate weir_private.rate_limit;
  v_stored weir_private.rate_limit[] := array[]::weir_private.rate_limit[];
  v_window weir_private.rate_buckets;
  v_blank weir_private.rate_buckets;
  v_spent weir_private.rate_buckets[] := array[]::weir_private.rate_buckets[];
  v_results weir.rate_result[];
  v_verdict weir.rate_result;
  v_now timestamptz;
begin
  foreach v_rate in array weir_private.merged_rate_limits(rates) loop
    v_window := jsonb_populate_record(v_blank, weir_private.carried_item(v_rate.key, v_rate.per));
    if v_window.key is null then
      v_stored := v_stored || v_rate;
    else
      v_now := weir_private.now_for(v_rate.key);
      v_verdict := weir_private.judge_hits(v_window, v_rate.max_hits, v_rate.cost, v_now);
      v_results := v_results || v_verdict;
      v_spent := v_spent || weir_private.with_hits(v_window, v_rate.cost, v_now);
      spends := spends and v_verdict.ok;
    end if;
  end loop;
  if cardinality(v_stored) > 0 then
    v_results := v_results || case when spends then weir_private.spend_all(v_stored)
                                   else weir_private.peek_rate_limits(v_stored) end;
  end if;

  v_verdict := weir_private.combined(v_results);
  if spends and v_verdict.ok then
    foreach v_window in array v_spent loop
      perform weir_private.carry(v_window.key, v_window.per, to_jsonb(v_window));
    end loop;
  end if;
  return v_verdict;
end
$$;

create function weir_private.reject_disturbed_batch(key text) returns void
language sql as $$
  select weir_private.bad_argument('batch_disturbed', format(
    '%s was used in mid-batch by code other than a hook or a trigger; move that call into one',
    weir_private.quoted(key)))
$$;

create function weir_private.store_account(opened jsonb, latest jsonb) returns void
language plpgsql as $$
declare
  v_account weir_private.account := jsonb_populate_record(null::weir_private.account, latest);
  v_first_id bigint := (opened -> 'next_id')::bigint;
begin
  if weir_private.lock_owner(v_account.owner, v_account.next_id - v_first_id) <> v_first_id then
    perform weir_private.reject_disturbed_batch(v_account.owner);
  end if;
  v_account := weir_private.save_account(v_account);
end
$$;

create function weir_private.store_window(opened jsonb, latest jsonb) returns void
language plpgsql as $$
declare
  v_rate weir_private.rate_limit := jsonb_populate_record(null::weir_private.rate_limit, opened);
  v_window weir_private.rate_buckets := weir_private.lock_bucket(v_rate);
begin
  if v_window is distinct from jsonb_populate_record(v_window, opened) then
    perform weir_private.reject_disturbed_batch(v_rate.key);
  end if;
  perform weir_private.save_window(jsonb_populate_record(v_window, latest));
end
$$;

create function weir_private.store_carried() returns void
language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id_if_assigned();
  v_item record;
begin
  for v_item in
    select c.per, c.item as opened, weir_private.carried_item(c.key, c.per) as latest
    from (select distinct on (key, per) * from weir_private.batch_items
          where in_transaction = v_transaction order by key, per, step) c
  loop
    if v_item.per = interval '0' then
      perform weir_private.store_account(v_item.opened, v_item.latest);
    else
      perform weir_private.store_window(v_item.opened, v_item.latest);
    end if;
  end loop;
  delete from weir_private.batch_items c where c.in_transaction = v_transaction;
end
$$;

create function weir_private.entry_name(lifecycle text, subject text, state text) returns text
language sql stable
return array[lifecycle, subject, state]::text;

create function weir_private.set_entering(entries text) returns text
language sql
return set_config('pgweir.entering', entries, true);

create function weir_private.mark_entering(lifecycle text, subject text, state text) returns text
language plpgsql as $$
declare
  v_outer text := coalesce(current_setting('pgweir.entering', true), '');
begin
  state := weir_private.set_entering(v_outer || weir_private.entry_name(lifecycle, subject, state));
  return v_outer;
end
$$;

create function weir_private.mark_recount() returns text
language sql
return weir_private.set_entering(current_setting('pgweir.entering') || '!');

create function weir_private.needs_recount() returns boolean
language sql stable
return right(current_setting('pgweir.entering'), 1) = '!';

create function weir_private.reject_scope_change(quota weir_private.quota, subjects text[])
returns void language sql as $$
  select weir_private.fail(
    'WR105', 'quota_scope_changed',
    format('the move into state %s also changed the scope of quota %s; change it separately',
           weir_private.quoted(quota.state), weir_private.quoted(quota.name)),
    jsonb_build_object('quota', quota.name, 'columns', quota.scope))
  from unnest(subjects) subject
  where strpos(current_setting('pgweir.entering', true),
               weir_private.entry_name(quota.lifecycle, subject, quota.state)) > 0
$$;

create function weir_private.lock_quota(quota_id bigint, scope_hash bigint) returns boolean
language plpgsql as $$
begin
  if current_setting('pgweir.entering', true) <> '' then
    perform weir_private.mark_recount();
  end if;
  update weir_private.quota_locks l set version = l.version + 1
  where l.quota_id = lock_quota.quota_id and l.scope_hash = lock_quota.scope_hash
    and (l.batch_in is null or l.batch_in <> pg_current_xact_id());
  if found then
    return false;
  elsif (weir_private.last_bound(quota_id, scope_hash)).step is not null then
    return true;
  end if;
  insert into weir_private.quota_locks as l (quota_id, scope_hash, version)
  values (quota_id, scope_hash, 1)
  on conflict on constraint quota_locks_pkey do update set version = l.version + 1, batch_in = null;
  return false;
end
$$;

create function weir_private.lock_quota_for_batch(quota_id bigint, scope_hash bigint) returns void
language plpgsql as $$
begin
  insert into weir_private.quota_locks as l (quota_id, scope_hash, version, batch_in)
  values (quota_id, scope_hash, 1, pg_current_xact_id())
  on conflict on constraint quota_locks_pkey do update
    set version = l.version + 1, batch_in = excluded.batch_in;
  perform weir_private.note_use(quota_id, scope_hash);
end
$$;

create function weir_private.reject_null_limit(what text, subject text) returns void
language sql as $$
  select weir_private.bad_argument(
    'null_limit', format('%s is null for subject %s', what, weir_private.quoted(subject)))
$$;

create function weir_private.valid_max(max bigint, quota text, subject text) returns bigint
language plpgsql as $$
begin
  if max is null then
    perform weir_private.reject_null_limit(
      'the max of quota ' || weir_private.quoted(quota), subject);
  elsif max < 0 then
    perform weir_private.bad_argument('negative_limit', format(
      'the max of quota %s is %s for subject %s', weir_private.quoted(quota), max,
      weir_private.quoted(subject)));
  end if;
  return least(max, 9223372036854775806);
end
$$;

create function weir_private.hidden_columns(lifecycle weir_private.lifecycles, viewer name)
returns text[] language sql stable as $$
  select array(
    select a.attname::text from pg_attribute a
    where a.attrelid = to_regclass(lifecycle.table_sql) and a.attnum > 0 and not a.attisdropped
      and not has_column_privilege(viewer, a.attrelid, a.attnum, 'select')
    order by a.attnum)
$$;

create function weir_private.max_is_among(quota weir_private.quota, columns text[]) returns boolean
language sql stable as $$
  select exists (
    select from unnest(columns) name
    where strpos(quota.max_sql, 't.' || weir_private.name_sql(name)) > 0)
$$;

create function weir_private.quota_denials(
  lifecycle text, subject text, state text, full_quotas weir_private.full_quota[], viewer name,
  restored jsonb default null
) returns jsonb language plpgsql as $$
declare
  v_hidden text[] := weir_private.hidden_columns(weir_private.find_lifecycle(lifecycle), viewer);
  v_quotas weir_private.quota[] := (weir_private.find_state(lifecycle, state)).quotas;
  v_columns jsonb := (weir_private.read_facts(
    lifecycle, subject, wants_columns => true, restored => restored)).columns - v_hidden;
  v_full weir_private.full_quota;
  v_quota weir_private.quota;
  v_scope jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  foreach v_full in array full_quotas loop
    v_quota := v_quotas[v_full.place];
    v_scope := weir_private.some_columns(v_columns, coalesce(v_quota.scope, '{}'));
    if v_quota.max is null and weir_private.max_is_among(v_quota, v_hidden) then
      v_full := weir_private.new_full_quota(v_full.place, max => null, used => null);
    end if;
    v_denials := v_denials || weir_private.denial(
      'quota_exceeded',
      format('quota %s allows %s in state %s%s', weir_private.quoted(v_quota.name),
             coalesce(v_full.max::text, 'no more'), weir_private.quoted(state),
             ' for ' || nullif(v_scope, '{}')::text),
      jsonb_build_object('quota', v_quota.name, 'state', state, 'max', v_full.max,
                         'used', v_full.used, 'scope', v_scope));
  end loop;
  return v_denials;
end
$$;

create or replace function weir_private.one_per_scope(
  lifecycle weir_private.lifecycles, quota weir_private.quota, subjects text[]
) returns setof text language sql as $$
  select jsonb_array_elements_text(weir_private.ask(lifecycle, format(
    'select pg_catalog.to_jsonb(array(select distinct on (%1$s) %2$s '
    'from pg_catalog.unnest($1) s (subject) join %3$s t on %4$s where %5$s order by %1$s%6$s))',
    concat_ws(', ',
              format('pg_catalog.hash_record_extended(row(%s), 0)',
                     weir_private.column_list(quota.scope)),
              weir_private.column_list(quota.scope)),
    weir_private.subject_sql(lifecycle), lifecycle.table_sql,
    weir_private.key_is(lifecycle, 's.subject'), weir_private.is_counted(lifecycle, quota.state),
    ', ' || quota.max_sql || ' nulls first'), subjects))
$$;

create function weir_private.session_role() returns name
language sql stable
return coalesce(nullif(current_setting('role'), 'none'), session_user);

create function weir_private.recount(lifecycle text, subject text, state text, place integer)
returns void language plpgsql as $$
declare
  v_facts weir_private.facts := weir_private.read_facts(
    lifecycle, subject, enters => state, locks => true, has_entered => place);
begin
  if v_facts.full_quotas is not null and v_facts.state = state then
    perform weir_private.refuse('WR104', weir_private.quota_denials(
      lifecycle, subject, state, v_facts.full_quotas, weir_private.session_role()) -> 0);
  end if;
end
$$;

create or replace function weir_private.enforce_quota(
  lifecycle text, code_revision integer, state text, place integer, subjects text[]
) returns void language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_quota weir_private.quota;
  v_subject text collate "C";
begin
  if cardinality(subjects) = 0 then
    return;
  end if;
  v_quota := (weir_private.declared_state(lifecycle, state, code_revision)).quotas[place];
  if current_setting('pgweir.entering', true) <> '' then
    perform weir_private.reject_scope_change(v_quota, subjects);
  end if;
  if not v_quota.holds_plain_writes then
    return;
  elsif exists (select from weir_private.open_import(lifecycle)) then
    perform weir_private.forget_bounds();
    return;
  elsif cardinality(subjects) > 1 then
    subjects := array(
      select weir_private.one_per_scope(weir_private.find_lifecycle(lifecycle), v_quota, subjects));
  end if;

  foreach v_subject in array subjects loop
    perform weir_private.recount(lifecycle, v_subject, state, place);
  end loop;
end
$$;

create function weir_private.recount_entry(lifecycle text, subject text, state text) returns void
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  perform weir_private.recount(lifecycle, subject, state, q.place)
  from weir_private.quotas_of(lifecycle) q where (q.quota).state = recount_entry.state;
end
$$;

create function weir_private.log_birth(
  record weir_private.records, state text, import weir_private.imports, at timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.history (
    history_id, lifecycle, subject, kind, to_state, version, created_at, actor, reason)
  values (
    record.first_history_id, record.lifecycle, record.subject,
    case when import.lifecycle is null then 'creation' else 'import' end, state, 0, at,
    import.actor, import.reason);
end
$$;

create function weir_private.was_just_adopted(record weir_private.records) returns boolean
language sql
return (record).moved_in = pg_current_xact_id() and not exists (
  select from weir_private.history as h
  where h.lifecycle = (record).lifecycle and h.subject = (record).subject  -- noqa: RF03
    and h.history_id = (record).first_history_id);

create or replace function weir_private.on_insert(
  lifecycle text, code_revision integer, subject text, state text
) returns void language plpgsql as $$
declare
  v_state weir_private.states := weir_private.declared_state(lifecycle, state, code_revision);
  v_now timestamptz := weir_private.now();
  v_import weir_private.imports;
  v_record weir_private.records;
begin
  subject := weir_private.valid_key('subject', subject);
  select * into v_import from weir_private.open_import(lifecycle);
  if not v_state.insertable and not found then
    perform weir_private.reject_write(lifecycle, subject, format(
      'a row cannot be inserted in state %s; get there by a transition, or see weir.begin_import',
      weir_private.quoted(state)));
  end if;

  select * into v_record from weir_private.records r
  where r.lifecycle = on_insert.lifecycle and r.subject = on_insert.subject;
  if not found or weir_private.was_just_adopted(v_record) is not true then
    perform weir_private.end_record(lifecycle, subject) where found;  -- it is an earlier row's
    v_record := weir_private.first_record(lifecycle, subject, state);
  elsif v_record.version > 0 and v_state.min_dwell is not null then
    perform weir_private.reject_write(lifecycle, subject, format(
      'it must stay %s for a time, so the statement that inserts it cannot move it',
      weir_private.quoted(state)));
  end if;

  perform weir_private.log_birth(v_record, state, v_import, v_now);
  if v_record.state = state then
    v_record.entered_at := v_now;
    v_record.expires_at := weir_private.expiry_of_stay(v_state, subject, v_now);
    perform weir_private.save_record(v_record);
    perform weir_private.schedule_expiry(v_record) where v_state.expires_via is not null;
  end if;
end
$$;

create function weir_private.on_delete(
  lifecycle text, subject text, state text, is_replaced boolean
) returns void language plpgsql as $$
declare
  v_record weir_private.records;
begin
  if is_replaced then
    perform weir_private.reject_write(
      r.lifecycle, r.subject, 'the statement that replaces it cannot also move it')
    from weir_private.records r
    where r.lifecycle = on_delete.lifecycle and r.subject = on_delete.subject
      and r.moved_in = pg_current_xact_id() and r.state <> on_delete.state;
  end if;
  perform weir_private.end_record(lifecycle, subject);
  if is_replaced then
    v_record := weir_private.first_record(
      lifecycle, subject, (weir_private.read_facts(lifecycle, subject)).state);
    v_record.entered_at := weir_private.now();
    v_record.moved_in := pg_current_xact_id();
    perform weir_private.save_record(v_record), weir_private.start_stay(v_record);
  end if;
end
$$;

create or replace function weir_private.on_direct_write(
  lifecycle text, code_revision integer, subject text, old_state text, new_state text
) returns void language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle, code_revision);
  v_import weir_private.imports;
  v_state weir_private.states;
  v_record weir_private.records;
begin
  select * into v_import from weir_private.open_import(lifecycle);
  if not found and not v_lifecycle.logs_direct_writes then
    perform weir_private.reject_write(lifecycle, subject, format(
      'the state cannot be set from %s to %s directly; use weir.apply_transition',
      weir_private.quoted(old_state), weir_private.quoted(new_state)));
  end if;
  v_state := weir_private.declared_state(lifecycle, new_state, code_revision);

  select * into v_record from weir_private.records r
  where r.lifecycle = on_direct_write.lifecycle and r.subject = on_direct_write.subject;
  if (v_record.moved_in = pg_current_xact_id() and v_record.state <> old_state)
     or (weir_private.read_facts(lifecycle, subject)).state is distinct from new_state then
    perform weir_private.reject_write(
      lifecycle, subject,
      'the statement that sets its state directly cannot also move it; use a second statement');
  end if;

  perform weir_private.record_move(
    weir_private.read_record(lifecycle, subject, old_state),
    weir_private.new_context(
      lifecycle => lifecycle, transition => null, from_state => old_state, to_state => new_state,
      actor => v_import.actor, reason => v_import.reason, payload => null, system => false,
      at => weir_private.now()),
    case when v_import.lifecycle is null then 'direct_write' else 'import' end,
    row_version => null);
  perform weir_private.start_stay(weir_private.read_record(lifecycle, subject, new_state))
  where v_state.expires_via is not null;
end
$$;

create or replace function weir_private.on_truncate(lifecycle text) returns void
language plpgsql set row_security = off
set plan_cache_mode = auto set enable_seqscan = on set enable_bitmapscan = on as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_subject text collate "C";
begin
  for v_subject in execute format(
    'select subject from weir_private.records where lifecycle = $1 except select %s from %s t',
    weir_private.subject_sql(v_lifecycle), v_lifecycle.table_sql) using lifecycle
  loop
    perform weir_private.end_record(lifecycle, v_subject);
  end loop;
end
$$;

create function weir_private.check_audit(actor text, reason text) returns boolean
language sql
return (actor is null or weir_private.valid_key('actor', actor) is not null)
  and (reason is null or weir_private.valid_reason(reason) is not null);

create function weir_private.require_subject(subject weir_private.subject) returns void
language plpgsql as $$
begin
  perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision),
          weir_private.valid_key('subject', subject.subject);
  if subject.state is null then
    perform weir_private.refuse('22023', weir_private.unknown_subject(subject) -> 0);
  end if;
end
$$;

create function weir_private.check_changed_values(relation regclass, changes jsonb) returns void
language plpgsql as $$
declare
  v_name text;
  v_type text;
begin
  for v_name, v_type in
    select key, format_type(a.atttypid, a.atttypmod) from jsonb_object_keys(changes) key
    join pg_attribute a on a.attrelid = relation and a.attname = key::name
  loop
    begin
      execute format('select c.* from jsonb_to_record($1) c (%I %s)', v_name, v_type) using changes;
    exception
      when data_exception or check_violation or not_null_violation then
        perform weir_private.bad_argument(
          'invalid_changes',
          format('changes has a bad value for column %s: %s', weir_private.quoted(v_name), sqlerrm),
          jsonb_build_object('column', v_name));
      when syntax_error_or_access_rule_violation then
        continue;
    end;
  end loop;
end
$$;

create function weir_private.check_changes(lifecycle text, changes jsonb) returns void
language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
begin
  if jsonb_typeof(weir_private.valid_document('changes', changes, 16384)) <> 'object' then
    perform weir_private.bad_argument('invalid_changes', 'changes must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'invalid_changes',
    format(case when c.name is null then 'changes names %s, which is not a column'
                else 'changes may not set column %s' end, weir_private.quoted(key)),
    jsonb_build_object('column', key))
  from jsonb_object_keys(changes) key
  left join weir_private.find_column(to_regclass(v_lifecycle.table_sql), key) c on true
  where c.name is null or not c.is_writable
     or key in (v_lifecycle.key_column, v_lifecycle.state_column);
  perform weir_private.check_changed_values(to_regclass(v_lifecycle.table_sql), changes);
end
$$;

create function weir_private.essence_of(request weir_private.request) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', case when (request).is_rollback then 'rollback' else 'transition' end,
  'transition', (request).transition, 'to_history_id', (request).to_history_id));

create function weir_private.remember_request(
  subject weir_private.subject, request weir_private.request, result weir.transition_result
) returns void language plpgsql as $$
begin
  insert into weir_private.transition_requests (
    lifecycle, subject, idempotency_key, request, result)
  values (subject.lifecycle, subject.subject, request.idempotency_key,
          weir_private.essence_of(request), to_jsonb(result));
end
$$;

create function weir_private.replay_request(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision language plpgsql as $$
declare
  v_first weir_private.transition_requests;
begin
  select * into v_first from weir_private.transition_requests q
  where q.lifecycle = ($1).lifecycle and q.subject = ($1).subject
    and q.idempotency_key = ($2).idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(
    request.idempotency_key, v_first.request, weir_private.essence_of(request));
  return weir_private.new_decision(weir_private.new_answer(
    jsonb_populate_record(null::weir.transition_result, v_first.result || '{"replayed": true}')));
end
$$;

create function weir_private.needs_screening(
  subject weir_private.subject, request weir_private.request
) returns boolean language sql immutable
return (subject).state is null or (request).system
  or num_nonnulls(
    (request).reason, (request).payload, (request).changes, (request).idempotency_key) > 0
  or not weir_private.is_key((subject).subject) or not weir_private.is_key((request).actor);

create function weir_private.screen_request(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision language plpgsql as $$
begin
  if weir_private.valid_key('subject', subject.subject) is not null
     and weir_private.check_audit(request.actor, request.reason)
     and request.payload is not null then
    perform weir_private.valid_document('payload', request.payload, 16384);
  end if;
  if request.changes is not null then
    perform weir_private.check_changes(subject.lifecycle, request.changes);
  end if;
  if request.idempotency_key is not null then
    perform weir_private.valid_key('idempotency_key', request.idempotency_key);
  end if;
  if request.system and subject.is_locked then
    perform weir_private.require_manage(request.caller, 'make a system call');
  end if;

  if subject.state is null then
    perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision);
    return weir_private.refuse_move(
      subject, request, null, null, weir_private.unknown_subject(subject));
  elsif request.idempotency_key is not null then
    return weir_private.replay_request(subject, request);
  end if;
  return null;
end
$$;

create function weir_private.wrong_start(
  subject weir_private.subject, transition text, rule weir_private.transitions
) returns jsonb language plpgsql as $$
declare
  v_figures jsonb := jsonb_build_object('state', subject.state);
begin
  perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision);
  if rule.transition is null then
    return weir_private.denial('unknown_transition', format(
      'there is no transition %s',
      weir_private.quoted(weir_private.valid_name('transition', transition))), v_figures);
  elsif (weir_private.find_state(subject.lifecycle, subject.state)).terminal then
    return weir_private.denial(
      'terminal_state', format('it is %s, which is final', weir_private.quoted(subject.state)),
      v_figures);
  end if;
  return weir_private.denial(
    'not_from_current_state',
    format('it is %s, and %s does not start from there',
           weir_private.quoted(subject.state), weir_private.quoted(transition)),
    v_figures || jsonb_build_object('from', rule.from_states));
end
$$;

create function weir_private.standing_denials(
  request weir_private.request, record weir_private.records, sealed_after interval, ignores text[],
  at timestamptz
) returns jsonb language plpgsql as $$
declare
  v_sealed_at timestamptz := weir_private.add_utc(record.entered_at, sealed_after);
  v_denials jsonb := '[]'::jsonb;
begin
  if request.expected_version <> record.version then
    v_denials := v_denials || weir_private.denial(
      'stale_version',
      format('it is at version %s, not %s', record.version, request.expected_version),
      jsonb_build_object('version', record.version, 'expected_version', request.expected_version));
  end if;
  if at < record.frozen_until and 'freeze' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'frozen',
      concat('it is frozen', ' until ' || weir_private.utc_text(record.frozen_until)),
      jsonb_build_object('reason', record.frozen_reason), record.frozen_until);
  end if;
  if at >= v_sealed_at and 'seal' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'sealed', format('it has been sealed since %s', weir_private.utc_text(v_sealed_at)),
      jsonb_build_object('sealed_at', weir_private.utc_text(v_sealed_at)));
  end if;
  return v_denials;
end
$$;

create function weir_private.actor_denials(
  request weir_private.request, rule weir_private.transitions
) returns jsonb language plpgsql as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  if not weir_private.may_run(rule.run_by, request.system) then
    v_denials := case
      when request.system then weir_private.denial(
        'system_not_allowed', weir_private.quoted(rule.transition) || ' is for users only')
      else weir_private.denial(
        'system_only', weir_private.quoted(rule.transition) || ' is for the system only')
    end;
  end if;
  if rule.requires_actor and request.actor is null and not request.system then
    v_denials := v_denials || weir_private.denial(
      'actor_required', weir_private.quoted(rule.transition) || ' needs an actor');
  end if;
  if rule.requires_reason and coalesce(request.reason, '') !~ '[^[:space:]]'
     and not request.system and not request.is_rollback then
    v_denials := v_denials || weir_private.denial(
      'reason_required', weir_private.quoted(rule.transition) || ' needs a reason');
  end if;
  return v_denials;
end
$$;

create function weir_private.wait_denial(code text, what text, until timestamptz) returns jsonb
language sql stable
return weir_private.denial(
  code, concat(what, ' until ' || weir_private.utc_text(until)), '{}',
  weir_private.within_years(until));

create function weir_private.time_denials(
  request weir_private.request, rule weir_private.transitions, record weir_private.records,
  facts weir_private.facts, min_dwell interval, at timestamptz
) returns jsonb language plpgsql as $$
declare
  v_tally jsonb := record.counters -> rule.transition;
  v_until timestamptz;
  v_denials jsonb := '[]'::jsonb;
begin
  if at < facts.opens_at then
    v_denials :=
      weir_private.wait_denial('not_yet_available', 'it is not available', facts.opens_at);
  end if;
  if at > facts.deadline then
    v_denials := v_denials || weir_private.denial(
      'deadline_passed', format('the deadline was %s', weir_private.utc_text(facts.deadline)),
      jsonb_build_object('deadline', weir_private.utc_text(facts.deadline)));
  end if;

  if min_dwell is not null and not request.system and 'min_dwell' <> all (rule.ignores) then
    v_until := weir_private.add_utc(record.entered_at, min_dwell);
    if at < v_until then
      v_denials := v_denials || weir_private.wait_denial(
        'min_dwell_not_reached', 'it must stay ' || weir_private.quoted(record.state), v_until);
    end if;
  end if;
  if rule.cooldown is not null and not request.system then
    v_until := weir_private.add_utc((v_tally ->> 1)::timestamptz, rule.cooldown);
    if at < v_until then
      v_denials :=
        v_denials || weir_private.wait_denial('cooldown_active', 'it is cooling down', v_until);
    end if;
  end if;

  if coalesce((v_tally -> 0)::bigint, 0) >= rule.max_occurrences then
    v_denials := v_denials || weir_private.denial(
      'max_occurrences_reached', format('it may happen only %s time(s)', rule.max_occurrences),
      jsonb_build_object('occurrences', coalesce(v_tally -> 0, '0'),
                         'max_occurrences', rule.max_occurrences));
  end if;
  return v_denials;
end
$$;

create function weir_private.rule_denials(
  request weir_private.request, rule weir_private.transitions, record weir_private.records,
  facts weir_private.facts, at timestamptz
) returns jsonb language plpgsql as $$
declare
  v_state weir_private.states;
begin
  if rule.has_stay_rules then
    v_state := weir_private.find_state(record.lifecycle, record.state);
  end if;
  return weir_private.standing_denials(request, record, v_state.sealed_after, rule.ignores, at)
    || weir_private.actor_denials(request, rule)
    || weir_private.time_denials(request, rule, record, facts, v_state.min_dwell, at);
end
$$;

create function weir_private.hook_denials(lifecycle text, caller name, hooks weir_private.hook[])
returns jsonb language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_table regclass := to_regclass(v_lifecycle.table_sql);
  v_columns text[];
begin
  if hooks is null or has_table_privilege(caller, v_table, 'select')
     or not has_column_privilege(caller, v_table, v_lifecycle.state_column, 'update') then
    return '[]'::jsonb;
  end if;
  v_columns := weir_private.hidden_columns(v_lifecycle, caller);
  if v_columns = '{}' then
    return '[]'::jsonb;
  end if;
  return weir_private.denial(
    'hook_needs_grant',
    format('hook %s is given the whole row, which needs GRANT SELECT (%s) ON %s TO %I',
           hooks[1].name, weir_private.column_list(v_columns, ''), v_table, caller),
    jsonb_build_object('role', caller, 'columns', v_columns));
end
$$;

create function weir_private.guard_denials(rule weir_private.transitions, codes text[])
returns jsonb language plpgsql as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  for i in 1 .. coalesce(cardinality(codes), 0) loop
    if codes[i] is not null then
      v_denials := v_denials || weir_private.denial(
        codes[i], format('guard %s refused', rule.guard_names[i]),
        jsonb_build_object('guard', rule.guard_names[i]));
    end if;
  end loop;
  return v_denials;
end
$$;

create function weir_private.ensure_receipt_secret() returns void
language sql as $$
  insert into weir_private.receipt_secret (secret)
  select uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())
  where not exists (select from weir_private.receipt_secret)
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

create or replace function weir_private.rates_of(rule weir_private.transitions, actor text, subject text)
returns weir_private.rate_limit[] language plpgsql as $$
declare
  v_rate weir_private.transition_rate;
  v_limit weir_private.rate_limit;
  v_limits weir_private.rate_limit[];
begin
  foreach v_rate in array rule.rate_limits loop
    v_limit.key := weir_private.valid_key(
      'the rate limit key',
      weir_private.rate_key(rule.lifecycle, rule.transition, v_rate.scope, actor, subject));
    v_limit.max_hits := v_rate.max_hits;
    v_limit.per := v_rate.per;
    v_limit.cost := 1;
    v_limits := v_limits || v_limit;
  end loop;
  return v_limits;
end
$$;

create function weir_private.check_receipt(
  subject weir_private.subject, request weir_private.request, version bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_lapses bigint := substring(request.receipt from '^([0-9]{1,18})[.]')::bigint;
begin
  if request.receipt is distinct from weir_private.sign_receipt(
    subject.lifecycle, subject.subject, request.transition, request.actor, version, v_lapses
  ) then
    perform weir_private.bad_argument(
      'invalid_receipt', 'the receipt is not for this subject, transition, actor and version');
  elsif weir_private.microseconds(at) >= v_lapses then
    perform weir_private.bad_argument('invalid_receipt', 'the receipt has lapsed');
  end if;
end
$$;

create function weir_private.rate_denials(
  subject weir_private.subject, request weir_private.request, rule weir_private.transitions,
  version bigint, at timestamptz, all_else_passed boolean
) returns jsonb language plpgsql as $$
declare
  v_spends boolean := all_else_passed and request.writes;
  v_rates weir_private.rate_limit[];
  v_result weir.rate_result;
begin
  if request.receipt is not null then
    perform weir_private.check_receipt(subject, request, version, at) where all_else_passed;
    return '[]'::jsonb;
  elsif v_spends and request.require_receipt then
    -- The windows are not read, since a retried call's own hit may be what has filled them.
    return weir_private.denial(
      'receipt_required', 'spend its hits with weir.spend_transition_hits',
      jsonb_build_object('subject', subject.subject));
  end if;

  v_rates := weir_private.rates_of(rule, request.actor, subject.subject);
  v_result := case
    when weir_private.may_be_in_batch() then weir_private.judge_batch_hits(v_rates, v_spends)
    when v_spends then weir_private.spend_all(v_rates)
    else weir_private.peek_rate_limits(v_rates)
  end;
  return case when v_result.ok then '[]'::jsonb
              else jsonb_build_array(weir_private.rate_denial(v_result)) end;
end
$$;

create function weir.try_spend_transition_hits(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns setof weir.hits_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_rule weir_private.transitions := weir_private.declared_transition(lifecycle, transition);
  -- The key as the row spells it, or would: the row itself may not be committed yet.
  v_subject text := (weir_private.lock_subject(
    lifecycle, weir_private.valid_key('subject', subject), locks => false)).subject;
  v_spent weir.rate_result;
  v_result weir.hits_result;
begin
  perform weir_private.valid_number('version', version, 0),
          weir_private.check_audit(actor, null);
  if v_rule.rate_limits is not null then
    v_spent := weir_private.spend_all(weir_private.rates_of(v_rule, actor, v_subject));
  end if;

  v_result.ok := v_spent.ok is not false;
  if v_result.ok then
    v_result.receipt :=
      weir_private.new_receipt(lifecycle, v_subject, transition, actor, version);
    v_result.denials := '[]';
  else
    v_result.denials := jsonb_build_array(weir_private.rate_denial(v_spent));
    v_result.retry_at := v_spent.retry_at;
  end if;
  return next v_result;
end
$$;

comment on function weir.try_spend_transition_hits is
'Like weir.spend_transition_hits, but returns a refusal as a row with `ok` false.';

create function weir.spend_transition_hits(
  lifecycle text, subject text, transition text, actor text, version bigint
) returns setof weir.hits_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.hits_result;
begin
  select * into v_result
  from weir.try_spend_transition_hits(lifecycle, subject, transition, actor, version);
  if not v_result.ok then
    perform weir_private.refuse('WR004', v_result.denials -> 0);
  end if;
  return next v_result;
end
$$;

comment on function weir.spend_transition_hits is
'Counts a transition''s rate limit hits and returns a receipt, or raises WR004. Call it on a second
connection, with the `version` of the result that was denied as receipt_required, and commit.';

set local citus.enable_ddl_propagation = on;

create type weir_private.charge as (
  account weir_private.account,
  amount bigint,  -- null if there is nothing to pay
  spender text[] collate "C",
  denials jsonb
);

set local citus.enable_ddl_propagation = off;

create function weir_private.check_cost(
  subject weir_private.subject, rule weir_private.transitions, facts weir_private.facts
) returns weir_private.charge language plpgsql as $$
declare
  v_charge weir_private.charge;
begin
  v_charge.denials := '[]'::jsonb;
  if facts.cost_amount = 0 then
    return v_charge;
  elsif facts.cost_amount is null then
    perform weir_private.reject_null_limit('the cost', subject.subject);
  elsif facts.cost_owner is null then
    perform weir_private.reject_null_limit('the owner to charge', subject.subject);
  elsif array_position(facts.cost_spender, null) is not null then
    perform weir_private.reject_null_limit('a key of the spender', subject.subject);
  elsif facts.cost_spender is not null then
    v_charge.spender := weir_private.valid_spender(facts.cost_spender);
  end if;
  v_charge.amount := weir_private.valid_number('amount', facts.cost_amount, 0);
  facts.cost_owner := weir_private.valid_key('owner', facts.cost_owner);

  v_charge.account := case
    when not subject.is_locked then weir_private.view_account(
      facts.cost_owner, rule.cost_bucket, weir_private.now_for(facts.cost_owner))
    when weir_private.may_be_in_batch()
      then weir_private.batch_account(facts.cost_owner, rule.cost_bucket, v_charge.amount)
    else weir_private.open_account(facts.cost_owner, rule.cost_bucket)
  end;
  v_charge.denials := coalesce(weir_private.denials_of(
    v_charge.account, 'deduct', -v_charge.amount, null, v_charge.spender), '[]');
  return v_charge;
end
$$;

create function weir_private.take_charge(
  subject weir_private.subject, rule weir_private.transitions, charge weir_private.charge
) returns void language plpgsql as $$
begin
  charge.account := weir_private.post_entry(
    charge.account, 'deduct', -charge.amount, format('%s %s', rule.transition, rule.lifecycle),
    jsonb_build_object(
      'lifecycle', rule.lifecycle, 'subject', subject.subject, 'transition', rule.transition),
    charge.spender);
  if (charge.account).defers then
    perform weir_private.carry_account(charge.account);
  end if;
end
$$;

create function weir_private.record_move(
  record weir_private.records, context weir.transition_context, kind text, row_version tid,
  ttl interval default null, charged_owner text default null, charge_entry_id bigint default null
) returns weir.transition_result language plpgsql as $$
declare
  v_leaves boolean := context.to_state <> record.state;
  v_tally jsonb := record.counters -> context.transition;
  v_earlier_permits text[];
  v_history_id bigint;
begin
  if record.first_history_id is null then
    record := weir_private.adopt(record);
  end if;
  if record.moved_in = pg_current_xact_id() then
    v_earlier_permits := weir_private.keep_permit(record);
  end if;

  insert into weir_private.history (
    lifecycle, subject, version, kind, transition, from_state, to_state, actor, reason, payload,
    system, created_at, charged_owner, charge_entry_id, prior_head_id, prior_entered_at,
    prior_expires_at, prior_warned_until, prior_counter, prior_expiry_is_set)
  values (
    record.lifecycle, record.subject, record.version + 1, kind, context.transition, record.state,
    context.to_state, context.actor, context.reason, context.payload, context.system, context.at,
    charged_owner, charge_entry_id, record.head_id, record.entered_at, record.expires_at,
    record.warned_until, v_tally, record.expiry_is_set)
  returning history_id into v_history_id;

  update weir_private.records r
  set state = context.to_state, version = r.version + 1, head_id = v_history_id,
      moved_in = pg_current_xact_id(), permit = row_version, earlier_permits = v_earlier_permits,
      entered_at = case when v_leaves then context.at else r.entered_at end,
      expires_at = case when v_leaves then weir_private.add_utc(context.at, ttl)
                        else r.expires_at end,
      warned_until = case when not v_leaves then r.warned_until end,
      expiry_is_set = r.expiry_is_set and not v_leaves,
      counters = case when context.transition is null then r.counters
        else r.counters || jsonb_build_object(context.transition, jsonb_build_array(
          coalesce((v_tally -> 0)::bigint, 0) + 1, context.at)) end
  where r.lifecycle = record.lifecycle and r.subject = record.subject;

  if v_leaves then
    if record.has_stay_schedules then
      perform weir_private.end_stay_schedules(record, v_history_id);
    end if;
    if record.expires_at is not null then
      perform weir_private.cancel_expiry(record.lifecycle, record.subject);
    end if;
    if ttl is not null then
      perform weir_private.add_expiry(
        record.lifecycle, record.subject, context.to_state, weir_private.add_utc(context.at, ttl),
        warned_until => null);
    end if;
  end if;
  return weir_private.new_result(
    ok => true, from_state => record.state, to_state => context.to_state,
    version => record.version + 1, history_id => v_history_id);
end
$$;

create function weir_private.update_with_changes(lifecycle text, changes jsonb) returns text
language sql stable as $$
  select weir_private.update_sql(l, '$1', '$2', format(
    ', (%s) = (select %s from pg_catalog.jsonb_to_record($3) c (%s))',
    weir_private.column_list(names, ''), weir_private.column_list(names, 'c.'), typed))
  from weir_private.find_lifecycle(update_with_changes.lifecycle) l, lateral (
    select array_agg(a.attname::text), string_agg(format(
      '%s %s', weir_private.name_sql(a.attname), format_type(a.atttypid, a.atttypmod)), ', ')
    from jsonb_object_keys(changes) key
    join pg_attribute a on a.attrelid = to_regclass(l.table_sql) and a.attname = key::name
  ) changed (names, typed)
  where names is not null
$$;

create function weir_private.with_changes(effects weir_private.effects, changes jsonb)
returns weir_private.effects language plpgsql as $$
begin
  if changes is not null then
    effects.changes := changes;
    effects.update_sql := weir_private.update_with_changes((effects.context).lifecycle, changes);
  end if;
  return effects;
end
$$;

create function weir_private.hooks_for(context weir.transition_context, names text[])
returns weir_private.hook[] language plpgsql as $$
declare
  v_hook weir_private.hook;
  v_hooks weir_private.hook[];
begin
  v_hook.context := context;
  foreach v_hook.name in array array_remove(names, null) loop
    v_hooks := v_hooks || v_hook;
  end loop;
  return v_hooks;
end
$$;

create function weir_private.some_columns(columns jsonb, names text[]) returns jsonb
language plpgsql immutable as $$
declare
  v_name text;
  v_some jsonb := case when names is not null then '{}'::jsonb end;
begin
  foreach v_name in array coalesce(names, '{}') loop
    if columns ? v_name then
      v_some := v_some || jsonb_build_object(v_name, columns -> v_name);
    end if;
  end loop;
  return v_some;
end
$$;

create function weir_private.finish_effects(
  subject text, effects weir_private.effects, history_id bigint
) returns void language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_lifecycle text collate "C" := (effects.context).lifecycle;
  v_record weir_private.records;
  v_after jsonb;
begin
  if effects.starts_stay then
    select * into v_record from weir_private.records r
    where r.lifecycle = v_lifecycle and r.subject = finish_effects.subject;
    perform weir_private.start_stay(v_record) where found;
  end if;

  if effects.snapshots is not null then
    v_after := weir_private.some_columns(
      (weir_private.read_facts(v_lifecycle, subject, wants_columns => true)).columns,
      effects.snapshots);
  end if;
  if effects.columns_before is not null then
    insert into weir_private.column_images (history_id, before, after)
    values (history_id, effects.columns_before, coalesce(v_after, '{}'));
  end if;

  if effects.enqueues is not null then
    perform weir_private.enqueue_for(
      v_lifecycle, subject, effects.enqueues, (effects.context).transition, history_id);
  end if;
end
$$;

create function weir_private.is_expiring(subject weir_private.subject) returns boolean
language plpgsql as $$
begin
  perform from weir_private.schedules s
  where s.lifecycle = ($1).lifecycle and s.subject = ($1).subject and s.kind = 'expiry'
    and s.status = 'running';
  return found;
end
$$;

create function weir_private.hooks_of(
  rule weir_private.transitions, context weir.transition_context
) returns weir_private.hook[] language plpgsql as $$
begin
  return weir_private.hooks_for(context, case
    when context.from_state <> context.to_state then array[
      (weir_private.find_state(rule.lifecycle, context.from_state)).on_exit, rule.handler,
      (weir_private.find_state(rule.lifecycle, context.to_state)).on_enter]
    else array[rule.handler]
  end);
end
$$;

create function weir_private.effects_of(
  rule weir_private.transitions, context weir.transition_context, changes jsonb, columns jsonb
) returns weir_private.effects language plpgsql as $$
declare
  v_leaves boolean := context.from_state <> context.to_state;
  v_stamps text[] := case when v_leaves then rule.stamps end;
  v_effects weir_private.effects;
begin
  v_effects.context := context;
  v_effects.sets_stamps := v_stamps is not null;
  v_effects.starts_stay := v_leaves and rule.computes_ttl;
  v_effects.columns_before := weir_private.some_columns(columns, v_stamps || rule.snapshots);
  v_effects.snapshots := rule.snapshots;
  v_effects.enqueues := rule.enqueues;
  if rule.has_hooks then
    v_effects.hooks := weir_private.hooks_of(rule, context);
  end if;
  if changes is not null then
    return weir_private.with_changes(v_effects, changes || (
      select coalesce(jsonb_object_agg(stamp, weir_private.utc_text(context.at)), '{}')
      from unnest(v_stamps) stamp));
  end if;
  return v_effects;
end
$$;

create function weir_private.judge_transition(
  subject weir_private.subject, request weir_private.request, rule weir_private.transitions,
  record weir_private.records, facts weir_private.facts, at timestamptz
) returns weir_private.charge language plpgsql as $$
declare
  v_denials jsonb := weir_private.rule_denials(request, rule, record, facts, at);
  v_charge weir_private.charge;
begin
  if num_nonnulls(variadic facts.guard_codes) > 0 then
    v_denials := v_denials || weir_private.guard_denials(rule, facts.guard_codes);
  end if;
  if facts.full_quotas is not null then
    v_denials := v_denials || weir_private.quota_denials(
      subject.lifecycle, subject.subject, rule.to_state, facts.full_quotas, request.caller);
  end if;
  if rule.cost_amount is not null then
    v_charge := weir_private.check_cost(subject, rule, facts);
    v_denials := v_denials || v_charge.denials;
  end if;
  if rule.rate_limits is not null and not request.system then
    v_denials := v_denials
      || weir_private.rate_denials(subject, request, rule, record.version, at, v_denials = '[]');
  end if;
  v_charge.denials := v_denials;
  return v_charge;
end
$$;

create function weir_private.decide_transition(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_decision weir_private.decision;
  v_rule weir_private.transitions;
  v_record weir_private.records;
  v_context weir.transition_context;
  v_facts weir_private.facts;
  v_denials jsonb;
  v_charge weir_private.charge;
  v_result weir.transition_result;
  v_effects weir_private.effects;
begin
  if weir_private.needs_screening(subject, request) then
    v_decision := weir_private.screen_request(subject, request);
    if v_decision.answer is distinct from null then
      return v_decision;
    end if;
  end if;

  select * into v_rule from weir_private.transitions t
  where t.lifecycle = subject.lifecycle and t.transition = request.transition;
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  if (subject.state = any (v_rule.from_states) and v_rule.revision >= subject.revision) is not true
  then
    return weir_private.refuse_move(
      subject, request, v_rule.to_state, v_record.version,
      weir_private.wrong_start(subject, request.transition, v_rule));
  -- Hits must stay spent if a hook fails, so they are decided before the savepoint.
  elsif v_rule.has_hooks and request.writes and not request.raising
    and (v_rule.rate_limits is null or request.system or request.receipt is not null) then
    return weir_private.new_decision(weir_private.new_answer(null, true, request.receipt));
  end if;

  v_context := weir_private.new_context(
    lifecycle => subject.lifecycle, transition => request.transition, from_state => subject.state,
    to_state => v_rule.to_state, actor => request.actor, reason => request.reason,
    payload => request.payload, system => request.system, at => weir_private.now());
  v_facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, request.transition, v_context,
    enters => nullif(v_rule.to_state, subject.state), locks => subject.is_locked,
    wants_columns => request.writes and (v_rule.stamps || v_rule.snapshots) is not null);
  if v_facts.is_deleted then
    return weir_private.refuse_move(
      subject, request, v_rule.to_state, v_record.version, weir_private.deleted_subject());
  elsif v_rule.has_hooks then
    v_denials := weir_private.hook_denials(
      subject.lifecycle, request.caller, weir_private.hooks_of(v_rule, v_context));
    if v_denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_denials);
    end if;
  end if;

  if v_rule.has_checks or not weir_private.may_run(v_rule.run_by, request.system)
     or request.expected_version <> v_record.version or v_context.at < v_record.frozen_until
     or v_facts.full_quotas is not null then
    v_charge :=
      weir_private.judge_transition(subject, request, v_rule, v_record, v_facts, v_context.at);
    if v_charge.denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_charge.denials,
        waiting_helps => weir_private.rule_denials(
          request, v_rule, v_record, v_facts, weir_private.lifted_at(v_charge.denials)) = '[]');
    elsif v_rule.has_hooks and request.writes and not request.raising then
      return weir_private.new_decision(weir_private.new_answer(null, true, weir_private.new_receipt(
        subject.lifecycle, subject.subject, request.transition, request.actor, v_record.version)));
    elsif request.writes and v_charge.amount is not null then
      perform weir_private.take_charge(subject, v_rule, v_charge);
    end if;
  end if;
  if not request.writes then
    return weir_private.allow_move(subject, v_rule.to_state, v_record.version);
  end if;

  v_result := weir_private.record_move(
    v_record, v_context,
    case when request.system and weir_private.is_expiring(subject) then 'expiry'
         else 'transition' end,
    v_facts.row_version, v_rule.ttl, (v_charge.account).owner, (v_charge.account).next_id);
  if v_rule.has_effects or request.changes is not null then
    v_effects := weir_private.effects_of(v_rule, v_context, request.changes, v_facts.columns);
  end if;
  if request.idempotency_key is not null then
    perform weir_private.remember_request(subject, request, v_result);
  end if;
  return weir_private.new_decision(
    weir_private.new_answer(v_result), subject.lifecycle, subject.subject, v_rule.to_state,
    outer_entering => case when v_rule.has_quotas and v_rule.to_state <> subject.state then
      weir_private.mark_entering(subject.lifecycle, subject.subject, v_rule.to_state) end,
    effects => v_effects);
end
$$;

create function weir_private.decide_override(
  subject weir_private.subject, request weir_private.request, state text
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_effects weir_private.effects;
begin
  perform weir_private.require_subject(subject),
          weir_private.check_audit(request.actor, request.reason),
          weir_private.declared_state(
            subject.lifecycle, weir_private.valid_name('state', state), subject.revision),
          weir_private.forget_bounds();
  v_effects.starts_stay := state <> subject.state;
  v_effects.context := weir_private.new_context(
    lifecycle => subject.lifecycle, transition => null, from_state => subject.state,
    to_state => state, actor => request.actor, reason => request.reason, payload => null,
    system => false, at => weir_private.now());
  return weir_private.new_decision(
    weir_private.new_answer(weir_private.record_move(
      weir_private.read_record(subject.lifecycle, subject.subject, subject.state),
      v_effects.context, 'override',
      (weir_private.read_facts(subject.lifecycle, subject.subject)).row_version)),
    subject.lifecycle, subject.subject, state, effects => v_effects);
end
$$;

create or replace function weir_private.moves_to_undo(record weir_private.records, to_history_id bigint)
returns weir_private.history[] language sql stable as $$
  with recursive chain as (
    select h as move from weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
      = (record.lifecycle, record.subject, record.head_id)
      and h.history_id > coalesce(to_history_id, 0)
    union all
    select h from chain, weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
          = (record.lifecycle, record.subject, (chain.move).prior_head_id)
      and h.history_id > to_history_id
  )
  select array_agg(weir_private.with_present_names(move) order by (move).history_id desc)
  from chain
$$;

create or replace function weir_private.leads_back_to(
  record weir_private.records, oldest weir_private.history, history_id bigint
) returns boolean language sql stable as $$
  select exists (
    select from weir_private.history h
    where (h.lifecycle, h.subject, h.history_id)
          = (record.lifecycle, record.subject, leads_back_to.history_id)
      and h.history_id >= record.first_history_id
      and (weir_private.with_present_names(h)).to_state = oldest.from_state
      and case when h.prior_entered_at is not null then h.history_id = oldest.prior_head_id
               else h.history_id >= coalesce(oldest.prior_head_id, 0) end)
$$;

create function weir_private.no_way_back(
  record weir_private.records, moves weir_private.history[], to_history_id bigint
) returns jsonb language plpgsql as $$
declare
  v_move weir_private.history;
  v_rule weir_private.transitions;
begin
  if moves is null then
    return weir_private.denial('nothing_to_roll_back', 'there is no move to undo');
  elsif to_history_id is not null
     and not weir_private.leads_back_to(record, moves[cardinality(moves)], to_history_id) then
    return weir_private.denial('unknown_history', format(
      'history row %s is not on the way that it took to its state', to_history_id));
  end if;

  foreach v_move in array moves loop
    if v_move.kind <> 'transition' then
      return weir_private.denial(
        'not_a_transition', format('its %s cannot be undone', replace(v_move.kind, '_', ' ')),
        jsonb_build_object('kind', v_move.kind, 'history_id', v_move.history_id));
    end if;
    -- A transition that shares neither end with the move has only taken over its name.
    v_rule := weir_private.find_transition(record.lifecycle, v_move.transition);
    if (v_move.from_state = any (v_rule.from_states) or v_move.to_state = v_rule.to_state)
         is not true
       or (weir_private.find_state(record.lifecycle, v_move.from_state)).state is null then
      return weir_private.denial('unknown_transition', format(
        'the definition no longer has %s from %s',
        weir_private.quoted(v_move.transition), weir_private.quoted(v_move.from_state)));
    end if;
  end loop;
  return null;
end
$$;

create function weir_private.undo_denials(
  request weir_private.request, move weir_private.history, rule weir_private.transitions,
  context weir.transition_context, restored jsonb
) returns jsonb language plpgsql as $$
declare
  v_name text := weir_private.quoted(move.transition);
  v_figures jsonb :=
    jsonb_build_object('transition', move.transition, 'history_id', move.history_id);
  v_denials jsonb := weir_private.actor_denials(request, rule);
begin
  if rule.irreversible then
    v_denials :=
      v_denials || weir_private.denial('irreversible', v_name || ' is irreversible', v_figures);
  end if;
  if rule.handler is not null and rule.compensation is null then
    v_denials := v_denials || weir_private.denial(
      'no_compensation', v_name || ' has a handler but no compensation', v_figures);
  end if;
  if context.at >= weir_private.add_utc(move.created_at, rule.rollback_within) then
    v_denials := v_denials || weir_private.denial(
      'rollback_window_passed', format('the time to undo %s has passed', v_name), v_figures);
  end if;

  -- Whoever made the move has passed its guards. Anyone else must show that they could have.
  if request.actor is distinct from move.actor and not request.system then
    v_denials := v_denials || weir_private.guard_denials(rule, (weir_private.read_facts(
      move.lifecycle, move.subject, move.transition, context,
      restored => restored || jsonb_build_object(
        (weir_private.find_lifecycle(move.lifecycle)).state_column, move.from_state))).guard_codes);
  end if;
  return v_denials;
end
$$;

create function weir_private.snapshot_denials(after jsonb, columns jsonb) returns jsonb
language sql as $$
  select coalesce(jsonb_agg(weir_private.denial(
    'snapshot_changed', format('column %s has changed since', weir_private.quoted(was.key)),
    jsonb_build_object('column', was.key)) -> 0), '[]')
  from jsonb_each(after) was where columns -> was.key <> was.value
$$;

set local citus.enable_ddl_propagation = on;

create type weir_private.undo_plan as (
  record weir_private.records,  -- as it will be
  columns jsonb,                -- to put back
  hooks weir_private.hook[],
  ignores_freeze boolean,
  denials jsonb
);

set local citus.enable_ddl_propagation = off;

create function weir_private.wound_back(record weir_private.records, move weir_private.history)
returns weir_private.records language plpgsql as $$
begin
  record.state := move.from_state;
  record.head_id := move.prior_head_id;
  record.entered_at := move.prior_entered_at;
  record.counters := jsonb_strip_nulls(
    record.counters || jsonb_build_object(move.transition, move.prior_counter));
  if move.from_state <> move.to_state then
    record.expires_at := move.prior_expires_at;
    record.expiry_is_set := move.prior_expiry_is_set;
    record.warned_until := move.prior_warned_until;
  end if;
  return record;
end
$$;

create function weir_private.plan_undo(
  request weir_private.request, record weir_private.records, moves weir_private.history[],
  columns jsonb, at timestamptz
) returns weir_private.undo_plan language plpgsql as $$
declare
  v_move weir_private.history;
  v_rule weir_private.transitions;
  v_context weir.transition_context;
  v_image weir_private.column_images;
  v_plan weir_private.undo_plan;
begin
  v_plan.record := record;
  v_plan.record.earlier_permits := case
    when record.moved_in = pg_current_xact_id_if_assigned() then weir_private.keep_permit(record)
  end;
  v_plan.columns := '{}'::jsonb;
  v_plan.ignores_freeze := true;
  v_plan.denials := '[]'::jsonb;
  foreach v_move in array moves loop
    v_rule := weir_private.find_transition(record.lifecycle, v_move.transition);
    v_context := weir_private.new_context(
      lifecycle => record.lifecycle, transition => v_move.transition,
      from_state => v_move.from_state, to_state => v_move.to_state, actor => request.actor,
      reason => request.reason, payload => v_move.payload, system => request.system, at => at);

    select * into v_image from weir_private.column_images i where i.history_id = v_move.history_id;
    if v_image.before = 'null' then
      v_plan.denials := v_plan.denials || weir_private.denial(
        'irreversible',
        format('the snapshots of %s were redacted', weir_private.quoted(v_move.transition)),
        jsonb_build_object('transition', v_move.transition, 'history_id', v_move.history_id));
    elsif found then
      v_image.before := weir_private.with_present_columns(v_move, v_image.before);
      v_image.after := weir_private.with_present_columns(v_move, v_image.after);
      v_plan.denials := v_plan.denials
        || weir_private.snapshot_denials(v_image.after, columns || v_plan.columns);
      v_plan.columns := v_plan.columns
        || weir_private.some_columns(v_image.before, array(select jsonb_object_keys(columns)));
    end if;
    v_plan.denials := v_plan.denials
      || weir_private.undo_denials(request, v_move, v_rule, v_context, v_plan.columns);
    v_plan.ignores_freeze := v_plan.ignores_freeze and 'freeze' = any (v_rule.ignores);
    v_plan.hooks := v_plan.hooks || weir_private.hooks_for(v_context, array[v_rule.compensation]);
    v_plan.record := weir_private.wound_back(v_plan.record, v_move);
  end loop;
  return v_plan;
end
$$;

create function weir_private.quotas_rescoped(plan weir_private.undo_plan, columns jsonb)
returns integer[] language sql as $$
  select array_agg(q.place) from weir_private.quotas_of((plan.record).lifecycle) q
  where (q.quota).state = (plan.record).state and exists (
    select from unnest((q.quota).scope) name where plan.columns -> name <> columns -> name)
$$;

create function weir_private.start_rollback(
  subject weir_private.subject, request weir_private.request, plan weir_private.undo_plan,
  moves weir_private.history[], facts weir_private.facts, at timestamptz
) returns weir_private.decision language plpgsql as $$
declare
  v_record weir_private.records := plan.record;
  v_history_id bigint;
  v_result weir.transition_result;
  v_effects weir_private.effects;
begin
  perform weir_private.refund_charges(moves);
  v_record.version := v_record.version + 1;
  v_record.permit := facts.row_version;
  v_record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(v_record);
  if exists (select from unnest(moves) m where m.from_state <> m.to_state) then
    perform weir_private.schedule_expiry(v_record), weir_private.follow_ttl_column(v_record),
            weir_private.restore_stay_schedules(v_record, moves);
  end if;

  insert into weir_private.history (
    lifecycle, subject, kind, transition, from_state, to_state, version, actor, reason, system,
    created_at, payload)
  values (
    subject.lifecycle, subject.subject, 'rollback', moves[1].transition, subject.state,
    v_record.state, v_record.version, request.actor, request.reason, request.system, at,
    jsonb_build_object(
      'undone', array(select m.history_id from unnest(moves) m),
      'transitions', array(select m.transition from unnest(moves) m)))
  returning history_id into v_history_id;

  v_result := weir_private.new_result(
    ok => true, from_state => subject.state, to_state => v_record.state,
    version => v_record.version, history_id => v_history_id);
  perform weir_private.remember_request(subject, request, v_result)
  where request.idempotency_key is not null;

  v_effects.context.lifecycle := subject.lifecycle;
  v_effects.hooks := plan.hooks;
  v_effects.is_rollback := true;
  return weir_private.new_decision(
    weir_private.new_answer(v_result), subject.lifecycle, subject.subject, v_record.state,
    -- A rollback that restores a scope may change it, so its mark names no state.
    outer_entering => case when v_record.state <> subject.state then weir_private.mark_entering(
      subject.lifecycle, subject.subject,
      case when weir_private.quotas_rescoped(plan, facts.columns) is null then v_record.state end
    ) end,
    effects => weir_private.with_changes(v_effects, plan.columns));
end
$$;

create function weir_private.restored_row_denials(
  subject weir_private.subject, request weir_private.request, plan weir_private.undo_plan,
  facts weir_private.facts
) returns jsonb language plpgsql as $$
declare
  v_state text collate "C" := (plan.record).state;
  v_enters_all boolean := v_state <> subject.state or coalesce(facts.is_deleted, false);
  v_rescoped integer[] := weir_private.quotas_rescoped(plan, facts.columns);
  v_restored weir_private.facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, locks => subject.is_locked, restored => plan.columns,
    enters => case when v_enters_all or v_rescoped is not null then v_state end);
begin
  if v_restored.is_deleted then
    return weir_private.deleted_subject();
  end if;
  return weir_private.quota_denials(
    subject.lifecycle, subject.subject, v_state,
    array(select f from unnest(v_restored.full_quotas) f
          where v_enters_all or f.place = any (v_rescoped)),
    request.caller, plan.columns);
end
$$;

create function weir_private.decide_rollback(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_decision weir_private.decision := weir_private.screen_request(subject, request);
  v_now timestamptz := weir_private.now();
  v_record weir_private.records;
  v_moves weir_private.history[];
  v_facts weir_private.facts;
  v_plan weir_private.undo_plan;
  v_denials jsonb;
begin
  if v_decision.answer is distinct from null then
    return v_decision;
  end if;
  perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision);
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  v_moves := weir_private.moves_to_undo(v_record, request.to_history_id);
  v_denials := weir_private.no_way_back(v_record, v_moves, request.to_history_id);
  if v_denials is not null then
    return weir_private.refuse_move(subject, request, null, v_record.version, v_denials);
  end if;

  v_facts := weir_private.read_facts(subject.lifecycle, subject.subject, wants_columns => true);
  v_plan := weir_private.plan_undo(request, v_record, v_moves, v_facts.columns, v_now);
  if v_plan.hooks is not null and request.writes and not request.raising then
    return weir_private.new_decision(weir_private.new_answer(null, needs_savepoint => true));
  end if;

  v_denials := weir_private.restored_row_denials(subject, request, v_plan, v_facts);
  if v_denials <> weir_private.deleted_subject() then
    v_denials := weir_private.standing_denials(
      request, v_record, (weir_private.find_state(subject.lifecycle, subject.state)).sealed_after,
      case when v_plan.ignores_freeze then '{freeze}' else '{}' end::text[], v_now
    ) || v_plan.denials || v_denials;
    if v_plan.hooks is not null then
      v_denials :=
        v_denials || weir_private.hook_denials(subject.lifecycle, request.caller, v_plan.hooks);
    end if;
  end if;

  if v_denials <> '[]' then
    return weir_private.refuse_move(
      subject, request, (v_plan.record).state, v_record.version, v_denials);
  elsif request.writes then
    return weir_private.start_rollback(subject, request, v_plan, v_moves, v_facts, v_now);
  end if;
  return weir_private.allow_move(subject, (v_plan.record).state, v_record.version);
end
$$;

create function weir_private.raise_hook_failure(outcome weir_private.outcome) returns void
language plpgsql as $$
declare
  v_decision weir_private.decision := outcome.decision;
  v_allowed weir.transition_result := (v_decision.answer).result;
begin
  perform weir_private.raise_denial(
    v_decision.lifecycle, v_decision.subject, (v_decision.effects).context.transition,
    (v_decision.effects).is_rollback,
    weir_private.new_result(
      ok => false, from_state => v_allowed.from_state, to_state => v_allowed.to_state,
      version => v_allowed.version - 1,
      denials => weir_private.denial(
        'handler_failed', 'a handler failed: ' || outcome.hook_error,
        jsonb_build_object('error', outcome.hook_error, 'sqlstate', outcome.hook_sqlstate))));
end
$$;

create function weir_private.finish(outcome weir_private.outcome) returns weir_caller.answer
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_decision weir_private.decision := outcome.decision;
begin
  if outcome.hook_sqlstate is not null then
    perform weir_private.raise_hook_failure(outcome);
  elsif outcome.written_state is distinct from v_decision.to_state then
    perform weir_private.reject_write(
      v_decision.lifecycle, v_decision.subject,
      'a trigger or policy on its table kept the state from changing');
  end if;

  if v_decision.outer_entering is not null then
    if weir_private.needs_recount() then
      perform weir_private.recount_entry(
        v_decision.lifecycle, v_decision.subject, v_decision.to_state);
    end if;
    v_decision.outer_entering := weir_private.set_entering(v_decision.outer_entering);
  end if;
  if v_decision.effects is distinct from null then
    perform weir_private.finish_effects(
      v_decision.subject, v_decision.effects, (v_decision.answer).result.history_id);
  end if;
  return v_decision.answer;
end
$$;

create function weir_private.carry_out(decision weir_private.decision) returns weir_caller.answer
language sql
return weir_private.finish(weir_private.write_subject(decision));

create function weir_caller.apply_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text,
  require_receipt boolean, raising boolean
) returns weir_caller.answer language sql
return weir_private.carry_out(weir_private.decide_transition(
  weir_private.lock_subject(lifecycle, subject, locks => true),
  weir_private.new_request(
    caller => current_user, writes => true, raising => raising, transition => transition,
    actor => actor, reason => reason, payload => payload, changes => changes,
    system => system is true, expected_version => expected_version,
    idempotency_key => idempotency_key, receipt => nullif(receipt, 'required'),
    require_receipt => require_receipt or receipt is not null)));

create function weir.apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null,
  receipt text default null, require_receipt boolean default false
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_caller.apply_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt, require_receipt, raising => true)).result;
end
$$;

comment on function weir.apply_transition is
'Moves a subject, or raises WR002 with every denial. `changes` sets other columns in the same write.
`system` needs the manage level. With a `receipt` it spends no rate limit hits. With
`require_receipt` it spends none either, and is denied as receipt_required if it needs a receipt.';

create function weir.try_apply_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null,
  receipt text default null, require_receipt boolean default false
) returns setof weir.transition_result language plpgsql rows 1 as $$
declare
  v_answer weir_caller.answer := weir_caller.apply_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt, require_receipt, raising => false);
  v_refusal pg_catalog.text;
begin
  if v_answer.needs_savepoint then
    begin
      v_answer.result := weir.apply_transition(
        lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
        idempotency_key, v_answer.receipt);
    exception when sqlstate 'WR002' then
      get stacked diagnostics v_refusal = pg_exception_detail;
      v_answer.result :=
        pg_catalog.jsonb_populate_record(v_answer.result, v_refusal::pg_catalog.jsonb);
    end;
  end if;
  return next v_answer.result;
end
$$;

comment on function weir.try_apply_transition is
'Like weir.apply_transition, but returns a refusal as a row with `ok` false.';

create function weir_private.foretell_transition(
  subject weir_private.subject, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text
) returns weir.transition_result language sql
return (weir_private.decide_transition(subject, weir_private.new_request(
  caller => current_user, writes => false, raising => false, transition => transition,
  actor => actor, reason => reason, payload => payload, changes => changes,
  system => system is true, expected_version => expected_version,
  idempotency_key => idempotency_key, receipt => receipt))).answer.result;

create or replace function weir.check_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns weir.transition_result language sql
return weir_private.foretell_transition(
  weir_private.lock_subject(lifecycle, subject, locks => false), transition, actor, reason, payload,
  changes, system, expected_version, idempotency_key, receipt);

create function weir_caller.prepare_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text
) returns weir.transition_result language sql
return weir_private.foretell_transition(
  weir_private.lock_subject(lifecycle, subject, locks => true), transition, actor, reason, payload,
  changes, system, expected_version, idempotency_key, receipt);

create function weir.prepare_transition(
  lifecycle text, subject text, transition text, actor text default null, reason text default null,
  payload jsonb default null, changes jsonb default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null, receipt text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next weir_caller.prepare_transition(
    lifecycle, subject, transition, actor, reason, payload, changes, system, expected_version,
    idempotency_key, receipt);
end
$$;

comment on function weir.prepare_transition is
'Like weir.check_transition, but takes the locks, so that the answer holds for the transaction.';

create function weir.override_state(
  lifecycle text, subject text, state text, actor text default null, reason text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_private.carry_out(weir_private.decide_override(
    weir_private.lock_subject(lifecycle, subject, locks => true),
    weir_private.new_request(
      caller => current_user, writes => true, raising => true, actor => actor, reason => reason),
    state))).result;
end
$$;

comment on function weir.override_state is
'Puts a subject in a state past every rule, quotas included, and logs it. It runs no hooks and sets
no stamps, but starts the state''s ttl.';

create function weir_private.lock_subjects(lifecycle text, subjects text[])
returns weir_private.subject[] language sql  -- noqa: disable=RF03
return array(
  select weir_private.lock_subject(lifecycle, sorted.subject, locks => true)
  from (
    select seen.subject
    from unnest(subjects) as given (subject),
      weir_private.lock_subject(lifecycle, given.subject, locks => false) as seen
    where seen.state is not null
    group by seen.subject
    order by case when seen.subject ~ '^-?[0-9]+$' then seen.subject::numeric end, seen.subject
  ) as sorted);

create function weir_private.lock_scopes(
  lifecycle weir_private.lifecycles, state text, subjects text[]
) returns void language plpgsql as $$
declare
  v_quota weir_private.quota;
  v_hash bigint;
begin
  foreach v_quota in array coalesce(
    (weir_private.find_state(lifecycle.lifecycle, state)).quotas, '{}'
  ) loop
    for v_hash in
      select jsonb_array_elements_text(weir_private.ask(lifecycle, format(
        'select pg_catalog.to_jsonb(array('
        'select distinct pg_catalog.hash_record_extended(row(%s), 0) '
        'from pg_catalog.unnest($1) s (subject) join %s t on %s order by 1))',
        weir_private.column_list(v_quota.scope), lifecycle.table_sql,
        weir_private.key_is(lifecycle, 's.subject')), subjects))::bigint
    loop
      perform weir_private.lock_quota_for_batch(v_quota.quota_id, v_hash);
    end loop;
  end loop;
end
$$;

create function weir_private.lock_payers(
  subjects weir_private.subject[], request weir_private.request, rule weir_private.transitions,
  carries boolean
) returns void language plpgsql as $$
declare
  v_owner text;
  v_is_shared boolean;
  v_account weir_private.account;
begin
  for v_owner, v_is_shared in
    select facts.cost_owner, count(*) > 1
    from unnest(subjects) s, weir_private.read_facts(
      s.lifecycle, s.subject, rule.transition, weir_private.new_context(
        lifecycle => s.lifecycle, transition => rule.transition, from_state => s.state,
        to_state => rule.to_state, actor => request.actor, reason => request.reason,
        payload => request.payload, system => request.system, at => weir_private.now())) facts
    where weir_private.is_key(facts.cost_owner)
    group by 1 order by 1
  loop
    if carries and v_is_shared then
      v_account := weir_private.open_account(v_owner, rule.cost_bucket, ids => 0);
      v_account.defers := true;
      perform weir_private.carry_account(v_account);
    else
      perform weir_private.lock_owner(v_owner, ids => 0);
    end if;
  end loop;
end
$$;

create function weir_private.lock_rates(
  subjects weir_private.subject[], request weir_private.request, rule weir_private.transitions,
  carries boolean
) returns void language plpgsql as $$
declare
  v_rate weir_private.rate_limit;
  v_window weir_private.rate_buckets;
begin
  foreach v_rate in array weir_private.merged_rate_limits(array(
    select unnest(weir_private.rates_of(rule, request.actor, s.subject)) from unnest(subjects) s
  )) loop
    v_window := weir_private.lock_bucket(v_rate);
    if carries and v_rate.cost > 1 then
      perform weir_private.carry(v_rate.key, v_rate.per, to_jsonb(v_window));
    end if;
  end loop;
end
$$;

create function weir_private.tables_of(lifecycle weir_private.lifecycles) returns regclass[]
language sql stable
return to_regclass((lifecycle).table_sql)
  || array(select relid from pg_partition_tree(to_regclass((lifecycle).table_sql)));

create function weir_private.has_user_triggers(lifecycle weir_private.lifecycles) returns boolean
language sql stable as $$
  select exists (
    select from pg_class c
    where c.oid = any (weir_private.tables_of(lifecycle))
      and (c.relhasrules or exists (
        select from pg_trigger g join pg_proc p on p.oid = g.tgfoid
        left join pg_constraint k on k.oid = g.tgconstraint
        where g.tgrelid = c.oid and case
          when not g.tgisinternal then p.pronamespace <> 'weir_private'::regnamespace
          else k.confrelid = c.oid and k.confupdtype in ('c', 'n', 'd') and k.confkey <> array(
            select attnum from pg_attribute
            where attrelid = c.oid and attname = lifecycle.key_column)
        end)))
$$;

create function weir_private.asks_user_code(
  lifecycle weir_private.lifecycles, rule weir_private.transitions
) returns boolean language sql stable as $$
  select (cardinality(rule.guards) > 0) is true
    or jsonb_path_exists(jsonb_build_array(
      lifecycle.definition -> 'transitions' -> rule.transition,
      lifecycle.definition -> 'states' -> rule.to_state, lifecycle.definition -> 'entered_at',
      array(select lifecycle.definition -> 'states' -> state -> 'ttl'
            from unnest(rule.from_states) state)), '$.**.function')
    or exists (
      select from pg_depend part join pg_depend uses using (classid, objid)
      where part.refclassid = 'pg_class'::regclass
        and part.refobjid = any (weir_private.tables_of(lifecycle))
        and classid in ('pg_policy'::regclass, 'pg_constraint'::regclass)
        and uses.refclassid = 'pg_proc'::regclass)
$$;

set local citus.enable_ddl_propagation = on;

create type weir.subject_result as (
  subject text,
  ok boolean,
  from_state text,
  to_state text,
  version bigint,
  history_id bigint,
  replayed boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.subject_result is
'A subject as it was given, and the columns of weir.transition_result.';

create type weir_private.batch as (
  lifecycle text collate "C",
  request weir_private.request,
  spellings jsonb,        -- the row's own key, for each subject that was given another way
  runs_user_code boolean  -- whether a move can write more than its own row
);

set local citus.enable_ddl_propagation = off;

create function weir_private.valid_subjects(subjects text[]) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_subject text;
  v_place integer := 0;
  v_detail text;
begin
  if subjects is null then
    perform weir_private.reject_null('subjects');
  elsif array_ndims(subjects) > 1 then
    perform weir_private.bad_argument('invalid_batch', 'subjects must have one dimension');
  end if;
  perform weir_private.check_batch_size('subjects', cardinality(subjects));

  begin
    foreach v_subject in array subjects loop
      v_place := v_place + 1;
      v_subject := weir_private.valid_key('subject', v_subject);
    end loop;
  exception when data_exception then
    get stacked diagnostics v_detail = pg_exception_detail;
    perform weir_private.fail_at('subject', v_place, sqlstate, sqlerrm, v_detail);
  end;
  return subjects;
end
$$;

create function weir_private.open_batch(
  lifecycle text, given text[], subjects weir_private.subject[], request weir_private.request
) returns weir_private.batch
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_rule weir_private.transitions := weir_private.find_transition(
    v_lifecycle.lifecycle, weir_private.valid_name('transition', request.transition) collate "C");
  v_batch weir_private.batch;
  v_carries boolean;
begin
  perform weir_private.check_audit(request.actor, request.reason);
  perform weir_private.require_manage(request.caller, 'make a system call') where request.system;
  perform weir_private.store_carried();  -- in case this batch runs inside another

  v_batch.spellings := (
    select jsonb_object_agg(g.subject, seen.subject)
    from (select unnest(given) collate "C" except select s.subject from unnest(subjects) s)
           g (subject),
         weir_private.lock_subject(lifecycle, g.subject, locks => false) seen
    where seen.subject <> g.subject);
  v_batch.runs_user_code := v_rule.has_hooks or weir_private.has_user_triggers(v_lifecycle);
  v_carries := not (v_batch.runs_user_code or weir_private.asks_user_code(v_lifecycle, v_rule));
  subjects := array(select s from unnest(subjects) s where s.state = any (v_rule.from_states));
  perform weir_private.lock_scopes(v_lifecycle, v_rule.to_state, array(
    select s.subject from unnest(subjects) s where s.state <> v_rule.to_state));
  if v_rule.cost_amount is not null then
    perform weir_private.lock_payers(subjects, request, v_rule, v_carries);
  end if;
  if v_rule.rate_limits is not null and not request.system then
    perform weir_private.lock_rates(subjects, request, v_rule, v_carries);
  end if;

  v_batch.lifecycle := v_lifecycle.lifecycle;
  v_batch.request := request;
  return v_batch;
end
$$;

create function weir_private.move_each(batch weir_private.batch, subjects text[])
returns weir.subject_result[] language plpgsql as $$
declare
  v_subject pg_catalog.text;
  v_place integer := 0;
  v_result weir.subject_result;
  v_results weir.subject_result[] := array[]::weir.subject_result[];
  v_detail pg_catalog.text;
begin
  perform pg_catalog.set_config('pgweir.batch_spell', '0', true);
  foreach v_subject in array subjects loop
    v_place := v_place operator(pg_catalog.+) 1;
    perform pg_catalog.set_config('pgweir.batch_subject', coalesce(
      batch.spellings operator(pg_catalog.->>) v_subject, v_subject), true);
    select v_subject, r.ok, r.from_state, r.to_state, r.version, r.history_id, r.replayed,
           r.denials, r.retry_at
    into v_result.subject, v_result.ok, v_result.from_state, v_result.to_state, v_result.version,
         v_result.history_id, v_result.replayed, v_result.denials, v_result.retry_at
    from weir.try_apply_transition(
      batch.lifecycle, v_subject, (batch.request).transition, (batch.request).actor,
      (batch.request).reason, (batch.request).payload, (batch.request).changes,
      (batch.request).system, idempotency_key => (batch.request).idempotency_key) r;
    v_results[v_place] := v_result;

    exit when (batch.request).raising and not v_result.ok;
    if v_result.ok and batch.runs_user_code then
      perform pg_catalog.set_config('pgweir.batch_spell', v_place::pg_catalog.text, true);
    end if;
  end loop;
  return v_results;
exception when sqlstate 'WR101' or sqlstate 'WR103' or sqlstate 'WR104' or sqlstate 'WR105'
  or invalid_parameter_value then
  get stacked diagnostics v_detail = pg_exception_detail;
  if not pg_catalog.starts_with(v_detail, '{"') then  -- it is not one of ours
    raise;
  end if;
  raise exception using
    errcode = sqlstate,
    message = pg_catalog.format(
      'subject %s (%s): %s', v_place, pg_catalog.to_json(v_subject), sqlerrm),
    detail = v_detail::pg_catalog.jsonb operator(pg_catalog.||)
      pg_catalog.jsonb_build_object('position', v_place, 'subject', v_subject);
end
$$;

create function weir_private.close_batch(
  results weir.subject_result[], lifecycle text, transition text, raising boolean
) returns weir.subject_result[]
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_last weir.subject_result := results[cardinality(results)];
  v_detail text;
begin
  if raising and not v_last.ok then
    begin
      perform weir_private.raise_denial(
        lifecycle, v_last.subject, transition, false,
        jsonb_populate_record(null::weir.transition_result, to_jsonb(v_last)));
    exception when sqlstate 'WR002' then
      get stacked diagnostics v_detail = pg_exception_detail;
      perform weir_private.fail_at('subject', cardinality(results), sqlstate, sqlerrm, v_detail);
    end;
  end if;
  perform weir_private.store_carried(), weir_private.forget_bounds();
  return results;
end
$$;

create function weir_caller.apply_transitions(
  lifecycle text, subjects text[], transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, idempotency_key text, raising boolean
) returns weir.subject_result[] language sql
return weir_private.close_batch(
  weir_private.move_each(
    weir_private.open_batch(
      lifecycle, subjects,
      weir_private.lock_subjects(lifecycle, weir_private.valid_subjects(subjects)),
      weir_private.new_request(
        caller => current_user, writes => true, raising => raising, transition => transition,
        actor => actor, reason => reason, payload => payload, changes => changes,
        system => system is true, idempotency_key => idempotency_key)),
    subjects),
  lifecycle, transition, raising);

create function weir.apply_transitions(
  lifecycle text, subjects text[], transition text, actor text default null,
  reason text default null, payload jsonb default null, changes jsonb default null,
  system boolean default false, idempotency_key text default null, atomic boolean default false
) returns setof weir.subject_result language plpgsql as $$
begin
  return query select * from pg_catalog.unnest(weir_caller.apply_transitions(
    lifecycle, subjects, transition, actor, reason, payload, changes, system, idempotency_key,
    raising => atomic is true));
end
$$;

comment on function weir.apply_transitions is
'Applies a transition to up to 10,000 subjects, as if one by one in the order given, and returns a
row for each. A refused subject has `ok` false, and the others go ahead; with `atomic`, it raises
WR002 with its position and none does. Rate limit hits are spent in the caller''s transaction.';

create function weir.try_apply_transitions(
  lifecycle text, subjects text[], transition text, actor text default null,
  reason text default null, payload jsonb default null, changes jsonb default null,
  system boolean default false, idempotency_key text default null, atomic boolean default false
) returns setof weir.subject_result language plpgsql as $$
declare
  v_results weir.subject_result[];
begin
  if atomic is not true then
    return query select * from weir.apply_transitions(
      lifecycle, subjects, transition, actor, reason, payload, changes, system, idempotency_key);
    return;
  end if;

  begin
    v_results := weir_caller.apply_transitions(
      lifecycle, subjects, transition, actor, reason, payload, changes, system, idempotency_key,
      raising => false);
    if exists (select from pg_catalog.unnest(v_results) r where not r.ok) then
      raise sqlstate 'WR002';
    end if;
    return query select * from pg_catalog.unnest(v_results);
  exception when sqlstate 'WR002' then
    if v_results is null then  -- it came from a trigger of the user's
      raise;
    end if;
    return query
    select r.subject, false as ok, r.from_state, r.to_state,
           case when not r.ok then r.version end as version, null::bigint as history_id,
           false as replayed, r.denials, r.retry_at
    from pg_catalog.unnest(v_results) r;
  end;
end
$$;

comment on function weir.try_apply_transitions is
'Like weir.apply_transitions, but a refused atomic batch returns its rows, all with `ok` false. Only
the subjects that were refused have `denials`.';

create function weir_private.list_options(
  subject weir_private.subject, request weir_private.request
) returns setof weir.transition_option
language plpgsql rows 5 security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.transition_result;
  v_option weir.transition_option;
begin
  perform weir_private.require_subject(subject), weir_private.check_audit(request.actor, null);
  for request.transition in
    select t.transition from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle and ($1).state = any (t.from_states) order by t.transition
  loop
    v_result := (weir_private.decide_transition(subject, request)).answer.result;
    v_option.transition := request.transition;
    v_option.to_state := v_result.to_state;
    v_option.ok := v_result.ok;
    v_option.denials := v_result.denials;
    v_option.retry_at := v_result.retry_at;
    return next v_option;
  end loop;
end
$$;

create or replace function weir.list_transitions(
  lifecycle text, subject text, actor text default null, system boolean default false
) returns setof weir.transition_option language sql
return weir_private.list_options(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, actor => actor,
    system => system is true));

create function weir_private.valid_page(lifecycle text, subjects text[]) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.attached_lifecycle(lifecycle),
          weir_private.check_batch_size('subjects', cardinality(subjects));
  perform weir_private.reject_null('subjects') where subjects is null;
  perform weir_private.valid_key('subject', subject) from unnest(subjects) subject;
  return subjects;
end
$$;

create function weir_private.find_page(lifecycle text, subjects text[])
returns weir_private.subject[] language sql
return array(
  select weir_private.lock_subject(lifecycle, page.subject, locks => false)
  from unnest(weir_private.valid_page(lifecycle, subjects)) with ordinality as page (subject, place)
  order by page.place
);

set local citus.enable_ddl_propagation = on;

create type weir.page_option as (
  subject text,
  transition text,
  to_state text,
  ok boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.page_option is 'A weir.transition_option, with its subject as it was given.';

set local citus.enable_ddl_propagation = off;

create function weir_private.page_options(
  subjects text[], page weir_private.subject[], request weir_private.request
) returns setof weir.page_option
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.check_audit(request.actor, null);
  return query
  select given.subject, o.transition, o.to_state, o.ok, o.denials, o.retry_at
  from (select unnest(subjects), unnest(page), generate_series(1, cardinality(page)))
         given (subject, seen, place),
       weir_private.list_options(given.seen, request) with ordinality o
  where (given.seen).state is not null
  order by given.place, o.ordinality;
end
$$;

create function weir.list_page_transitions(
  lifecycle text, subjects text[], actor text default null, system boolean default false
) returns setof weir.page_option language sql
return weir_private.page_options(
  subjects, weir_private.find_page(lifecycle, subjects),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, actor => actor,
    system => system is true));

comment on function weir.list_page_transitions is
'weir.list_transitions for up to 10,000 subjects, in the order given. A subject that is unknown or
hidden has no rows. Takes no lock.';

create function weir_caller.rollback_transition(
  lifecycle text, subject text, actor text, reason text, to_history_id bigint, system boolean,
  expected_version bigint, idempotency_key text, raising boolean
) returns weir_caller.answer language sql
return weir_private.carry_out(weir_private.decide_rollback(
  weir_private.lock_subject(lifecycle, subject, locks => true),
  weir_private.new_request(
    caller => current_user, writes => true, raising => raising, is_rollback => true,
    actor => actor, reason => reason, to_history_id => to_history_id, system => system is true,
    expected_version => expected_version, idempotency_key => idempotency_key)));

create function weir.rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_caller.rollback_transition(
    lifecycle, subject, actor, reason, to_history_id, system, expected_version, idempotency_key,
    raising => true)).result;
end
$$;

comment on function weir.rollback_transition is
'Undoes the last transition that still stands, or all after a history row, or raises WR003. It
restores the entry time, tallies, stamps, snapshots and expiry, refunds charges, and runs
compensations.';

create function weir.try_rollback_transition(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
declare
  v_answer weir_caller.answer := weir_caller.rollback_transition(
    lifecycle, subject, actor, reason, to_history_id, system, expected_version, idempotency_key,
    raising => false);
  v_refusal pg_catalog.text;
begin
  if v_answer.needs_savepoint then
    begin
      v_answer.result := weir.rollback_transition(
        lifecycle, subject, actor, reason, to_history_id, system, expected_version,
        idempotency_key);
    exception when sqlstate 'WR003' then
      get stacked diagnostics v_refusal = pg_exception_detail;
      v_answer.result :=
        pg_catalog.jsonb_populate_record(v_answer.result, v_refusal::pg_catalog.jsonb);
    end;
  end if;
  return next v_answer.result;
end
$$;

comment on function weir.try_rollback_transition is
'Like weir.rollback_transition, but returns a refusal as a row with `ok` false.';

create or replace function weir.check_rollback(
  lifecycle text, subject text, actor text default null, reason text default null,
  to_history_id bigint default null, system boolean default false,
  expected_version bigint default null, idempotency_key text default null
) returns weir.transition_result language sql
return (weir_private.decide_rollback(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, is_rollback => true, actor => actor,
    reason => reason, to_history_id => to_history_id, system => system is true,
    expected_version => expected_version, idempotency_key => idempotency_key))).answer.result;

create function weir_private.set_freeze(
  subject weir_private.subject, until timestamptz, actor text, reason text
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
  v_now timestamptz := weir_private.now();
  v_was_frozen boolean := coalesce(v_now < v_record.frozen_until, false);
begin
  if until is null and not v_was_frozen then
    return false;
  elsif until <> 'infinity' then
    perform weir_private.valid_future('until', until, v_now);
  end if;

  v_record.frozen_until := until;
  v_record.frozen_reason := reason;
  perform weir_private.save_record(v_record);
  perform weir_private.wake_schedules(subject.lifecycle, subject.subject);
  perform weir_private.log_event(
    v_record, case when until is null then 'unfreeze' else 'freeze' end, v_now,
    actor => actor, reason => reason,
    payload => case when until < 'infinity' then
      jsonb_build_object('until', weir_private.utc_text(until)) end);
  return v_was_frozen;
end
$$;

create or replace function weir.freeze_subject(
  lifecycle text, subject text, until timestamptz default null, actor text default null,
  reason text default null
) returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(lifecycle, subject, locks => true), coalesce(until, 'infinity'),
  actor, reason);

create or replace function weir.unfreeze_subject(lifecycle text, subject text, actor text default null)
returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(lifecycle, subject, locks => true), null, actor, null);

create function weir_private.move_expiry(
  subject weir_private.subject, expires_at timestamptz, actor text, reason text
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
begin
  if (weir_private.find_state(subject.lifecycle, subject.state)).expires_via is null then
    perform weir_private.bad_argument(
      'state_never_expires',
      format('state %s has no expires_via', weir_private.quoted(subject.state)));
  end if;
  v_record.expires_at := case
    when expires_at is null then 'infinity'
    else weir_private.valid_instant('expires_at', expires_at)
  end;
  v_record.expiry_is_set := true;
  perform weir_private.save_record(v_record), weir_private.schedule_expiry(v_record);
  perform weir_private.log_event(
    v_record, 'expiry_moved', weir_private.now(), actor => actor, reason => reason,
    payload => jsonb_build_object('expires_at', weir_private.utc_text(expires_at)));
  return expires_at;
end
$$;

create or replace function weir.set_expiry(
  lifecycle text, subject text, expires_at timestamptz, actor text default null,
  reason text default null
) returns timestamptz language sql
return weir_private.move_expiry(
  weir_private.lock_subject(lifecycle, subject, locks => true), expires_at, actor, reason);

comment on function weir.set_expiry is
'Moves the expiry of the subject''s present stay, or with null removes it. The state''s grace and
warnings count from the new instant, and a ttl column no longer moves it.';

create function weir_private.postpone_expiry(
  subject weir_private.subject, duration interval, actor text, reason text
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_duration interval := weir_private.valid_duration('by', duration);
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
begin
  if isfinite(v_record.expires_at) is not true then
    perform weir_private.bad_argument('no_expiry', format(
      '%s %s has no expiry to extend in state %s; weir.set_expiry gives it one', subject.lifecycle,
      weir_private.quoted(subject.subject), weir_private.quoted(subject.state)));
  end if;
  return weir_private.move_expiry(
    subject, weir_private.add_utc(v_record.expires_at, v_duration), actor, reason);
end
$$;

create function weir.extend_expiry(
  lifecycle text, subject text, by interval, actor text default null, reason text default null
) returns timestamptz language sql
return weir_private.postpone_expiry(
  weir_private.lock_subject(lifecycle, subject, locks => true), by, actor, reason);

comment on function weir.extend_expiry is
'Moves the expiry of the subject''s present stay later, counting from that expiry, as
weir.set_expiry would. Returns the new one. Raises `no_expiry` if the stay has none.';

create function weir_private.add_schedule(
  subject weir_private.subject, transition text, run_at timestamptz, actor text, reason text
) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
  v_run_at timestamptz := weir_private.valid_instant('run_at', run_at);
  v_rule weir_private.transitions :=
    weir_private.declared_transition(subject.lifecycle, transition);
  v_ends_with_stay boolean := subject.state = any (v_rule.from_states);
  v_id bigint;
begin
  if v_rule.run_by = 'user' then
    perform weir_private.bad_argument('system_not_allowed', format(
      '%s is for users only, and a schedule runs as system', weir_private.quoted(transition)));
  end if;

  if v_ends_with_stay then
    v_record.has_stay_schedules := true;
    perform weir_private.save_record(v_record);
  end if;
  insert into weir_private.schedules (
    lifecycle, subject, kind, transition, run_at, due_at, actor, reason, ends_with_stay)
  values (
    subject.lifecycle, subject.subject, 'transition', transition, v_run_at, v_run_at, actor,
    reason, v_ends_with_stay)
  returning schedule_id into v_id;
  return v_id;
end
$$;

create or replace function weir.schedule_transition(
  lifecycle text, subject text, transition text, run_at timestamptz, actor text default null,
  reason text default null
) returns bigint language sql
return weir_private.add_schedule(
  weir_private.lock_subject(lifecycle, subject, locks => true), transition, run_at, actor, reason);

comment on function weir.schedule_transition is
'Has the sweep apply a transition later, as system. Returns the schedule''s id. If the transition
starts from the subject''s present state, the schedule ends when the subject leaves that state.';

create function weir_private.end_stay_schedules(record weir_private.records, history_id bigint)
returns void language plpgsql as $$
begin
  delete from weir_private.schedules s
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay
    and s.status = 'failed';
  update weir_private.schedules s set ended_by = history_id, status = 'pending', due_at = s.run_at
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay
    and s.ended_by is null;
  update weir_private.records r set has_stay_schedules = false
  where r.lifecycle = record.lifecycle and r.subject = record.subject;
end
$$;

create function weir_private.restore_stay_schedules(
  record weir_private.records, undone weir_private.history[]
) returns void language plpgsql as $$
declare
  v_left_by bigint :=
    (select min(m.history_id) from unnest(undone) m where m.from_state <> m.to_state);
begin
  delete from weir_private.schedules s
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay
    and (s.ended_by is null or s.ended_by > v_left_by);
  update weir_private.schedules s set ended_by = null
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ended_by = v_left_by;
  if found then
    update weir_private.records r set has_stay_schedules = true
    where r.lifecycle = record.lifecycle and r.subject = record.subject;
  end if;
end
$$;

create function weir_private.remove_schedule(subject weir_private.subject, schedule_id bigint)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint := weir_private.valid_number('schedule_id', schedule_id, 1);
  v_was_live boolean;
begin
  perform weir_private.require_subject(subject);
  delete from weir_private.schedules s
  where s.schedule_id = v_id and s.lifecycle = ($1).lifecycle and s.subject = ($1).subject
    and s.kind = 'transition'
  returning s.ended_by is null into v_was_live;
  return coalesce(v_was_live, false);
end
$$;

create or replace function weir.cancel_schedule(lifecycle text, subject text, schedule_id bigint)
returns boolean language sql
return weir_private.remove_schedule(
  weir_private.lock_subject(lifecycle, subject, locks => true), schedule_id);

create function weir_private.revive_schedule(
  subject weir_private.subject, schedule_id bigint, actor text, reason text
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_id bigint := weir_private.valid_number('schedule_id', schedule_id, 1);
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
  v_now timestamptz := weir_private.now();
  v_transition text;
begin
  update weir_private.schedules s
  set status = 'pending', attempts = 0, due_at = v_now, last_error = null
  where s.schedule_id = v_id and s.lifecycle = v_record.lifecycle and s.subject = v_record.subject
    and s.status = 'failed'
  returning s.transition into v_transition;
  if not found then
    return false;
  end if;
  perform weir_private.log_event(
    v_record, 'schedule_retried', v_now, v_transition, actor, reason,
    jsonb_build_object('schedule_id', v_id));
  return true;
end
$$;

create function weir.retry_schedule(
  lifecycle text, subject text, schedule_id bigint, actor text default null,
  reason text default null
) returns boolean language sql
return weir_private.revive_schedule(
  weir_private.lock_subject(lifecycle, subject, locks => true), schedule_id, actor, reason);

comment on function weir.retry_schedule is
'Gives a failed schedule, which may be an expiry, all its attempts again, and makes it due now.
Returns false if the subject has no such failed schedule.';

set local citus.enable_ddl_propagation = on;

create type weir_private.schedule_run as (
  worked boolean,
  schedule weir_private.schedules,  -- null if another sweeper ran it first
  transition text,                  -- null unless there is one to attempt
  error text,
  error_state text,
  error_detail text,
  denials jsonb
);

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.fire_warning(
  schedule weir_private.schedules, record weir_private.records, state weir_private.states
) returns void language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  with due as (
    delete from weir_private.schedules s
    where s.lifecycle = record.lifecycle and s.subject = record.subject and s.kind = 'warning'
      and s.run_at <= greatest(v_now, schedule.run_at)
    returning s.run_at
  )
  select greatest(record.warned_until, max(due.run_at)) into record.warned_until from due;
  if record.expires_at <= v_now then
    return;
  end if;
  perform weir_private.save_record(record);
  perform weir_private.enqueue_for(
    record.lifecycle, record.subject, state.enqueues_on_warning, state.expires_via,
    weir_private.log_event(
      record, 'warning', v_now, state.expires_via,
      payload => jsonb_build_object('expires_at', weir_private.utc_text(record.expires_at))));
end
$$;

create function weir_private.open_schedule(
  schedule weir_private.schedules, facts weir_private.facts
) returns text language plpgsql as $$
declare
  v_record weir_private.records;
  v_state weir_private.states;
begin
  if facts.state is null then
    perform weir_private.end_record(schedule.lifecycle, schedule.subject);
    return null;
  end if;
  v_record := weir_private.read_record(schedule.lifecycle, schedule.subject, facts.state);
  v_state := weir_private.find_state(schedule.lifecycle, v_record.state);

  if v_record.first_history_id is null then
    perform weir_private.adopt(v_record);  -- it changed state while detached
  elsif schedule.ended_by is not null then
    delete from weir_private.schedules s where s.schedule_id = schedule.schedule_id;
  elsif facts.is_deleted then
    update weir_private.schedules s set status = 'waiting', due_at = 'infinity'
    where s.schedule_id = schedule.schedule_id;
  elsif schedule.kind <> 'transition' and v_state.expires_via is null then
    v_record.expires_at := null;  -- a new definition took the expiry away
    perform weir_private.save_record(v_record), weir_private.schedule_expiry(v_record);
  elsif schedule.kind <> 'transition' and v_state.ttl is null
    and weir_private.follow_ttl_column(v_record) then
    null;  -- the column was edited while no trigger watched it, and the schedules are new
  elsif schedule.kind = 'warning' then
    perform weir_private.fire_warning(schedule, v_record, v_state);
  else
    update weir_private.schedules s set status = 'running'
    where s.schedule_id = schedule.schedule_id;
    return case schedule.kind when 'expiry' then v_state.expires_via else schedule.transition end;
  end if;
  return null;
end
$$;

create function weir_private.claim_from(lifecycle text, now timestamptz)
returns weir_private.schedule_run language plpgsql as $$
declare
  v_due weir_private.schedules;
  v_seen integer := 0;
  v_is_locked boolean;
  v_facts weir_private.facts;
  v_run weir_private.schedule_run;
begin
  for v_due in
    select * from weir_private.schedules s
    where s.lifecycle = claim_from.lifecycle and s.due_at <= now and s.due_at < 'infinity'
    order by s.due_at
  loop
    v_seen := v_seen + 1;
    v_is_locked := weir_private.try_lock_subject(lifecycle, v_due.subject);
    v_facts := weir_private.read_facts(lifecycle, v_due.subject);
    continue when not v_is_locked and v_facts.state is not null;  -- someone else holds the row

    v_run.worked := true;
    select * into v_due from weir_private.schedules s
    where s.schedule_id = v_due.schedule_id and s.due_at <= now for update;
    exit when not found;  -- another sweeper has just run it
    v_run.schedule := v_due;
    begin
      v_run.transition := weir_private.open_schedule(v_due, v_facts);
    exception
      when transaction_rollback then
        raise;
      when others or assert_failure then
        get stacked diagnostics v_run.error = message_text, v_run.error_state = returned_sqlstate,
          v_run.error_detail = pg_exception_detail;
        v_run.transition := v_due.transition;
    end;
    exit;
  end loop;
  if v_run.worked is null and v_seen >= 100 then
    perform weir_private.note_fault(
      lifecycle, 'other transactions have locked all its rows that are due', rests => true);
  end if;
  return v_run;
end
$$;

create function weir_private.claim_schedule(caller name) returns weir_private.schedule_run
language plpgsql security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_lifecycle weir_private.lifecycles;
  v_run weir_private.schedule_run;
begin
  for v_lifecycle in
    select l.* from weir_private.lifecycles l
    join weir_private.sweep_progress p on p.lifecycle = l.lifecycle
    cross join lateral (
      select s.due_at from weir_private.schedules s
      where s.lifecycle = l.lifecycle and s.due_at <= v_now and s.due_at < 'infinity'
      order by s.due_at limit 1
    ) oldest
    where l.attached and (p.rests_until > v_now) is not true
    order by oldest.due_at
  loop
    begin
      if has_any_column_privilege(caller, v_lifecycle.table_sql::regclass, 'update')
        and weir_private.try_lock_table(v_lifecycle) then
        v_run := weir_private.claim_from(v_lifecycle.lifecycle, v_now);
      end if;
    exception
      when transaction_rollback then
        raise;
      when others then
        perform weir_private.note_fault(v_lifecycle.lifecycle, sqlerrm, rests => true);
    end;
    exit when v_run.worked;
  end loop;
  return v_run;
end
$$;

create function weir_private.attempt_schedule(run weir_private.schedule_run)
returns weir_private.schedule_run language plpgsql set lock_timeout = '1s' as $$
begin
  if run.transition is not null and run.error is null then
    begin
      select r.denials into run.denials from weir.try_apply_transition(
        (run.schedule).lifecycle, (run.schedule).subject, run.transition, (run.schedule).actor,
        (run.schedule).reason, system => true) r;
      set constraints all immediate;
    exception when others or assert_failure then
      get stacked diagnostics run.error = message_text, run.error_state = returned_sqlstate,
        run.error_detail = pg_exception_detail;
    end;
  end if;
  return run;
end
$$;

create function weir_private.put_off_schedule(schedule weir_private.schedules, fault text)
returns void language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.note_fault(schedule.lifecycle, fault, rests => true);
  update weir_private.schedules s
  set status = 'pending', due_at = v_now + due.place * interval '1 microsecond'
  from (
    select d.schedule_id, row_number() over (order by d.due_at, d.schedule_id) as place
    from weir_private.schedules d
    where d.lifecycle = schedule.lifecycle and d.subject = schedule.subject
      and (d.due_at <= v_now or d.schedule_id = schedule.schedule_id)
  ) due
  where s.schedule_id = due.schedule_id;
end
$$;

create function weir_private.fail_schedule(run weir_private.schedule_run, error text) returns void
language plpgsql as $$
declare
  v_schedule weir_private.schedules := run.schedule;
  v_record weir_private.records;
begin
  update weir_private.schedules s
  set status = 'failed', due_at = null, attempts = s.attempts + 1, last_error = error
  where s.schedule_id = v_schedule.schedule_id;

  select * into v_record from weir_private.records r
  where r.lifecycle = v_schedule.lifecycle and r.subject = v_schedule.subject;
  perform weir_private.enqueue_for(
    v_record.lifecycle, v_record.subject,
    (weir_private.find_lifecycle(v_record.lifecycle)).enqueues_on_failure, run.transition,
    weir_private.log_event(
      v_record, 'schedule_failed', weir_private.now(), run.transition, v_schedule.actor, error));
end
$$;

create function weir_private.settle_schedule(run weir_private.schedule_run) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_schedule weir_private.schedules := run.schedule;
  v_codes text[];
  v_error text;
begin
  if run.worked is not true then
    return false;
  elsif weir_private.is_table_fault(run.error_state, run.error_detail) then
    perform weir_private.put_off_schedule(v_schedule, run.error);
    return true;
  end if;
  perform weir_private.note_fault(v_schedule.lifecycle, null);
  if run.transition is null then
    return true;
  end if;
  select array_agg(d ->> 'code'), left(coalesce(run.error, string_agg(
           format('%s: %s', d ->> 'code', d ->> 'message'), '; ')), 1000)
  into v_codes, v_error from jsonb_array_elements(run.denials) d;

  if v_error is null then
    delete from weir_private.schedules s where s.schedule_id = v_schedule.schedule_id;
  elsif run.denials @? '$[*] ? (@.code == "frozen" && !exists(@.guard))' then
    update weir_private.schedules s set status = 'waiting', due_at = r.frozen_until
    from weir_private.records r
    where s.schedule_id = v_schedule.schedule_id
      and (r.lifecycle, r.subject) = (s.lifecycle, s.subject);
  elsif v_schedule.attempts + 1 >= 5 or v_codes && array[
    'unknown_transition', 'terminal_state', 'not_from_current_state', 'sealed',
    'system_not_allowed', 'deadline_passed', 'max_occurrences_reached'
  ] then
    perform weir_private.fail_schedule(run, v_error);
  else
    update weir_private.schedules s
    set status = 'pending', attempts = s.attempts + 1, last_error = v_error,
        due_at = coalesce(weir_private.lifted_at(run.denials),
                          weir_private.now() + interval '1 minute' * 2 ^ s.attempts)
    where s.schedule_id = v_schedule.schedule_id;
  end if;
  return true;
end
$$;

create or replace function weir.prune_history(older_than interval, batch_size integer default 10000)
returns bigint language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 10000), 1, 1000000);
  v_before timestamptz := weir_private.add_utc(weir_private.now(), -case
    when older_than = '0' then older_than else weir_private.valid_duration('older_than', older_than)
  end);
  v_ids bigint[];
begin
  insert into weir_private.pruning (in_transaction) values (pg_current_xact_id());
  with pruned as (
    delete from weir_private.history where ctid = any (array(
      select ctid from weir_private.history where created_at < v_before
      order by created_at limit v_size))
    returning history_id
  )
  select array(select history_id from pruned) into v_ids;
  delete from weir_private.column_images where history_id = any (v_ids);
  delete from weir_private.pruning where in_transaction = pg_current_xact_id();
  return cardinality(v_ids);
end
$$;

comment on function weir.prune_history is
'Deletes one batch of the oldest history, and returns how many rows went. Tallies, cooldowns and
idempotency keys stay. A transition whose row is gone can no longer be rolled back.';

create function weir_private.can_see(
  lifecycle text, subject text, is_installer boolean, readable text[]
) returns boolean language sql
return case
  when is_installer then true
  when lifecycle = any (readable) then
    (weir_private.lock_subject(lifecycle, subject, locks => false)).state is not null
  else false
end;

set local citus.enable_ddl_propagation = on;

create or replace view weir_private.visible_records with (security_barrier) as
select r.lifecycle, r.subject, r.state, r.first_history_id, r.frozen_until, r.frozen_reason
from weir_private.records as r
where weir_private.can_see(
  r.lifecycle, r.subject, (select v.is_installer from weir_private.viewer as v),
  (select v.lifecycles from weir_private.viewer as v)
);

comment on view weir.lifecycle_history is
'`kind` is creation, import, transition, expiry, rollback, override, direct_write, freeze, unfreeze,
expiry_moved, warning, schedule_failed or schedule_retried. A role sees the history of the rows that
it can see, since they were inserted. The installing role sees all, that of deleted rows too.';

set local citus.enable_ddl_propagation = off;

create function weir_private.history_of(
  subject weir_private.subject, before bigint, max_rows integer
) returns setof weir.lifecycle_history
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  perform weir_private.require_subject(subject);
  return query
  select
    h.history_id, h.lifecycle, h.subject, h.kind, h.transition, h.from_state, h.to_state, h.actor,
    h.reason, h.payload, h.system, h.version, h.created_at, h.charged_owner, h.charge_entry_id
  from weir_private.history h
  where h.lifecycle = ($1).lifecycle and h.subject = ($1).subject
    and h.history_id < coalesce(before, 9223372036854775807)
    and h.history_id >= (select r.first_history_id from weir_private.records r
                         where r.lifecycle = ($1).lifecycle and r.subject = ($1).subject)
  order by h.history_id desc
  limit weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
end
$$;

create or replace function weir.subject_history(
  lifecycle text, subject text, before_history_id bigint default null, max_rows integer default 100
) returns setof weir.lifecycle_history language sql
return weir_private.history_of(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  before_history_id, max_rows);

create function weir_private.status_of(subject weir_private.subject) returns weir.subject_status
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_record weir_private.records;
  v_status weir.subject_status;
begin
  perform weir_private.require_subject(subject);
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  v_status.state := v_record.state;
  v_status.entered_at := v_record.entered_at;
  v_status.version := v_record.version;
  v_status.expires_at := nullif(v_record.expires_at, 'infinity');
  v_status.frozen := coalesce(weir_private.now() < v_record.frozen_until, false);
  if v_status.frozen then
    v_status.frozen_until := nullif(v_record.frozen_until, 'infinity');
    v_status.frozen_reason := v_record.frozen_reason;
  end if;
  return v_status;
end
$$;

create or replace function weir.subject_status(lifecycle text, subject text) returns weir.subject_status
language sql
return weir_private.status_of(
  weir_private.lock_subject(lifecycle, subject, locks => false));

set local citus.enable_ddl_propagation = on;

create type weir.page_status as (
  subject text,
  state text,
  entered_at timestamptz,
  version bigint,
  frozen boolean,
  frozen_until timestamptz,
  frozen_reason text,
  expires_at timestamptz
);

comment on type weir.page_status is 'A weir.subject_status, with its subject as it was given.';

set local citus.enable_ddl_propagation = off;

create function weir_private.page_statuses(subjects text[], page weir_private.subject[])
returns setof weir.page_status
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select given.subject, s.state, s.entered_at, s.version, s.frozen, s.frozen_until, s.frozen_reason,
         s.expires_at
  from (select unnest(subjects), unnest(page), generate_series(1, cardinality(page)))
         given (subject, seen, place),
       weir_private.status_of(given.seen) s
  where (given.seen).state is not null
  order by given.place
$$;

create function weir.list_page_statuses(lifecycle text, subjects text[])
returns setof weir.page_status language sql
return weir_private.page_statuses(subjects, weir_private.find_page(lifecycle, subjects));

comment on function weir.list_page_statuses is
'weir.subject_status for up to 10,000 subjects, in the order given. A subject that is unknown or
hidden has no row. Takes no lock.';

create function weir_private.can_see_first(
  lifecycle text, subject text, is_installer boolean, readable text[]
) returns boolean language sql cost 1e-45
return (select weir_private.can_see(lifecycle, subject, is_installer, readable));

create function weir_private.cost_of_seeing(subject text) returns boolean
language plpgsql cost 1000 as $$
begin
  return subject is not null;
end
$$;

create function weir_private.record_at(record weir_private.records, at timestamptz)
returns setof weir_private.records language plpgsql rows 1 as $$
begin
  if record.frozen_until operator(pg_catalog.<=) at then
    record.frozen_until := null;
  end if;
  return next record;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir.subjects as
select
  r.lifecycle, r.subject, s.state, s.entered_at, s.version,
  s.frozen_until is not null as frozen, nullif(s.frozen_until, 'infinity') as frozen_until,
  nullif(s.expires_at, 'infinity') as expires_at
from weir_private.records as r
cross join weir_private.record_at(r, (select weir_private.now())) as s
where weir_private.can_see_first(
  r.lifecycle, r.subject, (select v.is_installer from weir_private.viewer as v),
  (select v.lifecycles from weir_private.viewer as v)
) and weir_private.cost_of_seeing(r.subject);

comment on view weir.subjects is
'Where each subject stands, of those that the role can see. A join on `lifecycle` and
`subject` goes by index. A row from before its lifecycle appears once the sweep has adopted it.';

create or replace view weir.schedules with (security_barrier) as
select
  s.schedule_id, s.lifecycle, s.subject, s.kind, s.transition, s.run_at, s.status, s.attempts,
  nullif(s.due_at, 'infinity') as next_attempt_at, s.last_error, s.actor, s.reason
from weir_private.schedules as s
where s.ended_by is null and (
  select true from weir_private.visible_records as r
  where r.lifecycle = s.lifecycle and r.subject = s.subject
);

set local citus.enable_ddl_propagation = off;

create function weir_private.scope_checks(lifecycle weir_private.lifecycles) returns text
language sql stable as $checks$
  select string_agg(format($$
      elsif %s and (%s) then
        perform weir_private.enforce_quota(%L, %s, %L, place, array[v_subject])
        from unnest(array[%s]) place where place is not null;$$,
    weir_private.is_counted(lifecycle, state, 'new'), any_changed, lifecycle.lifecycle,
    lifecycle.revision, state, places), '' order by state)
  from (
    select (q.quota).state, string_agg(changed, ' or '),
           string_agg(format('case when %s then %s end', changed, q.place), ', ' order by q.place)
    from weir_private.quotas_of(lifecycle.lifecycle) q, lateral (
      select string_agg(weir_private.has_changed(lifecycle, name), ' or ')
      from unnest((q.quota).scope) name
    ) scope (changed)
    where changed is not null group by 1
  ) states (state, any_changed, places)
$checks$;

create function weir_private.initial_state_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $initial$
  select format($$
    select %1$s into v_stored from %2$s t where %3$s%4$s;
    if not found then
      new.%5$s := %6$L;%7$s
    end if;$$,
    't.' || weir_private.name_sql(c.name) || ' as state', lifecycle.table_sql,
    weir_private.key_is(lifecycle, 'new.' || weir_private.name_sql(lifecycle.key_column)),
    case when not c.is_nullable then ' for no key update' end,
    weir_private.name_sql(c.name), lifecycle.initial,
    case when not c.is_nullable then
      format(E'\n    else\n      new.%s := v_stored.state;', weir_private.name_sql(c.name)) end)
  from weir_private.find_column(to_regclass(lifecycle.table_sql), lifecycle.state_column) c
$initial$;

create function weir_private.schedule_checks(lifecycle weir_private.lifecycles) returns text
language sql stable
return concat(
  E'\n    if ' || weir_private.is_deleted(lifecycle, 'old') || ' and not '
    || weir_private.is_deleted(lifecycle, 'new') || format($$ then
      perform weir_private.wake_schedules(%L, v_subject);
    end if;$$, (lifecycle).lifecycle),
  E'\n    if ' || weir_private.ttl_edited_sql(lifecycle) || format($$ then
      perform weir_private.on_ttl_edit(%L, v_subject, %s collate "C");
    end if;$$, (lifecycle).lifecycle, weir_private.state_sql(lifecycle, 'new')));

create function weir_private.row_fit_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $$
  select weir_private.fit_sql(lifecycle) from pg_class
  where oid = to_regclass(lifecycle.table_sql) and relkind = 'p'
$$;

create or replace function weir_private.record_trigger_body(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$#variable_conflict use_variable
declare
  v_subject text collate "C";
  v_stored record;
begin%12$s
  if tg_name = %13$L then
    new.%14$s := old.%14$s;
  elsif tg_op = 'UPDATE' then
    v_subject := %3$s;
    if v_subject is distinct from %4$s then
      perform weir_private.reject_write(%1$L, v_subject, 'the key cannot be changed');
    elsif %5$s collate "C" <> %6$s then
      perform from weir_private.records r
      where r.lifecycle = %1$L and r.subject = v_subject and r.moved_in = pg_current_xact_id()
        and r.permit = old.ctid and r.state = %6$s collate "C";
      if not found and not weir_private.had_permit(%1$L, v_subject, old.ctid, %6$s collate "C") then
        perform weir_private.on_direct_write(%1$L, %2$s, v_subject, %5$s collate "C", %6$s);%7$s
      end if;
    end if;%8$s
  elsif tg_op = 'DELETE' then
    perform from %10$s t where %11$s;
    perform weir_private.on_delete(%1$L, %3$s, %5$s collate "C", is_replaced => found);
  elsif tg_op = 'TRUNCATE' then
    perform weir_private.on_truncate(%1$L);
  elsif tg_when = 'BEFORE' then%9$s
  else
    perform weir_private.on_insert(%1$L, %2$s, %4$s, %6$s collate "C");
  end if;
  return new;
end$$,
  (lifecycle).lifecycle, (lifecycle).revision,
  weir_private.subject_sql(lifecycle, 'old'), weir_private.subject_sql(lifecycle, 'new'),
  weir_private.state_sql(lifecycle, 'old'), weir_private.state_sql(lifecycle, 'new'),
  weir_private.scope_checks(lifecycle),
  weir_private.schedule_checks(lifecycle),
  weir_private.initial_state_sql(lifecycle), (lifecycle).table_sql,
  weir_private.key_is(lifecycle, 'old.' || weir_private.name_sql((lifecycle).key_column)),
  weir_private.row_fit_sql(lifecycle), weir_private.trigger_name(lifecycle, 'keep'),
  weir_private.name_sql((lifecycle).state_column));

create or replace function weir_private.entrants_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, new_rows text, old_rows text
) returns text language sql stable
return format(
  case when old_rows is null then 'select %1$s from %4$s t where %3$s' else $$
      select entered.subject from (
        select %1$s as subject%2$s from %4$s t where %3$s
        except select %1$s%2$s from %5$s t where %3$s
      ) entered
      except
      select moved.subject from (
        select %1$s as subject from %4$s t where %6$s except select %1$s from %5$s t where %6$s
      ) moved%7$s$$ end,
  weir_private.subject_sql(lifecycle),
  (select string_agg(format(', t.%s as scope', weir_private.name_sql(s.name)), '')
   from unnest((quota).scope) as s (name)),  -- noqa: RF03
  weir_private.is_counted(lifecycle, (quota).state), new_rows, old_rows,
  weir_private.state_is(lifecycle, (quota).state),
  case when (lifecycle).logs_direct_writes then
    format(' where weir_private.entered_by_pipeline(%L, moved.subject)', (lifecycle).lifecycle)
  end);

create or replace function weir_private.quota_statement(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer, new_rows text,
  old_rows text
) returns text language sql stable
return format($$
    perform from %2$s t where %1$s%3$s limit 1;
    if found then
      perform weir_private.enforce_quota(%4$L, %5$s, %6$L, %7$s, array(%8$s));
    end if;$$,
  weir_private.state_is(lifecycle, (quota).state), new_rows,
  case when old_rows is not null and not (lifecycle).logs_direct_writes then format(
    ' and exists (select from %s t where %s)',
    old_rows, weir_private.state_is(lifecycle, (quota).state)) end,
  (lifecycle).lifecycle, (lifecycle).revision, (quota).state, place,
  weir_private.entrants_sql(lifecycle, quota, new_rows, old_rows));

create or replace function weir_private.quota_statements(
  lifecycle weir_private.lifecycles, new_rows text, old_rows text
) returns text language sql stable as $$
  select string_agg(
    weir_private.quota_statement(lifecycle, q.quota, q.place, new_rows, old_rows), ''
    order by (q.quota).state, q.place)
  from weir_private.quotas_of(lifecycle.lifecycle) q
  where (q.quota).holds_plain_writes or (old_rows is not null and (q.quota).scope is not null)
$$;

create or replace function weir_private.quota_trigger_body(lifecycle weir_private.lifecycles, role text)
returns text language sql stable
return format($$#variable_conflict use_variable
begin%s
  return null;
end$$, case role
  when 'quota_insert' then weir_private.quota_statements(lifecycle, 'new_rows', null)
  when 'quota_update' then weir_private.quota_statements(lifecycle, 'new_rows', 'old_rows')
  else weir_private.row_fit_sql(lifecycle) || format($$
  if weir_private.has_statement_triggers(tg_relid, %L) then
    null;
  elsif tg_op = 'INSERT' then%s
  else%s
  end if;$$,
    weir_private.trigger_name(lifecycle, 'quota_update'),
    weir_private.quota_statements(lifecycle, '(select new.*)', null),
    weir_private.quota_statements(lifecycle, '(select new.*)', '(select old.*)'))
end);

create or replace function weir_private.trigger_kinds(lifecycle weir_private.lifecycles)
returns table (name text, events text, rest text, runs text) language sql stable as $$
  select t.name, t.events, t.rest,
         case when t.name in (select weir_private.trigger_roles()) then t.name else 'record' end
  from (
    select c.relkind = 'p', weir_private.quota_statements(lifecycle, '', null) is not null,
           weir_private.quota_statements(lifecycle, '', '') is not null,
           format(case lifecycle.key_kind
                    when 'text' then 'old.%1$I::text collate "C" is distinct from new.%1$I::text'
                    else 'old.%1$I is distinct from new.%1$I' end, lifecycle.key_column)
    from pg_class c where c.oid = to_regclass(lifecycle.table_sql)
  ) root (is_partitioned, limits_inserts, limits_updates, key_changed),
  lateral (values
    -- This one names no column, so no ALTER can drop it or leave it watching the wrong one.
    (true, 'fit', 'before insert or update or delete or truncate', 'for each statement'),
    (true, 'initial', 'before insert',
     format('for each row when (new.%I is null)', lifecycle.state_column)),
    (true, 'keep', 'before update',
     format('for each row when (new.%1$I is null and old.%1$I is not null)',
            lifecycle.state_column)),
    (true, 'born', 'after insert or delete', 'for each row'),
    (true, 'guard', 'after update',
     format('for each row when (old.%1$I is distinct from new.%1$I or %2$s%3$s)',
            lifecycle.state_column, key_changed,
            concat(' or ' || weir_private.is_deleted(lifecycle, 'old'),
                   ' or ' || weir_private.ttl_edited_sql(lifecycle)))),
    (true, 'truncate', 'after truncate', 'for each statement'),
    -- A row that changes partition fires no AFTER UPDATE trigger.
    (is_partitioned, 'key', 'before update', format('for each row when (%s)', key_changed)),
    (limits_updates and is_partitioned, 'quota_row', 'after insert or update', 'for each row'),
    (limits_inserts, 'quota_insert', 'after insert',
     'referencing new table new_rows for each statement'),
    (limits_updates, 'quota_update', 'after update',
     'referencing old table old_rows new table new_rows for each statement')
  ) t (is_wanted, name, events, rest)
  where t.is_wanted
$$;

create function weir_private.descendants(relation oid) returns setof regclass
language sql stable as $$
  with recursive tree (relation) as (
    select inhrelid from pg_inherits where inhparent = descendants.relation
    union
    select inhrelid from tree join pg_inherits on inhparent = tree.relation
  )
  select relation::regclass from tree
$$;

create or replace function weir_private.wanted_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, events text, rest text, runs text)
language sql stable as $$
  select relation, weir_private.trigger_name(lifecycle, t.name), t.events, t.rest,
         weir_private.generated_name(lifecycle, t.runs)
  from to_regclass(lifecycle.table_sql) root, weir_private.trigger_kinds(lifecycle) t,
       lateral (select root union select weir_private.descendants(root)) tables (relation)
  where relation = root or t.name = 'fit'
     or (t.rest like '%for each statement' and (select relispartition from pg_class
                                                where oid = relation))
$$;

create function weir_private.generate_trigger_functions(lifecycle weir_private.lifecycles)
returns void language plpgsql as $$
declare
  v_roles text[] := array(select distinct runs from weir_private.trigger_kinds(lifecycle));
begin
  perform weir_private.drop_functions(
    lifecycle, keeping => v_roles || '{read,evaluate,definition}'::text[]);
  perform weir_private.generate_function(
    weir_private.generated_name(lifecycle, role), '',
    'returns trigger security definer' || case role
      when 'fit' then ''
      when 'record' then ' set search_path = pg_catalog, pg_temp set enable_seqscan = off'
        ' set plan_cache_mode = force_generic_plan set enable_bitmapscan = off set jit = off'
      else ' set search_path = pg_catalog, pg_temp'
    end,
    case role
      when 'record' then weir_private.record_trigger_body(lifecycle)
      when 'fit' then format(E'begin%s\n  return null;\nend', weir_private.fit_sql(lifecycle))
      else weir_private.quota_trigger_body(lifecycle, role)
    end)
  from unnest(v_roles) role;
end
$$;

create function weir_private.generate_triggers(
  lifecycle weir_private.lifecycles, only_on regclass default null
) returns void language plpgsql as $$
declare
  v_trigger record;
begin
  for v_trigger in
    select * from weir_private.wanted_triggers(lifecycle) w
    where w.relation = coalesce(only_on, w.relation)
  loop
    execute format(
      'create or replace trigger %I %s on %s %s execute function weir_private.%I()',
      v_trigger.name, v_trigger.events, v_trigger.relation, v_trigger.rest, v_trigger.runs);
  end loop;
end
$$;

create or replace function weir_private.idle_triggers(lifecycle weir_private.lifecycles)
returns table (relation regclass, name text, is_missing boolean)
language sql stable as $$
  select w.relation, w.name, true from weir_private.wanted_triggers(lifecycle) w
  where not exists (select from pg_trigger t where t.tgrelid = w.relation and t.tgname = w.name)
  union all
  select t.tgrelid, t.tgname, false from pg_trigger t
  where starts_with(t.tgname, weir_private.trigger_name(lifecycle, ''))
    and t.tgenabled not in ('O', 'A')
$$;

create function weir_private.sweep_triggers() returns boolean
language plpgsql set lock_timeout = '50ms' as $$
declare
  v_bare record;
begin
  for v_bare in
    select l as lifecycle, relation
    from weir_private.lifecycles l, weir_private.descendants(to_regclass(l.table_sql)) relation
    where l.attached and has_table_privilege(relation, 'trigger') and not exists (
      select from pg_trigger
      where tgrelid = relation and tgname = weir_private.trigger_name(l, 'fit'))
  loop
    begin
      continue when weir_private.bound_table(v_bare.lifecycle)
        <> to_regclass((v_bare.lifecycle).table_sql);
      perform weir_private.generate_triggers(v_bare.lifecycle, only_on => v_bare.relation);
      perform weir_private.restart_sweep((v_bare.lifecycle).lifecycle)
      where pg_relation_size(v_bare.relation) > 0;
      return true;
    exception when lock_not_available or syntax_error_or_access_rule_violation then
      continue;
    end;
  end loop;
  return false;
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir_private.grammar (object, key, kind, is_required) as
values
  ('lifecycle', 'name', 'name', true),
  ('lifecycle', 'table', 'text', true),
  ('lifecycle', 'key', 'column', true),
  ('lifecycle', 'column', 'column', true),
  ('lifecycle', 'initial', 'state name', true),
  ('lifecycle', 'states', 'map of state', true),
  ('lifecycle', 'transitions', 'map of transition', true),
  ('lifecycle', 'soft_delete', 'column', false),
  ('lifecycle', 'entered_at', 'instant', false),
  ('lifecycle', 'direct_writes', 'one of refuse, log', false),
  ('lifecycle', 'insert_states', 'list of state name', false),
  ('lifecycle', 'enqueues_on_failure', 'list of name', false),

  ('state', 'terminal', 'boolean', false),
  ('state', 'quotas', 'list of quota', false),
  ('state', 'min_dwell', 'duration', false),
  ('state', 'sealed_after', 'duration', false),
  ('state', 'stamps', 'list of stamp', false),
  ('state', 'ttl', 'ttl', false),
  ('state', 'grace', 'duration', false),
  ('state', 'warn_before', 'list of duration', false),
  ('state', 'expires_via', 'transition name', false),
  ('state', 'enqueues_on_warning', 'list of name', false),
  ('state', 'on_enter', 'hook', false),
  ('state', 'on_exit', 'hook', false),
  ('state', 'renamed_from', 'name', false),

  ('quota', 'max', 'amount', true),
  ('quota', 'name', 'name', false),
  ('quota', 'scope', 'list of scope', false),
  ('quota', 'checked', 'one of always, on_entry', false),

  ('transition', 'from', 'sources', true),
  ('transition', 'to', 'state name', true),
  ('transition', 'run_by', 'one of user, system, any', false),
  ('transition', 'ignores', 'list of one of freeze, seal, min_dwell', false),
  ('transition', 'requires_actor', 'boolean', false),
  ('transition', 'requires_reason', 'boolean', false),
  ('transition', 'not_before', 'instant', false),
  ('transition', 'not_after', 'instant', false),
  ('transition', 'cooldown', 'duration', false),
  ('transition', 'max_occurrences', 'count', false),
  ('transition', 'guards', 'list of guard', false),
  ('transition', 'guarded_by_client', 'boolean', false),
  ('transition', 'rate_limits', 'list of rate limit', false),
  ('transition', 'costs', 'cost', false),
  ('transition', 'enqueues', 'list of name', false),
  ('transition', 'handler', 'hook', false),
  ('transition', 'compensation', 'hook', false),
  ('transition', 'snapshots', 'list of snapshot', false),
  ('transition', 'irreversible', 'boolean', false),
  ('transition', 'rollback_within', 'duration', false),
  ('transition', 'renamed_from', 'name', false),

  ('rate limit', 'max_hits', 'count', true),
  ('rate limit', 'per', 'duration', true),
  ('rate limit', 'scope', 'one of actor, subject, actor_and_subject', true),

  ('cost', 'amount', 'amount', true),
  ('cost', 'owner', 'owner', true),
  ('cost', 'bucket', 'name', false),
  ('cost', 'spender', 'spender', false);

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.shape_problems(
  draft weir_private.draft, path text, value jsonb, kind text
) returns setof weir_private.problem language plpgsql as $$
declare
  v_inner text := substring(kind from '^(?:list|map) of (.*)');
  v_is_object boolean := kind in (select g.object from weir_private.grammar g);
begin
  if kind = 'sources' then
    return query select * from weir_private.shape_problems(draft, path, value, 'list of state name')
    where value <> '"*"';
  elsif kind = 'spender' then
    return query select * from weir_private.shape_problems(draft, path, value, 'list of owner')
    union all
    select path, 'must have at most 8 keys' where value -> 8 is not null;
  elsif kind like 'list of %' and jsonb_typeof(value) <> 'array' then
    return query select path, 'must be a list';
  elsif (v_is_object or kind like 'map of %') and jsonb_typeof(value) <> 'object' then
    return query select coalesce(path, 'definition'), 'must be an object';
  elsif kind like 'list of %' then
    return query
    select p.* from weir_private.items(shape_problems.value) i,
      weir_private.shape_problems(draft, format('%s[%s]', path, i.index), i.value, v_inner) p;
  elsif kind like 'map of %' then
    return query
    select p.* from weir_private.members(shape_problems.value) m, lateral (
      select * from weir_private.shape_problems(
        draft, path || '.' || m.key, to_jsonb(m.key), 'name')
      union all
      select * from weir_private.shape_problems(draft, path || '.' || m.key, m.value, v_inner)) p;
  elsif v_is_object then
    return query select * from weir_private.object_problems(draft, path, value, kind);
  else
    return query select path, message from weir_private.leaf_problem(draft, value, kind) message
    where message is not null;
  end if;
end
$$;

create or replace function weir_private.time_problem(value text, kind text) returns text
language plpgsql as $$
begin
  -- PostgreSQL would take a bare number for seconds, and "tomorrow" for a fixed day.
  if kind = 'duration' and value ~ '[A-Za-z:]' then
    if weir_private.duration_problem(value) is not null then
      return weir_private.duration_problem(value);
    end if;
    perform weir_private.valid_duration('it', value::interval);
    return null;
  elsif kind = 'instant'
    and value ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]+ ?(Z|[+-][0-9:]+)$' then
    perform weir_private.valid_instant('it', value::timestamptz);
    return null;
  end if;
  raise data_exception;
exception when data_exception then
  return format(
    case kind when 'duration' then '%s is not a duration above zero, such as "90 days"'
              else '%s is not an instant with its zone, such as "2030-01-31T12:00:00Z"' end,
    weir_private.quoted(value));
end
$$;

create or replace function weir_private.column_problem(draft weir_private.draft, name text, kind text)
returns text language sql as $$
  select case
    when c.name is null then format('the table has no column %s', weir_private.quoted(wanted))
    when exists (select from pg_attribute
                 where attrelid = draft.relation and attnum = c.number and attgenerated = 'v') then
      format('column %s is virtual, so triggers cannot read it; make it STORED',
             weir_private.quoted(wanted))
    when kind = 'column' then null
    when wanted = draft.definition ->> 'column' then 'must not be the state column'
    when kind = 'scope' then case when not weir_private.is_hashable(c.type_sql) then
      format('a column of type %s cannot be a scope, since it has no hash to lock by', c.type) end
    when wanted = draft.definition ->> 'key' or not c.is_writable then
      format('column %s cannot be written', weir_private.quoted(wanted))
    when kind = 'stamp' and c.type not in ('timestamptz'::regtype, 'timestamp', 'date') then
      format('column %s is %s, not a timestamp', weir_private.quoted(wanted), c.type)
  end
  from (select column_problem.name) given (wanted)
  left join weir_private.find_column(draft.relation, wanted) c on true
  where draft.relation is not null
$$;

create or replace function weir_private.leaf_problem(draft weir_private.draft, value jsonb, kind text)
returns text language plpgsql as $$
declare
  v_text text := value #>> '{}';
  v_literal_kind text := (
    select s.literal_kind from weir_private.source_kinds s where s.kind = leaf_problem.kind);
begin
  if v_literal_kind is not null and jsonb_typeof(value) = 'object' then
    return weir_private.source_problem(draft, value, kind);
  end if;
  kind := coalesce(v_literal_kind, kind);

  return case
    when kind = 'boolean' then
      case when jsonb_typeof(value) <> 'boolean' then 'must be true or false' end
    when kind = 'count' then
      case when value::text !~ '^[0-9]{1,18}([.]0+)?$' then
        'must be a whole number, 0 or more' end
    when kind in ('duration', 'instant') then weir_private.time_problem(v_text, kind)
    when jsonb_typeof(value) <> 'string' then 'must be text'
    when kind = 'name' and length(v_text) not between 1 and 64 then 'must have 1 to 64 characters'
    when kind = 'key' and length(v_text) not between 1 and 250 then 'must have 1 to 250 characters'
    when kind like 'one of %' and v_text <> all (string_to_array(substr(kind, 8), ', ')) then
      'must be ' || kind
    when kind = 'state name' and draft.definition -> 'states' -> v_text is null then
      format('there is no state %s', weir_private.quoted(v_text))
    when kind = 'transition name' and draft.definition -> 'transitions' -> v_text is null then
      format('there is no transition %s', weir_private.quoted(v_text))
    when kind in ('column', 'scope', 'stamp', 'snapshot') then
      weir_private.column_problem(draft, v_text, kind)
    when kind = 'guard' then weir_private.function_problem(draft, v_text, true, '{boolean,text}')
    when kind = 'hook' then weir_private.function_problem(draft, v_text, true, null)
  end;
end
$$;

create or replace function weir_private.key_problem(draft weir_private.draft) returns text
language plpgsql as $$
declare
  v_key record;
  v_has_nulls boolean;
begin
  select * into v_key from weir_private.find_column(draft.relation, draft.definition ->> 'key');
  if not found then
    return null;
  elsif weir_private.key_kind(v_key.type, v_key.category) is null then
    return format('must be an integer, uuid or text column, not %s', v_key.type);
  elsif not weir_private.is_unique(draft.relation, v_key.number) then
    return 'is not unique: it needs a unique constraint of its own that is not deferrable';
  elsif v_key.is_nullable and weir_private.table_problem(draft) is null then
    execute format(
      'select exists (select from %s where %I is null)', draft.relation::regclass, v_key.name)
    into v_has_nulls;
  end if;
  return case when v_has_nulls then 'is null in some rows' end;
end
$$;

create function weir_private.succession_problems(draft weir_private.draft)
returns setof weir_private.problem language sql stable as $$
  select part, format(
    'is not the %s that the records belong to, %s; drop the lifecycle to start afresh, or detach '
    'it to keep them', part, old_name)
  from weir_private.lifecycles l, lateral (
    select 'table', l.table_sql
    where draft.relation <> all (array_remove(
      array[weir_private.bound_table(l), to_regclass(l.table_sql)]::oid[], null))
    union all
    select part, old_name
    from (values ('key', l.key_column), ('column', l.state_column)) columns (part, old_name)
    where draft.definition ->> part <> all (array_remove(
      weir_private.guarded_columns(l, draft.relation)
        || array[old_name, weir_private.present_column(l.lifecycle, old_name, draft.relation)],
      null))
  ) changed (part, old_name)
  where l.lifecycle = draft.definition ->> 'name' and l.attached and draft.relation is not null
$$;

create or replace function weir_private.table_problems(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select 'table', weir_private.table_problem(draft)
  union all
  select 'key', weir_private.key_problem(draft)
  union all
  select 'column', case
    when c.category <> 'E' and c.type not in ('text'::regtype, 'varchar') then
      format('must be text, varchar or an enum, not %s', c.type)
    when c.name = draft.definition ->> 'key' or not c.is_writable then 'cannot be written'
    else (select format('is governed by lifecycle %s already', weir_private.quoted(l.lifecycle))
          from weir_private.lifecycles l
          where l.attached and l.lifecycle <> draft.definition ->> 'name'
            and weir_private.bound_table(l) = draft.relation
            and c.name = case
              when weir_private.misfit(l) is null then l.state_column
              else weir_private.present_column(l.lifecycle, l.state_column, draft.relation) end
          limit 1)
  end
  from weir_private.find_column(draft.relation, draft.definition ->> 'column') c
  union all
  select 'states.' || s.key, case
    when length(s.key) > c.max_length then format('is longer than the column''s %s', c.max_length)
    when c.category = 'E'
      and s.key not in (select enumlabel from pg_enum where enumtypid = c.type) then
      format('is not a value of enum %s', c.type)
  end
  from weir_private.find_column(draft.relation, draft.definition ->> 'column') c,
       weir_private.members(draft.definition -> 'states') s
  union all
  select 'soft_delete', 'must be a boolean, or a column that is null until the row is deleted'
  from weir_private.find_column(draft.relation, draft.definition ->> 'soft_delete') c
  where c.category <> 'B' and not c.is_nullable
  union all
  select * from weir_private.succession_problems(draft)
$$;

create function weir_private.without_renames(definition jsonb) returns jsonb
language sql immutable as $$
  select definition || jsonb_object_agg(part, coalesce((
    select jsonb_object_agg(m.key, case jsonb_typeof(m.value)
      when 'object' then m.value - 'renamed_from' else m.value end)
    from weir_private.members(definition -> part) m), '{}'))
  from unnest('{states,transitions}'::text[]) part
$$;

create function weir_private.pending_renames(definition jsonb)
returns table (kind text, old_name text, new_name text) language sql stable as $$
  select k.kind, m.value ->> 'renamed_from', m.key
  from weir_private.lifecycles l, unnest('{state,transition}'::text[]) k (kind),
       weir_private.members($1 -> (k.kind || 's')) m,
       lateral (select l.definition -> (k.kind || 's')) stored (names)
  where l.lifecycle = $1 ->> 'name' and stored.names ? (m.value ->> 'renamed_from')
    and (stored.names -> m.key -> 'renamed_from' is distinct from m.value -> 'renamed_from' or (
      weir_private.without_renames($1) <> weir_private.without_renames(l.definition)
      and weir_private.without_renames($1) = (
        select r.old_document from weir_private.renames r
        where r.lifecycle = l.lifecycle and r.kind = k.kind and r.old_name = m.key
        order by r.before_id desc limit 1)))
$$;

create function weir_private.new_names(definition jsonb, kind text) returns jsonb
language sql stable as $$
  select coalesce(jsonb_object_agg(p.old_name, p.new_name), '{}')
  from weir_private.pending_renames(definition) p where p.kind = new_names.kind
$$;

create function weir_private.rename_problems(definition jsonb) returns setof weir_private.problem
language sql stable as $$
  select format('%ss.%s.renamed_from', k.kind, m.key), case
    when old_name = m.key then 'must be another name than its own'
    when count(*) over (partition by k.kind, old_name) > 1 then
      format('another %s is renamed from %s too', k.kind, weir_private.quoted(old_name))
    when names ? old_name and not names ? m.key and l.definition -> (k.kind || 's') ? m.key then
      format('there is a %s %s already, and two cannot be merged',
             k.kind, weir_private.quoted(m.key))
  end
  from unnest('{state,transition}'::text[]) k (kind)
  cross join weir_private.new_names($1, k.kind) names
  cross join weir_private.members($1 -> (k.kind || 's')) m
  cross join lateral (select m.value ->> 'renamed_from') given (old_name)
  left join weir_private.lifecycles l on l.lifecycle = $1 ->> 'name'
  where old_name is not null
$$;

create function weir_private.rename_in_rows(
  old weir_private.lifecycles, new weir_private.lifecycles, names jsonb
) returns void language plpgsql as $$
declare
  v_column text := weir_private.name_sql(new.state_column);
  v_values jsonb;
  v_target text;
begin
  select jsonb_object_agg(label, value) into v_values
  from jsonb_each_text(names), weir_private.present_label(old, key, new.table_sql::regclass) label
  where label <> value;
  v_target := format(
    'case when t.%1$s is null then %2$L else %3$L::jsonb ->> t.%1$s::text end',
    v_column, nullif(names ->> old.initial, new.initial), v_values);

  perform weir_private.generate_function(
    weir_private.generated_name(old, runs), '', 'returns trigger', 'begin return new; end')
  from weir_private.trigger_roles() runs;
  perform weir_private.fail(
    'WR102', 'invalid_definition', 'a trigger on the table kept a state from being renamed')
  where weir_private.ask(new, format(
    'with wanted as (select t.%1$s as key, %2$s as state from %3$s t where %2$s is not null), '
    'written as (update %3$s t set %4$s = w.state::%5$s from wanted w where t.%1$s %6$s w.key '
    'returning t.%4$s::text = w.state as took) '
    'select to_jsonb((select count(*) from wanted) <> count(*) filter (where took)) from written',
    weir_private.name_sql(new.key_column), v_target, new.table_sql, v_column, new.state_type,
    new.key_equals))::boolean;
end
$$;

create function weir_private.rename_in_rate_keys(lifecycle text, names jsonb) returns void
language sql as $$
  -- The last three parts of these keys are empty.
  select weir_private.move_windows(jsonb_object_agg(
    left(weir_private.rate_key(lifecycle, key, '', '', ''), -2),
    left(weir_private.rate_key(lifecycle, value, '', '', ''), -2)))
  from jsonb_each_text(names)
$$;

create function weir_private.with_new_names(object jsonb, keys text[], names jsonb) returns jsonb
language sql immutable as $$
  select object || coalesce(jsonb_object_agg(key, names -> (object ->> key)), '{}')
  from unnest(keys) key where names ? (object ->> key)
$$;

create function weir_private.rename_in_records(lifecycle text, states jsonb, transitions jsonb)
returns void language sql as $$
  update weir_private.records r
  set state = coalesce(states ->> r.state, r.state), counters = (
    select coalesce(jsonb_object_agg(coalesce(transitions ->> c.key, c.key), c.value), '{}')
    from jsonb_each(r.counters) c
    where transitions ? c.key or c.key not in (select value from jsonb_each_text(transitions)))
  where r.lifecycle = $1 and (states ? r.state or r.counters ?| array(
    select unnest(array[key, value]) from jsonb_each_text(transitions)));

  update weir_private.schedules s set transition = transitions ->> s.transition
  where s.lifecycle = $1 and transitions ? s.transition;

  update weir_private.transition_requests q
  set request = weir_private.with_new_names(q.request, '{transition}', transitions),
      result = weir_private.with_new_names(q.result, '{from_state,to_state}', states)
  where q.lifecycle = $1 and (transitions ? (q.request ->> 'transition')
    or states ?| array[q.result ->> 'from_state', q.result ->> 'to_state']);
$$;

create function weir_private.follow_renames(
  old weir_private.lifecycles, new weir_private.lifecycles
) returns void language plpgsql as $$
declare
  v_states jsonb := weir_private.new_names(new.definition, 'state');
  v_transitions jsonb := weir_private.new_names(new.definition, 'transition');
begin
  if v_states = '{}' and v_transitions = '{}' then
    return;
  end if;
  perform weir_private.require_read_committed('renaming a state or a transition');
  perform weir_private.rename_in_rows(old, new, v_states) where v_states <> '{}';
  perform weir_private.rename_in_records(new.lifecycle, v_states, v_transitions),
          weir_private.rename_in_rate_keys(new.lifecycle, v_transitions);
  insert into weir_private.renames (lifecycle, kind, old_name, before_id, new_name, old_document)
  select new.lifecycle, p.kind, p.old_name, before_id, p.new_name,
         weir_private.without_renames(old.definition)
  from weir_private.pending_renames(new.definition) p,
       nextval('weir_private.history_ids') before_id;
end
$$;

create function weir_private.follow_columns(lifecycle weir_private.lifecycles) returns void
language sql as $$
  with renamed as materialized (
    select b.name, c.name as new_name
    from weir_private.bound_columns b, to_regclass(($1).table_sql) relation,
         weir_private.find_column(
           relation, weir_private.present_column(b.lifecycle, b.name, relation)) c
    where b.lifecycle = ($1).lifecycle and c.name <> b.name
      and c.name in (select weir_private.remembered_columns(b.lifecycle))
      -- In a copy of the table, a place tells nothing while the old name is still there.
      and (b.table_oid = relation or not exists (
        select from weir_private.find_column(relation, b.name)))
  )
  insert into weir_private.renames (lifecycle, kind, old_name, before_id, new_name)
  select ($1).lifecycle, 'column', name, (select nextval('weir_private.history_ids')), new_name
  from renamed;
  select weir_private.bind_columns(lifecycle);
$$;

create or replace function weir_private.new_draft(definition jsonb, path text[]) returns weir_private.draft
language plpgsql as $$
declare
  v_draft weir_private.draft;
begin
  perform weir_private.reject_null('definition') where definition is null;
  v_draft.definition :=
    jsonb_strip_nulls(weir_private.valid_document('definition', definition, 1048576));
  v_draft.path := array(select s from unnest(path) s where not starts_with(s, 'pg_temp'));
  v_draft.relation := weir_private.find_table(definition ->> 'table', v_draft.path);
  return v_draft;
end
$$;

create or replace function weir_private.problems_of(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select * from (
    select * from weir_private.shape_problems(draft, null, draft.definition, 'lifecycle')
    union all select * from weir_private.table_problems(draft)
    union all select * from weir_private.expiry_problems(draft.definition)
    union all select * from weir_private.quota_problems(draft.definition)
    union all select * from weir_private.transition_problems(draft.definition)
    union all select * from weir_private.rename_problems(draft.definition)
  ) p
  where p.message is not null
  order by p.path collate "C"
$$;

create or replace function weir_private.source_sql(draft weir_private.draft, source jsonb, type text)
returns text language sql stable
return case
  when jsonb_typeof(source) = 'number' and type = 'int8' then quote_literal(source::bigint)
  when jsonb_typeof(source) <> 'object' then quote_literal(source #>> '{}')
  when source ? 'column' then 't.' || weir_private.name_sql(source ->> 'column')
  else weir_private.function_sql(draft, source ->> 'function', false) || '(t.*)'
end || '::pg_catalog.' || type;

create function weir_private.prefixed_sql(draft weir_private.draft, source jsonb) returns text
language sql stable
return format('pg_catalog.textcat(%L, ', coalesce(source ->> 'prefix', ''))
  || weir_private.source_sql(draft, source, 'text') || ')';

create function weir_private.source_type(draft weir_private.draft, source jsonb) returns regtype
language sql stable as $$
  select type from weir_private.find_column(draft.relation, source ->> 'column')
  union all
  select type
  from weir_private.find_function(source ->> 'function', draft.path, draft.relation, false)
$$;

create or replace function weir_private.guard_sql(draft weir_private.draft, name text) returns text
language sql stable as $$
  select format(case f.type
    when 'text'::regtype then '%s(t.*, context)'
    else 'case when %s(t.*, context) then null else ''guard_failed'' end'
  end, f.name_sql)
  from weir_private.find_function(name, draft.path, draft.relation, true) f
$$;

create or replace function weir_private.compile_lifecycle(draft weir_private.draft)
returns weir_private.lifecycles language plpgsql as $$
declare
  v_document jsonb := draft.definition;
  v_key record;
  v_state record;
  v_new weir_private.lifecycles;
begin
  select * into v_key from weir_private.find_column(draft.relation, v_document ->> 'key');
  select * into v_state from weir_private.find_column(draft.relation, v_document ->> 'column');
  v_new.lifecycle := v_document ->> 'name';
  select l.number, l.revision, l.first_attached_at
  into v_new.number, v_new.revision, v_new.first_attached_at
  from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  select n.nspname, c.relname into v_new.table_schema, v_new.table_name
  from pg_class c join pg_namespace n on n.oid = c.relnamespace where c.oid = draft.relation;

  v_new.revision := coalesce(v_new.revision, 0) + 1;
  v_new.definition := v_document;
  v_new.attached := true;
  v_new.defined_at := weir_private.now();
  v_new.first_attached_at := coalesce(v_new.first_attached_at, v_new.defined_at);
  v_new.search_path := concat_ws(', ', weir_private.column_list(draft.path, ''), 'pg_temp');
  v_new.table_sql := format('%I.%I', v_new.table_schema, v_new.table_name);
  v_new.key_column := v_key.name;
  v_new.key_kind := weir_private.key_kind(v_key.type, v_key.category);
  v_new.key_cast := case v_new.key_kind
    when 'integer' then '::pg_catalog.int8'
    else concat('::', v_key.type_sql, ' collate ' || v_key.collation_sql)
  end;
  v_new.key_equals := v_key.equals;
  v_new.state_column := v_state.name;
  v_new.state_type := v_state.type_sql;
  v_new.initial := v_document ->> 'initial';
  v_new.deletion_test := (
    select weir_private.name_sql(name)
      || case category when 'B' then ' is true' else ' is not null' end
    from weir_private.find_column(draft.relation, v_document ->> 'soft_delete'));
  v_new.entered_at := weir_private.source_sql(draft, v_document -> 'entered_at', 'timestamptz');
  v_new.logs_direct_writes := coalesce(v_document ->> 'direct_writes' = 'log', false);
  v_new.enqueues_on_failure := weir_private.texts(v_document -> 'enqueues_on_failure');
  return v_new;
end
$$;

create or replace function weir_private.compile_quotas(draft weir_private.draft, state text)
returns weir_private.quota[] language plpgsql stable as $$
declare
  v_given jsonb;
  v_quota weir_private.quota;
  v_quotas weir_private.quota[];
begin
  v_quota.lifecycle := draft.definition ->> 'name';
  v_quota.state := state;
  for v_given in
    select q.value from weir_private.items(draft.definition -> 'states' -> state -> 'quotas') q
  loop
    v_quota.scope := weir_private.texts(v_given -> 'scope');
    v_quota.name := coalesce(
      v_given ->> 'name', concat(state, ' per ' || array_to_string(v_quota.scope, ', ')));
    v_quota.quota_id := hashtextextended(jsonb_build_array(
      v_quota.lifecycle, state, v_quota.scope, draft.definition -> 'soft_delete')::text, 0);
    v_quota.max :=
      case when jsonb_typeof(v_given -> 'max') = 'number' then (v_given -> 'max')::bigint end;
    v_quota.max_sql := case when v_quota.max is null then
      weir_private.source_sql(draft, v_given -> 'max', 'int8') end;
    v_quota.holds_plain_writes := v_given ->> 'checked' is distinct from 'on_entry';
    v_quotas := v_quotas || v_quota;
  end loop;
  return (select array_agg(v_quotas[place] order by v_quotas[place].quota_id, place)
          from generate_subscripts(v_quotas, 1) place);
end
$$;

create function weir_private.insertable_states(definition jsonb) returns text[]
language sql immutable as $$
  with recursive reached (state) as (
    select definition ->> 'initial'
    union
    select t.value ->> 'to' from reached, weir_private.members(definition -> 'transitions') t
    where reached.state = any (weir_private.from_states(definition, t.value))
      and not t.value ? 'costs' and coalesce(t.value -> 'guards', '[]') = '[]'
      and t.value ->> 'run_by' is distinct from 'system'
      and t.value -> 'guarded_by_client' is distinct from 'true'
  )
  select case
    when definition ? 'insert_states' then weir_private.texts(definition -> 'insert_states')
    else array(select state from reached)
  end
$$;

create or replace function weir_private.compile_states(draft weir_private.draft, revision integer)
returns setof weir_private.states language plpgsql stable as $$
declare
  v_given jsonb;
  v_insertable text[] := coalesce(weir_private.insertable_states(draft.definition), '{}');
  v_ttl_type regtype;
  v_state weir_private.states;
begin
  v_state.lifecycle := draft.definition ->> 'name';
  v_state.revision := revision;
  for v_state.state, v_given in
    select m.key, m.value from weir_private.members(draft.definition -> 'states') m
  loop
    v_state.terminal := coalesce((v_given -> 'terminal')::boolean, false);
    v_state.insertable := v_state.state = any (v_insertable);
    v_state.min_dwell := (v_given ->> 'min_dwell')::interval;
    v_state.sealed_after := (v_given ->> 'sealed_after')::interval;
    v_state.ttl := case jsonb_typeof(v_given -> 'ttl')
      when 'string' then (v_given ->> 'ttl')::interval end;
    v_ttl_type := weir_private.source_type(draft, v_given -> 'ttl');
    v_state.ttl_sql := case when v_ttl_type = 'interval'::regtype then
      weir_private.source_sql(draft, v_given -> 'ttl', 'interval') end;
    v_state.expires_at := case when v_ttl_type <> 'interval'::regtype then
      weir_private.source_sql(draft, v_given -> 'ttl', 'timestamptz') end;
    v_state.grace := coalesce((v_given ->> 'grace')::interval, '0');
    v_state.warn_before := weir_private.texts(v_given -> 'warn_before')::interval[];
    v_state.expires_via := v_given ->> 'expires_via';
    v_state.enqueues_on_warning := weir_private.texts(v_given -> 'enqueues_on_warning');
    v_state.stamps := weir_private.texts(v_given -> 'stamps');
    v_state.on_enter := weir_private.function_sql(draft, v_given ->> 'on_enter', true);
    v_state.on_exit := weir_private.function_sql(draft, v_given ->> 'on_exit', true);
    v_state.quotas := weir_private.compile_quotas(draft, v_state.state);
    return next v_state;
  end loop;
end
$$;

create or replace function weir_private.compile_transitions(draft weir_private.draft, revision integer)
returns setof weir_private.transitions language plpgsql stable as $$
declare
  v_given jsonb;
  v_sources jsonb;  -- the keys that any of its from_states has
  v_target jsonb;
  v_rule weir_private.transitions;
begin
  v_rule.lifecycle := draft.definition ->> 'name';
  v_rule.revision := revision;
  for v_rule.transition, v_given in
    select m.key, m.value from weir_private.members(draft.definition -> 'transitions') m
  loop
    v_rule.from_states := weir_private.from_states(draft.definition, v_given);
    v_rule.to_state := v_given ->> 'to';
    v_target := draft.definition -> 'states' -> v_rule.to_state;
    select coalesce(jsonb_agg(key), '[]') into v_sources
    from unnest(v_rule.from_states) state,
         jsonb_object_keys(draft.definition -> 'states' -> state) key;

    v_rule.has_stay_rules := v_sources ?| '{min_dwell,sealed_after}';
    v_rule.has_checks := v_rule.has_stay_rules or v_given ?| array[
      'requires_actor', 'requires_reason', 'not_before', 'not_after', 'cooldown',
      'max_occurrences', 'guards', 'costs', 'rate_limits'];
    v_rule.has_hooks := v_sources ? 'on_exit' or v_given ? 'handler' or v_target ? 'on_enter';
    v_rule.computes_ttl := v_target @? '$.ttl ? (@.type() == "object")';
    v_rule.has_effects := v_rule.has_hooks or v_given ?| '{snapshots,enqueues}'
      or v_target ? 'stamps' or v_rule.computes_ttl;
    v_rule.has_quotas := v_target @? '$.quotas[*]';
    v_rule.stamps := weir_private.texts(v_target -> 'stamps');
    v_rule.ttl := case jsonb_typeof(v_target -> 'ttl')
      when 'string' then (v_target ->> 'ttl')::interval end;
    v_rule.run_by := coalesce(v_given ->> 'run_by', 'user');
    v_rule.ignores := coalesce(weir_private.texts(v_given -> 'ignores'), '{}');
    v_rule.requires_actor := coalesce((v_given -> 'requires_actor')::boolean, false);
    v_rule.requires_reason := coalesce((v_given -> 'requires_reason')::boolean, false);
    v_rule.irreversible := coalesce((v_given -> 'irreversible')::boolean, false);
    v_rule.not_before := weir_private.source_sql(draft, v_given -> 'not_before', 'timestamptz');
    v_rule.not_after := weir_private.source_sql(draft, v_given -> 'not_after', 'timestamptz');
    v_rule.cooldown := (v_given ->> 'cooldown')::interval;
    v_rule.max_occurrences := (v_given -> 'max_occurrences')::bigint;
    v_rule.guard_names := weir_private.texts(v_given -> 'guards');
    v_rule.guards := (
      select array_agg(weir_private.guard_sql(draft, g.value #>> '{}') order by g.index)
      from weir_private.items(v_given -> 'guards') g);
    v_rule.rate_limits := (
      select array_agg(jsonb_populate_record(
        null::weir_private.transition_rate,
        r.value || jsonb_build_object('max_hits', (r.value -> 'max_hits')::bigint)
      ) order by r.index)
      from weir_private.items(v_given -> 'rate_limits') r);
    v_rule.cost_amount := weir_private.source_sql(draft, v_given #> '{costs,amount}', 'int8');
    v_rule.cost_owner := weir_private.prefixed_sql(draft, v_given #> '{costs,owner}');
    v_rule.cost_spender := (
      select array_agg(weir_private.prefixed_sql(draft, k.value) order by k.index)
      from weir_private.items(v_given #> '{costs,spender}') k);
    v_rule.cost_bucket := coalesce(v_given #>> '{costs,bucket}', 'default');
    v_rule.handler := weir_private.function_sql(draft, v_given ->> 'handler', true);
    v_rule.compensation := weir_private.function_sql(draft, v_given ->> 'compensation', true);
    v_rule.snapshots := weir_private.texts(v_given -> 'snapshots');
    v_rule.rollback_within := (v_given ->> 'rollback_within')::interval;
    v_rule.enqueues := weir_private.texts(v_given -> 'enqueues');
    return next v_rule;
  end loop;
end
$$;

create or replace function weir_private.warnings_of(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select w.* from weir_private.compile_lifecycle(draft) l, lateral (
    select 'states.' || state, 'cannot be reached from the initial state'
    from weir_private.unreachable_states(draft.definition) state
    union all
    select 'column', format('%s row(s) have the undeclared value %s, and cannot move',
                            row_count, weir_private.quoted(state))
    from weir_private.count_by_state(
      l, array(select jsonb_object_keys(
        (draft.definition -> 'states') || weir_private.new_names(draft.definition, 'state'))),
      among => false)
    union all
    select 'table', format(
      'function %s has a SQL-standard body, which binds the row type, so PostgreSQL may refuse to '
      'alter the table; write its body in quotes', p.oid::regproc)
    from pg_proc p join pg_class c on c.reltype = any (p.proargtypes)
    where c.oid = draft.relation and p.prosqlbody is not null
    union all
    select distinct format('states.%s.quotas', s.state), 'has no index to count by; run: ' || fix
    from weir_private.compile_states(draft, 0) s, generate_subscripts(s.quotas, 1) place,
         weir_private.missing_index(l, s.quotas[place]) fix
    where fix is not null
    union all
    select format('transitions.%s.rate_limits', t.transition), format(
      'the key for scope %s may not fit: it has room for %s characters of actor and subject',
      r.scope, greatest(room, 0))
    from weir_private.compile_transitions(draft, 0) t, unnest(t.rate_limits) r,
         weir_private.room_in_rate_key(l, t.transition, r.scope) room
    where room < case when r.scope <> 'subject' then 100 else 0 end
                 + case when r.scope <> 'actor' and l.key_kind = 'text' then 150 else 0 end
  ) w
$$;

create or replace function weir_private.dropped_states(lifecycle weir_private.lifecycles)
returns setof weir_private.problem language sql as $$
  select 'states.' || used.state, format('cannot be dropped: %s row(s) are in it', used.row_count)
  from (
    select array_agg(state)
    from (select definition from weir_private.lifecycles l where l.lifecycle = ($1).lifecycle) old,
         jsonb_object_keys(old.definition -> 'states') state
    where not lifecycle.definition -> 'states' ? state
      and not weir_private.new_names(($1).definition, 'state') ? state
    having count(*) > 0
  ) dropped (states), weir_private.count_by_state(lifecycle, dropped.states, among => true) used
$$;

create or replace function weir_private.validate(definition jsonb, path text[])
returns setof weir.definition_finding
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD'
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
begin
  return query select 'error', p.* from weir_private.problems_of(v_draft) p;
  if not found then
    return query
    select 'error', p.* from weir_private.dropped_states(weir_private.compile_lifecycle(v_draft)) p
    union all
    select 'warning', p.* from weir_private.warnings_of(v_draft) p;
  end if;
end
$$;

comment on function weir.validate_lifecycle is
'The errors that weir.define_lifecycle would raise, or if there are none, warnings: unreachable
states, undeclared values in the table, missing quota indexes, rate keys that may not fit, and
functions that bind the row type.';

create or replace function weir_private.generate(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
begin
  perform weir_private.follow_columns(lifecycle);
  perform weir_private.generate_evaluator(lifecycle), weir_private.generate_reader(lifecycle),
          weir_private.store_branches(lifecycle), weir_private.generate_accessors(),
          weir_private.generate_trigger_functions(lifecycle),
          weir_private.keep_definition(lifecycle);
end
$$;

create function weir_private.free_number() returns integer
language plpgsql as $$
declare
  v_new weir_private.lifecycles;
begin
  loop
    v_new.number := nextval('weir_private.lifecycles_number_seq');
    exit when to_regproc('weir_private.' || weir_private.generated_name(v_new, 'record')) is null
      and not exists (select from weir_private.lifecycles l where l.number = v_new.number);
  end loop;
  return v_new.number;
end
$$;

create or replace function weir_private.store_rules(draft weir_private.draft, new weir_private.lifecycles)
returns weir_private.lifecycles language plpgsql as $$
begin
  perform weir_private.clear_rules(new.lifecycle);
  delete from weir_private.lifecycles l where l.lifecycle = new.lifecycle;
  new.number := coalesce(new.number, weir_private.free_number());
  insert into weir_private.lifecycles (
    lifecycle, number, revision, definition, attached, first_attached_at, defined_at, search_path,
    table_schema, table_name, table_sql, key_column, key_kind, key_cast, key_equals, state_column,
    state_type, initial, deletion_test, entered_at, logs_direct_writes, enqueues_on_failure)
  overriding system value values (
    new.lifecycle, new.number, new.revision, new.definition, new.attached, new.first_attached_at,
    new.defined_at, new.search_path, new.table_schema, new.table_name, new.table_sql,
    new.key_column, new.key_kind, new.key_cast, new.key_equals, new.state_column, new.state_type,
    new.initial, new.deletion_test, new.entered_at, new.logs_direct_writes,
    new.enqueues_on_failure);

  insert into weir_private.states (
    lifecycle, state, revision, terminal, insertable, min_dwell, sealed_after, ttl, expires_at,
    grace, warn_before, expires_via, enqueues_on_warning, stamps, on_enter, on_exit, quotas,
    ttl_sql)
  select
    lifecycle, state, revision, terminal, insertable, min_dwell, sealed_after, ttl, expires_at,
    grace, warn_before, expires_via, enqueues_on_warning, stamps, on_enter, on_exit, quotas,
    ttl_sql
  from weir_private.compile_states(draft, new.revision);

  insert into weir_private.transitions (
    lifecycle, transition, revision, has_checks, has_effects, has_hooks, from_states, to_state,
    run_by, ignores, requires_actor, requires_reason, irreversible, not_before, not_after,
    cooldown, max_occurrences, guards, rate_limits, cost_amount, cost_owner, cost_bucket, handler,
    compensation, snapshots, rollback_within, enqueues, guard_names, has_stay_rules, has_quotas,
    stamps, ttl, computes_ttl, cost_spender)
  select
    lifecycle, transition, revision, has_checks, has_effects, has_hooks, from_states, to_state,
    run_by, ignores, requires_actor, requires_reason, irreversible, not_before, not_after,
    cooldown, max_occurrences, guards, rate_limits, cost_amount, cost_owner, cost_bucket, handler,
    compensation, snapshots, rollback_within, enqueues, guard_names, has_stay_rules, has_quotas,
    stamps, ttl, computes_ttl, cost_spender
  from weir_private.compile_transitions(draft, new.revision);
  perform weir_private.ensure_receipt_secret(), weir_private.restart_sweep(new.lifecycle);
  return new;
end
$$;

create function weir_private.leave_old_table(
  old weir_private.lifecycles, new weir_private.lifecycles
) returns void language plpgsql as $$
declare
  v_table regclass := weir_private.bound_table(old);
begin
  if v_table <> new.table_sql::regclass then
    perform weir_private.lock_table(v_table::text);
    perform weir_private.drop_functions(old, keeping => '{}');
  elsif weir_private.guarded_columns(old, v_table) @> array[new.key_column] then
    return;
  end if;
  raise warning 'lifecycle % keeps its records for what is now column % of %; if those are other '
    'subjects, drop the lifecycle and define it again',
    weir_private.quoted(new.lifecycle), weir_private.quoted(new.key_column), new.table_sql;
end
$$;

create or replace function weir_private.define(definition jsonb, path text[]) returns weir.definition_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD'
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
  v_old weir_private.lifecycles;
  v_new weir_private.lifecycles;
  v_result weir.definition_result;
begin
  perform weir_private.lock_configuration();
  perform weir_private.require_no_problems(
    array(select p from weir_private.problems_of(v_draft) p));
  v_new := weir_private.compile_lifecycle(v_draft);

  select * into v_old from weir_private.lifecycles l where l.lifecycle = v_new.lifecycle;
  v_result.lifecycle := v_new.lifecycle;
  if v_old.attached and v_old.definition = v_new.definition and v_old.table_sql = v_new.table_sql
     and weir_private.misfit(v_old) is null
     and not exists (select from weir_private.idle_triggers(v_old)) then
    v_result.revision := v_old.revision;
    v_result.changed := false;
    return v_result;
  end if;

  perform weir_private.lock_table(v_new.table_sql);
  if not v_new.definition -> 'states'
    ?& array(select jsonb_object_keys(v_old.definition -> 'states')) then
    perform weir_private.require_read_committed('dropping a state');
    perform weir_private.require_no_problems(
      array(select p from weir_private.dropped_states(v_new) p));
  end if;
  perform weir_private.leave_old_table(v_old, v_new) where v_old.attached;
  perform weir_private.follow_renames(v_old, v_new);
  perform weir_private.drop_lost_code(v_new.lifecycle);
  v_new := weir_private.store_rules(v_draft, v_new);
  perform weir_private.generate(v_new);
  perform weir_private.generate_triggers(v_new);
  v_result.revision := v_new.revision;
  v_result.changed := true;
  return v_result;
end
$$;

create function weir.define_lifecycle(definition jsonb) returns setof weir.definition_result
language plpgsql rows 1 as $$
begin
  return next weir_private.define(definition, pg_catalog.current_schemas(false));
end
$$;

comment on function weir.define_lifecycle is
'Validates a definition, and attaches it to its table or replaces the one there. Raises WR102 with
every problem. Tallies and history are kept. It locks the table against writes, briefly, and reads
it only if a state is dropped or renamed. After an ALTER of the table, call it again.';

create or replace function weir.detach_lifecycle(lifecycle text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  perform weir_private.lock_configuration();
  if weir_private.drop_lost_code(lifecycle) then
    perform weir_private.generate_accessors();
    return;
  end if;
  v_lifecycle := weir_private.find_lifecycle(lifecycle);
  perform weir_private.lock_table(weir_private.bound_table(v_lifecycle)::text)
  where v_lifecycle.attached;
  perform weir_private.drop_functions(v_lifecycle, keeping => '{}');
  perform weir_private.clear_rules(v_lifecycle.lifecycle);
  perform weir_private.generate_accessors();
  update weir_private.lifecycles l set attached = false where l.lifecycle = v_lifecycle.lifecycle;
end
$$;

create or replace function weir.drop_lifecycle(lifecycle text) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir.detach_lifecycle(lifecycle);
  delete from weir_private.records where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.schedules where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.transition_requests where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.sweep_progress where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.renames where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.bound_columns where lifecycle = drop_lifecycle.lifecycle;
  delete from weir_private.lifecycles where lifecycle = drop_lifecycle.lifecycle;
$$;

create function weir_private.keep_definition(lifecycle weir_private.lifecycles) returns void
language plpgsql as $$
begin
  perform weir_private.execute_here(format(
    'create or replace function weir_private.%1$I() returns jsonb language sql return %2$L::jsonb; '
    'revoke all on function weir_private.%1$I() from public',
    weir_private.generated_name(lifecycle, 'definition'),
    jsonb_build_object(
      'lifecycle', lifecycle.lifecycle, 'definition', lifecycle.definition,
      'number', lifecycle.number, 'revision', lifecycle.revision,
      'search_path', lifecycle.search_path, 'table_sql', lifecycle.table_sql)));
end
$$;

create function weir_private.lost_lifecycles() returns setof weir_private.lifecycles
language plpgsql stable as $$
declare
  v_lost weir_private.lifecycles;
  v_number integer;
  v_name text;
  v_keeper regproc;
  v_kept jsonb;
begin
  for v_number, v_name in
    select code.number, substring(p.prosrc from 'on_truncate[(]E?''((?:[^'']|'''')*)''[)]')
    from pg_proc p,
         cast(substring(p.proname from '^_weir_([0-9]+)_record$') as integer) code (number)
    where p.pronamespace = 'weir_private'::regnamespace and p.proname ~ '^_weir_[0-9]+_record$'
      and not exists (select from weir_private.lifecycles l where l.number = code.number)
    order by code.number
  loop
    v_lost := null;
    v_lost.number := v_number;
    v_lost.lifecycle := replace(replace(v_name, '''''', ''''), E'\\\\', E'\\');
    v_keeper := to_regproc('weir_private.' || weir_private.generated_name(v_lost, 'definition'));
    if v_keeper is not null then
      execute format('select %s()', v_keeper) into v_kept;
      v_lost := jsonb_populate_record(v_lost, v_kept);
    end if;
    return next v_lost;
  end loop;
end
$$;

create function weir_private.lost_message(lost weir_private.lifecycles) returns text
language sql stable
return format(
  'lifecycle %s has triggers but no rules, as after a schema-only restore; %sdefine it again',
  weir_private.quoted((lost).lifecycle),
  case when (lost).definition is not null then 'run `pgweir migrate`, or ' end);

create function weir_private.drop_lost_code(lifecycle text) returns boolean
language plpgsql as $$
begin
  perform weir_private.drop_functions(lost, keeping => '{}')
  from weir_private.lost_lifecycles() lost where lost.lifecycle = drop_lost_code.lifecycle;
  return found;
end
$$;

create function weir_private.recompile(old weir_private.lifecycles) returns text
language plpgsql set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(old.definition, array(
    select (parse_ident(name[1]))[1]
    from regexp_matches(old.search_path, '"(?:[^"]|"")+"|[^", ]+', 'g') name));
  v_problems text;
  v_new weir_private.lifecycles;
begin
  v_draft.relation := to_regclass(old.table_sql);
  -- Format 1 accepted durations such as "1,5 hours". They keep the meaning that it gave them.
  select string_agg(format('%s: %s', p.path, p.message), '; ') into v_problems
  from weir_private.problems_of(v_draft) p where p.message not like '"%" is not a duration: %';
  if v_problems is not null then
    return v_problems;
  end if;

  v_new := weir_private.compile_lifecycle(v_draft);
  v_new.number := old.number;
  v_new.revision := old.revision;
  v_new.defined_at := coalesce(old.defined_at, v_new.defined_at);
  v_new := weir_private.store_rules(v_draft, v_new);
  perform weir_private.generate(v_new), weir_private.generate_triggers(v_new);
  return null;
end
$$;

create function weir_private.restore_lifecycles() returns setof text
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lost weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.lock_configuration()
  where exists (select from weir_private.lost_lifecycles() where definition is not null);
  for v_lost in select * from weir_private.lost_lifecycles() where definition is not null loop
    v_problems := weir_private.recompile(v_lost);
    if v_problems is null then
      return next v_lost.lifecycle;
    else
      raise warning 'lifecycle % was not restored (%); mend it and define it again',
        weir_private.quoted(v_lost.lifecycle), v_problems;
    end if;
  end loop;
end
$$;

create function weir_private.recompile_lifecycles() returns void
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.generate_accessors();
  for v_lifecycle in select * from weir_private.lifecycles where attached order by number loop
    v_problems := weir_private.recompile(v_lifecycle);
    perform weir_private.fail('WR102', 'invalid_definition', format(
      'pgweir was not upgraded, since lifecycle %s no longer fits (%s); detach it, define it '
      'again as its table now is, and then upgrade',
      weir_private.quoted(v_lifecycle.lifecycle), v_problems))
    where v_problems is not null;
  end loop;
  perform weir_private.restore_lifecycles();
end
$$;

create function weir_private.subjects_after(
  lifecycle weir_private.lifecycles, after_subject text, how_many bigint
) returns table (subject text, state text) language plpgsql set row_security = off as $$
begin
  perform weir_private.require_fit(lifecycle.lifecycle, lifecycle.revision);
  return query execute format(
    'select t.%1$I::text, %2$s from %3$s t where %4$s order by t.%1$I limit $2',
    lifecycle.key_column, weir_private.state_sql(lifecycle), lifecycle.table_sql,
    case when after_subject is null then 'true' else format(
      't.%I %s $1%s', lifecycle.key_column, replace(lifecycle.key_equals, '.=)', '.>)'),
      lifecycle.key_cast) end
  ) using after_subject, how_many;
end
$$;

create function weir_private.needs_adoption(lifecycle text, subject text, state text)
returns boolean language plpgsql as $$
declare
  v_state weir_private.states := weir_private.find_state(lifecycle, state);
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = needs_adoption.lifecycle and r.subject = needs_adoption.subject;
  if v_record.state is distinct from state collate "C" then
    return true;
  elsif v_state.ttl_sql is null and v_state.expires_at is null then
    return v_state.ttl is not null and v_record.expires_at is null;
  elsif weir_private.ttl_column(weir_private.find_lifecycle(lifecycle), state) is null then
    return v_record.expires_at is null;
  end if;
  return weir_private.with_column_expiry(v_record) is distinct from v_record;
end
$$;

create function weir_private.adopt_row(lifecycle text, subject text, state text) returns boolean
language plpgsql as $$
declare
  v_record weir_private.records;
begin
  if state is null then
    return false;
  end if;
  v_record := weir_private.read_record(lifecycle, subject, state);
  if v_record.first_history_id is null then
    perform weir_private.adopt(v_record);
    return true;
  elsif weir_private.follow_ttl_column(v_record) then
    return true;
  end if;
  return weir_private.start_stay(v_record);
end
$$;

create function weir.adopt_subjects(
  lifecycle text, after_subject text default null, batch_size integer default 1000
) returns setof weir.adoption_result language plpgsql rows 1
security definer set search_path = pg_catalog, pg_temp set row_security = off
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 1000), 1, 10000);
  v_subject text collate "C";
  v_state text collate "C";
  v_result weir.adoption_result;
begin
  v_result.seen := 0;
  v_result.adopted := 0;
  for v_subject, v_state in
    select * from weir_private.subjects_after(v_lifecycle, after_subject, v_size)
  loop
    v_result.last_subject := v_subject;
    v_result.seen := v_result.seen + 1;
    continue when not weir_private.needs_adoption(lifecycle, v_subject, v_state);
    v_state := (weir_private.lock_subject(lifecycle, v_subject, locks => true)).state;
    v_result.adopted :=
      v_result.adopted + weir_private.adopt_row(lifecycle, v_subject, v_state)::integer;
  end loop;

  if v_result.seen < v_size then
    v_result.last_subject := null;
  end if;
  return next v_result;
end
$$;

comment on function weir.adopt_subjects is
'Gives one batch of rows, in key order, the records and expiries that they lack. Pass `last_subject`
back for the next batch, in a new transaction. The sweep does the same by itself.';

create function weir_private.try_adoption(progress weir_private.sweep_progress, subject text)
returns weir_private.sweep_progress language plpgsql as $$
declare
  v_is_locked boolean;
  v_state text collate "C";
  v_detail text;
begin
  begin
    v_is_locked := weir_private.try_lock_subject(progress.lifecycle, subject);
    v_state := (weir_private.read_facts(progress.lifecycle, subject)).state;
    if v_is_locked or v_state is null then
      perform weir_private.adopt_row(progress.lifecycle, subject, v_state);
      return progress;
    end if;
  exception
    when transaction_rollback then
      raise;
    when others or assert_failure then
      get stacked diagnostics v_detail = pg_exception_detail;
      if weir_private.is_table_fault(sqlstate, v_detail) then
        raise;
      end if;
      progress.missed_error := left(format('%s: %s', weir_private.quoted(subject), sqlerrm), 1000);
  end;
  progress.missed := progress.missed || subject;
  progress.retry_missed_at :=
    coalesce(progress.retry_missed_at, weir_private.now() + interval '1 minute');
  return progress;
end
$$;

create function weir_private.adopt_missed(progress weir_private.sweep_progress)
returns weir_private.sweep_progress language plpgsql as $$
declare
  v_missed text[] := progress.missed;
  v_subject text collate "C";
begin
  progress.missed := '{}'::text[];
  progress.missed_error := null;
  progress.retry_missed_at := null;
  foreach v_subject in array v_missed loop
    progress := weir_private.try_adoption(progress, v_subject);
  end loop;
  return progress;
end
$$;

create function weir_private.adopt_next(
  lifecycle weir_private.lifecycles, inout progress weir_private.sweep_progress,
  out has_worked boolean
) language plpgsql as $$
declare
  v_row record;
  v_seen integer := 0;
  v_tried integer := 0;
begin
  for v_row in select * from weir_private.subjects_after(lifecycle, progress.last_subject, 250) loop
    v_seen := v_seen + 1;
    progress.last_subject := v_row.subject;
    continue when not weir_private.needs_adoption(lifecycle.lifecycle, v_row.subject, v_row.state);
    progress := weir_private.try_adoption(progress, v_row.subject);
    v_tried := v_tried + 1;
    exit when v_tried = 50;
  end loop;
  progress.is_passing := v_seen = 250 or v_tried = 50;
  progress.stepped_at := weir_private.now();
  has_worked := progress.is_passing or v_tried > 0;
end
$$;

create function weir_private.is_adoption_due(progress weir_private.sweep_progress, now timestamptz)
returns boolean language sql immutable
return ((progress).rests_until > now) is not true and (
  (progress).retry_missed_at <= now
  or ((progress).is_passing and cardinality((progress).missed) < 1000));

create function weir_private.step_adoption(lifecycle weir_private.lifecycles, now timestamptz)
returns boolean language plpgsql as $$
declare
  v_progress weir_private.sweep_progress;
  v_step record;
  v_has_worked boolean := true;
begin
  select * into v_progress from weir_private.sweep_progress p
  where p.lifecycle = ($1).lifecycle and weir_private.is_adoption_due(p, now)
  for update skip locked;
  if not found then
    return false;
  elsif v_progress.retry_missed_at <= now then
    v_progress := weir_private.adopt_missed(v_progress);
  else
    v_step := weir_private.adopt_next(lifecycle, v_progress);
    v_progress := v_step.progress;
    v_has_worked := v_step.has_worked;
  end if;
  update weir_private.sweep_progress p
  set is_passing = v_progress.is_passing, last_subject = v_progress.last_subject,
      stepped_at = v_progress.stepped_at, missed = v_progress.missed,
      missed_error = v_progress.missed_error, retry_missed_at = v_progress.retry_missed_at,
      fault = null, faulty_since = null
  where p.lifecycle = v_progress.lifecycle;
  return v_has_worked;
end
$$;

create function weir_private.sweep_adoption(now timestamptz) returns boolean
language plpgsql set lock_timeout = '10ms' as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  for v_lifecycle in
    select l.* from weir_private.sweep_progress p
    join weir_private.lifecycles l on l.lifecycle = p.lifecycle
    where l.attached and weir_private.is_adoption_due(p, now)
    order by p.stepped_at
  loop
    begin
      continue when not weir_private.try_lock_table(v_lifecycle);
      if weir_private.step_adoption(v_lifecycle, now) then
        return true;
      end if;
    exception
      when transaction_rollback then
        raise;
      when others then
        perform weir_private.note_fault(v_lifecycle.lifecycle, sqlerrm, rests => true);
    end;
  end loop;
  return false;
end
$$;

create function weir_private.may_have_rows_to_adopt(
  lifecycle weir_private.lifecycles, after_subject text
) returns boolean language plpgsql set lock_timeout = '10ms' as $$
begin
  return (
    select count(*) = 1000 or coalesce(
      bool_or(weir_private.needs_adoption(lifecycle.lifecycle, s.subject, s.state)), false)
    from weir_private.subjects_after(lifecycle, after_subject, 1000) s);
exception when others then
  return false;  -- the table's fault is reported as such
end
$$;

create function weir_private.usage_of(lifecycle text, viewer name)
returns table (state text, quota text, scope jsonb, used bigint, max bigint)
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_fit(l.lifecycle, l.revision) from weir_private.lifecycles l
  where l.lifecycle = usage_of.lifecycle and l.attached;
  select q.state, q.name, u.scope - hidden, u.used,
         case when not weir_private.max_is_among(q, hidden) then u.max end
  from weir_private.lifecycles l
  cross join weir_private.hidden_columns(l, viewer) hidden
  join weir_private.states s on s.lifecycle = l.lifecycle
  cross join unnest(s.quotas) q
  cross join jsonb_to_recordset(weir_private.ask(l, format(
    'select pg_catalog.jsonb_agg(u.*) from (select '
    '(select pg_catalog.to_jsonb(c.*) from (select %1$s) c) as scope, '
    'pg_catalog.count(*) as used, pg_catalog.min(%2$s) as max '
    'from %3$s t where %4$s group by (%1$s)) u',
    weir_private.column_list(q.scope), coalesce(q.max_sql, q.max::text), l.table_sql,
    weir_private.is_counted(l, q.state)))) u (scope jsonb, used bigint, max bigint)
  where l.lifecycle = usage_of.lifecycle
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.quota_usage with (security_barrier) as
select l.lifecycle, u.state, u.quota, u.scope, u.used, u.max
from (
  select r.lifecycle from weir_private.readable_lifecycles as r
  where r.sees_every_row
) as l, weir_private.usage_of(l.lifecycle, current_user) as u;

comment on view weir.quota_usage is
'Each quota''s scopes, with their counts and limits. It reads whole tables, and shows only those
whose every row the role may see. A column that the role may not select is left out of `scope`, and
a `max` that comes from one is null.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.tidy_up() returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return weir_private.sweep_credits(v_now)
    or weir_private.sweep_jobs(v_now) > 0
    or weir_private.sweep_limits(v_now)
    or weir_private.sweep_tickets(v_now) > 0
    or weir_private.sweep_imports() > 0
    or weir_private.sweep_triggers()
    or weir_private.sweep_adoption(v_now);
end
$$;

create or replace function weir.sweep_step() returns boolean
language sql
return case
  when weir_private.settle_schedule(
    weir_private.attempt_schedule(weir_private.claim_schedule(current_user))
  ) then true
  else weir_private.tidy_up()
end;

comment on function weir.sweep_step is
'Runs one due schedule, or else one batch of upkeep: expired grants, lapsed claims and limits, old
finished jobs, and last, rows to adopt. Returns false if nothing was due. Give each step a
transaction of its own. Any number of sweepers can run at once.';

create function weir_private.begin_redaction() returns void
language plpgsql as $$
begin
  perform weir_private.require_read_committed('a redaction');
  lock table weir_private.redacting in exclusive mode;
  insert into weir_private.redacting (in_transaction) values (pg_current_xact_id());
end
$$;

create function weir_private.end_redaction(
  rows_changed bigint, owner text default null, lifecycle text default null,
  subject text default null, actor text default null
) returns bigint language plpgsql as $$
begin
  delete from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
  insert into weir_private.redactions (
    redacted_at, rows_changed, redacted_by, owner, lifecycle, subject, actor)
  values (weir_private.now(), rows_changed, session_user, owner, lifecycle, subject, actor);
  return rows_changed;
end
$$;

create function weir_private.redact_entries(owner text, entry_ids bigint[] default null)
returns bigint language plpgsql as $$
declare
  v_count bigint;
begin
  insert into weir_private.redacting (in_transaction) values (pg_current_xact_id())
  on conflict do nothing;
  update weir_private.credit_entries e set description = null, metadata = null
  where e.owner = redact_entries.owner and num_nonnulls(e.description, e.metadata) > 0
    and (entry_ids is null or e.entry_id = any (entry_ids));
  get diagnostics v_count = row_count;
  delete from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
  return v_count;
end
$$;

create function weir_private.redact_ledger(of_owner text) returns bigint
language plpgsql as $$
declare
  v_count bigint;
  v_other record;
begin
  perform weir_private.lock_owner(of_owner, ids => 0);
  update weir_private.credit_holds h set description = null, metadata = null
  where h.owner = of_owner and num_nonnulls(h.description, h.metadata) > 0;
  get diagnostics v_count = row_count;

  for v_other in
    select e.other_owner as owner, array_agg(e.refers_to) as entry_ids
    from weir_private.credit_entries e
    where e.owner = of_owner and e.kind = 'transfer' group by e.other_owner
  loop
    v_count := v_count + weir_private.redact_entries(v_other.owner collate "C", v_other.entry_ids);
  end loop;
  return v_count + weir_private.redact_entries(of_owner);
end
$$;

create function weir.redact_credits(owner text) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_count bigint;
begin
  perform weir_private.begin_redaction();
  -- Tickets come before their owner in the lock order. This waits for a settlement that has read
  -- a ticket's notes, so the entry that it copies them to is blanked below.
  update weir_private.tickets t set description = null, metadata = null
  where num_nonnulls(t.description, t.metadata) > 0 and t.request #>> '{credits,owner}' = v_owner;
  get diagnostics v_count = row_count;
  return weir_private.end_redaction(
    v_count + weir_private.redact_ledger(v_owner), owner => v_owner);
end
$$;

comment on function weir.redact_credits is
'Blanks the descriptions and metadata of an owner''s entries, holds and tickets, in every bucket and
on both sides of transfers. Returns how many rows it changed.';

create function weir_private.has_own_payload(kind text) returns boolean
language sql immutable
return kind in ('rollback', 'freeze', 'expiry_moved', 'warning', 'schedule_retried');

create function weir_private.redact_history(events weir_private.history[]) returns bigint
language sql as $$
  with history as (
    update weir_private.history h
    set reason = null, payload = case when weir_private.has_own_payload(h.kind) then h.payload end
    from unnest(events) e
    where (h.lifecycle, h.subject, h.history_id) = (e.lifecycle, e.subject, e.history_id)
      and (h.reason is not null
           or h.payload is not null and not weir_private.has_own_payload(h.kind))
    returning 1
  ), snapshots as (
    update weir_private.column_images i set before = 'null', after = 'null'
    from unnest(events) e
    where i.history_id = e.history_id and i.after not in ('{}', 'null')
    returning 1
  ), jobs as (
    update weir_private.jobs j set errors = null, reason = null, progress = null, result = null
    from unnest(events) e
    where j.args ->> 'history_id' = e.history_id::text and j.args ->> 'subject' = e.subject
      and num_nonnulls(j.errors, j.reason, j.progress, j.result) > 0
    returning 1
  )
  select count(*) from (table history union all table snapshots union all table jobs) changed
$$;

create function weir.redact_subject(lifecycle text, subject text) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lifecycle text collate "C" := weir_private.valid_name('lifecycle', lifecycle);
  v_subject text collate "C" := weir_private.valid_key('subject', subject);
  v_count bigint;
begin
  -- History may outlast its lifecycle. With neither, the name is a mistake.
  if not exists (select from weir_private.history h where h.lifecycle = v_lifecycle) then
    perform weir_private.find_lifecycle(v_lifecycle);
  end if;
  perform weir_private.begin_redaction();
  v_subject := (weir_private.lock_subject(v_lifecycle, v_subject, locks => true)).subject;

  v_count := weir_private.redact_history(array(
    select h from weir_private.history h
    where h.lifecycle = v_lifecycle and h.subject = v_subject));
  with freezes as (
    update weir_private.records r set frozen_reason = null
    where r.lifecycle = v_lifecycle and r.subject = v_subject and r.frozen_reason is not null
    returning 1
  ), schedules as (
    update weir_private.schedules s set reason = null, last_error = null
    where s.lifecycle = v_lifecycle and s.subject = v_subject
      and num_nonnulls(s.reason, s.last_error) > 0
    returning 1
  ), jobs as (  -- also those whose history has been pruned
    update weir_private.jobs j set errors = null, reason = null, progress = null, result = null
    where j.args @> jsonb_build_object('lifecycle', v_lifecycle, 'subject', v_subject)
      and num_nonnulls(j.errors, j.reason, j.progress, j.result) > 0
    returning 1
  )
  select v_count + count(*) into v_count
  from (table freezes union all table schedules union all table jobs) changed;
  return weir_private.end_redaction(v_count, lifecycle => v_lifecycle, subject => v_subject);
end
$$;

comment on function weir.redact_subject is
'Blanks the reasons, payloads and snapshots in a subject''s history, the reasons of its freeze and
schedules, the errors of its schedules and jobs, and those jobs'' progress and results. The row may
have been deleted. Returns how many rows it changed. A move that loses its snapshots can no longer
be rolled back.';

create function weir.redact_actor(actor text) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_actor text collate "C" := weir_private.valid_key('actor', actor);
  v_events weir_private.history[];
  v_count bigint;
begin
  perform weir_private.begin_redaction();
  -- A call that has read a freeze or a schedule would write its reason back, so wait for those.
  perform weir_private.lock_subjects(held.lifecycle, array_agg(held.subject))
  from (
    select h.lifecycle, h.subject from weir_private.history h
    where h.actor = v_actor and h.kind = 'freeze' and h.reason is not null
    union
    select s.lifecycle, s.subject from weir_private.schedules s where s.actor = v_actor
  ) held
  group by held.lifecycle order by held.lifecycle;

  v_events := array(select h from weir_private.history h where h.actor = v_actor);
  with freezes as (
    update weir_private.records r set frozen_reason = null
    from unnest(v_events) e
    where (r.lifecycle, r.subject, r.frozen_reason) = (e.lifecycle, e.subject, e.reason)
      and e.kind = 'freeze'
    returning 1
  ), schedules as (
    update weir_private.schedules s set reason = null, last_error = null
    where s.actor = v_actor and num_nonnulls(s.reason, s.last_error) > 0
    returning 1
  ), imports as (
    update weir_private.imports i set reason = null
    where i.actor = v_actor and i.reason is not null
    returning 1
  )
  select count(*) into v_count
  from (table freezes union all table schedules union all table imports) changed;
  return weir_private.end_redaction(
    v_count + weir_private.redact_history(v_events), actor => v_actor);
end
$$;

comment on function weir.redact_actor is
'Like weir.redact_subject, for what one actor did in every lifecycle. It reads all of history.';

set local citus.enable_ddl_propagation = on;

create view weir.redactions as
select redaction_id, redacted_at, redacted_by, owner, lifecycle, subject, actor, rows_changed
from weir_private.redactions;

comment on view weir.redactions is 'Every redaction, with the role that was logged in for it.';

create or replace view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'check_health', 'gauges', 'parse_duration', 'schema_version', 'settings',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'credit_allowances', 'credit_budgets', 'money_balance', 'money_buckets', 'verify_credits',
    'credit_draws', 'credit_requests', 'credit_usage', 'credit_watches', 'budget_watches',
    'find_allowance', 'find_request', 'list_budgets', 'list_draws', 'list_grants',
    'credit_accounts', 'id_in_bucket', 'in_currency', 'to_minor_units',
    'breakers', 'check_admission', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'queues',
    'periodic_jobs',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'subject_status', 'subjects', 'list_page_statuses', 'list_page_transitions'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'claim_hold', 'finish_hold', 'renew_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limit_batch', 'spend_rate_limits', 'run_calls',
    'admit', 'extend_admission', 'renew_admission', 'settle_admission',
    'enqueue_job', 'enqueue_jobs',
    'apply_transitions',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'cancel_allowance', 'remove_budget', 'set_allowance', 'set_budget',
    'set_minimum_balance', 'unwatch_budget', 'unwatch_credits', 'watch_budget', 'watch_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'has_jobs', 'jobs_to_stop', 'report_progress', 'worker_claims',
    'declare_periodic_jobs', 'delete_periodic_job', 'tick_periodic_job',
    'begin_import', 'cancel_schedule', 'end_import', 'freeze_subject', 'schedule_transition',
    'set_expiry', 'unfreeze_subject',
    'extend_expiry', 'retry_schedule', 'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

create or replace view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_caller', 'weir_private', 'weir_node')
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

set local citus.enable_ddl_propagation = off;

create function weir_private.node_privileges() returns setof text
language plpgsql stable as $$ begin return; end $$;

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
  values ('usage on schema weir, weir_caller'), ('execute on routine weir_caller.require_fit')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
  union all
  select * from weir_private.node_privileges()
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

create function weir_private.keys_wait_for_sweep(overdue timestamptz) returns boolean
language plpgsql as $$
begin
  return exists (select from weir_private.limits_due(overdue))
    or weir_private.next_owner_due(overdue) is not null;
exception when connection_failure then
  return false;
end
$$;

create or replace function weir_private.sweep_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'sweep', 'problem', format(
    'stalled: %s schedule(s) of lifecycle %s are overdue, the oldest since %s',
    count(*), lifecycle, weir_private.utc_text(min(due_at)))
  from weir_private.schedules join weir_private.lifecycles using (lifecycle)
  where due_at < overdue and due_at < 'infinity' and attached group by lifecycle
  union all
  select 'sweep', 'warning', 'stalled: expired grants, lapsed limits or old jobs wait for it'
  where weir_private.keys_wait_for_sweep(overdue)
     or exists (select from weir_private.tickets where sweep_at < overdue)
     or exists (select from weir_private.old_jobs(overdue))
  union all
  select 'sweep', 'warning',
         format(
           '%s schedule(s) of lifecycle %s have failed; see weir.schedules', count(*), lifecycle)
  from weir_private.schedules where status = 'failed' group by lifecycle
$$;

create function weir_private.progress_findings(overdue timestamptz)
returns setof weir.health_finding language sql as $$
  select 'sweep', case when f.is_problem then 'problem' else 'warning' end, f.message
  from weir_private.sweep_progress p
  join weir_private.lifecycles l on l.lifecycle = p.lifecycle
  cross join lateral (select l.definition @? '$.states.*.ttl') rules (has_ttl)
  cross join lateral (
    select p.faulty_since < overdue, format(
      'lifecycle %s is passed over, and tried again, since %s: %s',
      l.lifecycle, weir_private.utc_text(p.faulty_since), p.fault)
    where p.fault is not null and (p.is_passing or p.missed <> '{}' or exists (
      select from weir_private.schedules s
      where s.lifecycle = l.lifecycle and s.due_at < 'infinity'
        and s.due_at <= greatest(p.rests_until, weir_private.now())))
    union all
    select has_ttl, format(
      'stalled: rows of lifecycle %s wait to be adopted, since %s',
      l.lifecycle, weir_private.utc_text(p.stepped_at))
    where case when p.is_passing and p.stepped_at < overdue then
      weir_private.may_have_rows_to_adopt(l, p.last_subject) end
    union all
    select has_ttl and p.stepped_at < overdue, format(
      'stalled: %s row(s) of lifecycle %s could not be adopted; %s', cardinality(p.missed),
      l.lifecycle, coalesce(p.missed_error, 'they were locked'))
    where p.missed <> '{}' and (p.missed_error is not null or p.stepped_at < overdue)
  ) f (is_problem, message)
  where l.attached
$$;

create or replace function weir_private.trigger_findings() returns setof weir.health_finding
language sql as $$
  select 'triggers', 'problem', message
  from weir_private.lifecycles l, weir_private.misfit(l) message
  where l.attached and message is not null
  union all
  select 'triggers',
         case when t.is_missing and t.relation <> to_regclass(l.table_sql) then 'warning'
              else 'problem' end,
         format('trigger %s on %s is %s; define lifecycle %s again', t.name, t.relation,
                case when t.is_missing then 'missing' else 'disabled' end, l.lifecycle)
  from weir_private.lifecycles l, weir_private.idle_triggers(l) t
  where l.attached and weir_private.misfit(l) is null
  union all
  select 'triggers', 'problem', weir_private.lost_message(lost)
  from weir_private.lost_lifecycles() lost
  union all
  select 'triggers', 'warning', format('lifecycle %s is detached', lifecycle)
  from weir_private.lifecycles where not attached
  union all
  select 'triggers', 'problem', format('trigger %s on %s is disabled', tgname, tgrelid::regclass)
  from pg_trigger
  where tgfoid = 'weir_private.refuse_rewrite'::regproc and tgenabled not in ('O', 'A')
$$;

create function weir_private.node_findings(overdue timestamptz) returns setof weir.health_finding
language plpgsql as $$ begin return; end $$;

create or replace function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all select * from weir_private.progress_findings(overdue)
         union all select * from weir_private.queue_findings(overdue)
         union all select * from weir_private.trigger_findings()
         union all select * from weir_private.index_findings()
         union all select * from weir_private.grant_findings()
         union all select * from weir_private.lock_findings()
         union all select * from weir_private.node_findings(overdue)
       ) f
$$;

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, blocked processes, and Citus workers that are out of step. Work is stalled
once it is `patience` overdue.';

create function weir_private.job_counts(at timestamptz)
returns table (queue text, job text, state text, jobs bigint, due_since timestamptz)
language sql stable as $$
  select j.queue, j.job, 'due', count(*), min(j.run_at)
  from weir_private.jobs j where j.phase = 'ready' group by j.queue, j.job
  union all
  select s.queue, s.job, part.state, part.jobs, part.due_since
  from (
    select j.queue, j.job, count(*) as jobs, count(*) filter (where j.run_at <= at) as due,
           min(j.run_at) as first_at
    from weir_private.jobs j where j.phase = 'scheduled' group by j.queue, j.job
  ) s, lateral (
    values ('due', s.due, s.first_at), ('scheduled', s.jobs - s.due, null)
  ) part (state, jobs, due_since)
  where part.jobs > 0
  union all
  select j.queue, j.job, 'throttled', count(*), null
  from weir_private.jobs j where j.phase = 'parked' group by j.job, j.queue
  union all
  select j.queue, j.job, 'running', count(*), null
  from weir_private.jobs j where j.phase = 'running' group by j.queue, j.job
  union all
  select j.queue, j.job, 'buried', count(*), null
  from weir_private.jobs j where j.phase = 'buried' group by j.queue, j.job
$$;

create function weir_private.count_open_holds(at timestamptz) returns bigint
language sql stable as $$
  select count(*) from weir_private.credit_holds where captured is null and expires_at > at
$$;

create function weir_private.count_failing_breakers() returns bigint
language sql as $$ select count(*) from weir.breakers $$;

create function weir_private.read_gauges()
returns table (name text, labels jsonb, value double precision)
language sql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
  with clock (at) as (select weir_private.now()),
  counts as (select * from weir_private.job_counts((select at from clock)))
  select 'jobs', jsonb_build_object('queue', queue, 'job', job, 'state', state), sum(jobs)
  from counts group by queue, job, state
  union all
  select 'queue_age_seconds', jsonb_build_object('queue', queue),
         coalesce(extract(epoch from (select at from clock) - min(due_since)), 0)
  from counts group by queue
  union all
  select 'queue_paused', jsonb_build_object('queue', queue), 1 from weir_private.paused_queues
  union all
  select gauge.name, jsonb_build_object('lifecycle', l.lifecycle), gauge.value
  from weir_private.lifecycles l, clock, lateral (
    select count(*) as overdue, min(s.due_at) as since from weir_private.schedules s
    where s.lifecycle = l.lifecycle and s.due_at <= clock.at and s.due_at < 'infinity'
  ) due, lateral (
    values ('overdue_schedules', due.overdue),
           ('schedule_age_seconds', coalesce(extract(epoch from clock.at - due.since), 0))
  ) gauge (name, value)
  where l.attached
  union all
  select 'overdue_periodic_jobs', '{}', count(*) from weir_private.periodic_jobs
  where next_tick_at <= (select at from clock)
  union all
  select 'open_holds', '{}', weir_private.count_open_holds((select at from clock))
  union all
  select 'failing_breakers', '{}', weir_private.count_failing_breakers()
  union all
  -- A breaker's threshold is its caller's. The database knows it only from the jobs that wait.
  select 'open_breakers', '{}', count(distinct g.waits_for ->> 'breaker')
  from weir_private.job_gates g
  where case when g.waits_for ? 'breaker'
    then (weir_private.room_at_gate(g.waits_for, (select at from clock))).room = 0 end
$$;

set local citus.enable_ddl_propagation = on;

create view weir.gauges as
select g.name, g.labels, g.value from weir_private.read_gauges() as g;

comment on view weir.gauges is
'Figures for monitoring: the depth and age of queues, overdue schedules, open holds and breakers.
`labels` holds only states and the names of queues, jobs and lifecycles.';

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

-- Has the calls that wait for the upgrade's locks start again, in the new code.
do $$
begin
  if weir_private.fail_waiting_calls() then
    -- The old insert of a job names a unique index that is gone, so it would fail in the planner,
    -- with an error that nobody retries. The planner expands this function first.
    create or replace function weir_private.phase_at(run_at timestamptz, at timestamptz)
    returns weir_private.job_phase language sql immutable
    return case when weir_private.read_clock_while_planning() and run_at <= at
                then 'ready'::weir_private.job_phase else 'scheduled' end;

    -- The first enqueue on a connection waits earlier than that, and goes on by calling this.
    create function weir_private.wake_workers() returns timestamptz
    language sql return weir_private.now();
  end if;
end
$$;


do $$ begin perform weir_private.reset_access(); end $$;
