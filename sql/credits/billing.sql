-- Billing work that is done, which is never refused. A hold remembers how much it was billed for,
-- so a later figure for the same work is charged, or given back, only as far as it differs.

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

create function weir_private.new_report(
  owner text, hold_id bigint, bucket text, used bigint, is_final boolean,
  occurred_at timestamptz default null, due_at timestamptz default null,
  description text default null, metadata jsonb default null
) returns weir_private.usage_reports language sql immutable
return row(owner, hold_id, bucket, used, is_final, occurred_at, due_at, description, metadata);

-- How much of `wanted` can be captured, given the denials of capturing it all: what the hold
-- covers, or more if the guard and the budgets allow, and never so much that a sum overflows.
create function weir_private.payable(
  wanted bigint, covered bigint, available bigint, denials jsonb
) returns bigint language plpgsql stable as $$
begin
  if denials is not null then
    select least(wanted, greatest(
      covered, min(coalesce(
        d.available + coalesce(d.overage_left, 0) - d.minimum_balance, d.max - d.used - d.held))))
    into wanted from jsonb_to_recordset(denials) d (
      available numeric, overage_left numeric, minimum_balance numeric, max numeric, used numeric,
      held numeric);
  end if;
  return least(wanted, available + 9223372036854775808)::bigint;
end
$$;

-- Refunds up to `amount` of what a hold has captured, the last capture first.
create function weir_private.give_back(hold weir_private.credit_holds, amount bigint) returns void
language plpgsql as $$
declare
  v_capture weir_private.credit_entries;
  v_part bigint;
begin
  for v_capture in
    select * from weir_private.credit_entries e
    where e.owner = hold.owner and e.refers_to = hold.hold_id and e.kind = 'capture'
    order by e.entry_id desc
  loop
    v_part := least(amount, -v_capture.amount - weir_private.reversed(v_capture, 'refund'))::bigint;
    continue when v_part = 0;
    perform weir.refund_credits(hold.owner, v_capture.entry_id, v_part);
    amount := amount - v_part;
  end loop;
end
$$;

-- What is still to be taken if the hold's work has used this much in all. It takes the hold's
-- unpaid usage out of the table, and gives back what was taken beyond that.
create function weir_private.reopen_bill(hold weir_private.credit_holds, used bigint)
returns bigint language plpgsql as $$
declare
  v_due bigint;
begin
  delete from weir_private.unpaid_usage u where u.owner = hold.owner and u.hold_id = hold.hold_id
  returning u.amount into v_due;
  v_due := coalesce(v_due, 0) - hold.used + used;
  if v_due < 0 then
    perform weir_private.give_back(hold, -v_due);
  end if;
  return greatest(v_due, 0);
end
$$;

-- Whether a report may still change what a hold is billed. A final figure can only rise.
create function weir_private.accepts_report(
  hold weir_private.credit_holds, used bigint, is_final boolean
) returns boolean language sql immutable
return (hold).captured is null or (hold).is_provisional or is_final and used >= (hold).used;

-- The answer that a settled hold gave.
create function weir_private.replay_bill(hold weir_private.credit_holds) returns weir.finished_hold
language sql stable
return weir_private.as_replay(
  null::weir.finished_hold,
  '{"unpaid": 0}' || (hold).settlement
    || jsonb_build_object('ok', coalesce((hold).settlement -> 'unpaid', '0') = '0'));

-- Bills a report, as far as the hold covers it or the guard and the budgets allow, and keeps the
-- rest as unpaid. The caller has locked the owner.
create function weir_private.bill_usage(
  report weir_private.usage_reports, allow_overdraft boolean default null
) returns weir.finished_hold language plpgsql as $$
declare
  v_hold weir_private.credit_holds := weir_private.find_hold(report.owner, report.hold_id);
  v_last weir_private.usage_reports;
  v_due bigint := report.used;
  v_account weir_private.account;
  v_judged weir_private.account;
  v_covered bigint;
  v_denials jsonb;
  v_capture weir.credit_result;
  v_unpaid bigint;
begin
  if v_hold.captured is not null and v_hold.used is null then
    perform weir_private.reject_settled(v_hold);
  elsif not weir_private.accepts_report(v_hold, report.used, report.is_final) then
    return weir_private.replay_bill(v_hold);
  end if;
  delete from weir_private.usage_reports r
  where r.owner = report.owner and r.hold_id = report.hold_id returning * into v_last;
  report.description := coalesce(report.description, v_last.description);
  report.metadata := coalesce(report.metadata, v_last.metadata);
  if v_hold.captured is not null then
    v_due := weir_private.reopen_bill(v_hold, report.used);
  end if;

  v_account := weir_private.open_account(report.owner, report.bucket);
  v_covered := weir_private.covered_by(v_hold, v_account.at);
  v_account.available := v_account.available + v_covered;
  if v_hold.expires_at <= v_account.at then
    report.occurred_at := coalesce(report.occurred_at, v_last.occurred_at);
  end if;
  v_judged := case when report.occurred_at is null then v_account
    else weir_private.with_revivable(v_account, v_due, report.occurred_at) end;
  v_denials := weir_private.capture_denials(v_hold, v_judged, v_due, allow_overdraft);
  v_capture := weir_private.write_capture(
    v_hold, v_account, weir_private.payable(v_due, v_covered, v_account.available, v_denials),
    report.description, report.metadata, report.occurred_at);
  v_unpaid := v_due + v_capture.requested;
  if v_unpaid > 0 then
    v_capture.denials := coalesce(v_denials, '[]');
    v_capture.retry_at := weir_private.lifted_at(v_capture.denials);
    insert into weir_private.unpaid_usage (
      owner, hold_id, bucket, amount, spender, occurred_at, description, metadata)
    values (
      report.owner, report.hold_id, report.bucket, v_unpaid, v_hold.spender,
      coalesce(report.occurred_at, v_account.at), coalesce(report.description, v_hold.description),
      coalesce(report.metadata, v_hold.metadata));
  end if;
  return weir_private.save_bill(v_hold, report, v_capture, v_unpaid);
end
$$;

-- Notes on the hold what it has been billed for, and returns the answer for the whole of its work.
create function weir_private.save_bill(
  hold weir_private.credit_holds, report weir_private.usage_reports, capture weir.credit_result,
  unpaid bigint
) returns weir.finished_hold language plpgsql as $$
declare
  v_captured bigint := coalesce(hold.captured, 0) - capture.requested;
  v_answer jsonb;
begin
  capture.requested := unpaid - report.used;
  capture.entry_id := coalesce(capture.entry_id, (hold.settlement ->> 'entry_id')::bigint);
  v_answer := to_jsonb(capture) || jsonb_build_object('unpaid', unpaid);
  update weir_private.credit_holds h
  set captured = v_captured, used = report.used, is_provisional = not report.is_final,
      settlement = v_answer
  where h.owner = hold.owner and h.hold_id = hold.hold_id;
  return jsonb_populate_record(
    null::weir.finished_hold, v_answer || jsonb_build_object('ok', unpaid = 0));
end
$$;
