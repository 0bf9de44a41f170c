"""A hold as a context manager, which bills what was used however the block ends."""

import secrets
import time
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic

from pgweir.blocks.block import Pending
from pgweir.blocks.metered import Metered
from pgweir.calls.call import Call, Rows, repeatable, scalar
from pgweir.calls.executor import AsyncExecutor
from pgweir.calls.group import E
from pgweir.calls.values import Duration
from pgweir.credits.refusals import require_ok
from pgweir.credits.results import CreditResult, HoldResult, HoldStatus, N
from pgweir.credits.units import Units
from pgweir.denials import with_denials
from pgweir.errors import InvalidArgument

_LOCK_SECONDS = 1  # Then the keeper takes over.


class Hold(Metered[E], Generic[E, N]):
    """Credit that is set aside. Use it in one `with` block, or settle it by its `hold_id`.

    Add to `used` as the work goes on. The hold is kept alive and its usage reported until the
    block ends. `used` is then rounded up and captured, even after an exception or a cancellation.

    Entering raises InvalidArgument if the hold is settled, has lapsed or is in another block.
    Leaving raises BudgetExceeded or InsufficientCredits if only part of `used` could be taken.
    """

    hold_id: int
    """What `Credits.capture`, `release` and `extend` take. It is unique for the owner."""
    amount: N
    """How much is held."""
    spender: list[str] | None
    """The path whose budgets count the hold and its capture, if one was given."""
    expires_at: datetime
    """When the hold lapses, as last heard from the server."""
    status: HoldStatus
    """What had become of the hold when it was returned, or when its block ended."""
    replayed: bool
    """True if an earlier call with the same idempotency key placed it."""
    captured: CreditResult[N] | None
    """The result of the capture, once the block has ended."""
    _noun = "hold"

    def __init__(
        self,
        executor: E,
        placed: HoldResult[N],
        units: Units[N],
        *,
        owner: str,
        bucket: str,
        spender: list[str] | None,
        ttl: Duration | None,
        allow_overdraft: bool | None,
    ) -> None:
        super().__init__(executor, f"hold {placed.hold_id} of {owner!r}")
        self.hold_id, self.amount = placed.hold_id, _negated(placed.requested)
        self.expires_at, self.status = placed.expires_at, placed.status
        self.replayed, self.captured = placed.replayed, None
        self._owner, self._bucket, self.spender = owner, bucket, spender
        self._units: Units[N] = units
        self._ttl, self._allow_overdraft = ttl, allow_overdraft
        self._identity = owner, placed.hold_id, secrets.token_hex(12)  # the last is the holder
        self._used: N = self.amount * 0

    @property
    def used(self) -> N:
        """What the end of the block will capture. It may exceed `amount`, if the guard allows."""
        return self._used

    @used.setter
    def used(self, amount: N) -> None:
        # Checked here, so that a bad value cannot keep the good ones before it from being billed.
        self._units.rounded_up("used", amount, like=self.amount)
        if amount < 0:
            raise InvalidArgument("used must not be negative")
        self._used = amount if isinstance(self.amount, int) else Decimal(amount)
        self._note_change()

    def _is_settled(self) -> bool:
        return self.captured is not None

    def _opening(self) -> list[Call[Any]]:
        return [self._claiming()]

    def _renewing(self) -> Call[None]:
        return self._claiming("renew_hold")

    def _reporting(self) -> Call[None]:
        used, received = self._receipt()
        return self._sending("report_hold", lambda _: received(False), used)

    def _finishing(self) -> Call[None]:
        used, received = self._receipt()

        def decode(rows: Rows) -> None:
            row = self._captured(rows)
            received(True)
            if row["denials"]:
                require_ok({**row, "requested": _negated(used)}, self._owner, self._bucket)

        overdraft = self._allow_overdraft if used else None
        finishing = self._sending("finish_hold", decode, used, allow_overdraft=overdraft)
        finishing.lock_timeout, finishing.may_be_shed = _LOCK_SECONDS, False
        return finishing

    def _resending(self) -> Call[None]:
        used, received = self._receipt()

        def decode(rows: Rows) -> None:
            received(bool(rows and self._captured(rows)))

        return self._sending("report_hold", decode, used, final=True)

    def _sending(
        self, function: str, decode: Callable[[Rows], None], used: N, **options: object
    ) -> Call[None]:
        amount = self._units.amount("used", self._units.rounded_up("used", used, like=self.amount))
        return self._units.answering(
            repeatable(function, decode, *self._identity, amount, **options)
        )

    def _captured(self, rows: Rows) -> dict[str, Any]:
        row: dict[str, Any] = self._units.parse(rows)[0]
        self.captured = with_denials(CreditResult, {**row, "ok": True, "denials": []})
        self.status = "captured" if row["requested"] else "released"
        return row

    def _payer(self) -> dict[str, Any]:
        payer = {"owner": self._owner, "bucket": self._bucket, "spender": self.spender}
        return payer | {
            "currency": self._units.currency,
            "hold_id": self.hold_id,
            "idempotency_key": f"lost:{self._identity[2]}",
        }

    def _claiming(self, function: str = "claim_hold") -> Call[None]:
        asked_at = time.monotonic()

        def decode(rows: Rows) -> None:
            if not rows:  # The claim is in a transaction that has not committed.
                self._put_off()
                return
            claim = scalar(rows)
            self.expires_at = datetime.fromisoformat(claim["expires_at"])
            self._lasts(claim["seconds_left"], asked_at)

        return repeatable(function, decode, *self._identity, ttl=self._ttl)

    def _abandoning(self) -> list[Call[Any]]:
        """Calls that release a hold which no block will use. A replayed one is another caller's.

        The claim comes first, and fails if someone with the same key has begun to use the hold.
        """
        releasing = self._finishing()
        if self._term:  # It is claimed already.
            return [releasing]
        return [] if self.replayed else [self._claiming(), releasing]


class PendingHold(Pending[Hold[AsyncExecutor, N]]):
    """A hold of `AsyncWeir` that is not placed yet. Enter it with `async with`, or await it.

    A task that is cancelled meanwhile waits for the server's answer, and releases the hold.
    """

    __slots__ = ()


def _negated(amount: N) -> N:
    """The minus sign would round a Decimal to the precision of the caller's context."""
    return amount.copy_negate() if isinstance(amount, Decimal) else -amount
