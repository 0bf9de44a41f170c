-- One transition for many subjects. Each goes through weir.try_apply_transition, so no rule is
-- here. A batch only takes every lock beforehand, in one order, so that two cannot deadlock.
--
--   valid_subjects  installer  checks the list
--   lock_subjects   caller     locks the rows
--   open_batch      installer  locks parents, quota scopes, credit owners and rate keys
--   move_each       caller     applies the transition to each subject
--   close_batch     installer  drops the notes of quota_bounds.sql

create type weir.subject_result as (
  subject text,
  ok boolean,
  from_state text,
  to_state text,
  version bigint,
  history_id bigint,
  replayed boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.subject_result is
'A subject as it was given, and the columns of weir.transition_result.';

create type weir_private.batch as (
  lifecycle text collate "C",
  request weir_private.request,
  spellings jsonb,        -- the row's own key, for each subject that was given another way
  runs_user_code boolean  -- whether a move can write more than its own row
);

-- Returns the subjects, or raises unless they are a list of at most 10,000 keys.
create function weir_private.valid_subjects(subjects text[]) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_subject text;
  v_place integer := 0;
  v_detail text;
begin
  if subjects is null then
    perform weir_private.reject_null('subjects');
  elsif array_ndims(subjects) > 1 then
    perform weir_private.bad_argument('invalid_batch', 'subjects must have one dimension');
  end if;
  perform weir_private.check_batch_size('subjects', cardinality(subjects));

  begin
    foreach v_subject in array subjects loop
      v_place := v_place + 1;
      v_subject := weir_private.valid_key('subject', v_subject);
    end loop;
  exception when data_exception then
    get stacked diagnostics v_detail = pg_exception_detail;
    perform weir_private.fail_at('subject', v_place, sqlstate, sqlerrm, v_detail);
  end;
  return subjects;
end
$$;

-- Takes the locks that the subjects, whose rows are locked, share with others.
create function weir_private.open_batch(
  lifecycle text, given text[], subjects weir_private.subject[], request weir_private.request
) returns weir_private.batch
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_rule weir_private.transitions := weir_private.find_transition(
    v_lifecycle.lifecycle, weir_private.valid_name('transition', request.transition) collate "C");
  v_batch weir_private.batch;
begin
  perform weir_private.check_audit(request.actor, request.reason);
  perform weir_private.require_manage(request.caller, 'make a system call') where request.system;

  v_batch.spellings := (
    select jsonb_object_agg(g.subject, seen.subject)
    from (select unnest(given) collate "C" except select s.subject from unnest(subjects) s)
           g (subject),
         weir_private.lock_subject(lifecycle, g.subject, locks => false) seen
    where seen.subject <> g.subject);
  v_batch.runs_user_code := v_rule.has_hooks or weir_private.has_user_triggers(v_lifecycle);
  subjects := array(select s from unnest(subjects) s where s.state = any (v_rule.from_states));
  perform weir_private.lock_parents(subjects, v_rule.parent) where v_rule.parent is not null;
  perform weir_private.lock_scopes(v_lifecycle, v_rule.to_state, array(
    select s.subject from unnest(subjects) s where s.state <> v_rule.to_state));
  if v_rule.legs is not null then
    perform weir_private.lock_payers(subjects, request, v_rule);
  end if;
  if v_rule.rate_limits is not null and not request.system then
    perform weir_private.lock_rates(subjects, request, v_rule);
  end if;

  v_batch.lifecycle := v_lifecycle.lifecycle;
  v_batch.request := request;
  return v_batch;
end
$$;

-- Applies the transition to each subject in turn. If a refusal is to be raised, it stops there.
-- A coded error is raised again with the subject and its position. It runs under the caller's
-- search_path, so it qualifies every name and operator.
create function weir_private.move_each(batch weir_private.batch, subjects text[])
returns weir.subject_result[] language plpgsql as $$
declare
  v_subject pg_catalog.text;
  v_place integer := 0;
  v_result weir.subject_result;
  v_results weir.subject_result[] := array[]::weir.subject_result[];
  v_detail pg_catalog.text;
begin
  perform pg_catalog.set_config('pgweir.batch_stretch', '0', true);
  foreach v_subject in array subjects loop
    v_place := v_place operator(pg_catalog.+) 1;
    perform pg_catalog.set_config('pgweir.batch_subject', coalesce(
      batch.spellings operator(pg_catalog.->>) v_subject, v_subject), true);
    select v_subject, r.ok, r.from_state, r.to_state, r.version, r.history_id, r.replayed,
           r.denials, r.retry_at
    into v_result.subject, v_result.ok, v_result.from_state, v_result.to_state, v_result.version,
         v_result.history_id, v_result.replayed, v_result.denials, v_result.retry_at
    from weir.try_apply_transition(
      batch.lifecycle, v_subject, (batch.request).transition, (batch.request).actor,
      (batch.request).reason, (batch.request).payload, (batch.request).changes,
      (batch.request).system, idempotency_key => (batch.request).idempotency_key) r;
    v_results[v_place] := v_result;

    exit when (batch.request).raising and not v_result.ok;
    if v_result.ok and batch.runs_user_code then
      perform pg_catalog.set_config('pgweir.batch_stretch', v_place::pg_catalog.text, true);
    end if;
  end loop;
  return v_results;
exception when sqlstate 'WR101' or sqlstate 'WR103' or sqlstate 'WR104' or sqlstate 'WR105'
  or sqlstate 'WR107' or invalid_parameter_value then
  get stacked diagnostics v_detail = pg_exception_detail;
  if not pg_catalog.starts_with(v_detail, '{"') then  -- it is not one of ours
    raise;
  end if;
  raise exception using
    errcode = sqlstate,
    message = pg_catalog.format(
      'subject %s (%s): %s', v_place, pg_catalog.to_json(v_subject), sqlerrm),
    detail = v_detail::pg_catalog.jsonb operator(pg_catalog.||)
      pg_catalog.jsonb_build_object('position', v_place, 'subject', v_subject);
end
$$;

-- Returns the results, or if `raising`, raises the last one's refusal as WR002 with its position.
create function weir_private.close_batch(
  results weir.subject_result[], lifecycle text, transition text, raising boolean
) returns weir.subject_result[]
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_last weir.subject_result := results[cardinality(results)];
  v_detail text;
begin
  if raising and not v_last.ok then
    begin
      perform weir_private.raise_denial(
        lifecycle, v_last.subject, transition, false,
        jsonb_populate_record(null::weir.transition_result, to_jsonb(v_last)));
    exception when sqlstate 'WR002' then
      get stacked diagnostics v_detail = pg_exception_detail;
      perform weir_private.fail_at('subject', cardinality(results), sqlstate, sqlerrm, v_detail);
    end;
  end if;
  perform weir_private.forget_bounds();
  return results;
end
$$;

create function weir_caller.apply_transitions(
  lifecycle text, subjects text[], transition text, actor text, reason text, payload jsonb,
  changes jsonb, system boolean, idempotency_key text, raising boolean
) returns weir.subject_result[] language sql
return weir_private.close_batch(
  weir_private.move_each(
    weir_private.open_batch(
      lifecycle, subjects,
      weir_private.lock_subjects(lifecycle, weir_private.valid_subjects(subjects)),
      weir_private.new_request(
        caller => current_user, writes => true, raising => raising, transition => transition,
        actor => actor, reason => reason, payload => payload, changes => changes,
        system => system is true, idempotency_key => idempotency_key)),
    subjects),
  lifecycle, transition, raising);

create function weir.apply_transitions(
  lifecycle text, subjects text[], transition text, actor text default null,
  reason text default null, payload jsonb default null, changes jsonb default null,
  system boolean default false, idempotency_key text default null, atomic boolean default false
) returns setof weir.subject_result language plpgsql as $$
begin
  return query select * from pg_catalog.unnest(weir_caller.apply_transitions(
    lifecycle, subjects, transition, actor, reason, payload, changes, system, idempotency_key,
    raising => atomic is true));
end
$$;

comment on function weir.apply_transitions is
'Applies a transition to up to 10,000 subjects, as if one by one in the order given, and returns a
row for each. A refused subject has `ok` false, and the others go ahead; with `atomic`, it raises
WR002 with its position and none does. Rate limit hits are spent in the caller''s transaction.';

create function weir.try_apply_transitions(
  lifecycle text, subjects text[], transition text, actor text default null,
  reason text default null, payload jsonb default null, changes jsonb default null,
  system boolean default false, idempotency_key text default null, atomic boolean default false
) returns setof weir.subject_result language plpgsql as $$
declare
  v_results weir.subject_result[];
begin
  if atomic is not true then
    return query select * from weir.apply_transitions(
      lifecycle, subjects, transition, actor, reason, payload, changes, system, idempotency_key);
    return;
  end if;

  begin
    v_results := weir_caller.apply_transitions(
      lifecycle, subjects, transition, actor, reason, payload, changes, system, idempotency_key,
      raising => false);
    if exists (select from pg_catalog.unnest(v_results) r where not r.ok) then
      raise sqlstate 'WR002';
    end if;
    return query select * from pg_catalog.unnest(v_results);
  exception when sqlstate 'WR002' then
    if v_results is null then  -- it came from a trigger of the user's
      raise;
    end if;
    return query
    select r.subject, false as ok, r.from_state, r.to_state,
           case when not r.ok then r.version end as version, null::bigint as history_id,
           false as replayed, r.denials, r.retry_at
    from pg_catalog.unnest(v_results) r;
  end;
end
$$;

comment on function weir.try_apply_transitions is
'Like weir.apply_transitions, but a refused atomic batch returns its rows, all with `ok` false. Only
the subjects that were refused have `denials`.';
