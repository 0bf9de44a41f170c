-- The checks of health.sql that find a database which is set up wrongly.

-- Owners with an entry from the future. On Citus, a worker that is down is left to node_findings.
create function weir_private.clock_findings(patience interval) returns setof weir.health_finding
language plpgsql as $$
declare
  v_limit timestamptz := weir_private.add_utc(weir_private.now(), patience);
begin
  return query
  select 'clock', 'warning', format(
    '%s owner(s), such as %s, wrote while the clock was ahead; until %s their entries bear that '
    'time, and their holds do not lapse', count(*), weir_private.quoted(min(o.owner)),
    weir_private.utc_text(max(o.at))) collate "default"
  from (select e.owner, max(e.created_at) as at from weir_private.credit_entries e
        where e.created_at > v_limit group by e.owner) o
  having count(*) > 0;
exception when connection_failure then
  return;
end
$$;

-- Lifecycles that are not being enforced, and append-only triggers that are disabled.
create function weir_private.trigger_findings() returns setof weir.health_finding
language sql as $$
  select 'triggers', 'problem', message
  from weir_private.lifecycles l, weir_private.misfit(l) message
  where l.attached and message is not null
  union all
  select 'triggers',
         case when t.is_missing and t.relation <> to_regclass(l.table_sql) then 'warning'
              else 'problem' end,
         format('trigger %s on %s is %s; define lifecycle %s again', t.name, t.relation,
                case when t.is_missing then 'missing' else 'disabled' end, l.lifecycle)
  from weir_private.lifecycles l, weir_private.idle_triggers(l) t
  where l.attached and weir_private.misfit(l) is null
  union all
  select 'triggers', 'problem', weir_private.lost_message(lost)
  from weir_private.lost_lifecycles() lost where not weir_private.is_subscriber()
  union all
  select 'triggers', 'problem', format('lifecycle %s, at %s: %s', l.lifecycle, p.path, p.message)
  from weir_private.lifecycles l, weir_private.family_problems(l.definition) p where l.attached
  union all
  select 'triggers', 'warning', format('lifecycle %s is detached', lifecycle)
  from weir_private.lifecycles where not attached
  union all
  select 'triggers', 'problem', format('trigger %s on %s is disabled', tgname, tgrelid::regclass)
  from pg_trigger
  where tgfoid = 'weir_private.refuse_rewrite'::regproc and tgenabled not in ('O', 'A')
$$;

-- Quotas that have no index to count by.
create function weir_private.index_findings() returns setof weir.health_finding
language sql as $$
  select distinct 'indexes', 'warning',
         format('a quota of lifecycle %s has no index to count by; run: %s', l.lifecycle, fix)
  from weir_private.lifecycles l, weir_private.quotas_of(l.lifecycle) q,
       weir_private.missing_index(l, q.quota) fix
  where fix is not null
$$;

-- Rights of PUBLIC, and roles with a level that could forge records.
create function weir_private.grant_findings() returns setof weir.health_finding
language sql as $$
  select 'grants', 'problem', format(
    'PUBLIC has rights on %s object(s), such as %s; weir.reset_access() removes them',
    count(*), min(object))
  from weir_private.granted where grantee = 0 having count(*) > 0
  union all
  select distinct 'grants', 'problem',
         format(
           'role %s has a level and can reach schema weir_private, so it could forge records', r)
  from weir.access_levels a, weir_private.roles_that_could_forge(a.role) r
$$;

-- Objects of ours that are not the installing role's, as after an upgrade by one of its members,
-- and tables with a lifecycle that it may not read in full.
create function weir_private.ownership_findings() returns setof weir.health_finding
language sql as $$
  select 'ownership', 'problem', format(
    '%s object(s) belong to role %s and not to the installing role, such as %s; run '
    '`pgweir migrate`', count(*), o.owner::regrole, min(pg_describe_object(o.classid, o.objid, 0)))
  from weir_private.belongings o
  where o.owner <> (select nspowner from pg_namespace where nspname = 'weir')
  group by o.owner
  union all
  select 'ownership', 'problem', format(
    'the installing role %s may not select from %s, the table of lifecycle %s',
    n.nspowner::regrole, l.table_sql, l.lifecycle)
  from weir_private.lifecycles l, pg_namespace n
  where n.nspname = 'weir' and l.attached
    and not has_any_column_privilege(n.nspowner, to_regclass(l.table_sql), 'select')
  union all
  select 'ownership', 'problem', format(
    'row-level security on %s applies to the installing role %I, so lifecycle %s cannot work; give '
    'that role BYPASSRLS', l.table_sql, current_user, l.lifecycle)
  from weir_private.lifecycles l where l.attached and row_security_active(to_regclass(l.table_sql))
$$;

-- What a move has left undone, and sequences that are behind.
create function weir_private.replication_findings() returns setof weir.health_finding
language sql as $$
  select 'replication', 'problem',
         format('sequence %s would repeat ids; weir.skip_used_ids() moves it on', ids)
  from weir_private.sequences_behind() ids
  union all
  select 'replication', 'warning',
         'this database is a subscriber; send it no calls, and run no worker or sweep on it, '
         'until the subscription is dropped'
  where weir_private.is_subscriber()
  union all
  select 'replication', 'problem',
         format('%s table(s) %s, such as %s', count(*), fault, min(relation::text))
  from (
    select oid::regclass from pg_class
    where relnamespace = 'weir_private'::regnamespace and relkind = 'r'
    union
    select to_regclass(table_sql) from weir_private.lifecycles where attached
  ) needed (relation), lateral (
    -- A partitioned table may be subscribed to as a whole, or by its partitions.
    select case when count(*) = 0 then 'are in no subscription'
                when bool_or(srsubstate not in ('s', 'r')) then 'are not copied yet' end
    from pg_subscription_rel
    where srrelid = relation or srrelid in (select weir_private.descendants(relation))
  ) state (fault)
  where weir_private.is_subscriber() and relation is not null and fault is not null
  group by fault
  union all
  select 'replication', 'problem', format(
    'lifecycle %s was defined again after the schema was copied; run `pgweir migrate` once the '
    'subscription is dropped', lifecycle)
  from weir_private.stale_lifecycles()
$$;
