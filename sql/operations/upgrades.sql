-- How a run of the migrations ends. The steps have changed the tables and the code by then.

-- Everything of ours, with the role that has it.
create view weir_private.belongings as
with objects (classid, objid, namespace, owner) as (
  select tableoid, oid, oid as namespace, nspowner from pg_namespace
  union all
  select tableoid, oid, pronamespace, proowner from pg_proc
  union all
  select tableoid, oid, relnamespace, relowner from pg_class
  where relkind in ('r', 'v', 'S')
  union all
  select t.tableoid, t.oid, t.typnamespace, t.typowner
  from pg_type as t left join pg_class as c on t.typrelid = c.oid
  where t.typtype in ('d', 'e') or c.relkind = 'c'
)

select o.classid, o.objid, o.owner
from objects as o inner join pg_namespace as n on o.namespace = n.oid
where n.nspname ~ '^weir(_caller|_private|_node|_migrations|_retired(_[0-9].*)?)?$';

-- Gives the installing role whatever one of its members or a superuser has made here, so that
-- definers have its rights and no others. Returns whether there was anything.
create function weir_private.hand_over() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_installer regrole := (select nspowner from pg_namespace where nspname = 'weir');
  v_object record;
begin
  for v_object in
    select o.type, o.identity
    from weir_private.belongings b, pg_identify_object(b.classid, b.objid, 0) o
    where b.owner <> v_installer
    order by o.type <> 'schema', o.type = 'sequence'  -- a table takes its sequences along
  loop
    execute format('alter %s %s owner to %s', v_object.type, v_object.identity, v_installer);
  end loop;
  return found;
end
$$;

-- Ends a run that applied steps. `recompiles` says that one of them changed the lifecycles' code.
create function weir_private.finish_upgrade(recompiles boolean) returns void
language plpgsql as $$
begin
  if recompiles then
    perform weir_private.recompile_lifecycles();
  end if;
  perform weir_private.restore_lifecycles();
  perform weir_private.hand_over();
  perform weir_private.reset_access();
end
$$;

-- Ends a run that found the schema up to date. If all is well, it locks and writes nothing.
create function weir_private.mend_schema() returns void
language plpgsql as $$
begin
  perform weir_private.restore_lifecycles();
  if weir_private.hand_over() then
    perform weir_private.reset_access();
  end if;
end
$$;
