"""What credit calls return and raise."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal, TypeVar

from pgweir.errors import Refused

N = TypeVar("N", int, Decimal)
HoldStatus = Literal["open", "lapsed", "captured", "released"]
"""What has become of a hold."""


@dataclass(frozen=True, slots=True)
class CreditResult(Generic[N]):
    """The answer to a change, which is as true as its `ok`. Money's amounts are `Decimal`."""

    ok: bool
    """False if the guard refused. Only checks and batches return that; other calls raise."""
    entry_id: int | None
    """The entry written, unique for its owner; None if there was none."""
    requested: N
    """The signed change."""
    available: N
    """What the bucket had when the guard decided, less open holds."""
    minimum_balance: N
    """The minimum that the guard applied."""
    balance: N
    """The balance that this call left."""
    replayed: bool
    """True if this is an earlier call's answer, and nothing was written now."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class TransferResult(CreditResult[int]):
    """The answer to a transfer, with the sender's figures."""

    to_entry_id: int
    """The entry that the receiver got."""


@dataclass(frozen=True, slots=True)
class HoldResult(CreditResult[int]):
    """The answer to placing a hold."""

    hold_id: int
    """Unique for its owner."""
    expires_at: datetime
    """When the hold lapses."""
    status: HoldStatus
    """Always open, unless the call was a replay."""


@dataclass(frozen=True, slots=True)
class BatchResult(CreditResult[int]):
    """The answer to one change of a batch."""

    position: int
    """The change's place in the batch, counted from 1."""
    refused: bool
    """True if the guard turned this change down."""


@dataclass(frozen=True, slots=True)
class StatementLine:
    """An entry of the ledger, with the balance that it left."""

    entry_id: int
    """Unique for its owner. Pass the last line's as `after` for the next page."""
    bucket: str
    """The bucket that it changed."""
    amount: int
    """The signed change."""
    balance: int
    """The bucket's balance after it."""
    kind: str
    """One of add, deduct, modify, set, capture, refund, revoke, transfer and expiry."""
    description: str | None
    """The text that the write gave, if any."""
    metadata: Any
    """The JSON value that the write gave, if any."""
    created_at: datetime
    """When it took effect."""


@dataclass(frozen=True, slots=True)
class Grant:
    """An addition, with what is left of it."""

    entry_id: int
    """The entry that added it, which `Credits.revoke` takes."""
    amount: int
    """How much was added."""
    remaining: int
    """How much has not been spent or revoked, and has not expired."""
    expires_at: datetime | None
    """When the rest leaves the balance; None if it never does."""
    description: str | None
    """The text that the addition gave, if any."""
    created_at: datetime
    """When it was added."""


@dataclass(frozen=True, slots=True)
class CreditProblem:
    """A disagreement between the ledger and something that is derived from it."""

    owner: str
    """Whose ledger it is."""
    bucket: str | None
    """None if the problem is not one bucket's."""
    problem: str
    """What disagrees, such as `subtotal` or `grant_remaining`."""
    entry_id: int | None
    """The entry or hold concerned, if any."""
    expected: int | None
    """The figure that follows from the ledger."""
    actual: int | None
    """The figure that is stored."""


class InsufficientCredits(Refused):
    """A change would have left its bucket below the minimum, and so was not made.

    The end of a hold's block does take what it can; `details["unpaid"]` is then the rest.
    """

    sqlstate = "WR001"
    code = "insufficient_credits"

    owner: str
    """Whose credit was short."""
    bucket: str
    """The bucket that was short."""
    requested: int | Decimal
    """The signed change that was asked for."""
    available: int | Decimal
    """What the bucket had, less open holds."""
    minimum_balance: int | Decimal
    """The minimum that the guard applied."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details)
        self.owner = self.details.get("owner", "")
        self.bucket = self.details.get("bucket", "")
        self.requested = self.details.get("requested", 0)
        self.available = self.details.get("available", 0)
        self.minimum_balance = self.details.get("minimum_balance", 0)


def require_ok(row: dict[str, Any], owner: str, bucket: str) -> dict[str, Any]:
    """Turns the refusal that a try_ function returned into an exception."""
    if row["ok"]:
        return row
    message = (
        f"insufficient credits for {owner!r} in bucket {bucket!r}: "
        f"tried to take {-row['requested']}, but {row['available']} is available"
    )
    if row["minimum_balance"]:
        message += f" and the minimum is {row['minimum_balance']}"
    if "position" in row:
        message = f"change {row['position']}: {message}"
    raise InsufficientCredits(message, {**row, "owner": owner, "bucket": bucket})
