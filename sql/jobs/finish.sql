-- How one run ended, as a worker reports it to weir.finish_jobs.
create type weir_private.job_outcome as (
  job_id bigint,
  claim integer,
  outcome text,
  error text,
  reason text,
  run_at timestamptz,
  limit_key text collate "C",
  waits_for jsonb,
  result jsonb,
  exception text
);

-- The wait before the next attempt. It doubles each time, up to an hour or the first step if that
-- is longer. A quarter either way is left to chance, which spreads jobs that failed together.
create function weir_private.backoff_after(attempt integer, first_step interval) returns interval
language sql
return interval '1 second' * (0.75 + random() / 2) * least(
  extract(epoch from first_step)::float8 * 2 ^ least(attempt - 1, 60),
  greatest(extract(epoch from first_step)::float8, 3600));

-- Appends an error to a job's list, which keeps the last twenty. A long one loses its middle, since
-- the type and the place of an error stand at one end or the other.
create function weir_private.with_error(
  job weir_private.jobs, ending weir_private.job_outcome, at timestamptz
) returns jsonb language sql stable as $$
  select
    case when jsonb_array_length(job.errors) >= 20 then job.errors - 0
         else coalesce(job.errors, '[]') end
    || jsonb_strip_nulls(jsonb_build_object(
      'attempt', job.attempts, 'at', weir_private.utc_text(at), 'worker', job.worker,
      'started_at', weir_private.utc_text(job.started_at), 'exception', left(ending.exception, 250),
      'error', case when length(ending.error) > 8000
                    then left(ending.error, 3996) || E'\n[...]\n' || right(ending.error, 3997)
                    else coalesce(ending.error, 'no error was given') end))
$$;

-- The id of the twin that a replace or debounce call gave newer arguments than this job has, or
-- null. That twin may be waiting, running or over; only a cancelled one does not count.
create function weir_private.newer_twin(old weir_private.jobs) returns bigint
language plpgsql stable as $$
begin
  return (
    select j.job_id from weir_private.jobs j
    where j.dedupe_key = old.dedupe_key and j.job = old.job and j.replaced_at is not null
      and (j.replaced_at, j.job_id) > (coalesce(old.replaced_at, old.created_at), old.job_id)
      and weir_private.share_keys(j.belongs_to, old.belongs_to) and not j.cancel_requested
    order by j.replaced_at desc, j.job_id desc limit 1);
end
$$;

-- Applies any outcome but `completed` to a running job, which the caller has locked. If the outcome
-- waits for a limit, the caller must also close that gate.
create function weir_private.end_run(
  job weir_private.jobs, ending weir_private.job_outcome, at timestamptz
) returns void language plpgsql as $$
declare
  v_twin_id bigint;
begin
  if ending.outcome in ('failed', 'buried', 'lapsed') then
    job.errors := weir_private.with_error(job, ending, at);
  elsif ending.outcome in ('deferred', 'released') then
    job.attempts := job.attempts - 1;
  end if;

  job.cancel_requested := job.cancel_requested or ending.outcome = 'cancelled';
  if job.cancel_requested then
    job.phase := 'skipped';
    ending.reason := 'cancelled';
  elsif ending.outcome = 'skipped' then
    job.phase := 'skipped';
  elsif ending.outcome in ('deferred', 'released') then
    job.run_at := coalesce(ending.run_at, job.run_at);
  elsif ending.outcome = 'buried' or job.attempts >= job.max_attempts then
    job.phase := 'buried';
  elsif ending.outcome = 'failed' then
    job.run_at := greatest(
      weir_private.add_utc(at, weir_private.backoff_after(job.attempts, job.backoff)),
      ending.run_at);
  end if;

  -- A job that went back to wait could run after its newer twin, and its stale arguments would win.
  if job.phase = 'running' and job.dedupe_key is not null then
    v_twin_id := weir_private.newer_twin(job);
    if v_twin_id is not null then
      job.phase := 'skipped';
      ending.reason := format('superseded by job %s', v_twin_id);
    end if;
  end if;

  update weir_private.jobs j
  set phase = case when job.phase <> 'running' then job.phase
                   when ending.waits_for is not null then 'parked'
                   else weir_private.waiting_phase(job.run_at, at) end,
      finished_at = case when job.phase <> 'running' then at end,
      is_newly_buried = nullif(job.phase = 'buried', false),
      run_at = weir_private.valid_instant('run_at', job.run_at),
      attempts = job.attempts, errors = job.errors, reason = left(ending.reason, 1000),
      limit_key = coalesce(ending.limit_key, j.limit_key), claimed_until = null,
      recovered = j.recovered or ending.outcome = 'lapsed', cancel_requested = job.cancel_requested
  where j.job_id = job.job_id;
end
$$;

-- A JSON batch of claims, each with whatever it says of an outcome.
create function weir_private.parse_claims(argument text, items jsonb)
returns weir_private.job_outcome[] language plpgsql as $$
begin
  return array(
    select jsonb_populate_record(null::weir_private.job_outcome, item || jsonb_build_object(
      'job_id', weir_private.whole_number(item, 'job_id'),
      'claim', weir_private.whole_number(item, 'claim')))
    from jsonb_array_elements(weir_private.valid_batch(argument, items)) item);
end
$$;

-- Why a result cannot be stored, or null if it can. Its job completes all the same: an error would
-- fail the other outcomes of the batch, and a retry would do the job's work again.
create function weir_private.result_refusal(result jsonb) returns text
language sql stable
return case when octet_length(result::text) > 1048576 then format(
  'its result was not stored: it has %s bytes; the limit is 1048576', octet_length(result::text))
end;

-- A JSON batch as outcomes. Raises, with its position, for one that is incomplete.
create function weir_private.parse_outcomes(outcomes jsonb) returns weir_private.job_outcome[]
language plpgsql as $$
declare
  v_outcomes weir_private.job_outcome[] := weir_private.parse_claims('outcomes', outcomes);
begin
  perform weir_private.fail_at(
    'outcome', o.ordinality::integer, '22023',
    'it needs job_id, claim, and an outcome of completed, skipped, failed, buried, cancelled, '
    'deferred or released; waits_for needs a limit_key', null)
  from unnest(v_outcomes) with ordinality o
  where num_nulls(o.job_id, o.claim, o.outcome) > 0
     or o.outcome not in (
       'completed', 'skipped', 'failed', 'buried', 'cancelled', 'deferred', 'released')
     or (o.waits_for is not null and o.limit_key is null);
  return v_outcomes;
end
$$;

-- Applies outcomes other than `completed` one by one, and closes the gates that they wait at.
-- Returns the ids of the jobs whose claim still stood.
create function weir_private.end_runs(outcomes weir_private.job_outcome[], at timestamptz)
returns bigint[] language plpgsql as $$
declare
  v_outcome weir_private.job_outcome;
  v_job weir_private.jobs;
  v_ended bigint[];
begin
  foreach v_outcome in array outcomes loop
    select * into v_job from weir_private.jobs j where j.job_id = v_outcome.job_id for update;
    if v_job.claim = v_outcome.claim and v_job.claimed_until > at then
      perform weir_private.end_run(v_job, v_outcome, at);
      v_ended := v_ended || v_job.job_id;
    end if;
  end loop;

  -- Parking a whole backlog would hold up the worker's renewals, so the gates share one batch. What
  -- is left of a backlog meets the limit in its turn, and parks the next batch.
  perform weir_private.close_gate(
    closing.job, closing.limit_key, closing.queue, waits_for, 1000 / count(*) over (), at)
  from (
    select distinct on (j.job, j.limit_key, j.queue) j.job, j.limit_key, j.queue, o.waits_for
    from unnest(outcomes) o, lateral (
      select * from weir_private.jobs j where j.job_id = o.job_id limit 1) j
    where o.waits_for is not null and o.job_id = any (v_ended)
    order by j.job, j.limit_key, j.queue
  ) closing;
  return v_ended;
end
$$;

-- Makes the gates of these lease keys due now. A finished job has released its lease, so the jobs
-- behind it need not wait for the next look.
create function weir_private.nudge_gates(limit_keys text[], at timestamptz) returns void
language sql as $$
  update weir_private.job_gates set opens_at = at
  where ctid = any (array(
    select g.ctid from weir_private.job_gates g
    where g.limit_key = any (limit_keys) and g.waits_for ? 'lease' for update skip locked))
$$;

-- Locks the jobs whose claim still stands, and returns their ids. Each is looked up by itself,
-- since a join that was planned while the table was empty would read all of it.
create function weir_private.lock_claimed_jobs(claims weir_private.job_outcome[], at timestamptz)
returns bigint[] language plpgsql as $$
begin
  return array(
    select held.job_id from unnest(claims) c, lateral (
      select j.job_id from weir_private.jobs j
      where j.job_id = c.job_id and j.claim = c.claim and j.claimed_until > at
      for no key update) held);
end
$$;

create function weir.finish_jobs(outcomes jsonb) returns setof bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_outcomes weir_private.job_outcome[] := weir_private.parse_outcomes(outcomes);
  v_now timestamptz := weir_private.now();
  v_finished bigint[] := weir_private.lock_claimed_jobs(
    array(select o from unnest(v_outcomes) o where o.outcome = 'completed'), v_now);
  v_results jsonb := (
    select jsonb_object_agg(o.job_id, o.result) from unnest(v_outcomes) o
    where o.outcome = 'completed' and o.result is not null);
  v_reasons jsonb := (
    select jsonb_object_agg(o.job_id, left(o.reason, 1000)) from unnest(v_outcomes) o
    where o.outcome = 'completed' and o.result is null and o.reason is not null);
  v_limit_keys text[];
  v_groups bigint[];
  v_ended bigint[];
begin
  with completed as (
    update weir_private.jobs j
    set phase = 'completed', finished_at = v_now, claimed_until = null,
        reason = coalesce(
          weir_private.result_refusal(v_results -> j.job_id::text), v_reasons ->> j.job_id::text),
        result = case when weir_private.result_refusal(v_results -> j.job_id::text) is null
                      then v_results -> j.job_id::text end
    where j.job_id = any (v_finished)
    returning j.job_id, j.limit_key, j.group_id
  )
  select array_agg(job_id), array_agg(limit_key) filter (where limit_key is not null),
         array_agg(distinct group_id) filter (where group_id is not null)
  into v_finished, v_limit_keys, v_groups from completed;

  if v_finished is null or cardinality(v_finished) < cardinality(v_outcomes) then
    v_ended := weir_private.end_runs(
      array(select o from unnest(v_outcomes) o where o.outcome <> 'completed' order by o.job_id),
      v_now);
    v_groups := v_groups || weir_private.groups_of_ended(v_ended);
  end if;
  if v_groups <> '{}' then
    perform weir_private.review_groups(v_groups, v_now);
  end if;
  if v_limit_keys is not null then
    perform weir_private.nudge_gates(v_limit_keys, v_now);
  end if;
  return query select unnest(v_finished || v_ended);
end
$$;

comment on function weir.finish_jobs is
'Ends claims, and returns the ids of the jobs whose claim still stood. Each object has `job_id`,
`claim` and `outcome`: completed, with any `result` of up to 1 MiB, or the `reason` that it is
missing; skipped, with a `reason`; failed, or buried to fail for good, with an `error` and perhaps
the name of its `exception`; cancelled;
or deferred or released, which spend no attempt. A deferral or a failure may give `run_at`, or
`limit_key` and `waits_for`. A job that was asked to stop ends as cancelled, unless it completed.
One that would wait again is skipped if a replace or debounce call has made a newer twin.';
