-- When a cron expression next ticks. Only weir.next_tick knows the zone: it sets the session's.

create function weir_private.ticks_on(cron weir_private.cron, day date) returns boolean
language plpgsql immutable as $$
declare
  v_number integer := extract(day from day);
  v_weekday integer := extract(dow from day);
  v_days_left integer := (date_trunc('month', day::timestamp) + '1 month')::date - day - 1;
  v_by_number boolean := cron.days && array[
    v_number, case when v_days_left = 0 then 32 end,
    case when v_weekday between 1 and 4 and v_days_left = 0 or v_weekday = 5 and v_days_left <= 2
         then 33 end];
  v_by_weekday boolean := cron.weekdays && array[
    v_weekday, v_weekday + 10 * ((v_number + 6) / 7),
    case when v_days_left < 7 then v_weekday + 60 end];
begin
  return case when cron.needs_both_days then v_by_number and v_by_weekday
              else v_by_number or v_by_weekday end;
end
$$;

-- The first matching time of day that is more than this many seconds after midnight, if any is.
create function weir_private.next_time_of_day(cron weir_private.cron, after integer) returns time
language plpgsql immutable as $$
begin
  return (
    select min(make_time(h, m, s))
    from unnest(cron.hours) h,
      lateral (select m from unnest(cron.minutes) m where h * 3600 + m * 60 + 59 > after limit 2) m,
      lateral (select s from unnest(cron.seconds) s where h * 3600 + m * 60 + s > after limit 1) s);
end
$$;

-- The first later reading of a wall clock that matches; null if none does in 41 years, within which
-- every date falls on every day of the week.
create function weir_private.next_wall_time(cron weir_private.cron, after timestamp)
returns timestamp language plpgsql immutable as $$
declare
  v_day date := after::date;
  v_time time;
begin
  while v_day < after + interval '41 years' loop
    if extract(month from v_day)::integer <> all (cron.months) then
      v_day := (date_trunc('month', v_day::timestamp) + '1 month')::date - 1;
    elsif weir_private.ticks_on(cron, v_day) then
      v_time := weir_private.next_time_of_day(
        cron, greatest(floor(extract(epoch from after - v_day::timestamp)), -1)::integer);
      exit when v_time is not null;
    end if;
    v_day := v_day + 1;
  end loop;
  return v_day + v_time;
end
$$;

-- When the clocks show this: twice in an hour that is repeated, and never in one that is skipped.
create function weir_private.instants_of(wall_time timestamp) returns setof timestamptz
language sql stable as $$
  select instant
  from unnest('{-24 hours, 24 hours}'::interval[]) away,
       lateral (select (wall_time + away)::timestamptz - away) same_offset (instant)
  where instant::timestamp = wall_time
$$;

-- The first tick after `after`, among those whose wall time is past this one. A fixed time ticks
-- once a day: at its first instant, or if the clocks skip it, as soon as they have.
create function weir_private.tick_from(
  cron weir_private.cron, wall_time timestamp, after timestamptz
) returns timestamptz language plpgsql stable as $$
declare
  v_tick timestamptz;
begin
  loop
    wall_time := weir_private.next_wall_time(cron, wall_time);
    v_tick := (
      select min(instant) from weir_private.instants_of(wall_time) instant
      where cron.is_fixed or instant > after);
    if v_tick is null and cron.is_fixed then
      v_tick := (
        select min(instant)
        from generate_series(date_trunc('minute', wall_time), wall_time + '1 day', '1 min') later,
             weir_private.instants_of(later) instant);
    end if;
    exit when v_tick > after or wall_time is null;
  end loop;
  return v_tick;
end
$$;

-- Takes the names of the time zone database, where CET has summer time, but not the likes of UTC+2,
-- which to PostgreSQL is two hours behind UTC. Call it in a function that sets `timezone`.
create function weir_private.use_zone(time_zone text) returns void
language plpgsql as $$
begin
  if time_zone
    !~* '^([a-z_/-]+|(Etc/)?GMT[+-]?0|Etc/GMT[+-][0-9]+|EST5EDT|CST6CDT|MST7MDT|PST8PDT)$'
  then
    raise invalid_parameter_value;
  end if;
  perform set_config('timezone', time_zone, true);
exception when invalid_parameter_value then
  perform weir_private.reject_zone(time_zone);
end
$$;

create function weir.next_tick(
  cron text, time_zone text default 'UTC', after timestamptz default null
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp set timezone = 'UTC' as $$
declare
  v_cron weir_private.cron := weir_private.parse_cron(weir_private.valid_key('cron', cron));
  v_after timestamptz := weir_private.valid_instant('after', coalesce(after, weir_private.now()));
  v_set_back timestamp;
  v_tick timestamptz;
begin
  perform weir_private.use_zone(weir_private.valid_key('time_zone', coalesce(time_zone, 'UTC')));
  v_tick := weir_private.tick_from(v_cron, v_after::timestamp, v_after);
  -- If the clocks are about to go back, a time that they have already shown may come again.
  v_set_back := (v_after + interval '3 hours')::timestamp - interval '3 hours';
  if v_set_back < v_after::timestamp then
    v_tick := least(v_tick, weir_private.tick_from(v_cron, v_set_back, v_after));
  end if;
  if v_tick is null then
    perform weir_private.reject_cron(cron, 'it matches no date');
  end if;
  return v_tick;
end
$$;

comment on function weir.next_tick is
'The first tick of a cron expression after an instant, by default the present one.';
