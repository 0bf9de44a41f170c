-- Whoever brings a row into a quota's scope updates the scope's lock row first, and counts in a
-- later statement. So each one sees all who came before, or fails with 40001. The counting is in
-- generated/readers.sql.

-- Takes the lock of one scope of one quota. Returns whether a batch of this transaction holds it.
-- The row is then left alone, since each update would lengthen the next one's search for it.
create function weir_private.lock_quota(quota_id bigint, scope_hash bigint) returns boolean
language plpgsql as $$
begin
  if current_setting('pgweir.entering', true) <> '' then
    perform weir_private.mark_recount();
  end if;
  update weir_private.quota_locks l set version = l.version + 1
  where l.quota_id = lock_quota.quota_id and l.scope_hash = lock_quota.scope_hash
    and (l.batch_in is null or l.batch_in <> pg_current_xact_id());
  if found then
    return false;
  elsif (weir_private.last_bound(quota_id, scope_hash)).step is not null then
    return true;
  end if;
  insert into weir_private.quota_locks as l (quota_id, scope_hash, version)
  values (quota_id, scope_hash, 1)
  on conflict on constraint quota_locks_pkey do update set version = l.version + 1, batch_in = null;
  return false;
end
$$;

-- Takes the lock, and starts the batch's notes on it; see quota_bounds.sql.
create function weir_private.lock_quota_for_batch(quota_id bigint, scope_hash bigint) returns void
language plpgsql as $$
begin
  insert into weir_private.quota_locks as l (quota_id, scope_hash, version, batch_in)
  values (quota_id, scope_hash, 1, pg_current_xact_id())
  on conflict on constraint quota_locks_pkey do update
    set version = l.version + 1, batch_in = excluded.batch_in;
  perform weir_private.note_use(quota_id, scope_hash);
end
$$;

-- A number or a key that a definition takes from a column or a function must not be null.
create function weir_private.reject_null_limit(what text, subject text) returns void
language sql as $$
  select weir_private.bad_argument(
    'null_limit', format('%s is null for subject %s', what, weir_private.quoted(subject)))
$$;

-- Returns a quota's computed max, or raises if it is null or negative. One more must still fit in a
-- bigint, for a count that includes the subject.
create function weir_private.valid_max(max bigint, quota text, subject text) returns bigint
language plpgsql as $$
begin
  if max is null then
    perform weir_private.reject_null_limit(
      'the max of quota ' || weir_private.quoted(quota), subject);
  elsif max < 0 then
    perform weir_private.bad_argument('negative_limit', format(
      'the max of quota %s is %s for subject %s', weir_private.quoted(quota), max,
      weir_private.quoted(subject)));
  end if;
  return least(max, 9223372036854775806);
end
$$;

-- The columns of a lifecycle's table that a role may not select.
create function weir_private.hidden_columns(lifecycle weir_private.lifecycles, viewer name)
returns text[] language sql stable as $$
  select array(
    select a.attname::text from pg_attribute a
    where a.attrelid = to_regclass(lifecycle.table_sql) and a.attnum > 0 and not a.attisdropped
      and not has_column_privilege(viewer, a.attrelid, a.attnum, 'select')
    order by a.attnum)
$$;

-- Whether the quota's max is the value of one of these columns.
create function weir_private.max_is_among(quota weir_private.quota, columns text[]) returns boolean
language sql stable as $$
  select exists (
    select from unnest(columns) name
    where strpos(quota.max_sql, 't.' || weir_private.name_sql(name)) > 0)
$$;

-- The denials of a state's full quotas. They give away no column that `viewer` may not select.
create function weir_private.quota_denials(
  lifecycle text, subject text, state text, full_quotas weir_private.full_quota[], viewer name,
  restored jsonb default null
) returns jsonb language plpgsql as $$
declare
  v_hidden text[] := weir_private.hidden_columns(weir_private.find_lifecycle(lifecycle), viewer);
  v_quotas weir_private.quota[] := (weir_private.find_state(lifecycle, state)).quotas;
  v_columns jsonb := (weir_private.read_facts(
    lifecycle, subject, wants_columns => true, restored => restored)).columns - v_hidden;
  v_full weir_private.full_quota;
  v_quota weir_private.quota;
  v_scope jsonb;
  v_denials jsonb := '[]'::jsonb;
begin
  foreach v_full in array full_quotas loop
    v_quota := v_quotas[v_full.place];
    v_scope := weir_private.some_columns(v_columns, coalesce(v_quota.scope, '{}'));
    if v_quota.max is null and weir_private.max_is_among(v_quota, v_hidden) then
      v_full := weir_private.new_full_quota(v_full.place, max => null, used => null);
    end if;
    v_denials := v_denials || weir_private.denial(
      'quota_exceeded',
      format('quota %s allows %s in state %s%s', weir_private.quoted(v_quota.name),
             coalesce(v_full.max::text, 'no more'), weir_private.quoted(state),
             ' for ' || nullif(v_scope, '{}')::text),
      jsonb_build_object('quota', v_quota.name, 'state', state, 'max', v_full.max,
                         'used', v_full.used, 'scope', v_scope));
  end loop;
  return v_denials;
end
$$;

-- One subject to stand for each scope, in lock order: the one with the lowest limit.
create function weir_private.one_per_scope(
  lifecycle weir_private.lifecycles, quota weir_private.quota, subjects text[]
) returns setof text language sql as $$
  select jsonb_array_elements_text(weir_private.ask(lifecycle, format(
    'select pg_catalog.to_jsonb(array(select distinct on (%1$s) %2$s '
    'from pg_catalog.unnest($1) s (subject) join %3$s t on %4$s where %5$s order by %1$s%6$s))',
    concat_ws(', ',
              format('pg_catalog.hash_record_extended(row(%s), 0)',
                     weir_private.column_list(quota.scope)),
              weir_private.column_list(quota.scope)),
    weir_private.subject_sql(lifecycle), lifecycle.table_sql,
    weir_private.key_is(lifecycle, 's.subject'), weir_private.is_counted(lifecycle, quota.state),
    ', ' || quota.max_sql || ' nulls first'), subjects))
$$;

-- The role that the session acts as. A trigger cannot see who made the write, but it is this role
-- that gets the error.
create function weir_private.session_role() returns name
language sql stable
return coalesce(nullif(current_setting('role'), 'none'), session_user);

-- Raises WR104 if the subject, which is in the state already, is one too many for this quota of it.
create function weir_private.recount(lifecycle text, subject text, state text, place integer)
returns void language plpgsql as $$
declare
  v_facts weir_private.facts := weir_private.read_facts(
    lifecycle, subject, enters => state, locks => true, has_entered => place);
begin
  if v_facts.full_quotas is not null and v_facts.state = state then
    perform weir_private.refuse('WR104', weir_private.quota_denials(
      lifecycle, subject, state, v_facts.full_quotas, weir_private.session_role()) -> 0);
  end if;
end
$$;

-- Holds a plain write to a quota. It has already brought these subjects into their scopes.
create function weir_private.enforce_quota(
  lifecycle text, code_revision integer, state text, place integer, subjects text[]
) returns void language plpgsql :by_key as $$
declare
  v_quota weir_private.quota;
  v_subject text collate "C";
begin
  if cardinality(subjects) = 0 then
    return;
  end if;
  v_quota := (weir_private.declared_state(lifecycle, state, code_revision)).quotas[place];
  if current_setting('pgweir.entering', true) <> '' then
    perform weir_private.reject_scope_change(v_quota, subjects);
  end if;
  if not v_quota.holds_plain_writes then
    return;
  elsif exists (select from weir_private.open_import(lifecycle)) then
    perform weir_private.forget_bounds();
    return;
  elsif cardinality(subjects) > 1 then
    subjects := array(
      select weir_private.one_per_scope(weir_private.find_lifecycle(lifecycle), v_quota, subjects));
  end if;

  foreach v_subject in array subjects loop
    perform weir_private.recount(lifecycle, v_subject, state, place);
  end loop;
end
$$;

-- Counts every scope that the pipeline has brought a subject into once more; see mark_recount.
create function weir_private.recount_entry(lifecycle text, subject text, state text) returns void
language plpgsql :by_key as $$
begin
  perform weir_private.recount(lifecycle, subject, state, q.place)
  from weir_private.quotas_of(lifecycle) q where (q.quota).state = recount_entry.state;
end
$$;
