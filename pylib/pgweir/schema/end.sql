-- Gives the caller its settings back, since its transaction may go on.
do $$
begin
  perform pg_catalog.set_config(name, pg_catalog.current_setting('pgweir.old_' || name), true)
  from pg_catalog.unnest('{role,search_path}'::text[]) name;
end
$$;
