"""Credit that a transition moves between owners."""

import pytest

from tests.listings import Listings, codes, definition
from tests.support import every_isolation, race, raises

BUYER, ESCROW = {"column": "user_id", "prefix": "user:"}, {"column": "id", "prefix": "escrow:"}
PRICE = {"column": "price"}


def leg(sender, receiver, amount=PRICE, **more):
    return {"from": sender, "to": receiver, "amount": amount, **more}


ESCROWED = {
    "publish": {"transfers": [leg(BUYER, ESCROW)]},
    "close": {"transfers": [leg(ESCROW, "seller"), leg("seller", "fees", 3)]},
}


@pytest.fixture
def shop(listings, db):
    listings.define(**ESCROWED)
    listings.add(1, price=30)
    db.call("add_credits", "user:1", 100)
    yield listings
    assert db.call_rows("verify_credits") == []


def balances(db):
    query = "select owner, sum(amount) from weir.credit_entries group by 1 having sum(amount) <> 0"
    return dict(db.rows(query))


def as_user(db, login):
    user = login("use")
    db.run(f"grant select, update on listings to {user.info.user}")
    return Listings(user)


def test_the_use_level_moves_credit_through_escrow_and_cannot_mint_any(shop, db, login):
    user = as_user(db, login)
    user.apply(1, "publish")
    assert balances(db) == {"user:1": 70, "escrow:1": 30}
    assert user.attempt(1, "close") == []
    assert balances(db) == {"user:1": 70, "seller": 27, "fees": 3}
    listed = user.db.value("select transfers from weir.subject_history('listing', '1', null, 1)")
    assert [(t["from"], t["to"], t["amount"]) for t in listed] == [
        ("escrow:1", "seller", 30),
        ("seller", "fees", 3),
    ]
    with raises("42501"):
        user.db.call("transfer_credits", "seller", "user:1", 1)


@pytest.mark.parametrize(
    ("rules", "denied"),
    [
        ({"transfers": [leg(BUYER, "a", 60), leg(BUYER, "b", 41)]}, ["insufficient_credits"]),
        ({"transfers": [leg(BUYER, "a", 60), leg(BUYER, "b", 40)]}, []),
        ({"transfers": [leg("a", "b"), leg(BUYER, "a")]}, ["insufficient_credits"]),
        ({"transfers": [leg(BUYER, "a"), leg("a", "b", bucket="x")]}, ["insufficient_credits"]),
        ({"transfers": [leg(BUYER, "a", 60)], "costs": {"owner": BUYER, "amount": 41}}, None),
        ({"transfers": [leg(BUYER, "a", 60)], "costs": {"owner": "a", "amount": 60}}, []),
        ({"transfers": [leg(BUYER, "user:1", 999), leg("a", "b", 0)]}, []),
    ],
)
def test_each_leg_is_judged_after_those_before_it(shop, db, rules, denied):
    shop.define(publish=rules)
    denied = ["insufficient_credits"] if denied is None else denied
    assert shop.attempt(1, "publish") == denied
    if not denied:
        assert shop.undo(1) == []
    assert (balances(db), shop.states()) == ({"user:1": 100}, ["draft"])


def test_legs_meet_budgets_together_and_leave_expiring_credit_alone(shop, db):
    shop.define(publish={"transfers": [leg(BUYER, "a", 60), leg(BUYER, "b", 60)]})
    db.call("add_credits", "user:1", 500, expires_at="2999-01-01Z")
    assert shop.attempt(1, "publish") == ["insufficient_credits"]
    db.call("add_credits", "user:1", 20)
    db.call("set_budget", "user:1", [], 100)
    assert shop.attempt(1, "publish") == ["budget_exceeded"]


def test_a_failed_hook_takes_every_leg_back(shop, db):
    failing = shop.function("failing", "void", "raise 'no'")
    shop.define(publish=ESCROWED["publish"] | {"handler": failing})
    assert codes(shop.call("try_apply_transition", 1, "publish")) == ["handler_failed"]
    assert balances(db) == {"user:1": 100}


def test_a_rollback_needs_the_receivers_to_have_the_credit_still(shop, db):
    created = db.value("select history_id from weir.lifecycle_history")
    shop.apply(1, "publish", "close")
    db.call("configure_credits", owner="seller", allow_overdraft=True)
    db.call("deduct_credits", "seller", 1)
    assert shop.undo(1) == ["insufficient_credits"]
    db.call("add_credits", "seller", 1)
    shop.define()  # What was paid is reversed, whatever the definition and the row say now.
    db.run("update listings set price = 1, user_id = 2")
    assert shop.undo(1, to_history_id=created) == []
    assert balances(db) == {"user:1": 100}


@pytest.mark.parametrize("paid", [ESCROWED["publish"], {"costs": {"owner": BUYER, "amount": 30}}])
def test_giving_credit_back_takes_the_manage_level_or_a_window(shop, db, login, paid):
    shop.define(publish=paid)
    user = as_user(db, login)
    user.apply(1, "publish")
    assert codes(user.call("check_rollback", 1)) == ["access_denied"]
    with raises("42501", "access_denied"):
        user.call("try_rollback_transition", 1)
    shop.define(publish=paid | {"rollback_within": "1 hour"})
    assert (user.undo(1), balances(db)) == ([], {"user:1": 100})


def test_changes_cannot_alter_what_is_transferred(shop, db):
    with raises("22023", "invalid_changes"):
        shop.apply(1, "publish", changes={"price": 1000})
    shop.apply(1, "publish", changes={"price": 30, "title": "sold"})
    assert balances(db) == {"user:1": 70, "escrow:1": 30}


@pytest.mark.parametrize(
    ("column", "code"),
    [("price = null", "null_limit"), ("user_id = null", "null_limit"), ("price = -1", None)],
)
def test_a_bad_amount_or_owner_is_an_error(shop, db, column, code):
    db.run(f"update listings set {column}")
    with raises("22023", code or "invalid_amount"):
        shop.call("try_apply_transition", 1, "publish")


def test_a_row_cannot_start_beyond_a_transfer_and_a_bad_leg_is_named(shop, db):
    with raises("WR103"):
        shop.add(2, status="active")
    bad = definition(publish={"transfers": [{"from": BUYER, "amount": {"column": "title"}}]})
    assert [finding.path for finding in db.call_rows("validate_lifecycle", bad)] == [
        "transitions.publish.transfers[0].amount",
        "transitions.publish.transfers[0].to",
    ]


@every_isolation
def test_racing_orders_never_overdraw_their_buyer(shop, db, weir_dsn, isolation):
    shop.add(*range(2, 9), price=30)
    results = race(
        weir_dsn,
        8,
        lambda rival, n: Listings(rival).call("try_apply_transition", n + 1, "publish").ok,
        isolation,
    )
    assert (sum(results), balances(db)["user:1"]) == (3, 10)


@pytest.mark.parametrize("in_batches", [False, True])
def test_opposite_payments_do_not_deadlock(listings, db, weir_dsn, in_batches):
    def pay(rival, n):
        rival.run("set deadlock_timeout = '50ms'")
        for _ in range(15):
            try:
                if in_batches:
                    rival.call_rows("apply_transitions", "listing", [str(n), str(n + 4)], "bump")
                else:
                    Listings(rival).apply(n, "bump")
            except Exception as error:
                return repr(error)
        return None

    other = {"column": "price", "prefix": "user:"}
    listings.define(bump={"transfers": [leg(BUYER, "fees", 1), leg(BUYER, other, 1)]})
    for n in range(8):
        listings.add(n, status="active", user_id=n % 3, price=(n + 1) % 3)
        db.call("add_credits", f"user:{n}", 1000)
    assert race(weir_dsn, 4, pay) == [None] * 4
