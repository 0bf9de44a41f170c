-- Each valid_ function returns its value or raises, so it is used in an assignment:
--   owner := weir_private.valid_key('owner', owner);
-- The planner inlines them, which leaves one comparison on the usual path. The reject_ functions
-- are declared immutable to keep that so; they never return.

create function weir_private.reject_null(argument text) returns void
language sql as $$
  select weir_private.bad_argument(
    'missing_argument', format('%s must not be null', argument),
    jsonb_build_object('argument', argument))
$$;

-- Raises the error for text that is null, empty or too long. `kind` starts the error's code.
create function weir_private.reject_text(argument text, value text, kind text, max_length integer)
returns text language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value = '' then
    perform weir_private.bad_argument(
      kind || '_empty', format('%s must not be empty', argument),
      jsonb_build_object('argument', argument));
  end if;
  perform weir_private.bad_argument(
    kind || '_too_long',
    format('%s has %s characters; the limit is %s', argument, length(value), max_length),
    jsonb_build_object('argument', argument, 'length', length(value), 'max_length', max_length));
  return null;
end
$$;

-- A key, such as an owner, has 1 to 250 characters.
create function weir_private.is_key(value text) returns boolean
language sql immutable
return length(value) between 1 and 250;

create function weir_private.valid_key(argument text, value text) returns text
language sql immutable
return case
  when weir_private.is_key(value) then value
  else weir_private.reject_text(argument, value, 'key', 250)
end;

-- A name, such as a queue, has 1 to 64 characters.
create function weir_private.valid_name(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 64 then value
  else weir_private.reject_text(argument, value, 'name', 64)
end;

-- Optional free text, such as a description.
create function weir_private.valid_text(argument text, value text, max_length integer) returns text
language sql immutable
return case
  when length(value) > max_length then weir_private.reject_text(argument, value, 'text', max_length)
  else value
end;

-- An optional document, measured as the JSON text that PostgreSQL prints for it.
create function weir_private.valid_document(argument text, value jsonb, max_bytes integer)
returns jsonb language plpgsql as $$
declare
  v_bytes integer := octet_length(value::text);
begin
  if v_bytes > max_bytes then
    perform weir_private.bad_argument(
      'document_too_large',
      format('%s has %s bytes; the limit is %s', argument, v_bytes, max_bytes),
      jsonb_build_object('argument', argument, 'bytes', v_bytes, 'max_bytes', max_bytes));
  end if;
  return value;
end
$$;

-- Years outside 1 to 9999 would not survive the trip to most clients. A day is kept clear at each
-- end, since a client may read the instant in any time zone.
create function weir_private.valid_instant(argument text, value timestamptz) returns timestamptz
language plpgsql as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value not between '0001-01-02 00:00+00' and '9999-12-31 00:00+00' then
    perform weir_private.bad_argument(
      'invalid_instant',
      format('%s must be between 0001-01-02 and 9999-12-31, at midnight UTC', argument),
      jsonb_build_object('argument', argument));
  end if;
  return value;
end
$$;

-- An instant that is later than `now`.
create function weir_private.valid_future(argument text, value timestamptz, now timestamptz)
returns timestamptz language plpgsql as $$
begin
  if weir_private.valid_instant(argument, value) <= now then
    perform weir_private.bad_argument(
      'already_passed', format('%s (%s) has passed', argument, weir_private.utc_text(value)));
  end if;
  return value;
end
$$;

-- Raises the error for a number that is null or out of range.
create function weir_private.reject_number(argument text, value numeric, low bigint, high bigint)
returns bigint language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_' || argument,
    argument || case  -- the first two name no figure, which for money would be in minor units
      when value < low and low = 0 then ' must not be negative'
      when value < low and low = 1 then ' must be positive'
      when value < low then format(' must be at least %s, not %s', low, value)
      else format(' must be at most %s, not %s', high, value)
    end,
    jsonb_build_object('argument', argument));
  return null;
end
$$;

-- A number from `low` to `high`, both included.
create function weir_private.valid_number(
  argument text, value bigint, low bigint, high bigint default 9223372036854775807
) returns bigint language sql immutable
return case
  when value between low and high then value
  else weir_private.reject_number(argument, value, low, high)
end;

-- Raises the error for a duration that is null or out of range.
create function weir_private.reject_duration(argument text, value interval) returns interval
language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_duration',
    format('%s must be longer than zero and at most 1000 years, not %s',
           argument, weir_private.duration_text(value)),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

-- A duration above zero, and short enough to add to any instant of our time.
create function weir_private.valid_duration(argument text, value interval) returns interval
language sql immutable
return case
  when value > interval '0' and value <= interval '1000 years' then value
  else weir_private.reject_duration(argument, value)
end;
