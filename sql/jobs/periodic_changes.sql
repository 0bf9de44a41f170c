-- Declaring, setting, pausing and deleting schedules.

-- One object as a schedule, with its first tick after this instant.
create function weir_private.parse_periodic_job(item jsonb, at timestamptz)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_new weir_private.periodic_jobs;
begin
  item := weir_private.valid_item(item, '{name,cron,time_zone,job,max_delay}');
  v_new.name := weir_private.valid_key('name', item ->> 'name');
  v_new.cron := item ->> 'cron';
  v_new.time_zone := coalesce(item ->> 'time_zone', 'UTC');
  v_new.job := weir_private.valid_later_job(item -> 'job');
  if item ->> 'max_delay' is not null then
    v_new.max_delay :=
      weir_private.valid_duration('max_delay', weir.parse_duration(item ->> 'max_delay'));
  end if;
  v_new.next_tick_at := weir.next_tick(v_new.cron, v_new.time_zone, at);
  return v_new;
end
$$;

-- Adds or replaces a schedule, and returns whether it could. Old and new workers disagree during a
-- deploy, and would undo each other's changes at every look. So a different schedule is replaced
-- only by a caller that `insists`, or once its own workers have gone.
create function weir_private.store_periodic_job(
  new weir_private.periodic_jobs, insists boolean, caller name, at timestamptz
) returns boolean language plpgsql as $$
begin
  insert into weir_private.periodic_jobs as p (
    name, cron, time_zone, job, max_delay, seen_at, next_tick_at, belongs_to)
  values (
    new.name, new.cron, new.time_zone, new.job, new.max_delay, new.seen_at, new.next_tick_at,
    new.belongs_to)
  on conflict on constraint periodic_jobs_pkey do update
  set cron = new.cron, time_zone = new.time_zone, job = new.job, max_delay = new.max_delay,
      seen_at = new.seen_at, missed_since = null,
      belongs_to = case when new.seen_at is null then coalesce(p.belongs_to, new.belongs_to) end,
      -- A tick that the old schedule owes is kept, unless it had been taken out of the code.
      next_tick_at = case
        when p.is_paused then null
        when p.missed_since < at - interval '24 hours' then new.next_tick_at
        when p.next_tick_at <= at then p.next_tick_at
        when p.last_tick_at > at then weir.next_tick(new.cron, new.time_zone, p.last_tick_at)
        else new.next_tick_at
      end
  where weir_private.may_handle(caller, coalesce(p.belongs_to, '')) and (
    p.seen_at < at - interval '1 minute'
    or (p.seen_at is null) = (new.seen_at is null)
      and (insists or (p.cron, p.time_zone, p.job, p.max_delay)
        is not distinct from (new.cron, new.time_zone, new.job, new.max_delay)));
  return found;
end
$$;

create type weir.periodic_turn as (
  name text,
  tick_after timestamptz,  -- read by workers of schema version 2 that run through an upgrade
  seconds_left double precision
);

comment on type weir.periodic_turn is
'The next tick is `seconds_left` away; for a paused schedule that is a day. `tick_after` is null.';

create function weir.declare_periodic_jobs(schedules jsonb, starting boolean default false)
returns setof weir.periodic_turn
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_item jsonb;
  v_new weir_private.periodic_jobs;
begin
  for v_item in
    select item from jsonb_array_elements(weir_private.valid_batch('schedules', schedules)) item
    order by item ->> 'name' collate "C"
  loop
    if starting or not exists (
      select from weir_private.periodic_jobs p
      where p.name = v_item ->> 'name' and (p.next_tick_at is not null or p.is_paused)
        and coalesce(p.seen_at, v_now) > v_now - interval '10 seconds'
    ) then
      v_new := weir_private.parse_periodic_job(v_item, v_now);
      v_new.seen_at := v_now;
      perform weir_private.store_periodic_job(v_new, starting, current_user, v_now);
    end if;
    perform weir_private.tick(due, v_now) from (
      select p from weir_private.periodic_jobs p
      where p.name = v_item ->> 'name' and p.next_tick_at <= v_now for update skip locked
    ) locked (due);
    return query
    select p.name collate "default", null::timestamptz,
           greatest(coalesce(extract(epoch from p.next_tick_at - v_now), 86400), 0)::float8
    from weir_private.periodic_jobs p
    where p.name = v_item ->> 'name' and p.seen_at is not null and p.cron = v_item ->> 'cron'
      and p.time_zone = coalesce(v_item ->> 'time_zone', 'UTC');
  end loop;
end
$$;

comment on function weir.declare_periodic_jobs is
'A worker calls this about once a second with the schedules in its code, and that enqueues their due
ticks. Each is an object with `name`, `cron`, `time_zone`, `max_delay` and a `job` as for
weir.enqueue_jobs. It passes `starting` the first time, which makes them replace other workers''
schedules of their names, but none that was set at run time. Returns a row for each that holds.';

create function weir_private.set_periodic_job(item jsonb, caller name) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_new weir_private.periodic_jobs := weir_private.parse_periodic_job(item, v_now);
begin
  v_new.belongs_to := weir_private.level_holder(caller);
  if not weir_private.store_periodic_job(v_new, true, caller, v_now) then
    perform weir_private.bad_argument('schedule_taken', format(
      'schedule %s is declared in a worker''s code, or belongs to another role',
      weir_private.quoted(v_new.name)));
  end if;
  return (select p.next_tick_at from weir_private.periodic_jobs p where p.name = v_new.name);
end
$$;

create function weir.set_periodic_job(
  name text,
  job text,
  cron text,
  args jsonb default '{}',
  time_zone text default 'UTC',
  max_delay interval default null,
  options jsonb default '{}'
) returns timestamptz language sql
return weir_private.set_periodic_job(
  jsonb_build_object(
    'name', name, 'cron', cron, 'time_zone', time_zone,
    'max_delay', extract(epoch from max_delay) || ' seconds',
    'job', coalesce(options, '{}') || jsonb_build_object('job', job, 'args', args)),
  current_user);

comment on function weir.set_periodic_job is
'Adds or changes a schedule, which running workers tick once the transaction commits. A tick that is
more than `max_delay` late is skipped. `options` has any more keys of an object for
weir.enqueue_jobs. Returns the next tick, or null if the schedule is paused, as it then stays.';

-- Locks and returns a schedule, or null if there is none. Raises if it is not the caller's.
create function weir_private.own_periodic_job(name text, caller name)
returns weir_private.periodic_jobs language plpgsql as $$
declare
  v_name text collate "C" := weir_private.valid_key('name', name);
  v_stored weir_private.periodic_jobs;
begin
  select * into v_stored from weir_private.periodic_jobs p where p.name = v_name for update;
  if found and not weir_private.may_handle(caller, coalesce(v_stored.belongs_to, '')) then
    perform weir_private.require_manage(caller, 'change a schedule that is not its own');
  end if;
  return v_stored;
end
$$;

create function weir_private.pause_periodic_job(name text, paused boolean, caller name)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_stored weir_private.periodic_jobs := weir_private.own_periodic_job(name, caller);
begin
  if v_stored.name is null then
    perform weir_private.bad_argument(
      'unknown_schedule', format('there is no schedule %s', weir_private.quoted(name)));
  end if;
  update weir_private.periodic_jobs p
  set is_paused = paused,
      next_tick_at = case when not paused then weir.next_tick(p.cron, p.time_zone) end
  where p.name = v_stored.name and p.is_paused <> paused;
  return found;
end
$$;

create function weir.pause_periodic_job(name text) returns boolean language sql
return weir_private.pause_periodic_job(name, true, current_user);

comment on function weir.pause_periodic_job is
'Stops the ticks of a schedule of either kind. Returns false if it was paused already.';

create function weir.resume_periodic_job(name text) returns boolean language sql
return weir_private.pause_periodic_job(name, false, current_user);

comment on function weir.resume_periodic_job is
'Lets a schedule tick again, and makes up for no tick. Returns whether it was paused.';

create function weir_private.delete_periodic_job(name text, caller name) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_stored weir_private.periodic_jobs := weir_private.own_periodic_job(name, caller);
begin
  delete from weir_private.periodic_jobs p where p.name = v_stored.name;
  return found;
end
$$;

create function weir.delete_periodic_job(name text) returns boolean language sql
return weir_private.delete_periodic_job(name, current_user);

comment on function weir.delete_periodic_job is
'Forgets a schedule, and returns whether there was one. A worker that declares it brings it back.';
