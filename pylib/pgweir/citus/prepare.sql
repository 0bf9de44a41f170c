-- The step before the tables move. A call that waits for the move goes on in the code that it began
-- in, so that code must already be one that Citus can plan. Until then, every key is here.
do $prepare$
begin
  perform weir_private.lock_configuration();
  perform weir_node.install_code(sends => false);
  create or replace function weir_node.is_elsewhere(key text, writes boolean) returns boolean
  language plpgsql as $$ begin return false; end $$;
  create or replace function weir_node.copied_shard(key text, writes boolean) returns bigint
  language plpgsql as $$ begin return null; end $$;
  create or replace function weir_node.near(start text, of_owner text) returns text
  language plpgsql immutable as $$ begin return null; end $$;
  perform weir_private.hand_over();
  perform weir_node.share_levels();
end
$prepare$;
