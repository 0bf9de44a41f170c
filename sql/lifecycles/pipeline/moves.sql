-- The bookkeeping of a move that has been allowed, and the plan for the caller's part of it.

-- Appends a move to history, and moves the record. `row_version` is the version of the row that the
-- caller may now write, if any, and `ttl` that of the new stay. Returns the move's result.
create function weir_private.record_move(
  record weir_private.records, context weir.transition_context, kind text, row_version tid,
  ttl interval default null, charged_owner text default null, charge_entry_id bigint default null
) returns weir.transition_result language plpgsql as $$
declare
  v_leaves boolean := context.to_state <> record.state;
  v_tally jsonb := record.counters -> context.transition;
  v_history_id bigint;
begin
  if record.first_history_id is null then
    record := weir_private.adopt(record);
  end if;

  insert into weir_private.history (
    lifecycle, subject, version, kind, transition, from_state, to_state, actor, reason, payload,
    system, created_at, charged_owner, charge_entry_id, prior_head_id, prior_entered_at,
    prior_expires_at, prior_warned_until, prior_counter, prior_expiry_is_set)
  values (
    record.lifecycle, record.subject, record.version + 1, kind, context.transition, record.state,
    context.to_state, context.actor, context.reason, context.payload, context.system, context.at,
    charged_owner, charge_entry_id, record.head_id, record.entered_at, record.expires_at,
    record.warned_until, v_tally, record.expiry_is_set)
  returning history_id into v_history_id;

  update weir_private.records r
  set state = context.to_state, version = r.version + 1, head_id = v_history_id,
      moved_in = pg_current_xact_id(),
      permits = weir_private.with_permit(r.moved_in, r.permits, row_version, context.to_state),
      entered_at = case when v_leaves then context.at else r.entered_at end,
      expires_at = case when v_leaves then weir_private.add_utc(context.at, ttl)
                        else r.expires_at end,
      warned_until = case when not v_leaves then r.warned_until end,
      expiry_is_set = r.expiry_is_set and not v_leaves,
      counters = case when context.transition is null then r.counters
        else r.counters || jsonb_build_object(context.transition, jsonb_build_array(
          coalesce((v_tally -> 0)::bigint, 0) + 1, context.at)) end
  where r.lifecycle = record.lifecycle and r.subject = record.subject;

  if v_leaves and (record.expires_at is not null or ttl is not null or record.has_stay_schedules)
  then
    perform weir_private.end_stay_schedules(record, v_history_id) where record.has_stay_schedules;
    perform weir_private.schedule_expiry(
      weir_private.read_record(record.lifecycle, record.subject, context.to_state));
  end if;
  return weir_private.new_result(
    ok => true, from_state => record.state, to_state => context.to_state,
    version => record.version + 1, history_id => v_history_id);
end
$$;

-- The statement that write_subject runs when a move sets other columns. It names just those, so
-- that the caller needs the right to no more, and so it cannot be compiled beforehand.
create function weir_private.update_with_changes(lifecycle text, changes jsonb) returns text
language sql stable as $$
  select weir_private.update_sql(l, '$1', '$2', format(
    ', (%s) = (select %s from pg_catalog.jsonb_to_record($3) c (%s))',
    weir_private.column_list(names, ''), weir_private.column_list(names, 'c.'), typed))
  from weir_private.find_lifecycle(update_with_changes.lifecycle) l, lateral (
    select array_agg(a.attname::text), string_agg(format(
      '%s %s', weir_private.name_sql(a.attname), format_type(a.atttypid, a.atttypmod)), ', ')
    from jsonb_object_keys(changes) key
    join pg_attribute a on a.attrelid = to_regclass(l.table_sql) and a.attname = key::name
  ) changed (names, typed)
  where names is not null
$$;

-- The decision to make a move that has been recorded with this result.
create function weir_private.commit_to(
  subject weir_private.subject, request weir_private.request, move weir_private.move,
  result weir.transition_result
) returns weir_private.decision language plpgsql as $$
begin
  if move.changes is not null then
    move.update_sql := weir_private.update_with_changes(subject.lifecycle, move.changes);
  end if;
  if request.idempotency_key is not null then
    perform weir_private.remember_request(subject, request, result);
  end if;
  return weir_private.new_decision(weir_private.new_answer(result), subject.lifecycle, move);
end
$$;

-- The functions that are named, in order, each with the context; null if all the names are.
create function weir_private.hooks_for(context weir.transition_context, names text[])
returns weir_private.hook[] language plpgsql as $$
declare
  v_hook weir_private.hook;
  v_hooks weir_private.hook[];
begin
  v_hook.context := context;
  foreach v_hook.name in array array_remove(names, null) loop
    v_hooks := v_hooks || v_hook;
  end loop;
  return v_hooks;
end
$$;

-- The named members of an object of columns, as far as it has them; null if none is named.
create function weir_private.some_columns(columns jsonb, names text[]) returns jsonb
language plpgsql immutable as $$
declare
  v_name text;
  v_some jsonb := case when names is not null then '{}'::jsonb end;
begin
  foreach v_name in array coalesce(names, '{}') loop
    if columns ? v_name then
      v_some := v_some || jsonb_build_object(v_name, columns -> v_name);
    end if;
  end loop;
  return v_some;
end
$$;

-- The effects that need the row as the write and the hooks left it: a computed expiry, the image
-- for a rollback, and the jobs.
create function weir_private.finish_effects(move weir_private.move, history_id bigint)
returns void language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_lifecycle text collate "C" := (move.context).lifecycle;
  v_rule weir_private.transitions :=
    weir_private.find_transition(v_lifecycle, (move.context).transition);
  v_record weir_private.records;
begin
  if (move.context).to_state <> (move.context).from_state and v_rule.ttl is null then
    select * into v_record from weir_private.records r
    where r.lifecycle = v_lifecycle and r.subject = move.subject;
    perform weir_private.start_stay(v_record) where found;
  end if;

  if move.columns_before is not null then
    insert into weir_private.column_images (history_id, before, after)
    values (history_id, move.columns_before, case
      when v_rule.snapshots is null then '{}'
      else weir_private.some_columns(
        (weir_private.read_facts(v_lifecycle, move.subject, wants_columns => true)).columns,
        v_rule.snapshots)
    end);
  end if;
  if v_rule.enqueues is not null then
    perform weir_private.enqueue_for(
      v_lifecycle, move.subject, v_rule.enqueues, v_rule.transition, history_id);
  end if;
end
$$;
