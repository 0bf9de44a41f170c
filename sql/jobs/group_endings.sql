-- How a group fails and ends. Its members are not counted as they come and go, but looked for.

-- Whether the group has a member in one of these phases, or a cancelled one. Members leave a phase
-- oldest first, so starting at the newest avoids the index entries that they leave behind.
create function weir_private.has_cancelled_or(
  job_group weir_private.job_groups, phases weir_private.job_phase[]
) returns boolean language plpgsql as $$
begin
  return job_group.removed ? 'cancelled' or exists (
    select from unnest(phases || '{skipped}') wanted, lateral (
      select from weir_private.jobs j
      where j.group_id = job_group.group_id and j.phase = wanted
        and j.cancel_requested >= (wanted = 'skipped')
      order by j.cancel_requested desc, j.job_id desc limit 1) member);
end
$$;

-- Whether every member has completed or was skipped.
create function weir_private.has_succeeded(job_group weir_private.job_groups) returns boolean
language sql
return not weir_private.has_cancelled_or(job_group, '{ready,parked,scheduled,running,buried}');

-- Enqueues a group's `then` or `on_failure`, if it has one, and returns the job's id.
create function weir_private.follow_group(
  job_group weir_private.job_groups, item jsonb, at timestamptz
) returns bigint language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  if item is null then
    return null;
  end if;
  v_job := weir_private.parse_job(item);
  v_job.follows_group := job_group.group_id;
  v_job.belongs_to := job_group.belongs_to;
  return (weir_private.insert_job(v_job, at)).job_id;
end
$$;

-- Enqueues `on_failure`, unless that has been done.
create function weir_private.fail_group(job_group weir_private.job_groups, at timestamptz)
returns void language sql as $$
  update weir_private.job_groups g
  set on_failure_job_id = weir_private.follow_group(job_group, g.on_failure_job, at)
  where g.group_id = job_group.group_id and g.on_failure_job_id is null
    and g.on_failure_job is not null
$$;

-- Ends a group that seems to have succeeded, and enqueues `then`. If a member is being added, its
-- end will bring another look, or the sweep will, should that transaction roll back.
create function weir_private.complete_group(job_group weir_private.job_groups, at timestamptz)
returns void language plpgsql as $$
begin
  perform from weir_private.job_group_intakes i where i.group_id = job_group.group_id
  for update skip locked;
  if not found then
    update weir_private.job_groups g set is_undecided = true where g.group_id = job_group.group_id;
  elsif weir_private.has_succeeded(job_group) then
    delete from weir_private.job_group_intakes i where i.group_id = job_group.group_id;
    update weir_private.job_groups g
    set ended_at = at, then_job_id = weir_private.follow_group(job_group, g.then_job, at)
    where g.group_id = job_group.group_id;
  end if;
end
$$;

-- Fails or ends each of these groups, if its members now call for that. Lock the jobs first.
-- Updating the row, not just locking it, makes a rival with an older snapshot fail with 40001.
create function weir_private.review_groups(group_ids bigint[], at timestamptz) returns void
language plpgsql as $$
declare
  v_id bigint;
  v_group weir_private.job_groups;
begin
  for v_id in select distinct id from unnest(group_ids) id where id is not null order by id loop
    update weir_private.job_groups g set is_undecided = false
    where g.group_id = v_id and g.ended_at is null returning * into v_group;
    continue when not found;
    if weir_private.has_cancelled_or(v_group, '{buried}') then
      perform weir_private.fail_group(v_group, at);
    elsif v_group.closed_at is not null and weir_private.has_succeeded(v_group) then
      perform weir_private.complete_group(v_group, at);
    end if;
  end loop;
end
$$;

-- The groups of those among these jobs that have ended.
create function weir_private.groups_of_ended(job_ids bigint[]) returns bigint[]
language plpgsql as $$
begin
  return array(
    select distinct j.group_id from unnest(job_ids) id, lateral (
      select j.group_id, j.finished_at from weir_private.jobs j where j.job_id = id limit 1) j
    where j.group_id is not null and j.finished_at is not null);
end
$$;

-- Deletes jobs that the caller has locked, and has their groups remember them. One that had not
-- succeeded counts as cancelled.
create function weir_private.delete_jobs(job_ids bigint[], at timestamptz) returns void
language plpgsql as $$
declare
  v_gone record;
begin
  for v_gone in
    with deleted as (
      delete from weir_private.jobs j where j.job_id = any (job_ids)
      returning j.group_id, case
        when j.phase = 'completed' or j.phase = 'skipped' and not j.cancel_requested
        then j.phase::text else 'cancelled' end as status)
    select group_id, status, count(*) as jobs from deleted where group_id is not null
    group by group_id, status order by group_id
  loop
    update weir_private.job_groups g
    set removed = g.removed || jsonb_build_object(
      v_gone.status, coalesce((g.removed -> v_gone.status)::bigint, 0) + v_gone.jobs)
    where g.group_id = v_gone.group_id;
    perform weir_private.review_groups(array[v_gone.group_id], at);
  end loop;
end
$$;
