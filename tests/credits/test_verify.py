from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.support import raises


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("update credit_subtotals set balance = balance + 1", "subtotal"),
        ("update credit_owners set version = 1", "version"),
        ("update credit_grants set remaining = remaining - 1", "grant_remaining"),
        ("update credit_owners set extras_in = null", "extras_in"),
        ("delete from credit_grants", "grant_remaining"),
        ("update credit_grants set grant_id = 999", "grant_without_entry"),
        ("update credit_grants set remaining = 9999", "grants_exceed_balance"),
        ("update credit_draws set amount = amount * 2", "draws"),
        ("update credit_holds set captured = null, settlement = null", "hold_capture"),
        ("update credit_pins set amount = amount + 1", "hold_pins"),
        ("update credit_entries set amount = 99 where kind = 'refund'", "refunds_exceed_deduction"),
        ("delete from credit_entries where owner = 'v'", "transfer"),
        ("delete from credit_entries where kind = 'deduct'", "idempotency_result"),
    ],
)
def test_damage_to_anything_derived_is_found(db, damage, problem):
    db.call("add_credits", "u", 100, expires_at="2999-01-01Z")
    for _ in range(10):
        db.call("add_credits", "u", 1)
    db.call("refund_credits", "u", db.call("deduct_credits", "u", 5, idempotency_key="k").entry_id)
    db.call("capture_hold", "u", db.call("hold_credits", "u", 5).hold_id)
    db.call("hold_credits", "u", 5)
    db.call("transfer_credits", "u", "v", 1)

    with db.transaction(force_rollback=True):
        db.run("set local citus.propagate_set_commands = 'local'")
        db.run("set local session_replication_role = replica; set local search_path = weir_private")
        db.run(damage)
        assert problem in {row.problem for row in db.call_rows("verify_credits", "u")}
        assert db.call_rows("verify_credits", "someone else") == []


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("update credit_budgets set used = used + 1", "budget_used"),
        ("update credit_budgets set period_end = '2021-03-01Z'", "budget_used"),
        ("update credit_allowances set granted = granted + 1", "allowance_granted"),
        ("update credit_allowances set period_end = '2021-03-01Z'", "allowance_period"),
        ("update credit_grants set renews = false", "allowance_period"),
        ("delete from credit_allowances", "grant_without_allowance"),
        ('update credit_owners set rules = \'{"default": ["allowance"]}\'', "rules"),
        ('update credit_owners set rules = \'{"default": ["budgets"]}\'', "rules"),
        ("update credit_owners set due_at = 'infinity'", "due_at"),
        ("update credit_owners set due_at = '2021-01-01 03:00Z'", "due_at"),  # misses an expiry
    ],
)
def test_damage_to_a_plan_is_found(db, weir_clock, damage, problem):
    weir_clock.set(datetime(2021, 1, 1, tzinfo=UTC))
    db.call("set_allowance", "u", 100)
    db.call("set_budget", "u", ["a"], 50)
    db.call("deduct_credits", "u", 5, spender=["a", "b"])
    db.call("add_credits", "u", 5, expires_at="2021-01-01 01:00Z")
    weir_clock.set(datetime(2021, 1, 1, 2, tzinfo=UTC))

    with db.transaction(force_rollback=True):
        db.run("set local search_path = weir_private")
        db.run(damage)
        assert problem in {row.problem for row in db.call_rows("verify_credits", "u")}
        assert db.call_rows("verify_credits", "someone else") == []


@pytest.mark.parametrize("rule", ["watches", "budget_watches"])
def test_a_watch_that_deductions_would_skip_is_found(db, rule):
    db.call("set_budget", "u", ["a"], 50)
    db.call("watch_credits", "u", 10, "warn")
    db.call("watch_budget", "u", ["a"], Decimal("0.8"), "warn")
    assert db.call_rows("verify_credits") == []
    with db.transaction(force_rollback=True):
        db.run(
            "update weir_private.credit_owners"
            " set rules = jsonb_set(rules, '{default}', (rules -> 'default') - %s::text)",
            rule,
        )
        assert [row.problem for row in db.call_rows("verify_credits")] == ["rules"]


@pytest.mark.parametrize("lookup", ["find_allowance", "list_budgets", "list_grants"])
def test_a_lookup_refuses_a_bad_bucket(db, lookup):
    with raises("22023", "name_empty"):
        db.call_rows(lookup, "u", "")


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("update credit_allowances set overage = 1", "allowance_overage"),
        ("update credit_entries set amount = 99 where kind = 'overage'", "funding"),
        ("delete from late_entries", "late_entry"),
        ("update unused_credit set amount = 6", "unused_credit"),
        ("update credit_owners set rules = rules #- '{default, 1}'", "rules"),
    ],
)
def test_damage_to_the_books_is_found(db, on, damage, problem):
    db.call("set_allowance", "u", 10, overage_max=50)
    db.call("add_credits", "u", 5, expires_at="2021-01-02Z")
    on("01-05")
    db.call("record_usage", "u", 30, "2021-01-03Z")

    with db.transaction(force_rollback=True):
        db.run("set local citus.propagate_set_commands = 'local'")
        db.run("set local session_replication_role = replica; set local search_path = weir_private")
        db.run(damage)
        assert problem in {row.problem for row in db.call_rows("verify_credits", "u")}
