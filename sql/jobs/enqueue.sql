create type weir.enqueue_result as (
  job_id bigint,
  created boolean
);

comment on type weir.enqueue_result is
'`created` is false if the call was folded into a waiting job with the same `dedupe_key`.';

-- Returns a new job with its defaults filled in, or raises if a field is out of range.
create function weir_private.valid_job(job weir_private.jobs, at timestamptz)
returns weir_private.jobs language plpgsql as $$
begin
  job.job := weir_private.valid_name('job', job.job);
  job.queue := weir_private.valid_name('queue', coalesce(job.queue, 'default'));
  job.args := weir_private.valid_document('args', coalesce(job.args, '{}'), 1048576);
  if jsonb_typeof(job.args) <> 'object' then
    perform weir_private.bad_argument('invalid_args', 'args must be a JSON object');
  end if;
  if num_nonnulls(job.run_at, job.max_attempts, job.backoff, job.dedupe_key, job.limit_key) > 0 then
    perform weir_private.valid_instant('run_at', coalesce(job.run_at, at)),
            weir_private.valid_number('max_attempts', coalesce(job.max_attempts, 1), 1),
            weir_private.valid_duration('backoff', coalesce(job.backoff, '1 second')),
            weir_private.valid_key('dedupe_key', coalesce(job.dedupe_key, '-')),
            weir_private.valid_key('limit_key', coalesce(job.limit_key, '-'));
  end if;
  job.run_at := coalesce(job.run_at, at);
  return job;
end
$$;

-- The phase of a waiting job that is due at `run_at`.
create function weir_private.phase_at(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready'::weir_private.job_phase else 'scheduled' end;

-- Tells idle workers to look for jobs once the transaction commits. They also poll, so this only
-- makes them quicker.
create function weir_private.wake_workers() returns void
language sql as $$ select pg_notify('weir_jobs', '') $$;

-- Validates and inserts a job, or returns the waiting job that has its dedupe key.
create function weir_private.insert_job(new weir_private.jobs, at timestamptz)
returns weir.enqueue_result language plpgsql as $$
declare
  v_result weir.enqueue_result;
begin
  new := weir_private.valid_job(new, at);
  -- A rival may insert the same dedupe key between the look and the insert; then look again.
  loop
    if new.dedupe_key is not null then
      -- The lock keeps workers off the job until the caller's changes are there for it to see.
      select j.job_id into v_result.job_id from weir_private.jobs j
      where j.dedupe_key = new.dedupe_key and j.phase <= 'ready' limit 1 for share;
      if found then
        v_result.created := false;
        return v_result;
      end if;
    end if;

    insert into weir_private.jobs as j (
      job, args, queue, priority, run_at, max_attempts, backoff, dedupe_key, limit_key, phase,
      created_at)
    values (
      new.job, new.args, new.queue, coalesce(new.priority, 0), new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.phase_at(new.run_at, at), at)
    on conflict (dedupe_key) where dedupe_key is not null and phase <= 'ready' and claim = 0
      do nothing
    returning j.job_id into v_result.job_id;
    if found then
      v_result.created := true;
      return v_result;
    end if;
  end loop;
end
$$;

create function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default 'default',
  priority integer default 0,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null
) returns setof weir.enqueue_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key;
  perform weir_private.wake_workers();
  return next weir_private.insert_job(v_job, weir_private.now());
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`max_attempts` and `backoff` default to what the worker has for the job, or else to 3 and 2 seconds.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be.';

-- One object of a JSON batch as a job, which valid_job has yet to check.
create function weir_private.parse_job(item jsonb) returns weir_private.jobs
language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  item := weir_private.valid_item(
    item, '{job,args,queue,priority,run_at,max_attempts,dedupe_key,backoff,limit_key}');
  v_job := jsonb_populate_record(v_job, item - '{priority,max_attempts,backoff}'::text[]);
  v_job.priority := weir_private.whole_number(item, 'priority');
  v_job.max_attempts := weir_private.whole_number(item, 'max_attempts');
  if item ? 'backoff' then
    v_job.backoff := weir.parse_duration(item ->> 'backoff');
  end if;
  return v_job;
end
$$;

create function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set timezone = 'UTC' set datestyle = 'ISO, YMD'
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    return next weir_private.insert_job(weir_private.parse_job(v_item), v_now);
  end loop;
  perform weir_private.wake_workers();
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

comment on function weir.enqueue_jobs is
'Adds up to 10,000 jobs, each an object with the arguments of weir.enqueue_job. Returns a row for
each, in order.';
