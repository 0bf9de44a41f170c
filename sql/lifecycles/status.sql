create type weir.subject_status as (
  state text,
  entered_at timestamptz,
  version bigint,
  frozen boolean,
  frozen_until timestamptz,
  frozen_reason text,
  expires_at timestamptz
);

comment on type weir.subject_status is
'`frozen_until` is null for a freeze that lasts until it is lifted. `expires_at` is before grace.';

-- Where a subject that the caller has found stands. Writes nothing.
create function weir_private.status_of(subject weir_private.subject) returns weir.subject_status
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_record weir_private.records;
  v_status weir.subject_status;
begin
  perform weir_private.require_subject(subject);
  v_record := weir_private.read_record(subject.lifecycle, subject.subject, subject.state);
  v_status.state := v_record.state;
  v_status.entered_at := v_record.entered_at;
  v_status.version := v_record.version;
  v_status.expires_at := nullif(v_record.expires_at, 'infinity');
  v_status.frozen := coalesce(weir_private.now() < v_record.frozen_until, false);
  if v_status.frozen then
    v_status.frozen_until := nullif(v_record.frozen_until, 'infinity');
    v_status.frozen_reason := v_record.frozen_reason;
  end if;
  return v_status;
end
$$;

create function weir.subject_status(lifecycle text, subject text) returns weir.subject_status
language sql
return weir_private.status_of(
  weir_private.lock_subject(lifecycle, subject, locks => false));

comment on function weir.subject_status is 'Where a subject stands now. Takes no lock.';

create view weir.freezes as
select
  lifecycle, subject, state, nullif(frozen_until, 'infinity') as frozen_until,
  frozen_reason as reason
from weir_private.visible_records
where frozen_until > (select weir_private.now());

comment on view weir.freezes is 'The subjects that are frozen now, of those that the role can see.';

create view weir.schedules with (security_barrier) as
select
  s.schedule_id, s.lifecycle, s.subject, s.kind, s.transition, s.run_at, s.status, s.attempts,
  nullif(s.due_at, 'infinity') as next_attempt_at, s.last_error, s.actor, s.reason
from weir_private.schedules as s
where s.ended_by is null and (
  select true from weir_private.visible_records as r
  where r.lifecycle = s.lifecycle and r.subject = s.subject
);

comment on view weir.schedules is
'What the sweep has yet to run, for the subjects that the role can see. `kind` is expiry, warning or
transition. `status` is pending, waiting (for a freeze to end, or a row to be restored) or failed.';

create view weir.lifecycles as
select lifecycle, table_sql as table_name, attached, revision, defined_at, definition
from weir_private.lifecycles;

comment on view weir.lifecycles is 'Every lifecycle, with the document that defined it.';

create view weir.lifecycle_edges as
select t.lifecycle, t.transition, edge.from_state, t.to_state, t.run_by
from weir_private.transitions as t, unnest(t.from_states) as edge (from_state);

comment on view weir.lifecycle_edges is
'Every move that an attached lifecycle has, with "*" spelt out.';
