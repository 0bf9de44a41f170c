import os
import subprocess
import sys

import pytest

from tests.support import ROOT, Db

RELEASE = "d11cf4a"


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
