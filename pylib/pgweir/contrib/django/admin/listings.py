"""A table of an operators' page. It is paged by key, so no page counts rows or skips over them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from django import forms
from django.db import connections
from django.utils.timezone import is_aware, localtime

from pgweir.calls.executor import Executor
from pgweir.client import Transaction

PAGE_SIZE = 50
Row = dict[str, Any]


@dataclass(frozen=True)
class Action:
    """A button on a row. It posts the row's `fields`, which `run` gets once they are cleaned."""

    name: str
    permission: str
    fields: Mapping[str, forms.Field]
    run: Callable[[Transaction[Executor], Row, Any], object]
    """Takes a client, the fields and the user. Returns False if it found nothing to do."""
    applies: Callable[[Row], bool] = lambda row: True


@dataclass(frozen=True)
class Listing:
    """A query, and how its rows are shown."""

    name: str
    query: str
    """Takes each filter (null if blank), `size`, and `after_<column>` for each column of `key`."""
    columns: tuple[str, ...]
    key: tuple[str, ...] = ()
    """The columns by which the next page finds its place. Without any, there is one page."""
    filters: Mapping[str, forms.Field] = field(default_factory=dict)
    amounts: tuple[str, ...] = ()
    """Columns in minor units, which are shown in the row's `currency` if it has one."""
    actions: tuple[Action, ...] = ()
    link: tuple[str, tuple[str, ...]] | None = None
    """The listing that the first column leads to, and the columns that become its filters."""
    note: str = ""

    def filter_form(self, data: Mapping[str, Any]) -> forms.Form:
        places = {f"after_{column}": text(widget=forms.HiddenInput) for column in self.key}
        return form_of({**self.filters, **places}, data)

    def read(self, alias: str, filters: Row) -> list[Row]:
        """A page, and one row more if there is a next page."""
        given = {name: None if value == "" else value for name, value in filters.items()}
        with connections[alias].cursor() as cursor:
            cursor.execute(self.query, {**given, "size": PAGE_SIZE + 1})
            names = [column.name for column in cursor.description]
            return [dict(zip(names, values, strict=True)) for values in cursor.fetchall()]

    def shown(self, row: Row, column: str) -> object:
        value = row[column]
        if isinstance(value, datetime):
            return f"{localtime(value) if is_aware(value) else value:%Y-%m-%d %H:%M:%S}"
        if column in self.amounts and value is not None:
            if not row["currency"]:
                return f"{value:,}"
            return f"{Decimal(value).scaleb(-row['scale']):,f}\N{NO-BREAK SPACE}{row['currency']}"
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def text(label: str | None = None, **options: Any) -> forms.Field:
    """A field for a key, in which spaces count."""
    return forms.CharField(label=label, strip=False, **{"required": False, **options})


def form_of(fields: Mapping[str, forms.Field], data: Mapping[str, Any]) -> forms.Form:
    form: forms.Form = type("Form", (forms.Form,), dict(fields))(data)
    return form
