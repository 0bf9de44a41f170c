"""Printing. Users' text is shown as text: it can neither style nor control the terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from datetime import UTC, datetime
from decimal import Decimal

import click
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from pgweir.spreadsheets import csv_lines
from pgweir.text import printable


def say(line: str) -> None:
    """Prints one line, with control characters escaped, newlines among them."""
    click.echo(printable(line))


def time_text(moment: datetime) -> str:
    """An instant in UTC, to the second."""
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def amount_text(amount: int | Decimal, currency: str | None, sign: str = "") -> str:
    """An amount for a sentence: 150, or 1.50 USD. With the sign "+", it always has one."""
    return f"{Decimal(amount):{sign}f}" + (f" {currency}" if currency else "")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Long cells fold to fit a terminal. A pipe is 1,000 wide, so that grep finds whole rows."""
    table = Table(box=box.SIMPLE_HEAD, title=_cell(title), title_justify="left", show_edge=False)
    for header in headers:
        table.add_column(_cell(header), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe has no width, and folded cells would defeat grep
    console.print(table)


def print_part(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """One of several tables, unless it is empty."""
    if rows:
        click.echo()
        print_table(headers, rows, title)


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Streams the rows to standard output, in UTF-8 whatever the locale."""
    on_terminal = sys.stdout.isatty()
    for line in csv_lines(headers, rows):
        sys.stdout.buffer.write((f"{printable(line[:-2])}\r\n" if on_terminal else line).encode())
    sys.stdout.buffer.flush()


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, datetime):
        return Text(time_text(value))
    if isinstance(value, int) and not isinstance(value, bool):
        return Text(str(value), justify="right")
    if isinstance(value, Decimal):
        return Text(f"{value:f}", justify="right")
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    return Text("" if value is None else printable(str(value)))


def print_records(records: Sequence[object], columns: str, as_json: bool) -> None:
    """Dataclasses: whole as JSON, or the named fields as a table."""
    names = columns.split()
    if as_json:
        print_json(records)
    else:
        print_table(names, [[getattr(record, name) for name in names] for record in records])


def print_json(value: object) -> None:
    """Dataclasses become objects, decimals become strings, and times become ISO 8601 in UTC."""
    click.echo(json.dumps(value, indent=2, default=_plain))


def _plain(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.astimezone(UTC).isoformat() if isinstance(value, datetime) else str(value)


def progress() -> Progress:
    """A progress bar on standard error, shown only on a terminal."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
