-- The view of rate limits is here, and not among the limits, since a transition's rate keys have
-- subjects and actors in them.

-- A LIKE pattern for the rate keys of each lifecycle whose table the caller may not wholly read.
create function weir_private.hidden_rate_keys(caller name) returns text[]
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  if to_regclass('weir_private.lifecycles') is null then  -- a Citus worker, asked for one key
    return '{}'::text[];
  end if;
  return array(
    select regexp_replace(prefix, E'[%_\\\\]', E'\\\\\\&', 'g') || '%'
    from weir_private.lifecycles l,
         left(weir_private.rate_key(l.lifecycle, '', '', '', ''), -4) prefix
    where not weir_private.can_manage(caller) and not exists (
      select from pg_class c
      where c.oid = to_regclass(l.table_sql) and not c.relrowsecurity
        and has_schema_privilege(caller, c.relnamespace, 'usage')
        and has_table_privilege(caller, c.oid, 'select')));
end
$$;

create view weir.rate_limits with (security_barrier) as
select
  b.key, b.per, sum(slice.hits)::bigint as hits, max(slice.ends_at) as reset_at, b.max_hits,
  weir_private.full_until(b.hits, b.ends, b.max_hits, (select weir_private.now())) as retry_at
from weir_private.rate_buckets as b, unnest(b.hits, b.ends) as slice (hits, ends_at)
where slice.ends_at > (select weir_private.now())
  and b.key not like all((select weir_private.hidden_rate_keys(current_user))::text[])
group by b.key, b.per, b.max_hits, b.hits, b.ends;

comment on view weir.rate_limits is
'The windows that have hits now. `max_hits` is that of the last hit, and `retry_at` is set while one
more would not fit. Below the manage level, the windows of a lifecycle''s transitions show
only to roles that may see every row of its table.';
