-- What may be done with a subject now, for drawing its buttons.

create type weir.transition_option as (
  transition text,
  to_state text,
  ok boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.transition_option is
'One way out of a state, as weir.check_transition sees it.';

-- Asks about each transition that starts from the subject's state.
create function weir_private.list_options(
  subject weir_private.subject, request weir_private.request
) returns setof weir.transition_option
language plpgsql rows 5 security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_result weir.transition_result;
  v_option weir.transition_option;
begin
  perform weir_private.require_subject(subject), weir_private.check_audit(request.actor, null);
  for request.transition in
    select t.transition from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle and ($1).state = any (t.from_states) order by t.transition
  loop
    v_result := (weir_private.decide_transition(subject, request)).answer.result;
    v_option.transition := request.transition;
    v_option.to_state := v_result.to_state;
    v_option.ok := v_result.ok;
    v_option.denials := v_result.denials;
    v_option.retry_at := v_result.retry_at;
    return next v_option;
  end loop;
end
$$;

create function weir.list_transitions(
  lifecycle text, subject text, actor text default null, system boolean default false
) returns setof weir.transition_option language sql
return weir_private.list_options(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, actor => actor,
    system => system is true));

comment on function weir.list_transitions is
'Every way out of the subject''s state, by name, with its denials. Takes no lock.';

-- Returns the subjects, or raises unless they are a page of an attached lifecycle.
create function weir_private.valid_page(lifecycle text, subjects text[]) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.attached_lifecycle(lifecycle);
  return weir_private.valid_subjects(subjects);
end
$$;

-- Each subject's row as the caller sees it, in the order given.
create function weir_private.find_page(lifecycle text, subjects text[])
returns weir_private.subject[] language sql
return array(
  select weir_private.lock_subject(lifecycle, page.subject, locks => false)
  from unnest(weir_private.valid_page(lifecycle, subjects)) with ordinality as page (subject, place)
  order by page.place
);

create type weir.page_option as (
  subject text,
  transition text,
  to_state text,
  ok boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.page_option is 'A weir.transition_option, with its subject as it was given.';

-- The options of those of the subjects that find_page has found.
create function weir_private.page_options(
  subjects text[], page weir_private.subject[], request weir_private.request
) returns setof weir.page_option
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.check_audit(request.actor, null);
  return query
  select given.subject, o.transition, o.to_state, o.ok, o.denials, o.retry_at
  from (select unnest(subjects), unnest(page), generate_series(1, cardinality(page)))
         given (subject, seen, place),
       weir_private.list_options(given.seen, request) with ordinality o
  where (given.seen).state is not null
  order by given.place, o.ordinality;
end
$$;

create function weir.list_page_transitions(
  lifecycle text, subjects text[], actor text default null, system boolean default false
) returns setof weir.page_option language sql
return weir_private.page_options(
  subjects, weir_private.find_page(lifecycle, subjects),
  weir_private.new_request(
    caller => current_user, writes => false, raising => false, actor => actor,
    system => system is true));

comment on function weir.list_page_transitions is
'weir.list_transitions for up to 10,000 subjects, in the order given. A subject that is unknown or
hidden has no rows. Takes no lock.';
