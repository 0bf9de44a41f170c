"""What jobs do with processes stays their own affair, and ends with them."""

import subprocess
import sys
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


def test_a_timed_out_job_keeps_its_key_until_its_thread_ends(db, worker):
    enqueue(db, "outlasts_its_task", [{}])
    assert worker("--until-empty", "--timeout", 1, app="thread_app").wait() == 0
    keys_held_as_the_thread_ended = pids(db)
    assert keys_held_as_the_thread_ended == [1]
    assert "JobTimeout" in db.value("select last_error from weir.jobs")


def test_a_thread_that_outlasts_a_cancellation_is_killed_and_the_log_says_why(db, worker, tmp_path):
    enqueue(db, "never_ends", [{}, {}])
    worker("--shutdown-timeout", 0.1, app="thread_app")
    wait_until(lambda: len(pids(db)) == 2)
    db.run("select weir.cancel_job(1)")
    wait_until(lambda: len(pids(db)) == 3)
    assert statuses(db) == {"cancelled": 1, "running": 1}
    assert (
        "job 1 (never_ends): it was cancelled, and did not stop; "
        "these jobs in it run again, with their attempts: [2]"
    ) in (tmp_path / "0.log").read_text()


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_job_that_a_new_child_lacks_is_left_in_the_queue(db, weir_dsn, tmp_path, kind):
    # Only the first import, which is the supervisor's, has the job `gone`.
    (tmp_path / "live.py").write_text(
        "import pathlib, pgweir\njobs = pgweir.Jobs()\n"
        f"@jobs.job()\n{kind} kept(): pass\n{kind} gone(): pass\n"
        "if not (seen := pathlib.Path('seen')).exists(): jobs.job()(gone); seen.touch()\n"
    )
    enqueue(db, "gone", [{}])
    enqueue(db, "kept", [{}])
    command = [sys.executable, "-m", "pgweir", "worker", "live:jobs", "--dsn", weir_dsn]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_until(lambda: "completed" in statuses(db))
        finally:
            process.terminate()
    gone = db.rows("select status, attempts, reason from weir.jobs where job = 'gone'")
    assert gone == [("pending", 0, None)]
