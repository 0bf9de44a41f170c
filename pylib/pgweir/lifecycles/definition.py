"""A typed way to write a definition. It only builds the document; SQL validates it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any, Literal

from pgweir.calls.values import Duration


@dataclass(frozen=True)
class Column:
    """A value that is read from a column of the subject's row."""

    column: str
    """The column's exact name, without quotes."""
    prefix: str | None = None
    """For an owner or a spender only: text to put before the value, such as "user:"."""


@dataclass(frozen=True)
class Function:
    """A value that a SQL function computes from the subject's row."""

    function: str
    """Its name as in SQL, such as "app.plan_limit". It takes the row, and must not write."""
    prefix: str | None = None
    """For an owner or a spender only: text to put before the value, such as "user:"."""


@dataclass(frozen=True)
class PlanValue:
    """A quota's max that is one of the values of an owner's plan."""

    plan: str
    """The value's name, such as "active_listings"."""
    owner: str | Column | Function
    """Whose plan it is read from."""
    default: int | None = None
    """For an owner whose plan lacks the value. Default: 0."""


Instant = datetime | Column | Function
"""An aware datetime, or where to read one from. A null there sets no limit."""


@dataclass(frozen=True)
class Quota:
    """A cap on how many rows may be in a state at once. Soft-deleted rows do not count."""

    max: int | Column | Function | PlanValue
    """How many are allowed. 0 refuses everyone, and null is an error."""
    scope: Sequence[str] | None = None
    """Rows that are equal in these columns are counted together. Default: the whole table."""
    _: KW_ONLY
    name: str | None = None
    """Shown in denials. Default: a description such as "active per user_id"."""
    checked: Literal["always", "on_entry"] | None = None
    """"always", the default, also holds plain writes; "on_entry" only transitions and rollbacks."""


@dataclass(frozen=True)
class Rate:
    """A rate limit on a transition. System calls skip it."""

    max_hits: int
    """How many times the transition may run in any span of `per`."""
    per: Duration
    """The length of the sliding window."""
    scope: Literal["actor", "subject", "actor_and_subject"]
    """Whose hits are counted together. A call with no actor counts per subject."""


@dataclass(frozen=True)
class Cost:
    """Credit that a transition deducts in its own transaction, and that a rollback refunds."""

    amount: int | Column | Function
    """How much to deduct. 0 is free."""
    owner: str | Column | Function
    """Who pays, such as `Column("user_id", prefix="user:")`."""
    bucket: str | None = None
    """Which of the owner's balances pays. Default: "default"."""
    spender: Sequence[str | Column | Function] | None = None
    """The path whose budgets it counts against, such as `[Column("team_id", prefix="team:")]`."""


@dataclass(frozen=True)
class Transfer:
    """Credit that a transition moves between two owners, and that a rollback moves back."""

    from_: str | Column | Function
    """Who pays, such as `Column("buyer_id", prefix="user:")`."""
    to: str | Column | Function
    """Who is paid."""
    amount: int | Column | Function
    """How much. 0 moves nothing."""
    bucket: str | None = None
    """Which of the owners' balances. Default: "default"."""


@dataclass(frozen=True)
class Parent:
    """The row, under another lifecycle, that each subject belongs to."""

    lifecycle: str
    """The parent's lifecycle."""
    column: str
    """The column of this table that has the parent's key."""
    insert_while: Sequence[str] | None = None
    """The states in which a parent takes new children. Default: any."""


@dataclass(frozen=True, kw_only=True)
class State:
    """The rules that hold while a subject is in one state. `State()` has none."""

    terminal: bool | None = None
    """If true, no transition leaves it."""
    quotas: Sequence[Quota] | None = None
    """Caps on how many rows may be in it."""
    min_dwell: Duration | None = None
    """How long a subject must stay before it may leave. System calls skip this."""
    sealed_after: Duration | None = None
    """After this long, rollbacks are denied, and so are transitions that do not ignore the seal."""
    stamps: Sequence[str] | None = None
    """Timestamp columns that a transition sets to the current time on entering."""
    ttl: Duration | Column | Function | None = None
    """How long a stay lasts, or where to read that interval or its end. Null never expires."""
    grace: Duration | None = None
    """How long after the expiry the sweep applies `expires_via`."""
    warn_before: Sequence[Duration] | None = None
    """How long before the expiry each warning is logged, such as `["7 days", "1 day"]`."""
    expires_via: str | None = None
    """The transition that the sweep applies on expiry. It must allow system calls."""
    enqueues_on_warning: Sequence[str] | None = None
    """Names of the jobs to enqueue for each warning."""
    on_enter: str | None = None
    """A SQL function `f(row, weir.transition_context)`, run after a transition into the state."""
    on_exit: str | None = None
    """A SQL function `f(row, weir.transition_context)`, run after a transition out of it."""
    renamed_from: str | None = None
    """Its name in the definition that this one replaces. Rows and their clocks follow."""


@dataclass(frozen=True)
class Transition:
    """A named move between states: who may make it, when, and what comes with it."""

    from_: Sequence[str] | Literal["*"]
    """The states that it starts from. "*" means all but the target and the terminal ones."""
    to: str
    """The state that it ends in."""
    _: KW_ONLY
    run_by: Literal["user", "system", "any"] | None = None
    """"user" (the default) denies system calls, "system" denies all others, "any" neither."""
    ignores: Sequence[Literal["freeze", "seal", "min_dwell"]] | None = None
    """Rules that do not stop this transition."""
    requires_actor: bool | None = None
    """If true, a call without an `actor` is denied. System calls skip this."""
    requires_reason: bool | None = None
    """If true, a call without a `reason` is denied. System calls skip this."""
    not_before: Instant | None = None
    """It is denied before this instant."""
    not_after: Instant | None = None
    """It is denied after this instant."""
    cooldown: Duration | None = None
    """How long after it last ran on a subject it may run again. System calls skip this."""
    max_occurrences: int | None = None
    """How often it may run on one subject."""
    guards: Sequence[str] | None = None
    """SQL functions `f(row, weir.transition_context)` that must all allow it.

    One that returns boolean allows with true. One that returns text allows with null, and any other
    value is the denial's code.
    """
    guarded_by_client: bool | None = None
    """True if your own code has rules for it. `insert_states` then treats it as having a guard."""
    rate_limits: Sequence[Rate] | None = None
    """Limits on how fast it may run. Hits are spent only once every other rule has passed."""
    costs: Cost | None = None
    """What it charges. Too little credit is one more denial."""
    transfers: Sequence[Transfer] | None = None
    """Credit that it moves, in this order. All of it commits with the move, or none."""
    requires_parent: Sequence[str] | None = None
    """The subject's parent must be in one of these states."""
    requires_children: Mapping[str, Sequence[str]] | None = None
    """For each lifecycle of children, the states that all of the subject's must be in."""
    enqueues: Sequence[str] | None = None
    """Names of the jobs to enqueue in the same transaction."""
    handler: str | None = None
    """A SQL function `f(row, weir.transition_context)`, run after the write.

    If it raises, the transition is undone and denied as `handler_failed`.
    """
    compensation: str | None = None
    """A function like `handler`, which a rollback runs to undo the handler's work."""
    snapshots: Sequence[str] | None = None
    """Columns that a rollback restores to what they were before the transition."""
    irreversible: bool | None = None
    """If true, it cannot be rolled back."""
    rollback_within: Duration | None = None
    """How long after it ran it can still be rolled back."""
    renamed_from: str | None = None
    """Its name in the definition that this one replaces. Tallies, schedules and hits follow."""


@dataclass(frozen=True)
class Definition:
    """A lifecycle: the states of one column of your table, and the transitions between them.

    Pass it to `weir.define_lifecycle`. Nothing is checked before that call, which lists every
    problem at once.
    """

    name: str
    """What calls know the lifecycle by: 1 to 64 characters."""
    _: KW_ONLY
    table: str
    """The table, spelled as in SQL: `listings` or `"My App"."Order"`."""
    initial: str
    """The state of a row whose state column is null."""
    states: Mapping[str, State]
    """Every state, by the value that the column has in it."""
    transitions: Mapping[str, Transition]
    """Every transition, by name."""
    key: str = "id"
    """The unique integer, uuid or text column that identifies a subject."""
    column: str = "status"
    """The state column: text, varchar or an enum."""
    soft_delete: str | None = None
    """A column that is true, or not null, for a deleted row."""
    entered_at: Instant | None = None
    """When a row from before the lifecycle entered its state. Default: when it was attached."""
    direct_writes: Literal["refuse", "log"] | None = None
    """What a plain UPDATE of the state meets: "refuse" (the default), or "log" to allow it."""
    insert_states: Sequence[str] | None = None
    """The states that a row may be inserted in. Default: those that cost nothing to enter."""
    enqueues_on_failure: Sequence[str] | None = None
    """Names of the jobs to enqueue when an expiry or a scheduled transition fails for good."""
    parent: Parent | None = None
    """What each row belongs to. Every write of a row then locks its parent."""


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
