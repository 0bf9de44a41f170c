-- Whether a lifecycle's generated code still fits its table. That code finds the table and its
-- columns by name, while triggers stay with what they were put on. So after an ALTER the two may
-- disagree, and then every call and write is refused until the lifecycle is defined again.

-- The columns that a definition names, as they were when it was compiled. A dump and restore gives
-- the table another oid, its enum values too, and numbers its columns by their places.
create table weir_private.bound_columns (
  lifecycle text collate "C" not null,
  name text not null,
  table_oid oid not null,
  number smallint not null,
  place smallint not null,  -- among the columns that are not dropped
  type_sql text not null,   -- with its collation
  is_nullable boolean not null,
  labels jsonb,             -- of an enum: the oid of each value
  primary key (lifecycle, name)
);

-- Notes the columns that the lifecycle's stored rules name.
create function weir_private.bind_columns(lifecycle weir_private.lifecycles) returns void
language sql as $$
  delete from weir_private.bound_columns b where b.lifecycle = ($1).lifecycle;
  insert into weir_private.bound_columns (
    lifecycle, name, table_oid, number, place, type_sql, is_nullable, labels)
  select lifecycle.lifecycle, c.name, relation, c.number,
         (select count(*) from pg_attribute
          where attrelid = relation and attnum between 1 and c.number and not attisdropped),
         concat(c.type_sql, ' collate ' || c.collation_sql), c.is_nullable,
         (select jsonb_object_agg(enumlabel, oid) from pg_enum where enumtypid = c.type)
  from to_regclass(lifecycle.table_sql) relation, (
    select unnest(array[lifecycle.key_column, lifecycle.definition ->> 'soft_delete'])
    union select weir_private.remembered_columns(lifecycle.lifecycle)
    union select jsonb_path_query(
      lifecycle.definition, '$.**.column ? (@.type() == "string")') #>> '{}'
  ) named (name), weir_private.find_column(relation, named.name) c;
$$;

-- The table that the lifecycle's triggers are on, or without them, the one that has its name.
create function weir_private.bound_table(lifecycle weir_private.lifecycles) returns regclass
language plpgsql stable as $$
begin
  return (
    select coalesce(
      (select min(tgrelid) from pg_depend d join pg_trigger t on t.oid = d.objid
       where d.classid = 'pg_trigger'::regclass and d.refclassid = 'pg_proc'::regclass
         and d.refobjid = to_regproc(
           'weir_private.' || weir_private.generated_name(lifecycle, 'record'))
         and tgname = weir_private.trigger_name(lifecycle, 'born') and tgparentid = 0),
      to_regclass(lifecycle.table_sql)));
end
$$;

-- The present names of the columns that the guard trigger watches, the key and state among them.
create function weir_private.guarded_columns(lifecycle weir_private.lifecycles, relation oid)
returns text[] language plpgsql stable as $$
begin
  return (
    select array(
      select a.attname::text from pg_trigger t
      join pg_depend d on d.classid = t.tableoid and d.objid = t.oid and d.refobjid = relation
      join pg_attribute a on a.attrelid = relation and a.attnum = d.refobjsubid
      where t.tgrelid = relation and t.tgname = weir_private.trigger_name(lifecycle, 'guard')));
end
$$;

-- What a bound column is called now; null if it was dropped.
create function weir_private.present_column(lifecycle text, name text, relation oid) returns text
language sql stable as $$
  select a.attname::text from weir_private.bound_columns b
  join pg_attribute a on a.attrelid = relation and not a.attisdropped
    and a.attnum = case b.table_oid when relation then b.number else b.place end
  where b.lifecycle = $1 and b.name = $2
$$;

-- What the value of the state column that stood for this state is called now. Only an enum's values
-- can change their names.
create function weir_private.present_label(
  lifecycle weir_private.lifecycles, state text, relation oid
) returns text language sql stable as $$
  select coalesce((
    select e.enumlabel::text from weir_private.bound_columns b
    join pg_enum e on e.oid = (b.labels ->> state)::oid
    where b.lifecycle = ($1).lifecycle and b.name = ($1).state_column and b.table_oid = relation
  ), state)
$$;

-- How the first column that no longer fits has changed; null if all fit.
create function weir_private.column_misfit(lifecycle weir_private.lifecycles, relation oid)
returns text language plpgsql stable as $$
begin
  return (
    select format('column %s %s', weir_private.quoted(b.name), change)
    from weir_private.bound_columns b
    left join weir_private.find_column(relation, b.name) c on true, lateral (select case
      when c.name is null then 'was renamed or dropped'
      when b.table_oid = relation and c.number not in (b.number, b.place) then
        'is now another column'
      when concat(c.type_sql, ' collate ' || c.collation_sql) <> b.type_sql then 'has another type'
      when b.name in (
          ($1).key_column, ($1).state_column, ($1).definition ->> 'soft_delete')
        and b.name <> all (weir_private.guarded_columns($1, relation)) then
        'is not watched by the guard trigger'
      when b.name = ($1).key_column and not weir_private.is_unique(relation, c.number) then
        'needs a unique constraint of its own'
      when b.name = ($1).state_column and c.is_nullable <> b.is_nullable then
        'has gained or lost NOT NULL'
      when b.name = ($1).state_column and c.category = 'E' then (
        select format('had its value %s renamed, which needs renamed_from',
                      weir_private.quoted(min(state)))
        from jsonb_object_keys(($1).definition -> 'states') state
        where weir_private.present_label($1, state, relation) <> state
           or not exists (select from pg_enum where enumtypid = c.type and enumlabel = state)
        having count(*) > 0)
    end) found (change)
    where b.lifecycle = ($1).lifecycle and change is not null
    order by c.number = b.number nulls first, b.number limit 1);
end
$$;

-- What calls, writes and weir.check_health say of a lifecycle that no longer fits; else null.
create function weir_private.misfit(lifecycle weir_private.lifecycles) returns text
language plpgsql stable as $$
declare
  v_table regclass := to_regclass(lifecycle.table_sql);
begin
  return format('lifecycle %s no longer fits table %s: ',
                weir_private.quoted(lifecycle.lifecycle), lifecycle.table_sql)
    || case
      when weir_private.bound_table(lifecycle) is distinct from v_table then
        'that table is now called ' || weir_private.bound_table(lifecycle)
      when v_table is null then 'that table is gone'
      else coalesce(
        (select format('%s is a child of %s, so keys need not be unique; end that with NO INHERIT '
                       'or DETACH PARTITION', inhrelid::regclass, inhparent::regclass)
         from pg_inherits join pg_class c on c.oid = v_table
         where inhrelid = v_table or (inhparent = v_table and c.relkind = 'r') limit 1),
        weir_private.column_misfit(lifecycle, v_table))
    end || '; define the lifecycle again';
end
$$;

-- Raises 22023 unless the lifecycle fits. Catalogs are read through the snapshot, so one from
-- before a rename raises 40001, or its verdict would be kept for later transactions.
create function weir_private.require_fit(lifecycle text, code_revision integer) returns boolean
language plpgsql as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.attached_lifecycle(lifecycle, code_revision);
begin
  perform weir_private.reject_old_snapshot() from pg_attribute a
  where a.attrelid = to_regclass(v_lifecycle.table_sql) and a.attnum > 0 and a.attname <> (
    pg_identify_object_as_address('pg_class'::regclass, a.attrelid, a.attnum)).object_names[3];
  perform weir_private.bad_argument(
    'lifecycle_outdated', message, jsonb_build_object('lifecycle', lifecycle))
  from weir_private.misfit(v_lifecycle) message where message is not null;
  return true;
end
$$;

-- It is declared immutable so that, given constants, it runs only when its caller is planned. With
-- the table among those constants, PostgreSQL drops that plan whenever the table is altered.
create function weir_caller.require_fit(lifecycle text, code_revision integer, relation regclass)
returns boolean language plpgsql immutable security definer set search_path = pg_catalog, pg_temp
:by_key as $$
begin
  return weir_private.require_fit(lifecycle, code_revision);
end
$$;

-- A test that an enum lacks some state, or has the states in another order; null for a text column.
-- Renaming a value drops no plan, so this one is made at every call.
create function weir_private.labels_changed_sql(lifecycle weir_private.lifecycles) returns text
language sql stable as $$
  select format('not (pg_catalog.enum_range(null::%s)::pg_catalog.text[] operator(pg_catalog.@>) '
                '%L%s)', lifecycle.state_type, array_agg(label), string_agg(in_order, ''))
  from (
    select e.enumlabel::text,
           ' and pg_catalog.enum_lt(' || lag(value) over (order by e.enumsortorder) || ', ' || value
             || ')'
    from pg_enum e,
         format('%L::pg_catalog.text::%s', e.enumlabel, lifecycle.state_type) value
    where e.enumtypid = to_regtype(lifecycle.state_type)
      and lifecycle.definition -> 'states' ? e.enumlabel
  ) labels (label, in_order)
  having count(*) > 0
$$;

-- The statement that generated code starts with. The table's name is tested first, since the
-- constant would fail to parse if no table had it. It runs under the caller's search_path, even
-- with the installer's rights, so every name and operator in it must be qualified.
create function weir_private.fit_sql(lifecycle weir_private.lifecycles) returns text
language sql stable
return format($$
    if pg_catalog.to_regclass(%3$L) is null then
      perform weir_caller.require_fit(%1$L, %2$s, pg_catalog.to_regclass(%3$L));
    elsif not weir_caller.require_fit(%1$L, %2$s, %3$L::pg_catalog.regclass) then
      null;%4$s
    end if;$$,
  (lifecycle).lifecycle, (lifecycle).revision, (lifecycle).table_sql,
  E'\n    elsif ' || weir_private.labels_changed_sql(lifecycle) || format($$ then
      perform weir_caller.require_fit(%L, %s, pg_catalog.to_regclass(%L));$$,
    (lifecycle).lifecycle, (lifecycle).revision, (lifecycle).table_sql));
