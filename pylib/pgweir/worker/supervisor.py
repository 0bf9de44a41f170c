"""The worker's main process. It runs no job itself, so it can always renew, and always kill."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Coroutine
from typing import Any

from pgweir.db.greeting import is_direct_async
from pgweir.errors import WeirError
from pgweir.middleware.overlap import RENEWALS_PER_TTL
from pgweir.middleware.pipeline import best_effort
from pgweir.worker.feeder import Feeder
from pgweir.worker.outcomes import Outcome
from pgweir.worker.queue import Queue
from pgweir.worker.reporter import Reporter
from pgweir.worker.runs import RELEASED, HeldLease, Run
from pgweir.worker.settings import Settings
from pgweir.worker.slot import Slot
from pgweir.worker.waiting import outage_tolerated

log = logging.getLogger("pgweir.worker")
_TICK_SECONDS = 0.05
_SWEEP_SECONDS = 2
_LAST_REPORT_SECONDS = 3


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        jobs = settings.load_jobs()
        self._weir = jobs.async_weir
        self._name = f"{socket.gethostname()[:200]}:{os.getpid()}:{secrets.token_hex(3)}"
        self._queue = Queue(self._weir, self._name, settings.lease, settings.queues)
        self._reporter = Reporter(jobs, self._queue, self.has_room)
        self._names = list(jobs.registered)
        self._solo, self._concurrent = self._feeders = [
            Feeder(
                settings,
                [job for job in jobs.registered.values() if job.pipeline.is_async == is_async],
                self._queue,
                self._reporter,
                self._in_hand,
            )
            for is_async in (False, True)
        ]
        self._tasks = asyncio.TaskGroup()
        self._give_up_at: float | None = None

    async def run(self) -> None:
        for ending in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(ending, self._on_signal)
        async with self._weir:
            await self._queue.seconds_to_next_job(self._names)  # fails on a bad DSN, schema or role
            for feeder in self._feeders:
                await self._queue.check_defaults(feeder.defaults)
            log.info("worker %s runs %s", self._name, ", ".join(self._names))
            try:
                async with self._tasks:
                    await self._work()
            except* WeirError as errors:
                raise errors.exceptions[0] from None
        log.info("worker %s has stopped", self._name)

    async def _work(self) -> None:
        chores = [self._tasks.create_task(chore) for chore in self._chores()]
        for feeder in self._feeders:
            for _ in range(self._settings.processes if feeder.names else 0):
                self._add_slot(feeder)
        feeding = [self._tasks.create_task(feeder.feed()) for feeder in self._feeders]

        while not (all(task.done() for task in feeding) and self._is_drained()):
            if self._give_up_at and time.monotonic() > self._give_up_at:
                break
            await asyncio.sleep(_TICK_SECONDS)
            for slot in self._slots():
                slot.police(time.monotonic())
        for task in chores + feeding:
            task.cancel()
        for slot in self._slots():
            slot.stop()

    def _chores(self) -> list[Coroutine[Any, Any, None]]:
        optional = [
            (self._settings.listen is not False, self._listen),
            (self._settings.sweep, self._sweep),
            (self._settings.until_empty, self._stop_when_empty),
        ]
        always = [self._renew(), self._reporter.report_forever(), self._reporter.label_forever()]
        return always + [chore() for wanted, chore in optional if wanted]

    def _add_slot(self, feeder: Feeder) -> None:
        feeder.slots.append(Slot(self._settings, feeder is self._concurrent, self))
        self._tasks.create_task(feeder.slots[-1].keep_alive())

    def _slots(self) -> list[Slot]:
        return self._solo.slots + self._concurrent.slots

    def _in_hand(self) -> list[Run]:
        unreported = [run for run, _ in self._reporter.unreported]
        return self._solo.runs() + self._concurrent.runs() + unreported

    def _is_drained(self) -> bool:
        for feeder in self._feeders:
            while feeder.waiting:
                self.ended(feeder.waiting.pop(), RELEASED)
        return not self._in_hand()

    def ended(self, run: Run, outcome: Outcome) -> None:
        self._reporter.add(run, outcome)

    def suspect(self, run: Run) -> None:
        """One of several jobs ended their shared process. Each runs again alone, to show which."""
        # The dead run still holds its keys. A recovered job waits for them, and is not skipped.
        run.claim["recovered"] = True
        run.leases = {}
        self._solo.waiting.append(run)
        if not self._solo.slots:
            self._add_slot(self._solo)
        self.has_room()

    def has_room(self) -> None:
        for feeder in self._feeders:
            feeder.wake.set()

    def _on_signal(self) -> None:
        if not self._solo.stopping:
            log.info("finishing the jobs in hand; signal again to put them back and stop now")
            self._stop_claiming()
            return
        self._give_up_at = time.monotonic() + _LAST_REPORT_SECONDS
        for slot in self._slots():
            slot.kill({})

    def _stop_claiming(self) -> None:
        for feeder in self._feeders:
            feeder.stopping = True
        self.has_room()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            runs = self._in_hand()
            leases = [lease for run in runs for lease in run.leases.values() if not lease.lost_at]
            now = time.monotonic()
            held: list[Run | HeldLease] = [*(run for run in runs if not run.lost), *leases]
            if any(now > item.since + item.ttl / RENEWALS_PER_TTL for item in held):
                async with outage_tolerated("renew claims"):
                    await self._renew_all(runs, leases, now)

    async def _renew_all(self, runs: list[Run], leases: list[HeldLease], now: float) -> None:
        async def renew_lease(lease: HeldLease) -> None:
            if await self._weir.lease(lease.key, f"{lease.ttl:f} seconds").renew(lease.token):
                lease.since = now
            else:
                lease.lost_at = time.monotonic()

        kept = set(await self._queue.renew([run.fence for run in runs]))
        for run in runs:
            run.since, run.lost = now, run.job_id not in kept
        await asyncio.gather(*map(renew_lease, leases))
        for slot in self._slots():
            slot.send("renewed", now)

    async def _listen(self) -> None:
        while True:
            async with outage_tolerated("listen for jobs"), await self._weir.connect() as line:
                # Through a pooler, LISTEN would stay behind on a connection that others share.
                if not (self._settings.listen or await is_direct_async(line)):
                    log.info("connected through a pooler, so polling for jobs")
                    return
                await line.execute("listen weir_jobs")
                self.has_room()
                async for _ in line.notifies():
                    self.has_room()

    async def _sweep(self) -> None:
        while True:
            with best_effort("sweep"):  # nothing that a schedule does may stop the jobs
                while await self._weir.sweep_step():
                    pass
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _stop_when_empty(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if not self._in_hand() and all(f.is_idle or not f.names for f in self._feeders):
                async with outage_tolerated("look for jobs"):
                    if not await self._queue.has_jobs(self._names):
                        self._stop_claiming()
