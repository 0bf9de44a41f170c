"""Measures the workloads beside the last release, on one server: `python -m bench.release`."""

import signal
from dataclasses import dataclass
from statistics import median
from typing import Any

import click
import psutil

from bench.harness import Bench, Options, new_bench, released_bench
from bench.workloads import WORKLOADS, Variables, Workload
from pgweir.cluster import Cluster

# Autovacuum's workers would be counted as the CPU time of whichever side was running.
_SERVER_SETTINGS = {"shared_buffers": "512MB", "synchronous_commit": "off", "autovacuum": "off"}
_BY_NAME = {workload.name: workload for workload in WORKLOADS}
_POSITIVE = click.IntRange(min=1)


@dataclass(frozen=True)
class Run:
    per_second: float
    cpu_microseconds: float


def postmaster(cluster: Cluster) -> psutil.Process:
    """The parent of all the server's processes."""
    return psutil.Process(int((cluster.data / "postmaster.pid").read_text().split()[0]))


def _cpu_of_ended_backends(server: psutil.Process) -> float:
    """In seconds. Linux adds a child's time to its parent's figures once the child has ended."""
    times = server.cpu_times()
    return float(times.children_user + times.children_system)


def _run(server: psutil.Process, bench: Bench, workload: Workload, variables: Variables) -> Run:
    bench.run("vacuum analyze")
    others, before = set(server.children()), _cpu_of_ended_backends(server)
    load = bench.pgbench(workload.script, None, False, **variables)
    psutil.wait_procs(set(server.children()) - others, timeout=10)
    seconds = _cpu_of_ended_backends(server) - before
    return Run(load.per_second * workload.calls, 1e6 * seconds / (load.passes * workload.calls))


def _describe(released: Run, current: Run) -> str:
    return (
        f"{released.per_second:,.0f} -> {current.per_second:,.0f} calls/s "
        f"({current.per_second / released.per_second:.2f}x), server CPU "
        f"{released.cpu_microseconds:,.0f} -> {current.cpu_microseconds:,.0f} us a call "
        f"({released.cpu_microseconds / current.cpu_microseconds:.2f}x)"
    )


def _median(runs: list[Run]) -> Run:
    return Run(median(r.per_second for r in runs), median(r.cpu_microseconds for r in runs))


def _compare(cluster: Cluster, options: Options, workload: Workload) -> None:
    server = postmaster(cluster)
    with released_bench(options) as old, new_bench(options, durable=False) as new:
        old_variables, new_variables = workload.prepare(old), workload.prepare(new)
        released, current = [], []
        for number in range(1, options.rounds + 1):
            released.append(_run(server, old, workload, old_variables))
            current.append(_run(server, new, workload, new_variables))
            click.echo(f"{workload.name} {number}: {_describe(released[-1], current[-1])}")
        click.echo(f"{workload.name} median: {_describe(_median(released), _median(current))}")
        new.discard_jobs()


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(_BY_NAME)))
@click.option("--clients", type=click.IntRange(1, 100), default=1, help="For pgbench.")
@click.option("--duration", "seconds", type=_POSITIVE, default=3, help="Seconds for each run.")
@click.option("--rounds", type=_POSITIVE, default=3, help="Runs of each side.")
@click.option("--scale", type=click.FloatRange(0, 10), default=1.0, help="Of the data's sizes.")
def main(names: tuple[str, ...], **chosen: Any) -> None:
    """Runs the named workloads, by default all, on the last release and this schema by turns.

    Each line reads `released -> current`, and a ratio above 1 is a gain. On a busy machine the
    server's CPU time is steadier than the throughput. Needs Linux.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Cluster(_SERVER_SETTINGS) as cluster:
        options = Options(cluster.dsn(), isolation="read committed", **chosen)
        for name in names or _BY_NAME:
            _compare(cluster, options, _BY_NAME[name])


if __name__ == "__main__":
    main()
