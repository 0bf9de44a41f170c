-- What `pgweir doctor` reports. Each check returns nothing when all is well.

-- Processes that wait for a lock. Their queries are left out, since the caller may have no right to
-- read them.
create function weir_private.lock_findings() returns setof weir.health_finding
language sql as $$
  select 'locks', 'warning', format(
    'process %s (%s) is blocked by process %s (%s)',
    waiter.pid, waiter.usename, blocker_pid, concat_ws(', ', blocker.usename, blocker.state))
  from pg_stat_activity waiter
  cross join unnest(pg_blocking_pids(waiter.pid)) blocker_pid
  left join pg_stat_activity blocker on blocker.pid = blocker_pid
  where waiter.datname = current_database()
$$;

-- What is wrong on the workers of a Citus cluster. `pgweir distribute` gives it a body.
create function weir_private.node_findings(overdue timestamptz) returns setof weir.health_finding
language plpgsql as $$ begin return; end $$;

create function weir_private.check_health(patience interval, caller name)
returns setof weir.health_finding
language sql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
  select f.*
  from weir_private.add_utc(
         weir_private.now(), -weir_private.valid_duration('patience', patience)) overdue,
       lateral (
         select * from weir_private.sweep_findings(overdue)
         union all
         select * from weir_private.progress_findings(overdue, weir_private.can_manage(caller))
         union all select * from weir_private.clock_findings(patience)
         union all select * from weir_private.queue_findings(overdue)
         union all select * from weir_private.trigger_findings()
         union all select * from weir_private.index_findings()
         union all select * from weir_private.grant_findings()
         union all select * from weir_private.ownership_findings()
         union all select * from weir_private.replication_findings()
         union all select * from weir_private.lock_findings()
         union all select * from weir_private.node_findings(overdue)
       ) f
$$;

create function weir.check_health(patience interval default '5 minutes')
returns setof weir.health_finding language sql
return weir_private.check_health(patience, current_user);

comment on function weir.check_health is
'A row for each thing that needs a look: a stalled sweep or queue, idle triggers, missing quota
indexes, unsafe grants, wrong owners, an unfinished move by logical replication, blocked processes,
entries from the future, and Citus workers that are out of step. Work is stalled once it is
`patience` overdue.';
