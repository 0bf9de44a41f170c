-- Fills a database with everything that format 1 can store or have in flight.

select weir.configure(500, 'shop', '3 days');

-- Credits: grants, holds in each status, keys, reversals, settings and money.
select weir.configure_credits(minimum_balance => -5, bucket => 'lenient');
select weir.configure_credits(allow_overdraft => true, owner => 'trusted');
select weir.configure_money('usd', 'USD', 2);
select weir.add_money('ann', 12.34, 'USD', bucket => 'usd', idempotency_key => 'money');
select weir.add_credits('ann', 1000, 'paid', metadata => '{"order": 1}', idempotency_key => 'paid');
select weir.add_credits('ann', 300, 'plan', expires_at => weir_private.now() + '10 days');
select weir.add_credits('ann', 50, 'bonus', expires_at => weir_private.now() + '1 hour');
select weir.deduct_credits('ann', 1) from generate_series(1, 20);
select weir.hold_credits('ann', 100, '1 day', idempotency_key => 'open hold');
select weir.hold_credits('ann', 7, '1 minute', idempotency_key => 'lapsing hold');
select weir.capture_hold('ann', hold_id, 5) from weir.hold_credits('ann', 9, idempotency_key => 'c');
select weir.release_hold('ann', hold_id) from weir.hold_credits('ann', 9);
select weir.refund_credits('ann', entry_id, 10, idempotency_key => 'refund')
from weir.deduct_credits('ann', 40, idempotency_key => 'order');
select weir.revoke_grant('ann', entry_id, 1) from weir.add_credits('ann', 3);
select weir.transfer_credits('ann', 'bob', 200, idempotency_key => 'gift');
select weir.deduct_credits('trusted', 70);
select weir.modify_credits_batch('[{"owner": "bob", "amount": -1, "idempotency_key": "batch"}]');
select weir.set_credits('bob', 150);

-- Limits.
select weir.spend_rate_limit('api', 2, '1 hour', 2);
select weir.acquire_lease('export', '1 hour');
select weir.record_failure('payments', '1 hour');

-- Jobs: parked behind a gate, running, failed, buried, done, scheduled, and in a paused queue.
select weir.enqueue_job('sync', limit_key => 'api') from generate_series(1, 3);
select weir.finish_jobs(jsonb_agg(jsonb_build_object(
  'job_id', job_id, 'claim', claim, 'outcome', 'deferred', 'limit_key', 'api',
  'waits_for', '{"rate": "api", "max_hits": 2, "per": "1 hour"}'::jsonb)))
from weir.claim_jobs('old worker');
select weir.enqueue_job(name) from unnest('{failed,buried,completed,skipped}'::text[]) name;
select weir.finish_jobs(jsonb_agg(jsonb_build_object(
  'job_id', job_id, 'claim', claim, 'outcome', job, 'error', 'boom')))
from weir.claim_jobs('old worker', 4);
select weir.enqueue_job('running', '{"n": 1}');
select weir.claim_jobs('old worker', 1, '1 hour');
select weir.enqueue_job('later', run_at => weir_private.now() + '1 day', dedupe_key => 'once');
select weir.enqueue_job('waiting', queue => 'paused'), weir.pause_queue('paused');

-- Lifecycles, with a row from before the definition, and one that is detached.
create table listings (
  id bigint primary key, user_id integer, status text, price integer, notes text,
  published_at timestamptz, deleted_at timestamptz
);
create index on listings (user_id) where status = 'active';
insert into listings (id, user_id, status, price) values (9, 9, 'closed', 1);

create function has_price(listing listings, context weir.transition_context) returns text
language sql return case when (listing).price is null then 'price_missing' end;
create function places(listing listings) returns integer language sql return 2;
create function note(listing listings, context weir.transition_context) returns void
language sql as $$ update listings set notes = context.transition where id = listing.id $$;

select weir.define_lifecycle('{
  "name": "listing", "table": "listings", "key": "id", "column": "status", "initial": "draft",
  "soft_delete": "deleted_at", "enqueues_on_failure": ["alert"],
  "states": {
    "draft": {}, "closed": {},
    "active": {
      "quotas": [{"max": {"function": "places"}, "scope": ["user_id"]}], "stamps": ["published_at"],
      "ttl": "30 days", "warn_before": ["1 day"], "expires_via": "expire"}},
  "transitions": {
    "publish": {
      "from": ["draft", "closed"], "to": "active", "guards": ["has_price"], "enqueues": ["index"],
      "costs": {"amount": 10, "owner": "bob"}, "handler": "note", "compensation": "note"},
    "bump": {
      "from": ["active"], "to": "active", "cooldown": "1 hour", "max_occurrences": 2,
      "rate_limits": [{"max_hits": 5, "per": "1 day", "scope": "actor"}]},
    "close": {"from": ["active"], "to": "closed", "run_by": "any", "snapshots": ["price"]},
    "expire": {"from": ["active"], "to": "closed", "run_by": "system"}}}');

insert into listings (id, user_id, price)
values (1, 1, 5), (2, 1, 5), (3, 1, 5), (4, 2, null), (5, 3, 5), (6, 4, 5), (7, 5, 5);
select weir.apply_transition('listing', id::text, 'publish', 'ann', idempotency_key => 'first')
from listings where id in (1, 2, 5, 6, 7);
select weir.apply_transition('listing', '1', 'bump', 'ann', 'to the top', '{"via": "web"}');
select weir.apply_transition('listing', '5', 'close', changes => '{"price": 4}');
select weir.freeze_subject('listing', '2', weir_private.now() + '2 days', 'mod', 'under review');
select weir.schedule_transition('listing', '6', 'close', weir_private.now() + '3 days');
select weir.set_expiry('listing', '7', null);

create table orders (id uuid primary key, status text);
select weir.define_lifecycle('{
  "name": "order", "table": "orders", "key": "id", "column": "status", "initial": "new",
  "states": {"new": {}}, "transitions": {}}');
insert into orders (id) values (gen_random_uuid());
select weir.detach_lifecycle('order');
