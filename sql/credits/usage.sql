-- Reports on the ledger: what was spent, which grant paid, and which call wrote an entry.

create type weir.usage_line as (
  period_start timestamptz,
  period_end timestamptz,
  spender text[],
  value text,
  amount numeric,
  entries bigint,
  keys jsonb,
  sums jsonb
);

comment on type weir.usage_line is
'What one group spent in one period, less refunds, and in how many entries. `spender` is set in a
report by spender. `keys` has the group''s value of each metadata key, null for entries without it,
and `value` that of the first. `sums` has the total of each summed key.';

-- The start of each calendar period that the span touches, and then the end of the last.
create function weir_private.period_edges(
  since timestamptz, until timestamptz, every interval, time_zone text
) returns timestamptz[] language plpgsql as $$
declare
  v_anchor timestamptz := weir_private.calendar_anchor(time_zone);
  v_first bigint := weir_private.period_number(v_anchor, every, time_zone, since);
  v_last bigint :=
    weir_private.period_number(v_anchor, every, time_zone, until - interval '1 microsecond');
begin
  if v_last - v_first >= 100000 then
    perform weir_private.bad_argument(
      'too_many_periods',
      format('the report would span %s periods; the limit is 100000', v_last - v_first + 1));
  end if;
  return array(
    select weir_private.period_start(v_anchor, every, time_zone, number)
    from generate_series(v_first, v_last + 1) number order by number);
end
$$;

-- Lists the entry being posted under the time when it counts, or else when the open books begin.
create function weir_private.note_late_entry(account weir_private.account, counts_at timestamptz)
returns void language plpgsql as $$
begin
  counts_at := greatest(counts_at, weir_private.closed_until());
  insert into weir_private.late_entries (owner, bucket, reported_at, entry_id)
  values (account.owner, account.bucket, counts_at, account.next_id);
end
$$;

-- What usage reports show in a span of time: each spend, net of its refunds, and by themselves the
-- refunds whose spend was in closed books.
create function weir_private.spending(owner text, bucket text, since timestamptz, until timestamptz)
returns table (at timestamptz, spender text[], metadata jsonb, amount numeric, is_refund boolean)
language sql stable as $$
  select e.at, e.spender, e.metadata, -e.amount::numeric - (
    select coalesce(sum(r.amount), 0) from weir_private.credit_entries r
    where r.owner = spending.owner and r.refers_to = e.entry_id and r.kind = 'refund'
      and r.counts_at is null), e.amount > 0
  from (
    select e.created_at, e.entry_id, e.spender, e.metadata, e.amount
    from weir_private.credit_entries e
    where e.owner = spending.owner and e.bucket = spending.bucket and e.counts_at is null
      and e.created_at >= since and e.created_at < until
      and weir_private.is_spending(e.kind, e.amount)
    union all
    select l.reported_at, e.entry_id, spend.spender, spend.metadata, e.amount
    from weir_private.late_entries l
    join weir_private.credit_entries e on e.owner = spending.owner and e.entry_id = l.entry_id
    join weir_private.credit_entries spend on spend.owner = spending.owner
      and spend.entry_id = case e.kind when 'refund' then e.refers_to else e.entry_id end
    where l.owner = spending.owner and l.bucket = spending.bucket
      and l.reported_at >= since and l.reported_at < until
      and weir_private.is_spending(spend.kind, spend.amount)
  ) e (at, entry_id, spender, metadata, amount)
$$;

-- Returns the keys, or raises unless they are a flat list of at most eight.
create function weir_private.valid_keys(argument text, keys text[]) returns text[]
language plpgsql immutable as $$
begin
  if array_ndims(keys) > 1 or cardinality(keys) > 8 then
    perform weir_private.bad_argument(
      'invalid_value', argument || ' must be a flat list of at most 8 keys',
      jsonb_build_object('argument', argument));
  end if;
  return array(select weir_private.valid_key(argument, key) from unnest(keys) key);
end
$$;

create function weir.credit_usage(
  owner text, since timestamptz, until timestamptz default null, every interval default '1 day',
  by text default null, bucket text default 'default', time_zone text default 'UTC',
  sums text[] default null
) returns setof weir.usage_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_since timestamptz := weir_private.valid_instant('since', since);
  v_until timestamptz := weir_private.valid_instant('until', coalesce(
    until, greatest(weir_private.now() + interval '1 microsecond', v_since)));
  v_by text[] := weir_private.valid_keys(
    'by', case when $5 like '{%}' then $5::text[] when $5 is not null then array[$5] end);
  v_keys text[] := array_remove(v_by, 'spender');
  v_sums text[] := weir_private.valid_keys('sums', sums);
  v_edges timestamptz[] := weir_private.period_edges(
    v_since, v_until, weir_private.valid_every(coalesce(every, '1 day')),
    weir_private.valid_zone(coalesce(time_zone, 'UTC')));
begin
  if v_until < v_since then
    perform weir_private.bad_argument(
      'invalid_range', 'until must not be before since', '{"argument": "until"}');
  end if;

  -- An entry has a row for each summed key, and only the first of those carries its amount.
  return query
  select v_edges[g.period], v_edges[g.period + 1], g.spender collate "default",
         g.key_values[1] collate "default", sum(g.amount), sum(g.entries)::bigint,
         jsonb_object(v_keys, g.key_values),
         coalesce(jsonb_object_agg(v_sums[g.place], g.total) filter (where v_sums <> '{}'), '{}')
  from (
    select width_bucket(s.at, v_edges) as period,
           case when 'spender' = any (v_by) then coalesce(s.spender, '{}') end collate "C"
             as spender,
           array(select s.metadata ->> key from unnest(v_keys) key) collate "C" as key_values,
           place, sum(s.amount) filter (where place = 1) as amount,
           count(*) filter (where place = 1 and not s.is_refund) as entries,
           coalesce(sum((s.metadata -> v_sums[place])::numeric) filter (
             where jsonb_typeof(s.metadata -> v_sums[place]) = 'number' and not s.is_refund), 0)
             as total
    from weir_private.spending(v_owner, v_bucket, v_since, v_until) s,
         generate_series(1, greatest(cardinality(v_sums), 1)) place
    group by 1, 2, 3, 4
  ) g
  group by g.period, g.spender, g.key_values order by g.period, g.spender, g.key_values;
end
$$;

comment on function weir.credit_usage is
'Sums a bucket''s spending from `since` up to, but not including, `until` (by default now), for each
period of the calendar in `time_zone` that has any. `by` is ''spender'' or a metadata key, or
several as in ''{spender,model}''. `sums` names metadata keys whose numbers are added up. A refund
lowers the period that paid, or if that is closed, the first open one.';

create view weir.credit_draws as
select
  d.owner, d.entry_id, d.grant_id, g.bucket, d.amount,
  nullif(g.expires_at, 'infinity') as expires_at, d.covers_debt
from weir_private.credit_draws as d
inner join weir_private.credit_grants as g on d.owner = g.owner and d.grant_id = g.grant_id;

comment on view weir.credit_draws is
'What each entry took from a grant (negative) or gave to it. The rest of the entry''s amount is
credit that has no grant. `covers_debt` marks what a grant lost to a debt; at the end of an
allowance''s period, that has an id but no entry.';

create view weir.credit_requests as
select
  owner, idempotency_key,
  request ->> 'operation' as operation,
  (result ->> 'entry_id')::bigint as entry_id,
  (result ->> 'hold_id')::bigint as hold_id
from weir_private.credit_requests;

comment on view weir.credit_requests is
'Each idempotency key that an owner has used, with the entry or the hold that its call made.';
