"""Runs the workload on a private server while it kills what it started, then audits the tables."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import click

from pgweir.cli.output import print_table, progress
from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from pgweir.schema import migrate
from stress.audit import audit

_CLIENTS, _WORKERS, _KILLS_PER_CRASH = 4, 2, 3


class Fleet:
    """Processes of one kind. Any that ends is replaced; one that ended by itself is a fault."""

    def __init__(self, size: int, dsn: str, arguments: Callable[[int], list[str]]) -> None:
        self._dsn, self._arguments, self._numbers = dsn, arguments, count()
        self._processes = [self._start() for _ in range(size)]

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-m", *self._arguments(next(self._numbers))],
            env={**os.environ, "PGWEIR_DSN": self._dsn},
            stderr=subprocess.DEVNULL if os.environ.get("STRESS_LOG") is None else None,
        )

    def kill_one(self, dice: random.Random) -> None:
        victim = self._processes.pop(dice.randrange(len(self._processes)))
        victim.kill()
        victim.wait()
        self._processes.append(self._start())

    def require_alive(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                raise click.ClickException(f"{process.args!r} ended by itself; set STRESS_LOG=1")

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self._processes = []


class Storm:
    def __init__(self, cluster: Cluster, journal: Path, seed: int, seconds: int) -> None:
        self._cluster, self._journal, self._dice = cluster, journal, random.Random(seed)
        self._deadline = time.monotonic() + seconds
        dsn = cluster.dsn()
        worker = ["pgweir", "worker", "stress.jobs:jobs", "--lease=3", "--processes=2"]
        self.clients = Fleet(
            _CLIENTS, dsn, lambda n: ["stress.client", f"{seed}.{n}", str(journal)]
        )
        self.workers = Fleet(_WORKERS, dsn, lambda _: worker)
        self.faults: Counter[str] = Counter()

    def operations(self) -> int:
        return self._journal.read_bytes().count(b"\n")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.clients.require_alive()
            self.workers.require_alive()
            if time.monotonic() > self._deadline:
                raise click.ClickException("out of time")
            time.sleep(0.1)

    def strike(self, number: int) -> None:
        kind = ("client", "worker", "backend", "server")[number % (_KILLS_PER_CRASH + 1)]
        self.faults[kind] += 1
        if kind == "server":
            self._cluster.stop()
            self._cluster.start()
        elif kind == "backend":
            self._ask("""
                select count(pg_terminate_backend(pid)) from (
                  select pid from pg_stat_activity
                  where backend_type = 'client backend' and pid <> pg_backend_pid()
                  order by state = 'idle' limit 2) busiest""")
        else:
            (self.clients if kind == "client" else self.workers).kill_one(self._dice)

    def is_settled(self) -> bool:
        return not self._ask(
            "select count(*) from weir.jobs where status in ('pending', 'running')"
        )

    def _ask(self, query: str) -> int:
        with connect(self._cluster.dsn()) as db:
            return int(db.execute(query.encode()).fetchall()[0][0])


@click.command()
@click.option("--operations", default=100_000, show_default=True)
@click.option("--crashes", type=click.IntRange(min=1), default=20, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--seconds", default=1800, show_default=True, help="Give up after this long.")
def main(operations: int, crashes: int, seed: int, seconds: int) -> None:
    """Kill clients, workers and backends and crash the server under load, then audit."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster({"deadlock_timeout": "50ms"}))
        journal = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
        os.environ["STRESS_LOCK"] = stack.enter_context(tempfile.NamedTemporaryFile()).name
        migrate(cluster.dsn())
        with connect(cluster.dsn()) as db:
            db.execute(Path(__file__).with_name("schema.sql").read_bytes())

        storm = Storm(cluster, journal, seed, seconds)
        stack.callback(storm.workers.stop)
        stack.callback(storm.clients.stop)
        strikes = crashes * (_KILLS_PER_CRASH + 1)
        with progress() as bar:
            for number in bar.track(range(strikes), description="Faults"):
                due = operations * (number + 1) // strikes
                storm.wait_until(lambda: storm.operations() >= due)  # noqa: B023
                storm.strike(number)
        storm.clients.stop()
        storm.wait_until(storm.is_settled)

        with connect(cluster.dsn()) as db:
            violations = audit(db, journal)
            ended = db.execute("select job || ' ' || status, count(*) from weir.jobs group by 1")
            jobs = dict(sorted(ended.fetchall()))
        answers = Counter(
            line.split("\t")[0].split(":")[0] for line in journal.read_text().splitlines()
        )

    click.echo(f"{answers.total()} operations: {dict(answers)}")
    click.echo(f"Jobs: {jobs}\nKilled: {dict(storm.faults)}\n")
    print_table(["check", "violations"], violations.items())
    raise SystemExit(any(violations.values()))


if __name__ == "__main__":
    main()
