-- Logical replication and schema-only dumps copy a sequence's definition, but not its value. So
-- each sequence of ids is defined to start far below zero, and is set to 1 once it is installed.
-- A negative number then shows that the value was left behind.

-- Moves a sequence past every id that any server gave out, those of deleted rows too. Ids are used
-- far more slowly than one a microsecond, so the clock is ahead of them all.
create function weir_private.skip_ids(ids regclass) returns bigint
language plpgsql as $$
begin
  return setval(ids, (extract(epoch from weir_private.now()) * 1000000)::bigint);
end
$$;

-- Only the first caller skips, or a slow one could set the sequence back. No snapshot hides a
-- sequence's value, so an advisory lock will do.
create function weir_private.first_id_after_move(ids regclass) returns bigint
language plpgsql as $$
declare
  v_id bigint;
begin
  perform pg_advisory_xact_lock('pg_class'::regclass::integer, ids::integer);
  v_id := nextval(ids);
  return case when v_id > 0 then v_id else weir_private.skip_ids(ids) end;
end
$$;

-- The next number of the sequence, unless that is negative.
create function weir_private.next_id(ids regclass) returns bigint
language sql
return coalesce(nullif(greatest(nextval(ids), 0), 0), weir_private.first_id_after_move(ids));
