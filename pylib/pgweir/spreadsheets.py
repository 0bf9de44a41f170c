"""CSV in which a spreadsheet takes amounts for numbers, and users' text for nothing else."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from io import StringIO
from itertools import chain
from typing import Any

from pgweir import Bucket, Executor, StatementLine

PAGE = 1000
STATEMENT_COLUMNS = [
    "entry_id",
    "created_at",
    "kind",
    "amount",
    "balance",
    "spender",
    "description",
    "metadata",
]


class _Plain(Decimal):
    """A number to the writer, which leaves it unquoted, but one that never has an exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def csv_lines(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The headers and then each row, one at a time, ending in CRLF. All but numbers are quoted."""
    for row in chain([headers], rows):
        csv.writer(line := StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_field, row))
        yield line.getvalue()


def _field(value: object) -> object:
    if isinstance(value, Decimal):
        return _Plain(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, str):
        return _inert(value)
    return "" if value is None else value


def _inert(text: str) -> str:
    """A spreadsheet would run "=1+1" and read "007" as 7. A leading apostrophe prevents both."""
    return text if not text or text[0].isalpha() or text[0] in "{[" else f"'{text}"


def statement_rows(bucket: Bucket[Executor, Any]) -> Iterator[list[object]]:
    """Every entry, oldest first, a page at a time. The first is read now, so errors come early."""

    def lines_from(page: list[StatementLine[Any]]) -> Iterator[StatementLine[Any]]:
        while page:
            yield from page
            page = bucket.statement(after=page[-1].entry_id, limit=PAGE)

    return map(_row, lines_from(bucket.statement(limit=PAGE)))


def _row(line: StatementLine[Any]) -> list[object]:
    figures = line.entry_id, line.created_at, line.kind, line.amount, line.balance
    return [*figures, _json(line.spender), line.description, _json(line.metadata)]


def _json(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)
