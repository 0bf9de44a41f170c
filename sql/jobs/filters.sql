-- Finding jobs by a filter, to list them or to act on them.

-- Whether a job passes a filter, in which a null asks for nothing. It is inlined, and names each
-- phase, so that a plan for a given status can use the indexes of that status.
create function weir_private.passes(
  j weir_private.jobs, status text, job text, queue text, args jsonb, group_id bigint
) returns boolean language sql stable
return (status is null or case status
    when 'pending' then (j).phase = 'scheduled' or (j).phase = 'parked' or (j).phase = 'ready'
    when 'running' then (j).phase = 'running'
    when 'completed' then (j).phase = 'completed'
    when 'buried' then (j).phase = 'buried'
    else (j).phase = 'skipped' and (j).cancel_requested = (status = 'cancelled')
  end)
  and (job is null or (j).job = job) and (queue is null or (j).queue = queue)
  and (args is null or (j).args @> args) and (group_id is null or (j).group_id = group_id);

create function weir_private.require_status_among(status text, statuses text[]) returns void
language sql as $$
  select weir_private.bad_argument('wrong_job_status', format(
    'status must be one of %s, not %s', array_to_string(statuses, ', '),
    weir_private.quoted(status)))
  where status <> all (statuses)
$$;

create function weir_private.find_jobs(
  status text, job text, queue text, args jsonb, group_id bigint, before_job_id bigint,
  after_job_id bigint, max_jobs integer, caller name
) returns bigint[]
language plpgsql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_max bigint := weir_private.valid_number('max_jobs', coalesce(max_jobs, 100), 1, 10000);
  v_is_open boolean := args is null or weir_private.can_manage(caller);
begin
  perform weir_private.require_status_among(
    status, '{pending,running,completed,skipped,cancelled,buried}');
  return array(
    select j.job_id from weir_private.jobs j
    where weir_private.passes(j, $1, $2, $3, $4, $5)
      and (before_job_id is null or j.job_id < before_job_id)
      and (after_job_id is null or j.job_id > after_job_id)
      and (v_is_open or weir_private.may_handle(caller, j.belongs_to))
    order by j.job_id desc limit v_max);
end
$$;

create function weir.find_jobs(
  status text default null, job text default null, queue text default null, args jsonb default null,
  group_id bigint default null, before_job_id bigint default null, after_job_id bigint default null,
  max_jobs integer default 100
) returns bigint[] language sql
return weir_private.find_jobs(
  status, job, queue, args, group_id, before_job_id, after_job_id, max_jobs, current_user);

comment on function weir.find_jobs is
'The ids of up to 10,000 jobs that pass the filter, newest first. `args` passes the jobs whose
arguments contain it, if the role may see those. A status or a group is found by an index.';

-- When a job was last enqueued, replaced, started, ended or put back.
create function weir_private.changed_at(j weir_private.jobs, at timestamptz) returns timestamptz
language sql immutable
return greatest(
  (j).created_at, (j).replaced_at, (j).started_at, (j).finished_at,
  case when (j).claim > 0 and (j).run_at <= at then (j).run_at end);

-- Locks the jobs that pass a filter and have one of `statuses`, and returns their ids.
create function weir_private.lock_matching(
  statuses text[], status text, job text, queue text, args jsonb, group_id bigint, job_id bigint,
  unchanged_since timestamptz, usual_status text default null
) returns bigint[] language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.require_status_among(status, statuses);
  if num_nonnulls(status, job, queue, nullif(args, '{}'), group_id, job_id) = 0 then
    perform weir_private.bad_argument('no_filter', 'give a status, job, queue, args or group_id');
  end if;
  status := coalesce(status, usual_status);
  return array(
    select j.job_id from weir_private.jobs j
    where weir_private.passes(j, $2, $3, $4, $5, $6) and ($7 is null or j.job_id = $7)
      and weir_private.job_status(j.phase, j.cancel_requested) = any (statuses)
      and (unchanged_since is null or weir_private.changed_at(j, v_now) <= unchanged_since)
    order by j.job_id for update);
end
$$;
