-- Takes the locks that the missing steps declare, before anything changes. Callers queue behind a
-- lock that is asked for, so a try gives all its locks back within 0.8 seconds: before any caller
-- looks for a deadlock, and is failed for it. The tries last about twelve seconds in all. A caller
-- with a lock_timeout gets one try.
do $$
declare
  v_wanted jsonb := $wanted$[]$wanted$;  -- filled in by scripts.py
  v_timeout text := current_setting('lock_timeout');
  v_tries_ms integer[] := '{50, 100, 200, 400, 800, 800, 800, 800, 800, 800, 800}';
  v_is_distributed boolean := to_regclass('weir_node.routes') is not null;
  v_gives_up_at timestamptz;
  v_lock record;
begin
  perform weir_private.require_read_committed('upgrading pgweir');
  select coalesce(jsonb_agg(w), '[]') into v_wanted from jsonb_array_elements(v_wanted) w
  where (w -> 'version')::integer > current_setting('pgweir.old_version')::integer;
  if v_is_distributed and v_wanted <> '[]' then
    v_wanted := v_wanted || '[{"relation": "weir_node.watch_jobs", "mode": "access exclusive"},
                              {"relation": "weir_node.routes", "mode": "access exclusive"}]';
  end if;
  perform set_config(
    'pgweir.recompiles', (v_wanted @> '[{"relation": "governed tables"}]')::text, true);

  -- Citus would cancel a try that had reached its workers, for a deadlock that it is about to end.
  perform set_config('citus.enable_ddl_propagation', 'off', true) where v_is_distributed;
  for try in 1 .. cardinality(v_tries_ms) loop
    v_gives_up_at := clock_timestamp() + v_tries_ms[try] * interval '1 ms';
    begin
      -- In the order that calls take them.
      for v_lock in
        select c.oid::regclass as relation, c.relkind, min(w.mode) as mode
        from jsonb_to_recordset(v_wanted) w (relation text, mode text)
        left join weir_private.lifecycles l on w.relation = 'governed tables' and l.attached
        join pg_class c on c.oid = to_regclass(
          case w.relation when 'governed tables' then l.table_sql else w.relation end)
        group by c.oid, c.relnamespace, c.relkind, c.relname
        order by c.relnamespace::regnamespace::text ~ '^weir_(private|node)$', c.relkind = 'r',
                 array_position(
                   '{records,quota_locks,tickets,watch_jobs,routes,credit_owners,rate_buckets,'
                   'lease_keys}',
                   c.relname::text),
                 c.relname
      loop
        execute format('set local lock_timeout = %L', coalesce(nullif(v_timeout, '0'), greatest(
          1, ceil(1000 * extract(epoch from v_gives_up_at - clock_timestamp())))::text));
        execute format(case
          -- LOCK on a view would also lock the catalogs under it.
          when v_lock.relkind = 'v' then 'alter view %s reset (check_option)'
          -- Citus cannot give up a wait on a worker, so first the coordinator's callers must end.
          when v_is_distributed then 'select lock_relation_if_exists(%L, upper(%L))'
          else 'lock table %s in %s mode'
        end, v_lock.relation, v_lock.mode);
      end loop;
      execute format('set local lock_timeout = %L', v_timeout);
      exit;
    exception when lock_not_available or deadlock_detected then
      if v_timeout <> '0' or try = cardinality(v_tries_ms) then
        raise exception
          'pgweir was not upgraded: another transaction keeps % in use; try again once it has '
          'ended', v_lock.relation
        using errcode = '55P03', detail = '{"code": "lock_timeout"}';
      end if;
      perform pg_sleep(v_tries_ms[try] / 1000.0);
    end;
  end loop;

  perform set_config('citus.enable_ddl_propagation', 'on', true) where v_is_distributed;
  for v_lock in
    select relation, mode from jsonb_to_recordset(v_wanted) w (relation text, mode text)
    join pg_class c on c.oid = to_regclass(nullif(relation, 'governed tables')) and relkind = 'r'
    where v_is_distributed order by relation !~ 'credit_owners', relation
  loop
    execute format('lock table %s in %s mode', v_lock.relation, v_lock.mode);  -- on the workers
  end loop;

  -- An earlier upgrade's leftovers may have names that this one needs.
  if to_regproc('weir_private.drop_leftovers') is not null then
    perform weir_private.drop_leftovers(at_once => true);
  end if;
end
$$;
