"""The course of a run: old clients, an upgrade under their load, and then fault after fault."""

import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import click

from pgweir import WeirError
from pgweir.db.dsn import connect
from pgweir.schema import migrate
from pgweir.schema.scripts import step_files
from stress.broken_locks import break_lock
from stress.clients import old, tasks, threads
from stress.journal import Counts
from stress.processes import Pooler, Process
from stress.servers import Pair

_HERE = Path(__file__).parent
_KINDS = [*old.mix.kinds, *threads.mix.kinds, *tasks.mix.kinds]
_PYTHON = [sys.executable, "-m"]
_WORKER = [*_PYTHON, "pgweir", "worker", "stress.jobs:jobs", "--lease=3", "--processes=2"]
_WORKER_IS_UP = " runs "
_MOST_MISHAPS = 20

# A killed client's last statement goes on, and may yet enqueue a job.
_CLIENTS_HAVE_GONE = b"""
    select not exists (
      select from pg_stat_activity where application_name = 'client' and state <> 'idle')"""
_QUEUE_IS_DRAINED = b"""
    select exists (select from runs where job = 'tick') and not exists (
      select from weir.jobs where status in ('pending', 'running') and job <> 'tick')"""


def faults_for(crashes: int) -> list[str]:
    """Four kills lead up to each crash, and every second crash ends in a failover."""
    kills = ["worker killed", "client killed", "backends killed", "pooler killed"]
    endings = ["crash and recovery", "crash and failover"]
    return [fault for number in range(crashes) for fault in [*kills, endings[number % 2]]]


class Storm(ExitStack):
    """Drives one run. Leaving its `with` block kills every process that it started."""

    def __init__(self, servers: Pair, folder: Path, seed: int, seconds: float) -> None:
        super().__init__()
        self._servers, self._folder, self._dice = servers, folder, random.Random(seed)
        self._deadline = time.monotonic() + seconds
        self._clients: list[Process] = []
        self._workers: list[Process] = []
        self.journal = folder / "journal"
        self.counts = Counts(self.enter_context(self.journal.open("w+b")))
        self.faults: Counter[str] = Counter()
        self._pooler = Pooler(servers.primary, folder / "pooler.log")
        self.callback(self._pooler.kill)

    def begin_on_format_1(self) -> None:
        """Installs the first migration alone, and starts the clients that were written for it."""
        self._run(step_files()[1].read_bytes())
        self._run((_HERE / "schema.sql").read_bytes())
        self._start(self._clients, self._client("old"), self._servers.dsn())

    def upgrade(self, broken_locks: Iterable[str]) -> None:
        """Migrates under load, and starts each new program twice: direct, and behind the pooler."""
        self._wait_until(self._are_all_up)
        self._wait_until(self._has_migrated)
        self._run((_HERE / "plans.sql").read_bytes())
        with connect(self._servers.dsn()) as db:
            for lock in broken_locks:
                break_lock(db, lock)
        for dsn in (self._servers.dsn(), self._pooler.dsn):
            self._start(self._clients, self._client("threads"), dsn)
            self._start(self._clients, self._client("tasks"), dsn)
            self._start(self._workers, _WORKER, dsn)

    def strike(self, fault: str) -> None:
        """Causes one of the faults of `faults_for`, and replaces what it destroyed."""
        self._wait_until(self._are_all_up)
        self.faults[fault] += 1
        match fault:
            case "client killed":
                self._dice.choice(self._clients).kill_and_replace()
            case "worker killed":
                self._dice.choice(self._workers).kill_and_replace()
            case "backends killed":
                self._run(b"""
                    select pg_terminate_backend(pid) from (
                      select pid from pg_stat_activity
                      where backend_type = 'client backend' and pid <> pg_backend_pid()
                      order by state = 'idle' limit 2) busiest""")
            case "pooler killed":
                self._pooler.kill_and_replace()
            case "crash and recovery":
                self._servers.crash_and_recover()
            case "crash and failover":
                self._servers.fail_over()
                # The pooler goes first, or it would send writes to the new standby.
                self._pooler.point_to(self._servers.primary)
                self._servers.add_standby()

    def wait_for_operations(self, total: int, at_least_more: int = 0) -> None:
        """Returns once the clients have had so many answers in all, and so many from now on."""
        self.counts.update()
        total = max(total, self.counts.answered() + at_least_more)
        self._wait_until(lambda: self.counts.answered() >= total)

    def wind_down(self) -> None:
        """Stops the clients once every kind of operation has had its turn, and drains the queue."""
        self._wait_until(lambda: all(map(self.counts.has_tried, _KINDS)))
        while self._clients:
            self._clients.pop().kill()
        self._wait_until(lambda: self._ask(_CLIENTS_HAVE_GONE))
        self._wait_until(lambda: self._ask(_QUEUE_IS_DRAINED))

    def _client(self, module: str) -> list[str]:
        # Clients take all the CPU time they can get, which would leave the workers behind.
        python = ["nice", "-n", "7", "env", "PGAPPNAME=client", *_PYTHON]
        return [*python, f"stress.clients.{module}", str(self.journal), str(self._dice.random())]

    def _start(self, group: list[Process], command: list[str], dsn: str) -> None:
        log = self._folder / f"{len(self._clients) + len(self._workers)}.log"
        variables = {"PGWEIR_DSN": dsn, "STRESS_LOCK": str(self._folder / "lock")}
        group.append(Process(command, log, env=os.environ | variables))
        self.callback(group[-1].kill)

    def _are_all_up(self) -> bool:
        has_started = [worker.has_logged(_WORKER_IS_UP) for worker in self._workers]
        return all(has_started) and self._pooler.has_logged("process up")

    def _has_migrated(self) -> bool:
        try:
            migrate(self._servers.dsn())
        except WeirError as error:
            if error.code != "lock_timeout":
                raise
            self.faults["upgrade gave way"] += 1
            return False
        self.faults["upgrade"] += 1
        return True

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            self.counts.update()
            self._check_processes()
            if condition():
                return
            if time.monotonic() > self._deadline:
                raise click.ClickException(f"out of time, after {dict(self.counts.by_outcome)}")
            time.sleep(0.05)

    def _check_processes(self) -> None:
        """A process that ends by itself ends the run, unless pgweir is not to blame.

        PgBouncer can crash when a client is killed in the middle of a cancel request. And a worker
        that cannot reach the server as it starts takes its DSN for a wrong one, and exits.
        """
        if self._pooler.has_ended():
            self._forgive(self._pooler, "pooler crashed by itself")
        for worker in self._workers:
            if worker.has_ended():
                if worker.has_logged(_WORKER_IS_UP):
                    worker.require_alive()
                self._forgive(worker, "worker could not start")
        for client in self._clients:
            client.require_alive()

    def _forgive(self, process: Process, mishap: str) -> None:
        self.faults[mishap] += 1
        if self.faults[mishap] > _MOST_MISHAPS:
            process.require_alive()
        process.kill_and_replace()

    def _ask(self, question: bytes) -> bool:
        with connect(self._servers.dsn()) as db:
            return bool(db.execute(question).fetchall()[0][0])

    def _run(self, script: bytes) -> None:
        with connect(self._servers.dsn()) as db:
            db.execute(script)
