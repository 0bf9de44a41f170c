"""Cancelling, progress, shutting down, probes and reloading."""

import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest

from tests.jobs.support import enqueue, is_alive, is_sleeping, pids, statuses
from tests.support import wait_until


def cancel(db, name):
    db.run(f"select weir.cancel_job(job_id) from weir.jobs where job = '{name}'")
    wait_until(lambda: "cancelled" in statuses(db))


@pytest.mark.parametrize(("how", "app"), [("query", "patient_app"), ("c", "app")])
def test_a_cancelled_job_stops_and_frees_its_key(db, worker, how, app):
    enqueue(db, "stuck", [{"how": how}])
    worker(app=app)
    wait_until(lambda: pids(db) and (how != "query" or is_sleeping(db)))
    cancel(db, "stuck")
    assert db.rows("select * from weir.leases") == []
    wait_until(lambda: not is_sleeping(db))
    enqueue(db, "empty", [{}])
    wait_until(lambda: statuses(db) == {"cancelled": 1, "completed": 1})


def test_cancelling_an_async_job_leaves_its_neighbour_running(db, worker):
    enqueue(db, "nap", [{"n": 1}, {"n": 2}])
    worker(app="async_app")
    wait_until(lambda: len(pids(db)) == 2)
    db.run("select weir.cancel_job(min(job_id)) from weir.jobs")
    wait_until(lambda: statuses(db) == {"cancelled": 1, "running": 1})
    assert (db.value("select count(*) from weir.leases"), is_alive(pids(db)[0])) == (1, True)


def test_the_latest_progress_is_stored_while_a_job_runs_and_at_its_end(db, worker):
    enqueue(db, "counts", [{}])
    process = worker("--until-empty")
    wait_until(lambda: db.value("select progress from weir.jobs") == {"done": 1000})
    db.run("create table go ()")
    assert process.wait() == 0
    assert db.row("select status, progress from weir.jobs") == ("completed", "é")


def test_the_shutdown_deadline_puts_the_job_back_with_its_attempt_and_key(db, worker):
    enqueue(db, "exclusive", [{"n": 1}])
    process = worker("--shutdown-timeout", 0.1)
    wait_until(lambda: pids(db))
    process.terminate()
    assert process.wait() == 0
    assert db.row("select status, attempts from weir.jobs") == ("pending", 0)
    assert db.rows("select * from weir.leases") == []


def test_a_draining_worker_is_live_but_not_ready(db, worker):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def probe(path):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status

    enqueue(db, "exclusive", [{"n": 1}])
    process = worker("--health", f"127.0.0.1:{port}")
    wait_until(lambda: pids(db))
    assert (probe("/live"), probe("/ready")) == (200, 200)
    process.terminate()
    wait_until(lambda: probe("/ready") == 503)
    assert probe("/live") == 200


def test_a_bad_probe_address_is_one_line(worker, tmp_path):
    assert worker("--health", "8080").wait() == 1
    (line,) = (tmp_path / "0.log").read_text().splitlines()
    assert "HOST:PORT" in line


@pytest.mark.quick
def test_reload_runs_the_changed_code(db, weir_dsn, tmp_path):
    def define(name):
        source = f"import pgweir\njobs = pgweir.Jobs()\njobs.job(name={name!r})(lambda: None)"
        (tmp_path / "live.py").write_text(source)
        enqueue(db, name, [{}])

    define("old")
    command = [sys.executable, "-m", "pgweir", "worker", "live:jobs", "--reload", "--dsn", weir_dsn]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_until(lambda: statuses(db) == {"completed": 1})
            define("the new one")
            wait_until(lambda: statuses(db) == {"completed": 2})
        finally:
            process.terminate()
    assert process.returncode == 0
