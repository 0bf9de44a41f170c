import os
import subprocess
import sys
from pathlib import Path


def test_in_a_real_project(empty_dsn):
    arguments = ["test", "backoffice.checks", "--settings=backoffice.settings"]
    done = subprocess.run(
        [sys.executable, "-Wa", "-m", "django", *arguments],
        cwd=Path(__file__).parent,
        env={**os.environ, "SHOP_DSN": empty_dsn, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "\nOK\n" in done.stderr) == (0, True), done.stderr
    assert "RemovedInDjango" not in done.stderr, done.stderr
