-- Deciding a transition or an override.

-- The sweep marks the schedule that it is running. Only that makes a move an expiry.
create function weir_private.is_expiring(subject weir_private.subject) returns boolean
language plpgsql as $$
begin
  perform from weir_private.schedules s
  where s.lifecycle = ($1).lifecycle and s.subject = ($1).subject and s.kind = 'expiry'
    and s.status = 'running';
  return found;
end
$$;

-- Adds the stamps, hooks and other effects of a transition to its move.
create function weir_private.with_effects(
  move weir_private.move, rule weir_private.transitions, facts weir_private.facts
) returns weir_private.move language plpgsql as $$
declare
  v_leaves boolean := (move.context).from_state <> rule.to_state;
  v_stamps text[] := case when v_leaves then rule.stamps end;
begin
  move.has_effects := true;
  move.sets_stamps := v_stamps is not null;
  move.columns_before := weir_private.some_columns(facts.columns, v_stamps || rule.snapshots);
  if move.changes is not null and move.sets_stamps then
    move.changes := move.changes || (
      select jsonb_object_agg(stamp, weir_private.utc_text((move.context).at))
      from unnest(v_stamps) stamp);
  end if;
  if rule.has_hooks then
    move.hooks := weir_private.hooks_for(move.context, case
      when v_leaves then array[
        (weir_private.find_state(rule.lifecycle, (move.context).from_state)).on_exit, rule.handler,
        (weir_private.find_state(rule.lifecycle, rule.to_state)).on_enter]
      else array[rule.handler]
    end);
  end if;
  return move;
end
$$;

-- Charges for and records a transition that has been allowed, and plans the caller's part of it.
create function weir_private.start_transition(
  subject weir_private.subject, request weir_private.request, rule weir_private.transitions,
  record weir_private.records, facts weir_private.facts, context weir.transition_context,
  charge weir_private.charge
) returns weir_private.decision language plpgsql as $$
declare
  v_move weir_private.move := weir_private.new_move(
    subject.subject, context, changes => request.changes,
    outer_entering => case when rule.has_scopes and rule.to_state <> subject.state then
      weir_private.mark_entering(subject.lifecycle, subject.subject, rule.to_state) end);
begin
  if charge.amount is not null then
    perform weir_private.take_charge(subject, rule, charge);
  end if;
  if rule.has_effects then
    v_move := weir_private.with_effects(v_move, rule, facts);
  end if;
  return weir_private.commit_to(subject, request, v_move, weir_private.record_move(
    record, context,
    case when request.system and weir_private.is_expiring(subject) then 'expiry'
         else 'transition' end,
    facts.row_version, rule.ttl, (charge.account).owner, (charge.account).next_id));
end
$$;

-- Asks every rule, in the documented order, and takes each lock in the documented order.
create function weir_private.decide_transition(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_decision weir_private.decision := weir_private.screen_request(subject, request);
  v_rule weir_private.transitions;
  v_record weir_private.records;
  v_context weir.transition_context;
  v_facts weir_private.facts;
  v_charge weir_private.charge;
  v_denials jsonb;
begin
  if v_decision.answer is distinct from null then
    return v_decision;
  end if;

  select * into v_rule from weir_private.transitions t
  where t.lifecycle = ($1).lifecycle and t.transition = ($2).transition;
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  if (subject.state = any (v_rule.from_states) and v_rule.revision >= subject.revision) is not true
  then
    return weir_private.refuse_move(
      subject, request, v_rule.to_state, v_record.version,
      weir_private.wrong_start(subject, request.transition, v_rule));
  -- Hits must stay spent if a hook fails, so they are decided before the savepoint.
  elsif v_rule.has_hooks and request.writes and not request.raising
    and (v_rule.rate_limits is null or request.system or request.receipt is not null) then
    return weir_private.new_decision(weir_private.new_answer(null, true, request.receipt));
  end if;

  v_context := weir_private.new_context(
    lifecycle => subject.lifecycle, transition => request.transition, from_state => subject.state,
    to_state => v_rule.to_state, actor => request.actor, reason => request.reason,
    payload => request.payload, system => request.system, at => weir_private.now());
  v_facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, request.transition, v_context,
    enters => nullif(v_rule.to_state, subject.state), locks => subject.is_locked,
    wants_columns => request.writes and (v_rule.stamps || v_rule.snapshots) is not null);
  if v_facts.is_deleted then
    return weir_private.refuse_move(
      subject, request, v_rule.to_state, v_record.version, weir_private.deleted_subject());
  end if;

  -- The usual call passes this one test, and so skips every rule that it does not have.
  if v_rule.has_checks or not weir_private.may_run(v_rule.run_by, request.system)
     or request.expected_version <> v_record.version or v_context.at < v_record.frozen_until
     or v_facts.full_quotas is not null then
    v_denials := weir_private.rule_denials(request, v_rule, v_record, v_facts, v_context.at)
      || weir_private.guard_denials(v_rule, v_facts.guard_codes);
    if v_facts.full_quotas is not null then
      v_denials := v_denials || weir_private.quota_denials(
        subject.lifecycle, subject.subject, v_rule.to_state, v_facts.full_quotas, request.caller);
    end if;
    if v_rule.cost_amount is not null then
      v_charge := weir_private.check_cost(subject, v_rule, v_facts, v_context.at);
      v_denials := v_denials || v_charge.denials;
    end if;
    if v_rule.rate_limits is not null and not request.system then
      v_denials := v_denials || weir_private.rate_denials(
        subject, request, v_rule, v_record.version, v_context.at, v_denials = '[]');
    end if;

    if v_denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_denials,
        waiting_helps => weir_private.rule_denials(
          request, v_rule, v_record, v_facts, weir_private.lifted_at(v_denials)) = '[]');
    elsif v_rule.has_hooks and request.writes and not request.raising then
      return weir_private.new_decision(weir_private.new_answer(null, true, weir_private.new_receipt(
        subject.lifecycle, subject.subject, request.transition, request.actor, v_record.version)));
    end if;
  end if;

  if request.writes then
    return weir_private.start_transition(
      subject, request, v_rule, v_record, v_facts, v_context, v_charge);
  end if;
  return weir_private.allow_move(subject, v_rule.to_state, v_record.version);
end
$$;

-- An override asks no rule. It only needs a subject, and a state that the lifecycle has.
create function weir_private.decide_override(
  subject weir_private.subject, request weir_private.request, state text
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_context weir.transition_context := weir_private.new_context(
    lifecycle => subject.lifecycle, transition => null, from_state => subject.state,
    to_state => state, actor => request.actor, reason => request.reason, payload => null,
    system => false, at => weir_private.now());
begin
  perform weir_private.require_subject(subject),
          weir_private.check_audit(request.actor, request.reason),
          weir_private.declared_state(
            subject.lifecycle, weir_private.valid_name('state', state), subject.revision),
          weir_private.forget_bounds();
  return weir_private.commit_to(
    subject, request, weir_private.new_move(subject.subject, v_context, has_effects => true),
    weir_private.record_move(
      weir_private.read_record(subject.lifecycle, subject.subject, subject.state), v_context,
      'override', (weir_private.read_facts(subject.lifecycle, subject.subject)).row_version));
end
$$;
