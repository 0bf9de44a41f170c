-- For arguments that are JSON arrays of objects.

-- Raises if a batch has more than 10,000 items.
create function weir_private.check_batch_size(argument text, size integer) returns void
language plpgsql as $$
begin
  if size > 10000 then
    perform weir_private.bad_argument(
      'batch_too_large', format('%s has %s items; the limit is 10000', argument, size));
  end if;
end
$$;

-- Returns the batch, or raises unless it is an array of at most 10,000 items.
create function weir_private.valid_batch(argument text, items jsonb) returns jsonb
language plpgsql as $$
begin
  if items is null then
    perform weir_private.reject_null(argument);
  elsif jsonb_typeof(items) <> 'array' then
    perform weir_private.bad_argument('invalid_batch', format('%s must be a JSON array', argument));
  end if;
  perform weir_private.check_batch_size(argument, jsonb_array_length(items));
  return items;
end
$$;

-- Raises the error for an item that valid_item refuses.
create function weir_private.reject_item(item jsonb, known_keys text[]) returns jsonb
language plpgsql immutable as $$
begin
  if jsonb_typeof(item) <> 'object' then
    perform weir_private.bad_argument('invalid_batch', 'it must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'unknown_key', format('unknown key %s', weir_private.quoted(key)))
  from jsonb_object_keys(item - known_keys) key;
  return null;
end
$$;

-- Returns the item, or raises unless it is an object with known keys only. A misspelt key would
-- otherwise be dropped in silence.
create function weir_private.valid_item(item jsonb, known_keys text[]) returns jsonb
language sql immutable
return case
  when case when jsonb_typeof(item) = 'object' then item - known_keys = '{}' end then item
  else weir_private.reject_item(item, known_keys)
end;

-- The slow path of whole_number, for a zero fraction, 19 digits, or a value that must be refused.
create function weir_private.unusual_whole_number(key text, value text) returns bigint
language plpgsql immutable as $$
begin
  if value !~ '^[+-]?[0-9]+([.]0+)?$' then
    perform weir_private.bad_argument(
      'invalid_value', format('%s must be a whole number, not %s', key, weir_private.quoted(value)),
      jsonb_build_object('argument', key));
  elsif abs(value::numeric) > 9223372036854775807 then
    perform weir_private.bad_argument(
      'invalid_value', format('%s is out of range', key), jsonb_build_object('argument', key));
  end if;
  return value::numeric;
end
$$;

-- The whole number under an item's key, or null. Some languages write 2 as 2.0 or "2" in JSON.
create function weir_private.whole_number(item jsonb, key text) returns bigint
language sql immutable
return case
  when item ->> key !~ '^-?[0-9]{1,18}$' then weir_private.unusual_whole_number(key, item ->> key)
  else (item ->> key)::bigint
end;

-- Raises an item's error again, with the item's place in the batch, counted from 1. Errors from
-- PostgreSQL's own casts become bad arguments.
create function weir_private.fail_at(
  item text, place integer, state text, message text, detail text
) returns void language sql as $$
  select weir_private.fail(
    case when state like '22%' then '22023' else state end,
    coalesce(figures ->> 'code', 'invalid_value'),
    case when place is null then message else format('%s %s: %s', item, place, message) end,
    figures || jsonb_strip_nulls(jsonb_build_object('position', place)))
  from (select case when detail like '{"%' then detail else '{}' end::jsonb) as parsed (figures)
$$;

-- The instant under an item's key, or null. Without a zone it would depend on the connection.
create function weir_private.instant_in(item jsonb, key text) returns timestamptz
language plpgsql as $$
begin
  if item ->> key !~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]+ ?(Z|[+-][0-9:]+)$' then
    perform weir_private.bad_argument(
      'invalid_instant',
      format('%s must be an instant with its zone, such as "2030-01-31T12:00:00Z", not %s', key,
             weir_private.quoted(item ->> key)),
      jsonb_build_object('argument', key));
  end if;
  return case when item ->> key is not null
    then weir_private.valid_instant(key, (item ->> key)::timestamptz) end;
end
$$;
