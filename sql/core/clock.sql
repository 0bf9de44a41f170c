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
language sql stable set intervalstyle = 'postgres'
return replace(duration::text, 'mon', 'month');

-- What the clock does for a call that an upgrade overtook; see fail_waiting_calls.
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

-- A call that waits for this transaction's locks began in the old code, and would go on in the new.
-- So if any is waiting, the clock, which a write reads once it has its lock, is made to fail those
-- statements that span this instant. They get 40001, which clients retry from the start. Returns
-- whether it did so. A test's clock has no SQL body, and is left alone.
create function weir_private.fail_waiting_calls() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  if pg_get_function_sqlbody('weir_private.now'::regproc) is null or not exists (
    select from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid))
  ) then
    return false;
  end if;
  execute format($clock$
    create or replace function weir_private.now() returns timestamptz language sql volatile
    return case
      when statement_timestamp() <= %1$L and clock_timestamp() > %1$L
        then weir_private.reject_old_call()
      else clock_timestamp()
    end$clock$, weir_private.utc_text(clock_timestamp()));
  return true;
end
$$;
