-- Changes to the tables of sql/jobs.

alter table weir_private.jobs
add constraint only_running_jobs_are_claimed
check ((phase = 'running') = (claimed_until is not null)) not valid,
add constraint only_ended_jobs_are_finished
check ((phase > 'running') = (finished_at is not null)) not valid,
add constraint attempts_are_not_negative check (attempts >= 0) not valid;
