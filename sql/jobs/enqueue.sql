create type weir.enqueue_result as (
  job_id bigint,
  created boolean
);

comment on type weir.enqueue_result is
'`created` is false if the call was folded into a waiting job with the same `dedupe_key`.';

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

create function weir_private.phase_at(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready' else 'scheduled' end::weir_private.job_phase;

-- Sent at commit, once per transaction. Workers also poll, so it only makes them quicker.
create function weir_private.wake_workers() returns void
language sql as $$ select pg_notify('weir_jobs', '') $$;

create function weir_private.insert_job(new weir_private.jobs, at timestamptz)
returns weir.enqueue_result language plpgsql as $$
declare
  v_id bigint;
begin
  new := weir_private.valid_job(new, at);
  loop
    if new.dedupe_key is not null then
      -- The lock keeps workers off the job until the caller's changes are there for it to see.
      select j.job_id into v_id from weir_private.jobs j
      where j.dedupe_key = new.dedupe_key and j.phase <= 'ready' limit 1 for share;
      if found then
        return (v_id, false);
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
    returning j.job_id into v_id;
    if found then
      return (v_id, true);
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
) returns weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key;
  perform weir_private.wake_workers();
  return weir_private.insert_job(v_job, weir_private.now());
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`max_attempts` and `backoff` default to what the worker has for the job, or else to 3 and 2 seconds.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be.';

create function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set timezone = 'UTC' set datestyle = 'ISO, YMD'
set intervalstyle = 'postgres' as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    v_item := weir_private.valid_item(
      v_item, '{job,args,queue,priority,run_at,max_attempts,dedupe_key,backoff,limit_key}');
    return next weir_private.insert_job(
      jsonb_populate_record(null::weir_private.jobs, v_item), v_now);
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
