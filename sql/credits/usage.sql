-- Reports on the ledger: what was spent, which grant paid, and which call wrote an entry.

create type weir.usage_line as (
  period_start timestamptz,
  period_end timestamptz,
  spender text[],
  value text,
  amount numeric,
  entries bigint
);

comment on type weir.usage_line is
'What one group spent in one period, less refunds, and in how many entries. `spender` is set in a
report by spender, and `value` in one by a metadata key; it is null for entries without that key.';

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

create function weir.credit_usage(
  owner text, since timestamptz, until timestamptz default null, every interval default '1 day',
  by text default null, bucket text default 'default', time_zone text default 'UTC'
) returns setof weir.usage_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_since timestamptz := weir_private.valid_instant('since', since);
  v_until timestamptz := weir_private.valid_instant('until', coalesce(
    until, greatest(weir_private.now() + interval '1 microsecond', v_since)));
  v_by text := case when $5 is not null then weir_private.valid_key('by', $5) end;
  v_edges timestamptz[] := weir_private.period_edges(
    v_since, v_until, weir_private.valid_every(coalesce(every, '1 day')),
    weir_private.valid_zone(coalesce(time_zone, 'UTC')));
begin
  if v_until < v_since then
    perform weir_private.bad_argument(
      'invalid_range', 'until must not be before since', '{"argument": "until"}');
  end if;

  return query
  select v_edges[g.period], v_edges[g.period + 1], g.spender collate "default",
         g.value collate "default", g.amount, g.entries
  from (
    select width_bucket(s.created_at, v_edges) as period,
           case when v_by = 'spender' then coalesce(s.spender, '{}') end collate "C" as spender,
           case when v_by <> 'spender' then s.metadata ->> v_by end collate "C" as value,
           sum(s.amount) as amount, count(*) as entries
    from weir_private.spending(v_owner, v_bucket, v_since, v_until) s
    group by 1, 2, 3
  ) g
  order by g.period, g.spender, g.value;
end
$$;

comment on function weir.credit_usage is
'Sums a bucket''s spending from `since` up to, but not including, `until` (by default now), for each
period of the calendar in `time_zone` that has any. `by` is ''spender'' or a metadata key. Spending
is what budgets count: a refund lowers the period that paid.';

create view weir.credit_draws as
select d.owner, d.entry_id, d.grant_id, g.bucket, d.amount, g.expires_at, d.covers_debt
from weir_private.credit_draws as d
inner join weir_private.credit_grants as g on d.owner = g.owner and d.grant_id = g.grant_id;

comment on view weir.credit_draws is
'What each entry took from a grant (negative) or gave to it. The rest of the entry''s amount is
credit that does not expire. `covers_debt` marks what a grant lost to an overdraft.';

create view weir.credit_requests as
select
  owner, idempotency_key,
  request ->> 'operation' as operation,
  (result ->> 'entry_id')::bigint as entry_id,
  (result ->> 'hold_id')::bigint as hold_id
from weir_private.credit_requests;

comment on view weir.credit_requests is
'Each idempotency key that an owner has used, with the entry or the hold that its call made.';
