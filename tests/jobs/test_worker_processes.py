"""What jobs do with processes stays their own affair, and ends with them."""

from collections import Counter

import pytest

from tests.jobs.support import enqueue, is_alive, pids, statuses
from tests.support import wait_until


def test_a_jobs_forks_behave_as_they_do_outside_a_worker(db, worker):
    enqueue(db, "terminates_its_forks", [{}])
    enqueue(db, "forks", [{"how": how} for how in ("exit", "raise", "return")])
    assert worker("--until-empty", app="process_app").wait() == 0
    assert db.rows("select status, last_error from weir.jobs") == [("completed", None)] * 4


@pytest.mark.parametrize("end", ["kill", "timeout"])
def test_a_jobs_program_ends_with_it(db, worker, end):
    enqueue(db, "starts_a_program", [{"keeps_gil": end == "kill"}])
    process = worker("--timeout", 1 if end == "timeout" else 60, app="process_app")
    (program,) = wait_until(lambda: pids(db))
    if end == "kill":
        process.kill()
    wait_until(lambda: not is_alive(program), seconds=30)


def test_a_subtask_that_stops_the_loop_fails_only_its_own_job(db, worker):
    enqueue(db, "nap", [{"n": 1}])
    enqueue(db, "stops_the_loop", [{"how": how} for how in ("exit", "interrupt", "stop")])
    process = worker("--until-empty", app="async_app")
    wait_until(lambda: statuses(db) == {"running": 1, "buried": 3})
    db.run("create table go ()")
    assert process.wait() == 0
    assert (statuses(db), len(pids(db))) == ({"completed": 1, "buried": 3}, 1)


def test_a_child_is_replaced_after_max_jobs_without_waiting_for_its_slowest(db, worker):
    enqueue(db, "nap", [{"n": 0}], priority=1)
    enqueue(db, "note", [{"n": n} for n in range(1, 7)])
    process = worker("--until-empty", "--max-jobs", 4, app="async_app")
    wait_until(lambda: statuses(db) == {"running": 1, "completed": 6})
    db.run("create table go ()")
    assert process.wait() == 0
    assert sorted(Counter(pids(db)).values()) == [3, 4]
    assert db.rows("select distinct status, attempts from weir.jobs") == [("completed", 1)]


def test_a_child_is_replaced_once_it_has_used_max_memory(db, worker):
    enqueue(db, "grows", [{"megabytes": size} for size in (0, 200, 0)])
    assert worker("--until-empty", "--max-memory", 200, app="process_app").wait() == 0
    first, second, third = pids(db)
    assert first == second != third
