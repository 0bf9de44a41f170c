-- A definition is code, so it is kept in the schema as well as in the rows of rules.sql. A
-- schema-only dump has the triggers on the user's table but none of those rows. Such a lifecycle is
-- called lost, until its rows are compiled again from what the schema keeps.

-- Writes the function that returns all that is needed to compile the lifecycle again.
create function weir_private.keep_definition(lifecycle weir_private.lifecycles) returns void
language sql as $$
  select weir_private.execute_here(format(
    'create or replace function weir_private.%1$I() returns jsonb language sql return %2$L::jsonb; '
    'revoke all on function weir_private.%1$I() from public',
    weir_private.generated_name(lifecycle, 'definition'),
    jsonb_build_object(
      'lifecycle', lifecycle.lifecycle, 'definition', lifecycle.definition,
      'number', lifecycle.number, 'revision', lifecycle.revision,
      'search_path', lifecycle.search_path, 'table_sql', lifecycle.table_sql)))
$$;

-- What keep_definition wrote for the lifecycle with this number; null if nothing.
create function weir_private.kept_definition(lifecycle weir_private.lifecycles) returns jsonb
language plpgsql stable as $$
declare
  v_keeper regproc :=
    to_regproc('weir_private.' || weir_private.generated_name(lifecycle, 'definition'));
  v_kept jsonb;
begin
  if v_keeper is not null then
    execute format('select %s()', v_keeper) into v_kept;
  end if;
  return v_kept;
end
$$;

-- Whether pgweir's rows come here by logical replication.
create function weir_private.is_subscriber() returns boolean
language sql stable as $$
  select exists (
    select from pg_subscription_rel r join pg_class c on c.oid = r.srrelid
    where c.relnamespace = 'weir_private'::regnamespace)
$$;

-- The lifecycles whose code is of another revision than their rows. Logical replication brings the
-- rows of a new definition, but not its code.
create function weir_private.stale_lifecycles() returns setof weir_private.lifecycles
language sql stable as $$
  select * from weir_private.lifecycles l
  where l.attached and (weir_private.kept_definition(l) -> 'revision')::integer <> l.revision
$$;

-- The lifecycles that have generated code but no row, each with the fields that the schema keeps.
-- Format 1 kept only the number and, as a literal in the trigger's body, the name.
-- pg_proc is read through the caller's snapshot, so one that is merely newer than that is not lost.
create function weir_private.lost_lifecycles() returns setof weir_private.lifecycles
language plpgsql stable as $$
declare
  v_lost weir_private.lifecycles;
  v_number integer;
  v_name text;
begin
  for v_number, v_name in
    select code.number, substring(p.prosrc from 'on_truncate[(]E?''((?:[^'']|'''')*)''[)]')
    from pg_proc p,
         cast(substring(p.proname from '^_weir_([0-9]+)_record$') as integer) code (number)
    where p.pronamespace = 'weir_private'::regnamespace and p.proname ~ '^_weir_[0-9]+_record$'
      and not exists (select from weir_private.lifecycles l where l.number = code.number)
    order by code.number
  loop
    v_lost := null;
    v_lost.number := v_number;
    v_lost.lifecycle := replace(replace(v_name, '''''', ''''), E'\\\\', E'\\');
    return next jsonb_populate_record(v_lost, coalesce(weir_private.kept_definition(v_lost), '{}'));
  end loop;
end
$$;

-- What calls and weir.check_health say of a lost lifecycle.
create function weir_private.lost_message(lost weir_private.lifecycles) returns text
language sql stable
return format(
  'lifecycle %s has triggers but no rules, as after a schema-only restore; %sdefine it again',
  weir_private.quoted((lost).lifecycle),
  case when (lost).definition is not null then 'run `pgweir migrate`, or ' end);

-- Drops the triggers and functions of a lost lifecycle. Returns false if none has this name.
create function weir_private.drop_lost_code(lifecycle text) returns boolean
language plpgsql as $$
begin
  perform weir_private.drop_functions(lost, keeping => '{}')
  from weir_private.lost_lifecycles() lost where lost.lifecycle = drop_lost_code.lifecycle;
  return found;
end
$$;

-- Compiles a lifecycle's rows, functions and triggers again, under the same revision. If the
-- definition no longer fits the table or names a function that is gone, it changes nothing and
-- returns the problems.
create function weir_private.recompile(old weir_private.lifecycles) returns text
language plpgsql set intervalstyle = 'postgres' set datestyle = 'ISO, YMD' as $$
declare
  v_draft weir_private.draft := weir_private.new_draft(old.definition, array(
    select (parse_ident(name[1]))[1]
    from regexp_matches(old.search_path, '"(?:[^"]|"")+"|[^", ]+', 'g') name));
  v_problems text;
  v_new weir_private.lifecycles;
begin
  v_draft.relation := to_regclass(old.table_sql);
  -- Format 1 accepted durations such as "1,5 hours". They keep the meaning that it gave them.
  select string_agg(format('%s: %s', p.path, p.message), '; ') into v_problems
  from weir_private.problems_of(v_draft) p where p.message not like '"%" is not a duration: %';
  if v_problems is not null then
    return v_problems;
  end if;

  v_new := weir_private.compile_lifecycle(v_draft);
  v_new.number := old.number;
  v_new.revision := old.revision;
  v_new.defined_at := coalesce(old.defined_at, v_new.defined_at);
  v_new := weir_private.store_rules(v_draft, v_new);
  perform weir_private.generate(v_new), weir_private.generate_triggers(v_new);
  return null;
end
$$;

-- What restore_lifecycles can mend. A subscriber is left alone, since its rows are the publisher's.
create function weir_private.restorable_lifecycles() returns setof weir_private.lifecycles
language sql stable as $$
  select * from (
    select * from weir_private.lost_lifecycles() where definition is not null
    union all select * from weir_private.stale_lifecycles()
  ) l
  where not weir_private.is_subscriber()
$$;

-- Gives lost lifecycles their rows back and stale ones their code, and returns their names. If
-- there are none to restore, it locks and writes nothing.
create function weir_private.restore_lifecycles() returns setof text
language plpgsql set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_lost weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.lock_configuration()
  where exists (select from weir_private.restorable_lifecycles());
  for v_lost in select * from weir_private.restorable_lifecycles() loop
    v_problems := weir_private.recompile(v_lost);
    if v_problems is null then
      return next v_lost.lifecycle;
    else
      raise warning 'lifecycle % was not restored (%); mend it and define it again',
        weir_private.quoted(v_lost.lifecycle), v_problems;
    end if;
  end loop;
end
$$;

-- Compiles every attached lifecycle again, for an upgrade that has changed their code. One that
-- cannot be compiled fails the upgrade, which would otherwise leave its table unguarded. One whose
-- table was dropped has nothing to guard.
create function weir_private.recompile_lifecycles() returns void
language plpgsql set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_lifecycle weir_private.lifecycles;
  v_problems text;
begin
  perform weir_private.generate_accessors();
  for v_lifecycle in select * from weir_private.lifecycles where attached order by number loop
    -- Without its functions, as in an upgrade from format 1, the table may only have a new name.
    if weir_private.bound_table(v_lifecycle) is null and to_regproc(
      'weir_private.' || weir_private.generated_name(v_lifecycle, 'record')) is not null
    then
      perform weir.detach_lifecycle(v_lifecycle.lifecycle);
      raise warning 'the table of lifecycle % is gone, so it is now detached',
        weir_private.quoted(v_lifecycle.lifecycle);
      continue;
    end if;
    -- The reader and the evaluator return a type of ours, which the upgrade may have replaced.
    perform weir_private.drop_functions(
      v_lifecycle, keeping => array(select weir_private.trigger_roles()) || 'definition'::text);
    v_problems := weir_private.recompile(v_lifecycle);
    perform weir_private.fail('WR102', 'invalid_definition', format(
      'pgweir was not upgraded, since lifecycle %s no longer fits (%s); detach it, define it '
      'again as its table now is, and then upgrade',
      weir_private.quoted(v_lifecycle.lifecycle), v_problems))
    where v_problems is not null;
  end loop;
end
$$;
