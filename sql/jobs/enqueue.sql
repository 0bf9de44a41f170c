create type weir.enqueue_result as (
  job_id bigint,
  created boolean
);

comment on type weir.enqueue_result is
'`created` is false if the call was folded into a waiting job with its name and `dedupe_key`.';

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
  job.priority := coalesce(job.priority, 0);
  return job;
end
$$;

-- The phase of a waiting job that is due at `run_at`.
create function weir_private.waiting_phase(run_at timestamptz, at timestamptz)
returns weir_private.job_phase language sql immutable
return case when run_at <= at then 'ready'::weir_private.job_phase else 'scheduled' end;

-- Returns what to do with a duplicate, or raises if it is unknown or there is no key to go by.
create function weir_private.valid_on_duplicate(on_duplicate text, dedupe_key text) returns text
language plpgsql as $$
begin
  if on_duplicate not in ('keep', 'replace', 'debounce') then
    perform weir_private.bad_argument('invalid_on_duplicate', format(
      'on_duplicate must be keep, replace or debounce, not %s', weir_private.quoted(on_duplicate)));
  elsif on_duplicate <> 'keep' and dedupe_key is null then
    perform weir_private.bad_argument(
      'invalid_on_duplicate', format('on_duplicate is %s, which needs a dedupe_key', on_duplicate));
  end if;
  return coalesce(on_duplicate, 'keep');
end
$$;

-- Each role has its own dedupe keys, or one could rewrite, put off or stand in for another's job.
-- A job from before format 3 belongs to no role, and shares its key with all.
create function weir_private.share_keys(one_role text, other_role text) returns boolean
language sql immutable
return (one_role = other_role) is not false;

-- Folds a new job into its twin, the waiting job with its name, role and dedupe key, and returns
-- the twin's id, or null if there is none. The twin stays locked, which keeps workers off it until
-- the caller's changes are there for it to see.
create function weir_private.fold_job(new weir_private.jobs, on_duplicate text, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_twin weir_private.jobs;
begin
  -- Callers that would change nothing share the lock, and so need not wait for one another.
  if on_duplicate = 'keep' then
    select j.job_id into v_twin.job_id from weir_private.jobs j
    where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
      and weir_private.share_keys(j.belongs_to, new.belongs_to)
      and j.run_at <= new.run_at and j.priority >= new.priority
    limit 1 for share;
    if found then
      return v_twin.job_id;
    end if;
  end if;

  -- A job that came back from a run may wait beside a newer twin. The newer one takes the change.
  select * into v_twin from weir_private.jobs j
  where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
    and weir_private.share_keys(j.belongs_to, new.belongs_to)
  order by j.claim limit 1 for no key update;
  if not found then
    return null;
  end if;

  if on_duplicate <> 'debounce' then
    new.run_at := least(new.run_at, v_twin.run_at);
  end if;
  if on_duplicate <> 'keep' then
    -- The attempts that were spent, and the limit that was met, belong to the old arguments.
    v_twin.args := new.args;
    v_twin.attempts := 0;
    v_twin.limit_key := new.limit_key;
    v_twin.replaced_at := at;
  end if;
  update weir_private.jobs j
  set args = v_twin.args, attempts = v_twin.attempts, limit_key = v_twin.limit_key,
      run_at = new.run_at, priority = greatest(j.priority, new.priority),
      replaced_at = v_twin.replaced_at,
      phase = case when j.phase = 'parked' and j.limit_key = v_twin.limit_key then j.phase
                   else weir_private.waiting_phase(new.run_at, at) end
  where j.job_id = v_twin.job_id;
  return v_twin.job_id;
end
$$;

-- The trace context that the transaction has set, or null. A malformed one is dropped, since
-- telemetry must never fail an enqueue.
create function weir_private.traceparent() returns text language sql stable
return substring(
  current_setting('pgweir.traceparent', true), '^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$'
);

-- Validates a job, and inserts it or folds it into its twin. No notice goes to workers, since
-- NOTIFY makes commits take turns across the whole server, and rules out PREPARE TRANSACTION.
create function weir_private.insert_job(
  new weir_private.jobs, at timestamptz, on_duplicate text default null
) returns weir.enqueue_result language plpgsql as $$
declare
  v_result weir.enqueue_result;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  new := weir_private.valid_job(new, at);
  new.belongs_to := coalesce(new.belongs_to, current_user);  -- pgweir's own are the installer's
  on_duplicate := weir_private.valid_on_duplicate(on_duplicate, new.dedupe_key);
  -- A rival may insert the same dedupe key between the look and the insert; then look again.
  loop
    if new.dedupe_key is not null then
      v_result.job_id := weir_private.fold_job(new, on_duplicate, at);
      if v_result.job_id is not null then
        v_result.created := false;
        return v_result;
      end if;
    end if;

    insert into weir_private.jobs as j (
      job, args, queue, priority, run_at, max_attempts, backoff, dedupe_key, limit_key, phase,
      created_at, replaced_at, traceparent, belongs_to)
    values (
      new.job, new.args, new.queue, new.priority, new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.waiting_phase(new.run_at, at), at,
      case when on_duplicate <> 'keep' then at end, weir_private.traceparent(), new.belongs_to)
    on conflict (dedupe_key, job, belongs_to)
      where dedupe_key is not null and phase <= 'ready' and claim = 0 do nothing
    returning j.job_id into v_result.job_id;
    if found then
      v_result.created := true;
      return v_result;
    end if;
  end loop;
end
$$;

create function weir_private.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text, caller name
) returns weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key;
  v_job.belongs_to := weir_private.level_holder(caller);
  return weir_private.insert_job(v_job, weir_private.now(), on_duplicate);
end
$$;

-- weir.enqueue_job, with the role that called it.
create function weir_caller.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text
) returns weir.enqueue_result language sql
return weir_private.enqueue_job(
  job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate,
  current_user);

create function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default 'default',
  priority integer default 0,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null,
  on_duplicate text default 'keep'
) returns setof weir.enqueue_result language plpgsql rows 1 as $$
begin
  return next weir_caller.enqueue_job(
    job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate);
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`max_attempts` and `backoff` default to what the worker has for the job, or else to 3 and 2 seconds.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be. If the
role has a job with this name and `dedupe_key` waiting, none is added, and that one gets the higher
priority. With an `on_duplicate` of keep it also gets the earlier time; with replace, the earlier
time and the new arguments; with debounce, the new time and the new arguments.';

-- One object of a JSON batch as a job, which valid_job has yet to check.
create function weir_private.parse_job(item jsonb) returns weir_private.jobs
language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  item := weir_private.valid_item(item, array[
    'job', 'args', 'queue', 'priority', 'run_at', 'max_attempts', 'dedupe_key', 'backoff',
    'limit_key', 'on_duplicate']);
  v_job := jsonb_populate_record(v_job, item - '{priority,max_attempts,backoff}'::text[]);
  v_job.priority := weir_private.whole_number(item, 'priority');
  v_job.max_attempts := weir_private.whole_number(item, 'max_attempts');
  if item ? 'backoff' then
    v_job.backoff := weir.parse_duration(item ->> 'backoff');
  end if;
  return v_job;
end
$$;

create function weir_private.enqueue_jobs(jobs jsonb, caller name) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set timezone = 'UTC' set datestyle = 'ISO, YMD' :by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_role text := weir_private.level_holder(caller);
  v_item jsonb;
  v_job weir_private.jobs;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    v_job := weir_private.parse_job(v_item);
    v_job.belongs_to := v_role;
    return next weir_private.insert_job(v_job, v_now, v_item ->> 'on_duplicate');
  end loop;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

create function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result language sql
return weir_private.enqueue_jobs(jobs, current_user);

comment on function weir.enqueue_jobs is
'Adds up to 10,000 jobs, each an object with the arguments of weir.enqueue_job. Returns a row for
each, in order.';
