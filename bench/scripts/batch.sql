select * from weir.modify_credits_batch(:changes);
