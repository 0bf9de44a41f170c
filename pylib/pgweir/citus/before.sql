-- Runs before every migration, and does nothing where Citus has never been.
do $citus$
begin
  if pg_catalog.to_regproc('weir_node.undo_unless_distributed') is not null then
    perform weir_node.undo_unless_distributed();
  elsif pg_catalog.to_regclass('weir_node.routes') is not null then
    perform weir_private.fail('55000', 'citus_not_ready', 'this is a worker; use the coordinator');
  end if;

  -- Citus would send each new object to its workers at once, and cannot send those of lifecycles.
  set local citus.create_object_propagation = deferred;
  -- It can change distributed tables and functions together only over one connection to each node.
  if pg_catalog.to_regclass('weir_node.routes') is not null then
    set local citus.multi_shard_modify_mode = sequential;
    -- It would warn of each new view whose tables are not yet spread, or never will be.
    perform pg_catalog.set_config('citus.enable_unsupported_feature_messages', 'off', true)
    where pg_catalog.current_setting('is_superuser')::boolean;
  end if;
end
$citus$;
