-- Four functions touch the users' tables on the usual path. Each is generated with one branch for
-- each lifecycle or quota, as static SQL, so that its plans are cached. They bind to the tables
-- only when they run, so dropping a table can take nothing of ours with it.
--
--   lock_subject(call)                    reads the row's key and state, and locks it if asked
--   write_subject(call)                   writes the new state, and notes what the row then says
--   read_scope(counter, subject)          the subject's scope columns; `counter` is a quota id
--   count_scope(counter, scope, at_most)  the rows that count towards that scope
--
-- The first two run the user's policies and triggers, so they carry no planner settings.

-- An accessor's branch that runs `body` for calls on this lifecycle.
create function weir_private.for_lifecycle(lifecycle weir_private.lifecycles, body text)
returns text language sql stable
return format($$
  if call.lifecycle operator(pg_catalog.=) %L then
    %s
    return call;
  end if;$$, (lifecycle).lifecycle, body);

-- The lifecycle's branch of lock_subject.
create function weir_private.lock_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return weir_private.for_lifecycle(lifecycle, format(
  $$if call.locks then %1$s for no key update; else %1$s; end if;
    call.subject := coalesce(v_key, call.subject);
    call.revision := %2$s;$$,
  format('select t.%I::pg_catalog.text, %s into v_key, call.state from %s t where %s',
         (lifecycle).key_column, weir_private.state_sql(lifecycle), (lifecycle).table_sql,
         weir_private.key_is(lifecycle, weir_private.castable(lifecycle, 'call.subject'))),
  (lifecycle).revision));

-- The UPDATE that sets a subject's state and returns it. `more` is SQL that sets other columns too.
create function weir_private.update_sql(
  lifecycle weir_private.lifecycles, subject_sql text, state_sql text, more text default ''
) returns text language sql stable
return format(
  'update %s t set %I = %s::%s%s where %s returning %s',
  (lifecycle).table_sql, (lifecycle).state_column, state_sql, (lifecycle).state_type, more,
  weir_private.key_is(lifecycle, subject_sql), weir_private.state_sql(lifecycle));

-- The lifecycle's branch of write_subject.
create function weir_private.write_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return weir_private.for_lifecycle(
  lifecycle,
  weir_private.update_sql(lifecycle, 'call.subject', 'call.to_state')
    || ' into call.written_state;');

-- The quota's branch of read_scope.
create function weir_private.scope_branch(
  lifecycle weir_private.lifecycles, quota weir_private.quota
) returns text language sql stable
return format($$
  if counter = %s then
    select %s into v_scope from %s t where %s;
    if found then return v_scope; else return null; end if;
  end if;$$,
  (quota).counter, weir_private.column_list((quota).scope), (lifecycle).table_sql,
  weir_private.key_is(lifecycle, 'subject'));

-- The quota's branch of count_scope. Null is a scope of its own, but a cached plan that allowed for
-- it could not use an index. So a scope that has a null is counted by a query that is planned anew.
create function weir_private.count_branch(
  lifecycle weir_private.lifecycles, quota weir_private.quota
) returns text language plpgsql stable as $$
declare
  v_rows text := format(
    '%s t where %s', lifecycle.table_sql, weir_private.is_counted(lifecycle, quota.state));
  v_scope record;
begin
  select string_agg(format(', scope.%I', name), '' order by place) as arguments,
         string_agg(format(' and t.%1$I %2$s scope.%1$I', name, c.equals), '') as equal,
         string_agg(format(' and (t.%1$I %2$s $%3$s or t.%1$I is null and $%3$s is null)',
                           name, c.equals, place + 1), '') as equal_or_null
  into v_scope
  from unnest(quota.scope) with ordinality s (column_name, place),
       weir_private.find_column(to_regclass(lifecycle.table_sql), column_name) c;

  return format($branch$
  if counter = %1$s then
    if num_nulls(at_most%2$s) = 0 then
      select count(*) into v_count from (select from %3$s%4$s limit at_most) counted;
    else
      execute %5$L into v_count using at_most%2$s;
    end if;
    return v_count;
  end if;$branch$,
    quota.counter, v_scope.arguments, v_rows, v_scope.equal,
    format(
      'select count(*) from (select from %s%s limit $1) counted', v_rows, v_scope.equal_or_null));
end
$$;

-- Each lifecycle's branches are kept as text, so one whose table is gone does not stop the others.
create table weir_private.accessor_branches (
  lifecycle text collate "C" primary key references weir_private.lifecycles,
  locks text not null,
  writes text not null,
  scopes text,
  counts text
);

-- Makes the four accessors anew from every lifecycle's stored branches.
create function weir_private.generate_accessors() returns void
language plpgsql as $generate$
declare
  v_all record;
begin
  select string_agg(locks, '' order by lifecycle) as locks,
         string_agg(writes, '' order by lifecycle) as writes,
         string_agg(scopes, '' order by lifecycle) as scopes,
         string_agg(counts, '' order by lifecycle) as counts
  into v_all from weir_private.accessor_branches;

  execute format(
    'create or replace function weir_private.lock_subject(call weir_private.call) '
    'returns weir_private.call language plpgsql as %L', format($$
#variable_conflict use_variable
declare
  v_key pg_catalog.text;
begin%s
  return call;
end
$$, v_all.locks));

  execute format(
    'create or replace function weir_private.write_subject(call weir_private.call) '
    'returns weir_private.call language plpgsql as %L', format($$
#variable_conflict use_variable
begin
  if call.writes is null then
    return call;
  elsif call.update_sql is not null then
    execute call.update_sql into call.written_state using call.subject, call.to_state, call.changes;
    return call;
  end if;%s
  return call;
end
$$, v_all.writes));

  execute format(
    'create or replace function weir_private.read_scope(counter bigint, subject text) '
    'returns record language plpgsql set row_security = off as %L', format($$
#variable_conflict use_variable
declare
  v_scope record;
begin%s
  perform weir_private.reject_old_snapshot();
  return null;
end
$$, v_all.scopes));

  execute format(
    'create or replace function weir_private.count_scope('
    'counter bigint, scope record, at_most bigint) '
    'returns bigint language plpgsql set row_security = off as %L', format($$
#variable_conflict use_variable
declare
  v_count bigint;
begin%s
  perform weir_private.reject_old_snapshot();
  return v_count;
end
$$, v_all.counts));
end
$generate$;

do $$ begin perform weir_private.generate_accessors(); end $$;
