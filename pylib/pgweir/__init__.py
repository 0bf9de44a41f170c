"""An application's limits, enforced inside PostgreSQL."""

import inspect as _inspect
import typing as _typing

# To type checkers, `X as X` says that a name is exported.
from pgweir.admission.calls import (
    AdmissionCalls as AdmissionCalls,
    Needs as Needs,
    TicketOptions as TicketOptions,
)
from pgweir.admission.results import (
    Admission as Admission,
    AdmissionDenial as AdmissionDenial,
    AdmissionDenied as AdmissionDenied,
    LimitStatus as LimitStatus,
    Settlement as Settlement,
    TicketTerm as TicketTerm,
)
from pgweir.admission.tickets import Ticket as Ticket
from pgweir.blocks.block import Pending as Pending
from pgweir.calls.executor import AsyncExecutor as AsyncExecutor, Executor as Executor
from pgweir.calls.files import read_definition as read_definition
from pgweir.calls.keys import Key as Key, Model as Model
from pgweir.calls.values import Duration as Duration
from pgweir.client import (
    AsyncWeir as AsyncWeir,
    Calls as Calls,
    Transaction as Transaction,
    Weir as Weir,
)
from pgweir.credits.books import Movement as Movement
from pgweir.credits.bucket import Bucket as Bucket, Credits as Credits
from pgweir.credits.calls import Change as Change, UsageRecord as UsageRecord
from pgweir.credits.holds import Hold as Hold, PendingHold as PendingHold
from pgweir.credits.late_usage import (
    Collection as Collection,
    TicketRecord as TicketRecord,
    TicketStatus as TicketStatus,
    UnpaidUsage as UnpaidUsage,
    UsageNotes as UsageNotes,
)
from pgweir.credits.money import Money as Money
from pgweir.credits.plans import Allowance as Allowance, Budget as Budget, OnChange as OnChange
from pgweir.credits.refusals import (
    BudgetExceeded as BudgetExceeded,
    CreditRefused as CreditRefused,
    InsufficientCredits as InsufficientCredits,
)
from pgweir.credits.reports import (
    CreditRequest as CreditRequest,
    Draw as Draw,
    UsageLine as UsageLine,
)
from pgweir.credits.results import (
    BatchResult as BatchResult,
    CreditProblem as CreditProblem,
    CreditResult as CreditResult,
    Grant as Grant,
    HoldStatus as HoldStatus,
    StatementLine as StatementLine,
    TransferResult as TransferResult,
)
from pgweir.credits.scope import (
    GuardedNotes as GuardedNotes,
    Notes as Notes,
    Spender as Spender,
    SpendNotes as SpendNotes,
)
from pgweir.credits.subscriptions import DefinedPlan as DefinedPlan, Plan as Plan
from pgweir.credits.summaries import (
    BucketSummary as BucketSummary,
    CreditSummary as CreditSummary,
    OpenHold as OpenHold,
    Subscription as Subscription,
)
from pgweir.db.options import Isolation as Isolation
from pgweir.db.retries import retry as retry
from pgweir.db.sources import Database as Database
from pgweir.denials import Denial as Denial
from pgweir.errors import (
    AccessDenied as AccessDenied,
    AppendOnly as AppendOnly,
    IdempotencyConflict as IdempotencyConflict,
    InvalidArgument as InvalidArgument,
    LockTimeout as LockTimeout,
    OutcomeUnknown as OutcomeUnknown,
    Refused as Refused,
    SchemaMissing as SchemaMissing,
    Unavailable as Unavailable,
    WeirError as WeirError,
    is_conflict as is_conflict,
)
from pgweir.jobs.calls import (
    Enqueued as Enqueued,
    EnqueueOptions as EnqueueOptions,
    JobCalls as JobCalls,
    JobFilter as JobFilter,
    OnDuplicate as OnDuplicate,
)
from pgweir.jobs.group_block import JobGroup as JobGroup
from pgweir.jobs.groups import JobGroupCalls as JobGroupCalls, JobGroupRecord as JobGroupRecord
from pgweir.jobs.handles import (
    JobHandle as JobHandle,
    JobLost as JobLost,
    JobNotCompleted as JobNotCompleted,
)
from pgweir.jobs.hooks import BurialHook as BurialHook, Hook as Hook
from pgweir.jobs.job import Job as Job, PreparedJob as PreparedJob
from pgweir.jobs.periodic import PeriodicCalls as PeriodicCalls, PeriodicJob as PeriodicJob
from pgweir.jobs.records import JobRecord as JobRecord, JobStatus as JobStatus
from pgweir.jobs.registry import Jobs as Jobs
from pgweir.lifecycles.bulk import BatchOptions as BatchOptions
from pgweir.lifecycles.calls import Lifecycle as Lifecycle
from pgweir.lifecycles.definition import (
    Column as Column,
    Cost as Cost,
    Definition as Definition,
    Function as Function,
    Instant as Instant,
    Parent as Parent,
    PlanValue as PlanValue,
    Quota as Quota,
    Rate as Rate,
    State as State,
    Transfer as Transfer,
    Transition as Transition,
)
from pgweir.lifecycles.imports import Import as Import
from pgweir.lifecycles.results import (
    Adoption as Adoption,
    Defined as Defined,
    Denied as Denied,
    DirectStateWrite as DirectStateWrite,
    Edge as Edge,
    Finding as Finding,
    HistoryEntry as HistoryEntry,
    InvalidDefinition as InvalidDefinition,
    QuotaExceeded as QuotaExceeded,
    QuotaScopeChanged as QuotaScopeChanged,
    RollbackDenied as RollbackDenied,
    Schedule as Schedule,
    SubjectResult as SubjectResult,
    SubjectStatus as SubjectStatus,
    TransitionDenied as TransitionDenied,
    TransitionOption as TransitionOption,
    TransitionResult as TransitionResult,
    WrongParentState as WrongParentState,
)
from pgweir.lifecycles.subject import (
    Audit as Audit,
    RollbackOptions as RollbackOptions,
    Subject as Subject,
    TransitionOptions as TransitionOptions,
)
from pgweir.limits.breakers import Breaker as Breaker, BreakerResult as BreakerResult
from pgweir.limits.leases import (
    HeldLease as HeldLease,
    Lease as Lease,
    LeaseHeld as LeaseHeld,
    LeaseResult as LeaseResult,
)
from pgweir.limits.rates import (
    RateLimit as RateLimit,
    RateLimitExceeded as RateLimitExceeded,
    RateResult as RateResult,
)
from pgweir.middleware.context import (
    Clients as Clients,
    Defer as Defer,
    JobContext as JobContext,
    Limit as Limit,
    Supervisor as Supervisor,
    current_job as current_job,
    report_progress as report_progress,
)
from pgweir.middleware.failures import (
    Exceptions as Exceptions,
    PermanentFailure as PermanentFailure,
)
from pgweir.middleware.overlap import (
    LeaseLost as LeaseLost,
    UniqueJob as UniqueJob,
    WithoutOverlapping as WithoutOverlapping,
)
from pgweir.middleware.pipeline import (
    AsyncCallNext as AsyncCallNext,
    CallNext as CallNext,
    InvalidJob as InvalidJob,
    KeySpec as KeySpec,
    Middleware as Middleware,
    MiddlewareList as MiddlewareList,
)
from pgweir.middleware.rate_limited import RateLimited as RateLimited
from pgweir.middleware.throttles import (
    Throttled as Throttled,
    ThrottlesExceptions as ThrottlesExceptions,
)
from pgweir.middleware.timeout import (
    JobTimeout as JobTimeout,
    Timeout as Timeout,
    TimeoutNotEnforceable as TimeoutNotEnforceable,
)
from pgweir.operations.calls import (
    AccessLevel as AccessLevel,
    HealthFinding as HealthFinding,
    Settings as Settings,
)
from pgweir.problems import Problem as Problem

if not _typing.TYPE_CHECKING:  # They cannot read this, and would take it for an empty list.
    __all__ = sorted(
        name for name, value in vars().items() if name[0] != "_" and not _inspect.ismodule(value)
    )
