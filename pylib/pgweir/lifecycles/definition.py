"""A typed way to write a definition. It only builds the document; SQL validates it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any, Literal

from pgweir.db.values import Duration


@dataclass(frozen=True)
class Column:
    """A value from the subject's row. `prefix` is for a cost's owner."""

    column: str
    prefix: str | None = None


@dataclass(frozen=True)
class Function:
    """A value from a SQL function that takes the subject's row."""

    function: str
    prefix: str | None = None


Instant = datetime | Column | Function


@dataclass(frozen=True)
class Quota:
    max: int | Column | Function
    scope: Sequence[str] | None = None
    _: KW_ONLY
    name: str | None = None
    checked: Literal["always", "on_entry"] | None = None


@dataclass(frozen=True)
class Rate:
    max_hits: int
    per: Duration
    scope: Literal["actor", "subject", "actor_and_subject"]


@dataclass(frozen=True)
class Cost:
    amount: int | Column | Function
    owner: str | Column | Function
    bucket: str | None = None


@dataclass(frozen=True, kw_only=True)
class State:
    terminal: bool | None = None
    quotas: Sequence[Quota] | None = None
    min_dwell: Duration | None = None
    sealed_after: Duration | None = None
    stamps: Sequence[str] | None = None
    ttl: Duration | Column | Function | None = None
    grace: Duration | None = None
    warn_before: Sequence[Duration] | None = None
    expires_via: str | None = None
    enqueues_on_warning: Sequence[str] | None = None
    on_enter: str | None = None
    on_exit: str | None = None


@dataclass(frozen=True)
class Transition:
    from_: Sequence[str] | Literal["*"]
    to: str
    _: KW_ONLY
    run_by: Literal["user", "system", "any"] | None = None
    ignores: Sequence[Literal["freeze", "seal", "min_dwell"]] | None = None
    requires_actor: bool | None = None
    requires_reason: bool | None = None
    not_before: Instant | None = None
    not_after: Instant | None = None
    cooldown: Duration | None = None
    max_occurrences: int | None = None
    guards: Sequence[str] | None = None
    rate_limits: Sequence[Rate] | None = None
    costs: Cost | None = None
    enqueues: Sequence[str] | None = None
    handler: str | None = None
    compensation: str | None = None
    snapshots: Sequence[str] | None = None
    irreversible: bool | None = None
    rollback_within: Duration | None = None


@dataclass(frozen=True)
class Definition:
    name: str
    _: KW_ONLY
    table: str
    initial: str
    states: Mapping[str, State]
    transitions: Mapping[str, Transition]
    key: str = "id"
    column: str = "status"
    soft_delete: str | None = None
    entered_at: Instant | None = None
    direct_writes: Literal["refuse", "log"] | None = None
    insert_states: Sequence[str] | None = None
    enqueues_on_failure: Sequence[str] | None = None


def as_document(value: Any) -> Any:
    """Plain dicts and lists, without the keys that were left out."""
    if is_dataclass(value):
        given = {
            field.name.removesuffix("_"): getattr(value, field.name) for field in fields(value)
        }
        return {key: as_document(item) for key, item in given.items() if item is not None}
    if isinstance(value, Mapping):
        return {key: as_document(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_document(item) for item in value]
    return value
