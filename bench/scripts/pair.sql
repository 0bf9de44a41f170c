-- Into a quota and out again, in two transactions. Each client has rows of its own.
\set listing random(0, :subjects / :clients - 1) * :clients + :client_id
select * from weir.apply_transition(:lifecycle, :listing, 'open', actor => 'seller');
select * from weir.apply_transition(:lifecycle, :listing, 'close', actor => 'seller');
