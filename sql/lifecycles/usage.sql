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
