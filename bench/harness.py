"""What every benchmark shares: a database, pgbench, a timed loop, and the way two sides compare."""

import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgweir.cluster import find_binaries, scratch_database
from pgweir.db.dsn import connect

Side = Callable[[], float]
"""Runs once, and returns operations a second."""
SCRIPTS = Path(__file__).parent / "scripts"

INVARIANTS = {
    "the ledger does not add up": "select from weir.verify_credits()",
    "a wallet went under": "select from weir.credit_entries group by owner having sum(amount) < 0",
    "a budget was passed": "select from weir.credit_budgets where used > max",
    "usage went unpaid": "select from weir.unpaid_usage",
    "a quota was passed": "select from weir.quota_usage where used > max",
    "a job did not complete": "select from weir.jobs where status <> 'completed'",
}


@dataclass(frozen=True)
class Options:
    server: str = field(repr=False)
    clients: int
    seconds: int
    isolation: str
    rounds: int
    scale: float


@dataclass(frozen=True)
class Load:
    per_second: float
    retries: int
    passes: int
    p50_ms: float = 0
    p99_ms: float = 0


class Bench:
    """One scratch database."""

    def __init__(self, options: Options, dsn: str, db: psycopg.Connection[Any]) -> None:
        self.options, self.dsn, self.db = options, dsn, db
        self.notes: dict[str, float] = {}

    def sized(self, count: int) -> int:
        return max(int(count * self.options.scale), 200)

    def run(self, sql: str, *arguments: object) -> Any:
        """Returns the first value, if the statement has one."""
        cursor = self.db.execute(sql.encode(), arguments or None)
        row = cursor.fetchone() if cursor.description else None
        return row[0] if row else None

    def set_default(self, name: str, value: str) -> None:
        self.run(f"alter database {self.db.info.dbname} set {name} = '{value}'")

    def discard_jobs(self) -> None:
        """For runs without a worker, since a job that is left over would count as a fault."""
        self.run("delete from weir_private.jobs")

    def pgbench(
        self, script: str, clients: int | None = None, latencies: bool = False, **variables: object
    ) -> Load:
        clients = clients or self.options.clients
        defines = [
            f"-D{name}={value}"
            for name, value in {"prefix": "user:", **variables, "clients": clients}.items()
        ]
        parts = conninfo_to_dict(self.dsn)
        secret = {"PGPASSWORD": str(parts.pop("password"))} if "password" in parts else {}
        with tempfile.TemporaryDirectory() as logs:
            done = subprocess.run(
                [
                    *(find_binaries() / "pgbench", "-n", "-Mprepared", "--max-tries=1000"),
                    *(f"-c{clients}", f"-j{min(clients, 2)}", f"-T{self.options.seconds}"),
                    *(["--log", f"--log-prefix={logs}/log"] if latencies else []),
                    *(f"-f{SCRIPTS / script}.sql", *defines, make_conninfo("", **parts)),
                ],
                env=os.environ | secret,
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise click.ClickException(f"pgbench failed: {done.stderr}")
            percentiles = _percentiles(Path(logs)) if latencies else ()
        figures = dict(re.findall(r"(tps|retries|processed)\W+([\d.]+)", done.stdout))
        retries, passes = int(figures["retries"]), int(figures["processed"])
        return Load(float(figures["tps"]), retries, passes, *percentiles)

    def looping(self, operation: Callable[[int], object]) -> Side:
        """One Python client, calling as fast as it can with 0, 1, 2..."""
        calls = 0

        def side() -> float:
            nonlocal calls
            first, start = calls, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < self.options.seconds:
                operation(calls)
                calls += 1
            return (calls - first) / elapsed

        return side


def _percentiles(logs: Path) -> tuple[float, float]:
    fields = (line.split()[2] for log in logs.iterdir() for line in log.read_text().splitlines())
    cuts = statistics.quantiles([int(field) / 1000 for field in fields if field.isdigit()], n=100)
    return cuts[49], cuts[98]


@contextmanager
def new_bench(options: Options, durable: bool) -> Iterator[Bench]:
    """Afterwards, checks the invariants on whatever was written."""
    with scratch_database(options.server) as dsn, connect(dsn) as db:
        bench = Bench(options, dsn, db)
        bench.set_default("synchronous_commit", "on" if durable else "off")
        bench.set_default("default_transaction_isolation", options.isolation)
        yield bench
        for fault, query in INVARIANTS.items():
            if bench.run(f"select exists ({query})"):
                raise click.ClickException(fault)


class MissingPeer(Exception):
    """A program that a comparison needs is not installed."""


@dataclass(frozen=True)
class Comparison:
    name: str
    work: str
    against: str
    sides: Callable[[Bench], AbstractContextManager[tuple[Side, Side]]]
    durable: bool = True


@dataclass(frozen=True)
class Result:
    name: str
    work: str
    against: str
    durable: bool
    ours: list[float]
    theirs: list[float]
    notes: dict[str, float]

    @property
    def ratio(self) -> float:
        return statistics.median(a / b for a, b in zip(self.ours, self.theirs, strict=True))


def compare(c: Comparison, options: Options) -> Result:
    """A warm-up and ANALYZE, then the two sides by turns."""
    with new_bench(options, c.durable) as bench, c.sides(bench) as (ours, theirs):
        bench.run("vacuum analyze")
        ours(), theirs()
        bench.run("analyze")
        rounds = [(ours(), theirs()) for _ in range(options.rounds)]
    rates = [list(side) for side in zip(*rounds, strict=True)]
    return Result(c.name, c.work, c.against, c.durable, rates[0], rates[1], bench.notes)
