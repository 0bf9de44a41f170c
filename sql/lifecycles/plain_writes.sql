-- What the triggers on a user's table do with an INSERT, UPDATE or TRUNCATE.

-- Raises WR103 for a plain write to a subject's row.
create function weir_private.reject_write(lifecycle text, subject text, message text) returns void
language sql as $$
  select weir_private.fail(
    'WR103', 'direct_state_write',
    format('%s %s: %s', lifecycle, weir_private.quoted(subject), message),
    jsonb_build_object('lifecycle', lifecycle, 'subject', subject))
$$;

-- The pipeline moves the record first and the row second. Nobody else can write a record, so
-- finding it ahead of the row is proof that the write is the pipeline's.
create function weir_private.was_moved(lifecycle text, subject text, state text) returns boolean
language plpgsql as $$
begin
  perform from weir_private.records r
  where r.lifecycle = was_moved.lifecycle and r.subject = was_moved.subject
    and r.state = was_moved.state and r.moved_in = pg_current_xact_id();
  return found;
end
$$;

-- Starts the record, history and expiry of a new row, or refuses the state that it was born in.
create function weir_private.on_insert(
  lifecycle text, code_revision integer, subject text, state text
) returns void language plpgsql as $$
declare
  v_state weir_private.states := weir_private.declared_state(lifecycle, state, code_revision);
  v_record weir_private.records;
begin
  subject := weir_private.valid_key('subject', subject);
  if not v_state.insertable then
    perform weir_private.reject_write(lifecycle, subject, format(
      'a row cannot be inserted in state %s; get there by a transition',
      weir_private.quoted(state)));
  end if;

  select * into v_record from weir_private.records r
  where r.lifecycle = on_insert.lifecycle and r.subject = on_insert.subject;
  if v_record.moved_in = pg_current_xact_id() then
    return;  -- the statement that inserted it has already moved it on
  elsif found then
    perform weir_private.end_record(lifecycle, subject);  -- of a row deleted with no trigger
  end if;

  v_record := null;
  v_record.lifecycle := lifecycle;
  v_record.subject := subject;
  v_record.state := state;
  v_record.version := 0;
  v_record.counters := '{}';
  v_record.entered_at := weir_private.now();
  v_record.expires_at := weir_private.expiry_of_stay(v_state, subject, v_record.entered_at);

  insert into weir_private.history (lifecycle, subject, kind, to_state, version, created_at)
  values (lifecycle, subject, 'creation', state, 0, v_record.entered_at)
  returning history_id, history_id into v_record.first_history_id, v_record.head_id;
  insert into weir_private.records (
    lifecycle, subject, state, version, counters, entered_at, expires_at, first_history_id, head_id)
  values (
    v_record.lifecycle, v_record.subject, v_record.state, v_record.version, v_record.counters,
    v_record.entered_at, v_record.expires_at, v_record.first_history_id, v_record.head_id);
  if v_record.expires_at is not null then
    perform weir_private.schedule_expiry(v_record);
  end if;
end
$$;

-- Refuses a change of state that is not the pipeline's, or logs it if the definition says so.
create function weir_private.on_direct_write(
  lifecycle text, code_revision integer, subject text, old_state text, new_state text
) returns void language plpgsql as $$
declare
  v_call weir_private.call :=
    weir_private.new_call(lifecycle, subject, true, to_state => new_state);
  v_record weir_private.records;
begin
  if not (weir_private.attached_lifecycle(lifecycle, code_revision)).logs_direct_writes then
    perform weir_private.reject_write(lifecycle, subject, format(
      'the state cannot be set from %s to %s directly; use weir.apply_transition',
      weir_private.quoted(old_state), weir_private.quoted(new_state)));
  end if;
  perform weir_private.declared_state(lifecycle, new_state, code_revision);

  v_call.state := old_state;
  v_call.at := weir_private.now();
  v_record := weir_private.read_record(lifecycle, subject, old_state);
  perform weir_private.start_stay(weir_private.record_move(v_call, v_record, 'direct_write'));
end
$$;

-- Ends the records of the rows that are gone. It looks for each row, since the TRUNCATE may have
-- been of one partition only.
create function weir_private.on_truncate(lifecycle text) returns void
language plpgsql set row_security = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_table text;
begin
  foreach v_table in array array['records', 'schedules', 'transition_requests'] loop
    execute format(
      'delete from weir_private.%I r where r.lifecycle = $1 '
      'and not exists (select from %s t where t.%I::text collate "C" = r.subject)',
      v_table, v_lifecycle.table_sql, v_lifecycle.key_column)
    using lifecycle;
  end loop;
end
$$;
