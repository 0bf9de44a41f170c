"""The supervisor's side of one child: it starts, feeds, kills and replaces the process."""

import asyncio
import logging
import math
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Protocol

from pgweir.text import printable
from pgweir.worker import messages
from pgweir.worker.outcomes import Outcome
from pgweir.worker.reporter import Reporter
from pgweir.worker.runs import CANCELLED, RELEASED, JobLease, Run, failed
from pgweir.worker.settings import Settings

log = logging.getLogger("pgweir.worker")
_WORKER_TIMEOUT = -1  # the watch id of the timeout that every job has
_EXIT_SECONDS = 5


class Owner(Protocol):
    """What a child needs of the supervisor."""

    reporter: Reporter

    def suspect(self, run: Run) -> None: ...
    def has_room(self) -> None: ...
    def replace(self, child: "ChildProcess") -> None: ...


class ChildProcess:
    """The place of one child process, which is filled again if the child dies."""

    def __init__(self, settings: Settings, concurrent: bool, owner: Owner) -> None:
        self._settings, self.concurrent, self._owner = settings, concurrent, owner
        self.runs: dict[int, Run] = {}
        self.names: set[str] = set()
        """The jobs that the child can run."""
        self.is_ready = self._stopping = self._retiring = False
        self._jobs_left = settings.max_jobs or math.inf
        self._process: asyncio.subprocess.Process | None = None
        # Once the supervisor has killed the child: the jobs at fault, each with its failure.
        self._blamed: dict[int, Outcome] | None = None
        self._why_killed = ""

    @property
    def room(self) -> int:
        """How many more jobs the child can start now."""
        if self._retiring or not self.is_ready:
            return 0
        capacity = self._settings.concurrency if self.concurrent else 1
        return int(min(capacity - len(self.runs), self._jobs_left))

    def start(self, runs: list[Run]) -> None:
        now = time.monotonic()
        for run in runs:
            run.leases, run.timeouts = {}, {_WORKER_TIMEOUT: (run.claim["timeout"], now)}
            run.claim["since"] = run.since
            self.runs[run.job_id] = run
        self.send(messages.Start([run.claim for run in runs]))
        self._jobs_left -= len(runs)
        if not self._jobs_left:
            self.retire()

    def send(self, message: messages.ToChild) -> None:
        if self.is_ready:
            self._writer.write(messages.encode(message))

    def cancel(self, job_id: int) -> None:
        """Has the child stop this job, if it runs here. `police` kills a job that will not."""
        if (run := self.runs.get(job_id)) and not run.cancelled_at:
            run.cancelled_at = time.monotonic()
            self.send(messages.Cancel(job_id))

    def retire(self) -> None:
        """Has a new child take over. This one ends once its process has done the jobs in hand."""
        if not self._retiring:
            self._retiring = True
            self._owner.replace(self)
        if not self.runs:
            self.stop()

    def police(self, now: float) -> None:
        """Kills the child if a job has outrun its timeout, or is about to lose its claim or key."""
        blamed = {job_id: fault for job_id, run in self.runs.items() if (fault := run.fault(now))}
        if blamed:
            causes = (_describe_fault(self.runs[job_id], fault) for job_id, fault in blamed.items())
            self.kill(blamed, "; ".join(causes))
        elif any(run.is_slipping(now) for run in self.runs.values()):
            self.kill({}, "a job's claim or key could not be renewed")

    def kill(self, blamed: dict[int, Outcome], why: str) -> None:
        if self._blamed is None:
            self._blamed, self._why_killed, self.is_ready = blamed, why, False
            self._kill_group()

    def _kill_group(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Lets an idle child exit by itself, so that the application's exit handlers run."""
        self._stopping = True
        self.send(messages.Exit())
        patience = _EXIT_SECONDS if self.is_ready else 0
        asyncio.get_running_loop().call_later(patience, self._kill_group)

    async def keep_alive(self) -> None:
        """Returns once the child has been stopped or retired, and its last process has ended."""
        while not (self._stopping or self._retiring):
            born = time.monotonic()
            status = await self._live()
            if not self._stopping:
                self._log_end(status)
                if self.runs:
                    self._settle(status)
                else:
                    # A child that fails on startup is restarted at most once a second.
                    await asyncio.sleep(born + 1 - time.monotonic())

    def _log_end(self, status: int) -> None:
        if self._blamed is None:
            log.warning("a child process ended (%s); replacing it", _describe(status))
            return
        others = [
            job_id
            for job_id, run in self.runs.items()
            if job_id not in self._blamed and not run.cancelled_at
        ]
        again = f"; these jobs in it run again, with their attempts: {others}" if others else ""
        log.warning("killed a child process: %s%s", self._why_killed, again)

    async def _live(self) -> int:
        ours, theirs = socket.socketpair()
        lifeline, our_lifeline = os.pipe()
        with theirs, os.fdopen(lifeline):
            files = (theirs.fileno(), lifeline)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "pgweir.worker.child", *map(str, files)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=files,
                start_new_session=True,
            )
        self._blamed, self._jobs_left = None, self._settings.max_jobs or math.inf
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 28)
        configure = messages.Configure(self.concurrent, asdict(self._settings))
        self._writer.write(messages.encode(configure))
        if self._stopping:  # It was stopped before it had a process to kill.
            self._kill_group()
        reading = asyncio.create_task(self._read(reader))
        try:
            return await self._process.wait()
        finally:
            self.is_ready = False
            self._kill_group()
            await asyncio.wait([reading], timeout=1)  # for the results it sent before it ended
            reading.cancel()
            self._process, self.is_ready = None, False
            self._writer.close()
            os.close(our_lifeline)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._receive(messages.decode(line))

    def _receive(self, message: messages.Message) -> None:
        match message:
            case messages.Done(outcomes, spent):
                for job_id, outcome in outcomes:
                    self._owner.reporter.add(self.runs.pop(job_id), outcome)
                if spent or self._retiring:
                    self.retire()
                self._owner.has_room()
            case messages.Ready(names):
                self.names = set(names)
                self.is_ready = self._blamed is None
                self._owner.has_room()
            case messages.Progress(values):
                for job_id, progress in values:
                    if job_id in self.runs:
                        self._owner.reporter.add_progress(self.runs[job_id], progress)
            case messages.WatchLease(job_id, watch_id, key, token, ttl, since):
                if run := self.runs.get(job_id):
                    run.leases[watch_id] = JobLease(key, token, ttl, since)
            case messages.WatchTimeout(job_id, watch_id, seconds, since):
                if run := self.runs.get(job_id):
                    run.timeouts[watch_id] = (seconds, since)
            case messages.Unwatch(job_id, watch_id):
                if run := self.runs.get(job_id):
                    run.leases.pop(watch_id, None)
                    run.timeouts.pop(watch_id, None)

    def _settle(self, status: int) -> None:
        """Charges an attempt only to a job that is known to be the cause of the child's end."""
        runs, self.runs = self.runs, {}
        blamed = self._blamed
        if blamed is None:
            blamed = dict.fromkeys(runs, failed(f"the job's process ended ({_describe(status)})"))
        for job_id, run in runs.items():
            if run.cancelled_at:
                self._owner.reporter.add(run, CANCELLED)
            elif job_id not in blamed:
                self._owner.reporter.add(run, RELEASED)
            elif len(blamed) == 1:
                self._owner.reporter.add(run, blamed[job_id])
            else:
                self._owner.suspect(run)


def _describe_fault(run: Run, fault: Outcome) -> str:
    cause = printable(fault.get("error", "it was cancelled, and did not stop"))
    return f"job {run.job_id} ({run.claim['job']}): {cause}"


def _describe(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit status {status}"
