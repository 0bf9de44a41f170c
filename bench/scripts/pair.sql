-- Into a quota and out again, in two transactions. Each client has rows of its own.
-- They are try_ calls, since after a conflict pgbench repeats the first one too.
\set listing random(0, :subjects / :clients - 1) * :clients + :client_id
select * from weir.try_apply_transition(:lifecycle, :listing, 'open', actor => 'seller');
select * from weir.try_apply_transition(:lifecycle, :listing, 'close', actor => 'seller');
