"""Reading the public views, for the pages and for the commands that print the same."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from pgweir import Bucket, Executor
from pgweir.calls.call import select
from pgweir.calls.group import executor_of
from pgweir.client import Calls

Row = dict[str, Any]
Client = Calls[Executor]


@dataclass(frozen=True)
class Reader:
    """It remembers the time and the currencies, so make one for each page."""

    weir: Client

    def rows(self, query: str, *arguments: object) -> list[Row]:
        """Runs a query on the public views. Each argument is sent as text, for it to cast."""
        texts = [None if value is None else str(value) for value in arguments]
        call = select(
            query, lambda rows: [json.loads(r, parse_float=Decimal) for r in rows], *texts
        )
        return executor_of(self.weir).run(call)

    def value(self, expression: str, *arguments: object) -> Any:
        return self.rows(f"select ({expression}) as value", *arguments)[0]["value"]

    @cached_property
    def now(self) -> datetime:
        return datetime.fromisoformat(self.value("weir.read_clock()"))

    @cached_property
    def can_manage(self) -> bool:
        """Whether the database role has the manage level."""
        return bool(self.value("has_table_privilege('weir.operator_actions', 'select')"))

    @cached_property
    def _money(self) -> dict[str, Row]:
        return {row["bucket"]: row for row in self.rows("select * from weir.money_buckets")}

    def currency(self, bucket: str) -> str | None:
        return self._money.get(bucket, {}).get("currency")

    def from_ledger(self, count: int | Decimal, bucket: str) -> Decimal:
        """A figure of the ledger, in its bucket's currency if that has one."""
        return Decimal(f"{int(count)}e-{self._money.get(bucket, {}).get('scale', 0)}")

    def bucket(self, owner: str, name: str) -> Bucket[Executor, Any]:
        """It answers in its currency, if it has one."""
        if currency := self.currency(name):
            return self.weir.money(owner, currency, name)
        return self.weir.credits(owner, name)
