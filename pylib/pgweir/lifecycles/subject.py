"""One row under one lifecycle."""

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypedDict, Unpack

from pgweir.calls.call import (
    Call,
    Dialogue,
    Rows,
    call,
    instant,
    many,
    nothing,
    one,
    repeatable,
    scalar,
    scalars,
    select,
)
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key
from pgweir.calls.values import Duration, known_keywords
from pgweir.denials import with_denials
from pgweir.lifecycles.receipts import Applying
from pgweir.lifecycles.results import (
    Denied,
    HistoryEntry,
    RollbackDenied,
    Schedule,
    SubjectStatus,
    TransitionDenied,
    TransitionOption,
    TransitionResult,
)


class Audit(TypedDict, total=False):
    """Who did something and why, for the subject's history."""

    actor: Key | None
    """Who did it: text, an int, a UUID or a model instance."""
    reason: str | None
    """Why it was done."""


class MoveOptions(Audit, total=False):
    """The options that transitions and rollbacks share."""

    system: bool
    """Makes it a system call, which needs the manage level.

    That skips actor and reason rules, minimum dwell, cooldowns and rate limits.
    """
    expected_version: int | None
    """Denies the call as `stale_version` unless the subject still has this version."""
    idempotency_key: Key | None
    """A repeat with this key on this subject changes nothing, and returns the first result."""


class TransitionOptions(MoveOptions, total=False):
    """The keyword arguments of `Subject.apply` and `Subject.check`."""

    payload: Any
    """Any JSON. It is kept in history, and given to guards and hooks."""
    changes: Mapping[str, Any] | None
    """Other columns to set in the same write. Guards see the row with them, and limits without."""


class RollbackOptions(MoveOptions, total=False):
    """The keyword arguments of `Subject.rollback` and `Subject.check_rollback`."""

    to_history_id: int | None
    """Undoes every transition after this history row. Default: only the last transition."""


def _for_sql(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    known_keywords(options, known.__annotations__)
    return dict(options)


def _checked(rows: Rows) -> TransitionResult:
    return with_denials(TransitionResult, scalar(rows))


class Subject(CallGroup[E]):
    """One row under one lifecycle. Get it from `weir.lifecycle(name).subject(key)`."""

    def __init__(self, executor: E, lifecycle: str, key: str) -> None:
        self._executor = executor
        self.lifecycle, self.key = lifecycle, key

    def _allowed(self, row: dict[str, Any], refusal: type[Denied], action: str) -> TransitionResult:
        if row["ok"]:
            return with_denials(TransitionResult, row)
        causes = "; ".join(denial["message"] for denial in row["denials"])
        raise refusal(
            f"cannot {action} {self.lifecycle} {self.key!r}: {causes}", row | {"subject": self.key}
        )

    @operation
    def apply(
        self, transition: str, **options: Unpack[TransitionOptions]
    ) -> Call[TransitionResult] | Dialogue[TransitionResult]:
        """Moves the subject, or raises TransitionDenied with every reason.

        `TransitionOptions` describes the keyword arguments. Rate limit hits commit on a second
        connection, so they stay spent even if your transaction rolls back.
        """
        named = _for_sql(options, TransitionOptions)
        answer = partial(self._allowed, refusal=TransitionDenied, action=f"apply {transition!r} to")

        return Applying(self.lifecycle, self.key, transition, named, answer).start()

    @operation
    def check(
        self, transition: str, **options: Unpack[TransitionOptions]
    ) -> Call[TransitionResult]:
        """What `apply` would answer now. It writes nothing, and is false if it would be denied."""
        named = _for_sql(options, TransitionOptions)
        return repeatable(
            "check_transition", _checked, self.lifecycle, self.key, transition, **named
        )

    @operation
    def transitions(
        self, *, actor: Key | None = None, system: bool = False
    ) -> Call[list[TransitionOption]]:
        """Every way out of the present state, each with what would deny it to this actor now."""
        return repeatable(
            "list_transitions",
            lambda rows: [with_denials(TransitionOption, row) for row in scalars(rows)],
            self.lifecycle,
            self.key,
            actor=actor,
            system=system,
        )

    @operation
    def rollback(self, **options: Unpack[RollbackOptions]) -> Call[TransitionResult]:
        """Undoes the last transition, or all after `to_history_id`, or raises RollbackDenied.

        It restores the state, stamps and snapshots, undoes payments and runs compensations. It
        gives back no rate limit hits and no jobs.
        """
        return call(
            "try_rollback_transition",
            lambda rows: self._allowed(scalar(rows), RollbackDenied, "roll back"),
            self.lifecycle,
            self.key,
            **_for_sql(options, RollbackOptions),
        )

    @operation
    def check_rollback(self, **options: Unpack[RollbackOptions]) -> Call[TransitionResult]:
        """What `rollback` would answer now. It writes nothing, and is false for a denial."""
        named = _for_sql(options, RollbackOptions)
        return repeatable("check_rollback", _checked, self.lifecycle, self.key, **named)

    @operation
    def override(self, state: str, **audit: Unpack[Audit]) -> Call[TransitionResult]:
        """Puts the subject in a state, past every rule, and logs it. For the installing role."""
        named = _for_sql(audit, Audit)
        return call("override_state", _checked, self.lifecycle, self.key, state, **named)

    @operation
    def freeze(self, until: datetime | None = None, **audit: Unpack[Audit]) -> Call[None]:
        """Denies the transitions that do not ignore a freeze, until `until` or `unfreeze`.

        It replaces any earlier freeze, and needs the manage level.
        """
        named = _for_sql(audit, Audit)
        return call("freeze_subject", nothing, self.lifecycle, self.key, until, **named)

    @operation
    def unfreeze(self, **audit: Unpack[Audit]) -> Call[bool]:
        """Lifts the freeze, and returns whether there was one."""
        return call("unfreeze_subject", scalar, self.lifecycle, self.key, **_for_sql(audit, Audit))

    @operation
    def set_expiry(self, expires_at: datetime | None, **audit: Unpack[Audit]) -> Call[None]:
        """Moves the expiry of the subject's present stay in its state. None removes it."""
        named = _for_sql(audit, Audit)
        return call("set_expiry", nothing, self.lifecycle, self.key, expires_at, **named)

    @operation
    def extend_expiry(self, by: Duration, **audit: Unpack[Audit]) -> Call[datetime]:
        """Puts off the expiry of the present stay by a duration, and returns the new one.

        Raises InvalidArgument (`no_expiry`) if the stay has none.
        """
        named = _for_sql(audit, Audit)
        return call("extend_expiry", instant, self.lifecycle, self.key, by, **named)

    @operation
    def schedule(self, transition: str, run_at: datetime, **audit: Unpack[Audit]) -> Call[int]:
        """Has the sweep apply a transition at `run_at`, as system. Returns the schedule's id."""
        arguments = self.lifecycle, self.key, transition, run_at
        return call("schedule_transition", scalar, *arguments, **_for_sql(audit, Audit))

    @operation
    def cancel_schedule(self, schedule_id: int) -> Call[bool]:
        """Removes a scheduled transition, pending or failed. Returns whether it was there."""
        return call("cancel_schedule", scalar, self.lifecycle, self.key, schedule_id)

    @operation
    def retry_schedule(self, schedule_id: int, **audit: Unpack[Audit]) -> Call[bool]:
        """Has the sweep try a failed schedule again. Returns whether there was such a schedule."""
        named = _for_sql(audit, Audit)
        return call("retry_schedule", scalar, self.lifecycle, self.key, schedule_id, **named)

    @operation
    def schedules(self) -> Call[list[Schedule]]:
        """Its expiry, warnings and scheduled transitions, failed ones included, soonest first."""
        query = """
            select * from weir.schedules where lifecycle = $1 and subject = $2
            order by run_at, schedule_id"""
        return select(query, many(Schedule), lifecycle=self.lifecycle, subject=self.key)

    @operation
    def status(self) -> Call[SubjectStatus]:
        """The subject's state, version, freeze and expiry."""
        return repeatable("subject_status", one(SubjectStatus), self.lifecycle, self.key)

    @operation
    def history(self, *, before: int | None = None, limit: int = 100) -> Call[list[HistoryEntry]]:
        """A page of history, newest first. `before` is the previous page's last `history_id`."""
        return repeatable(
            "subject_history", many(HistoryEntry), self.lifecycle, self.key, before, limit
        )
