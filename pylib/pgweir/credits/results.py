"""What credit calls return and raise."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, TypeVar

from pgweir.errors import Refused

N = TypeVar("N", int, Decimal)


@dataclass(frozen=True, slots=True)
class CreditResult(Generic[N]):
    """Amounts are `int`, or `Decimal` for money."""

    ok: bool
    entry_id: int | None
    requested: N
    """The signed change."""
    available: N
    """What the bucket had when the guard decided, less open holds."""
    minimum_balance: N
    balance: N
    """The balance that this call left."""
    replayed: bool


@dataclass(frozen=True, slots=True)
class TransferResult(CreditResult[int]):
    to_entry_id: int


@dataclass(frozen=True, slots=True)
class HoldResult(CreditResult[int]):
    hold_id: int
    expires_at: datetime


@dataclass(frozen=True, slots=True)
class BatchResult(CreditResult[int]):
    position: int
    """Counted from 1."""
    refused: bool


@dataclass(frozen=True, slots=True)
class StatementLine:
    entry_id: int
    bucket: str
    amount: int
    balance: int
    kind: str
    description: str | None
    metadata: Any
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Grant:
    entry_id: int
    amount: int
    remaining: int
    expires_at: datetime | None
    description: str | None
    created_at: datetime


@dataclass(frozen=True, slots=True)
class CreditProblem:
    owner: str
    bucket: str | None
    problem: str
    entry_id: int | None
    expected: int | None
    actual: int | None


class InsufficientCredits(Refused):
    sqlstate = "WR001"
    code = "insufficient_credits"

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details)
        self.owner: str = self.details.get("owner", "")
        self.bucket: str = self.details.get("bucket", "")
        self.requested: int | Decimal = self.details.get("requested", 0)
        self.available: int | Decimal = self.details.get("available", 0)
        self.minimum_balance: int | Decimal = self.details.get("minimum_balance", 0)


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
