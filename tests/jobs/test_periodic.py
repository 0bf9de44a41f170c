import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from psycopg.types.json import Jsonb

from pgweir import InvalidArgument
from pgweir.testing import run_due_jobs
from tests.jobs import app
from tests.support import race, raises, wait_until

HOURLY, DAILY = "0 * * * *", "0 0 * * *"


def at(hour, minute=0):
    return datetime(2030, 1, 1, hour, minute, tzinfo=UTC)


def declare(db, cron, starting=False):
    schedules = Jsonb([{"name": "s", "cron": cron, "job": {"job": "report"}}])
    return db.column("select name from weir.declare_periodic_jobs(%s, %s)", schedules, starting)


def count(db):
    return db.value("select count(*) from weir.jobs")


@pytest.fixture
def hourly(db, weir_clock):
    weir_clock.set(at(0, 30))
    declare(db, HOURLY, starting=True)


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
        ((3, 29), "0 30 2 * * *", ["01:00"]),
        ((10, 25), "0 30 2 * * ?", ["00:30"]),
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
def test_many_workers_make_one_job_for_each_schedule(db, hourly, weir_clock, weir_dsn, isolation):
    db.run("select weir.set_periodic_job(n::text, 'r', '@hourly') from generate_series(1, 450) n")

    def work(worker, index):
        declare(worker, HOURLY)
        while worker.value("select weir.tick_periodic_jobs()") == 0:
            pass

    weir_clock.set(at(1))
    race(weir_dsn, 4, work, isolation)
    assert db.value("select count(distinct last_job_id) from weir.periodic_jobs") == 451
    assert count(db) == 451


@pytest.mark.parametrize("on_duplicate", ["bogus", "replace", "debounce"])
def test_a_job_that_no_tick_could_enqueue_is_refused_when_declared(db, on_duplicate):
    job = {"job": "report", "on_duplicate": on_duplicate}
    with raises("22023", "invalid_on_duplicate"):
        db.call_rows("declare_periodic_jobs", Jsonb([{"name": "s", "cron": HOURLY, "job": job}]))


def test_the_newest_workers_schedule_holds_while_it_lives(db, hourly, weir_clock):
    assert declare(db, DAILY, starting=True) == ["s"]
    weir_clock.advance("30 seconds")
    assert declare(db, HOURLY) == []
    assert db.value("select cron from weir.periodic_jobs") == DAILY
    weir_clock.advance("31 seconds")
    assert declare(db, HOURLY) == ["s"]


def test_an_older_worker_does_not_take_back_a_new_max_delay(db, hourly, weir_clock):
    newer = {"name": "s", "cron": HOURLY, "job": {"job": "report"}, "max_delay": "1 minute"}
    db.call_rows("declare_periodic_jobs", Jsonb([newer]), True)
    weir_clock.advance("30 seconds")
    declare(db, HOURLY)
    assert db.value("select max_delay = '1 minute' from weir.periodic_jobs")


def test_a_changed_schedule_keeps_the_tick_that_was_owed(db, hourly, weir_clock):
    weir_clock.set(at(1, 5))
    declare(db, "0 3 * * *", starting=True), declare(db, "0 3 * * *")
    assert (count(db), db.value("select next_tick_at from weir.periodic_jobs")) == (1, at(3))
    assert [db.value("select weir.delete_periodic_job('s')") for _ in range(2)] == [True, False]


def test_a_schedule_that_returns_to_the_code_starts_afresh(db, hourly, weir_clock):
    for step in ("2 minutes", "90 days"):
        weir_clock.advance(step)
        db.run("select weir.tick_periodic_jobs()")  # by workers that do not declare it
    declare(db, HOURLY, starting=True)
    assert count(db) == 0


def test_a_tick_that_is_too_late_is_skipped(jobs, weir_clock):
    weir_clock.set(at(0, 30))
    job = jobs.job(name="report", cron=HOURLY, max_delay="10 minutes")(lambda: None)
    job.set_periodic("own", HOURLY, max_delay=timedelta(minutes=10))
    runs = []
    for now in (at(0, 30), at(1, 10), at(2, 11), at(7, 5), at(7, 6)):
        weir_clock.set(now)
        runs.append(len(run_due_jobs(jobs)))
    assert runs == [0, 2, 0, 2, 0]


def test_a_schedule_is_set_in_a_transaction_and_paused_and_deleted(jobs, db, weir_clock):
    def runs_at(now):
        weir_clock.set(now)
        return [(job.args, job.queue) for job in run_due_jobs(jobs)]

    report, weir = jobs.job(name="report", queue="slow")(lambda n: None), jobs.weir
    weir_clock.set(at(0, 30))
    with db.transaction(force_rollback=True):
        report.using(db).set_periodic("lost", HOURLY, {"n": 0})
    assert weir.set_periodic_job("a", "report", HOURLY, {"n": 1}) == at(1)
    assert runs_at(at(1)) == [({"n": 1}, "slow")]
    assert [weir.pause_periodic_job("a") for _ in range(2)] == [True, False]
    assert report.set_periodic("a", "@hourly", {"n": 2}, time_zone="Asia/Kolkata") is None
    assert runs_at(at(5)) == [] and weir.resume_periodic_job("a") and runs_at(at(5)) == []
    assert runs_at(at(5, 30)) == [({"n": 2}, "slow")]
    assert [(s.name, s.next_tick_at) for s in weir.list_periodic_jobs()] == [("a", at(6, 30))]
    assert weir.delete_periodic_job("a") and runs_at(at(9)) == []


def test_a_schedule_is_its_roles_or_its_codes(db, hourly, login):
    ann, bob = login("use"), login("use")
    ann.call("set_periodic_job", "own", "report", HOURLY, Jsonb({"secret": 1}))
    assert bob.column("select args from weir.periodic_jobs") == [None, None]
    for name in ("own", "s"):
        with raises("22023", "schedule_taken"):
            bob.call("set_periodic_job", name, "report", DAILY)
        for change in ("pause_periodic_job", "delete_periodic_job"):
            with raises("42501"):
                bob.call(change, name)
    theirs = Jsonb([{"name": "own", "cron": DAILY, "job": {"job": "other"}}])
    assert db.call_rows("declare_periodic_jobs", theirs, True) == []
    assert ann.call("pause_periodic_job", "own")


def test_a_running_worker_ticks_a_schedule_that_the_command_sets(db, worker, cli):
    worker()
    assert "next ticks at" in cli("schedules", "set", "s", "empty", "* * * * * *").stdout
    wait_until(lambda: db.rows("select from weir.jobs where status = 'completed'"))


@pytest.mark.quick
def test_a_bad_schedule_is_refused_when_it_is_set_or_a_worker_starts(jobs):
    for options, problem in [
        ({"cron": "61 * * * *"}, "is no minute"),
        ({"cron": "0 0 * * FOO"}, "is no day of the week"),
        ({"cron": "0 0 30 2 *"}, "matches no date"),
        ({"cron": "@often"}, "five fields"),
        ({"cron": 5}, "cron must be text"),
        ({"cron": HOURLY, "time_zone": "Europe"}, "unknown time zone"),
        ({"cron": HOURLY, "time_zone": "UTC+2"}, "unknown time zone"),
        ({"cron": HOURLY, "max_delay": "-1 hour"}, "max_delay|duration"),
        ({"cron": HOURLY, "run_at": at(1)}, "run_at cannot be set"),
    ]:
        with pytest.raises(InvalidArgument, match=problem):
            jobs.weir.set_periodic_job("s", "report", **options)
        with pytest.raises(InvalidArgument, match=problem):
            jobs.job(name="report", **options)(lambda: None)
            run_due_jobs(jobs)
        jobs.registered.clear(), jobs.schedules.clear()
    with pytest.raises(InvalidArgument, match="without cron"):
        jobs.job(time_zone="UTC")
    with pytest.raises(InvalidArgument, match="missing a required argument"):
        jobs.job(name="report", cron=HOURLY)(lambda kind: None)


def test_declaring_a_schedule_at_run_time_is_an_error():
    with pytest.raises(InvalidArgument, match="use `set_periodic`"):
        app.empty.periodic(HOURLY)


def test_ticks_agree_with_another_implementation(db):
    dice = random.Random(1)
    choices = [
        ["0", "30", "*", "*/20", "5-50/15", "10,40"],
        ["*", "2", "1-3", "*/6", "0", "23"],
        ["*", "*", "*", "L", "LW", "1,15", "29", "*/10", "25-31"],
        ["*", "*", "*", "mar,OCT", "2", "3/4"],
        ["*", "*", "*", "mon-fri", "7", "5L", "sun#2", "*/3", "1/2"],
    ]
    changes = {
        "Europe/Berlin": ["2026-03-29T01:00Z", "2026-10-25T01:00Z"],
        "CET": ["2026-03-29T01:00Z"],
        "America/Santiago": ["2026-09-06T04:00Z", "2026-04-05T03:00Z"],
        "UTC": ["2028-02-29T00:00Z"],
    }
    for _ in range(1500):
        cron, zone = " ".join(map(dice.choice, choices)), dice.choice(list(changes))
        near = datetime.fromisoformat(dice.choice(changes[zone]))
        after = near + timedelta(minutes=dice.choice([10, 10, 1440]) * dice.randint(-12, 12))
        ticks = (t.astimezone(UTC) for t in CronSim(cron, after.astimezone(ZoneInfo(zone))))
        expected = next((tick for tick in ticks if tick > after), None)
        if expected is None:  # as for the last day of a month on its second Sunday
            with raises("22023", "invalid_cron"):
                db.call("next_tick", cron, zone, after)
            continue
        assert db.call("next_tick", cron, zone, after) == expected, (cron, zone, after)
