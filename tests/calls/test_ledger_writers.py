"""The ledger has two writers, post_entry and post_run. They must write the same rows."""

import random
from datetime import timedelta

import pytest

from tests.calls.test_run_calls import assert_as_alone, deduct

pytestmark = pytest.mark.one_server  # the count of calls is this server's


def posted_runs(db):
    return db.value("select pg_stat_get_xact_function_calls('weir_private.post_run'::regproc)") or 0


def fund(db, rng, now, bucket):
    """Gives the bucket a random past, after which its first grant can pay for any one run."""
    db.call("add_credits", "u", 5000, bucket=bucket)
    for _ in range(rng.randrange(3)):
        expires_at = now + timedelta(days=rng.randint(1, 9))
        db.call("add_credits", "u", 5000, bucket=bucket, expires_at=expires_at)
    if rng.random() < 0.3:
        db.call("set_allowance", "u", 5000, bucket=bucket)
    if rng.random() < 0.3:
        db.call("hold_credits", "u", rng.randint(1, 50), bucket=bucket)
    for _ in range(rng.randrange(40)):  # moves the place of the next subtotal
        db.call("deduct_credits", "u", 1, bucket=bucket)


def random_run(rng, bucket):
    terms = rng.choice([{}, {"allow_overdraft": True}])
    for place in range(rng.choice([3, 4, 17, 70, 150])):
        notes = {
            "description": f"work {place}",
            "metadata": {"n": [place, None]},
            "idempotency_key": f"{bucket} {place}",
            "spender": ["team", str(place % 3)],
        }
        chosen = {name: value for name, value in notes.items() if rng.random() < 0.5}
        yield deduct(rng.randint(1, 20), bucket=bucket, **terms, **chosen)


@pytest.mark.parametrize("seed", range(8))
def test_a_run_writes_the_rows_of_its_single_deductions(db, weir_clock, seed):
    rng = random.Random(seed)
    db.run("set track_functions = 'pl'")
    for bucket in ("a", "b", "c"):
        fund(db, rng, weir_clock.advance("1 minute"), bucket)
        with db.transaction():
            before = posted_runs(db)
            assert_as_alone(db, list(random_run(rng, bucket)))
            assert posted_runs(db) == before + 1
    assert db.call_rows("verify_credits") == []
