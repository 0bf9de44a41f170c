create type weir.batch_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  position integer,
  refused boolean
);

comment on type weir.batch_result is
'The columns of weir.credit_result, and the change''s position, from 1. `refused` marks the changes
that the guard turned down; in an atomic batch one of those makes `ok` false for all.';

-- What spend_grants does for one entry, for a bucket's share of a batch.
create function weir_private.spend_grants_in_batch(
  owner text, bucket text, at timestamptz, entry_ids bigint[], balances bigint[]
) returns void language plpgsql as $$
declare
  v_entry record;
  v_left numeric;
begin
  perform weir_private.draw_on_grants(owner, bucket, entry_ids[1], at);
  for v_entry in select * from unnest(entry_ids, balances) e (entry_id, balance) loop
    if v_left is null or v_entry.balance < v_left then
      perform weir_private.cover_debt(owner, bucket, v_entry.entry_id, v_entry.balance, at);
      v_left := (select sum(g.remaining) from weir_private.live_grants(owner, bucket, at) g);
      exit when v_left is null;
    end if;
  end loop;
end
$$;

-- Writes the entries, keys, subtotals and draws of the changes that decide_changes accepted.
create function weir_private.write_changes(outcomes weir_private.batch_outcome[]) returns void
language plpgsql as $$
declare
  v_share record;
begin
  for v_share in
    with accepted as (
      select (o.change).*, o.at, o.result from unnest(outcomes) o
      where (o.result).ok and not (o.result).replayed
    ), entries as (
      insert into weir_private.credit_entries
        (owner, entry_id, bucket, amount, kind, description, metadata, created_at)
      select owner, (result).entry_id, bucket, amount, 'modify', description, metadata, at
      from accepted
    ), requests as (
      insert into weir_private.credit_requests (owner, idempotency_key, request, result)
      select owner, idempotency_key, weir_private.credit_request('modify', bucket, amount),
             to_jsonb(result)
      from accepted where idempotency_key is not null
    )
    select a.owner, a.bucket, a.at, array_agg((result).entry_id order by (result).entry_id) as ids,
           array_agg((result).balance order by (result).entry_id) as balances,
           exists (select from weir_private.credit_grants g
                   where g.owner = a.owner and g.bucket = a.bucket and g.live) as has_grants
    from accepted a group by a.owner, a.bucket, a.at
  loop
    perform weir_private.append_subtotals(v_share.owner, v_share.bucket);
    if v_share.has_grants then
      perform weir_private.spend_grants_in_batch(
        v_share.owner, v_share.bucket, v_share.at, v_share.ids, v_share.balances);
    end if;
  end loop;
end
$$;

-- Decides a batch, writes it, and returns a row for each change. If it is `atomic`, one refusal
-- leaves all unwritten, and raises WR001 if `raising`.
create function weir_private.modify_batch(changes jsonb, atomic boolean, raising boolean)
returns setof weir.batch_result
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_outcomes weir_private.batch_outcome[] :=
    weir_private.decide_changes(weir_private.parse_changes(changes));
  v_refusal jsonb;
begin
  if atomic then
    select jsonb_build_object('position', o.place) || weir_private.shortfall(
             (o.change).owner, (o.change).bucket, r.requested, r.available, r.minimum_balance)
    into v_refusal
    from unnest(v_outcomes) o, lateral (select (o.result).*) r
    where not r.ok limit 1;
  end if;

  if v_refusal is null then
    perform weir_private.write_changes(v_outcomes);
    return query
    select r.ok, r.entry_id, r.requested, r.available, r.minimum_balance, r.balance, r.replayed,
           o.place as position, not r.ok as refused
    from unnest(v_outcomes) o, lateral (select (o.result).*) r;
  elsif raising then
    perform weir_private.fail_at(
      'change', (v_refusal -> 'position')::integer, 'WR001', v_refusal ->> 'message',
      (v_refusal - 'message')::text);
  else
    return query
    select false as ok, null::bigint as entry_id, r.requested, r.available, r.minimum_balance,
           case when not r.ok then r.balance end as balance, false as replayed,
           o.place as position, not r.ok as refused
    from unnest(v_outcomes) o, lateral (select (o.result).*) r;
  end if;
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
ahead; with `atomic`, it raises WR001 and none does.';

create function weir.try_modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => false)
$$;

comment on function weir.try_modify_credits_batch is
'Like weir.modify_credits_batch, but a refused atomic batch returns its rows, all with `ok` false.';
