-- Many calls in one statement, each answered as it would have been alone.

-- The keys that a call of this function may have; null if it cannot be part of a batch.
create function weir_private.keys_of_call(name text) returns text[]
language sql immutable
return case
  when name = 'add_credits'
    then '{call,owner,amount,description,bucket,metadata,idempotency_key,expires_at}'::text[]
      || '{priority,starts_at,category}'::text[]
  when name in ('try_deduct_credits', 'try_modify_credits')
    then '{call,owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft,spender}'
  when name = 'try_set_credits'
    then '{call,owner,balance,description,bucket,metadata,idempotency_key,allow_overdraft}'
  when name = 'try_hold_credits'
    then '{call,owner,amount,ttl,bucket,description,metadata,idempotency_key}'::text[]
      || '{allow_overdraft,spender}'::text[]
  when name = 'try_capture_hold'
    then '{call,owner,hold_id,amount,allow_overdraft,description,metadata}'
  when name = 'release_hold' then '{call,owner,hold_id}'
  when name = 'try_transfer_credits'
    then '{call,from_owner,to_owner,amount,description,bucket,metadata,idempotency_key}'::text[]
      || '{allow_overdraft,spender}'::text[]
  when name in ('claim_hold', 'renew_hold') then '{call,owner,hold_id,holder,ttl}'
  when name = 'finish_hold' then '{call,owner,hold_id,holder,used,allow_overdraft}'
  when name = 'report_hold' then '{call,owner,hold_id,holder,used,final}'
  when name = 'try_admit' then '{call,request,ttl,idempotency_key,holder,description,metadata}'
  when name = 'settle_admission' then '{call,ticket,credits,costs,description,metadata}'
  when name = 'report_usage' then '{call,ticket,credits,costs,description,metadata,final}'
  when name = 'settle_unadmitted'
    then '{call,request,credits,idempotency_key,occurred_at,description,metadata}'
  when name = 'abandon_admission' then '{call,request,holder,idempotency_key}'
  when name = 'renew_admission' then '{call,ticket,ttl}'
  when name = 'renew_lease' then '{call,key,token,ttl}'
  when name = 'release_lease' then '{call,key,token}'
  when name = 'try_spend_rate_limits' then '{call,limits}'
end;

-- Raises unless the call can be part of a batch, has known keys only, and is one that `caller`
-- could make alone. The calls run with the installer's rights, so nothing later checks the level.
create function weir_private.check_call(item jsonb, caller name) returns void
language plpgsql as $$
declare
  v_name text := item ->> 'call';
  v_keys text[] := weir_private.keys_of_call(v_name);
begin
  if v_keys is null and jsonb_typeof(item) = 'object' then
    perform weir_private.bad_argument(
      'unknown_call', format('`call` must name a function that can be batched, not %s',
                             coalesce(weir_private.quoted(v_name), 'null')));
  end if;
  item := weir_private.valid_item(
    item, v_keys || case when v_keys && '{owner,to_owner}' then '{currency,bucket}'::text[] end);
  if not has_function_privilege(caller, ('weir.' || v_name)::regproc, 'execute') then
    perform weir_private.require_manage(caller, 'call ' || v_name);
  elsif (item ->> 'allow_overdraft')::boolean then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
end
$$;

-- Makes one call that check_call has passed, and returns its answer.
create function weir_private.run_call(item jsonb, caller name) returns json
language plpgsql as $$
declare
  v_owner text := item ->> 'owner';
  v_amount bigint := weir_private.whole_number(item, 'amount');
  v_hold_id bigint := weir_private.whole_number(item, 'hold_id');
  v_description text := item ->> 'description';
  v_bucket text := item ->> 'bucket';
  v_metadata jsonb := nullif(item -> 'metadata', 'null');
  v_key text := item ->> 'idempotency_key';
  v_overdraft boolean := (item ->> 'allow_overdraft')::boolean;
  v_spender text[] :=
    case when item ? 'spender' then weir_private.spender_in(item -> 'spender') end;
  v_ttl interval := case when item ? 'ttl' then weir.parse_duration(item ->> 'ttl') end;
begin
  case item ->> 'call'
  when 'try_deduct_credits' then
    return to_json(weir.try_deduct_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key, v_overdraft, v_spender));
  when 'try_hold_credits' then
    return to_json(weir.try_hold_credits(
      v_owner, v_amount, v_ttl, v_bucket, v_description, v_metadata, v_key, v_overdraft,
      v_spender));
  when 'try_capture_hold' then
    return to_json(weir.try_capture_hold(
      v_owner, v_hold_id, v_amount, v_overdraft, v_description, v_metadata));
  when 'claim_hold' then
    return to_json(weir.claim_hold(v_owner, v_hold_id, item ->> 'holder', v_ttl));
  when 'finish_hold' then
    return to_json(weir.finish_hold(
      v_owner, v_hold_id, item ->> 'holder', weir_private.whole_number(item, 'used'), v_overdraft));
  when 'release_hold' then
    return to_json(weir.release_hold(v_owner, v_hold_id));
  when 'try_admit' then
    return to_json(weir_private.admit(
      nullif(item -> 'request', 'null'), v_ttl, v_key, item ->> 'holder', v_description,
      v_metadata));
  when 'settle_admission' then
    return to_json(weir_private.settle_admission(
      item ->> 'ticket', (item ->> 'credits')::numeric, nullif(item -> 'costs', 'null'),
      v_description, v_metadata));
  when 'report_usage' then
    return to_json(weir.report_usage(
      item ->> 'ticket', (item ->> 'credits')::numeric, nullif(item -> 'costs', 'null'),
      v_description, v_metadata, (item ->> 'final')::boolean));
  when 'report_hold' then
    return (select to_json(r) from weir.report_hold(
      v_owner, v_hold_id, item ->> 'holder', weir_private.whole_number(item, 'used'),
      (item ->> 'final')::boolean) r);
  when 'settle_unadmitted' then
    return to_json(weir.settle_unadmitted(
      nullif(item -> 'request', 'null'), (item ->> 'credits')::numeric, v_key,
      (item ->> 'occurred_at')::timestamptz, v_description, v_metadata));
  when 'abandon_admission' then
    return to_json(weir.abandon_admission(
      nullif(item -> 'request', 'null'), item ->> 'holder', v_key));
  when 'renew_admission' then
    return to_json(weir.extend_admission(item ->> 'ticket', v_ttl));
  when 'renew_hold' then
    return (select to_json(r) from weir.renew_hold(v_owner, v_hold_id, item ->> 'holder', v_ttl) r);
  when 'renew_lease' then
    return to_json(weir_private.renew_lease(
      (item ->> 'key') collate "C", weir_private.whole_number(item, 'token'), v_ttl, caller));
  when 'release_lease' then
    return to_json(weir_private.release_lease(
      (item ->> 'key') collate "C", weir_private.whole_number(item, 'token'), caller));
  when 'try_spend_rate_limits' then
    return to_json(weir.try_spend_rate_limits(nullif(item -> 'limits', 'null')));
  when 'try_transfer_credits' then
    return to_json(weir.try_transfer_credits(
      item ->> 'from_owner', item ->> 'to_owner', v_amount, v_description, v_bucket, v_metadata,
      v_key, v_overdraft, v_spender));
  when 'add_credits' then
    return to_json(weir.add_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key,
      (item ->> 'expires_at')::timestamptz, weir_private.whole_number(item, 'priority')::integer,
      (item ->> 'starts_at')::timestamptz, item ->> 'category'));
  when 'try_modify_credits' then
    return to_json(weir.try_modify_credits(
      v_owner, v_amount, v_description, v_bucket, v_metadata, v_key, v_overdraft, v_spender));
  when 'try_set_credits' then
    return to_json(weir.try_set_credits(
      v_owner, weir_private.whole_number(item, 'balance'), v_description, v_bucket, v_metadata,
      v_key, v_overdraft));
  end case;
end
$$;

-- The same for a call with a `currency`, whose amounts and answer are in whole units of that.
create function weir_private.run_money_call(item jsonb, caller name) returns json
language plpgsql as $$
declare
  v_currency text := item ->> 'currency';
  v_bucket text collate "C" := weir_private.bucket_or_default(item ->> 'bucket');
  v_name text;
begin
  if item ->> 'hold_id' is not null then
    perform weir.id_in_bucket(
      item ->> 'owner', weir_private.whole_number(item, 'hold_id'), v_bucket);
  end if;
  foreach v_name in array '{amount,balance}'::text[] loop
    continue when item ->> v_name is null;
    item := item || jsonb_build_object(
      v_name, weir.to_minor_units((item ->> v_name)::numeric, v_currency, v_bucket));
  end loop;
  if item ->> 'used' is not null then
    item := item || jsonb_build_object('used', weir_private.usage_in_ledger_units(
      (item ->> 'used')::numeric, weir_private.minor_unit(v_bucket, v_currency)));
  end if;
  return weir.in_currency(weir_private.run_call(item, caller)::jsonb, v_currency, v_bucket);
end
$$;

-- The position at which each run starts. Neighbouring deductions are one run if they differ only in
-- arguments that bear on neither locks nor levels. Any other call is a run by itself.
create function weir_private.run_starts(calls jsonb[]) returns integer[]
language plpgsql immutable as $$
declare
  v_terms jsonb;
  v_last_terms jsonb;
  v_starts integer[] := array[]::integer[];
begin
  for place in 1 .. cardinality(calls) loop
    v_terms := case when calls[place] ->> 'call' = 'try_deduct_credits'
        and not calls[place] ? 'currency'
      then calls[place] - '{amount,description,metadata,idempotency_key,spender}'::text[] end;
    if (v_terms = v_last_terms) is not true then
      v_starts := array_append(v_starts, place);
      v_last_terms := v_terms;
    end if;
  end loop;
  return v_starts;
end
$$;

-- Checks the calls, takes their locks, makes them in order, and returns their answers.
create function weir_private.run_calls(
  calls jsonb, skip_locked boolean, wait_for jsonb, caller name
) returns json[]
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_calls jsonb[] := array(select jsonb_array_elements(weir_private.valid_batch('calls', calls)));
  v_firsts integer[] := weir_private.run_starts(v_calls);
  v_heads jsonb[] := array[]::jsonb[];  -- the first call of each run, which stands for the others
  v_missing jsonb[];  -- for each run, a lock that it could not have
  v_run jsonb[];
  v_run_answers json[];
  v_answers json[] := array[]::json[];
  v_place integer;
  v_detail text;
begin
  foreach v_place in array v_firsts loop
    perform weir_private.check_call(v_calls[v_place], caller);
    v_heads := array_append(v_heads, v_calls[v_place]);
  end loop;
  v_place := null;
  if skip_locked then
    v_missing := weir_private.lock_what_is_free(v_heads, wait_for);
  elsif cardinality(v_heads) > 1 then
    perform weir_private.lock_for_calls(v_heads);
  end if;

  for run in 1 .. cardinality(v_firsts) loop
    v_run := v_calls[v_firsts[run]:coalesce(v_firsts[run + 1] - 1, cardinality(v_calls))];
    v_run_answers := case when cardinality(v_run) > 2 and v_missing[run] is null
      then weir_private.run_deductions((v_run[1] ->> 'owner') collate "C", v_run) end;
    for i in 1 .. cardinality(v_run) loop
      v_place := v_firsts[run] + i - 1;
      v_answers[v_place] := case
        when v_missing[run] is not null then json_build_object('locked', v_missing[run])
        when v_run[i] ->> 'currency' is not null then weir_private.run_money_call(v_run[i], caller)
        else coalesce(v_run_answers[i], weir_private.run_call(v_run[i], caller))
      end;
    end loop;
  end loop;
  return v_answers;
exception when data_exception or lock_not_available or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('call', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

-- weir.run_calls, with the role that called it.
create function weir_caller.run_calls(calls jsonb, skip_locked boolean, wait_for jsonb)
returns json[] language sql
return weir_private.run_calls(calls, skip_locked, wait_for, current_user);

create function weir.run_calls(
  calls jsonb, skip_locked boolean default false, wait_for jsonb default null
) returns setof json language plpgsql as $$
begin
  return query select pg_catalog.unnest(weir_caller.run_calls(calls, skip_locked, wait_for));
end
$$;

comment on function weir.run_calls is
'Makes up to 10,000 calls in order, and returns the answer of each as JSON. A call is an object with
its arguments by name, and as `call` one of add_credits, try_deduct_credits, try_modify_credits,
try_set_credits, try_transfer_credits, try_hold_credits, try_capture_hold, release_hold, claim_hold,
renew_hold, report_hold, finish_hold, try_admit, renew_admission, report_usage, settle_admission,
abandon_admission, settle_unadmitted, renew_lease, release_lease and try_spend_rate_limits. Each
needs the level that it needs alone. With `currency` and `bucket`, a credit call''s amounts are
decimals. An error undoes all. With `skip_locked`, a call whose ticket, owner, rate or lease another
transaction has locked is not made, and answers such as {"locked": ["owner", "org:1"]}.
Pass that array as `wait_for` to wait for that lock alone.';
