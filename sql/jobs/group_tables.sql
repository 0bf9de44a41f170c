-- Whoever ends a member, or closes the group, updates this row and then looks at the members. So
-- they take turns, and the last of them sees all that the others did.
create table weir_private.job_groups (
  group_id bigint primary key,  -- from the jobs' sequence
  created_at timestamptz not null,
  closed_at timestamptz,
  ended_at timestamptz,
  then_job_id bigint,
  on_failure_job_id bigint,
  is_cancelled boolean not null default false,
  is_undecided boolean not null default false,  -- it would have ended, but a member was being added
  belongs_to text collate "C" not null,
  then_job jsonb,  -- this and the next are items for weir.enqueue_jobs
  on_failure_job jsonb,
  removed jsonb not null default '{}',  -- how many members of each status have been deleted
  constraint only_closed_groups_end check (ended_at is null or closed_at is not null)
);

create index job_groups_ended on weir_private.job_groups (ended_at) where ended_at is not null;
create index job_groups_undecided on weir_private.job_groups (group_id) where is_undecided;

-- A row for each group that still takes members. Whoever adds one updates it. That may be in a long
-- transaction, so it is apart from the row that workers wait for.
create table weir_private.job_group_intakes (
  group_id bigint primary key,
  added_in xid8
);
