"""The reasons that a refusal lists."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from pgweir.calls.call import build

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Denial:
    """One reason why a call is not allowed."""

    code: str
    """For programs: such as "cooldown_active", or the text that a guard returned."""
    message: str
    """A sentence for people."""
    retry_at: datetime | None
    """When waiting would lift it, or None if waiting would not."""
    details: dict[str, Any]
    """The whole denial, with its figures."""


def denials_in(row: dict[str, Any]) -> list[Denial]:
    """The denials of a result's row, or of an error's details."""
    return [build(Denial, {"retry_at": None, **d, "details": d}) for d in row.get("denials", ())]


def with_denials(kind: type[T], row: dict[str, Any]) -> T:
    """Builds a result from its row, with its denials as objects."""
    return build(kind, {**row, "denials": denials_in(row) if row.get("denials") else []})
