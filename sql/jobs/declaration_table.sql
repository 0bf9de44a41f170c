-- The options that workers have declared for each job. Null leaves one at the queue's default.
create table weir_private.declared_jobs (
  job text collate "C" primary key,
  queue text collate "C",
  priority integer,
  max_attempts integer,
  backoff interval,
  declared_at timestamptz not null
);
