-- A watch on an allowance enqueues a job when the period has used a share of what it had.

-- Enqueues a job for each share that is newly reached, unless `quietly`, and readies the watches
-- whose allowance is under theirs again.
create function weir_private.check_allowance_watches(
  owner text, bucket text, quietly boolean default false
) returns void language plpgsql as $$
#variable_conflict use_variable
declare
  v_allowance weir_private.credit_allowances := weir_private.stored_allowance(owner, bucket);
  v_size bigint := v_allowance.period_amount + v_allowance.rollover;
  v_used bigint := weir_private.allowance_used(
    v_allowance, weir_private.left_in_grant(owner, v_allowance.grant_id));
  v_watch weir_private.allowance_watches;
begin
  for v_watch in
    update weir_private.allowance_watches w
    set reached_until =
      case when v_used >= greatest(w.share * v_size, 1) then v_allowance.period_end end
    where w.owner = owner and w.bucket = bucket and w.reached_until is distinct from
      case when v_used >= greatest(w.share * v_size, 1) then v_allowance.period_end end
    returning w.*
  loop
    continue when quietly or v_watch.reached_until is null;
    perform weir_private.enqueue_for_watch(v_watch.job, jsonb_build_object(
      'owner', owner, 'bucket', bucket, 'share', v_watch.share, 'amount', v_size, 'used', v_used,
      'period_end', weir_private.utc_text(v_watch.reached_until)));
  end loop;
end
$$;

create function weir.watch_allowance(
  owner text, share numeric, job text, bucket text default 'default'
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  share := weir_private.valid_share(share);
  job := weir_private.valid_name('job', job);
  insert into weir_private.allowance_watches (owner, bucket, share, job)
  values (v_account.owner, v_account.bucket, share, job) on conflict do nothing;
  perform weir_private.note_watches(v_account.owner, v_account.bucket);
  perform weir_private.check_allowance_watches(v_account.owner, v_account.bucket, quietly => true);
end
$$;

comment on function weir.watch_allowance is
'Enqueues `job` when a period has used `share` of the allowance and its rollover: once in each,
unless a refund or a larger allowance takes it back under. The job''s arguments are `owner`,
`bucket`, `share`, `amount`, `used` and `period_end`. The watch outlasts changes of plan.';

create function weir.unwatch_allowance(
  owner text, share numeric, job text, bucket text default 'default'
) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_share numeric := weir_private.valid_share(share);
  v_job text collate "C" := weir_private.valid_name('job', job);
  v_account weir_private.account := weir_private.open_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket));
begin
  delete from weir_private.allowance_watches w
  where w.owner = v_account.owner and w.bucket = v_account.bucket and w.share = v_share
    and w.job = v_job;
  if not found then
    return false;
  end if;
  perform weir_private.note_watches(v_account.owner, v_account.bucket);
  return true;
end
$$;

comment on function weir.unwatch_allowance is 'Removes one watch, and says whether it was there.';

create view weir.allowance_watches as
select
  owner, bucket, share, job,
  coalesce(reached_until > (select weir_private.now()), false) as is_reached
from weir_private.allowance_watches;

comment on view weir.allowance_watches is
'Each watch on an allowance. While `is_reached`, it enqueues nothing more.';
