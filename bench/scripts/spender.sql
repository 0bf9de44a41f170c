\set owner random(1, :owners)
\set key random(1, :keys)
\set request random(1, 9000000000000000000)
select * from weir.try_deduct_credits(:prefix::text || :owner, 7, metadata => '{"model": "large", "tokens": 7}', idempotency_key => 'request:' || :request, spender => array['team:1', 'key:' || :key]);
