-- Running one due schedule: settle_schedule(attempt_schedule(claim_schedule())). The subject's row
-- lock is the claim, so any number of sweepers run each schedule once, in the usual lock order.

create type weir_private.schedule_run as (
  worked boolean,
  schedule weir_private.schedules,  -- null if another sweeper ran it first
  transition text,                  -- null unless there is one to attempt
  error text,
  error_state text,
  error_detail text,
  denials jsonb
);

-- Deletes a subject's due warnings. One warning is logged for them all, and its jobs are enqueued,
-- unless the expiry that it would warn of has passed.
create function weir_private.fire_warning(
  schedule weir_private.schedules, record weir_private.records, state weir_private.states
) returns void language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  with due as (
    delete from weir_private.schedules s
    where s.lifecycle = record.lifecycle and s.subject = record.subject and s.kind = 'warning'
      and s.run_at <= greatest(v_now, schedule.run_at)
    returning s.run_at
  )
  select greatest(record.warned_until, max(due.run_at)) into record.warned_until from due;
  if record.expires_at <= v_now then
    return;
  end if;
  perform weir_private.save_record(record);
  perform weir_private.enqueue_for(
    record.lifecycle, record.subject, state.enqueues_on_warning, state.expires_via,
    weir_private.log_event(
      record, 'warning', v_now, state.expires_via,
      payload => jsonb_build_object('expires_at', weir_private.utc_text(record.expires_at))));
end
$$;

-- Does all that needs no transition. Returns the transition to attempt, if there is one.
create function weir_private.open_schedule(
  schedule weir_private.schedules, facts weir_private.facts
) returns text language plpgsql as $$
declare
  v_record weir_private.records;
  v_state weir_private.states;
begin
  if facts.state is null then
    perform weir_private.end_record(schedule.lifecycle, schedule.subject);
    return null;
  end if;
  v_record := weir_private.read_record(schedule.lifecycle, schedule.subject, facts.state);
  v_state := weir_private.find_state(schedule.lifecycle, v_record.state);

  if v_record.first_history_id is null then
    perform weir_private.adopt(v_record);  -- it changed state while detached
  elsif schedule.ended_by is not null then
    delete from weir_private.schedules s where s.schedule_id = schedule.schedule_id;
  elsif facts.is_deleted then
    update weir_private.schedules s set status = 'waiting', due_at = 'infinity'
    where s.schedule_id = schedule.schedule_id;
  elsif schedule.kind <> 'transition' and v_state.expires_via is null then
    v_record.expires_at := null;  -- a new definition took the expiry away
    perform weir_private.save_record(v_record), weir_private.schedule_expiry(v_record);
  elsif schedule.kind <> 'transition' and v_state.ttl is null
    and weir_private.follow_ttl_column(v_record) then
    null;  -- the column was edited while no trigger watched it, and the schedules are new
  elsif schedule.kind = 'warning' then
    perform weir_private.fire_warning(schedule, v_record, v_state);
  else
    update weir_private.schedules s set status = 'running'
    where s.schedule_id = schedule.schedule_id;
    return case schedule.kind when 'expiry' then v_state.expires_via else schedule.transition end;
  end if;
  return null;
end
$$;

-- Locks the subject of the lifecycle's oldest due schedule that is free, and opens that schedule.
-- If there are many and none is free, the lifecycle rests, or every step would read them all again.
create function weir_private.claim_from(lifecycle text, now timestamptz)
returns weir_private.schedule_run language plpgsql as $$
declare
  v_due weir_private.schedules;
  v_seen integer := 0;
  v_is_locked boolean;
  v_facts weir_private.facts;
  v_run weir_private.schedule_run;
begin
  for v_due in
    select * from weir_private.schedules s
    where s.lifecycle = claim_from.lifecycle and s.due_at <= now and s.due_at < 'infinity'
    order by s.due_at
  loop
    v_seen := v_seen + 1;
    v_is_locked := weir_private.try_lock_subject(lifecycle, v_due.subject);
    v_facts := weir_private.read_facts(lifecycle, v_due.subject);
    continue when not v_is_locked and v_facts.state is not null;  -- someone else holds the row

    v_run.worked := true;
    select * into v_due from weir_private.schedules s
    where s.schedule_id = v_due.schedule_id and s.due_at <= now for update;
    exit when not found;  -- another sweeper has just run it
    v_run.schedule := v_due;
    begin
      v_run.transition := weir_private.open_schedule(v_due, v_facts);
    exception
      when transaction_rollback then
        raise;
      when others or assert_failure then
        get stacked diagnostics v_run.error = message_text, v_run.error_state = returned_sqlstate,
          v_run.error_detail = pg_exception_detail;
        v_run.transition := v_due.transition;
    end;
    exit;
  end loop;
  if v_run.worked is null and v_seen >= 100 then
    perform weir_private.note_fault(
      lifecycle, 'other transactions have locked all its rows that are due', rests => true);
  end if;
  return v_run;
end
$$;

-- Claims from the lifecycle whose due schedule is oldest, or failing that from the next. A sweeper
-- with no right to a table leaves its schedules to others, and does not even read them.
create function weir_private.claim_schedule(caller name) returns weir_private.schedule_run
language plpgsql security definer set search_path = pg_catalog, pg_temp set lock_timeout = '1s'
:by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_lifecycle weir_private.lifecycles;
  v_run weir_private.schedule_run;
begin
  for v_lifecycle in
    select l.* from weir_private.lifecycles l
    join weir_private.sweep_progress p on p.lifecycle = l.lifecycle
    cross join lateral (
      select s.due_at from weir_private.schedules s
      where s.lifecycle = l.lifecycle and s.due_at <= v_now and s.due_at < 'infinity'
      order by s.due_at limit 1
    ) oldest
    where l.attached and (p.rests_until > v_now) is not true
    order by oldest.due_at
  loop
    begin
      if has_any_column_privilege(caller, v_lifecycle.table_sql::regclass, 'update')
        and weir_private.try_lock_table(v_lifecycle) then
        v_run := weir_private.claim_from(v_lifecycle.lifecycle, v_now);
      end if;
    exception
      when transaction_rollback then
        raise;
      when others then
        perform weir_private.note_fault(v_lifecycle.lifecycle, sqlerrm, rests => true);
    end;
    exit when v_run.worked;
  end loop;
  return v_run;
end
$$;

-- Applies the run's transition with the sweeper's own rights, and notes its denials or its error.
-- A failure must not stop the sweep, so deferred constraints are checked here, not at commit, and
-- no lock is waited for long.
create function weir_private.attempt_schedule(run weir_private.schedule_run)
returns weir_private.schedule_run language plpgsql set lock_timeout = '1s' as $$
begin
  if run.transition is not null and run.error is null then
    begin
      select r.denials into run.denials from weir.try_apply_transition(
        (run.schedule).lifecycle, (run.schedule).subject, run.transition, (run.schedule).actor,
        (run.schedule).reason, system => true) r;
      set constraints all immediate;
    exception when others or assert_failure then
      get stacked diagnostics run.error = message_text, run.error_state = returned_sqlstate,
        run.error_detail = pg_exception_detail;
    end;
  end if;
  return run;
end
$$;

-- Rests a lifecycle whose table is at fault, and spends no attempt. The subject's due schedules go
-- to the back of the line, in their order, in case the fault shows with this subject alone.
create function weir_private.put_off_schedule(schedule weir_private.schedules, fault text)
returns void language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  perform weir_private.note_fault(schedule.lifecycle, fault, rests => true);
  update weir_private.schedules s
  set status = 'pending', due_at = v_now + due.place * interval '1 microsecond'
  from (
    select d.schedule_id, row_number() over (order by d.due_at, d.schedule_id) as place
    from weir_private.schedules d
    where d.lifecycle = schedule.lifecycle and d.subject = schedule.subject
      and (d.due_at <= v_now or d.schedule_id = schedule.schedule_id)
  ) due
  where s.schedule_id = due.schedule_id;
end
$$;

-- Gives up on a schedule: marks it failed, logs that, and enqueues the lifecycle's failure jobs.
create function weir_private.fail_schedule(run weir_private.schedule_run, error text) returns void
language plpgsql as $$
declare
  v_schedule weir_private.schedules := run.schedule;
  v_record weir_private.records;
begin
  update weir_private.schedules s
  set status = 'failed', due_at = null, attempts = s.attempts + 1, last_error = error
  where s.schedule_id = v_schedule.schedule_id;

  select * into v_record from weir_private.records r
  where r.lifecycle = v_schedule.lifecycle and r.subject = v_schedule.subject;
  perform weir_private.enqueue_for(
    v_record.lifecycle, v_record.subject,
    (weir_private.find_lifecycle(v_record.lifecycle)).enqueues_on_failure, run.transition,
    weir_private.log_event(
      v_record, 'schedule_failed', weir_private.now(), run.transition, v_schedule.actor, error));
end
$$;

-- Deletes the run's schedule if it was applied, and else has it wait, retry or fail. Returns
-- whether the step did any work.
create function weir_private.settle_schedule(run weir_private.schedule_run) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_schedule weir_private.schedules := run.schedule;
  v_codes text[];
  v_error text;
begin
  if run.worked is not true then
    return false;
  elsif weir_private.is_table_fault(run.error_state, run.error_detail) then
    perform weir_private.put_off_schedule(v_schedule, run.error);
    return true;
  elsif run.denials @? '$[*] ? (@.code == "unknown_subject" && !exists(@.guard))' then
    perform weir_private.put_off_schedule(v_schedule, format(
      'row-level security hides rows from role %I, which sweeps', weir_private.session_role()));
    return true;
  end if;
  perform weir_private.note_fault(v_schedule.lifecycle, null);
  if run.transition is null then
    return true;
  end if;
  select array_agg(d ->> 'code'), left(coalesce(run.error, string_agg(
           format('%s: %s', d ->> 'code', d ->> 'message'), '; ')), 1000)
  into v_codes, v_error from jsonb_array_elements(run.denials) d;

  if v_error is null then
    delete from weir_private.schedules s where s.schedule_id = v_schedule.schedule_id;
  elsif run.denials @? '$[*] ? (@.code == "frozen" && !exists(@.guard))' then
    update weir_private.schedules s set status = 'waiting', due_at = r.frozen_until
    from weir_private.records r
    where s.schedule_id = v_schedule.schedule_id
      and (r.lifecycle, r.subject) = (s.lifecycle, s.subject);
  elsif v_schedule.attempts + 1 >= 5 or v_codes && array[
    'unknown_transition', 'terminal_state', 'not_from_current_state', 'sealed',
    'system_not_allowed', 'deadline_passed', 'max_occurrences_reached'
  ] then
    perform weir_private.fail_schedule(run, v_error);
  else
    update weir_private.schedules s
    set status = 'pending', attempts = s.attempts + 1, last_error = v_error,
        due_at = coalesce(weir_private.lifted_at(run.denials),
                          weir_private.now() + interval '1 minute' * 2 ^ s.attempts)
    where s.schedule_id = v_schedule.schedule_id;
  end if;
  return true;
end
$$;
