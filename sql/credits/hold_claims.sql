-- Work that runs under a hold: claim it, renew it while the work goes on, and finish it. Callers
-- who share an idempotency key get the same hold, which pays only once, so only one may claim it.

create type weir.hold_claim as (
  expires_at timestamptz,
  seconds_left double precision
);

comment on type weir.hold_claim is 'When a claimed hold will lapse, and how long that is from now.';

create type weir.finished_hold as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  unpaid bigint,
  denials jsonb,
  retry_at timestamptz
);

comment on type weir.finished_hold is
'The columns of weir.credit_result for what was captured, and how much more was used than could be
taken. `ok` is false if anything is unpaid, and `denials` says why.';

create function weir.claim_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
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

create function weir.renew_hold(
  owner text, hold_id bigint, holder text, ttl interval default '15 minutes'
) returns setof weir.hold_claim
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off set lock_timeout = '250ms' as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_hold_id bigint := weir_private.valid_number('hold_id', hold_id, 1);
  v_holder text collate "C" := weir_private.valid_key('holder', holder);
begin
  -- The transaction that made an uncommitted claim has the owner's lock, so look before waiting.
  perform from weir_private.credit_holds h
  where h.owner = v_owner and h.hold_id = v_hold_id and h.holder = v_holder;
  if found then
    return query select * from weir.claim_hold(v_owner, v_hold_id, v_holder, ttl);
  end if;
end
$$;

comment on function weir.renew_hold is
'Repeats weir.claim_hold from another connection, while the work goes on. It returns no row unless
the holder''s claim is committed, and waits at most 250 ms for the owner''s lock, which the work
itself may have.';

-- Captures what can be paid of a claimed hold, or replays that. `caller` is as in change_credits.
create function weir_private.finish_hold(
  owner text, hold_id bigint, holder text, used bigint, allow_overdraft boolean, caller name
) returns weir.finished_hold
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_used bigint := weir_private.valid_number('used', used, 0);
  v_result weir.finished_hold;
begin
  perform weir_private.check_write(null, null, null, allow_overdraft, null, caller);
  v_hold := weir_private.lock_hold(owner, hold_id);
  if v_hold.holder is distinct from weir_private.valid_key('holder', holder) then
    perform weir_private.bad_argument(
      'hold_not_claimed',
      format('hold %s was not claimed by %s', hold_id, weir_private.quoted(holder)),
      jsonb_build_object('hold_id', hold_id));
  end if;

  if v_hold.captured is null then
    v_result := jsonb_populate_record(
      v_result, to_jsonb(weir_private.capture_payable(v_hold, v_used, allow_overdraft)));
    v_result.unpaid := v_used + v_result.requested;
  else
    v_result := weir_private.as_replay(v_result, v_hold.settlement);
    if v_hold.captured + v_result.unpaid <> used then
      perform weir_private.reject_settled(v_hold);
    end if;
  end if;
  v_result.ok := v_result.unpaid = 0;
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
takes what can be taken and returns the rest as `unpaid`, since an error would undo the charge. The
same call again is a replay.';
