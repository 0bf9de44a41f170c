"""Sees to it that a lifecycle which a model declares is in force, or else is not silent."""

import re
from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.migrations.recorder import MigrationRecorder

from pgweir.contrib.django.connection import get_weir
from pgweir.contrib.django.definitions import Declaration, Document, field_named, sources_in
from pgweir.contrib.django.keys import ask, prefix_of
from pgweir.contrib.django.lookup import all_declarations, declarations
from pgweir.contrib.django.migrated import loader, migrated
from pgweir.contrib.django.tenants import tenant_of
from pgweir.schema import install_sql

# It reads only the catalog, so any role may ask, with any version of the schema or with none.
_IS_GUARDED = r"""
    select exists (
      select from pg_catalog.pg_trigger t
      join pg_catalog.pg_depend d on (d.classid, d.objid) = (t.tableoid, t.oid)
      join pg_catalog.pg_attribute a on (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
      where t.tgrelid = relation and t.tgname like '!weir\_%%\_keep' and t.tgenabled in ('O', 'A')
        and a.attname = %s)
    from to_regclass(%s) relation where relation is not null"""
_seen_in_force: set[tuple[object, ...]] = set()


def _is_unguarded(declared: Declaration, alias: str) -> bool:
    """Whether that database has the table, but not the lifecycle."""
    connection = connections[alias]
    if connection.vendor != "postgresql":
        return declared.model._meta.db_table in connection.introspection.table_names()
    return _lacks_triggers(connection, declared.document)


def _lacks_triggers(connection: Any, document: Document) -> bool:
    return ask(connection, _IS_GUARDED, document["column"], document["table"]) == [(False,)]


def _complaint(declared: Declaration, alias: str) -> str:
    return (
        f"the lifecycle {declared.document['name']!r} of {declared.model._meta.label} is not in "
        f"force in the database {alias!r}, so none of its rules holds; run makemigrations and "
        "migrate"
    )


def require_in_force(model: Any, alias: str) -> None:
    """Raises ImproperlyConfigured unless the model's lifecycles are. Once they are, it is free."""
    connection = connections[alias]
    place = model, alias, connection.settings_dict["NAME"], tenant_of(connection)
    if place not in _seen_in_force:
        for declared in declarations(model).values():
            if _is_unguarded(declared, alias):
                raise ImproperlyConfigured(_complaint(declared, alias))
        _seen_in_force.add(place)


def problems_in(alias: str) -> Iterator[tuple[Any, str]]:
    """Where the models and that database disagree, each with its model."""
    for declared in all_declarations():
        if _is_unguarded(declared, alias):
            yield declared.model, _complaint(declared, alias)
        for prefix, owner in _prefixes_meant_for_models(declared):
            if prefix != (kept := f"{prefix_of(owner, alias)}:"):
                has = f"the lifecycle {declared.document['name']!r} has the prefix {prefix!r}"
                label = owner._meta.label
                yield declared.model, f"{has}, but the keys of {label} start with {kept!r}"


def _prefixes_meant_for_models(declared: Declaration) -> set[tuple[str, Any]]:
    """Each prefix that names a model, or looks as if it did and goes with a foreign key to one."""
    models = {f"{model._meta.label_lower}:": model for model in apps.get_models()}
    found = set()
    for source in sources_in(declared.document):
        prefix, field = source["prefix"], field_named(declared.model, source.get("column", ""))
        if prefix in models:
            found.add((prefix, models[prefix]))
        elif field and field.is_relation and re.fullmatch(r"\w+\.\w+:", prefix):
            found.add((prefix, field.related_model._meta.concrete_model))
    return found


def define_the_rest(using: str, **signal: object) -> None:
    """After `migrate`, defines what has no migrations, and what the applied ones should have left
    defined, had no router stood in the way and no model been moved back."""
    connection, files = connections[using], loader()
    if connection.vendor != "postgresql" or not router.allow_migrate(using, "pgweir"):
        return
    if "pgweir" in files.unmigrated_apps:
        with connection.cursor() as cursor:
            cursor.execute("select to_regnamespace('weir') is null")
            if cursor.fetchone()[0]:
                cursor.execute(install_sql())
    applied = migrated(files.graph, MigrationRecorder(connection).applied_migrations())
    documents = [last.document for last in applied.values() if last.model]
    for declared in all_declarations():
        if declared.model._meta.app_label in files.unmigrated_apps:
            documents.append(declared.document)
    for document in () if tenant_of(connection) else documents:
        if _lacks_triggers(connection, document):
            get_weir(using).define_lifecycle(document)
