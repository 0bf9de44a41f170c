-- The nearest instant in the years 1 to 9999, since most clients can read no other. Infinity, which
-- means never, stays as it is, and so does null.
create function weir_private.within_years(instant timestamptz) returns timestamptz
language sql immutable
return case
  when instant < '0001-01-02 00:00+00' then '0001-01-02 00:00+00'
  when instant > '9999-12-31 00:00+00' and isfinite(instant) then '9999-12-31 00:00+00'
  else instant
end;

-- When a stay that starts now, or started then, runs out. Null if the state has no ttl.
create function weir_private.expiry_of_stay(
  state weir_private.states, subject text, entered_at timestamptz
) returns timestamptz language plpgsql as $$
declare
  v_facts weir_private.facts;
begin
  if state.ttl_sql is null and state.expires_at is null then
    return weir_private.within_years(weir_private.add_utc(entered_at, state.ttl));
  end if;
  v_facts := weir_private.read_facts(state.lifecycle, subject, stay_in => state.state);
  return weir_private.within_years(
    coalesce(v_facts.expires_at, weir_private.add_utc(entered_at, v_facts.ttl)));
end
$$;

-- Deletes the schedules of the subject's expiry and its warnings.
create function weir_private.cancel_expiry(lifecycle text, subject text) returns void
language plpgsql as $$
begin
  delete from weir_private.schedules s
  where s.lifecycle = cancel_expiry.lifecycle and s.subject = cancel_expiry.subject
    and s.kind <> 'transition';
end
$$;

-- Schedules a stay's expiry, and those of its warnings that come after `warned_until`.
create function weir_private.add_expiry(
  lifecycle text, subject text, state text, expires_at timestamptz, warned_until timestamptz
) returns void language plpgsql as $$
declare
  v_state weir_private.states;
  v_run_at timestamptz;
begin
  select * into v_state from weir_private.states s
  where s.lifecycle = add_expiry.lifecycle and s.state = add_expiry.state;
  if v_state.expires_via is null then
    return;
  end if;

  v_run_at := weir_private.within_years(weir_private.add_utc(expires_at, v_state.grace));
  insert into weir_private.schedules (lifecycle, subject, kind, transition, run_at, due_at)
  values (lifecycle, subject, 'expiry', v_state.expires_via, v_run_at, v_run_at);
  if v_state.warn_before is not null then
    insert into weir_private.schedules (lifecycle, subject, kind, transition, run_at, due_at)
    select distinct lifecycle, subject, 'warning', v_state.expires_via, warns_at, warns_at
    from unnest(v_state.warn_before) lead,
         weir_private.within_years(weir_private.add_utc(expires_at, -lead)) warns_at
    where warns_at > coalesce(warned_until, '-infinity');
  end if;
end
$$;

-- Makes the subject's expiry and warnings match its record. A warning that has fired is scheduled
-- again only if a later expiry puts it after the last one that did.
create function weir_private.schedule_expiry(record weir_private.records) returns void
language plpgsql as $$
begin
  perform weir_private.cancel_expiry(record.lifecycle, record.subject);
  perform weir_private.add_expiry(
    record.lifecycle, record.subject, record.state, record.expires_at, record.warned_until)
  where record.expires_at < 'infinity';
end
$$;

-- Writes the whole record, whether or not it was stored before.
create function weir_private.save_record(record weir_private.records) returns void
language plpgsql as $$
begin
  insert into weir_private.records (
    lifecycle, subject, version, entered_at, first_history_id, head_id, moved_in, frozen_until,
    expires_at, warned_until, state, counters, frozen_reason, permit, earlier_permits,
    expiry_is_set, has_stay_schedules)
  values (
    record.lifecycle, record.subject, record.version, record.entered_at, record.first_history_id,
    record.head_id, record.moved_in, record.frozen_until, record.expires_at, record.warned_until,
    record.state, record.counters, record.frozen_reason, record.permit, record.earlier_permits,
    record.expiry_is_set, record.has_stay_schedules)
  on conflict on constraint records_pkey do update set
    version = excluded.version, entered_at = excluded.entered_at,
    first_history_id = excluded.first_history_id, head_id = excluded.head_id,
    moved_in = excluded.moved_in, frozen_until = excluded.frozen_until,
    expires_at = excluded.expires_at, warned_until = excluded.warned_until, state = excluded.state,
    counters = excluded.counters, frozen_reason = excluded.frozen_reason,
    permit = excluded.permit, earlier_permits = excluded.earlier_permits,
    expiry_is_set = excluded.expiry_is_set, has_stay_schedules = excluded.has_stay_schedules;
end
$$;

-- Gives a stay the expiry that its state's ttl asks for, unless it has one. Says whether it did.
-- After a move this follows the write and the hooks, which may set the column that is the ttl.
create function weir_private.start_stay(record weir_private.records) returns boolean
language plpgsql as $$
begin
  if record.expires_at is not null then
    return false;
  end if;
  record.expires_at := weir_private.expiry_of_stay(
    weir_private.find_state(record.lifecycle, record.state), record.subject, record.entered_at);
  if record.expires_at is null then
    return false;
  end if;
  perform weir_private.save_record(record), weir_private.schedule_expiry(record);
  return true;
end
$$;

-- The record of a new row, not yet stored, and without its entry time and expiry.
create function weir_private.first_record(lifecycle text, subject text, state text)
returns weir_private.records language plpgsql as $$
declare
  v_record weir_private.records;
begin
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := 0;
  v_record.expiry_is_set := false;
  v_record.counters := '{}'::jsonb;
  v_record.first_history_id := weir_private.next_id('weir_private.history_ids');
  v_record.head_id := v_record.first_history_id;
  return v_record;
end
$$;

-- The record of a row that was there before the lifecycle, or that changed state while it was
-- detached. It is only worked out here; a null `first_history_id` marks it as not yet stored.
create function weir_private.presumed_record(
  lifecycle text, subject text, state text, stale weir_private.records
) returns weir_private.records language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_record weir_private.records;
begin
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := coalesce(stale.version + 1, 0);
  v_record.counters := coalesce(stale.counters, '{}');
  v_record.expiry_is_set := false;
  v_record.frozen_until := stale.frozen_until;
  v_record.frozen_reason := stale.frozen_reason;
  v_record.earlier_permits := case
    when stale.moved_in = pg_current_xact_id_if_assigned() then weir_private.keep_permit(stale) end;
  v_record.entered_at := case when stale.version is null then v_lifecycle.first_attached_at
                              else v_lifecycle.defined_at end;
  if v_lifecycle.entered_at is not null then
    v_record.entered_at := weir_private.within_years(coalesce(
      (weir_private.read_facts(lifecycle, subject, wants_entry => true)).entered_at,
      v_record.entered_at));
  end if;
  v_record.expires_at := weir_private.expiry_of_stay(
    weir_private.find_state(lifecycle, state), subject, v_record.entered_at);
  return v_record;
end
$$;

-- The subject's record. `state` is what its row says; a record that disagrees is out of date, and a
-- presumed one is returned in its place.
create function weir_private.read_record(lifecycle text, subject text, state text)
returns weir_private.records language plpgsql as $$
declare
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = read_record.lifecycle and r.subject = read_record.subject;
  if v_record.state = state then
    return v_record;
  end if;
  return weir_private.presumed_record(lifecycle, subject, state, v_record);
end
$$;

-- Stores a record that was only presumed, with its expiry, and returns it as stored.
create function weir_private.adopt(record weir_private.records) returns weir_private.records
language plpgsql as $$
declare
  v_stale_first_id bigint;
begin
  if record.first_history_id is not null then
    return record;
  end if;
  if record.version > 0 then
    select r.first_history_id into v_stale_first_id from weir_private.records r
    where r.lifecycle = record.lifecycle and r.subject = record.subject;
    delete from weir_private.schedules s
    where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay;
  end if;
  record.first_history_id :=
    coalesce(v_stale_first_id, weir_private.next_id('weir_private.history_ids'));
  record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(record);
  if record.expires_at is not null or v_stale_first_id is not null then
    perform weir_private.schedule_expiry(record);
  end if;
  return record;
end
$$;

-- The stored record of a subject that the caller has locked. Raises for a bad actor or reason.
create function weir_private.claim_record(subject weir_private.subject, actor text, reason text)
returns weir_private.records language plpgsql as $$
begin
  perform weir_private.require_subject(subject), weir_private.check_audit(actor, reason);
  return weir_private.adopt(
    weir_private.read_record(subject.lifecycle, subject.subject, subject.state));
end
$$;

-- Deletes a subject's record, schedules and idempotency keys. Its history stays.
create function weir_private.end_record(lifecycle text, subject text) returns void
language plpgsql as $$
begin
  delete from weir_private.records r
  where r.lifecycle = end_record.lifecycle and r.subject = end_record.subject;
  delete from weir_private.schedules s
  where s.lifecycle = end_record.lifecycle and s.subject = end_record.subject;
  delete from weir_private.transition_requests q
  where q.lifecycle = end_record.lifecycle and q.subject = end_record.subject;
end
$$;

-- Lets the sweep look again at schedules that were waiting for a freeze to end or a row to return.
create function weir_private.wake_schedules(lifecycle text, subject text) returns void
language sql as $$
  update weir_private.schedules s set due_at = s.run_at, status = 'pending'
  where s.lifecycle = wake_schedules.lifecycle and s.subject = wake_schedules.subject
    and s.status = 'waiting'
$$;

-- A history row for something that leaves the state as it is.
create function weir_private.log_event(
  record weir_private.records, kind text, at timestamptz, transition text default null,
  actor text default null, reason text default null, payload jsonb default null
) returns bigint language sql as $$
  insert into weir_private.history (
    lifecycle, subject, version, from_state, to_state, kind, created_at, transition, actor, reason,
    payload)
  values (record.lifecycle, record.subject, record.version, record.state, record.state, kind, at,
          transition, actor, reason, payload)
  returning history_id
$$;

-- Every job that a lifecycle enqueues gets these same four arguments.
create function weir_private.enqueue_for(
  lifecycle text, subject text, jobs text[], transition text, history_id bigint
) returns void language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  v_job.args := jsonb_build_object(
    'lifecycle', lifecycle, 'subject', subject, 'transition', transition, 'history_id', history_id);
  foreach v_job.job in array coalesce(jobs, '{}') loop
    perform weir_private.insert_job(v_job, weir_private.now());
  end loop;
end
$$;
