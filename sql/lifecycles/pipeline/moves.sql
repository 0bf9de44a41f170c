-- The bookkeeping of a move that has been allowed, and the plan for the caller's part of it.

-- Appends a move to history, and moves the record. `row_version` is the version of the row that the
-- caller may now write, if any, and `ttl` that of the new stay. Returns the move's result.
create function weir_private.record_move(
  record weir_private.records, context weir.transition_context, kind text, row_version tid,
  ttl interval default null, paid weir_private.paid default null
) returns weir.transition_result language plpgsql as $$
declare
  v_leaves boolean := context.to_state <> record.state;
  v_tally jsonb := record.counters -> context.transition;
  v_earlier_permits text[];
  v_history_id bigint;
begin
  if record.first_history_id is null then
    record := weir_private.adopt(record);
  end if;
  if record.moved_in = pg_current_xact_id() then
    v_earlier_permits := weir_private.keep_permit(record);
  end if;

  insert into weir_private.history (
    lifecycle, subject, version, kind, transition, from_state, to_state, actor, reason, payload,
    system, created_at, charged_owner, charge_entry_id, prior_head_id, prior_entered_at,
    prior_expires_at, prior_warned_until, prior_counter, prior_expiry_is_set, transfers)
  values (
    record.lifecycle, record.subject, record.version + 1, kind, context.transition, record.state,
    context.to_state, context.actor, context.reason, context.payload, context.system, context.at,
    paid.charged_owner, paid.charge_entry_id, record.head_id, record.entered_at, record.expires_at,
    record.warned_until, v_tally, record.expiry_is_set, paid.transfers)
  returning history_id into v_history_id;

  update weir_private.records r
  set state = context.to_state, version = r.version + 1, head_id = v_history_id,
      moved_in = pg_current_xact_id(), permit = row_version, earlier_permits = v_earlier_permits,
      entered_at = case when v_leaves then context.at else r.entered_at end,
      expires_at = case when v_leaves then weir_private.add_utc(context.at, ttl)
                        else r.expires_at end,
      warned_until = case when not v_leaves then r.warned_until end,
      expiry_is_set = r.expiry_is_set and not v_leaves,
      counters = case when context.transition is null then r.counters
        else r.counters || jsonb_build_object(context.transition, jsonb_build_array(
          coalesce((v_tally -> 0)::bigint, 0) + 1, context.at)) end
  where r.lifecycle = record.lifecycle and r.subject = record.subject;

  if v_leaves then
    if record.has_stay_schedules then
      perform weir_private.end_stay_schedules(record, v_history_id);
    end if;
    if record.expires_at is not null then
      perform weir_private.cancel_expiry(record.lifecycle, record.subject);
    end if;
    if ttl is not null then
      perform weir_private.add_expiry(
        record.lifecycle, record.subject, context.to_state, weir_private.add_utc(context.at, ttl),
        warned_until => null);
    end if;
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

-- Adds other columns to set, if there are any, to a move's effects.
create function weir_private.with_changes(effects weir_private.effects, changes jsonb)
returns weir_private.effects language plpgsql as $$
begin
  if changes is not null then
    effects.changes := changes;
    effects.update_sql := weir_private.update_with_changes((effects.context).lifecycle, changes);
  end if;
  return effects;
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
create function weir_private.finish_effects(
  subject text, effects weir_private.effects, history_id bigint
) returns void language plpgsql :by_key as $$
declare
  v_lifecycle text collate "C" := (effects.context).lifecycle;
  v_record weir_private.records;
  v_after jsonb;
begin
  if effects.starts_stay then
    select * into v_record from weir_private.records r
    where r.lifecycle = v_lifecycle and r.subject = finish_effects.subject;
    perform weir_private.start_stay(v_record) where found;
  end if;

  if effects.snapshots is not null then
    v_after := weir_private.some_columns(
      (weir_private.read_facts(v_lifecycle, subject, wants_columns => true)).columns,
      effects.snapshots);
  end if;
  if effects.columns_before is not null then
    insert into weir_private.column_images (history_id, before, after)
    values (history_id, effects.columns_before, coalesce(v_after, '{}'));
  end if;

  if effects.enqueues is not null then
    perform weir_private.enqueue_for(
      v_lifecycle, subject, effects.enqueues, (effects.context).transition, history_id);
  end if;
end
$$;
