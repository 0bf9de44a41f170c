-- One batch of the first kind of upkeep that has anything due.
create function weir_private.tidy_up() returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.drop_leftovers();
  return weir_private.sweep_credits(v_now)
    or weir_private.sweep_jobs(v_now) > 0
    or weir_private.sweep_limits(v_now)
    or weir_private.sweep_costs(v_now)
    or weir_private.sweep_tickets(v_now) > 0
    or weir_private.sweep_imports() > 0
    or weir_private.sweep_triggers()
    or weir_private.sweep_credits(v_now, for_plans => true)
    or weir_private.sweep_adoption(v_now);
end
$$;

create function weir.sweep_step() returns boolean
language sql
return case
  when weir_private.settle_schedule(
    weir_private.attempt_schedule(weir_private.claim_schedule(current_user))
  ) then true
  else (select weir_private.tidy_up() from weir_private.total_activity())
end;

comment on function weir.sweep_step is
'Runs one due schedule, or else one batch of upkeep: expired grants, reported usage, lapsed claims
and limits, old finished jobs, and last, changed plans and rows to adopt. Returns false if nothing
was due. Give each step a transaction of its own. Any number of sweepers can run at once.';

-- A procedure that commits can be neither a definer nor have a SET clause.
create procedure weir.sweep()
language plpgsql as $$
begin
  loop
    commit;
    set transaction isolation level read committed;  -- Above it, busy owners would fail the call.
    exit when not weir.sweep_step();
  end loop;
end
$$;

comment on procedure weir.sweep is
'Calls weir.sweep_step until nothing is due, committing each step. CALL it outside a transaction.';
