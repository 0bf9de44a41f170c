"""What a number on the command line means, so that money is never mistaken for minor units."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

import click

from pgweir import Weir
from pgweir.calls.call import scalars, select
from pgweir.calls.group import executor_of
from pgweir.calls.values import text
from pgweir.cli.options import Decorator
from pgweir.text import printable

_CURRENCY = "select currency, scale from weir.money_buckets where bucket = $1"
minor_units_option = click.option(
    "--minor-units", is_flag=True, help="The amounts given are whole minor units, such as cents."
)


@dataclass(frozen=True)
class Written:
    """A number whose unit is not known yet. No call takes one, so it has to pass `Unit.read`."""

    number: int | Decimal


@dataclass(frozen=True)
class Unit:
    """What a bucket counts: a currency with so many decimals, or without one, whole credits."""

    bucket: str
    currency: str | None = None
    scale: int = 0

    def from_ledger(self, count: int) -> int | Decimal:
        """A figure of the ledger in this unit. It is exact, whatever the decimal context."""
        return Decimal(f"{count}e-{self.scale}") if self.currency else count

    def read(self, written: Written, in_currency: bool, in_minor_units: bool) -> int | Decimal:
        """The amount that was meant. A usage error unless the options leave only one meaning."""
        number = written.number
        if in_currency and in_minor_units:
            raise click.UsageError("give --currency or --minor-units, not both")
        if in_currency:
            return number
        if self.currency and not in_minor_units:
            raise click.UsageError(printable(self._choice(number)))
        if isinstance(number, Decimal):
            raise click.UsageError("an amount with decimals needs --currency, on a money bucket")
        return self.from_ledger(number)

    def _choice(self, number: int | Decimal) -> str:
        minor = f"whole units of {self.from_ledger(1):f} {self.currency}"
        return (
            f"bucket {self.bucket!r} holds money, so say what {Decimal(number):f} means: "
            f"add --currency {self.currency} for {self.currency}, or --minor-units for {minor}"
        )


def unit_of(weir: Weir, bucket: str) -> Unit:
    """Looks a bucket's currency up."""
    found = executor_of(weir).run(select(_CURRENCY, scalars, bucket=text("bucket", bucket)))
    return Unit(bucket, **found[0]) if found else Unit(bucket)


def amount(written: str) -> Written:
    """The type of every argument and option that is an amount. `pass_bucket` gives it its unit."""
    try:
        return Written(Decimal(written) if "." in written else int(written))
    except (InvalidOperation, ValueError):
        raise ValueError(f"{written!r} is not an amount") from None


def amount_argument(name: str = "amount", required: bool = True) -> Decorator:
    """Adds an argument that is an amount, and --minor-units. It goes below `pass_bucket`."""
    argument = click.argument(name, type=amount, required=required)
    return lambda command: minor_units_option(argument(command))
