-- Refuses a role that may not change all that is ours. What it makes is handed over at the end.
do $$
declare
  v_installer regrole := (select nspowner from pg_namespace where nspname = 'weir');
  v_owner regrole := (
    select proowner from pg_proc
    where pronamespace in ('weir'::regnamespace, 'weir_private'::regnamespace)
      and not pg_has_role(proowner, 'usage')
    order by proowner = v_installer desc limit 1);
begin
  if v_owner = v_installer then
    raise exception 'only the installing role %, or a member of it, can migrate pgweir', v_installer
    using errcode = '42501', detail = '{"code": "access_denied"}';
  elsif v_owner is not null then
    raise exception
      'parts of pgweir belong to %, not to the installing role %; migrate once as % or as an '
      'administrator, or run: reassign owned by % to %',
      v_owner, v_installer, v_owner, v_owner, v_installer
    using errcode = '42501', detail = '{"code": "access_denied"}';
  end if;
end
$$;
