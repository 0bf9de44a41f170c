"""A bucket's allowance, budgets and minimum."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pgweir.calls.call import Call, Rows, build, call, nothing, repeatable, scalar
from pgweir.calls.group import E, operation
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration
from pgweir.credits.results import N
from pgweir.credits.scope import Scope, Spender, path_of

T = TypeVar("T")
OnChange = Literal["keep_usage", "next_period", "reset"]
"""What a change of an allowance does to the current period."""

# An interval's own text depends on the session's IntervalStyle, so it is read part by part.
_PARTS = "year", "month", "day", "hour", "minute", "second"
_EVERY_PARTS = f"array[{', '.join(f'extract({part} from every)' for part in _PARTS)}]"
_OF_BUCKET = f"select *, {_EVERY_PARTS} as every_parts from {{}}($1, $2)"
_ALLOWANCE = _OF_BUCKET.format("weir.find_allowance")
_BUDGETS = _OF_BUCKET.format("weir.list_budgets") + " order by spender, every"


@dataclass(frozen=True, slots=True)
class Allowance(Generic[N]):
    """An allowance in its current period."""

    amount: N
    """What this period was given, without rollover."""
    every: str
    """The period's length, such as "1 month", which `set_allowance` takes back unchanged."""
    period_start: datetime
    """When this period began."""
    period_end: datetime
    """When it renews."""
    used: N
    """How much of this period's credit is gone, without overage."""
    remaining: N
    """What is left, with rollover, and with what holds have reserved."""
    rollover: N
    """What came over from earlier periods."""
    rollover_max: N
    """The most that can go over to the next."""
    next_amount: N
    """What the next period will be given."""
    anchor: datetime
    """The instant from which periods are counted."""
    time_zone: str
    """The zone whose days and months they follow."""
    overage: N
    """What this period has spent beyond the balance, less refunds. It is the thing to invoice."""
    overage_max: N
    """The most that it may."""
    from_plan: bool
    """False if it is the owner's own."""


@dataclass(frozen=True, slots=True)
class Budget(Generic[N]):
    """A budget in its current period. It has room for `max` less `used` and `held`."""

    spender: list[str]
    """The path that it caps, with all below it; empty for the whole owner."""
    every: str
    """The period's length, such as "1 month", which `remove_budget` takes back unchanged."""
    max: N
    """What a period may spend."""
    used: N
    """What this period has spent, less refunds."""
    held: N
    """What open holds take of it."""
    period_start: datetime
    """When this period began."""
    period_end: datetime
    """When `used` starts again from 0."""
    anchor: datetime
    """The instant from which periods are counted."""
    time_zone: str
    """The zone whose days and months they follow."""
    from_plan: bool
    """False if it is the owner's own."""


class PlanCalls(Scope[E, N]):
    """The calls for a bucket's plan. Changing it needs the manage level."""

    @operation
    def set_allowance(
        self,
        amount: N,
        every: Duration | None = None,
        *,
        anchor: datetime | None = None,
        time_zone: str | None = None,
        rollover_max: N | None = None,
        overage_max: N | None = None,
        on_change: OnChange = "keep_usage",
        idempotency_key: Key | None = None,
    ) -> Call[None]:
        """Gives the bucket `amount` for each period, from the current one on.

        Up to `rollover_max` of what is left comes on top, and up to `overage_max` may be spent
        beyond the balance. What is left out stays as it was; at first it is a month, from now, in
        UTC, with neither. "keep_usage" counts what this period has used against the new terms,
        "next_period" waits for the renewal, and "reset" starts a period now, unless its `anchor`
        is no later than an earlier reset's.
        """
        return repeatable(
            "set_allowance",
            nothing,
            self.owner,
            self._units.amount("amount", amount),
            every=every,
            bucket=self.bucket,
            anchor=anchor,
            time_zone=time_zone,
            rollover_max=self._units.amount("rollover_max", rollover_max),
            overage_max=self._units.amount("overage_max", overage_max),
            on_change=on_change,
            idempotency_key=idempotency_key,
        )

    @operation
    def cancel_allowance(self) -> Call[bool]:
        """Stops the renewals, and says whether there were any. This period's credit stays."""
        return call("cancel_allowance", scalar, self.owner, self.bucket)

    @operation
    def allowance(self) -> Call[Allowance[N] | None]:
        """The allowance as it is now; None if there is none, or the owner's own was cancelled."""
        return self._select(_ALLOWANCE, lambda rows: next(iter(self._plans(Allowance, rows)), None))

    @operation
    def set_budget(
        self,
        spender: Spender,
        max: N,
        every: Duration = "1 month",
        *,
        anchor: datetime | None = None,
        time_zone: str | None = None,
    ) -> Call[None]:
        """Caps what a spender, and all below it, may spend in a period; `[]` is the whole owner.

        A spender may have one budget for each `every`. What this period has already spent counts.
        `anchor` and `time_zone` stay as they were if left out; at first, periods are the days,
        weeks or months of the calendar in UTC.
        """
        budget = path_of(spender), self._units.amount("max", max), every, self.bucket
        return repeatable(
            "set_budget", nothing, self.owner, *budget, anchor=anchor, time_zone=time_zone
        )

    @operation
    def remove_budget(self, spender: Spender, every: Duration = "1 month") -> Call[bool]:
        """Removes one budget, and says whether it was there."""
        return call("remove_budget", scalar, self.owner, path_of(spender), every, self.bucket)

    @operation
    def clear_budget(self, spender: Spender, every: Duration = "1 month") -> Call[bool]:
        """Makes a budget forget what this period has used, and says whether there is one."""
        return call("clear_budget", scalar, self.owner, path_of(spender), every, self.bucket)

    @operation
    def budgets(self) -> Call[list[Budget[N]]]:
        """The bucket's budgets as they are now, each before those below it."""
        return self._select(_BUDGETS, lambda rows: self._plans(Budget, rows))

    @operation
    def set_minimum_balance(self, minimum_balance: N | None) -> Call[None]:
        """Sets how low this owner's bucket may go; a negative minimum is a line of credit.

        None removes it, so that the bucket's or everyone's minimum applies again.
        """
        minimum = self._units.amount("minimum_balance", minimum_balance)
        return repeatable("set_minimum_balance", nothing, self.owner, minimum, self.bucket)

    def _plans(self, kind: type[T], rows: Rows) -> list[T]:
        return [build(kind, row | {"every": _in_words(row)}) for row in self._units.parse(rows)]


def _in_words(row: dict[str, Any]) -> str:
    """The row's `every` as text, since a timedelta has no months."""
    return " ".join(
        f"{count:f}".rstrip("0").rstrip(".") + f" {part}{'' if count == 1 else 's'}"
        for part, count in zip(_PARTS, row["every_parts"], strict=True)
        if count
    )
