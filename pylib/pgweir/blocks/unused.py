"""Gives back a hold, a ticket or a slot that a cancelled task will not use."""

import time
from collections.abc import Sequence
from copy import copy
from typing import Any

from pgweir.blocks.ending import Ending
from pgweir.blocks.keeper import Keeper
from pgweir.calls.call import Call, Rows
from pgweir.calls.executor import AsyncExecutor
from pgweir.errors import InvalidArgument, WeirError


async def give_back(executor: AsyncExecutor, calls: Sequence[Call[Any]]) -> None:
    """Makes calls that are harmless to repeat. If they do not get through, the keeper does."""
    try:
        for call in calls:
            await executor.run(call)
    except InvalidArgument:
        pass  # It has ended, or is someone else's by now.
    except WeirError:
        Keeper.of(await executor.for_keeper()).keep(_Unused(calls))


class _Unused(Ending):
    _label = "what a cancelled task had taken"
    _has_ended, _changes = True, 1

    def __init__(self, calls: Sequence[Call[Any]]) -> None:
        self._calls = list(calls)
        self._due_at = self._handed_over_at = time.monotonic()

    def _resending(self) -> Call[None]:
        def decode(_: Rows) -> None:
            del self._calls[0]
            if not self._calls:
                self._storing()(True)

        sending = copy(self._calls[0])
        sending.decode = decode
        return sending
