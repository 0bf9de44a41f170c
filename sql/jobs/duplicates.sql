-- Folding an enqueue into a waiting job with the same dedupe key.

-- Returns what to do with a duplicate, or raises if it is unknown or there is no key to go by.
create function weir_private.valid_on_duplicate(on_duplicate text, dedupe_key text) returns text
language plpgsql as $$
begin
  if on_duplicate not in ('keep', 'replace', 'debounce') then
    perform weir_private.bad_argument('invalid_on_duplicate', format(
      'on_duplicate must be keep, replace or debounce, not %s', weir_private.quoted(on_duplicate)));
  elsif on_duplicate <> 'keep' and dedupe_key is null then
    perform weir_private.bad_argument(
      'invalid_on_duplicate', format('on_duplicate is %s, which needs a dedupe_key', on_duplicate));
  end if;
  return coalesce(on_duplicate, 'keep');
end
$$;

-- Each role has its own dedupe keys, or one could rewrite, put off or stand in for another's job.
-- A job from before format 3 belongs to no role, and shares its key with all.
create function weir_private.share_keys(one_role text, other_role text) returns boolean
language sql immutable
return (one_role = other_role) is not false;

-- Folds a new job into its twin, the waiting job with its name, role and dedupe key, and returns
-- the twin's id, or null if there is none. The twin stays locked, which keeps workers off it until
-- the caller's changes are there for it to see.
create function weir_private.fold_job(new weir_private.jobs, on_duplicate text, at timestamptz)
returns bigint language plpgsql as $$
declare
  v_twin weir_private.jobs;
begin
  -- Callers that would change nothing share the lock, and so need not wait for one another.
  if on_duplicate = 'keep' then
    select j.job_id into v_twin.job_id from weir_private.jobs j
    where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
      and weir_private.share_keys(j.belongs_to, new.belongs_to)
      and j.run_at <= new.run_at and j.priority >= new.priority
    limit 1 for share;
    if found then
      return v_twin.job_id;
    end if;
  end if;

  -- A job that came back from a run may wait beside a newer twin. The newer one takes the change.
  select * into v_twin from weir_private.jobs j
  where j.dedupe_key = new.dedupe_key and j.job = new.job and j.phase <= 'ready'
    and weir_private.share_keys(j.belongs_to, new.belongs_to)
  order by j.claim limit 1 for no key update;
  if not found then
    return null;
  end if;

  if on_duplicate <> 'debounce' then
    new.run_at := least(new.run_at, v_twin.run_at);
  end if;
  if on_duplicate <> 'keep' then
    -- The attempts that were spent, and the limit that was met, belong to the old arguments.
    v_twin.args := new.args;
    v_twin.arg_notes := new.arg_notes;
    v_twin.attempts := 0;
    v_twin.limit_key := new.limit_key;
    v_twin.replaced_at := at;
  end if;
  update weir_private.jobs j
  set args = v_twin.args, attempts = v_twin.attempts, limit_key = v_twin.limit_key,
      run_at = new.run_at, priority = greatest(j.priority, new.priority),
      replaced_at = v_twin.replaced_at, arg_notes = v_twin.arg_notes,
      phase = case when j.phase = 'parked' and j.limit_key = v_twin.limit_key then j.phase
                   else weir_private.waiting_phase(new.run_at, at) end
  where j.job_id = v_twin.job_id;
  return v_twin.job_id;
end
$$;
