"""CSV in which a spreadsheet takes amounts for numbers, and users' text for nothing else."""

import codecs
import csv
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal

from pgweir.text import printable


class _Plain(Decimal):
    """A number to the writer, which leaves it unquoted, but one that never has an exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Streams the rows to standard output, in UTF-8 whatever the locale."""
    file = codecs.getwriter("utf-8")(sys.stdout.buffer)
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    on_terminal = sys.stdout.isatty()
    writer.writerow(headers)
    writer.writerows([_field(value, on_terminal) for value in row] for row in rows)
    file.flush()


def _field(value: object, on_terminal: bool) -> object:
    if isinstance(value, Decimal):
        return _Plain(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, str):
        return printable(_inert(value)) if on_terminal else _inert(value)
    return "" if value is None else value


def _inert(text: str) -> str:
    """A spreadsheet would run "=1+1" and read "007" as 7. A leading apostrophe prevents both."""
    return text if not text or text[0].isalpha() or text[0] in "{[" else f"'{text}"
