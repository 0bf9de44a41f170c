"""Runs the workload on private servers while it kills what it started, then audits the tables."""

import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from pgweir.cli.output import progress
from pgweir.db.dsn import connect
from stress.audit import audit
from stress.broken_locks import BREAKAGES
from stress.report import print_report
from stress.servers import running_pair
from stress.storm import Storm, faults_for

_SHARE_BEFORE_UPGRADE = 0.05


def _go_through(storm: Storm, operations: int, crashes: int, broken_locks: list[str]) -> None:
    storm.begin_on_format_1()
    before = int(operations * _SHARE_BEFORE_UPGRADE)
    storm.wait_for_operations(before)
    storm.upgrade(broken_locks)
    faults = faults_for(crashes)
    step = (operations - before) // (len(faults) + 1)
    with progress() as bar:
        for number, fault in enumerate(bar.track(faults, description="Faults"), start=1):
            # Even a run that is ahead of its count gets back to work between two faults.
            storm.wait_for_operations(before + step * number, at_least_more=step // 2)
            storm.strike(fault)
    storm.wait_for_operations(operations, at_least_more=step // 2)
    storm.wind_down()


@click.command(context_settings={"show_default": True})
@click.option("--operations", type=click.IntRange(min=1), default=100_000)
@click.option("--crashes", type=click.IntRange(min=0), default=20, help="Half end in a failover.")
@click.option("--seed", default=1, help="For the choice of operations and victims.")
@click.option("--seconds", type=int, help="Give up after this long. By default it fits the run.")
@click.option(
    "--break-lock",
    "broken_locks",
    type=click.Choice(list(BREAKAGES)),
    multiple=True,
    help="Break this lock after the upgrade, so that the audit must fail.",
)
def main(
    operations: int, crashes: int, seed: int, seconds: int | None, broken_locks: list[str]
) -> None:
    """Upgrade, kill, crash and fail over under load, then audit. Exits 1 on a violation."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started = time.monotonic()
    patience = seconds or 300 + operations / 200 + crashes * 20
    with (
        running_pair() as servers,
        TemporaryDirectory() as folder,
        Storm(servers, Path(folder), seed, patience) as storm,
    ):
        _go_through(storm, operations, crashes, broken_locks)
        with connect(servers.dsn()) as db:
            violations = audit(db, storm.journal)
            print_report(db, storm, violations, time.monotonic() - started)
    raise SystemExit(any(violations.values()))


if __name__ == "__main__":
    main()
