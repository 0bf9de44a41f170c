-- A spender is a path of keys, such as {team:1,key:9}. What it spends counts towards every prefix
-- of the path, down to {}, the whole owner. Entries and holds store {} as null.

-- Returns the spender as it is stored, or raises unless it is a list of at most eight keys.
create function weir_private.valid_spender(spender text[]) returns text[]
language plpgsql immutable as $$
declare
  v_key text;
begin
  if array_ndims(spender) > 1 or cardinality(spender) > 8 then
    perform weir_private.bad_argument(
      'invalid_spender', 'spender must be a flat list of at most 8 keys',
      '{"argument": "spender"}');
  end if;
  foreach v_key in array coalesce(spender, '{}') loop
    if v_key is null then
      perform weir_private.bad_argument(
        'missing_argument', 'no key in spender may be null', '{"argument": "spender"}');
    end if;
    v_key := weir_private.valid_key('spender', v_key);
  end loop;
  return nullif(spender[:], '{}');  -- the slice makes it start at 1
end
$$;

-- The same for a spender that arrives as a JSON array, or null.
create function weir_private.spender_in(value jsonb) returns text[]
language plpgsql immutable as $$
declare
  v_spender text[];
begin
  if value <> 'null'
     and (jsonb_typeof(value) <> 'array' or value @? 'strict $[*] ? (@.type() != "string")')
  then
    perform weir_private.bad_argument(
      'invalid_spender', 'spender must be a JSON array of strings', '{"argument": "spender"}');
  end if;
  for i in 1 .. coalesce(jsonb_array_length(nullif(value, 'null')), 0) loop
    v_spender[i] := value ->> (i - 1);
  end loop;
  return weir_private.valid_spender(v_spender);
end
$$;

create function weir_private.hashed_path(spender text[]) returns text
language plpgsql stable as $$
begin
  return encode(sha256(convert_to(spender::text, 'UTF8')), 'hex');
end
$$;

-- The spender as one key. Eight long keys would not fit in an index, so a long path is hashed.
create function weir_private.path_of(spender text[]) returns text
language sql stable
return case
  when octet_length(spender::text) <= 500 then spender::text else weir_private.hashed_path(spender)
end;

-- The paths of all the spender's prefixes.
create function weir_private.paths_of(spender text[]) returns text[]
language plpgsql stable as $$
declare
  v_paths text[] := array['{}'];
begin
  for v_depth in 1 .. coalesce(cardinality(spender), 0) loop
    v_paths := v_paths || weir_private.path_of(spender[:v_depth]);
  end loop;
  return v_paths;
end
$$;

create function weir_private.is_within(spender text[], prefix text[]) returns boolean
language sql immutable
return coalesce(spender[1:cardinality(prefix)], '{}') = prefix;

-- Whether budgets count this change. Expiries, revocations and set_credits are not spending.
create function weir_private.is_spending(kind text, change bigint) returns boolean
language sql immutable
return change < 0 and kind in ('deduct', 'modify', 'hold', 'capture', 'transfer');
