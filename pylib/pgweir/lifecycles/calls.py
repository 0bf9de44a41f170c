"""The lifecycle methods of a client."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from pgweir.calls.call import (
    Call,
    Rows,
    build,
    call,
    many,
    nothing,
    one,
    repeatable,
    scalar,
    scalars,
    select,
)
from pgweir.calls.group import CallGroup, E, operation
from pgweir.calls.keys import Key, subject_text, subject_texts
from pgweir.calls.values import Duration, known_keywords
from pgweir.denials import with_denials
from pgweir.errors import InvalidArgument
from pgweir.lifecycles.bulk import BatchOptions, batch_results
from pgweir.lifecycles.definition import Definition, as_document
from pgweir.lifecycles.imports import Import
from pgweir.lifecycles.results import (
    Adoption,
    Defined,
    Edge,
    Finding,
    SubjectResult,
    SubjectStatus,
    TransitionOption,
)
from pgweir.lifecycles.subject import Subject


class Lifecycle(CallGroup[E]):
    """One lifecycle, by name. Get it from `weir.lifecycle(name)`."""

    def __init__(self, executor: E, name: str) -> None:
        self._executor = executor
        self.name = name

    def subject(self, key: Key) -> Subject[E]:
        """The row with this key: text, an int, a UUID or a model instance. It runs no query."""
        return Subject(self._executor, self.name, subject_text("subject", key))

    @operation
    def apply_many(
        self,
        subjects: Iterable[Key],
        transition: str,
        *,
        atomic: bool = False,
        **options: Unpack[BatchOptions],
    ) -> Call[list[SubjectResult]]:
        """Applies a transition to up to 10,000 subjects, as if one by one in the order given.

        Returns a result for each. A refused subject's is false, and the others go ahead. With
        `atomic`, nothing changes and the first refusal is raised as TransitionDenied, whose
        `details` have its `subject` and its `position`, from 1. `BatchOptions` describes the other
        keyword arguments. Rate limit hits are spent in your transaction, and roll back with it.
        """
        known_keywords(options, BatchOptions.__annotations__)
        decode = partial(batch_results, lifecycle=self.name, transition=transition, atomic=atomic)
        arguments = self.name, subjects, transition
        return call("try_apply_transitions", decode, *arguments, atomic=atomic, **options)

    @operation
    def transitions(
        self, subjects: Iterable[Key], *, actor: Key | None = None, system: bool = False
    ) -> Call[dict[str, list[TransitionOption]]]:
        """`Subject.transitions` for up to 10,000 subjects in one call, by each key as text.

        A subject that is unknown or hidden has an empty list, as has one with no way out.
        """
        keys = list(dict.fromkeys(subject_texts("subjects", subjects)))

        def decode(rows: Rows) -> dict[str, list[TransitionOption]]:
            options: dict[str, list[TransitionOption]] = {key: [] for key in keys}
            for row in scalars(rows):
                options[row["subject"]].append(with_denials(TransitionOption, row))
            return options

        return repeatable(
            "list_page_transitions", decode, self.name, keys, actor=actor, system=system
        )

    @operation
    def statuses(self, subjects: Iterable[Key]) -> Call[dict[str, SubjectStatus]]:
        """`Subject.status` for up to 10,000 subjects in one call, by each key as text.

        A subject that is unknown or hidden is left out.
        """
        return repeatable(
            "list_page_statuses",
            lambda rows: {row["subject"]: build(SubjectStatus, row) for row in scalars(rows)},
            self.name,
            subjects,
        )

    def importing(self, *, actor: Key | None = None, reason: str | None = None) -> Import[E]:
        """A block in which the transaction's own SQL may load rows in any state and over a quota.

        Each such write is logged as an import, with this actor and reason. It needs the manage
        level, and a transaction: entering it outside one raises InvalidArgument.
        """
        beginning = call("begin_import", nothing, self.name, actor=actor, reason=reason)
        return Import(self._executor, beginning, call("end_import", nothing, self.name))

    @operation
    def definition(self) -> Call[dict[str, Any]]:
        """The document that defined it. Raises InvalidArgument if there is no such lifecycle."""

        def decode(rows: Rows) -> dict[str, Any]:
            if not rows:
                message = f"there is no lifecycle {self.name!r}"
                raise InvalidArgument(message, {"code": "unknown_lifecycle"})
            return dict(scalar(rows)["definition"])

        return select(
            "select definition from weir.lifecycles where lifecycle = $1",
            decode,
            lifecycle=self.name,
        )

    @operation
    def edges(self) -> Call[list[Edge]]:
        """Its graph: an edge for each transition and each state that it starts from."""
        query = "select * from weir.lifecycle_edges where lifecycle = $1 order by 2, 3"
        return select(query, many(Edge), lifecycle=self.name)

    @operation
    def estimated_rows(self) -> Call[int | None]:
        """The planner's figure for its table; None if the table has not been analyzed."""
        query = """
            select cast(reltuples as bigint) as estimate from pg_catalog.pg_class, weir.lifecycles
            where lifecycle = $1 and oid = pg_catalog.to_regclass(table_name) and reltuples > 0"""
        return select(
            query, lambda rows: scalar(rows)["estimate"] if rows else None, lifecycle=self.name
        )

    @operation
    def adopt(self, after: str | None = None, batch_size: int = 1000) -> Call[Adoption]:
        """Makes records for one batch of rows from before the lifecycle, so that they expire.

        Pass the result's `last_subject` back as `after`, until it is None.
        """
        return repeatable("adopt_subjects", one(Adoption), self.name, after, batch_size)

    @operation
    def detach(self) -> Call[None]:
        """Takes the triggers off the table, which is then unguarded until it is defined again.

        Records, schedules and history stay. For the installing role only.
        """
        return repeatable("detach_lifecycle", nothing, self.name)

    @operation
    def drop(self) -> Call[None]:
        """Detaches it, and deletes its records and schedules. For the installing role only.

        Its history stays until it is pruned.
        """
        return call("drop_lifecycle", nothing, self.name)


class LifecycleCalls(CallGroup[E]):
    """The methods of a client that define and find lifecycles."""

    def lifecycle(self, name: str) -> Lifecycle[E]:
        """The lifecycle with this name. It runs no query, so an unknown name fails on first use."""
        return Lifecycle(self._executor, name)

    @operation
    def lifecycles_on(self, table: str) -> Call[list[dict[str, Any]]]:
        """The definitions that are attached to a table, whose name is spelled as in SQL."""
        query = """
            select definition from weir.lifecycles
            where attached and table_name = (
              select pg_catalog.concat(
                cast(relnamespace as regnamespace), '.', pg_catalog.quote_ident(relname))
              from pg_catalog.pg_class where oid = pg_catalog.to_regclass($1))"""
        return select(query, lambda rows: [row["definition"] for row in scalars(rows)], table)

    @operation
    def define_lifecycle(self, definition: Definition | Mapping[str, Any]) -> Call[Defined]:
        """Attaches or replaces a lifecycle, or raises InvalidDefinition with every problem."""
        return repeatable("define_lifecycle", one(Defined), as_document(definition))

    @operation
    def validate_lifecycle(self, definition: Definition | Mapping[str, Any]) -> Call[list[Finding]]:
        """Lists a definition's errors and warnings, and changes nothing."""
        return repeatable("validate_lifecycle", many(Finding), as_document(definition))

    @operation
    def prune_history(self, older_than: Duration, batch_size: int = 10_000) -> Call[int]:
        """Deletes one batch of old lifecycle history, and returns how many rows went.

        A transition whose history is gone cannot be rolled back. For the installing role only.
        """
        return call("prune_history", scalar, older_than, batch_size)
