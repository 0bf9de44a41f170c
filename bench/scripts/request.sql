\set n random(1, :owners)
select ticket from weir.admit(replace('{"credits": {"owner": "@", "bucket": "usd", "amount": 0.04096, "currency": "USD", "spender": ["team:1", "key:9"]}, "rates": [{"key": "rpm:@", "max_hits": 600000, "per": "1 minute"}, {"key": "tpm:@", "max_hits": 1000000000, "per": "1 minute", "cost": 4096}], "leases": [{"key": "streams:@", "slots": 1000}]}', '@', :prefix::text || :n)::jsonb, metadata => '{"model": "large", "route": "/v1/chat"}') \gset
select * from weir.settle_admission(:ticket, 0.00731, jsonb_build_object('tpm:' || :prefix::text || :n, 731));
