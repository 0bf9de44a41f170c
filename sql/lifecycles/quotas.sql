-- Whoever brings a row into a quota's scope updates the scope's lock row first, and counts in a
-- later statement. So each count includes all who came before, or the caller fails with 40001.

create type weir_private.quota_reading as (
  scope jsonb,  -- null if the row is gone
  max bigint,
  used bigint   -- counted no further than is needed to decide
);

-- Updates a scope's lock row, or makes it, so that later entrants wait for this transaction.
create function weir_private.lock_quota(quota_id bigint, scope_hash bigint) returns void
language plpgsql as $$
begin
  update weir_private.quota_locks l set version = l.version + 1
  where l.counter = quota_id and l.scope_hash = lock_quota.scope_hash;
  if not found then
    insert into weir_private.quota_locks as l (counter, scope_hash, version)
    values (quota_id, scope_hash, 1)
    on conflict on constraint quota_locks_pkey do update set version = l.version + 1;
  end if;
end
$$;

-- Counts the subject's scope, or the one that `restored` would put it in. `is_in` says that the
-- subject is among the rows already.
create function weir_private.read_quota(
  quota weir_private.quota, subject text, locks boolean, restored jsonb, is_in boolean
) returns weir_private.quota_reading language plpgsql as $$
declare
  v_scope record := weir_private.read_scope(quota.counter, subject);
  v_reading weir_private.quota_reading;
begin
  if to_jsonb(v_scope) is null then
    return v_reading;
  elsif restored is not null then
    v_scope := jsonb_populate_record(v_scope, restored);
  end if;
  if locks then
    -- This hash follows each type's own equality, so 1.0 and 1.00 take the same lock.
    perform weir_private.lock_quota(quota.counter, hash_record_extended(v_scope, 0));
  end if;

  v_reading.scope := to_jsonb(v_scope);
  v_reading.max := quota.max;
  if quota.max is null then
    v_reading.max := greatest(0, weir_private.evaluate_required(
      format('the max of quota %s', weir_private.quoted(quota.name)), quota.lifecycle, subject,
      quota.max_sql, restored)::bigint);
  end if;
  v_reading.used := weir_private.count_scope(
    quota.counter, v_scope, least(v_reading.max, 9223372036854775806) + is_in::integer
  ) - is_in::integer;
  return v_reading;
end
$$;

-- The denial for a quota whose reading shows it full.
create function weir_private.quota_denial(
  quota weir_private.quota, reading weir_private.quota_reading
) returns jsonb language sql stable
return weir_private.denial(
  'quota_exceeded',
  format('quota %s allows %s in state %s%s', weir_private.quoted((quota).name), (reading).max,
         weir_private.quoted((quota).state),
         ' for ' || nullif((reading).scope, '{}')::text),
  jsonb_build_object('quota', (quota).name, 'state', (quota).state, 'max', (reading).max,
                     'used', (reading).used, 'scope', (reading).scope));

-- Checks the quotas that the call would enter, and notes their scopes for require_same_scopes.
create function weir_private.quota_denials(
  call weir_private.call, quotas weir_private.quota[], restored jsonb,
  out denials jsonb, out scopes jsonb[]
) language plpgsql as $$
declare
  v_reading weir_private.quota_reading;
begin
  denials := '[]';
  for i in 1 .. cardinality(quotas) loop
    v_reading := weir_private.read_quota(quotas[i], call.subject, call.locks, restored, false);
    scopes[i] := v_reading.scope;
    if v_reading.used >= v_reading.max then
      denials := denials || weir_private.quota_denial(quotas[i], v_reading);
    end if;
  end loop;
end
$$;

-- Raises WR105 for a move that left the scope in which it was counted.
create function weir_private.reject_scope_change(quota weir_private.quota) returns void
language sql as $$
  select weir_private.fail(
    'WR105', 'quota_scope_changed',
    format('the move into state %s also changed the scope of quota %s; change it separately',
           weir_private.quoted(quota.state), weir_private.quoted(quota.name)),
    jsonb_build_object('quota', quota.name, 'columns', quota.scope))
$$;

-- After the write and the hooks: the row must be in the scopes that were counted for it.
create function weir_private.require_same_scopes(call weir_private.call) returns void
language plpgsql as $$
begin
  for i in 1 .. cardinality(call.quotas) loop
    if to_jsonb(weir_private.read_scope(call.quotas[i].counter, call.subject))
      <> call.scopes[i] then
      perform weir_private.reject_scope_change(call.quotas[i]);
    end if;
  end loop;
end
$$;

-- Picks one of the subjects from each scope, in lock order, so that a bulk write counts each scope
-- once. Where their limits differ, it picks the one with the lowest.
create function weir_private.one_per_scope(
  lifecycle weir_private.lifecycles, quota weir_private.quota, subjects text[]
) returns setof text language sql as $$
  select jsonb_array_elements_text(weir_private.ask(lifecycle, format(
    'select pg_catalog.to_jsonb(array(select distinct on (%1$s) t.%2$I::pg_catalog.text '
    'from pg_catalog.unnest($1) s (subject) join %3$s t on %4$s order by %1$s%5$s))',
    concat_ws(', ',
              format('pg_catalog.hash_record_extended(row(%s), 0)',
                     weir_private.column_list(quota.scope)),
              weir_private.column_list(quota.scope)),
    lifecycle.key_column, lifecycle.table_sql, weir_private.key_is(lifecycle, 's.subject'),
    ', ' || quota.max_sql || ' nulls first'), subjects))
$$;

-- Whether this write comes from a hook or trigger of the subject's own move into the state. The
-- call stack could mislead, but the answer only chooses between two errors.
create function weir_private.is_entering(quota weir_private.quota, subject text) returns boolean
language plpgsql as $$
declare
  v_stack text;
begin
  get diagnostics v_stack = pg_context;
  return v_stack ~ '(write_subject|run_hooks)[(]' and exists (
    select from weir_private.records r
    join weir_private.history h
      on (h.lifecycle, h.subject, h.version) = (r.lifecycle, r.subject, r.version)
    where r.lifecycle = quota.lifecycle and r.subject = is_entering.subject
      and r.moved_in = pg_current_xact_id() and h.history_id >= r.first_history_id
      and h.from_state <> quota.state);
end
$$;

-- Holds a plain write to a quota. It has already brought these subjects into their scopes.
create function weir_private.enforce_quota(
  lifecycle text, code_revision integer, state text, place integer, subjects text[]
) returns void language plpgsql as $$
declare
  v_quota weir_private.quota;
  v_subject text;
  v_reading weir_private.quota_reading;
begin
  if cardinality(subjects) = 0 then
    return;
  end if;
  v_quota := (weir_private.declared_state(lifecycle, state, code_revision)).quotas[place];
  if cardinality(subjects) > 1 then
    subjects := array(
      select weir_private.one_per_scope(weir_private.find_lifecycle(lifecycle), v_quota, subjects));
  end if;

  foreach v_subject in array subjects loop
    v_reading := weir_private.read_quota(v_quota, v_subject, true, null, is_in => true);
    if v_reading.used >= v_reading.max then
      perform weir_private.reject_scope_change(v_quota)
      where weir_private.is_entering(v_quota, v_subject);
      perform weir_private.refuse('WR104', weir_private.quota_denial(v_quota, v_reading) -> 0);
    end if;
  end loop;
end
$$;
