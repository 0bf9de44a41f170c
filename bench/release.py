"""Measures the workloads beside the last release, on one server: `python -m bench.release`."""

import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
import psutil
from psycopg.conninfo import make_conninfo

from bench.data import OWNERS
from bench.harness import Bench, Options, new_bench
from bench.web import load
from bench.web.terms import Terms
from bench.workloads import WORKLOADS, Workload, metered_customers
from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from scripts.release import RELEASES, unpack_release

# Autovacuum's workers would be counted as the CPU time of whichever side was running.
_SERVER_SETTINGS = {"shared_buffers": "512MB", "synchronous_commit": "off", "autovacuum": "off"}
_POSITIVE = click.IntRange(min=1)
Turn = Callable[[], tuple[float, int]]
"""Runs once, and returns the calls a second and how many calls it made."""


@dataclass(frozen=True)
class Run:
    per_second: float
    cpu_microseconds: float


def _under_pgbench(workload: Workload, bench: Bench, _: Path | None) -> Turn:
    variables = workload.prepare(bench)

    def turn() -> tuple[float, int]:
        done = bench.pgbench(workload.script, None, False, **variables)
        return done.per_second * workload.calls, done.passes * workload.calls

    return turn


def _through_middleware(bench: Bench, package: Path | None, **terms: Any) -> Turn:
    metered_customers(bench)
    bench.set_default("synchronous_commit", "on")

    def turn() -> tuple[float, int]:
        traffic = load.run(Terms("pgweir", bench.dsn, bench.options.seconds, **terms), package)
        return traffic.per_second, traffic.served

    return turn


_BY_NAME: dict[str, Callable[[Bench, Path | None], Turn]] = {
    "web": partial(_through_middleware, owners=OWNERS),
    "web-hot": partial(_through_middleware, owners=1),
    "web-shared": partial(_through_middleware, owners=OWNERS, shares_tokens=True),
    **{workload.name: partial(_under_pgbench, workload) for workload in WORKLOADS},
}


@contextmanager
def released_bench(options: Options, package: Path) -> Iterator[Bench]:
    """A scratch database that this package has installed."""
    name = f"released_{secrets.token_hex(6)}"
    dsn = make_conninfo(options.server, dbname=name)
    with connect(options.server) as server:
        server.execute(f"create database {name}".encode())
        try:
            environment = os.environ | {"PYTHONPATH": str(package), "PGWEIR_DSN": dsn}
            subprocess.check_output([sys.executable, "-m", "pgweir", "migrate"], env=environment)
            with connect(dsn) as db:
                yield Bench(options, dsn, db)
        finally:
            server.execute(f"drop database {name} with (force)".encode())


def postmaster(cluster: Cluster) -> psutil.Process:
    """The parent of all the server's processes."""
    return psutil.Process(int((cluster.data / "postmaster.pid").read_text().split()[0]))


def _cpu_of_ended_backends(server: psutil.Process) -> float:
    """In seconds. Linux adds a child's time to its parent's figures once the child has ended."""
    times = server.cpu_times()
    return float(times.children_user + times.children_system)


def _run(server: psutil.Process, bench: Bench, turn: Turn) -> Run:
    bench.run("vacuum analyze")
    others, before = set(server.children()), _cpu_of_ended_backends(server)
    per_second, calls = turn()
    psutil.wait_procs(set(server.children()) - others, timeout=10)
    return Run(per_second, 1e6 * (_cpu_of_ended_backends(server) - before) / calls)


def _describe(released: Run, current: Run) -> str:
    return (
        f"{released.per_second:,.0f} -> {current.per_second:,.0f} calls/s "
        f"({current.per_second / released.per_second:.2f}x), server CPU "
        f"{released.cpu_microseconds:,.0f} -> {current.cpu_microseconds:,.0f} us a call "
        f"({released.cpu_microseconds / current.cpu_microseconds:.2f}x)"
    )


def _median(runs: list[Run]) -> Run:
    return Run(median(r.per_second for r in runs), median(r.cpu_microseconds for r in runs))


def _compare(cluster: Cluster, options: Options, package: Path, name: str) -> None:
    server = postmaster(cluster)
    with released_bench(options, package) as old, new_bench(options, durable=False) as new:
        old_turn, new_turn = _BY_NAME[name](old, package), _BY_NAME[name](new, None)
        released, current = [], []
        for number in range(1, options.rounds + 1):
            released.append(_run(server, old, old_turn))
            current.append(_run(server, new, new_turn))
            click.echo(f"{name} {number}: {_describe(released[-1], current[-1])}")
        click.echo(f"{name} median: {_describe(_median(released), _median(current))}")
        new.discard_jobs()


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(_BY_NAME)))
@click.option("--clients", type=click.IntRange(1, 100), default=1, help="For pgbench.")
@click.option("--duration", "seconds", type=_POSITIVE, default=3, help="Seconds for each run.")
@click.option("--rounds", type=_POSITIVE, default=3, help="Runs of each side.")
@click.option("--scale", type=click.FloatRange(0, 10), default=1.0, help="Of the data's sizes.")
def main(names: tuple[str, ...], **chosen: Any) -> None:
    """Runs the named workloads, by default all, on the last release and this checkout by turns.

    Each line reads `released -> current`, and a ratio above 1 is a gain. On a busy machine the
    server's CPU time is steadier than the throughput. Needs Linux, and the git history.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Cluster(_SERVER_SETTINGS) as cluster, TemporaryDirectory() as folder:
        package = unpack_release(json.loads(RELEASES.read_text())[-1]["commit"], Path(folder))
        options = Options(cluster.dsn(), isolation="read committed", **chosen)
        for name in names or _BY_NAME:
            _compare(cluster, options, package, name)


if __name__ == "__main__":
    main()
