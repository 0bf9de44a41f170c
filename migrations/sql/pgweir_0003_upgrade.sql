-- Upgrades pgweir. Made from sql/ by `make generated`; do not edit.
-- Locks governed tables in exclusive mode.
-- Locks weir.breakers in access exclusive mode.
-- Locks weir.credit_allowances in access exclusive mode.
-- Locks weir.credit_budgets in access exclusive mode.
-- Locks weir.credit_draws in access exclusive mode.
-- Locks weir.credit_entries in access exclusive mode.
-- Locks weir.credit_grants in access exclusive mode.
-- Locks weir.credit_watches in access exclusive mode.
-- Locks weir.jobs in access exclusive mode.
-- Locks weir.leases in access exclusive mode.
-- Locks weir.lifecycle_history in access exclusive mode.
-- Locks weir.periodic_jobs in access exclusive mode.
-- Locks weir.rate_limits in access exclusive mode.
-- Locks weir.subjects in access exclusive mode.
-- Locks weir_private.accessor_branches in exclusive mode.
-- Locks weir_private.additions in access exclusive mode.
-- Locks weir_private.batch_items in access exclusive mode.
-- Locks weir_private.bound_columns in exclusive mode.
-- Locks weir_private.breakers in access exclusive mode.
-- Locks weir_private.budget_watches in exclusive mode.
-- Locks weir_private.column_images in exclusive mode.
-- Locks weir_private.credit_allowances in access exclusive mode.
-- Locks weir_private.credit_budgets in access exclusive mode.
-- Locks weir_private.credit_currencies in exclusive mode.
-- Locks weir_private.credit_defaults in exclusive mode.
-- Locks weir_private.credit_draws in access exclusive mode.
-- Locks weir_private.credit_entries in access exclusive mode.
-- Locks weir_private.credit_grants in access exclusive mode.
-- Locks weir_private.credit_holds in access exclusive mode.
-- Locks weir_private.credit_owner_settings in exclusive mode.
-- Locks weir_private.credit_owners in exclusive mode.
-- Locks weir_private.credit_pins in exclusive mode.
-- Locks weir_private.credit_requests in exclusive mode.
-- Locks weir_private.credit_subtotals in exclusive mode.
-- Locks weir_private.credit_watches in access exclusive mode.
-- Locks weir_private.grammar in access exclusive mode.
-- Locks weir_private.history in access exclusive mode.
-- Locks weir_private.imports in exclusive mode.
-- Locks weir_private.job_gates in exclusive mode.
-- Locks weir_private.jobs in access exclusive mode.
-- Locks weir_private.lease_holders in access exclusive mode.
-- Locks weir_private.lease_keys in exclusive mode.
-- Locks weir_private.levels in access exclusive mode.
-- Locks weir_private.lifecycles in access exclusive mode.
-- Locks weir_private.periodic_jobs in access exclusive mode.
-- Locks weir_private.public_access in access exclusive mode.
-- Locks weir_private.quota_bounds in exclusive mode.
-- Locks weir_private.quota_locks in exclusive mode.
-- Locks weir_private.rate_buckets in access exclusive mode.
-- Locks weir_private.receipt_secret in access exclusive mode.
-- Locks weir_private.records in access exclusive mode.
-- Locks weir_private.redacting in exclusive mode.
-- Locks weir_private.redactions in access exclusive mode.
-- Locks weir_private.renames in exclusive mode.
-- Locks weir_private.schedules in access exclusive mode.
-- Locks weir_private.settings in exclusive mode.
-- Locks weir_private.states in exclusive mode.
-- Locks weir_private.sweep_progress in exclusive mode.
-- Locks weir_private.tickets in exclusive mode.
-- Locks weir_private.transition_requests in exclusive mode.
-- Locks weir_private.transitions in access exclusive mode.

create schema weir_retired_3;
create schema weir_retired_3_caller;
create schema weir_retired_3_private;

-- The hand-written part of the unreleased migration that runs before any code changes. It brings
-- the tables from the last released format to what sql/ has.

-- The second migration left this behind if calls were waiting for it.
do $$
begin
  if to_regproc('weir_private.wake_workers') is not null then
    drop function weir_private.wake_workers;
  end if;
end
$$;

-- Format 1 let a row be inserted in any state that no transition charges for entering. Running
-- programs rely on that, so it is written into its definitions, until they are next defined.
update weir_private.lifecycles as l
set definition = l.definition || jsonb_build_object('insert_states', array(
  select s.state from jsonb_object_keys(l.definition -> 'states') as s (state)
  where s.state = l.initial or not exists (
    select from jsonb_each(l.definition -> 'transitions') as t
    where t.value ? 'costs' and t.value ->> 'to' = s.state
      and weir_private.from_states(l.definition, t.value) <> array[s.state]
  )
))
where current_setting('pgweir.old_version', true) = '1'
  and l.attached and not l.definition ? 'insert_states';

drop table weir_private.batch_items;

create index schedules_failed on weir_private.schedules (schedule_id) where status = 'failed';

-- What was spent and which jobs ended, in periods of ten minutes. See activity.sql.
create table weir_private.activity (
  period timestamptz primary key,
  totals jsonb not null  -- a list of objects with `measure`, `name` and `total`
);

-- What people have done to each target. See actions.sql.
create table weir_private.operator_actions (
  acted_at timestamptz not null,
  number bigint not null,
  topic text collate "C" not null,
  target text collate "C" not null,
  actor text not null,
  outcome text not null,
  primary key (topic, target, number)
);

create index operator_actions_recent on weir_private.operator_actions (acted_at);


alter table weir_private.jobs
add column belongs_to text collate "C",
add column started_at timestamptz,
add column group_id bigint,
add column follows_group bigint,
add column lacks_queue boolean,
add column lacks_priority boolean,
add column is_newly_buried boolean,
add column arg_notes jsonb,
add column tracestate text;

create index jobs_newly_buried on weir_private.jobs (job) where is_newly_buried;

create index jobs_unplaced on weir_private.jobs (job)
where (lacks_queue or lacks_priority) and (phase = 'ready' or phase = 'scheduled');

create index jobs_by_group on weir_private.jobs (group_id, phase, cancel_requested, job_id)
where group_id is not null;

alter table weir_private.periodic_jobs
drop column changed_at,
alter column seen_at drop not null,
add column max_delay interval,
add column is_paused boolean not null default false,
add column missed_since timestamptz,
add column belongs_to text collate "C";

create index periodic_jobs_due on weir_private.periodic_jobs (next_tick_at) where seen_at is null;

create index periodic_jobs_declared on weir_private.periodic_jobs (seen_at)
where seen_at is not null and missed_since is null;

-- Whoever ends a member, or closes the group, updates this row and then looks at the members. So
-- they take turns, and the last of them sees all that the others did.
create table weir_private.job_groups (
  group_id bigint primary key,  -- from the jobs' sequence
  created_at timestamptz not null,
  closed_at timestamptz,
  ended_at timestamptz,
  then_job_id bigint,
  on_failure_job_id bigint,
  is_cancelled boolean not null default false,
  is_undecided boolean not null default false,  -- it would have ended, but a member was being added
  belongs_to text collate "C" not null,
  then_job jsonb,  -- this and the next are items for weir.enqueue_jobs
  on_failure_job jsonb,
  removed jsonb not null default '{}',  -- how many members of each status have been deleted
  constraint only_closed_groups_end check (ended_at is null or closed_at is not null)
);

create index job_groups_ended on weir_private.job_groups (ended_at) where ended_at is not null;
create index job_groups_undecided on weir_private.job_groups (group_id) where is_undecided;

-- A row for each group that still takes members. Whoever adds one updates it. That may be in a long
-- transaction, so it is apart from the row that workers wait for.
create table weir_private.job_group_intakes (
  group_id bigint primary key,
  added_in xid8
);

-- The options that workers have declared for each job. Null leaves one at the queue's default.
create table weir_private.declared_jobs (
  job text collate "C" primary key,
  queue text collate "C",
  priority integer,
  max_attempts integer,
  backoff interval,
  declared_at timestamptz not null
);


drop index weir_private.jobs_new_by_dedupe_key;

create unique index jobs_new_by_dedupe_key on weir_private.jobs (dedupe_key, job, belongs_to)
where dedupe_key is not null and phase <= 'ready' and claim = 0;

alter table weir_private.receipt_secret add primary key (secret);
alter table weir_private.records alter column subject set statistics 1;

alter table weir_private.records add column children_in xid8;
alter table weir_private.history add column transfers jsonb;
alter table weir_private.lifecycles add column parent_test text;

alter table weir_private.transitions
drop column cost_amount, drop column cost_owner, drop column cost_bucket, drop column cost_spender,
add column legs text, add column parent text collate "C", add column requires_parent text[],
add column requires_children jsonb;

-- The text that the keys of a table's rows start with, for clients that make owners and actors from
-- rows. A regclass follows its table through a rename, and through a dump by its name.
create table weir_private.table_keys (
  relation regclass constraint table_keys_pkey primary key,
  prefix text collate "C" not null
);


-- Each sequence of ids goes on from where it is.
alter sequence weir_private.history_ids
minvalue -9223372036854775808 start with -9223372036854775808;

do $$
declare
  v_old record;
  v_next bigint;
begin
  for v_old in
    select * from (values ('jobs', 'job'), ('schedules', 'schedule'), ('redactions', 'redaction'))
      t (relation, noun)
  loop
    v_next := pg_catalog.nextval(
      pg_catalog.pg_get_serial_sequence('weir_private.' || v_old.relation, v_old.noun || '_id'));
    execute pg_catalog.format(
      'alter table weir_private.%1$s alter column %2$s_id drop identity; '
      'create sequence weir_private.%2$s_ids minvalue -9223372036854775808; '
      'alter sequence weir_private.%2$s_ids restart with %3$s', v_old.relation, v_old.noun, v_next);
  end loop;
end
$$;

-- What the work under a hold says it has used. It is written without the owner's lock, and deleted
-- once it is billed.
create table weir_private.usage_reports (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  used bigint not null constraint usage_is_not_negative check (used >= 0),  -- in all, so far
  is_final boolean not null,    -- the work has ended, so this need not wait for the hold to lapse
  occurred_at timestamptz,
  due_at timestamptz not null,  -- it is not billed before this
  description text,
  metadata jsonb,
  constraint usage_reports_pkey primary key (owner, hold_id)
) with (fillfactor = 50);

create index usage_reports_due on weir_private.usage_reports (due_at);

-- What a hold's work used and could not be charged. A row stays until it is paid.
create table weir_private.unpaid_usage (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null constraint unpaid_is_positive check (amount > 0),
  spender text[] collate "C",
  occurred_at timestamptz not null,
  description text,
  metadata jsonb,
  constraint unpaid_usage_pkey primary key (owner, hold_id)
);

-- What the books need besides the ledger.

-- One row: the instant before which no report changes.
create table weir_private.credit_books (
  closed_until timestamptz constraint credit_books_pkey primary key
);

insert into weir_private.credit_books (closed_until) values ('-infinity');

-- How far each closing has got, so that one that was interrupted goes on from there.
create table weir_private.closings (
  until timestamptz constraint closings_pkey primary key,
  closed_by text not null,
  after_owner text collate "C",
  finished_at timestamptz
);

-- The entries that have a `counts_at`, by the instant under which usage reports show them.
create table weir_private.late_entries (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  reported_at timestamptz not null,
  entry_id bigint not null,
  constraint late_entries_pkey primary key (owner, bucket, reported_at, entry_id)
);

-- Credit that was there from `since` to `until` and expired unused. It pays for work of that time
-- which is billed late. A row with a calendar stands for idle periods, which each lost `amount`.
create table weir_private.unused_credit (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  until timestamptz not null,
  grant_id bigint not null,
  since timestamptz not null,
  amount bigint not null constraint unused_is_not_negative check (amount >= 0),
  anchor timestamptz,
  every interval,
  time_zone text,
  constraint unused_credit_pkey primary key (owner, bucket, until, grant_id, since)
);

-- What a late spend has taken of that, and not had refunded.
create table weir_private.revived_credit (
  owner text collate "C" not null,
  entry_id bigint not null,
  until timestamptz not null,
  grant_id bigint not null,
  since timestamptz not null,
  amount bigint not null constraint revived_is_not_negative check (amount >= 0),
  constraint revived_credit_pkey primary key (owner, entry_id, until, grant_id, since)
);

-- Additions with a `starts_at`. The entry that one becomes refers to its `addition_id`.
create table weir_private.scheduled_credits (
  owner text collate "C" not null,
  addition_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null constraint scheduled_is_not_negative check (amount >= 0),
  is_waiting boolean not null,
  created_at timestamptz not null,
  starts_at timestamptz not null,
  expires_at timestamptz,
  priority integer not null,
  category text,
  description text,
  metadata jsonb,
  constraint scheduled_credits_pkey primary key (owner, addition_id)
);

create index scheduled_credits_due on weir_private.scheduled_credits (starts_at) where is_waiting;

create table weir_private.allowance_watches (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  share numeric not null,
  job text collate "C" not null,
  reached_until timestamptz,  -- as in budget_watches
  constraint allowance_watches_pkey primary key (owner, bucket, share, job)
);

-- Named plans, and who is on them.

create table weir_private.plans (
  plan text collate "C" constraint plans_pkey primary key,
  revision integer not null constraint plan_revision_is_positive check (revision > 0),
  definition jsonb not null,
  terms jsonb not null,          -- its allowances and budgets, in the ledger's units
  terms_since integer not null,  -- the revision that last changed those
  terms_at timestamptz not null,
  on_change text not null,       -- how that change reaches the subscribers
  rate_names text[] not null     -- of all its revisions, since open tickets may name any
);

-- What of a plan is read as it stands: its rates, slots and values.
create table weir_private.plan_limits (
  plan text collate "C" not null,
  kind text not null constraint limit_has_a_kind check (kind in ('rates', 'slots', 'values')),
  name text collate "C" not null,
  max bigint not null,
  per interval,
  prefix text,
  constraint plan_limits_pkey primary key (plan, kind, name)
);

-- `plan` is in force from `starts_at` on, and `earlier_plan` until then. Null is no plan.
create table weir_private.subscriptions (
  owner text collate "C" constraint subscriptions_pkey primary key,
  plan text collate "C",
  earlier_plan text collate "C",
  starts_at timestamptz not null,
  as_of timestamptz not null,       -- of the last change that was applied
  anchor timestamptz not null,      -- of its periods, unless the plan has its own
  terms_since integer,              -- of the terms that were carried to this owner
  budgets_due_at timestamptz        -- when the plan's budgets are to replace the present ones
);

create index subscriptions_by_terms on weir_private.subscriptions (plan, terms_since);

create index subscriptions_due
on weir_private.subscriptions (budgets_due_at) where budgets_due_at is not null;

create table weir_private.subscription_changes (
  owner text collate "C" not null,
  change_id bigint not null,
  plan text collate "C",
  as_of timestamptz not null,
  on_change text not null,
  created_at timestamptz not null,
  starts_at timestamptz not null,
  constraint subscription_changes_pkey primary key (owner, change_id)
);

-- The budgets of an owner's plan. One with a `prefix` becomes a budget of each spender that it
-- matches, when that first spends.
create table weir_private.planned_budgets (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  prefix text collate "C" not null,  -- '' for the whole owner
  every interval not null,
  months integer not null,
  max bigint not null,
  anchor timestamptz not null,
  time_zone text not null,
  constraint planned_budgets_pkey primary key (owner, bucket, prefix, every, months)
);

-- The id at which a budget was last cleared. It outlasts a plan that lacks the budget.
create table weir_private.cleared_budgets (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  path text collate "C" not null,
  every interval not null,
  months integer not null,
  counts_after bigint not null,
  constraint cleared_budgets_pkey primary key (owner, bucket, path, every, months)
);


-- Citus sends its workers the whole text that a statement came in, and a constraint only by itself.
do $$
begin
  alter table weir_private.lease_holders add column belongs_to text, add column max_holders bigint;
  alter table weir_private.breakers add column max_failures bigint;
  alter table weir_private.rate_buckets
  add column max_hits bigint, add column was_nearly_full boolean;
  create index rate_buckets_nearly_full on weir_private.rate_buckets (key) where was_nearly_full;
  create index credit_entries_by_time on weir_private.credit_entries
  using brin (created_at) with (autosummarize = on);
  alter table weir_private.credit_holds drop constraint hold_is_positive;
  alter table weir_private.credit_holds
  add constraint hold_is_not_negative check (amount >= 0) not valid;
  alter table weir_private.credit_holds add column used bigint, add column is_provisional boolean;
  alter table weir_private.credit_entries
  add column occurred_at timestamptz, add column counts_at timestamptz, add column category text,
  add column rolled_over bigint;
  alter table weir_private.credit_grants
  add column priority integer not null default 50, add column category text,
  add column period_start timestamptz;
  drop index weir_private.credit_grants_in_line;
  create index credit_grants_in_line
  on weir_private.credit_grants (owner, bucket, priority, expires_at, grant_id) where live;
  alter table weir_private.credit_draws add column place integer;
  alter table weir_private.credit_watches
  add column repeat_every interval, add column fired_at timestamptz;
  alter table weir_private.credit_budgets add column from_plan boolean;
  alter table weir_private.credit_allowances
  add column overage_max bigint, add column period_rollover_max bigint,
  add column period_overage_max bigint, add column overage bigint, add column counts_after bigint,
  add column reset_anchor timestamptz, add column from_plan boolean, add column rolls_after bigint;
end
$$;

update weir_private.credit_budgets set from_plan = false;

update weir_private.credit_allowances
set overage_max = 0, period_rollover_max = rollover_max, period_overage_max = 0, overage = 0,
    counts_after = 0, from_plan = false;

-- A cancelled allowance now keeps its grant until its period has ended, and has none after that.
do $$
declare
  v_now timestamptz := weir_private.now();
begin
  update weir_private.credit_allowances a
  set grant_id = null, granted = 0, period_amount = 0, rollover = 0, used_earlier = 0
  where a.cancelled and a.period_end <= v_now;
  update weir_private.credit_grants g set renews = true from weir_private.credit_allowances a
  where a.cancelled and g.owner = a.owner and g.grant_id = a.grant_id;
  update weir_private.credit_owners o set due_at = '-infinity'
  where exists (select from weir_private.credit_allowances a
                where a.owner = o.owner and a.cancelled and a.grant_id is not null);

  alter table weir_private.credit_budgets alter column from_plan set not null;
  alter table weir_private.credit_allowances
  alter column overage_max set not null, alter column period_rollover_max set not null,
  alter column period_overage_max set not null, alter column overage set not null,
  alter column counts_after set not null, alter column from_plan set not null;
end
$$;

-- The calls that wait for this upgrade could not even be planned on the new columns. So the old
-- table stays for them to fail on, until drop_leftovers.
-- What one admission took. The caller's ticket is `ticket_id` followed by `secret`. With an
-- idempotency key or a holder the id is a hash of that, so the primary key also finds the request.
create table weir_private.ticket (
  ticket_id text collate "C" constraint ticket_pkey primary key,  -- 32 hex digits
  secret uuid not null,
  expires_at timestamptz not null,
  sweep_at timestamptz,  -- when the sweep is to correct the rates to `costs`, if it is to
  request jsonb,         -- kept, as are `holder` and `limits`, only with an idempotency key
  holder text collate "C",
  hold_id bigint,        -- null if the request named no credits
  hits jsonb not null,   -- in lock order: key, per, cost, ends_at, generation
  slots jsonb not null,  -- in lock order: key, token
  limits jsonb,          -- the first answer's
  settlement jsonb,      -- the answer that a repeat gets; null while it is pending
  owner text collate "C",
  bucket text collate "C",
  spender text[] collate "C",
  reserved bigint,
  unit numeric,          -- the caller's figure for 1 in the ledger; null unless it is money
  -- The last report, or the settlement.
  used bigint constraint ticket_use_is_not_negative check (used >= 0),
  costs bigint[],        -- in the order of `hits`
  is_settled boolean not null default false
) with (fillfactor = 70);

create index ticket_by_expiry on weir_private.ticket (expires_at);

create index ticket_due on weir_private.ticket (sweep_at) where sweep_at is not null;


comment on table weir_private.tickets is 'Retired.';

-- A ticket's request, and the figures that it was settled with, become columns.
insert into weir_private.ticket (
  ticket_id, secret, expires_at, request, holder, hold_id, hits, slots, limits, settlement, owner,
  bucket, spender, reserved, unit, used, costs, is_settled
)
select
  replace(t.ticket_id::text, '-', '') as ticket_id, t.secret, t.expires_at, t.request, t.holder,
  t.hold_id, t.hits, t.slots, t.limits, t.settlement, need.owner, need.bucket, need.spender,
  need.amount, need.unit, div((t.settled_as -> 'credits')::numeric, coalesce(need.unit, 1)) as used,
  translate(t.settled_as ->> 'costs', '[]', '{}')::bigint[] as costs,
  t.settled_as is not null as is_settled
from weir_private.tickets as t, weir_private.credit_need_in(t.request, locking => false) as need;

-- An open ticket that reserved nothing gets the empty hold that it will be billed to.
do $$
declare
  v_ticket record;
  v_id bigint;
begin
  for v_ticket in
    select t.*, old.description, old.metadata
    from weir_private.ticket t join weir_private.tickets old on old.ticket_id = t.ticket_id::uuid
    where t.reserved = 0 and not t.is_settled
  loop
    v_id := weir_private.lock_owner(v_ticket.owner);
    perform weir_private.note_rule(v_ticket.owner, v_ticket.bucket, 'holds', true);
    insert into weir_private.credit_holds (
      owner, hold_id, bucket, amount, description, metadata, created_at, expires_at, spender)
    values (
      v_ticket.owner, v_id, v_ticket.bucket, 0, v_ticket.description, v_ticket.metadata,
      least(weir_private.now(), v_ticket.expires_at), v_ticket.expires_at, v_ticket.spender);
    update weir_private.ticket set hold_id = v_id where ticket_id = v_ticket.ticket_id;
  end loop;
end
$$;


alter function weir.add_credits set schema weir_retired_3;
alter function weir.add_money set schema weir_retired_3;
alter function weir.credit_usage set schema weir_retired_3;
alter function weir.enqueue_job set schema weir_retired_3;
alter function weir.record_failure set schema weir_retired_3;
alter function weir.redact_credits set schema weir_retired_3;
alter function weir.renew_jobs set schema weir_retired_3;
alter function weir.revoke_grant set schema weir_retired_3;
alter function weir.run_calls set schema weir_retired_3;
alter function weir.set_allowance set schema weir_retired_3;
alter function weir.tick_periodic_job set schema weir_retired_3;
alter function weir.unfreeze_subject set schema weir_retired_3;
alter function weir.watch_credits set schema weir_retired_3;
alter function weir_caller.run_calls set schema weir_retired_3_caller;
alter function weir_private.account_without set schema weir_retired_3_private;
alter function weir_private.add_lease_holder set schema weir_retired_3_private;
alter function weir_private.allowance_now set schema weir_retired_3_private;
alter function weir_private.allowance_to_change set schema weir_retired_3_private;
alter function weir_private.asks_user_code set schema weir_retired_3_private;
alter function weir_private.balance_after_expiries set schema weir_retired_3_private;
alter function weir_private.batch_account set schema weir_retired_3_private;
alter function weir_private.carried set schema weir_retired_3_private;
alter function weir_private.carried_item set schema weir_retired_3_private;
alter function weir_private.carry set schema weir_retired_3_private;
alter function weir_private.carry_account set schema weir_retired_3_private;
alter function weir_private.carry_out set schema weir_retired_3_private;
alter function weir_private.catch_up set schema weir_retired_3_private;
alter function weir_private.change_credits set schema weir_retired_3_private;
alter function weir_private.change_money set schema weir_retired_3_private;
alter function weir_private.charge_ticket set schema weir_retired_3_private;
alter function weir_private.check_cost set schema weir_retired_3_private;
alter function weir_private.check_watches set schema weir_retired_3_private;
alter function weir_private.correct_rates set schema weir_retired_3_private;
alter function weir_private.count_spending set schema weir_retired_3_private;
alter function weir_private.cover_debt set schema weir_retired_3_private;
alter function weir_private.credit_need_in set schema weir_retired_3_private;
alter function weir_private.denials_for set schema weir_retired_3_private;
alter function weir_private.due_expiries set schema weir_retired_3_private;
alter function weir_private.due_renewals set schema weir_retired_3_private;
alter function weir_private.expiry_of_grant set schema weir_retired_3_private;
alter function weir_private.fail_waiting_calls set schema weir_retired_3_private;
alter function weir_private.fund_allowance set schema weir_retired_3_private;
alter function weir_private.held_excess set schema weir_retired_3_private;
alter function weir_private.judge_batch_hits set schema weir_retired_3_private;
alter function weir_private.judge_transition set schema weir_retired_3_private;
alter function weir_private.keyed_ticket_id set schema weir_retired_3_private;
alter function weir_private.left_of_addition set schema weir_retired_3_private;
alter function weir_private.live_grants set schema weir_retired_3_private;
alter function weir_private.lock_bucket set schema weir_retired_3_private;
alter function weir_private.lock_keyed_ticket set schema weir_retired_3_private;
alter function weir_private.lock_payers set schema weir_retired_3_private;
alter function weir_private.lock_rates set schema weir_retired_3_private;
alter function weir_private.lock_ticket set schema weir_retired_3_private;
alter function weir_private.lock_tickets_of set schema weir_retired_3_private;
alter function weir_private.may_be_in_batch set schema weir_retired_3_private;
alter function weir_private.note_use set schema weir_retired_3_private;
alter function weir_private.open_grant set schema weir_retired_3_private;
alter function weir_private.paid_earlier set schema weir_retired_3_private;
alter function weir_private.pay_from_grants set schema weir_retired_3_private;
alter function weir_private.payable set schema weir_retired_3_private;
alter function weir_private.phase_at set schema weir_retired_3_private;
alter function weir_private.plan_undo set schema weir_retired_3_private;
alter function weir_private.post_entry set schema weir_retired_3_private;
alter function weir_private.post_expiry set schema weir_retired_3_private;
alter function weir_private.post_to_grant set schema weir_retired_3_private;
alter function weir_private.progress_findings set schema weir_retired_3_private;
alter function weir_private.read_clock_while_planning set schema weir_retired_3_private;
alter function weir_private.recall_use set schema weir_retired_3_private;
alter function weir_private.record_draw set schema weir_retired_3_private;
alter function weir_private.record_move set schema weir_retired_3_private;
alter function weir_private.record_renewal set schema weir_retired_3_private;
alter function weir_private.redact_entries set schema weir_retired_3_private;
alter function weir_private.redact_ledger set schema weir_retired_3_private;
alter function weir_private.refund_charges set schema weir_retired_3_private;
alter function weir_private.refuse_transfer set schema weir_retired_3_private;
alter function weir_private.reject_disturbed_batch set schema weir_retired_3_private;
alter function weir_private.reject_old_call set schema weir_retired_3_private;
alter function weir_private.reject_settled_ticket set schema weir_retired_3_private;
alter function weir_private.renewed set schema weir_retired_3_private;
alter function weir_private.resize_allowance set schema weir_retired_3_private;
alter function weir_private.return_to_grants set schema weir_retired_3_private;
alter function weir_private.run_call set schema weir_retired_3_private;
alter function weir_private.run_calls set schema weir_retired_3_private;
alter function weir_private.save_window set schema weir_retired_3_private;
alter function weir_private.spell_of set schema weir_retired_3_private;
alter function weir_private.spend_from set schema weir_retired_3_private;
alter function weir_private.spending set schema weir_retired_3_private;
alter function weir_private.store_account set schema weir_retired_3_private;
alter function weir_private.store_carried set schema weir_retired_3_private;
alter function weir_private.store_periodic_job set schema weir_retired_3_private;
alter function weir_private.store_window set schema weir_retired_3_private;
alter function weir_private.sweep_credits set schema weir_retired_3_private;
alter function weir_private.tables_of set schema weir_retired_3_private;
alter function weir_private.take_charge set schema weir_retired_3_private;
alter function weir_private.take_from_grants set schema weir_retired_3_private;
alter function weir_private.take_lease set schema weir_retired_3_private;
alter function weir_private.take_needs set schema weir_retired_3_private;
alter function weir_private.ticket_kept_until set schema weir_retired_3_private;
alter function weir_private.true_costs set schema weir_retired_3_private;
alter function weir_private.verdict set schema weir_retired_3_private;
alter function weir_private.with_error set schema weir_retired_3_private;
alter function weir_private.with_hits set schema weir_retired_3_private;
alter function weir_private.with_ticket set schema weir_retired_3_private;
alter function weir_private.write_capture set schema weir_retired_3_private;
alter type weir_private.charge set schema weir_retired_3_private;
alter type weir_private.facts set schema weir_retired_3_private;
alter type weir_private.renewal set schema weir_retired_3_private;
alter view weir_private.additions set schema weir_retired_3_private;

alter function weir_private.open_schedule set schema weir_retired_3_private;
alter function weir_private.read_facts set schema weir_retired_3_private;
alter function weir_private.restored_row_denials set schema weir_retired_3_private;
alter function weir_private.rule_denials set schema weir_retired_3_private;
alter function weir_private.start_rollback set schema weir_retired_3_private;
alter function weir_private.time_denials set schema weir_retired_3_private;

set local citus.enable_ddl_propagation = off;

create or replace function weir.schema_version() returns integer
language sql stable
return 3;

create or replace function weir_private.duration_text(duration interval) returns text
language plpgsql stable set intervalstyle = 'postgres' as $$
begin
  return replace(duration::text, 'mon', 'month');
end
$$;

create function weir.read_clock() returns timestamptz
language sql security definer set search_path = pg_catalog, pg_temp
return weir_private.now();

comment on function weir.read_clock is 'The time that pgweir goes by, which a test can move.';

create function weir_private.skip_ids(ids regclass) returns bigint
language plpgsql as $$
begin
  return setval(ids, (extract(epoch from weir_private.now()) * 1000000)::bigint);
end
$$;

create function weir_private.first_id_after_move(ids regclass) returns bigint
language plpgsql as $$
declare
  v_id bigint;
begin
  perform pg_advisory_xact_lock('pg_class'::regclass::integer, ids::integer);
  v_id := nextval(ids);
  return case when v_id > 0 then v_id else weir_private.skip_ids(ids) end;
end
$$;

create function weir_private.next_id(ids regclass) returns bigint
language sql
return coalesce(nullif(greatest(nextval(ids), 0), 0), weir_private.first_id_after_move(ids));

create or replace function weir.parse_duration(value text) returns interval
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' as $$
declare
  v_problem text;
begin
  -- The usual forms are always right, and so are spared the subtransaction of a closer look.
  if value !~ '^([0-9]{1,7}([.][0-9]{1,6})? (second|minute|hour|day)s?|[0-9]{2}(:[0-5][0-9]){2})$'
  then
    v_problem := weir_private.duration_problem(value);
  end if;
  if v_problem is not null then
    perform weir_private.bad_argument('invalid_duration', v_problem);
  end if;
  return value::interval;
end
$$;

create function weir.format_duration(duration interval) returns text
language sql stable
return (
  select
    coalesce(
      string_agg(count || ' ' || unit || repeat('s', (count <> 1)::integer), ' ' order by place),
      case when duration is not null then '0 seconds' end
    )
  from unnest('{year,month,day,hour,minute,second}'::text[]) with ordinality as units (unit, place),
    lateral (select date_part(unit, duration)::numeric) as parts (count)
  where count <> 0
);

comment on function weir.format_duration is
'A duration in words, such as "1 month" or "2 hours 30 minutes", which weir.parse_duration reads.';

create function weir_private.instant_in(item jsonb, key text) returns timestamptz
language plpgsql as $$
begin
  if item ->> key !~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]+ ?(Z|[+-][0-9:]+)$' then
    perform weir_private.bad_argument(
      'invalid_instant',
      format('%s must be an instant with its zone, such as "2030-01-31T12:00:00Z", not %s', key,
             weir_private.quoted(item ->> key)),
      jsonb_build_object('argument', key));
  end if;
  return case when item ->> key is not null
    then weir_private.valid_instant(key, (item ->> key)::timestamptz) end;
end
$$;

create or replace function weir_private.lock_configuration() returns void
language plpgsql as $$
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  insert into weir_private.settings (only_row) values (true)
  on conflict (only_row) do update set only_row = true;
end
$$;

create function weir_private.level_monitor() returns text language sql return 'monitor';

create function weir_private.can_manage(caller name) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return has_function_privilege(caller, 'weir_private.level_manage()', 'execute');
end
$$;

create or replace function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not weir_private.can_manage(caller) then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;

create function weir_private.level_holder(caller name) returns text
language plpgsql stable as $$
begin
  return coalesce((
    select holder from pg_proc marker, aclexplode(marker.proacl) item,
                       pg_get_userbyid(item.grantee) holder
    where marker.oid = 'weir_private.level_use()'::regprocedure
      and item.grantee <> 0 and pg_has_role(caller, item.grantee, 'usage')
    order by item.grantee = marker.proowner desc, holder = caller desc, holder limit 1), caller);
end
$$;

create function weir_private.may_handle(caller name, belongs_to text) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return belongs_to is not distinct from caller or weir_private.can_manage(caller) or (
    has_function_privilege(caller, 'weir_private.level_use()', 'execute') and (
      belongs_to is null or pg_has_role(caller, to_regrole(quote_ident(belongs_to)), 'member')
    )) is true;
end
$$;

create function weir_private.grants_are_lost() returns boolean
language plpgsql immutable as $$
begin
  return has_function_privilege('public', 'weir_private.grants_are_lost()', 'execute');
end
$$;

create function weir_private.require_installer() returns void
language plpgsql as $$
declare
  v_role name := coalesce(nullif(current_setting('role'), 'none'), session_user);
begin
  perform weir_private.fail(
    '42501', 'access_denied',
    format('role %s has no level, since pgweir was restored without its grants; the installing '
           'role must grant the levels again', weir_private.quoted(v_role)),
    jsonb_build_object('role', v_role))
  from pg_namespace where nspname = 'weir' and not pg_has_role(v_role, nspowner, 'member');
end
$$;

create function weir_private.reject_zone(time_zone text) returns void
language sql as $$
  select weir_private.bad_argument(
    'unknown_time_zone',
    format('unknown time zone %s; use UTC or a name such as Europe/Berlin',
           weir_private.quoted(time_zone)),
    '{"argument": "time_zone"}')
$$;

create or replace function weir_private.valid_zone(time_zone text) returns text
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
  perform weir_private.reject_zone(time_zone);
  return null;
end
$$;

create function weir_private.full_until(
  hits bigint[], ends timestamptz[], max_hits bigint, at timestamptz
) returns timestamptz
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_window weir_private.rate_buckets;
begin
  v_window.hits := hits;
  v_window.ends := ends;
  return (weir_private.judge_hits(v_window, max_hits, 1, at)).retry_at;
end
$$;

create function weir_private.is_nearly_full(result weir.rate_result) returns boolean
language sql immutable
return (result).remaining <= (result).max_hits / 10;

create function weir_private.with_hits(
  recent weir_private.rate_buckets, cost bigint, at timestamptz,
  result weir.rate_result default null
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
  recent.max_hits := coalesce(result.max_hits, recent.max_hits);
  if weir_private.is_nearly_full(result) then
    recent.was_nearly_full := true;
  end if;
  return recent;
end
$$;

create function weir_private.lock_window(rate weir_private.rate_limit)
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

create function weir_private.save_window(recent weir_private.rate_buckets)
returns weir_private.rate_buckets language plpgsql as $$
begin
  update weir_private.rate_buckets b
  set hits = recent.hits, ends = recent.ends, max_hits = recent.max_hits,
      was_nearly_full = recent.was_nearly_full
  where b.key = recent.key and b.per = recent.per;
  return recent;
end
$$;

create function weir_private.pull_back(recent weir_private.rate_buckets, at timestamptz)
returns weir_private.rate_buckets language plpgsql as $$
begin
  select array_agg(s.hits order by s.ends_at), array_agg(s.ends_at order by s.ends_at)
  into recent.hits, recent.ends
  from (select least(ends_at, weir_private.add_utc(at, recent.per)), sum(hits)::bigint
        from unnest(recent.ends, recent.hits) slice (ends_at, hits) group by 1) s (ends_at, hits);
  return weir_private.save_window(recent);
end
$$;

create function weir_private.is_ahead(recent weir_private.rate_buckets, at timestamptz)
returns boolean language sql immutable
return (recent).ends[cardinality((recent).ends)] > weir_private.add_utc(at, (recent).per);

create or replace function weir_private.spend_one(rate weir_private.rate_limit) returns weir.rate_result
language plpgsql as $$
declare
  v_window weir_private.rate_buckets := weir_private.lock_window(rate);
  v_now timestamptz := weir_private.now();
  v_result weir.rate_result;
begin
  if weir_private.is_ahead(v_window, v_now) then
    v_window := weir_private.pull_back(v_window, v_now);
  end if;
  v_result := weir_private.judge_hits(v_window, rate.max_hits, rate.cost, v_now);
  if v_result.ok then
    v_result.remaining := v_result.remaining - rate.cost;
    v_window := weir_private.save_window(
      weir_private.with_hits(v_window, rate.cost, v_now, v_result));
    v_result.reset_at := v_window.ends[cardinality(v_window.ends)];
  end if;
  return v_result;
end
$$;

create or replace function weir_private.correct_hits(
  rate weir_private.rate_limit, change bigint, ends_at timestamptz, generation uuid
) returns void language plpgsql as $$
declare
  v_window weir_private.rate_buckets := weir_private.lock_window(rate);
  v_now timestamptz := weir_private.now();
  v_result weir.rate_result;
begin
  if v_now < ends_at and v_window.generation is not distinct from generation then
    v_window := weir_private.with_slice_changed(v_window, ends_at, change);
  elsif change > 0 then
    v_window := weir_private.with_hits(v_window, change, v_now);
  else
    return;
  end if;
  if change > 0 then
    v_result := weir_private.judge_hits(v_window, v_window.max_hits, 1, v_now);
    v_window.was_nearly_full :=
      nullif(v_window.was_nearly_full or weir_private.is_nearly_full(v_result), false);
  end if;
  v_window := weir_private.save_window(v_window);
end
$$;

create function weir_private.read_window(rate weir_private.rate_limit)
returns weir_private.rate_buckets language plpgsql stable as $$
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
  return v_window;
end
$$;

create or replace function weir_private.peek_rate_limit(rate weir_private.rate_limit) returns weir.rate_result
language plpgsql stable as $$
begin
  return weir_private.judge_hits(
    weir_private.read_window(rate), rate.max_hits, rate.cost, weir_private.now());
end
$$;

create or replace function weir_private.move_windows(starts jsonb) returns void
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
  insert into weir_private.rate_buckets (
    key, per, sweep_at, hits, ends, generation, max_hits, was_nearly_full)
  select s.value || substr(w.key, length(s.key) + 1), w.per, w.sweep_at, w.hits, w.ends,
         w.generation, w.max_hits, w.was_nearly_full
  from unnest(v_windows) w join jsonb_each_text(starts) s on starts_with(w.key, s.key);
end
$$;

create or replace function weir_private.merged_rate_limits(rates weir_private.rate_limit[])
returns weir_private.rate_limit[] language plpgsql immutable as $$
begin
  for i in 2 .. cardinality(rates) loop
    if rates[i - 1].key >= rates[i].key then
      return array(
        select weir_private.valid_rate_limit(r.key, min(r.max_hits), r.per, sum(r.cost)::bigint)
        from unnest(rates) r group by r.key, r.per order by r.key, r.per);
    end if;
  end loop;
  return rates;
end
$$;

create or replace function weir_private.spend_all(rates weir_private.rate_limit[]) returns weir.rate_result
language plpgsql as $$
declare
  v_rates weir_private.rate_limit[] := weir_private.merged_rate_limits(rates);
  v_counted record := weir_private.count_hits(v_rates, weir_private.lock_windows(v_rates, false));
  v_verdict weir.rate_result := weir_private.combined(v_counted.results);
begin
  if v_verdict.ok then
    perform weir_private.save_windows(v_counted.changed);
  end if;
  return v_verdict;
end
$$;

create or replace function weir_private.create_free_windows(rates weir_private.rate_limit[]) returns void
language plpgsql set lock_timeout = '2ms' as $$
begin
  perform weir_private.lock_window(rate) from unnest(rates) rate;
exception when lock_not_available then
  if cardinality(rates) > 1 then
    perform weir_private.create_free_windows(rates[:cardinality(rates) / 2]);
    perform weir_private.create_free_windows(rates[cardinality(rates) / 2 + 1:]);
  end if;
end
$$;

create or replace function weir_private.lock_windows(rates weir_private.rate_limit[], skip_locked boolean)
returns weir_private.rate_buckets[] language plpgsql as $$
declare
  v_windows weir_private.rate_buckets[] := array[]::weir_private.rate_buckets[];
begin
  if skip_locked is not true then
    for i in 1 .. coalesce(cardinality(rates), 0) loop
      v_windows[i] := weir_private.lock_window(rates[i]);
    end loop;
    return v_windows;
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

create function weir_private.count_hits(
  rates weir_private.rate_limit[], windows weir_private.rate_buckets[],
  places integer[] default null,
  out unspent weir.rate_result[],          -- each hit's result, with the figures from before it
  out results weir.rate_result[],          -- the same, with the figures from after it
  out changed weir_private.rate_buckets[]  -- for save_windows
) language plpgsql as $$
declare
  v_place integer;
  v_rate weir_private.rate_limit;
  v_window weir_private.rate_buckets;
  v_times timestamptz[];
  v_result weir.rate_result;
begin
  unspent := array_fill(v_result, array[cardinality(rates)]);
  results := unspent;
  for i in 1 .. cardinality(rates) loop
    v_rate := rates[i];
    v_place := coalesce(places[i], i);
    v_window := coalesce(changed[v_place], windows[v_place]);
    continue when v_window.key is null;
    v_times[v_place] := coalesce(v_times[v_place], weir_private.now_for(v_rate.key));
    if weir_private.is_ahead(v_window, v_times[v_place]) then
      v_window := weir_private.pull_back(v_window, v_times[v_place]);
    end if;
    v_result := weir_private.judge_hits(v_window, v_rate.max_hits, v_rate.cost, v_times[v_place]);
    unspent[i] := v_result;
    if v_result.ok then
      v_result.remaining := v_result.remaining - v_rate.cost;
      v_window := weir_private.with_hits(v_window, v_rate.cost, v_times[v_place], v_result);
      changed[v_place] := v_window;
      v_result.reset_at := v_window.ends[cardinality(v_window.ends)];
    end if;
    results[i] := v_result;
  end loop;
end
$$;

create or replace function weir_private.save_windows(windows weir_private.rate_buckets[]) returns void
language plpgsql as $$
begin
  insert into weir_private.rate_buckets (key, per, sweep_at, hits, ends, max_hits, was_nearly_full)
  select w.key, w.per, w.sweep_at, w.hits, w.ends, w.max_hits, w.was_nearly_full
  from unnest(windows) w where w.key is not null
  on conflict on constraint rate_buckets_pkey do update
    set hits = excluded.hits, ends = excluded.ends, max_hits = excluded.max_hits,
        was_nearly_full = excluded.was_nearly_full;
end
$$;

create or replace function weir.spend_rate_limit_batch(hits jsonb, skip_locked boolean default false)
returns setof json
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_rates weir_private.rate_limit[] := weir_private.parse_hits('hits', 'hit', hits);
  v_firsts weir_private.rate_limit[];  -- one hit of each window, in lock order
  v_ranks integer[];                   -- for each hit, the place of its window in that order
  v_counted record;
begin
  select array_agg(v_rates[h.place] order by h.rank) filter (where h.is_first),
         array_agg(h.rank order by h.place)
  into v_firsts, v_ranks
  from (select r.ordinality::integer as place, dense_rank() over by_window as rank,
               rank() over by_window = row_number() over by_window as is_first
        from unnest(v_rates) with ordinality r
        window by_window as (order by r.key, r.per)) h;
  v_counted :=
    weir_private.count_hits(v_rates, weir_private.lock_windows(v_firsts, skip_locked), v_ranks);
  perform weir_private.save_windows(v_counted.changed);
  return query
  select case when r.ok is not null then to_json(r) end from unnest(v_counted.results) r;
end
$$;

create or replace function weir_private.lease_full_until(key text, slots bigint, at timestamptz)
returns timestamptz language plpgsql as $$
begin
  perform from weir_private.lease_holders h
  where h.key = lease_full_until.key offset slots - 1 limit 1;
  if not found then
    return null;
  end if;
  -- A holder that looks lapsed may have an uncommitted renewal. Deleting its row waits for that
  -- renewal, where merely ignoring the row would give its slot away.
  delete from weir_private.lease_holders h
  where h.key = lease_full_until.key and h.expires_at <= at;
  return (select r.retry_at from weir_private.lease_room(key, slots, at) r);
end
$$;

create function weir_private.add_lease_holder(
  key text, slots bigint, token bigint, at timestamptz, expires_at timestamptz,
  belongs_to text default null
) returns void language plpgsql as $$
begin
  belongs_to := coalesce(belongs_to, current_user);
  insert into weir_private.lease_holders (
    key, token, acquired_at, expires_at, belongs_to, max_holders)
  values (key, token, at, expires_at, belongs_to, slots);
end
$$;

create function weir_private.take_lease(
  key text, ttl interval, slots integer, caller name, raising boolean
) returns weir.lease_result
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
    perform weir_private.add_lease_holder(
      v_key, v_slots, v_token, v_now, v_result.expires_at, weir_private.level_holder(caller));
  elsif raising then
    perform weir_private.refuse('WR005', weir_private.lease_denial(v_key, v_result.retry_at));
  end if;
  return v_result;
end
$$;

create function weir_caller.acquire_lease(key text, ttl interval, slots integer, raising boolean)
returns weir.lease_result language sql
return weir_private.take_lease(key, ttl, slots, current_user, raising);

create or replace function weir.try_acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result language plpgsql rows 1 as $$
begin
  return next weir_caller.acquire_lease(key, ttl, slots, raising => false);
end
$$;

create or replace function weir.acquire_lease(key text, ttl interval, slots integer default 1)
returns setof weir.lease_result language plpgsql rows 1 as $$
begin
  return next weir_caller.acquire_lease(key, ttl, slots, raising => true);
end
$$;

create function weir_private.lock_own_lease(key text, token bigint, caller name) returns boolean
language plpgsql as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_token bigint := weir_private.valid_number('token', token, -9223372036854775808);
  v_holder weir_private.lease_holders;
begin
  select * into v_holder from weir_private.lease_holders h
  where h.key = v_key and h.token = v_token for update;
  return found and v_holder.expires_at > weir_private.now()
    and weir_private.may_handle(caller, v_holder.belongs_to);
end
$$;

create function weir_private.renew_lease(key text, token bigint, ttl interval, caller name)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_expires_at timestamptz;
begin
  if not weir_private.lock_own_lease(key, token, caller) then
    return false;
  end if;
  v_expires_at := weir_private.add_utc(weir_private.now(), v_ttl);
  update weir_private.lease_holders h set expires_at = v_expires_at
  where h.key = renew_lease.key and h.token = renew_lease.token;
  return true;
end
$$;

create function weir_caller.renew_lease(key text, token bigint, ttl interval)
returns boolean language sql
return weir_private.renew_lease(key collate "C", token, ttl, current_user);

create or replace function weir.renew_lease(key text, token bigint, ttl interval) returns boolean
language plpgsql as $$
begin
  return weir_caller.renew_lease(key, token, ttl);
end
$$;

comment on function weir.renew_lease is
'Makes a lease last `ttl` from now. Returns false if it has lapsed or been released, or if it is
another role''s and the caller lacks the manage level.';

create function weir_private.remove_lease_holder(key text, token bigint) returns boolean
language plpgsql as $$
begin
  delete from weir_private.lease_holders h
  where h.key = remove_lease_holder.key and h.token = remove_lease_holder.token;
  return found;
end
$$;

create function weir_private.release_lease(key text, token bigint, caller name) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  if not weir_private.lock_own_lease(key, token, caller) then
    return false;
  end if;
  return weir_private.remove_lease_holder(key, token);
end
$$;

create function weir_caller.release_lease(key text, token bigint) returns boolean language sql
return weir_private.release_lease(key collate "C", token, current_user);

create or replace function weir.release_lease(key text, token bigint) returns boolean
language plpgsql as $$
begin
  return weir_caller.release_lease(key, token);
end
$$;

comment on function weir.release_lease is
'Frees a slot. Returns false if the lease had lapsed or been released, or if it is another role''s
and the caller lacks the manage level.';

set local citus.enable_ddl_propagation = on;

create or replace view weir.leases as
select
  key, case when (select weir_private.can_manage(current_user)) then token end as token,
  acquired_at, expires_at, max_holders as slots
from weir_private.lease_holders
where expires_at > (select weir_private.now());

comment on view weir.leases is
'The leases that are held now. `token` is null below the manage level.';

set local citus.enable_ddl_propagation = off;

create function weir.record_failure(key text, decay interval, max_failures bigint default null)
returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_decay interval := weir_private.valid_duration('decay', decay);
  v_max bigint := max_failures;
  v_now timestamptz := weir_private.now();
  v_failures bigint;
begin
  perform weir_private.valid_number('max_failures', coalesce(v_max, 1), 1);
  -- This only locks the key's row, so that the time is read after any wait.
  insert into weir_private.breakers as b (key, failures, decays_at, sweep_at)
  values (v_key, 0, v_now, weir_private.add_utc(v_now, v_decay))
  on conflict on constraint breakers_pkey do update set failures = b.failures;
  v_now := weir_private.now();

  update weir_private.breakers b
  set failures = case when v_now < b.decays_at then b.failures + 1 else 1 end,
      decays_at = weir_private.add_utc(v_now, v_decay), max_failures = v_max
  where b.key = v_key
  returning b.failures into v_failures;
  return v_failures;
end
$$;

comment on function weir.record_failure is
'Counts a failure, and returns the count. It returns to zero once `decay` passes without another.
`max_failures` only lets operators see that the breaker is open.';

set local citus.enable_ddl_propagation = on;

create or replace view weir.breakers as
select key, failures, decays_at, max_failures
from weir_private.breakers
where decays_at > (select weir_private.now());

set local citus.enable_ddl_propagation = off;

create function weir_private.job_status(phase weir_private.job_phase, cancel_requested boolean)
returns text language sql stable
return case
  when phase <= 'ready' then 'pending'
  when phase = 'skipped' and cancel_requested then 'cancelled'
  else phase::text
end;

set local citus.enable_ddl_propagation = on;

create or replace view weir.jobs as
select
  j.job_id, j.job, case when viewer.may_see then j.args end as args, j.queue,
  weir_private.job_status(j.phase, j.cancel_requested) as status,
  j.attempts,
  greatest(j.run_at, gate.opens_at) as run_at,
  case when viewer.may_see then j.errors -> -1 ->> 'error' end as last_error,
  j.priority, j.max_attempts,
  case when viewer.may_see then j.dedupe_key end as dedupe_key,
  case when viewer.may_see then j.limit_key end as limit_key,
  case when viewer.may_see then j.reason end as reason,
  j.worker, j.claim, j.claimed_until, j.created_at, j.finished_at,
  coalesce(case when viewer.may_see then j.errors end, '[]') as errors,
  -- Clients of format 1 call each row `result`, and a column of that name would take its place.
  case when viewer.may_see then j.result end as return_value,
  case when viewer.may_see then j.progress end as progress,
  j.cancel_requested, j.belongs_to, j.started_at, j.group_id,
  case
    when j.phase > 'ready' then null
    when j.queue in (select p.queue from weir_private.paused_queues as p)
      then 'its queue to be resumed'
    when j.phase = 'parked' and gate.waits_for ? 'rate' then 'room in a rate limit'
    when j.phase = 'parked' and gate.waits_for ? 'lease' then 'a key that another job holds'
    when j.phase = 'parked' then 'a breaker to close'
    when j.reason is not null then 'the end of a deferral'
    when j.phase = 'scheduled' and j.attempts > 0 then 'its next attempt'
    when j.phase = 'scheduled' then 'its time'
    when (
      select true from weir_private.declared_jobs as d
      where d.job = j.job
    ) then 'a worker'
    else 'a worker that declares it'
  end as waiting_for
from weir_private.jobs as j
left join weir_private.job_gates as gate
  on j.phase = 'parked' and (j.limit_key, j.job, j.queue) = (gate.limit_key, gate.job, gate.queue)
cross join lateral (
  select
    (select weir_private.can_manage(current_user))
    or weir_private.may_handle(current_user, j.belongs_to) as may_see
) as viewer;

comment on view weir.jobs is
'`status` is pending, running, completed, skipped, cancelled or buried. `reason` says why a job was
skipped or deferred. `errors` has the last twenty. `max_attempts` is null until the first claim if
it was left to the worker. `return_value` is a completed job''s result, and `progress` the last that
its latest run reported. A running job with `cancel_requested` has yet to be stopped. Arguments,
keys, reasons, errors, results and progress show only to the role in `belongs_to` and to the manage
level. `started_at` is that of the latest run, and `waiting_for` what holds a pending job up.';

create view weir.paused_queues as
select queue, paused_at from weir_private.paused_queues;

comment on view weir.paused_queues is 'The queues that are paused. It reads no job.';

set local citus.enable_ddl_propagation = off;

create function weir_private.with_declared_options(job weir_private.jobs) returns weir_private.jobs
language plpgsql as $$
declare
  v_declared weir_private.declared_jobs;
begin
  select * into v_declared from weir_private.declared_jobs d where d.job = ($1).job;
  job.lacks_queue := nullif(not found and job.queue is null, false);
  job.lacks_priority := nullif(not found and job.priority is null, false);
  job.queue := coalesce(job.queue, v_declared.queue);
  job.priority := coalesce(job.priority, v_declared.priority);
  job.max_attempts := coalesce(job.max_attempts, v_declared.max_attempts);
  job.backoff := coalesce(job.backoff, v_declared.backoff);
  return job;
end
$$;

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
  if job.arg_notes is not null then
    perform weir_private.valid_document('arg_notes', job.arg_notes, 4194304);
  end if;
  job.run_at := coalesce(job.run_at, at);
  job.priority := coalesce(job.priority, 0);
  return job;
end
$$;

create function weir_private.waiting_phase(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready'::weir_private.job_phase else 'scheduled' end;

create function weir_private.tracestate() returns text language sql stable
return case when length(current_setting('pgweir.tracestate', true)) between 1 and 512
            then current_setting('pgweir.tracestate', true) end;

create or replace function weir_private.insert_job(
  new weir_private.jobs, at timestamptz, on_duplicate text default null
) returns weir.enqueue_result language plpgsql as $$
declare
  v_result weir.enqueue_result;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  new := weir_private.valid_job(weir_private.with_declared_options(new), at);
  new.belongs_to := coalesce(new.belongs_to, current_user);  -- pgweir's own are the installer's
  on_duplicate := weir_private.valid_on_duplicate(on_duplicate, new.dedupe_key);
  if new.group_id is not null then
    perform weir_private.join_group(new.group_id, new.belongs_to::name);
    -- Folded into a job from outside, a member would be lost to its group.
    new.dedupe_key := format('group %s: ', new.group_id) || new.dedupe_key;
  end if;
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
      created_at, replaced_at, traceparent, tracestate, belongs_to, group_id, follows_group,
      lacks_queue, lacks_priority, arg_notes)
    values (
      new.job, new.args, new.queue, new.priority, new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.waiting_phase(new.run_at, at), at,
      case when on_duplicate <> 'keep' then at end, weir_private.traceparent(),
      weir_private.tracestate(), new.belongs_to, new.group_id, new.follows_group, new.lacks_queue,
      new.lacks_priority, new.arg_notes)
    on conflict (dedupe_key, job, belongs_to)
      where dedupe_key is not null and phase <= 'ready' and claim = 0 do nothing
    returning j.job_id into v_result.job_id;
    if found then
      v_result.created := true;
      return v_result;
    end if;
  end loop;
end
$$;

create function weir_private.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text, group_id bigint,
  arg_notes jsonb, caller name
) returns weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, group_id,
         arg_notes
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key, v_job.group_id, v_job.arg_notes;
  v_job.belongs_to := weir_private.level_holder(caller);
  return weir_private.insert_job(v_job, weir_private.now(), on_duplicate);
end
$$;

create function weir_caller.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text, group_id bigint,
  arg_notes jsonb
) returns weir.enqueue_result language sql
return weir_private.enqueue_job(
  job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate,
  group_id, arg_notes, current_user);

create function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default null,
  priority integer default null,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null,
  on_duplicate text default 'keep',
  group_id bigint default null,
  arg_notes jsonb default null
) returns setof weir.enqueue_result language plpgsql rows 1 as $$
begin
  return next weir_caller.enqueue_job(
    job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate,
    group_id, arg_notes);
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`queue`, `priority`, `max_attempts` and `backoff` default to what workers have declared for the job,
or else to default, 0, 3 and 2 seconds. `arg_notes` is handed to the worker, for a client''s use.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be. If the
role has a job with this name and `dedupe_key` waiting, none is added, and that one gets the higher
priority. With an `on_duplicate` of keep it also gets the earlier time; with replace, the earlier
time and the new arguments; with debounce, the new time and the new arguments.';

create function weir_private.share_keys(one_role text, other_role text) returns boolean
language sql immutable
return (one_role = other_role) is not false;

create or replace function weir_private.fold_job(new weir_private.jobs, on_duplicate text, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_twin weir_private.jobs;
begin
  -- Callers that would change nothing share the lock, and so need not wait for one another.
  if on_duplicate = 'keep' then
    select j.job_id into v_twin.job_id from weir_private.jobs j
    where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
      and weir_private.share_keys(j.belongs_to, new.belongs_to)
      and j.run_at <= new.run_at and j.priority >= new.priority
    limit 1 for share;
    if found then
      return v_twin.job_id;
    end if;
  end if;

  -- A job that came back from a run may wait beside a newer twin. The newer one takes the change.
  select * into v_twin from weir_private.jobs j
  where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
    and weir_private.share_keys(j.belongs_to, new.belongs_to)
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
    v_twin.arg_notes := new.arg_notes;
    v_twin.attempts := 0;
    v_twin.limit_key := new.limit_key;
    v_twin.replaced_at := at;
  end if;
  update weir_private.jobs j
  set args = v_twin.args, attempts = v_twin.attempts, limit_key = v_twin.limit_key,
      run_at = new.run_at, priority = greatest(j.priority, new.priority),
      replaced_at = v_twin.replaced_at, arg_notes = v_twin.arg_notes,
      phase = case when j.phase = 'parked' and j.limit_key = v_twin.limit_key then j.phase
                   else weir_private.waiting_phase(new.run_at, at) end
  where j.job_id = v_twin.job_id;
  return v_twin.job_id;
end
$$;

create or replace function weir_private.parse_job(item jsonb) returns weir_private.jobs
language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  item := weir_private.valid_item(item, array[
    'job', 'args', 'queue', 'priority', 'run_at', 'max_attempts', 'dedupe_key', 'backoff',
    'limit_key', 'on_duplicate', 'group_id', 'arg_notes']);
  v_job :=
    jsonb_populate_record(v_job, item - '{priority,max_attempts,backoff,group_id}'::text[]);
  v_job.group_id := weir_private.whole_number(item, 'group_id');
  v_job.priority := weir_private.whole_number(item, 'priority');
  v_job.max_attempts := weir_private.whole_number(item, 'max_attempts');
  if item ->> 'backoff' is not null then
    v_job.backoff := weir.parse_duration(item ->> 'backoff');
  end if;
  return v_job;
end
$$;

create function weir_private.valid_later_job(item jsonb, refused text[] default '{}') returns jsonb
language plpgsql as $$
begin
  perform weir_private.valid_job(weir_private.parse_job(item), weir_private.now()),
          weir_private.valid_on_duplicate(item ->> 'on_duplicate', item ->> 'dedupe_key');
  perform weir_private.bad_argument(
    'invalid_value', format('%s cannot be set for a job that a schedule or group enqueues', key),
    jsonb_build_object('argument', key))
  from unnest(refused || '{run_at,group_id}') key where item ->> key is not null;
  return item;
end
$$;

create function weir_private.enqueue_jobs(jobs jsonb, caller name) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set timezone = 'UTC' set datestyle = 'ISO, YMD' set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_role text := weir_private.level_holder(caller);
  v_item jsonb;
  v_job weir_private.jobs;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    v_job := weir_private.parse_job(v_item);
    v_job.belongs_to := v_role;
    return next weir_private.insert_job(v_job, v_now, v_item ->> 'on_duplicate');
  end loop;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

create or replace function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result language sql
return weir_private.enqueue_jobs(jobs, current_user);

set local citus.enable_ddl_propagation = on;

create view weir.declared_jobs as
select job, queue, priority, max_attempts, backoff, declared_at from weir_private.declared_jobs;

comment on view weir.declared_jobs is
'The options that each job gets unless its enqueue says otherwise. Null is the queue''s default.';

set local citus.enable_ddl_propagation = off;

create function weir_private.place_early_jobs(declared weir_private.declared_jobs) returns void
language sql as $$
  update weir_private.jobs j
  set queue = coalesce(case when j.lacks_queue then declared.queue end, j.queue),
      priority = coalesce(case when j.lacks_priority then declared.priority end, j.priority),
      lacks_queue = null, lacks_priority = null
  where j.job_id = any (array(
    select early.job_id from weir_private.jobs early
    where early.job = declared.job and (early.lacks_queue or early.lacks_priority)
      and (early.phase = 'ready' or early.phase = 'scheduled')
    for no key update skip locked))
$$;

create function weir.declare_jobs(jobs jsonb, starting boolean default true) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_job weir_private.jobs;
  v_item jsonb;
  v_declared weir_private.declared_jobs;
begin
  for v_item in
    select item from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) item
    order by item ->> 'job' collate "C"
  loop
    v_job := weir_private.parse_job(
      weir_private.valid_item(v_item, '{job,queue,priority,max_attempts,backoff}'));
    perform weir_private.valid_job(v_job, v_now);
    insert into weir_private.declared_jobs as d (
      job, queue, priority, max_attempts, backoff, declared_at)
    values (v_job.job, v_job.queue, v_job.priority, v_job.max_attempts, v_job.backoff, v_now)
    on conflict (job) do update
    set queue = v_job.queue, priority = v_job.priority, max_attempts = v_job.max_attempts,
        backoff = v_job.backoff, declared_at = v_now
    where starting or d.declared_at < v_now - interval '1 minute'
      or (d.queue, d.priority, d.max_attempts, d.backoff)
         is not distinct from (v_job.queue, v_job.priority, v_job.max_attempts, v_job.backoff)
    returning d.* into v_declared;
    if v_declared.queue is not null or v_declared.priority is not null then
      perform weir_private.place_early_jobs(v_declared);
    end if;
  end loop;
end
$$;

comment on function weir.declare_jobs is
'A worker calls this when it starts, with an object for each of its jobs: `job`, and any of `queue`,
`priority`, `max_attempts` and `backoff`. Every enqueue then uses those unless it says otherwise.
It calls it again every 15 seconds without `starting`, which replaces other options only once nobody
has declared those for a minute.';

create function weir_private.has_cancelled_or(
  job_group weir_private.job_groups, phases weir_private.job_phase[]
) returns boolean language plpgsql as $$
begin
  return job_group.removed ? 'cancelled' or exists (
    select from unnest(phases || '{skipped}') wanted, lateral (
      select from weir_private.jobs j
      where j.group_id = job_group.group_id and j.phase = wanted
        and j.cancel_requested >= (wanted = 'skipped')
      order by j.cancel_requested desc, j.job_id desc limit 1) member);
end
$$;

create function weir_private.has_succeeded(job_group weir_private.job_groups) returns boolean
language sql
return not weir_private.has_cancelled_or(job_group, '{ready,parked,scheduled,running,buried}');

create function weir_private.follow_group(
  job_group weir_private.job_groups, item jsonb, at timestamptz
) returns bigint language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  if item is null then
    return null;
  end if;
  v_job := weir_private.parse_job(item);
  v_job.follows_group := job_group.group_id;
  v_job.belongs_to := job_group.belongs_to;
  return (weir_private.insert_job(v_job, at)).job_id;
end
$$;

create function weir_private.fail_group(job_group weir_private.job_groups, at timestamptz)
returns void language sql as $$
  update weir_private.job_groups g
  set on_failure_job_id = weir_private.follow_group(job_group, g.on_failure_job, at)
  where g.group_id = job_group.group_id and g.on_failure_job_id is null
    and g.on_failure_job is not null
$$;

create function weir_private.complete_group(job_group weir_private.job_groups, at timestamptz)
returns void language plpgsql as $$
begin
  perform from weir_private.job_group_intakes i where i.group_id = job_group.group_id
  for update skip locked;
  if not found then
    update weir_private.job_groups g set is_undecided = true where g.group_id = job_group.group_id;
  elsif weir_private.has_succeeded(job_group) then
    delete from weir_private.job_group_intakes i where i.group_id = job_group.group_id;
    update weir_private.job_groups g
    set ended_at = at, then_job_id = weir_private.follow_group(job_group, g.then_job, at)
    where g.group_id = job_group.group_id;
  end if;
end
$$;

create function weir_private.review_groups(group_ids bigint[], at timestamptz) returns void
language plpgsql as $$
declare
  v_id bigint;
  v_group weir_private.job_groups;
begin
  for v_id in select distinct id from unnest(group_ids) id where id is not null order by id loop
    update weir_private.job_groups g set is_undecided = false
    where g.group_id = v_id and g.ended_at is null returning * into v_group;
    continue when not found;
    if weir_private.has_cancelled_or(v_group, '{buried}') then
      perform weir_private.fail_group(v_group, at);
    elsif v_group.closed_at is not null and weir_private.has_succeeded(v_group) then
      perform weir_private.complete_group(v_group, at);
    end if;
  end loop;
end
$$;

create function weir_private.groups_of_ended(job_ids bigint[]) returns bigint[]
language plpgsql as $$
begin
  return array(
    select distinct j.group_id from unnest(job_ids) id, lateral (
      select j.group_id, j.finished_at from weir_private.jobs j where j.job_id = id limit 1) j
    where j.group_id is not null and j.finished_at is not null);
end
$$;

create function weir_private.delete_jobs(job_ids bigint[], at timestamptz) returns void
language plpgsql as $$
declare
  v_gone record;
begin
  for v_gone in
    with deleted as (
      delete from weir_private.jobs j where j.job_id = any (job_ids)
      returning j.group_id, case
        when j.phase = 'completed' or j.phase = 'skipped' and not j.cancel_requested
        then j.phase::text else 'cancelled' end as status)
    select group_id, status, count(*) as jobs from deleted where group_id is not null
    group by group_id, status order by group_id
  loop
    update weir_private.job_groups g
    set removed = g.removed || jsonb_build_object(
      v_gone.status, coalesce((g.removed -> v_gone.status)::bigint, 0) + v_gone.jobs)
    where g.group_id = v_gone.group_id;
    perform weir_private.review_groups(array[v_gone.group_id], at);
  end loop;
end
$$;

create or replace function weir_private.open_gate(gate weir_private.job_gates, max_jobs bigint, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(gate.waits_for, at);
  v_ids bigint[] := weir_private.lock_jobs_at_gate(gate, 'parked', least(v_limit.room, max_jobs));
begin
  update weir_private.jobs j set phase = weir_private.waiting_phase(j.run_at, at)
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

set local citus.enable_ddl_propagation = on;

alter type weir_private.job_outcome add attribute exception text collate "default";

set local citus.enable_ddl_propagation = off;

create function weir_private.with_error(
  job weir_private.jobs, ending weir_private.job_outcome, at timestamptz
) returns jsonb language sql stable as $$
  select
    case when jsonb_array_length(job.errors) >= 20 then job.errors - 0
         else coalesce(job.errors, '[]') end
    || jsonb_strip_nulls(jsonb_build_object(
      'attempt', job.attempts, 'at', weir_private.utc_text(at), 'worker', job.worker,
      'started_at', weir_private.utc_text(job.started_at), 'exception', left(ending.exception, 250),
      'error', case when length(ending.error) > 8000
                    then left(ending.error, 3996) || E'\n[...]\n' || right(ending.error, 3997)
                    else coalesce(ending.error, 'no error was given') end))
$$;

create or replace function weir_private.newer_twin(old weir_private.jobs) returns bigint
language plpgsql stable as $$
begin
  return (
    select j.job_id from weir_private.jobs j
    where j.dedupe_key = old.dedupe_key and j.job = old.job and j.replaced_at is not null
      and (j.replaced_at, j.job_id) > (coalesce(old.replaced_at, old.created_at), old.job_id)
      and weir_private.share_keys(j.belongs_to, old.belongs_to) and not j.cancel_requested
    order by j.replaced_at desc, j.job_id desc limit 1);
end
$$;

create or replace function weir_private.end_run(
  job weir_private.jobs, ending weir_private.job_outcome, at timestamptz
) returns void language plpgsql as $$
declare
  v_twin_id bigint;
begin
  if ending.outcome in ('failed', 'buried', 'lapsed') then
    job.errors := weir_private.with_error(job, ending, at);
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
                   else weir_private.waiting_phase(job.run_at, at) end,
      finished_at = case when job.phase <> 'running' then at end,
      is_newly_buried = nullif(job.phase = 'buried', false),
      run_at = weir_private.valid_instant('run_at', job.run_at),
      attempts = job.attempts, errors = job.errors, reason = left(ending.reason, 1000),
      limit_key = coalesce(ending.limit_key, j.limit_key), claimed_until = null,
      recovered = j.recovered or ending.outcome = 'lapsed', cancel_requested = job.cancel_requested
  where j.job_id = job.job_id;
end
$$;

create or replace function weir.finish_jobs(outcomes jsonb) returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
  v_groups bigint[];
  v_ended bigint[];
begin
  with completed as (
    update weir_private.jobs j
    set phase = 'completed', finished_at = v_now, claimed_until = null,
        reason = coalesce(
          weir_private.result_refusal(v_results -> j.job_id::text), v_reasons ->> j.job_id::text),
        result = case when weir_private.result_refusal(v_results -> j.job_id::text) is null
                      then v_results -> j.job_id::text end
    where j.job_id = any (v_finished)
    returning j.job_id, j.limit_key, j.group_id
  )
  select array_agg(job_id), array_agg(limit_key) filter (where limit_key is not null),
         array_agg(distinct group_id) filter (where group_id is not null)
  into v_finished, v_limit_keys, v_groups from completed;

  if v_finished is null or cardinality(v_finished) < cardinality(v_outcomes) then
    v_ended := weir_private.end_runs(
      array(select o from unnest(v_outcomes) o where o.outcome <> 'completed' order by o.job_id),
      v_now);
    v_groups := v_groups || weir_private.groups_of_ended(v_ended);
  end if;
  if v_groups <> '{}' then
    perform weir_private.review_groups(v_groups, v_now);
  end if;
  if v_limit_keys is not null then
    perform weir_private.nudge_gates(v_limit_keys, v_now);
  end if;
  return query select unnest(v_finished || v_ended);
end
$$;

comment on function weir.finish_jobs is
'Ends claims, and returns the ids of the jobs whose claim still stood. Each object has `job_id`,
`claim` and `outcome`: completed, with any `result` of up to 1 MiB, or the `reason` that it is
missing; skipped, with a `reason`; failed, or buried to fail for good, with an `error` and perhaps
the name of its `exception`; cancelled;
or deferred or released, which spend no attempt. A deferral or a failure may give `run_at`, or
`limit_key` and `waits_for`. A job that was asked to stop ends as cancelled, unless it completed.
One that would wait again is skipped if a replace or debounce call has made a newer twin.';

create or replace function weir_private.recover_jobs(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_job weir_private.jobs;
  v_outcome weir_private.job_outcome;
  v_ids bigint[] := array[]::bigint[];
begin
  for v_job in
    select * from weir_private.jobs where phase = 'running' and claimed_until <= at
    limit 1000 for update skip locked
  loop
    v_outcome.outcome := 'lapsed';
    v_outcome.error := format('the claim of worker %s lapsed', weir_private.quoted(v_job.worker));
    perform weir_private.end_run(v_job, v_outcome, at);
    v_ids := v_ids || v_job.job_id;
  end loop;
  if v_ids <> '{}' then
    perform weir_private.review_groups(weir_private.groups_of_ended(v_ids), at);
  end if;
  return cardinality(v_ids);
end
$$;

set local citus.enable_ddl_propagation = on;

alter type weir.claimed_job add attribute tracestate text collate "default";

alter type weir.claimed_job add attribute group_id bigint;

alter type weir.claimed_job add attribute arg_notes jsonb;

comment on type weir.claimed_job is
'`claim` must be handed back to renew or finish the job. `recovered` says that an earlier claim
lapsed, so the job may have run in part. `traceparent` and `tracestate` are the settings of those
names under `pgweir.`, as they stood at the enqueue. `group_id` is the group that the job is a
member of, or follows.';

set local citus.enable_ddl_propagation = off;

create or replace function weir.claim_jobs(
  worker text,
  max_jobs integer default 1,
  ttl interval default '30 seconds',
  queues text[] default null,
  jobs text[] default null,
  defaults jsonb default null
) returns setof weir.claimed_job
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
      started_at = v_now, claimed_until = v_until, progress = null,
      max_attempts = coalesce(
        j.max_attempts, weir_private.whole_number(defaults -> j.job, 'max_attempts'),
        (select d.max_attempts from weir_private.declared_jobs d where d.job = j.job), 3),
      backoff = coalesce(
        j.backoff, weir.parse_duration(defaults -> j.job ->> 'backoff'),
        (select d.backoff from weir_private.declared_jobs d where d.job = j.job), '2 seconds')
  where j.job_id = any (v_ids)
  returning j.job_id, j.claim, j.job collate "default", j.args, j.queue collate "default",
            j.attempts, j.max_attempts, j.recovered, j.traceparent, j.tracestate,
            coalesce(j.group_id, j.follows_group), j.arg_notes;
end
$$;

comment on function weir.claim_jobs is
'Claims due jobs for `ttl`, from the named queues and of the named kinds; null means all. Each claim
spends an attempt. `defaults` maps a job''s name to the `max_attempts` and `backoff` that it gets if
it was enqueued without, in place of those of weir.declare_jobs.';

create function weir.renew_jobs(
  claims jsonb, ttl interval default '30 seconds', skip_locked boolean default false
) returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_until timestamptz := weir_private.add_utc(v_now, weir_private.valid_duration('ttl', ttl));
  v_claims weir_private.job_outcome[] := weir_private.parse_claims('claims', claims);
  v_ids bigint[];
begin
  if skip_locked then
    v_claims := array(
      select c from unnest(v_claims) c, lateral (
        select from weir_private.jobs j where j.job_id = c.job_id
        for no key update skip locked) free);
  end if;
  v_ids := weir_private.lock_claimed_jobs(v_claims, v_now);
  return query
  update weir_private.jobs j set claimed_until = v_until where j.job_id = any (v_ids)
  returning j.job_id;
end
$$;

comment on function weir.renew_jobs is
'The heartbeat. Takes objects with `job_id` and `claim`, and returns the ids of the jobs that are
still the caller''s. It must stop working on the others. With `skip_locked`, it also leaves out
those that a transaction has locked, as to cancel them, so ask again for the rest without it.';

create function weir.take_burials(queues text[] default null, jobs text[] default null)
returns setof bigint
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  update weir_private.jobs set is_newly_buried = null
  where job_id = any (array(
    select j.job_id from weir_private.jobs j
    where j.is_newly_buried and weir_private.is_served(j.queue, j.job, queues, take_burials.jobs)
    limit 100 for no key update skip locked))
  returning job_id
$$;

comment on function weir.take_burials is
'The ids of up to 100 buried jobs of these queues and names, for a worker to announce. Each burial
is given to one caller, that of a job whose worker died included.';

create function weir_private.passes(
  j weir_private.jobs, status text, job text, queue text, args jsonb, group_id bigint
) returns boolean language sql stable
return (status is null or case status
    when 'pending' then (j).phase = 'scheduled' or (j).phase = 'parked' or (j).phase = 'ready'
    when 'running' then (j).phase = 'running'
    when 'completed' then (j).phase = 'completed'
    when 'buried' then (j).phase = 'buried'
    else (j).phase = 'skipped' and (j).cancel_requested = (status = 'cancelled')
  end)
  and (job is null or (j).job = job) and (queue is null or (j).queue = queue)
  and (args is null or (j).args @> args) and (group_id is null or (j).group_id = group_id);

create function weir_private.require_status_among(status text, statuses text[]) returns void
language sql as $$
  select weir_private.bad_argument('wrong_job_status', format(
    'status must be one of %s, not %s', array_to_string(statuses, ', '),
    weir_private.quoted(status)))
  where status <> all (statuses)
$$;

create function weir_private.find_jobs(
  status text, job text, queue text, args jsonb, group_id bigint, before_job_id bigint,
  after_job_id bigint, max_jobs integer, caller name
) returns bigint[]
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_max bigint := weir_private.valid_number('max_jobs', coalesce(max_jobs, 100), 1, 10000);
  v_is_open boolean := args is null or weir_private.can_manage(caller);
begin
  perform weir_private.require_status_among(
    status, '{pending,running,completed,skipped,cancelled,buried}');
  return array(
    select j.job_id from weir_private.jobs j
    where weir_private.passes(j, $1, $2, $3, $4, $5)
      and (before_job_id is null or j.job_id < before_job_id)
      and (after_job_id is null or j.job_id > after_job_id)
      and (v_is_open or weir_private.may_handle(caller, j.belongs_to))
    order by j.job_id desc limit v_max);
end
$$;

create function weir.find_jobs(
  status text default null, job text default null, queue text default null, args jsonb default null,
  group_id bigint default null, before_job_id bigint default null, after_job_id bigint default null,
  max_jobs integer default 100
) returns bigint[] language sql
return weir_private.find_jobs(
  status, job, queue, args, group_id, before_job_id, after_job_id, max_jobs, current_user);

comment on function weir.find_jobs is
'The ids of up to 10,000 jobs that pass the filter, newest first. `args` passes the jobs whose
arguments contain it, if the role may see those. A status or a group is found by an index.';

create function weir_private.changed_at(j weir_private.jobs, at timestamptz) returns timestamptz
language sql immutable
return greatest(
  (j).created_at, (j).replaced_at, (j).started_at, (j).finished_at,
  case when (j).claim > 0 and (j).run_at <= at then (j).run_at end);

create function weir_private.lock_matching(
  statuses text[], status text, job text, queue text, args jsonb, group_id bigint, job_id bigint,
  unchanged_since timestamptz, usual_status text default null
) returns bigint[] language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.require_status_among(status, statuses);
  if num_nonnulls(status, job, queue, nullif(args, '{}'), group_id, job_id) = 0 then
    perform weir_private.bad_argument('no_filter', 'give a status, job, queue, args or group_id');
  end if;
  status := coalesce(status, usual_status);
  return array(
    select j.job_id from weir_private.jobs j
    where weir_private.passes(j, $2, $3, $4, $5, $6) and ($7 is null or j.job_id = $7)
      and weir_private.job_status(j.phase, j.cancel_requested) = any (statuses)
      and (unchanged_since is null or weir_private.changed_at(j, v_now) <= unchanged_since)
    order by j.job_id for update);
end
$$;

create function weir_private.retry(job_ids bigint[]) returns bigint
language sql as $$
  update weir_private.jobs j
  set phase = 'ready', run_at = weir_private.now(), finished_at = null, reason = null,
      attempts = case when j.phase <= 'ready' then j.attempts else 0 end, claim = j.claim + 1,
      cancel_requested = false, is_newly_buried = null
  where j.job_id = any (job_ids);
  select cardinality(job_ids);
$$;

create function weir_private.mark_cancelled(job_ids bigint[]) returns void
language sql as $$
  update weir_private.jobs j set cancel_requested = true
  where j.job_id = any (job_ids) and j.claimed_until is not null;
  update weir_private.jobs j
  set cancel_requested = true, phase = 'skipped', reason = 'cancelled', is_newly_buried = null,
      finished_at = weir_private.now()
  where j.job_id = any (job_ids) and j.claimed_until is null;
$$;

create function weir_private.cancel(job_ids bigint[]) returns bigint
language sql as $$
  select weir_private.mark_cancelled(job_ids);
  select weir_private.review_groups(weir_private.groups_of_ended(job_ids), weir_private.now());
  select cardinality(job_ids);
$$;

create or replace function weir.retry_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  select weir_private.require_status(job_id, 'retried', '{buried,skipped,cancelled,pending}');
  select weir_private.retry(array[job_id]);
$$;

create function weir.retry_jobs(
  status text default null, job text default null, queue text default null,
  args jsonb default null, group_id bigint default null, job_id bigint default null,
  unchanged_since timestamptz default null
) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
  select weir_private.retry(weir_private.lock_matching(
    '{buried,skipped,cancelled,pending}', status, job, queue, args, group_id, job_id,
    unchanged_since, usual_status => 'buried'))
$$;

comment on function weir.retry_jobs is
'Retries every job that passes the filter, which cannot be empty, and returns how many. Without a
status they are the buried ones. `args` matches the jobs whose arguments contain it.
`unchanged_since` leaves out those that have been enqueued, started, ended or put back after that
time, as since a person looked at them.';

create or replace function weir.cancel_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  select weir_private.require_status(job_id, 'cancelled', '{pending,running,buried}');
  select weir_private.cancel(array[job_id]);
$$;

create function weir.cancel_jobs(
  status text default null, job text default null, queue text default null,
  args jsonb default null, group_id bigint default null, job_id bigint default null,
  unchanged_since timestamptz default null
) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
  select weir_private.cancel(weir_private.lock_matching(
    '{pending,running,buried}', status, job, queue, args, group_id, job_id, unchanged_since))
$$;

comment on function weir.cancel_jobs is
'Cancels every pending, running or buried job that passes the filter, and returns how many. The
filter is that of weir.retry_jobs.';

create or replace function weir.delete_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  select weir_private.require_status(
    job_id, 'deleted', '{pending,completed,skipped,cancelled,buried}');
  select weir_private.delete_jobs(array[job_id], weir_private.now());
$$;

comment on function weir.delete_job is
'Deletes a job that is not running. To its group, one that had not succeeded counts as cancelled.';

set local citus.enable_ddl_propagation = on;

create view weir.job_groups as
select
  g.group_id,
  case
    when g.is_cancelled then 'cancelled'
    when g.ended_at is not null then 'completed'
    when n.cancelled + n.buried > 0 then 'failed'
    when g.closed_at is null then 'open'
    else 'running'
  end as status,
  n.pending + n.running + n.completed + n.skipped + n.cancelled + n.buried as total,
  n.pending, n.running, n.completed, n.skipped, n.cancelled, n.buried,
  g.created_at, g.closed_at, g.ended_at, g.then_job_id, g.on_failure_job_id, g.belongs_to
from weir_private.job_groups as g
cross join lateral jsonb_to_record(g.removed)
  as gone (completed bigint, skipped bigint, cancelled bigint)
cross join lateral (
  select
    count(*) filter (where j.status = 'pending') as pending,
    count(*) filter (where j.status = 'running') as running,
    count(*) filter (where j.status = 'completed') + coalesce(gone.completed, 0) as completed,
    count(*) filter (where j.status = 'skipped') + coalesce(gone.skipped, 0) as skipped,
    count(*) filter (where j.status = 'cancelled') + coalesce(gone.cancelled, 0) as cancelled,
    count(*) filter (where j.status = 'buried') as buried
  from weir.jobs as j
  where j.group_id = g.group_id
) as n;

comment on view weir.job_groups is
'`status` is open, running once it is closed, failed while a member is buried or cancelled, and in
the end completed or cancelled. The counts include members that the sweep has removed.';

set local citus.enable_ddl_propagation = off;

create function weir_private.own_group(group_id bigint, caller name) returns weir_private.job_groups
language plpgsql as $$
declare
  v_id bigint := weir_private.valid_number('group_id', group_id, 1);
  v_group weir_private.job_groups;
begin
  select * into v_group from weir_private.job_groups g where g.group_id = v_id;
  if not found then
    perform weir_private.bad_argument('unknown_group', format('there is no group %s', v_id));
  elsif not weir_private.may_handle(caller, v_group.belongs_to) then
    perform weir_private.require_manage(caller, 'change another role''s group');
  end if;
  return v_group;
end
$$;

create function weir_private.reject_ended_group(group_id bigint) returns void
language sql as $$
  select weir_private.bad_argument('group_ended', format('group %s has ended', group_id))
$$;

create function weir_private.join_group(group_id bigint, caller name) returns void
language plpgsql as $$
begin
  if not exists (
    select from weir_private.job_group_intakes i
    where i.group_id = join_group.group_id and i.added_in = pg_current_xact_id()
  ) then
    perform weir_private.own_group(group_id, caller);
    update weir_private.job_group_intakes i set added_in = pg_current_xact_id()
    where i.group_id = join_group.group_id;
    if not found then
      perform weir_private.reject_ended_group(group_id);
    end if;
  end if;
end
$$;

create function weir_private.open_job_group(then_job jsonb, on_failure_job jsonb, caller name)
returns bigint language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint := weir_private.next_id('weir_private.job_ids');
begin
  perform weir_private.valid_later_job(item, refused => '{dedupe_key}')
  from unnest(array[then_job, on_failure_job]) item where item is not null;
  insert into weir_private.job_groups (group_id, created_at, belongs_to, then_job, on_failure_job)
  values (v_id, weir_private.now(), weir_private.level_holder(caller), then_job, on_failure_job);
  insert into weir_private.job_group_intakes (group_id) values (v_id);
  return v_id;
end
$$;

create function weir.open_job_group(then_job jsonb default null, on_failure_job jsonb default null)
returns bigint language sql
return weir_private.open_job_group(then_job, on_failure_job, current_user);

comment on function weir.open_job_group is
'Makes a group, and returns the `group_id` to enqueue its members with. Each argument is an object
as for weir.enqueue_jobs. `then_job` is enqueued once, by the transaction that leaves the group
closed and all its members completed or skipped. `on_failure_job` is enqueued once, when the first
is buried or cancelled.';

create function weir_private.close_job_group(group_id bigint, caller name) returns void
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  select weir_private.own_group(group_id, caller);
  update weir_private.job_groups g set closed_at = weir_private.now()
  where g.group_id = close_job_group.group_id and g.closed_at is null;
  select weir_private.review_groups(array[group_id], weir_private.now());
$$;

create function weir.close_job_group(group_id bigint) returns void language sql
return weir_private.close_job_group(group_id, current_user);

comment on function weir.close_job_group is
'Lets the group end once its members have. Until then it takes more. It is safe to repeat.';

create function weir_private.cancel_job_group(group_id bigint, caller name) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_group weir_private.job_groups := weir_private.own_group(group_id, caller);
  v_now timestamptz;
begin
  delete from weir_private.job_group_intakes i where i.group_id = v_group.group_id;
  if not found then
    perform weir_private.reject_ended_group(v_group.group_id)
    where not (weir_private.own_group(v_group.group_id, caller)).is_cancelled;
    return;
  end if;
  perform weir_private.mark_cancelled(array(
    select j.job_id from weir_private.jobs j
    where j.group_id = v_group.group_id and j.phase not in ('completed', 'skipped')
    order by j.job_id for update));
  v_now := weir_private.now();
  update weir_private.job_groups g
  set is_cancelled = true, is_undecided = false, ended_at = v_now,
      closed_at = coalesce(g.closed_at, v_now)
  where g.group_id = v_group.group_id;
  perform weir_private.fail_group(v_group, v_now);
end
$$;

create function weir.cancel_job_group(group_id bigint) returns void language sql
return weir_private.cancel_job_group(group_id, current_user);

comment on function weir.cancel_job_group is
'Ends the group for good, cancels each member that has not succeeded, and enqueues `on_failure_job`
unless that has been done. It is safe to repeat. Raises `group_ended` if the group has completed.';

set local citus.enable_ddl_propagation = on;

create type weir_private.cron as (
  seconds integer[],  -- each array is sorted
  minutes integer[],
  hours integer[],
  days integer[],  -- 32 stands for L, the month's last day, and 33 for LW, its last weekday
  months integer[],
  weekdays integer[],  -- 0 is Sunday; add 10 for the month's first, 20 its second, and 60 its last
  needs_both_days boolean,  -- if neither field starts with a star, either may match
  is_fixed boolean  -- neither the minute nor the hour starts with a star
);

set local citus.enable_ddl_propagation = off;

create function weir_private.reject_cron(cron text, problem text) returns void
language sql as $$
  select weir_private.bad_argument(
    'invalid_cron', format('%s is not a cron expression: %s', weir_private.quoted(cron), problem),
    '{"argument": "cron"}')
$$;

create function weir_private.cron_term(term text, low integer, high integer, names text[])
returns integer[] language plpgsql immutable as $$
declare
  v_parts text[] := regexp_match(
    term, '^(?:[*?]|([0-9]{1,9}|[A-Z]{3})(?:-([0-9]{1,9}|[A-Z]{3}))?)(?:/([0-9]{1,9}))?$');
  v_step integer := coalesce(v_parts[3]::integer, 1);
  v_ends integer[] := array(
    select case when bound ~ '^[0-9]' then bound::integer
                else array_position(names, bound) + low - 1 end
    from unnest(array[
      coalesce(v_parts[1], low::text),
      coalesce(v_parts[2], case when v_parts[3] is null then v_parts[1] end, high::text)]) bound);
begin
  return case
    when v_parts is not null and v_step > 0 and v_ends[1] >= low
      and v_ends[2] between v_ends[1] and high
    then array(select generate_series(v_ends[1], v_ends[2], v_step)) end;
end
$$;

create function weir_private.weekday_term(term text) returns integer[]
language plpgsql immutable as $$
declare
  v_parts text[] := regexp_match(term, '^([0-9]+|[A-Z]{3})(?:#([1-5])|L)$');
begin
  return (
    select array_agg(
      weekday % 7 + case when v_parts is null then 0 else 10 * coalesce(v_parts[2]::integer, 6) end)
    from unnest(weir_private.cron_term(
      coalesce(v_parts[1], term), 0, 7, '{SUN,MON,TUE,WED,THU,FRI,SAT}')) weekday);
end
$$;

create function weir_private.cron_field(cron text, field text, place integer) returns integer[]
language plpgsql as $$
declare
  v_term text;
  v_values integer[];
  v_all integer[];
begin
  foreach v_term in array string_to_array(field, ',') loop
    v_values := case
      when place <= 2 then weir_private.cron_term(v_term, 0, 59, '{}')
      when place = 3 then weir_private.cron_term(v_term, 0, 23, '{}')
      when place = 4 and v_term in ('L', 'LW') then array[31 + length(v_term)]
      when place = 4 then weir_private.cron_term(v_term, 1, 31, '{}')
      when place = 5 then weir_private.cron_term(
        v_term, 1, 12, '{JAN,FEB,MAR,APR,MAY,JUN,JUL,AUG,SEP,OCT,NOV,DEC}')
      else weir_private.weekday_term(v_term)
    end;
    if v_values is null then
      perform weir_private.reject_cron(cron, format('%s is no %s', weir_private.quoted(v_term), (
        array['second', 'minute', 'hour', 'day of the month', 'month', 'day of the week'])[place]));
    end if;
    v_all := v_all || v_values;
  end loop;
  return array(select distinct value from unnest(v_all) value order by value);
end
$$;

create function weir_private.parse_cron(cron text) returns weir_private.cron
language plpgsql as $$
declare
  v_text text := upper(regexp_replace(cron, '^\s+|\s+$', '', 'g') collate "C");
  v_fields text[] := regexp_split_to_array(coalesce('{
    "@HOURLY": "0 * * * *", "@DAILY": "0 0 * * *", "@MIDNIGHT": "0 0 * * *", "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *", "@YEARLY": "0 0 1 1 *", "@ANNUALLY": "0 0 1 1 *"
  }'::jsonb ->> v_text, v_text), '\s+');
  v_cron weir_private.cron;
begin
  if cardinality(v_fields) = 5 then
    v_fields := array['0'] || v_fields;
  elsif cardinality(v_fields) <> 6 then
    perform weir_private.reject_cron(cron, 'it needs five fields, or six with the seconds first');
  end if;
  v_cron.seconds := weir_private.cron_field(cron, v_fields[1], 1);
  v_cron.minutes := weir_private.cron_field(cron, v_fields[2], 2);
  v_cron.hours := weir_private.cron_field(cron, v_fields[3], 3);
  v_cron.days := weir_private.cron_field(cron, v_fields[4], 4);
  v_cron.months := weir_private.cron_field(cron, v_fields[5], 5);
  v_cron.weekdays := weir_private.cron_field(cron, v_fields[6], 6);
  v_cron.needs_both_days := v_fields[4] ~ '^[*?]' or v_fields[6] ~ '^[*?]';
  v_cron.is_fixed := v_fields[2] !~ '^[*?]' and v_fields[3] !~ '^[*?]';
  return v_cron;
end
$$;

create function weir_private.ticks_on(cron weir_private.cron, day date) returns boolean
language plpgsql immutable as $$
declare
  v_number integer := extract(day from day);
  v_weekday integer := extract(dow from day);
  v_days_left integer := (date_trunc('month', day::timestamp) + '1 month')::date - day - 1;
  v_by_number boolean := cron.days && array[
    v_number, case when v_days_left = 0 then 32 end,
    case when v_weekday between 1 and 4 and v_days_left = 0 or v_weekday = 5 and v_days_left <= 2
         then 33 end];
  v_by_weekday boolean := cron.weekdays && array[
    v_weekday, v_weekday + 10 * ((v_number + 6) / 7),
    case when v_days_left < 7 then v_weekday + 60 end];
begin
  return case when cron.needs_both_days then v_by_number and v_by_weekday
              else v_by_number or v_by_weekday end;
end
$$;

create function weir_private.next_time_of_day(cron weir_private.cron, after integer) returns time
language plpgsql immutable as $$
begin
  return (
    select min(make_time(h, m, s))
    from unnest(cron.hours) h,
      lateral (select m from unnest(cron.minutes) m where h * 3600 + m * 60 + 59 > after limit 2) m,
      lateral (select s from unnest(cron.seconds) s where h * 3600 + m * 60 + s > after limit 1) s);
end
$$;

create function weir_private.next_wall_time(cron weir_private.cron, after timestamp)
returns timestamp language plpgsql immutable as $$
declare
  v_day date := after::date;
  v_time time;
begin
  while v_day < after + interval '41 years' loop
    if extract(month from v_day)::integer <> all (cron.months) then
      v_day := (date_trunc('month', v_day::timestamp) + '1 month')::date - 1;
    elsif weir_private.ticks_on(cron, v_day) then
      v_time := weir_private.next_time_of_day(
        cron, greatest(floor(extract(epoch from after - v_day::timestamp)), -1)::integer);
      exit when v_time is not null;
    end if;
    v_day := v_day + 1;
  end loop;
  return v_day + v_time;
end
$$;

create function weir_private.instants_of(wall_time timestamp) returns setof timestamptz
language sql stable as $$
  select instant
  from unnest('{-24 hours, 24 hours}'::interval[]) away,
       lateral (select (wall_time + away)::timestamptz - away) same_offset (instant)
  where instant::timestamp = wall_time
$$;

create function weir_private.tick_from(
  cron weir_private.cron, wall_time timestamp, after timestamptz
) returns timestamptz language plpgsql stable as $$
declare
  v_tick timestamptz;
begin
  loop
    wall_time := weir_private.next_wall_time(cron, wall_time);
    v_tick := (
      select min(instant) from weir_private.instants_of(wall_time) instant
      where cron.is_fixed or instant > after);
    if v_tick is null and cron.is_fixed then
      v_tick := (
        select min(instant)
        from generate_series(date_trunc('minute', wall_time), wall_time + '1 day', '1 min') later,
             weir_private.instants_of(later) instant);
    end if;
    exit when v_tick > after or wall_time is null;
  end loop;
  return v_tick;
end
$$;

create function weir_private.use_zone(time_zone text) returns void
language plpgsql as $$
begin
  if time_zone
    !~* '^([a-z_/-]+|(Etc/)?GMT[+-]?0|Etc/GMT[+-][0-9]+|EST5EDT|CST6CDT|MST7MDT|PST8PDT)$'
  then
    raise invalid_parameter_value;
  end if;
  perform set_config('timezone', time_zone, true);
exception when invalid_parameter_value then
  perform weir_private.reject_zone(time_zone);
end
$$;

create function weir.next_tick(
  cron text, time_zone text default 'UTC', after timestamptz default null
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp set timezone = 'UTC' as $$
declare
  v_cron weir_private.cron := weir_private.parse_cron(weir_private.valid_key('cron', cron));
  v_after timestamptz := weir_private.valid_instant('after', coalesce(after, weir_private.now()));
  v_set_back timestamp;
  v_tick timestamptz;
begin
  perform weir_private.use_zone(weir_private.valid_key('time_zone', coalesce(time_zone, 'UTC')));
  v_tick := weir_private.tick_from(v_cron, v_after::timestamp, v_after);
  -- If the clocks are about to go back, a time that they have already shown may come again.
  v_set_back := (v_after + interval '3 hours')::timestamp - interval '3 hours';
  if v_set_back < v_after::timestamp then
    v_tick := least(v_tick, weir_private.tick_from(v_cron, v_set_back, v_after));
  end if;
  if v_tick is null then
    perform weir_private.reject_cron(cron, 'it matches no date');
  end if;
  return v_tick;
end
$$;

comment on function weir.next_tick is
'The first tick of a cron expression after an instant, by default the present one.';

set local citus.enable_ddl_propagation = on;

create or replace view weir.periodic_jobs as
select
  name, job ->> 'job' as job, cron, time_zone,
  case
    when weir_private.may_handle(current_user, coalesce(belongs_to, ''))
      then coalesce(job -> 'args', '{}')
  end as args,
  next_tick_at, last_tick_at, last_job_id, seen_at, max_delay, is_paused, belongs_to
from weir_private.periodic_jobs;

comment on view weir.periodic_jobs is
'All schedules. `seen_at` is null for one that was set at run time. Any other has no worker, and
does not tick, if that is over a minute old. `args` shows only to the role in `belongs_to` and to
the manage level.';

set local citus.enable_ddl_propagation = off;

create function weir_private.tick(schedule weir_private.periodic_jobs, at timestamptz) returns void
language plpgsql as $$
declare
  v_too_late timestamptz :=
    weir_private.add_utc(at, -schedule.max_delay) - interval '1 microsecond';
  v_job weir_private.jobs := weir_private.parse_job(schedule.job);
begin
  if v_too_late is null or schedule.next_tick_at > v_too_late
    or weir.next_tick(schedule.cron, schedule.time_zone, v_too_late) <= at
  then
    v_job.belongs_to := schedule.belongs_to;
    schedule.last_job_id :=
      (weir_private.insert_job(v_job, at, schedule.job ->> 'on_duplicate')).job_id;
    schedule.last_tick_at := at;
  end if;
  update weir_private.periodic_jobs p
  set next_tick_at = weir.next_tick(p.cron, p.time_zone, at), last_tick_at = schedule.last_tick_at,
      last_job_id = schedule.last_job_id
  where p.name = schedule.name;
end
$$;

create function weir.tick_periodic_jobs() returns double precision
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_due weir_private.periodic_jobs[] := array(
    select p from weir_private.periodic_jobs p where p.seen_at is null and p.next_tick_at <= v_now
    order by p.next_tick_at limit 200 for update skip locked);
begin
  perform weir_private.tick(schedule, v_now) from unnest(v_due) schedule;
  update weir_private.periodic_jobs set missed_since = v_now
  where name = any (array(
    select p.name from weir_private.periodic_jobs p
    where p.seen_at < v_now - interval '1 minute' and p.missed_since is null
    for update skip locked));
  return case when cardinality(v_due) = 200 then 0 else extract(epoch from (
    select p.next_tick_at from weir_private.periodic_jobs p
    where p.seen_at is null and p.next_tick_at > v_now order by p.next_tick_at limit 1
  ) - v_now) end;
end
$$;

comment on function weir.tick_periodic_jobs is
'Enqueues a batch of the due ticks of schedules that were set at run time, each for one caller only.
Returns the seconds until the next is due, or null. Every worker calls it then, and once a second.';

create or replace function weir_private.parse_periodic_job(item jsonb, at timestamptz)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_new weir_private.periodic_jobs;
begin
  item := weir_private.valid_item(item, '{name,cron,time_zone,job,max_delay}');
  v_new.name := weir_private.valid_key('name', item ->> 'name');
  v_new.cron := item ->> 'cron';
  v_new.time_zone := coalesce(item ->> 'time_zone', 'UTC');
  v_new.job := weir_private.valid_later_job(item -> 'job');
  if item ->> 'max_delay' is not null then
    v_new.max_delay :=
      weir_private.valid_duration('max_delay', weir.parse_duration(item ->> 'max_delay'));
  end if;
  v_new.next_tick_at := weir.next_tick(v_new.cron, v_new.time_zone, at);
  return v_new;
end
$$;

create function weir_private.store_periodic_job(
  new weir_private.periodic_jobs, insists boolean, caller name, at timestamptz
) returns boolean language plpgsql as $$
begin
  insert into weir_private.periodic_jobs as p (
    name, cron, time_zone, job, max_delay, seen_at, next_tick_at, belongs_to)
  values (
    new.name, new.cron, new.time_zone, new.job, new.max_delay, new.seen_at, new.next_tick_at,
    new.belongs_to)
  on conflict on constraint periodic_jobs_pkey do update
  set cron = new.cron, time_zone = new.time_zone, job = new.job, max_delay = new.max_delay,
      seen_at = new.seen_at, missed_since = null,
      belongs_to = case when new.seen_at is null then coalesce(p.belongs_to, new.belongs_to) end,
      -- A tick that the old schedule owes is kept, unless it had been taken out of the code.
      next_tick_at = case
        when p.is_paused then null
        when p.missed_since < at - interval '24 hours' then new.next_tick_at
        when p.next_tick_at <= at then p.next_tick_at
        when p.last_tick_at > at then weir.next_tick(new.cron, new.time_zone, p.last_tick_at)
        else new.next_tick_at
      end
  where weir_private.may_handle(caller, coalesce(p.belongs_to, '')) and (
    p.seen_at < at - interval '1 minute'
    or (p.seen_at is null) = (new.seen_at is null)
      and (insists or (p.cron, p.time_zone, p.job, p.max_delay)
        is not distinct from (new.cron, new.time_zone, new.job, new.max_delay)));
  return found;
end
$$;

set local citus.enable_ddl_propagation = on;

comment on type weir.periodic_turn is
'The next tick is `seconds_left` away; for a paused schedule that is a day. `tick_after` is null.';

set local citus.enable_ddl_propagation = off;

create or replace function weir.declare_periodic_jobs(schedules jsonb, starting boolean default false)
returns setof weir.periodic_turn
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_new weir_private.periodic_jobs;
begin
  for v_item in
    select item from jsonb_array_elements(weir_private.valid_batch('schedules', schedules)) item
    order by item ->> 'name' collate "C"
  loop
    if starting or not exists (
      select from weir_private.periodic_jobs p
      where p.name = v_item ->> 'name' and (p.next_tick_at is not null or p.is_paused)
        and coalesce(p.seen_at, v_now) > v_now - interval '10 seconds'
    ) then
      v_new := weir_private.parse_periodic_job(v_item, v_now);
      v_new.seen_at := v_now;
      perform weir_private.store_periodic_job(v_new, starting, current_user, v_now);
    end if;
    perform weir_private.tick(due, v_now) from (
      select p from weir_private.periodic_jobs p
      where p.name = v_item ->> 'name' and p.next_tick_at <= v_now for update skip locked
    ) locked (due);
    return query
    select p.name collate "default", null::timestamptz,
           greatest(coalesce(extract(epoch from p.next_tick_at - v_now), 86400), 0)::float8
    from weir_private.periodic_jobs p
    where p.name = v_item ->> 'name' and p.seen_at is not null and p.cron = v_item ->> 'cron'
      and p.time_zone = coalesce(v_item ->> 'time_zone', 'UTC');
  end loop;
end
$$;

comment on function weir.declare_periodic_jobs is
'A worker calls this about once a second with the schedules in its code, and that enqueues their due
ticks. Each is an object with `name`, `cron`, `time_zone`, `max_delay` and a `job` as for
weir.enqueue_jobs. It passes `starting` the first time, which makes them replace other workers''
schedules of their names, but none that was set at run time. Returns a row for each that holds.';

create function weir_private.set_periodic_job(item jsonb, caller name) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_new weir_private.periodic_jobs := weir_private.parse_periodic_job(item, v_now);
begin
  v_new.belongs_to := weir_private.level_holder(caller);
  if not weir_private.store_periodic_job(v_new, true, caller, v_now) then
    perform weir_private.bad_argument('schedule_taken', format(
      'schedule %s is declared in a worker''s code, or belongs to another role',
      weir_private.quoted(v_new.name)));
  end if;
  return (select p.next_tick_at from weir_private.periodic_jobs p where p.name = v_new.name);
end
$$;

create function weir.set_periodic_job(
  name text,
  job text,
  cron text,
  args jsonb default '{}',
  time_zone text default 'UTC',
  max_delay interval default null,
  options jsonb default '{}'
) returns timestamptz language sql
return weir_private.set_periodic_job(
  jsonb_build_object(
    'name', name, 'cron', cron, 'time_zone', time_zone,
    'max_delay', extract(epoch from max_delay) || ' seconds',
    'job', coalesce(options, '{}') || jsonb_build_object('job', job, 'args', args)),
  current_user);

comment on function weir.set_periodic_job is
'Adds or changes a schedule, which running workers tick once the transaction commits. A tick that is
more than `max_delay` late is skipped. `options` has any more keys of an object for
weir.enqueue_jobs. Returns the next tick, or null if the schedule is paused, as it then stays.';

create function weir_private.own_periodic_job(name text, caller name)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_name text collate "C" := weir_private.valid_key('name', name);
  v_stored weir_private.periodic_jobs;
begin
  select * into v_stored from weir_private.periodic_jobs p where p.name = v_name for update;
  if found and not weir_private.may_handle(caller, coalesce(v_stored.belongs_to, '')) then
    perform weir_private.require_manage(caller, 'change a schedule that is not its own');
  end if;
  return v_stored;
end
$$;

create function weir_private.pause_periodic_job(name text, paused boolean, caller name)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_stored weir_private.periodic_jobs := weir_private.own_periodic_job(name, caller);
begin
  if v_stored.name is null then
    perform weir_private.bad_argument(
      'unknown_schedule', format('there is no schedule %s', weir_private.quoted(name)));
  end if;
  update weir_private.periodic_jobs p
  set is_paused = paused,
      next_tick_at = case when not paused then weir.next_tick(p.cron, p.time_zone) end
  where p.name = v_stored.name and p.is_paused <> paused;
  return found;
end
$$;

create function weir.pause_periodic_job(name text) returns boolean language sql
return weir_private.pause_periodic_job(name, true, current_user);

comment on function weir.pause_periodic_job is
'Stops the ticks of a schedule of either kind. Returns false if it was paused already.';

create function weir.resume_periodic_job(name text) returns boolean language sql
return weir_private.pause_periodic_job(name, false, current_user);

comment on function weir.resume_periodic_job is
'Lets a schedule tick again, and makes up for no tick. Returns whether it was paused.';

create function weir_private.delete_periodic_job(name text, caller name) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_stored weir_private.periodic_jobs := weir_private.own_periodic_job(name, caller);
begin
  delete from weir_private.periodic_jobs p where p.name = v_stored.name;
  return found;
end
$$;

create or replace function weir.delete_periodic_job(name text) returns boolean language sql
return weir_private.delete_periodic_job(name, current_user);

comment on function weir.delete_periodic_job is
'Forgets a schedule, and returns whether there was one. A worker that declares it brings it back.';

create function weir_private.sweep_groups(at timestamptz) returns bigint
language sql as $$
  select weir_private.review_groups(array(
    select group_id from weir_private.job_groups where is_undecided
    limit 1000 for no key update skip locked), at);
  with removed as (
    delete from weir_private.job_groups
    where group_id = any (array(
      select g.group_id from weir_private.job_groups g
      where g.ended_at <= (select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
        and (select true from weir_private.jobs j where j.group_id = g.group_id limit 1) is null
      limit 1000))
    returning group_id
  )
  select count(*) from removed
$$;

create or replace function weir_private.sweep_jobs(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_old bigint[] := array(
    select j.job_id from weir_private.jobs j
    where j.job_id = any (array(select o.job_id from weir_private.old_jobs(at) o limit 1000))
      and j.phase::text in ('completed', 'skipped')
    for update);
begin
  perform weir_private.delete_jobs(v_old, at);
  return cardinality(v_old) + weir_private.recover_jobs(at) + weir_private.sweep_groups(at);
end
$$;

create or replace function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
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

create function weir_private.lock_owner_if_free(owner text) returns boolean
language plpgsql as $$
#variable_conflict use_variable
begin
  perform from weir_private.credit_owners o where o.owner = owner for no key update skip locked;
  return found or (select false from weir_private.credit_owners o where o.owner = owner);
end
$$;

create function weir_private.configure_owner(
  owner text, bucket text, minimum bigint, keeps_minimum boolean, overdraft boolean,
  keeps_overdraft boolean
) returns void language plpgsql as $$
begin
  perform weir_private.lock_owner(owner, ids => 0);
  perform weir_private.note_rule(owner, bucket, 'settings', true);
  insert into weir_private.credit_owner_settings as s
    (owner, bucket, minimum_balance, allow_overdraft)
  values (owner, bucket, minimum, overdraft)
  on conflict on constraint credit_owner_settings_pkey do update set
    minimum_balance =
      coalesce(excluded.minimum_balance, case when keeps_minimum then s.minimum_balance end),
    allow_overdraft =
      coalesce(excluded.allow_overdraft, case when keeps_overdraft then s.allow_overdraft end);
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
    bucket := case when bucket is null then '' else weir_private.valid_name('bucket', bucket) end;
    insert into weir_private.credit_defaults as s (bucket, minimum_balance, allow_overdraft)
    values (bucket, minimum_balance, allow_overdraft)
    on conflict on constraint credit_defaults_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  else
    perform weir_private.configure_owner(
      weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
      minimum_balance, v_keep_minimum, allow_overdraft, v_keep_overdraft);
  end if;
end
$$;

create or replace function weir_private.spender_in(value jsonb) returns text[]
language plpgsql immutable as $$
declare
  v_spender text[];
begin
  if value <> 'null'
     and (jsonb_typeof(value) <> 'array' or value @? 'strict $[*] ? (@.type() != "string")')
  then
    perform weir_private.bad_argument(
      'invalid_spender', 'spender must be a JSON array of strings', '{"argument": "spender"}');
  end if;
  for i in 1 .. coalesce(jsonb_array_length(nullif(value, 'null')), 0) loop
    v_spender[i] := value ->> (i - 1);
  end loop;
  return weir_private.valid_spender(v_spender);
end
$$;

create or replace function weir_private.stored_account(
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
  -- An entry was written while the clock was far ahead. Budgets then go by the clock.
  if v_account.at > now + interval '1 minute' then
    v_account.rules := v_account.rules || '["ahead"]';
  end if;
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
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  loop
    update weir_private.credit_owners o set version = o.version + ids
    where o.owner = open_account.owner returning * into v_row;
    if not found then
      perform weir_private.lock_owner(owner, ids => 0);
      continue;
    end if;

    v_now := coalesce(v_now, weir_private.now());
    if v_row.due_at <= v_now then
      perform weir_private.lock_owner(owner, -ids);  -- Readers have seen those ids on due entries.
      perform weir_private.catch_up(owner, v_now);
    else
      -- Their entries take later ids, so the call then takes new ones, to keep ids in ledger order.
      exit when (v_row.rules @? '$.*[*] ? (@ == "holds")') is not true;
      perform from weir_private.usage_reports r where r.owner = v_row.owner and r.due_at <= v_now;
      exit when not found or not weir_private.bill_due_reports(owner, v_now);
    end if;
  end loop;
  return weir_private.stored_account(v_row, bucket, v_row.version - ids + 1, v_now);
end
$$;

create function weir_private.needs_grant(expires_at timestamptz, priority integer, category text)
returns boolean language sql immutable
return expires_at is not null or priority <> 50 or category is not null;

create function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (
  grant_id bigint, priority integer, expires_at timestamptz, remaining bigint, free bigint
) language sql stable as $$
  select g.grant_id, g.priority, g.expires_at, g.remaining,
         greatest(g.remaining - reserved.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = live_grants.owner and p.grant_id = g.grant_id and p.held_until > at
  ) reserved
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

create function weir_private.left_in_grant(owner text, grant_id bigint, otherwise bigint default 0)
returns bigint language plpgsql stable as $$
begin
  return coalesce(
    (select g.remaining from weir_private.credit_grants g
     where g.owner = left_in_grant.owner and g.grant_id = left_in_grant.grant_id), otherwise);
end
$$;

create function weir_private.scheduled_credit(owner text, addition_id bigint)
returns weir_private.scheduled_credits language plpgsql stable as $$
declare
  v_addition weir_private.scheduled_credits;
begin
  select * into v_addition from weir_private.scheduled_credits s
  where s.owner = scheduled_credit.owner and s.addition_id = scheduled_credit.addition_id;
  return v_addition;
end
$$;

create function weir_private.record_draw(
  owner text, entry_id bigint, grant_id bigint, amount bigint, covers_debt boolean default false,
  place integer default null
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
  values (owner, entry_id, grant_id, covers_debt, amount, place);

  update weir_private.credit_grants g set remaining = g.remaining + amount
  where g.owner = record_draw.owner and g.grant_id = record_draw.grant_id;
end
$$;

create function weir_private.net_draws(owner text, entry_id bigint)
returns table (grant_id bigint, amount numeric, place integer) language sql stable as $$
  select d.grant_id, sum(d.amount), min(d.place)
  from (
    select net_draws.entry_id
    union all
    select r.entry_id from weir_private.credit_entries r
    where r.owner = net_draws.owner and r.refers_to = net_draws.entry_id and r.kind = 'refund'
  ) e (entry_id)
  cross join lateral (
    select * from weir_private.credit_draws d
    where d.owner = net_draws.owner and d.entry_id = e.entry_id
      and (d.entry_id = net_draws.entry_id or not d.covers_debt)
    offset 0  -- keeps the planner from reading all the owner's draws
  ) d
  group by d.grant_id
$$;

create function weir_private.trim_pins(account weir_private.account, grant_id bigint) returns void
language plpgsql as $$
declare
  v_left bigint := weir_private.left_in_grant(account.owner, grant_id);
  v_pin weir_private.credit_pins;
begin
  for v_pin in
    select * from weir_private.credit_pins p
    where p.owner = account.owner and p.grant_id = trim_pins.grant_id and p.held_until > account.at
    order by p.hold_id
  loop
    if v_left <= 0 then
      delete from weir_private.credit_pins p
      where p.owner = account.owner and p.grant_id = v_pin.grant_id and p.hold_id = v_pin.hold_id;
    elsif v_left < v_pin.amount then
      update weir_private.credit_pins p set amount = v_left
      where p.owner = account.owner and p.grant_id = v_pin.grant_id and p.hold_id = v_pin.hold_id;
    end if;
    v_left := v_left - v_pin.amount;
  end loop;
end
$$;

create function weir_private.cover_debt(
  account weir_private.account, entry_id bigint, spent bigint default null
) returns void language plpgsql as $$
declare
  v_debt numeric;
  v_place integer;
  v_grant weir_private.credit_grants;
begin
  select spent + coalesce(sum(d.amount), 0), count(*) + 1 into v_debt, v_place
  from weir_private.credit_draws d
  where d.owner = account.owner and d.entry_id = cover_debt.entry_id;
  select least(sum(g.remaining) - account.balance, v_debt) into v_debt
  from weir_private.credit_grants g
  where g.owner = account.owner and g.bucket = account.bucket and g.live;
  for v_grant in
    select * from weir_private.credit_grants g
    where v_debt > 0 and g.owner = account.owner and g.bucket = account.bucket and g.live
      and (spent is not null or not g.renews)
    order by g.priority, g.expires_at, g.grant_id
  loop
    exit when v_debt <= 0;
    perform weir_private.record_draw(
      account.owner, entry_id, v_grant.grant_id, -least(v_debt, v_grant.remaining)::bigint,
      covers_debt => true, place => v_place);
    v_place := v_place + 1;
    if v_grant.renews then
      perform weir_private.trim_pins(account, v_grant.grant_id);
    end if;
    v_debt := v_debt - v_grant.remaining;
  end loop;
end
$$;

create function weir_private.open_grant(
  account weir_private.account, expires_at timestamptz, priority integer, category text,
  from_allowance boolean default false
) returns void language plpgsql as $$
begin
  expires_at := coalesce(expires_at, 'infinity');
  perform weir_private.note_grant(account.owner, account.bucket, due_at => expires_at);
  insert into weir_private.credit_grants (
    owner, grant_id, bucket, expires_at, remaining, from_allowance, priority, category)
  values (
    account.owner, account.next_id, account.bucket, expires_at, 0, from_allowance,
    coalesce(priority, 50), category);
end
$$;

create function weir_private.later_grants(account weir_private.account, after_priority integer)
returns table (grant_id bigint, expires_at timestamptz, free bigint, priority integer)
language sql stable as $$
  select g.grant_id, g.expires_at, g.free, g.priority
  from weir_private.live_grants(account.owner, account.bucket, account.at) g
  where g.free > 0 and (g.priority, g.expires_at, g.grant_id) > (
    after_priority, coalesce(account.grant_expires_at, '-infinity'), coalesce(account.grant_id, 0))
$$;

create function weir_private.take_from_grants(
  account weir_private.account, amount bigint, held_until timestamptz default null,
  lasting_only boolean default false
) returns weir_private.account language plpgsql as $$
declare
  v_priority integer := -1;
  v_is_late boolean := false;  -- past the credit that has no grant
  v_place integer := 0;
  v_part bigint;
begin
  while amount > 0 and account.grant_id is distinct from 0 loop
    if (account.grant_free > 0) is not true then
      if account.drawn is not null then
        account := weir_private.save_draws(account);
      end if;
      if v_priority < 0 and account.grant_id is not null then
        select g.priority into v_priority from weir_private.credit_grants g
        where g.owner = account.owner and g.grant_id = account.grant_id;
      end if;
      select g.grant_id, g.expires_at, g.free, g.priority
      into account.grant_id, account.grant_expires_at, account.grant_free, v_priority
      from weir_private.later_grants(account, v_priority) g
      where g.expires_at = 'infinity' or not lasting_only
      order by g.priority, g.expires_at, g.grant_id limit 1;
      if not found then
        account.grant_id := 0;
        exit;
      elsif v_priority > 50 and not v_is_late then
        v_is_late := true;
        select least(amount, sum(g.free) - account.available) into amount
        from weir_private.live_grants(account.owner, account.bucket, account.at) g;
        exit when amount <= 0;
      end if;
    end if;

    v_part := least(amount, account.grant_free);
    v_place := v_place + 1;
    if held_until is null then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
      values (account.owner, account.next_id, account.grant_id, false, -v_part, v_place);
      account.drawn := coalesce(account.drawn, 0) + v_part;
    else
      insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
      values (account.owner, account.grant_id, account.next_id, v_part, held_until);
    end if;
    account.grant_free := account.grant_free - v_part;
    amount := amount - v_part;
  end loop;

  if v_is_late and account.grant_id <> 0 then  -- The next spend must weigh that credit again.
    account := weir_private.save_account(account);
    account.grant_id := null;
    account.grant_expires_at := null;
    account.grant_free := null;
  end if;
  return account;
end
$$;

create function weir_private.ample_grant(account weir_private.account, amount bigint)
returns setof bigint language sql stable as $$
  select g.grant_id from (
    select f.grant_id, f.priority, f.remaining from weir_private.credit_grants f
    where f.owner = account.owner and f.bucket = account.bucket and f.live
    order by f.priority, f.expires_at, f.grant_id limit 1) g
  where g.priority <= 50 and g.remaining - amount >= account.balance::numeric - account.available
$$;

create function weir_private.reserve_from_grants(
  account weir_private.account, amount bigint, held_until timestamptz
) returns weir_private.account language plpgsql as $$
begin
  insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
  select account.owner, ample, account.next_id, amount, held_until
  from weir_private.ample_grant(account, 0) ample;
  return case when found then account
    else weir_private.take_from_grants(account, amount, held_until) end;
end
$$;

create function weir_private.pay_from_grants(
  account weir_private.account, amount bigint, lasting_only boolean
) returns weir_private.account language plpgsql as $$
declare
  v_grant_id bigint;
begin
  if (account.defers, account.grant_id) is null and not lasting_only then
    update weir_private.credit_grants g set remaining = g.remaining - amount
    where g.owner = account.owner
      and g.grant_id = (select ample from weir_private.ample_grant(account, amount) ample)
    returning g.grant_id into v_grant_id;
    if found then
      insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
      values (account.owner, account.next_id, v_grant_id, false, -amount, 1);
      return account;
    end if;
  end if;

  account := weir_private.take_from_grants(account, amount, null, lasting_only);
  if account.grant_id = 0 and account.available < account.balance then  -- the rest is reserved
    perform weir_private.cover_debt(account, account.next_id, spent => amount);
  end if;
  return account;
end
$$;

create function weir_private.last_clearing_id(budget weir_private.credit_budgets) returns bigint
language plpgsql stable as $$
begin
  return coalesce((
    select c.counts_after from weir_private.cleared_budgets c
    where c.owner = budget.owner and c.bucket = budget.bucket and c.path = budget.path
      and c.every = budget.every and c.months = budget.months), 0);
end
$$;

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

create or replace function weir_private.spent_under(budget weir_private.credit_budgets) returns numeric
language plpgsql stable as $$
declare
  v_after bigint := weir_private.last_clearing_id(budget);
begin
  return (select coalesce(sum(s.amount), 0) from weir_private.budget_spending(budget, v_after) s
          where weir_private.is_within(s.spender, budget.spender));
end
$$;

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

create or replace function weir_private.budget_denials(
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

create or replace function weir_private.refund_budgets(deduction weir_private.credit_entries, amount bigint)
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

set local citus.enable_ddl_propagation = on;

create type weir_private.entry_extras as (
  expires_at timestamptz,
  occurred_at timestamptz,
  counts_at timestamptz,
  category text,
  rolled_over bigint
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_extras(
  expires_at timestamptz default null, occurred_at timestamptz default null,
  counts_at timestamptz default null, category text default null, rolled_over bigint default null
) returns weir_private.entry_extras language sql immutable
return row(expires_at, occurred_at, counts_at, category, rolled_over);

create function weir_private.apply_rules(
  account weir_private.account, kind text, change bigint, spender text[], counts_at timestamptz
) returns weir_private.account language plpgsql as $$
begin
  if weir_private.has_rule(account.rules, 'watches') and not weir_private.may_be_offset(kind) then
    perform weir_private.check_watches(account.owner, account.bucket, account.balance, account.at);
  end if;
  if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change) then
    if weir_private.has_rule(account.rules, 'planned_budgets') then
      perform weir_private.add_budget(b) from weir_private.unopened_budgets(account, spender) b;
    end if;
    if account.defers and counts_at is null then
      account.spent := weir_private.add_spending(account.spent, spender, -change::numeric);
    else
      perform weir_private.count_spending(
        account, weir_private.paths_of(spender), -change, counts_at);
    end if;
  end if;
  if weir_private.has_rule(account.rules, 'allowance_watches')
     and not weir_private.may_be_offset(kind) then
    account := weir_private.save_account(account);
    perform weir_private.check_allowance_watches(account.owner, account.bucket);
  end if;
  return account;
end
$$;

create function weir_private.post_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text default null,
  metadata jsonb default null,
  spender text[] default null,
  refers_to bigint default null,
  other_owner text default null,
  grant_id bigint default null,
  extras weir_private.entry_extras default null
) returns weir_private.account language plpgsql as $$
declare
  v_funded bigint;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  if account.rules ?| '{overage,ahead}' or not extras is null then
    if weir_private.is_spending(kind, change) then
      v_funded := account.balance;
      account := weir_private.fund_spend(account, kind, -change, spender, extras.occurred_at);
      v_funded := account.balance - v_funded;
      if weir_private.has_rule(account.rules, 'ahead') then
        extras.counts_at := least(extras.counts_at, weir_private.now());
      end if;
    end if;
    if extras.counts_at is not null then
      perform weir_private.note_late_entry(account, extras.counts_at);
    end if;
  end if;

  account.balance := account.balance + change;
  account.available := account.available + change;
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata, refers_to,
    other_owner, spender, expires_at, occurred_at, counts_at, category, rolled_over)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    refers_to, other_owner, spender, extras.expires_at, extras.occurred_at, extras.counts_at,
    extras.category, extras.rolled_over);

  account.uncovered := account.uncovered + 1;
  if account.uncovered >= weir_private.subtotal_spacing() then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, account.balance, account.owner, account.bucket);
    account.uncovered := 0;
  end if;

  if grant_id is not null then
    perform weir_private.record_draw(account.owner, account.next_id, grant_id, change);
  elsif account.has_grants then
    if change + coalesce(v_funded, 0) < 0 and kind not in ('revoke', 'expiry', 'overage') then
      account := weir_private.pay_from_grants(
        account, -change - coalesce(v_funded, 0), lasting_only => kind = 'transfer');
    end if;
  end if;
  if account.rules not in ('[]', '["holds"]') then
    account := weir_private.apply_rules(account, kind, change, spender, extras.counts_at);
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

create function weir_private.as_posted(result weir.credit_result, account weir_private.account)
returns weir.credit_result language plpgsql immutable as $$
begin
  result.entry_id := account.next_id - 1;
  result.balance := account.balance;
  return result;
end
$$;

create function weir_private.stored_allowance(owner text, bucket text)
returns weir_private.credit_allowances language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances;
begin
  select * into v_allowance from weir_private.credit_allowances a
  where a.owner = stored_allowance.owner and a.bucket = stored_allowance.bucket;
  return v_allowance;
end
$$;

create function weir_private.store_allowance(allowance weir_private.credit_allowances) returns void
language plpgsql as $$
declare
  v_old weir_private.credit_allowances :=
    weir_private.stored_allowance(allowance.owner, allowance.bucket);
begin
  if v_old::text = allowance::text then
    return;
  end if;
  update weir_private.credit_grants g set renews = false
  where g.owner = allowance.owner and g.grant_id = nullif(v_old.grant_id, allowance.grant_id);
  update weir_private.credit_grants g
  set renews = true, period_start = allowance.period_start, expires_at = allowance.period_end
  where g.owner = allowance.owner and g.grant_id = allowance.grant_id;

  delete from weir_private.credit_allowances a
  where a.owner = allowance.owner and a.bucket = allowance.bucket;
  insert into weir_private.credit_allowances (
    owner, bucket, amount, every, anchor, time_zone, rollover_max, overage_max, cancelled,
    from_plan, reset_anchor, period_start, period_end, period_amount, period_rollover_max,
    period_overage_max, rollover, granted, used_earlier, overage, counts_after, grant_id,
    rolls_after)
  values (
    allowance.owner, allowance.bucket, allowance.amount, allowance.every, allowance.anchor,
    allowance.time_zone, allowance.rollover_max, allowance.overage_max, allowance.cancelled,
    allowance.from_plan, allowance.reset_anchor, allowance.period_start, allowance.period_end,
    allowance.period_amount, allowance.period_rollover_max, allowance.period_overage_max,
    allowance.rollover, allowance.granted, allowance.used_earlier, allowance.overage,
    allowance.counts_after, allowance.grant_id, allowance.rolls_after);
end
$$;

create function weir_private.allowance_used(
  allowance weir_private.credit_allowances, remaining bigint
) returns bigint language sql immutable
return (allowance).used_earlier + (allowance).granted - remaining;

create function weir_private.period_entries(allowance weir_private.credit_allowances)
returns setof weir_private.credit_entries language sql stable as $$
  select * from weir_private.credit_entries e
  where e.owner = allowance.owner and e.bucket = allowance.bucket
    and e.created_at >= allowance.period_start and e.entry_id > allowance.counts_after
$$;

create function weir_private.repaid_within(allowance weir_private.credit_allowances) returns bigint
language plpgsql stable as $$
declare
  v_grants bigint[] := array(
    select g.grant_id from weir_private.credit_grants g
    where g.owner = allowance.owner and g.grant_id > allowance.counts_after
      and g.bucket = allowance.bucket and g.from_allowance and g.expires_at > allowance.period_start
    order by 1);
begin
  return (
    select coalesce(-sum(d.amount), 0) from weir_private.credit_draws d
    where d.owner = allowance.owner and d.entry_id > v_grants[1] and d.covers_debt
      and d.grant_id = any (v_grants) and not exists (
        select from weir_private.credit_entries e
        where e.owner = allowance.owner and e.entry_id = d.entry_id));
end
$$;

create function weir_private.recounted(allowance weir_private.credit_allowances)
returns weir_private.credit_allowances language plpgsql stable as $$
declare
  v_spent numeric;
begin
  select coalesce(-sum(d.amount), 0) into v_spent
  from weir_private.period_entries(allowance) e,
       weir_private.net_draws(allowance.owner, e.entry_id) d
  join weir_private.credit_grants g on g.owner = allowance.owner and g.grant_id = d.grant_id
  where e.amount < 0 and e.kind not in ('allowance', 'expiry') and g.from_allowance
    and g.expires_at > e.created_at;
  allowance.used_earlier := v_spent + weir_private.repaid_within(allowance) - allowance.granted
    + weir_private.left_in_grant(allowance.owner, allowance.grant_id);
  select coalesce(sum(e.amount), 0) into allowance.overage
  from weir_private.period_entries(allowance) e where e.kind = 'overage';
  return allowance;
end
$$;

create function weir_private.keep_unused(
  owner text, bucket text, grant_id bigint, since timestamptz, until timestamptz, amount bigint,
  anchor timestamptz default null, every interval default null, time_zone text default null
) returns void language plpgsql as $$
begin
  since := coalesce(
    since, (select g.period_start from weir_private.credit_grants g
            where g.owner = keep_unused.owner and g.grant_id = keep_unused.grant_id),
    (weir_private.find_entry(owner, grant_id)).created_at);
  if amount > 0 and since < until then
    insert into weir_private.unused_credit as u (
      owner, bucket, until, grant_id, since, amount, anchor, every, time_zone)
    values (owner, bucket, until, grant_id, since, amount, anchor, every, time_zone)
    on conflict on constraint unused_credit_pkey do update set amount = u.amount + excluded.amount;
  end if;
end
$$;

create function weir_private.unused_at(owner text, bucket text, at timestamptz)
returns setof weir_private.unused_credit language sql stable as $$
  select * from weir_private.unused_credit u
  where u.owner = unused_at.owner and u.bucket = unused_at.bucket and u.since <= at and at < u.until
$$;

create function weir_private.revivable(account weir_private.account, amount bigint, at timestamptz)
returns bigint language plpgsql stable as $$
begin
  return (select least(revivable.amount, coalesce(sum(u.amount), 0))
          from weir_private.unused_at(account.owner, account.bucket, at) u);
end
$$;

create function weir_private.with_revivable(
  account weir_private.account, amount bigint, at timestamptz
) returns weir_private.account language plpgsql stable as $$
begin
  amount := weir_private.revivable(account, amount, at);
  if amount > 0 then
    account.available := amount + greatest(
      account.available, account.minimum_balance - weir_private.overage_left(account, 'capture'));
    account.balance := greatest(account.balance + amount, account.available);
  end if;
  return account;
end
$$;

create function weir_private.take_unused(
  account weir_private.account, amount bigint, at timestamptz, spend_id bigint
) returns void language plpgsql as $$
declare
  v_row weir_private.unused_credit;
  v_since timestamptz;
  v_until timestamptz;
begin
  for v_row in
    select * from weir_private.unused_at(account.owner, account.bucket, at) u
    order by u.until, u.grant_id, u.since
  loop
    delete from weir_private.unused_credit u
    where u.owner = account.owner and u.bucket = account.bucket and u.until = v_row.until
      and u.grant_id = v_row.grant_id and u.since = v_row.since;
    v_since := v_row.since;
    v_until := v_row.until;
    if v_row.every is not null then
      v_since := weir_private.period_edge(v_row.anchor, v_row.every, v_row.time_zone, at, 0);
      v_until := weir_private.period_edge(v_row.anchor, v_row.every, v_row.time_zone, at, 1);
      perform weir_private.keep_unused(
        v_row.owner, v_row.bucket, v_row.grant_id, span.since, span.until, v_row.amount,
        v_row.anchor, v_row.every, v_row.time_zone)
      from (values (v_row.since, v_since), (v_until, v_row.until)) span (since, until);
    end if;
    perform weir_private.keep_unused(
      v_row.owner, v_row.bucket, v_row.grant_id, v_since, v_until, v_row.amount - amount);
    insert into weir_private.revived_credit (owner, entry_id, until, grant_id, since, amount)
    values (v_row.owner, spend_id, v_until, v_row.grant_id, v_since, least(amount, v_row.amount));
    amount := amount - v_row.amount;
    exit when amount <= 0;
  end loop;
end
$$;

create function weir_private.overage_left(account weir_private.account, kind text) returns bigint
language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances;
begin
  if kind in ('set', 'transfer') or not weir_private.has_rule(account.rules, 'overage') then
    return 0;
  end if;
  v_allowance := weir_private.stored_allowance(account.owner, account.bucket);
  return case
    when account.at >= v_allowance.period_end
      then case when v_allowance.cancelled then 0 else v_allowance.overage_max end
    when v_allowance.period_overage_max = 0 then 0  -- even after a refund of earlier overage
    else greatest(v_allowance.period_overage_max - v_allowance.overage, 0)
  end;
end
$$;

create function weir_private.overage_for(account weir_private.account, kind text, amount bigint)
returns bigint language sql stable
return greatest(0, least(
  amount, weir_private.overage_left(account, kind),
  greatest((account).minimum_balance, 0) + amount::numeric - (account).balance))::bigint;

create function weir_private.post_funding(
  account weir_private.account, kind text, change bigint, spend_id bigint, spender text[]
) returns weir_private.account language plpgsql as $$
begin
  if change = 0 then
    return account;
  elsif kind = 'overage' then
    update weir_private.credit_allowances a set overage = a.overage + change
    where a.owner = account.owner and a.bucket = account.bucket;
  end if;
  perform weir_private.lock_owner(account.owner, ids => 1);
  return weir_private.post_entry(account, kind, change, spender => spender, refers_to => spend_id);
end
$$;

create function weir_private.fund_spend(
  account weir_private.account, kind text, amount bigint, spender text[], occurred_at timestamptz
) returns weir_private.account language plpgsql as $$
declare
  v_revived bigint := case when occurred_at is null then 0
    else weir_private.revivable(account, amount, occurred_at) end;
  v_overage bigint := weir_private.overage_for(account, kind, amount - v_revived);
  v_spend_id bigint := account.next_id + (v_revived > 0)::integer + (v_overage > 0)::integer;
begin
  if v_revived > 0 then
    perform weir_private.take_unused(account, v_revived, occurred_at, v_spend_id);
  end if;
  account := weir_private.post_funding(account, 'expiry', v_revived, v_spend_id, spender);
  return weir_private.post_funding(account, 'overage', v_overage, v_spend_id, spender);
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir_private.step as (
  bucket text collate "C",
  at timestamptz,
  kind text,
  amount bigint,
  grant_id bigint,         -- negative for one that an earlier step opens, until ids are given out
  expires_at timestamptz,  -- if the step opens the grant, or prolongs it
  since timestamptz,       -- when the periods began whose credit is lost
  rolled_over bigint,      -- the part of an expiry that the allowance gives again
  addition_id bigint,
  allowance weir_private.credit_allowances,
  entry_id bigint
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_step(
  bucket text, at timestamptz, kind text, amount bigint, grant_id bigint,
  expires_at timestamptz default null, since timestamptz default null,
  rolled_over bigint default null, addition_id bigint default null,
  allowance weir_private.credit_allowances default null
) returns weir_private.step language plpgsql immutable as $$
declare
  v_step weir_private.step;
begin
  select bucket, at, kind, amount, grant_id, expires_at, since, rolled_over, addition_id
  into v_step.bucket, v_step.at, v_step.kind, v_step.amount, v_step.grant_id, v_step.expires_at,
       v_step.since, v_step.rolled_over, v_step.addition_id;
  v_step.allowance := allowance;
  return v_step;
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir_private.outlook as (
  allowance weir_private.credit_allowances,
  remaining bigint,  -- of the allowance's grant
  debt bigint,       -- what the balance lacks of that
  kept bigint,       -- what holds keep of the grant whose period ended first
  opened integer,    -- how many grants the steps have opened
  steps weir_private.step[]
);

set local citus.enable_ddl_propagation = off;

create function weir_private.next_boundary(allowance weir_private.credit_allowances)
returns timestamptz language sql immutable
return case when not (allowance).cancelled or (allowance).grant_id is not null
  then (allowance).period_end end;

create function weir_private.reserved_of(allowance weir_private.credit_allowances, at timestamptz)
returns bigint language plpgsql stable as $$
begin
  return case when allowance.grant_id > 0 then (
    select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
    where p.owner = allowance.owner and p.grant_id = allowance.grant_id and p.held_until > at
  ) else 0 end;
end
$$;

create function weir_private.fit_to_terms(outlook weir_private.outlook, at timestamptz)
returns weir_private.outlook language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances := outlook.allowance;
  v_change bigint := coalesce(-weir_private.excess(v_allowance), 0);
  v_expires_at timestamptz;
begin
  if v_change < 0 then
    v_change := greatest(
      v_change, least(weir_private.reserved_of(v_allowance, at) - outlook.remaining, 0));
  end if;
  if v_change = 0 then
    return outlook;
  elsif v_allowance.grant_id is null then
    outlook.opened := outlook.opened + 1;
    v_allowance.grant_id := -outlook.opened;
    v_expires_at := v_allowance.period_end;
  end if;
  v_allowance.granted := v_allowance.granted + v_change;
  outlook.allowance := v_allowance;
  outlook.remaining := outlook.remaining + v_change;
  outlook.steps := outlook.steps || weir_private.new_step(
    v_allowance.bucket, at, 'allowance', v_change, v_allowance.grant_id, v_expires_at);
  return outlook;
end
$$;

create function weir_private.renewed(
  allowance weir_private.credit_allowances, at timestamptz, rollover bigint
) returns weir_private.credit_allowances language plpgsql immutable as $$
declare
  v_number bigint :=
    weir_private.period_number(allowance.anchor, allowance.every, allowance.time_zone, at);
begin
  allowance.period_start :=
    weir_private.period_start(allowance.anchor, allowance.every, allowance.time_zone, v_number);
  if allowance.period_start < allowance.period_end then  -- It overlaps the last, but starts afresh.
    allowance.counts_after := null;
  end if;
  allowance.period_end :=
    weir_private.period_start(allowance.anchor, allowance.every, allowance.time_zone, v_number + 1);
  allowance.period_amount := allowance.amount;
  allowance.period_rollover_max := allowance.rollover_max;
  allowance.period_overage_max := allowance.overage_max;
  allowance.rollover := rollover;
  allowance.used_earlier := 0;
  allowance.overage := 0;
  return allowance;
end
$$;

create function weir_private.is_idle(allowance weir_private.credit_allowances, free bigint)
returns boolean language sql immutable
return free = (allowance).granted
  and free = (allowance).amount + least(free, (allowance).rollover_max)
  and (allowance).period_rollover_max = (allowance).rollover_max
  and (allowance).used_earlier = 0 and not (allowance).cancelled
  and (allowance).period_start = weir_private.period_edge(
    (allowance).anchor, (allowance).every, (allowance).time_zone, (allowance).period_end, -1)
  and (allowance).period_end = weir_private.period_edge(
    (allowance).anchor, (allowance).every, (allowance).time_zone, (allowance).period_end, 0);

create function weir_private.end_period(outlook weir_private.outlook, until timestamptz)
returns weir_private.outlook language plpgsql stable as $$
declare
  v_old weir_private.credit_allowances := outlook.allowance;
  v_repaid bigint := least(outlook.debt, outlook.remaining);
  v_reserved bigint := weir_private.reserved_of(v_old, v_old.period_end);
  v_free bigint := greatest(outlook.remaining - v_repaid - v_reserved, 0);
  v_rollover bigint :=
    case when v_old.cancelled then 0 else least(v_free, v_old.period_rollover_max) end;
  v_new weir_private.credit_allowances := v_old;
begin
  if weir_private.is_idle(v_old, v_free) then
    v_new := weir_private.renewed(v_old, until, v_rollover);
    outlook.allowance := v_new;
    outlook.steps := outlook.steps || weir_private.new_step(
      v_old.bucket, v_new.period_start, 'idle', v_old.amount, v_old.grant_id, v_new.period_end,
      v_old.period_start, allowance => v_old);
    return outlook;
  end if;

  outlook.steps := outlook.steps
    || weir_private.new_step(v_old.bucket, v_old.period_end, 'repayment', -v_repaid, v_old.grant_id)
    || weir_private.new_step(
      v_old.bucket, v_old.period_end, 'expiry', -v_free, v_old.grant_id,
      since => v_old.period_start, rolled_over => v_rollover);
  outlook.debt := outlook.debt - v_repaid;
  outlook.kept := coalesce(outlook.kept, outlook.remaining - v_repaid - v_free);
  outlook.remaining := 0;
  if v_old.cancelled then
    select 0, 0, 0 into v_new.period_amount, v_new.rollover, v_new.used_earlier;
  else
    v_new := weir_private.renewed(v_old, v_old.period_end, v_rollover);
  end if;
  if v_reserved > 0 and weir_private.excess(v_old) > 0 then  -- Holds keep more than the terms gave.
    v_new.rolls_after := v_old.grant_id;
  end if;
  v_new.grant_id := null;
  v_new.granted := 0;
  outlook.allowance := v_new;
  return weir_private.fit_to_terms(outlook, v_old.period_end);
end
$$;

create function weir_private.due_expiries(owner text, at timestamptz)
returns table (
  bucket text, grant_id bigint, from_allowance boolean, expired_at timestamptz, amount bigint,
  kept bigint
) language sql stable as $$
  select g.bucket, g.grant_id, g.from_allowance, step.instant, step.amount::bigint,
         step.kept::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select instant, kept,
           lag(kept, 1, g.remaining::numeric) over (order by instant) - kept as amount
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

create function weir_private.stored_outlook(owner text, bucket text) returns weir_private.outlook
language plpgsql stable as $$
declare
  v_allowance weir_private.credit_allowances := weir_private.stored_allowance(owner, bucket);
  v_outlook weir_private.outlook;
begin
  v_outlook.allowance := v_allowance;
  v_outlook.remaining := weir_private.left_in_grant(owner, v_allowance.grant_id);
  -- No other grant has credit left while there is a debt.
  select least(greatest(v_outlook.remaining::numeric - l.balance, 0), 9223372036854775807), 0
  into v_outlook.debt, v_outlook.opened from weir_private.ledger_sum(owner, bucket) l;
  return v_outlook;
end
$$;

create function weir_private.expire_credit(
  outlook weir_private.outlook, bucket text, at timestamptz, grant_id bigint, amount bigint,
  from_allowance boolean
) returns weir_private.outlook language plpgsql immutable as $$
declare
  v_allowance weir_private.credit_allowances := outlook.allowance;
  v_rolled_over bigint;
begin
  if from_allowance and not v_allowance.cancelled
     and grant_id > coalesce(v_allowance.rolls_after, 0) then
    v_rolled_over :=
      greatest(least(amount, v_allowance.period_rollover_max - v_allowance.rollover), 0);
    v_allowance.rollover := v_allowance.rollover + v_rolled_over;
    outlook.allowance := v_allowance;
  end if;
  outlook.steps := outlook.steps
    || weir_private.new_step(bucket, at, 'expiry', -amount, grant_id, rolled_over => v_rolled_over);
  return outlook;
end
$$;

create function weir_private.start_credit(
  outlook weir_private.outlook, addition weir_private.scheduled_credits, until timestamptz
) returns weir_private.outlook language plpgsql immutable as $$
declare
  v_repaid bigint := least(outlook.debt, addition.amount);
  v_grant_id bigint;
begin
  if weir_private.needs_grant(addition.expires_at, addition.priority, addition.category) then
    outlook.opened := outlook.opened + 1;
    v_grant_id := -outlook.opened;
  end if;
  outlook.debt := outlook.debt - v_repaid;
  outlook.steps := outlook.steps || weir_private.new_step(
    addition.bucket, addition.starts_at, 'add', addition.amount, v_grant_id, addition.expires_at,
    addition_id => addition.addition_id);
  if v_grant_id is not null then
    outlook.steps := outlook.steps || weir_private.new_step(
      addition.bucket, addition.starts_at, 'repayment', -v_repaid, v_grant_id);
  end if;
  if addition.expires_at <= until then
    outlook.steps := outlook.steps || weir_private.new_step(
      addition.bucket, addition.expires_at, 'expiry', v_repaid - addition.amount, v_grant_id);
  end if;
  return outlook;
end
$$;

create function weir_private.bucket_steps(owner text, bucket text, until timestamptz)
returns setof weir_private.step language plpgsql stable as $$
declare
  v_outlook weir_private.outlook := weir_private.stored_outlook(owner, bucket);
  v_stored weir_private.credit_allowances := v_outlook.allowance;
  v_event record;
begin
  for v_event in
    select d.expired_at as at, 'expiry' as kind, d.grant_id as id, d.amount, d.kept,
           d.from_allowance
    from weir_private.due_expiries(owner, until) d where d.bucket = bucket_steps.bucket
    union all
    select s.starts_at, 'start', s.addition_id, null, null, null
    from weir_private.scheduled_credits s
    where s.owner = bucket_steps.owner and s.bucket = bucket_steps.bucket and s.is_waiting
      and s.starts_at <= until
    union all  -- As each hold ends, more of a lowered allowance can be taken back.
    select p.held_until, 'stop', null, null, null, null from weir_private.credit_pins p
    where weir_private.excess(v_stored) > 0 and p.owner = bucket_steps.owner
      and p.grant_id = v_stored.grant_id and p.held_until < until
    union all
    select until, 'stop', null, null, null, null
    order by at, kind, id
  loop
    while weir_private.next_boundary(v_outlook.allowance) <= v_event.at loop
      v_outlook := weir_private.end_period(v_outlook, v_event.at);
      return query select * from unnest(v_outlook.steps);
      v_outlook.steps := null;
    end loop;

    if v_event.kind = 'start' then
      v_outlook := weir_private.start_credit(
        v_outlook, weir_private.scheduled_credit(owner, v_event.id), until);
    elsif v_event.kind = 'expiry' then
      if v_event.id = v_stored.grant_id then  -- It may have repaid debt since it was stored.
        v_event.amount := greatest(v_outlook.kept - v_event.kept, 0);
        v_outlook.kept := v_outlook.kept - v_event.amount;
      end if;
      v_outlook := weir_private.expire_credit(
        v_outlook, bucket, v_event.at, v_event.id, v_event.amount, v_event.from_allowance);
    end if;
    v_outlook := weir_private.fit_to_terms(v_outlook, v_event.at);
    return query select * from unnest(v_outlook.steps);
    v_outlook.steps := null;
  end loop;

  if v_stored.owner is not null then
    return next weir_private.new_step(
      bucket, until, 'state', v_outlook.remaining, (v_outlook.allowance).grant_id,
      allowance => v_outlook.allowance);
  end if;
end
$$;

create function weir_private.is_entry(step_kind text) returns boolean
language sql immutable
return step_kind in ('add', 'allowance', 'expiry');

create or replace function weir_private.due_change(owner text, bucket text, at timestamptz) returns bigint
language plpgsql stable as $$
begin
  return (
    select coalesce(sum(s.amount), 0)
    from weir_private.bucket_steps(owner, bucket, least(at, '9999-12-31 00:00+00')) s
    where weir_private.is_entry(s.kind));
end
$$;

create function weir_private.due_steps(
  owner text, last_id bigint, until timestamptz, not_before timestamptz default null
) returns setof weir_private.step language plpgsql stable as $$
begin
  not_before := greatest(not_before, weir_private.last_entry_time(owner));
  return query
  select s.bucket collate "C", greatest(s.at, not_before), s.kind, s.amount,
         case when s.grant_id < 0 then first_value(s.id) over of_grant else s.grant_id end,
         s.expires_at, s.since, s.rolled_over, s.addition_id, s.allowance,
         case when s.kind not in ('idle', 'state') then s.id end
  from (
    select s.*, last_id + count(*) filter (where s.kind not in ('idle', 'state')) over (
      order by s.at, s.bucket, s.ordinality rows unbounded preceding) as id
    from unnest(array(
      select a.bucket from weir_private.credit_allowances a where a.owner = due_steps.owner
      union
      select g.bucket from weir_private.credit_grants g
      where g.owner = due_steps.owner and g.live and g.expires_at <= until
      union
      select c.bucket from weir_private.scheduled_credits c
      where c.owner = due_steps.owner and c.is_waiting
    )) b (bucket), weir_private.bucket_steps(owner, b.bucket, until) with ordinality s
    where s.amount <> 0 or s.kind = 'state' or s.kind = 'idle' and s.grant_id is not null
  ) s
  window of_grant as (partition by s.bucket, s.grant_id order by s.ordinality)
  order by s.at, s.bucket, s.ordinality;
end
$$;

create function weir_private.unrecorded_steps(owner text) returns setof weir_private.step
language plpgsql stable as $$
declare
  v_now timestamptz := weir_private.now();
  v_last_id bigint;
begin
  select o.version into v_last_id from weir_private.credit_owners o
  where o.owner = unrecorded_steps.owner and o.due_at <= v_now;
  if found then
    return query select * from weir_private.due_steps(owner, v_last_id, v_now);
  end if;
end
$$;

create function weir_private.due_entries(owner text)
returns table (
  entry_id bigint, bucket text, amount bigint, kind text, description text, metadata jsonb,
  created_at timestamptz, expires_at timestamptz, refers_to bigint, category text,
  rolled_over bigint
) language plpgsql rows 2 stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return query
  select s.entry_id, s.bucket collate "default", s.amount, s.kind, c.description, c.metadata, s.at,
         s.expires_at, coalesce(s.addition_id, nullif(s.grant_id, s.entry_id)), c.category,
         nullif(s.rolled_over, 0)
  from weir_private.unrecorded_steps(owner) s
  left join weir_private.scheduled_credit(owner, s.addition_id) c on true
  where weir_private.is_entry(s.kind);
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_entries as
select
  entry_id, owner, bucket, amount, kind, description, metadata, created_at,
  expires_at, refers_to, other_owner, spender, occurred_at, category, rolled_over
from weir_private.credit_entries
union all
select
  (e).entry_id, owner, (e).bucket collate "C", (e).amount, (e).kind, (e).description, (e).metadata,
  (e).created_at, (e).expires_at, (e).refers_to, null, null, null, (e).category, (e).rolled_over
from (
  select owner, weir_private.due_entries(owner) as e from weir_private.credit_owners
  where due_at <= (select weir_private.now())
) as due;

comment on view weir.credit_entries is
'The ledger, with the expiries, renewals and scheduled additions that are due and not yet stored.
`kind` is add, deduct, modify, set, capture, refund, revoke, transfer, allowance, overage or expiry.
`refers_to` is the hold captured, the deduction refunded or funded, the addition that was scheduled,
revoked, adjusted or expired, or the entry of `other_owner` in a transfer. `occurred_at` is set for
work that was billed after the fact. `rolled_over` is the part of an expiry that was given again.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.next_credit_event(owner text, at timestamptz) returns timestamptz
language plpgsql stable as $$
#variable_conflict use_variable
begin
  return least(
    'infinity',
    (select min(weir_private.next_boundary(a)) from weir_private.credit_allowances a
     where a.owner = owner),
    (select min(p.held_until) from weir_private.credit_allowances a
     join weir_private.credit_pins p on p.owner = owner and p.grant_id = a.grant_id
     where a.owner = owner and weir_private.excess(a) > 0 and p.held_until > at),
    (select g.expires_at from weir_private.credit_grants g
     where g.owner = owner and g.live and g.expires_at > at order by g.expires_at limit 1),
    (select min(p.held_until) from weir_private.credit_grants g
     join weir_private.credit_pins p on p.owner = owner and p.grant_id = g.grant_id
     where g.owner = owner and g.live and g.expires_at <= at and p.held_until > at),
    (select min(s.starts_at) from weir_private.scheduled_credits s
     where s.owner = owner and s.is_waiting),
    (select s.budgets_due_at from weir_private.subscriptions s where s.owner = owner));
end
$$;

create function weir_private.post_step(account weir_private.account, step weir_private.step)
returns weir_private.account language plpgsql as $$
declare
  v_addition weir_private.scheduled_credits;
begin
  if step.kind = 'add' then
    update weir_private.scheduled_credits s set is_waiting = false
    where s.owner = account.owner and s.addition_id = step.addition_id returning * into v_addition;
  end if;
  if step.grant_id = account.next_id then
    perform weir_private.open_grant(
      account, step.expires_at, v_addition.priority, v_addition.category, step.kind = 'allowance');
  end if;
  return weir_private.post_entry(
    account, step.kind, step.amount, v_addition.description, v_addition.metadata,
    refers_to => coalesce(step.addition_id, nullif(step.grant_id, account.next_id)),
    grant_id => step.grant_id,
    extras => weir_private.new_extras(
      expires_at => step.expires_at, category => v_addition.category,
      rolled_over => nullif(step.rolled_over, 0)));
end
$$;

create function weir_private.store_step(owner text, step weir_private.step, last_id bigint)
returns void language plpgsql as $$
declare
  v_allowance weir_private.credit_allowances := step.allowance;
begin
  case step.kind
  when 'expiry' then
    perform weir_private.keep_unused(
      owner, step.bucket, step.grant_id, step.since, step.at,
      -step.amount - coalesce(step.rolled_over, 0));
  when 'repayment' then
    perform weir_private.record_draw(owner, step.entry_id, step.grant_id, step.amount, true);
  when 'idle' then
    update weir_private.credit_grants g set expires_at = step.expires_at
    where g.owner = store_step.owner and g.grant_id = step.grant_id;
    perform weir_private.keep_unused(
      owner, step.bucket, step.grant_id, step.since, step.at, step.amount, v_allowance.anchor,
      v_allowance.every, v_allowance.time_zone);
  when 'state' then
    v_allowance.grant_id := step.grant_id;
    v_allowance.counts_after := coalesce(v_allowance.counts_after, last_id);
    perform weir_private.store_allowance(v_allowance);
  else
    null;
  end case;
end
$$;

create function weir_private.catch_up(
  owner text, at timestamptz, not_before timestamptz default null
) returns void language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_step weir_private.step;
  v_last_id bigint;
  v_account weir_private.account;
begin
  select * into v_row from weir_private.credit_owners o where o.owner = catch_up.owner;
  for v_step in select * from weir_private.due_steps(owner, v_row.version, at, not_before) loop
    if weir_private.is_entry(v_step.kind) then
      if v_account.bucket is distinct from v_step.bucket then
        v_account := weir_private.stored_account(v_row, v_step.bucket, v_step.entry_id, v_step.at);
      end if;
      v_account.at := v_step.at;
      v_account.next_id := v_step.entry_id;
      v_account := weir_private.post_step(v_account, v_step);
    end if;
    perform weir_private.store_step(owner, v_step, v_row.version);
    v_last_id := coalesce(v_step.entry_id, v_last_id);
  end loop;
  delete from weir_private.credit_pins p where p.owner = catch_up.owner and p.held_until <= at;
  perform weir_private.carry_due_budgets(owner, at);

  update weir_private.credit_owners o
  set version = coalesce(v_last_id, o.version),
      due_at = weir_private.next_credit_event(catch_up.owner, at)
  where o.owner = catch_up.owner;
  if v_row.rules is not null then
    perform weir_private.review_watches(owner, v_row.version, at);
  end if;
end
$$;

create function weir_private.settled_balance(account weir_private.account) returns bigint
language plpgsql as $$
begin
  perform weir_private.catch_up(account.owner, account.at, not_before => account.at);
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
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
  if exists (select 1 from weir_private.credit_entries e where e.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_holds h where h.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_allowances a where a.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_budgets b where b.bucket = v_new.bucket)
     or exists (select 1 from weir_private.scheduled_credits s where s.bucket = v_new.bucket)
     or exists (select 1 from weir_private.plans p
                where p.terms -> 'allowances' ? v_new.bucket or p.terms -> 'budgets'
                  @> jsonb_build_array(jsonb_build_object('bucket', v_new.bucket))) then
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
has entries, holds, allowances or budgets, or is named in a plan.';

create or replace function weir.in_currency(answer jsonb, currency text, bucket text default 'default')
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
      'amount', 'available', 'balance', 'below', 'captured', 'collected', 'held', 'max',
      'minimum_balance', 'next_amount', 'overage', 'overage_max', 'remaining', 'reported',
      'requested', 'reserved', 'rolled_over', 'rollover', 'rollover_max', 'unpaid', 'used']) name
    where jsonb_typeof(answer -> name) = 'number');
end
$$;

create or replace function weir.id_in_bucket(owner text, id bigint, bucket text default 'default')
returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_wanted text collate "C" := weir_private.bucket_or_default(bucket);
  v_actual text collate "C";
begin
  select e.bucket into v_actual from weir_private.credit_entries e
  where e.owner = v_owner and e.entry_id = id
  union all
  select h.bucket from weir_private.credit_holds h where h.owner = v_owner and h.hold_id = id;
  if not found then
    v_actual := coalesce(
      (weir_private.scheduled_credit(v_owner, id)).bucket,
      (select d.bucket collate "C" from weir_private.due_entries(v_owner) d where d.entry_id = id));
  end if;

  if v_actual <> v_wanted then
    perform weir_private.bad_argument(
      'wrong_bucket',
      format('entry or hold %s is in bucket %s, not %s', id, weir_private.quoted(v_actual),
             weir_private.quoted(v_wanted)));
  end if;
  return id;
end
$$;

create function weir_private.passes_with_overage(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean
) returns boolean language sql stable
return weir_private.passes_guard(account, change, allow_overdraft)
  or (account).available::numeric + weir_private.overage_left(account, kind) + change
    >= (account).minimum_balance;

create or replace function weir_private.with_message(denial jsonb) returns jsonb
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
      'insufficient credits for %s, but %s is available%s%s%s', v_place,
      weir_private.amount_text(v_money, (denial -> 'available')::numeric),
      ', with ' || weir_private.amount_text(v_money, (denial -> 'overage_left')::numeric)
        || ' of overage left',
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

create or replace function weir_private.affordable_at(account weir_private.account, change bigint)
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
    return case when weir_private.passes_with_overage(account, 'deduct', change, false)
      then v_renewal end;
  end if;
  return null;
end
$$;

create or replace function weir_private.shortfall(account weir_private.account, kind text, change bigint)
returns jsonb language plpgsql stable as $$
begin
  return weir_private.with_message(jsonb_strip_nulls(jsonb_build_object(
    'code', 'insufficient_credits', 'owner', account.owner, 'bucket', account.bucket,
    'requested', change, 'available', account.available, 'minimum_balance', account.minimum_balance,
    'overage_left', case when weir_private.has_rule(account.rules, 'overage')
      then weir_private.overage_left(account, kind) end,
    'retry_at', case when kind <> 'transfer' and weir_private.has_rule(account.rules, 'allowance')
      then weir_private.utc_text(weir_private.affordable_at(account, change)) end)));
end
$$;

create or replace function weir_private.list_denials(
  account weir_private.account, kind text, change bigint, allow_overdraft boolean, spender text[],
  except_hold bigint
) returns jsonb language plpgsql stable as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change) then
    v_denials := weir_private.budget_denials(account, -change::numeric, spender, except_hold);
  end if;
  if not weir_private.passes_with_overage(account, kind, change, allow_overdraft) then
    v_denials := v_denials || weir_private.shortfall(account, kind, change);
  end if;
  return nullif(v_denials, '[]');
end
$$;

create or replace function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null,
  spender text[] default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
    v_account.balance :=
      v_account.balance + weir_private.overage_for(v_account, 'deduct' collate "C", amount);
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.refuse_change(v_account, v_change, v_denials, raising => false);
end
$$;

create function weir_private.is_repeat(owner text, idempotency_key text, request jsonb)
returns boolean language plpgsql as $$
declare
  v_first weir.credit_result;
begin
  if idempotency_key is null or not weir_private.valid_notes(null, null, idempotency_key) then
    return false;
  end if;
  v_first := weir_private.replay(v_first, owner, idempotency_key, request);
  if v_first.replayed then
    return true;
  end if;
  perform weir_private.remember(owner, idempotency_key, request, '{}');
  return false;
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir_private.grant_terms as (
  expires_at timestamptz,
  priority integer,
  starts_at timestamptz,
  category text
);

set local citus.enable_ddl_propagation = off;

create function weir_private.terms_of(
  expires_at timestamptz, priority integer, starts_at timestamptz, category text
) returns weir_private.grant_terms language plpgsql as $$
declare
  v_terms weir_private.grant_terms;
begin
  if (expires_at, priority, starts_at, category) is null then
    return null;
  elsif category in ('allowance', 'expired', 'overage') then
    perform weir_private.bad_argument(
      'invalid_category', format('reports use the name %s, so it cannot be a category', category),
      '{"argument": "category"}');
  end if;
  v_terms.expires_at := expires_at;
  v_terms.priority := weir_private.valid_number('priority', coalesce(priority, 50), 0, 100);
  if starts_at is not null then
    v_terms.starts_at := weir_private.valid_instant('starts_at', starts_at);
  end if;
  if category is not null then
    v_terms.category := weir_private.valid_name('category', category);
  end if;
  return v_terms;
end
$$;

create function weir_private.post_addition(
  account weir_private.account, amount bigint, description text, metadata jsonb,
  terms weir_private.grant_terms
) returns weir_private.account language plpgsql as $$
declare
  v_grant_id bigint;
begin
  if terms.expires_at is not null then
    perform weir_private.valid_future('expires_at', terms.expires_at, account.at);
  end if;
  if terms.expires_at <= terms.starts_at then
    perform weir_private.bad_argument(
      'invalid_range', 'expires_at must be after starts_at', '{"argument": "expires_at"}');
  elsif terms.starts_at > account.at then
    amount := weir_private.valid_limit('amount', amount);
    insert into weir_private.scheduled_credits (
      owner, addition_id, bucket, amount, is_waiting, created_at, starts_at, expires_at, priority,
      category, description, metadata)
    values (
      account.owner, account.next_id, account.bucket, amount, true, account.at, terms.starts_at,
      terms.expires_at, terms.priority, terms.category, description, metadata);
    perform weir_private.note_grant(account.owner, account.bucket, due_at => terms.starts_at);
    account.next_id := account.next_id + 1;
    return account;
  elsif weir_private.needs_grant(terms.expires_at, terms.priority, terms.category) then
    v_grant_id := account.next_id;
    perform weir_private.open_grant(account, terms.expires_at, terms.priority, terms.category);
  end if;

  account := weir_private.post_entry(
    account, 'add', amount, description, metadata, grant_id => v_grant_id,
    extras => weir_private.new_extras(expires_at => terms.expires_at, category => terms.category));
  if v_grant_id is not null and (account.balance < amount or account.rules is not null) then
    perform weir_private.cover_debt(account, v_grant_id);
  end if;
  return account;
end
$$;

create function weir_private.is_addition(kind text, amount bigint, refers_to bigint) returns boolean
language sql immutable
return amount > 0 and kind not in ('refund', 'expiry', 'overage')
  and (kind <> 'allowance' or refers_to is null);

create function weir_private.additions_of(owner text, of_bucket text default null)
returns table (
  entry_id bigint, bucket text, amount bigint, remaining bigint, expires_at timestamptz,
  description text, metadata jsonb, created_at timestamptz, priority integer, category text,
  starts_at timestamptz
) language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
#variable_conflict use_column
declare
  v_steps weir_private.step[] := array(select s from weir_private.unrecorded_steps(owner) s);
begin
  return query
  with entries as (
    select e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.category,
           g.priority, g.expires_at, g.remaining, (
             select coalesce(sum(r.amount), 0) from weir_private.credit_entries r
             where r.owner = additions_of.owner and r.refers_to = e.entry_id
               and r.kind = case e.kind when 'allowance' then 'allowance' else 'revoke' end
           ) as adjusted, e.kind = 'allowance' as is_allowance
    from weir_private.credit_entries e
    left join weir_private.credit_grants g on g.owner = e.owner and g.grant_id = e.entry_id
    where e.owner = additions_of.owner and (of_bucket is null or e.bucket = of_bucket)
      and weir_private.is_addition(e.kind, e.amount, e.refers_to)
    union all
    select s.entry_id, s.bucket, s.amount, c.description, c.metadata, s.at, c.category, c.priority,
           null, case when s.grant_id is not null then 0 end, 0, s.kind = 'allowance'
    from unnest(v_steps) s
    left join weir_private.scheduled_credits c
      on c.owner = additions_of.owner and c.addition_id = s.addition_id
    where (s.kind = 'add' or s.entry_id = s.grant_id) and s.bucket = coalesce(of_bucket, s.bucket)
  ), additions as (
    select e.*, e.remaining + coalesce(due.change, 0) as in_grant,
           e.amount + e.adjusted + coalesce(due.adjusted, 0) as size,
           greatest(e.expires_at, due.expires_at) as ends_at
    from entries e left join (
      select s.grant_id, sum(s.amount) filter (where s.entry_id is not null) as change,
             sum(s.amount) filter (where s.kind = 'allowance' and s.entry_id <> s.grant_id)
               as adjusted,
             max(s.expires_at) as expires_at
      from unnest(v_steps) s group by s.grant_id
    ) due on due.grant_id = e.entry_id
  ), balances as materialized (
    select b.bucket, l.balance + (
      select coalesce(sum(s.amount), 0) from unnest(v_steps) s
      where s.bucket = b.bucket and weir_private.is_entry(s.kind)) - b.in_grants as lasting
    from (select a.bucket, coalesce(sum(a.in_grant), 0) as in_grants from additions a group by 1) b,
         weir_private.ledger_sum(additions_of.owner, b.bucket) l
  )
  select a.entry_id, a.bucket collate "default",
         (case when a.is_allowance then a.size else a.amount end)::bigint,
         coalesce(a.in_grant, greatest(0, a.size + least(0, b.lasting - sum(a.size) filter (
           where a.in_grant is null) over (partition by a.bucket order by a.entry_id desc)
         )))::bigint,
         nullif(a.ends_at, 'infinity'), a.description, a.metadata, a.created_at,
         coalesce(a.priority, 50), a.category, a.created_at
  from additions a join balances b on b.bucket = a.bucket
  union all
  select c.addition_id, c.bucket collate "default", c.amount, 0, c.expires_at, c.description,
         c.metadata, c.created_at, c.priority, c.category, c.starts_at
  from weir_private.scheduled_credits c
  where c.owner = additions_of.owner and c.bucket = coalesce(of_bucket, c.bucket) and c.is_waiting
    and c.addition_id <> all (array(
      select s.addition_id from unnest(v_steps) s where s.kind = 'add'));
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_grants as
select
  owner, (a).entry_id, (a).bucket collate "C" as bucket, (a).amount, (a).remaining, (a).expires_at,
  (a).description, (a).metadata, (a).created_at, (a).priority, (a).category, (a).starts_at
from (select owner, weir_private.additions_of(owner) as a from weir_private.credit_owners) as owned;

comment on view weir.credit_grants is
'Every addition, with what is left of it now. `expires_at` is null if it does not expire. One whose
`starts_at` is still to come has nothing remaining yet.';

set local citus.enable_ddl_propagation = off;

create function weir_private.apply_change(
  inout account weir_private.account, operation text, amount bigint, description text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, terms weir_private.grant_terms,
  spender text[], raising boolean, out result weir.credit_result
) language plpgsql as $$
declare
  v_request jsonb;
  v_change bigint;
  v_denials jsonb;
begin
  if idempotency_key is not null then
    v_request := weir_private.credit_request(operation, account.bucket, amount, null, spender);
    result := weir_private.replay(result, account.owner, idempotency_key, v_request);
    if result.replayed then
      return;
    end if;
  end if;

  v_change := case operation
    when 'deduct' then -amount
    when 'set' then weir_private.checked_bigint(amount::numeric - account.balance)
    else amount
  end;
  if account.defers and not weir_private.passes_guard(account, v_change, allow_overdraft) then
    account := weir_private.save_account(account);  -- the denial reads the grants
  end if;
  v_denials := weir_private.denials_of(account, operation, v_change, allow_overdraft, spender);
  if v_denials is not null then
    result := weir_private.refuse_change(account, v_change, v_denials, raising);
    return;
  end if;

  result := weir_private.credit_accepted(
    account, v_change, case when v_change <> 0 then account.next_id end);
  if not terms is null then
    account := weir_private.post_addition(account, v_change, description, metadata, terms);
    result := weir_private.as_posted(result, account);
  elsif v_change <> 0 then
    account :=
      weir_private.post_entry(account, operation, v_change, description, metadata, spender);
    if account.balance <> result.balance then
      result := weir_private.as_posted(result, account);
    end if;
  end if;
  if idempotency_key is not null then
    perform weir_private.remember(account.owner, idempotency_key, v_request, to_jsonb(result));
  end if;
end
$$;

create function weir_private.change_balance(
  operation text, owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, terms weir_private.grant_terms,
  spender text[], caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  if (amount > 0) is not true then
    amount := weir_private.valid_amount(operation, amount);
  end if;
  if not (description, metadata, idempotency_key, allow_overdraft, spender) is null then
    spender := weir_private.check_write(
      description, metadata, idempotency_key, allow_overdraft, spender, caller);
  end if;

  return (weir_private.apply_change(
    weir_private.open_account(
      weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket)),
    operation, amount, description, metadata, idempotency_key, allow_overdraft, terms, spender,
    raising)).result;
end
$$;

create function weir.add_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null, priority integer default null,
  starts_at timestamptz default null, category text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.change_balance(
    'add', owner collate "C", amount, description, bucket, metadata, idempotency_key, null,
    weir_private.terms_of(expires_at, priority, starts_at, category), spender => null,
    caller => null, raising => true);
end
$$;

comment on function weir.add_credits is
'Adds a positive amount. With `expires_at`, what is left of it then leaves the balance. Credit of
a lower `priority`, from 0 to 100 and by default 50, is spent first. With a `starts_at` to come, it
joins the balance then, and `entry_id` stands for it. `category` names it in reports.';

create or replace function weir_caller.deduct_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, spender text[], raising boolean
) returns weir.credit_result language sql
return weir_private.change_balance(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create or replace function weir_caller.modify_credits(
  owner text, amount bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, spender text[], raising boolean
) returns weir.credit_result language sql
return weir_private.change_balance(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create or replace function weir_caller.set_credits(
  owner text, balance bigint, description text, bucket text, metadata jsonb, idempotency_key text,
  allow_overdraft boolean, raising boolean
) returns weir.credit_result language sql
return weir_private.change_balance(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, null, current_user, raising);

create or replace function weir.credit_buckets(owner text) returns setof text
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_due text[] := array(select distinct d.bucket from weir_private.due_entries(v_owner) d);
  v_bucket text collate "C" := '';
begin
  loop
    v_bucket := least(
      (select e.bucket from weir_private.credit_entries e
       where e.owner = v_owner and e.bucket > v_bucket order by e.bucket limit 1),
      (select min(due collate "C") from unnest(v_due) due where due collate "C" > v_bucket));
    exit when v_bucket is null;
    return next v_bucket;
  end loop;
end
$$;

create or replace function weir.credit_statement(
  owner text,
  bucket text default 'default',
  after_entry_id bigint default null,
  max_entries integer default 100,
  newest_first boolean default false
) returns setof weir.statement_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_count bigint := weir_private.valid_number('max_entries', coalesce(max_entries, 100), 1, 10000);
  v_time timestamptz := case when newest_first then 'infinity'::timestamptz else '-infinity' end;
  v_id bigint := coalesce(after_entry_id, 0);
begin
  if v_id <> 0 then
    v_time := coalesce(
      (select d.created_at from weir_private.due_entries(v_owner) d where d.entry_id = v_id),
      (weir_private.find_entry(v_owner, v_id)).created_at);
  end if;

  return query
  with due as materialized (
    select * from weir_private.due_entries(v_owner) d where d.bucket = v_bucket
  ), stored as (
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first is not true
       and (e.created_at, e.entry_id) > (v_time, v_id)
     order by e.created_at, e.entry_id limit v_count)
    union all
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first
       and (e.created_at, e.entry_id) < (v_time, v_id)
     order by e.created_at desc, e.entry_id desc limit v_count)
  ), page as (
    select * from (
      select s.entry_id, s.amount, s.kind, s.description, s.metadata, s.created_at, s.spender
      from stored s
      union all
      select d.entry_id, d.amount, d.kind, d.description, d.metadata, d.created_at, null from due d
      where v_id = 0 or case when newest_first then d.entry_id < v_id else d.entry_id > v_id end
    ) p order by case when newest_first then -p.entry_id else p.entry_id end limit v_count
  ), opening as materialized (
    select ledger.balance + (
      select coalesce(sum(d.amount), 0) from due d where d.entry_id < first.entry_id) as balance
    from (select min(p.created_at), min(p.entry_id) from page p) first (created_at, entry_id),
         weir_private.ledger_sum(v_owner, v_bucket, first.created_at, first.entry_id - 1) ledger
  )
  select p.entry_id, v_bucket collate "default", p.amount,
         (opening.balance + sum(p.amount) over (order by p.entry_id))::bigint,
         p.kind, p.description, p.metadata, p.created_at, p.spender collate "default"
  from page p, opening
  order by case when newest_first then -p.entry_id else p.entry_id end;
end
$$;

comment on function weir.credit_statement is
'A page of a bucket''s entries with a running balance. For the next page, pass the last line''s id
as `after_entry_id`.';

set local citus.enable_ddl_propagation = on;

alter type weir.usage_line add attribute keys jsonb;

alter type weir.usage_line add attribute sums jsonb;

comment on type weir.usage_line is
'What one group spent in one period, less refunds, and in how many entries. `spender` is set in a
report by spender. `keys` has the group''s value of each metadata key, null for entries without it,
and `value` that of the first. `sums` has the total of each summed key.';

set local citus.enable_ddl_propagation = off;

create function weir_private.note_late_entry(account weir_private.account, counts_at timestamptz)
returns void language plpgsql as $$
begin
  counts_at := greatest(counts_at, weir_private.closed_until());
  insert into weir_private.late_entries (owner, bucket, reported_at, entry_id)
  values (account.owner, account.bucket, counts_at, account.next_id);
end
$$;

create function weir_private.spending(owner text, bucket text, since timestamptz, until timestamptz)
returns table (at timestamptz, spender text[], metadata jsonb, amount numeric, is_refund boolean)
language sql stable as $$
  select e.at, e.spender, e.metadata, -e.amount::numeric - (
    select coalesce(sum(r.amount), 0) from weir_private.credit_entries r
    where r.owner = spending.owner and r.refers_to = e.entry_id and r.kind = 'refund'
      and r.counts_at is null), e.amount > 0
  from (
    select e.created_at, e.entry_id, e.spender, e.metadata, e.amount
    from weir_private.credit_entries e
    where e.owner = spending.owner and e.bucket = spending.bucket and e.counts_at is null
      and e.created_at >= since and e.created_at < until
      and weir_private.is_spending(e.kind, e.amount)
    union all
    select l.reported_at, e.entry_id, spend.spender, spend.metadata, e.amount
    from weir_private.late_entries l
    join weir_private.credit_entries e on e.owner = spending.owner and e.entry_id = l.entry_id
    join weir_private.credit_entries spend on spend.owner = spending.owner
      and spend.entry_id = case e.kind when 'refund' then e.refers_to else e.entry_id end
    where l.owner = spending.owner and l.bucket = spending.bucket
      and l.reported_at >= since and l.reported_at < until
      and weir_private.is_spending(spend.kind, spend.amount)
  ) e (at, entry_id, spender, metadata, amount)
$$;

create function weir_private.valid_keys(argument text, keys text[]) returns text[]
language plpgsql immutable as $$
begin
  if array_ndims(keys) > 1 or cardinality(keys) > 8 then
    perform weir_private.bad_argument(
      'invalid_value', argument || ' must be a flat list of at most 8 keys',
      jsonb_build_object('argument', argument));
  end if;
  return array(select weir_private.valid_key(argument, key) from unnest(keys) key);
end
$$;

create function weir.credit_usage(
  owner text, since timestamptz, until timestamptz default null, every interval default '1 day',
  by text default null, bucket text default 'default', time_zone text default 'UTC',
  sums text[] default null
) returns setof weir.usage_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_since timestamptz := weir_private.valid_instant('since', since);
  v_until timestamptz := weir_private.valid_instant('until', coalesce(
    until, greatest(weir_private.now() + interval '1 microsecond', v_since)));
  v_by text[] := weir_private.valid_keys(
    'by', case when $5 like '{%}' then $5::text[] when $5 is not null then array[$5] end);
  v_keys text[] := array_remove(v_by, 'spender');
  v_sums text[] := weir_private.valid_keys('sums', sums);
  v_edges timestamptz[] := weir_private.period_edges(
    v_since, v_until, weir_private.valid_every(coalesce(every, '1 day')),
    weir_private.valid_zone(coalesce(time_zone, 'UTC')));
begin
  if v_until < v_since then
    perform weir_private.bad_argument(
      'invalid_range', 'until must not be before since', '{"argument": "until"}');
  end if;

  -- An entry has a row for each summed key, and only the first of those carries its amount.
  return query
  select v_edges[g.period], v_edges[g.period + 1], g.spender collate "default",
         g.key_values[1] collate "default", sum(g.amount), sum(g.entries)::bigint,
         jsonb_object(v_keys, g.key_values),
         coalesce(jsonb_object_agg(v_sums[g.place], g.total) filter (where v_sums <> '{}'), '{}')
  from (
    select width_bucket(s.at, v_edges) as period,
           case when 'spender' = any (v_by) then coalesce(s.spender, '{}') end collate "C"
             as spender,
           array(select s.metadata ->> key from unnest(v_keys) key) collate "C" as key_values,
           place, sum(s.amount) filter (where place = 1) as amount,
           count(*) filter (where place = 1 and not s.is_refund) as entries,
           coalesce(sum((s.metadata -> v_sums[place])::numeric) filter (
             where jsonb_typeof(s.metadata -> v_sums[place]) = 'number' and not s.is_refund), 0)
             as total
    from weir_private.spending(v_owner, v_bucket, v_since, v_until) s,
         generate_series(1, greatest(cardinality(v_sums), 1)) place
    group by 1, 2, 3, 4
  ) g
  group by g.period, g.spender, g.key_values order by g.period, g.spender, g.key_values;
end
$$;

comment on function weir.credit_usage is
'Sums a bucket''s spending from `since` up to, but not including, `until` (by default now), for each
period of the calendar in `time_zone` that has any. `by` is ''spender'' or a metadata key, or
several as in ''{spender,model}''. `sums` names metadata keys whose numbers are added up. A refund
lowers the period that paid, or if that is closed, the first open one.';

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_draws as
select
  d.owner, d.entry_id, d.grant_id, g.bucket, d.amount,
  nullif(g.expires_at, 'infinity') as expires_at, d.covers_debt
from weir_private.credit_draws as d
inner join weir_private.credit_grants as g on d.owner = g.owner and d.grant_id = g.grant_id;

comment on view weir.credit_draws is
'What each entry took from a grant (negative) or gave to it. The rest of the entry''s amount is
credit that has no grant. `covers_debt` marks what a grant lost to a debt; at the end of an
allowance''s period, that has an id but no entry.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.may_be_offset(kind text) returns boolean
language sql immutable
return kind in ('expiry', 'allowance', 'refund', 'overage');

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

create or replace function weir_private.schedule_watches(owner text, bucket text) returns void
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

create or replace function weir_private.review_watches(owner text, after_id bigint, at timestamptz)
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
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

create or replace function weir.unwatch_credits(
  owner text, below bigint, job text, bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_watches as
select
  owner, bucket, below, job, weir.credit_balance(owner, bucket) < below as is_below, repeat_every
from weir_private.credit_watches;

comment on view weir.credit_watches is
'Each watch on a balance. While `is_below`, it enqueues nothing more, unless it repeats.';

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.open_hold(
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

  if account.has_grants and amount > 0 then
    account := weir_private.reserve_from_grants(account, amount, v_until);
  end if;
  if not weir_private.has_rule(account.rules, 'holds') then
    perform weir_private.note_rule(account.owner, account.bucket, 'holds', true);
  end if;
  return v_result;
end
$$;

create function weir_private.hold_nothing(
  owner text, bucket text, spender text[], idempotency_key text
) returns weir.hold_result language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(owner, bucket);
  v_request jsonb := weir_private.credit_request('hold', bucket, 0, null, spender);
  v_result weir.hold_result;
begin
  v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
  if v_result.replayed is null then
    v_result := weir_private.open_hold(v_account, 0, '15 minutes', null, null, spender);
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

create or replace function weir_private.covered_by(hold weir_private.credit_holds, at timestamptz)
returns bigint language sql immutable
return case when (hold).captured is null and at < (hold).expires_at then (hold).amount else 0 end;

create function weir_private.write_capture(
  hold weir_private.credit_holds, account weir_private.account, amount bigint, description text,
  metadata jsonb, occurred_at timestamptz default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, -amount, null);
  v_may_lose_some boolean;
begin
  if account.has_grants then
    delete from weir_private.credit_pins p where p.owner = hold.owner and p.hold_id = hold.hold_id;
    select g.expires_at <= account.at into v_may_lose_some from weir_private.credit_grants g
    where g.owner = hold.owner and g.live order by g.expires_at limit 1;
    if not v_may_lose_some then
      select weir_private.excess(a) > 0 into v_may_lose_some
      from weir_private.credit_allowances a where a.owner = hold.owner and a.bucket = hold.bucket;
    end if;
  end if;

  if amount > 0 then
    account := weir_private.post_entry(
      account, 'capture', -amount, coalesce(description, hold.description),
      coalesce(metadata, hold.metadata), hold.spender, refers_to => hold.hold_id,
      extras => weir_private.new_extras(occurred_at => occurred_at));
    v_result := weir_private.as_posted(v_result, account);
  end if;
  if v_may_lose_some then
    v_result.balance := weir_private.settled_balance(account);
  end if;
  return v_result;
end
$$;

create or replace function weir_private.settle_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  -- A hold's bucket is fixed. The rest may change until the owner is locked, so it is read again.
  v_account weir_private.account :=
    weir_private.open_account(owner, (weir_private.find_hold(owner, hold_id)).bucket);
  v_hold weir_private.credit_holds := weir_private.find_hold(owner, hold_id);
  v_denials jsonb;
  v_result weir.credit_result;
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
  v_result := weir_private.write_capture(v_hold, v_account, amount, description, metadata);
  update weir_private.credit_holds h
  set captured = settle_hold.amount, settlement = to_jsonb(v_result)
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  return v_result;
end
$$;

create function weir_private.new_report(
  owner text, hold_id bigint, bucket text, used bigint, is_final boolean,
  occurred_at timestamptz default null, due_at timestamptz default null,
  description text default null, metadata jsonb default null
) returns weir_private.usage_reports language sql immutable
return row(owner, hold_id, bucket, used, is_final, occurred_at, due_at, description, metadata);

create function weir_private.payable(
  wanted bigint, covered bigint, available bigint, denials jsonb
) returns bigint language plpgsql stable as $$
begin
  if denials is not null then
    select least(wanted, greatest(
      covered, min(coalesce(
        d.available + coalesce(d.overage_left, 0) - d.minimum_balance, d.max - d.used - d.held))))
    into wanted from jsonb_to_recordset(denials) d (
      available numeric, overage_left numeric, minimum_balance numeric, max numeric, used numeric,
      held numeric);
  end if;
  return least(wanted, available + 9223372036854775808)::bigint;
end
$$;

create function weir_private.give_back(hold weir_private.credit_holds, amount bigint) returns void
language plpgsql as $$
declare
  v_capture weir_private.credit_entries;
  v_part bigint;
begin
  for v_capture in
    select * from weir_private.credit_entries e
    where e.owner = hold.owner and e.refers_to = hold.hold_id and e.kind = 'capture'
    order by e.entry_id desc
  loop
    v_part := least(amount, -v_capture.amount - weir_private.reversed(v_capture, 'refund'))::bigint;
    continue when v_part = 0;
    perform weir.refund_credits(hold.owner, v_capture.entry_id, v_part);
    amount := amount - v_part;
  end loop;
end
$$;

create function weir_private.reopen_bill(hold weir_private.credit_holds, used bigint)
returns bigint language plpgsql as $$
declare
  v_due bigint;
begin
  delete from weir_private.unpaid_usage u where u.owner = hold.owner and u.hold_id = hold.hold_id
  returning u.amount into v_due;
  v_due := coalesce(v_due, 0) - hold.used + used;
  if v_due < 0 then
    perform weir_private.give_back(hold, -v_due);
  end if;
  return greatest(v_due, 0);
end
$$;

create function weir_private.accepts_report(
  hold weir_private.credit_holds, used bigint, is_final boolean
) returns boolean language sql immutable
return (hold).captured is null or (hold).is_provisional or is_final and used >= (hold).used;

create function weir_private.replay_bill(hold weir_private.credit_holds) returns weir.finished_hold
language sql stable
return weir_private.as_replay(
  null::weir.finished_hold,
  '{"unpaid": 0}' || (hold).settlement
    || jsonb_build_object('ok', coalesce((hold).settlement -> 'unpaid', '0') = '0'));

create function weir_private.bill_usage(
  report weir_private.usage_reports, allow_overdraft boolean default null
) returns weir.finished_hold language plpgsql as $$
declare
  v_hold weir_private.credit_holds := weir_private.find_hold(report.owner, report.hold_id);
  v_last weir_private.usage_reports;
  v_due bigint := report.used;
  v_account weir_private.account;
  v_judged weir_private.account;
  v_covered bigint;
  v_denials jsonb;
  v_capture weir.credit_result;
  v_unpaid bigint;
begin
  if v_hold.captured is not null and v_hold.used is null then
    perform weir_private.reject_settled(v_hold);
  elsif not weir_private.accepts_report(v_hold, report.used, report.is_final) then
    return weir_private.replay_bill(v_hold);
  end if;
  delete from weir_private.usage_reports r
  where r.owner = report.owner and r.hold_id = report.hold_id returning * into v_last;
  report.description := coalesce(report.description, v_last.description);
  report.metadata := coalesce(report.metadata, v_last.metadata);
  if v_hold.captured is not null then
    v_due := weir_private.reopen_bill(v_hold, report.used);
  end if;

  v_account := weir_private.open_account(report.owner, report.bucket);
  v_covered := weir_private.covered_by(v_hold, v_account.at);
  v_account.available := v_account.available + v_covered;
  if v_hold.expires_at <= v_account.at then
    report.occurred_at := coalesce(report.occurred_at, v_last.occurred_at);
  end if;
  v_judged := case when report.occurred_at is null then v_account
    else weir_private.with_revivable(v_account, v_due, report.occurred_at) end;
  v_denials := weir_private.capture_denials(v_hold, v_judged, v_due, allow_overdraft);
  v_capture := weir_private.write_capture(
    v_hold, v_account, weir_private.payable(v_due, v_covered, v_account.available, v_denials),
    report.description, report.metadata, report.occurred_at);
  v_unpaid := v_due + v_capture.requested;
  if v_unpaid > 0 then
    v_capture.denials := coalesce(v_denials, '[]');
    v_capture.retry_at := weir_private.lifted_at(v_capture.denials);
    insert into weir_private.unpaid_usage (
      owner, hold_id, bucket, amount, spender, occurred_at, description, metadata)
    values (
      report.owner, report.hold_id, report.bucket, v_unpaid, v_hold.spender,
      coalesce(report.occurred_at, v_account.at), coalesce(report.description, v_hold.description),
      coalesce(report.metadata, v_hold.metadata));
  end if;
  return weir_private.save_bill(v_hold, report, v_capture, v_unpaid);
end
$$;

create function weir_private.save_bill(
  hold weir_private.credit_holds, report weir_private.usage_reports, capture weir.credit_result,
  unpaid bigint
) returns weir.finished_hold language plpgsql as $$
declare
  v_captured bigint := coalesce(hold.captured, 0) - capture.requested;
  v_answer jsonb;
begin
  capture.requested := unpaid - report.used;
  capture.entry_id := coalesce(capture.entry_id, (hold.settlement ->> 'entry_id')::bigint);
  v_answer := to_jsonb(capture) || jsonb_build_object('unpaid', unpaid);
  update weir_private.credit_holds h
  set captured = v_captured, used = report.used, is_provisional = not report.is_final,
      settlement = v_answer
  where h.owner = hold.owner and h.hold_id = hold.hold_id;
  return jsonb_populate_record(
    null::weir.finished_hold, v_answer || jsonb_build_object('ok', unpaid = 0));
end
$$;

create function weir_private.store_report(report weir_private.usage_reports) returns void
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  insert into weir_private.usage_reports as r (
    owner, hold_id, bucket, used, is_final, occurred_at, due_at, description, metadata)
  values (
    report.owner, report.hold_id, report.bucket, report.used, report.is_final, v_now,
    case when report.is_final then v_now else report.due_at end, report.description,
    report.metadata)
  on conflict on constraint usage_reports_pkey do update
    set used = excluded.used, is_final = excluded.is_final, occurred_at = excluded.occurred_at,
        due_at = excluded.due_at, description = coalesce(excluded.description, r.description),
        metadata = coalesce(excluded.metadata, r.metadata)
    where not r.is_final or excluded.is_final and excluded.used > r.used;
end
$$;

create function weir_private.submit_report(report weir_private.usage_reports)
returns weir.finished_hold language plpgsql as $$
begin
  if report.is_final and weir_private.lock_owner_if_free(report.owner) then
    return weir_private.bill_usage(report);
  end if;
  perform weir_private.store_report(report);
  return null;
end
$$;

create function weir_private.is_report_due(
  is_final boolean, captured bigint, expires_at timestamptz, at timestamptz
) returns boolean language sql immutable
return is_final or captured is not null or expires_at <= at;

create function weir_private.bill_due_reports(owner text, at timestamptz) returns boolean
language plpgsql as $$
declare
  v_report weir_private.usage_reports;
  v_due weir_private.usage_reports[];
  v_hold weir_private.credit_holds;
begin
  for v_report in
    select * from weir_private.usage_reports r
    where r.owner = bill_due_reports.owner and r.due_at <= at
  loop
    v_hold := weir_private.find_hold(owner, v_report.hold_id);
    continue when not weir_private.is_report_due(
      v_report.is_final, v_hold.captured, v_hold.expires_at, at);
    select * into v_report from weir_private.usage_reports r
    where r.owner = v_hold.owner and r.hold_id = v_hold.hold_id for update skip locked;
    continue when not found;
    delete from weir_private.usage_reports r
    where r.owner = v_hold.owner and r.hold_id = v_hold.hold_id;
    v_due := coalesce(v_due, '{}');
    if v_hold.captured is null or v_hold.used is not null then  -- else it was captured by its id
      v_due := v_due || v_report;
    end if;
  end loop;
  if v_due is not null then
    for v_report in select * from unnest(v_due) d order by d.hold_id loop
      perform weir_private.bill_usage(v_report);
    end loop;
  end if;
  return v_due is not null;
end
$$;

create function weir_private.next_owner_to_bill(at timestamptz, passed text[] default '{}')
returns text language plpgsql stable as $$
declare
  v_owner text;
begin
  select r.owner into v_owner from weir_private.usage_reports r
  join weir_private.credit_holds h on h.owner = r.owner and h.hold_id = r.hold_id
  where r.due_at <= at and r.owner <> all (passed)
    and weir_private.is_report_due(r.is_final, h.captured, h.expires_at, at)
  order by r.due_at limit 1;
  return v_owner;
end
$$;

create function weir_private.is_claimed(owner text, hold_id bigint, holder text) returns boolean
language plpgsql stable as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_hold_id bigint := weir_private.valid_number('hold_id', hold_id, 1);
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
begin
  perform from weir_private.credit_holds h
  where h.owner = v_owner and h.hold_id = v_hold_id and h.holder = v_holder;
  return found;
end
$$;

create or replace function weir.renew_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off set lock_timeout = '250ms' as $$
begin
  if weir_private.is_claimed(owner collate "C", hold_id, holder) then
    return query select * from weir.claim_hold(owner collate "C", hold_id, holder, ttl);
  end if;
end
$$;

create function weir_private.require_holder(hold weir_private.credit_holds, holder text)
returns void language plpgsql as $$
begin
  if hold.holder is distinct from weir_private.valid_key('holder', holder) then
    perform weir_private.bad_argument(
      'hold_not_claimed',
      format('hold %s was not claimed by %s', hold.hold_id, weir_private.quoted(holder)),
      jsonb_build_object('hold_id', hold.hold_id));
  end if;
end
$$;

create function weir.report_hold(
  owner text, hold_id bigint, holder text, used bigint, final boolean default false
) returns setof weir.finished_hold
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_bill weir.finished_hold;
begin
  if final is not true and not weir_private.is_claimed(owner collate "C", hold_id, holder) then
    return;
  end if;
  v_hold := weir_private.find_hold(owner collate "C", hold_id);
  perform weir_private.require_holder(v_hold, holder);
  v_bill := weir_private.submit_report(weir_private.new_report(
    v_hold.owner, hold_id, v_hold.bucket, weir_private.valid_number('used', used, 0), final is true,
    due_at => v_hold.expires_at));
  if v_bill.ok is not null then
    return next v_bill;
  end if;
end
$$;

comment on function weir.report_hold is
'weir.report_usage for a claimed hold: stores all that its work has used so far, without waiting for
the owner. Until the claim is committed it stores nothing. It returns a row only if the report is
`final`, and could be charged at once.';

create or replace function weir_private.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean, caller name
) returns weir.finished_hold
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_used bigint := weir_private.valid_number('used', used, 0);
  v_result weir.finished_hold;
begin
  perform weir_private.check_write(null, null, null, allow_overdraft, null, caller);
  v_hold := weir_private.lock_hold(owner, hold_id);
  perform weir_private.require_holder(v_hold, holder);
  if v_hold.captured is null or v_hold.is_provisional then
    return weir_private.bill_usage(
      weir_private.new_report(v_hold.owner, hold_id, v_hold.bucket, v_used, true), allow_overdraft);
  end if;

  v_result := weir_private.replay_bill(v_hold);
  if v_result.unpaid - v_result.requested <> v_used then
    perform weir_private.reject_settled(v_hold);
  end if;
  return v_result;
end
$$;

comment on function weir.finish_hold is
'Settles a claimed hold for work that is already done. Where weir.capture_hold would be refused, it
takes what can be taken and keeps the rest as `unpaid`, since an error would undo the charge. The
same call again is a replay.';

set local citus.enable_ddl_propagation = on;

create view weir.unpaid_usage as
select owner, hold_id, bucket, amount, spender, description, metadata, occurred_at
from weir_private.unpaid_usage;

comment on view weir.unpaid_usage is
'What finished work used beyond what the guard and the budgets let it be charged. A row stays until
weir.collect_unpaid has charged all of it.';

create type weir.collection as (
  collected bigint,
  unpaid bigint,
  balance bigint
);

comment on type weir.collection is
'What weir.collect_unpaid charged, what is still unpaid in the bucket, and the balance after it.';

set local citus.enable_ddl_propagation = off;

create function weir.collect_unpaid(owner text, bucket text default 'default')
returns setof weir.collection
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_result weir.collection;
  v_owed record;
  v_bill weir.finished_hold;
begin
  v_result.collected := 0;
  v_result.unpaid := 0;
  v_result.balance := v_account.balance;
  for v_owed in
    select u.*, h.used, h.is_provisional from weir_private.unpaid_usage u
    join weir_private.credit_holds h on h.owner = u.owner and h.hold_id = u.hold_id
    where u.owner = v_account.owner and u.bucket = v_account.bucket order by u.hold_id
  loop
    v_bill := weir_private.bill_usage(weir_private.new_report(
      v_account.owner, v_owed.hold_id, v_account.bucket, v_owed.used, not v_owed.is_provisional,
      v_owed.occurred_at, description => v_owed.description, metadata => v_owed.metadata));
    v_result.collected := v_result.collected + (v_owed.amount - v_bill.unpaid);
    v_result.unpaid := v_result.unpaid + v_bill.unpaid;
    v_result.balance := v_bill.balance;
  end loop;
  return next v_result;
end
$$;

comment on function weir.collect_unpaid is
'Charges as much of the bucket''s unpaid usage as the guard and the budgets now allow, oldest first.
Each entry has the spender, the notes and the `occurred_at` of its work.';

create function weir_private.valid_occurrence(
  at timestamptz, now timestamptz, argument text default 'occurred_at'
) returns timestamptz language plpgsql as $$
begin
  if not isfinite(at) or at > now + interval '24 hours' then
    perform weir_private.bad_argument(
      'invalid_value', format('%s must be at most a day ahead, not %s', argument, at),
      jsonb_build_object('argument', argument));
  end if;
  return weir_private.valid_instant(argument, least(at, now));
end
$$;

create function weir.record_usage(
  owner text, amount bigint, occurred_at timestamptz default null, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  spender text[] default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_spender text[] :=
    weir_private.check_write(description, metadata, idempotency_key, null, spender, null);
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_at timestamptz := weir_private.valid_occurrence(occurred_at, v_account.at);
  v_request jsonb :=
    weir_private.credit_request('record_usage', v_account.bucket, amount, null, v_spender);
  v_result weir.credit_result;
begin
  v_result :=
    weir_private.replay(v_result, v_account.owner, idempotency_key collate "C", v_request);
  if v_result.replayed is null then
    v_result := weir_private.credit_accepted(v_account, v_change, null);
    v_result := weir_private.as_posted(v_result, weir_private.post_entry(
      v_account, 'deduct' collate "C", v_change, description, metadata, v_spender,
      extras => weir_private.new_extras(
        occurred_at => v_at, counts_at => nullif(v_at, v_account.at))));
    perform weir_private.remember(v_account.owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return next v_result;
end
$$;

comment on function weir.record_usage is
'Deducts for work that is already done. No guard or budget refuses it, so it may leave a debt.
Credit that was there at `occurred_at` and has since expired unused pays first. Budgets and usage
reports count it at that time, or reports, if that is closed, in the first open period.';

create function weir.record_usage_batch(usages jsonb) returns setof jsonb
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_item jsonb;
  v_place integer;
  v_count integer := jsonb_array_length(weir_private.valid_batch('usages', usages));
  v_results jsonb[] := array_fill(null::jsonb, array[v_count]);
  v_detail text;
begin
  for v_item, v_place in  -- in lock order
    select item, place::integer from jsonb_array_elements(usages) with ordinality i (item, place)
    order by item ->> 'owner' collate "C", place
  loop
    v_item := weir_private.valid_item(
      v_item,
      '{owner,amount,currency,occurred_at,description,bucket,metadata,idempotency_key,spender}');
    v_results[v_place] := to_jsonb(weir.record_usage(
      v_item ->> 'owner',
      case when v_item ->> 'currency' is null then weir_private.whole_number(v_item, 'amount')
        else weir.to_minor_units(
          (v_item ->> 'amount')::numeric, v_item ->> 'currency', v_item ->> 'bucket') end,
      weir_private.instant_in(v_item, 'occurred_at'), v_item ->> 'description',
      v_item ->> 'bucket', nullif(v_item -> 'metadata', 'null'), v_item ->> 'idempotency_key',
      weir_private.spender_in(v_item -> 'spender')));
    if v_item ->> 'currency' is not null then
      v_results[v_place] :=
        weir.in_currency(v_results[v_place], v_item ->> 'currency', v_item ->> 'bucket');
    end if;
  end loop;
  return query select * from unnest(v_results);
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('usage', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

comment on function weir.record_usage_batch is
'Books up to 10,000 usages, all or none, and returns the answer of each as JSON, in order. A usage
is an object with the arguments of weir.record_usage. With `currency`, amounts are decimals.';

create function weir_private.valid_on_change(on_change text) returns text
language plpgsql as $$
begin
  if on_change not in ('keep_usage', 'next_period', 'reset') then
    perform weir_private.bad_argument(
      'invalid_on_change',
      format('on_change must be keep_usage, next_period or reset, not %s',
             weir_private.quoted(on_change)));
  end if;
  return on_change;
end
$$;

create function weir_private.valid_limit(argument text, amount bigint) returns bigint
language sql immutable
return weir_private.valid_number(argument, amount, 0, 1000000000000000000);

create function weir_private.allowance_to_change(
  account weir_private.account, starts_at timestamptz
) returns weir_private.credit_allowances language plpgsql stable as $$
declare
  v_old weir_private.credit_allowances :=
    weir_private.stored_allowance(account.owner, account.bucket);
  v_blank weir_private.credit_allowances;
begin
  if v_old.period_end > account.at then
    return v_old;
  end if;
  return jsonb_populate_record(v_blank, jsonb_build_object(
    'owner', account.owner, 'bucket', account.bucket, 'anchor', starts_at,
    'period_start', account.at, 'period_end', starts_at, 'counts_after', account.next_id,
    'reset_anchor', v_old.reset_anchor
  ) || '{"amount": 0, "every": "1 month", "time_zone": "UTC", "rollover_max": 0, "overage_max": 0,
         "period_amount": 0, "period_rollover_max": 0, "period_overage_max": 0, "rollover": 0,
         "granted": 0, "used_earlier": 0, "overage": 0}');
end
$$;

create function weir_private.put_allowance(
  account weir_private.account, allowance weir_private.credit_allowances, on_change text
) returns void language plpgsql as $$
declare
  v_in_force weir_private.credit_allowances;
begin
  if on_change = 'reset' then
    allowance.period_end := account.at;
    allowance.counts_after := account.next_id;
    allowance.overage := 0;
  elsif on_change = 'keep_usage' and allowance.period_end > account.at then
    v_in_force := weir_private.renewed(allowance, account.at, allowance.rollover);
    allowance.period_amount :=  -- An allowance that ends now withholds its rollover too.
      case when allowance.cancelled then -allowance.rollover else allowance.amount end;
    allowance.period_rollover_max := allowance.rollover_max;
    allowance.period_overage_max := allowance.overage_max;
    allowance.period_end := v_in_force.period_end;
    if allowance.period_start <> v_in_force.period_start then
      allowance.period_start := v_in_force.period_start;
      allowance := weir_private.recounted(allowance);
    end if;
  end if;
  perform weir_private.store_allowance(allowance);
  perform weir_private.note_rule(
            account.owner, account.bucket, 'allowance', not allowance.cancelled),
          weir_private.note_rule(
            account.owner, account.bucket, 'overage',
            allowance.overage_max + allowance.period_overage_max > 0);
end
$$;

create function weir_private.end_allowance(
  account weir_private.account, allowance weir_private.credit_allowances, on_change text
) returns void language plpgsql as $$
begin
  allowance.cancelled := true;
  if on_change <> 'next_period' then
    select 0, 0 into allowance.amount, allowance.overage_max;
  end if;
  perform weir_private.put_allowance(account, allowance, on_change);
end
$$;

create function weir.set_allowance(
  owner text, amount bigint, every interval default null, bucket text default 'default',
  anchor timestamptz default null, time_zone text default null, rollover_max bigint default null,
  on_change text default 'keep_usage', overage_max bigint default null,
  idempotency_key text default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_old weir_private.credit_allowances :=
    weir_private.allowance_to_change(v_account, v_account.at);
  v_new weir_private.credit_allowances := v_old;
begin
  on_change := weir_private.valid_on_change(coalesce(on_change, 'keep_usage'));
  v_new.amount := weir_private.valid_limit('amount', amount);
  v_new.every := weir_private.valid_every(coalesce(every, v_old.every));
  v_new.anchor := weir_private.valid_instant('anchor', coalesce(anchor, v_old.anchor));
  v_new.time_zone := weir_private.valid_zone(coalesce(time_zone, v_old.time_zone));
  v_new.rollover_max :=
    weir_private.valid_limit('rollover_max', coalesce(rollover_max, v_old.rollover_max));
  v_new.overage_max :=
    weir_private.valid_limit('overage_max', coalesce(overage_max, v_old.overage_max));
  v_new.cancelled := false;
  v_new.from_plan := false;
  if weir_private.is_repeat(
       v_account.owner, idempotency_key collate "C",
       weir_private.credit_request('set_allowance', v_account.bucket, amount))
     or on_change = 'reset' and anchor <= v_old.reset_anchor then
    return;
  end if;

  if on_change = 'reset' then
    v_new.reset_anchor := greatest(coalesce(anchor, v_account.at), v_old.reset_anchor);
    if (v_new.amount, v_new.every::text, v_new.anchor, v_new.time_zone)
       = (v_old.period_amount, v_old.every::text, v_old.anchor, v_old.time_zone)
       and v_old.period_end = (weir_private.renewed(v_old, v_account.at, 0)).period_end then
      on_change := 'keep_usage';  -- It is the same call again.
      v_new.reset_anchor := coalesce(anchor, v_old.reset_anchor);
    else
      v_new.anchor := coalesce(anchor, v_account.at);
      -- A period that has begun since the payment is the one that it paid for.
      if anchor < v_account.at and anchor <= v_old.period_start
         and anchor = (weir_private.renewed(v_new, v_account.at, 0)).period_start then
        on_change := 'keep_usage';
      end if;
    end if;
  end if;
  perform weir_private.put_allowance(v_account, v_new, on_change);
  perform weir_private.catch_up(v_account.owner, v_account.at, not_before => v_account.at);
end
$$;

comment on function weir.set_allowance is
'Gives the bucket `amount` for each period, from the current one on. Up to `rollover_max` of what is
left comes on top, and up to `overage_max` may be spent beyond the balance. What is left out stays
as it was; at first it is a month, from now, in UTC, with neither. `on_change` is keep_usage,
next_period or reset. A reset whose `anchor` is no later than an earlier one''s changes nothing.';

create or replace function weir.cancel_allowance(owner text, bucket text default 'default') returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_allowance weir_private.credit_allowances :=
    weir_private.stored_allowance(v_account.owner, v_account.bucket);
begin
  if v_allowance.cancelled is not false then
    return false;
  elsif v_allowance.from_plan then
    perform weir_private.reject_planned('allowance', v_account.owner);
  end if;
  perform weir_private.end_allowance(v_account, v_allowance, 'next_period');
  perform weir_private.carry_allowances(v_account, 'next_period', only_bucket => v_account.bucket);
  return true;
end
$$;

comment on function weir.cancel_allowance is
'Stops the renewals of an owner''s own allowance, and says whether there was one. This period stays
as it is. If the owner''s plan has an allowance for the bucket, that takes over from the next.';

create function weir_private.allowance_now(owner text, bucket text)
returns table (
  amount bigint, period_start timestamptz, period_end timestamptz, used bigint, remaining bigint,
  rollover bigint, rollover_max bigint, overage bigint, overage_max bigint
) language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return query
  select greatest((s.allowance).period_amount, 0), (s.allowance).period_start,
         (s.allowance).period_end,
         weir_private.allowance_used(s.allowance, s.amount), s.amount, (s.allowance).rollover,
         (s.allowance).period_rollover_max, (s.allowance).overage, (s.allowance).period_overage_max
  from weir_private.bucket_steps(owner, bucket, weir_private.now()) s where s.kind = 'state';
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_allowances as
select
  owner, bucket, (n).amount, every, (n).period_start, (n).period_end, (n).used, (n).remaining,
  (n).rollover, (n).rollover_max, amount as next_amount, anchor, time_zone, (n).overage,
  (n).overage_max, from_plan
from (
  select
    owner, bucket, every, anchor, time_zone, from_plan,
    case when cancelled then 0 else amount end as amount,
    weir_private.allowance_now(owner, bucket) as n
  from weir_private.credit_allowances
  where not cancelled or from_plan and period_end > (select weir_private.now())
    and period_amount + period_overage_max > 0
) as allowances;

comment on view weir.credit_allowances is
'Each allowance in its current period. `remaining` includes `rollover`, and what holds have
reserved. `overage` is what the period has spent beyond the balance, less refunds. `next_amount`
differs from `amount` while a change waits for the next period. A plan''s allowance that is to end
is listed until it does.';

set local citus.enable_ddl_propagation = off;

create function weir_private.check_allowance_watches(
  owner text, bucket text, quietly boolean default false
) returns void language plpgsql as $$
#variable_conflict use_variable
declare
  v_allowance weir_private.credit_allowances := weir_private.stored_allowance(owner, bucket);
  v_size bigint := v_allowance.period_amount + v_allowance.rollover;
  v_used bigint := weir_private.allowance_used(
    v_allowance, weir_private.left_in_grant(owner, v_allowance.grant_id));
  v_watch weir_private.allowance_watches;
begin
  for v_watch in
    update weir_private.allowance_watches w
    set reached_until =
      case when v_used >= greatest(w.share * v_size, 1) then v_allowance.period_end end
    where w.owner = owner and w.bucket = bucket and w.reached_until is distinct from
      case when v_used >= greatest(w.share * v_size, 1) then v_allowance.period_end end
    returning w.*
  loop
    continue when quietly or v_watch.reached_until is null;
    perform weir_private.enqueue_for_watch(v_watch.job, jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'share', v_watch.share, 'amount', v_size, 'used', v_used,
      'period_end', weir_private.utc_text(v_watch.reached_until)));
  end loop;
end
$$;

create function weir.watch_allowance(
  owner text, share numeric, job text, bucket text default 'default'
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  share := weir_private.valid_share(share);
  job := weir_private.valid_name('job', job);
  insert into weir_private.allowance_watches (owner, bucket, share, job)
  values (v_account.owner, v_account.bucket, share, job) on conflict do nothing;
  perform weir_private.note_watches(v_account.owner, v_account.bucket);
  perform weir_private.check_allowance_watches(v_account.owner, v_account.bucket, quietly => true);
end
$$;

comment on function weir.watch_allowance is
'Enqueues `job` when a period has used `share` of the allowance and its rollover: once in each,
unless a refund or a larger allowance takes it back under. The job''s arguments are `owner`,
`bucket`, `share`, `amount`, `used` and `period_end`. The watch outlasts changes of plan.';

create function weir.unwatch_allowance(
  owner text, share numeric, job text, bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_share numeric := weir_private.valid_share(share);
  v_job text collate "C" := weir_private.valid_name('job', job);
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  delete from weir_private.allowance_watches w
  where w.owner = v_account.owner and w.bucket = v_account.bucket and w.share = v_share
    and w.job = v_job;
  if not found then
    return false;
  end if;
  perform weir_private.note_watches(v_account.owner, v_account.bucket);
  return true;
end
$$;

comment on function weir.unwatch_allowance is 'Removes one watch, and says whether it was there.';

set local citus.enable_ddl_propagation = on;

create view weir.allowance_watches as
select
  owner, bucket, share, job,
  coalesce(reached_until > (select weir_private.now()), false) as is_reached
from weir_private.allowance_watches;

comment on view weir.allowance_watches is
'Each watch on an allowance. While `is_reached`, it enqueues nothing more.';

set local citus.enable_ddl_propagation = off;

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

create or replace function weir.set_budget(
  owner text, spender text[], max bigint, every interval default '1 month',
  bucket text default 'default', anchor timestamptz default null, time_zone text default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

create or replace function weir.remove_budget(
  owner text, spender text[], every interval default '1 month', bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

create or replace function weir_private.budget_now(stored record)
returns table (used bigint, held bigint, period_start timestamptz, period_end timestamptz)
language plpgsql rows 1 stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

set local citus.enable_ddl_propagation = on;

create or replace view weir.credit_budgets as
select
  owner, bucket, spender, every, max, (n).used, (n).held, (n).period_start, (n).period_end, anchor,
  time_zone, from_plan
from (select b.*, weir_private.budget_now(b) as n from weir_private.credit_budgets as b) as budgets;

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.check_budget_watches(owner text, bucket text, path text)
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

create or replace function weir_private.drop_budget_watches(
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

create or replace function weir_private.lock_budget(owner text, spender text[], every interval, bucket text)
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

create or replace function weir.watch_budget(
  owner text, spender text[], share numeric, job text, every interval default '1 month',
  bucket text default 'default'
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

create function weir_private.spenders_matching(spender text[], prefix text) returns setof text[]
language sql immutable as $$
  select '{}' where coalesce(prefix, '') = ''
  union all
  select spender[:depth] from generate_subscripts(spender, 1) depth
  where prefix <> '' and starts_with(spender[depth], prefix)
$$;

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

create function weir_private.stored_subscription(owner text) returns weir_private.subscriptions
language plpgsql stable as $$
declare
  v_subscription weir_private.subscriptions;
begin
  select * into v_subscription from weir_private.subscriptions s
  where s.owner = stored_subscription.owner;
  return v_subscription;
end
$$;

create function weir_private.store_subscription(subscription weir_private.subscriptions)
returns void language plpgsql as $$
begin
  insert into weir_private.subscriptions (
    owner, plan, earlier_plan, starts_at, as_of, anchor, terms_since, budgets_due_at)
  values (
    subscription.owner, subscription.plan, subscription.earlier_plan, subscription.starts_at,
    subscription.as_of, subscription.anchor, subscription.terms_since, subscription.budgets_due_at)
  on conflict on constraint subscriptions_pkey do update
    set plan = excluded.plan, earlier_plan = excluded.earlier_plan, starts_at = excluded.starts_at,
        as_of = excluded.as_of, anchor = excluded.anchor, terms_since = excluded.terms_since,
        budgets_due_at = excluded.budgets_due_at;
end
$$;

create function weir_private.has_subscribed(owner text) returns boolean
language plpgsql stable as $$
begin
  perform from weir_private.subscriptions s where s.owner = has_subscribed.owner;
  return found;
end
$$;

create function weir_private.plan_at(
  earlier_plan text, plan text, starts_at timestamptz, at timestamptz
) returns text language sql immutable
return case when at < starts_at then earlier_plan else plan end;

create function weir_private.limits_of(owner text) returns setof weir_private.plan_limits
language plpgsql stable as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return query
  select l.* from weir_private.subscriptions s join weir_private.plan_limits l
    on l.plan = weir_private.plan_at(s.earlier_plan, s.plan, s.starts_at, v_now)
  where s.owner = limits_of.owner;
end
$$;

create function weir_private.plan_terms(plan text) returns jsonb
language plpgsql stable as $$
begin
  return (select p.terms from weir_private.plans p where p.plan = plan_terms.plan);
end
$$;

create function weir_private.lock_plan(plan text) returns void
language plpgsql as $$
begin
  perform from weir_private.plans p where p.plan = lock_plan.plan for key share;
end
$$;

create function weir_private.require_plan(plan text) returns void
language plpgsql as $$
begin
  perform weir_private.lock_plan(plan);
  if weir_private.plan_terms(plan) is null then
    perform weir_private.bad_argument(
      'unknown_plan', format('there is no plan %s', weir_private.quoted(plan)));
  end if;
end
$$;

create function weir_private.reject_planned(what text, owner text) returns void
language sql as $$
  select weir_private.bad_argument('set_by_plan', format(
    'this %s comes from the plan of %s; change the plan, or override it with one of the owner''s '
    'own', what, weir_private.quoted(owner)))
$$;

create function weir_private.planned_period(owner text, at timestamptz) returns tstzrange
language plpgsql stable as $$
begin
  return (select tstzrange(min(a.period_start), max(a.period_end))
          from weir_private.credit_allowances a
          where a.owner = planned_period.owner and a.from_plan and a.period_end > at
          having count(*) > 0);
end
$$;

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

create function weir_private.is_stale_event(
  subscription weir_private.subscriptions, plan text, as_of timestamptz
) returns boolean language plpgsql stable as $$
begin
  return as_of < subscription.as_of or exists (
    select from weir_private.subscription_changes c
    where c.owner = subscription.owner and c.as_of = is_stale_event.as_of
      and c.plan is not distinct from is_stale_event.plan);
end
$$;

create function weir_private.apply_event(
  account weir_private.account, subscription weir_private.subscriptions, plan text,
  happened timestamptz, on_change text
) returns timestamptz language plpgsql as $$
declare
  v_old weir_private.subscriptions := subscription;
  v_period tstzrange := weir_private.planned_period(account.owner, account.at);
begin
  subscription.earlier_plan :=
    weir_private.plan_at(v_old.earlier_plan, v_old.plan, v_old.starts_at, account.at);
  if plan = v_old.plan and plan = subscription.earlier_plan and on_change <> 'reset' then
    perform weir_private.store_subscription(subscription);  -- New terms come as they were to.
    return account.at;
  end if;

  subscription.plan := plan;
  subscription.starts_at := account.at;
  if on_change = 'reset' or v_period is null and subscription.earlier_plan is null
     and weir_private.plan_at(v_old.earlier_plan, v_old.plan, v_old.starts_at, happened) is null
  then
    subscription.anchor := happened;
  end if;
  if on_change = 'next_period' and subscription.earlier_plan is not null then
    subscription.starts_at := weir_private.due_after_period(subscription, happened, account.at);
  end if;
  -- A period that has begun since the payment is the one that it paid for.
  perform weir_private.carry_plan(
    account, subscription, subscription.starts_at, resets => on_change = 'reset'
      and (plan is null or happened = account.at or (happened <= lower(v_period)) is not true));
  return subscription.starts_at;
end
$$;

create function weir_private.change_plan(
  owner text, plan text, as_of timestamptz, on_change text, idempotency_key text
) returns boolean language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(owner, 'default');
  v_new weir_private.subscriptions := weir_private.stored_subscription(owner);
  v_happened timestamptz := weir_private.valid_occurrence(as_of, v_account.at, 'as_of');
  v_starts_at timestamptz;
begin
  if weir_private.is_repeat(
       owner, idempotency_key, weir_private.credit_request('subscribe', null, null, plan))
     or weir_private.is_stale_event(v_new, plan, as_of) then
    return false;
  elsif on_change = 'reset' and as_of is null
    and plan = weir_private.plan_at(v_new.earlier_plan, v_new.plan, v_new.starts_at, v_account.at)
  then
    on_change := 'keep_usage';  -- It is the same call again.
  end if;
  v_new.owner := owner;
  v_new.as_of := coalesce(as_of, greatest(v_account.at, v_new.as_of));
  v_starts_at := weir_private.apply_event(v_account, v_new, plan, v_happened, on_change);
  insert into weir_private.subscription_changes (
    owner, change_id, plan, as_of, on_change, created_at, starts_at)
  values (owner, v_account.next_id, plan, v_new.as_of, on_change, v_account.at, v_starts_at);
  return true;
end
$$;

create function weir.subscribe(
  owner text, plan text, as_of timestamptz default null, on_change text default 'keep_usage',
  idempotency_key text default null
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  perform weir_private.require_plan(weir_private.valid_name('plan', plan) collate "C");
  return weir_private.change_plan(
    weir_private.valid_key('owner', owner) collate "C", plan, as_of,
    weir_private.valid_on_change(coalesce(on_change, 'keep_usage')), idempotency_key);
end
$$;

comment on function weir.subscribe is
'Puts the owner on a plan. `on_change` is as in weir.set_allowance. `as_of` is when the payment
provider says that this happened. A call with an older one than the last applied, and a repeat,
change nothing and return false.';

create function weir.unsubscribe(
  owner text, as_of timestamptz default null, on_change text default 'next_period',
  idempotency_key text default null
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return weir_private.change_plan(
    weir_private.valid_key('owner', owner) collate "C", null, as_of,
    weir_private.valid_on_change(coalesce(on_change, 'next_period')), idempotency_key);
end
$$;

comment on function weir.unsubscribe is
'Like weir.subscribe, to no plan. By default the owner keeps the plan until its period ends.';

create function weir.plan_value(owner text, name text) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_name text collate "C" := weir_private.valid_name('name', name);
begin
  return (select l.max
          from weir_private.limits_of(weir_private.valid_key('owner', owner) collate "C") l
          where l.kind = 'values' and l.name = v_name);
end
$$;

comment on function weir.plan_value is
'One of the `values` of the owner''s plan; null if it has no plan, or the plan no such value.';

set local citus.enable_ddl_propagation = on;

create view weir.subscriptions as
select
  owner, in_force as plan, nullif(plan, in_force) as next_plan,
  case when plan is null or plan <> in_force then starts_at end as changes_at, as_of
from (
  -- The clock is joined, since among the columns it would keep an ORDER BY from using the index.
  select s.*, weir_private.plan_at(s.earlier_plan, s.plan, s.starts_at, clock.at) as in_force
  from weir_private.subscriptions as s, (select weir_private.now() as at) as clock
) as subscribed
where in_force is not null;

comment on view weir.subscriptions is
'Each owner that is on a plan now. If `changes_at` is set, `next_plan` takes over then, or if that
is null, the subscription ends.';

create view weir.subscription_changes as
select owner, change_id, plan, as_of, on_change, created_at, starts_at
from weir_private.subscription_changes;

comment on view weir.subscription_changes is
'Every call of weir.subscribe or weir.unsubscribe that was applied. `plan` is null for the latter.';

set local citus.enable_ddl_propagation = off;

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

create function weir_private.lasting_part(deduction weir_private.credit_entries) returns bigint
language plpgsql stable as $$
begin
  return (
    select greatest(0, coalesce(sum(d.amount), 0) - deduction.amount
      - weir_private.reversed(deduction, 'refund') - weir_private.reversed(deduction, 'overage'))
    from weir_private.net_draws(deduction.owner, deduction.entry_id) d
    join weir_private.credit_grants g on g.owner = deduction.owner and g.grant_id = d.grant_id
    where g.expires_at < 'infinity');
end
$$;

create function weir_private.return_to_grants(
  refund_id bigint, deduction weir_private.credit_entries, starts numeric, ends numeric
) returns void language plpgsql as $$
declare
  v_part record;
begin
  for v_part in
    select paid.grant_id, least(paid.upto, ends) - greatest(paid.upto - paid.size, starts) as amount
    from (
      select d.grant_id, -d.amount as size,
             -sum(d.amount) over (order by d.place, g.priority, g.expires_at, d.grant_id) as upto
      from weir_private.net_draws(deduction.owner, deduction.entry_id) d
      join weir_private.credit_grants g on g.owner = deduction.owner and g.grant_id = d.grant_id
      where d.amount < 0
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto
  loop
    perform weir_private.record_draw(
      deduction.owner, refund_id, v_part.grant_id, v_part.amount::bigint);
  end loop;
end
$$;

create function weir_private.return_unused(
  account weir_private.account, deduction weir_private.credit_entries, amount bigint
) returns weir_private.account language plpgsql as $$
declare
  v_row weir_private.revived_credit;
  v_left bigint := amount;
begin
  for v_row in
    select * from weir_private.revived_credit r
    where v_left > 0 and r.owner = deduction.owner and r.entry_id = deduction.entry_id
    order by r.until desc, r.grant_id desc, r.since desc
  loop
    v_row.amount := least(v_row.amount, v_left);
    update weir_private.revived_credit r set amount = r.amount - v_row.amount
    where (r.owner, r.entry_id, r.until, r.grant_id, r.since)
        = (deduction.owner, v_row.entry_id, v_row.until, v_row.grant_id, v_row.since);
    perform weir_private.keep_unused(
      account.owner, account.bucket, v_row.grant_id, v_row.since, v_row.until, v_row.amount);
    v_left := v_left - v_row.amount;
  end loop;
  return weir_private.post_funding(
    account, 'expiry', -amount, deduction.entry_id, deduction.spender);
end
$$;

create function weir_private.expire_returned(account weir_private.account)
returns weir_private.account language plpgsql as $$
declare
  v_due record;
begin
  for v_due in
    select d.grant_id, sum(d.amount)::bigint as amount, min(d.expired_at) as at
    from weir_private.due_expiries(account.owner, account.at) d group by 1 order by 1
  loop
    perform weir_private.lock_owner(account.owner, ids => 1),
            weir_private.keep_unused(
              account.owner, account.bucket, v_due.grant_id, null, v_due.at, v_due.amount);
    account := weir_private.post_entry(
      account, 'expiry', -v_due.amount, refers_to => v_due.grant_id, grant_id => v_due.grant_id);
  end loop;
  return account;
end
$$;

create function weir_private.post_refund(
  account weir_private.account, deduction weir_private.credit_entries, amount bigint,
  refundable numeric, description text, metadata jsonb
) returns bigint language plpgsql as $$
declare
  v_refund_id bigint := account.next_id;
  v_counts_at timestamptz := coalesce(deduction.counts_at, deduction.created_at);
  v_revived numeric := weir_private.reversed(deduction, 'expiry');
  v_allowance weir_private.credit_allowances :=
    weir_private.stored_allowance(account.owner, account.bucket);
begin
  account := weir_private.post_entry(
    account, 'refund', amount, description, metadata, deduction.spender,
    refers_to => deduction.entry_id, extras => weir_private.new_extras(
      counts_at => case when v_counts_at < weir_private.closed_until() then v_counts_at end));
  perform weir_private.return_to_grants(
    v_refund_id, deduction, refundable - amount - v_revived, refundable - v_revived);
  if v_allowance.used_earlier <> 0 then
    perform weir_private.store_allowance(weir_private.recounted(v_allowance));
  end if;
  account := weir_private.post_funding(
    account, 'overage', -least(amount, weir_private.reversed(deduction, 'overage'))::bigint,
    deduction.entry_id, deduction.spender);
  account := weir_private.return_unused(
    account, deduction, greatest(v_revived - (refundable - amount), 0)::bigint);
  perform weir_private.cover_debt(account, v_refund_id),
          weir_private.refund_budgets(deduction, amount);
  return weir_private.settled_balance(weir_private.expire_returned(account));
end
$$;

create or replace function weir.refund_credits(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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

  v_result := weir_private.credit_accepted(v_account, amount, v_account.next_id);
  v_result.balance := weir_private.post_refund(
    v_account, v_deduction, amount, v_refundable, description collate "C", metadata);
  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction. They lower its overage first, and refunded credit keeps its expiry.';

create function weir_private.find_addition(owner text, entry_id bigint)
returns weir_private.credit_entries language plpgsql as $$
declare
  v_entry weir_private.credit_entries;
begin
  select * into v_entry from weir_private.credit_entries e
  where e.owner = find_addition.owner and e.refers_to = find_addition.entry_id and e.kind = 'add';
  if not found then
    v_entry := weir_private.find_entry(owner, entry_id);
  end if;
  if not weir_private.is_addition(v_entry.kind, v_entry.amount, v_entry.refers_to) then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  end if;
  return v_entry;
end
$$;

create function weir_private.valid_revocation(
  bucket text, entry_id bigint, amount bigint, most bigint
) returns bigint language plpgsql as $$
begin
  if amount > most then
    perform weir_private.bad_argument(
      'revocation_too_large',
      format('only %s is left of entry %s',
             weir_private.amount_text(weir_private.find_currency(bucket), most), entry_id),
      jsonb_build_object('remaining', most));
  end if;
  return coalesce(amount, most);
end
$$;

create function weir_private.revoke_scheduled(
  addition weir_private.scheduled_credits, amount bigint
) returns weir.credit_result language plpgsql as $$
begin
  addition.amount := addition.amount
    - weir_private.valid_revocation(addition.bucket, addition.addition_id, amount, addition.amount);
  update weir_private.scheduled_credits s
  set amount = addition.amount, is_waiting = addition.amount > 0
  where s.owner = addition.owner and s.addition_id = addition.addition_id;
  return weir_private.credit_accepted(
    weir_private.open_account(addition.owner, addition.bucket), 0, null);
end
$$;

create function weir_private.reversible(addition weir_private.credit_entries) returns bigint
language plpgsql stable as $$
begin
  return greatest(0, addition.amount - weir_private.reversed(addition, 'revoke')
    - weir_private.reversed(addition, 'expiry') + (
      select coalesce(sum(r.amount), 0) from weir_private.revived_credit r
      where r.owner = addition.owner and r.grant_id = addition.entry_id));
end
$$;

create function weir_private.revoke_entry(
  addition weir_private.credit_entries, amount bigint, into_debt boolean, description text,
  metadata jsonb
) returns weir.credit_result language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(addition.owner, addition.bucket);
  v_in_grant bigint := weir_private.left_in_grant(addition.owner, addition.entry_id, null);
  v_result weir.credit_result;
begin
  if into_debt and addition.kind = 'allowance' then
    perform weir_private.bad_argument(
      'not_an_addition', 'an allowance is no payment, so it cannot be revoked into debt');
  end if;
  amount := weir_private.valid_revocation(addition.bucket, addition.entry_id, amount, case
    when into_debt then weir_private.reversible(addition)
    else coalesce(v_in_grant, (
      select a.remaining from weir_private.additions_of(addition.owner, addition.bucket) a
      where a.entry_id = addition.entry_id))
  end);
  if into_debt and amount = weir_private.reversible(addition) then  -- It pays for nothing more.
    delete from weir_private.unused_credit u
    where u.owner = addition.owner and u.bucket = addition.bucket
      and u.grant_id = addition.entry_id;
  end if;
  v_result := weir_private.credit_accepted(
    v_account, -amount, case when amount > 0 then v_account.next_id end);
  if amount > 0 then
    v_account := weir_private.post_entry(
      v_account, 'revoke' collate "C", -amount, description, metadata,
      refers_to => addition.entry_id);
    if v_in_grant > 0 then
      perform weir_private.record_draw(
        addition.owner, v_result.entry_id, addition.entry_id, -least(amount, v_in_grant));
    end if;
    perform weir_private.cover_debt(v_account, v_result.entry_id);
  end if;
  return v_result;
end
$$;

create function weir.revoke_grant(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null, into_debt boolean default false
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_request jsonb := weir_private.credit_request(
    case when into_debt then 'reverse' else 'revoke' end, null, amount, entry_id::text);
  v_scheduled weir_private.scheduled_credits;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1),
          weir_private.open_account(v_owner, 'default' collate "C", ids => 0);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed is null then
    v_scheduled := weir_private.scheduled_credit(v_owner, entry_id);
    v_result := case when v_scheduled.is_waiting or v_scheduled.amount = 0
      then weir_private.revoke_scheduled(v_scheduled, amount)
      else weir_private.revoke_entry(
        weir_private.find_addition(v_owner, entry_id), amount, into_debt, description, metadata)
    end;
    perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return next v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that. Neither the guard nor a hold stands
in its way. With `into_debt` it also takes what was spent of it, from other credit or as a debt, as
for a chargeback. An addition that has not started is lowered or called off.';

create or replace function weir_private.transferable(account weir_private.account) returns bigint
language plpgsql stable as $$
begin
  return (
    select greatest(least(account.available - sum(g.free), account.balance - sum(g.remaining)), 0)
    from weir_private.live_grants(account.owner, account.bucket, account.at) g
    where g.expires_at < 'infinity' having count(*) > 0);
end
$$;

create function weir_private.transfer_denials(
  account weir_private.account, amount bigint, allow_overdraft boolean, spender text[]
) returns jsonb language plpgsql stable as $$
declare
  v_denials jsonb :=
    weir_private.denials_of(account, 'transfer', -amount, allow_overdraft, spender);
  v_transferable bigint := case when account.has_grants then weir_private.transferable(account) end;
  v_expiring numeric;
  v_shortfall jsonb;
begin
  if (amount > v_transferable or v_denials @> '[{"code": "insufficient_credits"}]') is not true then
    return v_denials;
  end if;
  v_expiring := account.available::numeric - v_transferable;
  account.available := least(account.available, v_transferable);
  v_shortfall := weir_private.shortfall(account, 'transfer', -amount);
  if v_expiring > 0 then
    v_shortfall :=
      weir_private.with_message(v_shortfall || jsonb_build_object('expiring', v_expiring));
  end if;
  return coalesce(jsonb_path_query_array(v_denials, '$[*] ? (@.code == "budget_exceeded")'), '[]')
    || v_shortfall;
end
$$;

create or replace function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.transfer_result
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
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

  v_denials := weir_private.transfer_denials(v_from, amount, allow_overdraft, spender);
  if v_denials is not null then
    v_from.available := least(v_from.available, weir_private.transferable(v_from));
    return jsonb_populate_record(
      v_result, to_jsonb(weir_private.refuse_change(v_from, -amount, v_denials, raising)));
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

create or replace function weir_private.apply_changes(changes weir_private.batch_change[], operation text)
returns weir.credit_result[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_others weir_private.account[];  -- the owner's other buckets, by their rank in the batch
  v_applied record;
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

    v_applied := weir_private.apply_change(
      v_account, operation,
      case operation when 'deduct' then -v_change.amount else v_change.amount end,
      v_change.description, v_change.metadata, v_change.idempotency_key, v_change.allow_overdraft,
      terms => null, spender => v_change.spender, raising => false);
    v_account := v_applied.account;
    v_result := v_applied.result;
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

create function weir_private.change_money(
  operation text, owner text, amount numeric, currency text, description text, bucket text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, terms weir_private.grant_terms,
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

  v_minor := weir_private.change_balance(
    operation, owner, weir_private.in_minor_units(amount, v_unit), description, v_bucket, metadata,
    idempotency_key, allow_overdraft, terms, spender, caller, raising => false);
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
  expires_at timestamptz default null, priority integer default null,
  starts_at timestamptz default null, category text default null
) returns setof weir.money_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp as $$
begin
  return next weir_private.change_money(
    'add', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
    null, weir_private.terms_of(expires_at, priority, starts_at, category), spender => null,
    caller => null, raising => true);
end
$$;

comment on function weir.add_money is 'weir.add_credits, for a money bucket.';

create or replace function weir_caller.deduct_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create or replace function weir_caller.modify_money(
  owner text, amount numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, spender text[], raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, spender, current_user, raising);

create or replace function weir_caller.set_money(
  owner text, balance numeric, currency text, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, null, current_user, raising);

create or replace function weir_private.next_owner_due(at timestamptz, passed text[] default '{}')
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
  if not found then
    select s.owner into v_owner from weir_private.scheduled_credits s
    where s.is_waiting and s.starts_at <= at and s.owner <> all (passed)
    order by s.starts_at limit 1;
  end if;
  return coalesce(v_owner, weir_private.next_owner_to_bill(at, passed));
end
$$;

create or replace function weir_private.sweep_owner(owner text) returns boolean
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_is_due boolean;
begin
  if weir_private.lock_owner_if_free(owner) is not true then
    return false;
  end if;
  select o.due_at <= v_now or exists (
    select from weir_private.credit_watches w
    where w.owner = sweep_owner.owner and w.due_at <= v_now)
  into v_is_due from weir_private.credit_owners o where o.owner = sweep_owner.owner;
  if v_is_due then
    perform weir_private.catch_up(owner, v_now);
  end if;
  return v_is_due or weir_private.bill_due_reports(owner, v_now)
    or weir_private.carry_new_terms(owner);
end
$$;

create function weir_private.sweep_credits(at timestamptz, for_plans boolean default false)
returns boolean language plpgsql as $$
declare
  v_passed text[] := array[]::text[];
  v_owner text collate "C";
begin
  loop
    v_owner := case when for_plans then weir_private.next_subscriber_due(at, v_passed)
      else weir_private.next_owner_due(at, v_passed) end;
    exit when v_owner is null or weir_private.sweep_owner(v_owner);
    v_passed := v_passed || v_owner;
  end loop;
  return v_owner is not null;
end
$$;

create or replace function weir_private.ledger_problems(of_owner text) returns setof weir.credit_problem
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
    select owner, bucket, 'overage' as rule from weir_private.credit_allowances
    where overage_max > 0
    union
    select owner, bucket, unnest('{budgets,planned_budgets}'::text[]) as rule
    from weir_private.planned_budgets where prefix <> ''
    union
    select owner, bucket, 'allowance_watches' as rule from weir_private.allowance_watches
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
  select b.owner, b.bucket, 'budget_used', null, weir_private.spent_under(b), b.used
  from weir_private.credit_budgets as b
  where weir_private.spent_under(b) <> b.used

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
  where g.expires_at <> a.period_end or not g.renews or not g.from_allowance

  union all
  select a.owner, a.bucket, 'allowance_overage', null, counted.overage, a.overage
  from weir_private.credit_allowances as a
  cross join lateral (
    select coalesce(sum(e.amount), 0) as overage from weir_private.credit_entries as e
    where e.owner = a.owner and e.bucket = a.bucket and e.kind = 'overage'
      and e.created_at >= a.period_start and e.entry_id > a.counts_after
  ) as counted
  where counted.overage <> a.overage

  union all
  select f.owner, f.bucket, 'funding', f.refers_to, -e.amount::numeric, sum(f.amount)
  from weir_private.credit_entries as f
  left join weir_private.credit_entries as e on f.owner = e.owner and f.refers_to = e.entry_id
  where f.kind = 'overage' or f.kind = 'expiry' and (e.amount < 0 or f.amount > 0)
  group by f.owner, f.bucket, f.refers_to, e.amount
  having (sum(f.amount) between 0 and -e.amount::numeric) is not true

  union all
  select e.owner, e.bucket, 'late_entry', e.entry_id, 1, count(l.entry_id)
  from weir_private.credit_entries as e
  left join weir_private.late_entries as l
    on e.owner = l.owner and e.entry_id = l.entry_id and e.counts_at <= l.reported_at
  where e.counts_at is not null
  group by e.owner, e.entry_id, e.bucket
  having count(l.entry_id) <> 1

  union all
  select u.owner, u.bucket, 'unused_credit', u.grant_id, lost.total, sum(u.amount)
  from weir_private.unused_credit as u
  inner join weir_private.credit_grants as g on u.owner = g.owner and u.grant_id = g.grant_id
  cross join lateral (
    select coalesce(-sum(e.amount), 0) as total from weir_private.credit_entries as e
    where e.owner = u.owner and e.refers_to = u.grant_id and e.kind = 'expiry'
  ) as lost
  where not g.from_allowance
  group by u.owner, u.bucket, u.grant_id, lost.total
  having sum(u.amount) > lost.total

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
      and e.bucket = g.bucket
      and (coalesce(e.expires_at, 'infinity') = g.expires_at or g.from_allowance)
  left join (
    select owner, grant_id, sum(amount) as total from weir_private.credit_draws
    group by owner, grant_id
  ) as d on e.owner = d.owner and e.entry_id = d.grant_id
  where (e.expires_at is not null or e.category is not null or g.owner is not null)
    and g.remaining is distinct from coalesce(d.total, 0)

  union all
  select g.owner, g.bucket, 'grant_without_entry', g.grant_id, null, g.remaining
  from weir_private.credit_grants as g
  left join weir_private.credit_entries as e on g.owner = e.owner and g.grant_id = e.entry_id
  where e.expires_at is null and (e.owner is null or g.expires_at < 'infinity')

  union all
  select g.owner, g.bucket, 'grants_exceed_balance', null, ledger.balance, g.total
  from (
    select owner, bucket, sum(remaining) as total,
           sum(remaining) filter (where not renews) as others
    from weir_private.credit_grants
    group by owner, bucket
  ) as g
  cross join lateral (
    select sum(e.amount) as balance from weir_private.credit_entries as e
    where e.owner = g.owner and e.bucket = g.bucket
  ) as ledger
  where g.others > 0 and g.total > ledger.balance

  union all
  select d.owner, e.bucket, 'draws', d.entry_id, e.amount, sum(d.amount)
  from weir_private.credit_draws as d
  left join weir_private.credit_entries as e on d.owner = e.owner and d.entry_id = e.entry_id
  group by d.owner, d.entry_id, e.bucket, e.amount, e.kind
  having case
    when e.amount is null then not bool_and(d.covers_debt and d.amount < 0)
    when e.kind = 'expiry' then sum(d.amount) <> e.amount
    else sum(d.amount) not between least(e.amount, 0) and greatest(e.amount, 0)
  end

  union all
  select h.owner, h.bucket, 'hold_capture', h.hold_id, -sum(e.amount), h.captured
  from weir_private.credit_holds as h
  left join weir_private.credit_entries as e
    on h.owner = e.owner and h.hold_id = e.refers_to and e.kind = 'capture'
  group by h.owner, h.hold_id, h.bucket, h.captured
  having coalesce(h.captured, 0) <> coalesce(-sum(e.amount), 0)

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
  left join weir_private.scheduled_credits as s
    on r.owner = s.owner and (r.result ->> 'entry_id')::bigint = s.addition_id
  where r.result ->> 'entry_id' is not null and s.owner is null
    and e.amount is distinct from (r.result ->> 'requested')::bigint
  ) found (owner, bucket, problem, entry_id, expected, actual)
  where of_owner is null or owner = of_owner
$$;

create or replace function weir.list_grants(owner text, bucket text default 'default')
returns setof weir.credit_grants
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query
  select v_owner, a.entry_id, a.bucket collate "C", a.amount, a.remaining, a.expires_at,
         a.description, a.metadata, a.created_at, a.priority, a.category, a.starts_at
  from weir_private.additions_of(v_owner, v_bucket) a;
end
$$;

create function weir.find_subscription(owner text) returns setof weir.subscriptions
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return query select * from weir.subscriptions v where v.owner = v_owner;
end
$$;

comment on function weir.find_subscription is 'An owner''s row of weir.subscriptions, if any.';

create function weir.list_unpaid_usage(
  owner text, bucket text default 'default', after_hold bigint default null,
  max_rows integer default 100
) returns setof weir.unpaid_usage
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_max bigint := weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
begin
  return query select * from weir.unpaid_usage v
  where v.owner = v_owner and v.bucket = v_bucket and v.hold_id > coalesce(after_hold, 0)
  order by v.hold_id limit v_max;
end
$$;

comment on function weir.list_unpaid_usage is
'A page of a bucket''s rows of weir.unpaid_usage, oldest first.';

create function weir_private.lock_books() returns void
language plpgsql as $$
begin
  perform from weir_private.credit_books for key share;
end
$$;

create function weir_private.closed_until() returns timestamptz
language plpgsql as $$
begin
  if current_setting('transaction_isolation') <> 'read committed' then
    perform weir_private.lock_books();
  end if;
  return (select max(b.closed_until) from weir_private.credit_books b);
end
$$;

create function weir_private.begin_closing(until timestamptz) returns void
language plpgsql as $$
declare
  v_closed_until timestamptz := weir_private.closed_until();
begin
  if until > weir_private.now() then
    perform weir_private.bad_argument(
      'invalid_instant', format('until (%s) must be in the past', weir_private.utc_text(until)),
      '{"argument": "until"}');
  elsif until < v_closed_until then
    perform weir_private.bad_argument(
      'books_closed',
      format('a closing until %s has been made or begun already',
             weir_private.utc_text(v_closed_until)),
      jsonb_build_object('closed_until', weir_private.utc_text(v_closed_until)));
  end if;
  update weir_private.credit_books set closed_until = until;
  if not found then
    insert into weir_private.credit_books (closed_until) values (until);
  end if;
  insert into weir_private.closings (until, closed_by) values (until, session_user);
end
$$;

create function weir_private.outwait_writers() returns void
language plpgsql as $$
declare
  v_turns numeric := extract(epoch from coalesce(
    nullif(current_setting('lock_timeout'), '0'), '1 minute')::interval) * 50;
  v_writers text[];
  v_pid integer;
begin
  loop
    select array_agg(l.virtualtransaction), min(l.pid) into v_writers, v_pid from pg_locks l
    where l.relation = 'weir_private.credit_owners'::regclass and l.mode = 'RowExclusiveLock'
      and l.database = (select d.oid from pg_database d where d.datname = current_database())
      and l.pid is distinct from pg_backend_pid()
      and (v_writers is null or l.virtualtransaction = any (v_writers));
    exit when v_writers is null;
    v_turns := v_turns - 1;
    if v_turns < 0 then
      perform weir_private.fail('55P03', 'lock_timeout', format(
        'process %s has a transaction open that wrote to the ledger; close the books again once '
        'it has ended', v_pid), jsonb_build_object('process', v_pid));
    end if;
    perform pg_sleep(0.02);
  end loop;
end
$$;

create function weir_private.close_owners(after_owner text) returns text
language plpgsql as $$
declare
  v_owner text collate "C";
  v_last text;
begin
  foreach v_owner in array array(
    select o.owner from weir_private.credit_owners o where o.owner > after_owner
    order by o.owner limit 20
  ) loop
    exit when v_last is not null and not weir_private.lock_owner_if_free(v_owner);
    perform weir_private.open_account(v_owner, 'default' collate "C", ids => 0);
    v_last := v_owner;
  end loop;
  return v_last;
end
$$;

create function weir.close_books_step(until timestamptz) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_closing weir_private.closings;
begin
  perform weir_private.valid_instant('until', until),
          weir_private.require_read_committed('closing the books');
  lock table weir_private.closings in exclusive mode;
  select * into v_closing from weir_private.closings c where c.until = close_books_step.until;
  if not found then
    perform weir_private.begin_closing(until);
    return true;
  elsif v_closing.finished_at is not null then
    return false;
  elsif v_closing.after_owner is null then
    perform weir_private.outwait_writers();
  end if;

  v_closing.after_owner :=
    weir_private.close_owners(coalesce(v_closing.after_owner, '') collate "C");
  v_closing.finished_at := case when v_closing.after_owner is null then weir_private.now() end;
  update weir_private.closings c
  set after_owner = v_closing.after_owner, finished_at = v_closing.finished_at
  where c.until = v_closing.until;
  return v_closing.finished_at is null;
end
$$;

comment on function weir.close_books_step is
'One short step of weir.close_books. Returns false once the books are closed. Give each step a
transaction of its own.';

create procedure weir.close_books(until timestamptz)
language plpgsql as $$
begin
  loop
    commit;
    set transaction isolation level read committed;
    exit when not weir.close_books_step(until);
  end loop;
end
$$;

comment on procedure weir.close_books is
'Stores all that was due before `until`, a few owners at a time. From then on no entry or report
before `until` changes. `until` must be in the past, and cannot go back. CALL it outside a
transaction; if it is interrupted, the same call goes on from where it was.';

set local citus.enable_ddl_propagation = on;

create view weir.closings as
select until, closed_by, finished_at from weir_private.closings;

comment on view weir.closings is
'Each closing of the books. `finished_at` is null while it is under way.';

create type weir.movement as (
  movement text,
  source text,
  amount numeric
);

comment on type weir.movement is
'One line of a roll-forward. Amounts are signed, so the lines before `closing` add up to it.
`source` is the category of what was added, or what paid for what was spent.';

set local citus.enable_ddl_propagation = off;

create function weir_private.movements_of(
  owner text, bucket text, since timestamptz, until timestamptz
) returns setof weir.movement language plpgsql stable as $$
#variable_conflict use_variable
begin
  return query
  select edge.movement, null, weir.credit_balance(owner, bucket, edge.at - interval '1 us')::numeric
  from (values ('opening', since), ('closing', until)) edge (movement, at);

  return query
  select m.movement, m.source, sum(m.amount)::numeric
  from (
    select e.entry_id, e.kind, e.amount, e.category, e.rolled_over
    from weir_private.credit_entries e
    where e.owner = owner and e.bucket = bucket and e.created_at >= since and e.created_at < until
    union all
    select e.entry_id, e.kind, e.amount, e.category, e.rolled_over
    from weir_private.due_entries(owner) e
    where e.bucket = bucket and e.created_at >= since and e.created_at < until
  ) e, lateral (
    select case
      when e.kind in ('add', 'modify') and e.amount > 0 then 'added'
      when e.kind in ('deduct', 'modify', 'capture') then 'spent'
      else '{"allowance": "allowances", "overage": "overage", "expiry": "expired",
             "revoke": "revoked", "refund": "refunded", "transfer": "transferred",
             "set": "adjusted"}'::jsonb ->> e.kind
    end, e.category, e.amount + coalesce(e.rolled_over, 0)
    union all
    select 'allowances', null, -e.rolled_over where e.rolled_over is not null
    union all  -- What a grant or a funding entry paid moves from no source to that one.
    select 'spent', part.source, part.amount from (
      select case when g.from_allowance then 'allowance' else g.category end, d.amount
      from weir_private.credit_draws d
      join weir_private.credit_grants g on g.owner = owner and g.grant_id = d.grant_id
      where e.kind in ('deduct', 'modify', 'capture') and d.owner = owner
        and d.entry_id = e.entry_id
      union all
      select case e.kind when 'expiry' then 'expired' else e.kind end, -e.amount
      where e.kind in ('expiry', 'overage') and e.amount > 0
    ) paid (source, amount),
    lateral (values (paid.source, paid.amount), (null, -paid.amount)) part (source, amount)
  ) m (movement, source, amount)
  group by 1, 2;
end
$$;

create function weir_private.summed_movements(
  of_owner text, bucket text, since timestamptz, until timestamptz
) returns setof weir.movement language plpgsql stable as $$
begin
  if of_owner is not null then
    return query select * from weir_private.movements_of(of_owner, bucket, since, until);
    return;
  end if;
  return query
  select (m).movement, (m).source, sum((m).amount) from (
    select weir_private.movements_of(o.owner, bucket, since, until) as m
    from weir_private.credit_owners o
  ) lines group by 1, 2;
end
$$;

create function weir.credit_movements(
  since timestamptz, until timestamptz, bucket text default 'default', owner text default null
) returns setof weir.movement
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  if weir_private.valid_instant('until', until) < weir_private.valid_instant('since', since) then
    perform weir_private.bad_argument(
      'invalid_range', 'until must not be before since', '{"argument": "until"}');
  end if;
  until := least(until, weir_private.now() + interval '1 us');
  return query
  select line.movement, m.source, coalesce(m.amount, 0)
  from unnest(array[
    'opening', 'added', 'allowances', 'overage', 'spent', 'expired', 'revoked', 'refunded',
    'transferred', 'adjusted', 'closing']) with ordinality line (movement, place)
  left join weir_private.summed_movements(
    case when owner is not null then weir_private.valid_key('owner', owner) end collate "C",
    weir_private.bucket_or_default(bucket) collate "C", least(since, until), until
  ) m on m.movement = line.movement and m.amount <> 0
  order by line.place, m.source collate "C";
end
$$;

comment on function weir.credit_movements is
'A bucket''s roll-forward from `since` up to, but not including, `until` or now, over all owners or
one. Each movement has at least one line: opening, added, allowances, overage, spent, expired,
revoked, refunded, transferred, adjusted and closing. An entry counts when it was written.';

create function weir_private.as_summarised(money weir_private.credit_currencies, figures jsonb)
returns jsonb language plpgsql stable as $$
begin
  if figures ? 'every' then
    figures := figures
      || jsonb_build_object('every', weir_private.duration_text((figures ->> 'every')::interval));
  end if;
  return case when money.currency is null then figures
    else weir.in_currency(figures, money.currency, money.bucket) end;
end
$$;

create function weir_private.bucket_summary(owner text, bucket text) returns jsonb
language plpgsql stable as $$
#variable_conflict use_variable
declare
  v_account weir_private.account := weir_private.view_account(owner, bucket, weir_private.now());
  v_money weir_private.credit_currencies := weir_private.find_currency(bucket);
begin
  return weir_private.as_summarised(v_money, jsonb_build_object(
    'currency', v_money.currency, 'balance', v_account.balance,
    'available', v_account.available, 'minimum_balance', v_account.minimum_balance,
    'holds', array(
      select weir_private.as_summarised(v_money, to_jsonb(h)) from weir.credit_holds h
      where h.owner = owner and h.bucket = bucket and h.captured is null
        and h.expires_at > v_account.at order by h.hold_id),
    'allowance', (
      select weir_private.as_summarised(v_money, to_jsonb(a))
      from weir.find_allowance(owner, bucket) a),
    'grants', array(
      select weir_private.as_summarised(v_money, to_jsonb(g))
      from weir.list_grants(owner, bucket) g
      where g.remaining > 0 or g.starts_at > v_account.at order by g.entry_id),
    'budgets', array(
      select weir_private.as_summarised(v_money, to_jsonb(b))
      from weir.list_budgets(owner, bucket) b order by b.spender, b.every),
    'unpaid', (
      select coalesce(sum(u.amount), 0) from weir_private.unpaid_usage u
      where u.owner = owner and u.bucket = bucket)));
end
$$;

create function weir.credit_summary(owner text) returns jsonb
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off
set timezone = 'UTC' set intervalstyle = 'postgres' as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return jsonb_build_object(
    'owner', v_owner,
    'subscription', (select to_jsonb(s) from weir.subscriptions s where s.owner = v_owner),
    'values', (select coalesce(jsonb_object_agg(l.name, l.max), '{}')
               from weir_private.limits_of(v_owner) l where l.kind = 'values'),
    'buckets', (
      select coalesce(
        jsonb_object_agg(bucket, weir_private.bucket_summary(v_owner, bucket collate "C")), '{}')
      from unnest(array(
        select b collate "C" from weir.credit_buckets(v_owner) b
        union
        select unnest(o.extras_in) from weir_private.credit_owners o where o.owner = v_owner
        union
        select jsonb_object_keys(o.rules) from weir_private.credit_owners o where o.owner = v_owner
      )) bucket));
end
$$;

comment on function weir.credit_summary is
'One owner in one answer: its `subscription`, its plan''s `values`, and for each of its `buckets`
the `currency`, `balance`, `available`, `minimum_balance`, open `holds`, `allowance`,
`grants` with credit left or to come, `budgets`, and the sum of `unpaid` usage. Money is in whole
units of its currency.';

create function weir_private.end_holds(owner text, at timestamptz) returns void
language plpgsql as $$
#variable_conflict use_variable
declare
  v_hold record;
begin
  for v_hold in
    select h.hold_id, h.bucket, coalesce(r.used, 0) as used, r.is_final is true as is_final
    from weir_private.credit_holds h
    left join weir_private.usage_reports r on r.owner = owner and r.hold_id = h.hold_id
    where h.owner = owner and h.captured is null and h.expires_at > at order by h.hold_id
  loop
    perform weir_private.bill_usage(
      weir_private.new_report(owner, v_hold.hold_id, v_hold.bucket, v_hold.used, v_hold.is_final));
  end loop;
end
$$;

create function weir.close_owner(owner text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_account weir_private.account := weir_private.open_account(v_owner, 'default' collate "C");
  v_allowance weir_private.credit_allowances;
begin
  delete from weir_private.credit_watches w where w.owner = v_owner;
  delete from weir_private.allowance_watches w where w.owner = v_owner;
  delete from weir_private.budget_watches w where w.owner = v_owner;
  perform weir_private.end_holds(v_owner, v_account.at);
  update weir_private.scheduled_credits s set amount = 0, is_waiting = false
  where s.owner = v_owner and s.is_waiting;
  if exists (
    select from weir_private.subscriptions s where s.owner = v_owner
      and weir_private.plan_at(s.earlier_plan, s.plan, s.starts_at, v_account.at) is not null
  ) then
    perform weir_private.change_plan(v_owner, null, null, 'reset', null);
  end if;

  v_account := weir_private.open_account(v_owner, 'default' collate "C");
  for v_allowance in
    select * from weir_private.credit_allowances a
    where a.owner = v_owner and a.period_end > v_account.at
  loop
    v_account.bucket := v_allowance.bucket;
    perform weir_private.end_allowance(v_account, v_allowance, 'reset');
  end loop;
  perform weir_private.catch_up(v_account.owner, v_account.at, not_before => v_account.at);
end
$$;

comment on function weir.close_owner is
'For a customer who has left: ends the owner''s plan, allowances, scheduled additions, watches and
holds, now. Its ledger, its other credit and any debt stay.';

set local citus.enable_ddl_propagation = on;

create view weir.credit_owners as
select owner from weir_private.credit_owners;

comment on view weir.credit_owners is
'Every owner that a write has named, also one that has only a hold, a budget or a plan.';

set local citus.enable_ddl_propagation = off;

create function weir_private.read_ticket(ticket_id text) returns weir_private.ticket
language plpgsql stable as $$
declare
  v_ticket weir_private.ticket;
begin
  select * into v_ticket from weir_private.ticket t where t.ticket_id = read_ticket.ticket_id;
  return v_ticket;
end
$$;

create function weir_private.lock_ticket_row(ticket_id text, secret uuid default null)
returns weir_private.ticket language plpgsql as $$
declare
  v_ticket weir_private.ticket;
begin
  select * into v_ticket from weir_private.ticket t
  where t.ticket_id = $1 and ($2 is null or t.secret = $2) for no key update;
  return v_ticket;
end
$$;

create function weir_private.lock_ticket_if_free(ticket_id text) returns weir_private.ticket
language plpgsql as $$
declare
  v_ticket weir_private.ticket;
begin
  select * into v_ticket from weir_private.ticket t
  where t.ticket_id = lock_ticket_if_free.ticket_id for no key update skip locked;
  return v_ticket;
end
$$;

create function weir_private.lock_ticket_of_key(ticket_id text) returns weir_private.ticket
language plpgsql as $$
declare
  v_secret uuid := gen_random_uuid();
  v_ticket weir_private.ticket;
begin
  insert into weir_private.ticket as t (ticket_id, secret, expires_at, hits, slots)
  values (ticket_id, v_secret, '-infinity', '[]', '[]')
  on conflict on constraint ticket_pkey do update set secret = t.secret
  returning * into v_ticket;
  return v_ticket;
end
$$;

create function weir_private.add_ticket(ticket weir_private.ticket) returns boolean
language plpgsql as $$
begin
  insert into weir_private.ticket (
    ticket_id, secret, expires_at, sweep_at, request, holder, hold_id, hits, slots, limits,
    settlement, owner, bucket, spender, reserved, unit, used, costs, is_settled)
  values (
    ticket.ticket_id, ticket.secret, ticket.expires_at, ticket.sweep_at, ticket.request,
    ticket.holder, ticket.hold_id, ticket.hits, ticket.slots, ticket.limits, ticket.settlement,
    ticket.owner, ticket.bucket, ticket.spender, ticket.reserved, ticket.unit, ticket.used,
    ticket.costs, ticket.is_settled)
  on conflict on constraint ticket_pkey do nothing;
  return found;
end
$$;

create function weir_private.save_ticket(ticket weir_private.ticket) returns void
language plpgsql as $$
begin
  update weir_private.ticket t
  set expires_at = ticket.expires_at, sweep_at = ticket.sweep_at, hits = ticket.hits,
      slots = ticket.slots, used = ticket.used, costs = ticket.costs,
      is_settled = ticket.is_settled, settlement = ticket.settlement
  where t.ticket_id = ticket.ticket_id;
end
$$;

create function weir_private.delete_ticket(ticket_id text) returns void
language plpgsql as $$
begin
  delete from weir_private.ticket t where t.ticket_id = delete_ticket.ticket_id;
end
$$;

create or replace function weir_private.ledger_amount(argument text, amount text, unit numeric) returns bigint
language plpgsql as $$
declare
  v_item jsonb;
  v_whole bigint;
begin
  if unit is null then
    v_item := jsonb_build_object(argument, amount);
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

create function weir_private.credits_in(request jsonb, locking boolean)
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
  v_need.amount := case when v_item ->> 'amount' is null then 1
    else weir_private.ledger_amount('amount', v_item ->> 'amount', v_need.unit) end;
  return v_need;
end
$$;

create or replace function weir_private.list_in(request jsonb, part text) returns jsonb
language sql
return case when jsonb_typeof(request -> part) = 'array' then request -> part
  else weir_private.valid_batch(part, coalesce(nullif(request -> part, 'null'), '[]')) end;

create function weir_private.leases_in(request jsonb) returns weir_private.slot_need[]
language plpgsql as $$
declare
  v_items jsonb := weir_private.list_in(request, 'leases');
  v_item jsonb;
  v_lease weir_private.slot_need;
  v_leases weir_private.slot_need[] := array[]::weir_private.slot_need[];
begin
  for i in 1 .. jsonb_array_length(v_items) loop
    v_item := weir_private.valid_item(v_items -> (i - 1), '{key,slots}');
    v_lease.key := weir_private.valid_key('key', v_item ->> 'key');
    v_lease.slots := weir_private.whole_number(v_item, 'slots');
    v_lease.slots := weir_private.valid_slots(v_lease.slots);
    v_leases[i] := v_lease;
  end loop;
  return weir_private.merged_leases(v_leases);
end
$$;

create function weir_private.merged_leases(leases weir_private.slot_need[])
returns weir_private.slot_need[] language plpgsql immutable as $$
begin
  if cardinality(leases) < 2 then
    return leases;
  end if;
  return array(select distinct on (l.key) l from unnest(leases) l order by l.key, l.slots);
end
$$;

create or replace function weir_private.needs_in(request jsonb, locking boolean) returns weir_private.needs
language plpgsql as $$
declare
  v_needs weir_private.needs;
  v_items jsonb;
  v_rates weir_private.rate_limit[] := array[]::weir_private.rate_limit[];
begin
  if request is null then
    perform weir_private.reject_null('request');
  end if;
  request := weir_private.valid_document('request', request, 16384);
  request := weir_private.valid_item(request, '{credits,rates,leases,costs}');
  v_items := weir_private.list_in(request, 'rates');
  for i in 1 .. jsonb_array_length(v_items) loop
    v_rates[i] := weir_private.parse_rate_limit(v_items -> (i - 1));
  end loop;
  v_needs.rates := weir_private.merged_rate_limits(v_rates);
  v_needs.leases := weir_private.leases_in(request);
  v_needs.credits := weir_private.credits_in(request, locking);
  return v_needs;
end
$$;

create function weir_private.planned_key(name text, owner text, spender text[]) returns text
language sql stable
return 'weir:plan:' || name || ':' || case
  when length((owner || spender)::text) <= 170 then (owner || spender)::text
  else weir_private.hashed_path(owner || spender)
end;

create function weir_private.planned_name(key text) returns text
language sql immutable
return case when starts_with(key, 'weir:plan:') then split_part(key, ':', 3) end;

create function weir_private.with_name(figures jsonb) returns jsonb
language sql immutable
return case when weir_private.planned_name(figures ->> 'key') is null then figures
  else jsonb_set(figures, '{name}', to_jsonb(weir_private.planned_name(figures ->> 'key'))) end;

create function weir_private.valid_costs(costs jsonb, known text[]) returns jsonb
language plpgsql stable as $$
begin
  if jsonb_typeof(costs) = 'object' and costs - known <> '{}' then
    known := known || array(select unnest(p.rate_names) from weir_private.plans p);
  end if;
  return weir_private.valid_item(costs, known);
end
$$;

create function weir_private.with_plan(needs weir_private.needs, costs jsonb)
returns weir_private.needs language plpgsql stable as $$
declare
  v_credits weir_private.credit_need := needs.credits;
  v_limit record;
  v_slot weir_private.slot_need;
  v_names text[] := array[]::text[];
begin
  if costs is null and not weir_private.has_subscribed(v_credits.owner) then
    return needs;
  end if;
  for v_limit in
    select l.*, weir_private.planned_key(l.name, v_credits.owner, matching) as key
    from weir_private.limits_of(v_credits.owner) l,
         weir_private.spenders_matching(v_credits.spender, l.prefix) matching
    where l.kind <> 'values'
  loop
    if v_limit.kind = 'rates' then
      v_names := v_names || v_limit.name;
      needs.rates := needs.rates || weir_private.valid_rate_limit(
        v_limit.key, v_limit.max, v_limit.per, weir_private.whole_number(costs, v_limit.name));
    else
      select v_limit.key, v_limit.max into v_slot.key, v_slot.slots;
      needs.leases := needs.leases || v_slot;
    end if;
  end loop;
  if costs <> 'null' then
    costs := weir_private.valid_costs(costs, v_names);
  end if;
  if v_names <> '{}' then
    needs.rates := weir_private.merged_rate_limits(needs.rates);
  end if;
  if v_slot.key is not null and cardinality(needs.leases) > 1 then
    needs.leases := array(select l from unnest(needs.leases) l order by l.key);
  end if;
  return needs;
end
$$;

set local citus.enable_ddl_propagation = on;

alter type weir.admission add attribute hold_id bigint;

comment on type weir.admission is
'`denials` has every reason for a refusal, each with its `key`, and `retry_at` is when waiting will
have lifted them all. `limits` has each rate''s `key`, `max_hits`, `per_seconds`, `remaining`,
`reset_at` and `refills_at`. A plan''s rates and slots also have their `name`, in both lists.
`status` is open, or in a replay perhaps lapsed or settled. For money, `unit` is
the smallest amount that the ticket can be settled with. `hold_id` is that of its credits.';

set local citus.enable_ddl_propagation = off;

create function weir_private.denials_for(owner text, unit numeric, denials jsonb) returns jsonb
language plpgsql stable as $$
begin
  if denials is null then
    return '[]'::jsonb;
  elsif unit is not null then
    denials := weir_private.denials_in_units(denials, unit);
  end if;
  return (select jsonb_agg(denial || jsonb_build_object('key', owner) order by place)
          from jsonb_array_elements(denials) with ordinality d (denial, place));
end
$$;

create or replace function weir_private.credit_denials(
  account weir_private.account, need weir_private.credit_need
) returns jsonb language sql stable
return weir_private.denials_for(
  (need).owner, (need).unit,
  weir_private.denials_of(account, 'hold', -(need).amount, null, (need).spender));

create function weir_private.refills_at(result weir.rate_result, recent weir_private.rate_buckets)
returns timestamptz language plpgsql immutable as $$
declare
  v_taken bigint := result.max_hits - greatest(result.remaining, 0);
  v_at timestamptz := result.reset_at;
begin
  for i in reverse coalesce(cardinality(recent.ends), 0) .. 1 loop
    exit when v_taken <= 0;
    v_taken := v_taken - recent.hits[i];
    v_at := recent.ends[i];
  end loop;
  return v_at;
end
$$;

create function weir_private.verdict(
  credit_denials jsonb, rates weir.rate_result[], windows weir_private.rate_buckets[],
  lease_denials jsonb
) returns weir.admission language plpgsql stable as $$
declare
  v_rate weir.rate_result;
  v_answer weir.admission;
begin
  v_answer.denials := credit_denials;
  v_answer.limits := '[]';
  for i in 1 .. cardinality(rates) loop
    v_rate := rates[i];
    if not v_rate.ok then
      v_answer.denials :=
        v_answer.denials || weir_private.with_name(weir_private.rate_denial(v_rate));
    end if;
    v_answer.limits := v_answer.limits || jsonb_build_object(
      'key', v_rate.key, 'max_hits', v_rate.max_hits, 'per_seconds', date_part('epoch', v_rate.per),
      'remaining', v_rate.remaining, 'reset_at', weir_private.utc_text(v_rate.reset_at),
      'refills_at', weir_private.utc_text(weir_private.refills_at(v_rate, windows[i])));
    if weir_private.planned_name(v_rate.key) is not null then
      v_answer.limits := jsonb_set(
        v_answer.limits, '{-1,name}', to_jsonb(weir_private.planned_name(v_rate.key)));
    end if;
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

create or replace function weir.check_admission(request jsonb) returns weir.admission
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_needs weir_private.needs := weir_private.needs_in(request, locking => false);
  v_credits weir_private.credit_need := v_needs.credits;
begin
  if v_credits.owner is not null then
    v_needs := weir_private.with_plan(v_needs, request -> 'costs');
  end if;
  return weir_private.verdict(
    case when v_credits.amount > 0 then weir_private.credit_denials(
      weir_private.view_account(
        v_credits.owner, v_credits.bucket, weir_private.now_for(v_credits.owner)),
      v_credits) else '[]' end,
    array(select weir_private.peek_rate_limit(rate) from unnest(v_needs.rates) rate),
    array(select weir_private.read_window(rate) from unnest(v_needs.rates) rate),
    to_jsonb(array(
      select weir_private.with_name(weir_private.lease_denial(l.key, r.retry_at))
      from unnest(v_needs.leases) l,
           weir_private.lease_room(l.key, l.slots, weir_private.now_for(l.key)) r
      where r.room = 0 order by l.key)));
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir_private.lock as (
  kind text,  -- ticket, owner, rate or lease
  key text collate "C",
  per interval,  -- of a rate's window
  places integer[]  -- of the calls that need it
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_lock(kind text, key text, per interval, places integer[])
returns weir_private.lock language sql immutable
return row(kind, key, per, places)::weir_private.lock;

create function weir_private.take_lock(wanted weir_private.lock) returns void
language plpgsql as $$
begin
  case wanted.kind
  when 'ticket' then
    perform weir_private.lock_ticket_row(wanted.key);
  when 'owner' then
    perform weir_private.lock_owner(wanted.key, ids => 0);
  when 'rate' then
    perform weir_private.lock_windows(
      array[weir_private.valid_rate_limit(wanted.key, 0, wanted.per, 1)], skip_locked => false);
  when 'lease' then
    perform weir_private.lock_lease_key(wanted.key, interval '15 minutes');
  end case;
end
$$;

create function weir_private.take_free_lock(kind text, key text, per interval) returns boolean
language plpgsql as $$
#variable_conflict use_variable
begin
  case kind
  when 'ticket' then
    return (weir_private.lock_ticket_if_free(key)).ticket_id is not null;
  when 'owner' then
    return weir_private.lock_owner_if_free(key);
  when 'rate' then
    perform from weir_private.rate_buckets b
    where b.key = key and b.per = per for no key update skip locked;
    return found
      or (select false from weir_private.rate_buckets b where b.key = key and b.per = per);
  when 'lease' then
    perform from weir_private.lease_keys k where k.key = key for no key update skip locked;
    return found or (select false from weir_private.lease_keys k where k.key = key);
  end case;
end
$$;

create function weir_private.take_lock_soon(wanted weir_private.lock, patience text)
returns boolean language plpgsql set lock_timeout = 0 as $$
begin
  perform set_config('lock_timeout', patience, true);
  perform weir_private.take_lock(wanted);
  return true;
exception when lock_not_available then
  return false;
end
$$;

create function weir_private.take_lock_if_soon(kind text, key text, per interval, waits boolean)
returns boolean language plpgsql as $$
declare
  v_is_taken boolean := weir_private.take_free_lock(kind, key, per);
begin
  if v_is_taken or not v_is_taken and not waits then
    return v_is_taken;
  end if;
  return weir_private.take_lock_soon(
    weir_private.new_lock(kind, key, per, null), case when waits then '1s' else '2ms' end);
end
$$;

create function weir_private.forgets_tickets_before(at timestamptz) returns timestamptz
language sql immutable
return weir_private.add_utc(at, interval '-1 day');

create function weir_private.ticket_status(
  is_settled boolean, expires_at timestamptz, at timestamptz
) returns text language sql immutable
return case when is_settled then 'settled' when expires_at <= at then 'lapsed' else 'open' end;

set local citus.enable_ddl_propagation = on;

create view weir.tickets as
select
  ticket_id, owner, bucket, spender, hold_id, reserved, used as reported,
  weir_private.ticket_status(is_settled, expires_at, (select weir_private.now())) as status,
  expires_at
from weir_private.ticket
where expires_at > '-infinity';

comment on view weir.tickets is
'The tickets that are remembered. `status` is open, lapsed or settled. `reported` is the last report
or the settlement, in the ledger''s units. `ticket_id` is the half of a ticket that is no secret.';

set local citus.enable_ddl_propagation = off;

create function weir.list_tickets(
  of_owner text, bucket text default 'default', status text default null,
  before_hold bigint default null, max_rows integer default 100
) returns setof weir.tickets
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('of_owner', of_owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_max bigint := weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
begin
  if status not in ('open', 'lapsed', 'settled') then
    perform weir_private.bad_argument('invalid_status', 'status must be open, lapsed or settled');
  end if;
  return query select * from weir.tickets v
  where v.owner = v_owner and v.bucket = v_bucket
    and (list_tickets.status is null or v.status = list_tickets.status)
    and (before_hold is null or v.hold_id < before_hold)
  order by v.hold_id desc limit v_max;
end
$$;

comment on function weir.list_tickets is
'A page of a bucket''s rows of weir.tickets, newest first.';

create function weir_private.with_ticket(
  answer weir.admission, ticket weir_private.ticket, at timestamptz
) returns weir.admission language plpgsql immutable as $$
begin
  answer.ticket := ticket.ticket_id || encode(uuid_send(ticket.secret), 'hex');
  answer.status := weir_private.ticket_status(ticket.is_settled, ticket.expires_at, at);
  answer.hold_id := ticket.hold_id;
  answer.expires_at := ticket.expires_at;
  answer.seconds_left := greatest(date_part('epoch', ticket.expires_at - at), 0);
  return answer;
end
$$;

create function weir_private.id_of_ticket(ticket text) returns text
language sql immutable
return case when length(ticket) = 64 and ticket collate "C" !~ '[^0-9a-f]'
  then left(ticket, 32) end;

create function weir_private.id_from(seed bytea) returns text
language sql immutable
return encode(substr(sha256(seed), 1, 16), 'hex');

create function weir_private.spare_ticket_id(secret uuid) returns text
language sql immutable
return weir_private.id_from(uuid_send(secret));

create function weir_private.lock_ticket_of(ticket text) returns weir_private.ticket
language plpgsql as $$
declare
  v_id text collate "C" := weir_private.id_of_ticket(ticket);
  v_ticket weir_private.ticket;
begin
  if ticket is null then
    perform weir_private.reject_null('ticket');
  elsif v_id is not null then
    v_ticket := weir_private.lock_ticket_row(v_id, right(ticket, 32)::uuid);
    if v_ticket.ticket_id is null then
      v_id := weir_private.spare_ticket_id(right(ticket, 32)::uuid);
      v_ticket := weir_private.lock_ticket_row(v_id);
    end if;
  end if;
  if v_ticket.ticket_id is null then
    perform weir_private.bad_argument(
      'unknown_ticket', 'this ticket was never issued, or lapsed more than a day ago');
  end if;
  return v_ticket;
end
$$;

create function weir_private.reject_settled_ticket(ticket weir_private.ticket) returns void
language sql as $$
  select weir_private.bad_argument(
    'ticket_settled', format('this ticket was already settled, as %s', figures), figures)
  from jsonb_build_object(
    'credits', ticket.used * coalesce(ticket.unit, 1), 'costs', ticket.costs) figures
$$;

create or replace function weir.extend_admission(ticket text, ttl interval default '15 minutes')
returns setof weir.ticket_term
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  v_ticket weir_private.ticket := weir_private.lock_ticket_of(ticket);
  v_hold weir_private.credit_holds;
  v_now timestamptz;
  v_term weir.ticket_term;
begin
  if v_ticket.is_settled then
    perform weir_private.reject_settled_ticket(v_ticket);
  elsif v_ticket.hold_id is not null then
    v_hold := weir_private.lock_hold(v_ticket.owner, v_ticket.hold_id);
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
  v_ticket.expires_at := v_term.expires_at;
  v_ticket.sweep_at := case when v_ticket.sweep_at is not null then v_term.expires_at end;
  perform weir_private.save_ticket(v_ticket);
  return next v_term;
end
$$;

create or replace function weir_private.sweep_tickets(at timestamptz) returns bigint
language sql as $$
  with forgotten as (
    delete from weir_private.ticket where ticket_id = any (array(
      select ticket_id from weir_private.ticket
      where expires_at <= weir_private.forgets_tickets_before(at)
      order by expires_at limit 1000 for update skip locked))
    returning 1
  )
  select count(*) from forgotten
$$;

create function weir_private.take_needs(
  needs weir_private.needs, costs jsonb, ttl interval, description text, metadata jsonb,
  out answer weir.admission, out taken weir_private.ticket, out at timestamptz
) language plpgsql as $$
declare
  v_credits weir_private.credit_need := needs.credits;
  v_account weir_private.account;
  v_windows weir_private.rate_buckets[];
  v_counted record;
  v_tokens bigint[];
  v_lease_times timestamptz[];
  v_rates weir.rate_result[];
  v_credit_denials jsonb := '[]'::jsonb;
  v_lease_denials jsonb := '[]'::jsonb;
  v_full_until timestamptz;
begin
  if v_credits.owner is not null then
    v_account := weir_private.open_account(v_credits.owner, v_credits.bucket);
    needs := weir_private.with_plan(needs, costs);
  end if;
  if v_credits.amount > 0 then
    v_credit_denials := weir_private.credit_denials(v_account, v_credits);
  end if;
  v_windows := weir_private.lock_windows(needs.rates, skip_locked => false);
  for i in 1 .. cardinality(needs.leases) loop
    v_tokens[i] := weir_private.lock_lease_key(needs.leases[i].key, ttl);
  end loop;
  at := weir_private.now();

  v_counted := weir_private.count_hits(needs.rates, v_windows);
  v_rates := v_counted.results;
  for i in 1 .. cardinality(needs.leases) loop
    v_lease_times[i] := weir_private.now_for(needs.leases[i].key);
    v_full_until :=
      weir_private.lease_full_until(needs.leases[i].key, needs.leases[i].slots, v_lease_times[i]);
    if v_full_until is not null then
      v_lease_denials := v_lease_denials
        || weir_private.with_name(weir_private.lease_denial(needs.leases[i].key, v_full_until));
    end if;
  end loop;
  answer := weir_private.verdict(v_credit_denials, v_rates, v_counted.changed, v_lease_denials);
  if not answer.ok then  -- Nothing is spent, so the figures are those from before the costs.
    answer := weir_private.verdict(v_credit_denials, v_counted.unspent, v_windows, v_lease_denials);
    return;
  end if;

  taken.expires_at := weir_private.add_utc(at, ttl);
  taken.hits := '[]';
  taken.slots := '[]';
  taken.is_settled := false;
  if v_credits.owner is not null then
    taken.owner := v_credits.owner;
    taken.bucket := v_credits.bucket;
    taken.spender := v_credits.spender;
    taken.reserved := v_credits.amount;
    taken.unit := v_credits.unit;
    taken.hold_id := (weir_private.open_hold(
      v_account, v_credits.amount, greatest(taken.expires_at - v_account.at, ttl), description,
      metadata, v_credits.spender)).hold_id;
  end if;
  perform weir_private.save_windows(v_counted.changed);
  for i in 1 .. cardinality(needs.rates) loop
    taken.hits := taken.hits || jsonb_build_object(
      'key', needs.rates[i].key, 'per', weir_private.duration_text(needs.rates[i].per),
      'cost', needs.rates[i].cost, 'ends_at', v_rates[i].reset_at,
      'generation', v_windows[i].generation);
  end loop;
  for i in 1 .. cardinality(needs.leases) loop
    perform weir_private.add_lease_holder(
      needs.leases[i].key, needs.leases[i].slots, v_tokens[i], v_lease_times[i],
      weir_private.add_utc(v_lease_times[i], ttl));
    taken.slots :=
      taken.slots || jsonb_build_object('key', needs.leases[i].key, 'token', v_tokens[i]);
  end loop;
end
$$;

create function weir_private.id_of_key(needs weir_private.needs, idempotency_key text)
returns text language sql stable as $$
  select weir_private.id_from(convert_to(jsonb_build_array(
    idempotency_key,
    coalesce(to_jsonb((needs.credits).owner), to_jsonb(array(
      select key from unnest(needs.rates) union select key from unnest(needs.leases) order by 1)))
  )::text, 'UTF8'))
$$;

create function weir_private.held_ticket_id(of_owner text, holder text) returns text
language sql
return weir_private.id_from(coalesce(
  convert_to(jsonb_build_array('holder', of_owner)::text || holder, 'UTF8'),
  uuid_send(gen_random_uuid())));

create or replace function weir_private.admit(
  request jsonb, ttl interval, idempotency_key text, holder text, description text, metadata jsonb
) returns weir.admission language plpgsql as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  v_needs weir_private.needs := weir_private.needs_in(request, locking => true);
  v_credits weir_private.credit_need := v_needs.credits;
  v_keyed weir_private.ticket;
  v_ticket weir_private.ticket;
  v_answer weir.admission;
  v_outcome record;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  holder := case when holder is not null then weir_private.valid_key('holder', holder) end;
  if idempotency_key is not null then
    v_keyed :=
      weir_private.lock_ticket_of_key(weir_private.id_of_key(v_needs, idempotency_key));
    if v_keyed.limits is not null then
      perform weir_private.require_same_request(idempotency_key, v_keyed.request, request);
      v_answer := weir_private.verdict('[]', '{}', null, '[]');
      v_answer.limits := v_keyed.limits;
      v_answer.unit := v_credits.unit;
      v_answer.replayed := (v_keyed.holder = holder collate "C") is not true;
      return weir_private.with_ticket(v_answer, v_keyed, weir_private.now());
    end if;
    -- Rivals wait for this transaction all the same, and a refusal leaves the key unused.
    perform weir_private.delete_ticket(v_keyed.ticket_id);
  end if;

  v_outcome := weir_private.take_needs(v_needs, request -> 'costs', v_ttl, description, metadata);
  v_answer := v_outcome.answer;
  if not v_answer.ok then
    return v_answer;
  end if;
  v_answer.unit := v_credits.unit;
  v_ticket := v_outcome.taken;
  if idempotency_key is not null then
    v_ticket.request := request;
    v_ticket.holder := holder;
    v_ticket.limits := v_answer.limits;
  end if;
  v_ticket.secret := gen_random_uuid();
  v_ticket.ticket_id :=
    coalesce(v_keyed.ticket_id, weir_private.held_ticket_id(v_credits.owner, holder));
  while not weir_private.add_ticket(v_ticket) loop
    v_ticket.ticket_id := weir_private.held_ticket_id(v_credits.owner, null);
  end loop;
  return weir_private.with_ticket(v_answer, v_ticket, v_outcome.at);
end
$$;

comment on function weir.admit is
'Takes all that the request names, or raises its first denial and takes nothing: a hold for
`credits`, the cost of each of `rates`, and a slot of each of `leases`. With credits it also meets
the rates and slots of their owner''s plan; a rate costs 1 unless `costs` has its name. The ticket
lapses after `ttl`. A repeated idempotency key gives the first ticket, as `replayed` unless
`holder`, any text that is unique to this run of the work, is also the same. `description` and
`metadata` go on the hold, and on the entry unless the settlement has its own.';

create function weir_private.true_costs(ticket weir_private.ticket, costs jsonb) returns bigint[]
language plpgsql as $$
declare
  v_keys text[] := array[]::text[];
  v_reserved bigint;
  v_cost bigint;
  v_costs bigint[] := array[]::bigint[];
begin
  for i in 1 .. jsonb_array_length(ticket.hits) loop
    v_keys[i] := ticket.hits -> (i - 1) ->> 'key';
  end loop;
  if costs <> 'null' then
    costs := weir_private.valid_costs(costs, v_keys);
  end if;
  for i in 1 .. cardinality(v_keys) loop
    v_reserved := (ticket.hits -> (i - 1) -> 'cost')::bigint;
    v_cost := weir_private.whole_number(costs, case when costs ->> v_keys[i] is null
      then weir_private.planned_name(v_keys[i]) else v_keys[i] end);
    v_cost := coalesce(v_cost, ticket.costs[i], v_reserved);
    v_costs[i] :=
      weir_private.valid_number('cost', v_cost, 0, greatest(v_reserved, 1000000000000000));
  end loop;
  return v_costs;
end
$$;

create function weir_private.correct_rates(ticket weir_private.ticket, waits boolean)
returns weir_private.ticket language plpgsql as $$
declare
  v_hit jsonb;
  v_rate weir_private.rate_limit;
begin
  ticket.sweep_at := null;
  for i in 1 .. cardinality(ticket.costs) loop
    v_hit := ticket.hits -> (i - 1);
    v_rate.cost := (v_hit ->> 'cost')::bigint;
    continue when ticket.costs[i] = v_rate.cost;
    v_rate.key := v_hit ->> 'key';
    v_rate.per := (v_hit ->> 'per')::interval;
    if weir_private.take_lock_if_soon('rate', v_rate.key, v_rate.per, waits) then
      perform weir_private.correct_hits(
        v_rate, ticket.costs[i] - v_rate.cost, (v_hit ->> 'ends_at')::timestamptz,
        (v_hit ->> 'generation')::uuid);
      ticket.hits :=
        jsonb_set(ticket.hits, array[(i - 1)::text, 'cost'], to_jsonb(ticket.costs[i]));
    else
      waits := false;
      ticket.sweep_at := weir_private.now() + interval '1 second';
    end if;
  end loop;
  return ticket;
end
$$;

create function weir_private.sweep_costs(at timestamptz) returns boolean
language plpgsql as $$
declare
  v_id text collate "C";
  v_ticket weir_private.ticket;
begin
  foreach v_id in array array(
    select t.ticket_id from weir_private.ticket t where t.sweep_at <= at
    order by t.sweep_at limit 100
  ) loop
    v_ticket := weir_private.lock_ticket_if_free(v_id);
    if v_ticket.sweep_at <= at then
      perform weir_private.save_ticket(weir_private.correct_rates(v_ticket, waits => false));
      return true;
    end if;
  end loop;
  return false;
end
$$;

set local citus.enable_ddl_propagation = on;

alter type weir.settled_admission add attribute pending boolean;

comment on type weir.settled_admission is
'What was charged, how much more was used than could be taken, and the balance after it, in the
units of the request. `ok` is false if anything is unpaid, and `denials` then says why. `pending`
means that the usage is stored, and will be charged later; the amounts are then 0. `balance` is null
if it is pending, or the request named no credits.';

set local citus.enable_ddl_propagation = off;

create function weir_private.settlement_of(
  bill weir.finished_hold, owner text, unit numeric, pending boolean
) returns weir.settled_admission language plpgsql stable as $$
declare
  v_unit numeric := coalesce(unit, 1);
  v_result weir.settled_admission;
begin
  v_result.ok := bill.ok is not false;
  v_result.entry_id := bill.entry_id;
  v_result.charged := coalesce(-bill.requested, 0) * v_unit;
  v_result.unpaid := coalesce(bill.unpaid, 0) * v_unit;
  v_result.balance := bill.balance * v_unit;
  v_result.replayed := false;
  v_result.denials := weir_private.denials_for(owner, unit, nullif(bill.denials, '[]'));
  v_result.pending := pending;
  return v_result;
end
$$;

create function weir_private.usage_in_ledger_units(credits numeric, unit numeric) returns bigint
language plpgsql as $$
declare
  v_units numeric := credits * div(1, coalesce(unit, 1));
begin
  if v_units between 0 and 9223372036854775807 then
    return ceil(v_units)::bigint;
  end if;
  return weir_private.ledger_amount('credits', credits::text, unit);  -- says what is wrong
end
$$;

create function weir_private.with_usage(
  ticket weir_private.ticket, credits numeric, costs jsonb, is_final boolean
) returns weir_private.ticket language plpgsql as $$
begin
  if credits is not null then
    ticket.used := weir_private.usage_in_ledger_units(credits, ticket.unit);
  elsif is_final then
    ticket.used := coalesce(ticket.used, ticket.reserved, 0);
  end if;
  if ticket.used > 0 and ticket.owner is null then
    perform weir_private.bad_argument(
      'ticket_has_no_credits', 'this ticket was admitted without credits, so it cannot charge any');
  end if;
  ticket.costs := weir_private.true_costs(ticket, costs);
  return ticket;
end
$$;

create function weir_private.report_of(
  ticket weir_private.ticket, is_final boolean, description text, metadata jsonb
) returns weir_private.usage_reports language sql immutable
return weir_private.new_report(
  (ticket).owner, (ticket).hold_id, (ticket).bucket, (ticket).used, is_final, null,
  (ticket).expires_at, description, metadata);

create function weir_private.finish_ticket(
  ticket weir_private.ticket, description text, metadata jsonb, waits boolean
) returns weir.settled_admission language plpgsql as $$
declare
  v_report weir_private.usage_reports :=
    weir_private.report_of(ticket, true, description, metadata);
  v_bill weir.finished_hold;
  v_result weir.settled_admission;
begin
  if ticket.hold_id is not null then
    if weir_private.take_lock_if_soon('owner', ticket.owner, null, waits) then
      v_bill := weir_private.bill_usage(v_report);
    else
      waits := false;
      perform weir_private.store_report(v_report);
    end if;
  end if;
  ticket := weir_private.correct_rates(ticket, waits);
  for i in 0 .. jsonb_array_length(ticket.slots) - 1 loop
    perform weir_private.remove_lease_holder(
      (ticket.slots -> i ->> 'key') collate "C", (ticket.slots -> i -> 'token')::bigint);
  end loop;

  v_result := weir_private.settlement_of(
    v_bill, ticket.owner, ticket.unit, pending => ticket.hold_id is not null and v_bill.ok is null);
  ticket.slots := '[]';
  ticket.is_settled := true;
  ticket.settlement := case when not v_result.pending then to_jsonb(v_result) end;
  perform weir_private.save_ticket(ticket);
  return v_result;
end
$$;

create function weir_private.settle_ticket(
  stored weir_private.ticket, given weir_private.ticket, description text, metadata jsonb,
  waits boolean
) returns weir.settled_admission language plpgsql as $$
declare
  v_is_repeat boolean :=
    stored.is_settled and (stored.used, stored.costs) = (given.used, given.costs);
  v_result weir.settled_admission;
begin
  if v_is_repeat and stored.settlement is not null then
    v_result := jsonb_populate_record(v_result, '{"pending": false}' || stored.settlement);
  else
    v_result := weir_private.finish_ticket(given, description, metadata, waits);
  end if;
  v_result.replayed := v_is_repeat;
  return v_result;
end
$$;

create function weir_private.settle_admission(
  ticket text, credits numeric, costs jsonb, description text, metadata jsonb
) returns weir.settled_admission language plpgsql as $$
declare
  v_stored weir_private.ticket := weir_private.lock_ticket_of(ticket);
  v_given weir_private.ticket := weir_private.with_usage(v_stored, credits, costs, true);
begin
  if not (description, metadata) is null then
    perform weir_private.valid_notes(description, metadata, null);
  end if;
  if v_stored.is_settled and (v_stored.used, v_stored.costs) <> (v_given.used, v_given.costs) then
    perform weir_private.reject_settled_ticket(v_stored);
  end if;
  return weir_private.settle_ticket(v_stored, v_given, description, metadata, waits => true);
end
$$;

create or replace function weir.settle_admission(
  ticket text, credits numeric default null, costs jsonb default null,
  description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return next weir_private.settle_admission(ticket, credits, costs, description, metadata);
end
$$;

comment on function weir.settle_admission is
'Charges `credits`, rounded up, corrects each rate to its cost in `costs`, an object by key, and
frees the slots. What is left out is as last reported, or else as reserved. Of an overrun it takes
what the guard and the budgets allow, and keeps the rest as `unpaid`. If the owner stays locked for
a second, the answer is `pending`. The same settlement again is a replay, and any other raises
ticket_settled.';

create function weir.report_usage(
  ticket text, credits numeric default null, costs jsonb default null,
  description text default null, metadata jsonb default null, final boolean default false
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_stored weir_private.ticket := weir_private.lock_ticket_of(ticket);
  v_given weir_private.ticket := weir_private.with_usage(v_stored, credits, costs, final);
begin
  perform weir_private.valid_notes(description, metadata, null);
  if v_stored.is_settled then
    v_given.used := greatest(v_given.used, v_stored.used);
  end if;
  if final or v_stored.is_settled then
    return next weir_private.settle_ticket(
      v_stored, case when final then v_given else v_stored end, description, metadata, false);
    return;
  end if;

  if v_given.hold_id is not null and v_given.used is not null then
    perform weir_private.store_report(
      weir_private.report_of(v_given, false, description, metadata));
  end if;
  if costs <> '{}' then
    v_given.sweep_at := v_given.expires_at;
  end if;
  perform weir_private.save_ticket(v_given);
  return next weir_private.settlement_of(null, v_given.owner, v_given.unit, pending => true);
end
$$;

comment on function weir.report_usage is
'Stores all that the work has used so far, which is charged if the ticket lapses. It waits for no
owner, rate or lease, and changes nothing once the ticket is settled. With `final` it settles, still
without waiting. A final report on a settled ticket can raise the charge, and never lowers it.';

create function weir_private.bill_late(
  owner text, bucket text, spender text[], used bigint, hold_id bigint, idempotency_key text,
  occurred_at timestamptz, description text, metadata jsonb
) returns weir.finished_hold language plpgsql as $$
declare
  v_now timestamptz := (weir_private.open_account(owner, bucket)).at;  -- bills the reports due
  v_hold weir_private.credit_holds;
begin
  perform weir_private.valid_key('idempotency_key', idempotency_key),
          weir_private.valid_notes(description, metadata, null);
  occurred_at := weir_private.valid_occurrence(occurred_at, v_now);
  select * into v_hold from weir_private.credit_holds h
  where h.owner = bill_late.owner and h.hold_id = bill_late.hold_id and h.bucket = bill_late.bucket;
  if not found or v_hold.captured is not null and v_hold.used is null then
    used := greatest(used - coalesce(v_hold.captured, 0), 0);
    hold_id := (weir_private.hold_nothing(owner, bucket, spender, idempotency_key)).hold_id;
    v_hold := weir_private.find_hold(owner, hold_id);
  end if;
  if v_hold.used >= used and v_hold.is_provisional is not true then
    return weir_private.replay_bill(v_hold);
  end if;
  return weir_private.bill_usage(weir_private.new_report(
    owner, hold_id, bucket, used, true, occurred_at, null, description, metadata));
end
$$;

create function weir_private.settle_late(
  request jsonb, credits numeric, hold_id bigint, idempotency_key text, occurred_at timestamptz,
  description text, metadata jsonb
) returns weir.settled_admission language plpgsql as $$
declare
  v_need weir_private.credit_need := (weir_private.needs_in(request, locking => true)).credits;
  v_bill weir.finished_hold := weir_private.bill_late(
    weir_private.valid_key('owner', v_need.owner), v_need.bucket, v_need.spender,
    weir_private.usage_in_ledger_units(credits, v_need.unit), hold_id, idempotency_key collate "C",
    occurred_at, description, metadata);
  v_result weir.settled_admission :=
    weir_private.settlement_of(v_bill, v_need.owner, v_need.unit, pending => false);
begin
  v_result.replayed := v_bill.replayed;
  return v_result;
end
$$;

create function weir.settle_unadmitted(
  request jsonb, credits numeric, idempotency_key text, occurred_at timestamptz default null,
  description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return next weir_private.settle_late(
    request, credits, null, idempotency_key, occurred_at, description, metadata);
end
$$;

comment on function weir.settle_unadmitted is
'Bills work that was served without a ticket, as while the server was away. `request` is the one
that weir.admit would have had; only its `credits` say who pays. It takes what the guard and the
budgets allow, and keeps the rest as `unpaid`. A repeat of the key can raise the charge, and never
lowers it.';

create function weir.record_lost_usage(
  owner text, used numeric, idempotency_key text, hold_id bigint default null,
  bucket text default 'default', currency text default null, spender text[] default null,
  occurred_at timestamptz default null, description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return next weir_private.settle_late(
    jsonb_build_object('credits', jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'currency', currency, 'spender', spender)),
    used, hold_id, idempotency_key, occurred_at, description, metadata);
end
$$;

comment on function weir.record_lost_usage is
'Settles the work of a hold or a ticket whose client could not. `used` is all that it used, and only
what the hold has not been billed for is charged, so it is safe whether or not the client''s last
calls arrived. Without such a hold, it is weir.settle_unadmitted.';

create function weir_private.free_key(ticket weir_private.ticket) returns boolean
language plpgsql as $$
begin
  if not ticket.is_settled or ticket.used <> 0 then
    return false;
  end if;
  perform weir_private.delete_ticket(ticket.ticket_id);
  ticket.ticket_id := weir_private.spare_ticket_id(ticket.secret);
  return weir_private.add_ticket(ticket);
end
$$;

create function weir.free_idempotency_key(ticket text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  return weir_private.free_key(weir_private.lock_ticket_of(ticket));
end
$$;

comment on function weir.free_idempotency_key is
'For work that failed: lets the ticket''s idempotency key admit another try. It returns false, and
does nothing, unless the ticket was settled for no credit.';

create function weir.abandon_admission(
  request jsonb, holder text, idempotency_key text default null
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
  v_id text collate "C" := case when idempotency_key is null
    then weir_private.held_ticket_id(request #>> '{credits,owner}', v_holder)
    else weir_private.id_of_key(
      weir_private.needs_in(request, locking => false), idempotency_key) end;
  v_ticket weir_private.ticket := weir_private.lock_ticket_if_free(v_id);
begin
  if v_ticket.ticket_id is null or v_ticket.used is not null
    or idempotency_key is not null and v_ticket.holder is distinct from v_holder
  then
    return false;
  end if;
  v_ticket.used := 0;
  v_ticket.costs := array_fill(0, array[jsonb_array_length(v_ticket.hits)]);
  perform weir_private.finish_ticket(v_ticket, null, null, waits => false);
  return weir_private.free_key(weir_private.read_ticket(v_id));
end
$$;

comment on function weir.abandon_admission is
'For an admission whose answer was lost: gives back all that it took, and frees its idempotency key.
Pass what weir.admit was given. It waits for no lock, and returns false if there is no such ticket,
or not yet, or if its work has reported.';

create function weir_private.locks_of(calls jsonb[]) returns weir_private.lock[]
language plpgsql as $$
begin
  return array(
    with needs as materialized (
      -- A report waits for nothing but its ticket.
      select c.place::integer, c.call, t.ticket_id, t.owner, t.hits,
             c.call ->> 'call' in ('report_usage', 'report_hold', 'abandon_admission') as is_report
      from unnest(calls) with ordinality c (call, place)
      left join lateral (
        select * from weir_private.read_ticket(
          weir_private.id_of_ticket(c.call ->> 'ticket') collate "C")
        where c.call ? 'ticket' offset 0) t on true
    ), wanted as (
      select n.place, w.rank, w.kind, w.key collate "C", w.per from needs n, lateral (
        values (1, 'ticket', n.ticket_id, null), (2, 'owner', n.call ->> 'to_owner', null),
               (2, 'owner', coalesce(n.call ->> 'owner', n.call ->> 'from_owner',
                                     n.call #>> '{request,credits,owner}', n.owner), null)
        union all
        select 3, 'rate', rate ->> 'key', rate ->> 'per'
        from jsonb_path_query(
          coalesce(n.hits, n.call #> '{request,rates}', n.call -> 'limits'), '$[*]') rate
        where n.ticket_id is null or n.call -> 'costs' ? (rate ->> 'key')
        union all
        select 4, 'lease', lease ->> 'key', null
        from jsonb_path_query(n.call -> 'request', '$.leases[*]') lease
      ) w (rank, kind, key, per)
      where weir_private.is_key(w.key) and (w.kind <> 'rate' or w.per is not null)
        and (w.kind = 'ticket' or not n.is_report)
    )
    select weir_private.new_lock(kind, key, per, places) from (
      select rank, kind, key, case when per is not null then weir.parse_duration(per) end as per,
             array_agg(place) as places
      from wanted group by rank, kind, key, wanted.per offset 0) locks
    order by rank, key, per);
end
$$;

create function weir_private.locks_not_free(locks weir_private.lock[]) returns weir_private.lock[]
language plpgsql as $$
begin
  return array(select l from unnest(locks) l where case l.kind
    when 'ticket' then (select true from weir_private.ticket t
                        where t.ticket_id = l.key for no key update skip locked)
    when 'owner' then (select true from weir_private.credit_owners o
                       where o.owner = l.key for no key update skip locked)
    when 'rate' then (select true from weir_private.rate_buckets b
                      where b.key = l.key and b.per = l.per for no key update skip locked)
    when 'lease' then (select true from weir_private.lease_keys k
                       where k.key = l.key for no key update skip locked)
  end is null);
end
$$;

create function weir_private.lock_what_is_free(calls jsonb[], wait_for jsonb) returns jsonb[]
language plpgsql as $$
declare
  v_locks weir_private.lock[] := weir_private.locks_of(calls);
  v_lock weir_private.lock;
  v_missing jsonb[] := array_fill(null::jsonb, array[cardinality(calls)]);
  v_short_waits integer := 0;
  v_is_taken boolean;
  v_place integer;
begin
  if wait_for is not null then
    perform weir_private.take_lock(l) from unnest(v_locks) l
    where jsonb_build_array(l.kind, l.key) = wait_for;
    v_short_waits := 2;  -- Else a call with two busy keys might never find both free at once.
  end if;
  foreach v_lock in array weir_private.locks_not_free(v_locks) loop
    continue when v_missing[v_lock.places[1]] is not null and cardinality(v_lock.places) = 1;
    v_is_taken := weir_private.take_free_lock(v_lock.kind, v_lock.key, v_lock.per);
    if v_is_taken is null then  -- An insert cannot skip a row that another is inserting too.
      v_is_taken := weir_private.take_lock_soon(v_lock, '2ms');
    elsif not v_is_taken and v_short_waits > 0 then
      v_is_taken := weir_private.take_lock_soon(v_lock, '20ms');
      v_short_waits := v_short_waits - 1;
    end if;
    continue when v_is_taken;
    foreach v_place in array v_lock.places loop
      v_missing[v_place] :=
        coalesce(v_missing[v_place], jsonb_build_array(v_lock.kind, v_lock.key));
    end loop;
  end loop;
  return v_missing;
end
$$;

create or replace function weir_private.lock_for_calls(calls jsonb[]) returns void
language plpgsql as $$
begin
  perform weir_private.lock_ticket_of_key(id collate "C") from (
    select weir_private.id_of_key(
      weir_private.needs_in(nullif(call -> 'request', 'null'), locking => true),
      call ->> 'idempotency_key')
    from unnest(calls) call
    where call ->> 'call' = 'try_admit' and call ->> 'idempotency_key' is not null order by 1
  ) keyed (id);
  perform weir_private.take_lock(l) from unnest(weir_private.locks_of(calls)) l;
end
$$;

create or replace function weir_private.account_for_run(
  account weir_private.account, changes weir_private.batch_change[]
) returns weir_private.account language plpgsql as $$
declare
  v_total bigint;
  v_keys_are_new boolean;
begin
  if account.rules ?| '{budgets,watches,allowance_watches,overage}' then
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
    select g.grant_id, case when g.priority <= 50 then g.free else 0 end, -v_total
    into account.grant_id, account.grant_free, account.drawn
    from weir_private.live_grants(account.owner, account.bucket, account.at) g
    where g.free > 0 order by g.priority, g.expires_at, g.grant_id limit 1;
    if coalesce(account.grant_free < account.drawn, account.available < account.balance) then
      return null;
    end if;
  end if;
  return account;
end
$$;

create or replace function weir_private.post_run(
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
    insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
    select account.owner, v_before + c.ordinality, account.grant_id, false, c.amount, 1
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

create or replace function weir_private.keys_of_call(name text) returns text[]
language sql immutable
return case
  when name = 'add_credits'
    then '{call,owner,amount,description,bucket,metadata,idempotency_key,expires_at}'::text[]
      || '{priority,starts_at,category}'::text[]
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
  when name = 'try_transfer_credits'
    then '{call,from_owner,to_owner,amount,description,bucket,metadata,idempotency_key}'::text[]
      || '{allow_overdraft,spender}'::text[]
  when name in ('claim_hold', 'renew_hold') then '{call,owner,hold_id,holder,ttl}'
  when name = 'finish_hold' then '{call,owner,hold_id,holder,used,allow_overdraft}'
  when name = 'report_hold' then '{call,owner,hold_id,holder,used,final}'
  when name = 'try_admit' then '{call,request,ttl,idempotency_key,holder,description,metadata}'
  when name = 'settle_admission' then '{call,ticket,credits,costs,description,metadata}'
  when name = 'report_usage' then '{call,ticket,credits,costs,description,metadata,final}'
  when name = 'settle_unadmitted'
    then '{call,request,credits,idempotency_key,occurred_at,description,metadata}'
  when name = 'abandon_admission' then '{call,request,holder,idempotency_key}'
  when name = 'renew_admission' then '{call,ticket,ttl}'
  when name = 'renew_lease' then '{call,key,token,ttl}'
  when name = 'release_lease' then '{call,key,token}'
  when name = 'try_spend_rate_limits' then '{call,limits}'
end;

create or replace function weir_private.check_call(item jsonb, caller name) returns void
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
  item := weir_private.valid_item(
    item, v_keys || case when v_keys && '{owner,to_owner}' then '{currency,bucket}'::text[] end);
  if not has_function_privilege(caller, ('weir.' || v_name)::regproc, 'execute') then
    perform weir_private.require_manage(caller, 'call ' || v_name);
  elsif (item ->> 'allow_overdraft')::boolean then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
end
$$;

create function weir_private.run_call(item jsonb, caller name) returns json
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
    return to_json(weir_private.admit(
      nullif(item -> 'request', 'null'), v_ttl, v_key, item ->> 'holder', v_description,
      v_metadata));
  when 'settle_admission' then
    return to_json(weir_private.settle_admission(
      item ->> 'ticket', (item ->> 'credits')::numeric, nullif(item -> 'costs', 'null'),
      v_description, v_metadata));
  when 'report_usage' then
    return to_json(weir.report_usage(
      item ->> 'ticket', (item ->> 'credits')::numeric, nullif(item -> 'costs', 'null'),
      v_description, v_metadata, (item ->> 'final')::boolean));
  when 'report_hold' then
    return (select to_json(r) from weir.report_hold(
      v_owner, v_hold_id, item ->> 'holder', weir_private.whole_number(item, 'used'),
      (item ->> 'final')::boolean) r);
  when 'settle_unadmitted' then
    return to_json(weir.settle_unadmitted(
      nullif(item -> 'request', 'null'), (item ->> 'credits')::numeric, v_key,
      (item ->> 'occurred_at')::timestamptz, v_description, v_metadata));
  when 'abandon_admission' then
    return to_json(weir.abandon_admission(
      nullif(item -> 'request', 'null'), item ->> 'holder', v_key));
  when 'renew_admission' then
    return to_json(weir.extend_admission(item ->> 'ticket', v_ttl));
  when 'renew_hold' then
    return (select to_json(r) from weir.renew_hold(v_owner, v_hold_id, item ->> 'holder', v_ttl) r);
  when 'renew_lease' then
    return to_json(weir_private.renew_lease(
      (item ->> 'key') collate "C", weir_private.whole_number(item, 'token'), v_ttl, caller));
  when 'release_lease' then
    return to_json(weir_private.release_lease(
      (item ->> 'key') collate "C", weir_private.whole_number(item, 'token'), caller));
  when 'try_spend_rate_limits' then
    return to_json(weir.try_spend_rate_limits(nullif(item -> 'limits', 'null')));
  when 'try_transfer_credits' then
    return to_json(weir.try_transfer_credits(
      item ->> 'from_owner', item ->> 'to_owner', v_amount, v_description, v_bucket, v_metadata,
      v_key, v_overdraft, v_spender));
  when 'add_credits' then
    return to_json(weir.add_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key,
      (item ->> 'expires_at')::timestamptz, weir_private.whole_number(item, 'priority')::integer,
      (item ->> 'starts_at')::timestamptz, item ->> 'category'));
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

create function weir_private.run_money_call(item jsonb, caller name) returns json
language plpgsql as $$
declare
  v_currency text := item ->> 'currency';
  v_bucket text collate "C" := weir_private.bucket_or_default(item ->> 'bucket');
  v_name text;
begin
  if item ->> 'hold_id' is not null then
    perform weir.id_in_bucket(
      item ->> 'owner', weir_private.whole_number(item, 'hold_id'), v_bucket);
  end if;
  foreach v_name in array '{amount,balance}'::text[] loop
    continue when item ->> v_name is null;
    item := item || jsonb_build_object(
      v_name, weir.to_minor_units((item ->> v_name)::numeric, v_currency, v_bucket));
  end loop;
  if item ->> 'used' is not null then
    item := item || jsonb_build_object('used', weir_private.usage_in_ledger_units(
      (item ->> 'used')::numeric, weir_private.minor_unit(v_bucket, v_currency)));
  end if;
  return weir.in_currency(weir_private.run_call(item, caller)::jsonb, v_currency, v_bucket);
end
$$;

create or replace function weir_private.run_starts(calls jsonb[]) returns integer[]
language plpgsql immutable as $$
declare
  v_terms jsonb;
  v_last_terms jsonb;
  v_starts integer[] := array[]::integer[];
begin
  for place in 1 .. cardinality(calls) loop
    v_terms := case when calls[place] ->> 'call' = 'try_deduct_credits'
        and not calls[place] ? 'currency'
      then calls[place] - '{amount,description,metadata,idempotency_key,spender}'::text[] end;
    if (v_terms = v_last_terms) is not true then
      v_starts := array_append(v_starts, place);
      v_last_terms := v_terms;
    end if;
  end loop;
  return v_starts;
end
$$;

create function weir_private.run_calls(
  calls jsonb, skip_locked boolean, wait_for jsonb, caller name
) returns json[]
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_calls jsonb[] := array(select jsonb_array_elements(weir_private.valid_batch('calls', calls)));
  v_firsts integer[] := weir_private.run_starts(v_calls);
  v_heads jsonb[] := array[]::jsonb[];  -- the first call of each run, which stands for the others
  v_missing jsonb[];  -- for each run, a lock that it could not have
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
  if skip_locked then
    v_missing := weir_private.lock_what_is_free(v_heads, wait_for);
  elsif cardinality(v_heads) > 1 then
    perform weir_private.lock_for_calls(v_heads);
  end if;

  for run in 1 .. cardinality(v_firsts) loop
    v_run := v_calls[v_firsts[run]:coalesce(v_firsts[run + 1] - 1, cardinality(v_calls))];
    v_run_answers := case when cardinality(v_run) > 2 and v_missing[run] is null
      then weir_private.run_deductions((v_run[1] ->> 'owner') collate "C", v_run) end;
    for i in 1 .. cardinality(v_run) loop
      v_place := v_firsts[run] + i - 1;
      v_answers[v_place] := case
        when v_missing[run] is not null then json_build_object('locked', v_missing[run])
        when v_run[i] ->> 'currency' is not null then weir_private.run_money_call(v_run[i], caller)
        else coalesce(v_run_answers[i], weir_private.run_call(v_run[i], caller))
      end;
    end loop;
  end loop;
  return v_answers;
exception when data_exception or lock_not_available or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('call', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create function weir_caller.run_calls(calls jsonb, skip_locked boolean, wait_for jsonb)
returns json[] language sql
return weir_private.run_calls(calls, skip_locked, wait_for, current_user);

create function weir.run_calls(
  calls jsonb, skip_locked boolean default false, wait_for jsonb default null
) returns setof json language plpgsql as $$
begin
  return query select pg_catalog.unnest(weir_caller.run_calls(calls, skip_locked, wait_for));
end
$$;

comment on function weir.run_calls is
'Makes up to 10,000 calls in order, and returns the answer of each as JSON. A call is an object with
its arguments by name, and as `call` one of add_credits, try_deduct_credits, try_modify_credits,
try_set_credits, try_transfer_credits, try_hold_credits, try_capture_hold, release_hold, claim_hold,
renew_hold, report_hold, finish_hold, try_admit, renew_admission, report_usage, settle_admission,
abandon_admission, settle_unadmitted, renew_lease, release_lease and try_spend_rate_limits. Each
needs the level that it needs alone. With `currency` and `bucket`, a credit call''s amounts are
decimals. An error undoes all. With `skip_locked`, a call whose ticket, owner, rate or lease another
transaction has locked is not made, and answers such as {"locked": ["owner", "org:1"]}.
Pass that array as `wait_for` to wait for that lock alone.';

set local citus.enable_ddl_propagation = on;

create type weir_private.leg as (
  kind text,  -- transfer; deduct, which has no payee; or refund, which has no payer
  payer text collate "C",
  payee text collate "C",
  amount bigint,
  bucket text collate "C",
  spender text[] collate "C"
);

set local citus.enable_ddl_propagation = off;

create function weir_private.new_leg(
  kind text, payer text, payee text, amount bigint, bucket text, spender text[]
) returns weir_private.leg language sql immutable
return row(kind, payer, payee, amount, bucket, spender)::weir_private.leg;

set local citus.enable_ddl_propagation = on;

create type weir_private.facts as (
  state text collate "C",  -- null if the row is gone
  row_version tid,
  is_deleted boolean,
  guard_codes text[],      -- one for each guard; null where it allows
  opens_at timestamptz,
  deadline timestamptz,
  legs weir_private.leg[],
  parent_key text collate "C",
  maxes bigint[],          -- one for each quota whose max is computed
  full_quotas weir_private.full_quota[],
  ttl interval,
  expires_at timestamptz,
  entered_at timestamptz,
  columns jsonb
);

set local citus.enable_ddl_propagation = off;

create function weir_private.parent_sql(lifecycle weir_private.lifecycles, row_sql text default 't')
returns text language sql immutable
return row_sql || '.' || weir_private.name_sql((lifecycle).definition #>> '{parent,column}')
  || '::pg_catalog.text collate pg_catalog."C"';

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

create or replace function weir_private.generate_accessors() returns void
language sql as $$
  select weir_private.write_section(p.oid, section)
  from (values
    ('lock_subject', 'lock_subject'), ('write_subject', 'write_subject'),
    ('write_subject', 'run_hooks'), ('read_facts', 'read_facts'),
    ('try_lock_subject', 'try_lock_subject')
  ) sections (accessor, section)
  join pg_proc p on p.proname = accessor::name and p.pronamespace = 'weir_private'::regnamespace
  where p.prosrc ~ 'Generated from here on'  -- not a namesake that an upgrade has retired
$$;

create or replace function weir_private.trigger_roles() returns setof text
language sql immutable as $$
  select unnest('{fit,record,family,quota_row,quota_insert,quota_update}'::text[])
$$;

create or replace function weir_private.generate_function(name text, parameters text, options text, body text)
returns void language sql as $$
  select weir_private.execute_here(format(
    'create or replace function weir_private.%1$I(%2$s) %3$s language plpgsql as %4$L; '
    'revoke all on function weir_private.%1$I from public', name, parameters, options, body))
$$;

create or replace function weir_private.evaluations(lifecycle weir_private.lifecycles)
returns table (parameter text, value text, code text) language sql stable as $$
  select * from (
    select 'transition', t.transition, concat(
      weir_private.fact_sql('opens_at', t.not_before),
      weir_private.fact_sql('deadline', t.not_after),
      weir_private.fact_sql('guard_codes', 'array[' || array_to_string(t.guards, ', ') || ']'),
      t.legs)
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

create or replace function weir_private.quota_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer
) returns text language sql stable
return format($$
    if coalesce(has_entered, %1$s) = %1$s then
      v_limit := %2$s + num_nonnulls(has_entered);
      if locks and weir_private.lock_quota(%3$s, hash_record_extended(row(%4$s), 0)) then
        declare
          v_hash bigint := hash_record_extended(row(%4$s), 0);
          v_scope text collate "C" := row(%4$s)::text;
          v_stretch text :=
            case when has_entered is null then weir_private.stretch_of(subject) end;
        begin
          v_used := weir_private.recall_use(%3$s, v_hash, v_scope, v_stretch, v_limit, %6$L);
          if v_used is null then
            %5$s
            perform weir_private.note_use(%3$s, v_hash, v_scope, v_stretch, v_limit, v_used);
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

create or replace function weir_private.reader_body(lifecycle weir_private.lifecycles) returns text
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
  facts.state := %7$s;%8$s%10$s%9$s
end$$,
    (select string_agg(format(' or %s = %L', parameter, value), '')
     from weir_private.evaluations(lifecycle)),
    lifecycle.table_sql, weir_private.key_is(lifecycle, 'subject', 'o'),
    E'\n    if ' || weir_private.is_deleted(lifecycle)
      || E' then\n      transition := null;\n      enters := null;\n    end if;',
    weir_private.generated_name(lifecycle, 'evaluate'),
    weir_private.column_list(array(
      select unnest(array[lifecycle.state_column, lifecycle.definition ->> 'soft_delete',
                          lifecycle.definition #>> '{parent,column}'])
      union select unnest((q.quota).scope) from weir_private.quotas_of(lifecycle.lifecycle) q
    ), 'o.'),
    weir_private.state_sql(lifecycle),
    E'\n  facts.is_deleted := ' || weir_private.is_deleted(lifecycle) || ';',
    (select string_agg(weir_private.when_sql('enters', state, code), '' order by state)
     from (
       select (q.quota).state,
              string_agg(weir_private.quota_sql(lifecycle, q.quota, q.place), '' order by q.place)
       from weir_private.quotas_of(lifecycle.lifecycle) q group by 1
     ) entries (state, code)),
    E'\n  facts.parent_key := ' || weir_private.parent_sql(lifecycle) || ';')
$body$;

create or replace function weir_private.first_record(lifecycle text, subject text, state text)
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
  v_record.first_history_id := weir_private.next_id('weir_private.history_ids');
  v_record.head_id := v_record.first_history_id;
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
  record.first_history_id :=
    coalesce(v_stale_first_id, weir_private.next_id('weir_private.history_ids'));
  record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(record);
  if record.expires_at is not null or v_stale_first_id is not null then
    perform weir_private.schedule_expiry(record);
  end if;
  return record;
end
$$;

create function weir_private.stretch_of(subject text) returns text
language sql stable
return case
  when current_setting('pgweir.batch_subject', true) = subject
    then current_setting('pgweir.batch_stretch', true)
end;

create function weir_private.note_use(
  quota_id bigint, scope_hash bigint, scope text default null, stretch text default null,
  max bigint default null, used bigint default null
) returns void language plpgsql as $$
begin
  insert into weir_private.quota_bounds (
    in_transaction, quota_id, scope_hash, scope, at_most, at_least, spell)
  values (
    pg_current_xact_id(), quota_id, scope_hash, scope,
    case when stretch is not null and used < max then used + 1 end,
    case when used >= max then used end, stretch);
end
$$;

create function weir_private.recall_use(
  quota_id bigint, scope_hash bigint, scope text, stretch text, max bigint,
  holds_plain_writes boolean
) returns bigint language plpgsql as $$
declare
  v_bound weir_private.quota_bounds := weir_private.last_bound(quota_id, scope_hash);
begin
  if stretch is null or v_bound.scope is distinct from scope collate "C" then
    return null;
  elsif v_bound.at_most < max and (holds_plain_writes or v_bound.spell = stretch collate "C") then
    perform weir_private.note_use(quota_id, scope_hash, scope, stretch, max, v_bound.at_most);
    return v_bound.at_most;
  end if;
  return case when v_bound.at_least >= max and v_bound.spell = stretch collate "C" then max end;
end
$$;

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

create function weir_private.has_own_hits(rule weir_private.transitions) returns boolean
language sql stable
return strpos(
  current_setting('pgweir.own_hits', true), array[(rule).lifecycle, (rule).transition]::text) > 0;

create function weir_private.note_own_hits(rule weir_private.transitions) returns void
language plpgsql as $$
begin
  perform set_config('pgweir.own_hits', concat(
    current_setting('pgweir.own_hits', true), array[rule.lifecycle, rule.transition]), true)
  where weir_private.has_own_hits(rule) is not true;
end
$$;

create or replace function weir_private.rate_denials(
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
  elsif v_spends and request.require_receipt and weir_private.has_own_hits(rule) is not true then
    -- The windows are not read, since a retried call's own hit may be what has filled them.
    return weir_private.denial(
      'receipt_required', 'spend its hits with weir.spend_transition_hits',
      jsonb_build_object('subject', subject.subject));
  elsif v_spends then
    perform weir_private.note_own_hits(rule);
  end if;

  v_rates := weir_private.rates_of(rule, request.actor, subject.subject);
  v_result := case
    when v_spends then weir_private.spend_all(v_rates)
    else weir_private.peek_rate_limits(v_rates)
  end;
  return case when v_result.ok then '[]'::jsonb
              else jsonb_build_array(weir_private.rate_denial(v_result)) end;
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir_private.payment as (
  legs weir_private.leg[],  -- only those that move something
  last_account weir_private.account,  -- of the last leg's payer
  denials jsonb
);

create type weir_private.paid as (
  charged_owner text,
  charge_entry_id bigint,
  transfers jsonb
);

set local citus.enable_ddl_propagation = off;

create function weir_private.valid_legs(legs weir_private.leg[], subject text)
returns weir_private.leg[] language plpgsql as $$
declare
  v_leg weir_private.leg;
  v_legs weir_private.leg[] := array[]::weir_private.leg[];
begin
  foreach v_leg in array legs loop
    continue when v_leg.amount = 0 or v_leg.payer = v_leg.payee;
    if v_leg.amount is null then
      perform weir_private.reject_null_limit(
        case v_leg.kind when 'deduct' then 'the cost' else 'the amount to transfer' end, subject);
    elsif v_leg.amount < 0 then
      perform weir_private.bad_argument('invalid_amount', format(
        'the amount to pay is negative for subject %s', weir_private.quoted(subject)));
    elsif v_leg.payer is null then
      perform weir_private.reject_null_limit('the owner to charge', subject);
    elsif v_leg.payee is null and v_leg.kind = 'transfer' then
      perform weir_private.reject_null_limit('the owner to pay', subject);
    elsif array_position(v_leg.spender, null) is not null then
      perform weir_private.reject_null_limit('a key of the spender', subject);
    elsif v_leg.spender is not null then
      v_leg.spender := weir_private.valid_spender(v_leg.spender);
    end if;
    v_leg.payer := weir_private.valid_key('owner', v_leg.payer);
    v_leg.payee :=
      case when v_leg.payee is not null then weir_private.valid_key('owner', v_leg.payee) end;
    v_legs := v_legs || v_leg;
  end loop;
  return v_legs;
end
$$;

create function weir_private.lock_parties(legs weir_private.leg[]) returns void
language plpgsql as $$
declare
  v_owner text collate "C";
begin
  for v_owner in
    select party from unnest(legs) l, unnest(array[l.payer, l.payee]) party
    where weir_private.is_key(party) group by 1 order by 1
  loop
    perform weir_private.lock_owner(v_owner, ids => 0);
  end loop;
end
$$;

create function weir_private.after_legs(account weir_private.account, legs weir_private.leg[])
returns weir_private.account language plpgsql as $$
declare
  v_leg weir_private.leg;
  v_change bigint;
begin
  foreach v_leg in array legs loop
    v_change :=
      case account.owner when v_leg.payer then -v_leg.amount when v_leg.payee then v_leg.amount end;
    continue when v_change is null or v_leg.bucket <> account.bucket;
    account.balance := weir_private.checked_sum(account.balance, v_change);
    account.available := weir_private.checked_sum(account.available, v_change);
    if v_change < 0 then
      account.spent := weir_private.add_spending(account.spent, v_leg.spender, v_leg.amount);
    end if;
  end loop;
  return account;
end
$$;

create function weir_private.judge_legs(
  legs weir_private.leg[], locks boolean, allow_overdraft boolean default null,
  out denials jsonb, out last_account weir_private.account
) language plpgsql as $$
declare
  v_leg weir_private.leg;
begin
  denials := '[]';
  if locks and (cardinality(legs) > 1 or legs[1].payee is not null) then
    perform weir_private.lock_parties(legs);
  end if;
  for i in 1 .. cardinality(legs) loop
    v_leg := legs[i];
    continue when v_leg.kind = 'refund';
    last_account := case when locks then weir_private.open_account(v_leg.payer, v_leg.bucket)
      else weir_private.view_account(v_leg.payer, v_leg.bucket, weir_private.now_for(v_leg.payer))
    end;
    if i > 1 then
      last_account := weir_private.after_legs(last_account, legs[:i - 1]);
    end if;
    denials := denials || coalesce(case v_leg.kind
      when 'deduct' then weir_private.denials_of(
        last_account, 'deduct', -v_leg.amount, allow_overdraft, v_leg.spender)
      else weir_private.transfer_denials(last_account, v_leg.amount, allow_overdraft, null)
    end, '[]');
  end loop;
end
$$;

create function weir_private.make_transfers(
  legs weir_private.leg[], description text, metadata jsonb, allow_overdraft boolean default null
) returns jsonb language plpgsql as $$
declare
  v_leg weir_private.leg;
  v_made jsonb;
begin
  foreach v_leg in array legs loop
    continue when v_leg.kind <> 'transfer';
    v_made := coalesce(v_made, '[]') || jsonb_build_object(
      'from', v_leg.payer, 'to', v_leg.payee, 'amount', v_leg.amount, 'bucket', v_leg.bucket,
      'entry_id', (weir_private.transfer(
        v_leg.payer, v_leg.payee, v_leg.amount, description, v_leg.bucket, metadata, null,
        allow_overdraft, null, raising => true)).entry_id);
  end loop;
  return v_made;
end
$$;

create function weir_private.pay(rule weir_private.transitions, payment weir_private.payment)
returns weir_private.paid language plpgsql as $$
declare
  v_description text := format('%s %s', rule.transition, rule.lifecycle);
  v_metadata jsonb :=
    jsonb_build_object('lifecycle', rule.lifecycle, 'transition', rule.transition);
  v_last weir_private.leg := payment.legs[cardinality(payment.legs)];
  v_paid weir_private.paid;
begin
  if payment.legs[1].kind = 'transfer' then
    v_paid.transfers := weir_private.make_transfers(payment.legs, v_description, v_metadata);
  end if;
  if v_last.kind = 'deduct' then
    if v_paid.transfers is not null then
      payment.last_account := weir_private.open_account(v_last.payer, v_last.bucket);
    end if;
    v_paid.charged_owner := v_last.payer;
    v_paid.charge_entry_id := (weir_private.post_entry(
      payment.last_account, 'deduct', -v_last.amount, v_description, v_metadata, v_last.spender
    )).next_id - 1;
  end if;
  return v_paid;
end
$$;

create function weir_private.refund_leg(move weir_private.history) returns weir_private.leg
language plpgsql stable as $$
declare
  v_entry weir_private.credit_entries;
  v_leg weir_private.leg;
begin
  v_entry := weir_private.find_entry(move.charged_owner, move.charge_entry_id);
  v_leg.kind := 'refund';
  v_leg.payee := move.charged_owner;
  v_leg.bucket := v_entry.bucket;
  v_leg.amount := weir_private.lasting_part(v_entry);
  return v_leg;
end
$$;

create function weir_private.legs_to_undo(moves weir_private.history[]) returns weir_private.leg[]
language plpgsql stable as $$
declare
  v_move weir_private.history;
  v_leg weir_private.leg;
  v_legs weir_private.leg[] := array[]::weir_private.leg[];
begin
  foreach v_move in array moves loop
    if v_move.charged_owner is not null then
      v_legs := v_legs || weir_private.refund_leg(v_move);
    end if;
    for v_leg.kind, v_leg.payer, v_leg.payee, v_leg.amount, v_leg.bucket in
      select 'transfer', t.value ->> 'to', t.value ->> 'from', (t.value -> 'amount')::bigint,
             t.value ->> 'bucket'
      from weir_private.items(v_move.transfers) t order by t.index desc
    loop
      v_legs := v_legs || v_leg;
    end loop;
  end loop;
  return v_legs;
end
$$;

create function weir_private.refund_charge(move weir_private.history) returns void
language plpgsql as $$
declare
  v_entry weir_private.credit_entries :=
    weir_private.find_entry(move.charged_owner, move.charge_entry_id);
begin
  if weir_private.reversed(v_entry, 'refund') < -v_entry.amount then
    perform weir.refund_credits(
      v_entry.owner, v_entry.entry_id, description => 'rollback of ' || v_entry.description,
      metadata => v_entry.metadata);
  end if;
end
$$;

create function weir_private.repay(moves weir_private.history[]) returns jsonb
language plpgsql as $$
declare
  v_move weir_private.history;
  v_transfers jsonb := '[]'::jsonb;
begin
  foreach v_move in array moves loop
    perform weir_private.refund_charge(v_move) where v_move.charged_owner is not null;
    continue when v_move.transfers is null;
    v_transfers := v_transfers || weir_private.make_transfers(
      weir_private.legs_to_undo(array[v_move]),
      format('rollback of %s %s', v_move.transition, v_move.lifecycle),
      jsonb_build_object('lifecycle', v_move.lifecycle, 'transition', v_move.transition),
      allow_overdraft => false);
  end loop;
  return nullif(v_transfers, '[]');
end
$$;

create function weir_private.lock_parent(lifecycle text, key text, locks boolean) returns text
language plpgsql as $$
declare
  v_parent weir_private.subject := weir_private.lock_subject(lifecycle, key, locks);
begin
  if v_parent.revision is null then
    perform weir_private.attached_lifecycle(lifecycle), weir_private.reject_old_snapshot();
  end if;
  if (weir_private.read_facts(lifecycle, v_parent.subject)).is_deleted then
    return null;
  elsif locks and v_parent.state is not null then
    perform weir_private.claim_record(v_parent, null, null) where not exists (
      select from weir_private.records r
      where r.lifecycle = v_parent.lifecycle and r.subject = v_parent.subject);
    update weir_private.records r set children_in = pg_current_xact_id()
    where r.lifecycle = v_parent.lifecycle and r.subject = v_parent.subject
      and r.children_in is distinct from pg_current_xact_id();
  end if;
  return v_parent.state;
end
$$;

create function weir_private.require_states(lifecycle text, states text[]) returns void
language sql as $$
  select weir_private.declared_state(lifecycle, state, null) from unnest(states) state
$$;

create function weir_private.parent_denials(lifecycle text, key text, states text[], locks boolean)
returns jsonb language plpgsql as $$
declare
  v_state text collate "C" :=
    case when key is not null then weir_private.lock_parent(lifecycle, key, locks) end;
begin
  if states is null or v_state = any (states) then
    return '[]'::jsonb;
  end if;
  perform weir_private.require_states(lifecycle, states);
  return weir_private.denial(
    'wrong_parent_state',
    case when v_state is null then format('it has no %s', lifecycle) else format(
      'its %s is %s, and must be %s', lifecycle, weir_private.quoted(v_state),
      (select string_agg(weir_private.quoted(state), ' or ') from unnest(states) state)) end,
    jsonb_build_object('parent', lifecycle, 'state', v_state, 'required', states));
end
$$;

create function weir_private.own_parent_denials(
  subject weir_private.subject, parent text, states text[], changes jsonb
) returns jsonb language sql
return weir_private.parent_denials(
  parent collate "C",
  (weir_private.read_facts((subject).lifecycle, (subject).subject, restored => changes)).parent_key,
  states, (subject).is_locked);

create function weir_private.on_child_write(
  lifecycle text, parent text, old_key text, new_key text, joins boolean, states text[]
) returns void language plpgsql as $$
declare
  v_denials jsonb;
begin
  if old_key <> new_key or new_key is null and old_key is not null then
    perform weir_private.lock_subjects(parent, array_remove(array[old_key, new_key], null));
    perform weir_private.lock_parent(parent, old_key, locks => true);
  end if;
  if new_key is not null then
    v_denials := weir_private.parent_denials(
      parent, new_key, case when joins then states end, locks => true);
  end if;
  if v_denials <> '[]' and not exists (select from weir_private.open_import(lifecycle)) then
    perform weir_private.refuse('WR107', v_denials -> 0 || jsonb_build_object(
      'lifecycle', lifecycle,
      'message', format('cannot add this %s: %s', lifecycle, v_denials -> 0 ->> 'message')));
  end if;
end
$$;

create function weir_private.children_outside(
  subject weir_private.subject, children text, states text[]
) returns jsonb language plpgsql as $$
declare
  v_child weir_private.lifecycles := weir_private.attached_lifecycle(children);
begin
  if v_child.definition #>> '{parent,lifecycle}' is distinct from subject.lifecycle then
    perform weir_private.bad_argument('not_a_child', format(
      'lifecycle %s does not name %s as its parent', weir_private.quoted(children),
      weir_private.quoted(subject.lifecycle)));
  end if;
  -- Looking any subject up has its generated code check that it still fits its table.
  if (weir_private.lock_subject(children, '0', locks => false)).revision > v_child.revision then
    perform weir_private.reject_old_snapshot();
  end if;
  return weir_private.ask(v_child, format(
    'select pg_catalog.jsonb_object_agg(state, count) from ('
    'select %s as state, pg_catalog.count(*) from %s t where %s%s group by 1) counted '
    'where state <> all (%L::pg_catalog.text[])',
    weir_private.state_sql(v_child), v_child.table_sql, v_child.parent_test,
    ' and not ' || weir_private.is_deleted(v_child), states), array[subject.subject]);
end
$$;

create function weir_private.children_denials(subject weir_private.subject, required jsonb)
returns jsonb language plpgsql as $$
declare
  v_children text collate "C";
  v_states text[];
  v_found jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  for v_children, v_states in
    select m.key, weir_private.texts(m.value) from weir_private.members(required) m
  loop
    v_found := weir_private.children_outside(subject, v_children, v_states);
    continue when v_found is null;
    perform weir_private.require_states(v_children, v_states);
    v_denials := v_denials || weir_private.denial(
      'children_not_ready',
      format('every %s must be %s, but %s', v_children,
             (select string_agg(weir_private.quoted(state), ' or ') from unnest(v_states) state),
             (select string_agg(format('%s: %s', weir_private.quoted(m.key), m.value), ', ')
              from weir_private.members(v_found) m)),
      jsonb_build_object('children', v_children, 'required', v_states, 'found', v_found));
  end loop;
  return v_denials;
end
$$;

create function weir_private.reentry_denials(subject weir_private.subject, state text)
returns jsonb language plpgsql as $$
declare
  v_required jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  for v_required in
    select t.requires_children from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle and t.to_state = state and t.from_states <> array[state]
      and not (weir_private.find_state(t.lifecycle, state)).insertable
    order by t.transition
  loop
    v_denials := weir_private.children_denials($1, v_required);
    exit when v_denials = '[]';
  end loop;
  return v_denials;
end
$$;

create function weir_private.record_move(
  record weir_private.records, context weir.transition_context, kind text, row_version tid,
  ttl interval default null, paid weir_private.paid default null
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
    prior_expires_at, prior_warned_until, prior_counter, prior_expiry_is_set, transfers)
  values (
    record.lifecycle, record.subject, record.version + 1, kind, context.transition, record.state,
    context.to_state, context.actor, context.reason, context.payload, context.system, context.at,
    paid.charged_owner, paid.charge_entry_id, record.head_id, record.entered_at, record.expires_at,
    record.warned_until, v_tally, record.expiry_is_set, paid.transfers)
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

create function weir_private.with_changed_row(
  facts weir_private.facts, subject weir_private.subject, context weir.transition_context,
  changes jsonb
) returns weir_private.facts language plpgsql as $$
declare
  v_changed weir_private.facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, context.transition, context, restored => changes);
begin
  if v_changed.is_deleted then  -- No rule is asked about a deleted row.
    return facts;
  elsif array(select l from unnest(facts.legs) l where l.kind = 'transfer')
     <> array(select l from unnest(v_changed.legs) l where l.kind = 'transfer') then
    perform weir_private.bad_argument(
      'invalid_changes', 'changes would alter a transfer; set those columns first');
  end if;
  facts.guard_codes := v_changed.guard_codes;
  return facts;
end
$$;

create function weir_private.judge_transition(
  subject weir_private.subject, request weir_private.request, rule weir_private.transitions,
  record weir_private.records, facts weir_private.facts, parent_denials jsonb, at timestamptz
) returns weir_private.payment language plpgsql as $$
declare
  v_denials jsonb := weir_private.rule_denials(request, rule, record, facts, at);
  v_judged record;
  v_payment weir_private.payment;
begin
  if rule.parent is not null or rule.requires_children is not null then
    v_denials := v_denials || coalesce(parent_denials, '[]')
      || weir_private.children_denials(subject, rule.requires_children);
  end if;
  if num_nonnulls(variadic facts.guard_codes) > 0 then
    v_denials := v_denials || weir_private.guard_denials(rule, facts.guard_codes);
  end if;
  if facts.full_quotas is not null then
    v_denials := v_denials || weir_private.quota_denials(
      subject.lifecycle, subject.subject, rule.to_state, facts.full_quotas, request.caller);
  end if;
  if facts.legs is not null then
    v_payment.legs := weir_private.valid_legs(facts.legs, subject.subject);
    v_judged := weir_private.judge_legs(v_payment.legs, subject.is_locked);
    v_payment.last_account := v_judged.last_account;
    v_denials := v_denials || v_judged.denials;
  end if;
  if rule.rate_limits is not null and not request.system then
    v_denials := v_denials
      || weir_private.rate_denials(subject, request, rule, record.version, at, v_denials = '[]');
  end if;
  v_payment.denials := v_denials;
  return v_payment;
end
$$;

create or replace function weir_private.decide_transition(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_decision weir_private.decision;
  v_rule weir_private.transitions;
  v_record weir_private.records;
  v_context weir.transition_context;
  v_facts weir_private.facts;
  v_denials jsonb;
  v_parent_denials jsonb;
  v_payment weir_private.payment;
  v_paid weir_private.paid;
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

  if v_rule.parent is not null then
    v_parent_denials := weir_private.own_parent_denials(
      subject, v_rule.parent, v_rule.requires_parent, request.changes);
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
    if request.changes is not null then
      v_facts := weir_private.with_changed_row(v_facts, subject, v_context, request.changes);
    end if;
    v_payment := weir_private.judge_transition(
      subject, request, v_rule, v_record, v_facts, v_parent_denials, v_context.at);
    if v_payment.denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_payment.denials,
        waiting_helps => weir_private.rule_denials(
          request, v_rule, v_record, v_facts, weir_private.lifted_at(v_payment.denials)) = '[]');
    elsif v_rule.has_hooks and request.writes and not request.raising then
      return weir_private.new_decision(weir_private.new_answer(null, true, weir_private.new_receipt(
        subject.lifecycle, subject.subject, request.transition, request.actor, v_record.version)));
    elsif request.writes and cardinality(v_payment.legs) > 0 then
      v_paid := weir_private.pay(v_rule, v_payment);
    end if;
  end if;
  if not request.writes then
    return weir_private.allow_move(subject, v_rule.to_state, v_record.version);
  end if;

  v_result := weir_private.record_move(
    v_record, v_context,
    case when request.system and weir_private.is_expiring(subject) then 'expiry'
         else 'transition' end,
    v_facts.row_version, v_rule.ttl, v_paid);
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

create or replace function weir_private.undo_denials(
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
  elsif rule.rollback_within is null and num_nonnulls(move.charged_owner, move.transfers) > 0
    and not weir_private.can_manage(request.caller) then
    if request.writes then
      perform weir_private.require_manage(request.caller, 'roll back a payment');
    end if;
    v_denials := v_denials || weir_private.denial(
      'access_denied', format('undoing %s gives credit back, which needs the manage level', v_name),
      v_figures);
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

create function weir_private.plan_undo(
  subject weir_private.subject, request weir_private.request, record weir_private.records,
  moves weir_private.history[], columns jsonb, at timestamptz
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
    if v_rule.parent is not null then
      v_plan.denials := v_plan.denials || weir_private.own_parent_denials(
        subject, v_rule.parent, v_rule.requires_parent, v_plan.columns);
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

create function weir_private.start_rollback(
  subject weir_private.subject, request weir_private.request, plan weir_private.undo_plan,
  moves weir_private.history[], facts weir_private.facts, at timestamptz
) returns weir_private.decision language plpgsql as $$
declare
  v_record weir_private.records := plan.record;
  v_transfers jsonb := weir_private.repay(moves);
  v_history_id bigint;
  v_result weir.transition_result;
  v_effects weir_private.effects;
begin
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
    created_at, transfers, payload)
  values (
    subject.lifecycle, subject.subject, 'rollback', moves[1].transition, subject.state,
    v_record.state, v_record.version, request.actor, request.reason, request.system, at,
    v_transfers, jsonb_build_object(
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

create or replace function weir_private.decide_rollback(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
  v_plan := weir_private.plan_undo(subject, request, v_record, v_moves, v_facts.columns, v_now);
  if v_plan.hooks is not null and request.writes and not request.raising then
    return weir_private.new_decision(weir_private.new_answer(null, needs_savepoint => true));
  end if;

  v_denials := weir_private.restored_row_denials(subject, request, v_plan, v_facts);
  if v_denials <> weir_private.deleted_subject() then
    v_denials := weir_private.standing_denials(
      request, v_record, (weir_private.find_state(subject.lifecycle, subject.state)).sealed_after,
      case when v_plan.ignores_freeze then '{freeze}' else '{}' end::text[], v_now
    ) || v_plan.denials || v_denials;
    if (v_plan.record).state <> subject.state then
      v_denials := v_denials || weir_private.reentry_denials(subject, (v_plan.record).state);
    end if;
    v_denials := v_denials || (weir_private.judge_legs(
      weir_private.legs_to_undo(v_moves), subject.is_locked, allow_overdraft => false)).denials;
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

create function weir_private.apply_decision(decision weir_private.decision)
returns weir_caller.answer language sql
return weir_private.finish(weir_private.write_subject(decision));

create or replace function weir_caller.apply_transition(
  lifecycle text, subject text, transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, expected_version bigint, idempotency_key text, receipt text,
  require_receipt boolean, raising boolean
) returns weir_caller.answer language sql
return weir_private.apply_decision(weir_private.decide_transition(
  weir_private.lock_subject(lifecycle, subject, locks => true),
  weir_private.new_request(
    caller => current_user, writes => true, raising => raising, transition => transition,
    actor => actor, reason => reason, payload => payload, changes => changes,
    system => system is true, expected_version => expected_version,
    idempotency_key => idempotency_key, receipt => nullif(receipt, 'required'),
    require_receipt => require_receipt or receipt is not null)));

create or replace function weir.override_state(
  lifecycle text, subject text, state text, actor text default null, reason text default null
) returns setof weir.transition_result language plpgsql rows 1 as $$
begin
  return next (weir_private.apply_decision(weir_private.decide_override(
    weir_private.lock_subject(lifecycle, subject, locks => true),
    weir_private.new_request(
      caller => current_user, writes => true, raising => true, actor => actor, reason => reason),
    state))).result;
end
$$;

create function weir_private.lock_parents(subjects weir_private.subject[], parent text)
returns void language plpgsql as $$
begin
  perform weir_private.lock_subjects(parent, array(
    select (weir_private.read_facts(s.lifecycle, s.subject)).parent_key from unnest(subjects) s));
end
$$;

create function weir_private.lock_payers(
  subjects weir_private.subject[], request weir_private.request, rule weir_private.transitions
) returns void language plpgsql as $$
begin
  perform weir_private.lock_parties(array(
    select leg from unnest(subjects) s, weir_private.read_facts(
      s.lifecycle, s.subject, rule.transition, weir_private.new_context(
        lifecycle => s.lifecycle, transition => rule.transition, from_state => s.state,
        to_state => rule.to_state, actor => request.actor, reason => request.reason,
        payload => request.payload, system => request.system, at => weir_private.now())) facts,
      unnest(facts.legs) leg));
end
$$;

create function weir_private.lock_rates(
  subjects weir_private.subject[], request weir_private.request, rule weir_private.transitions
) returns void language plpgsql as $$
begin
  perform weir_private.lock_windows(weir_private.merged_rate_limits(array(
    select unnest(weir_private.rates_of(rule, request.actor, s.subject)) from unnest(subjects) s
  )), skip_locked => false);
  perform weir_private.note_own_hits(rule);
end
$$;

create or replace function weir_private.has_user_triggers(lifecycle weir_private.lifecycles) returns boolean
language sql stable as $$
  select exists (
    select from pg_class c
    where c.oid = any (to_regclass(lifecycle.table_sql)
        || array(select relid from pg_partition_tree(to_regclass(lifecycle.table_sql))))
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

create or replace function weir_private.open_batch(
  lifecycle text, given text[], subjects weir_private.subject[], request weir_private.request
) returns weir_private.batch
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_rule weir_private.transitions := weir_private.find_transition(
    v_lifecycle.lifecycle, weir_private.valid_name('transition', request.transition) collate "C");
  v_batch weir_private.batch;
begin
  perform weir_private.check_audit(request.actor, request.reason);
  perform weir_private.require_manage(request.caller, 'make a system call') where request.system;

  v_batch.spellings := (
    select jsonb_object_agg(g.subject, seen.subject)
    from (select unnest(given) collate "C" except select s.subject from unnest(subjects) s)
           g (subject),
         weir_private.lock_subject(lifecycle, g.subject, locks => false) seen
    where seen.subject <> g.subject);
  v_batch.runs_user_code := v_rule.has_hooks or weir_private.has_user_triggers(v_lifecycle);
  subjects := array(select s from unnest(subjects) s where s.state = any (v_rule.from_states));
  perform weir_private.lock_parents(subjects, v_rule.parent) where v_rule.parent is not null;
  perform weir_private.lock_scopes(v_lifecycle, v_rule.to_state, array(
    select s.subject from unnest(subjects) s where s.state <> v_rule.to_state));
  if v_rule.legs is not null then
    perform weir_private.lock_payers(subjects, request, v_rule);
  end if;
  if v_rule.rate_limits is not null and not request.system then
    perform weir_private.lock_rates(subjects, request, v_rule);
  end if;

  v_batch.lifecycle := v_lifecycle.lifecycle;
  v_batch.request := request;
  return v_batch;
end
$$;

create or replace function weir_private.move_each(batch weir_private.batch, subjects text[])
returns weir.subject_result[] language plpgsql as $$
declare
  v_subject pg_catalog.text;
  v_place integer := 0;
  v_result weir.subject_result;
  v_results weir.subject_result[] := array[]::weir.subject_result[];
  v_detail pg_catalog.text;
begin
  perform pg_catalog.set_config('pgweir.batch_stretch', '0', true);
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
      perform pg_catalog.set_config('pgweir.batch_stretch', v_place::pg_catalog.text, true);
    end if;
  end loop;
  return v_results;
exception when sqlstate 'WR101' or sqlstate 'WR103' or sqlstate 'WR104' or sqlstate 'WR105'
  or sqlstate 'WR107' or invalid_parameter_value then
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

create or replace function weir_private.close_batch(
  results weir.subject_result[], lifecycle text, transition text, raising boolean
) returns weir.subject_result[]
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
  perform weir_private.forget_bounds();
  return results;
end
$$;

create or replace function weir_private.valid_page(lifecycle text, subjects text[]) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.attached_lifecycle(lifecycle);
  return weir_private.valid_subjects(subjects);
end
$$;

create or replace function weir_caller.rollback_transition(
  lifecycle text, subject text, actor text, reason text, to_history_id bigint, system boolean,
  expected_version bigint, idempotency_key text, raising boolean
) returns weir_caller.answer language sql
return weir_private.apply_decision(weir_private.decide_rollback(
  weir_private.lock_subject(lifecycle, subject, locks => true),
  weir_private.new_request(
    caller => current_user, writes => true, raising => raising, is_rollback => true,
    actor => actor, reason => reason, to_history_id => to_history_id, system => system is true,
    expected_version => expected_version, idempotency_key => idempotency_key)));

comment on function weir.rollback_transition is
'Undoes the last transition that still stands, or all after a history row, or raises WR003. It
restores the entry time, tallies, stamps, snapshots and expiry, refunds charges, reverses
transfers, and runs compensations. Giving credit back needs the manage level, unless the transition
has `rollback_within`.';

create or replace function weir_private.set_freeze(
  subject weir_private.subject, until timestamptz, actor text, reason text
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
  v_record.frozen_reason := case when until is not null then reason end;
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

create function weir.unfreeze_subject(
  lifecycle text, subject text, actor text default null, reason text default null
) returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(lifecycle, subject, locks => true), null, actor, reason);

comment on function weir.unfreeze_subject is
'Lifts a freeze. Returns whether the subject was frozen.';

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

create or replace function weir_private.settle_schedule(run weir_private.schedule_run) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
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
  elsif run.denials @? '$[*] ? (@.code == "unknown_subject" && !exists(@.guard))' then
    perform weir_private.put_off_schedule(v_schedule, format(
      'row-level security hides rows from role %I, which sweeps', weir_private.session_role()));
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

set local citus.enable_ddl_propagation = on;

create or replace view weir.lifecycle_history with (security_barrier) as
select
  h.history_id, h.lifecycle, h.subject, h.kind, h.transition, h.from_state, h.to_state, h.actor,
  h.reason, h.payload, h.system, h.version, h.created_at, h.charged_owner, h.charge_entry_id,
  h.transfers
from weir_private.history as h
where (select v.is_installer from weir_private.viewer as v) or h.history_id >= (
  select r.first_history_id from weir_private.visible_records as r
  where r.lifecycle = h.lifecycle and r.subject = h.subject
);

set local citus.enable_ddl_propagation = off;

create or replace function weir_private.history_of(
  subject weir_private.subject, before bigint, max_rows integer
) returns setof weir.lifecycle_history
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
  perform weir_private.require_subject(subject);
  return query
  select
    h.history_id, h.lifecycle, h.subject, h.kind, h.transition, h.from_state, h.to_state, h.actor,
    h.reason, h.payload, h.system, h.version, h.created_at, h.charged_owner, h.charge_entry_id,
    h.transfers
  from weir_private.history h
  where h.lifecycle = ($1).lifecycle and h.subject = ($1).subject
    and h.history_id < coalesce(before, 9223372036854775807)
    and h.history_id >= (select r.first_history_id from weir_private.records r
                         where r.lifecycle = ($1).lifecycle and r.subject = ($1).subject)
  order by h.history_id desc
  limit weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.subjects as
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

set local citus.enable_ddl_propagation = off;

create function weir_private.family_trigger_body(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$begin%s
  perform weir_private.on_child_write(
    %L, %L collate "C", %s, %s, joins => %4$s is distinct from %5$s%s, states => %L);
  return null;
end$$,
  weir_private.row_fit_sql(lifecycle), (lifecycle).lifecycle,
  (lifecycle).definition #>> '{parent,lifecycle}', weir_private.parent_sql(lifecycle, 'old'),
  weir_private.parent_sql(lifecycle, 'new'),
  ' or ' || weir_private.is_deleted(lifecycle, 'old') || ' and not '
    || weir_private.is_deleted(lifecycle, 'new'),
  weir_private.texts((lifecycle).definition #> '{parent,insert_while}'));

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
    (lifecycle.definition ? 'parent', 'family', 'after insert or update or delete', 'for each row'),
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

create or replace function weir_private.generate_trigger_functions(lifecycle weir_private.lifecycles)
returns void language plpgsql as $$
declare
  v_roles text[] := array(select distinct runs from weir_private.trigger_kinds(lifecycle));
begin
  perform weir_private.drop_functions(
    lifecycle, keeping => v_roles || '{read,evaluate,definition}'::text[]);
  perform weir_private.generate_function(
    weir_private.generated_name(lifecycle, role), '',
    'returns trigger security definer' || case
      when role = 'fit' then ''
      when role like 'quota%' then ' set search_path = pg_catalog, pg_temp'
      else ' set search_path = pg_catalog, pg_temp set enable_seqscan = off'
        ' set plan_cache_mode = force_generic_plan set enable_bitmapscan = off set jit = off'
    end,
    case role
      when 'record' then weir_private.record_trigger_body(lifecycle)
      when 'family' then weir_private.family_trigger_body(lifecycle)
      when 'fit' then format(E'begin%s\n  return null;\nend', weir_private.fit_sql(lifecycle))
      else weir_private.quota_trigger_body(lifecycle, role)
    end)
  from unnest(v_roles) role;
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
  ('lifecycle', 'parent', 'parent', false),

  ('parent', 'lifecycle', 'name', true),
  ('parent', 'column', 'column', true),
  ('parent', 'insert_while', 'list of name', false),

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

  ('quota', 'max', 'max', true),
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
  ('transition', 'transfers', 'list of transfer', false),
  ('transition', 'requires_parent', 'list of name', false),
  ('transition', 'requires_children', 'map of list of name', false),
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
  ('cost', 'spender', 'spender', false),

  ('transfer', 'from', 'owner', true),
  ('transfer', 'to', 'owner', true),
  ('transfer', 'amount', 'amount', true),
  ('transfer', 'bucket', 'name', false),

  ('plan value', 'plan', 'name', true),
  ('plan value', 'owner', 'owner', true),
  ('plan value', 'default', 'count', false),

  ('plan', 'name', 'name', true),
  ('plan', 'allowances', 'map of allowance', false),
  ('plan', 'budgets', 'list of budget', false),
  ('plan', 'rates', 'map of plan rate', false),
  ('plan', 'slots', 'map of slot', false),
  ('plan', 'values', 'map of count', false),

  -- A term is checked by plan_problems.
  ('allowance', 'amount', 'term', true),
  ('allowance', 'every', 'term', false),
  ('allowance', 'rollover_max', 'term', false),
  ('allowance', 'overage_max', 'term', false),
  ('allowance', 'anchor', 'term', false),
  ('allowance', 'time_zone', 'term', false),
  ('allowance', 'currency', 'name', false),

  ('budget', 'max', 'term', true),
  ('budget', 'every', 'term', false),
  ('budget', 'bucket', 'name', false),
  ('budget', 'each', 'key', false),
  ('budget', 'anchor', 'term', false),
  ('budget', 'time_zone', 'term', false),
  ('budget', 'currency', 'name', false),

  ('plan rate', 'max_hits', 'count', true),
  ('plan rate', 'per', 'duration', true),
  ('plan rate', 'each', 'key', false),

  ('slot', 'max', 'count', true),
  ('slot', 'each', 'key', false);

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
  elsif kind = 'max' then
    return query select * from weir_private.shape_problems(
      draft, path, value, case when value -> 'plan' is null then 'amount' else 'plan value' end);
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
    when kind = 'term' then null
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
  select 'parent.column', format('must be an integer, uuid or text column, not %s', c.type)
  from weir_private.find_column(draft.relation, draft.definition #>> '{parent,column}') c
  where weir_private.key_kind(c.type, c.category) is null
  union all
  select 'parent.insert_while', 'must name a state'
  where draft.definition #> '{parent,insert_while}' = '[]'
  union all
  select * from weir_private.succession_problems(draft)
$$;

create or replace function weir_private.follow_renames(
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
       weir_private.next_id('weir_private.history_ids') before_id;
end
$$;

create or replace function weir_private.follow_columns(lifecycle weir_private.lifecycles) returns void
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
  select ($1).lifecycle, 'column', name,
         (select weir_private.next_id('weir_private.history_ids')), new_name
  from renamed;
  select weir_private.bind_columns(lifecycle);
$$;

create or replace function weir_private.transition_problems(definition jsonb)
returns setof weir_private.problem language sql stable as $$
  select format('transitions.%s.%s', t.key, p.key), p.message
  from weir_private.members(definition -> 'transitions') t
  cross join lateral (
    select 'from', 'must name a state' where t.value -> 'from' = '[]'
    union all
    select 'from', format('state %s is terminal', weir_private.quoted(state))
    from unnest(weir_private.from_states(definition, t.value)) state
    where definition -> 'states' -> state -> 'terminal' = 'true'
    union all
    select 'transfers', 'must have at most 16 legs' where t.value -> 'transfers' -> 16 is not null
    union all
    select 'requires_parent', 'needs the lifecycle to have a parent'
    where t.value ? 'requires_parent' and not definition ? 'parent'
    union all
    select 'requires_parent', 'must name a state' where t.value -> 'requires_parent' = '[]'
    union all
    select 'requires_children.' || c.key, 'must name a state'
    from weir_private.members(t.value -> 'requires_children') c where c.value = '[]'
    union all
    select format('rate_limits[%s]', max(r.index)), 'has the scope and window of an earlier limit'
    from weir_private.items(t.value -> 'rate_limits') r
    where weir_private.time_problem(r.value ->> 'per', 'duration') is null
    group by r.value -> 'scope', (r.value ->> 'per')::interval having count(*) > 1
  ) p (key, message)
$$;

create function weir_private.family_problems(definition jsonb) returns setof weir_private.problem
language sql stable as $$
  with named (path, lifecycle, states, is_child) as (
    select 'parent', definition #>> '{parent,lifecycle}',
           definition #> '{parent,insert_while}', false
    where definition ? 'parent'
    union all
    select format('transitions.%s.requires_parent', t.key), definition #>> '{parent,lifecycle}',
           t.value -> 'requires_parent', false
    from weir_private.members(definition -> 'transitions') t where t.value ? 'requires_parent'
    union all
    select format('transitions.%s.requires_children.%s', t.key, c.key), c.key, c.value, true
    from weir_private.members(definition -> 'transitions') t,
         weir_private.members(t.value -> 'requires_children') c
  )
  select n.path, format('lifecycle %s %s', weir_private.quoted(n.lifecycle), fault)
  from named n, lateral (
    select case when n.lifecycle = $1 ->> 'name' then $1 else (
      select l.definition from weir_private.lifecycles l
      where l.lifecycle = n.lifecycle and l.attached) end
  ) other (document), lateral (
    select 'is not in force' where other.document is null
    union all
    select 'does not name this one as its parent'
    where n.is_child and coalesce(other.document #>> '{parent,lifecycle}', '') <> $1 ->> 'name'
      and other.document is not null
    union all
    select 'has no state ' || weir_private.quoted(state)
    from unnest(weir_private.texts(n.states)) state where not other.document -> 'states' ? state
  ) faults (fault)
$$;

create function weir_private.legs_sql(draft weir_private.draft, transition jsonb) returns text
language sql stable as $legs$
  select string_agg(format($$
    facts.legs[%1$s].kind := %3$L;
    facts.legs[%1$s].amount := %2$s;
    if facts.legs[%1$s].amount <> 0 then
      facts.legs[%1$s] := weir_private.new_leg(
        kind => %3$L, payer => %4$s, payee => %5$s, amount => facts.legs[%1$s].amount,
        bucket => %6$L, spender => %7$s);
    end if;$$,
    place, weir_private.source_sql(draft, leg -> 'amount', 'int8'),
    case when leg ? 'to' then 'transfer' else 'deduct' end,
    weir_private.prefixed_sql(draft, coalesce(leg -> 'from', leg -> 'owner')),
    coalesce(weir_private.prefixed_sql(draft, leg -> 'to'), 'null'),
    coalesce(leg ->> 'bucket', 'default'),
    coalesce('array[' || (
      select string_agg(weir_private.prefixed_sql(draft, k.value), ', ' order by k.index)
      from weir_private.items(leg -> 'spender') k) || ']', 'null')), '' order by place)
  from jsonb_array_elements(
    coalesce(transition -> 'transfers', '[]') || coalesce(transition -> 'costs', '[]')
  ) with ordinality legs (leg, place)
$legs$;

create function weir_private.key_cast(kind text, type_sql text, collation_sql text) returns text
language sql stable
return case kind
  when 'integer' then '::pg_catalog.int8' else concat('::', type_sql, ' collate ' || collation_sql)
end;

create function weir_private.max_sql(draft weir_private.draft, source jsonb) returns text
language sql stable
return case
  when source ? 'plan' then format(
    'coalesce(weir.plan_value(%s, %L), %s)', weir_private.prefixed_sql(draft, source -> 'owner'),
    source ->> 'plan', coalesce((source -> 'default')::bigint, 0))
  else weir_private.source_sql(draft, source, 'int8')
end;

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
  v_new.key_cast := weir_private.key_cast(v_new.key_kind, v_key.type_sql, v_key.collation_sql);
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
  v_new.parent_test := (
    select format('t.%s %s ($1[1])%s', weir_private.name_sql(name), equals, weir_private.key_cast(
      weir_private.key_kind(type, category), type_sql, collation_sql))
    from weir_private.find_column(draft.relation, v_document #>> '{parent,column}'));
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
    v_quota.max_sql :=
      case when v_quota.max is null then weir_private.max_sql(draft, v_given -> 'max') end;
    v_quota.holds_plain_writes := v_given ->> 'checked' is distinct from 'on_entry';
    v_quotas := v_quotas || v_quota;
  end loop;
  return (select array_agg(v_quotas[place] order by v_quotas[place].quota_id, place)
          from generate_subscripts(v_quotas, 1) place);
end
$$;

create or replace function weir_private.insertable_states(definition jsonb) returns text[]
language sql immutable as $$
  with recursive reached (state) as (
    select definition ->> 'initial'
    union
    select t.value ->> 'to' from reached, weir_private.members(definition -> 'transitions') t
    where reached.state = any (weir_private.from_states(definition, t.value))
      and not t.value ?| '{costs,requires_parent,requires_children}'
      and coalesce(t.value -> 'guards', '[]') || coalesce(t.value -> 'transfers', '[]') = '[]'
      and t.value ->> 'run_by' is distinct from 'system'
      and t.value -> 'guarded_by_client' is distinct from 'true'
  )
  select case
    when definition ? 'insert_states' then weir_private.texts(definition -> 'insert_states')
    else array(select state from reached)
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
  v_rule.parent := draft.definition #>> '{parent,lifecycle}';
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
      'max_occurrences', 'guards', 'costs', 'transfers', 'rate_limits', 'requires_parent',
      'requires_children'];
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
    v_rule.legs := weir_private.legs_sql(draft, v_given);
    v_rule.requires_parent := weir_private.texts(v_given -> 'requires_parent');
    v_rule.requires_children := v_given -> 'requires_children';
    v_rule.handler := weir_private.function_sql(draft, v_given ->> 'handler', true);
    v_rule.compensation := weir_private.function_sql(draft, v_given ->> 'compensation', true);
    v_rule.snapshots := weir_private.texts(v_given -> 'snapshots');
    v_rule.rollback_within := (v_given ->> 'rollback_within')::interval;
    v_rule.enqueues := weir_private.texts(v_given -> 'enqueues');
    return next v_rule;
  end loop;
end
$$;

create or replace function weir_private.validate(definition jsonb, path text[])
returns setof weir.definition_finding
language plpgsql security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(definition, path);
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  return query select 'error', p.* from weir_private.problems_of(v_draft) p;
  if not found then
    return query
    select 'error', p.* from weir_private.dropped_states(weir_private.compile_lifecycle(v_draft)) p
    union all
    select 'warning', p.* from weir_private.warnings_of(v_draft) p
    union all
    select 'warning', p.* from weir_private.family_problems(v_draft.definition) p;
  end if;
end
$$;

comment on function weir.validate_lifecycle is
'The errors that weir.define_lifecycle would raise, or if there are none, warnings: unreachable
states, undeclared values in the table, missing quota indexes, rate keys that may not fit,
functions that bind the row type, and a parent or children that are not as it says.';

create or replace function weir_private.store_rules(draft weir_private.draft, new weir_private.lifecycles)
returns weir_private.lifecycles language plpgsql as $$
begin
  perform weir_private.clear_rules(new.lifecycle);
  delete from weir_private.lifecycles l where l.lifecycle = new.lifecycle;
  new.number := coalesce(new.number, weir_private.free_number());
  insert into weir_private.lifecycles (
    lifecycle, number, revision, definition, attached, first_attached_at, defined_at, search_path,
    table_schema, table_name, table_sql, key_column, key_kind, key_cast, key_equals, state_column,
    state_type, initial, deletion_test, entered_at, logs_direct_writes, enqueues_on_failure,
    parent_test)
  overriding system value values (
    new.lifecycle, new.number, new.revision, new.definition, new.attached, new.first_attached_at,
    new.defined_at, new.search_path, new.table_schema, new.table_name, new.table_sql,
    new.key_column, new.key_kind, new.key_cast, new.key_equals, new.state_column, new.state_type,
    new.initial, new.deletion_test, new.entered_at, new.logs_direct_writes,
    new.enqueues_on_failure, new.parent_test);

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
    cooldown, max_occurrences, guards, rate_limits, legs, parent, requires_parent, handler,
    compensation, snapshots, rollback_within, enqueues, guard_names, has_stay_rules, has_quotas,
    stamps, ttl, computes_ttl, requires_children)
  select
    lifecycle, transition, revision, has_checks, has_effects, has_hooks, from_states, to_state,
    run_by, ignores, requires_actor, requires_reason, irreversible, not_before, not_after,
    cooldown, max_occurrences, guards, rate_limits, legs, parent, requires_parent, handler,
    compensation, snapshots, rollback_within, enqueues, guard_names, has_stay_rules, has_quotas,
    stamps, ttl, computes_ttl, requires_children
  from weir_private.compile_transitions(draft, new.revision);
  perform weir_private.ensure_receipt_secret(), weir_private.restart_sweep(new.lifecycle);
  return new;
end
$$;

create or replace function weir_private.keep_definition(lifecycle weir_private.lifecycles) returns void
language sql as $$
  select weir_private.execute_here(format(
    'create or replace function weir_private.%1$I() returns jsonb language sql return %2$L::jsonb; '
    'revoke all on function weir_private.%1$I() from public',
    weir_private.generated_name(lifecycle, 'definition'),
    jsonb_build_object(
      'lifecycle', lifecycle.lifecycle, 'definition', lifecycle.definition,
      'number', lifecycle.number, 'revision', lifecycle.revision,
      'search_path', lifecycle.search_path, 'table_sql', lifecycle.table_sql)))
$$;

create function weir_private.kept_definition(lifecycle weir_private.lifecycles) returns jsonb
language plpgsql stable as $$
declare
  v_keeper regproc :=
    to_regproc('weir_private.' || weir_private.generated_name(lifecycle, 'definition'));
  v_kept jsonb;
begin
  if v_keeper is not null then
    execute format('select %s()', v_keeper) into v_kept;
  end if;
  return v_kept;
end
$$;

create function weir_private.is_subscriber() returns boolean
language sql stable as $$
  select exists (
    select from pg_subscription_rel r join pg_class c on c.oid = r.srrelid
    where c.relnamespace = 'weir_private'::regnamespace)
$$;

create function weir_private.stale_lifecycles() returns setof weir_private.lifecycles
language sql stable as $$
  select * from weir_private.lifecycles l
  where l.attached and (weir_private.kept_definition(l) -> 'revision')::integer <> l.revision
$$;

create or replace function weir_private.lost_lifecycles() returns setof weir_private.lifecycles
language plpgsql stable as $$
declare
  v_lost weir_private.lifecycles;
  v_number integer;
  v_name text;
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
    return next jsonb_populate_record(v_lost, coalesce(weir_private.kept_definition(v_lost), '{}'));
  end loop;
end
$$;

create function weir_private.restorable_lifecycles() returns setof weir_private.lifecycles
language sql stable as $$
  select * from (
    select * from weir_private.lost_lifecycles() where definition is not null
    union all select * from weir_private.stale_lifecycles()
  ) l
  where not weir_private.is_subscriber()
$$;

create or replace function weir_private.restore_lifecycles() returns setof text
language plpgsql set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lost weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.lock_configuration()
  where exists (select from weir_private.restorable_lifecycles());
  for v_lost in select * from weir_private.restorable_lifecycles() loop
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

create or replace function weir_private.recompile_lifecycles() returns void
language plpgsql set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.generate_accessors();
  for v_lifecycle in select * from weir_private.lifecycles where attached order by number loop
    -- Without its functions, as in an upgrade from format 1, the table may only have a new name.
    if weir_private.bound_table(v_lifecycle) is null and to_regproc(
      'weir_private.' || weir_private.generated_name(v_lifecycle, 'record')) is not null
    then
      perform weir.detach_lifecycle(v_lifecycle.lifecycle);
      raise warning 'the table of lifecycle % is gone, so it is now detached',
        weir_private.quoted(v_lifecycle.lifecycle);
      continue;
    end if;
    -- The reader and the evaluator return a type of ours, which the upgrade may have replaced.
    perform weir_private.drop_functions(
      v_lifecycle, keeping => array(select weir_private.trigger_roles()) || 'definition'::text);
    v_problems := weir_private.recompile(v_lifecycle);
    perform weir_private.fail('WR102', 'invalid_definition', format(
      'pgweir was not upgraded, since lifecycle %s no longer fits (%s); detach it, define it '
      'again as its table now is, and then upgrade',
      weir_private.quoted(v_lifecycle.lifecycle), v_problems))
    where v_problems is not null;
  end loop;
end
$$;

create function weir_private.planned_amount(item jsonb, bucket text, key text) returns bigint
language plpgsql as $$
declare
  v_money weir_private.credit_currencies;
begin
  perform weir_private.lock_currency(bucket);
  v_money := weir_private.find_currency(bucket);
  if v_money.currency is not null and not item ? 'currency' then
    perform weir_private.bad_argument('currency_mismatch', format(
      'bucket %s holds money, so add currency = %s, and give amounts as decimals',
      weir_private.quoted(bucket), weir_private.quoted(v_money.currency)));
  end if;
  return weir_private.valid_limit(key, weir_private.ledger_amount(
    key, coalesce(item ->> key, '0'),
    case when item ? 'currency' then weir_private.minor_unit(bucket, item ->> 'currency') end));
end
$$;

create function weir_private.planned_term(item jsonb, bucket text, key text) returns jsonb
language sql as $$
  select case key
    when 'every' then to_jsonb(weir_private.duration_text(
      weir_private.valid_every(weir.parse_duration(coalesce(item ->> key, '1 month')))))
    when 'time_zone' then to_jsonb(weir_private.valid_zone(coalesce(item ->> key, 'UTC')))
    when 'anchor' then to_jsonb(weir_private.utc_text(weir_private.instant_in(item, key)))
    else to_jsonb(weir_private.planned_amount(item, bucket, key))
  end
$$;

create function weir_private.term_problem(item jsonb, bucket text, key text) returns text
language plpgsql as $$
begin
  perform weir_private.planned_term(item, bucket, key);
  return null;
exception when data_exception then
  return sqlerrm;
end
$$;

create function weir_private.planned_items(definition jsonb)
returns table (path text, bucket text, item jsonb, keys text[]) language sql immutable as $$
  select 'allowances.' || m.key, m.key, m.value,
         '{amount,rollover_max,overage_max,every,time_zone,anchor}'::text[]
  from weir_private.members(definition -> 'allowances') m
  union all
  select format('budgets[%s]', i.index), coalesce(i.value ->> 'bucket', 'default'), i.value,
         '{max,every,time_zone,anchor}'::text[]
  from weir_private.items(definition -> 'budgets') i
$$;

create function weir_private.budget_clashes(definition jsonb) returns setof weir_private.problem
language sql as $$
  with budgets as materialized (
    select row_number() over () as place, path, bucket, coalesce(item ->> 'each', '') as prefix,
           (weir_private.planned_term(item, bucket, 'every') #>> '{}')::interval as every
    from weir_private.planned_items(definition)
    where path like 'budgets%' and weir_private.term_problem(item, bucket, 'every') is null
  )
  select b.path, 'has the bucket, period and spenders of ' || min(a.path)
  from budgets a join budgets b
    on a.place < b.place and (a.bucket, a.every) = (b.bucket, b.every)
      and weir_private.months_in(a.every) = weir_private.months_in(b.every)
      and (a.prefix = '') = (b.prefix = '')
      and (starts_with(a.prefix, b.prefix) or starts_with(b.prefix, a.prefix))
  group by b.path
$$;

create function weir_private.plan_problems(definition jsonb) returns setof weir_private.problem
language plpgsql as $$
declare
  v_draft weir_private.draft;
begin
  v_draft.definition := definition;
  return query
  select * from (
    select * from weir_private.shape_problems(v_draft, null, definition, 'plan')
    union all
    select i.path || '.' || key, weir_private.term_problem(i.item, i.bucket, key)
    from weir_private.planned_items(definition) i, unnest(i.keys) key where i.item ? key
    union all
    select part || '.' || m.key, 'a name here takes only ASCII letters, digits, "_", "." and "-"'
    from unnest('{rates,slots}'::text[]) part, weir_private.members(definition -> part) m
    where m.key collate "C" ~ '[^A-Za-z0-9_.-]'
    union all
    select format('slots.%s.max', m.key), 'must be from 1 to 10000'
    from weir_private.members(definition -> 'slots') m
    where m.value @? '$.max ? (@ == 0 || @ > 10000)'
    union all
    select * from weir_private.budget_clashes(definition)
  ) p
  where p.message is not null
  order by p.path collate "C";
end
$$;

create function weir_private.terms_in(definition jsonb) returns jsonb
language sql as $$
  select jsonb_build_object(
    'allowances', coalesce(jsonb_object_agg(bucket, terms) filter (where not is_budget), '{}'),
    'budgets', coalesce(jsonb_agg(jsonb_build_object(
      'bucket', bucket, 'prefix', coalesce(item ->> 'each', ''),
      'anchor', weir_private.utc_text(weir_private.calendar_anchor(terms ->> 'time_zone'))
    ) || terms order by path) filter (where is_budget), '[]'))
  from weir_private.planned_items(definition), lateral (
    select path like 'budgets%',
           jsonb_strip_nulls(jsonb_object_agg(key, weir_private.planned_term(item, bucket, key)))
    from unnest(keys) key
  ) stored (is_budget, terms)
$$;

create function weir_private.store_limits(plan text, definition jsonb) returns void
language plpgsql as $$
declare
  v_limit record;
begin
  delete from weir_private.plan_limits l where l.plan = store_limits.plan;
  for v_limit in
    select kind, m.key, m.value, weir.parse_duration(m.value ->> 'per') as per
    from unnest('{rates,slots,values}'::text[]) kind, weir_private.members(definition -> kind) m
  loop
    insert into weir_private.plan_limits (plan, kind, name, max, per, prefix)
    values (
      plan, v_limit.kind, v_limit.key,
      coalesce(v_limit.value -> 'max_hits', v_limit.value -> 'max', v_limit.value)::bigint,
      v_limit.per, v_limit.value ->> 'each');
  end loop;
end
$$;

set local citus.enable_ddl_propagation = on;

create type weir.plan_result as (
  plan text,
  revision integer,
  changed boolean
);

comment on type weir.plan_result is '`changed` is false if the plan was defined like this already.';

set local citus.enable_ddl_propagation = off;

create function weir_private.store_plan(old weir_private.plans, definition jsonb, on_change text)
returns integer language plpgsql as $$
declare
  v_new weir_private.plans := old;
begin
  v_new.revision := coalesce(old.revision, 0) + 1;
  v_new.terms := weir_private.terms_in(definition);
  v_new.rate_names := array(
    select unnest(old.rate_names) union select jsonb_object_keys(definition -> 'rates'));
  if v_new.terms is distinct from old.terms then
    v_new.terms_since := v_new.revision;
    v_new.terms_at := weir_private.now();
    v_new.on_change := on_change;
  end if;
  insert into weir_private.plans (
    plan, revision, definition, terms, terms_since, terms_at, on_change, rate_names)
  values (
    definition ->> 'name', v_new.revision, definition, v_new.terms, v_new.terms_since,
    v_new.terms_at, v_new.on_change, v_new.rate_names)
  on conflict on constraint plans_pkey do update
    set revision = excluded.revision, definition = excluded.definition, terms = excluded.terms,
        terms_since = excluded.terms_since, terms_at = excluded.terms_at,
        on_change = excluded.on_change, rate_names = excluded.rate_names;
  perform weir_private.store_limits(definition ->> 'name' collate "C", definition);
  return v_new.revision;
end
$$;

create function weir.define_plan(document jsonb, on_change text default 'next_period')
returns setof weir.plan_result
language plpgsql rows 1 set search_path = pg_catalog, pg_temp as $$
declare
  v_old weir_private.plans;
  v_result weir.plan_result;
begin
  perform weir_private.reject_null('document') where document is null;
  document := jsonb_strip_nulls(weir_private.valid_document('document', document, 65536));
  on_change := coalesce(on_change, 'next_period');
  if on_change not in ('keep_usage', 'next_period') then
    perform weir_private.bad_argument('invalid_on_change', format(
      'on_change must be next_period or keep_usage, not %s', weir_private.quoted(on_change)));
  end if;
  perform weir_private.require_no_problems(
    array(select p from weir_private.plan_problems(document) p));

  perform weir_private.lock_configuration();
  v_result.plan := document ->> 'name';
  select * into v_old from weir_private.plans p where p.plan = v_result.plan collate "C";
  v_result.changed := v_old.definition is distinct from document;
  v_result.revision := case when v_result.changed
    then weir_private.store_plan(v_old, document, on_change) else v_old.revision end;
  return next v_result;
end
$$;

comment on function weir.define_plan is
'Defines a plan, or defines it again; a bad document raises WR102 with every problem. Its rates,
slots and values apply at once. The sweep carries its allowances and budgets to the subscribers:
from each one''s next period, or with `on_change` keep_usage, for the current one too.';

create function weir.drop_plan(plan text) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_plan text collate "C" := weir_private.valid_name('plan', plan);
  v_existed boolean;
begin
  perform weir_private.require_read_committed('dropping a plan'), weir_private.lock_configuration();
  delete from weir_private.plans p where p.plan = v_plan;  -- waits for those who are subscribing
  v_existed := found;
  if exists (select 1 from weir.subscriptions s where v_plan in (s.plan, s.next_plan)) then
    perform weir_private.bad_argument(
      'plan_in_use', format('plan %s still has subscribers', weir_private.quoted(plan)));
  end if;
  delete from weir_private.plan_limits l where l.plan = v_plan;
  return v_existed;
end
$$;

comment on function weir.drop_plan is
'Removes a plan that nobody is on or waiting for, and says whether it was there.';

create function weir_private.read_plans()
returns table (plan text, revision integer, definition jsonb)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select p.plan, p.revision, p.definition from weir_private.plans p
$$;

set local citus.enable_ddl_propagation = on;

create view weir.plans as
select plan collate "C" as plan, revision, definition from weir_private.read_plans();

comment on view weir.plans is 'What weir.define_plan has stored.';

set local citus.enable_ddl_propagation = off;

create function weir_private.reject_old_call(at timestamptz) returns timestamptz
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail('40001', 'upgraded', 'pgweir was upgraded during this call; retry it');
  return at;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir_private.retired_schemas as
select oid, nspname, xmin as made_by from pg_namespace
where nspname ~ '^weir_retired(_[0-9]+(_caller|_private)?)?$';

set local citus.enable_ddl_propagation = off;

create function weir_private.turn_away_waiting_calls() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_waiters integer[] := array(
    select pid from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid)));
begin
  if v_waiters = '{}' or pg_get_function_sqlbody('weir_private.now'::regproc) is null then
    return;
  end if;
  execute format($clock$
    create or replace function weir_private.now() returns timestamptz language sql volatile
    return case
      when statement_timestamp() <= %1$L and clock_timestamp() > %1$L
        and (pg_trigger_depth() = 0 or pg_backend_pid() = any (%2$L::integer[]))
        then weir_private.reject_old_call(clock_timestamp())
      else clock_timestamp()
    end$clock$,
    weir_private.utc_text(clock_timestamp()),
    array(select l.pid from pg_locks l join pg_class c on c.oid = l.relation
          where not l.granted and c.relnamespace = 'weir_private'::regnamespace));
end
$$;

create function weir_private.restore_clock() returns void
language plpgsql as $$
begin
  if pg_get_function_sqlbody('weir_private.now'::regproc) ~ 'reject_old_call' then
    create or replace function weir_private.now() returns timestamptz
    language sql volatile return clock_timestamp();
  end if;
end
$$;

create function weir_private.require_unused_old_code() returns void
language sql as $$
  with recursive retired (classid, objid) as (
    select d.classid, d.objid from pg_depend d join weir_private.retired_schemas s
      on d.refclassid = 'pg_namespace'::regclass and d.refobjid = s.oid
    union
    select d.classid, d.objid
    from retired r join pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
    where d.deptype in ('a', 'i')
  )
  select weir_private.fail('2BP01', 'upgrade_blocked',
    'pgweir was not upgraded, since these objects use parts of it that must be made anew; '
    'drop them, upgrade, and create them again:' || string_agg(distinct format(
      E'\n  %s uses %s',
      regexp_replace(pg_describe_object(d.classid, d.objid, d.objsubid), '^rule _RETURN on ', ''),
      regexp_replace(pg_describe_object(d.refclassid, d.refobjid, 0), 'weir_retired\w*\.', '', 'g')
    ), ''))
  from retired r join pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
  where (d.classid, d.objid) not in (select * from retired)
  having count(*) > 0
$$;

create function weir_private.disabling_sql(old pg_proc) returns text
language plpgsql stable as $$
declare
  v_is_expanded boolean := old.provolatile = 'i' and not old.proretset
    and (select typtype <> 'p' from pg_type where oid = old.prorettype);
begin
  return format(
    'create or replace function %s.%I(%s) returns %s ', old.pronamespace::regnamespace, old.proname,
    pg_get_function_arguments(old.oid), pg_get_function_result(old.oid)
  ) || case
    when v_is_expanded then format(
      'language sql immutable '
      'return case when weir_private.reject_old_call(null) is null then null::%s end',
      old.prorettype::regtype)
    else 'language plpgsql security definer set search_path = pg_catalog, pg_temp '
         'as ''begin perform weir_private.reject_old_call(null); end'''
  end;
end
$$;

create function weir_private.argument_counts(function pg_proc) returns int4range
language plpgsql immutable as $$
begin
  return int4range(function.pronargs - function.pronargdefaults, function.pronargs, '[]');
end
$$;

create function weir_private.disable_retired_code() returns void
language plpgsql as $$
declare
  v_old pg_proc;
begin
  foreach v_old in array array(
    select p from pg_proc p join weir_private.retired_schemas s on s.oid = p.pronamespace
    where p.prokind = 'f'
  ) loop
    perform weir_private.execute_here(weir_private.disabling_sql(v_old));
    continue when exists (
      select from pg_proc p
      where p.proname = v_old.proname and p.pronamespace = 'weir_private'::regnamespace
        and weir_private.argument_counts(p) && weir_private.argument_counts(v_old));
    execute format('comment on function %1$s is ''Retired.''; '
                   'alter function %1$s set schema weir_private', v_old.oid::regprocedure);
  end loop;
end
$$;

create function weir_private.has_calls_from_before(upgrade xid) returns boolean
language sql as $$
  select pg_stat_clear_snapshot();
  select exists (
    select from pg_stat_activity
    where datname = current_database() and usesysid is not null and pid <> pg_backend_pid()
      and age(backend_xmin) >= age(upgrade))
$$;

create function weir_private.drop_leftovers(at_once boolean default false) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp set client_min_messages = warning
set lock_timeout = '100ms' as $$
declare
  v_upgrades xid[] := array(
    select made_by from weir_private.retired_schemas
    union all
    select xmin from pg_proc
    where oid = 'weir_private.now'::regproc and pg_get_function_sqlbody(oid) ~ 'reject_old_call');
  v_statement text;
begin
  if v_upgrades = '{}' then
    return true;
  elsif not at_once and (
    exists (select from unnest(v_upgrades) u where weir_private.has_calls_from_before(u))
    or not pg_try_advisory_xact_lock(x'706777656972'::bigint)  -- the lock of the migrations
  ) then
    return false;
  end if;

  perform set_config('citus.multi_shard_modify_mode', 'sequential', true);
  perform weir_private.restore_clock();
  foreach v_statement in array array(
    select 'drop function if exists ' || oid::regprocedure from pg_proc
    where pronamespace = 'weir_private'::regnamespace
      and obj_description(oid, 'pg_proc') = 'Retired.'
    union all
    select format('drop schema if exists %I cascade', nspname) from weir_private.retired_schemas
    union all
    select 'drop table if exists ' || oid::regclass from pg_class
    where relnamespace = 'weir_private'::regnamespace
      and obj_description(oid, 'pg_class') = 'Retired.'
  ) loop
    execute v_statement;
  end loop;
  return true;
exception when lock_not_available then
  if at_once then
    raise;
  end if;
  return false;
end
$$;

create function weir_private.retire_old_code() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.restore_clock();
  perform weir_private.require_unused_old_code();
  if not weir_private.drop_leftovers() then
    perform weir_private.disable_retired_code();
    perform weir_private.turn_away_waiting_calls();
  end if;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir.operator_actions as
select topic, target, number, acted_at, actor, outcome from weir_private.operator_actions;

comment on view weir.operator_actions is 'What weir.record_action has stored.';

set local citus.enable_ddl_propagation = off;

create function weir.record_action(topic text, target text, number bigint, actor text, outcome text)
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  insert into weir_private.operator_actions (acted_at, number, topic, target, actor, outcome)
  values (
    weir_private.now(), weir_private.valid_number('number', number, 1),
    weir_private.valid_name('topic', topic), weir_private.valid_key('target', target),
    weir_private.valid_key('actor', actor), coalesce(outcome, ''))
  on conflict do nothing;
  if not found then
    perform weir_private.bad_argument('already_acted', format(
      'someone has acted on %s %s meanwhile', topic, weir_private.quoted(target)));
  end if;
end
$$;

comment on function weir.record_action is
'Logs what a person did, in the transaction that does it. `number` is one more than the target''s
last, as it was when the person was asked. If that is taken, as by a second press or by a colleague,
it raises `already_acted`, which undoes the transaction.';

set local citus.enable_ddl_propagation = on;

create type weir.activity_total as (
  period timestamptz,
  measure text,
  name text,
  total numeric
);

comment on type weir.activity_total is
'Ten minutes from `period`. For the measure `spent`, `name` is a bucket and `total` is in the
ledger''s units, less refunds. For `jobs`, `name` is the status that so many ended with.';

set local citus.enable_ddl_propagation = off;

create function weir_private.activity_period(at timestamptz) returns timestamptz
language sql immutable
return date_bin(interval '10 minutes', at, timestamptz 'epoch');

create function weir_private.spent_between(since timestamptz, until timestamptz)
returns table (period timestamptz, bucket text, total numeric) language plpgsql stable as $$
begin
  return query
  select weir_private.activity_period(e.created_at), e.bucket collate "default", -sum(e.amount)
  from weir_private.credit_entries e
  where e.created_at >= since and e.created_at < until
    and (weir_private.is_spending(e.kind, e.amount) or e.kind = 'refund')
  group by 1, e.bucket;
end
$$;

create function weir_private.activity_between(since timestamptz, until timestamptz)
returns setof weir.activity_total language plpgsql stable as $$
begin
  return query
  select s.period, 'spent', s.bucket, s.total from weir_private.spent_between(since, until) s
  union all
  select weir_private.activity_period(j.finished_at), 'jobs',
         weir_private.job_status(j.phase, j.cancel_requested), count(*)
  from weir_private.jobs j
  where (j.phase in ('completed', 'skipped') or j.phase = 'buried')
    and j.finished_at >= since and j.finished_at < until
  group by 1, 3;
end
$$;

create function weir_private.totalled_until(at timestamptz) returns timestamptz
language sql stable as $$
  select greatest(
    max(a.period) + interval '10 minutes', weir_private.activity_period(at - interval '360 hours'))
  from weir_private.activity a where a.period < at
$$;

create function weir_private.total_activity() returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_since timestamptz := weir_private.totalled_until(v_now);
  v_until timestamptz :=
    weir_private.activity_period(least(v_since + '1 hour', v_now - interval '5 minutes'));
begin
  if v_since < v_until and pg_try_advisory_xact_lock(hashtext('weir_private.activity')) then
    insert into weir_private.activity (period, totals)
    select p, coalesce(jsonb_agg(to_jsonb(t) - 'period') filter (where t.name is not null), '[]')
    from generate_series(v_since, v_until - interval '10 minutes', '10 minutes') p
    left join weir_private.activity_between(v_since, v_until) t on t.period = p
    group by p order by p
    on conflict do nothing;
    delete from weir_private.activity a where a.period < v_now - interval '360 hours';
  end if;
end
$$;

create function weir.recent_activity() returns setof weir.activity_total
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_since timestamptz := weir_private.totalled_until(v_now);
begin
  return query
  select a.period, t.measure, t.name, t.total
  from weir_private.activity a,
       jsonb_to_recordset(a.totals) t (measure text, name text, total numeric)
  where a.period < v_since
  union all
  select * from weir_private.activity_between(v_since, v_now + interval '1 microsecond');
end
$$;

comment on function weir.recent_activity is
'What all owners spent and how jobs ended, over the last 15 days. It is for charts, not for books:
it misses a transaction that stayed open for five minutes, and a job that was removed at once.';

create or replace function weir_private.tidy_up() returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.drop_leftovers();
  return weir_private.sweep_credits(v_now)
    or weir_private.sweep_jobs(v_now) > 0
    or weir_private.sweep_limits(v_now)
    or weir_private.sweep_costs(v_now)
    or weir_private.sweep_tickets(v_now) > 0
    or weir_private.sweep_imports() > 0
    or weir_private.sweep_triggers()
    or weir_private.sweep_credits(v_now, for_plans => true)
    or weir_private.sweep_adoption(v_now);
end
$$;

create or replace function weir.sweep_step() returns boolean
language sql
return case
  when weir_private.settle_schedule(
    weir_private.attempt_schedule(weir_private.claim_schedule(current_user))
  ) then true
  else (select weir_private.tidy_up() from weir_private.total_activity())
end;

comment on function weir.sweep_step is
'Runs one due schedule, or else one batch of upkeep: expired grants, reported usage, lapsed claims
and limits, old finished jobs, and last, changed plans and rows to adopt. Returns false if nothing
was due. Give each step a transaction of its own. Any number of sweepers can run at once.';

create or replace procedure weir.sweep()
language plpgsql as $$
begin
  loop
    commit;
    set transaction isolation level read committed;  -- Above it, busy owners would fail the call.
    exit when not weir.sweep_step();
  end loop;
end
$$;

create function weir_private.kept_metadata(metadata jsonb, keep text[]) returns jsonb
language sql immutable as $$
  select jsonb_object_agg(key, metadata -> key) from unnest(keep) key
  where metadata -> key is not null
$$;

create function weir_private.has_notes(description text, metadata jsonb, keep text[])
returns boolean language sql immutable
return description is not null
  or metadata is distinct from weir_private.kept_metadata(metadata, keep);

create function weir_private.redact_entries(
  owner text, keep text[], entry_ids bigint[] default null
) returns bigint language plpgsql as $$
declare
  v_count bigint;
begin
  insert into weir_private.redacting (in_transaction) values (pg_current_xact_id())
  on conflict do nothing;
  update weir_private.credit_entries e
  set description = null, metadata = weir_private.kept_metadata(e.metadata, keep)
  where e.owner = redact_entries.owner and weir_private.has_notes(e.description, e.metadata, keep)
    and (entry_ids is null or e.entry_id = any (entry_ids));
  get diagnostics v_count = row_count;
  delete from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
  return v_count;
end
$$;

create function weir_private.redact_ledger(of_owner text, keep text[]) returns bigint
language plpgsql as $$
declare
  v_count bigint;
  v_other record;
begin
  perform weir_private.lock_owner(of_owner, ids => 0);
  with holds as (
    update weir_private.credit_holds
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  ), reports as (
    update weir_private.usage_reports
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  ), unpaid as (
    update weir_private.unpaid_usage
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  ), scheduled as (
    update weir_private.scheduled_credits
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  )
  select count(*) into v_count
  from (table holds union all table reports union all table unpaid union all table scheduled) t;

  for v_other in
    select e.other_owner as owner, array_agg(e.refers_to) as entry_ids
    from weir_private.credit_entries e
    where e.owner = of_owner and e.kind = 'transfer' group by e.other_owner
  loop
    v_count := v_count
      + weir_private.redact_entries(v_other.owner collate "C", keep, v_other.entry_ids);
  end loop;
  return v_count + weir_private.redact_entries(of_owner, keep);
end
$$;

create function weir.redact_credits(owner text, keep text[] default null) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  perform weir_private.begin_redaction();
  return weir_private.end_redaction(weir_private.redact_ledger(v_owner, keep), owner => v_owner);
end
$$;

comment on function weir.redact_credits is
'Blanks the descriptions and metadata of an owner''s entries, holds, and reported or unpaid usage,
in every bucket and on both sides of transfers. The metadata keys in `keep` stay. Returns how many
rows it changed.';

create function weir_private.hidden_rate_keys(caller name) returns text[]
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  if to_regclass('weir_private.lifecycles') is null then  -- a Citus worker, asked for one key
    return '{}'::text[];
  end if;
  return array(
    select regexp_replace(prefix, E'[%_\\\\]', E'\\\\\\&', 'g') || '%'
    from weir_private.lifecycles l,
         left(weir_private.rate_key(l.lifecycle, '', '', '', ''), -4) prefix
    where not weir_private.can_manage(caller) and not exists (
      select from pg_class c
      where c.oid = to_regclass(l.table_sql) and not c.relrowsecurity
        and has_schema_privilege(caller, c.relnamespace, 'usage')
        and has_table_privilege(caller, c.oid, 'select')));
end
$$;

set local citus.enable_ddl_propagation = on;

create or replace view weir.rate_limits with (security_barrier) as
select
  b.key, b.per, sum(slice.hits)::bigint as hits, max(slice.ends_at) as reset_at, b.max_hits,
  weir_private.full_until(b.hits, b.ends, b.max_hits, (select weir_private.now())) as retry_at
from weir_private.rate_buckets as b, unnest(b.hits, b.ends) as slice (hits, ends_at)
where slice.ends_at > (select weir_private.now())
  and b.key not like all((select weir_private.hidden_rate_keys(current_user))::text[])
group by b.key, b.per, b.max_hits, b.hits, b.ends;

comment on view weir.rate_limits is
'The windows that have hits now. `max_hits` is that of the last hit, and `retry_at` is set while one
more would not fit. Below the manage level, the windows of a lifecycle''s transitions show
only to roles that may see every row of its table.';

create view weir.limits as
select
  kind, key, per, used, max, coalesce(used >= max, false) as is_refusing,
  case when used >= max then frees_at else ends_at end as until
from (
  select
    'rate' as kind, key, per, hits as used, max_hits as max, retry_at as frees_at,
    reset_at as ends_at
  from weir.rate_limits
  union all
  select
    'lease' as kind, key, null as per, count(*) as used,
    (array_agg(slots order by acquired_at desc))[1] as max, min(expires_at) as frees_at,
    max(expires_at) as ends_at
  from weir.leases
  group by key
  union all
  select
    'breaker' as kind, key, null as per, failures as used, max_failures as max,
    decays_at as frees_at, decays_at as ends_at
  from weir.breakers
) as limits;

comment on view weir.limits is
'Each rate''s window, lease and breaker that is in use. `max` is what its last caller gave, if any.
`until` is when one that is refusing has room again, and when any other will be unused.';

set local citus.enable_ddl_propagation = off;

create function weir_private.planned_keys(of_owner text) returns setof text
language plpgsql stable as $$
declare
  v_key text collate "C";
  v_start text collate "C";
  v_end text collate "C";
begin
  for v_key in
    select weir_private.planned_key(l.name, of_owner, '{}') from weir_private.limits_of(of_owner) l
  loop
    v_start := regexp_replace(v_key, '[}][^}]*$', ',');
    v_end := left(v_start, -1) || '-';  -- the character after the comma
    return query
    select v_key collate "default"
    union select b.key collate "default" from weir_private.rate_buckets b
    where b.key >= v_start and b.key < v_end
    union select h.key collate "default" from weir_private.lease_holders h
    where h.key >= v_start and h.key < v_end;
  end loop;
end
$$;

create function weir_private.is_sought(stored text, part text, among text[], after_key text)
returns boolean language sql immutable
return stored > coalesce(after_key, '') collate "C" and (part is null or strpos(stored, part) > 0)
  and (among is null or stored = any(among));

create function weir_private.find_limit_keys(
  part text, of_owner text, nearly_full boolean, after_key text, max_keys integer, caller name
) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_max bigint := weir_private.valid_number('max_keys', coalesce(max_keys, 100), 1, 10000);
  v_hidden text[] := weir_private.hidden_rate_keys(caller);
  v_planned text[] collate "C";
begin
  if of_owner is not null then
    v_planned :=
      array(select weir_private.planned_keys(weir_private.valid_key('of_owner', of_owner)));
  end if;
  return array(
    (select distinct b.key from weir_private.rate_buckets b
     where weir_private.is_sought(b.key, part, v_planned, after_key)
       and b.ends[cardinality(b.ends)] > v_now and b.key not like all (v_hidden)
       and (nearly_full is not true or b.was_nearly_full)
     order by b.key limit v_max)
    union
    select h.key from weir_private.lease_holders h
    where weir_private.is_sought(h.key, part, v_planned, after_key) and h.expires_at > v_now
    union
    select b.key from weir_private.breakers b
    where weir_private.is_sought(b.key, part, v_planned, after_key) and b.decays_at > v_now
    order by 1 limit v_max);
end
$$;

create function weir.find_limit_keys(
  part text default null, of_owner text default null, nearly_full boolean default false,
  after_key text default null, max_keys integer default 100
) returns text[] language sql
return weir_private.find_limit_keys(part, of_owner, nearly_full, after_key, max_keys, current_user);

comment on function weir.find_limit_keys is
'Up to 10,000 keys of weir.limits, in order: those that contain `part`, and that the plan of
`of_owner` gives it. `nearly_full` leaves out the rates that have not reached nine tenths of their
limit since they were last idle. A search for a `part` may read every key that is in use.';

set local citus.enable_ddl_propagation = on;

create or replace view weir_private.levels (level, rank, marker) as
values
  ('monitor', 0, 'weir_private.level_monitor()'),
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

create or replace view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('monitor', array['gauges', 'schema_version']),
  ('read', array[
    'check_health', 'parse_duration', 'settings', 'format_duration', 'read_clock',
    'credit_owners', 'find_jobs', 'find_limit_keys', 'limits', 'recent_activity',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'credit_allowances', 'credit_budgets', 'money_balance', 'money_buckets', 'verify_credits',
    'credit_draws', 'credit_requests', 'credit_usage', 'credit_watches', 'budget_watches',
    'find_allowance', 'find_request', 'list_budgets', 'list_draws', 'list_grants',
    'find_subscription', 'list_tickets', 'list_unpaid_usage',
    'credit_accounts', 'id_in_bucket', 'in_currency', 'to_minor_units', 'tickets', 'unpaid_usage',
    'allowance_watches', 'closings', 'credit_movements', 'credit_summary', 'plan_value', 'plans',
    'subscription_changes', 'subscriptions',
    'breakers', 'check_admission', 'check_breaker', 'check_rate_limit', 'leases', 'rate_limits',
    'jobs', 'paused_queues', 'queues',
    'declared_jobs', 'job_groups', 'next_tick', 'periodic_jobs',
    'check_rollback', 'check_transition', 'freezes', 'lifecycle_edges', 'lifecycle_history',
    'lifecycles', 'list_transitions', 'quota_usage', 'schedules', 'subject_history',
    'table_key',
    'subject_status', 'subjects', 'list_page_statuses', 'list_page_transitions'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold',
    'claim_hold', 'finish_hold', 'renew_hold', 'report_hold',
    'acquire_lease', 'record_failure', 'release_lease', 'renew_lease', 'spend_rate_limit',
    'spend_rate_limit_batch', 'spend_rate_limits', 'run_calls',
    'admit', 'extend_admission', 'renew_admission', 'settle_admission',
    'abandon_admission', 'free_idempotency_key', 'report_usage', 'settle_unadmitted',
    'enqueue_job', 'enqueue_jobs', 'cancel_job_group', 'close_job_group', 'open_job_group',
    'delete_periodic_job', 'pause_periodic_job', 'resume_periodic_job', 'set_periodic_job',
    'apply_transitions',
    'apply_transition', 'prepare_transition', 'rollback_transition', 'spend_transition_hits'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits',
    'collect_unpaid', 'record_lost_usage', 'record_usage', 'record_usage_batch',
    'close_books', 'close_books_step',
    'clear_budget', 'close_owner', 'subscribe', 'unsubscribe', 'unwatch_allowance',
    'watch_allowance',
    'cancel_allowance', 'remove_budget', 'set_allowance', 'set_budget',
    'set_minimum_balance', 'unwatch_budget', 'unwatch_credits', 'watch_budget', 'watch_credits',
    'break_lease', 'reset_breaker', 'reset_rate_limit',
    'cancel_job', 'claim_jobs', 'delete_job', 'finish_jobs', 'label_jobs', 'pause_queue',
    'renew_jobs', 'resume_queue', 'retry_job', 'seconds_to_next_job', 'unlabelled_jobs',
    'has_jobs', 'jobs_to_stop', 'report_progress', 'worker_claims',
    'cancel_jobs', 'retry_jobs', 'take_burials', 'operator_actions', 'record_action',
    'declare_jobs', 'declare_periodic_jobs', 'tick_periodic_jobs',
    'begin_import', 'cancel_schedule', 'end_import', 'freeze_subject', 'schedule_transition',
    'set_expiry', 'unfreeze_subject', 'keep_table_key',
    'extend_expiry', 'retry_schedule', 'sweep', 'sweep_step'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

set local citus.enable_ddl_propagation = off;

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
  values ('usage on schema weir')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
  union all
  select * from (
    values ('usage on schema weir_caller'), ('execute on routine weir_caller.require_fit')
    union all select * from weir_private.node_privileges()
  ) for_calls
  where level <> 'monitor'
$$;

create or replace function weir.grant_access(role text, level text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_unsafe text;
begin
  if level is null or level not in (select l.level from weir_private.levels l) then
    perform weir_private.bad_argument(
      'unknown_level',
      format('level must be monitor, read, use or manage, not %s', weir_private.quoted(level)));
  end if;
  perform weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), level));

  v_unsafe := (select min(unsafe) from weir_private.roles_that_could_forge(role) unsafe);
  if v_unsafe is not null then
    perform weir_private.bad_argument(
      'unsafe_role',
      format('role %s can reach schema weir_private, as members of pg_read_all_data and '
             'pg_write_all_data can, so a level would let it forge records',
             weir_private.quoted(v_unsafe)),
      jsonb_build_object('role', v_unsafe));
  end if;
end
$$;

comment on function weir.grant_access is
'Sets a role''s level to monitor, read, use or manage; each includes the one before. Levels survive
upgrades. Any other grant on pgweir''s objects is removed.';

comment on function weir.reset_access is
'Makes the grants on pgweir''s objects match the roles'' levels, and removes all others. It takes
away the rights that a restore with --no-acl gives to PUBLIC, as weir.grant_access also does.';

create function weir_private.sequences_behind() returns setof regclass
language sql as $$
  select ids from (values
    ('weir_private.job_ids'::regclass, greatest(
      (select max(job_id) from weir_private.jobs),
      (select max(group_id) from weir_private.job_groups))),
    ('weir_private.schedule_ids', (select max(schedule_id) from weir_private.schedules)),
    ('weir_private.redaction_ids', (select max(redaction_id) from weir_private.redactions)),
    ('weir_private.history_ids', greatest(
      (select max(greatest(first_history_id, head_id)) from weir_private.records),
      (select max(before_id) from weir_private.renames),
      (select history_id from weir_private.history order by created_at desc limit 1)))
  ) used (ids, highest)
  join (
    select tableoid, last_value, is_called from weir_private.job_ids
    union all select tableoid, last_value, is_called from weir_private.schedule_ids
    union all select tableoid, last_value, is_called from weir_private.redaction_ids
    union all select tableoid, last_value, is_called from weir_private.history_ids
  ) state on state.tableoid = used.ids
  where last_value > 0 and last_value - (not is_called)::integer < highest
$$;

create function weir.skip_used_ids() returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.skip_ids(ids) from weir_private.sequences_behind() ids
$$;

comment on function weir.skip_used_ids is
'Moves ahead each of pgweir''s sequences that was set so low that it would repeat ids.';

create function weir_private.make_way_for_copy() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if exists (select from pg_subscription_rel where srrelid = tg_relid and srsubstate = 'd') then
    execute format('delete from %s', tg_relid::regclass);
  end if;
  return null;
end
$$;

set local citus.enable_ddl_propagation = on;

create view weir_private.belongings as
with objects (classid, objid, namespace, owner) as (
  select tableoid, oid, oid as namespace, nspowner from pg_namespace
  union all
  select tableoid, oid, pronamespace, proowner from pg_proc
  union all
  select tableoid, oid, relnamespace, relowner from pg_class
  where relkind in ('r', 'v', 'S')
  union all
  select t.tableoid, t.oid, t.typnamespace, t.typowner
  from pg_type as t left join pg_class as c on t.typrelid = c.oid
  where t.typtype in ('d', 'e') or c.relkind = 'c'
)

select o.classid, o.objid, o.owner
from objects as o inner join pg_namespace as n on o.namespace = n.oid
where n.nspname ~ '^weir(_caller|_private|_node|_migrations|_retired(_[0-9].*)?)?$';

set local citus.enable_ddl_propagation = off;

create function weir_private.hand_over() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_installer regrole := (select nspowner from pg_namespace where nspname = 'weir');
  v_object record;
begin
  for v_object in
    select o.type, o.identity
    from weir_private.belongings b, pg_identify_object(b.classid, b.objid, 0) o
    where b.owner <> v_installer
    order by o.type <> 'schema', o.type = 'sequence'  -- a table takes its sequences along
  loop
    execute format('alter %s %s owner to %s', v_object.type, v_object.identity, v_installer);
  end loop;
  return found;
end
$$;

create function weir_private.finish_upgrade(recompiles boolean) returns void
language plpgsql as $$
begin
  if recompiles then
    perform weir_private.recompile_lifecycles();
  end if;
  perform weir_private.restore_lifecycles();
  perform weir_private.hand_over();
  perform weir_private.reset_access();
end
$$;

create function weir_private.mend_schema() returns void
language plpgsql as $$
begin
  perform weir_private.restore_lifecycles();
  if weir_private.hand_over() then
    perform weir_private.reset_access();
  end if;
end
$$;

create function weir.table_key(relation regclass) returns text
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select k.prefix from weir_private.table_keys k where k.relation = table_key.relation
$$;

comment on function weir.table_key is 'What weir.keep_table_key has kept for the table, or null.';

create function weir.keep_table_key(relation regclass, prefix text, replace boolean default false)
returns text language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_prefix text collate "C" := weir_private.valid_key('prefix', prefix);
begin
  perform weir_private.reject_null('relation') where relation is null;
  perform weir_private.lock_configuration();
  if replace is not true and weir.table_key(relation) is not null then
    return weir.table_key(relation);
  end if;
  delete from weir_private.table_keys k
  where not exists (select from pg_class c where c.oid = k.relation);
  while replace is not true and exists (
    select from weir_private.table_keys k where k.prefix = v_prefix
  ) loop
    v_prefix := v_prefix || '+';
  end loop;
  insert into weir_private.table_keys (relation, prefix) values (keep_table_key.relation, v_prefix)
  on conflict on constraint table_keys_pkey do update set prefix = excluded.prefix;
  return v_prefix;
end
$$;

comment on function weir.keep_table_key is
'Notes how the keys of a table''s rows start, unless that is known, and returns what is kept. If
another table has the prefix, this one gets it with a "+". With `replace` it is kept as given.';

create or replace function weir_private.keys_wait_for_sweep(overdue timestamptz) returns boolean
language plpgsql as $$
declare
  v_oldest_ticket timestamptz;
begin
  v_oldest_ticket := (select min(expires_at) from weir_private.ticket);
  return v_oldest_ticket < weir_private.forgets_tickets_before(overdue) is true
    or exists (select from weir_private.limits_due(overdue))
    or weir_private.next_owner_due(overdue) is not null
    or weir_private.next_subscriber_due(overdue, '{}') is not null;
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
  select 'sweep', 'warning',
         'stalled: expired grants, changed plans, lapsed limits or old jobs wait for it'
  where weir_private.keys_wait_for_sweep(overdue)
     or (select true from weir_private.old_jobs(overdue) j order by j.finished_at limit 1)
  union all
  select 'sweep', 'warning',
         format(
           '%s schedule(s) of lifecycle %s have failed; see weir.schedules', count(*), lifecycle)
  from weir_private.schedules where status = 'failed' group by lifecycle
  union all
  select 'books', 'warning', format(
    'the closing until %s has not finished; run it again', weir_private.utc_text(until))
  from weir_private.closings
  where finished_at is null and until = (select max(until) from weir_private.closings)
$$;

create function weir_private.progress_findings(overdue timestamptz, shows_errors boolean)
returns setof weir.health_finding language sql as $$
  select 'sweep', case when f.is_problem then 'problem' else 'warning' end, f.message
  from weir_private.sweep_progress p
  join weir_private.lifecycles l on l.lifecycle = p.lifecycle
  cross join lateral (select l.definition @? '$.states.*.ttl') rules (has_ttl)
  cross join lateral (
    select case when not shows_errors then 'the manage level sees why' end) withheld (note)
  cross join lateral (
    select p.faulty_since < overdue, format(
      'lifecycle %s is passed over, and tried again, since %s: %s',
      l.lifecycle, weir_private.utc_text(p.faulty_since), coalesce(withheld.note, p.fault))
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
      l.lifecycle, coalesce(withheld.note, p.missed_error, 'they were locked'))
    where p.missed <> '{}' and (p.missed_error is not null or p.stepped_at < overdue)
  ) f (is_problem, message)
  where l.attached
$$;

create function weir_private.neglected_kinds(overdue timestamptz)
returns table (queue text, job text) language sql stable as $$
  (
    select k.queue, k.job from weir_private.ready_kinds() k
    union select k.queue, k.job from weir_private.scheduled_kinds() k where k.due_at < overdue
    union select k.queue, k.job from weir_private.gated_kinds() k where k.due_at < overdue
    union select j.queue, j.job from weir_private.jobs j where j.phase = 'running'
  )
  except select j.queue, j.job from weir_private.jobs j
  where j.phase = 'running' and j.claimed_until >= overdue
  except select j.queue, j.job from weir_private.jobs j
  where j.phase in ('completed', 'skipped') and j.finished_at >= overdue
  except select j.queue, j.job from weir_private.jobs j
  where j.phase = 'buried' and j.finished_at >= overdue
$$;

create or replace function weir_private.queue_findings(overdue timestamptz) returns setof weir.health_finding
language sql as $$
  select 'queue', 'problem', format(
    'stalled: no worker has taken %s job(s) named %s in queue %s, the oldest due since %s',
    count(*), k.job, k.queue, weir_private.utc_text(min(due.since)))
  from weir_private.neglected_kinds(overdue) k, lateral (
    select j.run_at from weir_private.jobs j
    where (j.queue, j.job) = (k.queue, k.job) and (
      (j.phase = 'ready' or j.phase = 'scheduled') and j.run_at < overdue and j.created_at < overdue
      or j.phase = 'running')
    union all
    select g.opens_at from weir_private.job_gates g, lateral (
      select from weir_private.jobs j
      where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked')
        and j.run_at < overdue and j.created_at < overdue offset 0) parked
    where (g.queue, g.job) = (k.queue, k.job) and isfinite(g.opens_at) and g.opens_at < overdue
  ) due (since)
  where k.queue not in (select p.queue from weir_private.paused_queues p)
  group by k.queue, k.job
  union all
  select 'queue', 'warning', format(
    '%s group(s) of jobs, such as %s, have been open for a day', count(*), min(group_id))
  from weir_private.job_groups
  where closed_at is null and created_at < overdue - interval '24 hours' having count(*) > 0
  union all
  select 'queue', 'warning', format('queue %s is paused', queue) from weir_private.paused_queues
  union all
  select 'queue', 'warning', format('%s job(s) named %s are buried', count(*), job)
  from weir_private.jobs where phase = 'buried' group by job
$$;

create function weir_private.clock_findings(patience interval) returns setof weir.health_finding
language plpgsql as $$
declare
  v_limit timestamptz := weir_private.add_utc(weir_private.now(), patience);
begin
  return query
  select 'clock', 'warning', format(
    '%s owner(s), such as %s, wrote while the clock was ahead; until %s their entries bear that '
    'time, and their holds do not lapse', count(*), weir_private.quoted(min(o.owner)),
    weir_private.utc_text(max(o.at))) collate "default"
  from (select e.owner, max(e.created_at) as at from weir_private.credit_entries e
        where e.created_at > v_limit group by e.owner) o
  having count(*) > 0;
exception when connection_failure then
  return;
end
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
  from weir_private.lost_lifecycles() lost where not weir_private.is_subscriber()
  union all
  select 'triggers', 'problem', format('lifecycle %s, at %s: %s', l.lifecycle, p.path, p.message)
  from weir_private.lifecycles l, weir_private.family_problems(l.definition) p where l.attached
  union all
  select 'triggers', 'warning', format('lifecycle %s is detached', lifecycle)
  from weir_private.lifecycles where not attached
  union all
  select 'triggers', 'problem', format('trigger %s on %s is disabled', tgname, tgrelid::regclass)
  from pg_trigger
  where tgfoid = 'weir_private.refuse_rewrite'::regproc and tgenabled not in ('O', 'A')
$$;

create function weir_private.ownership_findings() returns setof weir.health_finding
language sql as $$
  select 'ownership', 'problem', format(
    '%s object(s) belong to role %s and not to the installing role, such as %s; run '
    '`pgweir migrate`', count(*), o.owner::regrole, min(pg_describe_object(o.classid, o.objid, 0)))
  from weir_private.belongings o
  where o.owner <> (select nspowner from pg_namespace where nspname = 'weir')
  group by o.owner
  union all
  select 'ownership', 'problem', format(
    'the installing role %s may not select from %s, the table of lifecycle %s',
    n.nspowner::regrole, l.table_sql, l.lifecycle)
  from weir_private.lifecycles l, pg_namespace n
  where n.nspname = 'weir' and l.attached
    and not has_any_column_privilege(n.nspowner, to_regclass(l.table_sql), 'select')
  union all
  select 'ownership', 'problem', format(
    'row-level security on %s applies to the installing role %I, so lifecycle %s cannot work; give '
    'that role BYPASSRLS', l.table_sql, current_user, l.lifecycle)
  from weir_private.lifecycles l where l.attached and row_security_active(to_regclass(l.table_sql))
$$;

create function weir_private.replication_findings() returns setof weir.health_finding
language sql as $$
  select 'replication', 'problem',
         format('sequence %s would repeat ids; weir.skip_used_ids() moves it on', ids)
  from weir_private.sequences_behind() ids
  union all
  select 'replication', 'warning',
         'this database is a subscriber; send it no calls, and run no worker or sweep on it, '
         'until the subscription is dropped'
  where weir_private.is_subscriber()
  union all
  select 'replication', 'problem',
         format('%s table(s) %s, such as %s', count(*), fault, min(relation::text))
  from (
    select oid::regclass from pg_class
    where relnamespace = 'weir_private'::regnamespace and relkind = 'r'
    union
    select to_regclass(table_sql) from weir_private.lifecycles where attached
  ) needed (relation), lateral (
    -- A partitioned table may be subscribed to as a whole, or by its partitions.
    select case when count(*) = 0 then 'are in no subscription'
                when bool_or(srsubstate not in ('s', 'r')) then 'are not copied yet' end
    from pg_subscription_rel
    where srrelid = relation or srrelid in (select weir_private.descendants(relation))
  ) state (fault)
  where weir_private.is_subscriber() and relation is not null and fault is not null
  group by fault
  union all
  select 'replication', 'problem', format(
    'lifecycle %s was defined again after the schema was copied; run `pgweir migrate` once the '
    'subscription is dropped', lifecycle)
  from weir_private.stale_lifecycles()
$$;

create function weir_private.check_health(patience interval, caller name)
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan set jit = off as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all
         select * from weir_private.progress_findings(overdue, weir_private.can_manage(caller))
         union all select * from weir_private.clock_findings(patience)
         union all select * from weir_private.queue_findings(overdue)
         union all select * from weir_private.trigger_findings()
         union all select * from weir_private.index_findings()
         union all select * from weir_private.grant_findings()
         union all select * from weir_private.ownership_findings()
         union all select * from weir_private.replication_findings()
         union all select * from weir_private.lock_findings()
         union all select * from weir_private.node_findings(overdue)
       ) f
$$;

create or replace function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding language sql
return weir_private.check_health(patience, current_user);

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, wrong owners, an unfinished move by logical replication, blocked processes,
entries from the future, and Citus workers that are out of step. Work is stalled once it is
`patience` overdue.';

create or replace function weir_private.job_counts(at timestamptz)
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
  select j.queue, j.job, 'throttled', count(*), (
    select min(g.opens_at) from weir_private.job_gates g
    where (g.queue, g.job) = (j.queue, j.job) and isfinite(g.opens_at) and g.opens_at <= at)
  from weir_private.jobs j where j.phase = 'parked' group by j.job, j.queue
  union all
  select j.queue, j.job, 'running', count(*), null
  from weir_private.jobs j where j.phase = 'running' group by j.queue, j.job
  union all
  select j.queue, j.job, 'buried', count(*), null
  from weir_private.jobs j where j.phase = 'buried' group by j.queue, j.job
$$;

create function weir_private.count_open_tickets(at timestamptz) returns bigint
language sql stable as $$
  select count(*) from weir_private.ticket where expires_at > at and not is_settled
$$;

create function weir_private.sum_usage() returns table (name text, bucket text, amount numeric)
language sql stable as $$
  select 'unpaid_usage', u.bucket, sum(u.amount) from weir_private.unpaid_usage u group by u.bucket
  union all
  select 'reported_usage', r.bucket, sum(r.used) from weir_private.usage_reports r group by r.bucket
$$;

create or replace function weir_private.read_gauges()
returns table (name text, labels jsonb, value double precision)
language sql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
  with clock (at) as (select weir_private.now()),
  counts as (select * from weir_private.job_counts((select at from clock)))
  select 'jobs', jsonb_build_object('queue', queue, 'job_name', job, 'state', state), sum(jobs)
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
  select 'open_tickets', '{}', weir_private.count_open_tickets((select at from clock))
  union all
  select u.name, jsonb_build_object('bucket', u.bucket), u.amount from weir_private.sum_usage() u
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

comment on view weir.gauges is
'Figures for monitoring: the depth and age of queues, overdue schedules, open holds and tickets,
unpaid usage, and breakers. `labels` holds only states and the names of queues, jobs, buckets and
lifecycles.';

-- The hand-written part of the unreleased migration that runs once the new code is in place. It
-- converts what is stored.

alter table weir_private.jobs
alter column job_id set default weir_private.next_id('weir_private.job_ids');

alter table weir_private.schedules
alter column schedule_id set default weir_private.next_id('weir_private.schedule_ids');

alter table weir_private.redactions
alter column redaction_id set default weir_private.next_id('weir_private.redaction_ids');

alter table weir_private.history
alter column history_id set default weir_private.next_id('weir_private.history_ids');

-- The tables that defining, restoring or granting writes to. Only replication fires these triggers.
do $$
declare
  v_table text;
begin
  foreach v_table in array array[
    'settings', 'lifecycles', 'states', 'transitions', 'accessor_branches', 'bound_columns',
    'sweep_progress', 'receipt_secret', 'credit_books'
  ] loop
    execute format(
      'create trigger make_way_for_copy before insert on weir_private.%1$I '
      'for each statement execute function weir_private.make_way_for_copy(); '
      'alter table weir_private.%1$I enable replica trigger make_way_for_copy', v_table);
  end loop;
end
$$;


-- The installing role's default privileges must not give anyone the new level.
do $$
declare
  v_role text;
begin
  for v_role in select role from weir.access_levels where level = 'monitor' loop
    execute pg_catalog.format('revoke all on routine weir_private.level_monitor from %I', v_role);
  end loop;
end
$$;
