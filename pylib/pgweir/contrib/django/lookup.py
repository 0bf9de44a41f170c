"""Finds the lifecycles that govern a model: on the model itself, or else in the database."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from django.apps import apps
from django.db import connections

from pgweir.contrib.django.definitions import (
    Declaration,
    Document,
    declare,
    holder_of,
    quoted_table,
)
from pgweir.contrib.django.migrated import former_label, loader, migrated
from pgweir.lifecycles.definition import Definition

_ATTACHED = """
    select definition::text from weir.lifecycles
    where attached and table_name = (
      select concat(relnamespace::regnamespace, '.', quote_ident(relname))
      from pg_catalog.pg_class where oid = to_regclass(%s))"""

_found: dict[tuple[str, Any], dict[Any, list[Document]]] = {}


@cache
def declarations(model: Any) -> dict[str, Declaration]:
    """Those of the model and of its parents, by name."""
    found = (
        declare(holder, definition, _named_for(holder, definition))
        for holder in [*model._meta.get_parent_list(), model]
        for definition in getattr(holder, "lifecycles", ())
    )
    return {declaration.document["name"]: declaration for declaration in found}


def _named_for(model: Any, definition: Definition) -> str | None:
    """A name that is made from the model's stays as the migrations first made it."""
    if "%(" not in definition.name:
        return None
    return former_label(holder_of(model, definition)._meta.label_lower, migrated(loader().graph))


def all_declarations(app_configs: Iterable[Any] | None = None) -> list[Declaration]:
    """Those of these apps, or of all. One that children or proxies share is there once."""
    models = [model for app in app_configs or apps.get_app_configs() for model in app.get_models()]
    found = {
        (declaration.model, name): declaration
        for model in models
        if hasattr(model, "declared_lifecycles")
        for name, declaration in declarations(model).items()
    }
    return list(found.values())


def definitions_by_table(model: Any, alias: str) -> dict[Any, list[Document]]:
    """The documents for each model whose table holds a part of this one's rows.

    They are kept for the life of the process, once there are any.
    """
    if not any(_found.get((alias, model), {}).values()):
        concrete, declared = model._meta.concrete_model, declarations(model).values()
        _found[alias, model] = {
            part: [d.document for d in declared if d.model is part] or attached(part, alias)
            for part in [concrete, *concrete._meta.get_parent_list()]
        }
    return _found[alias, model]


def attached(model: Any, alias: str) -> list[Document]:
    """What the database has on the model's own table.

    Code is often deployed before its migration, so this works on an older schema, or with none.
    """
    with connections[alias].cursor() as cursor:
        cursor.execute("select to_regclass('weir.lifecycles') is not null")
        if not cursor.fetchone()[0]:
            return []
        cursor.execute(_ATTACHED, [quoted_table(model)])
        return [json.loads(text) for (text,) in cursor.fetchall()]
