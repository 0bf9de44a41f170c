-- A job's declared options, which hold wherever it is enqueued. See with_declared_options.

create view weir.declared_jobs as
select job, queue, priority, max_attempts, backoff, declared_at from weir_private.declared_jobs;

comment on view weir.declared_jobs is
'The options that each job gets unless its enqueue says otherwise. Null is the queue''s default.';

-- Gives their declared queue and priority to the waiting jobs that were enqueued before any worker
-- had declared them, as on a first deploy.
create function weir_private.place_early_jobs(declared weir_private.declared_jobs) returns void
language sql as $$
  update weir_private.jobs j
  set queue = coalesce(case when j.lacks_queue then declared.queue end, j.queue),
      priority = coalesce(case when j.lacks_priority then declared.priority end, j.priority),
      lacks_queue = null, lacks_priority = null
  where j.job_id = any (array(
    select early.job_id from weir_private.jobs early
    where early.job = declared.job and (early.lacks_queue or early.lacks_priority)
      and (early.phase = 'ready' or early.phase = 'scheduled')
    for no key update skip locked))
$$;

create function weir.declare_jobs(jobs jsonb, starting boolean default true) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_job weir_private.jobs;
  v_item jsonb;
  v_declared weir_private.declared_jobs;
begin
  for v_item in
    select item from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) item
    order by item ->> 'job' collate "C"
  loop
    v_job := weir_private.parse_job(
      weir_private.valid_item(v_item, '{job,queue,priority,max_attempts,backoff}'));
    perform weir_private.valid_job(v_job, v_now);
    insert into weir_private.declared_jobs as d (
      job, queue, priority, max_attempts, backoff, declared_at)
    values (v_job.job, v_job.queue, v_job.priority, v_job.max_attempts, v_job.backoff, v_now)
    on conflict (job) do update
    set queue = v_job.queue, priority = v_job.priority, max_attempts = v_job.max_attempts,
        backoff = v_job.backoff, declared_at = v_now
    where starting or d.declared_at < v_now - interval '1 minute'
      or (d.queue, d.priority, d.max_attempts, d.backoff)
         is not distinct from (v_job.queue, v_job.priority, v_job.max_attempts, v_job.backoff)
    returning d.* into v_declared;
    if v_declared.queue is not null or v_declared.priority is not null then
      perform weir_private.place_early_jobs(v_declared);
    end if;
  end loop;
end
$$;

comment on function weir.declare_jobs is
'A worker calls this when it starts, with an object for each of its jobs: `job`, and any of `queue`,
`priority`, `max_attempts` and `backoff`. Every enqueue then uses those unless it says otherwise.
It calls it again every 15 seconds without `starting`, which replaces other options only once nobody
has declared those for a minute.';
