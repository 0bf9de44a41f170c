-- Erasing the free text and documents that callers attached to what they did. Keys, amounts and
-- times stay. Stored requests and results, and the arguments of our own jobs, hold nothing else.

-- Opens the append-only triggers to this transaction's updates. Redactions take turns, since two
-- could reach the same rows in opposite orders, and each must see all that was written before it.
create function weir_private.begin_redaction() returns void
language plpgsql as $$
begin
  perform weir_private.require_read_committed('a redaction');
  lock table weir_private.redacting in exclusive mode;
  insert into weir_private.redacting (in_transaction) values (pg_current_xact_id());
end
$$;

-- Closes the triggers again, logs the redaction, and returns `rows_changed`.
create function weir_private.end_redaction(
  rows_changed bigint, owner text default null, lifecycle text default null,
  subject text default null, actor text default null
) returns bigint language plpgsql as $$
begin
  delete from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
  insert into weir_private.redactions (
    redacted_at, rows_changed, redacted_by, owner, lifecycle, subject, actor)
  values (weir_private.now(), rows_changed, session_user, owner, lifecycle, subject, actor);
  return rows_changed;
end
$$;

-- The part of the metadata that a redaction keeps; null if there is none.
create function weir_private.kept_metadata(metadata jsonb, keep text[]) returns jsonb
language sql immutable as $$
  select jsonb_object_agg(key, metadata -> key) from unnest(keep) key
  where metadata -> key is not null
$$;

create function weir_private.has_notes(description text, metadata jsonb, keep text[])
returns boolean language sql immutable
return description is not null
  or metadata is distinct from weir_private.kept_metadata(metadata, keep);

-- Blanks the notes of an owner's entries, and returns how many had any. With `entry_ids` it is only
-- those. It opens the trigger itself, since on Citus the entries are on another node.
create function weir_private.redact_entries(
  owner text, keep text[], entry_ids bigint[] default null
) returns bigint language plpgsql as $$
declare
  v_count bigint;
begin
  insert into weir_private.redacting (in_transaction) values (pg_current_xact_id())
  on conflict do nothing;
  update weir_private.credit_entries e
  set description = null, metadata = weir_private.kept_metadata(e.metadata, keep)
  where e.owner = redact_entries.owner and weir_private.has_notes(e.description, e.metadata, keep)
    and (entry_ids is null or e.entry_id = any (entry_ids));
  get diagnostics v_count = row_count;
  delete from weir_private.redacting r where r.in_transaction = pg_current_xact_id();
  return v_count;
end
$$;

-- Blanks the notes of an owner's holds, usage and entries, and of their transfers' other sides.
create function weir_private.redact_ledger(of_owner text, keep text[]) returns bigint
language plpgsql as $$
declare
  v_count bigint;
  v_other record;
begin
  perform weir_private.lock_owner(of_owner, ids => 0);
  with holds as (
    update weir_private.credit_holds
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  ), reports as (
    update weir_private.usage_reports
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  ), unpaid as (
    update weir_private.unpaid_usage
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  ), scheduled as (
    update weir_private.scheduled_credits
    set description = null, metadata = weir_private.kept_metadata(metadata, keep)
    where owner = of_owner and weir_private.has_notes(description, metadata, keep) returning 1
  )
  select count(*) into v_count
  from (table holds union all table reports union all table unpaid union all table scheduled) t;

  for v_other in
    select e.other_owner as owner, array_agg(e.refers_to) as entry_ids
    from weir_private.credit_entries e
    where e.owner = of_owner and e.kind = 'transfer' group by e.other_owner
  loop
    v_count := v_count
      + weir_private.redact_entries(v_other.owner collate "C", keep, v_other.entry_ids);
  end loop;
  return v_count + weir_private.redact_entries(of_owner, keep);
end
$$;

create function weir.redact_credits(owner text, keep text[] default null) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  perform weir_private.begin_redaction();
  return weir_private.end_redaction(weir_private.redact_ledger(v_owner, keep), owner => v_owner);
end
$$;

comment on function weir.redact_credits is
'Blanks the descriptions and metadata of an owner''s entries, holds, and reported or unpaid usage,
in every bucket and on both sides of transfers. The metadata keys in `keep` stay. Returns how many
rows it changed.';

-- Whether pgweir wrote this kind of history row's payload. Rules read those, so they stay.
create function weir_private.has_own_payload(kind text) returns boolean
language sql immutable
return kind in ('rollback', 'freeze', 'expiry_moved', 'warning', 'schedule_retried');

-- Blanks these rows of history, their snapshots, and what the jobs that they enqueued have said,
-- which may quote them. Returns how many rows it changed.
create function weir_private.redact_history(events weir_private.history[]) returns bigint
language sql as $$
  with history as (
    update weir_private.history h
    set reason = null, payload = case when weir_private.has_own_payload(h.kind) then h.payload end
    from unnest(events) e
    where (h.lifecycle, h.subject, h.history_id) = (e.lifecycle, e.subject, e.history_id)
      and (h.reason is not null
           or h.payload is not null and not weir_private.has_own_payload(h.kind))
    returning 1
  ), snapshots as (
    update weir_private.column_images i set before = 'null', after = 'null'
    from unnest(events) e
    where i.history_id = e.history_id and i.after not in ('{}', 'null')
    returning 1
  ), jobs as (
    update weir_private.jobs j set errors = null, reason = null, progress = null, result = null
    from unnest(events) e
    where j.args ->> 'history_id' = e.history_id::text and j.args ->> 'subject' = e.subject
      and num_nonnulls(j.errors, j.reason, j.progress, j.result) > 0
    returning 1
  )
  select count(*) from (table history union all table snapshots union all table jobs) changed
$$;

create function weir.redact_subject(lifecycle text, subject text) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_lifecycle text collate "C" := weir_private.valid_name('lifecycle', lifecycle);
  v_subject text collate "C" := weir_private.valid_key('subject', subject);
  v_count bigint;
begin
  -- History may outlast its lifecycle. With neither, the name is a mistake.
  if not exists (select from weir_private.history h where h.lifecycle = v_lifecycle) then
    perform weir_private.find_lifecycle(v_lifecycle);
  end if;
  perform weir_private.begin_redaction();
  v_subject := (weir_private.lock_subject(v_lifecycle, v_subject, locks => true)).subject;

  v_count := weir_private.redact_history(array(
    select h from weir_private.history h
    where h.lifecycle = v_lifecycle and h.subject = v_subject));
  with freezes as (
    update weir_private.records r set frozen_reason = null
    where r.lifecycle = v_lifecycle and r.subject = v_subject and r.frozen_reason is not null
    returning 1
  ), schedules as (
    update weir_private.schedules s set reason = null, last_error = null
    where s.lifecycle = v_lifecycle and s.subject = v_subject
      and num_nonnulls(s.reason, s.last_error) > 0
    returning 1
  ), jobs as (  -- also those whose history has been pruned
    update weir_private.jobs j set errors = null, reason = null, progress = null, result = null
    where j.args @> jsonb_build_object('lifecycle', v_lifecycle, 'subject', v_subject)
      and num_nonnulls(j.errors, j.reason, j.progress, j.result) > 0
    returning 1
  )
  select v_count + count(*) into v_count
  from (table freezes union all table schedules union all table jobs) changed;
  return weir_private.end_redaction(v_count, lifecycle => v_lifecycle, subject => v_subject);
end
$$;

comment on function weir.redact_subject is
'Blanks the reasons, payloads and snapshots in a subject''s history, the reasons of its freeze and
schedules, the errors of its schedules and jobs, and those jobs'' progress and results. The row may
have been deleted. Returns how many rows it changed. A move that loses its snapshots can no longer
be rolled back.';

create function weir.redact_actor(actor text) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_actor text collate "C" := weir_private.valid_key('actor', actor);
  v_events weir_private.history[];
  v_count bigint;
begin
  perform weir_private.begin_redaction();
  -- A call that has read a freeze or a schedule would write its reason back, so wait for those.
  perform weir_private.lock_subjects(held.lifecycle, array_agg(held.subject))
  from (
    select h.lifecycle, h.subject from weir_private.history h
    where h.actor = v_actor and h.kind = 'freeze' and h.reason is not null
    union
    select s.lifecycle, s.subject from weir_private.schedules s where s.actor = v_actor
  ) held
  group by held.lifecycle order by held.lifecycle;

  v_events := array(select h from weir_private.history h where h.actor = v_actor);
  with freezes as (
    update weir_private.records r set frozen_reason = null
    from unnest(v_events) e
    where (r.lifecycle, r.subject, r.frozen_reason) = (e.lifecycle, e.subject, e.reason)
      and e.kind = 'freeze'
    returning 1
  ), schedules as (
    update weir_private.schedules s set reason = null, last_error = null
    where s.actor = v_actor and num_nonnulls(s.reason, s.last_error) > 0
    returning 1
  ), imports as (
    update weir_private.imports i set reason = null
    where i.actor = v_actor and i.reason is not null
    returning 1
  )
  select count(*) into v_count
  from (table freezes union all table schedules union all table imports) changed;
  return weir_private.end_redaction(
    v_count + weir_private.redact_history(v_events), actor => v_actor);
end
$$;

comment on function weir.redact_actor is
'Like weir.redact_subject, for what one actor did in every lifecycle. It reads all of history.';

create view weir.redactions as
select redaction_id, redacted_at, redacted_by, owner, lifecycle, subject, actor, rows_changed
from weir_private.redactions;

comment on view weir.redactions is 'Every redaction, with the role that was logged in for it.';
