"""`select (f()).*` evaluates f once for each column, unless f returns a set."""

import pytest

from tests.listings import definition

RATE = {"rate_limits": [{"max_hits": 50, "per": "1 hour", "scope": "subject"}]}


@pytest.mark.parametrize(
    "call",
    [
        "apply_transition('listing', '1', 'bump')",
        "try_apply_transition('listing', '1', 'bump')",
        "rollback_transition('listing', '1')",
        "try_rollback_transition('listing', '1')",
        "override_state('listing', '1', 'closed')",
    ],
)
def test_a_move_is_made_once(listings, db, call):
    listings.define()
    listings.add(1)
    listings.apply(1, "publish", "bump")
    assert db.row(f"select (weir.{call}).*").version == listings.status(1).version == 3


def test_preparing_runs_the_guards_once(listings, db):
    db.run("create sequence runs")
    listings.define(
        publish={"guards": [listings.function("g", "bool", "return nextval('runs') > 0")]}
    )
    listings.add(1)
    assert db.row("select (weir.prepare_transition('listing', '1', 'publish')).*").ok
    assert db.value("select last_value from runs") == 1


@pytest.mark.parametrize("function", ["spend_transition_hits", "try_spend_transition_hits"])
def test_one_hit_is_spent(listings, db, function):
    listings.define(bump=RATE)
    assert db.row(f"select (weir.{function}('listing', '1', 'bump', null, 0)).*").ok
    assert db.column("select hits from weir.rate_limits") == [1]


def test_defining_and_adopting_report_the_call_that_did_the_work(listings, db):
    listings.add(1, 2)
    assert db.row("select (weir.define_lifecycle(%s)).*", definition()) == ("listing", 1, True)
    assert db.row("select (weir.adopt_subjects('listing')).*") == (None, 2, 2)
