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
