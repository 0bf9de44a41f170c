-- Gives the calls that an upgrade overtook three seconds to end. After that it is the sweep's job.
do $$
begin
  if not exists (
    select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
    where n.nspname = 'weir_private' and p.proname = 'drop_leftovers'
      and pg_catalog.pg_has_role(n.nspowner, 'member')
  ) then
    return;
  end if;
  perform pg_catalog.set_config('role', pg_catalog.pg_get_userbyid(nspowner), true)
  from pg_catalog.pg_namespace
  where nspname = 'weir' and not pg_catalog.pg_has_role(nspowner, 'usage');
  while not weir_private.drop_leftovers()
    and pg_catalog.clock_timestamp() < pg_catalog.statement_timestamp() + interval '3 seconds'
  loop
    perform pg_catalog.pg_sleep(0.02);
  end loop;
end
$$;
