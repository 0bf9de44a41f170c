-- What the triggers on a user's table do with an INSERT, UPDATE or TRUNCATE. They fire when the
-- statement ends, so a call nested in it, as in RETURNING, may have got at the row first.

-- Raises WR103.
create function weir_private.reject_write(lifecycle text, subject text, message text) returns void
language sql as $$
  select weir_private.fail(
    'WR103', 'direct_state_write',
    format('%s %s: %s', lifecycle, weir_private.quoted(subject), message),
    jsonb_build_object('lifecycle', lifecycle, 'subject', subject))
$$;

-- Logs that a row came to be, under the given id, which starts its history.
create function weir_private.log_birth(
  record weir_private.records, state text, import weir_private.imports, at timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.history (
    history_id, lifecycle, subject, kind, to_state, version, created_at, actor, reason)
  values (
    record.first_history_id, record.lifecycle, record.subject,
    case when import.lifecycle is null then 'creation' else 'import' end, state, 0, at,
    import.actor, import.reason);
end
$$;

-- Whether a record was made by a call that found the row, and took it for one from before the
-- lifecycle, in this transaction. Such a record's first history id is unused.
create function weir_private.was_just_adopted(record weir_private.records) returns boolean
language sql
return (record).moved_in = pg_current_xact_id() and not exists (
  select from weir_private.history as h
  where h.lifecycle = (record).lifecycle and h.subject = (record).subject  -- noqa: RF03
    and h.history_id = (record).first_history_id);  -- noqa: RF03

-- Gives an inserted row its record, its first history row and its expiry.
create function weir_private.on_insert(
  lifecycle text, code_revision integer, subject text, state text
) returns void language plpgsql as $$
declare
  v_state weir_private.states := weir_private.declared_state(lifecycle, state, code_revision);
  v_now timestamptz := weir_private.now();
  v_import weir_private.imports;
  v_record weir_private.records;
begin
  subject := weir_private.valid_key('subject', subject);
  select * into v_import from weir_private.open_import(lifecycle);
  if not v_state.insertable and not found then
    perform weir_private.reject_write(lifecycle, subject, format(
      'a row cannot be inserted in state %s; get there by a transition, or see weir.begin_import',
      weir_private.quoted(state)));
  end if;

  select * into v_record from weir_private.records r
  where r.lifecycle = on_insert.lifecycle and r.subject = on_insert.subject;
  if not found or weir_private.was_just_adopted(v_record) is not true then
    perform weir_private.end_record(lifecycle, subject) where found;  -- it is an earlier row's
    v_record := weir_private.first_record(lifecycle, subject, state);
  elsif v_record.version > 0 and v_state.min_dwell is not null then
    perform weir_private.reject_write(lifecycle, subject, format(
      'it must stay %s for a time, so the statement that inserts it cannot move it',
      weir_private.quoted(state)));
  end if;

  perform weir_private.log_birth(v_record, state, v_import, v_now);
  if v_record.state = state then
    v_record.entered_at := v_now;
    v_record.expires_at := weir_private.expiry_of_stay(v_state, subject, v_now);
    perform weir_private.save_record(v_record);
    perform weir_private.schedule_expiry(v_record) where v_state.expires_via is not null;
  end if;
end
$$;

-- Ends a deleted row's record. If its statement has inserted the key again, the new row's trigger
-- may have fired already, so the new row gets a record here that starts now.
create function weir_private.on_delete(
  lifecycle text, subject text, state text, is_replaced boolean
) returns void language plpgsql as $$
declare
  v_record weir_private.records;
begin
  if is_replaced then
    perform weir_private.reject_write(
      r.lifecycle, r.subject, 'the statement that replaces it cannot also move it')
    from weir_private.records r
    where r.lifecycle = on_delete.lifecycle and r.subject = on_delete.subject
      and r.moved_in = pg_current_xact_id() and r.state <> on_delete.state;
  end if;
  perform weir_private.end_record(lifecycle, subject);
  if is_replaced then
    v_record := weir_private.first_record(
      lifecycle, subject, (weir_private.read_facts(lifecycle, subject)).state);
    v_record.entered_at := weir_private.now();
    v_record.moved_in := pg_current_xact_id();
    perform weir_private.save_record(v_record), weir_private.start_stay(v_record);
  end if;
end
$$;

-- Refuses or logs a change of state that has no permit.
create function weir_private.on_direct_write(
  lifecycle text, code_revision integer, subject text, old_state text, new_state text
) returns void language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle, code_revision);
  v_import weir_private.imports;
  v_state weir_private.states;
  v_record weir_private.records;
begin
  select * into v_import from weir_private.open_import(lifecycle);
  if not found and not v_lifecycle.logs_direct_writes then
    perform weir_private.reject_write(lifecycle, subject, format(
      'the state cannot be set from %s to %s directly; use weir.apply_transition',
      weir_private.quoted(old_state), weir_private.quoted(new_state)));
  end if;
  v_state := weir_private.declared_state(lifecycle, new_state, code_revision);

  select * into v_record from weir_private.records r
  where r.lifecycle = on_direct_write.lifecycle and r.subject = on_direct_write.subject;
  if (v_record.moved_in = pg_current_xact_id() and v_record.state <> old_state)
     or (weir_private.read_facts(lifecycle, subject)).state is distinct from new_state then
    perform weir_private.reject_write(
      lifecycle, subject,
      'the statement that sets its state directly cannot also move it; use a second statement');
  end if;

  perform weir_private.record_move(
    weir_private.read_record(lifecycle, subject, old_state),
    weir_private.new_context(
      lifecycle => lifecycle, transition => null, from_state => old_state, to_state => new_state,
      actor => v_import.actor, reason => v_import.reason, payload => null, system => false,
      at => weir_private.now()),
    case when v_import.lifecycle is null then 'direct_write' else 'import' end,
    row_version => null);
  perform weir_private.start_stay(weir_private.read_record(lifecycle, subject, new_state))
  where v_state.expires_via is not null;
end
$$;

-- Ends the records whose rows are gone, which for one partition is not all of them. The planner's
-- defaults let it join by hash.
create function weir_private.on_truncate(lifecycle text) returns void
language plpgsql set row_security = off
set plan_cache_mode = auto set enable_seqscan = on set enable_bitmapscan = on as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_subject text collate "C";
begin
  for v_subject in execute format(
    'select subject from weir_private.records where lifecycle = $1 except select %s from %s t',
    weir_private.subject_sql(v_lifecycle), v_lifecycle.table_sql) using lifecycle
  loop
    perform weir_private.end_record(lifecycle, v_subject);
  end loop;
end
$$;
