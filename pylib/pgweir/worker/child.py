"""A process that runs jobs: one at a time, or many `async def` ones at once.

It talks with the supervisor in lines of JSON, over a socket whose number is its only argument.
"""

import asyncio
import ctypes
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from queue import SimpleQueue
from typing import Any

from pgweir.jobs.registry import Jobs
from pgweir.worker import outcomes
from pgweir.worker.outcomes import Claim, Outcome
from pgweir.worker.settings import SAFE_SHARE_OF_TTL, Settings

_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.05


class Link:
    """The child's end of the socket."""

    def __init__(self, line: socket.socket, claim_seconds: float) -> None:
        self.claim_seconds = claim_seconds
        self._socket = line
        self._watch_ids = count()
        # For each claim and lease in hand: when it was asked for, and how many seconds it lasts.
        self._held: dict[object, tuple[float, float]] = {}
        self._renewed_at = 0.0

    def send(self, *message: Any) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def report(self, results: list[tuple[int, Outcome]]) -> None:
        for job_id, _ in results:
            del self._held[job_id]
        self.send("done", results)

    @contextmanager
    def _watched(self, job_id: int, kind: str, *figures: Any) -> Iterator[None]:
        watch_id = next(self._watch_ids)
        try:
            self.send(kind, job_id, watch_id, *figures)
            yield
        finally:
            self.send("unwatch", job_id, watch_id)

    @contextmanager
    def renewing(
        self, job_id: int, key: str, token: int, ttl: float, since: float
    ) -> Iterator[None]:
        self._held[key, token] = (since, ttl)
        try:
            with self._watched(job_id, "lease", key, token, ttl, since):
                yield
        finally:
            del self._held[key, token]

    def killing_after(self, job_id: int, seconds: float) -> AbstractContextManager[None]:
        return self._watched(job_id, "timeout", seconds, time.monotonic())

    def listen(self, deliver: Callable[[list[Claim] | None], None]) -> None:
        """Runs in a thread. Ends the process if the supervisor dies or stops renewing."""
        buffer = b""
        while True:
            if not select.select([self._socket], [], [], _WATCH_SECONDS)[0]:
                self._die_if_unrenewed()
                continue
            if not (received := self._socket.recv(1 << 20)):
                _die()
            *lines, buffer = (buffer + received).split(b"\n")
            for kind, payload in map(json.loads, lines):
                if kind == "renewed":
                    self._renewed_at = payload
                else:
                    self._held |= {
                        c["job_id"]: (c["since"], self.claim_seconds) for c in payload or ()
                    }
                    deliver(payload)

    def _die_if_unrenewed(self) -> None:
        # A suspended supervisor kills nothing, and its job would then run twice at once. So the
        # child ends itself, halfway between when the supervisor should have acted and the lapse.
        for since, ttl in list(self._held.values()):
            if time.monotonic() > max(since, self._renewed_at) + ttl * (1 + SAFE_SHARE_OF_TTL) / 2:
                _die()


def _die() -> None:
    # The child leads a process group of its own, so this also ends what its jobs have started.
    os.killpg(0, signal.SIGKILL)


def _serve_one_at_a_time(jobs: Jobs, link: Link) -> None:
    inbox: SimpleQueue[list[Claim] | None] = SimpleQueue()
    _start_listening(link, inbox.put)
    with asyncio.Runner() as runner:
        while claims := inbox.get():
            (claim,) = claims
            if jobs.registered[claim["job"]].pipeline.is_async:
                outcome = runner.run(outcomes.run_async(jobs, claim, link))
            else:
                outcome = outcomes.run(jobs, claim, link)
            link.report([(claim["job_id"], outcome)])
        runner.run(jobs.async_weir.close())


async def _serve_concurrently(jobs: Jobs, link: Link) -> None:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[list[Claim] | None] = asyncio.Queue()
    results: list[tuple[int, Outcome]] = []

    def flush() -> None:
        link.report(results)
        results.clear()

    async def run(claim: Claim) -> None:
        outcome = await outcomes.run_async(jobs, claim, link)
        if not results:
            loop.call_soon(flush)  # one message for all that end in this turn of the loop
        results.append((claim["job_id"], outcome))

    _start_listening(link, lambda claims: loop.call_soon_threadsafe(inbox.put_nowait, claims))
    async with jobs.async_weir, asyncio.TaskGroup() as tasks:
        while claims := await inbox.get():
            for claim in claims:
                tasks.create_task(run(claim))


def _start_listening(link: Link, deliver: Callable[[list[Claim] | None], Any]) -> None:
    threading.Thread(target=link.listen, args=[deliver], name="pgweir-link", daemon=True).start()
    link.send("ready")


def main() -> None:
    # A C call that keeps the GIL would stop the listening thread from seeing the supervisor die,
    # so the kernel is asked to kill this process then.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process, but the supervisor decides when a child stops.
    signal.signal(signal.SIGTERM, lambda *_: None)
    line = socket.socket(fileno=int(sys.argv[1]))
    line.set_inheritable(False)
    with line.makefile("rb", buffering=0) as reader:
        concurrent, fields = json.loads(reader.readline())

    settings = Settings(**fields)
    jobs, link = settings.load_jobs(), Link(line, settings.lease)
    with jobs.weir:
        if concurrent:
            asyncio.run(_serve_concurrently(jobs, link))
        else:
            _serve_one_at_a_time(jobs, link)


if __name__ == "__main__":
    main()
