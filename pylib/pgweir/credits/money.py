"""A bucket of money, in `Decimal`."""

import json
from datetime import datetime
from decimal import Decimal
from typing import Any

from pgweir.credits.ledger import Ledger
from pgweir.credits.results import CreditResult
from pgweir.db.call import Call, Rows, repeatable
from pgweir.db.group import E, operation
from pgweir.db.values import whole


class Money(Ledger[E, Decimal]):
    """One owner's bucket of money, from `weir.money()`. Amounts are `Decimal`, never rounded.

    A float, another currency or too many decimals raises InvalidArgument.
    """

    currency: str
    """The currency that the bucket must hold."""

    def __init__(self, executor: E, owner: str, bucket: str, currency: str) -> None:
        super().__init__(executor, owner, bucket)
        self.currency = currency

    def _change(self, verb: str, amount: Decimal, **optional: Any) -> Call[CreditResult[Decimal]]:
        return self._write(
            f"{verb}_money",
            self._decoder(CreditResult, _exact_row),
            amount if isinstance(amount, Decimal) else Decimal(whole("amount", amount)),
            self.currency,
            bucket=self.bucket,
            **optional,
        )

    @operation
    def balance(self, as_of: datetime | None = None) -> Call[Decimal]:
        """The balance in whole currency units, now or at `as_of`; 0 for an unknown owner."""
        arguments = self.owner, self.currency, self.bucket, as_of
        return repeatable("money_balance", lambda rows: Decimal(rows[0]), *arguments)


def _exact_row(rows: Rows) -> dict[str, Any]:
    row: dict[str, Any] = json.loads(rows[0], parse_float=Decimal, parse_int=Decimal)
    return {**row, "entry_id": row["entry_id"] and int(row["entry_id"])}
