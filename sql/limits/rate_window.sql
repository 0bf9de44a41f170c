-- The sliding window, as pure functions of a bucket. A slice spans a twentieth of `per` and counts
-- until its last hit is `per` old. So no span of `per` ever has too many hits, capacity returns at
-- most one slice late, and a bucket has at most 21 slices, however many hits it allows.

create type weir.rate_result as (
  ok boolean,
  remaining bigint,
  retry_at timestamptz,
  reset_at timestamptz
);

comment on type weir.rate_result is
'`retry_at` is when a refused cost will fit; null if it never will. `reset_at` is when every hit so
far will have left the window.';

create function weir_private.judge_hits(
  bucket weir_private.rate_buckets, max_hits bigint, cost bigint, at timestamptz
) returns weir.rate_result language plpgsql immutable as $$
declare
  v_last integer := cardinality(bucket.ends);
  v_room bigint := max_hits;
  v_retry_at timestamptz;
begin
  -- Newest first: the slice that leaves too little room is the one to wait for.
  for i in reverse v_last .. width_bucket(at, bucket.ends) + 1 loop
    v_room := v_room - bucket.hits[i];
    if v_room < cost then
      v_retry_at := coalesce(v_retry_at, bucket.ends[i]);
    end if;
  end loop;
  return (v_room >= cost, greatest(v_room, 0), case when cost <= max_hits then v_retry_at end,
          greatest(bucket.ends[v_last], at))::weir.rate_result;
end
$$;

-- Drops the slices that have ended, and counts the new hits.
create function weir_private.with_hits(
  bucket weir_private.rate_buckets, cost bigint, at timestamptz
) returns weir_private.rate_buckets language plpgsql immutable as $$
declare
  v_first integer := width_bucket(at, bucket.ends) + 1;
  v_last integer := cardinality(bucket.ends);
  v_ends_at timestamptz := weir_private.add_utc(at, bucket.per);
begin
  if v_first <= v_last and bucket.ends[v_last] >= date_bin(
    greatest((v_ends_at - at) / 20, interval '1 microsecond'), v_ends_at, timestamptz 'epoch'
  ) then
    bucket.hits := bucket.hits[v_first:v_last - 1] || (bucket.hits[v_last] + cost);
    bucket.ends := bucket.ends[v_first:v_last - 1] || greatest(bucket.ends[v_last], v_ends_at);
  else
    bucket.hits := bucket.hits[v_first:] || cost;
    bucket.ends := bucket.ends[v_first:] || v_ends_at;
  end if;
  return bucket;
end
$$;
