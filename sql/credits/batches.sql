create type weir.batch_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  position integer,
  refused boolean,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.batch_result is
'The columns of weir.credit_result, and the change''s position, from 1. `refused` marks the changes
that were turned down; in an atomic batch one of those makes `ok` false for all.';

-- Another bucket of the same owner, which continues with the account's ids and time. `earlier` is
-- that bucket's account, if the batch has had it already.
create function weir_private.switch_bucket(
  account weir_private.account, bucket text, earlier weir_private.account
) returns weir_private.account language plpgsql as $$
begin
  if earlier.owner is null then
    earlier := weir_private.view_account(account.owner, bucket, account.at);
    earlier.defers := true;
  end if;
  earlier.next_id := account.next_id;
  return earlier;
end
$$;

-- Locks the owners, applies the changes, and returns each one's result at its position. Goes owner
-- by owner, in lock order, and through each owner's changes in the order given. `operation` is
-- modify or deduct; the amounts are signed for both.
create function weir_private.apply_changes(changes weir_private.batch_change[], operation text)
returns weir.credit_result[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_others weir_private.account[];  -- the owner's other buckets, by their rank in the batch
  v_applied record;
  v_result weir.credit_result;
  v_results weir.credit_result[] := array_fill(v_result, array[cardinality(changes)]);
  v_detail text;
begin
  for v_step in
    select c.*, lag(c.account) over by_owner as last_account,
           count(*) over (partition by c.owner) as owner_changes,
           c.place = max(c.place) over (partition by c.account) as is_last
    from (select c.owner, c.ordinality::integer as place,
                 dense_rank() over (order by c.owner, c.bucket)::integer as account
          from unnest(changes) with ordinality c) c
    window by_owner as (partition by c.owner order by c.place)
    order by c.owner, c.place
  loop
    v_place := v_step.place;
    v_change := changes[v_place];
    if v_step.last_account is null then
      v_account := weir_private.open_account(v_change.owner, v_change.bucket, v_step.owner_changes);
      v_account.defers := true;
    elsif v_step.last_account <> v_step.account then
      v_others[v_step.last_account] := v_account;
      v_account := weir_private.switch_bucket(v_account, v_change.bucket, v_others[v_step.account]);
    end if;

    v_applied := weir_private.apply_change(
      v_account, operation,
      case operation when 'deduct' then -v_change.amount else v_change.amount end,
      v_change.description, v_change.metadata, v_change.idempotency_key, v_change.allow_overdraft,
      terms => null, spender => v_change.spender, raising => false);
    v_account := v_applied.account;
    v_result := v_applied.result;
    if v_result.replayed or not v_result.ok then
      v_account.next_id := v_account.next_id + 1;  -- each change uses up an id, as it does alone
    end if;
    v_results[v_place] := v_result;
    if v_step.is_last then
      v_account := weir_private.save_account(v_account);
    end if;
  end loop;
  return v_results;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

-- Applies a batch, and returns a row for each change. If it is `atomic`, one refusal undoes all,
-- and is raised if `raising`.
create function weir_private.modify_batch(changes jsonb, atomic boolean, raising boolean)
returns setof weir.batch_result
language plpgsql :by_key as $$
declare
  v_results weir.credit_result[];
  v_refused integer;
  v_detail text;
begin
  begin
    v_results := weir_private.apply_changes(weir_private.parse_changes(changes), 'modify');
    if atomic then
      select min(r.ordinality) into v_refused
      from unnest(v_results) with ordinality r where not r.ok;
    end if;
    if v_refused is not null then
      perform weir_private.raise_denials((v_results[v_refused]).denials);
    end if;
  exception when sqlstate 'WR001' or sqlstate 'WR006' then
    get stacked diagnostics v_detail = pg_exception_detail;
    if raising then
      perform weir_private.fail_at('change', v_refused, sqlstate, sqlerrm, v_detail);
    end if;
  end;

  return query
  select r.ok and stands as ok, case when stands then r.entry_id end as entry_id, r.requested,
         r.available, r.minimum_balance, case when stands or not r.ok then r.balance end as balance,
         r.replayed and stands as replayed, r.ordinality::integer as position, not r.ok as refused,
         r.denials, r.retry_at
  from unnest(v_results) with ordinality r, (select v_refused is null) batch (stands);
end
$$;

create function weir.modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => true)
$$;

comment on function weir.modify_credits_batch is
'Applies up to 10,000 changes as if in the order given, and returns a row for each. A change is an
object with the arguments of weir.modify_credits. A refused change has `ok` false, and the others go
ahead; with `atomic`, it is raised and none does.';

create function weir.try_modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => false)
$$;

comment on function weir.try_modify_credits_batch is
'Like weir.modify_credits_batch, but a refused atomic batch returns its rows, all with `ok` false.';
