-- The only source of time. Read it once per call, after the lock is held. pgweir.testing replaces
-- this function; there is no setting that fakes it, because any role could set one.
create function weir_private.now() returns timestamptz
language sql volatile
return clock_timestamp();

-- The time for decisions about an owner or a key, for code that works on several. On Citus it comes
-- from the key's node, so that each key has one clock, however far the nodes' clocks are apart.
create function weir_private.now_for(key text) returns timestamptz
language sql volatile
return weir_private.now();

-- Plain `+` follows the connection's TimeZone, where a day may last 23 or 25 hours.
create function weir_private.add_utc(instant timestamptz, duration interval) returns timestamptz
language sql immutable
return timezone('UTC', timezone('UTC', instant) + duration);

-- An instant as ISO 8601 in UTC, for messages and JSON, whatever TimeZone and DateStyle say.
create function weir_private.utc_text(instant timestamptz) returns text
language sql stable
return to_char(timezone('UTC', instant), 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"');

create function weir_private.duration_text(duration interval) returns text
language plpgsql stable set intervalstyle = 'postgres' as $$
begin
  return replace(duration::text, 'mon', 'month');
end
$$;

create function weir.read_clock() returns timestamptz
language sql security definer set search_path = pg_catalog, pg_temp
return weir_private.now();

comment on function weir.read_clock is 'The time that pgweir goes by, which a test can move.';
