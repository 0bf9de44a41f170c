create schema weir;
comment on schema weir is 'pgweir: public functions, types and views.';

create schema if not exists weir_private;
comment on schema weir_private is 'pgweir: tables and helpers. Grant nothing here.';

-- A function that writes returns a set, so that `select (weir.f(...)).*` runs it once, not once for
-- each column. Only PL/pgSQL does that cheaply, but it looks names up with its caller's rights, and
-- no role may name weir_private. So a write that must know its caller goes through the function of
-- the same name here, whose references to weir_private were bound when it was created.
create schema if not exists weir_caller;
comment on schema weir_caller is 'pgweir: the part of each write that has its caller''s rights.';

-- A constant, not a row, so that a schema-only dump has it.
create function weir.schema_version() returns integer
language sql stable
return 3;

comment on function weir.schema_version is 'The number of the last migration applied.';
