do $$
begin
  raise exception 'pgweir''s schema is at version %, and this script starts after a later one',
    current_setting('pgweir.old_version')
  using errcode = '55000', detail = '{"code": "schema_missing"}';
end
$$;
