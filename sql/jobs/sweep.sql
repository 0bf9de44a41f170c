-- The completed, skipped and cancelled jobs that have been kept for as long as the settings ask.
create function weir_private.old_jobs(at timestamptz) returns setof weir_private.jobs
language sql stable as $$
  select * from weir_private.jobs
  where phase in ('completed', 'skipped') and finished_at <= (
    select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
$$;

-- Deletes a batch of old jobs, recovers lapsed claims, and returns how many jobs it touched. It
-- need not skip locked rows, since only another sweep would hold these.
create function weir_private.sweep_jobs(at timestamptz) returns bigint
language sql as $$
  with removed as (
    delete from weir_private.jobs
    where job_id = any (array(select job_id from weir_private.old_jobs(at) limit 1000))
      and phase in ('completed', 'skipped')
    returning job_id
  )
  select count(*) + weir_private.recover_jobs(at) from removed
$$;
