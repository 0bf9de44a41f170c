-- How a call gets to its key's node. Each function that works on one key first calls its shard's
-- copy, if weir_node.copied_shard finds that here. If not, it goes on with
--   if weir_node.is_elsewhere(key, writes) then return (select weir_node.forward(...))
-- Citus's own delegation is not used. It checks rights on the worker alone, crashes on a null key,
-- can deadlock with its own transaction, and leaves the calls that it skips to another node's
-- clock.
--
-- Left to itself, Citus commits each statement at once in some triggers, or if the caller has
-- turned citus.function_opens_transaction_block off, and a lock would end with its statement. So
-- before a write, the transaction is made a distributed one, which it stays. That takes a write
-- from a query within a query, under that setting.
--
-- Statements on distributed tables are planned each time. Citus can make few generic plans, and
-- 13.2 leaks memory with each run of one.

create or replace function weir_node.begin_distributed(key text) returns void
language plpgsql set "citus.function_opens_transaction_block" = on
set "citus.allow_nested_distributed_execution" = on set plan_cache_mode = force_custom_plan as $$
begin
  delete from weir_node.routes r where r.key = begin_distributed.key;
end
$$;

-- Whether another node holds the key. A null key stays, for its function to refuse.
create or replace function weir_node.is_elsewhere(key text, writes boolean) returns boolean
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
  v_shard bigint;
begin
  -- Citus lets PUBLIC run every function on a new worker.
  if has_function_privilege('public', 'weir_private.level_manage()', 'execute')
     and not pg_has_role(session_user, current_user, 'member') then
    perform weir_private.fail(
      '42501', 'access_denied', 'this node does not have pgweir''s levels; run pgweir distribute');
  elsif key is null then
    return false;
  end if;

  v_shard := get_shard_id_for_distribution_column('weir_node.routes', key);
  perform from pg_dist_placement join pg_dist_local_group using (groupid) where shardid = v_shard;
  if not found then
    return true;
  elsif writes and (get_current_transaction_id()).transaction_number = 0 then
    perform weir_node.begin_distributed(key);
  end if;
  return false;
end
$$;

-- The key's shard, if this node has it and a copy of the code for it. A write first takes the lock
-- that a move of the shard waits for, and only then looks; enlist.sql has the rest of that guard.
create or replace function weir_node.copied_shard(key text, writes boolean) returns bigint
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
  v_shard bigint := get_shard_id_for_distribution_column('weir_node.routes', coalesce(key, ''));
  v_is_locked boolean;
begin
  if to_regnamespace(weir_node.copy_schema(v_shard)) is null then
    return null;
  elsif writes and weir_node.is_answering() is not true then
    v_is_locked := lock_shard_metadata(5, array[v_shard]) is not null;  -- ShareLock
  end if;
  perform from pg_dist_placement join pg_dist_local_group using (groupid) where shardid = v_shard;
  return case when found then v_shard end;
end
$$;

-- The far end of `forward`. Returns the jobs that watches enqueued, and then the call's rows. The
-- planner cannot run it early on the calling node, since `reached` is known only on the shard. It
-- must open no connection, and a caller can have Citus pass on settings that would make it.
create or replace function weir_node.answer(call text, lock_timeout text, reached bigint)
returns text[] language plpgsql
set "citus.enable_local_execution" = on set "citus.task_assignment_policy" = greedy
set lock_timeout = 0 set extra_float_digits = 1 set search_path = pg_catalog, pg_temp
set datestyle = 'ISO' set intervalstyle = 'postgres' as $$
declare
  v_rows text[];
begin
  perform set_config('lock_timeout', lock_timeout, true), set_config('weir.watch_jobs', '[]', true);
  execute format('select array(select (%s)::text)', call) into v_rows;
  v_rows := current_setting('weir.watch_jobs') || v_rows;
  perform set_config('weir.watch_jobs', '', true);
  return v_rows;
end
$$;

-- Whether this runs within `answer`. Any role can set the setting, but not be the installer.
create or replace function weir_node.is_answering() returns boolean
language sql stable
return current_setting('weir.watch_jobs', true) <> '' and session_user = current_user;

-- Runs `call` on the key's node, within this transaction, and returns its rows as text.
create or replace function weir_node.forward(key text, writes boolean, call text) returns text[]
language plpgsql set "citus.function_opens_transaction_block" = on
set "citus.allow_nested_distributed_execution" = on set plan_cache_mode = force_custom_plan as $$
declare
  v_timeout text := current_setting('lock_timeout');
  v_answer text[];
begin
  if weir_node.is_answering() then
    perform weir_private.fail('40001', 'key_moved', 'the key has moved to another node; retry');
  elsif not writes then
    select weir_node.answer(call, v_timeout, count(*)) into v_answer
    from weir_node.routes r where r.key = forward.key;
    return v_answer[2:];
  end if;

  -- With one worker written, Citus would commit it first and in one phase, and a failure could then
  -- keep a charge and lose the caller's rows. A write to a table of Citus's here makes it use two.
  if citus_is_coordinator() then
    delete from weir_node.watch_jobs;
  end if;
  -- This delete tells Citus that the node is written to, so that it is prepared before the commit.
  with written as (delete from weir_node.routes r where r.key = forward.key returning 1)
  select weir_node.answer(call, v_timeout, count(*)) into v_answer from written;
  if v_answer[1] <> '[]' then
    perform weir_private.enqueue_for_watch(j.job, j.args)
    from jsonb_to_recordset(v_answer[1]::jsonb) j (job text, args jsonb);
  end if;
  return v_answer[2:];
end
$$;

create or replace function weir.node_of(key text, out host text, out port integer)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select n.nodename, n.nodeport
  from pg_dist_placement p join pg_dist_node n on n.groupid = p.groupid and n.noderole = 'primary'
  where p.shardid = get_shard_id_for_distribution_column(
    'weir_node.routes', weir_private.valid_key('key', key))
$$;

comment on function weir.node_of is 'The node that holds a credit owner, or a limit''s key.';

create or replace function weir.list_shards()
returns table (lowest_hash integer, host text, port integer)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select s.shardminvalue::integer, n.nodename, n.nodeport
  from pg_dist_shard s join pg_dist_placement p using (shardid)
  join pg_dist_node n on n.groupid = p.groupid and n.noderole = 'primary'
  where s.logicalrelid = 'weir_node.routes'::regclass order by 1
$$;

comment on function weir.list_shards is
'Each shard''s node, in order. A key is in the last whose `lowest_hash` is at most its hashtext.';
