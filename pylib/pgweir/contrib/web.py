"""What the ASGI middleware and the Django decorator share: demands, headers and refusals."""

import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from http import HTTPStatus
from typing import Any, Literal, get_args

import psycopg

from pgweir.admission.results import AdmissionDenied, LimitStatus
from pgweir.admission.tickets import Ticket
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, unfit, wrong_type
from pgweir.credits.bucket import Credits
from pgweir.credits.money import Money
from pgweir.errors import (
    IdempotencyConflict,
    InvalidArgument,
    LockTimeout,
    OutcomeUnknown,
    Refused,
    Unavailable,
)
from pgweir.limits.rates import RateLimit

Rate = RateLimit[Any] | tuple[RateLimit[Any], int]
WhenUnavailable = Literal["refuse", "serve"]
TICKET = "pgweir.ticket"
"""The ticket's key in an ASGI scope, and in a Django request's META."""

logger = logging.getLogger("pgweir")

# The server's own messages name keys and figures, which may be another party's, so a client gets
# only these sentences. Of several denials, the first in this order decides the answer.
_REFUSALS = {
    "insufficient_credits": (402, "There is not enough credit for this request."),
    "budget_exceeded": (402, "This request would exceed a budget."),
    "rate_limited": (429, "This request would exceed a rate limit."),
    "lease_held": (429, "Too many requests are running at once."),
    "duplicate_request": (409, "This idempotency key has been used before."),
    "invalid_idempotency_key": (400, "An idempotency key is text of 1 to 250 characters."),
    "unavailable": (503, "The service cannot take requests just now."),
}
_REPLAYS = {"ticket_in_use", "ticket_settled", "ticket_lapsed", IdempotencyConflict.code}
_SOON_SECONDS = 1


@dataclass(frozen=True, slots=True)
class Demand:
    """What one request needs. Apart from the rates, the fields are the arguments of `admit`."""

    credits: Credits[Any] | Money[Any] | None = None
    amount: Decimal | int = 0
    _: KW_ONLY
    rates: Mapping[str, Rate] = field(default_factory=dict)
    """The caller's own rates, each under the name that the RateLimit headers give it."""
    shared_rates: Iterable[Rate] = ()
    """Rates that others spend from too. They are enforced, but no header shows them."""
    leases: Mapping[Any, int] = field(default_factory=dict)
    spender: Iterable[str] | None = None
    ttl: Duration | None = None
    idempotency_key: Key | None = None
    description: str | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rates, Mapping):
            raise wrong_type("rates", "a mapping of names to rate limits", self.rates)
        if not all(
            isinstance(name, str) and re.fullmatch(r"[\w.-]+", name, re.A) for name in self.rates
        ):
            raise unfit("rates", "must be named with ASCII letters, digits, '_', '.' and '-'")


@dataclass
class Unmetered:
    """Stands in for the ticket of a request that is served while the database is away."""

    used: Any = 0
    """Logged at the end of the request, and never charged."""
    description: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    limits: list[LimitStatus] = field(default_factory=list)
    lost_leases: list[str] = field(default_factory=list)

    def set_cost(self, rate: RateLimit[Any] | Key, cost: int) -> None:
        """Does nothing, since no rate was spent from."""


RequestTicket = Ticket[Any, Any] | Unmetered


@dataclass(frozen=True, slots=True)
class Refusal:
    """A whole HTTP response, with a body of problem details (RFC 9457)."""

    status: int
    headers: dict[str, str]
    body: bytes


def admit(weir: Any, demand: Demand) -> Any:
    """What `admit` of a sync or an async client gives for the demand."""
    if not isinstance(demand, Demand):
        raise wrong_type("the result of `demand`", "a Demand or None", demand)
    return weir.admit(
        demand.credits,
        demand.amount,
        rates=[*demand.rates.values(), *demand.shared_rates],
        leases=demand.leases,
        spender=demand.spender,
        ttl=demand.ttl,
        idempotency_key=demand.idempotency_key,
        description=demand.description,
        metadata=demand.metadata,
    )


def checked_policy(when_unavailable: WhenUnavailable) -> WhenUnavailable:
    """Raises InvalidArgument for a misspelt policy at startup, and not in the first outage."""
    if when_unavailable not in get_args(WhenUnavailable):
        raise unfit("when_unavailable", "must be 'refuse' or 'serve'")
    return when_unavailable


def ticket_in(request: Mapping[str, Any]) -> RequestTicket:
    """The ticket in a scope or in META. Raises InvalidArgument if there is none."""
    if TICKET not in request:
        raise InvalidArgument(
            "this request has no ticket: it was not metered, or `demand` returned None for it",
            {"code": "not_metered"},
        )
    ticket: RequestTicket = request[TICKET]
    return ticket


def answer_to(error: Exception, demand: Demand, policy: WhenUnavailable) -> Refusal | Unmetered:
    """What becomes of a request whose admission raised. A fault of the program is raised again."""
    if isinstance(error, AdmissionDenied):
        code = min((denial.code for denial in error.denials), key=list(_REFUSALS).index)
        return _refusal(code, _retry_after(error), rate_headers(demand, error.limits))
    if isinstance(error, InvalidArgument | IdempotencyConflict) and error.code in _REPLAYS:
        return _refusal("duplicate_request", None, {})
    # A key that is not text is the program's fault, since no client can send one.
    is_text = isinstance(demand.idempotency_key, str)
    argument = error.details.get("argument") if isinstance(error, InvalidArgument) else None
    if is_text and argument == "idempotency_key":
        return _refusal("invalid_idempotency_key", None, {})
    is_away = isinstance(error, Unavailable | OutcomeUnknown)
    if not is_away and not isinstance(error, LockTimeout | psycopg.OperationalError):
        raise error
    logger.warning("could not admit a request: %s", error)
    # A customer can keep a lock or the pool busy, so waiting for either never earns free service.
    is_busy = isinstance(error, Unavailable) and error.details.get("pool_is_full")
    if is_away and not is_busy and policy == "serve":
        return Unmetered(description=demand.description, metadata=demand.metadata or {})
    return _refusal("unavailable", _SOON_SECONDS, {})


def rate_headers(demand: Demand, limits: list[LimitStatus]) -> dict[str, str]:
    """RateLimit and RateLimit-Policy for the demand's named rates; empty if there are none."""
    policies, states = [], []
    for name, item in demand.rates.items():
        rate = item if isinstance(item, RateLimit) else item[0]
        windows = [w for w in limits if (w.key, w.max_hits) == (rate.key, rate.max_hits)]
        if window := min(windows, key=lambda w: w.remaining, default=None):
            length = math.ceil(window.per_seconds)
            reset = min(_seconds_until(window.reset_at), length)
            policies.append(f'"{name}";q={window.max_hits};w={length}')
            states.append(f'"{name}";r={max(window.remaining, 0)};t={reset}')
    if not policies:
        return {}
    return {"RateLimit-Policy": ", ".join(policies), "RateLimit": ", ".join(states)}


@contextmanager
def settling(demand: Demand, ticket: RequestTicket) -> Iterator[None]:
    """Logs what a settlement leaves unbilled. The work is done, so the response must not fail."""
    owner = demand.credits.owner if demand.credits is not None else None
    try:
        yield
    except Refused as error:
        logger.warning("a request of %r left %s unpaid", owner, error.details["unpaid"])
    except Exception:
        logger.exception("could not settle a request of %r, which used %s", owner, ticket.used)
    if isinstance(ticket, Unmetered):
        logger.warning("a request of %r was served unmetered, and used %s", owner, ticket.used)


def _retry_after(error: AdmissionDenied) -> int | None:
    waits = [_SOON_SECONDS]
    # A slot's `retry_at` is when a crashed holder would lose it. A live one may end at any moment.
    for denial in error.denials:
        if denial.code != "lease_held":
            if denial.retry_at is None:
                return None
            waits.append(_seconds_until(denial.retry_at))
    return max(waits)


def _seconds_until(instant: datetime) -> int:
    return max(math.ceil((instant - datetime.now(UTC)).total_seconds()), 0)


def _refusal(code: str, retry_after: int | None, headers: dict[str, str]) -> Refusal:
    status, detail = _REFUSALS[code]
    problem = {"title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}
    body = json.dumps(problem).encode()
    headers = headers | {
        "Content-Type": "application/problem+json",
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
    }
    if retry_after is not None:
        headers["Retry-After"] = str(retry_after)
    return Refusal(status, headers, body)
