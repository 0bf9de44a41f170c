-- Rates, leases and breakers side by side, and finding their keys.

create view weir.limits as
select
  kind, key, per, used, max, coalesce(used >= max, false) as is_refusing,
  case when used >= max then frees_at else ends_at end as until
from (
  select
    'rate' as kind, key, per, hits as used, max_hits as max, retry_at as frees_at,
    reset_at as ends_at
  from weir.rate_limits
  union all
  select
    'lease' as kind, key, null as per, count(*) as used,
    (array_agg(slots order by acquired_at desc))[1] as max, min(expires_at) as frees_at,
    max(expires_at) as ends_at
  from weir.leases
  group by key
  union all
  select
    'breaker' as kind, key, null as per, failures as used, max_failures as max,
    decays_at as frees_at, decays_at as ends_at
  from weir.breakers
) as limits;

comment on view weir.limits is
'Each rate''s window, lease and breaker that is in use. `max` is what its last caller gave, if any.
`until` is when one that is refusing has room again, and when any other will be unused.';

-- The keys of the rates and slots of an owner's plan, its spenders' included, but for those
-- whose path is so long that planned_key hashed it.
create function weir_private.planned_keys(of_owner text) returns setof text
language plpgsql stable as $$
declare
  v_key text collate "C";
  v_start text collate "C";
  v_end text collate "C";
begin
  for v_key in
    select weir_private.planned_key(l.name, of_owner, '{}') from weir_private.limits_of(of_owner) l
  loop
    v_start := regexp_replace(v_key, '[}][^}]*$', ',');
    v_end := left(v_start, -1) || '-';  -- the character after the comma
    return query
    select v_key collate "default"
    union select b.key collate "default" from weir_private.rate_buckets b
    where b.key >= v_start and b.key < v_end
    union select h.key collate "default" from weir_private.lease_holders h
    where h.key >= v_start and h.key < v_end;
  end loop;
end
$$;

create function weir_private.is_sought(stored text, part text, among text[], after_key text)
returns boolean language sql immutable
return stored > coalesce(after_key, '') collate "C" and (part is null or strpos(stored, part) > 0)
  and (among is null or stored = any(among));

create function weir_private.find_limit_keys(
  part text, of_owner text, nearly_full boolean, after_key text, max_keys integer, caller name
) returns text[]
language plpgsql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_now timestamptz := weir_private.now();
  v_max bigint := weir_private.valid_number('max_keys', coalesce(max_keys, 100), 1, 10000);
  v_hidden text[] := weir_private.hidden_rate_keys(caller);
  v_planned text[] collate "C";
begin
  if of_owner is not null then
    v_planned :=
      array(select weir_private.planned_keys(weir_private.valid_key('of_owner', of_owner)));
  end if;
  return array(
    (select distinct b.key from weir_private.rate_buckets b
     where weir_private.is_sought(b.key, part, v_planned, after_key)
       and b.ends[cardinality(b.ends)] > v_now and b.key not like all (v_hidden)
       and (nearly_full is not true or b.was_nearly_full)
     order by b.key limit v_max)
    union
    select h.key from weir_private.lease_holders h
    where weir_private.is_sought(h.key, part, v_planned, after_key) and h.expires_at > v_now
    union
    select b.key from weir_private.breakers b
    where weir_private.is_sought(b.key, part, v_planned, after_key) and b.decays_at > v_now
    order by 1 limit v_max);
end
$$;

create function weir.find_limit_keys(
  part text default null, of_owner text default null, nearly_full boolean default false,
  after_key text default null, max_keys integer default 100
) returns text[] language sql
return weir_private.find_limit_keys(part, of_owner, nearly_full, after_key, max_keys, current_user);

comment on function weir.find_limit_keys is
'Up to 10,000 keys of weir.limits, in order: those that contain `part`, and that the plan of
`of_owner` gives it. `nearly_full` leaves out the rates that have not reached nine tenths of their
limit since they were last idle. A search for a `part` may read every key that is in use.';
