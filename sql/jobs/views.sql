create function weir_private.job_status(phase weir_private.job_phase, cancel_requested boolean)
returns text language sql stable
return case
  when phase <= 'ready' then 'pending'
  when phase = 'skipped' and cancel_requested then 'cancelled'
  else phase::text
end;

-- Whatever a job's caller or its code wrote is shown only to those who may handle the job.
create view weir.jobs as
select
  j.job_id, j.job, case when viewer.may_see then j.args end as args, j.queue,
  weir_private.job_status(j.phase, j.cancel_requested) as status,
  j.attempts,
  greatest(j.run_at, gate.opens_at) as run_at,
  case when viewer.may_see then j.errors -> -1 ->> 'error' end as last_error,
  j.priority, j.max_attempts,
  case when viewer.may_see then j.dedupe_key end as dedupe_key,
  case when viewer.may_see then j.limit_key end as limit_key,
  case when viewer.may_see then j.reason end as reason,
  j.worker, j.claim, j.claimed_until, j.created_at, j.finished_at,
  coalesce(case when viewer.may_see then j.errors end, '[]') as errors,
  -- Clients of format 1 call each row `result`, and a column of that name would take its place.
  case when viewer.may_see then j.result end as return_value,
  case when viewer.may_see then j.progress end as progress,
  j.cancel_requested, j.belongs_to, j.started_at, j.group_id,
  case
    when j.phase > 'ready' then null
    when j.queue in (select p.queue from weir_private.paused_queues as p)
      then 'its queue to be resumed'
    when j.phase = 'parked' and gate.waits_for ? 'rate' then 'room in a rate limit'
    when j.phase = 'parked' and gate.waits_for ? 'lease' then 'a key that another job holds'
    when j.phase = 'parked' then 'a breaker to close'
    when j.reason is not null then 'the end of a deferral'
    when j.phase = 'scheduled' and j.attempts > 0 then 'its next attempt'
    when j.phase = 'scheduled' then 'its time'
    when (
      select true from weir_private.declared_jobs as d
      where d.job = j.job
    ) then 'a worker'
    else 'a worker that declares it'
  end as waiting_for
from weir_private.jobs as j
left join weir_private.job_gates as gate
  on j.phase = 'parked' and (j.limit_key, j.job, j.queue) = (gate.limit_key, gate.job, gate.queue)
cross join lateral (
  select
    (select weir_private.can_manage(current_user))
    or weir_private.may_handle(current_user, j.belongs_to) as may_see
) as viewer;

comment on view weir.jobs is
'`status` is pending, running, completed, skipped, cancelled or buried. `reason` says why a job was
skipped or deferred. `errors` has the last twenty. `max_attempts` is null until the first claim if
it was left to the worker. `return_value` is a completed job''s result, and `progress` the last that
its latest run reported. A running job with `cancel_requested` has yet to be stopped. Arguments,
keys, reasons, errors, results and progress show only to the role in `belongs_to` and to the manage
level. `started_at` is that of the latest run, and `waiting_for` what holds a pending job up.';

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

create view weir.paused_queues as
select queue, paused_at from weir_private.paused_queues;

comment on view weir.paused_queues is 'The queues that are paused. It reads no job.';
