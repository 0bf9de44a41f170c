-- History is append-only, but for pruning, which notes its transaction here while it deletes.
create table weir_private.pruning (in_transaction xid8 primary key);

-- Whether this transaction is inside weir.prune_history.
create function weir_private.is_pruning() returns boolean
language sql as $$
  select exists (select from weir_private.pruning where in_transaction = pg_current_xact_id())
$$;

create trigger append_only before update or truncate on weir_private.history
for each statement execute function weir_private.refuse_rewrite();

create trigger append_only_but_for_pruning before delete on weir_private.history
for each statement when (not weir_private.is_pruning())
execute function weir_private.refuse_rewrite();

create function weir.prune_history(older_than interval, batch_size integer default 10000)
returns bigint language plpgsql set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 10000), 1, 1000000);
  v_before timestamptz := weir_private.add_utc(weir_private.now(), -case
    when older_than = '0' then older_than else weir_private.valid_duration('older_than', older_than)
  end);
  v_ids bigint[];
begin
  insert into weir_private.pruning (in_transaction) values (pg_current_xact_id());
  with pruned as (
    delete from weir_private.history where ctid = any (array(
      select ctid from weir_private.history where created_at < v_before
      order by created_at limit v_size))
    returning history_id
  )
  select array(select history_id from pruned) into v_ids;
  delete from weir_private.column_images where history_id = any (v_ids);
  delete from weir_private.pruning where in_transaction = pg_current_xact_id();
  return cardinality(v_ids);
end
$$;

comment on function weir.prune_history is
'Deletes one batch of the oldest history, and returns how many rows went. Tallies, cooldowns and
idempotency keys stay. A transition whose row is gone can no longer be rolled back.';

-- The attached lifecycles whose table the current role may look into.
create view weir_private.readable_lifecycles as
select l.lifecycle, not row_security_active(c.oid) as sees_every_row
from weir_private.lifecycles as l
inner join pg_namespace as n on l.table_schema = n.nspname
inner join pg_class as c on n.oid = c.relnamespace and l.table_name = c.relname
where l.attached and has_schema_privilege(n.oid, 'usage') and (
  select bool_and(has_column_privilege(a.attrelid, a.attnum, 'select'))
  from pg_attribute as a
  where a.attrelid = c.oid and a.attname in (l.key_column, l.state_column)
);

create view weir_private.viewer as
select
  pg_has_role(nspowner, 'usage') as is_installer,
  array(select r.lifecycle from weir_private.readable_lifecycles as r) as lifecycles
from pg_namespace
where nspname = 'weir_private';

-- Whether the current role can see the subject's row, by its own grants and policies. Views read
-- the last two from `viewer` in subqueries, so that they are worked out once for a statement.
create function weir_private.can_see(
  lifecycle text, subject text, is_installer boolean, readable text[]
) returns boolean language sql
return case
  when is_installer then true
  when lifecycle = any (readable) then
    (weir_private.lock_subject(lifecycle, subject, locks => false)).state is not null
  else false
end;

create view weir_private.visible_records with (security_barrier) as
select r.lifecycle, r.subject, r.state, r.first_history_id, r.frozen_until, r.frozen_reason
from weir_private.records as r
where weir_private.can_see(
  r.lifecycle, r.subject, (select v.is_installer from weir_private.viewer as v),
  (select v.lifecycles from weir_private.viewer as v)
);

create view weir.lifecycle_history with (security_barrier) as
select
  h.history_id, h.lifecycle, h.subject, h.kind, h.transition, h.from_state, h.to_state, h.actor,
  h.reason, h.payload, h.system, h.version, h.created_at, h.charged_owner, h.charge_entry_id,
  h.transfers
from weir_private.history as h
where (select v.is_installer from weir_private.viewer as v) or h.history_id >= (
  select r.first_history_id from weir_private.visible_records as r
  where r.lifecycle = h.lifecycle and r.subject = h.subject
);

comment on view weir.lifecycle_history is
'`kind` is creation, import, transition, expiry, rollback, override, direct_write, freeze, unfreeze,
expiry_moved, warning, schedule_failed or schedule_retried. A role sees the history of the rows that
it can see, since they were inserted. The installing role sees all, that of deleted rows too.';

-- One page of the history of a subject that the caller has found, newest first. It reads the
-- table, since the view's barrier would have all of the subject's history read and sorted.
create function weir_private.history_of(
  subject weir_private.subject, before bigint, max_rows integer
) returns setof weir.lifecycle_history
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  perform weir_private.require_subject(subject);
  return query
  select
    h.history_id, h.lifecycle, h.subject, h.kind, h.transition, h.from_state, h.to_state, h.actor,
    h.reason, h.payload, h.system, h.version, h.created_at, h.charged_owner, h.charge_entry_id,
    h.transfers
  from weir_private.history h
  where h.lifecycle = ($1).lifecycle and h.subject = ($1).subject
    and h.history_id < coalesce(before, 9223372036854775807)
    and h.history_id >= (select r.first_history_id from weir_private.records r
                         where r.lifecycle = ($1).lifecycle and r.subject = ($1).subject)
  order by h.history_id desc
  limit weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
end
$$;

create function weir.subject_history(
  lifecycle text, subject text, before_history_id bigint default null, max_rows integer default 100
) returns setof weir.lifecycle_history language sql
return weir_private.history_of(
  weir_private.lock_subject(lifecycle, subject, locks => false),
  before_history_id, max_rows);

comment on function weir.subject_history is
'A page of one subject''s history, newest first, without that of any earlier row with its key.';
