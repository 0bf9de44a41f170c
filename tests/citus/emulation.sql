-- Lets the generated code run on one plain server. Each spread table gets two children with shards'
-- names, which refuse the other's keys. emulation.py then fills in the template.

do $$
declare
  v_table record;
begin
  for v_table in
    select relation, spread_by, shard, format('%s_%s', relation, shard) as child
    from weir_node.spread_tables, generate_series(1, 2) shard where spread_by is not null
  loop
    execute format(
      'create table %1$s (like %2$s including indexes including defaults, '
      'constraint in_its_shard check ((hashtext(%3$I) < 0) = (%4$s = 1))) inherits (%2$s)',
      v_table.child, v_table.relation, v_table.spread_by, v_table.shard);
    execute format('alter index %s_pkey rename to %s_pkey_%s', v_table.child,
                   split_part(v_table.relation::text, '.', 2), v_table.shard);
  end loop;
end
$$;

create or replace function weir_node.copied_shard(key text, writes boolean) returns bigint
language sql immutable return case when hashtext(key collate "C") < 0 then 1 else 2 end;

create or replace function weir_node.is_elsewhere(key text, writes boolean) returns boolean
language sql immutable return false;

create or replace function weir_node.local_copy(copied regclass) returns text
language sql stable return copied::text;

create or replace trigger enqueue before insert on weir_node.watch_jobs
for each row execute function weir_node.enqueue_watch_job();

create or replace function weir_private.node_findings(overdue timestamptz)
returns setof weir.health_finding language plpgsql as $$ begin return; end $$;
