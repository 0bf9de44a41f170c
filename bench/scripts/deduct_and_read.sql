select * from weir.try_deduct_credits(:owner, 1);
select weir.credit_balance(:owner);
