"""Finds pgweir's names in SQL and PL/pgSQL with PostgreSQL's own lexer, so never in a comment."""

from bisect import bisect
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from pglast.parser import ParseError, scan

_SCHEMAS = {"weir", "weir_caller", "weir_private", "weir_node"}
_BEFORE_A_TABLE = {"from", "join", "into", "update", "using", "table", ","}


@dataclass(frozen=True)
class Token:
    text: str
    kind: str
    start: int
    end: int


_EDGE = Token("", "", 0, 0)


@dataclass(frozen=True)
class Name:
    """A qualified name, where it stands, and the tokens on either side."""

    text: str
    start: int
    end: int
    before: Token
    after: Token

    @property
    def is_called(self) -> bool:
        return self.after.text == "(" and self.before.text != "into"

    @property
    def is_queried(self) -> bool:
        """Whether it stands where a table would, and not where a type or a function would."""
        return self.before.text in _BEFORE_A_TABLE and not self.is_called

    @property
    def has_alias(self) -> bool:
        return self.after.kind in ("AS", "IDENT")


@cache
def tokens(source: str) -> list[Token]:
    """In lower case, without the comments."""
    return [
        Token(source[token.start : token.end + 1].lower(), token.name, token.start, token.end + 1)
        for token in scan(source)
        if not token.name.endswith("COMMENT")
    ]


@cache
def names(source: str) -> list[Name]:
    found = [_EDGE, *tokens(source), _EDGE]
    return [
        Name(f"{schema.text}.{name.text.strip(chr(34))}", schema.start, name.end, before, after)
        for before, schema, dot, name, after in zip(*(found[n:] for n in range(5)), strict=False)
        if schema.text in _SCHEMAS and dot.text == "."
    ]


def names_in_strings(source: str) -> Iterator[str]:
    """Such as that in 'weir_private.level_use()'::regprocedure."""
    for token in tokens(source):
        if token.kind == "SCONST" and token.text.startswith("'weir"):
            try:
                yield from (name.text for name in names(token.text[1:-1]))
            except ParseError:  # a sentence
                continue


def constraints(source: str) -> Iterator[Token]:
    """The name after each ON CONSTRAINT."""
    found = tokens(source)
    for first, second, name in zip(found, found[1:], found[2:], strict=False):
        if (first.text, second.text) == ("on", "constraint"):
            yield name


def split_directive(body: str) -> tuple[str, str]:
    """A PL/pgSQL body's #variable_conflict, which must stay first, and its block."""
    first, _, choice, *_ = *tokens(body), _EDGE
    end = choice.end if first.text == "#" else 0
    return body[:end].strip(), body[end:].strip()


def replaced(source: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """The source with each span, a start and an end, replaced by its text."""
    for start, end, text in sorted(set(edits), reverse=True):
        source = source[:start] + text + source[end:]
    return source


def follows_delete(source: str, name: Name) -> bool:
    """Whether it is the table of a DELETE."""
    earlier = [token.text for token in tokens(source) if token.end <= name.start]
    return earlier[-2:] == ["delete", "from"]


def whole_rows(source: str, tables: Container[str]) -> Iterator[tuple[int, int, str]]:
    """Edits that give a table's type to each alias of it that is used as a value. Without them
    the value would have the type of a shard's rows, which no function takes.
    """
    found = tokens(source)
    ends = [0, *(token.start for token in found if token.text == ";"), len(source)]
    for name in (name for name in names(source) if name.is_queried and name.text in tables):
        if not name.has_alias:
            continue
        alias = found[found.index(name.after) + (name.after.kind == "AS")]
        place = bisect(ends, name.start)
        for before, token, after in zip(found, found[1:], [*found[2:], _EDGE], strict=False):
            is_value = before.text in ("(", ",", "select") and after.text not in (".", "(", "=>")
            if (
                token.text == alias.text
                and is_value
                and ends[place - 1] < token.start < ends[place]
            ):
                yield token.start, token.end, f"row({token.text}.*)::{name.text}"
