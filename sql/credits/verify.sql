create type weir.credit_problem as (
  owner text,
  bucket text,
  problem text,
  entry_id bigint,
  expected numeric,
  actual numeric
);

comment on type weir.credit_problem is
'`expected` follows from the ledger, and `actual` is stored. `entry_id` may be a hold''s id.';

create function weir_private.first_expiry(owner text) returns timestamptz
language sql stable as $$
  select min(d.expired_at) from weir_private.due_expiries(first_expiry.owner, 'infinity') d
$$;

-- One branch for each thing that is derived from the ledger. A filter on owner reaches them all.
create function weir_private.ledger_problems(of_owner text) returns setof weir.credit_problem
language sql stable as $$
  select owner collate "default", bucket collate "default", problem, entry_id, expected::numeric,
         actual::numeric
  from (
  select s.owner, s.bucket, 'subtotal', s.entry_id, s.expected, s.balance
  from (
    select
      owner, bucket, entry_id, max(balance) as balance,
      sum(sum(amount)) over (partition by owner, bucket order by created_at, entry_id) as expected
    from (
      select owner, bucket, created_at, entry_id, amount, null as balance
      from weir_private.credit_entries
      union all
      select owner, bucket, created_at, entry_id, null as amount, balance
      from weir_private.credit_subtotals
    ) as merged
    group by owner, bucket, created_at, entry_id
  ) as s
  where s.balance is not null and s.balance is distinct from s.expected

  union all
  select e.owner, null, 'version', max(e.entry_id), max(e.entry_id), o.version
  from weir_private.credit_entries as e
  left join weir_private.credit_owners as o on e.owner = o.owner
  group by e.owner, o.version
  having coalesce(o.version, 0) < max(e.entry_id)

  union all
  select extras.owner, extras.bucket, 'extras_in', null, 1, 0
  from (select distinct owner, bucket from weir_private.credit_grants) as extras
  left join weir_private.credit_owners as o on extras.owner = o.owner
  where (extras.bucket = any (o.extras_in)) is not true

  union all
  select kept.owner, kept.bucket, 'rules', null, 1, 0
  from (
    select owner, bucket, 'settings' as rule from weir_private.credit_owner_settings
    union
    select owner, bucket, 'holds' as rule from weir_private.credit_holds
    where captured is null
    union
    select owner, bucket, 'budgets' as rule from weir_private.credit_budgets
    union
    select owner, bucket, 'allowance' as rule from weir_private.credit_allowances
    where not cancelled
    union
    select owner, bucket, 'overage' as rule from weir_private.credit_allowances
    where overage_max > 0
    union
    select owner, bucket, unnest('{budgets,planned_budgets}'::text[]) as rule
    from weir_private.planned_budgets where prefix <> ''
    union
    select owner, bucket, 'allowance_watches' as rule from weir_private.allowance_watches
    union
    select owner, bucket, 'watches' as rule from weir_private.credit_watches
    union
    select owner, bucket, 'budget_watches' as rule from weir_private.budget_watches
  ) as kept
  left join weir_private.credit_owners as o on kept.owner = o.owner
  where not weir_private.has_rule(o.rules -> kept.bucket, kept.rule)

  union all
  select o.owner, null, 'due_at', null, null, null
  from weir_private.credit_owners as o
  where o.due_at > weir_private.next_credit_event(o.owner, weir_private.now())
    or o.due_at > weir_private.first_expiry(o.owner)

  union all
  select b.owner, b.bucket, 'budget_used', null, weir_private.spent_under(b), b.used
  from weir_private.credit_budgets as b
  where weir_private.spent_under(b) <> b.used

  union all
  select a.owner, a.bucket, 'allowance_granted', a.grant_id, funded.total, a.granted
  from weir_private.credit_allowances as a
  cross join lateral (
    select coalesce(sum(e.amount), 0) as total from weir_private.credit_entries as e
    where e.owner = a.owner and e.kind = 'allowance' and a.grant_id in (e.entry_id, e.refers_to)
  ) as funded
  where funded.total <> a.granted

  union all
  select a.owner, a.bucket, 'allowance_period', a.grant_id, null, null
  from weir_private.credit_allowances as a
  inner join weir_private.credit_grants as g on a.owner = g.owner and a.grant_id = g.grant_id
  where g.expires_at <> a.period_end or not g.renews or not g.from_allowance

  union all
  select a.owner, a.bucket, 'allowance_overage', null, counted.overage, a.overage
  from weir_private.credit_allowances as a
  cross join lateral (
    select coalesce(sum(e.amount), 0) as overage from weir_private.credit_entries as e
    where e.owner = a.owner and e.bucket = a.bucket and e.kind = 'overage'
      and e.created_at >= a.period_start and e.entry_id > a.counts_after
  ) as counted
  where counted.overage <> a.overage

  union all
  select f.owner, f.bucket, 'funding', f.refers_to, -e.amount::numeric, sum(f.amount)
  from weir_private.credit_entries as f
  left join weir_private.credit_entries as e on f.owner = e.owner and f.refers_to = e.entry_id
  where f.kind = 'overage' or f.kind = 'expiry' and (e.amount < 0 or f.amount > 0)
  group by f.owner, f.bucket, f.refers_to, e.amount
  having (sum(f.amount) between 0 and -e.amount::numeric) is not true

  union all
  select e.owner, e.bucket, 'late_entry', e.entry_id, 1, count(l.entry_id)
  from weir_private.credit_entries as e
  left join weir_private.late_entries as l
    on e.owner = l.owner and e.entry_id = l.entry_id and e.counts_at <= l.reported_at
  where e.counts_at is not null
  group by e.owner, e.entry_id, e.bucket
  having count(l.entry_id) <> 1

  union all
  select u.owner, u.bucket, 'unused_credit', u.grant_id, lost.total, sum(u.amount)
  from weir_private.unused_credit as u
  inner join weir_private.credit_grants as g on u.owner = g.owner and u.grant_id = g.grant_id
  cross join lateral (
    select coalesce(-sum(e.amount), 0) as total from weir_private.credit_entries as e
    where e.owner = u.owner and e.refers_to = u.grant_id and e.kind = 'expiry'
  ) as lost
  where not g.from_allowance
  group by u.owner, u.bucket, u.grant_id, lost.total
  having sum(u.amount) > lost.total

  union all
  select g.owner, g.bucket, 'grant_without_allowance', g.grant_id, null, g.remaining
  from weir_private.credit_grants as g
  left join weir_private.credit_allowances as a on g.owner = a.owner and g.grant_id = a.grant_id
  where g.renews and a.owner is null

  union all
  select e.owner, e.bucket, 'grant_remaining', e.entry_id, coalesce(d.total, 0), g.remaining
  from weir_private.credit_entries as e
  left join weir_private.credit_grants as g
    on e.owner = g.owner and e.entry_id = g.grant_id
      and e.bucket = g.bucket
      and (coalesce(e.expires_at, 'infinity') = g.expires_at or g.from_allowance)
  left join (
    select owner, grant_id, sum(amount) as total from weir_private.credit_draws
    group by owner, grant_id
  ) as d on e.owner = d.owner and e.entry_id = d.grant_id
  where (e.expires_at is not null or e.category is not null or g.owner is not null)
    and g.remaining is distinct from coalesce(d.total, 0)

  union all
  select g.owner, g.bucket, 'grant_without_entry', g.grant_id, null, g.remaining
  from weir_private.credit_grants as g
  left join weir_private.credit_entries as e on g.owner = e.owner and g.grant_id = e.entry_id
  where e.expires_at is null and (e.owner is null or g.expires_at < 'infinity')

  union all
  select g.owner, g.bucket, 'grants_exceed_balance', null, ledger.balance, g.total
  from (
    select owner, bucket, sum(remaining) as total,
           sum(remaining) filter (where not renews) as others
    from weir_private.credit_grants
    group by owner, bucket
  ) as g
  cross join lateral (
    select sum(e.amount) as balance from weir_private.credit_entries as e
    where e.owner = g.owner and e.bucket = g.bucket
  ) as ledger
  where g.others > 0 and g.total > ledger.balance

  union all
  select d.owner, e.bucket, 'draws', d.entry_id, e.amount, sum(d.amount)
  from weir_private.credit_draws as d
  left join weir_private.credit_entries as e on d.owner = e.owner and d.entry_id = e.entry_id
  group by d.owner, d.entry_id, e.bucket, e.amount, e.kind
  having case
    when e.amount is null then not bool_and(d.covers_debt and d.amount < 0)
    when e.kind = 'expiry' then sum(d.amount) <> e.amount
    else sum(d.amount) not between least(e.amount, 0) and greatest(e.amount, 0)
  end

  union all
  select h.owner, h.bucket, 'hold_capture', h.hold_id, -sum(e.amount), h.captured
  from weir_private.credit_holds as h
  left join weir_private.credit_entries as e
    on h.owner = e.owner and h.hold_id = e.refers_to and e.kind = 'capture'
  group by h.owner, h.hold_id, h.bucket, h.captured
  having coalesce(h.captured, 0) <> coalesce(-sum(e.amount), 0)

  union all
  select p.owner, h.bucket, 'hold_pins', p.hold_id, h.amount, sum(p.amount)
  from weir_private.credit_pins as p
  left join weir_private.credit_holds as h
    on p.owner = h.owner and p.hold_id = h.hold_id
      and p.held_until = h.expires_at and h.captured is null
  group by p.owner, p.hold_id, h.bucket, h.amount
  having sum(p.amount) > coalesce(h.amount, 0)

  union all
  select e.owner, e.bucket, 'refunds_exceed_deduction', e.entry_id, -e.amount::numeric,
         sum(r.amount)
  from weir_private.credit_entries as r
  inner join weir_private.credit_entries as e on r.owner = e.owner and r.refers_to = e.entry_id
  where r.kind = 'refund'
  group by e.owner, e.entry_id
  having sum(r.amount) + e.amount > 0

  union all
  select
    r.owner, e.bucket, 'idempotency_result', (r.result ->> 'entry_id')::bigint, e.amount,
    (r.result ->> 'requested')::numeric
  from weir_private.credit_requests as r
  left join weir_private.credit_entries as e
    on r.owner = e.owner and (r.result ->> 'entry_id')::bigint = e.entry_id
  left join weir_private.scheduled_credits as s
    on r.owner = s.owner and (r.result ->> 'entry_id')::bigint = s.addition_id
  where r.result ->> 'entry_id' is not null and s.owner is null
    and e.amount is distinct from (r.result ->> 'requested')::bigint
  ) found (owner, bucket, problem, entry_id, expected, actual)
  where of_owner is null or owner = of_owner
$$;

-- The transfers, of one owner or of all, that the other owner's ledger does not mirror.
create function weir_private.transfer_problems(of_owner text) returns setof weir.credit_problem
language sql stable as $$
  with own as materialized (
    select e.owner, e.bucket, e.entry_id, e.amount, e.other_owner, e.refers_to
    from weir_private.credit_entries e
    where e.kind = 'transfer' and (of_owner is null or e.owner = of_owner)
  ), mirrors as materialized (
    select own.owner, own.entry_id, other.amount
    from own join weir_private.credit_entries other
      on (other.owner, other.entry_id, other.refers_to)
       = (own.other_owner, own.refers_to, own.entry_id)
  )
  select own.owner, own.bucket, 'transfer', own.entry_id, -own.amount::numeric, m.amount::numeric
  from own left join mirrors m on (m.owner, m.entry_id) = (own.owner, own.entry_id)
  where m.amount is distinct from -own.amount
$$;

create function weir.verify_credits(owner text default null) returns setof weir.credit_problem
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_owner text collate "C" := owner;
begin
  return query select * from weir_private.ledger_problems(v_owner);
  return query select * from weir_private.transfer_problems(v_owner);
end
$$;

comment on function weir.verify_credits is
'A row for each disagreement between the ledger and anything derived from it, for one owner or for
all. It reads every entry concerned, from one snapshot, and takes no lock.';
