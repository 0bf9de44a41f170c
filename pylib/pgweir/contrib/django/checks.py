"""System checks that hold each model's lifecycles against its fields. None needs a database."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import AppConfig, apps
from django.core import checks

Document = dict[str, Any]
Problem = tuple[str, str]
"""A check's id, and what is wrong."""


def check_lifecycles(
    app_configs: Sequence[AppConfig] | None = None, **options: Any
) -> list[checks.CheckMessage]:
    """Reports what would otherwise fail in a migration, or at the first transition."""
    return [
        checks.Error(f"The lifecycle {definition['name']!r} {text}.", obj=model, id=f"pgweir.{id}")
        for config in app_configs or apps.get_app_configs()
        for model in config.get_models()
        if not model._meta.proxy
        for definition in getattr(model, "declared_lifecycles", list)()
        for id, text in problems(model, definition)
    ]


def problems(model: Any, definition: Document) -> Iterator[Problem]:
    """Where the definition and the model disagree."""
    fields = {field.column: field for field in model._meta.local_concrete_fields}
    for column in dict.fromkeys(_columns(definition)):
        if column not in fields:
            yield "E001", f"uses the column {column!r}, which {model._meta.db_table} lacks"
    if field := fields.get(definition.get("column", "status")):
        yield from _state_problems(field, definition)


def _columns(definition: Document) -> Iterator[str]:
    yield definition.get("key", "id")
    yield definition.get("column", "status")
    if soft_delete := definition.get("soft_delete"):
        yield soft_delete
    for state in definition["states"].values():
        yield from state.get("stamps", ())
        yield from _read_by(state.get("ttl"))
        for quota in state.get("quotas", ()):
            yield from quota.get("scope", ())
            yield from _read_by(quota.get("max"))
    for transition in definition["transitions"].values():
        yield from transition.get("snapshots", ())
        cost = transition.get("costs", {})
        yield from _read_by(cost.get("amount"), cost.get("owner"), *cost.get("spender", ()))
        yield from _read_by(transition.get("not_before"), transition.get("not_after"))


def _read_by(*values: object) -> list[str]:
    return [value["column"] for value in values if isinstance(value, dict) and "column" in value]


def _state_problems(field: Any, definition: Document) -> Iterator[Problem]:
    choices = {str(value) for value, _ in field.flatchoices}
    for state in definition["states"]:
        if field.max_length and len(state) > field.max_length:
            yield "E002", f"has the state {state!r}, which is too long for {field.name}"
        if choices and state not in choices:
            yield "E003", f"has the state {state!r}, which is not among {field.name}'s choices"
    default = field.default if isinstance(field.default, str) else None
    if default and default not in (definition.get("insert_states") or definition["states"]):
        yield "E004", f"lets no row start in {str(default)!r}, which is {field.name}'s default"
