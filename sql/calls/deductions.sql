-- A run of deductions on one bucket. Nearly always all of them pass and one grant pays, and then
-- each table takes one statement for the whole run.

-- The calls as changes. Raises if an argument is bad, without saying whose.
create function weir_private.parse_deductions(calls jsonb[]) returns weir_private.batch_change[]
language plpgsql as $$
declare
  v_item jsonb := calls[1];
  v_change weir_private.batch_change;
  v_changes weir_private.batch_change[] := array[]::weir_private.batch_change[];
begin
  v_change.owner := weir_private.valid_key('owner', v_item ->> 'owner');
  v_change.bucket := weir_private.bucket_or_default(v_item ->> 'bucket');
  v_change.allow_overdraft := (v_item ->> 'allow_overdraft')::boolean;
  foreach v_item in array calls loop
    v_change.amount := weir_private.whole_number(v_item, 'amount');
    v_change.amount := -weir_private.valid_amount('deduct', v_change.amount);
    v_change.description := v_item ->> 'description';
    v_change.metadata := nullif(v_item -> 'metadata', 'null');
    v_change.idempotency_key := v_item ->> 'idempotency_key';
    v_change.spender :=
      case when v_item ? 'spender' then weir_private.spender_in(v_item -> 'spender') end;
    if weir_private.valid_notes(v_change.description, v_change.metadata, v_change.idempotency_key)
    then
      v_changes := array_append(v_changes, v_change);
    end if;
  end loop;
  return v_changes;
end
$$;

-- The account with the whole run drawn from its first free grant, if it has one. Null if any
-- deduction needs a look of its own: it may be refused, repeats a key, meets a budget, a watch
-- or overage, or is not paid as the others are.
create function weir_private.account_for_run(
  account weir_private.account, changes weir_private.batch_change[]
) returns weir_private.account language plpgsql as $$
declare
  v_total bigint;
  v_keys_are_new boolean;
begin
  if account.rules ?| '{budgets,watches,allowance_watches,overage}' then
    return null;
  end if;
  select sum(c.amount), count(c.idempotency_key) = count(distinct c.idempotency_key) and count((
    select 1 from weir_private.credit_requests r
    where r.owner = account.owner and r.idempotency_key = c.idempotency_key)) = 0
  into v_total, v_keys_are_new from unnest(changes) c;
  if not v_keys_are_new
     or not weir_private.passes_guard(account, v_total, changes[1].allow_overdraft) then
    return null;
  elsif account.has_grants then
    select g.grant_id, case when g.priority <= 50 then g.free else 0 end, -v_total
    into account.grant_id, account.grant_free, account.drawn
    from weir_private.live_grants(account.owner, account.bucket, account.at) g
    where g.free > 0 order by g.priority, g.expires_at, g.grant_id limit 1;
    if coalesce(account.grant_free < account.drawn, account.available < account.balance) then
      return null;
    end if;
  end if;
  return account;
end
$$;

-- Writes what post_entry and remember would write for each deduction, and returns the answers. The
-- account is from account_for_run, with an id for each change. tests/calls/test_ledger_writers.py
-- checks that both ways write the same rows.
create function weir_private.post_run(
  account weir_private.account, changes weir_private.batch_change[]
) returns json[] language plpgsql as $$
declare
  v_uncovered bigint := least(account.uncovered, weir_private.subtotal_spacing() - 1);
  v_before bigint := account.next_id - 1;  -- plus a change's place gives its id
  v_balances bigint[];
  v_answers json[];
begin
  select array_agg(account.balance + c.so_far order by c.place),
         array_agg(to_json(weir_private.new_credit_result(
           ok => true, entry_id => v_before + c.place, requested => c.amount,
           available => account.available + (c.so_far - c.amount),
           minimum_balance => account.minimum_balance, balance => account.balance + c.so_far
         )) order by c.place)
  into v_balances, v_answers
  from (select c.amount, c.ordinality as place,
               (sum(c.amount) over (order by c.ordinality rows unbounded preceding))::bigint
                 as so_far
        from unnest(changes) with ordinality c) c;

  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata, spender)
  select v_before + c.ordinality, c.amount, account.at, account.owner, account.bucket, 'deduct',
         c.description, c.metadata, c.spender
  from unnest(changes) with ordinality c;

  insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
  select v_before + place, account.at, v_balances[place], account.owner, account.bucket
  from generate_series(weir_private.subtotal_spacing() - v_uncovered, cardinality(changes),
                       weir_private.subtotal_spacing()) place;

  if account.grant_id is not null then
    insert into weir_private.credit_draws (owner, entry_id, grant_id, covers_debt, amount, place)
    select account.owner, v_before + c.ordinality, account.grant_id, false, c.amount, 1
    from unnest(changes) with ordinality c;
  end if;

  insert into weir_private.credit_requests (owner, idempotency_key, request, result)
  select account.owner, c.idempotency_key,
         weir_private.credit_request('deduct', account.bucket, -c.amount, null, c.spender),
         c.unnest::jsonb
  from unnest(changes, v_answers) c
  where c.idempotency_key is not null;
  account := weir_private.save_account(account);
  return v_answers;
end
$$;

-- Makes checked calls of try_deduct_credits that agree in their owner, bucket and overdraft, and
-- returns their answers. If one is bad it writes nothing and returns null, so that the caller can
-- find which by making them one by one.
create function weir_private.run_deductions(owner text, calls jsonb[]) returns json[]
language plpgsql as $$
declare
  v_changes weir_private.batch_change[];
  v_account weir_private.account;
begin
  v_changes := weir_private.parse_deductions(calls);
  v_account := weir_private.account_for_run(
    weir_private.open_account(owner, v_changes[1].bucket), v_changes);
  if v_account.owner is not null then
    perform weir_private.lock_owner(owner, ids => cardinality(calls) - 1);
    return weir_private.post_run(v_account, v_changes);
  end if;
  perform weir_private.lock_owner(owner, ids => -1);  -- gives back the unused id
  return array(select to_json(r) from unnest(weir_private.apply_changes(v_changes, 'deduct')) r);
exception when data_exception or sqlstate 'WR101' then
  return null;
end
$$;
