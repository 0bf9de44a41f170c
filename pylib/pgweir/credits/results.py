"""What credit calls return."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from pgweir.denials import Denial

N = TypeVar("N", int, Decimal, default=int)
"""An amount: an int of credits, or a Decimal of money."""
HoldStatus = Literal["open", "lapsed", "captured", "released"]
"""What has become of a hold."""


@dataclass(frozen=True, slots=True)
class CreditResult(Generic[N]):
    """The answer to a change, which is as true as its `ok`. Money's amounts are `Decimal`."""

    ok: bool
    """False for a refusal. Only checks and batches return that; other calls raise."""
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
    denials: list[Denial]
    """Every reason for a refusal: each budget that is in the way, then a lack of credit."""
    retry_at: datetime | None
    """When new periods will have lifted all the denials; None if waiting is not known to help."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class TransferResult(CreditResult[N]):
    """The answer to a transfer, with the sender's figures."""

    to_entry_id: int
    """The entry that the receiver got."""


@dataclass(frozen=True, slots=True)
class HoldResult(CreditResult[N]):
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
    """True if the guard or a budget turned this change down."""


@dataclass(frozen=True, slots=True)
class StatementLine(Generic[N]):
    """An entry of the ledger, with the balance that it left."""

    entry_id: int
    """Unique for its owner. Pass the last line's as `after` for the next page."""
    bucket: str
    """The bucket that it changed."""
    amount: N
    """The signed change."""
    balance: N
    """The bucket's balance after it."""
    kind: str
    """add, deduct, modify, set, capture, refund, revoke, transfer, allowance, overage or expiry."""
    description: str | None
    """The text that the write gave, if any."""
    metadata: Any
    """The JSON value that the write gave, if any."""
    created_at: datetime
    """When it took effect."""
    spender: list[str] | None
    """The path that spent it, if the write gave one."""


@dataclass(frozen=True, slots=True)
class Grant(Generic[N]):
    """An addition, with what is left of it."""

    entry_id: int
    """The entry that added it, which `Credits.revoke` takes."""
    amount: N
    """How much was added."""
    remaining: N
    """How much has not been spent or revoked, and has not expired."""
    expires_at: datetime | None
    """When the rest leaves the balance; None if it never does."""
    description: str | None
    """The text that the addition gave, if any."""
    created_at: datetime
    """When it was added."""
    priority: int
    """Lower is spent first."""
    category: str | None
    """Its name in the roll-forward, if any."""
    starts_at: datetime
    """When it joined the balance, or will."""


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
