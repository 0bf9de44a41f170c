"""Sees to it that a lifecycle which a model declares is in force, or else is not silent."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.migrations.recorder import MigrationRecorder

from pgweir.contrib.django.connection import get_weir
from pgweir.contrib.django.definitions import Declaration, quoted_table, sources_in
from pgweir.contrib.django.keys import prefix_of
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
    with connection.cursor() as wrapper:  # The driver's own cursor is not counted by tests.
        arguments = declared.document["column"], quoted_table(declared.model)
        return bool(wrapper.cursor.execute(_IS_GUARDED, arguments).fetchone() == (False,))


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
        for prefix in {source.get("prefix") for source in sources_in(declared.document)}:
            for owner in apps.get_models():
                if prefix == f"{owner._meta.label_lower}:" != f"{prefix_of(owner, alias)}:":
                    name, kept = declared.document["name"], f"{prefix_of(owner, alias)}:"
                    yield (
                        declared.model,
                        (
                            f"the lifecycle {name!r} has the prefix {prefix!r}, but the keys of "
                            f"{owner._meta.label} start with {kept!r}"
                        ),
                    )


def define_the_rest(using: str, **signal: object) -> None:
    """After `migrate`, defines what has no migrations, and what a router kept one from defining."""
    connection, files = connections[using], loader()
    if connection.vendor != "postgresql" or not router.allow_migrate(using, "pgweir"):
        return
    if "pgweir" in files.unmigrated_apps:
        with connection.cursor() as cursor:
            cursor.execute("select to_regnamespace('weir') is null")
            if cursor.fetchone()[0]:
                cursor.execute(install_sql())
    for declared in all_declarations():
        if tenant_of(connection) or not _is_unguarded(declared, using):
            continue
        last = migrated(files.graph).get(declared.document["name"])
        if declared.model._meta.app_label in files.unmigrated_apps:
            get_weir(using).define_lifecycle(declared.document)
        elif last and last.migration in MigrationRecorder(connection).applied_migrations():
            get_weir(using).define_lifecycle(last.document)
