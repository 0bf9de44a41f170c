create type weir.enqueue_result as (
  job_id bigint,
  created boolean
);

comment on type weir.enqueue_result is
'`created` is false if the call was folded into a waiting job with its name and `dedupe_key`.';

-- Fills in what a worker has declared for a job of this name, where the enqueue did not say.
create function weir_private.with_declared_options(job weir_private.jobs) returns weir_private.jobs
language plpgsql as $$
declare
  v_declared weir_private.declared_jobs;
begin
  select * into v_declared from weir_private.declared_jobs d where d.job = ($1).job;
  job.lacks_queue := nullif(not found and job.queue is null, false);
  job.lacks_priority := nullif(not found and job.priority is null, false);
  job.queue := coalesce(job.queue, v_declared.queue);
  job.priority := coalesce(job.priority, v_declared.priority);
  job.max_attempts := coalesce(job.max_attempts, v_declared.max_attempts);
  job.backoff := coalesce(job.backoff, v_declared.backoff);
  return job;
end
$$;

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
  if job.arg_notes is not null then
    perform weir_private.valid_document('arg_notes', job.arg_notes, 4194304);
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

-- The trace context that the transaction has set, or null. A malformed one is dropped, since
-- telemetry must never fail an enqueue.
create function weir_private.traceparent() returns text language sql stable
return substring(
  current_setting('pgweir.traceparent', true), '^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$'
);

create function weir_private.tracestate() returns text language sql stable
return case when length(current_setting('pgweir.tracestate', true)) between 1 and 512
            then current_setting('pgweir.tracestate', true) end;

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
  new := weir_private.valid_job(weir_private.with_declared_options(new), at);
  new.belongs_to := coalesce(new.belongs_to, current_user);  -- pgweir's own are the installer's
  on_duplicate := weir_private.valid_on_duplicate(on_duplicate, new.dedupe_key);
  if new.group_id is not null then
    perform weir_private.join_group(new.group_id, new.belongs_to::name);
    -- Folded into a job from outside, a member would be lost to its group.
    new.dedupe_key := format('group %s: ', new.group_id) || new.dedupe_key;
  end if;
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
      created_at, replaced_at, traceparent, tracestate, belongs_to, group_id, follows_group,
      lacks_queue, lacks_priority, arg_notes)
    values (
      new.job, new.args, new.queue, new.priority, new.run_at, new.max_attempts,
      new.backoff, new.dedupe_key, new.limit_key, weir_private.waiting_phase(new.run_at, at), at,
      case when on_duplicate <> 'keep' then at end, weir_private.traceparent(),
      weir_private.tracestate(), new.belongs_to, new.group_id, new.follows_group, new.lacks_queue,
      new.lacks_priority, new.arg_notes)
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
  dedupe_key text, backoff interval, limit_key text, on_duplicate text, group_id bigint,
  arg_notes jsonb, caller name
) returns weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_job weir_private.jobs;
begin
  select job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, group_id,
         arg_notes
  into v_job.job, v_job.args, v_job.queue, v_job.priority, v_job.run_at, v_job.max_attempts,
       v_job.dedupe_key, v_job.backoff, v_job.limit_key, v_job.group_id, v_job.arg_notes;
  v_job.belongs_to := weir_private.level_holder(caller);
  return weir_private.insert_job(v_job, weir_private.now(), on_duplicate);
end
$$;

-- weir.enqueue_job, with the role that called it.
create function weir_caller.enqueue_job(
  job text, args jsonb, queue text, priority integer, run_at timestamptz, max_attempts integer,
  dedupe_key text, backoff interval, limit_key text, on_duplicate text, group_id bigint,
  arg_notes jsonb
) returns weir.enqueue_result language sql
return weir_private.enqueue_job(
  job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate,
  group_id, arg_notes, current_user);

create function weir.enqueue_job(
  job text,
  args jsonb default '{}',
  queue text default null,
  priority integer default null,
  run_at timestamptz default null,
  max_attempts integer default null,
  dedupe_key text default null,
  backoff interval default null,
  limit_key text default null,
  on_duplicate text default 'keep',
  group_id bigint default null,
  arg_notes jsonb default null
) returns setof weir.enqueue_result language plpgsql rows 1 as $$
begin
  return next weir_caller.enqueue_job(
    job, args, queue, priority, run_at, max_attempts, dedupe_key, backoff, limit_key, on_duplicate,
    group_id, arg_notes);
end
$$;

comment on function weir.enqueue_job is
'Adds a job, which workers see when the transaction commits. A higher `priority` runs first.
`queue`, `priority`, `max_attempts` and `backoff` default to what workers have declared for the job,
or else to default, 0, 3 and 2 seconds. `arg_notes` is handed to the worker, for a client''s use.
`limit_key` groups jobs that the same limit would hold up; a worker fills it in if need be. If the
role has a job with this name and `dedupe_key` waiting, none is added, and that one gets the higher
priority. With an `on_duplicate` of keep it also gets the earlier time; with replace, the earlier
time and the new arguments; with debounce, the new time and the new arguments.';
