from datetime import timedelta
from decimal import Decimal

import pytest

from tests.admission.requests import rate, request
from tests.support import raises

NOTHING = (1000, {}, {})
ONE = (900, {"rpm": 1, "tpm": 100}, {"streams": 1})


@pytest.fixture(autouse=True)
def funded(db, weir_clock):
    db.call("add_credits", "org", 1000)


def test_admission_takes_every_part_and_settling_corrects_them(db, taken, weir_clock):
    admitted = db.call("admit", request())
    assert taken() == ONE
    assert [(x["key"], x["remaining"], x["per_seconds"]) for x in admitted.limits] == [
        ("rpm", 59, 60),
        ("tpm", 900, 60),
    ]
    assert admitted.expires_at == weir_clock.now() + timedelta(minutes=15)
    settled = db.call("settle_admission", admitted.ticket, 10, {"tpm": 10}, "chat", {"a": 1})
    assert (settled.ok, settled.charged, settled.balance) == (True, 10, 990)
    assert taken() == (990, {"rpm": 1, "tpm": 10}, {})
    notes = "select description, metadata from weir.credit_entries where entry_id = %s"
    assert db.row(notes, settled.entry_id) == ("chat", {"a": 1})


def test_what_is_left_out_stays_as_reserved(db, taken):
    db.call("settle_admission", db.call("admit", request()).ticket)
    assert taken() == (*ONE[:2], {})
    assert db.call("credit_balance", "org") == 900


@pytest.mark.parametrize(
    ("second", "sqlstate", "code", "key"),
    [
        (request(901, tpm=9999), "WR001", "insufficient_credits", "org"),
        (request(spender=["capped"]), "WR006", "budget_exceeded", "org"),
        (request(tpm=150), "WR004", "rate_limited", "tpm"),
        (request(slots=1), "WR005", "lease_held", "streams"),
    ],
)
def test_one_reason_refuses_it_all(db, taken, second, sqlstate, code, key):
    db.call("set_budget", "org", ["capped"], 5)
    db.call("admit", request())
    with raises(sqlstate, code) as error:
        db.call("admit", second)
    assert (error.detail["key"], len(error.detail["limits"])) == (key, 2)
    refused = db.call("try_admit", second, idempotency_key="k")
    assert refused == db.call("check_admission", second)
    assert (refused.ok, refused.ticket, len(refused.denials)) == (False, None, 1)
    assert taken() == ONE
    assert not db.call("admit", request(), idempotency_key="k").replayed


def test_every_reason_is_listed_and_retry_at_lifts_them_all(db, weir_clock):
    db.call("set_budget", "org", [], 150)
    db.call("admit", request(), "5 minutes")
    refused = db.call("try_admit", request(901, rpm=1, slots=1))
    assert [(denial["code"], denial["key"]) for denial in refused.denials] == [
        ("budget_exceeded", "org"),
        ("insufficient_credits", "org"),
        ("rate_limited", "rpm"),
        ("rate_limited", "tpm"),
        ("lease_held", "streams"),
    ]
    assert refused.retry_at is None
    again = request(1, rpm=1, slots=1)
    weir_clock.set(db.call("try_admit", again).retry_at)
    assert db.call("admit", again).ok


def test_an_amount_of_zero_is_free_even_in_debt(db):
    db.call("deduct_credits", "debtor", 5, allow_overdraft=True)
    for owner in ("empty", "debtor"):
        ticket = db.call("admit", request(0, owner=owner)).ticket
        assert db.call("settle_admission", ticket)[:4] == (True, None, 0, 0)


@pytest.mark.parametrize("reserved", [0, 100])
@pytest.mark.parametrize(("budget", "paid"), [(300, 300), (5000, 1000)])
def test_an_overrun_takes_what_it_can(db, taken, reserved, budget, paid):
    db.call("set_budget", "org", ["key"], budget)
    ticket = db.call("admit", request(reserved, spender=["key"])).ticket
    settled = db.call("settle_admission", ticket, 1200, {"tpm": 1200})
    assert (settled.ok, settled.charged, settled.unpaid) == (False, paid, 1200 - paid)
    assert taken() == (1000 - paid, {"rpm": 1, "tpm": 1200}, {})
    repeat = db.call("settle_admission", ticket, 1200, {"tpm": 1200})
    assert repeat == settled._replace(replayed=True)
    assert db.value("select used from weir.credit_budgets") == paid
    assert db.call_rows("verify_credits") == []


def test_a_ticket_settles_once(db, taken):
    ticket = db.call("admit", request()).ticket
    db.call("admit", request())
    db.call("settle_admission", ticket, 10, {"tpm": 10})
    assert db.call("settle_admission", ticket, 10, {"tpm": 10, "rpm": 1}).replayed
    for call in [("settle_admission", ticket, 10, {"tpm": 0}), ("extend_admission", ticket)]:
        with raises("22023", "ticket_settled"):
            db.call(*call)
    assert taken() == (890, {"rpm": 2, "tpm": 110}, {"streams": 1})


def test_hits_go_back_only_to_the_slice_that_took_them(db, taken, weir_clock):
    first, late, over = (db.call("admit", request()).ticket for _ in range(3))
    weir_clock.advance("30 seconds")
    db.call("spend_rate_limit", "tpm", 1000, "1 minute", 500)
    db.call("settle_admission", first, 0, {"tpm": 0})
    assert taken()[1]["tpm"] == 700
    weir_clock.advance("30 seconds")
    assert taken()[1]["tpm"] == 500
    db.call("settle_admission", late, 0, {"tpm": 0})
    assert taken()[1]["tpm"] == 500
    db.call("settle_admission", over, 0, {"tpm": 130})
    assert taken()[1]["tpm"] == 530


def test_a_reset_leaves_nothing_to_give_back(db, taken):
    ticket = db.call("admit", request()).ticket
    db.call("reset_rate_limit", "tpm")
    db.call("spend_rate_limit", "tpm", 1000, "1 minute", 500)
    db.call("settle_admission", ticket, 0, {"tpm": 0})
    assert taken()[1]["tpm"] == 500


def test_a_cost_corrects_every_window_of_its_key(db):
    rates = [rate("t", 100, 50), rate("t", 900, 50, "1 month")]
    db.call("settle_admission", db.call("admit", {"rates": rates}).ticket, costs={"t": 7})
    assert db.column("select hits from weir.rate_limits") == [7, 7]


def test_a_ticket_lapses_keeps_its_hits_and_is_swept(db, taken, weir_clock):
    ticket, unsettled = (db.call("admit", request(50), "10 seconds").ticket for _ in range(2))
    weir_clock.advance("10 seconds")
    assert taken() == (1000, {"rpm": 2, "tpm": 100}, {})
    with raises("22023", "ticket_lapsed"):
        db.call("extend_admission", ticket)
    assert db.call("settle_admission", ticket, 30).balance == 970
    weir_clock.advance("1 day")
    db.run("call weir.sweep()")
    assert db.rows("select from weir_private.ticket") == []
    with raises("22023", "unknown_ticket"):
        db.call("settle_admission", unsettled)


def test_extending_keeps_the_hold_and_the_slots(db, taken, weir_clock):
    ticket = db.call("admit", request(), "10 seconds").ticket
    term = db.call("extend_admission", ticket, "3 days")
    assert db.call("extend_admission", ticket, "1 second") == term
    weir_clock.advance("2 days")
    db.run("call weir.sweep()")
    assert taken() == (900, {}, {"streams": 1})
    db.call("break_lease", "streams")
    assert db.call("extend_admission", ticket).lost_leases == ["streams"]


def test_an_idempotency_key_admits_once_for_each_owner(db, taken):
    first = db.call("admit", request(), idempotency_key="k", holder="me")
    assert db.call("admit", request(), idempotency_key="k", holder="me") == first
    assert db.call("admit", request(), idempotency_key="k") == first._replace(replayed=True)
    with raises("WR101", "idempotency_conflict"):
        db.call("admit", request(5), idempotency_key="k")
    assert taken() == ONE
    assert not db.call("admit", request(0, owner="other"), idempotency_key="k").replayed
    db.call("settle_admission", first.ticket)
    assert db.call("admit", request(), idempotency_key="k").status == "settled"


def test_money_is_in_whole_units(db):
    db.call("configure_money", "usd", "USD", 6)
    db.call("add_money", "org", 1, "USD", bucket="usd")
    asked = {"credits": {"owner": "org", "bucket": "usd", "currency": "USD", "amount": "0.75"}}
    ticket = db.call("admit", asked).ticket
    assert db.call("try_admit", asked).denials[0]["available"] == 0.25
    with raises("22023", "too_many_decimals"):
        db.call("admit", {"credits": asked["credits"] | {"amount": "1e-7"}})
    assert db.call("settle_admission", ticket, Decimal("0.0000141")).balance == Decimal("0.999985")


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (None, "missing_argument"),
        ({"rate": []}, "unknown_key"),
        (request(allow_overdraft=True), "unknown_key"),
        (request() | {"credits": {"owner": "org", "amount": -1}}, "invalid_amount"),
        (request() | {"credits": {"owner": "org", "amount": 1.5}}, "invalid_value"),
        (request() | {"credits": {"amount": 1}}, "missing_argument"),
        (request() | {"credits": 5}, "invalid_batch"),
        (request(owner=""), "key_empty"),
        (request(spender=list("123456789")), "invalid_spender"),
        (request(currency="USD"), "not_a_money_bucket"),
        (request(slots=0), "invalid_slots"),
        (request() | {"rates": {}}, "invalid_batch"),
        (request() | {"rates": [rate("r", 1, per="0 seconds")]}, "invalid_duration"),
        (request() | {"leases": [{"slots": 1}]}, "missing_argument"),
    ],
)
def test_a_bad_request_is_a_coded_error(db, taken, bad, code):
    for function in ("admit", "try_admit", "check_admission"):
        with raises("22023", code):
            db.call(function, bad)
    assert taken() == NOTHING


def test_a_bad_settlement_leaves_the_ticket_open(db, taken):
    ticket = db.call("admit", request()).ticket
    other = db.call("admit", {}).ticket
    for arguments, code in [
        ((None,), "missing_argument"),
        (("",), "unknown_ticket"),
        (("z" * 64,), "unknown_ticket"),
        ((ticket[:32] + other[32:],), "unknown_ticket"),
        ((ticket, -1), "invalid_credits"),
        ((ticket, Decimal("-0.5")), "invalid_value"),
        ((ticket, Decimal("1e19")), "invalid_value"),
        ((ticket, Decimal("NaN")), "invalid_value"),
        ((ticket, 1, {"other": 1}), "unknown_key"),
        ((ticket, 1, {"tpm": -1}), "invalid_cost"),
        ((ticket, 1, {"tpm": 2**63 - 1}), "invalid_cost"),
        ((ticket, 1, None, "x" * 1001), "text_too_long"),
        ((other, 1), "ticket_has_no_credits"),
        ((other, 0, {"tpm": 0}), "unknown_key"),
    ]:
        with raises("22023", code):
            db.call("settle_admission", *arguments)
    assert taken() == ONE
    assert db.call("settle_admission", ticket).ok
