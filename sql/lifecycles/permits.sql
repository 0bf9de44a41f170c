-- How the triggers tell the pipeline's writes from plain ones. The pipeline moves the record first,
-- and leaves a permit in it: the version of the row that may be put in the record's state. Nobody
-- else can write a record, and a row version can be updated only once, so no permit serves a second
-- write, however statements are nested. A permit counts only in the transaction that made it.

-- Keeps a record's permit when its transaction moves it again. A trigger of the user's that fires
-- before ours may make that second move before ours has seen the first.
create function weir_private.keep_permit(record weir_private.records) returns text[]
language sql stable
return ((record).permit::text || (record).state) || (record).earlier_permits[:7];

-- Whether the pipeline allowed a write, and has moved the record on since.
create function weir_private.had_permit(lifecycle text, subject text, row_version tid, state text)
returns boolean language plpgsql as $$
begin
  perform from weir_private.records r
  where r.lifecycle = had_permit.lifecycle and r.subject = had_permit.subject
    and r.moved_in = pg_current_xact_id()
    and row_version::text || had_permit.state = any (r.earlier_permits);
  return found;
end
$$;

-- Whether the pipeline's last change of the subject's state came after any direct write of it.
create function weir_private.entered_by_pipeline(lifecycle text, subject text) returns boolean
language plpgsql :by_key as $$
begin
  return coalesce((
    select h.kind <> 'direct_write' from weir_private.history h
    where h.lifecycle = entered_by_pipeline.lifecycle and h.subject = entered_by_pipeline.subject
      and h.from_state <> h.to_state
    order by h.history_id desc limit 1), false);
end
$$;
