-- Sets the expiry of a locked subject's stay, or with null removes it; reschedules and logs it.
create function weir_private.move_expiry(
  subject weir_private.subject, expires_at timestamptz, actor text, reason text
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
warnings count from the new instant.';

-- Moves a locked subject's expiry later by a duration, and returns the new one.
create function weir_private.postpone_expiry(
  subject weir_private.subject, duration interval, actor text, reason text
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
  v_id bigint;
begin
  perform weir_private.claim_record(subject, actor, reason),
          weir_private.valid_instant('run_at', run_at);
  if (weir_private.declared_transition(subject.lifecycle, transition)).run_by = 'user' then
    perform weir_private.bad_argument('system_not_allowed', format(
      '%s is for users only, and a schedule runs as system', weir_private.quoted(transition)));
  end if;

  insert into weir_private.schedules (
    lifecycle, subject, kind, transition, run_at, due_at, actor, reason)
  values (
    subject.lifecycle, subject.subject, 'transition', transition, run_at, run_at, actor,
    reason)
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
'Has the sweep apply a transition later, as system. Returns the schedule''s id.';

-- Deletes one scheduled transition of a locked subject. Returns whether it was there.
create function weir_private.remove_schedule(subject weir_private.subject, schedule_id bigint)
returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint := weir_private.valid_number('schedule_id', schedule_id, 1);
begin
  perform weir_private.require_subject(subject);
  delete from weir_private.schedules s
  where s.schedule_id = v_id and s.lifecycle = ($1).lifecycle and s.subject = ($1).subject
    and s.kind = 'transition';
  return found;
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
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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
