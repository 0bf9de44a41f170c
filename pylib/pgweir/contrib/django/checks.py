"""System checks that hold each model's lifecycles against its fields. None needs a database."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import AppConfig, apps
from django.core import checks

from pgweir.compat.django import admin_sites
from pgweir.contrib.django.definitions import Document, field_named, map_columns
from pgweir.contrib.django.lookup import declarations

Problem = tuple[str, str]
"""A check's id, and what is wrong."""


def check_lifecycles(
    app_configs: Sequence[AppConfig] | None = None, **options: Any
) -> list[checks.CheckMessage]:
    """Reports what would otherwise fail in a migration, or at the first transition."""
    models = (model for app in app_configs or apps.get_app_configs() for model in app.get_models())
    # A child or a proxy has its parent's declarations too, and each is reported once.
    declared = {
        (declaration.model, name): declaration.document
        for model in models
        if hasattr(model, "declared_lifecycles")
        for name, declaration in declarations(model).items()
    }
    return [
        checks.Error(f"The lifecycle {name!r} {text}.", obj=model, id=f"pgweir.{code}")
        for (model, name), definition in declared.items()
        for code, text in (*problems(model, definition), *_admin_problems(model, definition))
    ]


def problems(model: Any, definition: Document) -> Iterator[Problem]:
    """Where the definition and the model disagree."""
    fields = {field.column: field for field in model._meta.local_concrete_fields}
    columns: list[str] = []
    map_columns(definition, columns.append)
    for column in dict.fromkeys(columns):
        if column not in fields:
            yield "E001", f"uses the column {column!r}, which {model._meta.db_table} lacks"
    if field := fields.get(definition.get("column", "status")):
        yield from _state_problems(field, definition)


def _state_problems(field: Any, definition: Document) -> Iterator[Problem]:
    choices = {str(value) for value, _ in field.flatchoices}
    for state in definition["states"]:
        if field.max_length and len(state) > field.max_length:
            yield "E002", f"has the state {state!r}, which is too long for {field.name}"
        if choices and state not in choices:
            yield "E003", f"has the state {state!r}, which is not among {field.name}'s choices"
    default = field.default if isinstance(field.default, str) else None
    if default and default not in (definition.get("insert_states") or definition["states"]):
        yield "E004", f"lets no row start in {str(default)!r}, which is {field.name}'s default"


def _admin_problems(model: Any, definition: Document) -> Iterator[Problem]:
    field = field_named(model, definition["column"])
    if not field or definition.get("direct_writes") == "log":
        return
    shown = [each for each in apps.get_models() if issubclass(each, model)]
    for site in admin_sites():
        for admin in map(site.get_model_admin, filter(site.is_registered, shown)):
            if field.name in (admin.list_editable or ()):
                yield "E005", f"refuses edits of {field.name}, which is in {admin}'s list_editable"
