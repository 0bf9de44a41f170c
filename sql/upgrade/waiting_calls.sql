-- Has the calls that wait for the upgrade's locks start again, in the new code.
do $$
begin
  if weir_private.fail_waiting_calls() then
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
