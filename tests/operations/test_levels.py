"""Every public function and view, tried by a real role at each level."""

import psycopg
import pytest
from psycopg.types.json import Jsonb

from tests.listings import Listings, definition, quota
from tests.support import raises

LEVELS = [None, "monitor", "read", "use", "manage", "installer"]
SOON = "2999-01-01Z"
SUBJECT = ["listing", "1"]
VIEWS = {
    "weir.gauges": "monitor",
    "weir.operator_actions": "manage",
    "weir.access_levels": "installer",
    "weir.redactions": "installer",
}
TICKET = "0" * 64
GROUP = 2  # Groups and jobs share their numbers.
FIRST_ALLOWED = {
    "monitor": {"schema_version": []},
    "read": {
        "check_admission": [{}],
        "check_breaker": ["k", 1],
        "check_deduction": ["u", 1],
        "check_health": [],
        "check_rate_limit": ["k", 1, "1h"],
        "check_rollback": SUBJECT,
        "check_transition": [*SUBJECT, "close"],
        "find_allowance": ["u"],
        "table_key": ["listings"],
        "find_request": ["u", "k"],
        "list_budgets": ["u"],
        "list_draws": ["u", 1],
        "list_grants": ["u"],
        "find_subscription": ["u"],
        "list_tickets": ["u"],
        "list_unpaid_usage": ["u"],
        "credit_accounts": [],
        "credit_available": ["u"],
        "credit_balance": ["u"],
        "credit_buckets": ["u"],
        "credit_statement": ["u"],
        "credit_total": ["u"],
        "credit_usage": ["u", "2020-01-01Z"],
        "list_page_statuses": ["listing", ["1"]],
        "list_page_transitions": ["listing", ["1"]],
        "list_transitions": SUBJECT,
        "money_balance": ["u", "USD"],
        "id_in_bucket": ["u", 1],
        "in_currency": ["1", "USD"],
        "to_minor_units": [1, "USD"],
        "find_jobs": [],
        "find_limit_keys": [],
        "format_duration": ["1 day"],
        "read_clock": [],
        "recent_activity": [],
        "next_tick": ["@daily"],
        "parse_duration": ["1 day"],
        "subject_history": SUBJECT,
        "subject_status": SUBJECT,
        "verify_credits": [],
        "credit_movements": ["2020-01-01Z", SOON],
        "credit_summary": ["u"],
        "plan_value": ["u", "seats"],
    },
    "use": {
        "acquire_lease": ["free", "1h"],
        "admit": [{}],
        "extend_admission": [TICKET, "1h"],
        "renew_admission": [TICKET, "1h"],
        "settle_admission": [TICKET],
        "settle_unadmitted": [{"credits": {"owner": "u"}}, 1, "key"],
        "free_idempotency_key": [TICKET],
        "abandon_admission": [{}, "me"],
        "report_usage": [TICKET],
        "report_hold": ["u", 3, "me", 1],
        "apply_transition": [*SUBJECT, "close"],
        "apply_transitions": ["listing", ["1"], "close"],
        "capture_hold": ["u", 3],
        "claim_hold": ["u", 3, "me"],
        "deduct_credits": ["u", 1],
        "deduct_money": ["u", "0.01", "USD"],
        "enqueue_job": ["a"],
        "open_job_group": [],
        "close_job_group": [GROUP],
        "cancel_job_group": [GROUP],
        "set_periodic_job": ["p", "a", "@daily"],
        "pause_periodic_job": ["p"],
        "resume_periodic_job": ["p"],
        "delete_periodic_job": ["p"],
        "enqueue_jobs": [Jsonb([{"job": "a"}])],
        "extend_hold": ["u", 3, "1h"],
        "finish_hold": ["u", 3, "me", 1],
        "hold_credits": ["u", 1],
        "prepare_transition": [*SUBJECT, "close"],
        "record_failure": ["k", "1h"],
        "release_hold": ["u", 3],
        "release_lease": ["k", 1],
        "renew_hold": ["u", 3, "me"],
        "renew_lease": ["k", 1, "1h"],
        "rollback_transition": SUBJECT,
        "spend_rate_limit": ["k", 9, "1h"],
        "spend_rate_limits": [Jsonb([{"key": "k", "max_hits": 9, "per": "1h"}])],
        "spend_rate_limit_batch": [Jsonb([{"key": "k", "max_hits": 9, "per": "1h"}])],
        "run_calls": [Jsonb([{"call": "try_deduct_credits", "owner": "u", "amount": 1}])],
        "spend_transition_hits": [*SUBJECT, "close", None, 1],
    },
    "manage": {
        "keep_table_key": ["listings", "shop.listing"],
        "cancel_allowance": ["u"],
        "remove_budget": ["u", ["team"]],
        "set_allowance": ["u", 10],
        "set_budget": ["u", ["team"], 10],
        "add_credits": ["u", 1],
        "add_money": ["u", 1, "USD"],
        "begin_import": ["listing"],
        "end_import": ["listing"],
        "break_lease": ["k"],
        "cancel_job": [1],
        "cancel_schedule": [*SUBJECT, 1],
        "claim_jobs": ["w"],
        "delete_job": [1],
        "extend_expiry": [*SUBJECT, "1 day"],
        "finish_jobs": [Jsonb([{"job_id": 1, "claim": 1, "outcome": "failed"}])],
        "freeze_subject": SUBJECT,
        "label_jobs": [Jsonb([])],
        "modify_credits": ["u", 1],
        "modify_credits_batch": [Jsonb([{"owner": "u", "amount": 1}])],
        "modify_money": ["u", 1, "USD"],
        "pause_queue": ["q"],
        "refund_credits": ["u", 2],
        "renew_jobs": [Jsonb([])],
        "reset_breaker": ["k"],
        "reset_rate_limit": ["k"],
        "resume_queue": ["q"],
        "retry_job": [1],
        "retry_schedule": [*SUBJECT, 1],
        "revoke_grant": ["u", 1],
        "schedule_transition": [*SUBJECT, "close", SOON],
        "seconds_to_next_job": [],
        "has_jobs": [],
        "declare_periodic_jobs": [Jsonb([])],
        "declare_jobs": [Jsonb([])],
        "tick_periodic_jobs": [],
        "take_burials": [],
        "retry_jobs": ["buried"],
        "record_action": ["owner", "u", 1, "ann", "Did it."],
        "cancel_jobs": ["buried"],
        "jobs_to_stop": ["w"],
        "report_progress": [1, 1, "1"],
        "worker_claims": ["w"],
        "collect_unpaid": ["u"],
        "clear_budget": ["u", []],
        "close_books_step": ["2020-01-01Z"],
        "close_owner": ["u"],
        "record_usage_batch": [Jsonb([{"owner": "u", "amount": 1}])],
        "subscribe": ["u", "pro"],
        "unsubscribe": ["u"],
        "unwatch_allowance": ["u", 1, "a"],
        "watch_allowance": ["u", 1, "a"],
        "record_usage": ["u", 1],
        "record_lost_usage": ["u", 1, "key"],
        "set_credits": ["u", 1],
        "set_expiry": [*SUBJECT, SOON],
        "set_minimum_balance": ["u", -5],
        "set_money": ["u", 1, "USD"],
        "sweep_step": [],
        "transfer_credits": ["u", "v", 1],
        "unfreeze_subject": SUBJECT,
        "unlabelled_jobs": ["a"],
        "unwatch_budget": ["u", [], 1, "a"],
        "unwatch_credits": ["u", 1, "a"],
        "watch_budget": ["u", [], 1, "a"],
        "watch_credits": ["u", 1, "a"],
    },
    "installer": {
        "adopt_subjects": ["listing"],
        "configure": [],
        "configure_credits": [],
        "configure_money": ["b", "USD", 2],
        "define_lifecycle": [definition()],
        "define_plan": [{"name": "free"}],
        "drop_plan": ["free"],
        "detach_lifecycle": ["listing"],
        "drop_lifecycle": ["listing"],
        "grant_access": ["pg_signal_backend", "read"],
        "override_state": [*SUBJECT, "closed"],
        "prune_history": ["1 day"],
        "redact_actor": ["ann"],
        "redact_credits": ["u"],
        "redact_subject": SUBJECT,
        "reset_access": [],
        "revoke_access": ["pg_signal_backend"],
        "skip_used_ids": [],
        "validate_lifecycle": [definition()],
    },
}
CALLS = {name: (level, a) for level, calls in FIRST_ALLOWED.items() for name, a in calls.items()}


@pytest.fixture
def role(level, listings, db, login):
    listings.define(active=quota(5, "user_id") | {"ttl": "1 day", "expires_via": "expire"})
    listings.add(1)
    listings.apply(1, "publish")
    db.call("configure_money", "default", "USD", 2)
    db.call("add_credits", "u", 100), db.call("deduct_credits", "u", 1)
    db.call("hold_credits", "u", 1), db.call("enqueue_job", "a")
    db.call("claim_hold", "u", 3, "me")
    db.call("set_budget", "u", [], 1000), db.call("watch_budget", "u", [], 1, "a")
    db.call("watch_credits", "u", 1, "a")
    db.call("spend_rate_limit", "k", 9, "1h"), db.call("record_failure", "k", "1h")
    db.call("acquire_lease", "k", "1h")
    db.call("admit", {})
    db.call("define_plan", {"name": "pro", "allowances": {"other": {"amount": 1}}})
    db.call("subscribe", "v", "pro"), db.call("watch_allowance", "v", 1, "a")
    db.run("update weir_private.credit_owners set due_at = '-infinity'")
    db.run("update weir_private.ticket set ticket_id = %s, secret = %s", TICKET[:32], TICKET[32:])
    app = db if level == "installer" else login(level)
    db.run(f"grant all on listings to {app.info.user}")
    db.call("set_periodic_job", "p", "a", "@daily")
    assert db.call("open_job_group") == GROUP
    for table in ("periodic_jobs", "job_groups"):
        db.run(f"update weir_private.{table} set belongs_to = %s", app.info.user)
    return app


def is_allowed(db, attempt, read_only=False):
    try:
        with db.transaction(force_rollback=True):
            db.run("set transaction read only" if read_only else "select")
            attempt()
    except psycopg.errors.InsufficientPrivilege:
        return False
    return True


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_may_call_exactly_its_functions(db, role, level):
    names = db.column("select proname from pg_proc where pronamespace = 'weir'::regnamespace")
    for name in set(names) - {"sweep", "close_books"}:
        needs, arguments = CALLS[name.removeprefix("try_")]
        allowed = is_allowed(role, lambda: role.call_rows(name, *arguments), needs == "read")  # noqa: B023
        assert allowed == (LEVELS.index(level) >= LEVELS.index(needs)), name


@pytest.mark.parametrize("level", LEVELS[:-1])
def test_each_level_reads_exactly_its_views_and_no_table_is_written(db, role, level):
    relations = """select oid::regclass::text from pg_class
                   where relnamespace = %s::regnamespace and relkind = %s"""
    for view in db.column(relations, "weir", "v"):
        allowed = is_allowed(role, lambda: role.rows(f"select * from {view}"), read_only=True)  # noqa: B023
        assert allowed == (LEVELS.index(level) >= LEVELS.index(VIEWS.get(view, "read"))), view
        assert not db.value(
            "select has_table_privilege(%s, %s, 'insert, update, delete')", role.info.user, view
        )
    for table in db.column(relations, "weir_private", "r"):
        with raises("42501"):
            role.run(f"delete from {table}")


@pytest.mark.parametrize("level", ["manage"])
def test_the_manage_level_sweeps_and_closes_the_books(listings, role, weir_clock):
    role.run("call weir.close_books('2020-01-01Z')")
    weir_clock.advance("2 days")
    Listings(role).sweep()
    assert listings.states() == ["expired"]


def test_levels_survive_an_upgrade(db, login):
    app = login("read")
    db.run("""drop function weir.credit_total;
              create function weir.credit_total() returns integer language sql return 7;
              select weir.reset_access()""")
    assert app.call("credit_total") == 7
    assert db.rows("select from weir_private.granted where grantee = 0") == []
