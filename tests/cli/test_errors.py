import signal
import subprocess
import sys
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support import Db


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://me:hunter2@/db?host={nowhere}",
        "host={nowhere} password=hunter2",
        "postgres:hunter2@localhost",
        "postgresql://me:hunter2%@/db?host={nowhere}",
        "postgresql://me:x@hunter2@localhost/db",
        "postgresql://me:hunter2/x@localhost/db",
        "postgresql+psycopg://me:hunter2@localhost/db",
    ],
)
@pytest.mark.parametrize("command", [["migrate"], ["credits", "balance", "u"]])
def test_a_bad_dsn_is_one_line_without_the_password(cli, tmp_path, command, dsn):
    failed = cli(*command, "--dsn", dsn.format(nowhere=tmp_path / "x").replace(tmp_path.name, "no"))
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "hunter2" not in failed.stdout + failed.stderr


def test_a_missing_schema_is_one_line(cli, empty_dsn):
    failed = cli("credits", "balance", "u", "--dsn", empty_dsn)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "pgweir migrate" in failed.stderr


def test_the_sandbox_serves_until_it_is_stopped_and_leaves_nothing():
    command = [sys.executable, "-m", "pgweir", "sandbox"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sandbox:
        try:
            dsn = sandbox.stdout.readline().strip()
            with Db.open(dsn) as db:
                assert db.call("add_credits", "u", 1).ok
        finally:
            sandbox.send_signal(signal.SIGTERM)
    assert sandbox.returncode == 0
    assert not Path(conninfo_to_dict(dsn)["host"]).exists()
