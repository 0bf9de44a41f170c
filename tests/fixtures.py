import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest

from pgweir import Jobs
from pgweir.testing import new_database
from scripts.build_migration import RELEASED
from tests.listings import TABLE, Listings
from tests.support import ROOT, Db


@pytest.fixture
def connect(weir_dsn):
    """Opens more connections to the test's database: `connect(isolation, user=...)`."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Db.open(weir_dsn, *args, **options))


@pytest.fixture
def db(connect):
    """A connection as the installing role."""
    return connect()


@pytest.fixture
def login(db, connect):
    """Logs in as a new role: `login("use")`, or `login(None)` for one without a level."""

    def as_new_role(level):
        role = f"role_{secrets.token_hex(4)}"
        db.run(f"create role {role} login")
        if level:
            db.call("grant_access", role, level)
        return connect(user=role)

    return as_new_role


@pytest.fixture
def empty_dsn(weir_cluster):
    """A database without pgweir."""
    with new_database(weir_cluster) as name:
        yield weir_cluster.dsn(name)


@pytest.fixture
def cli(weir_dsn):
    """Runs the real command against the test's database, and returns the finished process."""

    def run(*arguments, **options):
        return subprocess.run(
            [sys.executable, "-m", "pgweir", *map(str, arguments)],
            env={**os.environ, "PGWEIR_DSN": weir_dsn},
            capture_output=True,
            text=True,
            **options,
        )

    return run


@pytest.fixture
def jobs(weir_dsn):
    registry = Jobs(weir_dsn)
    yield registry
    registry.close()


@pytest.fixture(scope="session")
def format_template(weir_cluster):
    """Gives the name of a database at a released format, which the role `installer` installed."""
    with Db.open(weir_cluster.dsn()) as server:
        server.run("create role installer login")

    @cache
    def template(version):
        name = stack.enter_context(new_database(weir_cluster))
        with Db.open(weir_cluster.dsn(name)) as db:
            db.run(f"alter database {name} owner to installer; set role installer")
            for path in RELEASED[:version]:
                db.run(path.read_text())
        return name

    with ExitStack() as stack:
        yield template


@pytest.fixture
def old_format():
    """The last released format. A test may override or parametrize it."""
    return len(RELEASED)


@pytest.fixture
def old_dsn(weir_cluster, format_template, old_format):
    """A database at `old_format`, for its installing role, which is no superuser."""
    with new_database(weir_cluster, format_template(old_format)) as name:
        with Db.open(weir_cluster.dsn()) as server:
            server.run(f"alter database {name} owner to installer")
        yield weir_cluster.dsn(name, "installer")


@pytest.fixture
def listings(db):
    db.run(TABLE)
    return Listings(db)


@pytest.fixture
def worker(weir_dsn, db, tmp_path):
    """Starts real workers on tests/jobs/app.py, whose jobs write to the table `runs`."""
    db.run("""create table runs (
                job text, n integer, pid integer, started timestamptz, ended timestamptz,
                id serial)""")
    started = []

    def start(*options, app="app", dsn=weir_dsn):
        command = [sys.executable, "-m", "pgweir", "worker", f"{app}:jobs", *map(str, options)]
        with (tmp_path / f"{len(started)}.log").open("w") as log:
            environment = {**os.environ, "PGWEIR_DSN": dsn}
            started.append(
                subprocess.Popen(command, cwd=ROOT / "tests" / "jobs", env=environment, stderr=log)
            )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
    for log in sorted(tmp_path.glob("*.log")):
        print(log.read_text()[-3000:])
