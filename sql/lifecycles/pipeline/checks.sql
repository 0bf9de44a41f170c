-- The rules that only look. Each function returns its denials, in the documented order.
-- A time limit is reached when now >= it; not_after alone still allows the instant itself.

-- Why a transition cannot start at all: it is unknown, or does not leave the subject's state.
create function weir_private.wrong_start(
  subject weir_private.subject, transition text, rule weir_private.transitions
) returns jsonb language plpgsql as $$
declare
  v_figures jsonb := jsonb_build_object('state', subject.state);
begin
  perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision);
  if rule.transition is null then
    return weir_private.denial('unknown_transition', format(
      'there is no transition %s',
      weir_private.quoted(weir_private.valid_name('transition', transition))), v_figures);
  elsif (weir_private.find_state(subject.lifecycle, subject.state)).terminal then
    return weir_private.denial(
      'terminal_state', format('it is %s, which is final', weir_private.quoted(subject.state)),
      v_figures);
  end if;
  return weir_private.denial(
    'not_from_current_state',
    format('it is %s, and %s does not start from there',
           weir_private.quoted(subject.state), weir_private.quoted(transition)),
    v_figures || jsonb_build_object('from', rule.from_states));
end
$$;

-- What stands in the way of any move, forwards or back: the version, a freeze and a seal.
create function weir_private.standing_denials(
  request weir_private.request, record weir_private.records, sealed_after interval, ignores text[],
  at timestamptz
) returns jsonb language plpgsql as $$
declare
  v_sealed_at timestamptz := weir_private.add_utc(record.entered_at, sealed_after);
  v_denials jsonb := '[]'::jsonb;
begin
  if request.expected_version <> record.version then
    v_denials := v_denials || weir_private.denial(
      'stale_version',
      format('it is at version %s, not %s', record.version, request.expected_version),
      jsonb_build_object('version', record.version, 'expected_version', request.expected_version));
  end if;
  if at < record.frozen_until and 'freeze' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'frozen',
      concat('it is frozen', ' until ' || weir_private.utc_text(record.frozen_until)),
      jsonb_build_object('reason', record.frozen_reason), record.frozen_until);
  end if;
  if at >= v_sealed_at and 'seal' <> all (ignores) then
    v_denials := v_denials || weir_private.denial(
      'sealed', format('it has been sealed since %s', weir_private.utc_text(v_sealed_at)),
      jsonb_build_object('sealed_at', weir_private.utc_text(v_sealed_at)));
  end if;
  return v_denials;
end
$$;

create function weir_private.may_run(run_by text, system boolean) returns boolean
language sql immutable
return run_by <> case when system then 'user' else 'system' end;

-- Whether this caller may run the transition, and has given the actor and reason that it needs.
create function weir_private.actor_denials(
  request weir_private.request, rule weir_private.transitions
) returns jsonb language plpgsql as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  if not weir_private.may_run(rule.run_by, request.system) then
    v_denials := case
      when request.system then weir_private.denial(
        'system_not_allowed', weir_private.quoted(rule.transition) || ' is for users only')
      else weir_private.denial(
        'system_only', weir_private.quoted(rule.transition) || ' is for the system only')
    end;
  end if;
  if rule.requires_actor and request.actor is null and not request.system then
    v_denials := v_denials || weir_private.denial(
      'actor_required', weir_private.quoted(rule.transition) || ' needs an actor');
  end if;
  if rule.requires_reason and coalesce(request.reason, '') !~ '[^[:space:]]'
     and not request.system and not request.is_rollback then
    v_denials := v_denials || weir_private.denial(
      'reason_required', weir_private.quoted(rule.transition) || ' needs a reason');
  end if;
  return v_denials;
end
$$;

-- A denial that is lifted at `until`.
create function weir_private.wait_denial(code text, what text, until timestamptz) returns jsonb
language sql stable
return weir_private.denial(
  code, concat(what, ' until ' || weir_private.utc_text(until)), '{}',
  weir_private.within_years(until));

-- The transition's window of time, the state's minimum dwell, and the rules on its tally.
create function weir_private.time_denials(
  request weir_private.request, rule weir_private.transitions, record weir_private.records,
  facts weir_private.facts, min_dwell interval, at timestamptz
) returns jsonb language plpgsql as $$
declare
  v_tally jsonb := record.counters -> rule.transition;
  v_until timestamptz;
  v_denials jsonb := '[]'::jsonb;
begin
  if at < facts.opens_at then
    v_denials :=
      weir_private.wait_denial('not_yet_available', 'it is not available', facts.opens_at);
  end if;
  if at > facts.deadline then
    v_denials := v_denials || weir_private.denial(
      'deadline_passed', format('the deadline was %s', weir_private.utc_text(facts.deadline)),
      jsonb_build_object('deadline', weir_private.utc_text(facts.deadline)));
  end if;

  if min_dwell is not null and not request.system and 'min_dwell' <> all (rule.ignores) then
    v_until := weir_private.add_utc(record.entered_at, min_dwell);
    if at < v_until then
      v_denials := v_denials || weir_private.wait_denial(
        'min_dwell_not_reached', 'it must stay ' || weir_private.quoted(record.state), v_until);
    end if;
  end if;
  if rule.cooldown is not null and not request.system then
    v_until := weir_private.add_utc((v_tally ->> 1)::timestamptz, rule.cooldown);
    if at < v_until then
      v_denials :=
        v_denials || weir_private.wait_denial('cooldown_active', 'it is cooling down', v_until);
    end if;
  end if;

  if coalesce((v_tally -> 0)::bigint, 0) >= rule.max_occurrences then
    v_denials := v_denials || weir_private.denial(
      'max_occurrences_reached', format('it may happen only %s time(s)', rule.max_occurrences),
      jsonb_build_object('occurrences', coalesce(v_tally -> 0, '0'),
                         'max_occurrences', rule.max_occurrences));
  end if;
  return v_denials;
end
$$;

-- All of the above for a transition at one instant.
create function weir_private.rule_denials(
  request weir_private.request, rule weir_private.transitions, record weir_private.records,
  facts weir_private.facts, at timestamptz
) returns jsonb language plpgsql as $$
declare
  v_state weir_private.states;
begin
  if rule.has_stay_rules then
    v_state := weir_private.find_state(record.lifecycle, record.state);
  end if;
  return weir_private.standing_denials(request, record, v_state.sealed_after, rule.ignores, at)
    || weir_private.actor_denials(request, rule)
    || weir_private.time_denials(request, rule, record, facts, v_state.min_dwell, at);
end
$$;

-- Hooks run as the caller and are given the whole row, so the caller must be able to read all of
-- it. A role that cannot write the state only ever asks on behalf of others, and is not held to it.
create function weir_private.hook_denials(lifecycle text, caller name, hooks weir_private.hook[])
returns jsonb language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
  v_table regclass := to_regclass(v_lifecycle.table_sql);
  v_columns text[];
begin
  if hooks is null or has_table_privilege(caller, v_table, 'select')
     or not has_column_privilege(caller, v_table, v_lifecycle.state_column, 'update') then
    return '[]'::jsonb;
  end if;
  v_columns := weir_private.hidden_columns(v_lifecycle, caller);
  if v_columns = '{}' then
    return '[]'::jsonb;
  end if;
  return weir_private.denial(
    'hook_needs_grant',
    format('hook %s is given the whole row, which needs GRANT SELECT (%s) ON %s TO %I',
           hooks[1].name, weir_private.column_list(v_columns, ''), v_table, caller),
    jsonb_build_object('role', caller, 'columns', v_columns));
end
$$;

-- A denial for each guard that gave a code.
create function weir_private.guard_denials(rule weir_private.transitions, codes text[])
returns jsonb language plpgsql as $$
declare
  v_denials jsonb := '[]'::jsonb;
begin
  for i in 1 .. coalesce(cardinality(codes), 0) loop
    if codes[i] is not null then
      v_denials := v_denials || weir_private.denial(
        codes[i], format('guard %s refused', rule.guard_names[i]),
        jsonb_build_object('guard', rule.guard_names[i]));
    end if;
  end loop;
  return v_denials;
end
$$;
