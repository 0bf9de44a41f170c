-- Settling a hold. A release is a capture of nothing.
create function weir_private.settle_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_account weir_private.account;
  v_covered bigint;
  v_result weir.credit_result;
begin
  perform weir_private.check_write(description, metadata, null, allow_overdraft, caller);

  v_hold := weir_private.lock_hold(owner, hold_id);
  amount := weir_private.valid_number('amount', coalesce(amount, v_hold.amount), 0);
  if v_hold.captured = amount then
    return jsonb_populate_record(v_result, v_hold.settlement || '{"replayed": true}');
  elsif v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  end if;

  -- What the hold covers passed the guard when it was placed. A lapsed hold covers nothing.
  v_account := weir_private.open_account(owner, v_hold.bucket);
  v_covered := case when v_account.at < v_hold.expires_at then v_hold.amount else 0 end;
  v_account.available := v_account.available + v_covered;
  if amount > v_covered and not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    return weir_private.refuse_change(v_account, -amount, raising);
  end if;

  delete from weir_private.credit_pins p
  where p.owner = v_hold.owner and p.hold_id = v_hold.hold_id;
  if amount = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  else
    v_result := weir_private.append_entry(
      v_account, 'capture', -amount, coalesce(description, v_hold.description),
      coalesce(metadata, v_hold.metadata), refers_to => hold_id);
  end if;
  if v_account.has_grants then
    perform weir_private.spend_grants(v_account, v_result.balance);
    v_result.balance := weir_private.balance_after_expiries(v_account);
  end if;

  update weir_private.credit_holds h
  set captured = settle_hold.amount, settlement = to_jsonb(v_result)
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  return v_result;
end
$$;

create function weir.capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising => true);

comment on function weir.capture_hold is
'Deducts `amount`, by default all that was held, and frees the rest. Any excess over the hold meets
the guard, and so does everything once the hold has lapsed; a refusal raises WR001 and leaves the
hold as it was. The same settlement again is a replay.';

create function weir.try_capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising => false);

comment on function weir.try_capture_hold is
'Like weir.capture_hold, but returns a refusal as a row with `ok` false.';

create function weir.release_hold(owner text, hold_id bigint) returns weir.credit_result
language sql
return weir.capture_hold(owner, hold_id, 0);

comment on function weir.release_hold is 'Frees all of a hold.';
