"""Middleware across real worker processes."""

from datetime import timedelta

import pytest

from tests.jobs.support import enqueue, finished, is_sleeping, settled, statuses
from tests.support import wait_until

PEAK_OVERLAP = """
select max((select count(*) from runs b where b.started <= a.started and a.started < b.ended))
from runs a"""


def test_ten_a_second_on_one_key_for_two_kinds_of_job(db, worker, weir_clock):
    for name in ("fetch", "push"):
        enqueue(db, name, [{"n": n} for n in range(25)])
    for _ in range(3):
        worker()
    for second in range(1, 6):
        wait_until(lambda second=second: statuses(db).get("completed", 0) >= 10 * second)
        wait_until(lambda: settled(db))
        assert db.value("select count(*) from runs") == 10 * second
        weir_clock.advance("1 second")
    assert statuses(db) == {"completed": 50}


def test_waiting_for_a_limit_spends_no_attempt(db, worker, weir_clock):
    enqueue(db, "fragile", [{"n": n} for n in range(8)])
    worker("--poll", 0.02)
    while not finished(db):
        # Time stands still while a job runs, or a slow one would lose its claim.
        wait_until(lambda: settled(db))
        weir_clock.advance("0.2 seconds")
    assert db.rows("select distinct status, attempts from weir.jobs") == [("completed", 1)]


def test_a_throttled_backlog_does_not_delay_another_key(db, worker):
    for _ in range(2):
        enqueue(db, "per_tenant", [{"tenant": 1}] * 10_000)
    enqueue(db, "per_tenant", [{"tenant": 2}])
    worker()
    wait_until(lambda: db.column("select n from runs order by n") == [1, 2])
    wait_until(lambda: settled(db))
    assert db.value("select sum(claim) from weir.jobs") < 4000
    assert statuses(db) == {"completed": 2, "pending": 19_999}


@pytest.mark.parametrize("slots", [1, 3])
def test_the_peak_overlap_is_the_number_of_slots(db, worker, slots):
    enqueue(db, "pooled", [{"n": n, "slots": slots} for n in range(60)])
    for _ in range(2):
        worker("--processes", 3)
    wait_until(lambda: finished(db))
    assert statuses(db) == {"completed": 60}
    assert db.value(PEAK_OVERLAP) == slots


def test_a_job_whose_key_is_held_ends_as_skipped(db, worker):
    db.call("acquire_lease", "import_7", "1 hour")
    enqueue(db, "exclusive", [{"n": 7}])
    assert worker("--until-empty").wait() == 0
    assert db.row("select status, reason from weir.jobs") == (
        "skipped",
        "another job holds the key 'import_7'",
    )


def test_a_service_that_is_down_is_called_three_times(db, worker, weir_clock):
    enqueue(db, "flaky", [{"n": n} for n in range(100)])
    worker("--poll", 0.05)
    wait_until(lambda: db.value("select throttled = 97 and running = 0 from weir.queues"))
    errors = db.column("select last_error from weir.jobs where attempts > 0")
    assert [error.splitlines()[-1] for error in errors] == [
        "ConnectionError: the service is down"
    ] * 3

    db.run("create table go ()")
    weir_clock.advance(timedelta(hours=2))  # past the backoff and its jitter
    wait_until(lambda: finished(db))
    assert (statuses(db), db.value("select count(*) from runs")) == ({"completed": 100}, 103)


def test_a_timeout_interrupts_whatever_heeds_a_signal(db, worker):
    enqueue(db, "hang", [{"how": how} for how in ("sleep", "loop", "socket", "query")])
    assert worker("--until-empty", "--processes", 4, app="patient_app").wait() == 0
    errors = db.column("select last_error from weir.jobs where status = 'buried'")
    assert [error.endswith("timed out after 1 seconds") for error in errors] == [True] * 4
    wait_until(lambda: not is_sleeping(db))


def test_a_timeout_kills_what_it_cannot_interrupt(db, worker):
    enqueue(db, "hang", [{"how": "c"}])
    assert worker("--until-empty").wait() == 0
    error = db.value("select last_error from weir.jobs where status = 'buried'")
    assert error.endswith("timed out after 1 seconds, and was killed")


def test_the_workers_own_timeout_wins_if_it_is_earlier(db, worker):
    enqueue(db, "hang", [{"how": "sleep"}])
    worker("--until-empty", "--timeout", 0.2).wait()
    assert "after 0.2 seconds" in db.value("select last_error from weir.jobs")
