do $$
begin
  if not has_database_privilege(current_database(), 'create') then
    raise exception 'migrating pgweir needs the right to CREATE on database %', current_database()
    using errcode = '42501', detail = '{"code": "access_denied"}';
  end if;
end
$$;
