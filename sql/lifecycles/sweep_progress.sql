-- Where the sweep stands with each lifecycle. A fault of one lifecycle's table is noted here, and
-- the sweep goes on with the others.

create table weir_private.sweep_progress (
  lifecycle text collate "C" constraint sweep_progress_pkey primary key,
  -- Adoption is one pass over the table, in key order.
  is_passing boolean not null,
  last_subject text,
  stepped_at timestamptz not null,  -- when the pass began, or last got further
  missed text[] not null,           -- subjects that were locked, or whose adoption raised an error
  missed_error text,
  retry_missed_at timestamptz,
  -- The table's fault, if it has one.
  fault text,
  faulty_since timestamptz,
  rests_until timestamptz,
  constraint fault_has_a_start check ((fault is null) = (faulty_since is null))
);

-- Forgets a lifecycle's fault, and starts its adoption anew. Whenever its rules are stored or a
-- partition is attached, rows may lack a record or an expiry.
create function weir_private.restart_sweep(lifecycle text) returns void
language sql as $$
  insert into weir_private.sweep_progress (lifecycle, is_passing, stepped_at, missed)
  values (restart_sweep.lifecycle, true, weir_private.now(), '{}')
  on conflict on constraint sweep_progress_pkey do update set
    is_passing = true, last_subject = null, stepped_at = excluded.stepped_at, missed = '{}',
    missed_error = null, retry_missed_at = null, fault = null, faulty_since = null,
    rests_until = null;
$$;

-- Whether an error is no fault of one row: a name or a right is missing, a lock could not be had,
-- or the table no longer fits the definition.
create function weir_private.is_table_fault(error_state text, detail text) returns boolean
language sql immutable
return starts_with(error_state, '42') or error_state in ('55P03', '0A000', '3F000')
  or (error_state = '22023' and strpos(detail, '"lifecycle_outdated"') > 0);

-- Notes a lifecycle's fault, or with null clears it. If it `rests`, the sweep leaves it alone for a
-- minute. Another sweeper that holds the row is not waited for, and will note what it finds itself.
create function weir_private.note_fault(lifecycle text, fault text, rests boolean default false)
returns void language plpgsql as $$
begin
  update weir_private.sweep_progress p
  set fault = note_fault.fault,
      faulty_since = case when note_fault.fault is not null then
        coalesce(p.faulty_since, weir_private.now()) end,
      rests_until = case when rests then weir_private.now() + interval '1 minute' end
  where p.lifecycle = (
    select free.lifecycle from weir_private.sweep_progress free
    where free.lifecycle = note_fault.lifecycle
      and (rests or free.fault is distinct from note_fault.fault)
    for update skip locked);
end
$$;

-- Takes the lock that writing to the lifecycle's table needs, or notes that it is not to be had at
-- once. Asking costs little, so the lifecycle need not rest.
create function weir_private.try_lock_table(lifecycle weir_private.lifecycles) returns boolean
language plpgsql as $$
begin
  execute format('lock table %s in row exclusive mode nowait', lifecycle.table_sql);
  return true;
exception when lock_not_available then
  perform weir_private.note_fault(
    lifecycle.lifecycle, format('another transaction has locked table %s', lifecycle.table_sql));
  return false;
end
$$;
