-- Deciding a rollback.

-- What undoing some moves comes to.
create type weir_private.undo_plan as (
  record weir_private.records,  -- as it will be
  columns jsonb,                -- to put back
  hooks weir_private.hook[],
  ignores_freeze boolean,
  denials jsonb
);

-- Winds the record back over one move.
create function weir_private.wound_back(record weir_private.records, move weir_private.history)
returns weir_private.records language plpgsql as $$
begin
  record.state := move.from_state;
  record.head_id := move.prior_head_id;
  record.entered_at := move.prior_entered_at;
  record.counters := jsonb_strip_nulls(
    record.counters || jsonb_build_object(move.transition, move.prior_counter));
  if move.from_state <> move.to_state then
    record.expires_at := move.prior_expires_at;
    record.expiry_is_set := move.prior_expiry_is_set;
    record.warned_until := move.prior_warned_until;
  end if;
  return record;
end
$$;

-- Goes back through the moves, newest first. `columns` are the row's, as it is now; one that the
-- definition no longer names is not put back.
create function weir_private.plan_undo(
  subject weir_private.subject, request weir_private.request, record weir_private.records,
  moves weir_private.history[], columns jsonb, at timestamptz
) returns weir_private.undo_plan language plpgsql as $$
declare
  v_move weir_private.history;
  v_rule weir_private.transitions;
  v_context weir.transition_context;
  v_image weir_private.column_images;
  v_plan weir_private.undo_plan;
begin
  v_plan.record := record;
  v_plan.record.earlier_permits := case
    when record.moved_in = pg_current_xact_id_if_assigned() then weir_private.keep_permit(record)
  end;
  v_plan.columns := '{}'::jsonb;
  v_plan.ignores_freeze := true;
  v_plan.denials := '[]'::jsonb;
  foreach v_move in array moves loop
    v_rule := weir_private.find_transition(record.lifecycle, v_move.transition);
    v_context := weir_private.new_context(
      lifecycle => record.lifecycle, transition => v_move.transition,
      from_state => v_move.from_state, to_state => v_move.to_state, actor => request.actor,
      reason => request.reason, payload => v_move.payload, system => request.system, at => at);

    select * into v_image from weir_private.column_images i where i.history_id = v_move.history_id;
    if v_image.before = 'null' then
      v_plan.denials := v_plan.denials || weir_private.denial(
        'irreversible',
        format('the snapshots of %s were redacted', weir_private.quoted(v_move.transition)),
        jsonb_build_object('transition', v_move.transition, 'history_id', v_move.history_id));
    elsif found then
      v_image.before := weir_private.with_present_columns(v_move, v_image.before);
      v_image.after := weir_private.with_present_columns(v_move, v_image.after);
      v_plan.denials := v_plan.denials
        || weir_private.snapshot_denials(v_image.after, columns || v_plan.columns);
      v_plan.columns := v_plan.columns
        || weir_private.some_columns(v_image.before, array(select jsonb_object_keys(columns)));
    end if;
    if v_rule.parent is not null then
      v_plan.denials := v_plan.denials || weir_private.own_parent_denials(
        subject, v_rule.parent, v_rule.requires_parent, v_plan.columns);
    end if;
    v_plan.denials := v_plan.denials
      || weir_private.undo_denials(request, v_move, v_rule, v_context, v_plan.columns);
    v_plan.ignores_freeze := v_plan.ignores_freeze and 'freeze' = any (v_rule.ignores);
    v_plan.hooks := v_plan.hooks || weir_private.hooks_for(v_context, array[v_rule.compensation]);
    v_plan.record := weir_private.wound_back(v_plan.record, v_move);
  end loop;
  return v_plan;
end
$$;

-- The places of the restored state's quotas whose scope the plan changes.
create function weir_private.quotas_rescoped(plan weir_private.undo_plan, columns jsonb)
returns integer[] language sql as $$
  select array_agg(q.place) from weir_private.quotas_of((plan.record).lifecycle) q
  where (q.quota).state = (plan.record).state and exists (
    select from unnest((q.quota).scope) name where plan.columns -> name <> columns -> name)
$$;

-- Repays, winds the record back and logs a rollback that has been allowed.
create function weir_private.start_rollback(
  subject weir_private.subject, request weir_private.request, plan weir_private.undo_plan,
  moves weir_private.history[], facts weir_private.facts, at timestamptz
) returns weir_private.decision language plpgsql as $$
declare
  v_record weir_private.records := plan.record;
  v_transfers jsonb := weir_private.repay(moves);
  v_history_id bigint;
  v_result weir.transition_result;
  v_effects weir_private.effects;
begin
  v_record.version := v_record.version + 1;
  v_record.permit := facts.row_version;
  v_record.moved_in := pg_current_xact_id();
  perform weir_private.save_record(v_record);
  if exists (select from unnest(moves) m where m.from_state <> m.to_state) then
    perform weir_private.schedule_expiry(v_record), weir_private.follow_ttl_column(v_record),
            weir_private.restore_stay_schedules(v_record, moves);
  end if;

  insert into weir_private.history (
    lifecycle, subject, kind, transition, from_state, to_state, version, actor, reason, system,
    created_at, transfers, payload)
  values (
    subject.lifecycle, subject.subject, 'rollback', moves[1].transition, subject.state,
    v_record.state, v_record.version, request.actor, request.reason, request.system, at,
    v_transfers, jsonb_build_object(
      'undone', array(select m.history_id from unnest(moves) m),
      'transitions', array(select m.transition from unnest(moves) m)))
  returning history_id into v_history_id;

  v_result := weir_private.new_result(
    ok => true, from_state => subject.state, to_state => v_record.state,
    version => v_record.version, history_id => v_history_id);
  perform weir_private.remember_request(subject, request, v_result)
  where request.idempotency_key is not null;

  v_effects.context.lifecycle := subject.lifecycle;
  v_effects.hooks := plan.hooks;
  v_effects.is_rollback := true;
  return weir_private.new_decision(
    weir_private.new_answer(v_result), subject.lifecycle, subject.subject, v_record.state,
    -- A rollback that restores a scope may change it, so its mark names no state.
    outer_entering => case when v_record.state <> subject.state then weir_private.mark_entering(
      subject.lifecycle, subject.subject,
      case when weir_private.quotas_rescoped(plan, facts.columns) is null then v_record.state end
    ) end,
    effects => weir_private.with_changes(v_effects, plan.columns));
end
$$;

-- The row as the plan would leave it must be live, and must fit each quota that it enters anew.
create function weir_private.restored_row_denials(
  subject weir_private.subject, request weir_private.request, plan weir_private.undo_plan,
  facts weir_private.facts
) returns jsonb language plpgsql as $$
declare
  v_state text collate "C" := (plan.record).state;
  v_enters_all boolean := v_state <> subject.state or coalesce(facts.is_deleted, false);
  v_rescoped integer[] := weir_private.quotas_rescoped(plan, facts.columns);
  v_restored weir_private.facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, locks => subject.is_locked, restored => plan.columns,
    enters => case when v_enters_all or v_rescoped is not null then v_state end);
begin
  if v_restored.is_deleted then
    return weir_private.deleted_subject();
  end if;
  return weir_private.quota_denials(
    subject.lifecycle, subject.subject, v_state,
    array(select f from unnest(v_restored.full_quotas) f
          where v_enters_all or f.place = any (v_rescoped)),
    request.caller, plan.columns);
end
$$;

create function weir_private.decide_rollback(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_decision weir_private.decision := weir_private.screen_request(subject, request);
  v_now timestamptz := weir_private.now();
  v_record weir_private.records;
  v_moves weir_private.history[];
  v_facts weir_private.facts;
  v_plan weir_private.undo_plan;
  v_denials jsonb;
begin
  if v_decision.answer is distinct from null then
    return v_decision;
  end if;
  perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision);
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  v_moves := weir_private.moves_to_undo(v_record, request.to_history_id);
  v_denials := weir_private.no_way_back(v_record, v_moves, request.to_history_id);
  if v_denials is not null then
    return weir_private.refuse_move(subject, request, null, v_record.version, v_denials);
  end if;

  v_facts := weir_private.read_facts(subject.lifecycle, subject.subject, wants_columns => true);
  v_plan := weir_private.plan_undo(subject, request, v_record, v_moves, v_facts.columns, v_now);
  if v_plan.hooks is not null and request.writes and not request.raising then
    return weir_private.new_decision(weir_private.new_answer(null, needs_savepoint => true));
  end if;

  v_denials := weir_private.restored_row_denials(subject, request, v_plan, v_facts);
  if v_denials <> weir_private.deleted_subject() then
    v_denials := weir_private.standing_denials(
      request, v_record, (weir_private.find_state(subject.lifecycle, subject.state)).sealed_after,
      case when v_plan.ignores_freeze then '{freeze}' else '{}' end::text[], v_now
    ) || v_plan.denials || v_denials;
    if (v_plan.record).state <> subject.state then
      v_denials := v_denials || weir_private.reentry_denials(subject, (v_plan.record).state);
    end if;
    v_denials := v_denials || (weir_private.judge_legs(
      weir_private.legs_to_undo(v_moves), subject.is_locked, allow_overdraft => false)).denials;
    if v_plan.hooks is not null then
      v_denials :=
        v_denials || weir_private.hook_denials(subject.lifecycle, request.caller, v_plan.hooks);
    end if;
  end if;

  if v_denials <> '[]' then
    return weir_private.refuse_move(
      subject, request, (v_plan.record).state, v_record.version, v_denials);
  elsif request.writes then
    return weir_private.start_rollback(subject, request, v_plan, v_moves, v_facts, v_now);
  end if;
  return weir_private.allow_move(subject, (v_plan.record).state, v_record.version);
end
$$;
