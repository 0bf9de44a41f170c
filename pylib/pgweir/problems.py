"""What a client of an HTTP API may be told of an error.

The server's own messages name keys and figures, which may be another party's, so a client gets only
a code and a fixed sentence.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

SOON_SECONDS = 1
_NOT_ALLOWED_NOW = 409, "A rule does not allow this now."
# Of several denials, the first in this order decides the answer. Any other comes last.
_ANSWERS = {
    "unknown_subject": (404, "There is no such item."),
    "deleted": (404, "There is no such item."),
    "unknown_transition": (404, "There is no such transition."),
    "permission_denied": (403, "You do not have permission to do this."),
    "system_only": (403, "You do not have permission to do this."),
    "actor_required": (403, "You must be signed in to do this."),
    "stale_version": (409, "It has changed since you read it."),
    "terminal_state": (409, "This cannot be done in its present state."),
    "not_from_current_state": (409, "This cannot be done in its present state."),
    "direct_state_write": (409, "Its state can be changed only by a transition."),
    "frozen": (409, "It is frozen."),
    "reason_required": (400, "This needs a reason."),
    "wrong_parent_state": (409, "What it belongs to does not allow this in its present state."),
    "children_not_ready": (409, "Not everything that belongs to it is ready."),
    "quota_exceeded": (409, "This would exceed a quota."),
    "cost_exceeds_limit": (422, "This request costs more than a rate limit ever allows."),
    "insufficient_credits": (402, "There is not enough credit for this request."),
    "budget_exceeded": (402, "This request would exceed a budget."),
    "rate_limited": (429, "This request would exceed a rate limit."),
    "cooldown_active": (429, "This was done too recently."),
    "lease_held": (429, "Too many requests are running at once."),
    "duplicate_request": (409, "This idempotency key has been used before."),
    "invalid_idempotency_key": (400, "An idempotency key is text of 1 to 250 characters."),
    "invalid_request": (400, "A value in this request is not valid."),
    "unavailable": (503, "The service cannot take requests just now."),
    "server_error": (500, "The service has a fault."),
}
_RANKS = {code: rank for rank, code in enumerate(_ANSWERS)}


@dataclass(frozen=True, slots=True)
class Problem:
    """The parts of an HTTP response that any client may see."""

    status: int
    """The HTTP status."""
    code: str
    """Such as insufficient_credits, rate_limited or unavailable."""
    detail: str
    """A fixed sentence for the code."""
    headers: dict[str, str]
    """Cache-Control, and Retry-After or the RateLimit headers where they apply."""

    @property
    def body(self) -> dict[str, Any]:
        """Problem details (RFC 9457), to be sent as application/problem+json."""
        title = HTTPStatus(self.status).phrase
        return {"title": title, "status": self.status, "code": self.code, "detail": self.detail}

    def as_problem(self) -> tuple[dict[str, str], bytes]:
        """All headers, and the body, of a whole response."""
        body = json.dumps(self.body).encode()
        content = {"Content-Type": "application/problem+json", "Content-Length": str(len(body))}
        return self.headers | content, body


def problem_for(code: str, retry_after: int | None = None) -> Problem:
    """The answer for one code. A code that is not listed is a rule's, such as a guard's."""
    status, detail = _ANSWERS.get(code, _NOT_ALLOWED_NOW)
    wait = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Problem(status, code, detail, {"Cache-Control": "no-store", **wait})


def problem_among(denials: Sequence[Mapping[str, Any]]) -> Problem:
    """The answer for a refusal with these denials."""
    ours = [_code_of(denial) for denial in denials if "guard" not in denial]
    if not ours:  # A guard chooses its own code, which may be spelt like one of ours.
        status, detail = _NOT_ALLOWED_NOW
        return replace(problem_for(denials[0]["code"]), status=status, detail=detail)
    code = min(ours, key=lambda code: _RANKS.get(code, len(_RANKS)))
    # A slot's `retry_at` is when a crashed holder would lose it. A live one may end at any moment.
    ends = [denial.get("retry_at") for denial in denials if denial["code"] != "lease_held"]
    waits = [seconds_until(datetime.fromisoformat(end)) for end in ends if end]
    return problem_for(code, max([SOON_SECONDS, *waits]) if all(ends) else None)


def _code_of(denial: Mapping[str, Any]) -> str:
    never_fits = denial["code"] == "rate_limited" and denial.get("retry_at") is None
    return "cost_exceeds_limit" if never_fits else str(denial["code"])


def seconds_until(instant: datetime) -> int:
    """Whole seconds from now, rounded up; 0 if it has passed."""
    return max(math.ceil((instant - datetime.now(UTC)).total_seconds()), 0)
