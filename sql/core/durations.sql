-- Durations that arrive as text: in definitions, in JSON batches and from Python.

-- Why PostgreSQL's reading of this text would not be its writer's; null if it would. PostgreSQL
-- takes a number without a unit for days or seconds, so to it "1,5 hours" is 29 hours.
create function weir_private.duration_problem(value text) returns text
language sql immutable as $$
  select format('%s is not a duration: %s', weir_private.quoted(value), problem)
  from (
    select case
      when value ~ '[0-9][^0-9a-zA-Z.:+-]+[0-9]{3}([^0-9]|$)' then
        format('write numbers without separators, as in %s', weir_private.quoted(
          regexp_replace(value, '([0-9])[^0-9a-zA-Z.:+-]+(?=[0-9]{3})', '\1', 'g')))
      when value ~ '[0-9],[0-9]' then
        format('write decimals with a point, as in %s',
               weir_private.quoted(regexp_replace(value, '([0-9]),(?=[0-9])', '\1.', 'g')))
      when value !~ '^\s*P' and regexp_replace(
             value, '[0-9]+:[0-9:.]+|[0-9.]+\s*[a-zA-Z]+', '', 'g') ~ '[0-9]' then
        'give each number a unit, as in "1 day 5 hours"'
    end
  ) found (problem)
  where problem is not null
$$;

create function weir.parse_duration(value text) returns interval
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp
set intervalstyle = 'postgres' as $$
declare
  v_problem text;
begin
  if value !~ '^[0-9]+([.][0-9]+)? [a-z]+$' then  -- the usual form needs no closer look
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
misread, such as "1,5 hours" or a number without a unit.';
