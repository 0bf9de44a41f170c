from datetime import UTC, datetime, timedelta

import pytest
from psycopg.types.json import Jsonb

from pgweir import InvalidArgument
from pgweir.testing import run_due_jobs
from tests.support import collide, raises

HOURLY, DAILY = "0 * * * *", "0 0 * * *"


def at(hour, minute=0):
    return datetime(2030, 1, 1, hour, minute, tzinfo=UTC)


def declare(db, cron, starting=False):
    schedules = Jsonb([{"name": "s", "cron": cron, "job": {"job": "report"}}])
    return db.column("select name from weir.declare_periodic_jobs(%s, %s)", schedules, starting)


def tick(db, cron, following):
    return db.value("select weir.tick_periodic_job('s', %s, 'UTC', %s)", cron, following)


@pytest.fixture
def hourly(db, weir_clock):
    weir_clock.set(at(0, 30))
    declare(db, HOURLY, starting=True)
    assert tick(db, HOURLY, at(1)) is None


def test_one_run_makes_up_for_missed_ticks(jobs, db, weir_clock):
    jobs.job(name="report")(lambda kind: kind).periodic(HOURLY, {"kind": "short"})
    runs = []
    for now in (at(0, 30), at(0, 59), at(1), at(1), at(9, 30), at(9, 31), at(1), at(10)):
        weir_clock.set(now)
        runs.append(len(run_due_jobs(jobs)))
    assert runs == [0, 0, 1, 0, 1, 0, 0, 1]
    shown = db.row("select job, args, next_tick_at, last_job_id from weir.periodic_jobs")
    assert shown == ("report", {"kind": "short"}, at(11), 3)


@pytest.mark.parametrize(
    ("day", "cron", "expected"),
    [
        ((3, 29), "30 2 * * *", ["01:00"]),
        ((10, 25), "30 2 * * *", ["00:30"]),
        ((10, 25), "30 * * * *", ["00:30", "01:30", "02:30"]),
    ],
)
@pytest.mark.quick
def test_daylight_time_neither_drops_nor_doubles_a_tick(jobs, weir_clock, day, cron, expected):
    jobs.job(name="report", cron=cron, time_zone="Europe/Berlin")(lambda: None)
    ticks = []
    for minutes in range(0, 180, 15):
        now = weir_clock.set(datetime(2026, *day, tzinfo=UTC) + timedelta(minutes=minutes))
        ticks += [f"{now:%H:%M}" for _ in run_due_jobs(jobs)]
    assert ticks == expected


@pytest.mark.quick
def test_a_sixth_field_gives_the_seconds(jobs, weir_clock):
    jobs.job(name="report", cron="20 * * * * *")(lambda: None)
    runs = []
    for seconds in (0, 19, 20, 79, 80):
        weir_clock.set(at(0) + timedelta(seconds=seconds))
        runs.append(len(run_due_jobs(jobs)))
    assert runs == [0, 0, 1, 0, 1]


def test_a_make_up_run_in_the_repeated_hour_is_not_followed_by_another(jobs, weir_clock):
    jobs.job(name="report", cron="30 2 * * *", time_zone="Europe/Berlin")(lambda: None)
    runs = []
    for hour, minute in ((0, 0), (1, 10), (1, 30), (5, 0)):
        weir_clock.set(datetime(2026, 10, 25, hour, minute, tzinfo=UTC))
        runs.append(len(run_due_jobs(jobs)))
    assert runs == [0, 1, 0, 0]


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
def test_two_workers_make_one_job(db, hourly, weir_clock, weir_dsn, isolation):
    def offer(worker):
        return tick(worker, HOURLY, at(2))

    weir_clock.set(at(1))
    collide(weir_dsn, offer, offer, isolation)
    assert db.value("select count(*) from weir.jobs") == 1


@pytest.mark.parametrize("on_duplicate", ["bogus", "replace", "debounce"])
def test_a_job_that_no_tick_could_enqueue_is_refused_when_declared(db, on_duplicate):
    job = {"job": "report", "on_duplicate": on_duplicate}
    with raises("22023", "invalid_on_duplicate"):
        db.call_rows("declare_periodic_jobs", Jsonb([{"name": "s", "cron": HOURLY, "job": job}]))


def test_a_worker_that_was_suspended_does_not_make_up_twice(db, hourly, weir_clock):
    weir_clock.set(at(5, 30))
    assert [tick(db, HOURLY, at(hour)) for hour in (2, 6, 6)] == [None, 1, None]


def test_the_newest_workers_schedule_holds_while_it_lives(db, hourly, weir_clock):
    assert declare(db, DAILY, starting=True) == ["s"]
    weir_clock.advance("30 seconds")
    assert declare(db, HOURLY) == []
    assert tick(db, HOURLY, at(1)) is None
    assert db.row("select cron, next_tick_at from weir.periodic_jobs") == (DAILY, None)
    weir_clock.advance("31 seconds")
    assert declare(db, HOURLY) == ["s"]


def test_a_changed_schedule_keeps_the_tick_that_was_owed(db, hourly, weir_clock):
    weir_clock.set(at(1, 5))
    declare(db, "0 3 * * *", starting=True)
    assert [tick(db, "0 3 * * *", at(3)) for _ in range(2)] == [1, None]
    assert [db.value("select weir.delete_periodic_job('s')") for _ in range(2)] == [True, False]


@pytest.mark.quick
def test_a_bad_schedule_fails_at_registration(jobs):
    for options, problem in [
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 30 2 *"}, "Bad day-of-month"),
        ({"cron": 5}, "cron must be text"),
        ({"cron": HOURLY, "time_zone": "Europe"}, "not a zone"),
        ({"cron": HOURLY, "time_zone": "Mars/Olympus"}, "not a zone"),
        ({"time_zone": "UTC"}, "without cron"),
    ]:
        with pytest.raises(InvalidArgument, match=problem):
            jobs.job(name="report", **options)(lambda: None)
    with pytest.raises(InvalidArgument, match="missing a required argument"):
        jobs.job(name="report", cron=HOURLY)(lambda kind: None)
    assert not jobs.registered and not jobs.schedules
