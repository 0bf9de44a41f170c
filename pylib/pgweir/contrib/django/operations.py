"""Migration operations, so that every database, a test database too, gets pgweir and its rules."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import router
from django.db.migrations import RunSQL
from django.db.migrations.operations.base import Operation, OperationCategory

from pgweir.contrib.django.definitions import Document, plain_document
from pgweir.contrib.django.keys import keep_prefix
from pgweir.contrib.django.tenants import ONE_TABLE_ONLY, tenant_of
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

    def database_forwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        app_label = self._route(app_label, schema_editor.connection, states)
        super().database_forwards(app_label, schema_editor, *states)

    def database_backwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        app_label = self._route(app_label, schema_editor.connection, states)
        super().database_backwards(app_label, schema_editor, *states)

    def _route(self, app_label: str, connection: Any, states: tuple[Any, ...]) -> str:
        """Has routers asked as they are about the model's table. Returns the app to ask for."""
        hints: dict[str, Any] = {}
        if self.model:
            app_label, hints["model_name"] = self.model.split(".")
            for known in (apps, *(state.apps for state in states)):
                with suppress(LookupError):
                    hints["model"] = known.get_model(self.model)
        self.hints = hints
        if tenant_of(connection) and router.allow_migrate(connection.alias, app_label, **hints):
            raise ImproperlyConfigured(f"cannot {self.describe().lower()}: {ONE_TABLE_ONLY}")
        return app_label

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
    `named_for` is the label that the model had when the lifecycle's name was made from it.
    """

    category = OperationCategory.ALTERATION

    def __init__(
        self,
        definition: AnyDefinition,
        previous: AnyDefinition | None = None,
        model: str | None = None,
        new_table: bool = False,
        named_for: str | None = None,
    ) -> None:
        self.named_for = named_for
        old = plain_document(previous) if previous else None
        if old:
            backwards = _define(undoing_renames(old, plain_document(definition)))
        else:
            backwards = _by_name("drop" if new_table else "detach", definition)
        arguments = {"definition": definition, "previous": old, "new_table": new_table}
        more = {"model": model, "named_for": named_for}
        super().__init__("Define", _define(definition), backwards, **arguments, **more)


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


class KeepKeys(Operation):
    """Gives a renamed model's rows the keys that they had, in a new database as in an old one."""

    category = OperationCategory.ALTERATION
    reduces_to_sql = False

    def __init__(self, model_name: str, prefix: str) -> None:
        self.model_name, self.prefix = model_name, prefix

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        keep_prefix(schema_editor.connection, model, self.prefix)

    def database_backwards(self, *arguments: Any, **named: Any) -> None:
        pass

    def describe(self) -> str:
        return f"Keep the keys of {self.model_name} as {self.prefix}"

    @property
    def migration_name_fragment(self) -> str:
        return "keep_keys"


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
