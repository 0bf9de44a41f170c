"""What a request's work may set on its ticket as it goes."""

import json
from collections.abc import Mapping
from decimal import Context, Decimal
from types import MappingProxyType
from typing import Any, Generic

from pgweir.admission.results import LimitStatus
from pgweir.blocks.metered import Metered
from pgweir.calls.arguments import converted
from pgweir.calls.group import E
from pgweir.calls.values import text, unfit, whole, wrong_type
from pgweir.credits.results import N

# What a settlement takes. More would make it raise, and leave the work unbilled.
_DESCRIPTION_LENGTH = 1000
_METADATA_BYTES = 16384
_MOST_DECIMALS = 1000
_EXACT = Context(prec=40)  # whatever the application has set


class Usage(Metered[E], Generic[E, N]):
    """Each value is checked as it is set, so that a bad one cannot keep the rest from the bill."""

    limits: list[LimitStatus]
    """Each rate's figures, for response headers."""
    lost_leases: list[str]
    """The keys whose slot was taken away, as of the last renewal."""
    _noun = "ticket"
    _hold_id: int | None = None

    def __init__(
        self, executor: E, name: str, request: Mapping[str, Any], notes: dict[str, Any], unit: Any
    ) -> None:
        super().__init__(executor, f"ticket {name}")
        self.limits, self.lost_leases = [], []
        self._name, self._credits, self._unit = name, request["credits"], unit or 1
        self._is_money = bool(self._credits and self._credits["currency"])
        self._admitted_notes = notes
        self._notes: dict[str, Any] = {}  # only those set since, lest a redaction be undone
        self._used = Decimal(0) if self._is_money else 0

    @property
    def used(self) -> N:
        """The credit to charge. It starts at 0, and is rounded up when it is charged."""
        used: N = self._used
        return used

    @used.setter
    def used(self, amount: N) -> None:
        if self._is_money and not isinstance(amount, Decimal | int):
            raise wrong_type("used", "a Decimal", amount)
        if not (self._is_money and isinstance(amount, Decimal)):
            whole("used", amount)  # type: ignore[arg-type]
        elif not amount.is_finite() or abs(int(amount.as_tuple().exponent)) > _MOST_DECIMALS:
            raise unfit("used", "must be a finite number")
        if amount < 0:
            raise unfit("used", "must not be negative")
        if self._is_money and amount > _EXACT.multiply(2**63 - 1, self._unit):
            raise unfit("used", f"is out of range: {amount}")
        if amount and self._credits is None:
            raise unfit("used", "must stay 0, since the ticket was admitted without credits")
        self._used = Decimal(amount) if self._is_money else amount
        self._note_change()

    @property
    def description(self) -> str | None:
        """The ledger entry's description. Assign to it to replace the one given to `admit`."""
        description: str | None = (self._admitted_notes | self._notes)["description"]
        return description

    @description.setter
    def description(self, description: str) -> None:
        description = text("description", description)
        if len(description) > _DESCRIPTION_LENGTH:
            raise unfit("description", f"must have at most {_DESCRIPTION_LENGTH} characters")
        self._notes["description"] = description
        self._note_change()

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The ledger entry's metadata, read-only. Assign a whole mapping to replace it."""
        written = (self._admitted_notes | self._notes)["metadata"]
        return MappingProxyType(json.loads(written or "{}"))

    @metadata.setter
    def metadata(self, metadata: Mapping[str, Any]) -> None:
        if not isinstance(metadata, Mapping):
            raise wrong_type("metadata", "a mapping", metadata)
        written: Any = converted("metadata", dict(metadata))
        # The server measures a number such as 1e300 with all its digits written out.
        spelt_out = json.loads(written, parse_float=lambda number: f"{Decimal(number):f}")
        if len(json.dumps(spelt_out, ensure_ascii=False).encode()) > _METADATA_BYTES:
            raise unfit("metadata", f"must have at most {_METADATA_BYTES} bytes as JSON")
        self._notes["metadata"] = written
        self._note_change()

    def _payer(self) -> dict[str, Any]:
        payer = {name: self._credits[name] for name in ("owner", "bucket", "currency", "spender")}
        return payer | {
            "hold_id": self._hold_id,
            "idempotency_key": self._name,
            "description": self.description,
            "metadata": dict(self.metadata),
        }
