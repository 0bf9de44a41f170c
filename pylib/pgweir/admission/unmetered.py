"""The stand-in for a ticket, for work that is served while the server is away."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NoReturn, Self

from pgweir.admission.usage import Usage
from pgweir.calls.call import Call, repeatable
from pgweir.calls.group import E
from pgweir.calls.keys import Key
from pgweir.limits.rates import RateLimit


class Unmetered(Usage[E, Any]):
    """Takes the same assignments as a ticket. Its usage is billed when the server is back."""

    def __init__(self, executor: E, request: Mapping[str, Any], notes: dict[str, Any]) -> None:
        super().__init__(executor, f"unmetered:{uuid.uuid4()}", request, notes, unit=None)
        self._began = datetime.now(UTC)

    def set_cost(self, rate: RateLimit[Any] | Key, cost: int) -> None:
        """Does nothing, since no rate was spent from."""

    async def __aenter__(self) -> Self:
        self._keepers = await self._executor.for_keeper()  # type: ignore[misc]
        return await super().__aenter__()  # type: ignore[misc]

    def _note_change(self) -> None:
        if self._used:
            super()._note_change()

    def _ending(self) -> None:
        """The response must not wait for a server that is away, so the keeper does it all."""
        if super()._ending() and self._used:
            self._hand_over()
        else:
            self._keeper().forget(self, only_if_done=bool(self._used))

    def _finishing(self) -> Call[None]:
        used, received = self._receipt()
        return repeatable(
            "settle_unadmitted",
            lambda _: received(True),
            *({"credits": self._credits}, used, self._name, self._began),
            **self._admitted_notes | self._notes,
        )

    _reporting = _resending = _finishing

    def _renewing(self) -> NoReturn:
        raise NotImplementedError("it holds nothing, so it is never due")

    def _abandoning(self) -> list[Call[Any]]:
        return []
