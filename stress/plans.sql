-- The allowances and budgets of format 2. Their terms stay in these tables, for the audit.
-- A period lasts at least a minute, so the anchors are spread out: some boundary is always near.
-- Small owners run into their limits, and large ones have credit to roll over.

create table plans (owner text, amount bigint, rollover_max bigint, anchor timestamptz);

create table plan_changes (
  key text,
  owner text,
  version bigint,  -- the owner's, which places the change among the entries
  period_start timestamptz,
  amount bigint,
  on_change text
);

create table budgets (owner text, spender text[], max bigint, every interval, anchor timestamptz);

-- A subscriber only deducts and changes plan. An organisation has budgets, tickets and refunds.
insert into plans (owner, amount, rollover_max, anchor)
select owner, amount, amount / 2, now() + (n + 1) * interval '3 seconds'
from generate_series(0, 15) as n, lateral (values
  ('subscriber:' || n, 50 + 300 * n),
  ('org:' || n, (100 + 2000 * n) * case when n % 2 = 0 then 2 else 0.75 end)
) as terms (owner, amount);

insert into budgets (owner, spender, max, every, anchor)
select 'org:' || n, spender::text[], (100 + 2000 * n) * share, every::interval,
       now() + (n + 1) * interval '2 seconds'
from generate_series(0, 15) as n, (values
  ('{}', 1, '1 minute'),
  ('{team:0}', 0.45, '1 minute'),
  ('{team:0,key:0}', 0.2, '1 minute'),
  ('{team:1,key:1}', 0.3, '90 seconds')
) as terms (spender, share, every);

select weir.set_allowance(owner, amount, '1 minute', anchor => anchor, rollover_max => rollover_max)
from plans;

select weir.set_budget(owner, spender, max, every => every, anchor => anchor) from budgets;

-- The audit counts periods from the first one that was granted.
update plans set anchor = a.period_start
from weir_private.credit_allowances as a
where a.owner = plans.owner;
