import pytest

from tests.support import MICROSECOND, every_isolation, race


@pytest.mark.parametrize(("offset", "failures"), [(-1, 2), (0, 0), (1, 0)])
def test_the_count_decays_a_period_after_the_last_failure(weir, weir_clock, offset, failures):
    breaker = weir.breaker("k", 2, "1 minute")
    breaker.record_failure()
    assert breaker.check().ok
    weir_clock.advance("59 seconds")
    breaker.record_failure()
    assert breaker.check().retry_at == weir_clock.advance("1 minute")
    weir_clock.advance(offset * MICROSECOND)
    assert (breaker.check().ok, breaker.check().failures) == (not failures, failures)
    assert breaker.record_failure() == failures + 1


@every_isolation
def test_no_failure_is_lost_in_a_race(weir_dsn, isolation):
    counts = race(weir_dsn, 20, lambda db, _: db.call("record_failure", "k", "1 hour"), isolation)
    assert sorted(counts) == list(range(1, 21))


def test_the_operators_commands(db, cli):
    db.call("record_failure", "k", "1 hour")
    db.call("spend_rate_limit", "k", 1, "1 hour")
    db.call("acquire_lease", "k", "1 hour")
    for command, view in [
        ("reset-breaker", "breakers"),
        ("reset-rate", "rate_limits"),
        ("break-lease", "leases"),
    ]:
        assert db.column(f"select key from weir.{view}") == ["k"]
        assert cli("limits", command, "k").returncode == 0
        assert db.column(f"select key from weir.{view}") == []
