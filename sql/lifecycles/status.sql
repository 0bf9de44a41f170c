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
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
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

create type weir.page_status as (
  subject text,
  state text,
  entered_at timestamptz,
  version bigint,
  frozen boolean,
  frozen_until timestamptz,
  frozen_reason text,
  expires_at timestamptz
);

comment on type weir.page_status is 'A weir.subject_status, with its subject as it was given.';

-- The statuses of those of the subjects that find_page has found.
create function weir_private.page_statuses(subjects text[], page weir_private.subject[])
returns setof weir.page_status
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select given.subject, s.state, s.entered_at, s.version, s.frozen, s.frozen_until, s.frozen_reason,
         s.expires_at
  from (select unnest(subjects), unnest(page), generate_series(1, cardinality(page)))
         given (subject, seen, place),
       weir_private.status_of(given.seen) s
  where (given.seen).state is not null
  order by given.place
$$;

create function weir.list_page_statuses(lifecycle text, subjects text[])
returns setof weir.page_status language sql
return weir_private.page_statuses(subjects, weir_private.find_page(lifecycle, subjects));

comment on function weir.list_page_statuses is
'weir.subject_status for up to 10,000 subjects, in the order given. A subject that is unknown or
hidden has no row. Takes no lock.';

-- Neither a security barrier nor a row-level policy lets a join on `id::text` use an index, so
-- weir.subjects has these three functions instead.

-- A scan tests its cheapest condition first, and no function can be declared cheaper than this one.
-- So a caller's function sees no hidden key. The subquery keeps this from being inlined.
create function weir_private.can_see_first(
  lifecycle text, subject text, is_installer boolean, readable text[]
) returns boolean language sql cost 1e-45
return (select weir_private.can_see(lifecycle, subject, is_installer, readable));

-- Always true. It declares the real cost of can_see_first, or the planner would test every record.
create function weir_private.cost_of_seeing(subject text) returns boolean
language plpgsql cost 1000 as $$
begin
  return subject is not null;
end
$$;

-- The record, less a freeze that has ended by then. A condition on what this returns cannot be
-- tested before the scan has passed the record.
create function weir_private.record_at(record weir_private.records, at timestamptz)
returns setof weir_private.records language plpgsql rows 1 as $$
begin
  if record.frozen_until operator(pg_catalog.<=) at then
    record.frozen_until := null;
  end if;
  return next record;
end
$$;

create view weir.subjects as
select
  r.lifecycle, r.subject, s.state, s.entered_at, s.version,
  s.frozen_until is not null as frozen, nullif(s.frozen_until, 'infinity') as frozen_until,
  nullif(s.expires_at, 'infinity') as expires_at
from weir_private.records as r
cross join weir_private.record_at(r, (select weir_private.now())) as s
where weir_private.can_see_first(
  r.lifecycle, r.subject, (select v.is_installer from weir_private.viewer as v),
  (select v.lifecycles from weir_private.viewer as v)
) and weir_private.cost_of_seeing(r.subject);

comment on view weir.subjects is
'Where each subject stands, of those that the role can see. A join on `lifecycle` and
`subject` goes by index. A row from before its lifecycle appears once the sweep has adopted it.';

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
