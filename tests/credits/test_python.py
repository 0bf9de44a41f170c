import asyncio
import pickle
from datetime import datetime, timedelta

import pytest

from pgweir import AsyncWeir, Change, InsufficientCredits, InvalidArgument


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


def test_a_hold_bills_what_was_used_when_its_block_fails(weir):
    credits = weir.credits("u")
    credits.add(1000)
    with pytest.raises(InvalidArgument), credits.hold(500, timedelta(minutes=1)) as hold:
        hold.used += 120
        assert credits.available() == 500
        hold.used += 0.5
    assert credits.available() == hold.captured.balance == 880


def test_a_refused_overrun_captures_what_was_held_and_raises(weir):
    credits = weir.credits("u")
    credits.add(25)
    with pytest.raises(InsufficientCredits), credits.hold(20) as hold:
        hold.used = 35
    assert credits.balance() == 5


def test_a_task_that_is_cancelled_again_and_again_still_pays(weir_dsn):
    async def main():
        async with AsyncWeir(weir_dsn) as weir:
            credits, streaming = weir.credits("u"), asyncio.Event()

            async def stream():
                async with credits.hold(500) as hold:
                    hold.used = 120
                    streaming.set()
                    await asyncio.Future()

            await credits.add(1000)
            task = asyncio.create_task(stream())
            await streaming.wait()
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled()
            await credits.release((await credits.hold(1)).hold_id)
            return await credits.available()

    assert asyncio.run(main()) == 880


def test_batches(weir):
    changes = [Change("a", 10, metadata={"n": 1.5}), Change("b", -1)]
    with pytest.raises(InsufficientCredits, match=r"change 2: .*'b'"):
        weir.modify_credits_batch(changes, atomic=True)
    assert [result.ok for result in weir.modify_credits_batch(changes)] == [True, False]
    assert weir.credits("a").statement()[0].metadata == {"n": 1.5}
