create type weir_private.batch_change as (
  owner text collate "C",
  bucket text collate "C",
  amount bigint,
  description text,
  metadata jsonb,
  idempotency_key text collate "C",
  allow_overdraft boolean,
  spender text[] collate "C"
);

-- Checks a JSON array of changes, and returns them in order. An error names the change's position.
create function weir_private.parse_changes(changes jsonb) returns weir_private.batch_change[]
language plpgsql as $$
declare
  v_item jsonb;
  v_place integer;
  v_change weir_private.batch_change;
  v_changes weir_private.batch_change[] := array[]::weir_private.batch_change[];
  v_detail text;
begin
  for v_item, v_place in
    select item, place::integer
    from jsonb_array_elements(weir_private.valid_batch('changes', changes))
      with ordinality i (item, place)
  loop
    v_item := weir_private.valid_item(
      v_item, '{owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft,spender}');
    v_change.owner := v_item ->> 'owner';
    v_change.amount := weir_private.whole_number(v_item, 'amount');
    v_change.description := v_item ->> 'description';
    v_change.metadata := nullif(v_item -> 'metadata', 'null');
    v_change.idempotency_key := v_item ->> 'idempotency_key';
    v_change.allow_overdraft := (v_item ->> 'allow_overdraft')::boolean;
    v_change.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
    v_change.spender :=
      case when v_item ? 'spender' then weir_private.spender_in(v_item -> 'spender') end;
    if weir_private.valid_key('owner', v_change.owner) is not null
       and weir_private.valid_amount('modify', v_change.amount) is not null
       and weir_private.valid_notes(
         v_change.description, v_change.metadata, v_change.idempotency_key) then
      v_changes[v_place] := v_change;
    end if;
  end loop;
  return v_changes;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;
