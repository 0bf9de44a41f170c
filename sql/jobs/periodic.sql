-- Workers read cron expressions, each with its language's library, and say when the next tick is.
-- Whose schedule holds, whether a tick is due and who enqueues it are decided here.
create table weir_private.periodic_jobs (
  name text collate "C" primary key,
  cron text not null,
  time_zone text not null,
  job jsonb not null,  -- an item for weir.enqueue_jobs
  changed_at timestamptz not null,
  seen_at timestamptz not null,  -- when a worker last declared it as it stands
  next_tick_at timestamptz,  -- null from a change of schedule until a worker has worked it out
  last_tick_at timestamptz,
  last_job_id bigint,
  constraint a_tick_has_its_job check ((last_tick_at is null) = (last_job_id is null))
);

create view weir.periodic_jobs as
select
  name, job ->> 'job' as job, cron, time_zone,
  case when weir_private.can_manage(current_user) then coalesce(job -> 'args', '{}') end as args,
  next_tick_at, last_tick_at, last_job_id, seen_at
from weir_private.periodic_jobs;

comment on view weir.periodic_jobs is
'The schedules that workers have declared. One whose `seen_at` is over a minute old has no worker,
and does not tick. `args` is null below the manage level.';

create type weir.periodic_turn as (
  name text,
  tick_after timestamptz,
  seconds_left double precision
);

comment on type weir.periodic_turn is
'If `tick_after` is set, call weir.tick_periodic_job with the first tick after it. If not, the next
tick is `seconds_left` away.';

-- One object of a JSON batch as a schedule that was declared at this instant.
create function weir_private.parse_periodic_job(item jsonb, at timestamptz)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_new weir_private.periodic_jobs;
begin
  item := weir_private.valid_item(item, '{name,cron,time_zone,job}');
  v_new.name := weir_private.valid_key('name', item ->> 'name');
  v_new.cron := weir_private.valid_key('cron', item ->> 'cron');
  v_new.time_zone := weir_private.valid_key('time_zone', coalesce(item ->> 'time_zone', 'UTC'));
  v_new.job := item -> 'job';
  v_new.seen_at := at;
  perform weir_private.valid_job(weir_private.parse_job(v_new.job), at),
          weir_private.valid_on_duplicate(v_new.job ->> 'on_duplicate', v_new.job ->> 'dedupe_key');
  return v_new;
end
$$;

-- Stores a declaration, and returns the schedule that then holds. Old and new workers disagree
-- during a deploy, and would undo each other's changes at every look. So a different schedule is
-- replaced only by a worker that is starting, or once its own workers have gone.
create function weir_private.store_periodic_job(new weir_private.periodic_jobs, starting boolean)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_stored weir_private.periodic_jobs;
begin
  select * into v_stored from weir_private.periodic_jobs p where p.name = new.name;
  if not starting and v_stored.seen_at > new.seen_at - interval '10 seconds' then
    return v_stored;
  end if;

  insert into weir_private.periodic_jobs as p (name, cron, time_zone, job, changed_at, seen_at)
  values (new.name, new.cron, new.time_zone, new.job, new.seen_at, new.seen_at)
  on conflict on constraint periodic_jobs_pkey do update
  set cron = new.cron, time_zone = new.time_zone, job = new.job, seen_at = new.seen_at,
      changed_at = case when p.cron = new.cron and p.time_zone = new.time_zone then p.changed_at
                        else greatest(new.seen_at, p.last_tick_at) end,
      -- A tick that the old schedule still owes is kept.
      next_tick_at = case when p.cron = new.cron and p.time_zone = new.time_zone
                            or p.next_tick_at <= new.seen_at then p.next_tick_at end
  where starting or p.seen_at < new.seen_at - interval '1 minute'
     or (p.cron = new.cron and p.time_zone = new.time_zone and p.job = new.job);

  select * into v_stored from weir_private.periodic_jobs p where p.name = new.name;
  return v_stored;
end
$$;

create function weir.declare_periodic_jobs(schedules jsonb, starting boolean default false)
returns setof weir.periodic_turn
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_new weir_private.periodic_jobs;
  v_stored weir_private.periodic_jobs;
  v_turn weir.periodic_turn;
begin
  for v_item in
    select item from jsonb_array_elements(weir_private.valid_batch('schedules', schedules)) item
    order by item ->> 'name' collate "C"
  loop
    v_new := weir_private.parse_periodic_job(v_item, v_now);
    v_stored := weir_private.store_periodic_job(v_new, coalesce(starting, false));
    continue when v_stored.cron <> v_new.cron or v_stored.time_zone <> v_new.time_zone;
    v_turn.name := v_stored.name;
    v_turn.tick_after := case when v_stored.next_tick_at is null then v_stored.changed_at
                              when v_stored.next_tick_at <= v_now then v_now end;
    v_turn.seconds_left := greatest(extract(epoch from v_stored.next_tick_at - v_now), 0);
    return next v_turn;
  end loop;
end
$$;

comment on function weir.declare_periodic_jobs is
'A worker calls this about once a second with its schedules, each an object with `name`, `cron`,
`time_zone` and a `job` as for weir.enqueue_jobs. It passes `starting` the first time, which makes
its schedules replace others of their names. Returns a row for each of its schedules that holds.';

create function weir.tick_periodic_job(
  name text, cron text, time_zone text, next_tick_at timestamptz
) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_name text collate "C" := weir_private.valid_key('name', name);
  v_cron text := weir_private.valid_key('cron', cron);
  v_zone text := weir_private.valid_key('time_zone', time_zone);
  v_next timestamptz := weir_private.valid_instant('next_tick_at', next_tick_at);
  v_stored weir_private.periodic_jobs;
  v_now timestamptz;
  v_job_id bigint;
begin
  select * into v_stored from weir_private.periodic_jobs p
  where p.name = v_name and p.cron = v_cron and p.time_zone = v_zone for update;
  v_now := weir_private.now();

  if v_stored.next_tick_at is null and v_next > v_stored.changed_at then
    update weir_private.periodic_jobs p set next_tick_at = v_next where p.name = v_name;
  -- A next tick that has passed already would make up for the same downtime a second time.
  elsif v_stored.next_tick_at <= v_now and v_next > v_now then
    select job_id into v_job_id from weir.enqueue_jobs(jsonb_build_array(v_stored.job));
    update weir_private.periodic_jobs p
    set next_tick_at = v_next, last_tick_at = v_now, last_job_id = v_job_id
    where p.name = v_name;
  end if;
  return v_job_id;
end
$$;

comment on function weir.tick_periodic_job is
'If a tick of this schedule is due, enqueues one job, however many ticks were missed, and moves on
to `next_tick_at`. Returns the job''s id to one caller, and null to all others.';

create function weir.delete_periodic_job(name text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_name text collate "C" := weir_private.valid_key('name', name);
begin
  delete from weir_private.periodic_jobs p where p.name = v_name;
  return found;
end
$$;

comment on function weir.delete_periodic_job is
'Forgets a schedule, and returns whether there was one. A worker that has it declares it anew.';
