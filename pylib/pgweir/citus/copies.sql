-- Gives every worker a copy of the functions for each shard, in which the tables have that shard's
-- names. PostgreSQL plans those once, and Citus never sees them. PL/pgSQL binds names late, so a
-- worker also has the copies of shards that are elsewhere, and a shard that moves finds its code.
-- Until a shard has its copy, its calls go the slower way, through Citus.

-- The shards that get a copy. One that is a sliver of the hashes, as for an isolated tenant, has no
-- key that `key_in` could find.
create or replace function weir_node.shards_to_copy() returns setof bigint
language plpgsql stable as $$
begin
  return query
  select shardid from pg_dist_shard
  where logicalrelid = 'weir_node.routes'::regclass
    and shardmaxvalue::bigint - shardminvalue::bigint > 100000;
end
$$;

-- Runs a script on each worker alone, and commits it there.
create or replace function weir_node.run_on_workers(script text) returns void
language plpgsql as $$
begin
  perform weir_private.fail(
    '55000', 'citus_not_ready', format('worker %s:%s: %s', nodename, nodeport, result))
  from run_command_on_workers(format('do %L', format(
    'begin set local citus.enable_ddl_propagation = off; set local check_function_bodies = off; '
    'set local client_min_messages = warning; set local search_path = pg_catalog; %s end', script)))
  where not success;
end
$$;

-- Fills in the names of one shard: its own, and those of the tables that lie with it.
create or replace function weir_node.for_shard(template text, shard bigint) returns text
language plpgsql stable as $$
declare
  v_shard record;
  v_name record;
begin
  select * into v_shard from pg_dist_shard where shardid = shard;
  for v_name in
    select c.relname::text as placeholder, '_' || s.shardid as value
    from weir_node.spread_tables t
    join pg_class c on c.oid = t.relation
    join pg_dist_shard s on s.logicalrelid = t.relation
    where t.spread_by is null or s.shardminvalue = v_shard.shardminvalue
    union all
    values ('shard', weir_node.copy_schema(shard)), ('id', shard::text),
           ('key', weir_node.key_in(shard)), ('low', v_shard.shardminvalue),
           ('high', v_shard.shardmaxvalue)
  loop
    template := replace(template, '{' || v_name.placeholder || '}', v_name.value);
  end loop;
  return template;
end
$$;

-- Makes the copies that are missing, and drops those of other code or of shards that are gone. It
-- locks no table.
create or replace function weir_node.make_copies(template text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_installer regrole := (select nspowner from pg_namespace where nspname = 'weir_private');
  v_schemas text[];
  v_shard bigint;
begin
  for v_shard in select * from weir_node.shards_to_copy() loop
    v_schemas := v_schemas || weir_node.copy_schema(v_shard);
    perform weir_node.run_on_workers(format(
      'if to_regnamespace(%1$L) is null then create schema %1$s authorization %2$s; '
      'create schema %1$s_public authorization %2$s; set local role %2$s; execute %3$L; '
      'revoke all on all functions in schema %1$s, %1$s_public from public; end if;',
      weir_node.copy_schema(v_shard), v_installer, weir_node.for_shard(template, v_shard)));
  end loop;
  perform weir_node.run_on_workers(format($script$
    declare v_name name; begin
      for v_name in
        select nspname from pg_namespace
        where starts_with(nspname, 'weir_shard_') and not nspname ^@ any (%L::text[])
      loop
        execute format('drop schema %%I cascade', v_name);
      end loop;
    end;$script$, v_schemas));
end
$$;

-- Some key that belongs to a shard.
create or replace function weir_node.key_in(shard bigint) returns text
language plpgsql stable as $$
begin
  return (
    select n from (select generate_series(1, 2147483647)::text) numbers (n)
    where get_shard_id_for_distribution_column('weir_node.routes', n) = shard limit 1);
end
$$;
