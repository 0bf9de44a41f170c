import os
import subprocess
import sys
from pathlib import Path

import pytest

from pgweir.db.dsn import connect
from pgweir.schema import latest_version

PYTEST = "pytest -q -c /dev/null --rootdir . --noconftest -p no:cacheprovider"


def run(dsn, *arguments):
    variables = {"SHOP_DSN": dsn, "PGWEIR_DSN": dsn, "DJANGO_SETTINGS_MODULE": "mailer.settings"}
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("file", ["mailer/unmarked.py", "mailer/checks.py"])
def test_each_test_starts_clean_under_pytest_django(empty_dsn, file):
    run(empty_dsn, *PYTEST.split(), file)


def test_the_worker_runs_the_jobs_of_installed_apps(empty_dsn):
    run(empty_dsn, "django", "migrate")
    enqueue = "from mailer.jobs import *; sign_up.enqueue('ann'); echo.enqueue('hello')"
    run(empty_dsn, "django", "shell", "-c", enqueue)
    run(empty_dsn, "django", "pgweir_worker", "--until-empty", "--processes", "1")
    with connect(empty_dsn) as db:
        assert db.execute("select status::text from weir.jobs").fetchall() == [("completed",)] * 2
        assert db.execute("select username from auth_user").fetchall() == [("ann",)]


def test_the_app_has_a_migration_for_each_schema_version():
    """Django runs a migration once, so each version after the app's first needs its own."""
    folder = Path(__file__).parents[2] / "pylib/pgweir/contrib/django/migrations"
    installing = [path for path in folder.glob("*.py") if "InstallWeir()" in path.read_text()]
    assert len(installing) == latest_version() - 1
