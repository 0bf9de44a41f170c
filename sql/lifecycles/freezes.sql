-- Sets the freeze, or with a null `until` lifts it. Returns whether the subject was frozen.
create function weir_private.set_freeze(
  subject weir_private.subject, until timestamptz, actor text, reason text
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_record weir_private.records := weir_private.claim_record(subject, actor, reason);
  v_now timestamptz := weir_private.now();
  v_was_frozen boolean := coalesce(v_now < v_record.frozen_until, false);
begin
  if until is null and not v_was_frozen then
    return false;
  elsif until <> 'infinity' then
    perform weir_private.valid_future('until', until, v_now);
  end if;

  v_record.frozen_until := until;
  v_record.frozen_reason := case when until is not null then reason end;
  perform weir_private.save_record(v_record);
  perform weir_private.wake_schedules(subject.lifecycle, subject.subject);
  perform weir_private.log_event(
    v_record, case when until is null then 'unfreeze' else 'freeze' end, v_now,
    actor => actor, reason => reason,
    payload => case when until < 'infinity' then
      jsonb_build_object('until', weir_private.utc_text(until)) end);
  return v_was_frozen;
end
$$;

create function weir.freeze_subject(
  lifecycle text, subject text, until timestamptz default null, actor text default null,
  reason text default null
) returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(lifecycle, subject, locks => true), coalesce(until, 'infinity'),
  actor, reason);

comment on function weir.freeze_subject is
'Refuses the subject''s transitions, but for those that ignore a freeze, until a time or until it is
lifted. Replaces any earlier freeze, and returns whether there was one.';

create function weir.unfreeze_subject(
  lifecycle text, subject text, actor text default null, reason text default null
) returns boolean language sql
return weir_private.set_freeze(
  weir_private.lock_subject(lifecycle, subject, locks => true), null, actor, reason);

comment on function weir.unfreeze_subject is
'Lifts a freeze. Returns whether the subject was frozen.';
