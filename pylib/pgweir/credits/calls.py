"""The credit methods of a client."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from pgweir.calls.arguments import batch
from pgweir.calls.call import Call, Rows, call, many, nothing, repeatable, scalars
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key, key_text
from pgweir.credits.bucket import Credits
from pgweir.credits.money import Money
from pgweir.credits.refusals import require_ok
from pgweir.credits.results import BatchResult, CreditProblem, CreditResult
from pgweir.credits.scope import Spender, overdraft_from_environment, path_of
from pgweir.credits.units import with_decimals
from pgweir.denials import with_denials


@dataclass(frozen=True)
class Change:
    """One change of a batch, with the arguments of `Credits.modify`."""

    owner: Key
    """Whose credit changes."""
    amount: int
    """Signed, and not zero."""
    description: str | None = None
    """Text that is kept with the entry."""
    bucket: str = "default"
    """Which of the owner's buckets changes."""
    metadata: Any = None
    """A JSON value that is kept with the entry."""
    idempotency_key: Key | None = None
    """A repeat with this owner and key, in this batch or a later call, gets the first result."""
    allow_overdraft: bool | None = None
    """Switches the guard off or on for this change, whatever the settings say."""
    spender: Spender | None = None
    """Whose budgets count it, if it is negative."""


@dataclass(frozen=True)
class UsageRecord:
    """One usage of a batch, with the arguments of `Credits.record_usage`."""

    owner: Key
    """Who pays."""
    amount: int | Decimal
    """Whole credits, or with `currency`, a Decimal."""
    occurred_at: datetime | None = None
    """When the work was done; by default now."""
    description: str | None = None
    """Text that is kept with the entry."""
    bucket: str = "default"
    """Which of the owner's buckets pays."""
    metadata: Any = None
    """A JSON value that is kept with the entry."""
    idempotency_key: Key | None = None
    """A repeat with this owner and key, in this batch or a later call, gets the first result."""
    spender: Spender | None = None
    """Whose budgets count it."""
    currency: str | None = None
    """For a money bucket."""


class CreditCalls(CallGroup[E]):
    """The calls of the credit ledger."""

    def credits(self, owner: Key, bucket: str = "default") -> Credits[E]:
        """One bucket of one owner. This sends nothing, and neither needs creating first."""
        return Credits(self._executor, key_text("owner", owner), bucket)

    def money(self, owner: Key, currency: str, bucket: str = "default") -> Money[E]:
        """A bucket that `configure_money` has given this currency."""
        return Money(self._executor, key_text("owner", owner), bucket, currency)

    @operation
    def modify_credits_batch(
        self, changes: Iterable[Change], *, atomic: bool = False
    ) -> Call[list[BatchResult]]:
        """Applies up to 10,000 changes as if in the order given, and returns a result for each.

        A refused change has a false result, and the others go ahead. With `atomic`, it raises
        BudgetExceeded or InsufficientCredits, and none does.
        """
        overdraft = {"allow_overdraft": overdraft_from_environment()}
        items: list[dict[str, Any]] = [overdraft | _item(change) for change in changes]

        def decode(rows: Rows) -> list[BatchResult]:
            results = scalars(rows)
            for row, item in zip(results, items, strict=True):
                if atomic and row["refused"]:
                    require_ok(row, item["owner"], item["bucket"])
            return [with_denials(BatchResult, row) for row in results]

        made = call("try_modify_credits_batch", decode, batch("changes", items), atomic)
        made.repeatable = all("idempotency_key" in item for item in items)
        return made

    @operation
    def record_usage_batch(self, usages: Iterable[UsageRecord]) -> Call[list[CreditResult[Any]]]:
        """Books up to 10,000 usages, all or none, and returns a result for each, in order."""
        items = list(map(_item, usages))

        def decode(rows: Rows) -> list[CreditResult[Any]]:
            return [
                with_denials(
                    CreditResult, (with_decimals if "currency" in item else json.loads)(row)
                )
                for row, item in zip(rows, items, strict=True)
            ]

        made = call("record_usage_batch", decode, batch("usages", items))
        made.repeatable = all("idempotency_key" in item for item in items)
        return made

    @operation
    def configure_credits(
        self,
        *,
        minimum_balance: int | None = None,
        allow_overdraft: bool | None = None,
        bucket: str | None = None,
        owner: Key | None = None,
        unset: Sequence[Literal["minimum_balance", "allow_overdraft"]] = (),
    ) -> Call[None]:
        """Sets the guard for everyone, a bucket, or an owner's bucket; the most specific wins.

        What is left out stays as it was. `unset` names the settings to remove.
        """
        scope = bucket, None if owner is None else key_text("owner", owner)
        return repeatable(
            "configure_credits", nothing, minimum_balance, allow_overdraft, *scope, unset
        )

    @operation
    def configure_money(self, bucket: str, currency: str, scale: int) -> Call[None]:
        """Gives a bucket, for all owners, a currency and `scale` decimals.

        Once the bucket has amounts in it, changing either raises InvalidArgument.
        """
        return repeatable("configure_money", nothing, bucket, currency, scale)

    @operation
    def verify_credits(self, owner: Key | None = None) -> Call[list[CreditProblem]]:
        """Every disagreement between the ledger and what is derived from it."""
        return repeatable(
            "verify_credits",
            many(CreditProblem),
            None if owner is None else key_text("owner", owner),
        )


def _item(record: Change | UsageRecord) -> dict[str, Any]:
    given = vars(record) | {"owner": key_text("owner", record.owner)}
    given["spender"] = path_of(record.spender)
    return {name: value for name, value in given.items() if value is not None}
