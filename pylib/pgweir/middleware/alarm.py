"""Any number of deadlines on the process's one SIGALRM timer, which someone else may use too."""

import asyncio
import signal
import threading
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any

from pgweir.forks import after_fork

_SOON = 1e-4  # setitimer takes a delay of zero to mean that the timer is off
_LONGEST_SECONDS = 86400  # setitimer refuses a huge delay, so a far deadline is reached in steps
_LOOK_AGAIN_SECONDS = 0.1
_INSIST_SECONDS = 1.0


@dataclass(eq=False)
class Deadline:
    """When to interrupt a block."""

    at: float
    """A reading of `time.monotonic()`."""
    task: asyncio.Task[Any] | None = None
    """If set, only this task is interrupted, and only while it keeps the event loop to itself."""

    def expire(self) -> None:
        """Brings the deadline forward to now, from any thread. SIGALRM must have a handler."""
        self.at = 0
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)


class Interrupt(KeyboardInterrupt):
    """Passes through `except Exception`, and makes psycopg cancel its running query."""

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline


class _Alarm:
    """Borrows the timer while there are deadlines, and still rings for whoever had set it."""

    def __init__(self) -> None:
        self._deadlines: list[Deadline] = []
        self._other_handler: Any = None
        self._other_at = self._other_interval = 0.0
        self.has_interrupted = False

    def forget(self) -> None:
        """Drops the parent's deadlines in a fork, which does not inherit the timer either."""
        if self._deadlines:
            self._deadlines.clear()
            signal.signal(signal.SIGALRM, self._other_handler or signal.SIG_DFL)

    def add(self, deadline: Deadline) -> None:
        if not self._deadlines:
            delay, self._other_interval = signal.setitimer(signal.ITIMER_REAL, 0)
            self._other_at = time.monotonic() + delay if delay else 0
            self._other_handler = signal.signal(signal.SIGALRM, self._ring)
        self._deadlines.append(deadline)
        self._arm()

    def remove(self, deadline: Deadline) -> None:
        if deadline not in self._deadlines:  # The block began before a fork.
            return
        self._deadlines.remove(deadline)
        if not self._deadlines:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._other_handler or signal.SIG_DFL)
            if self._other_at:
                signal.setitimer(signal.ITIMER_REAL, _until(self._other_at), self._other_interval)

    def _arm(self) -> None:
        if times := [deadline.at for deadline in self._deadlines]:
            signal.setitimer(signal.ITIMER_REAL, _until(min(*times, self._other_at or times[0])))

    def _ring(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        try:
            if self._other_at and self._other_at <= now:
                self._other_at = now + self._other_interval if self._other_interval else 0
                if callable(self._other_handler):
                    self._other_handler(number, frame)
            for deadline in sorted(self._deadlines, key=lambda deadline: deadline.at):
                if deadline.at <= now:
                    _interrupt(deadline, now, frame)
        finally:
            self._arm()


def _interrupt(deadline: Deadline, now: float, frame: FrameType | None) -> None:
    # Raising inside this module would leave the timer half set, and raising while another task
    # runs would fail the wrong job. In both cases the interrupt is put off.
    in_our_bookkeeping = frame is not None and frame.f_code.co_filename == __file__
    task = deadline.task
    if in_our_bookkeeping or (task and asyncio.current_task(task.get_loop()) is not task):
        deadline.at = now + _LOOK_AGAIN_SECONDS
    else:
        deadline.at = now + _INSIST_SECONDS  # to interrupt again if the job catches this one
        _alarm.has_interrupted = True
        raise Interrupt(deadline)


def _until(instant: float) -> float:
    return min(max(instant - time.monotonic(), _SOON), _LONGEST_SECONDS)


_alarm = _Alarm()
after_fork(_alarm.forget)


def has_interrupted() -> bool:
    """Whether any block in this process has been interrupted."""
    return _alarm.has_interrupted


class interrupt_at:
    """Raises Interrupt in the block at the deadline. Only the main thread gets signals."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline

    def __enter__(self) -> None:
        _alarm.add(self._deadline)

    def __exit__(self, *exception: object) -> None:
        _alarm.remove(self._deadline)
