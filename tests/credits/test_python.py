import pickle
from datetime import datetime
from uuid import UUID

import pytest

from pgweir import Change, InsufficientCredits, InvalidArgument


def test_a_refusal_carries_the_figures_and_leaves_the_transaction_usable(weir, db):
    with db.transaction():
        credits = weir.using(db).credits("u", "promo")
        credits.add(70)
        with pytest.raises(InsufficientCredits, match="take 1000, but 70 is") as caught:
            credits.deduct(1000)
        credits.deduct(20)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.owner, error.bucket, error.requested, error.available) == (
        "u",
        "promo",
        -1000,
        70,
    )
    assert weir.credits("u").total(["promo"]) == 50


@pytest.mark.parametrize("amount", [0.93, 1.0, float("nan"), True, None, "5", -5, 2**63])
def test_bad_amounts_are_refused(weir, amount):
    with pytest.raises(InvalidArgument):
        weir.credits("u").deduct(amount)


def test_other_bad_arguments_are_refused(weir):
    for bad in (
        lambda: weir.credits("u").balance(datetime.fromisoformat("2026-01-01")),
        lambda: weir.credits("u\0").add(1),
        lambda: weir.credits(None).add(1),
        lambda: weir.credits("u").add(1, metadata={"x": float("nan")}),
        lambda: weir.credits("u").add(1, idempotence_key="k"),
        lambda: weir.credits("u").hold(1, "soon"),
    ):
        with pytest.raises(InvalidArgument):
            bad()


@pytest.mark.parametrize(
    ("call", "scope", "environment", "setting", "allowed"),
    [
        (None, None, None, None, False),
        (None, None, None, True, True),
        (None, None, "0", True, True),
        (None, None, "YeS", False, True),
        (None, None, "maybe", None, False),
        (None, False, "1", True, False),
        (None, True, None, False, True),
        (False, True, "on", True, False),
        (True, False, None, False, True),
    ],
)
def test_the_first_to_speak_decides_overdraft(
    weir, monkeypatch, call, scope, environment, setting, allowed
):
    if environment:
        monkeypatch.setenv("CREDITS_ALLOW_OVERDRAFT", environment)
    weir.configure_credits(allow_overdraft=setting)
    credits = weir.credits("u")
    credits.allow_overdraft()  # a new scope; this one is unchanged
    if scope is not None:
        credits = credits.allow_overdraft(scope)
    try:
        credits.deduct(1, allow_overdraft=call)
    except InsufficientCredits:
        assert not allowed
    assert credits.balance() == -allowed


def test_batches(weir):
    changes = [Change("a", 10, metadata={"n": 1.5}), Change("b", -1)]
    with pytest.raises(InsufficientCredits, match=r'change 2: .*"b"'):
        weir.modify_credits_batch(changes, atomic=True)
    assert [result.ok for result in weir.modify_credits_batch(changes)] == [True, False]
    assert weir.credits("a").statement()[0].metadata == {"n": 1.5}


def test_a_result_is_as_true_as_its_ok(weir):
    credits = weir.credits("u")
    assert credits.add(10)
    assert credits.check(10)
    assert not credits.check(11)
    results = weir.modify_credits_batch([Change("u", -10), Change("u", -1)])
    assert [bool(result) for result in results] == [True, False]


@pytest.mark.parametrize("key", [7, UUID(int=7)])
def test_every_key_takes_what_an_owner_takes(weir, key):
    weir.credits("u").add(10, idempotency_key=key)
    assert weir.credits("u").add(10, idempotency_key=str(key)).replayed
    weir.credits("u").transfer(key, 4)
    weir.modify_credits_batch([Change(key, 1, idempotency_key=key)])
    assert weir.credits(str(key)).modify(1, idempotency_key=str(key)).replayed
    assert weir.credits(key).balance() == 5


@pytest.mark.parametrize("key", [1.5, True, b"k", ["k"]])
def test_a_key_of_the_wrong_type_is_named(weir, key):
    for name, call in [
        ("idempotency_key", lambda: weir.credits("u").hold(1, idempotency_key=key)),
        ("to_owner", lambda: weir.credits("u").transfer(key, 1)),
        ("owner", lambda: weir.modify_credits_batch([Change(key, 1)])),
        ("idempotency_key", lambda: weir.modify_credits_batch([Change(1, 1, idempotency_key=key)])),
    ]:
        with pytest.raises(InvalidArgument, match=f"^{name} must be"):
            call()
