"""Gives back what an admission may have taken, when its answer was lost."""

import time
from collections.abc import Mapping
from typing import Any

from pgweir.blocks.ending import Ending
from pgweir.blocks.keeper import Keeper
from pgweir.calls.call import Call, repeatable, scalar
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.keys import Key


class Unanswered(Ending):
    """The admission may still be running, so the keeper looks for its ticket for a while."""

    _label = "an admission whose answer was lost"
    _has_ended, _changes = True, 1

    def __init__(
        self,
        request: Mapping[str, Any],
        holder: str,
        key: Key | None,
        keepers: Executor | AsyncExecutor,
    ) -> None:
        self._request, self._holder, self._key = request, holder, key
        self._due_at = self._handed_over_at = time.monotonic()
        Keeper.of(keepers).keep(self)

    def _resending(self) -> Call[None]:
        stored = self._storing()
        return repeatable(
            "abandon_admission",
            lambda rows: stored(scalar(rows)),
            *(self._request, self._holder),
            idempotency_key=self._key,
        )
