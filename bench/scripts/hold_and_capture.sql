\set owner random(1, :owners)
select hold_id from weir.try_hold_credits('user:' || :owner, 100) \gset
select * from weir.try_capture_hold('user:' || :owner, :hold_id, 7);
