-- Looking up what a definition names. Each of these finds nothing, and never fails, for a bad name.

-- The schemas to search and the bare name, for a name spelled as in SQL.
create function weir_private.split_name(name text, path text[], out schemas text[], out bare text)
language plpgsql stable as $$
declare
  v_parts text[];
begin
  v_parts := parse_ident(name);
  if cardinality(v_parts) <= 2 then
    bare := v_parts[cardinality(v_parts)];
    schemas := case when cardinality(v_parts) = 2 then v_parts[1:1] else path end;
  end if;
exception when invalid_parameter_value then
  return;
end
$$;

-- The relation that a name means on this path.
create function weir_private.find_table(name text, path text[]) returns oid
language sql stable as $$
  select c.oid
  from weir_private.split_name(name, path) s
  join pg_namespace n on n.nspname = any (s.schemas)
  join pg_class c on c.relnamespace = n.oid and c.relname = s.bare::name
  order by array_position(s.schemas, n.nspname::text)
  limit 1
$$;

-- A function that takes the table's row, or any row, and the context if asked.
create function weir_private.find_function(
  name text, path text[], relation oid, takes_context boolean
) returns table (name_sql text, type regtype) language sql stable as $$
  select format('%I.%I', n.nspname, p.proname), p.prorettype::regtype
  from weir_private.split_name(name, path) s
  join pg_namespace n on n.nspname = any (s.schemas)
  join pg_proc p on p.pronamespace = n.oid and p.proname = s.bare::name
  where p.prokind = 'f' and not p.proretset and p.pronargs = 1 + takes_context::integer
    and p.proargtypes[0] in (
      (select reltype from pg_class where oid = relation), 'record'::regtype, 'anyelement'::regtype)
    and (not takes_context or p.proargtypes[1] = 'weir.transition_context'::regtype)
  order by array_position(s.schemas, n.nspname::text)
  limit 1
$$;

-- `type` is under any domains. `equals` is the type's own operator, qualified: under a pinned
-- search_path, a bare = would compare citext as text.
create function weir_private.find_column(relation oid, column_name text)
returns table (
  name text, number smallint, type regtype, type_sql text, category "char", max_length integer,
  collation_sql text, equals text, is_nullable boolean, is_writable boolean
) language sql stable as $$
  with recursive types (oid, typmod) as (
    select a.atttypid, a.atttypmod from pg_attribute a
    where a.attrelid = relation and a.attname = column_name
    union all
    select t.typbasetype, t.typtypmod from types join pg_type t using (oid) where t.typtype = 'd'
  )
  select a.attname::text, a.attnum, t.oid::regtype,
         format('%s.%I', t.typnamespace::regnamespace, t.typname),
         t.typcategory, case when t.typcategory = 'S' then nullif(types.typmod, -1) - 4 end,
         (select format('%s.%I', c.collnamespace::regnamespace, c.collname) from pg_collation c
          where c.oid = a.attcollation),
         format('operator(%s.=)', coalesce(
           (select o.oprnamespace from pg_operator o
            join pg_amop m on m.amopopr = o.oid
            join pg_opclass c on c.opcfamily = m.amopfamily and c.opcdefault and c.opcintype = t.oid
            where o.oprname = '=' and o.oprleft = t.oid and o.oprright = t.oid limit 1
           )::regnamespace, 'pg_catalog'::regnamespace)),
         not a.attnotnull, a.attgenerated = '' and a.attidentity <> 'a'
  from pg_attribute a, types join pg_type t using (oid)
  where a.attrelid = relation and a.attname = column_name and a.attnum > 0 and not a.attisdropped
    and t.typtype <> 'd'
$$;

-- Whether the column has a unique constraint of its own that holds at every moment.
create function weir_private.is_unique(relation oid, number smallint) returns boolean
language plpgsql stable as $$
begin
  return (
    select exists (
      select from pg_index i
      where i.indrelid = relation and i.indisunique and i.indisvalid and i.indimmediate
        and i.indnkeyatts = 1 and i.indkey[0] = number and i.indpred is null));
end
$$;

-- Whether values of the type can be hashed into the key of a quota's lock row.
create function weir_private.is_hashable(type_sql text) returns boolean
language plpgsql as $$
begin
  execute format('select hash_record_extended(row(null::%s), 0)', type_sql);
  return true;
exception when undefined_function then
  return false;
end
$$;

-- A document's parts, or nothing where it has the wrong shape, so that checks can go on past it.
create function weir_private.members(object jsonb) returns table (key text, value jsonb)
language sql immutable as $$
  select * from jsonb_each(case when jsonb_typeof(object) = 'object' then object end)
$$;

-- A list's items, numbered from 0; nothing if it is not a list.
create function weir_private.items(list jsonb) returns table (index bigint, value jsonb)
language sql immutable as $$
  select place - 1, item
  from jsonb_array_elements(case when jsonb_typeof(list) = 'array' then list end)
    with ordinality i (item, place)
$$;

-- A list's items as text; null if there are none.
create function weir_private.texts(list jsonb) returns text[]
language sql immutable as $$
  select array_agg(i.value #>> '{}' order by i.index) from weir_private.items(list) i
$$;

-- The states that a transition starts from. "*" is every state but the target and terminal ones.
create function weir_private.from_states(definition jsonb, transition jsonb) returns text[]
language sql immutable as $$
  select case
    when transition -> 'from' = '"*"' then array(
      select s.key from weir_private.members(definition -> 'states') s
      where s.key <> transition ->> 'to' and s.value -> 'terminal' is distinct from 'true')
    else array(select distinct unnest(weir_private.texts(transition -> 'from')))
  end
$$;
