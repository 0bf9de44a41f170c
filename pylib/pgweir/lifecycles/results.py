"""What lifecycle calls return and raise."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pgweir.denials import Denial, denials_in
from pgweir.errors import Refused, WeirError


@dataclass(frozen=True, slots=True)
class TransitionResult:
    """What a transition or a rollback did, or would do. It is as true as its `ok`."""

    ok: bool
    """Whether the move was made, or for a check, whether it would be."""
    from_state: str | None
    """The state before the move. None if there is no such subject."""
    to_state: str | None
    """The state that the move leads to, if that is known."""
    version: int | None
    """The subject's version, which a later call can pass as `expected_version`."""
    history_id: int | None
    """The history row that records the move. None if none was made."""
    replayed: bool
    """True if the idempotency key had been used, and this is the first call's result."""
    denials: list[Denial]
    """Every reason against the move. Empty if `ok`."""
    retry_at: datetime | None
    """When waiting would lift every denial, or None if it would not."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class SubjectResult(TransitionResult):
    """What `Lifecycle.apply_many` did with one subject. It is as true as its `ok`."""

    subject: str
    """The key that was given, as text."""


@dataclass(frozen=True, slots=True)
class TransitionOption:
    """One way out of a subject's present state. It is as true as its `ok`."""

    transition: str
    """The name to pass to `apply`."""
    to_state: str
    """The state that it leads to."""
    ok: bool
    """Whether it would be allowed now."""
    denials: list[Denial]
    """Every reason against it. Empty if `ok`."""
    retry_at: datetime | None
    """When waiting would lift every denial, or None if it would not."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True)
class SubjectStatus:
    """Where a subject stands in its lifecycle."""

    state: str
    """Its present state."""
    entered_at: datetime
    """When it entered that state."""
    version: int
    """Starts at 0, and rises with each move."""
    frozen: bool
    """Whether a freeze is in force."""
    frozen_until: datetime | None
    """When the freeze ends. None if there is none, or if it lasts until it is lifted."""
    frozen_reason: str | None
    """The reason that was given for the freeze."""
    expires_at: datetime | None
    """When this stay expires, not counting the state's `grace`. None if it never does."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """Something that the sweep has yet to run for a subject, or has failed to."""

    schedule_id: int
    """Pass it to `retry_schedule` or `cancel_schedule`."""
    kind: str
    """"expiry", "warning" or "transition"."""
    transition: str | None
    """The transition that it applies, or warns of."""
    run_at: datetime
    """When it is, or was, first due."""
    status: str
    """"pending", "waiting" (for a freeze to end, or the row to be restored) or "failed"."""
    attempts: int
    """How many tries have failed."""
    next_attempt_at: datetime | None
    """When the sweep will next try it, if that is known."""
    last_error: str | None
    """Why the last try failed."""
    actor: str | None
    """Who scheduled it, as the caller said."""
    reason: str | None
    """Why, as the caller said."""


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One thing that happened to a subject."""

    history_id: int
    """Pass it as `before` for the next page, or as `to_history_id` to roll back to here."""
    kind: str
    """Such as "creation", "transition", "expiry", "rollback", "override" or "freeze"."""
    transition: str | None
    """The transition's name, if one was involved."""
    from_state: str | None
    """The state before, if the subject moved from one."""
    to_state: str | None
    """The state afterwards, if the subject moved."""
    actor: str | None
    """Who did it, as the caller said."""
    reason: str | None
    """Why, as the caller said."""
    payload: Any
    """The JSON that was kept with it."""
    system: bool
    """Whether it was a system call."""
    version: int
    """The subject's version afterwards."""
    created_at: datetime
    """When it happened."""


@dataclass(frozen=True, slots=True)
class Defined:
    """The result of defining a lifecycle."""

    lifecycle: str
    """Its name."""
    revision: int
    """Rises each time that its definition changes."""
    changed: bool
    """False if everything was already as the definition says."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that validation found in a definition."""

    severity: str
    """"error" if it would stop the definition, or else "warning"."""
    path: str
    """Where in the document it is, such as "states.active.ttl"."""
    message: str
    """What is wrong there."""


@dataclass(frozen=True, slots=True)
class Adoption:
    """What one batch of `Lifecycle.adopt` did."""

    last_subject: str | None
    """Pass it as `after` for the next batch. None once the table is done."""
    seen: int
    """How many rows the batch read."""
    adopted: int
    """How many of them had no record until now."""


@dataclass(frozen=True, slots=True)
class Edge:
    """One arrow of a lifecycle's graph. A transition has one for each state that it starts from."""

    transition: str
    """The transition's name."""
    from_state: str
    """The state that the arrow leaves."""
    to_state: str
    """The state that it enters."""
    run_by: str
    """"user", "system" or "any"."""


class Denied(Refused):
    """A transition or a rollback was not allowed. Your transaction is still usable."""

    @property
    def denials(self) -> list[Denial]:
        """Every reason, each with its code, message and figures."""
        return denials_in(self.details)

    @property
    def codes(self) -> list[str]:
        """The code of each denial, such as "quota_exceeded"."""
        return [denial.code for denial in self.denials]


class TransitionDenied(Denied):
    """The transition was not allowed. `denials` has every reason."""

    sqlstate = "WR002"
    code = "transition_denied"


class RollbackDenied(Denied):
    """The rollback was not allowed. `denials` has every reason."""

    sqlstate = "WR003"
    code = "rollback_denied"


class InvalidDefinition(WeirError):
    """A definition was refused. `details["problems"]` has each problem's `path` and `message`."""

    sqlstate = "WR102"


class DirectStateWrite(WeirError):
    """A plain write tried to change a state or a key. Apply a transition instead."""

    sqlstate = "WR103"


class QuotaExceeded(WeirError):
    """A plain write would have passed a quota. A transition gets TransitionDenied instead."""

    sqlstate = "WR104"


class QuotaScopeChanged(WeirError):
    """A transition also changed a quota's scope column. Change that in a statement of its own."""

    sqlstate = "WR105"


class WrongParentState(WeirError):
    """A plain write would have given a child to a parent that takes none in its state."""

    sqlstate = "WR107"
