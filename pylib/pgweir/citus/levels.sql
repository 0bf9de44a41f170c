-- Makes the levels mean on each worker what they mean on the coordinator.

-- Citus reads a view's shards as the role that asked, and not as the view's owner.
create or replace function weir_private.node_privileges() returns setof text
language plpgsql stable as $$
begin
  return next 'execute on routine weir.node_of';
  return query
  select distinct 'select on ' || t.relation
  from weir_node.spread_tables t join pg_depend d on d.refobjid = t.relation
  where d.classid = 'pg_rewrite'::regclass;
end
$$;

-- For the same reason roles can name weir_private on a worker, and so whatever their level lets
-- them run there. But the definers behind weir_caller trust their arguments. So weir_caller is
-- given wrappers in weir_node, which no role can name, and levels cover those instead.
create or replace function weir_node.wrap_definers() returns void
language plpgsql as $$
declare
  v_statement text;
begin
  for v_statement in
    select format(
      'create or replace function weir_node.%I(%s) returns %s language plpgsql '
      'security definer set search_path = pg_catalog, pg_temp as %L',
      p.proname, pg_get_function_arguments(p.oid), pg_get_function_result(p.oid),
      format('begin return %s(%s); end', p.oid::regproc,
             (select string_agg('$' || place, ', ') from generate_series(1, p.pronargs) place)))
    from pg_proc p
    where p.pronamespace = 'weir_private'::regnamespace and p.proname in (
      select split_part(unnest(f.mentions), '.', 2) from weir_node.functions f
      where f.name ~ '^weir_caller' and f.on_workers)
  loop
    execute v_statement;
  end loop;
end
$$;

-- Sets the levels' rights on every node. Citus leaves PUBLIC's on the functions that it sends.
create or replace function weir_node.share_levels() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  execute (
    select format('revoke all on routine %s from public', string_agg(oid::regprocedure::text, ', '))
    from weir_node.objects where kind = 'f');
  perform weir_private.reset_access();
end
$$;

-- What a worker has that the coordinator must not, or has for itself. This commits on each worker,
-- so it comes after the transaction that has taken PUBLIC's rights away there.
create or replace function weir_node.prepare_workers() returns void
language plpgsql as $$
begin
  perform weir_private.fail(
    '55000', 'citus_not_ready', format('worker %s:%s: %s', nodename, nodeport, result))
  from run_command_on_workers(format($worker$ do $do$ begin
    set local citus.enable_ddl_propagation = off;
    create table if not exists weir_private.redacting (in_transaction xid8 primary key);
    alter table weir_private.redacting owner to %s;
    grant usage on schema weir_private to public;
  end $do$ $worker$, (select nspowner::regrole from pg_namespace where nspname = 'weir_private')))
  where not success;
end
$$;
