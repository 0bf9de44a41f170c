from collections.abc import Sequence
from typing import Any
from zoneinfo import ZoneInfo

import click

from pgweir import Weir, times
from pgweir.cli.columns import print_limits
from pgweir.cli.options import pass_weir
from pgweir.cli.output import print_part, say
from pgweir.cli.owners import print_summary
from pgweir.cli.usage import print_bars
from pgweir.console import customers, words
from pgweir.console.readers import Reader

_ENTRIES = 10
_ENTRY_COLUMNS = ["entry_id", "created_at", "kind", "amount", "balance", "spender", "description"]


@click.group("owner")
def command() -> None:
    """Look at one customer."""


@command.command()
@click.argument("owner")
@click.option("--days", type=click.IntRange(1, 3660), default=7, show_default=True)
@click.option("--time-zone", type=times.zone, default="UTC", show_default=True, help="Of the days.")
@pass_weir
def show(weir: Weir, owner: str, days: int, time_zone: ZoneInfo) -> None:
    """Show OWNER's plan, buckets, limits, open tickets, usage and latest entries."""
    reader = Reader(weir)
    found = customers.standing(reader, owner)
    if not found["is_known"]:
        raise click.ClickException(f"nothing has ever been stored for {owner!r}")
    print_summary(found["summary"])
    print_limits(found["limits"])
    tickets = [_ticket(reader, row) for row in found["tickets"]]
    print_part(
        "Open tickets",
        ["ticket_id", "bucket", "spender", "reserved", "reported", "expires_at"],
        tickets,
    )
    for name, figures in found["summary"].buckets.items():
        bucket, shown = reader.bucket(owner, name), times.last_days(days, time_zone)
        unit = f"{name}, in {figures.currency}" if figures.currency else name
        lines = bucket.usage(
            times.start_of(shown[0], time_zone), by="spender", time_zone=time_zone.key
        )
        click.echo()
        say(f"Spent from {unit}, by day in {time_zone.key}")
        print_bars(lines, shown, time_zone, ["spender"], [])
        entries = bucket.statement(limit=_ENTRIES, newest_first=True)
        rows = [[getattr(entry, column) for column in _ENTRY_COLUMNS] for entry in entries]
        print_part(
            f"The latest entries of {unit}; `credits statement` has all", _ENTRY_COLUMNS, rows
        )


def _ticket(reader: Reader, row: dict[str, Any]) -> Sequence[object]:
    amounts = (
        reader.from_ledger(row[name] or 0, row["bucket"]) for name in ("reserved", "reported")
    )
    lapses = words.instant(row["expires_at"])
    return row["ticket_id"], row["bucket"], row["spender"], *amounts, lapses
