"""A bucket with all its calls, and the kind that counts whole credits."""

from collections.abc import Sequence
from datetime import datetime

from pgweir.credits.hold_calls import HoldCalls
from pgweir.credits.ledger import Ledger
from pgweir.credits.plans import PlanCalls
from pgweir.credits.reports import ReportCalls
from pgweir.credits.results import N
from pgweir.credits.units import WholeCredits
from pgweir.credits.watches import WatchCalls
from pgweir.db.call import Call, repeatable, scalar, scalars
from pgweir.db.group import E, operation


class Bucket(Ledger[E, N], HoldCalls[E, N], PlanCalls[E, N], ReportCalls[E, N], WatchCalls[E, N]):
    """One bucket of one owner, of credits or of money."""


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
