"""A bucket's whole statement as CSV."""

import json
from collections.abc import Iterator
from typing import Any

from pgweir import StatementLine
from pgweir.cli.buckets import AnyBucket
from pgweir.cli.spreadsheets import print_csv

PAGE = 1000
_HEADER = "entry_id created_at kind amount balance spender description metadata"


def print_statement(bucket: AnyBucket) -> None:
    """Writes every entry, oldest first, with one page in memory at a time."""
    page = bucket.statement(limit=PAGE)  # before the header, so that an error writes nothing
    print_csv(_HEADER.split(), map(_row, _lines_from(page, bucket)))


def _lines_from(page: list[StatementLine[Any]], bucket: AnyBucket) -> Iterator[StatementLine[Any]]:
    while page:
        yield from page
        page = bucket.statement(after=page[-1].entry_id, limit=PAGE)


def _row(line: StatementLine[Any]) -> list[object]:
    figures = line.entry_id, line.created_at, line.kind, line.amount, line.balance
    return [*figures, _json(line.spender), line.description, _json(line.metadata)]


def _json(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)
