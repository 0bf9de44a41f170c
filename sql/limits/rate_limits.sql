-- One request to spend `cost` hits from the window of `key` and `per`.
create type weir_private.rate_limit as (
  key text collate "C",
  max_hits bigint,
  per interval,
  cost bigint
);

-- Builds a request, or raises if an argument is out of range. A null cost is 1.
create function weir_private.valid_rate_limit(key text, max_hits bigint, per interval, cost bigint)
returns weir_private.rate_limit language plpgsql immutable as $$
declare
  v_rate weir_private.rate_limit;
begin
  v_rate.key := weir_private.valid_key('key', key);
  v_rate.max_hits := weir_private.valid_number('max_hits', max_hits, 0);
  v_rate.per := weir_private.valid_duration('per', per);
  v_rate.cost := weir_private.valid_number('cost', coalesce(cost, 1), 1);
  return v_rate;
end
$$;

-- Locks and returns a limit's window, which it creates if need be. A lock without a write is
-- enough, since every spender goes on to update the row: a rival with an older snapshot then fails
-- with 40001.
create function weir_private.lock_window(rate weir_private.rate_limit)
returns weir_private.rate_buckets language plpgsql as $$
declare
  v_window weir_private.rate_buckets;
begin
  select * into v_window from weir_private.rate_buckets b
  where b.key = rate.key and b.per = rate.per for no key update;

  if not found then
    v_window.sweep_at := weir_private.add_utc(weir_private.now(), rate.per);
    insert into weir_private.rate_buckets as b (key, per, sweep_at, hits, ends, generation)
    values (rate.key, rate.per, v_window.sweep_at, '{}', '{}', gen_random_uuid())
    on conflict on constraint rate_buckets_pkey do update set hits = b.hits
    returning * into v_window;
  end if;
  return v_window;
end
$$;

-- Stores the hits of a window that the caller has locked, and returns the window.
create function weir_private.save_window(recent weir_private.rate_buckets)
returns weir_private.rate_buckets language plpgsql as $$
begin
  update weir_private.rate_buckets b
  set hits = recent.hits, ends = recent.ends, max_hits = recent.max_hits,
      was_nearly_full = recent.was_nearly_full
  where b.key = recent.key and b.per = recent.per;
  return recent;
end
$$;

-- A locked window whose hits count for no longer than `per` from `at`. Those made while the clock
-- was ahead would otherwise block the key until it had caught up.
create function weir_private.pull_back(recent weir_private.rate_buckets, at timestamptz)
returns weir_private.rate_buckets language plpgsql as $$
begin
  select array_agg(s.hits order by s.ends_at), array_agg(s.ends_at order by s.ends_at)
  into recent.hits, recent.ends
  from (select least(ends_at, weir_private.add_utc(at, recent.per)), sum(hits)::bigint
        from unnest(recent.ends, recent.hits) slice (ends_at, hits) group by 1) s (ends_at, hits);
  return weir_private.save_window(recent);
end
$$;

create function weir_private.is_ahead(recent weir_private.rate_buckets, at timestamptz)
returns boolean language sql immutable
return (recent).ends[cardinality((recent).ends)] > weir_private.add_utc(at, (recent).per);

-- Locks one limit's window, and spends from it if the cost fits. This is count_hits for a lone hit,
-- which is the commonest call and would be slowed by the arrays.
create function weir_private.spend_one(rate weir_private.rate_limit) returns weir.rate_result
language plpgsql as $$
declare
  v_window weir_private.rate_buckets := weir_private.lock_window(rate);
  v_now timestamptz := weir_private.now();
  v_result weir.rate_result;
begin
  if weir_private.is_ahead(v_window, v_now) then
    v_window := weir_private.pull_back(v_window, v_now);
  end if;
  v_result := weir_private.judge_hits(v_window, rate.max_hits, rate.cost, v_now);
  if v_result.ok then
    v_result.remaining := v_result.remaining - rate.cost;
    v_window := weir_private.save_window(
      weir_private.with_hits(v_window, rate.cost, v_now, v_result));
    v_result.reset_at := v_window.ends[cardinality(v_window.ends)];
  end if;
  return v_result;
end
$$;

-- Adds `change`, of either sign, to a cost that was spent earlier, even past the limit. `ends_at`
-- and `generation` are those of the window just after that spend. Once the cost has left the window
-- there is nothing to give back, and an excess counts from now, or slow work would never count.
create function weir_private.correct_hits(
  rate weir_private.rate_limit, change bigint, ends_at timestamptz, generation uuid
) returns void language plpgsql as $$
declare
  v_window weir_private.rate_buckets := weir_private.lock_window(rate);
  v_now timestamptz := weir_private.now();
  v_result weir.rate_result;
begin
  if v_now < ends_at and v_window.generation is not distinct from generation then
    v_window := weir_private.with_slice_changed(v_window, ends_at, change);
  elsif change > 0 then
    v_window := weir_private.with_hits(v_window, change, v_now);
  else
    return;
  end if;
  if change > 0 then
    v_result := weir_private.judge_hits(v_window, v_window.max_hits, 1, v_now);
    v_window.was_nearly_full :=
      nullif(v_window.was_nearly_full or weir_private.is_nearly_full(v_result), false);
  end if;
  v_window := weir_private.save_window(v_window);
end
$$;

-- The rate's window, which is empty if it has no row. Takes no lock.
create function weir_private.read_window(rate weir_private.rate_limit)
returns weir_private.rate_buckets language plpgsql stable as $$
declare
  v_window weir_private.rate_buckets;
begin
  select * into v_window from weir_private.rate_buckets b
  where b.key = rate.key and b.per = rate.per;
  if not found then
    v_window.key := rate.key;
    v_window.per := rate.per;
    v_window.ends := '{}';
  end if;
  return v_window;
end
$$;

-- Whether the cost would fit. Takes no lock and writes nothing.
create function weir_private.peek_rate_limit(rate weir_private.rate_limit) returns weir.rate_result
language plpgsql stable as $$
begin
  return weir_private.judge_hits(
    weir_private.read_window(rate), rate.max_hits, rate.cost, weir_private.now());
end
$$;

-- A refusal as a denial: `code`, `message` and the figures of the limit that refused.
create function weir_private.rate_denial(result weir.rate_result) returns jsonb
language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'code', 'rate_limited',
  'message', case
    when (result).retry_at is null
      then 'the cost is more than the rate limit ever allows for '
        || weir_private.quoted((result).key)
    else 'rate limit reached for ' || weir_private.quoted((result).key)
      || '; try again at ' || weir_private.utc_text((result).retry_at)
  end,
  'key', (result).key,
  'max_hits', (result).max_hits,
  'remaining', (result).remaining,
  'retry_at', weir_private.utc_text((result).retry_at)));

-- Returns the result, or raises WR004 if it is a refusal.
create function weir_private.require_rate(result weir.rate_result) returns weir.rate_result
language plpgsql as $$
begin
  if not result.ok then
    perform weir_private.refuse('WR004', weir_private.rate_denial(result));
  end if;
  return result;
end
$$;

create function weir.try_spend_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.spend_one(weir_private.valid_rate_limit(key, max_hits, per, cost));
end
$$;

comment on function weir.try_spend_rate_limit is
'Like weir.spend_rate_limit, but returns a refusal as a row with `ok` false.';

create function weir.spend_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns setof weir.rate_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return next weir_private.require_rate(
    weir_private.spend_one(weir_private.valid_rate_limit(key, max_hits, per, cost)));
end
$$;

comment on function weir.spend_rate_limit is
'Counts `cost` hits, unless some span of `per` would then have more than `max_hits`; that raises
WR004 and spends nothing. Each `per` of a key is a window of its own.';

create function weir.check_rate_limit(
  key text, max_hits bigint, per interval, cost bigint default 1
) returns weir.rate_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return weir_private.peek_rate_limit(weir_private.valid_rate_limit(key, max_hits, per, cost));
end
$$;

comment on function weir.check_rate_limit is
'Whether the cost would fit now, and how many hits remain. Takes no lock and spends nothing.';

create function weir.reset_rate_limit(key text, per interval default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_generation uuid := gen_random_uuid();
begin
  update weir_private.rate_buckets b set hits = '{}', ends = '{}', generation = v_generation
  where b.key = v_key and b.per = coalesce(reset_rate_limit.per, b.per) and b.hits <> '{}';
  return found;
end
$$;

comment on function weir.reset_rate_limit is
'Forgets a key''s hits, for one `per` or for all. Returns whether it had any.';

-- Gives windows new keys. `starts` maps how keys start to how they shall. Any other window whose
-- key has one of the new starts is deleted.
create function weir_private.move_windows(starts jsonb) returns void
language plpgsql as $$
declare
  v_starts text[] := array(select unnest(array[key, value]) from jsonb_each_text(starts));
  v_windows weir_private.rate_buckets[];
  v_window weir_private.rate_buckets;
begin
  for v_window in
    delete from weir_private.rate_buckets b where b.key ^@ any (v_starts) returning b.*
  loop
    v_windows := array_append(v_windows, v_window);
  end loop;
  insert into weir_private.rate_buckets (
    key, per, sweep_at, hits, ends, generation, max_hits, was_nearly_full)
  select s.value || substr(w.key, length(s.key) + 1), w.per, w.sweep_at, w.hits, w.ends,
         w.generation, w.max_hits, w.was_nearly_full
  from unnest(v_windows) w join jsonb_each_text(starts) s on starts_with(w.key, s.key);
end
$$;
