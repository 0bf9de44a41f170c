-- For arguments that are JSON arrays of objects.

create function weir_private.valid_batch(argument text, items jsonb) returns jsonb
language plpgsql as $$
begin
  if items is null then
    perform weir_private.reject_null(argument);
  elsif jsonb_typeof(items) <> 'array' then
    perform weir_private.bad_argument('invalid_batch', format('%s must be a JSON array', argument));
  elsif jsonb_array_length(items) > 10000 then
    perform weir_private.bad_argument(
      'batch_too_large',
      format('%s has %s items; the limit is 10000', argument, jsonb_array_length(items)));
  end if;
  return items;
end
$$;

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

-- A misspelt key must not be dropped in silence.
create function weir_private.valid_item(item jsonb, known_keys text[]) returns jsonb
language sql immutable
return case
  when case when jsonb_typeof(item) = 'object' then item - known_keys = '{}' end then item
  else weir_private.reject_item(item, known_keys)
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
