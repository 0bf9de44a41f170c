-- Cron expressions, as Debian's cron reads them, with an optional first field for the seconds.

create type weir_private.cron as (
  seconds integer[],  -- each array is sorted
  minutes integer[],
  hours integer[],
  days integer[],  -- 32 stands for L, the month's last day, and 33 for LW, its last weekday
  months integer[],
  weekdays integer[],  -- 0 is Sunday; add 10 for the month's first, 20 its second, and 60 its last
  needs_both_days boolean,  -- if neither field starts with a star, either may match
  is_fixed boolean  -- neither the minute nor the hour starts with a star
);

create function weir_private.reject_cron(cron text, problem text) returns void
language sql as $$
  select weir_private.bad_argument(
    'invalid_cron', format('%s is not a cron expression: %s', weir_private.quoted(cron), problem),
    '{"argument": "cron"}')
$$;

-- The values of one term, such as 5, MON-FRI or */15. Null if it is not valid.
create function weir_private.cron_term(term text, low integer, high integer, names text[])
returns integer[] language plpgsql immutable as $$
declare
  v_parts text[] := regexp_match(
    term, '^(?:[*?]|([0-9]{1,9}|[A-Z]{3})(?:-([0-9]{1,9}|[A-Z]{3}))?)(?:/([0-9]{1,9}))?$');
  v_step integer := coalesce(v_parts[3]::integer, 1);
  v_ends integer[] := array(
    select case when bound ~ '^[0-9]' then bound::integer
                else array_position(names, bound) + low - 1 end
    from unnest(array[
      coalesce(v_parts[1], low::text),
      coalesce(v_parts[2], case when v_parts[3] is null then v_parts[1] end, high::text)]) bound);
begin
  return case
    when v_parts is not null and v_step > 0 and v_ends[1] >= low
      and v_ends[2] between v_ends[1] and high
    then array(select generate_series(v_ends[1], v_ends[2], v_step)) end;
end
$$;

-- The same for the days of the week, where 7 is Sunday too, 5L the last Friday and 5#2 the second.
create function weir_private.weekday_term(term text) returns integer[]
language plpgsql immutable as $$
declare
  v_parts text[] := regexp_match(term, '^([0-9]+|[A-Z]{3})(?:#([1-5])|L)$');
begin
  return (
    select array_agg(
      weekday % 7 + case when v_parts is null then 0 else 10 * coalesce(v_parts[2]::integer, 6) end)
    from unnest(weir_private.cron_term(
      coalesce(v_parts[1], term), 0, 7, '{SUN,MON,TUE,WED,THU,FRI,SAT}')) weekday);
end
$$;

-- The values of the field at this place among six.
create function weir_private.cron_field(cron text, field text, place integer) returns integer[]
language plpgsql as $$
declare
  v_term text;
  v_values integer[];
  v_all integer[];
begin
  foreach v_term in array string_to_array(field, ',') loop
    v_values := case
      when place <= 2 then weir_private.cron_term(v_term, 0, 59, '{}')
      when place = 3 then weir_private.cron_term(v_term, 0, 23, '{}')
      when place = 4 and v_term in ('L', 'LW') then array[31 + length(v_term)]
      when place = 4 then weir_private.cron_term(v_term, 1, 31, '{}')
      when place = 5 then weir_private.cron_term(
        v_term, 1, 12, '{JAN,FEB,MAR,APR,MAY,JUN,JUL,AUG,SEP,OCT,NOV,DEC}')
      else weir_private.weekday_term(v_term)
    end;
    if v_values is null then
      perform weir_private.reject_cron(cron, format('%s is no %s', weir_private.quoted(v_term), (
        array['second', 'minute', 'hour', 'day of the month', 'month', 'day of the week'])[place]));
    end if;
    v_all := v_all || v_values;
  end loop;
  return array(select distinct value from unnest(v_all) value order by value);
end
$$;

create function weir_private.parse_cron(cron text) returns weir_private.cron
language plpgsql as $$
declare
  v_text text := upper(regexp_replace(cron, '^\s+|\s+$', '', 'g') collate "C");
  v_fields text[] := regexp_split_to_array(coalesce('{
    "@HOURLY": "0 * * * *", "@DAILY": "0 0 * * *", "@MIDNIGHT": "0 0 * * *", "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *", "@YEARLY": "0 0 1 1 *", "@ANNUALLY": "0 0 1 1 *"
  }'::jsonb ->> v_text, v_text), '\s+');
  v_cron weir_private.cron;
begin
  if cardinality(v_fields) = 5 then
    v_fields := array['0'] || v_fields;
  elsif cardinality(v_fields) <> 6 then
    perform weir_private.reject_cron(cron, 'it needs five fields, or six with the seconds first');
  end if;
  v_cron.seconds := weir_private.cron_field(cron, v_fields[1], 1);
  v_cron.minutes := weir_private.cron_field(cron, v_fields[2], 2);
  v_cron.hours := weir_private.cron_field(cron, v_fields[3], 3);
  v_cron.days := weir_private.cron_field(cron, v_fields[4], 4);
  v_cron.months := weir_private.cron_field(cron, v_fields[5], 5);
  v_cron.weekdays := weir_private.cron_field(cron, v_fields[6], 6);
  v_cron.needs_both_days := v_fields[4] ~ '^[*?]' or v_fields[6] ~ '^[*?]';
  v_cron.is_fixed := v_fields[2] !~ '^[*?]' and v_fields[3] !~ '^[*?]';
  return v_cron;
end
$$;
