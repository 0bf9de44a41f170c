"""What all the calls on one bucket share: who it is, its units, and how a call is built."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeAlias, TypedDict, TypeVar

from pgweir.calls.call import Call, Rows, build, call, select
from pgweir.calls.catalog import facts_of
from pgweir.calls.group import CallGroup, E
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import known_keywords, wrong_type
from pgweir.credits.refusals import require_ok
from pgweir.credits.results import N
from pgweir.credits.units import Units
from pgweir.denials import with_denials

T = TypeVar("T")
Spender: TypeAlias = Sequence[Key]
"""A path of at most eight keys, outermost first, such as `["team:1", "key:9"]`."""


class Notes(TypedDict, total=False):
    """What any write may carry."""

    metadata: Any
    """A JSON value of up to 16 KiB, which is kept with the entry."""
    idempotency_key: Key | None
    """A repeat with this owner and key gets the first result, and writes nothing.

    If it asks for something else, it raises IdempotencyConflict.
    """


class GuardedNotes(Notes, total=False):
    """What a write that meets the guard may carry."""

    allow_overdraft: bool | None
    """Switches the guard off, which needs the manage level, or on, whatever the settings say."""


class SpendNotes(GuardedNotes, total=False):
    """What a write that budgets count may carry."""

    spender: Spender | None
    """Who spends. The budgets of this path, and of each prefix of it, must all have room."""


def path_of(spender: Spender | None) -> list[str] | None:
    """The spender's keys as text.

    One text is refused: taken as letters or as a single key, it would slip past its budgets.
    """
    if spender is None:
        return None
    if isinstance(spender, str | bytes) or not isinstance(spender, Sequence):
        raise wrong_type("spender", 'a list of keys, such as ["team:1"]', spender)
    return [key_text("spender", key) for key in spender]


def overdraft_from_environment() -> bool | None:
    """True or nothing: the variable can turn overdraft on, but never off."""
    return (
        os.environ.get("CREDITS_ALLOW_OVERDRAFT", "").lower() in ("1", "true", "on", "yes") or None
    )


class Scope(CallGroup[E], Generic[E, N]):
    """One bucket of one owner."""

    owner: str
    """The owner's key, as text."""
    bucket: str
    """The bucket's name."""

    def __init__(self, executor: E, owner: str, bucket: str, units: Units[N]) -> None:
        self._executor = executor
        self.owner, self.bucket = owner, bucket
        self._units: Units[N] = units
        self._overdraft: bool | None = None

    def allow_overdraft(self, allowed: bool = True) -> Self:
        """A new scope whose calls may overdraw, or may not, unless a call itself says otherwise."""
        scope = copy.copy(self)
        scope._overdraft = allowed
        return scope

    def _overdraft_for(self, asked: bool | None) -> bool | None:
        for word in (asked, self._overdraft):
            if word is not None:
                return word
        return overdraft_from_environment()

    def _guarded(self, notes: GuardedNotes) -> dict[str, Any]:
        return {**notes, "allow_overdraft": self._overdraft_for(notes.get("allow_overdraft"))}

    def _value(self, rows: Rows) -> Any:
        return self._units.parse(rows)[0]

    def _each(self, kind: type[T]) -> Callable[[Rows], list[T]]:
        return lambda rows: [build(kind, row) for row in self._units.parse(rows)]

    def _accepted(self, kind: type[T]) -> Callable[[Rows], T]:
        """A decoder of a credit result, which raises a refusal."""
        return lambda rows: with_denials(
            kind, require_ok(self._value(rows), self.owner, self.bucket)
        )

    def _call(
        self, function: str, decode: Callable[[Rows], T], *required: object, **optional: Any
    ) -> Call[T]:
        """A call for this owner, whose answer is in the bucket's units."""
        known_keywords(optional, facts_of(function).parameters)
        if "spender" in optional:
            optional["spender"] = path_of(optional["spender"])
        return self._units.answering(call(function, decode, self.owner, *required, **optional))

    def _repeatable(
        self, function: str, decode: Callable[[Rows], T], *required: object, **optional: Any
    ) -> Call[T]:
        """The same for a function that only looks, or that is harmless to repeat."""
        made = self._call(function, decode, *required, **optional)
        made.repeatable = True
        return made

    def _select(self, query: str, decode: Callable[[Rows], T], **named: object) -> Call[T]:
        """A query in which $1 is the owner and $2 the bucket, answered in the bucket's units."""
        made = select(query, decode, owner=self.owner, bucket=self.bucket, **named)
        return self._units.answering(made)
