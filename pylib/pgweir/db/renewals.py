"""Keeps what running `with` blocks have taken alive, on one thread for the whole process."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable

Renew = Callable[[], float | None]
"""Renews one block, and returns the seconds until its next renewal, or None if it needs no more."""


class Renewals:
    """Calls each function when it is due. A block that ends before then costs one dict entry."""

    def __init__(self) -> None:
        self._reset()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A forked child has no such thread, and its parent's blocks are not its to renew.
        self._changed = threading.Condition()
        self._due: dict[Renew, float] = {}
        self._wakes_at = math.inf
        self._thread: threading.Thread | None = None

    def start(self, renew: Renew, delay: float) -> None:
        """Calls `renew` in `delay` seconds, and from then on as it asks."""
        with self._changed:
            self._due[renew] = due = time.monotonic() + delay
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="pgweir-holds", daemon=True)
                thread.start()
                self._thread = thread
            elif due < self._wakes_at:
                self._changed.notify()

    def stop(self, renew: Renew) -> None:
        """Forgets `renew`. A call of it that has begun runs to its end."""
        with self._changed:
            self._due.pop(renew, None)

    def _run(self) -> None:
        while renewals := self._wait_for_due():
            for renew in renewals:
                delay = renew()
                with self._changed:
                    if self._due.pop(renew, None) is not None and delay is not None:
                        self._due[renew] = time.monotonic() + delay

    def _wait_for_due(self) -> list[Renew]:
        """The functions that are due. Once there are none to wait for, the thread ends."""
        with self._changed:
            while self._due:
                now = time.monotonic()
                if due := [renew for renew, at in self._due.items() if at <= now]:
                    return due
                self._wakes_at = min(self._due.values())
                self._changed.wait(self._wakes_at - now)
            self._thread = None
            return []


renewals = Renewals()
