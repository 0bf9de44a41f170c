-- The only source of time. Read it once per call, after the lock is held. pgweir.testing replaces
-- this function; there is no setting that fakes it, because any role could set one.
create function weir_private.now() returns timestamptz
language sql volatile
return clock_timestamp();

-- Plain `+` follows the connection's TimeZone, where a day may last 23 or 25 hours.
create function weir_private.add_utc(instant timestamptz, duration interval) returns timestamptz
language sql immutable
return timezone('UTC', timezone('UTC', instant) + duration);

-- An instant as ISO 8601 in UTC, for messages and JSON, whatever TimeZone and DateStyle say.
create function weir_private.utc_text(instant timestamptz) returns text
language sql stable
return to_char(timezone('UTC', instant), 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"');

create function weir_private.duration_text(duration interval) returns text
language sql stable set intervalstyle = 'postgres'
return replace(duration::text, 'mon', 'month');

-- What the clock does for a call that an upgrade overtook; see sql/upgrade/waiting_calls.sql.
create function weir_private.reject_old_call() returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail('40001', 'upgraded', 'pgweir was upgraded during this call; retry it');
  return null;
end
$$;

-- The same, for a statement that would fail before it runs. This claims to be immutable so that the
-- planner reads the clock, and puts a constant in its place.
create function weir_private.read_clock_while_planning() returns boolean
language plpgsql immutable as $$
begin
  return weir_private.now() is not null;
end
$$;
