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

\ir ../operations/operator_tables.sql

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

\ir ../jobs/group_tables.sql
\ir ../jobs/declaration_table.sql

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

\ir ../operations/table_key_tables.sql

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

\ir ../credits/billing_tables.sql
\ir ../credits/book_tables.sql
\ir ../credits/subscription_tables.sql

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
\ir ../admission/tables.sql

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
