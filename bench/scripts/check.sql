select * from weir.check_deduction(:owner, 1);
