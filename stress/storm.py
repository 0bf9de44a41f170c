"""The course of a run: an old client, an upgrade under its load, and then fault after fault."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from random import Random

import click

from pgweir import WeirError
from pgweir.db.dsn import connect
from pgweir.schema import migrate
from pgweir.schema.scripts import step_files
from stress.clients import billing, old, readers, tasks, threads
from stress.faults import Faults
from stress.fleet import Fleet
from stress.journal import Counts
from stress.sabotage import sabotage
from stress.servers import Pair

_HERE = Path(__file__).parent
_KINDS = [kind for client in (old, threads, tasks, billing, readers) for kind in client.mix.kinds]

# A killed client's last statement goes on, and may yet enqueue a job.
_CLIENTS_HAVE_GONE = """
    select not exists (
      select from pg_stat_activity where application_name = 'client' and state <> 'idle')"""
_QUEUE_IS_DRAINED = """
    select exists (select from runs where job = 'tick') and not exists (
      select from weir.jobs where status in ('pending', 'running') and job <> 'tick')"""
_REPORTS_ARE_CHARGED = """
    select not exists (select from weir_private.usage_reports where owner like 'viewer:%')"""


class Storm(ExitStack):
    """Drives one run. Leaving its `with` block kills every process that it started."""

    def __init__(self, servers: Pair, folder: Path, seed: int, seconds: float) -> None:
        super().__init__()
        dice = Random(seed)
        self._servers, self._deadline = servers, time.monotonic() + seconds
        self.fleet = self.enter_context(Fleet(servers, folder, dice))
        self._faults = Faults(servers, self.fleet, dice, self._wait_until)
        self.counts = Counts(self.enter_context(self.fleet.journal.open("w+b")))
        self.events: Counter[str] = Counter()

    def begin_on_format_2(self) -> None:
        """Installs that release's migrations, and starts the client that was written for it."""
        for script in (step_files()[1], step_files()[2], _HERE / "schema.sql", _HERE / "plans.sql"):
            self._servers.run(script.read_text())
        self.fleet.start_old_client()

    def upgrade(self, sabotaged: Iterable[str]) -> None:
        """Migrates under load, and starts the programs that need the new schema."""
        self._wait_until(self.fleet.is_up)
        self._wait_until(self._has_migrated)
        self._servers.run((_HERE / "billing.sql").read_text())
        with connect(self._servers.dsn()) as db:
            for part in sabotaged:
                sabotage(db, part)
        self.fleet.start_new_programs()

    def strike(self, fault: str) -> None:
        """Causes one of the faults of `faults_for`."""
        self._faults.cause(fault)
        self.events[fault] += 1

    def wait_for_operations(self, total: int, at_least_more: int = 0) -> None:
        """Returns once the clients have had so many answers in all, and so many from now on."""
        self.counts.update()
        total = max(total, self.counts.answered() + at_least_more)
        self._wait_until(lambda: self.counts.answered() >= total)

    def wind_down(self) -> None:
        """Stops the load once every kind of operation has had its turn, and lets the rest end."""
        self._wait_until(lambda: all(map(self.counts.has_tried, _KINDS)))
        self.fleet.stop_load()
        self._wait_until(lambda: self._servers.ask(_CLIENTS_HAVE_GONE))
        self._wait_until(lambda: self._servers.ask(_QUEUE_IS_DRAINED))
        self._wait_until(lambda: self._servers.ask(_REPORTS_ARE_CHARGED))

    def _has_migrated(self) -> bool:
        try:
            migrate(self._servers.dsn())
        except WeirError as error:
            if error.code != "lock_timeout":
                raise
            self.events["upgrade gave way"] += 1
            return False
        self.events["upgrade"] += 1
        return True

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            self.counts.update()
            self.fleet.check()
            if condition():
                return
            if time.monotonic() > self._deadline:
                raise click.ClickException(f"out of time, after {dict(self.counts.by_outcome)}")
            time.sleep(0.05)
