-- Citus 13.2 records what it sends to workers on a connection of its owner's, which cannot see into
-- another role's transaction. hand_over then gives the installer whatever this role has made.
do $$
declare
  v_owner name := (select pg_get_userbyid(extowner) from pg_extension where extname = 'citus');
begin
  if v_owner <> current_user then
    perform weir_private.fail(
      '42501', 'access_denied', format('run this as %s, the role that owns Citus', v_owner));
  end if;
end
$$;
