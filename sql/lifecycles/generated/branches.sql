-- One lifecycle's part of each generated section of accessors.sql.

-- A subject that is not spelled as its key's type would print it takes the slower, careful cast.
create function weir_private.lock_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
  if lifecycle operator(pg_catalog.=) %1$L then%6$s%2$s
    if locks then
      %3$s for no key update;
    else
      %3$s;
    end if;
    if found then
      return;
    end if;
    seen.revision := %4$s;
    subject := coalesce((v_key%5$s)::pg_catalog.text, subject);
  end if;$$,
  (lifecycle).lifecycle,
  case when (lifecycle).key_kind <> 'text' then format($$
    if subject operator(pg_catalog.!~) %L then
      v_key := %s;
    end if;$$,
    case (lifecycle).key_kind
      when 'integer' then '^[0-9]{1,18}$' else '^[0-9a-f]{8}(?:-[0-9a-f]{4}){4}[0-9a-f]{8}$'
    end, weir_private.castable(lifecycle, 'subject')) end,
  format($$select lifecycle, t.%s::pg_catalog.text, %s, %s, locks
      into seen.lifecycle, seen.subject, seen.state, seen.revision, seen.is_locked
      from %s t where %s$$,
    weir_private.name_sql((lifecycle).key_column), weir_private.state_sql(lifecycle),
    (lifecycle).revision, (lifecycle).table_sql, weir_private.key_is(lifecycle, 'v_key')),
  (lifecycle).revision, (lifecycle).key_cast, weir_private.fit_sql(lifecycle));

-- The UPDATE that puts a subject in a state, and returns the state that the row then has. `more`
-- sets other columns too.
create function weir_private.update_sql(
  lifecycle weir_private.lifecycles, subject_sql text, state_sql text, more text
) returns text language sql stable
return format(
  'update %s t set %s = %s::%s%s where %s returning %s',
  (lifecycle).table_sql, weir_private.name_sql((lifecycle).state_column), state_sql,
  (lifecycle).state_type, more, weir_private.key_is(lifecycle, subject_sql),
  weir_private.state_sql(lifecycle));

-- The assignments that set a state's stamps. A column without a zone gets the time in UTC.
create function weir_private.stamps_sql(lifecycle weir_private.lifecycles, stamps text[])
returns text language sql stable as $$
  select string_agg(format(
    case c.type when 'timestamptz'::regtype then ', %s = %s'
                else ', %s = pg_catalog.timezone(''UTC'', %s)' end,
    weir_private.name_sql(c.name), '(decision.effects).context.at'), '')
  from (select distinct unnest(stamps)) s (stamp),
       weir_private.find_column(to_regclass(lifecycle.table_sql), stamp) c
$$;

-- One UPDATE for each state that has stamps, and last, one that sets the state alone.
create function weir_private.write_branch(lifecycle weir_private.lifecycles) returns text
language sql stable as $branch$
  select string_agg(format($$
  elsif decision.lifecycle operator(pg_catalog.=) %L%s then
    %s
    into outcome.written_state;$$,
    lifecycle.lifecycle,
    ' and (decision.effects).sets_stamps and decision.to_state operator(pg_catalog.=) '
      || quote_literal(state),
    weir_private.update_sql(
      lifecycle, 'decision.subject', 'decision.to_state',
      weir_private.stamps_sql(lifecycle, stamps))), '' order by state nulls last)
  from (
    select s.state, s.stamps from weir_private.states s
    where s.lifecycle = ($1).lifecycle and s.stamps is not null
    union all
    select null, null
  ) updates
$branch$;

-- A call of each function that the lifecycle has as a hook, with the row as it then is.
create function weir_private.hooks_branch(lifecycle weir_private.lifecycles) returns text
language sql stable as $branch$
  select string_agg(format($$
        if decision.lifecycle operator(pg_catalog.=) %L
          and v_hook.name operator(pg_catalog.=) %L then
          perform %2$s(t.*, v_hook.context) from %s t where %s;
        end if;$$,
    lifecycle.lifecycle, name, lifecycle.table_sql,
    weir_private.key_is(lifecycle, 'decision.subject')), '' order by name)
  from (
    select unnest(array[s.on_enter, s.on_exit]) from weir_private.states s
    where s.lifecycle = ($1).lifecycle
    union
    select unnest(array[t.handler, t.compensation]) from weir_private.transitions t
    where t.lifecycle = ($1).lifecycle
  ) hooks (name)
  where name is not null
$branch$;

-- Hands over to the lifecycle's own reader; see readers.sql.
create function weir_private.facts_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
  if lifecycle = %L then
    return weir_private.%I(
      subject, transition, context, enters, locks, has_entered, stay_in, wants_entry, wants_columns,
      restored);
  end if;$$, (lifecycle).lifecycle, weir_private.generated_name(lifecycle, 'read'));

create function weir_private.try_lock_branch(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
  if lifecycle = %L then%s
    perform from %s t where %s for no key update skip locked;
    return found;
  end if;$$,
  (lifecycle).lifecycle, weir_private.fit_sql(lifecycle), (lifecycle).table_sql,
  weir_private.key_is(lifecycle, 'subject'));

-- Stores the lifecycle's branches, for generate_accessors to pick up.
create function weir_private.store_branches(lifecycle weir_private.lifecycles) returns void
language sql as $$
  insert into weir_private.accessor_branches (lifecycle, section, code)
  select lifecycle.lifecycle, section, code
  from (values
    ('lock_subject', weir_private.lock_branch(lifecycle)),
    ('write_subject', weir_private.write_branch(lifecycle)),
    ('run_hooks', weir_private.hooks_branch(lifecycle)),
    ('read_facts', weir_private.facts_branch(lifecycle)),
    ('try_lock_subject', weir_private.try_lock_branch(lifecycle))
  ) branches (section, code)
  where code is not null
$$;
