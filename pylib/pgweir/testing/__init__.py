"""pytest fixtures: a real, migrated database for each test, with a clock that the test moves.

Enable them in the top conftest.py with `pytest_plugins = ["pgweir.testing"]`.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
from pytest_postgresql.janitor import DatabaseJanitor

from pgweir import Weir
from pgweir.clock import Clock
from pgweir.cluster import Cluster
from pgweir.db.sources import DefaultSource
from pgweir.schema import migrate
from pgweir.worker.inline import run_due_jobs, run_due_jobs_async

__all__ = ["Clock", "new_database", "run_due_jobs", "run_due_jobs_async"]


@contextmanager
def new_database(cluster: Cluster, template: str | None = None) -> Iterator[str]:
    """The name of a database that lasts as long as the block."""
    name = f"test_{secrets.token_hex(6)}"
    host, port = str(cluster.folder), cluster.port
    janitor = DatabaseJanitor(user=cluster.user, host=host, port=port, dbname=name)
    # As an argument, this strategy would need a `copy_method`, which only PostgreSQL 18 has.
    janitor.template_dbname, janitor.strategy = template, "FILE_COPY"
    with janitor:
        yield name


@pytest.fixture(scope="session")
def weir_cluster() -> Iterator[Cluster]:
    """A private server. pytest-postgresql's own cannot start as root, so it attaches to this."""
    with Cluster({"fsync": "off", "full_page_writes": "off", "jit": "off"}) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def weir_template(weir_cluster: Cluster) -> Iterator[str]:
    """The name of the migrated database that each test's own is copied from."""
    with new_database(weir_cluster) as name:
        migrate(weir_cluster.dsn(name))
        yield name


@pytest.fixture
def weir_dsn(weir_cluster: Cluster, weir_template: str) -> Iterator[str]:
    """The DSN of this test's database."""
    with new_database(weir_cluster, weir_template) as name:
        yield weir_cluster.dsn(name)


@pytest.fixture
def weir(weir_dsn: str) -> Iterator[Weir]:
    """A client on this test's database. Every `Jobs`, and every client with no DSN, goes there."""
    with pytest.MonkeyPatch.context() as patch, Weir(weir_dsn) as client:
        patch.setattr(DefaultSource, "stand_in", weir_dsn)
        yield client


@pytest.fixture
def weir_clock(weir_dsn: str) -> Iterator[Clock]:
    """Stops the time in this test's database, until the test moves it."""
    with Clock(weir_dsn) as clock:
        yield clock
