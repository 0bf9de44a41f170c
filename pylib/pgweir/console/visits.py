"""One request for a page: who makes it, what it asks, and how it reads the database."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from pgweir.console.readers import Client, Reader, Row
from pgweir.errors import InvalidArgument

PAGE_SIZE = 50
REACH = 10_000
"""How many rows a search or a count reads, unless the visitor asks for all."""


@dataclass(frozen=True)
class Listing:
    """One page of rows, with the addresses of its neighbours."""

    rows: list[Row]
    next: str | None = None
    first: str | None = None
    is_cut: bool = False
    """The search ended at its reach, so there may be more."""


@dataclass(frozen=True)
class Visit(Reader):
    """What a server gives the pages."""

    page: str
    fields: Mapping[str, str]
    """The query, and the form of a POST."""
    transact: Callable[[Callable[[Client], Any]], Any]
    """Runs a function in a transaction of its own, or a savepoint."""
    actor: str
    may: Callable[[str], bool]
    """Takes the codename of a permission, as the Django admin has them."""
    address_of: Callable[[str], str]
    """Takes a page's name."""
    zone: ZoneInfo
    csrf: tuple[str, str]
    """The name and value of the hidden field that a POST needs."""

    def link(self, page: str, /, **fields: object) -> str:
        given = {name: value for name, value in fields.items() if value is not None and value != ""}
        address = self.address_of(page)
        return f"{address}{'&' if '?' in address else '?'}{urlencode(given)}".rstrip("?&")

    def here(self, **changes: object) -> str:
        """This page's address, with some fields changed."""
        return self.link(self.page, **{**self.fields, **changes})

    def text(self, name: str, default: str = "") -> str:
        if "\0" in (value := self.fields.get(name) or default):
            raise InvalidArgument(f"{name} cannot contain a null character")
        return value

    def required(self, name: str) -> str:
        if not (value := self.text(name)):
            raise InvalidArgument(f"this page needs a value for {name.replace('_', ' ')}")
        return value

    def number(self, name: str) -> int | None:
        if not (value := self.text(name).strip()):
            return None
        if not (value.isdecimal() and len(value) < 19):
            raise InvalidArgument(f"{name.replace('_', ' ')} must be a whole number, not {value!r}")
        return int(value)

    def paged(
        self, rows: list[Row], column: str, field: str = "after", cut: bool = False
    ) -> Listing:
        """Takes up to one row more than a page holds. `column` is where the next page starts."""
        has_more = len(rows) > PAGE_SIZE
        return Listing(
            rows[:PAGE_SIZE],
            next=self.here(**{field: rows[PAGE_SIZE - 1][column]}) if has_more else None,
            first=self.here(**{field: None}) if self.text(field) else None,
            is_cut=cut and not has_more,
        )

    def search(self, source: str, test: str, column: str, *arguments: object) -> Listing:
        """A page of the rows of an ordered query that pass a test, from those within reach."""
        reach = self.reach or "null"
        query = f"""
            select *, {test} as passes
            from (select *, row_number() over () as place from ({source} limit {reach}) s) reached
            where {test} or place = {reach} limit {PAGE_SIZE + 1}"""
        rows = self.rows(query, *arguments)
        is_cut = any(row["place"] == reach for row in rows)
        return self.paged([row for row in rows if row["passes"]], column, cut=is_cut)

    def count_by(self, column: str, source: str, *arguments: object) -> tuple[dict[str, int], bool]:
        """How many rows within reach have each value, and whether the reach ended the count."""
        query = f"""
            select {column} as name, count(*) from ({source} limit {self.reach or "null"}) reached
            group by 1"""
        counts = {row["name"]: row["count"] for row in self.rows(query, *arguments)}
        return counts, sum(counts.values()) == self.reach

    @property
    def reach(self) -> int | None:
        return None if self.text("all") else REACH
