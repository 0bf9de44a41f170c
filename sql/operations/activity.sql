-- Spending and ended jobs over time, for charts. The sweep adds up each ten minutes once, so that a
-- reader adds up only what has happened since.

create type weir.activity_total as (
  period timestamptz,
  measure text,
  name text,
  total numeric
);

comment on type weir.activity_total is
'Ten minutes from `period`. For the measure `spent`, `name` is a bucket and `total` is in the
ledger''s units, less refunds. For `jobs`, `name` is the status that so many ended with.';

create function weir_private.activity_period(at timestamptz) returns timestamptz
language sql immutable
return date_bin(interval '10 minutes', at, timestamptz 'epoch');

create function weir_private.spent_between(since timestamptz, until timestamptz)
returns table (period timestamptz, bucket text, total numeric) language plpgsql stable as $$
begin
  return query
  select weir_private.activity_period(e.created_at), e.bucket collate "default", -sum(e.amount)
  from weir_private.credit_entries e
  where e.created_at >= since and e.created_at < until
    and (weir_private.is_spending(e.kind, e.amount) or e.kind = 'refund')
  group by 1, e.bucket;
end
$$;

create function weir_private.activity_between(since timestamptz, until timestamptz)
returns setof weir.activity_total language plpgsql stable as $$
begin
  return query
  select s.period, 'spent', s.bucket, s.total from weir_private.spent_between(since, until) s
  union all
  select weir_private.activity_period(j.finished_at), 'jobs',
         weir_private.job_status(j.phase, j.cancel_requested), count(*)
  from weir_private.jobs j
  where (j.phase in ('completed', 'skipped') or j.phase = 'buried')
    and j.finished_at >= since and j.finished_at < until
  group by 1, 3;
end
$$;

-- The end of the periods that are stored, or the start of the 15 days that are kept.
create function weir_private.totalled_until(at timestamptz) returns timestamptz
language sql stable as $$
  select greatest(
    max(a.period) + interval '10 minutes', weir_private.activity_period(at - interval '360 hours'))
  from weir_private.activity a where a.period < at
$$;

-- Stores up to an hour more. A period is left for five minutes, for its transactions to commit.
create function weir_private.total_activity() returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_now timestamptz := weir_private.now();
  v_since timestamptz := weir_private.totalled_until(v_now);
  v_until timestamptz :=
    weir_private.activity_period(least(v_since + '1 hour', v_now - interval '5 minutes'));
begin
  if v_since < v_until and pg_try_advisory_xact_lock(hashtext('weir_private.activity')) then
    insert into weir_private.activity (period, totals)
    select p, coalesce(jsonb_agg(to_jsonb(t) - 'period') filter (where t.name is not null), '[]')
    from generate_series(v_since, v_until - interval '10 minutes', '10 minutes') p
    left join weir_private.activity_between(v_since, v_until) t on t.period = p
    group by p order by p
    on conflict do nothing;
    delete from weir_private.activity a where a.period < v_now - interval '360 hours';
  end if;
end
$$;

create function weir.recent_activity() returns setof weir.activity_total
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_now timestamptz := weir_private.now();
  v_since timestamptz := weir_private.totalled_until(v_now);
begin
  return query
  select a.period, t.measure, t.name, t.total
  from weir_private.activity a,
       jsonb_to_recordset(a.totals) t (measure text, name text, total numeric)
  where a.period < v_since
  union all
  select * from weir_private.activity_between(v_since, v_now + interval '1 microsecond');
end
$$;

comment on function weir.recent_activity is
'What all owners spent and how jobs ended, over the last 15 days. It is for charts, not for books:
it misses a transaction that stayed open for five minutes, and a job that was removed at once.';
