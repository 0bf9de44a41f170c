-- Stores the hits of a window that the caller has locked, and has judged and spent from by itself.
create function weir_private.save_window(
  rate weir_private.rate_limit, recent weir_private.rate_buckets
) returns void language plpgsql as $$
begin
  update weir_private.rate_buckets b set hits = recent.hits, ends = recent.ends
  where b.key = rate.key and b.per = rate.per;
end
$$;
