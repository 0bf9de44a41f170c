"""Jobs that are enqueued when a balance or a budget crosses a mark."""

from decimal import Decimal

from pgweir.calls.call import Call, call, nothing, repeatable, scalar
from pgweir.calls.group import E, operation
from pgweir.calls.values import Duration
from pgweir.credits.results import N
from pgweir.credits.scope import Scope, Spender, path_of


class WatchCalls(Scope[E, N]):
    """The calls that set and remove a bucket's watches, which need the manage level.

    A job's arguments are JSON, so a money bucket's figures reach it in minor units.
    """

    @operation
    def watch(self, below: N, job: str, *, repeat_every: Duration | None = None) -> Call[None]:
        """Enqueues the job of this name each time the balance falls below the mark, by any cause.

        With `repeat_every`, it comes again at that interval while the balance stays below. The
        job's arguments are `owner`, `bucket`, `below`, `balance` and `at`.
        """
        mark = self._units.amount("below", below)
        return repeatable(
            "watch_credits", nothing, self.owner, mark, job, self.bucket, repeat_every
        )

    @operation
    def unwatch(self, below: N, job: str) -> Call[bool]:
        """Removes one watch on the balance, and says whether it was there."""
        mark = self._units.amount("below", below)
        return call("unwatch_credits", scalar, self.owner, mark, job, self.bucket)

    @operation
    def watch_allowance(self, share: float | Decimal, job: str) -> Call[None]:
        """Enqueues the job of this name when a period has used `share` of the allowance.

        The job's arguments are `owner`, `bucket`, `share`, `amount`, `used` and `period_end`.
        """
        return repeatable("watch_allowance", nothing, self.owner, share, job, self.bucket)

    @operation
    def unwatch_allowance(self, share: float | Decimal, job: str) -> Call[bool]:
        """Removes one watch on the allowance, and says whether it was there."""
        return call("unwatch_allowance", scalar, self.owner, share, job, self.bucket)

    @operation
    def watch_budget(
        self, spender: Spender, share: float | Decimal, job: str, every: Duration = "1 month"
    ) -> Call[None]:
        """Enqueues the job of this name when a budget's `used` reaches `share` of its `max`.

        The job's arguments are `owner`, `bucket`, `spender`, `every`, `share`, `max`, `used` and
        `period_end`. The watch goes when its budget is removed.
        """
        watch = path_of(spender), share, job, every, self.bucket
        return repeatable("watch_budget", nothing, self.owner, *watch)

    @operation
    def unwatch_budget(
        self, spender: Spender, share: float | Decimal, job: str, every: Duration = "1 month"
    ) -> Call[bool]:
        """Removes one watch on a budget, and says whether it was there."""
        watch = path_of(spender), share, job, every, self.bucket
        return call("unwatch_budget", scalar, self.owner, *watch)
