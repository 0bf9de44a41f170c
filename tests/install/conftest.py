import os
import subprocess
import sys

import pytest

from pgweir.testing import new_database
from scripts.build_migration import RELEASED
from tests.support import ROOT, Db

RELEASE = "d11cf4a"


@pytest.fixture(scope="session")
def format_1_template(weir_cluster):
    with new_database(weir_cluster) as name:
        with Db.open(weir_cluster.dsn(name)) as db:
            db.run(RELEASED[0].read_text())
        yield name


@pytest.fixture
def old_dsn(weir_cluster, format_1_template):
    """A database at format 1."""
    with new_database(weir_cluster, format_1_template) as name:
        yield weir_cluster.dsn(name)


@pytest.fixture
def old_db(old_dsn):
    with Db.open(old_dsn) as db:
        yield db


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    """Starts Python with the package that was released with format 1."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE, "pylib", "migrations"], cwd=ROOT)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)

    def start(dsn, *arguments, **options):
        environment = {**os.environ, "PYTHONPATH": str(folder / "pylib"), "PGWEIR_DSN": dsn}
        return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **options)

    return start
