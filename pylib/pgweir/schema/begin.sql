-- Notes, until the transaction ends, the schema's version and the settings that the run changes.
do $$
declare
  v_version integer := 0;
begin
  if pg_catalog.current_setting('server_version_num')::integer < 150000 then
    raise exception 'pgweir needs PostgreSQL 15 or newer'
    using errcode = '0A000', detail = '{"code": "server_too_old"}';
  end if;
  perform pg_catalog.set_config('pgweir.old_' || name, pg_catalog.current_setting(name), true)
  from pg_catalog.unnest('{role,search_path}'::text[]) name;
  set local search_path = pg_catalog, pg_temp;

  -- A query, since to_regprocedure could answer from a cache that was filled before the lock.
  if exists (
    select from pg_proc p join pg_namespace n on n.oid = p.pronamespace
    where n.nspname = 'weir' and p.proname = 'schema_version'
  ) then
    -- A member of the installing role that does not inherit its rights must take them up.
    perform set_config('role', pg_get_userbyid(nspowner), true) from pg_namespace
    where nspname = 'weir'
      and pg_has_role(nspowner, 'member') and not pg_has_role(nspowner, 'usage');
    -- Format 1 kept its version in a row, which a schema-only restore leaves out.
    v_version := coalesce(weir.schema_version(), 1);
  end if;
  perform set_config('pgweir.old_version', v_version::text, true),
          set_config('pgweir.recompiles', (v_version = 1)::text, true);
end
$$;
