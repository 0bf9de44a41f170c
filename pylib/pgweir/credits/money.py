"""A bucket of money, in `Decimal`."""

from decimal import Decimal

from pgweir.calls.group import E
from pgweir.credits.bucket import Bucket
from pgweir.credits.units import Currency


class Money(Bucket[E, Decimal]):
    """One owner's bucket of money, from `weir.money()`. Amounts are `Decimal`, never rounded.

    A float, another currency, too many decimals, or an entry or hold of another bucket raises
    InvalidArgument.
    """

    currency: str
    """The currency that the bucket must hold."""

    def __init__(self, executor: E, owner: str, bucket: str, currency: str) -> None:
        super().__init__(executor, owner, bucket, Currency(owner, bucket, currency))
        self.currency = currency
