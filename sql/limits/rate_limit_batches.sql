-- Many hits at once, with one read and one write of each window. Every call that spends from
-- several windows goes through lock_windows, count_hits and save_windows.

-- Creates and locks the windows, but for those that an open transaction is creating too. An insert
-- cannot skip those, so it gives up after a moment, and each half is then tried by itself.
create function weir_private.create_free_windows(rates weir_private.rate_limit[]) returns void
language plpgsql set lock_timeout = '2ms' as $$
begin
  perform weir_private.lock_window(rate) from unnest(rates) rate;
exception when lock_not_available then
  if cardinality(rates) > 1 then
    perform weir_private.create_free_windows(rates[:cardinality(rates) / 2]);
    perform weir_private.create_free_windows(rates[cardinality(rates) / 2 + 1:]);
  end if;
end
$$;

-- Locks and returns those of the windows that exist and that nobody else has locked, with a null
-- in the place of each other one.
create function weir_private.lock_free_windows(rates weir_private.rate_limit[])
returns weir_private.rate_buckets[] language plpgsql as $$
begin
  return array(
    select (select b from weir_private.rate_buckets b
            where b.key = r.key and b.per = r.per for no key update skip locked)
    from unnest(rates) r);
end
$$;

create function weir_private.window_exists(rate weir_private.rate_limit) returns boolean
language plpgsql stable as $$
begin
  perform from weir_private.rate_buckets b where b.key = rate.key and b.per = rate.per;
  return found;
end
$$;

-- Locks and returns the windows in the order given, and creates those that are new. With
-- `skip_locked`, one that someone else has locked is null.
create function weir_private.lock_windows(rates weir_private.rate_limit[], skip_locked boolean)
returns weir_private.rate_buckets[] language plpgsql as $$
declare
  v_windows weir_private.rate_buckets[] := array[]::weir_private.rate_buckets[];
begin
  if skip_locked is not true then
    for i in 1 .. coalesce(cardinality(rates), 0) loop
      v_windows[i] := weir_private.lock_window(rates[i]);
    end loop;
    return v_windows;
  end if;
  v_windows := weir_private.lock_free_windows(rates);
  if num_nulls(variadic v_windows) = 0 then
    return v_windows;
  end if;
  perform weir_private.create_free_windows(array(
    select rate from unnest(rates) rate where not weir_private.window_exists(rate)));
  return weir_private.lock_free_windows(rates);
end
$$;

-- Judges each hit in turn, and adds it to its window if it fits. Stores no hit. `places` gives the
-- place of each hit's window in `windows`, by default the hit's own. A null window answers null.
create function weir_private.count_hits(
  rates weir_private.rate_limit[], windows weir_private.rate_buckets[],
  places integer[] default null,
  out unspent weir.rate_result[],          -- each hit's result, with the figures from before it
  out results weir.rate_result[],          -- the same, with the figures from after it
  out changed weir_private.rate_buckets[]  -- for save_windows
) language plpgsql as $$
declare
  v_place integer;
  v_rate weir_private.rate_limit;
  v_window weir_private.rate_buckets;
  v_times timestamptz[];
  v_result weir.rate_result;
begin
  unspent := array_fill(v_result, array[cardinality(rates)]);
  results := unspent;
  for i in 1 .. cardinality(rates) loop
    v_rate := rates[i];
    v_place := coalesce(places[i], i);
    v_window := coalesce(changed[v_place], windows[v_place]);
    continue when v_window.key is null;
    v_times[v_place] := coalesce(v_times[v_place], weir_private.now_for(v_rate.key));
    if weir_private.is_ahead(v_window, v_times[v_place]) then
      v_window := weir_private.pull_back(v_window, v_times[v_place]);
    end if;
    v_result := weir_private.judge_hits(v_window, v_rate.max_hits, v_rate.cost, v_times[v_place]);
    unspent[i] := v_result;
    if v_result.ok then
      v_result.remaining := v_result.remaining - v_rate.cost;
      v_window := weir_private.with_hits(v_window, v_rate.cost, v_times[v_place], v_result);
      changed[v_place] := v_window;
      v_result.reset_at := v_window.ends[cardinality(v_window.ends)];
    end if;
    results[i] := v_result;
  end loop;
end
$$;

-- Stores locked windows, and passes over nulls. Every row exists. An upsert finds each by its key,
-- where a join might read the whole table.
create function weir_private.save_windows(windows weir_private.rate_buckets[]) returns void
language plpgsql as $$
begin
  insert into weir_private.rate_buckets (key, per, sweep_at, hits, ends, max_hits, was_nearly_full)
  select w.key, w.per, w.sweep_at, w.hits, w.ends, w.max_hits, w.was_nearly_full
  from unnest(windows) w where w.key is not null
  on conflict on constraint rate_buckets_pkey do update
    set hits = excluded.hits, ends = excluded.ends, max_hits = excluded.max_hits,
        was_nearly_full = excluded.was_nearly_full;
end
$$;

create function weir.spend_rate_limit_batch(hits jsonb, skip_locked boolean default false)
returns setof json
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_rates weir_private.rate_limit[] := weir_private.parse_hits('hits', 'hit', hits);
  v_firsts weir_private.rate_limit[];  -- one hit of each window, in lock order
  v_ranks integer[];                   -- for each hit, the place of its window in that order
  v_counted record;
begin
  select array_agg(v_rates[h.place] order by h.rank) filter (where h.is_first),
         array_agg(h.rank order by h.place)
  into v_firsts, v_ranks
  from (select r.ordinality::integer as place, dense_rank() over by_window as rank,
               rank() over by_window = row_number() over by_window as is_first
        from unnest(v_rates) with ordinality r
        window by_window as (order by r.key, r.per)) h;
  v_counted :=
    weir_private.count_hits(v_rates, weir_private.lock_windows(v_firsts, skip_locked), v_ranks);
  perform weir_private.save_windows(v_counted.changed);
  return query
  select case when r.ok is not null then to_json(r) end from unnest(v_counted.results) r;
end
$$;

comment on function weir.spend_rate_limit_batch is
'Judges up to 10,000 hits, each by itself and in order, and returns for each what
weir.try_spend_rate_limit would, as JSON. A hit is an object with `key`, `max_hits`, `per` and
optionally `cost`. With `skip_locked`, the hits of a window that another transaction has locked
answer null and spend nothing.';
