import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pgweir import Jobs


@pytest.fixture
def jobs(weir_dsn):
    registry = Jobs(weir_dsn)
    yield registry
    registry.close()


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
                subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, stderr=log)
            )
        return started[-1]

    yield start
    for process in started:
        process.send_signal(signal.SIGKILL)
        process.wait()
    for log in sorted(tmp_path.glob("*.log")):
        print(log.read_text()[-3000:])
