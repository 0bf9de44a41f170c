-- What is checked of a request before any rule is: its arguments, its subject and its key.

-- Raises unless the actor and the reason, which may be null, are fit to be kept in history.
create function weir_private.check_audit(actor text, reason text) returns boolean
language sql
return (actor is null or weir_private.valid_key('actor', actor) is not null)
  and (reason is null or weir_private.valid_reason(reason) is not null);

-- For the calls that have no refusal to report a missing subject with.
create function weir_private.require_subject(subject weir_private.subject) returns void
language plpgsql as $$
begin
  perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision),
          weir_private.valid_key('subject', subject.subject);
  if subject.state is null then
    perform weir_private.refuse('22023', weir_private.unknown_subject(subject) -> 0);
  end if;
end
$$;

-- Raises unless each value of `changes` fits its column's type. A type that looks names up may
-- need the caller's search_path, so that is left to the write.
create function weir_private.check_changed_values(relation regclass, changes jsonb) returns void
language plpgsql as $$
declare
  v_name text;
  v_type text;
begin
  for v_name, v_type in
    select key, format_type(a.atttypid, a.atttypmod) from jsonb_object_keys(changes) key
    join pg_attribute a on a.attrelid = relation and a.attname = key::name
  loop
    begin
      execute format('select c.* from jsonb_to_record($1) c (%I %s)', v_name, v_type) using changes;
    exception
      when data_exception or check_violation or not_null_violation then
        perform weir_private.bad_argument(
          'invalid_changes',
          format('changes has a bad value for column %s: %s', weir_private.quoted(v_name), sqlerrm),
          jsonb_build_object('column', v_name));
      when syntax_error_or_access_rule_violation then
        continue;
    end;
  end loop;
end
$$;

-- Raises unless `changes` is an object of columns that may be written, other than key and state,
-- with values that fit them.
create function weir_private.check_changes(lifecycle text, changes jsonb) returns void
language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle);
begin
  if jsonb_typeof(weir_private.valid_document('changes', changes, 16384)) <> 'object' then
    perform weir_private.bad_argument('invalid_changes', 'changes must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'invalid_changes',
    format(case when c.name is null then 'changes names %s, which is not a column'
                else 'changes may not set column %s' end, weir_private.quoted(key)),
    jsonb_build_object('column', key))
  from jsonb_object_keys(changes) key
  left join weir_private.find_column(to_regclass(v_lifecycle.table_sql), key) c on true
  where c.name is null or not c.is_writable
     or key in (v_lifecycle.key_column, v_lifecycle.state_column);
  perform weir_private.check_changed_values(to_regclass(v_lifecycle.table_sql), changes);
end
$$;

-- What a repeat of an idempotency key must agree on.
create function weir_private.essence_of(request weir_private.request) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', case when (request).is_rollback then 'rollback' else 'transition' end,
  'transition', (request).transition, 'to_history_id', (request).to_history_id));

-- Keeps the result of a request that has an idempotency key, for its repeats.
create function weir_private.remember_request(
  subject weir_private.subject, request weir_private.request, result weir.transition_result
) returns void language plpgsql as $$
begin
  insert into weir_private.transition_requests (
    lifecycle, subject, idempotency_key, request, result)
  values (subject.lifecycle, subject.subject, request.idempotency_key,
          weir_private.essence_of(request), to_jsonb(result));
end
$$;

-- The first result of the request's idempotency key, marked as replayed; null if the key is new.
create function weir_private.replay_request(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision language plpgsql as $$
declare
  v_first weir_private.transition_requests;
begin
  select * into v_first from weir_private.transition_requests q
  where q.lifecycle = ($1).lifecycle and q.subject = ($1).subject
    and q.idempotency_key = ($2).idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(
    request.idempotency_key, v_first.request, weir_private.essence_of(request));
  return weir_private.new_decision(weir_private.new_answer(
    jsonb_populate_record(null::weir.transition_result, v_first.result || '{"replayed": true}')));
end
$$;

-- False for the usual request, in which screen_request could find nothing.
create function weir_private.needs_screening(
  subject weir_private.subject, request weir_private.request
) returns boolean language sql immutable
return (subject).state is null or (request).system
  or num_nonnulls(
    (request).reason, (request).payload, (request).changes, (request).idempotency_key) > 0
  or not weir_private.is_key((subject).subject) or not weir_private.is_key((request).actor);

-- Raises for a bad argument. Returns the decision if no rule need be asked, because the subject is
-- unknown or the request is a repeat; and else null.
create function weir_private.screen_request(
  subject weir_private.subject, request weir_private.request
) returns weir_private.decision language plpgsql as $$
begin
  if weir_private.valid_key('subject', subject.subject) is not null
     and weir_private.check_audit(request.actor, request.reason)
     and request.payload is not null then
    perform weir_private.valid_document('payload', request.payload, 16384);
  end if;
  if request.changes is not null then
    perform weir_private.check_changes(subject.lifecycle, request.changes);
  end if;
  if request.idempotency_key is not null then
    perform weir_private.valid_key('idempotency_key', request.idempotency_key);
  end if;
  if request.system and subject.is_locked then
    perform weir_private.require_manage(request.caller, 'make a system call');
  end if;

  if subject.state is null then
    perform weir_private.attached_lifecycle(subject.lifecycle, subject.revision);
    return weir_private.refuse_move(
      subject, request, null, null, weir_private.unknown_subject(subject));
  elsif request.idempotency_key is not null then
    return weir_private.replay_request(subject, request);
  end if;
  return null;
end
$$;
