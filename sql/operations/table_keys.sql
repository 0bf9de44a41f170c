create function weir.table_key(relation regclass) returns text
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select k.prefix from weir_private.table_keys k where k.relation = table_key.relation
$$;

comment on function weir.table_key is 'What weir.keep_table_key has kept for the table, or null.';

create function weir.keep_table_key(relation regclass, prefix text, replace boolean default false)
returns text language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_prefix text collate "C" := weir_private.valid_key('prefix', prefix);
begin
  perform weir_private.reject_null('relation') where relation is null;
  perform weir_private.lock_configuration();
  if replace is not true and weir.table_key(relation) is not null then
    return weir.table_key(relation);
  end if;
  delete from weir_private.table_keys k
  where not exists (select from pg_class c where c.oid = k.relation);
  while replace is not true and exists (
    select from weir_private.table_keys k where k.prefix = v_prefix
  ) loop
    v_prefix := v_prefix || '+';
  end loop;
  insert into weir_private.table_keys (relation, prefix) values (keep_table_key.relation, v_prefix)
  on conflict on constraint table_keys_pkey do update set prefix = excluded.prefix;
  return v_prefix;
end
$$;

comment on function weir.keep_table_key is
'Notes how the keys of a table''s rows start, unless that is known, and returns what is kept. If
another table has the prefix, this one gets it with a "+". With `replace` it is kept as given.';
