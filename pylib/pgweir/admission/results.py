"""What admissions and settlements answer."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from pgweir.calls.call import Rows, build
from pgweir.errors import Refused

_decode_exactly = json.JSONDecoder(parse_float=Decimal).decode


@dataclass(frozen=True, slots=True)
class AdmissionDenial:
    """One reason why a request was not admitted."""

    code: str
    """budget_exceeded, insufficient_credits, rate_limited or lease_held."""
    key: str
    """The credit owner, or the key of the rate or lease."""
    message: str
    """A sentence for people."""
    retry_at: datetime | None
    """When waiting will have lifted this one; None if it will not."""
    details: dict[str, Any]
    """All of its figures, such as a budget's `spender`, `max` and `used`."""
    name: str | None = None
    """For a rate or slots of the owner's plan, their name there."""


@dataclass(frozen=True, slots=True)
class LimitStatus:
    """The figures of one of a request's rates, as response headers need them."""

    key: str
    """The rate's key."""
    max_hits: int
    """The most hits that its window may have."""
    per_seconds: float
    """The length of the window."""
    remaining: int
    """The hits that are left: after the cost if it was taken, and otherwise before it."""
    reset_at: datetime
    """When every hit so far will have left the window."""
    refills_at: datetime
    """When `remaining` next grows. With no hits in the window, it is the time of the answer."""
    name: str | None = None
    """For a rate of the owner's plan, its name there."""


@dataclass(frozen=True, slots=True)
class Admission:
    """The answer of `try_admit` or `check_admission`. It is as true as its `ok`."""

    ok: bool
    """Whether the request was admitted, or would be."""
    ticket: str | None
    """The secret that `settle_admission` and `extend_admission` take; None if nothing was taken."""
    denials: list[AdmissionDenial]
    """Every reason for a refusal: budgets, credits, rates, then leases."""
    retry_at: datetime | None
    """When waiting will have lifted them all; None if it will not."""
    limits: list[LimitStatus]
    """Each rate's figures, sorted by key."""
    replayed: bool
    """True if an earlier call with the same idempotency key got this ticket."""
    status: Literal["open", "lapsed", "settled"] | None
    """What has become of the ticket. Only a replay can be lapsed or settled."""
    expires_at: datetime | None
    """When the ticket lapses."""
    hold_id: int | None = None
    """The hold of its credits, for `record_lost_usage`."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class Settlement:
    """What settling a ticket charged. Amounts are `Decimal` if the bucket keeps decimals."""

    ok: bool
    """False if anything is unpaid."""
    entry_id: int | None
    """The ledger entry; None if nothing was charged."""
    charged: int | Decimal
    """What was taken."""
    unpaid: int | Decimal
    """How much more was used than the guard and the budgets allowed to be taken."""
    balance: int | Decimal | None
    """The balance afterwards; None if it is pending, or the request named no credits."""
    replayed: bool
    """True if the same settlement had been made before."""
    denials: list[AdmissionDenial]
    """Why the unpaid part could not be taken."""
    pending: bool = False
    """True if the usage is only stored so far. The database will charge it."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class TicketTerm:
    """How long an extended ticket lasts."""

    expires_at: datetime
    """When it lapses."""
    lost_leases: list[str]
    """The keys whose slot was taken from it, as by `break_lease`."""


class AdmissionDenied(Refused):
    """A request was not admitted, and nothing was taken. `code` is that of the first denial."""

    code = "admission_denied"

    @property
    def denials(self) -> list[AdmissionDenial]:
        """Every reason: budgets, credits, rates, then leases."""
        return _denials(self.details)

    @property
    def limits(self) -> list[LimitStatus]:
        """Each rate's figures, for response headers."""
        return limits_of(self.details)


def exact_row(rows: Rows) -> dict[str, Any]:
    """Decodes a row without taking money through a float."""
    row: dict[str, Any] = _decode_exactly(rows[0])
    return row


def admission_of(row: dict[str, Any]) -> Admission:
    """Builds the answer from its row."""
    return build(Admission, {**row, "denials": _denials(row), "limits": limits_of(row)})


def settlement_of(row: dict[str, Any]) -> Settlement:
    """Builds a settlement from its row."""
    return build(Settlement, {**row, "denials": _denials(row)})


def refusal_of(row: dict[str, Any]) -> AdmissionDenied:
    """Builds the exception from the row of a refusal."""
    message = "; ".join(denial["message"] for denial in row["denials"])
    figures = {name: row[name] for name in ("denials", "retry_at", "limits")}
    return AdmissionDenied(message, {"code": row["denials"][0]["code"], **figures})


def _denials(row: dict[str, Any]) -> list[AdmissionDenial]:
    return [
        build(AdmissionDenial, {"retry_at": None, "name": None, **denial, "details": denial})
        for denial in row["denials"]
    ]


def limits_of(row: dict[str, Any]) -> list[LimitStatus]:
    """Builds each rate's figures from the row of an answer."""
    # A ticket from before an upgrade is replayed without `refills_at`.
    return [
        build(
            LimitStatus,
            {"refills_at": limit["reset_at"], "name": None, **limit}
            | {"per_seconds": float(limit["per_seconds"])},
        )
        for limit in row["limits"]
    ]
