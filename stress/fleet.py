"""The programs of a run, and the ways by which they reach the database."""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

from stress import world
from stress.processes import Pooler, Process
from stress.relay import Relay, listen_at
from stress.servers import Pair

_PYTHON = [sys.executable, "-m"]
_WORKER = [*_PYTHON, "pgweir", "worker", "stress.jobs:jobs", "--lease=3", "--processes=2"]
_SITE = [*_PYTHON, "uvicorn", "stress.site:app", "--timeout-graceful-shutdown=1", "--no-access-log"]
_WORKER_IS_UP, _SITE_IS_UP = " runs ", "Uvicorn running"
_MOST_MISHAPS = 20


class Fleet(ExitStack):
    """Leaving its `with` block kills every process that it started."""

    def __init__(self, servers: Pair, folder: Path, dice: Random) -> None:
        super().__init__()
        self._servers, self._folder, self._dice = servers, folder, dice
        self._started = 0
        self.journal = folder / "journal"
        self.clients: list[Process] = []
        self.workers: list[Process] = []
        self.sites: dict[str, Process] = {}
        self._readers: list[Process] = []  # These are spared, since they are the witnesses.
        self.mishaps: Counter[str] = Counter()
        self.pooler = Pooler(servers.primary, folder / "pooler.log")
        self.callback(self.pooler.kill)
        self.relay = Relay(servers, folder)
        self.callback(self.relay.close)

    def start_old_client(self) -> None:
        """Starts the one program that was written for format 2."""
        self.clients.append(self._start_client("old", self._servers.dsn()))

    def start_new_programs(self) -> None:
        """Those behind the relay, and the web servers, have short timeouts."""
        for name, dsn in zip(world.SITES, (self.relay.dsn, self.pooler.dsn), strict=True):
            self.sites[name] = self._start_site(name, dsn)
        for dsn in (self._servers.dsn(), self.pooler.dsn):
            self.clients += [self._start_client("threads", dsn), self._start_client("tasks", dsn)]
            self.workers.append(self._start(_WORKER, dsn))
        self.clients.append(self._start_client("billing", self.relay.dsn))
        self._readers.append(self._start_client("readers", self._servers.dsn(), niceness=0))

    def stop_load(self) -> None:
        """Shuts the clients and the web servers down. The workers go on."""
        load = self._load()
        self.clients, self._readers, self.sites = [], [], {}
        with ThreadPoolExecutor(len(load)) as threads:
            list(threads.map(Process.shut_down, load))

    def is_up(self) -> bool:
        """Whether the pooler, the workers and the web servers have all finished starting."""
        return (
            self.pooler.has_logged("process up")
            and all(worker.has_logged(_WORKER_IS_UP) for worker in self.workers)
            and all(site.has_logged(_SITE_IS_UP) for site in self.sites.values())
        )

    def check(self) -> None:
        """A process that ends by itself ends the run, unless pgweir is not to blame.

        PgBouncer can crash when a client is killed in the middle of a cancel request. And a worker
        that cannot reach the server as it starts takes its DSN for a wrong one, and exits.
        """
        if self.pooler.has_ended():
            self._forgive(self.pooler, "pooler crashed by itself")
        for worker in self.workers:
            if worker.has_ended():
                if worker.has_logged(_WORKER_IS_UP):
                    worker.require_alive()
                self._forgive(worker, "worker could not start")
        for process in self._load():
            process.require_alive()

    def _load(self) -> list[Process]:
        return [*self.clients, *self._readers, *self.sites.values()]

    def _forgive(self, process: Process, mishap: str) -> None:
        self.mishaps[mishap] += 1
        if self.mishaps[mishap] > _MOST_MISHAPS:
            process.require_alive()
        process.kill_and_replace()

    def _start_client(self, module: str, dsn: str, niceness: int = 7) -> Process:
        # Most clients take all the CPU time they can get, which would leave the workers behind.
        python = ["nice", "-n", str(niceness), "env", "PGAPPNAME=client", *_PYTHON]
        arguments = str(self.journal), str(self._dice.random())
        return self._start([*python, f"stress.clients.{module}", *arguments], dsn)

    def _start_site(self, name: str, dsn: str) -> Process:
        """Its socket outlives it, so that requests wait for its successor."""
        listener = self.enter_context(listen_at(self._folder / name)).fileno()
        command = ["env", f"STRESS_SITE={name}", *_SITE, "--ws=none", f"--fd={listener}"]
        return self._start(command, dsn, pass_fds=[listener])

    def _start(self, command: list[str], dsn: str, **options: Any) -> Process:
        self._started += 1
        log = self._folder / f"{self._started}.log"
        variables = {"PGWEIR_DSN": dsn, "STRESS_FOLDER": str(self._folder)}
        process = Process(command, log, env=os.environ | variables, **options)
        self.callback(process.kill)
        return process
