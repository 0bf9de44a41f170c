-- What the application adds after the upgrade. The numbers that clients share are in world.py.

-- Named plans. Their periods are the clock's minutes, whoever subscribes and whenever.

create table tiers (plan text, amount bigint, overage_max bigint);

insert into tiers (plan, amount, overage_max)
values ('tier_0', 40, 60), ('tier_1', 150, 0), ('tier_2', 300, 200);

select weir.define_plan(jsonb_build_object('name', plan, 'allowances', jsonb_build_object(
  'default', jsonb_build_object(
    'amount', amount, 'overage_max', overage_max, 'every', '1 minute',
    'anchor', '2020-01-01T00:00:00Z'))))
from tiers;

select weir.subscribe('customer:' || n, 'tier_0', as_of => '2020-01-01T00:00:00Z')
from generate_series(0, 7) as n;

select weir.add_credits('viewer:0', 1000000000000);
select weir.subscribe('viewer:' || n, 'tier_' || n % 3) from generate_series(1, 3) as n;

-- What a web server had reported of each ticket that it left unsettled when it was killed.
create table last_reports (description text primary key, reported bigint);

-- Orders. The traders have only what they start with, and the first of them gets the fees.

create table orders (id bigint primary key, buyer text, seller text, total bigint, status text);

select weir.define_lifecycle('{
  "name": "order", "table": "orders", "key": "id", "column": "status", "initial": "open",
  "states": {"open": {}, "paid": {}},
  "transitions": {
    "pay": {"from": ["open"], "to": "paid", "transfers": [
      {"from": {"column": "buyer"}, "to": {"column": "id", "prefix": "escrow:"},
       "amount": {"column": "total"}}]},
    "cancel": {"from": ["paid"], "to": "open", "transfers": [
      {"from": {"column": "id", "prefix": "escrow:"}, "to": {"column": "buyer"},
       "amount": {"column": "total"}}]},
    "ship": {"from": ["paid"], "to": "open", "transfers": [
      {"from": {"column": "id", "prefix": "escrow:"}, "to": {"column": "seller"},
       "amount": {"column": "total"}},
      {"from": {"column": "seller"}, "to": "trader:0", "amount": 1}]}
  }
}');

select weir.add_credits('trader:' || n, 100) from generate_series(0, 3) as n;

insert into orders (id, buyer, seller, total)
select n, 'trader:' || n % 4, 'trader:' || (n + 1 + n / 8) % 4, 10 + n
from generate_series(0, 15) as n;

select weir.apply_transition('order', n::text, 'pay') from generate_series(0, 7) as n;

-- Groups of jobs, with the number of their members that are meant to fail.

create table groups (key text, group_id bigint, failures integer);

-- The books, as they were read just after each closing.

create table closed_books (since timestamptz, until timestamptz, digest text);

-- Of every entry, and of the reports of those owners who have late usage or refunds.
create function digest_of_books(since timestamptz, until timestamptz) returns text
language sql as $$
  with owners as (
    select owner from weir.credit_allowances where owner ~ '^(customer|viewer|org):')
  select concat_ws(' ',
    (select sum(hashtext(e::text)) from weir.credit_entries e
     where created_at >= since and created_at < until),
    (select sum(hashtext(owner || line::text))
     from owners, weir.credit_movements(since, until, owner => owner) line),
    (select sum(hashtext(owner || line::text))
     from owners, weir.credit_usage(owner, since, until) line))
$$;
