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
