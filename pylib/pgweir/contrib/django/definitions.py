"""Definitions that live on a model, and the rules of theirs that only Django knows."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from pgweir.calls.values import document
from pgweir.denials import Denial
from pgweir.lifecycles.definition import Definition, Transition, as_document

Document = dict[str, Any]
_ONE_COLUMN = {"key", "column", "soft_delete"}
_MANY_COLUMNS = {"stamps", "scope", "snapshots"}


@dataclass(frozen=True)
class ModelTransition(Transition):
    """A transition with rules in Python. They bind Django's calls, but not SQL or the sweep."""

    _: KW_ONLY
    permission: str | Callable[[Any, Any], bool] | None = None
    """Such as "shop.publish_listing", or `f(instance, user)`. System calls skip it."""
    conditions: Sequence[Callable[[Any], object]] = ()
    """Functions `f(instance)` that must all return something true."""

    def permission_denials(self, row: Any, user: Any) -> Iterator[Denial]:
        """What the permission has against this user making the move, or undoing it."""
        if not self._permits(row, user):
            yield denial("permission_denied", "you do not have permission to do this")

    def condition_denials(self, row: Any, state: str) -> Iterator[Denial]:
        """What the conditions have against moving a row that is in this state."""
        # From any other state the database denies the call, or replays it.
        if state in self.from_ if self.from_ != "*" else state != self.to:
            for condition in self.conditions:
                if not condition(row):
                    name = getattr(condition, "__name__", type(condition).__name__)
                    message = f"the condition {name!r} is not met"
                    yield denial("condition_failed", message, condition=name)

    def _permits(self, row: Any, user: Any) -> bool:
        if self.permission is None or user is None:
            return self.permission is None
        if callable(self.permission):
            return self.permission(row, user)
        return bool(user.has_perm(self.permission) or user.has_perm(self.permission, row))


@dataclass(frozen=True, kw_only=True)
class ModelDefinition(Definition):
    """A definition for a model's `lifecycles`. Wherever a column goes, a field's name will do.

    On an abstract model, put "%(app_label)s" or "%(class)s" in the name.
    """

    table: str = ""
    """Comes from the model."""
    key: str = ""
    """Default: the primary key."""


def plain_document(definition: Definition | Mapping[str, Any]) -> Document:
    """The definition as JSON's own types, which a migration file can spell."""
    plain = as_document(definition)
    return dict(json.loads(str(document(plain, f"the lifecycle {plain.get('name')!r}"))))


def field_named(model: Any, name: str) -> Any:
    """The model's field with this name or column, or None."""
    known = model._meta.concrete_fields
    return ({f.column: f for f in known} | {f.name: f for f in known}).get(name)


def field_of(model: Any, column: str) -> Any:
    """The model's field for a column that a whole document names."""
    return next(field for field in model._meta.concrete_fields if field.column == column)


@dataclass(frozen=True)
class Declaration:
    """A definition, bound to the model whose table has its state column."""

    model: Any
    definition: Definition
    document: Document
    named_for: str | None
    """The model's former label, if the name was made from that."""


def holder_of(model: Any, definition: Definition) -> Any:
    """The model, or the parent of it, whose table has the state column."""
    return getattr(field_named(model, definition.column), "model", model)


def declare(model: Any, definition: Definition, named_for: str | None = None) -> Declaration:
    """Fills in the table, the key and the columns. Unknown names are left for validation."""
    owner = holder_of(model, definition)
    meta, named_for = owner._meta, named_for if "%(" in definition.name else None
    app, name = (named_for or meta.label_lower).split(".")
    in_sql = replace(
        definition,
        name=definition.name.replace("%(app_label)s", app).replace("%(class)s", name),
        table=quoted_table(owner),
        key=definition.key or meta.pk.name,
        transitions={name: _without_python(t) for name, t in definition.transitions.items()},
    )
    whole = map_columns(
        plain_document(in_sql), lambda name: getattr(field_named(owner, name), "column", name)
    )
    return Declaration(owner, definition, whole, named_for)


def quoted_table(model: Any) -> str:
    """The model's table, as Django spells it in SQL."""
    table: str = model._meta.db_table
    return table if table.startswith('"') and table.endswith('"') else f'"{table}"'


def map_columns(value: Any, change: Callable[[str], object], key: str = "") -> Any:
    """A copy of a document, with each column's name passed through `change`."""
    if isinstance(value, dict):
        return {name: map_columns(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        inner = "column" if key in _MANY_COLUMNS else ""
        return [map_columns(item, change, inner) for item in value]
    return change(value) if key in _ONE_COLUMN else value


def columns_in(value: Any) -> set[str]:
    """The columns that a document, or a part of one, names."""
    found: set[str] = set()
    map_columns(value, found.add)
    return found


def sources_in(value: Any) -> Iterator[Document]:
    """Every part of a document that takes an owner's key from a column or a function."""
    if isinstance(value, dict) and isinstance(value.get("prefix"), str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from sources_in(item)


def governed_columns(definitions: list[Document]) -> set[str]:
    """The state and stamp columns, which only transitions should write."""
    states = [state for definition in definitions for state in definition["states"].values()]
    stamps = {stamp for state in states for stamp in state.get("stamps", ())}
    return stamps | {definition["column"] for definition in definitions}


def _without_python(transition: Transition) -> Transition:
    plain = Transition(**{f.name: getattr(transition, f.name) for f in fields(Transition)})
    if isinstance(transition, ModelTransition) and (transition.permission or transition.conditions):
        # Otherwise a row could be created in the target state, and would meet neither rule.
        return replace(plain, guarded_by_client=True)
    return plain


def denial(code: str, message: str, **figures: str) -> Denial:
    """A denial that waiting would not lift, in the form that the database gives."""
    return Denial(code, message, None, {"code": code, "message": message, **figures})
