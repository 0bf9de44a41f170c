"""Has `makemigrations` keep the database's lifecycles in step with the models' `lifecycles`."""

from typing import Any

from django.apps import apps
from django.core.management.base import CommandError
from django.core.management.commands import makemigrations, migrate
from django.db import migrations
from django.db.migrations.autodetector import MigrationAutodetector
from django.db.migrations.operations.fields import FieldOperation

from pgweir.contrib.django.definitions import Declaration, Document, map_columns
from pgweir.contrib.django.lookup import declarations
from pgweir.contrib.django.operations import (
    DefineLifecycle,
    DetachLifecycle,
    DropLifecycle,
    LifecycleOperation,
    undoing_renames,
)

Changes = dict[str, list[Any]]


def install() -> None:
    """Adds lifecycles to the autodetector that Django's commands have, whoever's that is."""
    commands: list[Any] = [makemigrations.Command, migrate.Command]
    present = commands[0].autodetector
    if not issubclass(present, _Lifecycles):
        joint = type("LifecycleAutodetector", (_Lifecycles, present), {})
        for command in commands:
            command.autodetector = joint


class _Lifecycles(MigrationAutodetector):
    def _detect_changes(self, convert_apps: Any = None, graph: Any = None) -> Changes:
        changes: Changes = super()._detect_changes(convert_apps, graph)  # type: ignore[misc]
        if graph is None:
            return changes
        migrated, declared = _migrated(graph), _declared(self.to_state)
        for name, (app, operation) in migrated.items():
            if operation.model and name not in declared:
                _remove(_migrations_of(app, changes, graph)[0], operation)
        for name, declaration in declared.items():
            old = migrated[name][1].definition if name in migrated else None
            _update(changes, graph, declaration, old)
        return changes


def _migrated(graph: Any) -> dict[str, tuple[str, DefineLifecycle]]:
    """The app and operation that last defined each lifecycle that the migrations leave attached."""
    plan = dict.fromkeys(key for leaf in graph.leaf_nodes() for key in graph.forwards_plan(leaf))
    found = {}
    for key in plan:
        for operation in graph.nodes[key].operations:
            if isinstance(operation, DefineLifecycle):
                found[operation.definition["name"]] = key[0], operation
            elif isinstance(operation, LifecycleOperation):
                found.pop(operation.definition["name"], None)
    return found


def _declared(state: Any) -> dict[str, Declaration]:
    found: dict[str, Declaration] = {}
    for model in apps.get_models():
        if (model._meta.app_label, model._meta.model_name) in state.models:
            for name, declaration in declarations(model).items():
                if (first := found.setdefault(name, declaration).model) is not declaration.model:
                    labels = f"{first._meta.label} and {declaration.model._meta.label}"
                    raise CommandError(f"{labels} both have a lifecycle named {name!r}")
    return found


def _migrations_of(app: str, changes: Changes, graph: Any) -> list[Any]:
    """The app's new migrations, of which there is now at least one. They follow pgweir's own."""
    found = changes.setdefault(app, [migrations.Migration("auto_1", app)])
    first = found[0]
    first.dependencies += [n for n in graph.leaf_nodes("pgweir") if n not in first.dependencies]
    return found


def _remove(migration: Any, last: DefineLifecycle) -> None:
    deletes_table = any(
        isinstance(operation, migrations.DeleteModel) and operation.name_lower == last.model
        for operation in migration.operations
    )
    removal = DropLifecycle if deletes_table else DetachLifecycle
    migration.operations.insert(0, removal(last.definition, model=last.model))


def _update(changes: Changes, graph: Any, declared: Declaration, old: Document | None) -> None:
    meta, new = declared.model._meta, declared.document
    pending = changes.get(meta.app_label, [])
    altering = [m for m in pending if any(_alters(op, declared, old) for op in m.operations)]
    if old == new and not altering:
        return
    pending = _migrations_of(meta.app_label, changes, graph)
    if old is None:
        new_table = any(
            isinstance(operation, migrations.CreateModel)
            and operation.name_lower == meta.model_name
            for migration in pending
            for operation in migration.operations
        )
        pending[-1].operations.append(DefineLifecycle(new, None, meta.model_name, new_table))
    elif altering:
        # PostgreSQL will not retype a column under a trigger, so the triggers step aside.
        detach = DetachLifecycle(undoing_renames(old, new), meta.model_name)
        altering[0].operations.insert(0, detach)
        altering[-1].operations.append(DefineLifecycle(new, model=meta.model_name))
    else:
        pending[-1].operations.append(DefineLifecycle(new, old, meta.model_name))


def _alters(operation: Any, declared: Declaration, old: Document | None) -> bool:
    """Whether the operation changes the lifecycle's table, or a column that it names or named."""
    model, name = declared.model, declared.model._meta.model_name
    if isinstance(operation, migrations.RenameModel):
        return bool(operation.new_name_lower == name)
    if isinstance(operation, migrations.AlterModelTable):
        return bool(operation.name_lower == name)
    if not isinstance(operation, FieldOperation):
        return False
    columns, former = _columns(declared.document), _columns(old or {})
    if operation.model_name_lower == name and columns != former:
        return True
    fields = [f for f in model._meta.concrete_fields if f.column in columns]
    # Retyping a key retypes the foreign keys that point at it.
    fields += [field.target_field for field in fields if field.is_relation]
    return any(
        (operation.model_name_lower, operation.name_lower)
        == (field.model._meta.model_name, field.name.lower())
        for field in fields
    )


def _columns(definition: Document) -> set[str]:
    found: set[str] = set()
    map_columns(definition, found.add)
    return found
