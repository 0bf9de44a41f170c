-- Moving to another server by logical replication. See also core/ids.sql.

-- The sequences that would give out an id that is in use, as after a script has set them too low.
-- Records and renames take ids that no history row has, and hold the latest ids of their subjects,
-- so the history is not read. A sequence that is still below zero will skip ahead by itself.
create function weir_private.sequences_behind() returns setof regclass
language sql as $$
  select ids from (values
    ('weir_private.job_ids'::regclass, greatest(
      (select max(job_id) from weir_private.jobs),
      (select max(group_id) from weir_private.job_groups))),
    ('weir_private.schedule_ids', (select max(schedule_id) from weir_private.schedules)),
    ('weir_private.redaction_ids', (select max(redaction_id) from weir_private.redactions)),
    ('weir_private.history_ids', greatest(
      (select max(greatest(first_history_id, head_id)) from weir_private.records),
      (select max(before_id) from weir_private.renames),
      (select history_id from weir_private.history order by created_at desc limit 1)))
  ) used (ids, highest)
  join (
    select tableoid, last_value, is_called from weir_private.job_ids
    union all select tableoid, last_value, is_called from weir_private.schedule_ids
    union all select tableoid, last_value, is_called from weir_private.redaction_ids
    union all select tableoid, last_value, is_called from weir_private.history_ids
  ) state on state.tableoid = used.ids
  where last_value > 0 and last_value - (not is_called)::integer < highest
$$;

create function weir.skip_used_ids() returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.skip_ids(ids) from weir_private.sequences_behind() ids
$$;

comment on function weir.skip_used_ids is
'Moves ahead each of pgweir''s sequences that was set so low that it would repeat ids.';

-- Lets a subscription's first copy replace the rows that this database made for itself, as
-- `pgweir migrate` and weir.grant_access do after a schema-only restore. The copy would otherwise
-- fail on their keys, for ever.
create function weir_private.make_way_for_copy() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if exists (select from pg_subscription_rel where srrelid = tg_relid and srsubstate = 'd') then
    execute format('delete from %s', tg_relid::regclass);
  end if;
  return null;
end
$$;
