-- Work that runs under a hold: claim it, renew it while the work goes on, and finish it. Callers
-- who share an idempotency key get the same hold, which pays only once, so only one may claim it.

create type weir.hold_claim as (
  expires_at timestamptz,
  seconds_left double precision
);

comment on type weir.hold_claim is 'When a claimed hold will lapse, and how long that is from now.';

create function weir.claim_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
  v_hold weir_private.credit_holds := weir_private.lock_hold(owner collate "C", hold_id);
  v_now timestamptz := weir_private.now();
  v_claim weir.hold_claim;
begin
  v_claim.expires_at := weir_private.prolong_hold(v_hold, coalesce(ttl, '15 minutes'), v_now);
  v_claim.seconds_left := date_part('epoch', v_claim.expires_at - v_now);

  if v_hold.holder is null then
    update weir_private.credit_holds h set holder = v_holder
    where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  elsif v_hold.holder <> v_holder then
    perform weir_private.bad_argument(
      'hold_in_use', format('hold %s is already in use by other work', hold_id),
      jsonb_build_object('hold_id', hold_id));
  end if;
  return next v_claim;
end
$$;

comment on function weir.claim_hold is
'Call it before work that a hold will pay for. It gives the hold to `holder`, any text that is
unique to this run of the work, and keeps it for at least `ttl` from now. Raises hold_settled,
hold_lapsed, or hold_in_use if it has another holder.';

-- Whether this holder's claim is committed. The transaction that made it has the owner's lock
-- until then, so another connection looks here before it waits.
create function weir_private.is_claimed(owner text, hold_id bigint, holder text) returns boolean
language plpgsql stable as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_hold_id bigint := weir_private.valid_number('hold_id', hold_id, 1);
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
begin
  perform from weir_private.credit_holds h
  where h.owner = v_owner and h.hold_id = v_hold_id and h.holder = v_holder;
  return found;
end
$$;

create function weir.renew_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
:by_key set lock_timeout = '250ms' as $$
begin
  if weir_private.is_claimed(owner collate "C", hold_id, holder) then
    return query select * from weir.claim_hold(owner collate "C", hold_id, holder, ttl);
  end if;
end
$$;

comment on function weir.renew_hold is
'Repeats weir.claim_hold from another connection, while the work goes on. It returns no row unless
the holder''s claim is committed, and waits at most 250 ms for the owner''s lock, which the work
itself may have.';

-- Raises hold_not_claimed unless this holder has claimed the hold.
create function weir_private.require_holder(hold weir_private.credit_holds, holder text)
returns void language plpgsql as $$
begin
  if hold.holder is distinct from weir_private.valid_key('holder', holder) then
    perform weir_private.bad_argument(
      'hold_not_claimed',
      format('hold %s was not claimed by %s', hold.hold_id, weir_private.quoted(holder)),
      jsonb_build_object('hold_id', hold.hold_id));
  end if;
end
$$;

create function weir.report_hold(
  owner text, hold_id bigint, holder text, used bigint, final boolean default false
) returns setof weir.finished_hold
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_hold weir_private.credit_holds;
  v_bill weir.finished_hold;
begin
  if final is not true and not weir_private.is_claimed(owner collate "C", hold_id, holder) then
    return;
  end if;
  v_hold := weir_private.find_hold(owner collate "C", hold_id);
  perform weir_private.require_holder(v_hold, holder);
  v_bill := weir_private.submit_report(weir_private.new_report(
    v_hold.owner, hold_id, v_hold.bucket, weir_private.valid_number('used', used, 0), final is true,
    due_at => v_hold.expires_at));
  if v_bill.ok is not null then
    return next v_bill;
  end if;
end
$$;

comment on function weir.report_hold is
'weir.report_usage for a claimed hold: stores all that its work has used so far, without waiting for
the owner. Until the claim is committed it stores nothing. It returns a row only if the report is
`final`, and could be charged at once.';

-- Bills a claimed hold, or replays that. `caller` is as in change_balance.
create function weir_private.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean, caller name
) returns weir.finished_hold
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_hold weir_private.credit_holds;
  v_used bigint := weir_private.valid_number('used', used, 0);
  v_result weir.finished_hold;
begin
  perform weir_private.check_write(null, null, null, allow_overdraft, null, caller);
  v_hold := weir_private.lock_hold(owner, hold_id);
  perform weir_private.require_holder(v_hold, holder);
  if v_hold.captured is null or v_hold.is_provisional then
    return weir_private.bill_usage(
      weir_private.new_report(v_hold.owner, hold_id, v_hold.bucket, v_used, true), allow_overdraft);
  end if;

  v_result := weir_private.replay_bill(v_hold);
  if v_result.unpaid - v_result.requested <> v_used then
    perform weir_private.reject_settled(v_hold);
  end if;
  return v_result;
end
$$;

-- weir.finish_hold, with the role that called it.
create function weir_caller.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean
) returns weir.finished_hold language sql
return weir_private.finish_hold(
  owner collate "C", hold_id, holder, used, allow_overdraft, current_user);

create function weir.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean default null
) returns setof weir.finished_hold language plpgsql rows 1 as $$
begin
  return next weir_caller.finish_hold(owner, hold_id, holder, used, allow_overdraft);
end
$$;

comment on function weir.finish_hold is
'Settles a claimed hold for work that is already done. Where weir.capture_hold would be refused, it
takes what can be taken and keeps the rest as `unpaid`, since an error would undo the charge. The
same call again is a replay.';
