"""The packages that were released, taken from git."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from scripts.release import RELEASES, unpack_release

COMMITS = {release["format"]: release["commit"] for release in json.loads(RELEASES.read_text())}
every_format = pytest.mark.parametrize("old_format", COMMITS)


@pytest.fixture(scope="session")
def released_package(tmp_path_factory):
    @cache
    def unpack(version):
        return unpack_release(COMMITS[version], tmp_path_factory.mktemp("released"))

    return unpack


@pytest.fixture
def old_python(released_package, old_format):
    """Starts Python with the package that was released with `old_format`."""

    def start(dsn, *arguments, **options):
        path = str(released_package(old_format))
        environment = {**os.environ, "PYTHONPATH": path, "PGWEIR_DSN": dsn}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **options)

    return start
