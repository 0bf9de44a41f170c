-- A role holds a level if it may execute that level's marker. Keeping levels in PostgreSQL's own
-- grants makes them follow role membership, renames, DROP OWNED and pg_dump.
create function weir_private.level_read() returns text language sql return 'read';
create function weir_private.level_use() returns text language sql return 'use';
create function weir_private.level_manage() returns text language sql return 'manage';

-- For arguments that ask more than their function does, such as overdraft. A definer cannot see who
-- called it, so the public function is an invoker that passes current_user down.
create function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not has_function_privilege(caller, 'weir_private.level_manage()', 'execute') then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;
