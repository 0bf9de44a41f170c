-- The code of the triggers on a user's table. It only passes the rows' keys and states on, to the
-- hand-written functions in plain_writes.sql and quotas.sql.

-- The name of a generated trigger or function. Triggers fire in the order of their names, and the
-- underscore puts ours first, so that the user's own find the record up to date.
create function weir_private.generated_name(lifecycle weir_private.lifecycles, role text)
returns text language sql stable
return format('_weir_%s_%s', (lifecycle).number, role);

-- The body of the trigger that keeps records in step with rows. lost_lifecycles reads the
-- lifecycle's name from its call of on_truncate.
create function weir_private.record_trigger_body(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
begin
  if tg_op = 'UPDATE' then
    if new.%3$I::text collate "C" is distinct from old.%3$I::text then
      perform weir_private.reject_write(%1$L, old.%3$I::text, 'the key cannot be changed');
    end if;
    if %5$s collate "C" <> %6$s and not weir_private.was_moved(%1$L, %7$s, %6$s collate "C") then
      perform weir_private.on_direct_write(%1$L, %2$s, %7$s, %5$s collate "C", %6$s);
    end if;%8$s
  elsif tg_op = 'DELETE' then
    perform weir_private.end_record(%1$L, old.%3$I::text collate "C");
  elsif tg_op = 'TRUNCATE' then
    perform weir_private.on_truncate(%1$L);
  elsif tg_when = 'BEFORE' then
    new.%4$I := %9$L;
  else
    perform weir_private.on_insert(%1$L, %2$s, %7$s, %6$s collate "C");
  end if;
  return new;
end
$$,
  (lifecycle).lifecycle, (lifecycle).revision, (lifecycle).key_column, (lifecycle).state_column,
  weir_private.state_sql(lifecycle, 'old'), weir_private.state_sql(lifecycle, 'new'),
  format('new.%I::text collate "C"', (lifecycle).key_column),
  case when (lifecycle).is_deleted is not null then format($$
    if old.%s and not (new.%1$s) then
      perform weir_private.wake_schedules(%L, new.%I::text collate "C");
    end if;$$, substr((lifecycle).is_deleted, 3), (lifecycle).lifecycle,
    (lifecycle).key_column) end,
  (lifecycle).initial);

-- The keys of the rows that a write brought into a quota's scopes, less those that the pipeline
-- moved into the state, since it has counted them. Set operations keep this linear under any plan.
create function weir_private.entrants_sql(
  lifecycle weir_private.lifecycles, quota weir_private.quota, new_rows text, old_rows text
) returns text language sql stable
return format(
  case when old_rows is null then 'select %1$s from %4$s t where %3$s' else $$
      select subject from (
        select %1$s%2$s from %4$s t where %3$s except select %1$s%2$s from %5$s t where %3$s
      ) entered (subject)
      except
      select subject from (
        select %1$s from %4$s t where %6$s except select %1$s from %5$s t where %6$s
      ) moved (subject) where weir_private.was_moved(%7$L, subject, %8$L)$$ end,
  format('t.%I::text collate "C"', (lifecycle).key_column),
  ', ' || weir_private.column_list((quota).scope),
  weir_private.is_counted(lifecycle, (quota).state), new_rows, old_rows,
  weir_private.state_is(lifecycle, (quota).state), (lifecycle).lifecycle, (quota).state);

-- The trigger code that holds a write to one quota. Where direct writes are refused, an UPDATE can
-- enter a scope unchecked only with a row that was in the state already. That is tested first, so
-- that a transition's own UPDATE skips the rest.
create function weir_private.quota_statement(
  lifecycle weir_private.lifecycles, quota weir_private.quota, place integer, new_rows text,
  old_rows text
) returns text language sql stable
return format($$
    if exists (select from %2$s t where %1$s)%3$s then
      perform weir_private.enforce_quota(%4$L, %5$s, %6$L, %7$s, array(%8$s));
    end if;$$,
  weir_private.state_is(lifecycle, (quota).state), new_rows,
  case when old_rows is not null and not (lifecycle).logs_direct_writes then format(
    ' and exists (select from %s t where %s)',
    old_rows, weir_private.state_is(lifecycle, (quota).state)) end,
  (lifecycle).lifecycle, (lifecycle).revision, (quota).state, place,
  weir_private.entrants_sql(lifecycle, quota, new_rows, old_rows));

-- The trigger code for all the quotas that plain writes are held to; null if there are none.
create function weir_private.quota_statements(
  lifecycle weir_private.lifecycles, new_rows text, old_rows text
) returns text language sql stable as $$
  select string_agg(
    weir_private.quota_statement(lifecycle, q.quota, q.place, new_rows, old_rows), ''
    order by (q.quota).state, q.place)
  from weir_private.quotas_of(lifecycle.lifecycle) q
  where (q.quota).holds_plain_writes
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
return format($$
#variable_conflict use_column
begin%s
  return null;
end
$$, case role
  when 'quota_insert' then weir_private.quota_statements(lifecycle, 'new_rows', null)
  when 'quota_update' then weir_private.quota_statements(lifecycle, 'new_rows', 'old_rows')
  else format($$
  if weir_private.has_statement_triggers(tg_relid, %L) then
    null;
  elsif tg_op = 'INSERT' then%s
  else%s
  end if;$$,
    weir_private.generated_name(lifecycle, 'quota_insert'),
    weir_private.quota_statements(lifecycle, '(select new.*)', null),
    weir_private.quota_statements(lifecycle, '(select new.*)', '(select old.*)'))
end);
