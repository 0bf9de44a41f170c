-- The first half of a batch: parse the changes, lock their owners, and decide each in memory, with
-- the guard that single calls use.

create type weir_private.batch_change as (
  owner text collate "C",
  bucket text collate "C",
  amount bigint,
  description text,
  metadata jsonb,
  idempotency_key text collate "C",
  allow_overdraft boolean
);

create type weir_private.batch_outcome as (
  place integer,
  change weir_private.batch_change,
  at timestamptz,
  result weir.credit_result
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
      v_item, '{owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft}');
    v_change.owner := v_item ->> 'owner';
    v_change.amount := weir_private.whole_number(v_item, 'amount');
    v_change.description := v_item ->> 'description';
    v_change.metadata := nullif(v_item -> 'metadata', 'null');
    v_change.idempotency_key := v_item ->> 'idempotency_key';
    v_change.allow_overdraft := (v_item ->> 'allow_overdraft')::boolean;
    v_change.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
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

-- The first result of the change's key, from earlier in this batch or from an earlier call.
create function weir_private.replay_change(
  change weir_private.batch_change, earlier weir_private.batch_outcome
) returns weir.credit_result language plpgsql as $$
declare
  v_request jsonb := weir_private.credit_request('modify', change.bucket, change.amount);
  v_result weir.credit_result := earlier.result;
begin
  if earlier.place is null then
    return weir_private.replay(v_result, change.owner, change.idempotency_key, v_request);
  end if;
  perform weir_private.require_same_request(
    change.idempotency_key,
    weir_private.credit_request('modify', (earlier.change).bucket, (earlier.change).amount),
    v_request);
  v_result.replayed := true;
  return v_result;
end
$$;

-- Locks the owners, and returns each change's outcome at the change's position, without writing its
-- entry. Goes owner by owner, in lock order, and through each owner's changes in the order given.
create function weir_private.decide_changes(changes weir_private.batch_change[])
returns weir_private.batch_outcome[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_accounts weir_private.account[];
  v_key_places integer[];  -- where in this batch each key was used up
  v_now timestamptz;
  v_id bigint;
  v_result weir.credit_result;
  v_outcome weir_private.batch_outcome;
  v_outcomes weir_private.batch_outcome[] :=
    array_fill(null::weir_private.batch_outcome, array[cardinality(changes)]);
  v_detail text;
begin
  for v_step in
    select c.ordinality as place,
           row_number() over (partition by c.owner order by c.ordinality) = 1 as opens_owner,
           count(*) over (partition by c.owner) as owner_changes,
           dense_rank() over (order by c.owner, c.bucket)::integer as account,
           dense_rank() over (order by c.owner, c.idempotency_key)::integer as key
    from unnest(changes) with ordinality c
    order by c.owner, c.ordinality
  loop
    v_place := v_step.place;
    v_change := changes[v_place];
    if v_step.opens_owner then
      v_account := weir_private.open_account(v_change.owner, v_change.bucket, v_step.owner_changes);
      v_now := v_account.at;
      v_id := v_account.next_id;
    else
      v_account := coalesce(
        v_accounts[v_step.account],
        weir_private.view_account(v_change.owner, v_change.bucket, v_now));
      v_id := v_id + 1;
    end if;

    v_result := case when v_change.idempotency_key is not null then
      weir_private.replay_change(v_change, v_outcomes[v_key_places[v_step.key]]) end;
    if v_result.replayed is null then
      if weir_private.passes_guard(v_account, v_change.amount, v_change.allow_overdraft) then
        v_result := weir_private.credit_accepted(v_account, v_change.amount, v_id);
        v_account.balance := v_result.balance;
        v_account.available := v_account.available + v_change.amount;
        v_key_places[v_step.key] := v_place;
      else
        v_result := weir_private.credit_refused(v_account, v_change.amount);
      end if;
    end if;
    v_accounts[v_step.account] := v_account;
    v_outcome.place := v_place;
    v_outcome.change := v_change;
    v_outcome.at := v_now;
    v_outcome.result := v_result;
    v_outcomes[v_place] := v_outcome;
  end loop;
  return v_outcomes;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;
