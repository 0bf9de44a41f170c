"""Named plans, and the owners who are on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pgweir.calls.call import Call, call, many, nothing, one, repeatable, scalar, select
from pgweir.calls.files import read_definition
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key
from pgweir.credits.plans import OnChange
from pgweir.credits.summaries import CreditSummary, Subscription, summary_of


@dataclass(frozen=True, slots=True)
class DefinedPlan:
    """The answer to defining a plan."""

    plan: str
    """Its name."""
    revision: int
    """Rises with each definition that differs from the last."""
    changed: bool
    """False if it was defined like this already."""


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan as it is defined now."""

    plan: str
    """Its name."""
    revision: int
    """Rises with each definition that differs from the last."""
    definition: dict[str, Any]
    """Its document."""


class SubscriptionCalls(CallGroup[E]):
    """Defining plans is for the installing role, and subscribing needs the manage level."""

    @operation
    def define_plan(
        self,
        document: Mapping[str, Any] | str | Path,
        *,
        on_change: Literal["next_period", "keep_usage"] = "next_period",
    ) -> Call[DefinedPlan]:
        """Defines a plan from a mapping or a file, or raises InvalidDefinition with every problem.

        Rates, slots and values apply at once. The sweep carries allowances and budgets to the
        subscribers, as `on_change` says.
        """
        if isinstance(document, str | Path):
            document = read_definition(document, parse_float=Decimal)  # money keeps every digit
        return repeatable("define_plan", one(DefinedPlan), document, on_change)

    @operation
    def drop_plan(self, plan: str) -> Call[bool]:
        """Removes a plan, and says whether it was there. With subscribers it raises."""
        return call("drop_plan", scalar, plan)

    @operation
    def plans(self) -> Call[list[Plan]]:
        """Every plan, by name."""
        return select("select * from weir.plans order by plan", many(Plan))

    @operation
    def subscribe(
        self,
        owner: Key,
        plan: str,
        *,
        as_of: datetime | None = None,
        on_change: OnChange = "keep_usage",
        idempotency_key: Key | None = None,
    ) -> Call[bool]:
        """Puts the owner on a plan. Pass the time of the payment provider's event as `as_of`.

        It returns False, and changes nothing, for a repeat or an event older than the last.
        """
        event = {"as_of": as_of, "on_change": on_change, "idempotency_key": idempotency_key}
        return call("subscribe", scalar, owner, plan, **event)

    @operation
    def unsubscribe(
        self,
        owner: Key,
        *,
        as_of: datetime | None = None,
        on_change: OnChange = "next_period",
        idempotency_key: Key | None = None,
    ) -> Call[bool]:
        """Like `subscribe`, to no plan. By default the owner keeps its plan for this period."""
        event = {"as_of": as_of, "on_change": on_change, "idempotency_key": idempotency_key}
        return call("unsubscribe", scalar, owner, **event)

    @operation
    def subscription(self, owner: Key) -> Call[Subscription | None]:
        """The owner's plan, and the change that is waiting; None if it is on no plan."""
        return select(
            "select * from weir.find_subscription($1)",
            lambda rows: one(Subscription)(rows) if rows else None,
            owner=owner,
        )

    @operation
    def plan_value(self, owner: Key, name: str) -> Call[int | None]:
        """One of the values of the owner's plan; None if it has no plan, or the plan lacks it."""
        return repeatable("plan_value", scalar, owner, name)

    @operation
    def credit_summary(self, owner: Key) -> Call[CreditSummary]:
        """The owner's plan and every bucket, from one snapshot."""
        return repeatable("credit_summary", summary_of, owner)

    @operation
    def close_owner(self, owner: Key) -> Call[None]:
        """Ends the owner's plan, allowances, scheduled additions, watches and holds, now."""
        return repeatable("close_owner", nothing, owner)
