create schema weir;
comment on schema weir is 'pgweir: public functions, types and views.';

-- `pgweir migrate` makes this one first, to keep its bookkeeping in.
create schema if not exists weir_private;
comment on schema weir_private is 'pgweir: tables and helpers. Grant nothing here.';

create table weir_private.schema_versions (
  version integer primary key,
  applied_at timestamptz not null default now()
);

create function weir.schema_version() returns integer
language sql stable security definer set search_path = pg_catalog, pg_temp
as $$ select max(version) from weir_private.schema_versions $$;

comment on function weir.schema_version is 'The number of the last migration applied.';
