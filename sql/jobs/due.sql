-- What time alone makes ready. Each queue and name is looked at by itself, so that the backlog of
-- one neither slows the workers of another nor stands in front of its jobs.

-- Ends up to 1,000 runs whose claim has lapsed, and returns how many. Each has spent its attempt,
-- so a job that kills every worker ends up buried.
create function weir_private.recover_jobs(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_job weir_private.jobs;
  v_outcome weir_private.job_outcome;
  v_ids bigint[] := array[]::bigint[];
begin
  for v_job in
    select * from weir_private.jobs where phase = 'running' and claimed_until <= at
    limit 1000 for update skip locked
  loop
    v_outcome.outcome := 'lapsed';
    v_outcome.error := format('the claim of worker %s lapsed', weir_private.quoted(v_job.worker));
    perform weir_private.end_run(v_job, v_outcome, at);
    v_ids := v_ids || v_job.job_id;
  end loop;
  if v_ids <> '{}' then
    perform weir_private.review_groups(weir_private.groups_of_ended(v_ids), at);
  end if;
  return cardinality(v_ids);
end
$$;

-- Whether a worker with these queues and job names takes such a job. A null list means all.
create function weir_private.is_served(queue text, job text, queues text[], jobs text[])
returns boolean language sql immutable
return (queues is null or queue = any (queues)) and (jobs is null or job = any (jobs));

-- Each queue and name that has scheduled jobs, with its earliest time, in one index lookup each.
create function weir_private.scheduled_kinds()
returns table (queue text, job text, due_at timestamptz) language sql stable as $$
  with recursive hops (queue, job, due_at) as (
    values ('' collate "C", '' collate "C", null::timestamptz)
    union all
    select next.* from hops, lateral (
      select j.queue, j.job, j.run_at from weir_private.jobs j
      where j.phase = 'scheduled' and (j.queue, j.job) > (hops.queue, hops.job)
      order by j.queue, j.job, j.run_at limit 1) next
  )
  select * from hops where queue <> ''
$$;

-- The same for gates.
create function weir_private.gated_kinds()
returns table (queue text, job text, due_at timestamptz) language sql stable as $$
  with recursive hops (queue, job, due_at) as (
    values ('' collate "C", '' collate "C", null::timestamptz)
    union all
    select next.* from hops, lateral (
      select g.queue, g.job, g.opens_at from weir_private.job_gates g
      where isfinite(g.opens_at) and (g.queue, g.job) > (hops.queue, hops.job)
      order by g.queue, g.job, g.opens_at limit 1) next
  )
  select * from hops where queue <> ''
$$;

-- When time alone may next make a job ready for a worker with these queues and job names.
create function weir_private.next_due(queues text[], jobs text[]) returns timestamptz
language plpgsql stable as $$
begin
  return least(
    (select min(j.claimed_until) from weir_private.jobs j where j.phase = 'running'),
    (select min(k.due_at) from weir_private.scheduled_kinds() k
     where weir_private.is_served(k.queue, k.job, queues, jobs)),
    (select min(k.due_at) from weir_private.gated_kinds() k
     where weir_private.is_served(k.queue, k.job, queues, jobs)));
end
$$;

-- Opens up to 100 due gates of one queue and name, which let out up to `max_jobs` between them.
create function weir_private.open_due_gates(queue text, job text, max_jobs bigint, at timestamptz)
returns void language plpgsql as $$
declare
  v_gate weir_private.job_gates;
begin
  for v_gate in
    select * from weir_private.job_gates g
    where g.queue = open_due_gates.queue and g.job = open_due_gates.job
      and isfinite(g.opens_at) and g.opens_at <= at
    order by g.opens_at limit 100 for update skip locked
  loop
    max_jobs := max_jobs - weir_private.open_gate(v_gate, max_jobs, at);
    exit when max_jobs = 0;
  end loop;
end
$$;

-- Makes ready a batch of the jobs that time has freed: those with a lapsed claim, those whose
-- `run_at` has come, and those at a gate that is due to open. The kinds that are due share a batch.
create function weir_private.ready_due_jobs(queues text[], jobs text[], at timestamptz) returns void
language plpgsql as $$
begin
  perform weir_private.recover_jobs(at);

  update weir_private.jobs scheduled set phase = 'ready'
  where scheduled.job_id = any (array(
    select due.job_id
    from (
      select k.queue, k.job, 1 + 999 / count(*) over () as share
      from weir_private.scheduled_kinds() k
      where k.due_at <= at and weir_private.is_served(k.queue, k.job, queues, jobs)) kind
    cross join lateral (
      select j.job_id from weir_private.jobs j
      where j.phase = 'scheduled' and j.queue = kind.queue and j.job = kind.job and j.run_at <= at
      order by j.run_at limit kind.share for update skip locked) due));

  perform weir_private.open_due_gates(k.queue, k.job, 1 + 999 / count(*) over (), at)
  from weir_private.gated_kinds() k
  where k.due_at <= at and weir_private.is_served(k.queue, k.job, queues, jobs);
end
$$;

create function weir.seconds_to_next_job(queues text[] default null, jobs text[] default null)
returns double precision
language sql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
  select extract(epoch from weir_private.next_due(queues, jobs) - weir_private.now())
$$;

comment on function weir.seconds_to_next_job is
'How long until time alone could give a worker a job; null if it never could. New jobs are not
announced, so an idle worker also calls weir.claim_jobs, about ten times a second.';
