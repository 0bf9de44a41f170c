-- Whether the sweep is running this subject's expiry, so that history calls the move an expiry.
create function weir_private.is_expiring(call weir_private.call) returns boolean
language sql as $$
  select exists (
    select from weir_private.schedules s
    where s.lifecycle = call.lifecycle and s.subject = call.subject and s.kind = 'expiry'
      and s.status = 'running')
$$;

-- The call, refused. It has no retry_at if by then a deadline or a seal would refuse it instead.
create function weir_private.transition_denied(
  call weir_private.call, rule weir_private.transitions, record weir_private.records, denials jsonb
) returns weir_private.call language plpgsql as $$
declare
  v_later weir_private.call := call;
begin
  call := weir_private.denied(call, record.version, denials);
  v_later.at := (call.result).retry_at;
  if v_later.at is not null and weir_private.rule_denials(v_later, rule, record) <> '[]' then
    call.result.retry_at := null;
  end if;
  return call;
end
$$;

-- Checks a transition and, unless it is refused, delegated or a dry run, starts it.
create function weir_private.decide_transition(call weir_private.call, record weir_private.records)
returns weir_private.call language plpgsql as $$
declare
  v_rule weir_private.transitions;
  v_denials jsonb := '[]'::jsonb;
  v_quotas record;
  v_charge weir_private.charge;
begin
  select * into v_rule from weir_private.transitions t
  where t.lifecycle = call.lifecycle and t.transition = call.transition;
  call.to_state := v_rule.to_state;
  if (call.state = any (v_rule.from_states) and v_rule.revision >= call.revision) is not true then
    return weir_private.denied(call, record.version, weir_private.wrong_start(call, v_rule));
  end if;

  -- Hooks can fail, and try_ then returns a refusal: run_hooks makes the call again where it can
  -- undo it. Hits must stay spent, so if there are any, they are decided here first.
  call.delegates := v_rule.has_hooks and call.mode = 'try';
  if call.delegates and (v_rule.rate_limits is null or call.system or call.receipt is not null) then
    return call;
  end if;

  if v_rule.has_checks or not weir_private.may_run(v_rule.run_by, call.system)
     or call.expected_version <> record.version or call.at < record.frozen_until then
    v_denials := weir_private.rule_denials(call, v_rule, record)
      || weir_private.guard_denials(call, v_rule.guards, weir_private.context_of(call));
  end if;
  if v_rule.quotas is not null and call.to_state <> call.state then
    v_quotas := weir_private.quota_denials(call, v_rule.quotas, null);
    v_denials := v_denials || v_quotas.denials;
    call.quotas := v_rule.quotas;
    call.scopes := v_quotas.scopes;
  end if;
  if v_rule.cost_amount is not null then
    v_charge := weir_private.check_cost(call, v_rule);
    v_denials := v_denials || v_charge.denials;
  end if;
  if v_rule.rate_limits is not null and not call.system then
    v_denials :=
      v_denials || weir_private.rate_denials(call, v_rule, record.version, v_denials = '[]');
  end if;

  if v_denials <> '[]' then
    call.delegates := false;
    return weir_private.transition_denied(call, v_rule, record, v_denials);
  elsif call.delegates then
    call.receipt := weir_private.new_receipt(
      call.lifecycle, call.subject, call.transition, call.actor, record.version);
    return call;
  elsif call.mode in ('check', 'prepare') then
    call.result := weir_private.allowed(call, record.version, null);
    return call;
  end if;
  return weir_private.start_transition(call, v_rule, record, v_charge);
end
$$;

-- Takes the charge and moves the record. Returns the call, ready for write_subject.
create function weir_private.start_transition(
  call weir_private.call, rule weir_private.transitions, record weir_private.records,
  charge weir_private.charge
) returns weir_private.call language plpgsql as $$
begin
  if charge.amount is not null then
    perform weir_private.take_charge(call, charge);
  end if;
  record := weir_private.record_move(
    call, record,
    case when call.system and weir_private.is_expiring(call) then 'expiry' else 'transition' end,
    (charge.account).owner, (charge.account).next_id);
  call.result := weir_private.allowed(call, record.version, record.head_id);
  call.writes := true;
  if rule.has_effects then
    return weir_private.plan_effects(call, rule);
  end if;
  return call;
end
$$;

-- Moves the record to any declared state, past every rule.
create function weir_private.decide_override(call weir_private.call, record weir_private.records)
returns weir_private.call language plpgsql as $$
begin
  perform weir_private.declared_state(
    call.lifecycle, weir_private.valid_name('state', call.to_state), call.revision);
  record := weir_private.record_move(call, record, 'override');
  call.result := weir_private.allowed(call, record.version, record.head_id);
  call.writes := true;
  call.has_effects := true;
  return call;
end
$$;
