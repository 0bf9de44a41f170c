-- Installs pgweir. Made from sql/ by `make migration`; do not edit.

-- The whole schema. Each subject depends only on those above it.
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

-- Every error of ours goes through here: a sentence for people as MESSAGE, and for programs a JSON
-- DETAIL with `code` and the figures.
create function weir_private.fail(state text, code text, message text, figures jsonb default '{}')
returns void language plpgsql as $$
begin
  raise exception using
    errcode = state, message = message, detail = figures || jsonb_build_object('code', code);
end
$$;

create function weir_private.bad_argument(code text, message text, figures jsonb default '{}')
returns void language sql as $$ select weir_private.fail('22023', code, message, figures) $$;

-- Users' text inside a message: quoted, with control characters escaped, and cut to a sane length.
create function weir_private.quoted(value text) returns text
language sql stable
return coalesce(
  to_json(case when length(value) > 250 then left(value, 250) || '...' else value end)::text, 'null'
);

-- For work that waits for other writers and then counts what they wrote, which an older snapshot
-- would miss.
create function weir_private.require_read_committed(action text) returns void
language sql as $$
  select weir_private.bad_argument(
    'needs_read_committed', format('%s needs a READ COMMITTED transaction', action))
  where current_setting('transaction_isolation') in ('repeatable read', 'serializable')
$$;

-- The only source of time. Read it once per call, after the lock is held. pgweir.testing replaces
-- this function; there is no setting that fakes it, because any role could set one.
create function weir_private.now() returns timestamptz
language sql volatile
return clock_timestamp();

-- Plain `+` follows the connection's TimeZone, where a day may last 23 or 25 hours.
create function weir_private.add_utc(instant timestamptz, duration interval) returns timestamptz
language sql immutable
return timezone('UTC', timezone('UTC', instant) + duration);

-- An instant as ISO 8601 in UTC, for messages and JSON, whatever TimeZone and DateStyle say.
create function weir_private.utc_text(instant timestamptz) returns text
language sql stable
return to_char(timezone('UTC', instant), 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"');

create function weir_private.duration_text(duration interval) returns text
language sql stable set intervalstyle = 'postgres'
return duration::text;

-- Each valid_ function returns its value or raises, so it is used in an assignment:
--   owner := weir_private.valid_key('owner', owner);
-- The planner inlines them, which leaves one comparison on the usual path. The reject_ functions
-- are declared immutable to keep that so; they never return.

create function weir_private.reject_null(argument text) returns void
language sql as $$
  select weir_private.bad_argument(
    'missing_argument', format('%s must not be null', argument),
    jsonb_build_object('argument', argument))
$$;

create function weir_private.reject_text(argument text, value text, kind text, max_length integer)
returns text language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value = '' then
    perform weir_private.bad_argument(
      kind || '_empty', format('%s must not be empty', argument),
      jsonb_build_object('argument', argument));
  end if;
  perform weir_private.bad_argument(
    kind || '_too_long',
    format('%s has %s characters; the limit is %s', argument, length(value), max_length),
    jsonb_build_object('argument', argument, 'length', length(value), 'max_length', max_length));
  return null;
end
$$;

create function weir_private.valid_key(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 250 then value
  else weir_private.reject_text(argument, value, 'key', 250)
end;

create function weir_private.valid_name(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 64 then value
  else weir_private.reject_text(argument, value, 'name', 64)
end;

-- Optional free text, such as a description.
create function weir_private.valid_text(argument text, value text, max_length integer) returns text
language sql immutable
return case
  when length(value) > max_length then weir_private.reject_text(argument, value, 'text', max_length)
  else value
end;

-- An optional document, measured as the JSON text that PostgreSQL prints for it.
create function weir_private.valid_document(argument text, value jsonb, max_bytes integer)
returns jsonb language plpgsql as $$
declare
  v_bytes integer := octet_length(value::text);
begin
  if v_bytes > max_bytes then
    perform weir_private.bad_argument(
      'document_too_large',
      format('%s has %s bytes; the limit is %s', argument, v_bytes, max_bytes),
      jsonb_build_object('argument', argument, 'bytes', v_bytes, 'max_bytes', max_bytes));
  end if;
  return value;
end
$$;

-- Years outside 1 to 9999 would not survive the trip to most clients.
create function weir_private.valid_instant(argument text, value timestamptz) returns timestamptz
language plpgsql as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value not between '0001-01-02 00:00+00' and '9999-12-31 00:00+00' then
    perform weir_private.bad_argument(
      'invalid_instant', format('%s must be between the years 1 and 9999', argument),
      jsonb_build_object('argument', argument));
  end if;
  return value;
end
$$;

create function weir_private.reject_number(argument text, value numeric, low bigint, high bigint)
returns bigint language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_' || argument,
    format('%s must be %s, not %s', argument,
           case when value < low then 'at least ' || low else 'at most ' || high end, value),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.valid_number(
  argument text, value bigint, low bigint, high bigint default 9223372036854775807
) returns bigint language sql immutable
return case
  when value between low and high then value
  else weir_private.reject_number(argument, value, low, high)
end;

create function weir_private.reject_duration(argument text, value interval) returns interval
language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_duration',
    format('%s must be longer than zero and at most 1000 years, not %s',
           argument, weir_private.duration_text(value)),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.valid_duration(argument text, value interval) returns interval
language sql immutable
return case
  when value > interval '0' and value <= interval '1000 years' then value
  else weir_private.reject_duration(argument, value)
end;

-- For arguments that are JSON arrays of objects.

create function weir_private.valid_batch(argument text, items jsonb) returns jsonb
language plpgsql as $$
begin
  if items is null then
    perform weir_private.reject_null(argument);
  elsif jsonb_typeof(items) <> 'array' then
    perform weir_private.bad_argument('invalid_batch', format('%s must be a JSON array', argument));
  elsif jsonb_array_length(items) > 10000 then
    perform weir_private.bad_argument(
      'batch_too_large',
      format('%s has %s items; the limit is 10000', argument, jsonb_array_length(items)));
  end if;
  return items;
end
$$;

create function weir_private.reject_item(item jsonb, known_keys text[]) returns jsonb
language plpgsql immutable as $$
begin
  if jsonb_typeof(item) <> 'object' then
    perform weir_private.bad_argument('invalid_batch', 'it must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'unknown_key', format('unknown key %s', weir_private.quoted(key)))
  from jsonb_object_keys(item - known_keys) key;
  return null;
end
$$;

-- A misspelt key must not be dropped in silence.
create function weir_private.valid_item(item jsonb, known_keys text[]) returns jsonb
language sql immutable
return case
  when case when jsonb_typeof(item) = 'object' then item - known_keys = '{}' end then item
  else weir_private.reject_item(item, known_keys)
end;

-- Raises an item's error again, with the item's place in the batch, counted from 1. Errors from
-- PostgreSQL's own casts become bad arguments.
create function weir_private.fail_at(
  item text, place integer, state text, message text, detail text
) returns void language sql as $$
  select weir_private.fail(
    case when state like '22%' then '22023' else state end,
    coalesce(figures ->> 'code', 'invalid_value'),
    case when place is null then message else format('%s %s: %s', item, place, message) end,
    figures || jsonb_strip_nulls(jsonb_build_object('position', place)))
  from (select case when detail like '{"%' then detail else '{}' end::jsonb) as parsed (figures)
$$;

create table weir_private.settings (
  only_row boolean primary key default true constraint settings_has_one_row check (only_row),
  max_reason_length integer not null default 1000,
  rate_key_prefix text not null default 'weir'
);

insert into weir_private.settings (only_row) values (true);

create view weir.settings as
select max_reason_length, rate_key_prefix from weir_private.settings;

comment on view weir.settings is 'What weir.configure has set.';

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null
) returns weir.settings
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_settings weir.settings;
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;

  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = weir_private.valid_name(
        'rate_key_prefix', coalesce(configure.rate_key_prefix, s.rate_key_prefix))
  returning s.max_reason_length, s.rate_key_prefix into v_settings;
  return v_settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, and the prefix of the rate limit keys that
transitions use. What is left out stays as it was. Returns the settings.';

create function weir_private.valid_reason(reason text) returns text
language sql stable as $$
  select weir_private.valid_text('reason', reason, s.max_reason_length) from weir_private.settings s
$$;

-- For statement triggers BEFORE UPDATE OR DELETE OR TRUNCATE. It stops the table's owner too.
create function weir_private.refuse_rewrite() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail(
    'WR106', 'append_only', format('%s is append-only: %s is not allowed', tg_table_name, tg_op),
    jsonb_build_object('table', tg_table_name, 'operation', tg_op));
  return null;
end
$$;

-- A role holds a level if it may execute that level's marker. Keeping levels in PostgreSQL's own
-- grants makes them follow role membership, renames, DROP OWNED and pg_dump.
create function weir_private.level_read() returns text language sql return 'read';
create function weir_private.level_use() returns text language sql return 'use';
create function weir_private.level_manage() returns text language sql return 'manage';

-- For arguments that ask more than their function does, such as overdraft. A definer cannot see who
-- called it, so the public function is an invoker that passes current_user down.
create function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not has_function_privilege(caller, 'weir_private.level_manage()', 'execute') then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;






create view weir_private.levels (level, rank, marker) as
values
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

-- The public functions and views that each level adds; a try_ form goes with its plain one.
-- Whatever is not named here is for the installing role alone.
create view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'schema_version', 'settings'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

-- Every grant on anything of ours, other than its owner's. Grantee 0 is PUBLIC.
create view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_private')
),

objects (object, owner, acl) as (
  select 'schema ' || nspname, nspowner, nspacl from schemas
  union all
  select 'table ' || c.oid::regclass, c.relowner, c.relacl
  from pg_class as c inner join schemas as s on c.relnamespace = s.oid
  union all
  select
    'routine ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner))
  from pg_proc as p inner join schemas as s on p.pronamespace = s.oid
)

select distinct objects.object, item.grantee
from objects, aclexplode(objects.acl) as item
where item.grantee <> objects.owner;

create view weir.access_levels as
select distinct on (item.grantee) pg_get_userbyid(item.grantee)::text as role, levels.level
from weir_private.levels
inner join pg_proc as marker on marker.proname = 'level_' || levels.level
cross join aclexplode(marker.proacl) as item
where marker.pronamespace = 'weir_private'::regnamespace
  and item.grantee not in (0, marker.proowner)
order by item.grantee asc, levels.rank desc;

comment on view weir.access_levels is 'The roles that weir.grant_access has given a level.';

create function weir_private.revoke_all_access() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  for v_grant in select * from weir_private.granted loop
    execute format(
      'revoke all on %s from %s cascade', v_grant.object,
      case v_grant.grantee when 0 then 'public' else v_grant.grantee::regrole::text end);
  end loop;
end
$$;

-- A level's public functions and views, and the private functions that these call with the caller's
-- rights. Such calls are bound when the function or view is created, so the role needs EXECUTE on
-- them but no USAGE on weir_private: it can run them only as we composed them, and never name one.
create function weir_private.privileges_of(level text) returns setof text
language sql stable as $$
  with recursive names as (
    select a.name from weir_private.public_access a, weir_private.levels l
    where l.level = privileges_of.level and a.rank <= l.rank
  ), views as (
    select c.oid from pg_class c join names on names.name = c.relname
    where c.relnamespace = 'weir'::regnamespace and c.relkind = 'v'
  ), routines as (
    select p.oid from pg_proc p join names on p.proname in (names.name, 'try_' || names.name)
    where p.pronamespace = 'weir'::regnamespace
    union
    select d.refobjid
    from views
    join pg_rewrite r on r.ev_class = views.oid
    join pg_depend d on (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
    where d.refclassid = 'pg_proc'::regclass
    union
    select d.refobjid
    from routines
    join pg_proc p on p.oid = routines.oid and not p.prosecdef
    join pg_depend d on (d.classid, d.objid) = ('pg_proc'::regclass, p.oid)
    where d.refclassid = 'pg_proc'::regclass
  )
  values ('usage on schema weir')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from routines
$$;

-- Makes the grants match `levels`, an object of role names, and nothing more. Every migration after
-- the first ends with weir_private.reset_access(), so levels cover new functions.
create function weir_private.reset_access(levels jsonb default '{}') returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  update weir_private.settings set only_row = true;  -- one change of grants at a time
  select coalesce(jsonb_object_agg(role, level), '{}') || levels into levels
  from weir.access_levels;
  perform weir_private.revoke_all_access();
  for v_grant in
    select l.key as role, privilege
    from jsonb_each_text(jsonb_strip_nulls(levels)) l, weir_private.privileges_of(l.value) privilege
  loop
    execute format('grant %s to %I', v_grant.privilege, v_grant.role);
  end loop;
end
$$;

-- Roles that hold the rights of `role` and can name private functions too, as members of
-- pg_read_all_data can. They could call the steps of a transition with forged arguments.
create function weir_private.roles_that_could_forge(role text) returns setof name
language sql stable as $$
  select r.rolname
  from pg_roles r, pg_namespace n
  where n.nspname = 'weir_private'
    and pg_has_role(r.oid, role::name, 'usage')
    and has_schema_privilege(r.oid, n.oid, 'usage')
    and not pg_has_role(r.oid, n.nspowner, 'member')
$$;

create function weir_private.valid_role(role text) returns text
language plpgsql as $$
begin
  if not exists (select from pg_roles where rolname = weir_private.valid_name('role', role)) then
    perform weir_private.bad_argument(
      'unknown_role', format('role %s does not exist', weir_private.quoted(role)));
  end if;
  return role;
end
$$;

create function weir.grant_access(role text, level text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_unsafe text;
begin
  if level is null or level not in (select l.level from weir_private.levels l) then
    perform weir_private.bad_argument(
      'unknown_level',
      format('level must be read, use or manage, not %s', weir_private.quoted(level)));
  end if;
  perform weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), level));

  v_unsafe := (select min(unsafe) from weir_private.roles_that_could_forge(role) unsafe);
  if v_unsafe is not null then
    perform weir_private.bad_argument(
      'unsafe_role',
      format('role %s can reach schema weir_private, as members of pg_read_all_data and '
             'pg_write_all_data can, so a level would let it forge records',
             weir_private.quoted(v_unsafe)),
      jsonb_build_object('role', v_unsafe));
  end if;
end
$$;

comment on function weir.grant_access is
'Sets a role''s level to read, use or manage; each includes the one before. Levels survive upgrades.
Any other grant on pgweir''s objects is removed.';

create function weir.revoke_access(role text) returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), null))
$$;

comment on function weir.revoke_access is 'Takes a role''s level away.';



-- Starts from no grants at all, whatever default privileges the installing role has.
do $$ begin perform weir_private.revoke_all_access(); end $$;

insert into weir_private.schema_versions (version) values (1);
