"""The supervisor's side of one child: it starts, feeds, kills and replaces the process."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Protocol

from pgweir.worker.outcomes import Outcome
from pgweir.worker.runs import RELEASED, HeldLease, Run, failed
from pgweir.worker.settings import Settings

log = logging.getLogger("pgweir.worker")
_WORKER_TIMEOUT = -1  # the watch id of the timeout that every job has
_EXIT_SECONDS = 5


class Owner(Protocol):
    """What a slot reports to: the supervisor."""

    def ended(self, run: Run, outcome: Outcome) -> None: ...
    def suspect(self, run: Run) -> None: ...
    def has_room(self) -> None: ...


class Slot:
    """The place of one child process, which outlives each child that fills it."""

    def __init__(self, settings: Settings, concurrent: bool, owner: Owner) -> None:
        self._settings, self._concurrent, self._owner = settings, concurrent, owner
        self.runs: dict[int, Run] = {}
        self._ready = self._stopping = False
        self._process: asyncio.subprocess.Process | None = None
        # Once the supervisor has killed the child: the jobs at fault, each with its failure.
        self._blamed: dict[int, Outcome] | None = None

    @property
    def room(self) -> int:
        """How many more jobs the child can start now."""
        capacity = self._settings.concurrency if self._concurrent else 1
        return capacity - len(self.runs) if self._ready else 0

    def start(self, runs: list[Run]) -> None:
        now = time.monotonic()
        for run in runs:
            run.leases, run.timeouts = {}, {_WORKER_TIMEOUT: (run.claim["timeout"], now)}
            run.claim["since"] = run.since
            self.runs[run.job_id] = run
        self.send("run", [run.claim for run in runs])

    def send(self, *message: Any) -> None:
        if self._ready:
            self._writer.write(json.dumps(message).encode() + b"\n")

    def police(self, now: float) -> None:
        """Kills the child if a job has outrun its timeout, or is about to lose its claim or key."""
        blamed = {job_id: fault for job_id, run in self.runs.items() if (fault := run.fault(now))}
        if blamed or any(run.is_slipping(now) for run in self.runs.values()):
            self.kill(blamed)

    def kill(self, blamed: dict[int, Outcome]) -> None:
        if self._blamed is None:
            self._blamed, self._ready = blamed, False
            self._kill_group()

    def _kill_group(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Lets an idle child exit by itself, so that the application's exit handlers run."""
        self._stopping = True
        self.send("run", None)
        asyncio.get_running_loop().call_later(_EXIT_SECONDS if self._ready else 0, self._kill_group)

    async def keep_alive(self) -> None:
        while not self._stopping:
            born = time.monotonic()
            status = await self._live()
            if not self._stopping:
                log.warning("a child process ended (%s); replacing it", _describe(status))
                if self.runs:
                    self._settle(status)
                else:
                    # A child that fails on startup is restarted at most once a second.
                    await asyncio.sleep(born + 1 - time.monotonic())

    async def _live(self) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "pgweir.worker.child", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._blamed = None
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 28)
        self._writer.write(json.dumps([self._concurrent, asdict(self._settings)]).encode() + b"\n")
        reading = asyncio.create_task(self._read(reader))
        try:
            return await self._process.wait()
        finally:
            self._ready = False
            self._kill_group()
            await asyncio.wait([reading], timeout=1)  # for the results it sent before it ended
            reading.cancel()
            self._process, self._ready = None, False
            self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._receive(json.loads(line))

    def _receive(self, message: list[Any]) -> None:
        match message:
            case ["done", results]:
                for job_id, outcome in results:
                    self._owner.ended(self.runs.pop(job_id), outcome)
                self._owner.has_room()
            case ["ready"]:
                self._ready = True
                self._owner.has_room()
            case ["lease", job_id, watch_id, *lease] if job_id in self.runs:
                self.runs[job_id].leases[watch_id] = HeldLease(*lease)
            case ["timeout", job_id, watch_id, seconds, since] if job_id in self.runs:
                self.runs[job_id].timeouts[watch_id] = (seconds, since)
            case ["unwatch", job_id, watch_id] if job_id in self.runs:
                self.runs[job_id].leases.pop(watch_id, None)
                self.runs[job_id].timeouts.pop(watch_id, None)

    def _settle(self, status: int) -> None:
        """Charges an attempt only to a job that is known to be the cause of the child's end."""
        runs, self.runs = self.runs, {}
        blamed = self._blamed
        if blamed is None:
            blamed = dict.fromkeys(runs, failed(f"the job's process ended ({_describe(status)})"))
        for job_id, run in runs.items():
            if job_id not in blamed:
                self._owner.ended(run, RELEASED)
            elif len(blamed) == 1:
                self._owner.ended(run, blamed[job_id])
            else:
                self._owner.suspect(run)


def _describe(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit status {status}"
