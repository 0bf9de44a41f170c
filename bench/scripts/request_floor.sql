\set n random(1, :owners)
with counted as (
  update floor_counters set used = used + 1
  where owner = :prefix::text || :n and name in ('held', 'requests', 'tokens', 'streams')
)
insert into floor_tickets values (gen_random_uuid(), :prefix::text || :n, '{"model": "large", "route": "/v1/chat"}') returning ticket \gset
with settled as (
  update floor_tickets set charged = 7310 where ticket = :ticket returning *
), counted as (
  update floor_counters set used = used - 1
  where owner = :prefix::text || :n and name in ('held', 'team', 'key', 'tokens', 'streams')
)
insert into floor_charges (owner, amount, metadata) select owner, charged, metadata from settled;
