"""Runs the workload on private servers while it kills what it started, then audits the tables."""

import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from pgweir.cli.output import progress
from pgweir.db.dsn import connect
from stress.audit import audit
from stress.faults import faults_for
from stress.report import print_report
from stress.sabotage import SABOTAGE
from stress.servers import running_pair
from stress.storm import Storm

_SHARE_BEFORE_UPGRADE = 0.05


def _go_through(storm: Storm, operations: int, crashes: int, sabotaged: list[str]) -> None:
    storm.begin_on_format_2()
    before = int(operations * _SHARE_BEFORE_UPGRADE)
    storm.wait_for_operations(before)
    storm.upgrade(sabotaged)
    faults = faults_for(crashes)
    step = (operations - before) // (len(faults) + 1)
    with progress() as bar:
        for number, fault in enumerate(bar.track(faults, description="Faults"), start=1):
            # Even a run that is ahead of its count gets back to work between two faults.
            storm.wait_for_operations(before + step * number, at_least_more=step // 4)
            storm.strike(fault)
    storm.wait_for_operations(operations, at_least_more=step // 4)
    storm.wind_down()


@click.command(context_settings={"show_default": True})
@click.option("--operations", type=click.IntRange(min=1), default=100_000)
@click.option("--crashes", type=click.IntRange(min=0), default=20, help="Half end in a failover.")
@click.option("--seed", default=1, help="For the choice of operations and victims.")
@click.option("--seconds", type=int, help="Give up after this long. By default it fits the run.")
@click.option(
    "--sabotage",
    "sabotaged",
    type=click.Choice(list(SABOTAGE)),
    multiple=True,
    help="Break this part after the upgrade, so that the audit must fail.",
)
def main(
    operations: int, crashes: int, seed: int, seconds: int | None, sabotaged: list[str]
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
        _go_through(storm, operations, crashes, sabotaged)
        with connect(servers.dsn()) as db:
            violations = audit(db, storm.fleet.journal)
            print_report(db, storm, violations, time.monotonic() - started)
    raise SystemExit(any(violations.values()))


if __name__ == "__main__":
    main()
