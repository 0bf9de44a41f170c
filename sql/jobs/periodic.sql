-- Schedules, and their ticks. One that is declared in code ticks while some worker declares it. One
-- that is set at run time is ticked by any worker.
create table weir_private.periodic_jobs (
  name text collate "C" primary key,
  cron text not null,
  time_zone text not null,
  job jsonb not null,  -- an item for weir.enqueue_jobs
  seen_at timestamptz,  -- when a worker last declared it as it stands; null if set at run time
  next_tick_at timestamptz,  -- null while it is paused
  last_tick_at timestamptz,
  last_job_id bigint,
  max_delay interval,
  is_paused boolean not null default false,
  missed_since timestamptz,  -- when a running worker found that none declares it any more
  belongs_to text collate "C",  -- null for one that is declared, which is the installing role's
  constraint a_tick_has_its_job check ((last_tick_at is null) = (last_job_id is null))
);

create index periodic_jobs_due on weir_private.periodic_jobs (next_tick_at) where seen_at is null;

create index periodic_jobs_declared on weir_private.periodic_jobs (seen_at)
where seen_at is not null and missed_since is null;

create view weir.periodic_jobs as
select
  name, job ->> 'job' as job, cron, time_zone,
  case
    when weir_private.may_handle(current_user, coalesce(belongs_to, ''))
      then coalesce(job -> 'args', '{}')
  end as args,
  next_tick_at, last_tick_at, last_job_id, seen_at, max_delay, is_paused, belongs_to
from weir_private.periodic_jobs;

comment on view weir.periodic_jobs is
'All schedules. `seen_at` is null for one that was set at run time. Any other has no worker, and
does not tick, if that is over a minute old. `args` shows only to the role in `belongs_to` and to
the manage level.';

-- Enqueues one job for all the ticks that are due, unless even the last is too late, and moves on.
-- The caller has locked the schedule.
create function weir_private.tick(schedule weir_private.periodic_jobs, at timestamptz) returns void
language plpgsql as $$
declare
  v_too_late timestamptz :=
    weir_private.add_utc(at, -schedule.max_delay) - interval '1 microsecond';
  v_job weir_private.jobs := weir_private.parse_job(schedule.job);
begin
  if v_too_late is null or schedule.next_tick_at > v_too_late
    or weir.next_tick(schedule.cron, schedule.time_zone, v_too_late) <= at
  then
    v_job.belongs_to := schedule.belongs_to;
    schedule.last_job_id :=
      (weir_private.insert_job(v_job, at, schedule.job ->> 'on_duplicate')).job_id;
    schedule.last_tick_at := at;
  end if;
  update weir_private.periodic_jobs p
  set next_tick_at = weir.next_tick(p.cron, p.time_zone, at), last_tick_at = schedule.last_tick_at,
      last_job_id = schedule.last_job_id
  where p.name = schedule.name;
end
$$;

create function weir.tick_periodic_jobs() returns double precision
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_due weir_private.periodic_jobs[] := array(
    select p from weir_private.periodic_jobs p where p.seen_at is null and p.next_tick_at <= v_now
    order by p.next_tick_at limit 200 for update skip locked);
begin
  perform weir_private.tick(schedule, v_now) from unnest(v_due) schedule;
  update weir_private.periodic_jobs set missed_since = v_now
  where name = any (array(
    select p.name from weir_private.periodic_jobs p
    where p.seen_at < v_now - interval '1 minute' and p.missed_since is null
    for update skip locked));
  return case when cardinality(v_due) = 200 then 0 else extract(epoch from (
    select p.next_tick_at from weir_private.periodic_jobs p
    where p.seen_at is null and p.next_tick_at > v_now order by p.next_tick_at limit 1
  ) - v_now) end;
end
$$;

comment on function weir.tick_periodic_jobs is
'Enqueues a batch of the due ticks of schedules that were set at run time, each for one caller only.
Returns the seconds until the next is due, or null. Every worker calls it then, and once a second.';
