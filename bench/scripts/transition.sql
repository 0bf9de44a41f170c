-- Two calls, each in its own transaction. The odd listings are closed, and each client has its own.
\set listing 2 * (random(0, :subjects / 2 / :clients - 1) * :clients + :client_id) + 1
select * from weir.try_apply_transition(:lifecycle, :listing, 'reopen');
select * from weir.try_apply_transition(:lifecycle, :listing, 'close');
