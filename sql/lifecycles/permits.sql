-- How the triggers tell the pipeline's writes from plain ones. The pipeline moves the record first,
-- and leaves a permit in it: this version of the row may be put in this state. Nobody else can
-- write a record, and a row version can be updated only once, so no permit serves a second write,
-- however statements are nested. Permits count only in the transaction that made them.

create function weir_private.permit(row_version tid, state text) returns text
language sql stable
return row_version::text || state;

-- A record's permits with one more. A trigger of the user's may move the subject again before ours
-- has seen the first move, so the last few are kept.
create function weir_private.with_permit(moved_in xid8, permits text[], row_version tid, state text)
returns text[] language sql
return weir_private.permit(row_version, state)
  || case when moved_in = pg_current_xact_id() then permits[:7] end;

-- Whether the pipeline's last change of the subject's state came after any direct write of it.
create function weir_private.entered_by_pipeline(lifecycle text, subject text) returns boolean
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return coalesce((
    select h.kind <> 'direct_write' from weir_private.history h
    where h.lifecycle = entered_by_pipeline.lifecycle and h.subject = entered_by_pipeline.subject
      and h.from_state <> h.to_state
    order by h.history_id desc limit 1), false);
end
$$;
