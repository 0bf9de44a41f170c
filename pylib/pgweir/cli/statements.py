"""A bucket's statement as CSV, in which a spreadsheet takes users' text for nothing else."""

import csv
import json
from collections.abc import Iterator
from datetime import UTC
from typing import Any, TextIO

from pgweir import StatementLine
from pgweir.cli.buckets import AnyBucket
from pgweir.text import printable

PAGE = 1000
_HEADER = "entry_id created_at kind amount balance spender description metadata"


def write_statement(bucket: AnyBucket, file: TextIO) -> None:
    """Writes every entry, oldest first, with one page in memory at a time."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    shown = printable if file.isatty() else str
    page = bucket.statement(limit=PAGE)  # before the header, so that an error writes nothing
    writer.writerow(_HEADER.split())
    for line in _lines_from(page, bucket):
        texts = _json(line.spender), line.description or "", _json(line.metadata)
        figures = line.entry_id, line.created_at.astimezone(UTC).isoformat(), line.kind
        writer.writerow([*figures, line.amount, line.balance, *(shown(_inert(t)) for t in texts)])


def _lines_from(page: list[StatementLine[Any]], bucket: AnyBucket) -> Iterator[StatementLine[Any]]:
    while page:
        yield from page
        page = bucket.statement(after=page[-1].entry_id, limit=PAGE)


def _json(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _inert(text: str) -> str:
    """A spreadsheet would run "=1+1" and read "007" as 7. A leading apostrophe prevents both."""
    return text if not text or text[0].isalpha() or text[0] in "{[" else f"'{text}"
