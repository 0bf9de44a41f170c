-- Keeps each function as it was before it was adapted, for when the tables are not distributed
-- after all: a dump was restored elsewhere, or `distribute` got no further than its first step.

-- All that follows is made on the coordinator. install_code then sends the workers their part.
set local "citus.multi_shard_modify_mode" = sequential;
set local "citus.enable_ddl_propagation" = off;

create or replace view weir_node.definitions as
select
  p.oid::regproc::text as name, definition,
  definition ~ 'weir_node\.|"citus\.|-- for Citus' as is_adapted
from pg_proc as p, pg_get_functiondef(p.oid) as definition
where p.pronamespace::regnamespace::text in ('weir', 'weir_caller', 'weir_private');

-- They are a function's result, not rows, so that a schema-only dump has them.
create or replace function weir_node.keep_originals() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_kept jsonb := '{}'::jsonb;
begin
  if to_regproc('weir_node.originals') is not null then
    execute 'select weir_node.originals()' into v_kept;
  end if;
  execute format(
    'create or replace function weir_node.originals() returns jsonb language sql return %L::jsonb',
    v_kept || (select jsonb_object_agg(name, definition) from weir_node.definitions
               where not is_adapted));
end
$$;

do $$ begin perform weir_node.keep_originals(); end $$;

create or replace function weir_node.is_in_citus(relation regclass) returns boolean
language plpgsql stable as $$
begin
  if to_regclass('pg_catalog.pg_dist_partition') is null then
    return false;
  end if;
  return exists (select from pg_dist_partition where logicalrelid = relation);
end
$$;

-- Puts the originals back, and removes all that is for Citus, unless the tables are distributed.
create or replace function weir_node.undo_unless_distributed() returns void
language plpgsql set search_path = pg_catalog, pg_temp set client_min_messages = warning as $$
declare
  v_originals jsonb := weir_node.originals();
  v_statement text;
begin
  if weir_node.is_in_citus('weir_private.credit_owners') then
    return;
  end if;
  perform weir_node.rename_planned_keys(to_near => false);
  foreach v_statement in array array(
    select coalesce(v_originals ->> name, 'drop function ' || name)
    from weir_node.definitions where is_adapted
  ) loop
    perform weir_private.execute_here(v_statement);
  end loop;
  drop schema weir_node cascade;
  perform weir_private.reset_access();
end
$$;
