-- Several rate limits at once: all are spent, or none.

-- Sorts the limits into lock order. Those on the same window become one, so that their costs add
-- up.
create function weir_private.merged_rate_limits(rates weir_private.rate_limit[])
returns weir_private.rate_limit[] language plpgsql immutable as $$
begin
  for i in 2 .. cardinality(rates) loop
    if rates[i - 1].key >= rates[i].key then
      return array(
        select weir_private.valid_rate_limit(r.key, min(r.max_hits), r.per, sum(r.cost)::bigint)
        from unnest(rates) r group by r.key, r.per order by r.key, r.per);
    end if;
  end loop;
  return rates;
end
$$;

-- The result that stands for all: the refusal with the longest wait, since no earlier try can
-- succeed, or if none refused, the result with the least room.
create function weir_private.combined(results weir.rate_result[]) returns weir.rate_result
language sql immutable as $$
  select r from unnest(results) r
  order by r.ok, r.retry_at desc nulls first, r.remaining, r.reset_at desc, r.key collate "C", r.per
  limit 1
$$;

-- Whether every cost would fit. Takes no lock and writes nothing.
create function weir_private.peek_rate_limits(rates weir_private.rate_limit[])
returns weir.rate_result language sql stable as $$
  select weir_private.combined(array(
    select weir_private.peek_rate_limit(rate)
    from unnest(weir_private.merged_rate_limits(rates)) rate))
$$;

-- Locks every window, then spends from all of them or, if one refuses, from none.
create function weir_private.spend_all(rates weir_private.rate_limit[]) returns weir.rate_result
language plpgsql as $$
declare
  v_rates weir_private.rate_limit[] := weir_private.merged_rate_limits(rates);
  v_counted record := weir_private.count_hits(v_rates, weir_private.lock_windows(v_rates, false));
  v_verdict weir.rate_result := weir_private.combined(v_counted.results);
begin
  if v_verdict.ok then
    perform weir_private.save_windows(v_counted.changed);
  end if;
  return v_verdict;
end
$$;

-- One object of a JSON batch as a valid request.
create function weir_private.parse_rate_limit(item jsonb) returns weir_private.rate_limit
language plpgsql as $$
begin
  item := weir_private.valid_item(item, '{key,max_hits,per,cost}');
  return weir_private.valid_rate_limit(
    item ->> 'key', weir_private.whole_number(item, 'max_hits'),
    weir.parse_duration(item ->> 'per'), weir_private.whole_number(item, 'cost'));
end
$$;

-- A JSON batch as valid requests. An error names the `argument`, or the `item` and its position.
-- Hits often differ in their key alone, and then the rest is read only once.
create function weir_private.parse_hits(argument text, item text, hits jsonb)
returns weir_private.rate_limit[] language plpgsql as $$
declare
  v_count integer := jsonb_array_length(weir_private.valid_batch(argument, hits));
  v_item jsonb;
  v_terms jsonb;
  v_rate weir_private.rate_limit;
  v_rates weir_private.rate_limit[] := array[]::weir_private.rate_limit[];
  v_detail text;
begin
  for place in 1 .. v_count loop
    v_item := hits -> (place - 1);
    if (case when jsonb_typeof(v_item) = 'object' then v_item - 'key' = v_terms end) then
      v_rate.key := weir_private.valid_key('key', v_item ->> 'key');
    else
      v_rate := weir_private.parse_rate_limit(v_item);
      v_terms := v_item - 'key';
    end if;
    v_rates[place] := v_rate;
  end loop;
  return v_rates;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at(
    item, case when v_item is not null then cardinality(v_rates) + 1 end, sqlstate, sqlerrm,
    v_detail);
  return null;
end
$$;

-- The limits of one decision, of which there must be some.
create function weir_private.parse_rate_limits(limits jsonb) returns weir_private.rate_limit[]
language plpgsql as $$
begin
  if limits = '[]' then
    perform weir_private.bad_argument('invalid_batch', 'limits must not be empty');
  end if;
  return weir_private.parse_hits('limits', 'limit', limits);
end
$$;

create function weir.try_spend_rate_limits(limits jsonb) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.spend_all(weir_private.parse_rate_limits(limits));
end
$$;

comment on function weir.try_spend_rate_limits is
'Like weir.spend_rate_limits, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limits(limits jsonb) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.require_rate(
    weir_private.spend_all(weir_private.parse_rate_limits(limits)));
end
$$;

comment on function weir.spend_rate_limits is
'Spends from all the limits, or raises WR004 and spends from none. Each is an object with `key`,
`max_hits`, `per` and optionally `cost`. The result is that of the limit that refuses for longest,
or if none refuses, of the one with the least room.';
