-- The rules that only look. Each function returns its denials, in the documented order.
-- A time limit is reached when now >= it; not_after alone still allows the instant itself.

-- The one denial for a transition that is unknown, or does not start from the subject's state.
create function weir_private.wrong_start(call weir_private.call, rule weir_private.transitions)
returns jsonb language plpgsql as $$
declare
  v_figures jsonb := jsonb_build_object('state', call.state);
begin
  perform weir_private.attached_lifecycle(call.lifecycle, call.revision);
  if rule.transition is null then
    return weir_private.denial('unknown_transition', format(
      'there is no transition %s',
      weir_private.quoted(weir_private.valid_name('transition', call.transition))), v_figures);
  elsif (weir_private.find_state(call.lifecycle, call.state)).terminal then
    return weir_private.denial(
      'terminal_state', format('it is %s, which is final', weir_private.quoted(call.state)),
      v_figures);
  end if;
  return weir_private.denial(
    'not_from_current_state',
    format('it is %s, and %s does not start from there',
           weir_private.quoted(call.state), weir_private.quoted(call.transition)),
    v_figures || jsonb_build_object('from', rule.from_states));
end
$$;

-- What stands in the way of any move, forwards or back.
create function weir_private.standing_denials(
  call weir_private.call, record weir_private.records, ignores text[]
) returns jsonb language plpgsql as $$
declare
  v_sealed_at timestamptz := weir_private.add_utc(
    record.entered_at, (weir_private.find_state(call.lifecycle, call.state)).sealed_after);
  v_denials jsonb := '[]'::jsonb;
begin
  if call.expected_version <> record.version then
    v_denials := v_denials || weir_private.denial(
      'stale_version', format('it is at version %s, not %s', record.version, call.expected_version),
      jsonb_build_object('version', record.version, 'expected_version', call.expected_version));
  end if;
  if call.at < record.frozen_until and 'freeze' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'frozen',
      concat('it is frozen', ' until ' || weir_private.utc_text(record.frozen_until)),
      jsonb_build_object('reason', record.frozen_reason), record.frozen_until);
  end if;
  if call.at >= v_sealed_at and 'seal' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'sealed', format('it has been sealed since %s', weir_private.utc_text(v_sealed_at)),
      jsonb_build_object('sealed_at', weir_private.utc_text(v_sealed_at)));
  end if;
  return v_denials;
end
$$;

-- Whether a transition with this run_by is open to a system call, or to a user's.
create function weir_private.may_run(run_by text, system boolean) returns boolean
language sql immutable
return run_by <> case when system then 'user' else 'system' end;

-- The rules on who calls: run_by, requires_actor and requires_reason.
create function weir_private.actor_denials(call weir_private.call, rule weir_private.transitions)
returns jsonb language plpgsql as $$
declare
  v_name text := weir_private.quoted(rule.transition);
  v_denials jsonb := '[]'::jsonb;
begin
  if not weir_private.may_run(rule.run_by, call.system) then
    v_denials := case
      when call.system then
        weir_private.denial('system_not_allowed', v_name || ' is for users only')
      else weir_private.denial('system_only', v_name || ' is for the system only')
    end;
  end if;
  if rule.requires_actor and call.actor is null and not call.system then
    v_denials := v_denials || weir_private.denial('actor_required', v_name || ' needs an actor');
  end if;
  if rule.requires_reason and coalesce(call.reason, '') !~ '[^[:space:]]' and not call.system
     and call.operation = 'transition' then
    v_denials := v_denials || weir_private.denial('reason_required', v_name || ' needs a reason');
  end if;
  return v_denials;
end
$$;

-- A denial that lifts at `until`; none if that has come or is null.
create function weir_private.wait_denial(code text, what text, at timestamptz, until timestamptz)
returns jsonb language sql stable
return case
  when at < until then
    weir_private.denial(code, concat(what, ' until ' || weir_private.utc_text(until)), '{}', until)
  else '[]'
end;

-- The rules on when and how often: not_before, not_after, min_dwell, cooldown and max_occurrences.
create function weir_private.time_denials(
  call weir_private.call, rule weir_private.transitions, record weir_private.records
) returns jsonb language plpgsql as $$
declare
  v_tally jsonb := record.counters -> rule.transition;
  v_occurrences bigint := coalesce((v_tally -> 0)::bigint, 0);
  v_opens_at timestamptz;
  v_deadline timestamptz;
  v_denials jsonb;
begin
  if coalesce(rule.not_before, rule.not_after) is not null then
    v_opens_at := weir_private.evaluate_instant(call.lifecycle, call.subject, rule.not_before);
    v_deadline := weir_private.evaluate_instant(call.lifecycle, call.subject, rule.not_after);
  end if;
  v_denials := weir_private.wait_denial(
    'not_yet_available', 'it is not available', call.at, v_opens_at);
  if call.at > v_deadline then
    v_denials := v_denials || weir_private.denial(
      'deadline_passed', format('the deadline was %s', weir_private.utc_text(v_deadline)),
      jsonb_build_object('deadline', weir_private.utc_text(v_deadline)));
  end if;

  if not call.system and 'min_dwell' <> all (rule.ignores) then
    v_denials := v_denials || weir_private.wait_denial(
      'min_dwell_not_reached', format('it must stay %s', weir_private.quoted(call.state)), call.at,
      weir_private.add_utc(
        record.entered_at, (weir_private.find_state(call.lifecycle, call.state)).min_dwell));
  end if;
  if not call.system then
    v_denials := v_denials || weir_private.wait_denial(
      'cooldown_active', 'it is cooling down', call.at,
      weir_private.add_utc((v_tally ->> 1)::timestamptz, rule.cooldown));
  end if;

  if v_occurrences >= rule.max_occurrences then
    v_denials := v_denials || weir_private.denial(
      'max_occurrences_reached', format('it may happen only %s time(s)', rule.max_occurrences),
      jsonb_build_object('occurrences', v_occurrences, 'max_occurrences', rule.max_occurrences));
  end if;
  return v_denials;
end
$$;

-- All the denials of this file but those of guards.
create function weir_private.rule_denials(
  call weir_private.call, rule weir_private.transitions, record weir_private.records
) returns jsonb language sql
return weir_private.standing_denials(call, record, (rule).ignores)
  || weir_private.actor_denials(call, rule) || weir_private.time_denials(call, rule, record);

-- Runs the guards. Each is an expression that gives its name, and a `code` that is null to allow.
create function weir_private.guard_denials(
  call weir_private.call, guards text[], context weir.transition_context,
  restored jsonb default null
) returns jsonb language plpgsql as $$
declare
  v_guard text;
  v_verdict jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  foreach v_guard in array coalesce(guards, '{}') loop
    v_verdict := weir_private.evaluate(call.lifecycle, call.subject, v_guard, context, restored);
    if v_verdict ->> 'code' is not null then
      v_denials := v_denials || weir_private.denial(
        v_verdict ->> 'code', format('guard %s refused', v_verdict ->> 'guard'), v_verdict);
    end if;
  end loop;
  return v_denials;
end
$$;
