"""A child's end of its socket to the supervisor."""

import json
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count

from pgweir.worker import messages
from pgweir.worker.outcomes import Claim, Outcome
from pgweir.worker.processes import die
from pgweir.worker.settings import SAFE_SHARE_OF_TTL

_WATCH_SECONDS = 0.05
_PROGRESS_SECONDS = 0.25


@dataclass(slots=True)
class Assignment:
    """A job in the child's hands."""

    claim: Claim
    is_cancelled: bool = False
    stop: Callable[[], object] | None = None
    """Raises an exception in the job. It is set once the job runs, and any thread may call it."""


Deliver = Callable[[list[Assignment]], object]
"""Takes jobs to run. An empty list says that no more will come."""


class Channel:
    """What jobs and their middleware know as `job.supervisor`."""

    def __init__(self, end: socket.socket, claim_seconds: float) -> None:
        self.claim_seconds = claim_seconds
        self._socket = end
        self._sending = threading.RLock()
        self._watch_ids = count()
        self._assignments: dict[int, Assignment] = {}
        # For each lease in hand: when it was asked for, and how many seconds it lasts.
        self._leases: dict[int, tuple[float, float]] = {}
        self._progress: dict[int, str] = {}
        self._renewed_at = 0.0

    def open(self, names: list[str], deliver: Deliver) -> None:
        """Starts the threads that serve the socket, and asks for jobs with these names."""
        for serve in (lambda: self.listen(deliver), self._send_progress_forever):
            threading.Thread(target=serve, name="pgweir-channel", daemon=True).start()
        self._send(messages.Ready(names))

    def _send(self, message: messages.ToSupervisor) -> None:
        with self._sending:
            self._socket.sendall(messages.encode(message))

    def report(self, outcomes: list[tuple[int, Outcome]], spent: bool) -> None:
        """Says how these jobs ended, after their last progress."""
        for job_id, _ in outcomes:
            del self._assignments[job_id]
        self._send_progress()
        self._send(messages.Done(outcomes, spent))

    def progress(self, job_id: int, value: object) -> None:
        """Notes a job's progress. Only the latest is sent, a few times a second."""
        self._progress[job_id] = json.dumps(value, ensure_ascii=False)

    def _send_progress(self) -> None:
        with self._sending:
            if values := [(job_id, self._progress.pop(job_id)) for job_id in list(self._progress)]:
                self._send(messages.Progress(values))

    def _send_progress_forever(self) -> None:
        while True:
            time.sleep(_PROGRESS_SECONDS)
            self._send_progress()

    @contextmanager
    def _watched(self, watch: messages.WatchLease | messages.WatchTimeout) -> Iterator[None]:
        try:
            self._send(watch)
            yield
        finally:
            self._send(messages.Unwatch(watch.job_id, watch.watch_id))

    @contextmanager
    def renewing(
        self, job_id: int, key: str, token: int, ttl: float, since: float
    ) -> Iterator[None]:
        watch = messages.WatchLease(job_id, next(self._watch_ids), key, token, ttl, since)
        try:
            self._leases[watch.watch_id] = (since, ttl)
            with self._watched(watch):
                yield
        finally:
            self._leases.pop(watch.watch_id, None)

    def killing_after(self, job_id: int, seconds: float) -> AbstractContextManager[None]:
        watch_id = next(self._watch_ids)
        return self._watched(messages.WatchTimeout(job_id, watch_id, seconds, time.monotonic()))

    def listen(self, deliver: Deliver) -> None:
        """Runs in a thread. Ends the process if the supervisor dies or stops renewing."""
        buffer = b""
        while True:
            if not select.select([self._socket], [], [], _WATCH_SECONDS)[0]:
                self._die_if_unrenewed()
                continue
            if not (received := self._socket.recv(1 << 20)):
                die()
            *lines, buffer = (buffer + received).split(b"\n")
            for line in lines:
                self._receive(messages.decode(line), deliver)

    def _receive(self, message: messages.Message, deliver: Deliver) -> None:
        match message:
            case messages.Start(claims):
                assignments = {claim["job_id"]: Assignment(claim) for claim in claims}
                self._assignments |= assignments
                deliver(list(assignments.values()))
            case messages.Renewed(since):
                self._renewed_at = since
            case messages.Cancel(job_id) if assignment := self._assignments.get(job_id):
                assignment.is_cancelled = True
                if stop := assignment.stop:
                    stop()
            case messages.Exit():
                deliver([])

    def _die_if_unrenewed(self) -> None:
        # A suspended supervisor kills nothing, and its job would then run twice at once. So the
        # child ends itself, halfway between when the supervisor should have acted and the lapse.
        claims = [(a.claim["since"], self.claim_seconds) for a in list(self._assignments.values())]
        for since, ttl in claims + list(self._leases.values()):
            if time.monotonic() > max(since, self._renewed_at) + ttl * (1 + SAFE_SHARE_OF_TTL) / 2:
                die()
