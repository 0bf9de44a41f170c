import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("checks", ["Transactions", "Models", "Admin"])
def test_in_a_real_project(empty_dsn, checks):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "django",
            "test",
            f"shop.checks.{checks}",
            "--settings=shop.settings",
        ],
        cwd=Path(__file__).parent,
        env={**os.environ, "SHOP_DSN": empty_dsn},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "\nOK\n" in done.stderr) == (0, True), done.stderr
