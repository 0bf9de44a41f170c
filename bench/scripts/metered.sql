\set owner random(1, :owners)
\set request random(1, 9000000000000000000)
select * from weir.try_deduct_credits('user:' || :owner, 7, metadata => '{"model": "large", "tokens": 7}', idempotency_key => 'request:' || :request);
