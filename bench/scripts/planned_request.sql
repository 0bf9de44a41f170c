\set n random(1, :owners)
select weir.settle_admission(ticket, 7, jsonb_build_object('tokens', 7))
from weir.admit(jsonb_build_object(
  'credits', jsonb_build_object('owner', 'user:' || :n, 'amount', 100),
  'costs', jsonb_build_object('tokens', 100)));
