"""A ticket as a context manager, which settles what was used however the block ends."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Any, Generic

from pgweir.admission.results import LimitStatus, Settlement, admission_of, exact_row, settlement_of
from pgweir.blocks.block import Block
from pgweir.calls.arguments import converted
from pgweir.calls.call import Call, LockKey, Rows, repeatable, scalar, side_call
from pgweir.calls.group import E
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import Duration, text, unfit, whole, wrong_type
from pgweir.credits.refusals import require_ok
from pgweir.credits.results import N
from pgweir.errors import InvalidArgument
from pgweir.limits.rates import RateLimit

# What weir.settle_admission takes. More would make it raise, and leave the work unbilled.
_COST_BITS = 50
_DESCRIPTION_LENGTH = 1000
_METADATA_BYTES = 16384


def keys_of(request: Mapping[str, Any]) -> tuple[LockKey, ...]:
    """What admitting or settling the request locks."""
    owners = [("owner", request["credits"]["owner"])] if request["credits"] else []
    rates = [("rate", rate["key"]) for rate in request["rates"]]
    return *owners, *rates, *[("lease", lease["key"]) for lease in request["leases"]]


class Ticket(Block[E], Generic[E, N]):
    """An admitted request, for one `with` block. Get one from `weir.admit(...)`.

    Add to `used`, and call `set_cost`, as the work goes on. The ticket is kept alive until the
    block ends, and is then settled, even after an exception or a cancellation.

    Entering raises InvalidArgument if the ticket has lapsed, or is an earlier call's with the same
    idempotency key. Leaving raises BudgetExceeded or InsufficientCredits if only part of `used`
    could be taken.
    """

    id: str
    """The secret that `settle_admission` and `extend_admission` take."""
    limits: list[LimitStatus]
    """Each rate's figures, for response headers."""
    replayed: bool
    """True if an earlier call with the same idempotency key got this ticket."""
    expires_at: datetime
    """When the ticket lapses, as last heard from the server."""
    lost_leases: list[str]
    """The keys whose slot was taken away, as of the last renewal."""
    settled: Settlement | None
    """The result of the settlement, once the block has ended."""
    _noun = "ticket"

    def __init__(
        self,
        executor: E,
        row: dict[str, Any],
        request: Mapping[str, Any],
        ttl: Duration | None,
        notes: dict[str, Any],
        asked_at: float,
    ) -> None:
        super().__init__(executor, "a ticket")
        self._keys = keys_of(request)
        self.id, self.replayed = row["ticket"], row["replayed"]
        self.limits = admission_of(row).limits
        self.expires_at = datetime.fromisoformat(row["expires_at"])
        self.lost_leases, self.settled = [], None
        self._status, self._unit = row["status"], row["unit"]
        self._credits, self._ttl, self._admitted_notes = request["credits"], ttl, notes
        self._notes: dict[str, Any] = {}  # only those set since, lest a redaction be undone
        self._used: Any = 0 if self._unit is None else Decimal(0)
        self._costs: dict[str, int] = {}
        self._lasts(float(row["seconds_left"]), asked_at)

    @property
    def used(self) -> N:
        """The credit that the end of the block will charge. It starts at 0."""
        used: N = self._used
        return used

    @used.setter
    def used(self, amount: N) -> None:
        # Checked here, so that a bad value cannot keep the good ones before it from being billed.
        units: Any = amount
        if self._unit is not None:
            if not isinstance(amount, Decimal):
                whole("used", amount)
            elif not amount.is_finite():
                raise unfit("used", "must be a finite number")
            units, rest = divmod(Fraction(amount), Fraction(self._unit))
            if rest:
                raise unfit("used", f"must be a multiple of {self._unit}")
        if whole("used", units) < 0:
            raise unfit("used", "must not be negative")
        if units and self._credits is None:
            raise unfit("used", "must stay 0, since the ticket was admitted without credits")
        self._used = amount if self._unit is None else Decimal(amount)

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

    def set_cost(self, rate: RateLimit[Any] | Key, cost: int) -> None:
        """Gives the true cost for one of the ticket's rates. The others stay as reserved."""
        key = rate.key if isinstance(rate, RateLimit) else key_text("rate", rate)
        if all(limit.key != key for limit in self.limits):
            raise InvalidArgument(f"the ticket has no rate {key!r}", {"code": "unknown_key"})
        if whole("cost", cost, _COST_BITS) < 0:
            raise unfit("cost", "must not be negative")
        self._costs[key] = cost

    def _is_settled(self) -> bool:
        return self.settled is not None

    def _opening(self) -> list[Call[Any]]:
        if self.replayed:
            state = "in_use" if self._status == "open" else self._status
            raise InvalidArgument(
                "this idempotency key has admitted other work, and its ticket pays only once",
                {"code": f"ticket_{state}"},
            )
        # A ticket that is entered long after it was issued may have lapsed.
        is_stale = time.monotonic() >= self._renews_at
        return [side_call(self._renewing("extend_admission"))] if is_stale else []

    def _renewing(self, function: str = "renew_admission") -> Call[None]:
        asked_at = time.monotonic()

        def decode(rows: Rows) -> None:
            term = scalar(rows)
            self.expires_at = datetime.fromisoformat(term["expires_at"])
            self.lost_leases = term["lost_leases"]
            self._lasts(term["seconds_left"], asked_at)

        return repeatable(function, decode, self.id, ttl=self._ttl)

    def _finishing(self) -> Call[None]:
        def decode(rows: Rows) -> None:
            row = exact_row(rows)
            self.settled = settlement_of(row)
            if not row["ok"]:
                first = row["denials"][0]
                require_ok(first | row, first["owner"], first["bucket"])

        arguments = self.id, self._used, self._costs
        settling = side_call(repeatable("settle_admission", decode, *arguments, **self._notes))
        settling.keys, settling.may_be_shed = self._keys, False
        return settling

    def _abandoning(self) -> list[Call[Any]]:
        unused = {limit.key: 0 for limit in self.limits}
        releasing = side_call(repeatable("settle_admission", scalar, self.id, 0, unused))
        return [] if self.replayed else [releasing]
