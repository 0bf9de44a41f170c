-- Groups of jobs, with one job to follow their success and one to follow their first failure.

create view weir.job_groups as
select
  g.group_id,
  case
    when g.is_cancelled then 'cancelled'
    when g.ended_at is not null then 'completed'
    when n.cancelled + n.buried > 0 then 'failed'
    when g.closed_at is null then 'open'
    else 'running'
  end as status,
  n.pending + n.running + n.completed + n.skipped + n.cancelled + n.buried as total,
  n.pending, n.running, n.completed, n.skipped, n.cancelled, n.buried,
  g.created_at, g.closed_at, g.ended_at, g.then_job_id, g.on_failure_job_id, g.belongs_to
from weir_private.job_groups as g
cross join lateral jsonb_to_record(g.removed)
  as gone (completed bigint, skipped bigint, cancelled bigint)
cross join lateral (
  select
    count(*) filter (where j.status = 'pending') as pending,
    count(*) filter (where j.status = 'running') as running,
    count(*) filter (where j.status = 'completed') + coalesce(gone.completed, 0) as completed,
    count(*) filter (where j.status = 'skipped') + coalesce(gone.skipped, 0) as skipped,
    count(*) filter (where j.status = 'cancelled') + coalesce(gone.cancelled, 0) as cancelled,
    count(*) filter (where j.status = 'buried') as buried
  from weir.jobs as j
  where j.group_id = g.group_id
) as n;

comment on view weir.job_groups is
'`status` is open, running once it is closed, failed while a member is buried or cancelled, and in
the end completed or cancelled. The counts include members that the sweep has removed.';

-- Returns the group, or raises unless there is one that the caller may change.
create function weir_private.own_group(group_id bigint, caller name) returns weir_private.job_groups
language plpgsql as $$
declare
  v_id bigint := weir_private.valid_number('group_id', group_id, 1);
  v_group weir_private.job_groups;
begin
  select * into v_group from weir_private.job_groups g where g.group_id = v_id;
  if not found then
    perform weir_private.bad_argument('unknown_group', format('there is no group %s', v_id));
  elsif not weir_private.may_handle(caller, v_group.belongs_to) then
    perform weir_private.require_manage(caller, 'change another role''s group');
  end if;
  return v_group;
end
$$;

create function weir_private.reject_ended_group(group_id bigint) returns void
language sql as $$
  select weir_private.bad_argument('group_ended', format('group %s has ended', group_id))
$$;

-- Keeps the group from ending until this transaction has, or raises if it is too late. A
-- transaction that adds many members updates the row only for the first.
create function weir_private.join_group(group_id bigint, caller name) returns void
language plpgsql as $$
begin
  if not exists (
    select from weir_private.job_group_intakes i
    where i.group_id = join_group.group_id and i.added_in = pg_current_xact_id()
  ) then
    perform weir_private.own_group(group_id, caller);
    update weir_private.job_group_intakes i set added_in = pg_current_xact_id()
    where i.group_id = join_group.group_id;
    if not found then
      perform weir_private.reject_ended_group(group_id);
    end if;
  end if;
end
$$;

create function weir_private.open_job_group(then_job jsonb, on_failure_job jsonb, caller name)
returns bigint language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_id bigint := weir_private.next_id('weir_private.job_ids');
begin
  perform weir_private.valid_later_job(item, refused => '{dedupe_key}')
  from unnest(array[then_job, on_failure_job]) item where item is not null;
  insert into weir_private.job_groups (group_id, created_at, belongs_to, then_job, on_failure_job)
  values (v_id, weir_private.now(), weir_private.level_holder(caller), then_job, on_failure_job);
  insert into weir_private.job_group_intakes (group_id) values (v_id);
  return v_id;
end
$$;

create function weir.open_job_group(then_job jsonb default null, on_failure_job jsonb default null)
returns bigint language sql
return weir_private.open_job_group(then_job, on_failure_job, current_user);

comment on function weir.open_job_group is
'Makes a group, and returns the `group_id` to enqueue its members with. Each argument is an object
as for weir.enqueue_jobs. `then_job` is enqueued once, by the transaction that leaves the group
closed and all its members completed or skipped. `on_failure_job` is enqueued once, when the first
is buried or cancelled.';

create function weir_private.close_job_group(group_id bigint, caller name) returns void
language sql security definer set search_path = pg_catalog, pg_temp :by_key as $$
  select weir_private.own_group(group_id, caller);
  update weir_private.job_groups g set closed_at = weir_private.now()
  where g.group_id = close_job_group.group_id and g.closed_at is null;
  select weir_private.review_groups(array[group_id], weir_private.now());
$$;

create function weir.close_job_group(group_id bigint) returns void language sql
return weir_private.close_job_group(group_id, current_user);

comment on function weir.close_job_group is
'Lets the group end once its members have. Until then it takes more. It is safe to repeat.';

create function weir_private.cancel_job_group(group_id bigint, caller name) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_group weir_private.job_groups := weir_private.own_group(group_id, caller);
  v_now timestamptz;
begin
  delete from weir_private.job_group_intakes i where i.group_id = v_group.group_id;
  if not found then
    perform weir_private.reject_ended_group(v_group.group_id)
    where not (weir_private.own_group(v_group.group_id, caller)).is_cancelled;
    return;
  end if;
  perform weir_private.mark_cancelled(array(
    select j.job_id from weir_private.jobs j
    where j.group_id = v_group.group_id and j.phase not in ('completed', 'skipped')
    order by j.job_id for update));
  v_now := weir_private.now();
  update weir_private.job_groups g
  set is_cancelled = true, is_undecided = false, ended_at = v_now,
      closed_at = coalesce(g.closed_at, v_now)
  where g.group_id = v_group.group_id;
  perform weir_private.fail_group(v_group, v_now);
end
$$;

create function weir.cancel_job_group(group_id bigint) returns void language sql
return weir_private.cancel_job_group(group_id, current_user);

comment on function weir.cancel_job_group is
'Ends the group for good, cancels each member that has not succeeded, and enqueues `on_failure_job`
unless that has been done. It is safe to repeat. Raises `group_ended` if the group has completed.';
