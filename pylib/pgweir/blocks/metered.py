"""A block that counts usage, which reaches the server whatever becomes of the block."""

import json
import time
from abc import abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pgweir.blocks.block import Block
from pgweir.blocks.keeper import log
from pgweir.calls.group import E

_LATE_SECONDS = 1


class Metered(Block[E]):
    """Subclasses call `_note_change` after each change of `_used`, or of what goes with it."""

    _used: Any
    _saved_use: Any = 0
    _most_sent: Any = 0
    """The server may have this, though it has confirmed less."""
    _used_at = 0.0
    """The time of day of the last change."""

    @abstractmethod
    def _payer(self) -> dict[str, Any]:
        """The arguments of weir.record_lost_usage that say who pays, and for which work."""

    def _note_change(self) -> None:
        self._changes, self._used_at = self._changes + 1, time.time()
        if self._has_ended:  # Changes that follow closely on this one go with it.
            is_waiting = self._is_handed_over() and self._saved < self._changes - 1
            self._hand_over(after=self._due_at - time.monotonic() if is_waiting else _LATE_SECONDS)

    def _receipt(self) -> tuple[Any, Callable[[bool], None]]:
        """What is used now, and a function for when the server has stored or billed it."""
        changes, stored, used = self._changes, self._storing(), self._used  # `used` is read last
        self._most_sent = max(self._most_sent, used)

        def received(is_billed: bool) -> None:
            if changes >= self._saved:
                self._saved_use = used
            stored(is_billed)

        return used, received

    def _hurry(self, process_ends: bool) -> None:
        if process_ends and not self._is_handed_over():
            self._mark_ended()
            self._handed_over_at = time.monotonic()
        super()._hurry(process_ends)

    def _give_up(self, reason: object) -> None:
        will_be_billed_right = self._most_sent <= self._used <= self._saved_use
        if self._saved < self._changes and not will_be_billed_right:
            used_at = datetime.fromtimestamp(self._used_at, UTC).isoformat()
            usage = self._payer() | {"used": self._used, "occurred_at": used_at}
            log.error(
                "%s used %s, and the server confirmed %s: %s. Book it with record_lost_usage: %s",
                *(self._label, self._used, self._saved_use, reason, json.dumps(usage, default=str)),
                extra={"usage": usage},
            )
        super()._give_up(reason)
