create type weir.breaker_result as (
  ok boolean,
  failures bigint,
  retry_at timestamptz
);

comment on type weir.breaker_result is
'`retry_at` is when an open breaker''s count returns to zero.';

create function weir.record_failure(key text, decay interval, max_failures bigint default null)
returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_decay interval := weir_private.valid_duration('decay', decay);
  v_max bigint := max_failures;
  v_now timestamptz := weir_private.now();
  v_failures bigint;
begin
  perform weir_private.valid_number('max_failures', coalesce(v_max, 1), 1);
  -- This only locks the key's row, so that the time is read after any wait.
  insert into weir_private.breakers as b (key, failures, decays_at, sweep_at)
  values (v_key, 0, v_now, weir_private.add_utc(v_now, v_decay))
  on conflict on constraint breakers_pkey do update set failures = b.failures;
  v_now := weir_private.now();

  update weir_private.breakers b
  set failures = case when v_now < b.decays_at then b.failures + 1 else 1 end,
      decays_at = weir_private.add_utc(v_now, v_decay), max_failures = v_max
  where b.key = v_key
  returning b.failures into v_failures;
  return v_failures;
end
$$;

comment on function weir.record_failure is
'Counts a failure, and returns the count. It returns to zero once `decay` passes without another.
`max_failures` only lets operators see that the breaker is open.';

create view weir.breakers as
select key, failures, decays_at, max_failures
from weir_private.breakers
where decays_at > (select weir_private.now());

comment on view weir.breakers is 'The keys that have failures counted now.';

create function weir.check_breaker(key text, max_failures bigint) returns weir.breaker_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_max bigint := weir_private.valid_number('max_failures', max_failures, 1);
  v_result weir.breaker_result;
begin
  select b.failures, case when b.failures >= v_max then b.decays_at end
  into v_result.failures, v_result.retry_at from weir.breakers b where b.key = v_key;
  v_result.failures := coalesce(v_result.failures, 0);
  v_result.ok := v_result.failures < v_max;
  return v_result;
end
$$;

comment on function weir.check_breaker is '`ok` is false once a key has `max_failures` failures.';

create function weir.reset_breaker(key text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_key text collate "C" := weir_private.valid_key('key', key);
  v_now timestamptz := weir_private.now();
begin
  delete from weir_private.breakers b where b.key = v_key and b.decays_at > v_now;
  return found;
end
$$;

comment on function weir.reset_breaker is 'Forgets a key''s failures. Returns whether it had any.';
