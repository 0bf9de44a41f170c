"""What the migration files say about the lifecycles that `makemigrations` looks after."""

from collections.abc import Container, Iterator
from functools import cache
from typing import Any, NamedTuple

from django.db.migrations.loader import MigrationLoader

from pgweir.contrib.django.definitions import Document
from pgweir.contrib.django.operations import DefineLifecycle, LifecycleOperation


class Last(NamedTuple):
    """How the migrations leave a lifecycle, and the one that last defined it."""

    migration: tuple[str, str]
    model: str | None
    document: Document
    named_for: str | None


@cache
def loader() -> MigrationLoader:
    """The migration files as this process first found them."""
    return MigrationLoader(None, ignore_no_migrations=True)


def reload_files(**signal: object) -> None:
    """Hears that `migrate` starts, perhaps with files that this process has just made."""
    loader.cache_clear()


def operations_in(graph: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """Every operation in the order of migrating, each with its migration's key."""
    plan = dict.fromkeys(key for leaf in graph.leaf_nodes() for key in graph.forwards_plan(leaf))
    return ((key, step) for key in plan for step in graph.nodes[key].operations)


def migrated(graph: Any, applied: Container[object] | None = None) -> dict[str, Last]:
    """The lifecycles that are defined at the end of all migrations, or of these, by name."""
    found = {}
    for key, step in operations_in(graph):
        if applied is not None and key not in applied:
            continue
        if isinstance(step, DefineLifecycle):
            found[step.definition["name"]] = Last(key, step.model, step.definition, step.named_for)
        elif isinstance(step, LifecycleOperation):
            found.pop(step.definition["name"], None)
    return found


def former_label(label: str, lifecycles: dict[str, Last]) -> str | None:
    """The label that the model had when its lifecycles were named, if it has had another."""
    found = (last.named_for for last in lifecycles.values() if last.model == label)
    return next(filter(None, found), None)
