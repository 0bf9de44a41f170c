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
  end if;
end
$$;
