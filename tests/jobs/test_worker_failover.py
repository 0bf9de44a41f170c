"""Workers whose connections stay open, but go silent or read-only."""

import os
import signal
from contextlib import contextmanager, suppress

import pytest
from psycopg.conninfo import make_conninfo

from pgweir import Jobs, RateLimited
from pgweir.cluster import Cluster
from pgweir.schema import migrate
from pgweir.worker import outcomes
from tests.jobs.support import enqueue, pids, statuses
from tests.support import Db, wait_until

OTHERS = """select pid from pg_stat_activity
            where backend_type = 'client backend' and pid <> pg_backend_pid()"""


@pytest.fixture(scope="module")
def own_dsn():
    with Cluster() as cluster:
        migrate(cluster.dsn())
        yield cluster.dsn()


@pytest.fixture
def own_db(own_dsn):
    with Db.open(own_dsn) as db:
        db.run(
            "create table if not exists runs (job text, n int, pid int, started timestamptz, "
            "ended timestamptz, id serial); create table if not exists go (); truncate runs"
        )
        db.run("delete from weir_private.jobs")
        yield db


@contextmanager
def silenced(db):
    """Suspends the backends of the test's own server. New connections still work."""
    backends = db.column(OTHERS)
    try:
        signal_all(backends, signal.SIGSTOP)
        yield
    finally:
        signal_all(backends, signal.SIGCONT)


def signal_all(backends, number):
    """A backend whose client has left may end between being listed and being signalled."""
    for pid in backends:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def test_the_worker_and_its_children_leave_silent_connections(own_db, own_dsn, worker):
    enqueue(own_db, "exclusive", [{"n": 1}])
    process = worker("--lease", 6, "--no-sweep", dsn=own_dsn)
    wait_until(lambda: statuses(own_db) == {"completed": 1})
    with silenced(own_db):
        enqueue(own_db, "exclusive", [{"n": 2}])
        wait_until(lambda: statuses(own_db) == {"completed": 2})
    assert len(set(pids(own_db))) == 2
    with silenced(own_db):
        process.terminate()
        assert process.wait() == 0


def test_a_job_that_a_read_only_spell_keeps_from_starting_spends_no_attempt(db, weir_dsn):
    jobs = Jobs(make_conninfo(weir_dsn, options="-c default_transaction_read_only=on"))
    jobs.job(name="guarded", middleware=[RateLimited(max=1, window=1)])(lambda: None)
    claim = {"job_id": 1, "job": "guarded", "args": "{}", "attempt": 1, "recovered": False}
    claim |= {"timeout": 60, "arg_notes": None, "group_id": None}
    with jobs.weir:
        assert outcomes.run(jobs, claim, None)["outcome"] == "deferred"


def test_the_worker_leaves_read_only_connections(own_db, own_dsn, worker, tmp_path):
    name = own_db.value("select current_database()")
    enqueue(own_db, "empty", [{}])
    own_db.run(f"alter database {name} set default_transaction_read_only = on")
    worker(dsn=own_dsn)
    try:
        wait_until(lambda: "read-only" in (tmp_path / "0.log").read_text())
    finally:
        own_db.run(f"alter database {name} reset default_transaction_read_only")
    wait_until(lambda: statuses(own_db) == {"completed": 1})
