"""Something whose end must reach the server, and that the keeper goes on sending until it has."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from pgweir.calls.call import Call

_FOLLOW_UP_SECONDS = 60


class Ending(ABC):
    """What the keeper keeps. Its instants are of the monotonic clock."""

    _label: str
    _due_at = _lapses_at = math.inf
    _entered_at = _handed_over_at = 0.0
    _has_ended = False
    _changes = _saved = _finished = 0
    """Counts its end and each change of its usage; those that are stored; those that are billed."""

    @abstractmethod
    def _resending(self) -> Call[None]:
        """The call that ends it without waiting. Its decoder calls the result of `_storing`."""

    def _reporting(self) -> Call[None]:
        """The call that stores its usage so far."""
        return self._resending()

    def _upkeep(self) -> Call[None]:
        """The call that is due at `_due_at`. Its decoder moves that on."""
        return self._resending()

    def _put_off(self, refusal: Exception | None = None) -> None:
        """Hears that its upkeep was not made, and why if the server says that none can be."""
        now = time.monotonic()
        pause = max((now - self._handed_over_at) / 2, 0.1)
        if refusal:
            self._give_up(refusal)
        elif self._saved < self._changes:
            self._due_at = now + min(pause, 1)
        elif now < self._handed_over_at + _FOLLOW_UP_SECONDS:
            self._due_at = now + pause
        else:  # The database has it, and will finish it.
            self._finish(self._saved)

    def _storing(self) -> Callable[[bool], None]:
        """A function for when the server has all changes so far, and has perhaps finished them."""
        changes = self._changes

        def stored(is_finished: bool) -> None:
            self._saved = max(self._saved, changes)
            if is_finished:
                self._finish(changes)
            if self._is_handed_over():
                self._put_off()

        return stored

    def _finish(self, changes: int) -> None:
        self._finished = max(self._finished, changes)

    def _is_done(self) -> bool:
        return self._has_ended and self._finished == self._changes

    def _is_handed_over(self) -> bool:
        """Whether it has ended, and left the rest to the keeper."""
        return self._handed_over_at > 0

    def _hurry(self, process_ends: bool) -> None:
        """Hears that what it has not saved is wanted now."""
        if self._is_handed_over():
            self._due_at = 0

    def _give_up(self, reason: object) -> None:
        """Hears that the keeper will not try again to end it."""
        self._finish(self._changes)
