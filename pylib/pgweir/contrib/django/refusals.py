"""Turns what a lifecycle's triggers refuse into pgweir's exceptions, and into form errors."""

from collections.abc import Callable, Collection
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

from django.core.exceptions import ValidationError
from django.db import DatabaseError, DataError, IntegrityError, models, transaction

from pgweir.compat.django import insert
from pgweir.contrib.django.definitions import Document, field_of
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


def validate_write(
    row: Any, part: Any, definition: Document, alias: str, exclude: Collection[str]
) -> None:
    """Raises ValidationError if the table of model `part` would refuse the row's state or scope.

    Only the database can tell, so this makes the write and rolls it back.
    """
    state = getattr(row, field_of(part, definition["column"]).attname) or definition["initial"]
    quotas = definition["states"].get(state, {}).get("quotas", ())
    scope = [field_of(part, column) for quota in quotas for column in quota.get("scope", ())]
    if not quotas and not (row._state.adding and state != definition["initial"]):
        return
    # A view may fill in a field that its form leaves out, so the scope is not known yet.
    if any(f.name in exclude and getattr(row, f.attname) is None for f in scope):
        return
    if deleted := definition.get("soft_delete"):
        scope.append(field_of(part, deleted))
    try:
        # Other faults of the row are for Django's own validation, or for the save, to report.
        with suppress(IntegrityError, DataError), transaction.atomic(using=alias):
            _write(copy(row), part._base_manager.using(alias), scope)
            transaction.set_rollback(True, using=alias)
    except WeirError as refusal:
        raise ValidationError(str(refusal), code=refusal.code) from refusal


def _write(row: Any, rows: Any, scope: list[Any]) -> None:
    meta = rows.model._meta
    if not row._state.adding:
        values = {f.attname: getattr(row, f.attname) for f in scope if not f.generated}
        rows.filter(pk=getattr(row, meta.pk.attname)).update(**values)
        return
    fields = [f for f in meta.local_concrete_fields if not f.generated]
    if getattr(row, meta.pk.attname) is None and meta.auto_field:
        fields.remove(meta.auto_field)
    for field in fields:
        if not isinstance(field, models.FileField):  # which would store its upload
            field.pre_save(row, True)
    insert(rows, row, fields)
