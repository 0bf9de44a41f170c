-- The completed, skipped and cancelled jobs that have been kept for as long as the settings ask.
create function weir_private.old_jobs(at timestamptz) returns setof weir_private.jobs
language sql stable as $$
  select * from weir_private.jobs
  where phase in ('completed', 'skipped') and finished_at <= (
    select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
$$;

-- Looks again at the groups that could not be decided, and deletes those that are as old as an old
-- job and have no member left. Returns how many it deleted.
create function weir_private.sweep_groups(at timestamptz) returns bigint
language sql as $$
  select weir_private.review_groups(array(
    select group_id from weir_private.job_groups where is_undecided
    limit 1000 for no key update skip locked), at);
  with removed as (
    delete from weir_private.job_groups
    where group_id = any (array(
      select g.group_id from weir_private.job_groups g
      where g.ended_at <= (select weir_private.add_utc(at, -keep_finished_jobs) from weir.settings)
        and (select true from weir_private.jobs j where j.group_id = g.group_id limit 1) is null
      limit 1000))
    returning group_id
  )
  select count(*) from removed
$$;

-- Deletes a batch of old jobs, recovers lapsed claims, and returns how much it touched. It need not
-- skip locked rows, since only another sweep would hold these.
create function weir_private.sweep_jobs(at timestamptz) returns bigint
language plpgsql as $$
declare
  v_old bigint[] := array(
    select j.job_id from weir_private.jobs j
    where j.job_id = any (array(select o.job_id from weir_private.old_jobs(at) o limit 1000))
      and j.phase::text in ('completed', 'skipped')
    for update);
begin
  perform weir_private.delete_jobs(v_old, at);
  return cardinality(v_old) + weir_private.recover_jobs(at) + weir_private.sweep_groups(at);
end
$$;
