"""An application's limits, enforced inside PostgreSQL."""

from pgweir.client import AsyncWeir, Transaction, Weir
from pgweir.credits.bucket import Credits
from pgweir.credits.calls import Change
from pgweir.credits.holds import Hold
from pgweir.credits.money import Money
from pgweir.credits.results import (
    BatchResult,
    CreditProblem,
    CreditResult,
    Grant,
    InsufficientCredits,
    StatementLine,
    TransferResult,
)
from pgweir.db.retries import retry
from pgweir.errors import (
    AccessDenied,
    AppendOnly,
    IdempotencyConflict,
    InvalidArgument,
    LockTimeout,
    OutcomeUnknown,
    Refused,
    SchemaMissing,
    Unavailable,
    WeirError,
    is_conflict,
)
from pgweir.operations.calls import Settings

__all__ = [
    "AccessDenied",
    "AppendOnly",
    "AsyncWeir",
    "BatchResult",
    "Change",
    "CreditProblem",
    "CreditResult",
    "Credits",
    "Grant",
    "Hold",
    "IdempotencyConflict",
    "InsufficientCredits",
    "InvalidArgument",
    "LockTimeout",
    "Money",
    "OutcomeUnknown",
    "Refused",
    "SchemaMissing",
    "Settings",
    "StatementLine",
    "Transaction",
    "TransferResult",
    "Unavailable",
    "Weir",
    "WeirError",
    "is_conflict",
    "retry",
]
