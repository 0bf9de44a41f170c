"""The functions, views and types of a database, as the generator needs them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psycopg
from psycopg.rows import class_row

from scripts.citus import lexer

Connection = psycopg.Connection[Any]
_OURS = "::regnamespace::text ~ '^weir(_caller|_private|_node)?$'"
_FUNCTIONS = f"""
    select p.oid::regproc::text as name, pg_get_functiondef(p.oid) as definition,
      coalesce(pg_get_function_sqlbody(p.oid), prosrc) as body, prosqlbody is not null as is_bound,
      lanname as language, provolatile::text as volatility, prosecdef as is_definer,
      proretset as returns_set, prorettype::regtype::text as result,
      pg_get_function_arguments(p.oid) as signature, pg_get_function_result(p.oid) as returns,
      coalesce(proconfig, '{{}}') as settings,
      (select coalesce(jsonb_agg(jsonb_build_object(
         'name', proargnames[place], 'type', type::regtype, 'is_text', typcollation <> 0,
         'fields', array(select attname from pg_attribute where attrelid = typrelid and attnum > 0)
       ) order by place), '[]')
       from unnest(proargtypes::oid[]) with ordinality a (type, place)
       join pg_type t on t.oid = type) as parameters,
      exists (select from pg_depend where (classid, objid) = (p.tableoid, p.oid) and refobjsubid > 0
      ) as reads_a_field
    from pg_proc p join pg_language l on l.oid = prolang
    where pronamespace{_OURS} and proname <> 'originals'"""
_RELATIONS = f"""
    select oid::regclass::text as name, relkind::text as kind,
           coalesce(pg_get_viewdef(oid), '') as body,
           array(select conname::text from pg_constraint where conrelid = c.oid) as constraints
    from pg_class c where relkind in ('r', 'v', 'c') and relnamespace{_OURS}"""


@dataclass(frozen=True)
class Function:
    name: str
    definition: str
    body: str
    is_bound: bool
    """It has a RETURN body, whose names were bound when it was made."""
    language: str
    volatility: str
    is_definer: bool
    returns_set: bool
    result: str
    signature: str
    returns: str
    settings: list[str]
    parameters: list[dict[str, Any]]
    reads_a_field: bool

    @property
    def head(self) -> str:
        """Its CREATE OR REPLACE statement, up to the body."""
        start = self.definition.rindex(self.body)
        return self.definition[
            : start if self.is_bound else self.definition.rindex("AS $", 0, start)
        ]

    def with_body(self, body: str) -> "Function":
        return replace(self, body=body, definition=self.definition.replace(self.body, body))

    @property
    def quoted_body(self) -> str:
        """The body in the form that binds its names when it runs."""
        return "select" + self.body.removeprefix("RETURN") if self.is_bound else self.body

    @property
    def arguments(self) -> str:
        """Its own parameters, to pass on."""
        return ", ".join(f"${place}" for place in range(1, len(self.parameters) + 1))

    @property
    def writes(self) -> bool:
        return self.volatility == "v" and self.name != "weir_private.now_for"

    @cached_property
    def queries(self) -> set[str]:
        """The tables and views that its own statements read or write."""
        return {name.text for name in lexer.names(self.body) if name.is_queried}

    @cached_property
    def mentions(self) -> set[str]:
        found = lexer.names(f"{self.body}\n{self.signature} {self.returns}")
        return {name.text for name in found} | set(lexer.names_in_strings(self.body))


@dataclass(frozen=True)
class Relation:
    name: str
    kind: str
    """r for a table, v for a view and c for a composite type."""
    body: str
    constraints: list[str]

    @cached_property
    def mentions(self) -> set[str]:
        return {name.text for name in lexer.names(self.body)}


def read_functions(db: Connection) -> dict[str, Function]:
    found = db.cursor(row_factory=class_row(Function)).execute(_FUNCTIONS).fetchall()
    return {function.name: function for function in sorted(found, key=lambda f: f.name)}


def read_relations(db: Connection) -> dict[str, Relation]:
    found = db.cursor(row_factory=class_row(Relation)).execute(_RELATIONS).fetchall()
    return {relation.name: relation for relation in found}
