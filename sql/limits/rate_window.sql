-- The sliding window, as pure functions of its row. A slice spans a twentieth of `per` and counts
-- until its last hit is `per` old. So no span of `per` ever has too many hits, capacity returns at
-- most one slice late, and a window has at most 21 slices, however many hits it allows.

create type weir.rate_result as (
  ok boolean,
  remaining bigint,
  retry_at timestamptz,
  reset_at timestamptz,
  key text,
  max_hits bigint,
  per interval
);

comment on type weir.rate_result is
'`retry_at` is when a refused cost will fit; null if it never will. `reset_at` is when every hit so
far will have left the window. `key`, `max_hits` and `per` say which limit the figures belong to.';

-- Whether `cost` more hits fit the window at this instant. `remaining` is the room before them.
create function weir_private.judge_hits(
  recent weir_private.rate_buckets, max_hits bigint, cost bigint, at timestamptz
) returns weir.rate_result language plpgsql immutable as $$
declare
  v_last integer := cardinality(recent.ends);
  v_room bigint := max_hits;
  v_result weir.rate_result;
begin
  -- Newest first: the slice that leaves too little room is the one to wait for.
  for i in reverse v_last .. width_bucket(at, recent.ends) + 1 loop
    v_room := v_room - recent.hits[i];
    if v_room < cost and cost <= max_hits then
      v_result.retry_at := coalesce(v_result.retry_at, recent.ends[i]);
    end if;
  end loop;
  v_result.ok := v_room >= cost;
  v_result.remaining := greatest(v_room, 0);
  v_result.reset_at := greatest(recent.ends[v_last], at);
  v_result.key := recent.key;
  v_result.max_hits := max_hits;
  v_result.per := recent.per;
  return v_result;
end
$$;

-- When a window of these slices will have room for a hit; null if it has now.
create function weir_private.full_until(
  hits bigint[], ends timestamptz[], max_hits bigint, at timestamptz
) returns timestamptz
language plpgsql immutable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_window weir_private.rate_buckets;
begin
  v_window.hits := hits;
  v_window.ends := ends;
  return (weir_private.judge_hits(v_window, max_hits, 1, at)).retry_at;
end
$$;

create function weir_private.is_nearly_full(result weir.rate_result) returns boolean
language sql immutable
return (result).remaining <= (result).max_hits / 10;

-- Returns the window with `cost` more hits, and without the slices that have ended. It notes the
-- `result` of a spend for operators.
create function weir_private.with_hits(
  recent weir_private.rate_buckets, cost bigint, at timestamptz,
  result weir.rate_result default null
) returns weir_private.rate_buckets language plpgsql immutable as $$
declare
  v_first integer := width_bucket(at, recent.ends) + 1;
  v_last integer := cardinality(recent.ends);
  v_ends_at timestamptz := weir_private.add_utc(at, recent.per);
begin
  if v_first <= v_last and recent.ends[v_last] >= date_bin(
    greatest((v_ends_at - at) / 20, interval '1 microsecond'), v_ends_at, timestamptz 'epoch'
  ) then
    recent.hits := recent.hits[v_first:v_last - 1] || (recent.hits[v_last] + cost);
    recent.ends := recent.ends[v_first:v_last - 1] || greatest(recent.ends[v_last], v_ends_at);
  else
    recent.hits := recent.hits[v_first:] || cost;
    recent.ends := recent.ends[v_first:] || v_ends_at;
  end if;
  recent.max_hits := coalesce(result.max_hits, recent.max_hits);
  if weir_private.is_nearly_full(result) then
    recent.was_nearly_full := true;
  end if;
  return recent;
end
$$;

-- Returns the window with `change` added to the slice that once ended at `ends_at`. Later hits may
-- have moved that end, so it is the first slice that ends no earlier. An emptied slice is dropped.
create function weir_private.with_slice_changed(
  recent weir_private.rate_buckets, ends_at timestamptz, change bigint
) returns weir_private.rate_buckets language plpgsql immutable as $$
declare
  v_slice integer := width_bucket(ends_at - interval '1 microsecond', recent.ends) + 1;
begin
  if recent.hits[v_slice] + change > 0 then
    recent.hits[v_slice] := recent.hits[v_slice] + change;
  else
    recent.hits := recent.hits[:v_slice - 1] || recent.hits[v_slice + 1:];
    recent.ends := recent.ends[:v_slice - 1] || recent.ends[v_slice + 1:];
  end if;
  return recent;
end
$$;
