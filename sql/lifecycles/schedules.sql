-- Sets the expiry of a locked subject's stay, or with null removes it; reschedules and logs it.
create function weir_private.move_expiry(
  subject weir_private.subject, expires_at timestamptz, actor text, reason text
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
begin
  if (weir_private.find_state(subject.lifecycle, subject.state)).expires_via is null then
    perform weir_private.bad_argument(
      'state_never_expires',
      format('state %s has no expires_via', weir_private.quoted(subject.state)));
  end if;
  v_record.expires_at := case
    when expires_at is null then 'infinity'
    else weir_private.valid_instant('expires_at', expires_at)
  end;
  v_record.expiry_is_set := true;
  perform weir_private.save_record(v_record), weir_private.schedule_expiry(v_record);
  perform weir_private.log_event(
    v_record, 'expiry_moved', weir_private.now(), actor => actor, reason => reason,
    payload => jsonb_build_object('expires_at', weir_private.utc_text(expires_at)));
  return expires_at;
end
$$;

create function weir.set_expiry(
  lifecycle text, subject text, expires_at timestamptz, actor text default null,
  reason text default null
) returns timestamptz language sql
return weir_private.move_expiry(
  weir_private.lock_subject(lifecycle, subject, locks => true), expires_at, actor, reason);

comment on function weir.set_expiry is
'Moves the expiry of the subject''s present stay, or with null removes it. The state''s grace and
warnings count from the new instant, and a ttl column no longer moves it.';

-- Moves a locked subject's expiry later by a duration, and returns the new one.
create function weir_private.postpone_expiry(
  subject weir_private.subject, duration interval, actor text, reason text
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_duration interval := weir_private.valid_duration('by', duration);
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
begin
  if isfinite(v_record.expires_at) is not true then
    perform weir_private.bad_argument('no_expiry', format(
      '%s %s has no expiry to extend in state %s; weir.set_expiry gives it one', subject.lifecycle,
      weir_private.quoted(subject.subject), weir_private.quoted(subject.state)));
  end if;
  return weir_private.move_expiry(
    subject, weir_private.add_utc(v_record.expires_at, v_duration), actor, reason);
end
$$;

create function weir.extend_expiry(
  lifecycle text, subject text, by interval, actor text default null, reason text default null
) returns timestamptz language sql
return weir_private.postpone_expiry(
  weir_private.lock_subject(lifecycle, subject, locks => true), by, actor, reason);

comment on function weir.extend_expiry is
'Moves the expiry of the subject''s present stay later, counting from that expiry, as
weir.set_expiry would. Returns the new one. Raises `no_expiry` if the stay has none.';

-- Schedules a transition for a locked subject, and returns the schedule's id.
create function weir_private.add_schedule(
  subject weir_private.subject, transition text, run_at timestamptz, actor text, reason text
) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
  v_run_at timestamptz := weir_private.valid_instant('run_at', run_at);
  v_rule weir_private.transitions :=
    weir_private.declared_transition(subject.lifecycle, transition);
  v_ends_with_stay boolean := subject.state = any (v_rule.from_states);
  v_id bigint;
begin
  if v_rule.run_by = 'user' then
    perform weir_private.bad_argument('system_not_allowed', format(
      '%s is for users only, and a schedule runs as system', weir_private.quoted(transition)));
  end if;

  if v_ends_with_stay then
    v_record.has_stay_schedules := true;
    perform weir_private.save_record(v_record);
  end if;
  insert into weir_private.schedules (
    lifecycle, subject, kind, transition, run_at, due_at, actor, reason, ends_with_stay)
  values (
    subject.lifecycle, subject.subject, 'transition', transition, v_run_at, v_run_at, actor,
    reason, v_ends_with_stay)
  returning schedule_id into v_id;
  return v_id;
end
$$;

create function weir.schedule_transition(
  lifecycle text, subject text, transition text, run_at timestamptz, actor text default null,
  reason text default null
) returns bigint language sql
return weir_private.add_schedule(
  weir_private.lock_subject(lifecycle, subject, locks => true), transition, run_at, actor, reason);

comment on function weir.schedule_transition is
'Has the sweep apply a transition later, as system. Returns the schedule''s id. If the transition
starts from the subject''s present state, the schedule ends when the subject leaves that state.';

-- Ends the schedules of the stay that a move has ended. Failed ones go at once. The others are only
-- marked, so that a rollback can bring them back; the sweep deletes each when it comes due.
create function weir_private.end_stay_schedules(record weir_private.records, history_id bigint)
returns void language plpgsql as $$
begin
  delete from weir_private.schedules s
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay
    and s.status = 'failed';
  update weir_private.schedules s set ended_by = history_id, status = 'pending', due_at = s.run_at
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay
    and s.ended_by is null;
  update weir_private.records r set has_stay_schedules = false
  where r.lifecycle = record.lifecycle and r.subject = record.subject;
end
$$;

-- Deletes the schedules of the stays that a rollback undoes, and revives those of the one that it
-- returns to.
create function weir_private.restore_stay_schedules(
  record weir_private.records, undone weir_private.history[]
) returns void language plpgsql as $$
declare
  v_left_by bigint :=
    (select min(m.history_id) from unnest(undone) m where m.from_state <> m.to_state);
begin
  delete from weir_private.schedules s
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ends_with_stay
    and (s.ended_by is null or s.ended_by > v_left_by);
  update weir_private.schedules s set ended_by = null
  where s.lifecycle = record.lifecycle and s.subject = record.subject and s.ended_by = v_left_by;
  if found then
    update weir_private.records r set has_stay_schedules = true
    where r.lifecycle = record.lifecycle and r.subject = record.subject;
  end if;
end
$$;

-- Deletes one scheduled transition of a locked subject. Returns whether it was there.
create function weir_private.remove_schedule(subject weir_private.subject, schedule_id bigint)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint := weir_private.valid_number('schedule_id', schedule_id, 1);
  v_was_live boolean;
begin
  perform weir_private.require_subject(subject);
  delete from weir_private.schedules s
  where s.schedule_id = v_id and s.lifecycle = ($1).lifecycle and s.subject = ($1).subject
    and s.kind = 'transition'
  returning s.ended_by is null into v_was_live;
  return coalesce(v_was_live, false);
end
$$;

create function weir.cancel_schedule(lifecycle text, subject text, schedule_id bigint)
returns boolean language sql
return weir_private.remove_schedule(
  weir_private.lock_subject(lifecycle, subject, locks => true), schedule_id);

comment on function weir.cancel_schedule is
'Removes a scheduled transition, pending or failed. Returns whether it was there.';

-- Revives one failed schedule of a locked subject, and logs it. Returns whether there was one.
create function weir_private.revive_schedule(
  subject weir_private.subject, schedule_id bigint, actor text, reason text
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_id bigint := weir_private.valid_number('schedule_id', schedule_id, 1);
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
  v_now timestamptz := weir_private.now();
  v_transition text;
begin
  update weir_private.schedules s
  set status = 'pending', attempts = 0, due_at = v_now, last_error = null
  where s.schedule_id = v_id and s.lifecycle = v_record.lifecycle and s.subject = v_record.subject
    and s.status = 'failed'
  returning s.transition into v_transition;
  if not found then
    return false;
  end if;
  perform weir_private.log_event(
    v_record, 'schedule_retried', v_now, v_transition, actor, reason,
    jsonb_build_object('schedule_id', v_id));
  return true;
end
$$;

create function weir.retry_schedule(
  lifecycle text, subject text, schedule_id bigint, actor text default null,
  reason text default null
) returns boolean language sql
return weir_private.revive_schedule(
  weir_private.lock_subject(lifecycle, subject, locks => true), schedule_id, actor, reason);

comment on function weir.retry_schedule is
'Gives a failed schedule, which may be an expiry, all its attempts again, and makes it due now.
Returns false if the subject has no such failed schedule.';
