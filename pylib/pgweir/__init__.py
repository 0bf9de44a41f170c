"""An application's limits, enforced inside PostgreSQL."""

from pgweir.admission.calls import AdmissionCalls, Needs, TicketOptions
from pgweir.admission.results import (
    Admission,
    AdmissionDenial,
    AdmissionDenied,
    LimitStatus,
    Settlement,
    TicketTerm,
)
from pgweir.admission.tickets import Ticket
from pgweir.blocks.block import Pending
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.keys import Key, Model
from pgweir.calls.values import Duration
from pgweir.client import AsyncWeir, Calls, Transaction, Weir
from pgweir.credits.bucket import Bucket, Credits
from pgweir.credits.calls import Change
from pgweir.credits.holds import Hold, PendingHold
from pgweir.credits.late_usage import (
    Collection,
    TicketRecord,
    TicketStatus,
    UnpaidUsage,
    UsageNotes,
)
from pgweir.credits.money import Money
from pgweir.credits.plans import Allowance, Budget, OnChange
from pgweir.credits.refusals import BudgetExceeded, CreditRefused, InsufficientCredits
from pgweir.credits.reports import CreditRequest, Draw, UsageLine
from pgweir.credits.results import (
    BatchResult,
    CreditProblem,
    CreditResult,
    Grant,
    HoldStatus,
    StatementLine,
    TransferResult,
)
from pgweir.credits.scope import GuardedNotes, Notes, Spender, SpendNotes
from pgweir.db.options import Isolation
from pgweir.db.retries import retry
from pgweir.db.sources import Database
from pgweir.denials import Denial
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
from pgweir.jobs.calls import Enqueued, EnqueueOptions, JobCalls, OnDuplicate
from pgweir.jobs.handles import JobHandle, JobNotCompleted
from pgweir.jobs.hooks import Hook
from pgweir.jobs.records import JobRecord, JobStatus
from pgweir.jobs.registry import Job, Jobs
from pgweir.lifecycles.bulk import BatchOptions
from pgweir.lifecycles.calls import Lifecycle
from pgweir.lifecycles.definition import (
    Column,
    Cost,
    Definition,
    Function,
    Instant,
    Quota,
    Rate,
    State,
    Transition,
)
from pgweir.lifecycles.files import read_definition
from pgweir.lifecycles.imports import Import
from pgweir.lifecycles.results import (
    Adoption,
    Defined,
    Denied,
    DirectStateWrite,
    Edge,
    Finding,
    HistoryEntry,
    InvalidDefinition,
    QuotaExceeded,
    QuotaScopeChanged,
    RollbackDenied,
    Schedule,
    SubjectResult,
    SubjectStatus,
    TransitionDenied,
    TransitionOption,
    TransitionResult,
)
from pgweir.lifecycles.subject import Audit, RollbackOptions, Subject, TransitionOptions
from pgweir.limits.breakers import Breaker, BreakerResult
from pgweir.limits.leases import HeldLease, Lease, LeaseHeld, LeaseResult
from pgweir.limits.rates import RateLimit, RateLimitExceeded, RateResult
from pgweir.middleware.context import (
    Clients,
    Defer,
    JobContext,
    Limit,
    Supervisor,
    current_job,
    report_progress,
)
from pgweir.middleware.failures import Exceptions, PermanentFailure
from pgweir.middleware.overlap import LeaseLost, UniqueJob, WithoutOverlapping
from pgweir.middleware.pipeline import (
    AsyncCallNext,
    CallNext,
    InvalidJob,
    KeySpec,
    Middleware,
    MiddlewareList,
)
from pgweir.middleware.rate_limited import RateLimited
from pgweir.middleware.throttles import Throttled, ThrottlesExceptions
from pgweir.middleware.timeout import JobTimeout, Timeout, TimeoutNotEnforceable
from pgweir.operations.calls import AccessLevel, HealthFinding, Settings

__all__ = [
    "AccessDenied",
    "AccessLevel",
    "Admission",
    "AdmissionCalls",
    "AdmissionDenial",
    "AdmissionDenied",
    "Adoption",
    "Allowance",
    "AppendOnly",
    "AsyncCallNext",
    "AsyncExecutor",
    "AsyncWeir",
    "Audit",
    "BatchOptions",
    "BatchResult",
    "Breaker",
    "BreakerResult",
    "Bucket",
    "Budget",
    "BudgetExceeded",
    "CallNext",
    "Calls",
    "Change",
    "Clients",
    "Collection",
    "Column",
    "Cost",
    "CreditProblem",
    "CreditRefused",
    "CreditRequest",
    "CreditResult",
    "Credits",
    "Database",
    "Defer",
    "Defined",
    "Definition",
    "Denial",
    "Denied",
    "DirectStateWrite",
    "Draw",
    "Duration",
    "Edge",
    "EnqueueOptions",
    "Enqueued",
    "Exceptions",
    "Executor",
    "Finding",
    "Function",
    "Grant",
    "GuardedNotes",
    "HealthFinding",
    "HeldLease",
    "HistoryEntry",
    "Hold",
    "HoldStatus",
    "Hook",
    "IdempotencyConflict",
    "Import",
    "Instant",
    "InsufficientCredits",
    "InvalidArgument",
    "InvalidDefinition",
    "InvalidJob",
    "Isolation",
    "Job",
    "JobCalls",
    "JobContext",
    "JobHandle",
    "JobNotCompleted",
    "JobRecord",
    "JobStatus",
    "JobTimeout",
    "Jobs",
    "Key",
    "KeySpec",
    "Lease",
    "LeaseHeld",
    "LeaseLost",
    "LeaseResult",
    "Lifecycle",
    "Limit",
    "LimitStatus",
    "LockTimeout",
    "Middleware",
    "MiddlewareList",
    "Model",
    "Money",
    "Needs",
    "Notes",
    "OnChange",
    "OnDuplicate",
    "OutcomeUnknown",
    "Pending",
    "PendingHold",
    "PermanentFailure",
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
    "RollbackOptions",
    "Schedule",
    "SchemaMissing",
    "Settings",
    "Settlement",
    "SpendNotes",
    "Spender",
    "State",
    "StatementLine",
    "Subject",
    "SubjectResult",
    "SubjectStatus",
    "Supervisor",
    "Throttled",
    "ThrottlesExceptions",
    "Ticket",
    "TicketOptions",
    "TicketRecord",
    "TicketStatus",
    "TicketTerm",
    "Timeout",
    "TimeoutNotEnforceable",
    "Transaction",
    "TransferResult",
    "Transition",
    "TransitionDenied",
    "TransitionOption",
    "TransitionOptions",
    "TransitionResult",
    "Unavailable",
    "UniqueJob",
    "UnpaidUsage",
    "UsageLine",
    "UsageNotes",
    "Weir",
    "WeirError",
    "WithoutOverlapping",
    "current_job",
    "is_conflict",
    "read_definition",
    "report_progress",
    "retry",
]
