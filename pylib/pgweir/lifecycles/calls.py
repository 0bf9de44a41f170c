"""The lifecycle methods of a client."""

from collections.abc import Mapping
from typing import Any

from pgweir.db.call import Call, Rows, call, many, nothing, one, repeatable, scalar, scalars, select
from pgweir.db.group import CallGroup, E, operation
from pgweir.db.keys import Key, subject_text
from pgweir.db.values import Duration, document, duration
from pgweir.errors import InvalidArgument
from pgweir.lifecycles.definition import Definition, as_document
from pgweir.lifecycles.results import Adoption, Defined, Edge, Finding
from pgweir.lifecycles.subject import Subject


class Lifecycle(CallGroup[E]):
    def __init__(self, executor: E, name: str) -> None:
        self._executor = executor
        self.name = name

    def subject(self, key: Key) -> Subject[E]:
        return Subject(self._executor, self.name, subject_text("subject", key))

    @operation
    def definition(self) -> Call[dict[str, Any]]:
        """The document that defined it."""

        def decode(rows: Rows) -> dict[str, Any]:
            if not rows:
                message = f"there is no lifecycle {self.name!r}"
                raise InvalidArgument(message, {"code": "unknown_lifecycle"})
            return dict(scalar(rows)["definition"])

        return select(
            "select definition from weir.lifecycles where lifecycle = $1", decode, self.name
        )

    @operation
    def edges(self) -> Call[list[Edge]]:
        query = "select * from weir.lifecycle_edges where lifecycle = $1 order by 2, 3"
        return select(query, many(Edge), self.name)

    @operation
    def estimated_rows(self) -> Call[int | None]:
        """The planner's figure for its table; None if the table has not been analyzed."""
        query = """
            select cast(reltuples as bigint) as estimate from pg_catalog.pg_class, weir.lifecycles
            where lifecycle = $1 and oid = pg_catalog.to_regclass(table_name) and reltuples > 0"""
        return select(query, lambda rows: scalar(rows)["estimate"] if rows else None, self.name)

    @operation
    def adopt(self, after: str | None = None, batch_size: int = 1000) -> Call[Adoption]:
        """One batch. Pass the result's `last_subject` back until it is None."""
        return repeatable("adopt_subjects", one(Adoption), self.name, after, batch_size)

    @operation
    def detach(self) -> Call[None]:
        return repeatable("detach_lifecycle", nothing, self.name)

    @operation
    def drop(self) -> Call[None]:
        return call("drop_lifecycle", nothing, self.name)


class LifecycleCalls(CallGroup[E]):
    def lifecycle(self, name: str) -> Lifecycle[E]:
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
        return repeatable("define_lifecycle", one(Defined), document(as_document(definition)))

    @operation
    def validate_lifecycle(self, definition: Definition | Mapping[str, Any]) -> Call[list[Finding]]:
        return repeatable("validate_lifecycle", many(Finding), document(as_document(definition)))

    @operation
    def prune_history(self, older_than: Duration, batch_size: int = 10_000) -> Call[int]:
        """Deletes one batch, and returns how many rows went."""
        return call("prune_history", scalar, duration(older_than), batch_size)
