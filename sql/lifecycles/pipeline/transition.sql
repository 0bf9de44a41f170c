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

-- The hooks that a transition runs, in order; null if it runs none.
create function weir_private.hooks_of(
  rule weir_private.transitions, context weir.transition_context
) returns weir_private.hook[] language plpgsql as $$
begin
  return weir_private.hooks_for(context, case
    when context.from_state <> context.to_state then array[
      (weir_private.find_state(rule.lifecycle, context.from_state)).on_exit, rule.handler,
      (weir_private.find_state(rule.lifecycle, context.to_state)).on_enter]
    else array[rule.handler]
  end);
end
$$;

-- What a transition does besides setting the state.
create function weir_private.effects_of(
  rule weir_private.transitions, context weir.transition_context, changes jsonb, columns jsonb
) returns weir_private.effects language plpgsql as $$
declare
  v_leaves boolean := context.from_state <> context.to_state;
  v_stamps text[] := case when v_leaves then rule.stamps end;
  v_effects weir_private.effects;
begin
  v_effects.context := context;
  v_effects.sets_stamps := v_stamps is not null;
  v_effects.starts_stay := v_leaves and rule.computes_ttl;
  v_effects.columns_before := weir_private.some_columns(columns, v_stamps || rule.snapshots);
  v_effects.snapshots := rule.snapshots;
  v_effects.enqueues := rule.enqueues;
  if rule.has_hooks then
    v_effects.hooks := weir_private.hooks_of(rule, context);
  end if;
  if changes is not null then
    return weir_private.with_changes(v_effects, changes || (
      select coalesce(jsonb_object_agg(stamp, weir_private.utc_text(context.at)), '{}')
      from unnest(v_stamps) stamp));
  end if;
  return v_effects;
end
$$;

-- The facts with the verdicts of the guards on the row as `changes` leave it. Raises if those would
-- alter a transfer, since either row could then be the one that was meant.
create function weir_private.with_changed_row(
  facts weir_private.facts, subject weir_private.subject, context weir.transition_context,
  changes jsonb
) returns weir_private.facts language plpgsql as $$
declare
  v_changed weir_private.facts := weir_private.read_facts(
    subject.lifecycle, subject.subject, context.transition, context, restored => changes);
begin
  if v_changed.is_deleted then  -- No rule is asked about a deleted row.
    return facts;
  elsif array(select l from unnest(facts.legs) l where l.kind = 'transfer')
     <> array(select l from unnest(v_changed.legs) l where l.kind = 'transfer') then
    perform weir_private.bad_argument(
      'invalid_changes', 'changes would alter a transfer; set those columns first');
  end if;
  facts.guard_codes := v_changed.guard_codes;
  return facts;
end
$$;

-- Asks the rules of a transition, in the documented order, and takes their locks in the documented
-- order. Returns the payment to make, with the denials of them all.
create function weir_private.judge_transition(
  subject weir_private.subject, request weir_private.request, rule weir_private.transitions,
  record weir_private.records, facts weir_private.facts, parent_denials jsonb, at timestamptz
) returns weir_private.payment language plpgsql as $$
declare
  v_denials jsonb := weir_private.rule_denials(request, rule, record, facts, at);
  v_judged record;
  v_payment weir_private.payment;
begin
  if rule.parent is not null or rule.requires_children is not null then
    v_denials := v_denials || coalesce(parent_denials, '[]')
      || weir_private.children_denials(subject, rule.requires_children);
  end if;
  if num_nonnulls(variadic facts.guard_codes) > 0 then
    v_denials := v_denials || weir_private.guard_denials(rule, facts.guard_codes);
  end if;
  if facts.full_quotas is not null then
    v_denials := v_denials || weir_private.quota_denials(
      subject.lifecycle, subject.subject, rule.to_state, facts.full_quotas, request.caller);
  end if;
  if facts.legs is not null then
    v_payment.legs := weir_private.valid_legs(facts.legs, subject.subject);
    v_judged := weir_private.judge_legs(v_payment.legs, subject.is_locked);
    v_payment.last_account := v_judged.last_account;
    v_denials := v_denials || v_judged.denials;
  end if;
  if rule.rate_limits is not null and not request.system then
    v_denials := v_denials
      || weir_private.rate_denials(subject, request, rule, record.version, at, v_denials = '[]');
  end if;
  v_payment.denials := v_denials;
  return v_payment;
end
$$;

-- Each test here lets the usual call skip a step that it has no need of.
create function weir_private.decide_transition(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_decision weir_private.decision;
  v_rule weir_private.transitions;
  v_record weir_private.records;
  v_context weir.transition_context;
  v_facts weir_private.facts;
  v_denials jsonb;
  v_parent_denials jsonb;
  v_payment weir_private.payment;
  v_paid weir_private.paid;
  v_result weir.transition_result;
  v_effects weir_private.effects;
begin
  if weir_private.needs_screening(subject, request) then
    v_decision := weir_private.screen_request(subject, request);
    if v_decision.answer is distinct from null then
      return v_decision;
    end if;
  end if;

  select * into v_rule from weir_private.transitions t
  where t.lifecycle = subject.lifecycle and t.transition = request.transition;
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

  if v_rule.parent is not null then
    v_parent_denials := weir_private.own_parent_denials(
      subject, v_rule.parent, v_rule.requires_parent, request.changes);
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
  elsif v_rule.has_hooks then
    v_denials := weir_private.hook_denials(
      subject.lifecycle, request.caller, weir_private.hooks_of(v_rule, v_context));
    if v_denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_denials);
    end if;
  end if;

  if v_rule.has_checks or not weir_private.may_run(v_rule.run_by, request.system)
     or request.expected_version <> v_record.version or v_context.at < v_record.frozen_until
     or v_facts.full_quotas is not null then
    if request.changes is not null then
      v_facts := weir_private.with_changed_row(v_facts, subject, v_context, request.changes);
    end if;
    v_payment := weir_private.judge_transition(
      subject, request, v_rule, v_record, v_facts, v_parent_denials, v_context.at);
    if v_payment.denials <> '[]' then
      return weir_private.refuse_move(
        subject, request, v_rule.to_state, v_record.version, v_payment.denials,
        waiting_helps => weir_private.rule_denials(
          request, v_rule, v_record, v_facts, weir_private.lifted_at(v_payment.denials)) = '[]');
    elsif v_rule.has_hooks and request.writes and not request.raising then
      return weir_private.new_decision(weir_private.new_answer(null, true, weir_private.new_receipt(
        subject.lifecycle, subject.subject, request.transition, request.actor, v_record.version)));
    elsif request.writes and cardinality(v_payment.legs) > 0 then
      v_paid := weir_private.pay(v_rule, v_payment);
    end if;
  end if;
  if not request.writes then
    return weir_private.allow_move(subject, v_rule.to_state, v_record.version);
  end if;

  v_result := weir_private.record_move(
    v_record, v_context,
    case when request.system and weir_private.is_expiring(subject) then 'expiry'
         else 'transition' end,
    v_facts.row_version, v_rule.ttl, v_paid);
  if v_rule.has_effects or request.changes is not null then
    v_effects := weir_private.effects_of(v_rule, v_context, request.changes, v_facts.columns);
  end if;
  if request.idempotency_key is not null then
    perform weir_private.remember_request(subject, request, v_result);
  end if;
  return weir_private.new_decision(
    weir_private.new_answer(v_result), subject.lifecycle, subject.subject, v_rule.to_state,
    outer_entering => case when v_rule.has_quotas and v_rule.to_state <> subject.state then
      weir_private.mark_entering(subject.lifecycle, subject.subject, v_rule.to_state) end,
    effects => v_effects);
end
$$;

-- An override asks no rule. It only needs a subject, and a state that the lifecycle has.
create function weir_private.decide_override(
  subject weir_private.subject, request weir_private.request, state text
) returns weir_private.decision
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_effects weir_private.effects;
begin
  perform weir_private.require_subject(subject),
          weir_private.check_audit(request.actor, request.reason),
          weir_private.declared_state(
            subject.lifecycle, weir_private.valid_name('state', state), subject.revision),
          weir_private.forget_bounds();
  v_effects.starts_stay := state <> subject.state;
  v_effects.context := weir_private.new_context(
    lifecycle => subject.lifecycle, transition => null, from_state => subject.state,
    to_state => state, actor => request.actor, reason => request.reason, payload => null,
    system => false, at => weir_private.now());
  return weir_private.new_decision(
    weir_private.new_answer(weir_private.record_move(
      weir_private.read_record(subject.lifecycle, subject.subject, subject.state),
      v_effects.context, 'override',
      (weir_private.read_facts(subject.lifecycle, subject.subject)).row_version)),
    subject.lifecycle, subject.subject, state, effects => v_effects);
end
$$;
