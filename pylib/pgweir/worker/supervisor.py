"""The worker's main process. It runs no job itself, so it can always renew, and always kill."""

import asyncio
import logging
import math
import os
import secrets
import signal
import socket
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

from pgweir.calls.group import executor_of
from pgweir.client import Calls
from pgweir.errors import WeirError
from pgweir.middleware.pipeline import best_effort
from pgweir.worker import messages
from pgweir.worker.burials import Announcer
from pgweir.worker.children import ChildProcess
from pgweir.worker.feeder import Feeder
from pgweir.worker.health import serve_probes
from pgweir.worker.periodic import declare, declare_forever, tick_forever
from pgweir.worker.queue import Queue
from pgweir.worker.renewals import Renewer
from pgweir.worker.reporter import Reporter
from pgweir.worker.runs import RELEASED, Run
from pgweir.worker.settings import Settings
from pgweir.worker.silence import Watchdog
from pgweir.worker.waiting import outage_tolerated

log = logging.getLogger("pgweir.worker")
_TICK_SECONDS = 0.05
_CANCEL_SECONDS = 0.5
_SWEEP_SECONDS = 2
_LAST_REPORT_SECONDS = 3


class Worker:
    """Starts and replaces the children, claims jobs for them, and kills those that overrun."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jobs = jobs = settings.load_jobs()
        # A third of a lease leaves time to reconnect and renew before any job must be killed.
        patience = min(max(settings.lease / 3, 2), 30)
        self._watchdog = Watchdog(executor_of(jobs.async_weir), patience, self._replace_children)
        self._weir = Calls(self._watchdog)
        self._name = f"{socket.gethostname()[:200]}:{os.getpid()}:{secrets.token_hex(3)}"
        self._queue = Queue(self._watchdog, self._name, settings.lease, settings.queues)
        self.reporter = Reporter(jobs, self._queue, self.has_room)
        self._names = list(jobs.registered)
        self._solo, self._concurrent = self._feeders = [
            Feeder(
                settings,
                [job for job in jobs.registered.values() if job.pipeline.is_async == is_async],
                self._queue,
                self.reporter,
                self._in_hand,
                is_async,
            )
            for is_async in (False, True)
        ]
        self._tasks = asyncio.TaskGroup()
        self._put_back_at = math.inf

    async def run(self) -> None:
        """Works until a signal comes, or with `until_empty` until no job is left."""
        async with self._jobs.async_weir, AsyncExitStack() as stack:
            await self._queue.jobs_to_stop()  # This fails on a bad DSN, schema or role.
            if self._settings.health:
                stack.callback((await serve_probes(self._settings.health, self._is_ready)).close)
            await declare(self._jobs, self._queue)
            for ending in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(ending, self._on_signal)
            log.info("worker %s runs %s", self._name, ", ".join(self._names))
            try:
                async with self._tasks:
                    await self._work()
            except* WeirError as errors:
                raise errors.exceptions[0] from None
        log.info("worker %s has stopped", self._name)

    async def _work(self) -> None:
        chores = [self._tasks.create_task(chore) for chore in self._chores()]
        announcer = Announcer(self._jobs, self._queue, self._weir)
        announcing = self._tasks.create_task(announcer.announce_until_stopped())
        for feeder in self._feeders:
            for _ in range(self._settings.processes if feeder.names else 0):
                self._add_child(feeder)
        feeding = [self._tasks.create_task(feeder.feed()) for feeder in self._feeders]

        while not (all(task.done() for task in feeding) and self._is_drained()):
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            if now > self._put_back_at + _LAST_REPORT_SECONDS:
                log.warning("stopping without an answer; any jobs in hand will return by lapsing")
                break
            for child in self._children():
                child.police(now)
                if now > self._put_back_at and child.runs:
                    child.kill({}, "the worker is shutting down")
        for task in chores + feeding:
            task.cancel()
        for child in self._children():
            child.stop()
        announcer.stop()
        await asyncio.wait([announcing], timeout=_LAST_REPORT_SECONDS)
        announcing.cancel()

    def _chores(self) -> list[Coroutine[Any, Any, None]]:
        renewer = Renewer(self._queue, self._weir, self._in_hand, self._tell_of_renewal)
        chores = [renewer.renew_forever(), renewer.wait_for_missed_forever()]
        chores += [self.reporter.report_forever(), self.reporter.label_forever()]
        chores += [tick_forever(self._jobs, self._queue), declare_forever(self._jobs, self._queue)]
        chores.append(self._stop_cancelled_jobs())
        if self._settings.sweep:
            chores.append(self._sweep())
        if self._settings.until_empty:
            chores.append(self._stop_when_empty())
        return chores

    def _add_child(self, feeder: Feeder) -> None:
        async def fill(child: ChildProcess) -> None:
            await child.keep_alive()
            feeder.children.remove(child)

        feeder.children.append(ChildProcess(self._settings, feeder.concurrent, self))
        self._tasks.create_task(fill(feeder.children[-1]))

    def replace(self, child: ChildProcess) -> None:
        feeder = self._concurrent if child.concurrent else self._solo
        if not feeder.stopping:
            self._add_child(feeder)

    def _replace_children(self) -> None:
        """After a failover their connections are as useless as the supervisor's were."""
        for child in self._children():
            child.retire()

    def _is_ready(self) -> bool:
        quiet_seconds = time.monotonic() - self._watchdog.answered_at
        return quiet_seconds < self._settings.lease + self._settings.poll and all(
            not feeder.stopping and any(child.is_ready for child in feeder.children)
            for feeder in self._feeders
            if feeder.names
        )

    def _children(self) -> list[ChildProcess]:
        return self._solo.children + self._concurrent.children

    def _in_hand(self) -> list[Run]:
        unreported = [run for run, _ in self.reporter.unreported]
        return self._solo.runs() + self._concurrent.runs() + unreported

    def _is_drained(self) -> bool:
        for feeder in self._feeders:
            while feeder.waiting:
                self.reporter.add(feeder.waiting.pop(), RELEASED)
        return not self._in_hand()

    def suspect(self, run: Run) -> None:
        """One of several jobs ended their shared process. Each runs again alone, to show which."""
        # The dead run still holds its keys. A recovered job waits for them, and is not skipped.
        run.claim["recovered"] = True
        run.leases = {}
        self._solo.waiting.append(run)
        if not self._solo.children:
            self._add_child(self._solo)
        self.has_room()

    def has_room(self) -> None:
        for feeder in self._feeders:
            feeder.wake.set()

    def _on_signal(self) -> None:
        if self._put_back_at < math.inf:
            self._put_back_at = min(self._put_back_at, time.monotonic())
            return
        seconds = self._settings.shutdown_timeout
        log.info("finishing the jobs in hand; in %g s, or at another signal, they go back", seconds)
        self._put_back_at = time.monotonic() + seconds
        self._stop_claiming()

    def _stop_claiming(self) -> None:
        for feeder in self._feeders:
            feeder.stopping = True
        self.has_room()

    def _tell_of_renewal(self, sent_at: float) -> None:
        for child in self._children():
            child.send(messages.Renewed(sent_at))

    async def _stop_cancelled_jobs(self) -> None:
        while True:
            await asyncio.sleep(_CANCEL_SECONDS)
            if any(child.runs for child in self._children()):
                async with outage_tolerated("look for cancelled jobs"):
                    for job_id in await self._queue.jobs_to_stop():
                        for child in self._children():
                            child.cancel(job_id)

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
