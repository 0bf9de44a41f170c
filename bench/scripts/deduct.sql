\set owner random(1, :owners)
select * from weir.try_deduct_credits(:prefix::text || :owner, 1);
