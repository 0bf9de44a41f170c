-- A call that waits for the upgrade's locks began in the old code, and would go on in the new. So
-- if any is waiting, the clock, which a write reads once it has its lock, is made to fail those
-- statements that span this instant. They get 40001, which clients retry from the start.
do $$
begin
  -- A test's clock has no SQL body, and is left alone.
  if exists (
    select from pg_catalog.pg_locks
    where not granted and pg_catalog.pg_backend_pid() = any (pg_catalog.pg_blocking_pids(pid))
  ) and pg_catalog.pg_get_function_sqlbody('weir_private.now'::regproc) is not null then
    execute pg_catalog.format($clock$
      create or replace function weir_private.now() returns timestamptz language sql volatile
      return case
        when statement_timestamp() <= %1$L and clock_timestamp() > %1$L
          then weir_private.reject_old_call()
        else clock_timestamp()
      end$clock$, weir_private.utc_text(pg_catalog.clock_timestamp()));

    -- The old insert of a job names a unique index that is gone, so it would fail in the planner,
    -- with an error that nobody retries. The planner expands this function first.
    create or replace function weir_private.phase_at(run_at timestamptz, at timestamptz)
    returns weir_private.job_phase language sql immutable
    return case when weir_private.read_clock_while_planning() and run_at <= at
                then 'ready'::weir_private.job_phase else 'scheduled' end;

    -- The first enqueue on a connection waits earlier than that, and goes on by calling this.
    create function weir_private.wake_workers() returns timestamptz
    language sql return weir_private.now();
  end if;
end
$$;
