"""weir.run_calls, held against the same calls made one by one."""

import random
from datetime import timedelta

import pytest
from psycopg.types.json import Jsonb

from tests.support import every_isolation, race, raises

TABLES = "owners entries subtotals requests grants draws holds pins"
WINDOWS = "select key, per, hits, ends from weir_private.rate_buckets order by key, per"


def run(db, calls):
    return db.column("select * from weir.run_calls(%s)", Jsonb(calls))


def alone(db, call):
    arguments = {name: value for name, value in call.items() if name != "call"}
    slots = ", ".join(f"{name} => %s" for name in arguments)
    return db.value(f"select to_json(r) from weir.{call['call']}({slots}) r", *arguments.values())


def deduct(amount=1, owner="u", **more):
    return {"call": "try_deduct_credits", "owner": owner, "amount": amount, **more}


def admit(owner, *keys, **more):
    request = {
        "credits": {"owner": owner, "amount": 2},
        "rates": [{"key": key, "max_hits": 1000, "per": "1 hour"} for key in keys],
        "leases": [{"key": key, "slots": 1000} for key in keys],
    }
    return {"call": "try_admit", "request": request, **more}


def stored(db):
    tables = [f"weir_private.credit_{name}" for name in TABLES.split()]
    rows = [db.column(f"select t::text from {table} t order by 1") for table in tables]
    budgets = db.column("select b::text from weir.credit_budgets b order by 1")
    return [*rows, budgets, db.rows(WINDOWS), db.value("select count(*) from weir.jobs")]


def assert_as_alone(db, calls):
    """Returns the batch's answers. Tickets are random, so they are not compared."""
    with db.transaction(force_rollback=True):
        expected = [alone(db, call) | {"ticket": None} for call in calls]
        expected_rows = stored(db)
    answers = run(db, calls)
    assert [answer | {"ticket": None} for answer in answers] == expected
    assert stored(db) == expected_rows
    return answers


def random_deductions(rng, owner, round_):
    terms = rng.choice([{}, {}, {}, {"bucket": "other"}, {"allow_overdraft": True}])
    for _ in range(rng.choice([1, 3, 5, 12])):
        amount = rng.randint(1, 4)
        key = f"{round_} {amount} {terms} {rng.randrange(40)}"
        notes = [{}, {"spender": ["team"]}, {"idempotency_key": key, "metadata": {"n": amount}}]
        yield deduct(amount, owner, description="work", **terms, **rng.choice(notes))


def random_calls(rng, round_, soon):
    for _ in range(6):
        owner = rng.choice(["plain", "allowance", "allowance", "budget", "watch"])
        change = {"owner": owner, "amount": rng.randint(1, 60)}
        yield rng.choice(
            [
                {"call": "add_credits", **change},
                {"call": "add_credits", "expires_at": soon.isoformat(), **change},
                {"call": "try_modify_credits", "owner": owner, "amount": rng.choice([-9, 30])},
                {"call": "try_set_credits", "owner": owner, "balance": 70},
                {"call": "try_hold_credits", "ttl": "1 hour", **change},
                admit(owner, "a", "b"),
                admit(owner, "b", idempotency_key=f"key {rng.randrange(3)}", holder="me"),
            ]
        )
        yield from random_deductions(rng, owner, round_)


@pytest.mark.parametrize("seed", range(4))
def test_answers_and_rows_are_those_of_single_calls(db, weir_clock, seed):
    rng = random.Random(seed)
    db.call("set_allowance", "allowance", 150, "1 day")
    db.call("set_budget", "budget", ["team"], 15, "1 day")
    db.call("add_credits", "watch", 40), db.call("watch_credits", "watch", 30, "warn")
    for round_ in range(8):
        soon = weir_clock.advance("7 hours") + timedelta(hours=rng.randint(1, 20))
        assert_as_alone(db, list(random_calls(rng, round_, soon)))
    assert db.call_rows("verify_credits") == []


def test_a_run_replays_keys_from_before_it_and_from_within_it(db, weir_clock):
    db.call("add_credits", "u", 100)
    for keys, replayed in [("abc", "---"), ("dae", "-r-"), ("fgf", "--r")]:
        answers = assert_as_alone(db, [deduct(idempotency_key=key) for key in keys])
        assert "".join("r" if answer["replayed"] else "-" for answer in answers) == replayed


def test_holds_and_tickets_are_settled_as_alone(db, weir_clock):
    db.call("set_allowance", "u", 100)
    hold = {"call": "try_hold_credits", "owner": "u", "amount": 10}
    *holds, admitted = run(db, [hold, hold, hold, admit("u", "a")])
    first, second, third = ({"owner": "u", "hold_id": held["hold_id"]} for held in holds)
    settle = {"call": "settle_admission", "ticket": admitted["ticket"], "costs": {"a": 4}}
    calls = [
        {"call": "try_capture_hold", "amount": 4, "metadata": {"n": 1}, **first},
        {"call": "release_hold", **second},
        {"call": "claim_hold", "holder": "me", "ttl": "1 hour", **third},
        {"call": "finish_hold", "holder": "me", "used": 12, **third},
        settle | {"credits": 3},
        settle | {"credits": 3},
    ]
    assert_as_alone(db, calls)
    assert db.call("credit_balance", "u") == 81


@pytest.mark.parametrize(
    "call",
    [
        {"call": "add_credits", "owner": "u", "amount": 1},
        {"call": "try_modify_credits", "owner": "u", "amount": 1},
        {"call": "try_set_credits", "owner": "u", "balance": 99},
        deduct(99, allow_overdraft=True),
        deduct(99, allow_overdraft="yes"),
        {"call": "try_hold_credits", "owner": "u", "amount": 99, "allow_overdraft": True},
        {"call": "try_capture_hold", "owner": "u", "hold_id": 2, "allow_overdraft": True},
    ],
)
def test_each_call_needs_its_own_level(db, login, call):
    db.call("add_credits", "u", 10), db.call("hold_credits", "u", 1)
    calls = [deduct(), deduct(), deduct(), call]
    with raises("42501", "access_denied"):
        run(login("use"), calls)
    assert db.call("credit_balance", "u") == 10
    assert all(answer["ok"] for answer in run(login("manage"), calls))


def test_a_bad_call_is_named_and_undoes_the_batch(db):
    db.call("add_credits", "u", 10, idempotency_key="used")
    for call, code in [
        (7, "invalid_batch"),
        ({"owner": "u"}, "unknown_call"),
        ({"call": "grant_access"}, "unknown_call"),
        (deduct(amuont=1), "unknown_key"),
        (deduct(-5), "invalid_amount"),
        (deduct(None), "missing_argument"),
        (deduct(1.5), "invalid_value"),
        (deduct(owner=""), "key_empty"),
        (deduct(description="x" * 1001), "text_too_long"),
        (deduct(spender="team"), "invalid_spender"),
        ({"call": "try_admit", "request": {}, "ttl": "1,5 hours"}, "invalid_duration"),
    ]:
        with raises("22023", code) as error:
            run(db, [deduct(), deduct(), deduct(), call])
        assert error.detail["position"] == 4
    with raises("WR101") as error:
        run(db, [deduct(), deduct(), deduct(idempotency_key="used")])
    assert error.message.startswith("call 3: ")
    with raises("22023", "invalid_batch"):
        run(db, {})
    assert run(db, []) == []
    assert db.call("credit_balance", "u") == 10


@every_isolation
def test_racing_batches_never_overspend(db, weir_dsn, isolation):
    db.call("set_allowance", "u", 50)
    batches = race(weir_dsn, 8, lambda racer, _: run(racer, [deduct()] * 12), isolation)
    assert sum(answer["ok"] for answers in batches for answer in answers) == 50
    assert db.call("credit_balance", "u") == 0
    assert db.call_rows("verify_credits") == []


@every_isolation
@pytest.mark.parametrize("kind", ["holds", "admissions"])
def test_racing_batches_reserve_and_pay_once(db, weir_dsn, isolation, kind):
    db.call("set_allowance", "u", 50)
    call = deduct(2) | {"call": "try_hold_credits"} if kind == "holds" else admit("u", "k")
    batches = race(weir_dsn, 8, lambda racer, _: run(racer, [call] * 6), isolation)
    endings = [
        {"call": "try_capture_hold", "owner": "u", "hold_id": answer["hold_id"], "amount": 1}
        if kind == "holds"
        else {"call": "settle_admission", "ticket": answer["ticket"], "credits": 1}
        for answers in batches
        for answer in answers
        if answer["ok"]
    ]
    assert len(endings) == 25
    batches = race(weir_dsn, 4, lambda racer, _: run(racer, endings), isolation)
    assert sum(not answer["replayed"] for answers in batches for answer in answers) == 25
    assert db.call("credit_balance", "u") == db.call("credit_available", "u") == 25
    assert db.call_rows("verify_credits") == []


@pytest.mark.parametrize(
    "call",
    [
        lambda name, _: deduct(owner=name),
        lambda name, index: admit(f"own {index}", name),
        lambda name, _: admit(name, idempotency_key="key"),
    ],
    ids=["owners", "windows", "tickets"],
)
def test_batches_in_opposite_orders_do_not_deadlock(weir_dsn, call):
    attempts = []

    def work(racer, index):
        assert index not in attempts, "the batch met a deadlock"
        attempts.append(index)
        calls = [call(f"name {number}", index) for number in range(40)]
        run(racer, calls[::-1] if index % 2 else calls)

    race(weir_dsn, 4, work)
