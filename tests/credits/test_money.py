from decimal import Decimal

import pytest
from psycopg.types.json import Jsonb

from pgweir import InsufficientCredits, InvalidArgument, WeirError
from tests.support import collide, raises


@pytest.fixture(autouse=True)
def dollars(db):
    db.call("configure_money", "default", "USD", 2)


def test_money_is_stored_exactly(db, weir):
    wallet = weir.money("u", "USD")
    wallet.add(Decimal("0.93"))
    assert db.call("add_money", "u", Decimal("2556.7200"), "USD").balance == Decimal("2557.65")
    assert str(wallet.deduct(Decimal("0.05")).balance) == str(wallet.balance()) == "2557.60"
    assert db.call("credit_balance", "u") == 255760
    assert wallet.set(Decimal("92233720368547758.07")).balance == Decimal("92233720368547758.07")


@pytest.mark.parametrize(
    ("amount", "currency", "code"),
    [
        ("0.000001", "USD", "too_many_decimals"),
        ("NaN", "USD", "invalid_amount"),
        ("Infinity", "USD", "invalid_amount"),
        ("-1", "USD", "invalid_amount"),
        ("1e30", "USD", "balance_overflow"),
        (None, "USD", "missing_argument"),
        ("1", "EUR", "currency_mismatch"),
        ("1", None, "missing_argument"),
    ],
)
def test_bad_money_is_an_error(db, amount, currency, code):
    with raises("22023", code):
        db.call("try_deduct_money", "u", amount, currency)


def test_a_refusal_speaks_in_whole_units(db, weir):
    with raises("WR001", "insufficient_credits") as error:
        db.call("deduct_money", "u", "1.50", "USD")
    assert "1.50" in error.message
    with pytest.raises(InsufficientCredits, match=r"1\.50"):
        weir.money("u", "USD").deduct(Decimal("1.50"))
    with pytest.raises(InvalidArgument, match="float"):
        weir.money("u", "USD").add(0.93)


def test_an_error_states_its_amount_in_the_currency(weir):
    wallet = weir.money("u", "USD")
    addition = wallet.add(Decimal("10.00"), idempotency_key="k")
    wallet.set_budget(["ann"], Decimal("1.00"))
    hold_id = wallet.hold(Decimal("3.00")).hold_id
    capture = wallet.capture(hold_id, Decimal("1.50"))
    for message, call in {
        "has 1.50 USD left": lambda: wallet.refund(capture.entry_id, Decimal("2.00")),
        "only 8.50 USD is left": lambda: wallet.revoke(addition.entry_id, Decimal("9.00")),
        "captured for 1.50 USD": lambda: wallet.capture(hold_id, Decimal("2.00")),
        "must be positive$": lambda: wallet.deduct(Decimal("-1.50")),
        "must not be negative$": lambda: wallet.set_budget([], Decimal("-1.50")),
        "differs in: amount$": lambda: wallet.add(Decimal("1.25"), idempotency_key="k"),
        "take 30.50 USD, but 8.50 USD": lambda: weir.credits("u").deduct(3050),
        "take 2.00 USD, but 0.00 USD of 1.00 USD": lambda: wallet.deduct(2, spender=["ann"]),
    }.items():
        with pytest.raises(WeirError, match=message):
            call()


def test_a_tiny_amount_is_written_out(weir):
    weir.configure_money("nano", "USD", scale=9)
    with pytest.raises(InsufficientCredits, match=r"take 0\.000000450 USD"):
        weir.money("u", "USD", "nano").deduct(Decimal("0.00000045"))


def test_the_scale_is_fixed_by_an_entry_that_is_still_in_flight(db, weir_dsn):
    with raises("22023", "currency_fixed"):
        collide(
            weir_dsn,
            lambda first: first.call("add_money", "u", 1, "USD"),
            lambda second: second.call("configure_money", "default", "USD", 4),
        )
    db.call("configure_money", "default", "USD", 2)
    with raises("22023", "not_a_money_bucket"):
        db.call("money_balance", "u", "USD", "points")


def test_a_batch_rounds_finished_work_up(db):
    db.call("configure_money", "cents", "USD", 2)
    db.call("add_credits", "m", 100, bucket="cents")
    hold = db.call("hold_credits", "m", 50, bucket="cents").hold_id
    db.call("claim_hold", "m", hold, "me")
    finish = {"call": "finish_hold", "owner": "m", "hold_id": hold, "holder": "me", "used": "0.071"}
    db.call("run_calls", Jsonb([finish | {"currency": "USD", "bucket": "cents"}]))
    assert db.call("credit_balance", "m", "cents") == 92
