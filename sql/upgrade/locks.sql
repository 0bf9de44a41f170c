-- Takes every lock that the upgrade needs, before it changes anything. Callers queue behind a lock
-- that is asked for, so each try is short, and gives all its locks back if it fails. The tries last
-- about twelve seconds in all, unless the caller has a lock_timeout, which allows one try.
do $$
declare
  v_timeout text := pg_catalog.current_setting('lock_timeout');
  v_waits_ms integer[] := '{50, 100, 200, 400, 800, 1600, 3200}';
  v_lock record;
begin
  if pg_catalog.current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
    raise exception 'upgrading pgweir needs a READ COMMITTED transaction'
    using errcode = '22023', detail = '{"code": "needs_read_committed"}';
  end if;

  for v_try in 1 .. pg_catalog.cardinality(v_waits_ms) loop
    begin
      perform pg_catalog.set_config(
        'lock_timeout', coalesce(nullif(v_timeout, '0'), v_waits_ms[v_try]::text), true);
      -- In the order that calls take them. LOCK on a view would also lock the catalogs under it.
      for v_lock in
        select c.oid::regclass as relation, case
          when c.relkind = 'v' then 'alter view %s reset (check_option)'
          else 'lock table %s'
        end as statement
        from pg_catalog.pg_class c
        where (c.relnamespace::regnamespace::text in ('weir', 'weir_private')
               and c.relkind in ('r', 'v'))
           or c.oid in (
             select pg_catalog.to_regclass(table_name) from weir.lifecycles where attached)
        order by c.relnamespace = 'weir_private'::regnamespace, c.relkind = 'r',
                 pg_catalog.array_position(
                   '{records,quota_locks,credit_owners,rate_buckets,lease_keys}', c.relname::text),
                 c.relname
      loop
        execute pg_catalog.format(v_lock.statement, v_lock.relation);
      end loop;
      perform pg_catalog.set_config('lock_timeout', v_timeout, true);
      return;
    exception when lock_not_available or deadlock_detected then
      exit when v_timeout <> '0' or v_try = pg_catalog.cardinality(v_waits_ms);
      perform pg_catalog.pg_sleep(v_waits_ms[v_try] / 1000.0);
    end;
  end loop;
  raise exception
    'pgweir was not upgraded: another transaction keeps % in use; try again once it has ended',
    v_lock.relation
  using errcode = '55P03', detail = '{"code": "lock_timeout"}';
end
$$;
