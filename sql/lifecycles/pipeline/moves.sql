-- The bookkeeping of a move that has been allowed, and the plan for the caller's part of it.

-- Moves the record and appends to history. Returns the record as it now is.
create function weir_private.record_move(
  call weir_private.call, record weir_private.records, kind text,
  charged_owner text default null, charge_entry_id bigint default null
) returns weir_private.records language plpgsql as $$
declare
  v_leaves boolean := call.to_state <> record.state;
  v_tally jsonb := record.counters -> call.transition;
  v_moved weir_private.records;
begin
  if record.first_history_id is null then
    record := weir_private.adopt(record);
  end if;

  insert into weir_private.history (
    created_at, version, system, lifecycle, subject, kind,
    transition, from_state, to_state, actor, reason, payload,
    charged_owner, charge_entry_id, prior_head_id, prior_entered_at, prior_expires_at,
    prior_warned_until, prior_counter)
  values (
    call.at, record.version + 1, call.system, call.lifecycle, call.subject, kind,
    call.transition, record.state, call.to_state, call.actor, call.reason, call.payload,
    charged_owner, charge_entry_id, record.head_id, record.entered_at, record.expires_at,
    record.warned_until, v_tally)
  returning history_id into v_moved.head_id;

  update weir_private.records r
  set state = call.to_state, version = r.version + 1, head_id = v_moved.head_id,
      moved_in = case when kind <> 'direct_write' then pg_current_xact_id() end,
      entered_at = case when v_leaves then call.at else r.entered_at end,
      expires_at = case when not v_leaves then r.expires_at end,
      warned_until = case when not v_leaves then r.warned_until end,
      counters = case when call.transition is null then r.counters
        else r.counters || jsonb_build_object(call.transition, jsonb_build_array(
          coalesce((v_tally -> 0)::bigint, 0) + 1, call.at)) end
  where r.lifecycle = call.lifecycle and r.subject = call.subject
  returning * into v_moved;

  if v_leaves and record.expires_at is not null then
    perform weir_private.schedule_expiry(v_moved);
  end if;
  return v_moved;
end
$$;

-- Gives a stay the expiry that its state's ttl asks for, unless it has one. This comes after the
-- write and the hooks, which may set the column that the ttl is read from.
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

-- Raises unless the call's `changes` is an object of columns that a transition may set.
create function weir_private.check_changes(call weir_private.call) returns void
language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(call.lifecycle);
begin
  if jsonb_typeof(call.changes) <> 'object' then
    perform weir_private.bad_argument('invalid_changes', 'changes must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'invalid_changes',
    format(case when c.name is null then 'changes names %s, which is not a column'
                else 'changes may not set column %s' end, weir_private.quoted(key)),
    jsonb_build_object('column', key))
  from jsonb_object_keys(call.changes) key
  left join weir_private.find_column(to_regclass(v_lifecycle.table_sql), key) c on true
  where c.name is null or not c.is_writable
     or key in (v_lifecycle.key_column, v_lifecycle.state_column);
end
$$;

-- The statement that write_subject runs when the write has `changes`.
create function weir_private.update_with_changes(call weir_private.call) returns text
language sql stable as $$
  select weir_private.update_sql(weir_private.find_lifecycle(call.lifecycle), '$1', '$2', format(
    ', (%s) = (select %s from pg_catalog.jsonb_populate_record(t.*, $3) c)',
    weir_private.column_list(names, ''), weir_private.column_list(names, 'c.')))
  from (select array(select jsonb_object_keys(call.changes))) changed (names)
  where names <> '{}'
$$;

-- The statements that call these functions on the subject's row, in order. Null names are skipped.
create function weir_private.hooks_for(
  lifecycle text, names text[], context weir.transition_context
) returns weir_private.hook[] language plpgsql stable as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_name text;
  v_hook weir_private.hook;
  v_hooks weir_private.hook[];
begin
  v_hook.context := context;
  foreach v_name in array array_remove(names, null) loop
    v_hook.statement := format(
      'select %s(t.*, $2) from %s t where %s',
      v_name, v_lifecycle.table_sql, weir_private.key_is(v_lifecycle, '$1'));
    v_hooks := v_hooks || v_hook;
  end loop;
  return v_hooks;
end
$$;

-- Adds the move's stamps and hooks to the call, and the columns' values from before the write.
create function weir_private.plan_effects(call weir_private.call, rule weir_private.transitions)
returns weir_private.call language plpgsql as $$
declare
  v_source weir_private.states;
  v_target weir_private.states;
begin
  if call.to_state <> call.state then
    v_source := weir_private.find_state(call.lifecycle, call.state);
    v_target := weir_private.find_state(call.lifecycle, call.to_state);
  end if;

  call.has_effects := true;
  call.before := weir_private.read_columns(
    call.lifecycle, call.subject, array(select distinct unnest(v_target.stamps || rule.snapshots)));
  call.changes := coalesce(call.changes, '{}') || (
    select coalesce(jsonb_object_agg(stamp, weir_private.utc_text(call.at)), '{}')
    from unnest(v_target.stamps) stamp);
  if rule.has_hooks then
    call.hooks := weir_private.hooks_for(
      call.lifecycle, array[v_source.on_exit, rule.handler, v_target.on_enter],
      weir_private.context_of(call));
  end if;
  return call;
end
$$;

-- The part of a move's effects that needs the row as the write and the hooks left it.
create function weir_private.finish_effects(call weir_private.call) returns void
language plpgsql as $$
declare
  v_rule weir_private.transitions := weir_private.find_transition(call.lifecycle, call.transition);
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = call.lifecycle and r.subject = call.subject;
  if found and call.to_state <> call.state then
    perform weir_private.start_stay(v_record);
  end if;
  if found and call.before <> '{}' then
    insert into weir_private.column_images (history_id, before, after) values (
      (call.result).history_id, call.before,
      weir_private.read_columns(call.lifecycle, call.subject, v_rule.snapshots));
  end if;
  perform weir_private.enqueue_for(
    call.lifecycle, call.subject, v_rule.enqueues, call.transition, (call.result).history_id);
end
$$;
