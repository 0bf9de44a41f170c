-- The helpers that Citus needs done another way. None of them decides anything. The comment
-- "for Citus" in a body tells keep_originals that it is not the original.

-- A forwarded call cannot bring a third node into its transaction, so it hands its jobs back.
create or replace function weir_private.enqueue_for_watch(job text, args jsonb) returns void
language plpgsql
set "citus.allow_nested_distributed_execution" = on set plan_cache_mode = force_custom_plan as $$
begin
  if weir_node.is_answering() then
    perform set_config('weir.watch_jobs', (
      current_setting('weir.watch_jobs')::jsonb || jsonb_build_object('job', job, 'args', args)
    )::text, true);
  else
    insert into weir_node.watch_jobs (job, args) values (job, args);
  end if;
end
$$;

create or replace function weir_node.enqueue_watch_job() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  perform weir.enqueue_job(new.job, new.args);
  return null;
end
$$;

do $$
begin
  if not weir_node.is_in_citus('weir_node.watch_jobs') then
    create or replace trigger enqueue before insert on weir_node.watch_jobs
    for each row execute function weir_node.enqueue_watch_job();
  end if;
end
$$;

-- This node's copy of a table that every node has. Citus would take a row lock on the first worker,
-- whichever node asks. The local row will do, since a change to it must get past every copy.
create or replace function weir_node.local_copy(copied regclass) returns text
language plpgsql stable as $$
begin
  return coalesce(
    (select shard_name(logicalrelid, shardid) from pg_dist_shard where logicalrelid = copied),
    copied::text);
end
$$;

create or replace function weir_private.lock_currency(bucket text) returns void
language plpgsql as $$
begin  -- for Citus
  execute format('select from %s where bucket = $1 for key share',
                 weir_node.local_copy('weir_private.credit_currencies')) using bucket;
end
$$;

create or replace function weir_private.lock_plan(plan text) returns void
language plpgsql as $$
begin  -- for Citus
  execute format('select from %s where plan = $1 for key share',
                 weir_node.local_copy('weir_private.plans')) using plan;
end
$$;

create or replace function weir_private.lock_books() returns void
language plpgsql as $$
begin  -- for Citus
  execute format(
    'select from %s for key share', weir_node.local_copy('weir_private.credit_books'));
end
$$;

-- Citus locks rows in one shard at a time, so each window is asked for on its node.
create or replace function weir_private.lock_free_window(rate weir_private.rate_limit)
returns setof weir_private.rate_buckets language plpgsql as $$
begin  -- for Citus
  return query select * from weir_private.rate_buckets b
  where b.key = rate.key and b.per = rate.per for no key update skip locked;
end
$$;

create or replace function weir_private.lock_free_windows(rates weir_private.rate_limit[])
returns weir_private.rate_buckets[] language plpgsql as $$
begin  -- for Citus
  return array(select (select weir_private.lock_free_window(rate)) from unnest(rates) rate);
end
$$;

-- For the same reason, a batch's locks are all left to be taken one by one.
create or replace function weir_private.locks_not_free(locks weir_private.lock[])
returns weir_private.lock[] language plpgsql as $$
begin  -- for Citus
  return locks;
end
$$;

-- One statement for all the windows would lock whole shards.
create or replace function weir_private.save_windows(windows weir_private.rate_buckets[])
returns void language plpgsql as $$
begin  -- for Citus
  perform weir_private.save_window(w) from unnest(windows) w where w.key is not null;
end
$$;

-- Citus locks no rows across shards, and would lock whole shards for this delete.
create or replace function weir_private.sweep_tickets(at timestamptz) returns bigint
language plpgsql set "citus.all_modifications_commutative" = on as $$
declare
  v_before timestamptz := weir_private.forgets_tickets_before(at);
  v_ids text[] := array(
    select ticket_id from weir_private.ticket where expires_at <= v_before
    order by expires_at limit 1000);
begin
  if v_ids <> '{}' then
    delete from weir_private.ticket where ticket_id = any (v_ids) and expires_at <= v_before;
  end if;
  return cardinality(v_ids);
end
$$;
