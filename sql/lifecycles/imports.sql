-- Loading rows past the rules for plain writes: in any state, and over a quota.

-- The imports that are open. A row counts only for the transaction that made it, on its own server
-- process, and the sweep removes those that were committed.
create table weir_private.imports (
  lifecycle text collate "C" not null,
  in_transaction xid8 not null,
  backend_pid integer not null,
  actor text,
  reason text,
  constraint imports_pkey primary key (in_transaction, backend_pid, lifecycle)
);

-- This transaction's import into the lifecycle, if it has one open.
create function weir_private.open_import(lifecycle text) returns setof weir_private.imports
language sql stable as $$
  select * from weir_private.imports i
  where i.in_transaction = pg_current_xact_id_if_assigned() and i.backend_pid = pg_backend_pid()
    and i.lifecycle = open_import.lifecycle
$$;

create function weir.begin_import(lifecycle text, actor text default null, reason text default null)
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
begin
  perform weir_private.check_audit(actor, reason);
  insert into weir_private.imports (lifecycle, in_transaction, backend_pid, actor, reason)
  values (v_lifecycle.lifecycle, pg_current_xact_id(), pg_backend_pid(), actor, reason)
  on conflict on constraint imports_pkey do update
    set actor = excluded.actor, reason = excluded.reason;
end
$$;

comment on function weir.begin_import is
'Until the transaction ends, lets it insert rows in any state, write the state directly, and exceed
quotas. Each such row or write is logged as an import, with this actor and reason. Transitions still
meet every rule.';

create function weir.end_import(lifecycle text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_name text collate "C" := (weir_private.find_lifecycle(lifecycle)).lifecycle;
begin
  delete from weir_private.imports i
  where i.in_transaction = pg_current_xact_id_if_assigned() and i.lifecycle = v_name;
  return found;
end
$$;

comment on function weir.end_import is
'Ends an import before its transaction does. Returns whether there was one.';

-- Removes the imports of transactions that have ended, and returns how many there were.
create function weir_private.sweep_imports() returns bigint
language sql as $$
  with ended as (
    delete from weir_private.imports
    where in_transaction is distinct from pg_current_xact_id_if_assigned()
    returning lifecycle
  )
  select count(*) from ended
$$;
