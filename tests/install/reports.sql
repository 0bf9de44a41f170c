-- The user's own views, on each of ours and on the functions that only read.
create schema reports;
do $$
declare
  v_name name;
begin
  for v_name in select viewname from pg_views where schemaname = 'weir' loop
    execute format('create view reports.%1$I as select * from weir.%1$I', v_name);
  end loop;
end
$$;

create view reports.balances as
select owner, weir.credit_balance(owner), weir.credit_available(owner), weir.credit_total(owner),
       weir.money_balance(owner, 'USD', 'usd')
from unnest('{ann,bob,trusted}'::text[]) owner;
create view reports.statement as select * from weir.credit_statement('ann');
create view reports.limits as
select r.remaining, r.retry_at, b.failures
from weir.check_rate_limit('api', 2, '1 hour') r, weir.check_breaker('payments', 1) b;
create view reports.statuses as select id, s.* from listings, weir.subject_status('listing', id::text) s;
create view reports.buttons as
select id, t.* from listings, weir.list_transitions('listing', id::text, 'ann') t;
create view reports.publishable as
select id, t.* from listings, weir.check_transition('listing', id::text, 'publish') t;
create view reports.undoable as
select id, t.* from listings, weir.check_rollback('listing', id::text, 'ann') t;
create view reports.history as select * from weir.subject_history('listing', '1');
