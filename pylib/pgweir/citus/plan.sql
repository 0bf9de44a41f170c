-- Works out from the catalog what each function needs on Citus, so that no list can fall behind.

create or replace function weir_node.names_in(source text) returns text[]
language sql immutable
return array(select distinct m[1] from regexp_matches(source, '\m(weir\w*\.\w+)', 'g') as m);

-- A function's body. One in weir_caller is read as it was before wrap_definers.
create or replace function weir_node.body_of(function pg_proc) returns text
language sql stable as $$
  select case function.pronamespace
    when 'weir_caller'::regnamespace then replace(body, 'weir_node.', 'weir_private.') else body end
  from coalesce(pg_get_function_sqlbody(function.oid), function.prosrc) body
$$;

-- Every function, view, table and type of ours. It `mentions` those that are named in its text, and
-- `may_read` those that are named in its body, unless it is immutable.
create or replace view weir_node.objects as
select * from (
  select
    p.pronamespace::regnamespace || '.' || p.proname as name, 'f'::"char" as kind, p.oid,
    weir_node.names_in(concat(
      body, pg_get_function_arguments(p.oid), ' ', pg_get_function_result(p.oid)
    )) as mentions,
    weir_node.names_in(case when p.provolatile <> 'i' then body end) as may_read
  from pg_proc as p, weir_node.body_of(p) as body
  where p.pronamespace::regnamespace::text ~ '^weir' and p.proname <> 'originals'
  union all
  select c.relnamespace::regnamespace || '.' || c.relname, c.relkind, c.oid,
    named as mentions, named as may_read
  from pg_class as c, weir_node.names_in(pg_get_viewdef(c.oid)) as named
  where c.relkind in ('r', 'v', 'c')
) as everything
where name ~ '^weir(_caller|_private|_node)?\.';

-- The given names, and those of all that mention them, however indirectly. The way up ends at
-- the names in `except_via`.
create or replace function weir_node.users_of(names text[], except_via text[] default '{}')
returns text[] language sql stable as $$
  with recursive uses as materialized (
    select o.name as "user", unnest(o.mentions) as used from weir_node.objects o
    where o.name <> all (except_via) and o.name !~ '^weir_node[.]'
  ), found (name) as (
    select unnest(names) collate "C"
    union
    select uses."user" from found join uses on uses.used = found.name
  )
  select array_agg(name) from found
$$;

-- The given names, and all that they mention, however indirectly, but for those in `excepted`.
create or replace function weir_node.used_by(names text[], excepted text[]) returns text[]
language sql stable as $$
  with recursive uses as materialized (
    select o.name as "user", unnest(o.mentions) as used from weir_node.objects o
  ), found (name) as (
    select unnest(names) collate "C"
    union
    select uses.used from found join uses on uses."user" = found.name
    where uses.used <> all (excepted)
  )
  select array_agg(name) from found
$$;

-- How a function gets at the one owner or key that it works on: a parameter, or a parameter's
-- field. Null if it has none, or a result that could not be rebuilt from text.
create or replace function weir_node.key_of(function pg_proc) returns text
language sql stable as $$
  select concat_ws('.', quote_ident(function.proargnames[a.place]), field.attname)
  from unnest(function.proargtypes::oid[]) with ordinality a (type, place)
  join pg_type t on t.oid = a.type
  left join pg_attribute field on field.attrelid = t.typrelid and field.attname in ('owner', 'key')
  where coalesce(field.attname, function.proargnames[a.place]) in ('owner', 'key')
    and function.prorettype not in ('record'::regtype, 'anyelement'::regtype)
  order by a.place limit 1
$$;

-- The functions that can run wholly on the node of a key. Those left out need another node, run
-- with their caller's rights, or are inlined and leave all the work to their callees.
create or replace function weir_node.routable(candidates text[], spread text[]) returns text[]
language sql stable as $$
  select array_agg(o.name)
  from weir_node.objects o
  join pg_proc p on o.kind = 'f' and p.oid = o.oid
  join pg_language l on l.oid = p.prolang
  where o.name = any (candidates) and weir_node.key_of(p) is not null
    and o.name not in ('weir.verify_credits', 'weir.credit_movements')  -- these read other owners
    and (p.prosecdef or o.name ~ '^weir_private' and (
      l.lanname = 'plpgsql' or o.may_read && (spread || 'weir_private.now'::text)))
$$;

-- A row for each function.
--   on_workers:   every node needs it. That leaves out whatever needs the coordinator's tables.
--   names_spread: its own queries read or write a distributed table.
--   route_by:     the key on whose node it must run, if anything may call it on another.
create or replace function weir_node.plan()
returns table (
  oid oid, name text, mentions text[], on_workers boolean, names_spread boolean, route_by text
) language plpgsql stable set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_column
declare
  v_tables text[] := array(select relation::text from weir_node.spread_tables);
  v_spread text[] := v_tables || array(
    select name from weir_node.objects where kind = 'v' and mentions && v_tables);
  -- Each node has its own `redacting`. A batch of calls is of use on a worker too, even though it
  -- cannot have admissions there.
  v_need_coordinator text[] := weir_node.users_of(
    array(select name from weir_node.objects
          where kind = 'r' and name ~ '^weir_private'
            and name <> all (v_tables || 'weir_private.redacting'::text)),
    except_via => '{weir_private.run_call, weir_private.lock_for_calls, '
                  'weir_private.lock_what_is_free}');
  v_keyed text[] := 'weir_private.now_for'::text || array(
    select unnest(weir_node.users_of(array(
      select name from weir_node.objects where may_read && v_tables and name !~ '^weir_node')))
    except select unnest(v_need_coordinator));
  v_on_workers text[] := weir_node.used_by(v_keyed || array[
    'weir.node_of', 'weir.schema_version', 'weir_node.forward', 'weir_node.is_elsewhere',
    'weir_node.survey', 'weir_private.reject_old_call'
  ], excepted => v_need_coordinator);
  v_routable text[] := weir_node.routable(v_keyed, v_spread);
  v_called_anywhere text[] := array(
    select unnest(mentions) from weir_node.objects where name <> all (v_routable));
begin
  return query
  select o.oid, o.name collate "default", o.mentions collate "default", o.name = any (v_on_workers),
         o.may_read && v_spread and o.name !~ '^weir_node',
         case when o.name = any (v_routable)
                   and (o.name ~ '^weir[.]' or o.name = any (v_called_anywhere))
           then weir_node.key_of(p) end
  from weir_node.objects o join pg_proc p on o.kind = 'f' and p.oid = o.oid;
end
$$;

create or replace view weir_node.functions as
select oid, name, mentions, on_workers, names_spread, route_by from weir_node.plan();
