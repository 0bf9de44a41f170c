-- Makes the levels mean on each worker what they mean on the coordinator.

-- Citus reads a view's shards as the role that asked, and not as the view's owner.
create or replace function weir_private.node_privileges() returns setof text
language plpgsql stable as $$
begin
  return next 'execute on routine weir.node_of, weir.list_shards';
  return query
  select distinct 'select on ' || t.relation
  from weir_node.spread_tables t join pg_depend d on d.refobjid = t.relation
  where d.classid = 'pg_rewrite'::regclass;
end
$$;

-- Sets the levels' rights on every node. Citus leaves PUBLIC's on the functions that it sends.
create or replace function weir_node.share_levels() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  execute (
    select format('revoke all on routine %s from public', string_agg(oid::regprocedure::text, ', '))
    from pg_proc where pronamespace::regnamespace::text
      in ('weir', 'weir_caller', 'weir_private', 'weir_node'));
  perform weir_private.reset_access();
end
$$;

-- What a worker has that the coordinator must not, or has for itself. This commits on each worker,
-- so it comes after the transaction that has taken PUBLIC's rights away there.
create or replace function weir_node.prepare_workers() returns void
language plpgsql as $$
begin
  perform weir_node.run_on_workers(format($worker$
    create table if not exists weir_private.redacting (in_transaction xid8 primary key);
    alter table weir_private.redacting owner to %s;
    grant usage on schema weir_private to public;
  $worker$, (select nspowner::regrole from pg_namespace where nspname = 'weir_private')));
end
$$;
