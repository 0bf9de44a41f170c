-- When a limit turns one job away, it is parked at a gate, with a batch of the ready jobs that have
-- its name, queue and limit key. The gate later lets out only as many as the limit has room for, so
-- a backlog is rewritten about twice, however long it waits. Gates only save work: each job still
-- asks the limit itself.

-- How many jobs a limit would admit, and if none, when to ask again. `waits_for` is one of
--   {"rate": key, "max_hits": 5, "per": "1 minute"}
--   {"lease": key, "slots": 1}
--   {"breaker": key, "max_failures": 10}
create function weir_private.room_at_gate(
  waits_for jsonb, at timestamptz, out room bigint, out retry_at timestamptz
) language plpgsql as $$
begin
  if waits_for ? 'rate' then
    select r.remaining, r.retry_at into room, retry_at from weir.check_rate_limit(
      waits_for ->> 'rate', weir_private.whole_number(waits_for, 'max_hits'),
      weir.parse_duration(waits_for ->> 'per')) r;
  elsif waits_for ? 'lease' then
    select l.room, l.retry_at into room, retry_at from weir_private.lease_room(
      waits_for ->> 'lease', coalesce(weir_private.whole_number(waits_for, 'slots'), 1),
      weir_private.now_for(waits_for ->> 'lease')) l;
  elsif waits_for ? 'breaker' then
    select case when b.ok then 1000 else 0 end, b.retry_at into room, retry_at
    from weir.check_breaker(
      waits_for ->> 'breaker', weir_private.whole_number(waits_for, 'max_failures')) b;
  else
    perform weir_private.bad_argument(
      'invalid_waits_for', 'waits_for must name a rate, a lease or a breaker');
  end if;
  -- A lease may be released early, and an operator may reset any limit.
  retry_at := least(retry_at, at + case when waits_for ? 'lease' then interval '1 second'
                                        else interval '1 minute' end);
end
$$;

-- Locks the first `max_jobs` of a gate's parked or ready jobs, and returns their ids.
create function weir_private.lock_jobs_at_gate(
  gate weir_private.job_gates, in_phase weir_private.job_phase, max_jobs bigint
) returns bigint[] language plpgsql as $$
begin
  -- A plan that knew the phase could read all the ready jobs of this name, whatever their limit
  -- key. With the phase as a parameter, only the index by limit fits.
  return array(
    select j.job_id from weir_private.jobs j
    where (j.job, j.limit_key, j.queue, j.phase) = (gate.job, gate.limit_key, gate.queue, in_phase)
      and j.phase in ('parked', 'ready')
    order by j.priority desc, j.run_at, j.job_id limit max_jobs for update skip locked);
end
$$;

-- Creates or updates the gate for a limit that has refused a job, and parks up to `max_jobs` ready
-- jobs there. The gate's row stays locked, so nobody deletes it while jobs join it.
create function weir_private.close_gate(
  job text, limit_key text, queue text, waits_for jsonb, max_jobs bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(waits_for, at);
  v_gate weir_private.job_gates;
  v_ids bigint[];
begin
  insert into weir_private.job_gates as g (job, limit_key, queue, waits_for, opens_at)
  values (job, weir_private.valid_key('limit_key', limit_key), queue, waits_for,
          case when v_limit.room > 0 then at else v_limit.retry_at end)
  on conflict on constraint job_gates_pkey do update
    set waits_for = excluded.waits_for, opens_at = excluded.opens_at
  returning * into v_gate;
  v_ids := weir_private.lock_jobs_at_gate(v_gate, 'ready', max_jobs);
  update weir_private.jobs j set phase = 'parked' where j.job_id = any (v_ids);
end
$$;

-- Lets out as many parked jobs as the limit has room for, up to `max_jobs`, and returns how many.
-- Then it sets the next look, or deletes the gate if it is empty. The caller has locked the gate.
create function weir_private.open_gate(gate weir_private.job_gates, max_jobs bigint, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_limit record := weir_private.room_at_gate(gate.waits_for, at);
  v_ids bigint[] := weir_private.lock_jobs_at_gate(gate, 'parked', least(v_limit.room, max_jobs));
begin
  update weir_private.jobs j set phase = weir_private.waiting_phase(j.run_at, at)
  where j.job_id = any (v_ids);

  -- The pause gives the jobs just let out time to take the room that was counted for them.
  update weir_private.job_gates g
  set opens_at = case when v_limit.room > 0 then at + interval '0.1 seconds'
                      else v_limit.retry_at end
  where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue)
    and exists (
      select from weir_private.jobs j
      where (j.job, j.limit_key, j.queue, j.phase) = (g.job, g.limit_key, g.queue, 'parked'));
  if not found then
    delete from weir_private.job_gates g
    where (g.job, g.limit_key, g.queue) = (gate.job, gate.limit_key, gate.queue);
  end if;
  return cardinality(v_ids);
end
$$;

create function weir.unlabelled_jobs(job text, max_jobs integer default 1000)
returns table (job_id bigint, args jsonb)
language sql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
  -- Every parked job has a limit key. Naming both phases keeps the plan off the index of ready
  -- jobs, where it would read past those that are labelled.
  select j.job_id, j.args from weir_private.jobs j
  where j.job = weir_private.valid_name('job', unlabelled_jobs.job) and j.limit_key is null
    and j.phase in ('parked', 'ready')
  limit weir_private.valid_number('max_jobs', max_jobs, 1, 10000)
$$;

comment on function weir.unlabelled_jobs is
'Due jobs of one name that have no `limit_key`, for a worker to pass to weir.label_jobs.';

create function weir.label_jobs(labels jsonb) returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_label record;
  v_count bigint := 0;
begin
  for v_label in
    select j.job_id, weir_private.valid_key('limit_key', l.limit_key) as limit_key,
           exists (select from weir_private.job_gates g
                   where (g.job, g.limit_key, g.queue) = (j.job, l.limit_key, j.queue)
                   for no key update skip locked) as gated
    from (
      select weir_private.whole_number(item, 'job_id') as job_id, item ->> 'limit_key' as limit_key
      from jsonb_array_elements(weir_private.valid_batch('labels', labels)) item) l
    -- Without the limit, a cached plan could look for each id in the index of ready jobs.
    cross join lateral (
      select j.job_id, j.job, j.queue, j.phase from weir_private.jobs j where j.job_id = l.job_id
      limit 1 for update skip locked) j
    where j.phase = 'ready'
  loop
    update weir_private.jobs j
    set limit_key = v_label.limit_key,
        phase = case when v_label.gated then 'parked' else j.phase end
    where j.job_id = v_label.job_id;
    v_count := v_count + 1;
  end loop;
  return v_count;
end
$$;

comment on function weir.label_jobs is
'Takes objects with `job_id` and `limit_key`, and returns how many due jobs it labelled. Those whose
limit is reached now wait for it without being claimed.';
