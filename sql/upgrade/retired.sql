-- Drops the retired code. CASCADE would take along whatever else still depends on it, which by now
-- can only be the user's, so any such object fails the upgrade first.
do $$
declare
  v_schema oid := 'weir_retired'::regnamespace;
  v_obstacles text;
  v_messages text := pg_catalog.current_setting('client_min_messages');
begin
  with recursive retired (classid, objid) as (
    select d.classid, d.objid from pg_catalog.pg_depend d
    where d.refclassid = 'pg_catalog.pg_namespace'::regclass and d.refobjid = v_schema
    union
    select d.classid, d.objid
    from retired r
    join pg_catalog.pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
    where d.deptype in ('a', 'i')
  )
  select pg_catalog.string_agg(distinct pg_catalog.format(
    E'\n  %s uses %s',
    pg_catalog.regexp_replace(
      pg_catalog.pg_describe_object(d.classid, d.objid, d.objsubid), '^rule _RETURN on ', ''),
    pg_catalog.replace(
      pg_catalog.pg_describe_object(d.refclassid, d.refobjid, 0), 'weir_retired.', '')), '')
  into v_obstacles
  from retired r
  join pg_catalog.pg_depend d on (d.refclassid, d.refobjid) = (r.classid, r.objid)
  where (d.classid, d.objid) not in (select * from retired);

  if v_obstacles is not null then
    raise exception
      'pgweir was not upgraded, since these objects use parts of it that must be made anew; '
      'drop them, upgrade, and create them again:%', v_obstacles
    using errcode = '2BP01', detail = '{"code": "upgrade_blocked"}';
  end if;

  perform pg_catalog.set_config('client_min_messages', 'warning', true);
  drop schema weir_retired cascade;
  perform pg_catalog.set_config('client_min_messages', v_messages, true);
end
$$;
