-- Installs generated/adapted.sql, which has each function as Citus needs it.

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
  v_name text;
begin
  foreach v_name in array weir_node.generated_types() loop
    perform weir_node.send_type(v_name::regtype);
  end loop;
  -- A migration may have replaced, on this node alone, a view that the workers have too.
  foreach v_name in array array(
    select c.oid::regclass::text from pg_class c
    join pg_dist_object d on (d.classid, d.objid) = (c.tableoid, c.oid)
    where c.relkind = 'v' and c.relnamespace = 'weir_private'::regnamespace
  ) loop
    execute format('create or replace view %s as %s', v_name, pg_get_viewdef(v_name::regclass));
  end loop;
end
$$;

-- Puts the generated functions in place. With `sends`, the workers get theirs, and each function
-- learns how to call every shard's copy of it.
create or replace function weir_node.install_code(sends boolean) returns void
language plpgsql set search_path = pg_catalog, pg_temp set check_function_bodies = off
set "citus.enable_ddl_propagation" = off as $$
declare
  v_shards bigint[] := array(
    select shardid from pg_dist_shard
    where sends and logicalrelid = 'weir_node.routes'::regclass order by 1);
  v_code record;
begin
  for v_code in select * from weir_node.generated_code() loop
    perform set_config(
      'citus.enable_ddl_propagation', (sends and v_code.is_for_workers)::text, true);
    execute replace(v_code.statement, '{calls}', array_to_string(array(
      select replace(replace(v_code.call, '{id}', id::text), '{shard}', weir_node.copy_schema(id))
      from unnest(v_shards) id), E'\n'));
  end loop;
end
$$;

-- A call that waited for an upgrade may still forward a call of a function that has been retired.
create or replace function weir_node.disable_retired_code() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_statement text;
begin
  foreach v_statement in array array(
    select weir_private.disabling_sql(p) from pg_proc p
    join weir_private.retired_schemas s on s.oid = p.pronamespace
    join pg_dist_object d on (d.classid, d.objid) = (p.tableoid, p.oid)
    where p.prokind = 'f'
  ) loop
    execute v_statement;
  end loop;
end
$$;

-- Drops the generated text, which has done its work, and what format 2 worked its code out with.
create or replace function weir_node.drop_scaffolding() returns void
language plpgsql set client_min_messages = warning as $$
begin
  drop function if exists
    weir_node.generated_code,
    weir_node.adapt_code, weir_node.adapted, weir_node.body_of, weir_node.head_of,
    weir_node.key_of, weir_node.names_in, weir_node.own_call, weir_node.plan,
    weir_node.plpgsql_body, weir_node.quote_bodies, weir_node.routable, weir_node.routed_body,
    weir_node.used_by, weir_node.users_of, weir_node.wrap_definers cascade;
  drop view if exists weir_node.functions, weir_node.objects;
end
$$;
