-- Changes to the schemas and tables of sql/core.

create schema if not exists weir_caller;
comment on schema weir_caller is 'pgweir: the part of each write that has its caller''s rights.';

alter table weir_private.schema_versions set schema weir_retired;

-- Format 1 kept a migration tool's bookkeeping, unless it was installed as plain SQL.
do $$
declare
  v_table regclass;
begin
  for v_table in
    select oid from pg_catalog.pg_class
    where relnamespace = 'weir_private'::regnamespace and relkind = 'r' and relname like '%yoyo%'
  loop
    execute pg_catalog.format('drop table %s', v_table);
  end loop;
end
$$;

alter table weir_private.settings
alter column max_reason_length drop not null,
alter column max_reason_length drop default,
alter column rate_key_prefix drop not null,
alter column rate_key_prefix drop default,
alter column keep_finished_jobs drop not null,
alter column keep_finished_jobs drop default,
add constraint reason_length_is_sane check (max_reason_length between 1 and 100000);

\ir ../core/redaction_tables.sql
