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
from pgweir.jobs.calls import Enqueued, JobRecord
from pgweir.jobs.registry import Job, Jobs
from pgweir.lifecycles.calls import Lifecycle
from pgweir.lifecycles.definition import (
    Column,
    Cost,
    Definition,
    Function,
    Quota,
    Rate,
    State,
    Transition,
)
from pgweir.lifecycles.files import read_definition
from pgweir.lifecycles.results import (
    Denial,
    DirectStateWrite,
    Finding,
    HistoryEntry,
    InvalidDefinition,
    QuotaExceeded,
    QuotaScopeChanged,
    RollbackDenied,
    SubjectStatus,
    TransitionDenied,
    TransitionOption,
    TransitionResult,
)
from pgweir.lifecycles.subject import Subject
from pgweir.limits.breakers import Breaker, BreakerResult
from pgweir.limits.leases import Lease, LeaseHeld, LeaseResult
from pgweir.limits.rates import RateLimit, RateLimitExceeded, RateResult
from pgweir.middleware.context import Defer, JobContext
from pgweir.middleware.overlap import LeaseLost, UniqueJob, WithoutOverlapping
from pgweir.middleware.pipeline import InvalidJob, Middleware
from pgweir.middleware.rate_limited import RateLimited
from pgweir.middleware.throttles import Throttled, ThrottlesExceptions
from pgweir.middleware.timeout import JobTimeout, Timeout, TimeoutNotEnforceable
from pgweir.operations.calls import HealthFinding, Settings

__all__ = [
    "AccessDenied",
    "AppendOnly",
    "AsyncWeir",
    "BatchResult",
    "Breaker",
    "BreakerResult",
    "Change",
    "Column",
    "Cost",
    "CreditProblem",
    "CreditResult",
    "Credits",
    "Defer",
    "Definition",
    "Denial",
    "DirectStateWrite",
    "Enqueued",
    "Finding",
    "Function",
    "Grant",
    "HealthFinding",
    "HistoryEntry",
    "Hold",
    "IdempotencyConflict",
    "InsufficientCredits",
    "InvalidArgument",
    "InvalidDefinition",
    "InvalidJob",
    "Job",
    "JobContext",
    "JobRecord",
    "JobTimeout",
    "Jobs",
    "Lease",
    "LeaseHeld",
    "LeaseLost",
    "LeaseResult",
    "Lifecycle",
    "LockTimeout",
    "Middleware",
    "Money",
    "OutcomeUnknown",
    "Quota",
    "QuotaExceeded",
    "QuotaScopeChanged",
    "Rate",
    "RateLimit",
    "RateLimitExceeded",
    "RateLimited",
    "RateResult",
    "Refused",
    "RollbackDenied",
    "SchemaMissing",
    "Settings",
    "State",
    "StatementLine",
    "Subject",
    "SubjectStatus",
    "Throttled",
    "ThrottlesExceptions",
    "Timeout",
    "TimeoutNotEnforceable",
    "Transaction",
    "TransferResult",
    "Transition",
    "TransitionDenied",
    "TransitionOption",
    "TransitionResult",
    "Unavailable",
    "UniqueJob",
    "Weir",
    "WeirError",
    "WithoutOverlapping",
    "is_conflict",
    "read_definition",
    "retry",
]
