-- Durations that arrive as text: in definitions, in JSON batches and from Python. PostgreSQL skips
-- punctuation and guesses the unit of a bare number, so it reads "1,5 hours" as 29 hours. Only text
-- in which every number has a stated unit gets as far as its cast.

-- Whether the text has one of the shapes that leave nothing to guess. The units are not looked at.
create function weir_private.is_spelt_out(value text) returns boolean
language plpgsql immutable as $$
declare
  v_number text := '([0-9]+[.]?[0-9]*|[.][0-9]+)';
  v_time text := '[0-9]+:[0-9]+(:[0-9]+([.][0-9]+)?)?(?![0-9:.])';
begin
  return value ~* any (array[
    -- 1 day, 5 hours    1h30m    3 days 04:05:06    @ 2 mins ago
    format('^\s*@?\s*(([+-]\s*)?(%s\s*[a-z]+|%s(?!,[0-9]))[\s,]*)+(ago\s*)?$', v_number, v_time),
    -- ISO 8601: P1DT5H    P0001-02-03T04:05:06
    format('^P(?=.*[0-9])(-?%1$s[YMWD])*(T(-?%1$s[HMS])+)?$', v_number),
    format('^P[0-9]{4}-[0-9]{2}-[0-9]{2}(T%s)?$', v_time),
    -- The SQL standard, if a time shows what the other numbers are: 3 4:05:06    +1-2 +3 +4:05:06
    format('^\s*([0-9]+ |[+-][0-9]+-[0-9]+ [+-][0-9]+ [+-])%s\s*$', v_time),
    '^\s*@?\s*0\s*$']);
end
$$;

-- How to respell text that is_spelt_out refuses.
create function weir_private.duration_advice(value text) returns text
language sql stable as $$
  select case
    when value ~ '[0-9][.][0-9]+[,.][0-9]|[0-9],[0-9]+[.][0-9]' then
      'write numbers without separators and decimals with a point, as in "1500.5 seconds"'
    when value ~ '[0-9],[0-9]{3}(?![0-9])' and value !~ ',[0-9]+,[0-9]' then
      format('write %s or %s, whichever is meant', joined, pointed)
    when value ~ '[0-9][^0-9a-zA-Z.:+-]+[0-9]{3}(?![0-9])' then
      format('write numbers without separators, as in %s', joined)
    when value ~ '[0-9],[0-9]' then format('write decimals with a point, as in %s', pointed)
    else 'give each number a unit, as in "1 day 5 hours" or "1 year 2 months"'
  end
  from weir_private.quoted(
         regexp_replace(value, '(?<=[0-9])[^0-9a-zA-Z.:+-]+(?=[0-9]{3})', '', 'g')) joined,
       weir_private.quoted(regexp_replace(value, '(?<=[0-9]),(?=[0-9])', '.', 'g')) pointed
$$;

-- A sentence that says why the text is no duration, or null if a cast would read it rightly.
create function weir_private.duration_problem(value text) returns text
language plpgsql stable as $$
declare
  v_opening text := weir_private.quoted(value) || ' is not a duration: ';
begin
  if not weir_private.is_spelt_out(value) then
    return v_opening || weir_private.duration_advice(value);
  end if;
  perform value::interval;
  return null;
exception
  when datetime_field_overflow or interval_field_overflow then
    return v_opening || 'a number in it is out of range';
  when data_exception then
    return v_opening || 'use seconds, minutes, hours, days, weeks, months or years, each once';
end
$$;

create function weir.parse_duration(value text) returns interval
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' as $$
declare
  v_problem text;
begin
  -- The usual forms are always right, and so are spared the subtransaction of a closer look.
  if value !~ '^([0-9]{1,7}([.][0-9]{1,6})? (second|minute|hour|day)s?|[0-9]{2}(:[0-5][0-9]){2})$'
  then
    v_problem := weir_private.duration_problem(value);
  end if;
  if v_problem is not null then
    perform weir_private.bad_argument('invalid_duration', v_problem);
  end if;
  return value::interval;
end
$$;

comment on function weir.parse_duration is
'Reads text such as "90 days" as a cast to interval does, but refuses text that the cast would
misread, such as "1,5 hours" or a number without a unit. Null gives null.';

create function weir.format_duration(duration interval) returns text
language sql stable
return (
  select
    coalesce(
      string_agg(count || ' ' || unit || repeat('s', (count <> 1)::integer), ' ' order by place),
      case when duration is not null then '0 seconds' end
    )
  from unnest('{year,month,day,hour,minute,second}'::text[]) with ordinality as units (unit, place),
    lateral (select date_part(unit, duration)::numeric) as parts (count)
  where count <> 0
);

comment on function weir.format_duration is
'A duration in words, such as "1 month" or "2 hours 30 minutes", which weir.parse_duration reads.';
