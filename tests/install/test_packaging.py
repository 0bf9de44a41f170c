"""pgweir as a user gets it: outside the checkout, with nothing but its own dependencies."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, Db


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    python = sys.executable, "-m"
    run(*python, "build", "--installer=uv", "--outdir", tmp_path, ROOT)  # by way of the sdist
    run(*python, "venv", "--without-pip", "venv")
    run(*python, "uv", "pip", "install", "-q", "--python=venv", *tmp_path.glob("*.whl"))
    assert "Every limit held" in run("venv/bin/pgweir", "demo")


@pytest.mark.thorough
def test_the_demo_fails_if_a_limit_does_not_hold_and_cleans_up(weir_cluster, empty_dsn):
    sabotage = """if True:
        import sys, pgweir.demo.bursts as bursts
        bursts.CLIENTS = 12  # still more than any limit allows
        import pgweir.cli, pgweir.cluster as cluster
        def migrate(dsn, real=cluster.migrate):
            real(dsn)
            with cluster.connect(dsn) as db:
                db.execute("select weir.configure_credits(minimum_balance => -10)")
        cluster.migrate = migrate
        pgweir.cli.main(["demo", "--dsn", sys.argv[1]])
    """
    demo = subprocess.run(
        [sys.executable, "-c", sabotage, empty_dsn], capture_output=True, text=True
    )
    assert (demo.returncode, demo.stderr) == (1, "Error: a limit did not hold\n")
    with Db.open(empty_dsn) as db:
        assert db.rows("select from pg_database where datname ~ 'scratch'") == []
        assert db.value("select to_regnamespace('weir')") is None
