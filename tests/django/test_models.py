import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.fixture
def run(empty_dsn, tmp_path):
    """Runs a module in a copy of the market project, which has no migrations yet."""
    shutil.copytree(Path(__file__).parent / "market", tmp_path / "market")
    settings = {
        "MARKET_DSN": empty_dsn,
        "DJANGO_SETTINGS_MODULE": "market.settings",
        "PYTHONPATH": str(ROOT / "pylib"),
    }

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-B", "-Werror", "-Wignore::ResourceWarning", "-m", *arguments],
            cwd=tmp_path,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def test_models_querysets_and_forms(run):
    run("django", "makemigrations", "market")
    assert "\nOK" in run("django", "test", "market.checks").stderr


def test_each_edit_of_a_model_migrates_forwards_and_back(run):
    run("market.evolution")
