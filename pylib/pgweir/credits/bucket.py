"""A bucket, with its calls for holds, and the kind that counts whole credits."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Unpack, overload

from pgweir.calls.call import Call, Rows, instant, repeatable, scalar, scalars
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.group import E, operation
from pgweir.calls.values import Duration
from pgweir.credits.holds import Hold, PendingHold
from pgweir.credits.late_usage import LateUsageCalls
from pgweir.credits.ledger import Ledger
from pgweir.credits.plans import PlanCalls
from pgweir.credits.reports import ReportCalls
from pgweir.credits.results import CreditResult, HoldResult, N
from pgweir.credits.scope import SpendNotes, path_of
from pgweir.credits.units import WholeCredits
from pgweir.credits.watches import WatchCalls


class Bucket(
    Ledger[E, N], LateUsageCalls[E, N], PlanCalls[E, N], ReportCalls[E, N], WatchCalls[E, N]
):
    """One bucket of one owner, of credits or of money. `Credits` and `Money` share its calls."""

    @overload
    def hold(
        self: "Bucket[Executor, N]",
        amount: N,
        ttl: Duration | None = ...,
        description: str | None = ...,
        **notes: Unpack[SpendNotes],
    ) -> Hold[Executor, N]: ...
    @overload
    def hold(
        self: "Bucket[AsyncExecutor, N]",
        amount: N,
        ttl: Duration | None = ...,
        description: str | None = ...,
        **notes: Unpack[SpendNotes],
    ) -> PendingHold[N]: ...
    def hold(
        self,
        amount: N,
        ttl: Duration | None = None,
        description: str | None = None,
        **notes: Unpack[SpendNotes],
    ) -> Any:
        """Sets credit aside for `ttl`, by default 15 minutes. It is refused as `deduct` is.

        Use the result in `with`, or on `AsyncWeir` in `async with`, which keeps the hold alive and
        then captures `hold.used`. An idempotency key gives the same hold again, and only one block
        may ever run under it.
        """
        guarded = self._guarded(notes)

        def as_hold(rows: Rows) -> Hold[Any, N]:
            placed = self._accepted(HoldResult)(rows)
            return Hold(
                self._executor,
                placed,
                self._units,
                owner=self.owner,
                bucket=self.bucket,
                spender=path_of(notes.get("spender")),
                ttl=ttl,
                allow_overdraft=guarded["allow_overdraft"],
            )

        placing = self._call(
            "try_hold_credits",
            as_hold,
            self._units.amount("amount", amount),
            ttl=ttl,
            description=description,
            bucket=self.bucket,
            **guarded,
        )
        if isinstance(self._executor, AsyncExecutor):
            return PendingHold(self._executor, placing, "hold")
        return self._executor.run(placing)

    @operation
    def capture(
        self,
        hold_id: int,
        amount: N | None = None,
        description: str | None = None,
        *,
        metadata: Any = None,
        allow_overdraft: bool | None = None,
    ) -> Call[CreditResult[N]]:
        """Settles a hold: deducts the amount, by default all that was held, and frees the rest.

        The entry has the hold's description and metadata, unless others are given. An excess, or
        any amount once the hold has lapsed, may be refused as `deduct` is, which leaves the hold
        as it was. Another amount for a settled hold raises InvalidArgument.
        """
        return self._repeatable(
            "try_capture_hold",
            self._accepted(CreditResult),
            self._units.id("hold_id", hold_id),
            self._units.amount("amount", amount),
            self._overdraft_for(allow_overdraft),
            description=description,
            metadata=metadata,
        )

    @operation
    def release(self, hold_id: int) -> Call[CreditResult[N]]:
        """Frees all of a hold. Raises InvalidArgument if it was captured."""
        hold = self._units.id("hold_id", hold_id)
        return self._repeatable("release_hold", self._accepted(CreditResult), hold)

    @operation
    def extend(self, hold_id: int, ttl: Duration) -> Call[datetime]:
        """Keeps a hold for at least this long from now, and returns when it will lapse.

        Raises InvalidArgument if it is settled or has lapsed.
        """
        return repeatable("extend_hold", instant, self.owner, hold_id, ttl)


class Credits(Bucket[E, int]):
    """One owner's bucket of whole credits, from `weir.credits()`. It needs no creating."""

    def __init__(self, executor: E, owner: str, bucket: str) -> None:
        super().__init__(executor, owner, bucket, WholeCredits())

    @operation
    def buckets(self) -> Call[list[str]]:
        """The buckets in which this owner has entries."""
        return repeatable("credit_buckets", scalars, self.owner)

    @operation
    def total(
        self, buckets: Sequence[str] | None = None, as_of: datetime | None = None
    ) -> Call[int]:
        """The sum of this owner's named buckets, or of all of them."""
        names = [buckets] if isinstance(buckets, str) else buckets
        return repeatable("credit_total", scalar, self.owner, buckets=names, as_of=as_of)
