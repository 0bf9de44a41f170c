-- The step that moves the tables that are still local, and routes calls to them.
do $$
begin
  perform weir_private.lock_configuration();
  perform weir_node.install_code(sends => false);
  set local citus.enable_ddl_propagation = on;
  perform weir_private.hand_over();
  perform weir_node.spread();
  perform weir_node.send_types();
  perform weir_node.install_code(sends => true);
  perform weir_node.disable_retired_code();
  perform weir_node.drop_scaffolding();
  perform weir_node.share_levels();
end
$$;
