"""How several calls become one statement, and how its rows become their answers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from json.encoder import encode_basestring
from typing import Any

from pgweir.calls.call import Call, LockKey, Rows, call
from pgweir.calls.catalog import facts_of
from pgweir.calls.values import Jsonb, Literal, document

OF_ANY_CALLS = "run_calls"


@dataclass(frozen=True, slots=True)
class Skipped:
    """The answer to a call that was not made, since another transaction has this key locked."""

    key: LockKey


def as_batch(calls: Sequence[Call[Any]], wait_for: LockKey | None) -> Call[Rows]:
    """One call for these, which have the same `batch`. It waits for no key but `wait_for`."""
    items = Jsonb(f"[{','.join(map(_as_item, calls))}]")
    batch: Call[Rows]
    if calls[0].batch == OF_ANY_CALLS:
        batch = call(OF_ANY_CALLS, list, items, True, wait_for=document(wait_for))
    else:
        batch = call(calls[0].batch, list, items, wait_for is None)
    batch.batch = calls[0].batch
    batch.repeatable = all(made.repeatable for made in calls)
    batch.durable = any(made.durable for made in calls)
    return batch


def answer_to(made: Call[Any], row: str | None) -> Rows | Skipped:
    """What the call would have got alone, given its row of a batch."""
    if row is None:
        return [] if made.batch == OF_ANY_CALLS else Skipped(made.keys[0])
    if row.startswith('{"locked"'):
        kind, key = json.loads(row)["locked"]
        return Skipped((kind, key))
    return [row]


def _as_item(made: Call[Any]) -> str:
    template = _template(made.function, len(made.arguments), made.keywords)
    return template % tuple(map(_as_json, made.arguments))


@cache
def _template(function: str, count: int, keywords: tuple[str, ...]) -> str:
    facts = facts_of(function)
    names = *[*facts.parameters][: count - len(keywords)], *keywords
    members = [f'"call":"{function}"'] if facts.batch == OF_ANY_CALLS else []
    return "{" + ",".join(members + [f'"{name}":%s' for name in names]) + "}"


def _as_json(value: object) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, str):
        return value.as_json() if isinstance(value, Literal) else encode_basestring(value)
    if isinstance(value, datetime):
        return f'"{value.isoformat()}"'
    if value is None or isinstance(value, bool | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value)  # A Decimal keeps all its digits this way.
