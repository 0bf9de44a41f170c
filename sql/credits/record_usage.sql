-- Booking work that is already done, and that nothing admitted.

-- When something happened. Another machine's clock may be ahead, so a time to come is taken as
-- `now`, and so is null.
create function weir_private.valid_occurrence(
  at timestamptz, now timestamptz, argument text default 'occurred_at'
) returns timestamptz language plpgsql as $$
begin
  if not isfinite(at) or at > now + interval '24 hours' then
    perform weir_private.bad_argument(
      'invalid_value', format('%s must be at most a day ahead, not %s', argument, at),
      jsonb_build_object('argument', argument));
  end if;
  return weir_private.valid_instant(argument, least(at, now));
end
$$;

create function weir.record_usage(
  owner text, amount bigint, occurred_at timestamptz default null, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  spender text[] default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_spender text[] :=
    weir_private.check_write(description, metadata, idempotency_key, null, spender, null);
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
  v_at timestamptz := weir_private.valid_occurrence(occurred_at, v_account.at);
  v_request jsonb :=
    weir_private.credit_request('record_usage', v_account.bucket, amount, null, v_spender);
  v_result weir.credit_result;
begin
  v_result :=
    weir_private.replay(v_result, v_account.owner, idempotency_key collate "C", v_request);
  if v_result.replayed is null then
    v_result := weir_private.credit_accepted(v_account, v_change, null);
    v_result := weir_private.as_posted(v_result, weir_private.post_entry(
      v_account, 'deduct' collate "C", v_change, description, metadata, v_spender,
      extras => weir_private.new_extras(
        occurred_at => v_at, counts_at => nullif(v_at, v_account.at))));
    perform weir_private.remember(v_account.owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return next v_result;
end
$$;

comment on function weir.record_usage is
'Deducts for work that is already done. No guard or budget refuses it, so it may leave a debt.
Credit that was there at `occurred_at` and has since expired unused pays first. Budgets and usage
reports count it at that time, or reports, if that is closed, in the first open period.';

create function weir.record_usage_batch(usages jsonb) returns setof jsonb
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_item jsonb;
  v_place integer;
  v_count integer := jsonb_array_length(weir_private.valid_batch('usages', usages));
  v_results jsonb[] := array_fill(null::jsonb, array[v_count]);
  v_detail text;
begin
  for v_item, v_place in  -- in lock order
    select item, place::integer from jsonb_array_elements(usages) with ordinality i (item, place)
    order by item ->> 'owner' collate "C", place
  loop
    v_item := weir_private.valid_item(
      v_item,
      '{owner,amount,currency,occurred_at,description,bucket,metadata,idempotency_key,spender}');
    v_results[v_place] := to_jsonb(weir.record_usage(
      v_item ->> 'owner',
      case when v_item ->> 'currency' is null then weir_private.whole_number(v_item, 'amount')
        else weir.to_minor_units(
          (v_item ->> 'amount')::numeric, v_item ->> 'currency', v_item ->> 'bucket') end,
      weir_private.instant_in(v_item, 'occurred_at'), v_item ->> 'description',
      v_item ->> 'bucket', nullif(v_item -> 'metadata', 'null'), v_item ->> 'idempotency_key',
      weir_private.spender_in(v_item -> 'spender')));
    if v_item ->> 'currency' is not null then
      v_results[v_place] :=
        weir.in_currency(v_results[v_place], v_item ->> 'currency', v_item ->> 'bucket');
    end if;
  end loop;
  return query select * from unnest(v_results);
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('usage', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

comment on function weir.record_usage_batch is
'Books up to 10,000 usages, all or none, and returns the answer of each as JSON, in order. A usage
is an object with the arguments of weir.record_usage. With `currency`, amounts are decimals.';
