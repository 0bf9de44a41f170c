-- Users see the first three phases as `pending`. Only `ready` jobs are in the index that claims
-- read, so neither future jobs nor a throttled backlog stand in a worker's way. A cancelled job
-- is a skipped one with `cancel_requested`.
create type weir_private.job_phase as enum (
  'scheduled', 'parked', 'ready', 'running', 'completed', 'skipped', 'buried'
);

create sequence weir_private.job_ids minvalue -9223372036854775808;  -- see core/ids.sql
alter sequence weir_private.job_ids restart with 1;

create table weir_private.jobs (
  job_id bigint primary key default weir_private.next_id('weir_private.job_ids'),
  created_at timestamptz not null,
  run_at timestamptz not null,
  claimed_until timestamptz,
  finished_at timestamptz,
  phase weir_private.job_phase not null,
  priority integer not null,
  claim integer not null default 0,  -- rises with each claim, and so fences out earlier workers
  attempts integer not null default 0,
  max_attempts integer,  -- this and backoff may wait for the first claim, to take the worker's
  backoff interval,
  recovered boolean not null default false,  -- some earlier claim lapsed
  job text collate "C" not null,
  queue text collate "C" not null,
  dedupe_key text collate "C",
  limit_key text collate "C",  -- jobs that share it wait at one gate
  worker text,
  reason text,  -- why it was skipped or deferred, or why its result was not stored
  errors jsonb,
  args jsonb not null,
  cancel_requested boolean not null default false,
  progress jsonb,  -- the last that the latest run reported
  result jsonb,
  replaced_at timestamptz,  -- when a replace or debounce call last gave it its arguments
  traceparent text,  -- the W3C trace context that it was enqueued in
  belongs_to text collate "C",  -- a role; see weir_private.level_holder
  started_at timestamptz,  -- of its latest run
  group_id bigint,  -- the group that it is a member of
  follows_group bigint,  -- the group whose `then` or `on_failure` it is
  lacks_queue boolean,  -- these two: neither its enqueue nor a declaration gave it one
  lacks_priority boolean,
  is_newly_buried boolean,  -- no worker has announced its burial yet
  arg_notes jsonb,  -- what its client needs, beyond JSON, to rebuild the arguments
  tracestate text
) with (autovacuum_vacuum_scale_factor = 0.02);

alter table weir_private.jobs
add constraint only_running_jobs_are_claimed
check ((phase = 'running') = (claimed_until is not null)) not valid,
add constraint only_ended_jobs_are_finished
check ((phase > 'running') = (finished_at is not null)) not valid,
add constraint attempts_are_not_negative check (attempts >= 0) not valid;

create index jobs_ready on weir_private.jobs (queue, job, priority desc, run_at, job_id)
where phase = 'ready';

create index jobs_scheduled on weir_private.jobs (queue, job, run_at) where phase = 'scheduled';
create index jobs_running on weir_private.jobs (claimed_until) where phase = 'running';
create index jobs_done on weir_private.jobs (finished_at) where phase in ('completed', 'skipped');
create index jobs_buried on weir_private.jobs (job_id) where phase = 'buried';
create index jobs_newly_buried on weir_private.jobs (job) where is_newly_buried;

create index jobs_unplaced on weir_private.jobs (job)
where (lacks_queue or lacks_priority) and (phase = 'ready' or phase = 'scheduled');

create index jobs_by_group on weir_private.jobs (group_id, phase, cancel_requested, job_id)
where group_id is not null;

create index jobs_by_limit
on weir_private.jobs (job, limit_key, queue, phase, priority desc, run_at, job_id)
where phase in ('parked', 'ready');

-- Only jobs that were never claimed are unique, so one that comes back cannot collide with a twin.
create unique index jobs_new_by_dedupe_key on weir_private.jobs (dedupe_key, job, belongs_to)
where dedupe_key is not null and phase <= 'ready' and claim = 0;

create index jobs_waiting_by_dedupe_key on weir_private.jobs (dedupe_key)
where dedupe_key is not null and phase <= 'ready';

create index jobs_replacing on weir_private.jobs (dedupe_key, job, replaced_at, job_id)
where replaced_at is not null;

-- Every parked job has a gate: the limit that it waits for, and when to look at that limit again.
create table weir_private.job_gates (
  job text collate "C" not null,
  limit_key text collate "C" not null,
  queue text collate "C" not null,
  waits_for jsonb not null,
  opens_at timestamptz not null,
  constraint job_gates_pkey primary key (limit_key, job, queue)
);

-- A plan cached while the table was empty could look for one gate among all those of its job. The
-- condition is always true, but keeps this index from the queries that do not repeat it.
create index job_gates_due on weir_private.job_gates (queue, job, opens_at)
where isfinite(opens_at);

create table weir_private.paused_queues (
  queue text collate "C" primary key,
  paused_at timestamptz not null
);
