-- The code of the triggers on a user's table. It only passes the rows' keys and states on, to the
-- hand-written functions in plain_writes.sql, families.sql and quotas.sql.

-- Holds a pipeline's write that also changed a scope to that scope's quota, since the pipeline has
-- counted the scope that the row had before.
create function weir_private.scope_checks(lifecycle weir_private.lifecycles) returns text
language sql stable as $checks$
  select string_agg(format($$
      elsif %s and (%s) then
        perform weir_private.enforce_quota(%L, %s, %L, place, array[v_subject])
        from unnest(array[%s]) place where place is not null;$$,
    weir_private.is_counted(lifecycle, state, 'new'), any_changed, lifecycle.lifecycle,
    lifecycle.revision, state, places), '' order by state)
  from (
    select (q.quota).state, string_agg(changed, ' or '),
           string_agg(format('case when %s then %s end', changed, q.place), ', ' order by q.place)
    from weir_private.quotas_of(lifecycle.lifecycle) q, lateral (
      select string_agg(weir_private.has_changed(lifecycle, name), ' or ')
      from unnest((q.quota).scope) name
    ) scope (changed)
    where changed is not null group by 1
  ) states (state, any_changed, places)
$checks$;

-- A row that is inserted without a state gets the initial one. But an upsert would copy that over
-- the state of a row that is there already. So then it stays null, which in an UPDATE keeps the
-- state, or gets that row's state if the column may not be null.
create function weir_private.initial_state_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $initial$
  select format($$
    select %1$s into v_stored from %2$s t where %3$s%4$s;
    if not found then
      new.%5$s := %6$L;%7$s
    end if;$$,
    't.' || weir_private.name_sql(c.name) || ' as state', lifecycle.table_sql,
    weir_private.key_is(lifecycle, 'new.' || weir_private.name_sql(lifecycle.key_column)),
    case when not c.is_nullable then ' for no key update' end,
    weir_private.name_sql(c.name), lifecycle.initial,
    case when not c.is_nullable then
      format(E'\n    else\n      new.%s := v_stored.state;', weir_private.name_sql(c.name)) end)
  from weir_private.find_column(to_regclass(lifecycle.table_sql), lifecycle.state_column) c
$initial$;

-- Keeps a row's schedules in step with an UPDATE that restores it, or that edits its ttl column.
create function weir_private.schedule_checks(lifecycle weir_private.lifecycles) returns text
language sql stable
return concat(
  E'\n    if ' || weir_private.is_deleted(lifecycle, 'old') || ' and not '
    || weir_private.is_deleted(lifecycle, 'new') || format($$ then
      perform weir_private.wake_schedules(%L, v_subject);
    end if;$$, (lifecycle).lifecycle),
  E'\n    if ' || weir_private.ttl_edited_sql(lifecycle) || format($$ then
      perform weir_private.on_ttl_edit(%L, v_subject, %s collate "C");
    end if;$$, (lifecycle).lifecycle, weir_private.state_sql(lifecycle, 'new')));

-- A write straight to a new partition fires no statement trigger, so there the row triggers check
-- that the lifecycle fits.
create function weir_private.row_fit_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $$
  select weir_private.fit_sql(lifecycle) from pg_class
  where oid = to_regclass(lifecycle.table_sql) and relkind = 'p'
$$;

create function weir_private.record_trigger_body(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$#variable_conflict use_variable
declare
  v_subject text collate "C";
  v_stored record;
begin%12$s
  if tg_name = %13$L then
    new.%14$s := old.%14$s;
  elsif tg_op = 'UPDATE' then
    v_subject := %3$s;
    if v_subject is distinct from %4$s then
      perform weir_private.reject_write(%1$L, v_subject, 'the key cannot be changed');
    elsif %5$s collate "C" <> %6$s then
      perform from weir_private.records r
      where r.lifecycle = %1$L and r.subject = v_subject and r.moved_in = pg_current_xact_id()
        and r.permit = old.ctid and r.state = %6$s collate "C";
      if not found and not weir_private.had_permit(%1$L, v_subject, old.ctid, %6$s collate "C") then
        perform weir_private.on_direct_write(%1$L, %2$s, v_subject, %5$s collate "C", %6$s);%7$s
      end if;
    end if;%8$s
  elsif tg_op = 'DELETE' then
    perform from %10$s t where %11$s;
    perform weir_private.on_delete(%1$L, %3$s, %5$s collate "C", is_replaced => found);
  elsif tg_op = 'TRUNCATE' then
    perform weir_private.on_truncate(%1$L);
  elsif tg_when = 'BEFORE' then%9$s
  else
    perform weir_private.on_insert(%1$L, %2$s, %4$s, %6$s collate "C");
  end if;
  return new;
end$$,
  (lifecycle).lifecycle, (lifecycle).revision,
  weir_private.subject_sql(lifecycle, 'old'), weir_private.subject_sql(lifecycle, 'new'),
  weir_private.state_sql(lifecycle, 'old'), weir_private.state_sql(lifecycle, 'new'),
  weir_private.scope_checks(lifecycle),
  weir_private.schedule_checks(lifecycle),
  weir_private.initial_state_sql(lifecycle), (lifecycle).table_sql,
  weir_private.key_is(lifecycle, 'old.' || weir_private.name_sql((lifecycle).key_column)),
  weir_private.row_fit_sql(lifecycle), weir_private.trigger_name(lifecycle, 'keep'),
  weir_private.name_sql((lifecycle).state_column));

-- In a row trigger, `old` is null for an insert and `new` for a delete.
create function weir_private.family_trigger_body(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$begin%s
  perform weir_private.on_child_write(
    %L, %L collate "C", %s, %s, joins => %4$s is distinct from %5$s%s, states => %L);
  return null;
end$$,
  weir_private.row_fit_sql(lifecycle), (lifecycle).lifecycle,
  (lifecycle).definition #>> '{parent,lifecycle}', weir_private.parent_sql(lifecycle, 'old'),
  weir_private.parent_sql(lifecycle, 'new'),
  ' or ' || weir_private.is_deleted(lifecycle, 'old') || ' and not '
    || weir_private.is_deleted(lifecycle, 'new'),
  weir_private.texts((lifecycle).definition #> '{parent,insert_while}'));

-- The keys of the rows that a write brought into a quota's scopes, less those whose state the
-- pipeline changed, since it has counted them. Set operations keep this linear under any plan.
create function weir_private.entrants_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, new_rows text, old_rows text
) returns text language sql stable
return format(
  case when old_rows is null then 'select %1$s from %4$s t where %3$s' else $$
      select entered.subject from (
        select %1$s as subject%2$s from %4$s t where %3$s
        except select %1$s%2$s from %5$s t where %3$s
      ) entered
      except
      select moved.subject from (
        select %1$s as subject from %4$s t where %6$s except select %1$s from %5$s t where %6$s
      ) moved%7$s$$ end,
  weir_private.subject_sql(lifecycle),
  (select string_agg(format(', t.%s as scope', weir_private.name_sql(s.name)), '')
   from unnest((quota).scope) as s (name)),  -- noqa: RF03
  weir_private.is_counted(lifecycle, (quota).state), new_rows, old_rows,
  weir_private.state_is(lifecycle, (quota).state),
  case when (lifecycle).logs_direct_writes then
    format(' where weir_private.entered_by_pipeline(%L, moved.subject)', (lifecycle).lifecycle)
  end);

-- In refusing mode only a row that was in the state before can have entered a scope unchecked. That
-- quick test is all that a transition's own UPDATE pays.
create function weir_private.quota_statement(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer, new_rows text,
  old_rows text
) returns text language sql stable
return format($$
    perform from %2$s t where %1$s%3$s limit 1;
    if found then
      perform weir_private.enforce_quota(%4$L, %5$s, %6$L, %7$s, array(%8$s));
    end if;$$,
  weir_private.state_is(lifecycle, (quota).state), new_rows,
  case when old_rows is not null and not (lifecycle).logs_direct_writes then format(
    ' and exists (select from %s t where %s)',
    old_rows, weir_private.state_is(lifecycle, (quota).state)) end,
  (lifecycle).lifecycle, (lifecycle).revision, (quota).state, place,
  weir_private.entrants_sql(lifecycle, quota, new_rows, old_rows));

-- Null if no quota concerns such a write. One that is checked on entry only must still notice an
-- UPDATE of its scope during the entry.
create function weir_private.quota_statements(
  lifecycle weir_private.lifecycles, new_rows text, old_rows text
) returns text language sql stable as $$
  select string_agg(
    weir_private.quota_statement(lifecycle, q.quota, q.place, new_rows, old_rows), ''
    order by (q.quota).state, q.place)
  from weir_private.quotas_of(lifecycle.lifecycle) q
  where (q.quota).holds_plain_writes or (old_rows is not null and (q.quota).scope is not null)
$$;

-- Whether a statement trigger fires for a write to this partition, whichever table it names.
create function weir_private.has_statement_triggers(partition oid, trigger_name text)
returns boolean language sql stable as $$
  select bool_and(exists (select from pg_trigger where tgrelid = relid and tgname = trigger_name))
  from pg_partition_ancestors(partition)
$$;

-- Quotas are checked once per statement, so that a swap is seen whole and a bulk write counts each
-- scope once. A partition made after the definition has only row triggers, and is checked by row.
create function weir_private.quota_trigger_body(lifecycle weir_private.lifecycles, role text)
returns text language sql stable
return format($$#variable_conflict use_variable
begin%s
  return null;
end$$, case role
  when 'quota_insert' then weir_private.quota_statements(lifecycle, 'new_rows', null)
  when 'quota_update' then weir_private.quota_statements(lifecycle, 'new_rows', 'old_rows')
  else weir_private.row_fit_sql(lifecycle) || format($$
  if weir_private.has_statement_triggers(tg_relid, %L) then
    null;
  elsif tg_op = 'INSERT' then%s
  else%s
  end if;$$,
    weir_private.trigger_name(lifecycle, 'quota_update'),
    weir_private.quota_statements(lifecycle, '(select new.*)', null),
    weir_private.quota_statements(lifecycle, '(select new.*)', '(select old.*)'))
end);
