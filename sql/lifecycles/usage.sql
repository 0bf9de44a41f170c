-- The columns of a lifecycle's table that a role may not select.
create function weir_private.hidden_columns(lifecycle weir_private.lifecycles, viewer name)
returns text[] language sql stable as $$
  select array(
    select a.attname::text from pg_attribute a
    where a.attrelid = to_regclass(lifecycle.table_sql) and a.attnum > 0 and not a.attisdropped
      and not has_column_privilege(viewer, a.attrelid, a.attnum, 'select'))
$$;

-- Whether the quota's max is the value of one of these columns.
create function weir_private.max_is_among(quota weir_private.quota, columns text[]) returns boolean
language sql stable as $$
  select exists (
    select from unnest(columns) name
    where strpos(quota.max_sql, 't.' || weir_private.name_sql(name)) > 0)
$$;

-- Counts every scope of every quota of a lifecycle, and leaves out the values of columns that
-- `viewer` may not select. Reads the whole table.
create function weir_private.usage_of(lifecycle text, viewer name)
returns table (state text, quota text, scope jsonb, used bigint, max bigint)
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_fit(l.lifecycle, l.revision) from weir_private.lifecycles l
  where l.lifecycle = usage_of.lifecycle and l.attached;
  select q.state, q.name, u.scope - hidden, u.used,
         case when not weir_private.max_is_among(q, hidden) then u.max end
  from weir_private.lifecycles l
  cross join weir_private.hidden_columns(l, viewer) hidden
  join weir_private.states s on s.lifecycle = l.lifecycle
  cross join unnest(s.quotas) q
  cross join jsonb_to_recordset(weir_private.ask(l, format(
    'select pg_catalog.jsonb_agg(u.*) from (select '
    '(select pg_catalog.to_jsonb(c.*) from (select %1$s) c) as scope, '
    'pg_catalog.count(*) as used, pg_catalog.min(%2$s) as max '
    'from %3$s t where %4$s group by (%1$s)) u',
    weir_private.column_list(q.scope), coalesce(q.max_sql, q.max::text), l.table_sql,
    weir_private.is_counted(l, q.state)))) u (scope jsonb, used bigint, max bigint)
  where l.lifecycle = usage_of.lifecycle
$$;

create view weir.quota_usage with (security_barrier) as
select l.lifecycle, u.state, u.quota, u.scope, u.used, u.max
from (
  select r.lifecycle from weir_private.readable_lifecycles as r
  where r.sees_every_row
) as l, weir_private.usage_of(l.lifecycle, current_user) as u;

comment on view weir.quota_usage is
'Each quota''s scopes, with their counts and limits. It reads whole tables, and shows only those
whose every row the role may see. A column that the role may not select is left out of `scope`, and
a `max` that comes from one is null.';
