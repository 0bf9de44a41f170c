"""The exceptions that every subject shares, and the mapping from the server's errors to them."""

import json
from datetime import datetime
from typing import Any, ClassVar

from pgweir.problems import SOON_SECONDS, Problem, problem_among, problem_for

CONFLICTS = frozenset({"40001", "40P01"})
_REPLAYS = {"ticket_in_use", "ticket_settled", "ticket_lapsed", "idempotency_conflict"}
_PASSING = {"unavailable", "too_many_waiting", "outcome_unknown", "lock_timeout"}
# The bad arguments that a client may have sent. Any other is the program's fault.
_BAD_VALUES = ("invalid_", "key_", "name_", "text_", "too_many_decimals", "document_too_large")
_LOST_WORKER = ("connection to the remote node", "failure on connection marked as essential")


class WeirError(Exception):
    """Base of pgweir's exceptions. `code` names the cause, and `details` holds its figures."""

    sqlstate: ClassVar[str | None] = None
    """The server's SQLSTATE for this class; None if only Python raises it."""
    code: str = "error"
    """The cause, as a name that programs can rely on."""
    details: dict[str, Any]
    """`code`, and the figures that go with it."""
    _by_sqlstate: ClassVar[dict[str, type["WeirError"]]] = {}

    def __init__(self, message: str = "", details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = {"code": self.code, **(details or {})}
        self.code = self.details["code"]

    @property
    def problem(self) -> Problem:
        """The status, headers and body for an HTTP client. They name no key and no figure."""
        if isinstance(self, Refused) or self.sqlstate in ("WR103", "WR104", "WR107"):
            return problem_among(self.details.get("denials") or [self.details])
        if self.code in _REPLAYS:
            return problem_for("duplicate_request")
        if self.code in _PASSING:
            return problem_for("unavailable", SOON_SECONDS)
        if isinstance(self, InvalidArgument) and self.code == "unknown_subject":
            return problem_for(self.code)
        if isinstance(self, InvalidArgument) and self.code.startswith(_BAD_VALUES):
            is_key = self.details.get("argument") == "idempotency_key"
            return problem_for("invalid_idempotency_key" if is_key else "invalid_request")
        return problem_for("server_error")

    def __init_subclass__(cls) -> None:
        if sqlstate := cls.__dict__.get("sqlstate"):
            WeirError._by_sqlstate[sqlstate] = cls


class Refused(WeirError):
    """A limit said no. Nothing was changed, and the transaction is still usable."""

    @property
    def retry_at(self) -> datetime | None:
        """When waiting will have helped; None if it will not."""
        instant = self.details.get("retry_at")
        return datetime.fromisoformat(instant) if instant else None


class InvalidArgument(WeirError, ValueError):
    """An argument has the wrong type, is out of range, or names something that is not there."""

    sqlstate = "22023"
    code = "invalid_argument"


class AccessDenied(WeirError):
    """The database role lacks the level or the privilege that the call needs."""

    sqlstate = "42501"
    code = "access_denied"


class IdempotencyConflict(WeirError):
    """The idempotency key was used before, for a different request."""

    sqlstate = "WR101"
    code = "idempotency_conflict"


class AppendOnly(WeirError):
    """A statement tried to change or delete rows of the ledger or of a history."""

    sqlstate = "WR106"
    code = "append_only"


class LockTimeout(WeirError):
    """Another transaction held a lock for longer than the lock timeout allows."""

    sqlstate = "55P03"
    code = "lock_timeout"

    @classmethod
    def of_call(cls, details: dict[str, Any] | None = None) -> "LockTimeout":
        """The error for a call of pgweir, which names the likely cause."""
        return cls(
            "timed out waiting for a lock that another transaction holds; if that is your own "
            "open transaction, make this call inside it with weir.using(connection)",
            {**(details or {}), "code": cls.code},
        )


class SchemaMissing(WeirError):
    """The database lacks pgweir's schema, or has an older one than this package needs."""

    code = "schema_missing"


class Unavailable(WeirError):
    """No connection could be had in time. The call was not sent."""

    code = "unavailable"


class OutcomeUnknown(WeirError):
    """The connection was lost or silent in mid-call, so the call may have been committed."""

    code = "outcome_unknown"


def sqlstate_of(error: BaseException | None) -> str | None:
    """The SQLSTATE of a driver's error, also under the wrapper that an ORM put around it."""
    while error is not None:
        if sqlstate := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(sqlstate)
        error = error.__cause__
    return None


def is_conflict(error: BaseException) -> bool:
    """Whether this is a serialization failure or a deadlock, which a new transaction may avoid."""
    return sqlstate_of(error) in CONFLICTS


def is_overload(error: WeirError) -> bool:
    """Whether the call found a full pool or a full line, which says nothing of the server."""
    return bool(error.details.get("pool_is_full")) or error.code == "too_many_waiting"


def after_lost_attempt(lost: OutcomeUnknown | None, error: BaseException) -> BaseException:
    """What to raise if an earlier attempt may have been committed, and a later one got `error`."""
    says_nothing = isinstance(error, Unavailable | LockTimeout) or not isinstance(error, WeirError)
    return lost if lost and says_nothing and isinstance(error, Exception) else error


def from_server(
    sqlstate: str, message: str, detail: str | None, context: str | None
) -> WeirError | None:
    """Our exception for a server error, or None if the driver's own should surface."""
    # An error from inside a function may be about the user's code, not about our call.
    nested = context is not None and "PL/pgSQL" in context
    if sqlstate in ("3F000", "42883", "42P01") and not nested:
        return SchemaMissing(
            f"pgweir's schema is missing or out of date ({message}); run `pgweir migrate`, "
            "or if this is a Citus worker, use the coordinator"
        )
    if sqlstate == LockTimeout.sqlstate and "process" not in _figures(detail):  # which it names
        return LockTimeout.of_call(_figures(detail))
    if message.startswith(_LOST_WORKER):
        return OutcomeUnknown(f"a Citus worker was lost ({message.splitlines()[0]})")
    if sqlstate.startswith("22") and not nested:
        return InvalidArgument(message)
    if known := WeirError._by_sqlstate.get(sqlstate):
        return known(message, _figures(detail))
    return None


def _figures(detail: str | None) -> dict[str, Any]:
    # PostgreSQL raises some of the same SQLSTATEs, with prose or nothing as the detail.
    try:
        return dict(json.loads(detail or "{}"))
    except (TypeError, ValueError):
        return {}
