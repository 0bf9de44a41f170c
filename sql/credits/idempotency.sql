-- Idempotency keys. The caller holds the owner's lock, so a key cannot be used twice.

-- What a repeat must agree on: the operation, bucket, amount and spender, and as `target` the other
-- entry or owner if there is one.
create function weir_private.credit_request(
  operation text, bucket text, amount bigint, target text default null, spender text[] default null
) returns jsonb language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', operation, 'bucket', bucket, 'amount', amount, 'target', target,
  'spender', spender));

-- The key's first result, in the type of `shape` and marked as replayed; null if the key is new.
create function weir_private.replay(
  shape anyelement, owner text, idempotency_key text, request jsonb
) returns anyelement language plpgsql as $$
declare
  v_first weir_private.credit_requests;
begin
  select * into v_first from weir_private.credit_requests r
  where r.owner = replay.owner and r.idempotency_key = replay.idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(idempotency_key, v_first.request, request);
  return weir_private.as_replay(shape, v_first.result);
end
$$;

-- Keeps the request and its result under the key, if the call has one.
create function weir_private.remember(owner text, idempotency_key text, request jsonb, result jsonb)
returns void language plpgsql as $$
begin
  if idempotency_key is not null then
    insert into weir_private.credit_requests (owner, idempotency_key, request, result)
    values (owner, idempotency_key, request, result);
  end if;
end
$$;

-- For a call that returns no result: whether the key has been used. If not, it now is.
create function weir_private.is_repeat(owner text, idempotency_key text, request jsonb)
returns boolean language plpgsql as $$
declare
  v_first weir.credit_result;
begin
  if idempotency_key is null or not weir_private.valid_notes(null, null, idempotency_key) then
    return false;
  end if;
  v_first := weir_private.replay(v_first, owner, idempotency_key, request);
  if v_first.replayed then
    return true;
  end if;
  perform weir_private.remember(owner, idempotency_key, request, '{}');
  return false;
end
$$;
