"""What `pgweir distribute` would do with each function. Working that out needs no Citus."""

import pytest

from pgweir import WeirError
from pgweir.schema import distribute
from scripts.build_citus import read_plan


@pytest.fixture
def plan(db):
    return read_plan(db)[0]


def short(names):
    return {name.partition(".")[2] for name in names}


def test_every_call_on_one_key_goes_to_its_node(plan):
    """Either the function is sent there, or all the work is in one that it calls."""
    planned = {name for name, f in plan.functions.items() if plan.is_planned_by_citus(f)}
    sent = plan.routed.keys() | (plan.users_of(plan.routed) & plan.on_workers) - planned
    keyed = {
        name
        for name, function in plan.functions.items()
        if name.startswith("weir.") and function.signature.startswith(("owner ", "key "))
    }
    assert short(keyed - sent) == {"node_of", "redact_credits"}


def test_code_that_may_run_on_any_node_takes_a_keys_time_from_now_for(plan):
    """These read this node's clock. Add one only if it decides nothing about a key by that time."""
    planned = {name for name, f in plan.functions.items() if plan.is_planned_by_citus(f)}
    assert short(
        name
        for name in plan.users_of(planned) & plan.functions.keys()
        if "weir_private.now" in (f := plan.functions[name]).mentions and not plan.key_of(f)
    ) == {
        *("budget_now", "ledger_problems"),  # a query on the shard calls them
        *("admit", "take_needs", "extend_admission", "correct_rates"),  # the ticket's own time
        *("decide_transition", "decide_rollback", "lock_payers"),
        *("begin_closing", "close_books_step", "clock_findings", "store_plan"),  # about no one key
        *("claim_jobs", "finish_jobs", "tidy_up", "check_health", "read_gauges"),
        *("find_limit_keys", "recent_activity", "total_activity", "credit_movements"),
    }


def test_every_credit_and_limit_table_is_spread(plan):
    tables = short(r.name for r in plan.relations.values() if r.kind == "r")
    ours = {t for t in tables if t.startswith(("credit", "budget", "rate_b", "lease", "breakers"))}
    assert ours - short(plan.spread) == set()


def test_a_database_without_citus_is_refused(weir_dsn, db):
    with pytest.raises(WeirError, match="has no Citus") as refusal:
        distribute(weir_dsn)
    assert refusal.value.code == "citus_not_ready"
    assert db.value("select to_regnamespace('weir_node')") is None
