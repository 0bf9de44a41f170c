-- Adds everything that format 2 can store or have in flight, and format 1 could not.

-- A plan with rollover and a waiting change, nested budgets, and watches on both.
select weir.set_allowance('org', 400, every => '1 day', rollover_max => 50);
select weir.set_budget('org', '{team}', 300, '1 week'), weir.set_budget('org', '{team,key}', 200);
select weir.watch_credits('org', below => 100, job => 'top_up');
select weir.watch_budget('org', '{team,key}', share => 0.9, job => 'warn_team');
select weir.deduct_credits('org', 20, spender => '{team,key}', metadata => '{"model": "large"}');
select weir.set_allowance('org', 500, '1 day', rollover_max => 50, on_change => 'next_period');

-- Tickets: open, keyed, in money, lapsing and settled. And a hold that a block has claimed.
create table tickets (name text primary key, ticket text);
insert into tickets select 'open', ticket from weir.admit('{
  "credits": {"owner": "org", "amount": 100, "spender": ["team", "key"]},
  "rates": [{"key": "tokens", "max_hits": 1000, "per": "1 hour", "cost": 100}],
  "leases": [{"key": "streams", "slots": 1}]}', '1 hour', 'request', description => 'chat');
insert into tickets select 'money', ticket from weir.admit(
  '{"credits": {"owner": "ann", "amount": 1.50, "bucket": "usd", "currency": "USD"}}', '1 hour');
insert into tickets select 'lapsing', ticket from weir.admit(
  '{"credits": {"owner": "org", "amount": 9}}', '30 minutes');
insert into tickets select 'settled', ticket from weir.admit(
  '{"credits": {"owner": "org", "amount": 9}}');
select weir.settle_admission(ticket, 5) from tickets where name = 'settled';
select weir.claim_hold('bob', hold_id, 'block', '1 hour')
from weir.hold_credits('bob', 3, idempotency_key => 'claimed');

-- A periodic job, and what a running job has reported.
select weir.declare_periodic_jobs(
  '[{"name": "nightly", "cron": "0 3 * * *", "job": {"job": "report"}}]', starting => true);
select weir.tick_periodic_job('nightly', '0 3 * * *', 'UTC', weir_private.now() + '1 day');
select weir.report_progress(job_id, claim, '{"done": 1}') from weir.jobs where status = 'running';

select weir.add_credits('gone', 1, 'personal'), weir.redact_credits('gone');
