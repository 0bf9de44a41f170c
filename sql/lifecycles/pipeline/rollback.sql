-- What undoing some moves comes to.
create type weir_private.undo_plan as (
  record weir_private.records,
  columns jsonb,
  hooks weir_private.hook[],
  ignores_freeze boolean,
  denials jsonb
);

-- Works back through the moves, newest first, to the record and columns before them. Writes
-- nothing.
create function weir_private.plan_undo(
  call weir_private.call, record weir_private.records, moves weir_private.history[]
) returns weir_private.undo_plan language plpgsql as $$
declare
  v_move weir_private.history;
  v_rule weir_private.transitions;
  v_image weir_private.column_images;
  v_plan weir_private.undo_plan;
begin
  v_plan.columns := '{}';
  v_plan.ignores_freeze := true;
  v_plan.denials := '[]';
  foreach v_move in array moves loop
    v_rule := weir_private.find_transition(call.lifecycle, v_move.transition);
    select * into v_image from weir_private.column_images i where i.history_id = v_move.history_id;
    if found then
      v_plan.denials := v_plan.denials
        || weir_private.snapshot_denials(call, v_image.after, v_plan.columns);
      v_plan.columns := v_plan.columns || v_image.before;
    end if;
    v_plan.denials := v_plan.denials
      || weir_private.undo_denials(call, v_move, v_rule, v_plan.columns);
    v_plan.ignores_freeze := v_plan.ignores_freeze and 'freeze' = any (v_rule.ignores);
    v_plan.hooks := v_plan.hooks || weir_private.hooks_for(
      call.lifecycle, array[v_rule.compensation], weir_private.context_of_move(call, v_move));

    record.state := v_move.from_state;
    record.head_id := v_move.prior_head_id;
    record.entered_at := v_move.prior_entered_at;
    record.counters := jsonb_strip_nulls(
      record.counters || jsonb_build_object(v_move.transition, v_move.prior_counter));
    if v_move.from_state <> v_move.to_state then
      record.expires_at := v_move.prior_expires_at;
      record.warned_until := v_move.prior_warned_until;
    end if;
  end loop;
  v_plan.record := record;
  return v_plan;
end
$$;

-- The quotas that a rollback must pass: all of the restored state's or, if the state stays, those
-- whose scope the restored `columns` change.
create function weir_private.quotas_reentered(call weir_private.call, columns jsonb)
returns weir_private.quota[] language sql as $$
  select array_agg(q.quota order by q.place)
  from (select quota, row_number() over () as place
        from unnest((weir_private.find_state(call.lifecycle, call.to_state)).quotas) quota) q,
       weir_private.read_columns(call.lifecycle, call.subject, (q.quota).scope) scope
  where call.to_state <> call.state
     or exists (select from jsonb_each(scope) c where columns -> c.key <> c.value)
$$;

-- Refunds, restores the record and appends history. Returns the call, ready for write_subject.
create function weir_private.start_rollback(
  call weir_private.call, plan weir_private.undo_plan, moves weir_private.history[]
) returns weir_private.call language plpgsql as $$
declare
  v_record weir_private.records := plan.record;
  v_history_id bigint;
begin
  perform weir_private.refund_charges(moves);
  v_record.version := v_record.version + 1;
  v_record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(v_record);
  if exists (select from unnest(moves) m where m.from_state <> m.to_state) then
    perform weir_private.schedule_expiry(v_record);
  end if;

  insert into weir_private.history (
    lifecycle, subject, kind, transition, from_state, to_state, version, actor, reason, system,
    created_at, payload)
  values (
    call.lifecycle, call.subject, 'rollback', moves[1].transition, call.state, call.to_state,
    v_record.version, call.actor, call.reason, call.system, call.at,
    jsonb_build_object('undone', array(select m.history_id from unnest(moves) m)))
  returning history_id into v_history_id;

  call.result := weir_private.allowed(call, v_record.version, v_history_id);
  call.writes := true;
  call.changes := plan.columns;
  call.hooks := plan.hooks;
  return call;
end
$$;

-- Checks a rollback and, unless it is refused, delegated or a dry run, starts it.
create function weir_private.decide_rollback(call weir_private.call, record weir_private.records)
returns weir_private.call language plpgsql as $$
declare
  v_moves weir_private.history[] := weir_private.moves_to_undo(record, call.to_history_id);
  v_denials jsonb;
  v_plan weir_private.undo_plan;
  v_quotas record;
begin
  perform weir_private.attached_lifecycle(call.lifecycle, call.revision);
  v_denials := weir_private.no_way_back(call, record, v_moves);
  if v_denials is not null then
    return weir_private.denied(call, record.version, v_denials);
  end if;

  v_plan := weir_private.plan_undo(call, record, v_moves);
  call.to_state := (v_plan.record).state;
  call.delegates := v_plan.hooks is not null and call.mode = 'try';
  if call.delegates then
    return call;
  end if;

  v_denials := weir_private.standing_denials(
    call, record, case when v_plan.ignores_freeze then '{freeze}' else '{}' end::text[]
  ) || v_plan.denials;
  call.quotas := weir_private.quotas_reentered(call, v_plan.columns);
  if call.quotas is not null then
    v_quotas := weir_private.quota_denials(call, call.quotas, v_plan.columns);
    v_denials := v_denials || v_quotas.denials;
    call.scopes := v_quotas.scopes;
  end if;

  if v_denials <> '[]' then
    return weir_private.denied(call, record.version, v_denials);
  elsif call.mode = 'check' then
    call.result := weir_private.allowed(call, record.version, null);
    return call;
  end if;
  return weir_private.start_rollback(call, v_plan, v_moves);
end
$$;
