"""Has `makemigrations` keep the database's lifecycles in step with the models' `lifecycles`."""

from copy import deepcopy
from typing import Any, NamedTuple

from django.apps import apps
from django.core.management.base import CommandError
from django.core.management.commands import makemigrations, migrate
from django.db import migrations
from django.db.migrations.operations.fields import FieldOperation

from pgweir.compat.django import Autodetector, Changes
from pgweir.contrib.django.definitions import Declaration, Document, map_columns
from pgweir.contrib.django.lookup import declarations
from pgweir.contrib.django.operations import (
    DefineLifecycle,
    DetachLifecycle,
    DropLifecycle,
    LifecycleOperation,
    undoing_renames,
)


def install() -> None:
    """Adds lifecycles to the autodetector that Django's commands have, whoever's that is."""
    commands: list[Any] = [makemigrations.Command, migrate.Command]
    present = commands[0].autodetector
    if not issubclass(present, _Lifecycles):
        joint = type("LifecycleAutodetector", (_Lifecycles, present), {})
        for command in commands:
            command.autodetector = joint


class _Lifecycles(Autodetector):
    def add_changes(self, changes: Changes, graph: Any) -> None:
        migrated, declared = _migrated(graph), _declared(self.to_state)
        for name, last in migrated.items():
            if last.model and name not in declared:
                _remove(changes, graph, last, last.model)
        for name, declaration in declared.items():
            _update(changes, graph, declaration, migrated.get(name))


class _Last(NamedTuple):
    """How the existing migrations leave a lifecycle, and the one that last defined it."""

    migration: tuple[str, str]
    model: str | None
    document: Document


def _migrated(graph: Any) -> dict[str, _Last]:
    plan = dict.fromkeys(key for leaf in graph.leaf_nodes() for key in graph.forwards_plan(leaf))
    found = {}
    for key in plan:
        for step in graph.nodes[key].operations:
            if isinstance(step, DefineLifecycle):
                found[step.definition["name"]] = _Last(key, step.model, step.definition)
            elif isinstance(step, LifecycleOperation):
                found.pop(step.definition["name"], None)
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


def _migrations_of(app: str, changes: Changes, graph: Any, last: _Last | None) -> list[Any]:
    """The app's new migrations, of which there is now at least one, after all that they need."""
    found = changes.setdefault(app, [migrations.Migration("auto_1", app)])
    needed = graph.leaf_nodes("pgweir")
    if last and last.migration[0] != app:
        needed.append(last.migration)
    found[0].dependencies += [key for key in needed if key not in found[0].dependencies]
    return found


def _has(pending: list[Any], kind: type, name: str) -> bool:
    steps: list[Any] = [step for m in pending for step in m.operations if isinstance(step, kind)]
    return any(step.name_lower == name for step in steps)


def _remove(changes: Changes, graph: Any, last: _Last, label: str) -> None:
    app, name = label.split(".")
    pending = _migrations_of(app, changes, graph, last)
    removal = DropLifecycle if _has(pending, migrations.DeleteModel, name) else DetachLifecycle
    pending[0].operations.insert(0, removal(last.document, label))


def _update(changes: Changes, graph: Any, declared: Declaration, last: _Last | None) -> None:
    meta, new = declared.model._meta, declared.document
    app, label = meta.app_label, meta.label_lower
    if last is None:
        pending = _migrations_of(app, changes, graph, last)
        new_table = _has(pending, migrations.CreateModel, meta.model_name)
        pending[-1].operations.append(DefineLifecycle(new, None, label, new_table))
        return

    old = last.document
    altering = {
        changed: [
            m for m in pending if any(_alters(changed, o, declared, old) for o in m.operations)
        ]
        for changed, pending in changes.items()
    }
    own = altering.pop(app, [])
    for other, found in altering.items():
        if found:
            _migrations_of(other, changes, graph, last)
            _step_aside(found, old, old, label)
            last = last._replace(migration=(other, found[-1].name))
    if own:
        _migrations_of(app, changes, graph, last)
        _step_aside(own, old, new, label)
    elif old != new:
        pending = _migrations_of(app, changes, graph, last)
        pending[-1].operations.append(DefineLifecycle(new, old, label))


def _step_aside(altering: list[Any], old: Document, new: Document, label: str) -> None:
    """Detaches around these migrations, since a column under a trigger cannot be retyped."""
    between = _with_shorter_states(old, new)
    altering[0].operations.insert(0, DetachLifecycle(undoing_renames(old, between), label))
    altering[-1].operations.append(DefineLifecycle(between, model=label))
    if between != new:
        altering[-1].operations.append(DefineLifecycle(new, between, label))


def _with_shorter_states(old: Document, new: Document) -> Document:
    """The new document, less the renames that lengthen a state's name.

    Those take a step of their own, or going backwards would narrow the column before undoing them.
    """
    back = {
        name: former
        for name, state in new["states"].items()
        if (former := state.get("renamed_from")) in old["states"].keys() - new["states"].keys()
        and len(former) < len(name)
    }

    def rename(value: Any) -> Any:
        return [rename(v) for v in value] if isinstance(value, list) else back.get(value, value)

    between = deepcopy(new)
    for name, former in back.items():
        between["states"][former] = between["states"].pop(name)
        del between["states"][former]["renamed_from"]
    for part in (between, *between["transitions"].values()):
        part |= {
            k: rename(part[k]) for k in ("initial", "insert_states", "from", "to") if k in part
        }
    return between


def _alters(app: str, operation: Any, declared: Declaration, old: Document) -> bool:
    """Whether the operation changes the lifecycle's table, or a column that it names or named."""
    meta = declared.model._meta
    if isinstance(operation, migrations.RenameModel):
        return bool(f"{app}.{operation.new_name_lower}" == meta.label_lower)
    if isinstance(operation, migrations.AlterModelTable):
        return bool(f"{app}.{operation.name_lower}" == meta.label_lower)
    if not isinstance(operation, FieldOperation):
        return False
    label, columns = f"{app}.{operation.model_name_lower}", _columns(declared.document)
    if label == meta.label_lower and columns != _columns(old):
        return True
    fields = [field for field in meta.concrete_fields if field.column in columns]
    if isinstance(operation, migrations.AlterField):
        # Retyping a key retypes the foreign keys that point at it, in other apps too.
        fields += [field.target_field for field in fields if field.is_relation]
    return (label, operation.name) in {(f.model._meta.label_lower, f.name) for f in fields}


def _columns(definition: Document) -> set[str]:
    found: set[str] = set()
    map_columns(definition, found.add)
    return found
