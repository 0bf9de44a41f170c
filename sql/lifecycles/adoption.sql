create type weir.adoption_result as (
  last_subject text,
  seen bigint,
  adopted bigint
);

comment on type weir.adoption_result is
'`last_subject` is null once the end of the table is reached.';

-- The subjects that follow one in key order, or with null the first, each with its state.
create function weir_private.subjects_after(
  lifecycle weir_private.lifecycles, after_subject text, how_many bigint
) returns table (subject text, state text) language plpgsql set row_security = off as $$
begin
  perform weir_private.require_fit(lifecycle.lifecycle, lifecycle.revision);
  return query execute format(
    'select t.%1$I::text, %2$s from %3$s t where %4$s order by t.%1$I limit $2',
    lifecycle.key_column, weir_private.state_sql(lifecycle), lifecycle.table_sql,
    case when after_subject is null then 'true' else format(
      't.%I %s $1%s', lifecycle.key_column, replace(lifecycle.key_equals, '.=)', '.>)'),
      lifecycle.key_cast) end
  ) using after_subject, how_many;
end
$$;

-- Whether a row may lack its record or its expiry. One that does not is not even locked.
create function weir_private.needs_adoption(lifecycle text, subject text, state text)
returns boolean language plpgsql as $$
declare
  v_state weir_private.states := weir_private.find_state(lifecycle, state);
  v_record weir_private.records;
begin
  select * into v_record from weir_private.records r
  where r.lifecycle = needs_adoption.lifecycle and r.subject = needs_adoption.subject;
  if v_record.state is distinct from state collate "C" then
    return true;
  elsif v_state.ttl_sql is null and v_state.expires_at is null then
    return v_state.ttl is not null and v_record.expires_at is null;
  elsif weir_private.ttl_column(weir_private.find_lifecycle(lifecycle), state) is null then
    return v_record.expires_at is null;
  end if;
  return weir_private.with_column_expiry(v_record) is distinct from v_record;
end
$$;

-- Gives a locked row the record or expiry that it lacks, and returns whether it lacked any. `state`
-- is null if the row is gone.
create function weir_private.adopt_row(lifecycle text, subject text, state text) returns boolean
language plpgsql as $$
declare
  v_record weir_private.records;
begin
  if state is null then
    return false;
  end if;
  v_record := weir_private.read_record(lifecycle, subject, state);
  if v_record.first_history_id is null then
    perform weir_private.adopt(v_record);
    return true;
  elsif weir_private.follow_ttl_column(v_record) then
    return true;
  end if;
  return weir_private.start_stay(v_record);
end
$$;

create function weir.adopt_subjects(
  lifecycle text, after_subject text default null, batch_size integer default 1000
) returns setof weir.adoption_result language plpgsql rows 1
security definer set search_path = pg_catalog, pg_temp set row_security = off :by_key as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 1000), 1, 10000);
  v_subject text collate "C";
  v_state text collate "C";
  v_result weir.adoption_result;
begin
  v_result.seen := 0;
  v_result.adopted := 0;
  for v_subject, v_state in
    select * from weir_private.subjects_after(v_lifecycle, after_subject, v_size)
  loop
    v_result.last_subject := v_subject;
    v_result.seen := v_result.seen + 1;
    continue when not weir_private.needs_adoption(lifecycle, v_subject, v_state);
    v_state := (weir_private.lock_subject(lifecycle, v_subject, locks => true)).state;
    v_result.adopted :=
      v_result.adopted + weir_private.adopt_row(lifecycle, v_subject, v_state)::integer;
  end loop;

  if v_result.seen < v_size then
    v_result.last_subject := null;
  end if;
  return next v_result;
end
$$;

comment on function weir.adopt_subjects is
'Gives one batch of rows, in key order, the records and expiries that they lack. Pass `last_subject`
back for the next batch, in a new transaction. The sweep does the same by itself.';

-- Adopts one row for the sweep. One that is locked, or that raises an error, is added to `missed`.
create function weir_private.try_adoption(progress weir_private.sweep_progress, subject text)
returns weir_private.sweep_progress language plpgsql as $$
declare
  v_is_locked boolean;
  v_state text collate "C";
  v_detail text;
begin
  begin
    v_is_locked := weir_private.try_lock_subject(progress.lifecycle, subject);
    v_state := (weir_private.read_facts(progress.lifecycle, subject)).state;
    if v_is_locked or v_state is null then
      perform weir_private.adopt_row(progress.lifecycle, subject, v_state);
      return progress;
    end if;
  exception
    when transaction_rollback then
      raise;
    when others or assert_failure then
      get stacked diagnostics v_detail = pg_exception_detail;
      if weir_private.is_table_fault(sqlstate, v_detail) then
        raise;
      end if;
      progress.missed_error := left(format('%s: %s', weir_private.quoted(subject), sqlerrm), 1000);
  end;
  progress.missed := progress.missed || subject;
  progress.retry_missed_at :=
    coalesce(progress.retry_missed_at, weir_private.now() + interval '1 minute');
  return progress;
end
$$;

-- Tries again the rows that were missed.
create function weir_private.adopt_missed(progress weir_private.sweep_progress)
returns weir_private.sweep_progress language plpgsql as $$
declare
  v_missed text[] := progress.missed;
  v_subject text collate "C";
begin
  progress.missed := '{}'::text[];
  progress.missed_error := null;
  progress.retry_missed_at := null;
  foreach v_subject in array v_missed loop
    progress := weir_private.try_adoption(progress, v_subject);
  end loop;
  return progress;
end
$$;

-- Takes the pass up to 250 rows further. It locks at most 50 of them, so that no writer waits long,
-- and the subtransactions fit PostgreSQL's cache of 64. Ending a pass with nothing to adopt is not
-- counted as work.
create function weir_private.adopt_next(
  lifecycle weir_private.lifecycles, inout progress weir_private.sweep_progress,
  out has_worked boolean
) language plpgsql as $$
declare
  v_row record;
  v_seen integer := 0;
  v_tried integer := 0;
begin
  for v_row in select * from weir_private.subjects_after(lifecycle, progress.last_subject, 250) loop
    v_seen := v_seen + 1;
    progress.last_subject := v_row.subject;
    continue when not weir_private.needs_adoption(lifecycle.lifecycle, v_row.subject, v_row.state);
    progress := weir_private.try_adoption(progress, v_row.subject);
    v_tried := v_tried + 1;
    exit when v_tried = 50;
  end loop;
  progress.is_passing := v_seen = 250 or v_tried = 50;
  progress.stepped_at := weir_private.now();
  has_worked := progress.is_passing or v_tried > 0;
end
$$;

-- Whether a step of adoption is due. The pass halts while 1,000 rows are missed, which bounds both
-- that list and the step that tries them again.
create function weir_private.is_adoption_due(progress weir_private.sweep_progress, now timestamptz)
returns boolean language sql immutable
return ((progress).rests_until > now) is not true and (
  (progress).retry_missed_at <= now
  or ((progress).is_passing and cardinality((progress).missed) < 1000));

-- One step of a lifecycle's adoption, unless another sweeper is at it. Says whether it did work.
create function weir_private.step_adoption(lifecycle weir_private.lifecycles, now timestamptz)
returns boolean language plpgsql as $$
declare
  v_progress weir_private.sweep_progress;
  v_step record;
  v_has_worked boolean := true;
begin
  select * into v_progress from weir_private.sweep_progress p
  where p.lifecycle = ($1).lifecycle and weir_private.is_adoption_due(p, now)
  for update skip locked;
  if not found then
    return false;
  elsif v_progress.retry_missed_at <= now then
    v_progress := weir_private.adopt_missed(v_progress);
  else
    v_step := weir_private.adopt_next(lifecycle, v_progress);
    v_progress := v_step.progress;
    v_has_worked := v_step.has_worked;
  end if;
  update weir_private.sweep_progress p
  set is_passing = v_progress.is_passing, last_subject = v_progress.last_subject,
      stepped_at = v_progress.stepped_at, missed = v_progress.missed,
      missed_error = v_progress.missed_error, retry_missed_at = v_progress.retry_missed_at,
      fault = null, faulty_since = null
  where p.lifecycle = v_progress.lifecycle;
  return v_has_worked;
end
$$;

-- One step for the lifecycle whose adoption has waited longest. Says whether it did work.
create function weir_private.sweep_adoption(now timestamptz) returns boolean
language plpgsql set lock_timeout = '10ms' as $$
declare
  v_lifecycle weir_private.lifecycles;
begin
  for v_lifecycle in
    select l.* from weir_private.sweep_progress p
    join weir_private.lifecycles l on l.lifecycle = p.lifecycle
    where l.attached and weir_private.is_adoption_due(p, now)
    order by p.stepped_at
  loop
    begin
      continue when not weir_private.try_lock_table(v_lifecycle);
      if weir_private.step_adoption(v_lifecycle, now) then
        return true;
      end if;
    exception
      when transaction_rollback then
        raise;
      when others then
        perform weir_private.note_fault(v_lifecycle.lifecycle, sqlerrm, rests => true);
    end;
  end loop;
  return false;
end
$$;

-- Whether the rest of the pass may find anything to adopt. It reads a bounded number of rows, and
-- waits for no lock.
create function weir_private.may_have_rows_to_adopt(
  lifecycle weir_private.lifecycles, after_subject text
) returns boolean language plpgsql set lock_timeout = '10ms' as $$
begin
  return (
    select count(*) = 1000 or coalesce(
      bool_or(weir_private.needs_adoption(lifecycle.lifecycle, s.subject, s.state)), false)
    from weir_private.subjects_after(lifecycle, after_subject, 1000) s);
exception when others then
  return false;  -- the table's fault is reported as such
end
$$;
