-- The end of the guard that weir_node.copied_shard begins, as part of a shard's template.
--
-- A copy writes behind Citus's back. This delete tells Citus that the node is written to, so that
-- it commits in two phases and sees deadlocks. Its key is a constant, so its plan is kept and leaks
-- nothing. An old snapshot may show a shard that has since moved or been split, so then Citus is
-- asked where the key is now. The sender of a forwarded call has done all this.
create function {shard}.enlist() returns void
language plpgsql set "citus.function_opens_transaction_block" = on
set "citus.enable_local_execution" = on set "citus.allow_nested_distributed_execution" = on as $$
declare
  v_node timestamptz;
begin
  if weir_node.is_answering() then
    return;
  end if;
  delete from weir_node.routes where key = '{key}';
  if current_setting('transaction_isolation') <> 'read committed' then
    select pg_postmaster_start_time(), count(*) into v_node
    from weir_node.routes where key = '{key}';
    if v_node <> pg_postmaster_start_time()
      or get_shard_id_for_distribution_column('weir_node.routes', '{key}'::text) <> {id}
    then
      perform weir_private.fail('40001', 'key_moved', 'the key has moved to another node; retry');
    end if;
  end if;
end
$$;
