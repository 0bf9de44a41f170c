-- Several rate limits at once: all are spent, or none.

-- In lock order. Limits on the same bucket become one, so that their costs add up.
create function weir_private.merged_rate_limits(rates weir_private.rate_limit[])
returns weir_private.rate_limit[] language sql immutable as $$
  select array(
    select (r.key, min(r.max_hits), r.per, sum(r.cost))::weir_private.rate_limit
    from unnest(rates) r group by r.key, r.per order by r.key, r.per)
$$;

create function weir_private.combined(results weir.rate_result[]) returns weir.rate_result
language sql immutable as $$
  select bool_and(r.ok), min(r.remaining),
         case when bool_and(r.ok or r.retry_at is not null) then max(r.retry_at) end,
         max(r.reset_at)
  from unnest(results) r
$$;

create function weir_private.peek_rate_limits(rates weir_private.rate_limit[], at timestamptz)
returns weir.rate_result language sql stable as $$
  select weir_private.combined(array(
    select weir_private.peek_rate_limit(rate, at)
    from unnest(weir_private.merged_rate_limits(rates)) rate))
$$;

create function weir_private.spend_all(rates weir_private.rate_limit[]) returns weir.rate_result
language plpgsql as $$
declare
  v_buckets weir_private.rate_buckets[];
  v_results weir.rate_result[];
  v_verdict weir.rate_result;
  v_now timestamptz;
begin
  rates := weir_private.merged_rate_limits(rates);
  for i in 1 .. cardinality(rates) loop
    v_buckets[i] := weir_private.lock_bucket(rates[i]);
  end loop;
  v_now := weir_private.now();

  for i in 1 .. cardinality(rates) loop
    v_results[i] := weir_private.judge_hits(v_buckets[i], rates[i].max_hits, rates[i].cost, v_now);
  end loop;
  v_verdict := weir_private.combined(v_results);
  if not v_verdict.ok then
    return v_verdict;
  end if;
  for i in 1 .. cardinality(rates) loop
    v_results[i] := weir_private.spend_from(v_buckets[i], rates[i], v_now);
  end loop;
  return weir_private.combined(v_results);
end
$$;

create function weir_private.parse_rate_limit(item jsonb) returns weir_private.rate_limit
language sql set intervalstyle = 'postgres' as $$
  select weir_private.valid_rate_limit(
    i ->> 'key', (i ->> 'max_hits')::bigint, (i ->> 'per')::interval, (i ->> 'cost')::bigint)
  from weir_private.valid_item(item, '{key,max_hits,per,cost}') i
$$;

create function weir_private.parse_rate_limits(limits jsonb) returns weir_private.rate_limit[]
language plpgsql as $$
declare
  v_count integer := jsonb_array_length(weir_private.valid_batch('limits', limits));
  v_rates weir_private.rate_limit[];
  v_place integer;
  v_detail text;
begin
  if v_count = 0 then
    perform weir_private.bad_argument('invalid_batch', 'limits must not be empty');
  end if;
  for place in 1 .. v_count loop
    v_place := place;
    v_rates[place] := weir_private.parse_rate_limit(limits -> (place - 1));
  end loop;
  return v_rates;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('limit', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create function weir.try_spend_rate_limits(limits jsonb) returns weir.rate_result
language sql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
  select weir_private.spend_all(weir_private.parse_rate_limits(limits))
$$;

comment on function weir.try_spend_rate_limits is
'Like weir.spend_rate_limits, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limits(limits jsonb) returns weir.rate_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select weir_private.require_rate(weir.try_spend_rate_limits(limits))
$$;

comment on function weir.spend_rate_limits is
'Spends from all the limits, or raises WR004 and spends from none. Each is an object with `key`,
`max_hits`, `per` and optionally `cost`. The result is that of the tightest.';
