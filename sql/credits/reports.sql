-- Reports of usage. They are stored without the owner's lock, and billed by whoever next has it.

-- Keeps a report in place of the hold's last one, unless that was final and this is no higher.
create function weir_private.store_report(report weir_private.usage_reports) returns void
language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
begin
  insert into weir_private.usage_reports as r (
    owner, hold_id, bucket, used, is_final, occurred_at, due_at, description, metadata)
  values (
    report.owner, report.hold_id, report.bucket, report.used, report.is_final, v_now,
    case when report.is_final then v_now else report.due_at end, report.description,
    report.metadata)
  on conflict on constraint usage_reports_pkey do update
    set used = excluded.used, is_final = excluded.is_final, occurred_at = excluded.occurred_at,
        due_at = excluded.due_at, description = coalesce(excluded.description, r.description),
        metadata = coalesce(excluded.metadata, r.metadata)
    where not r.is_final or excluded.is_final and excluded.used > r.used;
end
$$;

-- Bills a final report if the owner is free, and otherwise stores the report and returns null.
create function weir_private.submit_report(report weir_private.usage_reports)
returns weir.finished_hold language plpgsql as $$
begin
  if report.is_final and weir_private.lock_owner_if_free(report.owner) then
    return weir_private.bill_usage(report);
  end if;
  perform weir_private.store_report(report);
  return null;
end
$$;

-- Whether a report's time has come. Its `due_at` is too early if the hold has since been extended.
create function weir_private.is_report_due(
  is_final boolean, captured bigint, expires_at timestamptz, at timestamptz
) returns boolean language sql immutable
return is_final or captured is not null or expires_at <= at;

-- Bills a locked owner's reports that are due by `at`, and says whether there were any. All are
-- deleted first, since billing one opens the account, which would come here again.
create function weir_private.bill_due_reports(owner text, at timestamptz) returns boolean
language plpgsql as $$
declare
  v_report weir_private.usage_reports;
  v_due weir_private.usage_reports[];
  v_hold weir_private.credit_holds;
begin
  for v_report in
    select * from weir_private.usage_reports r
    where r.owner = bill_due_reports.owner and r.due_at <= at
  loop
    v_hold := weir_private.find_hold(owner, v_report.hold_id);
    continue when not weir_private.is_report_due(
      v_report.is_final, v_hold.captured, v_hold.expires_at, at);
    select * into v_report from weir_private.usage_reports r
    where r.owner = v_hold.owner and r.hold_id = v_hold.hold_id for update skip locked;
    continue when not found;
    delete from weir_private.usage_reports r
    where r.owner = v_hold.owner and r.hold_id = v_hold.hold_id;
    v_due := coalesce(v_due, '{}');
    if v_hold.captured is null or v_hold.used is not null then  -- else it was captured by its id
      v_due := v_due || v_report;
    end if;
  end loop;
  if v_due is not null then
    for v_report in select * from unnest(v_due) d order by d.hold_id loop
      perform weir_private.bill_usage(v_report);
    end loop;
  end if;
  return v_due is not null;
end
$$;

-- An owner, other than those `passed`, who has a report due by `at`; else null.
create function weir_private.next_owner_to_bill(at timestamptz, passed text[] default '{}')
returns text language plpgsql stable as $$
declare
  v_owner text;
begin
  select r.owner into v_owner from weir_private.usage_reports r
  join weir_private.credit_holds h on h.owner = r.owner and h.hold_id = r.hold_id
  where r.due_at <= at and r.owner <> all (passed)
    and weir_private.is_report_due(r.is_final, h.captured, h.expires_at, at)
  order by r.due_at limit 1;
  return v_owner;
end
$$;
