"""Turns what a lifecycle's triggers refuse into pgweir's exceptions, and into form errors."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import cache
from typing import Any

from django.core.exceptions import ValidationError
from django.db import DatabaseError, DataError, IntegrityError, transaction
from django.db.models import FileField

from pgweir.compat.django import insert
from pgweir.contrib.django.definitions import Document, field_of, governed_columns
from pgweir.contrib.django.lookup import definitions_by_table
from pgweir.contrib.django.wording import Words
from pgweir.db import driver
from pgweir.errors import WeirError


def translate_errors(connection: Any, **signal: object) -> None:
    """Makes every statement on this connection raise pgweir's errors as pgweir's exceptions."""
    if connection.vendor == "postgresql" and _translating not in connection.execute_wrappers:
        # An open `execute_wrapper` block removes the last wrapper when it ends, so this goes first.
        connection.execute_wrappers.insert(0, _translating)


def _translating(execute: Callable[..., object], *statement: object) -> object:
    try:
        return execute(*statement)
    except DatabaseError as error:
        ours = driver.translated(error)
        # PostgreSQL shares some SQLSTATEs with pgweir, but only pgweir's errors carry a code.
        detail = getattr(getattr(error.__cause__, "diag", None), "message_detail", None) or ""
        if ours is None or f'"code": "{ours.code}"' not in detail:
            raise
        raise _joint_error(type(ours), type(error), str(ours), ours.details) from error.__cause__


def _joint_error(ours: type, djangos: type, message: str, details: dict[str, Any]) -> WeirError:
    return _joint_class(ours, djangos)(message, details)


@cache
def _joint_class(ours: type, djangos: type) -> type[WeirError]:
    """A class that is both, since Django and its users catch DatabaseError."""

    def reduce(error: WeirError) -> tuple[object, ...]:
        return _joint_error, (ours, djangos, str(error), error.details)

    return type(ours.__name__, (ours, djangos), {"__reduce__": reduce, "__module__": "pgweir"})


def validate_state(
    row: Any, part: Any, definition: Document, alias: str, exclude: Collection[str]
) -> None:
    """Raises ValidationError if saving the row would change a state that only transitions may."""
    field = field_of(part, definition["column"])
    if row._state.adding or field.name in exclude or definition.get("direct_writes") == "log":
        return
    state = getattr(row, field.attname)
    # A save leaves out a state that was not assigned, and null keeps the row's.
    if state is None or state == row._stored.get(field.attname):
        return
    stored = part._base_manager.using(alias).filter(pk=getattr(row, part._meta.pk.attname))
    if stored.exclude(**{field.attname: state}).exists():
        error = ValidationError("Only a transition can change this.", code="direct_state_write")
        raise ValidationError({field.name: error})


@contextmanager
def trial(alias: str) -> Iterator[None]:
    """An atomic block that is always rolled back."""
    with transaction.atomic(using=alias):
        yield
        transaction.set_rollback(True, using=alias)


def try_write(row: Any, alias: str, exclude: Collection[str]) -> None:
    """Raises ValidationError if a lifecycle would refuse the row's state, scope or parent.

    Only the database can tell, so this makes the write. Call it inside a `trial`.
    """
    for part, definitions in definitions_by_table(type(row), alias).items():
        judged = [field for each in definitions for field in _judged_fields(row, part, each)]
        # A view may fill in a field that its form leaves out, so that is not known yet.
        unset = [f for f in judged if not f.generated and getattr(row, f.attname) is None]
        states = governed_columns(definitions)
        if not judged or any(f.name in exclude and f.column not in states for f in unset):
            continue
        try:
            # Other faults of the row are for Django's own validation, or for the save, to report.
            with suppress(IntegrityError, DataError), transaction.atomic(using=alias):
                _write(copy(row), part._base_manager.using(alias), definitions, judged)
        except WeirError as refusal:
            words = Words(part, definitions).refusal(refusal)
            raise ValidationError(words, code=refusal.code) from refusal


def _judged_fields(row: Any, part: Any, definition: Document) -> list[Any]:
    """The fields by which the lifecycle could refuse this row."""
    state = getattr(row, field_of(part, definition["column"]).attname)
    state = state if state and isinstance(state, str) else definition["initial"]
    quotas = definition["states"].get(state, {}).get("quotas", ())
    columns = [column for quota in quotas for column in quota.get("scope", ())]
    if "insert_while" in (parent := definition.get("parent", {})):
        columns.append(parent["column"])
    if quotas or columns or (row._state.adding and state != definition["initial"]):
        columns.append(definition["column"])
    return [field_of(part, column) for column in columns]


def _write(row: Any, rows: Any, definitions: list[Document], judged: list[Any]) -> None:
    meta = rows.model._meta
    fields = [f for f in meta.local_concrete_fields if not f.generated]
    if not row._state.adding:
        wanted = {field.column for field in judged} | {d.get("soft_delete") for d in definitions}
        if any(field.generated for field in judged):  # It may be made from any of the others.
            wanted = {f.column for f in fields if not (f.primary_key or isinstance(f, FileField))}
        wanted -= governed_columns(definitions)
        values = {f.attname: getattr(row, f.attname) for f in fields if f.column in wanted}
        rows.filter(pk=getattr(row, meta.pk.attname)).update(**values)
        return
    if getattr(row, meta.pk.attname) is None and meta.auto_field:
        fields.remove(meta.auto_field)
    for field in fields:
        if not isinstance(field, FileField):  # which would store its upload
            field.pre_save(row, True)
    insert(rows, row, fields)
