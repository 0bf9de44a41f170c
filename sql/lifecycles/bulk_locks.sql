-- The locks that a batch takes before its first move. Each kind is taken sorted, and the kinds in
-- the order of this file, which is that of a single transition.

-- Locks the rows that the caller can see, in key order. A key can be spelt in several ways, so the
-- rows are read first, and sorted by their own spelling.
create function weir_private.lock_subjects(lifecycle text, subjects text[])
returns weir_private.subject[] language sql  -- noqa: disable=RF03
return array(
  select weir_private.lock_subject(lifecycle, sorted.subject, locks => true)
  from (
    select seen.subject
    from unnest(subjects) as given (subject),
      weir_private.lock_subject(lifecycle, given.subject, locks => false) as seen
    where seen.state is not null
    group by seen.subject
    order by case when seen.subject ~ '^-?[0-9]+$' then seen.subject::numeric end, seen.subject
  ) as sorted);  -- noqa: enable=RF03

-- Locks these subjects' parents.
create function weir_private.lock_parents(subjects weir_private.subject[], parent text)
returns void language plpgsql as $$
begin
  perform weir_private.lock_subjects(parent, array(
    select (weir_private.read_facts(s.lifecycle, s.subject)).parent_key from unnest(subjects) s));
end
$$;

-- Locks the scopes that these subjects would enter, in the order that every other writer uses.
create function weir_private.lock_scopes(
  lifecycle weir_private.lifecycles, state text, subjects text[]
) returns void language plpgsql as $$
declare
  v_quota weir_private.quota;
  v_hash bigint;
begin
  foreach v_quota in array coalesce(
    (weir_private.find_state(lifecycle.lifecycle, state)).quotas, '{}'
  ) loop
    for v_hash in
      select jsonb_array_elements_text(weir_private.ask(lifecycle, format(
        'select pg_catalog.to_jsonb(array('
        'select distinct pg_catalog.hash_record_extended(row(%s), 0) '
        'from pg_catalog.unnest($1) s (subject) join %s t on %s order by 1))',
        weir_private.column_list(v_quota.scope), lifecycle.table_sql,
        weir_private.key_is(lifecycle, 's.subject')), subjects))::bigint
    loop
      perform weir_private.lock_quota_for_batch(v_quota.quota_id, v_hash);
    end loop;
  end loop;
end
$$;

-- Locks the owners whose credit these subjects would move.
create function weir_private.lock_payers(
  subjects weir_private.subject[], request weir_private.request, rule weir_private.transitions
) returns void language plpgsql as $$
begin
  perform weir_private.lock_parties(array(
    select leg from unnest(subjects) s, weir_private.read_facts(
      s.lifecycle, s.subject, rule.transition, weir_private.new_context(
        lifecycle => s.lifecycle, transition => rule.transition, from_state => s.state,
        to_state => rule.to_state, actor => request.actor, reason => request.reason,
        payload => request.payload, system => request.system, at => weir_private.now())) facts,
      unnest(facts.legs) leg));
end
$$;

-- Locks the windows that these subjects would spend from.
create function weir_private.lock_rates(
  subjects weir_private.subject[], request weir_private.request, rule weir_private.transitions
) returns void language plpgsql as $$
begin
  perform weir_private.lock_windows(weir_private.merged_rate_limits(array(
    select unnest(weir_private.rates_of(rule, request.actor, s.subject)) from unnest(subjects) s
  )), skip_locked => false);
  perform weir_private.note_own_hits(rule);
end
$$;
