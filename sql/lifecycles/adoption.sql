create type weir.adoption_result as (
  last_subject text,
  seen bigint,
  adopted bigint
);

comment on type weir.adoption_result is
'`last_subject` is null once the end of the table is reached.';

-- Gives one row the record or expiry that it lacks, and returns whether it lacked any. It waits for
-- the row's lock.
create function weir_private.adopt_row(lifecycle text, subject text) returns boolean
language plpgsql as $$
declare
  v_state text collate "C" := (weir_private.lock_subject(lifecycle, subject, locks => true)).state;
  v_record weir_private.records;
begin
  if v_state is null then
    return false;
  end if;
  v_record := weir_private.read_record(lifecycle, subject, v_state);
  if v_record.first_history_id is not null then
    return weir_private.start_stay(v_record);
  end if;
  perform weir_private.adopt(v_record);
  return true;
end
$$;

create function weir.adopt_subjects(
  lifecycle text, after_subject text default null, batch_size integer default 1000
) returns setof weir.adoption_result language plpgsql rows 1
security definer set search_path = pg_catalog, pg_temp set row_security = off
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle);
  v_size bigint := weir_private.valid_number('batch_size', coalesce(batch_size, 1000), 1, 10000);
  v_subject text collate "C";
  v_state text collate "C";
  v_result weir.adoption_result;
begin
  v_result.seen := 0;
  v_result.adopted := 0;
  for v_subject, v_state in execute format(
    'select t.%1$I::text, %2$s from %3$s t '
    'where %4$s order by t.%1$I limit $2',
    v_lifecycle.key_column, weir_private.state_sql(v_lifecycle), v_lifecycle.table_sql,
    case when after_subject is null then 'true' else format(
      't.%I %s $1%s', v_lifecycle.key_column, replace(v_lifecycle.key_equals, '.=)', '.>)'),
      v_lifecycle.key_cast) end
  ) using after_subject, v_size loop
    v_result.last_subject := v_subject;
    v_result.seen := v_result.seen + 1;
    -- Rows that are in order already are not even locked.
    continue when exists (
      select from weir_private.records r
      left join weir_private.states s on s.lifecycle = r.lifecycle and s.state = r.state
      where r.lifecycle = v_lifecycle.lifecycle and r.subject = v_subject
        and r.state = v_state and (r.expires_at is not null or s.expires_via is null));
    v_result.adopted := v_result.adopted
      + weir_private.adopt_row(v_lifecycle.lifecycle, v_subject)::integer;
  end loop;

  if v_result.seen < v_size then
    v_result.last_subject := null;
  end if;
  return next v_result;
end
$$;

comment on function weir.adopt_subjects is
'Gives one batch of rows, in key order, the records and expiries that they lack. Pass `last_subject`
back for the next batch, in a new transaction.';
