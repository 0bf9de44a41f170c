-- The step before the tables move. A call that waits for the move goes on in the code that it began
-- in, so that code must already be one that Citus can plan.
do $$
begin
  perform weir_private.lock_configuration();
  perform weir_private.hand_over();
  perform weir_node.adapt_code(routes => false);
  perform weir_node.share_levels();
end
$$;
