"""What a client is told: refusals, and the RateLimit headers."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

import psycopg

from pgweir.admission.results import AdmissionDenial, AdmissionDenied, LimitStatus
from pgweir.contrib.web.demands import Demand
from pgweir.errors import (
    IdempotencyConflict,
    InvalidArgument,
    LockTimeout,
    OutcomeUnknown,
    Unavailable,
)

logger = logging.getLogger("pgweir")

# The server's own messages name keys and figures, which may be another party's, so a client gets
# only these sentences. Of several denials, the first in this order decides the answer.
_REFUSALS = {
    "cost_exceeds_limit": (422, "This request costs more than a rate limit ever allows."),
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
class Refusal:
    """Why a request is turned away, and the parts of the default response."""

    status: int
    """The HTTP status."""
    code: str
    """Such as insufficient_credits, rate_limited or unavailable."""
    detail: str
    """A fixed sentence for the code, which any client may see."""
    headers: dict[str, str]
    """Retry-After, the RateLimit headers and Cache-Control. They suit any body."""
    denials: list[AdmissionDenial]
    """Every limit that refused. They name keys and figures, which may be another party's."""

    def as_problem(self) -> tuple[dict[str, str], bytes]:
        """All headers, and the body, of the default response: problem details (RFC 9457)."""
        title = HTTPStatus(self.status).phrase
        problem = {"title": title, "status": self.status, "code": self.code, "detail": self.detail}
        body = json.dumps(problem).encode()
        content = {"Content-Type": "application/problem+json", "Content-Length": str(len(body))}
        return self.headers | content, body


def refusal_for(error: Exception, demand: Demand) -> Refusal:
    """The answer to a request whose admission raised. A fault of the program is raised again."""
    if isinstance(error, AdmissionDenied):
        code = min(map(_code_of, error.denials), key=list(_REFUSALS).index)
        wait = _retry_after(error.denials)
        return _refusal(code, wait, rate_headers(demand, error.limits, wait), error.denials)
    if isinstance(error, InvalidArgument | IdempotencyConflict) and error.code in _REPLAYS:
        return _refusal("duplicate_request")
    # A key that is not text is the program's fault, since no client can send one.
    is_text = isinstance(demand.idempotency_key, str)
    argument = error.details.get("argument") if isinstance(error, InvalidArgument) else None
    if is_text and argument == "idempotency_key":
        return _refusal("invalid_idempotency_key")
    if not isinstance(error, Unavailable | OutcomeUnknown | LockTimeout | psycopg.OperationalError):
        raise error
    logger.warning("could not admit a request: %s", error)
    return _refusal("unavailable", _SOON_SECONDS)


def rate_headers(
    demand: Demand, limits: list[LimitStatus], retry_after: int | None, given_back: bool = False
) -> dict[str, str]:
    """RateLimit and RateLimit-Policy for the plan's rates and the demand's named ones, if any.

    `given_back` says that the figures in `limits` count costs that have since been returned.
    """
    policies, states = [], []
    for name, (windows, cost) in _named_windows(demand, limits).items():
        if window := min(windows, key=lambda w: w.remaining, default=None):
            length = math.ceil(window.per_seconds)
            latest = length if retry_after is None else min(length, retry_after)
            remaining = window.remaining + (cost if given_back else 0)
            refill = min(_seconds_until(window.refills_at), latest)
            policies.append(f'"{name}";q={window.max_hits};w={length}')
            states.append(f'"{name}";r={remaining};t={refill}')
    if not policies:
        return {}
    return {"RateLimit-Policy": ", ".join(policies), "RateLimit": ", ".join(states)}


def _named_windows(
    demand: Demand, limits: list[LimitStatus]
) -> dict[str, tuple[list[LimitStatus], int]]:
    named: dict[str, tuple[list[LimitStatus], int]] = {}
    for limit in limits:
        if limit.name:
            named.setdefault(limit.name, ([], demand.costs.get(limit.name, 1)))[0].append(limit)
    for name, item in demand.rates.items():
        rate, cost = item if isinstance(item, Sequence) else (item, 1)
        windows = [w for w in limits if (w.key, w.max_hits) == (rate.key, rate.max_hits)]
        named[name] = named.get(name, ([], cost))[0] + windows, cost
    return named


def _code_of(denial: AdmissionDenial) -> str:
    never_fits = denial.code == "rate_limited" and denial.retry_at is None
    return "cost_exceeds_limit" if never_fits else denial.code


def _retry_after(denials: list[AdmissionDenial]) -> int | None:
    waits = [_SOON_SECONDS]
    # A slot's `retry_at` is when a crashed holder would lose it. A live one may end at any moment.
    for denial in denials:
        if denial.code != "lease_held":
            if denial.retry_at is None:
                return None
            waits.append(_seconds_until(denial.retry_at))
    return max(waits)


def _seconds_until(instant: datetime) -> int:
    return max(math.ceil((instant - datetime.now(UTC)).total_seconds()), 0)


def _refusal(
    code: str,
    retry_after: int | None = None,
    headers: dict[str, str] | None = None,
    denials: Sequence[AdmissionDenial] = (),
) -> Refusal:
    status, detail = _REFUSALS[code]
    headers = (headers or {}) | {"Cache-Control": "no-store"}
    if retry_after is not None:
        headers["Retry-After"] = str(retry_after)
    return Refusal(status, code, detail, headers, list(denials))
