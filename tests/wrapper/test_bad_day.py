"""A seeded storm of locked keys, a full pool, silent connections and cancelled callers."""

import asyncio
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest

import pgweir
from tests.wrapper.conftest import outcomes

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
TIMEOUT, SLACK, OWNERS, ROUNDS = 2, 3, range(8), 25


def random_call(dice, mark):
    """A function of a client, which leaves `mark` on an entry if it has its effect."""
    owner, other = dice.sample(OWNERS, 2)
    notes = {"description": mark, "idempotency_key": dice.choice([None, mark])}
    return dice.choice(
        [
            lambda weir: weir.credits(owner).deduct(1, **notes),
            lambda weir: weir.credits(owner).add(1, **notes),
            lambda weir: weir.credits(owner).transfer(other, 1, **notes),
            lambda weir: weir.credits(owner).revoke(1, 1, **notes),
        ]
    )


def random_hit(dice):
    owner, key = dice.choice(OWNERS), f"rate {dice.randrange(3)}"
    return dice.choice(
        [
            lambda weir: weir.rate_limit(key, 10**6, "1 hour").spend(),
            lambda weir: weir.try_admit(
                weir.credits(owner), 1, rates=[weir.rate_limit(key, 10**6, "1 hour")]
            ),
        ]
    )


async def lock_something(dice, other):
    key = dice.choice(
        [
            f"weir.add_credits('{dice.choice(OWNERS)}', 1)",
            f"weir.spend_rate_limit('rate {dice.randrange(3)}', 1000000, '1 hour')",
        ]
    )
    await asyncio.to_thread(other.run, f"select {key}, pg_sleep({dice.uniform(0.1, 1.5)})")


@pytest.mark.parametrize("seed", [1, 2])
async def test_answers_are_timely_and_true_and_free_blocks_stay_alive(
    client, db, connect, relay, seed
):
    async def timed(work):
        start = time.monotonic()
        try:
            return await callers.call(work)
        finally:
            seconds.append(time.monotonic() - start)

    dice, calls, others, seconds = random.Random(seed), {}, [], []
    db.run("select weir.add_credits(n::text, 10000) from generate_series(0, 8) n")
    options = {"lock_timeout": timedelta(seconds=1), "timeout": timedelta(seconds=TIMEOUT)}
    async with client(relay.dsn, pool_size=4, **options) as callers, AsyncExitStack() as stack:
        takes = [
            lambda weir: weir.lease("kept", "3 s"),
            lambda weir: weir.credits(8).hold(5, "3 s"),
        ]
        blocks = [await stack.enter_async_context(callers.block(take)) for take in takes]
        for round in range(ROUNDS):
            for n in range(8):
                mark = f"call {round}.{n}"
                calls[mark] = asyncio.create_task(timed(random_call(dice, mark)))
                others.append(asyncio.create_task(timed(random_hit(dice))))
            if round % 3 == 0:
                others.append(asyncio.create_task(lock_something(dice, connect())))
            if round % 8 == 2:
                slow = callers.run(lambda tx: tx.connection.execute("select pg_sleep(0.5)"))
                others += [callers.spawn(slow) for _ in range(4)]
            if round % 8 == 5:
                doomed = f"call {round + 1}.".encode()
                relay.on_request = lambda c, data, word=doomed: word in data and relay.silence(c)
            if callers.is_async:
                dice.choice(list(calls.values())[-16:]).cancel()
            await asyncio.sleep(0.15)
            assert [block.lost for block in blocks] == [False, False]
        answers = dict(zip(calls, await outcomes(calls.values()), strict=True))
        errors = [e for e in await outcomes(others) if isinstance(e, Exception)]
        assert db.value("select count(*) from weir.leases") == 1
        assert db.call("credit_available", "8") == 9995
        relay.on_request = lambda *_: None

    assert max(seconds) < TIMEOUT + SLACK
    assert all(isinstance(error, pgweir.WeirError) for error in errors)
    effects = Counter(db.column("select description from weir.credit_entries where amount < 0"))
    effects += Counter(db.column("select description from weir.credit_entries where kind = 'add'"))
    for mark, answer in answers.items():
        if isinstance(answer, pgweir.Unavailable | pgweir.LockTimeout):
            assert effects[mark] == 0, (mark, answer)
        elif isinstance(answer, pgweir.OutcomeUnknown | asyncio.CancelledError):
            assert effects[mark] <= 1, (mark, answer)
        else:
            assert (answer.ok, effects[mark]) == (True, 1), (mark, answer)
    kinds = {type(answer) for answer in answers.values()}
    assert {pgweir.CreditResult, pgweir.OutcomeUnknown} <= kinds
    assert db.call_rows("verify_credits") == []
