"""Migration operations, so that every database, a test database too, gets pgweir and its rules."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from django.db.migrations import RunSQL
from django.db.migrations.operations.base import OperationCategory

from pgweir.contrib.django.definitions import Document, plain_document
from pgweir.lifecycles.definition import Definition
from pgweir.schema import install_sql

Statement = tuple[str, list[Any]]
AnyDefinition = Definition | Mapping[str, Any]


class InstallWeir(RunSQL):
    """Installs or upgrades the schema. Going backwards leaves it, and the ledger in it, alone."""

    def __init__(self) -> None:
        super().__init__([install_sql()], [])

    def deconstruct(self) -> tuple[str, list[Any], dict[str, Any]]:
        return type(self).__name__, [], {}

    def describe(self) -> str:
        return "Install pgweir"


class LifecycleOperation(RunSQL):
    """An operation on one lifecycle. `model` marks those that `makemigrations` looks after."""

    def __init__(
        self, verb: str, forwards: Statement, backwards: Statement, **arguments: Any
    ) -> None:
        self.definition = plain_document(arguments["definition"])
        self.model: str | None = arguments["model"]
        self._verb = verb
        self._arguments = arguments | {"definition": self.definition}
        super().__init__([forwards], [backwards])

    def describe(self) -> str:
        return f"{self._verb} lifecycle {self.definition.get('name')}"

    def deconstruct(self) -> tuple[str, list[Any], dict[str, Any]]:
        return type(self).__name__, [], {k: v for k, v in self._arguments.items() if v}

    @property
    def migration_name_fragment(self) -> str:
        return re.sub(r"\W+", "_", f"{self._verb} {self.definition.get('name')}".lower())


class DefineLifecycle(LifecycleOperation):
    """Going backwards defines `previous` again, or without one, detaches the lifecycle.

    With `new_table` it drops the lifecycle instead, since the table's rows are about to go too.
    """

    category = OperationCategory.ALTERATION

    def __init__(
        self,
        definition: AnyDefinition,
        previous: AnyDefinition | None = None,
        model: str | None = None,
        new_table: bool = False,
    ) -> None:
        old = plain_document(previous) if previous else None
        if old:
            backwards = _define(undoing_renames(old, plain_document(definition)))
        else:
            backwards = _by_name("drop" if new_table else "detach", definition)
        arguments = {"definition": definition, "previous": old, "new_table": new_table}
        super().__init__("Define", _define(definition), backwards, model=model, **arguments)


class DetachLifecycle(LifecycleOperation):
    """For before a change to a column that the definition names. Going backwards defines it."""

    category = OperationCategory.REMOVAL

    def __init__(self, definition: AnyDefinition, model: str | None = None) -> None:
        steps = _by_name("detach", definition), _define(definition)
        super().__init__("Detach", *steps, definition=definition, model=model)


class DropLifecycle(LifecycleOperation):
    """For before its table is dropped. Its records and schedules go, and its history stays."""

    category = OperationCategory.REMOVAL

    def __init__(self, definition: AnyDefinition, model: str | None = None) -> None:
        steps = _by_name("drop", definition), _define(definition)
        super().__init__("Drop", *steps, definition=definition, model=model)


def undoing_renames(old: Document, new: Document) -> Document:
    """The old document, with the `renamed_from` keys that lead back to it from the new one."""
    back = deepcopy(old)
    for part in ("states", "transitions"):
        before = old.get(part, {})
        for name, member in new.get(part, {}).items():
            former = member.get("renamed_from")
            if former in before and before.get(name, {}).get("renamed_from") != former:
                back[part][former]["renamed_from"] = name
    return back


def _define(definition: AnyDefinition) -> Statement:
    return "select weir.define_lifecycle(%s)", [
        json.dumps(plain_document(definition), ensure_ascii=False)
    ]


def _by_name(verb: str, definition: AnyDefinition) -> Statement:
    return f"select weir.{verb}_lifecycle(%s)", [plain_document(definition).get("name")]
