-- Jobs that are given as JSON: in a batch, or for a schedule or a group to enqueue later.

-- One object of a JSON batch as a job, which valid_job has yet to check.
create function weir_private.parse_job(item jsonb) returns weir_private.jobs
language plpgsql as $$
declare
  v_job weir_private.jobs;
begin
  item := weir_private.valid_item(item, array[
    'job', 'args', 'queue', 'priority', 'run_at', 'max_attempts', 'dedupe_key', 'backoff',
    'limit_key', 'on_duplicate', 'group_id', 'arg_notes']);
  v_job :=
    jsonb_populate_record(v_job, item - '{priority,max_attempts,backoff,group_id}'::text[]);
  v_job.group_id := weir_private.whole_number(item, 'group_id');
  v_job.priority := weir_private.whole_number(item, 'priority');
  v_job.max_attempts := weir_private.whole_number(item, 'max_attempts');
  if item ->> 'backoff' is not null then
    v_job.backoff := weir.parse_duration(item ->> 'backoff');
  end if;
  return v_job;
end
$$;

-- Returns an object that a schedule or a group is to enqueue later, or raises if that would fail.
create function weir_private.valid_later_job(item jsonb, refused text[] default '{}') returns jsonb
language plpgsql as $$
begin
  perform weir_private.valid_job(weir_private.parse_job(item), weir_private.now()),
          weir_private.valid_on_duplicate(item ->> 'on_duplicate', item ->> 'dedupe_key');
  perform weir_private.bad_argument(
    'invalid_value', format('%s cannot be set for a job that a schedule or group enqueues', key),
    jsonb_build_object('argument', key))
  from unnest(refused || '{run_at,group_id}') key where item ->> key is not null;
  return item;
end
$$;

create function weir_private.enqueue_jobs(jobs jsonb, caller name) returns setof weir.enqueue_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set timezone = 'UTC' set datestyle = 'ISO, YMD' :by_key as $$
declare
  v_now timestamptz := weir_private.now();
  v_role text := weir_private.level_holder(caller);
  v_item jsonb;
  v_job weir_private.jobs;
  v_place integer;
  v_detail text;
begin
  for v_item in select * from jsonb_array_elements(weir_private.valid_batch('jobs', jobs)) loop
    v_place := coalesce(v_place, 0) + 1;
    v_job := weir_private.parse_job(v_item);
    v_job.belongs_to := v_role;
    return next weir_private.insert_job(v_job, v_now, v_item ->> 'on_duplicate');
  end loop;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('job', v_place, sqlstate, sqlerrm, v_detail);
end
$$;

create function weir.enqueue_jobs(jobs jsonb) returns setof weir.enqueue_result language sql
return weir_private.enqueue_jobs(jobs, current_user);

comment on function weir.enqueue_jobs is
'Adds up to 10,000 jobs, each an object with the arguments of weir.enqueue_job. Returns a row for
each, in order.';
