"""Speed, guarded without a clock: each hot call may touch only so many pages.

Every call is planned while its tables are empty and analyzed, which is the worst that can happen to
a cached plan, and measured after they have grown. Some tests measure again with fresh statistics.
"""

from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

from tests.jobs.support import enqueue
from tests.listings import quota
from tests.support import first_always

DEDUCT = "select weir.deduct_credits('u', 1)"
TOTALLED = """
    set local role none;
    insert into weir_private.activity  -- as the sweep has done by itself, after some steps
    values (weir_private.activity_period(weir_private.now() - interval '1 second'), '[]')
    on conflict do nothing"""
STATISTICS = ["stale statistics", "fresh statistics"]


def measure(db, statement, statistics):
    """The pages that a statement touches. It is undone."""
    with db.transaction():
        db.run(TOTALLED)
    if statistics == "fresh statistics":
        db.run("vacuum analyze")
    for _ in range(7):  # past the five plans that PostgreSQL makes before it keeps one
        with db.transaction(force_rollback=True):
            plan = db.value(f"explain (analyze, buffers, format json) {statement}")[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


@pytest.fixture(params=STATISTICS)
def pages(request, db):
    db.run("vacuum analyze")
    return lambda statement: measure(db, statement, request.param)


@pytest.fixture
def stays_flat(db):
    """Checks the bounds after one growth: with stale statistics, and then with fresh ones."""

    def check(bounds, grow):
        for statement in bounds:
            measure(db, statement, "stale statistics")
        grow()
        assert not {
            (statistics, statement): count
            for statistics in STATISTICS
            for statement, bound in bounds.items()
            if (count := measure(db, statement, statistics)) > bound
        }

    db.run("vacuum analyze")
    return check


def add_entries(db, owner, count):
    db.call_rows("modify_credits_batch", Jsonb([{"owner": owner, "amount": 1}] * count))


def test_a_long_ledger(db, stays_flat, weir_clock):
    def grow():
        for _ in range(3):
            add_entries(db, "u", 10_000)
            weir_clock.advance("1 day")
        db.call_rows(
            "modify_credits_batch", Jsonb([{"owner": f"o{n}", "amount": 1} for n in range(3000)])
        )

    add_entries(db, "u", 1)
    middle = (weir_clock.now() + timedelta(days=1)).isoformat()
    bounds = {
        DEDUCT: 45,
        "select weir.deduct_credits('u', 1, idempotency_key => 'k')": 55,
        "select weir.credit_balance('u')": 20,
        f"select weir.credit_balance('u', as_of => '{middle}')": 20,
        "select weir.credit_total('u')": 35,
        "select weir.credit_statement('u', max_entries => 10, newest_first => true)": 60,
    }
    stays_flat(bounds, grow)


@pytest.mark.parametrize("others", first_always(1, [0, 20_000]))
def test_one_long_past_among_many_short_ones(db, stays_flat, others):
    """Plans are made for the average owner, and must serve the biggest too."""

    def grow():
        db.run("""do $$ begin
            for i in 1 .. 3000 loop
              perform weir.add_credits('u', 1, expires_at => '2998-01-01Z');
              perform weir.capture_hold('u', (weir.hold_credits('u', 1)).hold_id);
              commit;
            end loop; end $$""")
        db.run(f"""select weir.add_credits(n::text, 1, expires_at => '2997-01-01Z'),
                          weir.hold_credits(n::text, 1)
                   from generate_series(1, {others}) n""")

    db.call("add_credits", "u", 100, expires_at="2999-01-01Z")
    db.call("hold_credits", "u", 1)
    bounds = {
        DEDUCT: 90,
        "select weir.credit_balance('u')": 25,
        "select weir.credit_total('u')": 35,
        "select weir.credit_statement('u', max_entries => 10)": 60,
        "select weir.capture_hold('u', (weir.hold_credits('u', 1)).hold_id)": 220,
    }
    stays_flat(bounds, grow)


def test_a_capture_among_many_live_grants(db, stays_flat):
    def grow():
        db.run("""select weir.add_credits('u', 1, expires_at => '2999-01-01Z')
                  from generate_series(1, 3000)""")

    db.call("add_credits", "u", 100, expires_at="2998-01-01Z")
    stays_flat({"select weir.capture_hold('u', (weir.hold_credits('u', 1)).hold_id)": 220}, grow)


def test_a_batch_grows_with_its_size_and_no_faster(db, pages):
    def batch(size):
        change = "jsonb_build_object('owner', 'u', 'amount', -1, 'idempotency_key', n::text)"
        changes = f"select jsonb_agg({change}) from generate_series(1, {size}) n"
        return pages(f"select weir.modify_credits_batch(({changes}))")

    db.call("add_credits", "u", 10**6, expires_at="2999-01-01Z")
    assert batch(2000) < 15 * batch(200)


def test_a_big_table(listings, db, stays_flat, weir_clock):
    def grow():
        db.run("""insert into listings (id, user_id, status)
                  select n, n / 5, 'active' from generate_series(10, 15000) n""")
        db.run("analyze listings")  # its UPDATE runs under the caller's planner settings

    db.run("create index on listings (user_id) where status = 'active'")
    listings.define(active=quota(5, "user_id") | {"ttl": "1 day", "expires_via": "expire"})
    listings.add(1)
    listings.sweep()
    bounds = {
        "select weir.apply_transition('listing', '1', 'archive')": 55,
        "select weir.apply_transition('listing', '1', 'publish')": 130,
        "select weir.check_transition('listing', '1', 'publish')": 25,
        "select weir.subject_history('listing', '1')": 30,
        "select weir.sweep_step()": 90,
    }
    stays_flat(bounds, grow)


@pytest.mark.parametrize("obstacle", ["detached", "no rights"])
def test_schedules_that_a_sweeper_may_not_run(listings, db, pages, weir_clock, login, obstacle):
    listings.define(active={"ttl": "1 day", "expires_via": "expire"})
    listings.sweep()
    idle = pages("select weir.sweep_step()")
    db.run("insert into listings (id, status) select generate_series(1, 5000), 'active'")
    weir_clock.advance("1 day")
    if obstacle == "detached":
        db.call("detach_lifecycle", "listing")
    else:
        db.run(f"set role {login('manage').info.user}")
    assert pages("select weir.sweep_step()") <= idle + 10


def test_attaching_does_not_read_the_table(listings, db):
    db.run("insert into listings (id, status) select generate_series(1, 1000), 'active'")
    scans = "select seq_scan + idx_scan from pg_stat_xact_user_tables where relname = 'listings'"
    with db.transaction():
        before = db.value(scans)
        listings.define(active=quota(5, "user_id"))
        assert db.value(scans) == before


def test_many_rate_keys_and_leases(db, stays_flat):
    def grow():
        db.run("""select weir.spend_rate_limit(n::text, 9, '1 day'),
                         weir.acquire_lease(n::text, '1 day')
                  from generate_series(1, 10000) n""")

    bounds = {
        "select weir.spend_rate_limit('k', 9, '1 day')": 25,
        "select weir.check_rate_limit('k', 9, '1 day')": 10,
        "select weir.acquire_lease('k', '1 day')": 35,
        "select weir.sweep_step()": 90,
    }
    stays_flat(bounds, grow)


def test_a_long_queue(db, stays_flat):
    def grow():
        enqueue(db, "later", [{}] * 10_000, run_at="2999-01-01Z", priority=9)
        enqueue(db, "now", [{}] * 10_000)
        enqueue(db, "last", [{}])

    claim_and_finish = """
        select weir.finish_jobs(jsonb_agg(
          jsonb_build_object('job_id', job_id, 'claim', claim, 'outcome', 'completed')))
        from weir.claim_jobs('w', 10)"""
    enqueue(db, "now", [{}])
    bounds = {
        claim_and_finish: 400,
        "select weir.claim_jobs('w', 1, jobs => '{last}')": 90,
        "select weir.claim_jobs('w', 1, jobs => '{absent}')": 40,
        "select weir.enqueue_job('a', dedupe_key => 'k')": 40,
    }
    stays_flat(bounds, grow)


def test_many_schedules_and_a_large_group(db, stays_flat):
    group = db.call("open_job_group")
    enqueue(db, "member", [{}] * 10, group_id=group)
    db.call("close_job_group", group), db.call("set_periodic_job", "s", "j", "@yearly")

    def grow():
        enqueue(db, "member", [{}] * 5000, group_id=group)
        db.run("""insert into weir_private.periodic_jobs (name, cron, time_zone, job, next_tick_at)
                  select n, cron, time_zone, job, next_tick_at
                  from weir_private.periodic_jobs, generate_series(1, 20000) n""")

    finish_one = """
        select weir.finish_jobs(jsonb_agg(
          jsonb_build_object('job_id', job_id, 'claim', claim, 'outcome', 'completed')))
        from weir.claim_jobs('w')"""
    bounds = {"select weir.tick_periodic_jobs()": 15, "select weir.take_burials()": 20}
    stays_flat(bounds | {finish_one: 120}, grow)


def test_health_does_not_read_a_throttled_backlog(db, stays_flat):
    def grow():
        enqueue(db, "other", [{}] * 5000, limit_key="k")
        for _ in range(5):
            db.run(defer(1, "'k'"))
        db.run("vacuum weir_private.jobs")

    stays_flat({"select weir_private.queue_findings(now() - interval '5 minutes')": 110}, grow)


def defer(count, limit_key):
    return f"""
        select weir.finish_jobs(jsonb_agg(jsonb_build_object(
          'job_id', job_id, 'claim', claim, 'outcome', 'deferred', 'limit_key', {limit_key},
          'waits_for', jsonb_build_object('rate', 'r', 'max_hits', 0, 'per', '1 hour'))))
        from weir.claim_jobs('w', {count}, jobs => '{{other}}')"""


def test_the_gates_and_due_jobs_of_another_name(db, stays_flat, weir_clock):
    def grow():
        enqueue(db, "other", [{}] * 3000)
        db.run(defer(3000, "job_id::text"))
        enqueue(db, "other", [{}] * 10_000, run_at="2900-01-01Z")
        db.call("enqueue_job", "mine", run_at="2950-01-01Z")
        weir_clock.set(weir_clock.now() + timedelta(days=365_000))
        db.run("vacuum weir_private.jobs")

    bounds = {
        "select weir.claim_jobs('w', 1, jobs => '{mine}')": 120,
        "select weir.seconds_to_next_job(jobs => '{mine}')": 40,
        "select weir.has_jobs(jobs => '{absent}')": 50,
        "select weir.jobs_to_stop('w')": 10,
    }
    stays_flat(bounds, grow)
    assert db.call("claim_jobs", "w", jobs=["mine"]).job == "mine"


def test_ready_jobs_with_other_limit_keys(db, stays_flat):
    enqueue(db, "other", [{}], limit_key="own")
    bounds = {defer(1, "'own'"): 200, "select weir.unlabelled_jobs('other')": 20}
    stays_flat(bounds, lambda: enqueue(db, "other", [{}] * 10_000, limit_key="k"))


def test_a_backlog_is_parked_a_batch_at_a_time(db):
    enqueue(db, "other", [{}] * 2500, limit_key="k")
    for parked in (1001, 2002, 2500):
        db.run(defer(1, "'k'"))
        assert db.value("select throttled from weir.queues") == parked


def test_a_workers_reports_read_only_their_own_jobs(db, stays_flat):
    def grow():
        db.call_rows("enqueue_jobs", Jsonb([{"job": "a"}] * 10_000))
        db.call_rows("claim_jobs", "w", 2000, "1 hour")

    claim = '"job_id": 5, "claim": 1'
    wait = '"limit_key": "k", "waits_for": {"lease": "k"}'
    bounds = {
        f"select weir.renew_jobs('[{{{claim}}}]')": 40,
        f"""select weir.finish_jobs('[{{{claim}, "outcome": "completed"}}]')""": 40,
        f"""select weir.finish_jobs('[{{{claim}, "outcome": "deferred", {wait}}}]')""": 100,
        """select weir.label_jobs('[{"job_id": 9000, "limit_key": "k"}]')""": 40,
    }
    stays_flat(bounds, grow)
