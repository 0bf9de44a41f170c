"""Has `makemigrations` keep the database's lifecycles in step with the models' `lifecycles`."""

from copy import deepcopy
from functools import partial
from typing import Any

from django.apps import apps
from django.core.management.base import CommandError
from django.db import migrations
from django.db.migrations.operations.fields import FieldOperation

from pgweir.compat.django import Changes
from pgweir.contrib.django.definitions import Declaration, Document, columns_in, declare
from pgweir.contrib.django.lookup import declarations
from pgweir.contrib.django.migrated import Last, former_label, migrated, operations_in
from pgweir.contrib.django.operations import (
    DefineLifecycle,
    DetachLifecycle,
    DropLifecycle,
    KeepKeys,
    undoing_renames,
)


def add_changes(changes: Changes, graph: Any, state: Any) -> None:
    """Adds to the new migrations what the lifecycles and the keys of renamed models need."""
    lifecycles = migrated(graph)
    declared = _declared(changes, graph, state, lifecycles)
    for name, last in lifecycles.items():
        if last.model and name not in declared:
            _remove(changes, graph, last, last.model)
    for name, declaration in declared.items():
        _update(changes, graph, declaration, lifecycles.get(name))
    for app, pending in changes.items():
        for migration in pending:
            for step in [s for s in migration.operations if isinstance(s, migrations.RenameModel)]:
                _migrations_of(app, changes, graph, None)
                migration.operations.append(KeepKeys(step.new_name, f"{app}.{step.old_name_lower}"))


def _declared(
    changes: Changes, graph: Any, state: Any, lifecycles: dict[str, Last]
) -> dict[str, Declaration]:
    found: dict[str, Declaration] = {}
    for model in apps.get_models():
        if (model._meta.app_label, model._meta.model_name) not in state.models:
            continue
        for each in declarations(model).values():
            named_for = former_label(each.model._meta.label_lower, lifecycles)
            for last in lifecycles.values():
                if not named_for and _has_become(last, each, changes, graph, state):
                    named_for = last.named_for or last.model
            each = declare(each.model, each.definition, named_for)
            name = each.document["name"]
            if (first := found.setdefault(name, each).model) is not each.model:
                labels = f"{first._meta.label} and {each.model._meta.label}"
                raise CommandError(f"{labels} both have a lifecycle named {name!r}")
    return found


def _has_become(
    last: Last, declared: Declaration, changes: Changes, graph: Any, state: Any
) -> bool:
    """Whether the model that a migrated lifecycle is named for was renamed or moved to this one."""
    meta = declared.model._meta
    if not last.model or tuple(last.model.split(".")) in state.models:
        return False
    app, name = last.model.split(".")
    if _has(changes.get(app, []), migrations.DeleteModel, name):
        return False
    steps = [step for key, step in operations_in(graph) if key[0] == app]
    for step in steps + [step for m in changes.get(app, []) for step in m.operations]:
        if isinstance(step, migrations.RenameModel) and step.old_name_lower == name:
            name = step.new_name_lower
    then = declare(declared.model, declared.definition, last.named_for or last.model).document
    is_same_model = name == meta.model_name or then["table"] == last.document["table"]
    return bool(is_same_model and then["name"] == last.document["name"])


def _migrations_of(app: str, changes: Changes, graph: Any, last: Last | None) -> list[Any]:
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


def _remove(changes: Changes, graph: Any, last: Last, label: str) -> None:
    app, name = label.split(".")
    pending = _migrations_of(app, changes, graph, last)
    removal = DropLifecycle if _has(pending, migrations.DeleteModel, name) else DetachLifecycle
    pending[0].operations.insert(0, removal(last.document, label))


def _update(changes: Changes, graph: Any, declared: Declaration, last: Last | None) -> None:
    meta, new = declared.model._meta, declared.document
    app, label = meta.app_label, meta.label_lower
    define = partial(DefineLifecycle, model=label, named_for=declared.named_for)
    if last is None:
        pending = _migrations_of(app, changes, graph, last)
        new_table = _has(pending, migrations.CreateModel, meta.model_name)
        pending[-1].operations.append(define(new, new_table=new_table))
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
            _step_aside(found, old, old, define)
            last = last._replace(migration=(other, found[-1].name))
    if own:
        _migrations_of(app, changes, graph, last)
        _step_aside(own, old, new, define)
    elif old != new or last.model not in (label, None):
        pending = _migrations_of(app, changes, graph, last)
        # A table that was renamed by hand has its old name back only after this step is undone.
        pending[-1].operations.append(define(new, old if old["table"] == new["table"] else None))


def _step_aside(altering: list[Any], old: Document, new: Document, define: Any) -> None:
    """Detaches around these migrations, since a column under a trigger cannot be retyped."""
    between, label = _with_shorter_states(old, new), define.keywords["model"]
    altering[0].operations.insert(0, DetachLifecycle(undoing_renames(old, between), label))
    altering[-1].operations.append(define(between))
    if between != new:
        altering[-1].operations.append(define(new, between))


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
    label, columns = f"{app}.{operation.model_name_lower}", columns_in(declared.document)
    if label == meta.label_lower and columns != columns_in(old):
        return True
    fields = [field for field in meta.concrete_fields if field.column in columns]
    if isinstance(operation, migrations.AlterField):
        # Retyping a key retypes the foreign keys that point at it, in other apps too.
        fields += [field.target_field for field in fields if field.is_relation]
    return (label, operation.name) in {(f.model._meta.label_lower, f.name) for f in fields}
