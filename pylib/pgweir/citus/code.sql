-- Adapts the installed functions in place. No rule is written here: each keeps its own text.

-- A function's CREATE OR REPLACE statement, up to its body.
create or replace function weir_node.head_of(function oid) returns text
language sql stable
return substring(pg_get_functiondef(function) from '^(.*?\n)(?:AS \$function|RETURN )');

-- A function's body as PL/pgSQL, without the routing that an earlier run gave it. Citus cannot plan
-- a SQL function's queries, and one that is inlined would read the coordinator's empty table.
create or replace function weir_node.plpgsql_body(function pg_proc) returns text
language sql stable as $$
  select case
    when l.lanname = 'plpgsql'
      then regexp_replace(function.prosrc, '<<routed>>.*?-- unrouted\n(.*);\nend routed$', '\1')
    else format(E'#variable_conflict use_column\nbegin\n%s;\nend', coalesce(
      pg_get_function_sqlbody(function.oid),
      format(case when function.proretset then E'return query %s\n' else E'return (%s\n)' end,
             function.prosrc)))
  end
  from pg_language l where l.oid = function.prolang
$$;

-- An expression for the text of a call of the function, with the arguments that it was given.
create or replace function weir_node.own_call(function pg_proc) returns text
language sql stable as $$
  select format(
    'format(%L, %s)',
    format('%s(%s)', function.oid::regproc, string_agg(
      '%L::' || a.type::regtype || case when t.typcollation <> 0 then ' collate "C"' else '' end,
      ', ' order by a.place)),
    string_agg('$' || a.place, ', ' order by a.place))
  from unnest(function.proargtypes::oid[]) with ordinality a (type, place)
  join pg_type t on t.oid = a.type
$$;

-- The body, inside a block that first sends the call to the node of `key`, unless this is that
-- node.
create or replace function weir_node.routed_body(function pg_proc, body text, key text) returns text
language plpgsql stable as $$
declare
  v_directive text := coalesce(substring(body from '^\s*#variable_conflict \w+\n'), '');
  v_writes text := function.provolatile = 'v' and function.proname <> 'now_for';
  v_rows text := format(
    '(select weir_node.forward(%s, %s, %s))', key, v_writes, weir_node.own_call(function));
  v_return text := case
    when function.proretset then 'return query select * from unnest(%s::%s[]); return'
    when function.prorettype = 'void'::regtype then 'perform %s; return'
    else 'return (%s)[1]::%s'
  end;
begin
  return format(
    E'%s<<routed>>\nbegin\nif weir_node.is_elsewhere(%s, %s) then %s; end if;\n-- unrouted\n%s;\n'
    'end routed',
    v_directive, key, v_writes, format(v_return, v_rows, function.prorettype::regtype),
    substr(body, length(v_directive) + 1));
end
$$;

-- The statement that makes the function as Citus needs it.
create or replace function weir_node.adapted(plan weir_node.functions) returns text
language plpgsql stable as $$
declare
  v_function pg_proc := (select p from pg_proc p where p.oid = plan.oid);
  v_definition text := pg_get_functiondef(plan.oid);
  v_body text := weir_node.plpgsql_body(v_function);
  v_settings text := 'set citus.allow_nested_distributed_execution = on '
                     'set plan_cache_mode = force_custom_plan';
begin
  if plan.name ~ '^weir_caller' and plan.on_workers then
    -- See wrap_definers.
    return regexp_replace(v_definition, 'weir_private\.(?=\w+\()', 'weir_node.', 'g');
  elsif not plan.names_spread and plan.route_by is null then
    return v_definition;
  elsif plan.route_by is not null then
    v_body := weir_node.routed_body(v_function, v_body, plan.route_by);
    -- A query on several shards would take a forwarded call to other nodes, and Citus 13.2 can
    -- crash on that. The styles make arguments and results mean the same as text on every node.
    v_settings := v_settings || ' set citus.multi_task_query_log_level = error '
                                'set datestyle = ''ISO'' set intervalstyle = ''postgres''';
  end if;
  return format(
    '%s %s as %L', replace(weir_node.head_of(plan.oid), 'LANGUAGE sql', 'LANGUAGE plpgsql'),
    v_settings, v_body);
end
$$;

-- A RETURN body that reads a field of a row depends on that row's type. Citus takes the type to
-- depend on all that such a body calls, and refuses the circle. A quoted body records no such
-- thing.
create or replace function weir_node.quote_bodies() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_statement text;
begin
  for v_statement in
    select format('%s as %L', weir_node.head_of(f.oid),
                  regexp_replace(pg_get_function_sqlbody(f.oid), '^RETURN', 'select'))
    from weir_node.functions f
    where f.on_workers and f.oid in (
      select objid from pg_depend where classid = 'pg_proc'::regclass and refobjsubid > 0)
  loop
    execute v_statement;
  end loop;
end
$$;

-- Citus sends a type or a view to the workers only once some signature has it, and overlooks the
-- types that a type has arrays of.
create or replace function weir_node.send_type(type regtype) returns void
language plpgsql as $$
begin
  perform weir_node.send_type(element.oid)
  from pg_type t join pg_attribute a on a.attrelid = t.typrelid
  join pg_type element on a.atttypid in (element.oid, element.typarray) and element.typtype = 'c'
  where t.oid = type;
  execute format(
    'create function weir_node.has_type(%1$s) returns void language plpgsql as ''begin end'';'
    'drop function weir_node.has_type(%1$s)', type);
end
$$;

create or replace function weir_node.send_types() returns void
language plpgsql set search_path = pg_catalog, pg_temp set check_function_bodies = off as $$
declare
  v_named text[] := 'weir.money_buckets'::text || array(
    select unnest(f.mentions) from weir_node.functions f where f.on_workers);
  v_name text;
begin
  foreach v_name in array array(
    select o.name from weir_node.objects o
    where o.kind in ('c', 'v') and o.name = any (v_named) order by o.kind, o.name
  ) loop
    perform weir_node.send_type(v_name::regtype);
  end loop;
  -- A migration may have replaced, on this node alone, a view that the workers have too.
  foreach v_name in array array(
    select o.name from weir_node.objects o
    join pg_dist_object d on (d.classid, d.objid) = ('pg_class'::regclass, o.oid)
    where o.kind = 'v' and o.name ~ '^weir_private'
  ) loop
    execute format('create or replace view %s as %s', v_name, pg_get_viewdef(v_name::regclass));
  end loop;
end
$$;

-- Adapts every function. With `routes`, it also routes them, and sends the workers theirs.
create or replace function weir_node.adapt_code(routes boolean) returns void
language plpgsql set search_path = pg_catalog, pg_temp set check_function_bodies = off
set "citus.enable_ddl_propagation" = off as $$
declare
  v_plan weir_node.functions;
begin
  foreach v_plan in array array(select f from weir_node.functions f order by f.name) loop
    if not routes then
      v_plan.route_by := null;
      v_plan.on_workers := false;
    end if;
    continue when not (v_plan.on_workers or v_plan.names_spread);
    perform set_config('citus.enable_ddl_propagation', v_plan.on_workers::text, true);
    execute weir_node.adapted(v_plan);
  end loop;
end
$$;
