"""System checks that hold each model's lifecycles against its fields, and against the database."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import AppConfig, apps
from django.core import checks
from django.db.models import Model

from pgweir.calls.keys import own_prefix
from pgweir.compat.django import admin_sites, is_testing
from pgweir.contrib.django.definitions import Document, field_named, map_columns
from pgweir.contrib.django.enforcement import problems_in
from pgweir.contrib.django.lookup import all_declarations
from pgweir.contrib.django.migrated import loader, migrated
from pgweir.contrib.django.tenants import ONE_TABLE_ONLY, is_tenant_app

Problem = tuple[str, str]
"""A check's id, and what is wrong."""
_MENDING = {"makemigrations", "migrate", "migrate_schemas"}  # They are spared the warnings.


def check_lifecycles(
    app_configs: Sequence[AppConfig] | None = None, **options: Any
) -> list[checks.CheckMessage]:
    """Reports what would otherwise fail in a migration, or at the first transition."""
    found = [
        _message(code, f"The lifecycle {each.document['name']!r} {text}.", each.model)
        for each in all_declarations(app_configs)
        for rule in (problems, _admin_problems, _placement_problems)
        for code, text in rule(each.model, each.document)
    ]
    return found + list(_key_problems())


def check_databases(
    databases: Sequence[str] | None = None, **options: Any
) -> list[checks.CheckMessage]:
    """Reports the lifecycles that are not in force, or that charge the wrong keys."""
    return [
        _message("W002", f"{text[0].upper()}{text[1:]}.", model)
        for alias in databases or ()
        if _MENDING.isdisjoint(sys.argv[1:2])
        for model, text in problems_in(alias)
    ]


def _message(code: str, text: str, model: Any) -> checks.CheckMessage:
    kind = checks.Warning if code.startswith("W") else checks.Error
    return kind(text, obj=model, id=f"pgweir.{code}")


def _placement_problems(model: Any, definition: Document) -> Iterator[Problem]:
    if is_tenant_app(model._meta.app_config):
        yield "E006", f"is in an app of the tenants: {ONE_TABLE_ONLY}"
    for base in model.__mro__[model.__mro__.index(Model) + 1 :]:
        if "save" in vars(base):
            yield (
                "E007",
                f"is on a model that never calls {base.__name__}.save; list that base first",
            )
    if is_testing() and model._meta.app_label in loader().unmigrated_apps:
        return
    if _MENDING.isdisjoint(sys.argv[1:2]) and definition["name"] not in migrated(loader().graph):
        yield "W001", "is in no migration, so none of its rules may hold; run makemigrations"


def _key_problems() -> Iterator[checks.CheckMessage]:
    models = [model for model in apps.get_models() if not model._meta.proxy]
    for model in models:
        if (key := getattr(model, "weir_key", None)) is None:
            continue
        family = {model, *model._meta.get_parent_list()}
        rivals = [m for m in models if own_prefix(m) == key and not issubclass(m, tuple(family))]
        if not isinstance(key, str) or not key or ":" in key:
            yield _message("E008", "weir_key must be text without a colon.", model)
        elif rivals:
            yield _message("E008", f"{rivals[0]._meta.label} has the key {key!r} too.", model)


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
