"""Facts about the SQL functions. `make generated` writes them to catalog.json, from the schema."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

CATALOG = Path(__file__).with_name("catalog.json")


@dataclass(frozen=True, slots=True)
class Function:
    """A public function. Its try_ form has the same facts."""

    parameters: dict[str, str] = field(default_factory=dict)
    """The type of each, in order."""
    locks: list[str] = field(default_factory=list)
    """The kind of key, such as "owner", that each of its first arguments is, if it locks them."""
    batch: str = ""
    """The function that makes many such calls in one statement, if there is one."""
    is_slow: bool = False
    """Whether its work grows with the data, so that the usual timeout does not fit it."""


FUNCTIONS = {name: Function(**facts) for name, facts in json.loads(CATALOG.read_bytes()).items()}
_UNKNOWN = Function()


@cache
def facts_of(function: str) -> Function:
    """What is known of `weir.<function>`."""
    return FUNCTIONS.get(function.removeprefix("try_"), _UNKNOWN)
