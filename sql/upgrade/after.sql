-- The hand-written part of the unreleased migration that runs once the new code is in place. It
-- converts what is stored.

alter table weir_private.jobs
alter column job_id set default weir_private.next_id('weir_private.job_ids');

alter table weir_private.schedules
alter column schedule_id set default weir_private.next_id('weir_private.schedule_ids');

alter table weir_private.redactions
alter column redaction_id set default weir_private.next_id('weir_private.redaction_ids');

alter table weir_private.history
alter column history_id set default weir_private.next_id('weir_private.history_ids');

\ir ../operations/replica_triggers.sql

-- The installing role's default privileges must not give anyone the new level.
do $$
declare
  v_role text;
begin
  for v_role in select role from weir.access_levels where level = 'monitor' loop
    execute pg_catalog.format('revoke all on routine weir_private.level_monitor from %I', v_role);
  end loop;
end
$$;
