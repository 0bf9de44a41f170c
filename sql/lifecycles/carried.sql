-- A transaction that updates one row again and again finds it more slowly each time. So a batch
-- carries the accounts and windows that its subjects share from move to move, and stores each once,
-- when it ends. Until then those rows are out of date, so it carries nothing if code of the user's
-- could run in the meantime; see open_batch.

-- The first step of an item is as the batch found it, and the last as it is now. Steps are inserted
-- and never updated. The batch deletes them, so none is ever committed.
create table weir_private.batch_items (
  in_transaction xid8 not null,
  key text collate "C" not null,  -- an owner, or a rate key
  per interval not null,          -- zero for an owner
  step bigint generated always as identity,
  item jsonb not null,
  constraint batch_items_pkey primary key (in_transaction, key, per, step)
);

-- Makes this the present value of an account or a window.
create function weir_private.carry(key text, per interval, item jsonb) returns void
language plpgsql as $$
begin
  insert into weir_private.batch_items (in_transaction, key, per, item)
  values (pg_current_xact_id(), key, per, item);
end
$$;

-- The present value of an account or a window; null if no batch carries it.
create function weir_private.carried_item(key text, per interval) returns jsonb
language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id_if_assigned();
begin
  return (
    select c.item from weir_private.batch_items c
    where c.in_transaction = v_transaction and c.key = carried_item.key and c.per = carried_item.per
    order by c.step desc limit 1);
end
$$;

-- False if this transaction has run no batch, which spares a single call the lookups.
create function weir_private.may_be_in_batch() returns boolean
language sql stable
return coalesce(current_setting('pgweir.batch_subject', true) <> '', false);

create function weir_private.carry_account(account weir_private.account) returns void
language sql
return weir_private.carry((account).owner, interval '0', to_jsonb(account));

-- Like open_account, for a charge of `amount`, where a batch may carry the account.
create function weir_private.batch_account(owner text, bucket text, amount bigint)
returns weir_private.account language plpgsql as $$
declare
  v_account weir_private.account := jsonb_populate_record(
    null::weir_private.account, weir_private.carried_item(owner, interval '0'));
begin
  if v_account.bucket is distinct from bucket collate "C" then
    return weir_private.open_account(owner, bucket);
  elsif v_account.drawn is not null and not weir_private.passes_guard(v_account, -amount, null) then
    v_account := weir_private.save_account(v_account);  -- the denial reads the grants
    perform weir_private.carry_account(v_account);
  end if;
  return v_account;
end
$$;

-- Like spend_all, or unless it `spends` like peek_rate_limits, where a batch may carry some of the
-- windows.
create function weir_private.judge_batch_hits(rates weir_private.rate_limit[], spends boolean)
returns weir.rate_result language plpgsql as $$
declare
  v_rate weir_private.rate_limit;
  v_stored weir_private.rate_limit[] := array[]::weir_private.rate_limit[];
  v_window weir_private.rate_buckets;
  v_blank weir_private.rate_buckets;
  v_spent weir_private.rate_buckets[] := array[]::weir_private.rate_buckets[];
  v_results weir.rate_result[];
  v_verdict weir.rate_result;
  v_now timestamptz;
begin
  foreach v_rate in array weir_private.merged_rate_limits(rates) loop
    v_window := jsonb_populate_record(v_blank, weir_private.carried_item(v_rate.key, v_rate.per));
    if v_window.key is null then
      v_stored := v_stored || v_rate;
    else
      v_now := weir_private.now_for(v_rate.key);
      v_verdict := weir_private.judge_hits(v_window, v_rate.max_hits, v_rate.cost, v_now);
      v_results := v_results || v_verdict;
      v_spent := v_spent || weir_private.with_hits(v_window, v_rate.cost, v_now);
      spends := spends and v_verdict.ok;
    end if;
  end loop;
  if cardinality(v_stored) > 0 then
    v_results := v_results || case when spends then weir_private.spend_all(v_stored)
                                   else weir_private.peek_rate_limits(v_stored) end;
  end if;

  v_verdict := weir_private.combined(v_results);
  if spends and v_verdict.ok then
    foreach v_window in array v_spent loop
      perform weir_private.carry(v_window.key, v_window.per, to_jsonb(v_window));
    end loop;
  end if;
  return v_verdict;
end
$$;

-- open_batch cannot find all of the user's code: a domain's CHECK can call a function, for one. If
-- such code has written what the batch carried, one of them has decided on old figures.
create function weir_private.reject_disturbed_batch(key text) returns void
language sql as $$
  select weir_private.bad_argument('batch_disturbed', format(
    '%s was used in mid-batch by code other than a hook or a trigger; move that call into one',
    weir_private.quoted(key)))
$$;

-- Stores an account that was carried, and takes the ids that its entries have used.
create function weir_private.store_account(opened jsonb, latest jsonb) returns void
language plpgsql as $$
declare
  v_account weir_private.account := jsonb_populate_record(null::weir_private.account, latest);
  v_first_id bigint := (opened -> 'next_id')::bigint;
begin
  if weir_private.lock_owner(v_account.owner, v_account.next_id - v_first_id) <> v_first_id then
    perform weir_private.reject_disturbed_batch(v_account.owner);
  end if;
  v_account := weir_private.save_account(v_account);
end
$$;

-- Stores a window that was carried.
create function weir_private.store_window(opened jsonb, latest jsonb) returns void
language plpgsql as $$
declare
  v_rate weir_private.rate_limit := jsonb_populate_record(null::weir_private.rate_limit, opened);
  v_window weir_private.rate_buckets := weir_private.lock_bucket(v_rate);
begin
  if v_window is distinct from jsonb_populate_record(v_window, opened) then
    perform weir_private.reject_disturbed_batch(v_rate.key);
  end if;
  perform weir_private.save_window(jsonb_populate_record(v_window, latest));
end
$$;

-- Stores all that this transaction carries, and carries it no further.
create function weir_private.store_carried() returns void
language plpgsql as $$
declare
  v_transaction xid8 := pg_current_xact_id_if_assigned();
  v_item record;
begin
  for v_item in
    select c.per, c.item as opened, weir_private.carried_item(c.key, c.per) as latest
    from (select distinct on (key, per) * from weir_private.batch_items
          where in_transaction = v_transaction order by key, per, step) c
  loop
    if v_item.per = interval '0' then
      perform weir_private.store_account(v_item.opened, v_item.latest);
    else
      perform weir_private.store_window(v_item.opened, v_item.latest);
    end if;
  end loop;
  delete from weir_private.batch_items c where c.in_transaction = v_transaction;
end
$$;
