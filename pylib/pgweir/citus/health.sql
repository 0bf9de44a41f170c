-- What `pgweir doctor` checks on the workers. Each should have what the coordinator has sent it.

-- This node's clock, and the code and the rights of each object of ours that Citus has shared.
create or replace function weir_node.survey(overdue timestamptz) returns jsonb
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return (
    with shared (name, namespace, code, acl) as (
      select p.oid::regprocedure::text, pronamespace, pg_get_functiondef(p.oid),
             coalesce(proacl, acldefault('f', proowner))
      from pg_proc p join pg_dist_object d on (d.classid, d.objid) = (p.tableoid, p.oid)
      where prokind = 'f' and proname !~ '^_weir_'  -- a lifecycle's never run on a worker
      union all
      select c.oid::regclass::text, relnamespace, coalesce(pg_get_viewdef(c.oid), ''),
             coalesce(relacl, acldefault('r', relowner))
      from pg_class c join pg_dist_object d on (d.classid, d.objid) = (c.tableoid, c.oid)
    )
    select jsonb_build_object(
      'now', v_now,
      'code', jsonb_object_agg(name, md5(code)),
      'rights', jsonb_object_agg(name, array(select item::text from unnest(acl) item order by 1)),
      'is_prepared', has_schema_privilege('public', 'weir_private', 'usage')
        and to_regclass('weir_private.redacting') is not null,
      'uncopied', (select count(*) from weir_node.shards_to_copy() shardid
                   where to_regnamespace(weir_node.copy_schema(shardid)) is null),
      'waits', array(select f.message from weir_private.lock_findings() f),
      'in_doubt', (select count(*) from pg_prepared_xacts
                   where database = current_database() and prepared < overdue))
    from shared where namespace::regnamespace::text ~ '^weir(_caller|_private|_node)?$');
end
$$;

-- The keys that two objects do not have in common, or have with different values.
create or replace function weir_node.differences(ours jsonb, theirs jsonb) returns setof text
language sql immutable as $$
  select key from jsonb_each(ours) o full join jsonb_each(theirs) t using (key)
  where o.value is distinct from t.value
$$;

-- What is wrong with one worker, whose survey was made between `asked_at` and `answered_at`.
create or replace function weir_node.compare(
  ours jsonb, theirs jsonb, asked_at timestamptz, answered_at timestamptz
) returns table (severity text, message text) language sql stable as $$
  select 'problem', format(
    'has other %s than the coordinator for %s object(s), such as %s; run `pgweir distribute`',
    aspect, count(*), min(name))
  from unnest('{code,rights}'::text[]) aspect,
       weir_node.differences(ours -> aspect, theirs -> aspect) name
  group by aspect
  union all
  select 'problem', 'is not set up for levels and redactions; run `pgweir distribute`'
  where not (theirs -> 'is_prepared')::boolean
  union all
  select 'problem', format(
    'has %s transaction(s) in doubt, which keep their locks; run recover_prepared_transactions()',
    theirs -> 'in_doubt')
  where theirs -> 'in_doubt' <> '0'
  union all
  select 'warning', format(
    'lacks the code of %s shard(s), whose calls are slower for it; run `pgweir distribute`',
    theirs -> 'uncopied')
  where theirs -> 'uncopied' <> '0'
  union all
  select 'warning', format(
    'has a clock %s s %s the coordinator''s', round(extract(epoch from skew), 1), direction)
  from (values ((theirs ->> 'now')::timestamptz - answered_at, 'ahead of'),
               (asked_at - (theirs ->> 'now')::timestamptz, 'behind')) skews (skew, direction)
  where skew > interval '1 second'
$$;

create or replace function weir_private.node_findings(overdue timestamptz)
returns setof weir.health_finding language plpgsql as $$
declare
  v_ours jsonb := weir_node.survey(overdue);
  v_command text := format('select weir_node.survey(%L)', weir_private.utc_text(overdue));
  v_asked_at timestamptz := weir_private.now();
  v_worker record;
begin
  for v_worker in
    select format('worker %s:%s ', nodename, nodeport) as name, success, result,
           weir_private.now() as answered_at
    from run_command_on_workers(v_command)
  loop
    if v_worker.success then
      return query
      select 'workers', f.severity, v_worker.name || f.message
      from weir_node.compare(v_ours, v_worker.result::jsonb, v_asked_at, v_worker.answered_at) f
      union all
      select 'locks', 'warning', v_worker.name || 'says that ' || wait
      from jsonb_array_elements_text(v_worker.result::jsonb -> 'waits') wait;
    elsif not weir_node.is_in_citus('weir_private.credit_owners') then
      return query select 'workers', 'problem', v_worker.name || 'has nothing of pgweir yet; run '
        '`pgweir distribute` to its end, or `pgweir migrate` to stay as you were';
    else
      return query select 'workers', 'problem', v_worker.name || 'fails: ' || v_worker.result;
    end if;
  end loop;
end
$$;
