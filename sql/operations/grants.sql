-- Every grant on anything of ours, other than its owner's. Grantee 0 is PUBLIC.
create view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_caller', 'weir_private', 'weir_node')
),

objects (object, owner, acl) as (
  select 'schema ' || nspname, nspowner, nspacl from schemas
  union all
  select 'table ' || c.oid::regclass, c.relowner, c.relacl
  from pg_class as c inner join schemas as s on c.relnamespace = s.oid
  union all
  select
    'routine ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner))
  from pg_proc as p inner join schemas as s on p.pronamespace = s.oid
)

select distinct objects.object, item.grantee
from objects, aclexplode(objects.acl) as item
where item.grantee <> objects.owner;

create view weir.access_levels as
select distinct on (item.grantee) pg_get_userbyid(item.grantee)::text as role, levels.level
from weir_private.levels
inner join pg_proc as marker on marker.proname = 'level_' || levels.level
cross join aclexplode(marker.proacl) as item
where marker.pronamespace = 'weir_private'::regnamespace
  and item.grantee not in (0, marker.proowner)
order by item.grantee asc, levels.rank desc;

comment on view weir.access_levels is 'The roles that weir.grant_access has given a level.';

-- Takes away every grant on anything of ours, PUBLIC's default right to execute included.
create function weir_private.revoke_all_access() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  for v_grant in select * from weir_private.granted loop
    execute format(
      'revoke all on %s from %s cascade', v_grant.object,
      case v_grant.grantee when 0 then 'public' else v_grant.grantee::regrole::text end);
  end loop;
end
$$;

-- What every level also needs on Citus. `pgweir distribute` gives it a body.
create function weir_private.node_privileges() returns setof text
language plpgsql stable as $$ begin return; end $$;

-- A level's public functions and views, and the private functions that these call with the caller's
-- rights. Such calls are bound when the function or view is created, so the role needs EXECUTE on
-- them but no USAGE on weir_private: it can run them only as we composed them, and never name one.
create function weir_private.privileges_of(level text) returns setof text
language sql stable as $$
  with recursive names as (
    select a.name from weir_private.public_access a, weir_private.levels l
    where l.level = privileges_of.level and a.rank <= l.rank
  ), views as (
    select c.oid from pg_class c join names on names.name = c.relname
    where c.relnamespace = 'weir'::regnamespace and c.relkind = 'v'
  ), reached (catalog, oid) as (
    select 'pg_class'::regclass::oid, oid from views
    union
    select p.tableoid, p.oid from pg_proc p join names on p.proname in (name, 'try_' || name)
    where p.pronamespace in ('weir'::regnamespace, 'weir_caller'::regnamespace)
    union
    select d.refclassid, d.refobjid
    from reached, lateral (
      select tableoid, oid from pg_rewrite
      where reached.catalog = 'pg_class'::regclass and ev_class = reached.oid
      union all
      select tableoid, oid from pg_proc
      where reached.catalog = 'pg_proc'::regclass and oid = reached.oid and not prosecdef
    ) body (catalog, oid)
    join pg_depend d on d.classid = body.catalog and d.objid = body.oid
  )
  values ('usage on schema weir')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from reached
  where catalog = 'pg_proc'::regclass
  union all
  select * from (
    values ('usage on schema weir_caller'), ('execute on routine weir_caller.require_fit')
    union all select * from weir_private.node_privileges()
  ) for_calls
  where level <> 'monitor'
$$;

-- Grants each role what its level allows, and removes every other grant. `levels` maps the names of
-- roles to new levels, or to null for none. Every upgrade ends with this, so that levels cover new
-- functions.
create function weir_private.reset_access(levels jsonb default '{}') returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  perform weir_private.lock_configuration();
  select coalesce(jsonb_object_agg(role, level), '{}') || levels into levels
  from weir.access_levels;
  perform weir_private.revoke_all_access();
  for v_grant in
    select l.key as role, privilege
    from jsonb_each_text(jsonb_strip_nulls(levels)) l, weir_private.privileges_of(l.value) privilege
  loop
    execute format('grant %s to %I', v_grant.privilege, v_grant.role);
  end loop;
end
$$;

-- Roles that hold the rights of `role` and can name private functions too, as members of
-- pg_read_all_data can. They could call the steps of a transition with forged arguments.
create function weir_private.roles_that_could_forge(role text) returns setof name
language sql stable as $$
  select r.rolname
  from pg_roles r, pg_namespace n
  where n.nspname = 'weir_private'
    and pg_has_role(r.oid, role::name, 'usage')
    and has_schema_privilege(r.oid, n.oid, 'usage')
    and not pg_has_role(r.oid, n.nspowner, 'member')
$$;

-- Returns the role's name, or raises if there is no such role.
create function weir_private.valid_role(role text) returns text
language plpgsql as $$
begin
  if not exists (select from pg_roles where rolname = weir_private.valid_name('role', role)) then
    perform weir_private.bad_argument(
      'unknown_role', format('role %s does not exist', weir_private.quoted(role)));
  end if;
  return role;
end
$$;

create function weir.grant_access(role text, level text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_unsafe text;
begin
  if level is null or level not in (select l.level from weir_private.levels l) then
    perform weir_private.bad_argument(
      'unknown_level',
      format('level must be monitor, read, use or manage, not %s', weir_private.quoted(level)));
  end if;
  perform weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), level));

  v_unsafe := (select min(unsafe) from weir_private.roles_that_could_forge(role) unsafe);
  if v_unsafe is not null then
    perform weir_private.bad_argument(
      'unsafe_role',
      format('role %s can reach schema weir_private, as members of pg_read_all_data and '
             'pg_write_all_data can, so a level would let it forge records',
             weir_private.quoted(v_unsafe)),
      jsonb_build_object('role', v_unsafe));
  end if;
end
$$;

comment on function weir.grant_access is
'Sets a role''s level to monitor, read, use or manage; each includes the one before. Levels survive
upgrades. Any other grant on pgweir''s objects is removed.';

create function weir.reset_access() returns void
language sql as $$ select weir_private.reset_access() $$;

comment on function weir.reset_access is
'Makes the grants on pgweir''s objects match the roles'' levels, and removes all others. It takes
away the rights that a restore with --no-acl gives to PUBLIC, as weir.grant_access also does.';

create function weir.revoke_access(role text) returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), null))
$$;

comment on function weir.revoke_access is 'Takes a role''s level away.';
