\set sender random(1, :owners)
\set receiver 1 + (:sender + random(0, :owners - 2)) % :owners
select * from weir.try_transfer_credits('user:' || :sender, 'user:' || :receiver, 1);
