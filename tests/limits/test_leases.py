import pytest

from pgweir import LeaseHeld
from tests.support import MICROSECOND, collide, every_isolation, race, raises


def acquire(db, slots=1):
    return db.call("try_acquire_lease", "k", "1 minute", slots)


@every_isolation
def test_at_most_slots_holders(weir_dsn, isolation):
    results = race(weir_dsn, 20, lambda db, _: acquire(db, 3), isolation)
    assert len({result.token for result in results if result.ok}) == sum(r.ok for r in results) == 3


@every_isolation
def test_the_first_two_callers(weir_dsn, isolation):
    first, second = collide(weir_dsn, acquire, acquire, isolation)
    assert (first.ok, second.ok, second.retry_at) == (True, False, first.expires_at)


@pytest.mark.parametrize(("offset", "lapsed"), [(-1, False), (0, True), (1, True)])
def test_a_lapsed_lease_is_free_at_once_and_its_token_is_dead(db, weir_clock, offset, lapsed):
    held = acquire(db)
    weir_clock.set(held.expires_at + offset * MICROSECOND)
    assert acquire(db).ok == lapsed
    assert db.call("renew_lease", "k", held.token, "1 minute") != lapsed
    assert db.call("release_lease", "k", held.token) != lapsed


@every_isolation
def test_a_renewal_in_flight_beats_a_taker(db, weir_dsn, weir_clock, isolation):
    def renew_at_the_last_moment(holder):
        renewed = holder.call("renew_lease", "k", held.token, "1 minute")
        weir_clock.set(held.expires_at)
        return renewed

    held = acquire(db)
    weir_clock.set(held.expires_at - MICROSECOND)
    renewed, taken = collide(weir_dsn, renew_at_the_last_moment, acquire, isolation)
    assert (renewed, taken.ok) == (True, False)


def test_a_refused_attempt_in_an_open_transaction_does_not_hold_up_renewal(db, connect):
    held = acquire(db)
    with db.transaction():
        assert not acquire(db).ok
        assert connect(options="-c lock_timeout=100").call("renew_lease", "k", held.token, "1h")
    with raises("WR005", "lease_held"):
        db.call("acquire_lease", "k", "1 minute")


def test_tokens_rise_after_the_sweep_and_storage_follows_live_keys(db, weir_clock):
    def rows():
        tables = "lease_keys", "lease_holders", "rate_buckets", "breakers"
        db.run("call weir.sweep()")
        return [db.value(f"select count(*) from weir_private.{table}") for table in tables]

    for _ in range(2):
        token = acquire(db, 2).token
        db.call("spend_rate_limit", "k", 9, "1 minute")
        db.call("record_failure", "k", "1 minute")
        weir_clock.advance("30 seconds")
    assert rows() == [1, 1, 1, 1]
    weir_clock.advance("30 seconds")
    assert rows() == [0, 0, 0, 0]
    assert acquire(db).token > token


def test_python_commits_lease_calls_by_themselves(weir, db):
    with db.transaction(force_rollback=True):
        token = weir.using(db).lease("k", "1 minute").acquire().token
    with pytest.raises(LeaseHeld) as held:
        weir.lease("k", "1 minute").acquire()
    assert held.value.retry_at
    assert weir.break_lease("k") == 1
    assert not weir.lease("k", "1 minute").renew(token)
