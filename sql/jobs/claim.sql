create type weir.claimed_job as (
  job_id bigint,
  claim integer,
  job text,
  args jsonb,
  queue text,
  attempt integer,
  max_attempts integer,
  recovered boolean,
  traceparent text,
  tracestate text,
  group_id bigint,
  arg_notes jsonb
);

comment on type weir.claimed_job is
'`claim` must be handed back to renew or finish the job. `recovered` says that an earlier claim
lapsed, so the job may have run in part. `traceparent` and `tracestate` are the settings of those
names under `pgweir.`, as they stood at the enqueue. `group_id` is the group that the job is a
member of, or follows.';

-- Each queue and name that has ready jobs. DISTINCT would read every ready job, so this makes one
-- index lookup for each pair.
create function weir_private.ready_kinds() returns table (queue text, job text)
language sql stable as $$
  with recursive hops (queue, job) as (
    values ('' collate "C", '' collate "C")
    union all
    select next.* from hops, lateral (
      select j.queue, j.job from weir_private.jobs j
      where j.phase = 'ready' and (j.queue, j.job) > (hops.queue, hops.job)
      order by j.queue, j.job limit 1) next
  )
  select * from hops where queue <> ''
$$;

-- The ids of the next `depth` ready jobs that a worker serves. Each queue and name is read by
-- itself, so a backlog of others costs nothing.
create function weir_private.first_in_line(queues text[], jobs text[], depth bigint)
returns setof bigint language sql stable as $$
  select next.job_id
  from weir_private.ready_kinds() kind
  cross join lateral (
    select j.job_id, j.priority, j.run_at from weir_private.jobs j
    where j.phase = 'ready' and j.queue = kind.queue and j.job = kind.job
    order by j.priority desc, j.run_at, j.job_id limit depth) next
  where weir_private.is_served(kind.queue, kind.job, queues, jobs)
    and not exists (select from weir_private.paused_queues p where p.queue = kind.queue)
  order by next.priority desc, next.run_at, next.job_id limit depth
$$;

-- Locks up to `wanted` ready jobs and returns their ids. It looks further down the line while other
-- workers hold the front.
create function weir_private.lock_next_jobs(queues text[], jobs text[], wanted bigint)
returns bigint[] language plpgsql as $$
declare
  v_depth bigint := wanted;
  v_line bigint[];
  v_locked bigint[];
begin
  loop
    v_line := array(select * from weir_private.first_in_line(queues, jobs, v_depth));
    v_locked := array(
      select free.job_id from unnest(v_line) id, lateral (
        -- A plan cached while the table was empty could scan the whole index of ready jobs for
        -- each id. Comparing the phase as text rules that index out, and leaves the primary key.
        select j.job_id from weir_private.jobs j where j.job_id = id and j.phase::text = 'ready'
        for update skip locked) free
      limit wanted);
    exit when cardinality(v_locked) = wanted or cardinality(v_line) < v_depth;
    v_depth := v_depth * 4;
  end loop;
  return v_locked;
end
$$;

create function weir.claim_jobs(
  worker text,
  max_jobs integer default 1,
  ttl interval default '30 seconds',
  queues text[] default null,
  jobs text[] default null,
  defaults jsonb default null
) returns setof weir.claimed_job
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_worker text := weir_private.valid_key('worker', worker);
  v_count bigint := weir_private.valid_number('max_jobs', max_jobs, 1, 10000);
  v_now timestamptz := weir_private.now();
  v_until timestamptz := weir_private.add_utc(v_now, weir_private.valid_duration('ttl', ttl));
  v_ids bigint[];
begin
  if weir_private.next_due(queues, jobs) <= v_now then
    perform weir_private.ready_due_jobs(queues, jobs, v_now);
  end if;
  v_ids := weir_private.lock_next_jobs(queues collate "C", jobs, v_count);

  return query
  update weir_private.jobs j
  set phase = 'running', claim = j.claim + 1, attempts = j.attempts + 1, worker = v_worker,
      started_at = v_now, claimed_until = v_until, progress = null,
      max_attempts = coalesce(
        j.max_attempts, weir_private.whole_number(defaults -> j.job, 'max_attempts'),
        (select d.max_attempts from weir_private.declared_jobs d where d.job = j.job), 3),
      backoff = coalesce(
        j.backoff, weir.parse_duration(defaults -> j.job ->> 'backoff'),
        (select d.backoff from weir_private.declared_jobs d where d.job = j.job), '2 seconds')
  where j.job_id = any (v_ids)
  returning j.job_id, j.claim, j.job collate "default", j.args, j.queue collate "default",
            j.attempts, j.max_attempts, j.recovered, j.traceparent, j.tracestate,
            coalesce(j.group_id, j.follows_group), j.arg_notes;
end
$$;

comment on function weir.claim_jobs is
'Claims due jobs for `ttl`, from the named queues and of the named kinds; null means all. Each claim
spends an attempt. `defaults` maps a job''s name to the `max_attempts` and `backoff` that it gets if
it was enqueued without, in place of those of weir.declare_jobs.';

create function weir.has_jobs(queues text[] default null, jobs text[] default null) returns boolean
language sql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
  select exists (
    select from (
      select k.queue, k.job from weir_private.ready_kinds() k
      union all
      select k.queue, k.job from weir_private.scheduled_kinds() k
      union all
      select j.queue, j.job from weir_private.jobs j where j.phase = 'running'
      union all
      select k.queue, k.job from weir_private.gated_kinds() k, lateral (
        select from weir_private.job_gates g, lateral (
          select from weir_private.jobs j
          where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked')
          limit 1) parked
        where g.queue = k.queue and g.job = k.job and isfinite(g.opens_at) limit 1) occupied
    ) kind
    where weir_private.is_served(kind.queue, kind.job, queues, jobs))
$$;

comment on function weir.has_jobs is
'Whether any job of these queues and names is pending or running; null means all.';
