from datetime import timedelta

import psycopg
import pytest

from tests.listings import Listings, quota
from tests.support import every_isolation, race, raises

COST = {"amount": 30, "owner": {"column": "user_id", "prefix": "user:"}}
PAID = {"costs": COST, "enqueues": ["index_listing"]}


def totals(db):
    return db.call("credit_balance", "user:1"), db.value("select count(*) from weir.jobs")


def test_state_charge_history_and_job_commit_together(listings, db, connect):
    listings.define(publish=PAID)
    listings.add(1)
    db.call("add_credits", "user:1", 100)
    worker = connect()
    with db.transaction():
        with db.transaction(force_rollback=True):
            listings.apply(1, "publish")
        assert (totals(db), listings.kinds(1)) == ((100, 0), ["creation"])
        result = listings.apply(1, "publish", idempotency_key="k")
        listings.apply(1, "publish", idempotency_key="k")
        assert worker.call_rows("claim_jobs", "w") == []
    assert totals(db) == (70, 1)
    assert worker.call("claim_jobs", "w").args == {
        "lifecycle": "listing",
        "subject": "1",
        "transition": "publish",
        "history_id": result.history_id,
    }


def test_lack_of_credit_is_one_more_denial_and_spends_no_hit(listings, db):
    rate = {"rate_limits": [{"max_hits": 0, "per": "1 hour", "scope": "subject"}]}
    listings.define(publish=PAID | rate, active=quota(0))
    listings.add(1)
    assert listings.attempt(1, "publish") == [
        "quota_exceeded",
        "insufficient_credits",
        "rate_limited",
    ]
    listings.define(publish=PAID | rate)
    db.call("add_credits", "user:1", 30)
    assert listings.attempt(1, "publish") == ["rate_limited"]
    assert totals(db) == (30, 0)


@every_isolation
def test_a_burst_publishes_what_the_wallet_pays_for(listings, db, weir_dsn, isolation):
    listings.define(publish=PAID)
    listings.add(*range(15))
    db.call("add_credits", "user:1", 100)
    race(
        weir_dsn,
        15,
        lambda c, key: Listings(c).call("try_apply_transition", key, "publish"),
        isolation,
    )
    assert (listings.states().count("active"), totals(db)) == (3, (10, 3))


@pytest.mark.parametrize("refunded_by_hand", [None, 10, 30])
def test_a_rollback_refunds_what_is_left_of_the_charge(listings, db, weir_clock, refunded_by_hand):
    listings.define(publish=PAID)
    listings.add(1)
    db.call("add_credits", "user:1", 100, expires_at=weir_clock.now() + timedelta(days=1))
    listings.apply(1, "publish")
    if refunded_by_hand:
        entry = db.value("select max(charge_entry_id) from weir.lifecycle_history")
        db.call("refund_credits", "user:1", entry, refunded_by_hand)
    assert listings.undo(1) == []
    assert db.value("select remaining from weir.credit_grants") == 100
    assert db.call_rows("verify_credits") == []


def test_an_amount_from_the_row(listings, db):
    listings.define(publish={"costs": COST | {"amount": {"column": "price"}}})
    for key, price in enumerate([0, None, -1]):
        listings.add(key, price=price)
    listings.add(3, price=5, user_id=None)
    assert listings.attempt(0, "publish") == []
    for key, code in [(1, "null_limit"), (2, "invalid_amount"), (3, "null_limit")]:
        with raises("22023", code):
            listings.apply(key, "publish")
    with pytest.raises(psycopg.Error, match="the cost is null"):
        listings.apply(1, "publish")


BY_TITLE = {"costs": COST | {"spender": ["ads", {"column": "title", "prefix": "team:"}]}}


def test_a_charge_counts_against_the_budgets_of_its_spender(listings, db):
    listings.define(publish=BY_TITLE)
    listings.add(1, 2, title="a")
    listings.add(3, title="b")
    db.call("add_credits", "user:1", 100)
    db.call("set_budget", "user:1", ["ads", "team:a"], 50, "100 years")
    assert [listings.attempt(key, "publish") for key in (1, 2, 3)] == [[], ["budget_exceeded"], []]
    ends = db.value("select period_end from weir.credit_budgets")
    assert listings.call("check_transition", 2, "publish").retry_at == ends
    spenders = "select spender from weir.credit_entries where amount < 0 order by entry_id"
    assert db.column(spenders) == [["ads", "team:a"], ["ads", "team:b"]]
    assert listings.undo(1) == listings.attempt(2, "publish") == []
    assert db.call_rows("verify_credits") == []


def test_charges_in_bulk_share_a_budget(listings, db):
    listings.define(publish=BY_TITLE)
    listings.add(1, 2, 3, title="a")
    db.call("add_credits", "user:1", 100)
    db.call("set_budget", "user:1", ["ads"], 60, "100 years")
    results = db.call_rows("apply_transitions", "listing", ["1", "2", "3"], "publish")
    assert [result.ok for result in results] == [True, True, False]


def test_a_null_key_does_not_escape_its_budget(listings, db):
    listings.define(publish=BY_TITLE)
    listings.add(1)
    db.call("add_credits", "user:1", 100)
    with pytest.raises(psycopg.Error, match="a key of the spender"):
        listings.apply(1, "publish")
    assert (totals(db), listings.states()) == ((100, 0), ["draft"])


@pytest.mark.parametrize("spender", ["ads", list("123456789"), [""], [{"column": "missing"}]])
def test_a_bad_spender_is_refused_when_it_is_defined(listings, spender):
    with pytest.raises(psycopg.Error, match=r"costs\.spender"):
        listings.define(publish={"costs": COST | {"spender": spender}})


def test_guards_see_the_row_as_changes_leave_it_and_the_cost_as_it_was(listings, db):
    priced = listings.function("priced", "boolean", "return l.title is not null")
    listings.define(publish={"guards": [priced], "costs": COST | {"amount": {"column": "price"}}})
    listings.add(1, title="Bike", price=30)
    listings.add(2, price=30)
    db.call("add_credits", "user:1", 100)
    assert listings.attempt(1, "publish", changes={"title": None}) == ["guard_failed"]
    assert listings.attempt(2, "publish", changes={"deleted_at": "2030-01-01"}) == ["guard_failed"]
    assert listings.attempt(2, "publish", changes={"title": "Lamp", "price": 0}) == []
    assert db.call("credit_balance", "user:1") == 70
