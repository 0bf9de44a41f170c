"""Migration operations, so that every database, a test database too, gets pgweir and its rules."""

from collections.abc import Mapping
from typing import Any

from django.db import router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation

from pgweir.db.values import document
from pgweir.lifecycles.definition import Definition, as_document
from pgweir.schema import install_sql

Statement = tuple[str, list[Any] | None]
AnyDefinition = Definition | Mapping[str, Any]


class _SqlOperation(Operation):
    def __init__(self, description: str, forwards: Statement, backwards: Statement | None) -> None:
        self._description, self._forwards, self._backwards = description, forwards, backwards

    def describe(self) -> str:
        return self._description

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: Any,
        to_state: Any,
    ) -> None:
        self._run(app_label, schema_editor, self._forwards)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: Any,
        to_state: Any,
    ) -> None:
        self._run(app_label, schema_editor, self._backwards)

    def _run(self, app: str, editor: BaseDatabaseSchemaEditor, statement: Statement | None) -> None:
        if statement and router.allow_migrate(editor.connection.alias, app):
            editor.execute(*statement)


class InstallWeir(_SqlOperation):
    """Installs or upgrades the schema. Going backwards leaves it, and the ledger in it, alone."""

    def __init__(self) -> None:
        super().__init__("Install pgweir", (install_sql(), None), None)


class DefineLifecycle(_SqlOperation):
    """Going backwards defines `previous` again, or without one, detaches the lifecycle."""

    def __init__(self, definition: AnyDefinition, previous: AnyDefinition | None = None) -> None:
        backwards = _define(previous) if previous else _detach(definition)
        super().__init__(f"Define lifecycle {_name(definition)}", _define(definition), backwards)


class DetachLifecycle(_SqlOperation):
    """For before a change to the key, the state column or the table's name."""

    def __init__(self, definition: AnyDefinition) -> None:
        super().__init__(
            f"Detach lifecycle {_name(definition)}", _detach(definition), _define(definition)
        )


def _name(definition: AnyDefinition) -> object:
    return as_document(definition).get("name")


def _define(definition: AnyDefinition) -> Statement:
    return "select weir.define_lifecycle(%s)", [str(document(as_document(definition)))]


def _detach(definition: AnyDefinition) -> Statement:
    return "select weir.detach_lifecycle(%s)", [_name(definition)]
