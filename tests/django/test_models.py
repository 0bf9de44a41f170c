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


@pytest.mark.slow
def test_each_edit_of_a_model_migrates_forwards_and_back(run):
    run("market.evolution")


OWNER = """
from django.db import models
class Owner(models.Model):
    id = models.AutoField(primary_key=True)
"""
WRITE = """
from market.models import Advert
from owners.models import Owner
Advert.objects.create(seller=Owner.objects.create(), title="a").apply_transition("show")
"""


def test_retyping_a_key_in_another_app_and_deleting_the_model(run, tmp_path):
    def edit(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))

    def migrate_and_write(*targets):
        steps = [f"call_command('migrate', *{target!r}.split())\n{WRITE}" for target in targets]
        script = "\n".join(["from django.core.management import call_command", *steps])
        run("django", "shell", "-c", script)

    (tmp_path / "owners").mkdir()
    (tmp_path / "owners/models.py").write_text(OWNER)
    edit("market/settings.py", '"market",', '"market", "owners",')
    edit("market/models.py", "auth.User", "owners.Owner")
    # Django itself cannot undo the deletion of a child model together with its parent.
    edit("market/models.py", "CarAdvert(Advert)", "CarAdvert(models.Model)")
    run("django", "makemigrations", "market", "owners")
    edit("owners/models.py", "AutoField", "BigAutoField")
    edit("market/models.py", "Quota(2", "Quota(3")
    run("django", "makemigrations")
    migrate_and_write("", "owners 0001")

    (tmp_path / "market/models.py").write_text("")
    assert "Drop lifecycle advert" in run("django", "makemigrations").stdout
    run("django", "migrate")
    run("django", "migrate", "market", "0001")
