-- An expiry whose ttl is a column follows that column, unless it was set by hand for the stay.

-- The column that gives a state its ttl; null if none does.
create function weir_private.ttl_column(lifecycle weir_private.lifecycles, state text) returns text
language sql immutable
return (lifecycle).definition #>> array['states', state, 'ttl', 'column'];

-- Whether the expiry of a record from format 1, which had no flag for it, was set by hand. History
-- tells. If the stay's history may have been pruned, the later of the two instants is taken to be
-- the right one, so that nothing expires early.
create function weir_private.was_expiry_set(record weir_private.records, by_column timestamptz)
returns boolean language plpgsql as $$
declare
  v_is_whole boolean;
begin
  perform from weir_private.history h
  where h.lifecycle = record.lifecycle and h.subject = record.subject
    and h.history_id >= record.first_history_id and h.created_at >= record.entered_at
    and h.kind = 'expiry_moved' and h.to_state = record.state
    and coalesce((h.payload ->> 'expires_at')::timestamptz, 'infinity') = record.expires_at;
  if found then
    return true;
  end if;
  select h.created_at <= record.entered_at or h.history_id <= record.first_history_id
  into v_is_whole from weir_private.history h order by h.created_at limit 1;
  return coalesce(v_is_whole is not true and record.expires_at > by_column, false);
end
$$;

-- The record with the expiry that its ttl column asks for now. Writes nothing.
create function weir_private.with_column_expiry(record weir_private.records)
returns weir_private.records language plpgsql as $$
declare
  v_by_column timestamptz;
begin
  if record.expiry_is_set or weir_private.ttl_column(
    weir_private.find_lifecycle(record.lifecycle), record.state) is null then
    return record;
  end if;
  v_by_column := weir_private.expiry_of_stay(
    weir_private.find_state(record.lifecycle, record.state), record.subject, record.entered_at);
  record.expiry_is_set :=
    coalesce(record.expiry_is_set, weir_private.was_expiry_set(record, v_by_column));
  if not record.expiry_is_set then
    record.expires_at := v_by_column;
  end if;
  return record;
end
$$;

-- Brings a stored record and its schedules in line with its ttl column. Says whether the expiry
-- moved.
create function weir_private.follow_ttl_column(record weir_private.records) returns boolean
language plpgsql as $$
declare
  v_new weir_private.records := weir_private.with_column_expiry(record);
  v_has_moved boolean := v_new.expires_at is distinct from record.expires_at;
begin
  perform weir_private.save_record(v_new) where v_new is distinct from record;
  perform weir_private.schedule_expiry(v_new) where v_has_moved;
  return v_has_moved;
end
$$;

-- What the trigger does when an UPDATE has changed the ttl column of the row's state. A row with no
-- record is adopted, so that an old snapshot which misses the record fails, and loses no edit.
create function weir_private.on_ttl_edit(lifecycle text, subject text, state text) returns void
language plpgsql as $$
declare
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = on_ttl_edit.lifecycle and r.subject = on_ttl_edit.subject;
  if found then
    perform weir_private.follow_ttl_column(v_record);
  elsif (weir_private.read_facts(lifecycle, subject)).state = state then
    perform weir_private.adopt(weir_private.read_record(lifecycle, subject, state));
  end if;
end
$$;

-- In a row trigger: the UPDATE changed the ttl column of the row's state. Null if no state has one.
-- Text is compared, since "1 month" equals "30 days" as an interval but ends on another day.
create function weir_private.ttl_edited_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $$
  select string_agg(format(
    '(old.%1$s::text is distinct from new.%1$s::text and %2$s)',
    weir_private.name_sql(name), weir_private.state_is(lifecycle, state, 'new')),
    ' or ' order by state)
  from jsonb_object_keys(lifecycle.definition -> 'states') state,
       weir_private.ttl_column(lifecycle, state) name
  where name is not null
$$;
