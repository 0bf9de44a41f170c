from decimal import Decimal

import pytest

from tests.support import MICROSECOND, raises

BIGGEST = 2**63 - 1


def amounts(db):
    return db.column("select amount from weir.credit_entries order by entry_id")


def test_a_refusal_has_the_figures_and_writes_no_entry(db):
    db.call("add_credits", "u", 70)
    refusal = db.call("try_deduct_credits", "u", 1000)
    assert refusal[:7] == (False, None, -1000, 70, 0, 70, False)
    assert [denial["code"] for denial in refusal.denials] == ["insufficient_credits"]
    assert db.call("check_deduction", "u", 1000) == refusal
    with raises("WR001", "insufficient_credits") as error:
        db.call("deduct_credits", "u", 1000)
    assert (error.detail["requested"], error.detail["available"]) == (-1000, 70)
    assert "1000" in error.message and "70" in error.message
    assert amounts(db) == [70]


@pytest.mark.parametrize("minimum", [0, 30, -50])
def test_landing_on_the_minimum_is_allowed_and_passing_it_is_not(db, minimum):
    db.call("configure_credits", minimum)
    db.call("add_credits", "u", 100)
    assert not db.call("try_deduct_credits", "u", 101 - minimum).ok
    assert db.call("deduct_credits", "u", 100 - minimum).balance == minimum


def test_additions_never_meet_the_guard(db):
    db.call("configure_credits", 100)
    assert db.call("add_credits", "u", 1).ok
    assert db.call("modify_credits", "u", 1).ok
    assert db.call("set_credits", "u", 3).ok
    assert not db.call("try_set_credits", "u", 2).ok


def test_buckets_do_not_draw_on_each_other(db):
    db.call("add_credits", "u", 100, bucket="promo")
    db.call("add_credits", "u", 5)
    assert not db.call("try_deduct_credits", "u", 1, bucket="purchased").ok
    assert db.call("credit_total", "u") == 105
    assert db.call("credit_total", "u", ["promo", "promo", "none"]) == 100
    assert db.call("credit_total", "nobody") == db.call("credit_balance", "nobody") == 0


def test_set_appends_only_a_difference(db):
    for balance in (100, 100, 40):
        db.call("set_credits", "u", balance)
    assert amounts(db) == [100, -60]


def test_the_most_specific_setting_wins_and_can_be_unset(db):
    def minimum():
        return db.call("check_deduction", "u", 1, "promo").minimum_balance

    db.call("configure_credits", -1)
    db.call("configure_credits", -2, bucket="promo")
    db.call("configure_credits", -3, bucket="promo", owner="u")
    db.call("configure_credits", allow_overdraft=False, bucket="promo", owner="u")
    assert minimum() == -3
    db.call("configure_credits", bucket="promo", owner="u", unset=["minimum_balance"])
    assert minimum() == -2
    db.call("configure_credits", bucket="promo", unset=["minimum_balance"])
    assert minimum() == -1
    with raises("22023", "unknown_setting"):
        db.call("configure_credits", unset=["minimum"])


def test_the_call_overrules_the_overdraft_setting(db):
    assert db.call("try_deduct_credits", "u", 5, allow_overdraft=True).ok
    db.call("configure_credits", allow_overdraft=True)
    assert db.call("try_deduct_credits", "u", 5).ok
    assert not db.call("try_deduct_credits", "u", 5, allow_overdraft=False).ok


def test_a_repeat_returns_the_first_result_before_any_guard(db):
    db.call("add_credits", "u", 10)
    first = db.call("deduct_credits", "u", 10, idempotency_key="k")
    assert db.call("deduct_credits", "u", 10, idempotency_key="k") == first._replace(replayed=True)
    assert not db.call("add_credits", "other", 10, idempotency_key="k").replayed


def test_a_set_that_made_no_entry_is_replayed_too(db):
    db.call("set_credits", "u", 0, idempotency_key="k")
    db.call("add_credits", "u", 10)
    assert db.call("set_credits", "u", 0, idempotency_key="k").replayed
    assert amounts(db) == [10]


@pytest.mark.parametrize(
    ("function", "amount", "bucket"),
    [("try_modify_credits", 5, "default"), ("add_credits", 6, "default"), ("add_credits", 5, "b")],
)
def test_a_key_cannot_serve_another_request(db, function, amount, bucket):
    db.call("add_credits", "u", 5, idempotency_key="k")
    with raises("WR101", "idempotency_conflict"):
        db.call(function, "u", amount, bucket=bucket, idempotency_key="k")


def test_a_refused_call_does_not_use_its_key_up(db):
    assert not db.call("try_deduct_credits", "u", 5, idempotency_key="k").ok
    db.call("add_credits", "u", 5)
    assert db.call("try_deduct_credits", "u", 5, idempotency_key="k").entry_id


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"amount": None}, "missing_argument"),
        ({"amount": -5}, "invalid_amount"),
        ({"amount": 0}, "invalid_amount"),
        ({"owner": None}, "missing_argument"),
        ({"owner": ""}, "key_empty"),
        ({"owner": "x" * 251}, "key_too_long"),
        ({"bucket": "x" * 65}, "name_too_long"),
        ({"idempotency_key": ""}, "key_empty"),
        ({"description": "x" * 1001}, "text_too_long"),
        ({"metadata": {"a": "x" * 16384}}, "document_too_large"),
    ],
)
def test_bad_arguments_are_errors_in_the_try_form_too(db, arguments, code):
    with raises("22023", code):
        db.call("try_deduct_credits", **{"owner": "u", "amount": 1, **arguments})


@pytest.mark.parametrize("amount", ["0.93", "2556.72", "0.000001", "NaN"])
def test_a_fraction_is_never_rounded(db, amount):
    for value, sqlstate in (
        (Decimal(amount), "42883"),
        (float(amount), "42883"),
        (amount, "22P02"),
    ):
        with raises(sqlstate):
            db.call("add_credits", "u", value)
    assert amounts(db) == []


def test_overflow_is_an_error_that_leaves_the_bucket_readable(db):
    db.call("add_credits", "u", BIGGEST)
    with raises("22023", "balance_overflow"):
        db.call("add_credits", "u", 1)
    with raises("22023", "balance_overflow"):
        db.call("set_credits", "u", -BIGGEST, allow_overdraft=True)
    db.call("add_credits", "u", BIGGEST, bucket="b")
    assert db.call("credit_balance", "u") == BIGGEST
    assert db.call("credit_total", "u") == 2 * BIGGEST


def test_a_rollback_leaves_nothing_for_anyone(db, connect):
    with db.transaction(force_rollback=True):
        db.call("add_credits", "u", 100)
        assert db.call("credit_balance", "u") == 100
    assert db.call("credit_balance", "u") == connect().call("credit_balance", "u") == 0


def test_subtotals_are_only_a_cache(db, weir_clock):
    times = []
    for amount in range(1, 31):
        times.append(weir_clock.advance("1 second"))
        db.call("add_credits", "u", amount)

    def answers():
        return [db.call("credit_balance", "u", as_of=at - MICROSECOND) for at in times]

    expected = [sum(range(count + 1)) for count in range(30)]
    assert answers() == expected
    assert db.run("delete from weir_private.credit_subtotals").rowcount > 0
    assert answers() == expected
    assert db.call("add_credits", "u", 1).balance == 466


def test_times_rise_even_if_the_clock_steps_back(db, weir_clock):
    start = weir_clock.now()
    db.call("add_credits", "u", 1)
    weir_clock.advance("-1 hour")
    db.call("add_credits", "u", 1, bucket="b")
    assert db.column("select created_at from weir.credit_entries") == [start, start]
    assert db.call("credit_total", "u") == 2


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_statement_is_paged_by_key(db, weir_clock, newest_first):
    for _ in range(20):
        db.call("add_credits", "u", 5)
        db.call("add_credits", "u", 1, bucket="other")
    balances, after = [], None
    while page := db.call_rows("credit_statement", "u", "default", after, 7, newest_first):
        balances += [line.balance for line in page]
        after = page[-1].entry_id
    assert balances == sorted(range(5, 101, 5), reverse=newest_first)


@pytest.mark.parametrize("verb", ["update {} set amount = 1", "delete from {}", "truncate {}"])
def test_not_even_the_owner_rewrites_the_ledger(db, verb):
    with raises("WR106", "append_only"):
        db.run(verb.format("weir_private.credit_entries"))


def test_owners_are_compared_exactly_whatever_the_callers_collation(db):
    db.run(
        "create collation loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    db.call("add_credits", "bob", 5)
    assert db.value("select weir.credit_balance('BOB' collate loose)") == 0
    assert not db.value("select ok from weir.try_deduct_credits('BOB' collate loose, 1)")


def test_the_use_level_deducts_but_makes_no_credit(db, login):
    db.call("add_credits", "u", 10)
    app = login("use")
    assert app.call("deduct_credits", "u", 1, allow_overdraft=False).ok
    with raises("42501", "access_denied"):
        app.call("deduct_credits", "u", 100, allow_overdraft=True)
    with raises("42501"):
        app.call("modify_credits", "u", 1)
    assert login("manage").call("deduct_credits", "u", 100, allow_overdraft=True).ok
