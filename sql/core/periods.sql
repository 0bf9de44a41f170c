-- The calendar of allowances, budgets and usage reports. Period n starts at anchor + n * every.
-- Each start is worked out from the anchor, so a month from 31 January gives 28 February and then
-- 31 March. Months and days follow the zone's clock; hours and minutes are time elapsed.

create function weir_private.months_in(every interval) returns integer
language sql immutable
return (12 * date_part('year', every) + date_part('month', every))::integer;

-- Returns the length of a period, or raises unless it is a minute to 1000 years with no part below
-- zero. "1 month -29 days" would go backwards in February.
create function weir_private.valid_every(every interval) returns interval
language plpgsql as $$
begin
  if weir_private.valid_duration('every', every) < '1 minute'
     or weir_private.months_in(every) < 0 or date_part('day', every) < 0
     or every < date_trunc('day', every) then
    perform weir_private.bad_argument(
      'invalid_duration',
      format('every must be at least a minute, with no negative part, not %s',
             weir_private.duration_text(every)),
      '{"argument": "every"}');
  end if;
  return every;
end
$$;

create function weir_private.reject_zone(time_zone text) returns void
language sql as $$
  select weir_private.bad_argument(
    'unknown_time_zone',
    format('unknown time zone %s; use UTC or a name such as Europe/Berlin',
           weir_private.quoted(time_zone)),
    '{"argument": "time_zone"}')
$$;

-- Returns the zone, or raises unless it is UTC or a name such as Europe/Berlin. PostgreSQL would
-- also take "CET", which may have no summer time, and "UTC+2", which is two hours behind UTC.
create function weir_private.valid_zone(time_zone text) returns text
language plpgsql as $$
begin
  if time_zone = 'UTC' then
    return time_zone;
  elsif time_zone
    ~* '^(UTC|GMT|Etc/GMT([+-]?(\d|1[0-2])|-1[34])|[a-z_-]{1,30}(/[a-z_-]{1,30}){1,2})$'
  then
    perform timezone(time_zone, timestamp '2001-01-01');
    return time_zone;
  end if;
  raise invalid_parameter_value;
exception when invalid_parameter_value then
  perform weir_private.reject_zone(time_zone);
  return null;
end
$$;

-- The anchor whose periods are the calendar's own: a midnight, a Monday and a 1 January.
create function weir_private.calendar_anchor(time_zone text) returns timestamptz
language sql immutable
return timezone(time_zone, timestamp '2001-01-01');

create function weir_private.period_start(
  anchor timestamptz, every interval, time_zone text, number bigint
) returns timestamptz language plpgsql immutable as $$
declare
  v_days interval := number * date_trunc('day', every);
begin
  if v_days <> '0' then  -- going by the zone's clock would move an anchor in a repeated hour
    anchor := timezone(time_zone, timezone(time_zone, anchor) + v_days);
  end if;
  return anchor + number * (every - date_trunc('day', every));
end
$$;

-- The number of the period that includes `at`. Guesses from the average length, then corrects.
create function weir_private.period_number(
  anchor timestamptz, every interval, time_zone text, at timestamptz
) returns bigint language plpgsql immutable as $$
declare
  v_number bigint := floor(date_part('epoch', at - anchor) / (
    weir_private.months_in(every) * 2629746.0
    + date_part('epoch', every - date_trunc('month', every))));
begin
  while weir_private.period_start(anchor, every, time_zone, v_number) > at loop
    v_number := v_number - 1;
  end loop;
  while weir_private.period_start(anchor, every, time_zone, v_number + 1) <= at loop
    v_number := v_number + 1;
  end loop;
  return v_number;
end
$$;

-- When the period that includes `at` starts, or with `ahead` 1, when it ends.
create function weir_private.period_edge(
  anchor timestamptz, every interval, time_zone text, at timestamptz, ahead integer
) returns timestamptz language plpgsql immutable as $$
begin
  return weir_private.period_start(
    anchor, every, time_zone, weir_private.period_number(anchor, every, time_zone, at) + ahead);
end
$$;
