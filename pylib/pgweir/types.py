"""Short names for annotations. `AsyncCredits` is `Credits[AsyncExecutor]`, and so on."""

from typing import TypeAlias

from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.client import Calls, Transaction
from pgweir.credits.bucket import Credits
from pgweir.credits.holds import Hold
from pgweir.credits.money import Money
from pgweir.lifecycles.calls import Lifecycle
from pgweir.lifecycles.subject import Subject
from pgweir.limits.breakers import Breaker
from pgweir.limits.leases import Lease
from pgweir.limits.rates import RateLimit

SyncCalls: TypeAlias = Calls[Executor]
"""A `Weir` or one of its transactions."""
AsyncCalls: TypeAlias = Calls[AsyncExecutor]
"""An `AsyncWeir` or one of its transactions."""

SyncTransaction: TypeAlias = Transaction[Executor]
AsyncTransaction: TypeAlias = Transaction[AsyncExecutor]
SyncCredits: TypeAlias = Credits[Executor]
AsyncCredits: TypeAlias = Credits[AsyncExecutor]
SyncMoney: TypeAlias = Money[Executor]
AsyncMoney: TypeAlias = Money[AsyncExecutor]
SyncHold: TypeAlias = Hold[Executor]
AsyncHold: TypeAlias = Hold[AsyncExecutor]
SyncLifecycle: TypeAlias = Lifecycle[Executor]
AsyncLifecycle: TypeAlias = Lifecycle[AsyncExecutor]
SyncSubject: TypeAlias = Subject[Executor]
AsyncSubject: TypeAlias = Subject[AsyncExecutor]
SyncRateLimit: TypeAlias = RateLimit[Executor]
AsyncRateLimit: TypeAlias = RateLimit[AsyncExecutor]
SyncLease: TypeAlias = Lease[Executor]
AsyncLease: TypeAlias = Lease[AsyncExecutor]
SyncBreaker: TypeAlias = Breaker[Executor]
AsyncBreaker: TypeAlias = Breaker[AsyncExecutor]
