-- A role holds a level if it may execute that level's marker. Keeping levels in PostgreSQL's own
-- grants makes them follow role membership, renames, DROP OWNED and pg_dump.
create function weir_private.level_monitor() returns text language sql return 'monitor';
create function weir_private.level_read() returns text language sql return 'read';
create function weir_private.level_use() returns text language sql return 'use';
create function weir_private.level_manage() returns text language sql return 'manage';

-- A definer, as is may_handle, so that a view can ask without its reader naming a marker.
create function weir_private.can_manage(caller name) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return has_function_privilege(caller, 'weir_private.level_manage()', 'execute');
end
$$;

-- For arguments that ask more than their function does, such as overdraft. A definer cannot see who
-- called it, so the public function is an invoker that passes current_user down.
create function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not weir_private.can_manage(caller) then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;

-- The role that a caller's jobs and leases belong to: the one that its level comes from. So they
-- outlive a login that is only a member of that role.
create function weir_private.level_holder(caller name) returns text
language plpgsql stable as $$
begin
  return coalesce((
    select holder from pg_proc marker, aclexplode(marker.proacl) item,
                       pg_get_userbyid(item.grantee) holder
    where marker.oid = 'weir_private.level_use()'::regprocedure
      and item.grantee <> 0 and pg_has_role(caller, item.grantee, 'usage')
    order by item.grantee = marker.proowner desc, holder = caller desc, holder limit 1), caller);
end
$$;

-- Whether the caller may look into, or change, a job or lease that belongs to this role. One from
-- before format 3 belongs to no role, and is open to the use level.
create function weir_private.may_handle(caller name, belongs_to text) returns boolean
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return belongs_to is not distinct from caller or weir_private.can_manage(caller) or (
    has_function_privilege(caller, 'weir_private.level_use()', 'execute') and (
      belongs_to is null or pg_has_role(caller, to_regrole(quote_ident(belongs_to)), 'member')
    )) is true;
end
$$;

-- A restore without grants lets PUBLIC execute every function, this one included. Whatever writes
-- credit, jobs or definitions asks this first. It is declared immutable so that it runs only when
-- its caller is planned, and PostgreSQL drops that plan when the grants on this function change.
create function weir_private.grants_are_lost() returns boolean
language plpgsql immutable as $$
begin
  return has_function_privilege('public', 'weir_private.grants_are_lost()', 'execute');
end
$$;

-- With the grants lost, no role has a level, and only the installing role may write. It goes by
-- the connection's role, since a caller could then pass any name to a private function.
create function weir_private.require_installer() returns void
language plpgsql as $$
declare
  v_role name := coalesce(nullif(current_setting('role'), 'none'), session_user);
begin
  perform weir_private.fail(
    '42501', 'access_denied',
    format('role %s has no level, since pgweir was restored without its grants; the installing '
           'role must grant the levels again', weir_private.quoted(v_role)),
    jsonb_build_object('role', v_role))
  from pg_namespace where nspname = 'weir' and not pg_has_role(v_role, nspowner, 'member');
end
$$;
