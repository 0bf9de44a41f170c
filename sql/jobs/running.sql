-- What a worker calls between claiming a job and finishing it.

create function weir.renew_jobs(
  claims jsonb, ttl interval default '30 seconds', skip_locked boolean default false
) returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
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

create function weir.report_progress(job_id bigint, claim integer, progress jsonb) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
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
language sql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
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

create function weir.take_burials(queues text[] default null, jobs text[] default null)
returns setof bigint
language sql security definer set search_path = pg_catalog, pg_temp :by_key as $$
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
