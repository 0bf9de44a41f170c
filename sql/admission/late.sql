-- Settling finished work without its ticket: it never had one, or its client lost the server.

-- Bills all that some work has used, less what its hold was billed for already. Work with no hold,
-- or with one that was settled by its id, gets an empty one under the idempotency key.
create function weir_private.bill_late(
  owner text, bucket text, spender text[], used bigint, hold_id bigint, idempotency_key text,
  occurred_at timestamptz, description text, metadata jsonb
) returns weir.finished_hold language plpgsql as $$
declare
  v_now timestamptz := (weir_private.open_account(owner, bucket)).at;  -- bills the reports due
  v_hold weir_private.credit_holds;
begin
  perform weir_private.valid_key('idempotency_key', idempotency_key),
          weir_private.valid_notes(description, metadata, null);
  occurred_at := weir_private.valid_occurrence(occurred_at, v_now);
  select * into v_hold from weir_private.credit_holds h
  where h.owner = bill_late.owner and h.hold_id = bill_late.hold_id and h.bucket = bill_late.bucket;
  if not found or v_hold.captured is not null and v_hold.used is null then
    used := greatest(used - coalesce(v_hold.captured, 0), 0);
    hold_id := (weir_private.hold_nothing(owner, bucket, spender, idempotency_key)).hold_id;
    v_hold := weir_private.find_hold(owner, hold_id);
  end if;
  if v_hold.used >= used and v_hold.is_provisional is not true then
    return weir_private.replay_bill(v_hold);
  end if;
  return weir_private.bill_usage(weir_private.new_report(
    owner, hold_id, bucket, used, true, occurred_at, null, description, metadata));
end
$$;

-- The same in the caller's units, for the `credits` of a request.
create function weir_private.settle_late(
  request jsonb, credits numeric, hold_id bigint, idempotency_key text, occurred_at timestamptz,
  description text, metadata jsonb
) returns weir.settled_admission language plpgsql as $$
declare
  v_need weir_private.credit_need := (weir_private.needs_in(request, locking => true)).credits;
  v_bill weir.finished_hold := weir_private.bill_late(
    weir_private.valid_key('owner', v_need.owner), v_need.bucket, v_need.spender,
    weir_private.usage_in_ledger_units(credits, v_need.unit), hold_id, idempotency_key collate "C",
    occurred_at, description, metadata);
  v_result weir.settled_admission :=
    weir_private.settlement_of(v_bill, v_need.owner, v_need.unit, pending => false);
begin
  v_result.replayed := v_bill.replayed;
  return v_result;
end
$$;

create function weir.settle_unadmitted(
  request jsonb, credits numeric, idempotency_key text, occurred_at timestamptz default null,
  description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.settle_late(
    request, credits, null, idempotency_key, occurred_at, description, metadata);
end
$$;

comment on function weir.settle_unadmitted is
'Bills work that was served without a ticket, as while the server was away. `request` is the one
that weir.admit would have had; only its `credits` say who pays. It takes what the guard and the
budgets allow, and keeps the rest as `unpaid`. A repeat of the key can raise the charge, and never
lowers it.';

create function weir.record_lost_usage(
  owner text, used numeric, idempotency_key text, hold_id bigint default null,
  bucket text default 'default', currency text default null, spender text[] default null,
  occurred_at timestamptz default null, description text default null, metadata jsonb default null
) returns setof weir.settled_admission
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.settle_late(
    jsonb_build_object('credits', jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'currency', currency, 'spender', spender)),
    used, hold_id, idempotency_key, occurred_at, description, metadata);
end
$$;

comment on function weir.record_lost_usage is
'Settles the work of a hold or a ticket whose client could not. `used` is all that it used, and only
what the hold has not been billed for is charged, so it is safe whether or not the client''s last
calls arrived. Without such a hold, it is weir.settle_unadmitted.';
