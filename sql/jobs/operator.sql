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

create function weir.retry_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'retried', '{buried,skipped,cancelled,pending}');
  update weir_private.jobs j
  set phase = 'ready', run_at = weir_private.now(), finished_at = null, reason = null,
      attempts = case when j.phase <= 'ready' then j.attempts else 0 end, claim = j.claim + 1,
      cancel_requested = false
  where j.job_id = retry_job.job_id;
$$;

comment on function weir.retry_job is
'Gives a buried, skipped or cancelled job all its attempts again, or makes a pending one due now.';

create function weir.cancel_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(job_id, 'cancelled', '{pending,running,buried}');
  update weir_private.jobs j set cancel_requested = true where j.job_id = cancel_job.job_id;
  update weir_private.jobs j
  set phase = 'skipped', reason = 'cancelled', finished_at = weir_private.now()
  where j.job_id = cancel_job.job_id and j.phase <> 'running';
$$;

comment on function weir.cancel_job is
'Ends a pending or buried job as cancelled. A running one is marked for its worker to stop, and ends
as cancelled unless it completes first.';

create function weir.delete_job(job_id bigint) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_status(
    job_id, 'deleted', '{pending,completed,skipped,cancelled,buried}');
  delete from weir_private.jobs j where j.job_id = delete_job.job_id;
$$;

comment on function weir.delete_job is 'Deletes a job that is not running.';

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

create view weir.queues as
select
  queue,
  paused.paused_at,
  count(*) filter (where j.phase <= 'ready') as pending,
  count(*) filter (where j.phase = 'parked') as throttled,
  count(*) filter (where j.phase = 'running') as running,
  count(*) filter (where j.phase = 'buried') as buried,
  min(j.run_at) filter (where j.phase in ('scheduled', 'ready')) as next_run_at
from weir_private.jobs as j
full join weir_private.paused_queues as paused using (queue)
group by queue, paused.paused_at;

comment on view weir.queues is
'Counts by queue. `throttled` is the part of `pending` that waits for a limit.';
