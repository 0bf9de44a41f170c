"""Workers that are killed, suspended, starved of their database or given bad jobs."""

import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from pgweir.cluster import Cluster
from pgweir.schema import migrate
from tests.jobs.support import enqueue, finished, is_alive, pids, statuses
from tests.support import Db, wait_until

SHORT_LEASE = 6
"""Seconds. A worker counts them on the real clock, so they must outlast a busy machine's stall."""


def start_exclusive_job(db, worker, *options):
    enqueue(db, "exclusive", [{"n": 1}])
    process = worker(*options)
    return process, wait_until(lambda: pids(db))[0]


def test_a_killed_workers_job_and_key_return_within_a_lease(db, worker, weir_clock):
    process, child = start_exclusive_job(db, worker)
    process.kill()
    wait_until(lambda: not is_alive(child))
    db.run("create table go ()")
    weir_clock.advance("30 seconds")
    worker("--until-empty").wait()
    assert db.row("select status, attempts from weir.jobs") == ("completed", 2)


def test_a_live_worker_keeps_its_job_for_many_leases(db, worker, weir_clock):
    def claim_and_key_are_renewed():
        ends = db.row("select claimed_until, expires_at from weir.jobs, weir.leases")
        return set(ends) == {weir_clock.now() + timedelta(seconds=SHORT_LEASE)}

    start_exclusive_job(db, worker, "--lease", SHORT_LEASE)
    worker("--lease", SHORT_LEASE)
    for _ in range(6):  # at five renewals to a lease, this outlasts one on the real clock too
        weir_clock.advance(timedelta(seconds=SHORT_LEASE - 1))
        wait_until(claim_and_key_are_renewed)
    db.run("create table go ()")
    wait_until(lambda: finished(db))
    assert (statuses(db), len(pids(db))) == ({"completed": 1}, 1)


def test_a_suspended_workers_job_stops_before_it_runs_again(db, worker, weir_clock):
    process, child = start_exclusive_job(db, worker, "--lease", SHORT_LEASE)
    process.send_signal(signal.SIGSTOP)
    worker()
    wait_until(lambda: not is_alive(child))
    assert pids(db) == [child]
    weir_clock.advance(timedelta(seconds=SHORT_LEASE))
    wait_until(lambda: len(pids(db)) == 2)
    process.send_signal(signal.SIGCONT)
    process.terminate()
    assert process.wait() == 0
    assert db.row("select status, attempts from weir.jobs") == ("running", 2)


def test_a_child_ends_itself_before_an_unrenewed_lease_lapses():
    program = """if True:
        import socket, time
        from pgweir.worker import messages
        from pgweir.worker.channel import Channel
        line, silent_supervisor = socket.socketpair()
        channel, long_ago = Channel(line, claim_seconds=30), time.monotonic() - 99_000
        silent_supervisor.sendall(messages.encode(messages.Renewed(long_ago)))
        with channel.renewing(1, "k", 1, ttl=100_000, since=long_ago):
            channel.listen(print)
    """
    child = subprocess.run([sys.executable, "-c", program], start_new_session=True, timeout=120)
    assert child.returncode == -signal.SIGKILL


def test_a_broken_lease_kills_the_job_that_held_it(db, worker):
    _, child = start_exclusive_job(db, worker, "--lease", SHORT_LEASE)
    db.call("break_lease", "import_1")
    assert "LeaseLost" in wait_until(lambda: db.value("select last_error from weir.jobs"))
    assert not is_alive(child)


def test_sigterm_drains(db, worker, tmp_path):
    process, _ = start_exclusive_job(db, worker)
    process.terminate()
    wait_until(lambda: "finishing the jobs in hand" in (tmp_path / "0.log").read_text())
    enqueue(db, "empty", [{}])
    db.run("create table go ()")
    assert process.wait() == 0
    assert statuses(db) == {"completed": 1, "pending": 1}


def test_a_second_signal_puts_the_job_back_with_its_attempt_and_key(db, worker):
    process, _ = start_exclusive_job(db, worker)
    process.terminate(), process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert db.row("select status, attempts from weir.jobs") == ("pending", 0)
    assert db.rows("select * from weir.leases") == []


def test_no_job_stops_the_worker(db, worker):
    enqueue(db, "misbehave", [{"how": how} for how in ("crash", "exit", "raise", "defer for ever")])
    enqueue(db, "misbehave", [{"wrong": 1}])
    huge = '{"n": ' + "9" * 9000 + "}"
    db.run(f"select weir.enqueue_job('empty', '{huge}', max_attempts => 1)")
    enqueue(db, "unknown", [{}])
    enqueue(db, "empty", [{}])
    assert worker("--until-empty").wait() == 0
    assert statuses(db) == {"buried": 6, "pending": 1, "completed": 1}
    errors = db.column("select last_error from weir.jobs order by job_id")
    causes = (
        "exit status 3",
        "SystemExit",
        "unstorable",
        "run_at must be between",
        "missing a required argument: 'how'",
    )
    for cause, error in zip(causes, errors, strict=False):
        assert cause in error


def test_a_job_that_kills_every_worker_ends_buried(db, worker, weir_clock):
    enqueue(db, "misbehave", [{"how": "kill worker"}])
    for status in (-signal.SIGKILL, -signal.SIGKILL, 0):
        assert worker("--until-empty").wait() == status
        weir_clock.advance("30 seconds")
    assert statuses(db) == {"buried": 1}


@pytest.mark.parametrize("how", ["crash", "c", "loop"])
def test_async_jobs_pay_nothing_for_a_neighbour(db, worker, how):
    enqueue(db, "nap", [{"n": n} for n in range(2)])
    process = worker("--until-empty", "--lease", SHORT_LEASE, app="async_app")
    wait_until(lambda: len(pids(db)) == 2)
    enqueue(db, "spoil", [{"how": how}])
    wait_until(lambda: "buried" in statuses(db))
    db.run("create table go ()")
    assert process.wait() == 0
    assert db.rows("select job, status, attempts from weir.jobs order by job_id") == [
        ("nap", "completed", 1),
        ("nap", "completed", 1),
        ("spoil", "buried", 1),
    ]


def test_the_worker_outlives_a_server_restart(worker):
    with Cluster() as cluster:
        migrate(cluster.dsn())
        process = worker(dsn=cluster.dsn())
        for count in (20, 40):
            with Db.open(cluster.dsn()) as db:
                enqueue(db, "empty", [{}] * 20)
                wait_until(lambda db=db, count=count: statuses(db) == {"completed": count})
            cluster.stop()
            cluster.start()
        process.terminate()
        assert process.wait() == 0


@pytest.mark.thorough
def test_memory_stays_flat_over_30_000_jobs(db, worker):
    def resident_kilobytes():
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        pages = [
            Path(f"/proc/{pid}/statm").read_text().split()[1] for pid in [process.pid, *children]
        ]
        return sum(map(int, pages)) * 4

    process, sizes = worker(app="async_app"), []
    for _ in range(6):
        enqueue(db, "empty", [{}] * 5_000)
        wait_until(
            lambda: not db.rows("select from weir_private.jobs where phase = 'ready' limit 1")
        )
        sizes.append(resident_kilobytes())
    assert sizes[-1] - sizes[0] < 2000


@pytest.mark.parametrize("target", ["no_such_module:jobs", "json:loads", ":"])
def test_a_bad_target_is_one_line(cli, target):
    failed = cli("worker", target)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)


def test_a_missing_schema_is_one_line(cli, empty_dsn):
    failed = cli("worker", "app:jobs", "--dsn", empty_dsn, cwd=Path(__file__).parent)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "pgweir migrate" in failed.stderr


def test_a_backoff_that_is_no_duration_is_one_line(cli, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import pgweir\njobs = pgweir.Jobs()\njobs.job(name='a', backoff='soon')(lambda: None)"
    )
    failed = cli("worker", "bad:jobs", cwd=tmp_path)
    assert (failed.returncode, failed.stderr.count("\n"), "soon" in failed.stderr) == (1, 1, True)
