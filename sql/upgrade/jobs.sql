-- Changes to the tables of sql/jobs.

alter table weir_private.jobs
add constraint only_running_jobs_are_claimed
check ((phase = 'running') = (claimed_until is not null)) not valid,
add constraint only_ended_jobs_are_finished
check ((phase > 'running') = (finished_at is not null)) not valid,
add constraint attempts_are_not_negative check (attempts >= 0) not valid;

-- A gate's `per` is read again at each look, and text that is now refused would fail every claim.
update weir_private.job_gates
set waits_for = waits_for || pg_catalog.jsonb_build_object(
  'per', weir_private.duration_text((waits_for ->> 'per')::interval)
)
where waits_for ? 'rate' and waits_for ->> 'per' !~ '^[0-9.]+ seconds$';
