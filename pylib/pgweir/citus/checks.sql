-- The first step of `pgweir distribute`: refuses a cluster that is not ready, and sends the
-- schemas.
do $$
begin
  if not exists (select from pg_catalog.pg_extension where extname = 'citus') then
    perform weir_private.fail(
      '55000', 'citus_not_ready', 'this database has no Citus; run `create extension citus`');
  elsif not exists (select from pg_dist_node where groupid = 0) then
    perform weir_private.fail(
      '55000', 'citus_not_ready',
      'the workers cannot reach the coordinator; run citus_set_coordinator_host on it');
  elsif not exists (select from pg_dist_node where groupid <> 0 and isactive and hasmetadata) then
    perform weir_private.fail(
      '55000', 'citus_not_ready', 'the cluster has no worker; add one with citus_add_node');
  -- A role that reads a shard must be able to name weir_private, and on the coordinator none may.
  elsif exists (select from pg_dist_node where groupid = 0 and shouldhaveshards and isactive) then
    perform weir_private.fail(
      '55000', 'citus_not_ready',
      'the coordinator takes shards; turn its shouldhaveshards off with citus_set_node_property');
  end if;
end
$$;

-- These are committed first, since Citus sends some objects on connections of its own.
set local "citus.create_object_propagation" = immediate;
do $$
declare
  v_schema text;
begin
  foreach v_schema in array '{weir, weir_caller, weir_private, weir_node}'::text[] loop
    execute format(
      'create schema if not exists %1$s; alter schema %1$s owner to %2$s', v_schema,
      (select nspowner::regrole from pg_catalog.pg_namespace where nspname = 'weir_private'));
  end loop;
end
$$;

comment on schema weir_node is 'pgweir: routing between the nodes of Citus. Grant nothing here.';
