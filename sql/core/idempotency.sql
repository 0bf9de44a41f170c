-- Raises WR101 unless a repeated idempotency key comes with the request that first used it.
create function weir_private.require_same_request(idempotency_key text, first jsonb, repeat jsonb)
returns void language plpgsql as $$
begin
  if first <> repeat then
    perform weir_private.fail(
      'WR101', 'idempotency_conflict',
      format('idempotency key %s was first used for a request that differs in: %s',
             weir_private.quoted(idempotency_key),
             (select string_agg(key, ', ' order by key) from jsonb_object_keys(first || repeat) key
              where first -> key is distinct from repeat -> key)),
      jsonb_build_object('idempotency_key', idempotency_key, 'first', first, 'repeat', repeat));
  end if;
end
$$;
