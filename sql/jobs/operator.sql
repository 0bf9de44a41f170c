-- Locks a job, and checks that its status is one that the action applies to.
create function weir_private.require_status(job_id bigint, action text, statuses text[])
returns void language plpgsql as $$
declare
  v_id bigint := weir_private.valid_number('job_id', job_id, 1);
  v_status text;
begin
  perform from weir_private.jobs j where j.job_id = v_id for update;
  v_status := (select j.status from weir.jobs j where j.job_id = v_id);
  if v_status is null then
    perform weir_private.bad_argument('unknown_job', format('there is no job %s', v_id));
  elsif v_status <> all (statuses) then
    perform weir_private.bad_argument(
      'wrong_job_status', format('job %s is %s, so it cannot be %s', v_id, v_status, action),
      jsonb_build_object('status', v_status));
  end if;
end
$$;

-- This and the next two take jobs that the caller has locked.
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

create function weir.retry_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp :by_key as $$
  select weir_private.require_status(job_id, 'retried', '{buried,skipped,cancelled,pending}');
  select weir_private.retry(array[job_id]);
$$;

comment on function weir.retry_job is
'Gives a buried, skipped or cancelled job all its attempts again, or makes a pending one due now.';

create function weir.retry_jobs(
  status text default null, job text default null, queue text default null,
  args jsonb default null, group_id bigint default null, job_id bigint default null,
  unchanged_since timestamptz default null
) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
  select weir_private.retry(weir_private.lock_matching(
    '{buried,skipped,cancelled,pending}', status, job, queue, args, group_id, job_id,
    unchanged_since, usual_status => 'buried'))
$$;

comment on function weir.retry_jobs is
'Retries every job that passes the filter, which cannot be empty, and returns how many. Without a
status they are the buried ones. `args` matches the jobs whose arguments contain it.
`unchanged_since` leaves out those that have been enqueued, started, ended or put back after that
time, as since a person looked at them.';

create function weir.cancel_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp :by_key as $$
  select weir_private.require_status(job_id, 'cancelled', '{pending,running,buried}');
  select weir_private.cancel(array[job_id]);
$$;

comment on function weir.cancel_job is
'Ends a pending or buried job as cancelled. A running one is marked for its worker to stop, and ends
as cancelled unless it completes first.';

create function weir.cancel_jobs(
  status text default null, job text default null, queue text default null,
  args jsonb default null, group_id bigint default null, job_id bigint default null,
  unchanged_since timestamptz default null
) returns bigint
language sql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
  select weir_private.cancel(weir_private.lock_matching(
    '{pending,running,buried}', status, job, queue, args, group_id, job_id, unchanged_since))
$$;

comment on function weir.cancel_jobs is
'Cancels every pending, running or buried job that passes the filter, and returns how many. The
filter is that of weir.retry_jobs.';

create function weir.delete_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp :by_key as $$
  select weir_private.require_status(
    job_id, 'deleted', '{pending,completed,skipped,cancelled,buried}');
  select weir_private.delete_jobs(array[job_id], weir_private.now());
$$;

comment on function weir.delete_job is
'Deletes a job that is not running. To its group, one that had not succeeded counts as cancelled.';

create function weir.pause_queue(queue text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  insert into weir_private.paused_queues (queue, paused_at)
  values (weir_private.valid_name('queue', queue), weir_private.now())
  on conflict do nothing;
  return found;
end
$$;

comment on function weir.pause_queue is
'Stops claims from a queue; running jobs finish. Returns false if it was paused already.';

create function weir.resume_queue(queue text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_queue text collate "C" := weir_private.valid_name('queue', queue);
begin
  delete from weir_private.paused_queues p where p.queue = v_queue;
  return found;
end
$$;

comment on function weir.resume_queue is 'Undoes weir.pause_queue. Returns whether it was paused.';
