"""A ticket as a context manager, which settles what was used however the block ends."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pgweir.admission.results import Settlement, exact_row, limits_of, settlement_of
from pgweir.admission.usage import Usage
from pgweir.calls.call import Call, LockKey, Rows, repeatable, scalar, side_call
from pgweir.calls.group import E
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import Duration, unfit, whole
from pgweir.credits.refusals import require_ok
from pgweir.credits.results import N
from pgweir.errors import InvalidArgument
from pgweir.limits.rates import RateLimit

_COST_BITS = 50  # More would make the settlement raise.
# How long the end of a block waits for a lock, and in all, before the keeper takes over.
_LOCK_SECONDS, _END_SECONDS = 1, 3


def keys_of(request: Mapping[str, Any]) -> tuple[LockKey, ...]:
    """What admitting or settling the request locks."""
    owners = [("owner", request["credits"]["owner"])] if request["credits"] else []
    rates = [("rate", rate["key"]) for rate in request["rates"]]
    return *owners, *rates, *[("lease", lease["key"]) for lease in request["leases"]]


class Ticket(Usage[E, N]):
    """An admitted request, for one `with` block. Get one from `weir.admit(...)`.

    Add to `used`, and call `set_cost`, as the work goes on. The ticket is kept alive and its
    usage reported until the block ends. It is then settled, even after an exception or a
    cancellation, and what is added to `used` afterwards is charged too.

    Entering raises InvalidArgument if the ticket has lapsed, or is an earlier call's with the same
    idempotency key. Leaving raises BudgetExceeded or InsufficientCredits if only part of `used`
    could be taken.
    """

    id: str
    """The secret that `settle_admission` and `extend_admission` take."""
    replayed: bool
    """True if an earlier call with the same idempotency key got this ticket."""
    expires_at: datetime
    """When the ticket lapses, as last heard from the server."""
    settled: Settlement | None
    """The result of the settlement. It is None, or `pending`, until that has been made."""

    def __init__(
        self,
        executor: E,
        row: dict[str, Any],
        request: Mapping[str, Any],
        ttl: Duration | None,
        notes: dict[str, Any],
        asked_at: float,
    ) -> None:
        super().__init__(executor, row["ticket"][:32], request, notes, row["unit"])
        self.id, self.replayed, self.settled = row["ticket"], row["replayed"], None
        self.limits = limits_of(row)
        self.expires_at = datetime.fromisoformat(row["expires_at"])
        self._keys, self._status, self._ttl = keys_of(request), row["status"], ttl
        self._hold_id = row["hold_id"]
        self._costs: dict[str, int] = {}
        self._named_costs = request.get("costs", ())
        self._lasts(float(row["seconds_left"]), asked_at)

    def set_cost(self, rate: RateLimit[Any] | Key, cost: int) -> None:
        """Gives the true cost for one of the ticket's rates, or for a plan's by its name."""
        key = rate.key if isinstance(rate, RateLimit) else key_text("rate", rate)
        if key not in self._named_costs and all(key not in (r.key, r.name) for r in self.limits):
            raise InvalidArgument(f"the ticket has no rate {key!r}", {"code": "unknown_key"})
        if whole("cost", cost, _COST_BITS) < 0:
            raise unfit("cost", "must not be negative")
        self._costs[key] = cost
        self._note_change()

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
        is_stale = time.monotonic() >= self._due_at
        return [side_call(self._renewing("extend_admission"))] if is_stale else []

    def _renewing(self, function: str = "renew_admission") -> Call[None]:
        asked_at = time.monotonic()

        def decode(rows: Rows) -> None:
            term = scalar(rows)
            self.expires_at = datetime.fromisoformat(term["expires_at"])
            self.lost_leases = term["lost_leases"]
            self._lasts(term["seconds_left"], asked_at)

        return repeatable(function, decode, self.id, ttl=self._ttl)

    def _reporting(self) -> Call[None]:
        used, received = self._receipt()
        arguments = self.id, used, dict(self._costs)
        return repeatable("report_usage", lambda _: received(False), *arguments, **self._notes)

    def _finishing(self) -> Call[None]:
        is_first = self.settled is None and not self._is_handed_over()
        settling = self._settling("settle_admission") if is_first else self._resending()
        settling.keys, settling.may_be_shed = self._keys if is_first else (), False
        settling.lock_timeout, settling.timeout = _LOCK_SECONDS, _END_SECONDS
        return side_call(settling)

    def _resending(self) -> Call[None]:
        return self._settling("report_usage", final=True)

    def _settling(self, function: str, final: bool | None = None) -> Call[None]:
        used, received = self._receipt()

        def decode(rows: Rows) -> None:
            row = exact_row(rows)
            self.settled = settlement_of(row)
            received(not row["pending"])
            if row["denials"] and not final:
                first = row["denials"][0]
                require_ok(first | row, first["owner"], first["bucket"])

        arguments = self.id, used, dict(self._costs)
        return repeatable(function, decode, *arguments, final=final, **self._notes)

    def _abandoning(self) -> list[Call[Any]]:
        unused = {limit.key: 0 for limit in self.limits}
        releasing = side_call(repeatable("settle_admission", scalar, self.id, 0, unused))
        return [] if self.replayed else [releasing]
