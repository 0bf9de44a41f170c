import json
import re
import subprocess
import sys

import click
import pytest

from bench import scale_cases, web_cases
from bench.harness import Bench, Options, new_bench
from pgweir.db.dsn import connect
from tests.support import ROOT


def test_the_runner_compares_and_goes_on_without_a_peer(weir_dsn, tmp_path):
    without_peers = (
        "import sys, runpy; sys.modules['limits'] = None; runpy.run_module('bench', {}, '__main__')"
    )
    options = (
        "--duration=1",
        "--rounds=1",
        "--scale=0.01",
        "--clients=4",
        "--isolation=serializable",
    )
    names = ["request", "hot-deduct"]
    command = "redis", *names, *options, "--dsn", weir_dsn, "--output", tmp_path
    printed = subprocess.check_output(
        [sys.executable, "-c", without_peers, *command], cwd=ROOT, text=True
    )
    assert "Skipped redis" in printed
    results = json.loads((tmp_path / "results.json").read_text())["comparisons"]
    assert [result["name"] for result in results if result["ratio"] > 0] == names


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the backends' CPU time")
def test_a_workload_is_measured_beside_the_last_release():
    options = "--duration=1", "--rounds=1", "--scale=0.01"
    command = [sys.executable, "-m", "bench.release", "plain-pair", *options]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    ratios = [float(ratio) for ratio in re.findall(r"([\d.]+)x", printed)]
    assert len(ratios) == 4 and min(ratios) > 0


def test_the_runner_fails_if_a_limit_was_passed(weir_dsn):
    options = Options(weir_dsn, 1, 1, "read committed", 1, 1)
    with pytest.raises(click.ClickException, match="wallet"), new_bench(options, False) as bench:
        bench.run("select weir.deduct_credits('u', 1, allow_overdraft => true)")


@pytest.mark.thorough
def test_the_audit_of_web_requests_counts_what_each_limit_lets_in(weir_dsn):
    options = Options(weir_dsn, 1, 1, "read committed", 1, 1)
    with new_bench(options, False) as bench:
        web_cases.audit_limits(bench)
    with new_bench(options, False) as bench, pytest.raises(click.ClickException, match="40 got in"):
        web_cases.audit_limits(bench, most=39)


def test_each_copied_subscriber_has_a_renewal_for_the_closing_to_store(weir_dsn, db, weir_clock):
    with connect(weir_dsn) as connection:
        bench = Bench(Options(weir_dsn, 1, 1, "read committed", 1, 1), weir_dsn, connection)
        assert scale_cases.closing(bench, weir_clock, owners=3)() > 0
    stored = "select count(*) from weir_private.credit_entries where kind = 'allowance'"
    assert (db.value(stored), db.value("select count(*) from weir.subscriptions")) == (6, 3)
    assert db.rows("select from weir.verify_credits()") == []
