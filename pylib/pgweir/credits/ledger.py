"""The four writes that credit buckets and money buckets share."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from pgweir.credits.results import CreditResult, N, require_ok
from pgweir.db.call import Call, Rows, build, call, scalar
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.keys import Key
from pgweir.db.values import known_keywords

T = TypeVar("T")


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


def overdraft_from_environment() -> bool | None:
    """True or nothing: the variable can turn overdraft on, but never off."""
    return (
        os.environ.get("CREDITS_ALLOW_OVERDRAFT", "").lower() in ("1", "true", "on", "yes") or None
    )


class Ledger(CallGroup[E], Generic[E, N], ABC):
    """One bucket of one owner."""

    owner: str
    """The owner's key, as text."""
    bucket: str
    """The bucket's name."""

    def __init__(self, executor: E, owner: str, bucket: str) -> None:
        self._executor = executor
        self.owner, self.bucket = owner, bucket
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

    def _decoder(self, kind: type[T], parse: Callable[[Rows], Any] = scalar) -> Callable[[Rows], T]:
        return lambda rows: build(kind, require_ok(parse(rows), self.owner, self.bucket))

    def _write(
        self,
        function: str,
        decode: Callable[[Rows], T],
        *required: object,
        metadata: Any = None,
        **optional: Any,
    ) -> Call[T]:
        known_keywords(optional, _KEYWORDS)
        return call(function, decode, self.owner, *required, metadata=metadata, **optional)

    @abstractmethod
    def _change(self, verb: str, amount: N, **optional: Any) -> Call[CreditResult[N]]: ...

    @operation
    def add(
        self,
        amount: N,
        description: str | None = None,
        *,
        expires_at: datetime | None = None,
        **notes: Unpack[Notes],
    ) -> Call[CreditResult[N]]:
        """Adds a positive amount. With `expires_at`, what is left of it then leaves the balance."""
        return self._change("add", amount, description=description, expires_at=expires_at, **notes)

    @operation
    def deduct(
        self, amount: N, description: str | None = None, **notes: Unpack[GuardedNotes]
    ) -> Call[CreditResult[N]]:
        """Deducts a positive amount, from the credit that expires soonest.

        Raises InsufficientCredits if this would leave the bucket below its minimum.
        """
        return self._change("try_deduct", amount, description=description, **self._guarded(notes))

    @operation
    def modify(
        self, amount: N, description: str | None = None, **notes: Unpack[GuardedNotes]
    ) -> Call[CreditResult[N]]:
        """Applies a signed, non-zero amount. A negative one may raise InsufficientCredits."""
        return self._change("try_modify", amount, description=description, **self._guarded(notes))

    @operation
    def set(
        self, balance: N, description: str | None = None, **notes: Unpack[GuardedNotes]
    ) -> Call[CreditResult[N]]:
        """Appends the difference to this balance, if any, worked out under the lock.

        A negative difference meets the guard, and may raise InsufficientCredits.
        """
        return self._change("try_set", balance, description=description, **self._guarded(notes))


_KEYWORDS = {"description", "bucket", "ttl", "expires_at", *GuardedNotes.__annotations__}
