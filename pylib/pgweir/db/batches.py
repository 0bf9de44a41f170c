"""How several calls become one statement."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from json.encoder import encode_basestring
from typing import Any

from pgweir.db.call import RATE_HIT, Call, Rows, call
from pgweir.db.parameters import parameters_of
from pgweir.db.values import Jsonb

_BATCHED = frozenset(
    {
        "add_credits",
        "claim_hold",
        "finish_hold",
        "release_hold",
        "settle_admission",
        "try_admit",
        "try_capture_hold",
        "try_deduct_credits",
        "try_hold_credits",
        "try_modify_credits",
        "try_set_credits",
        RATE_HIT,
    }
)


def can_batch(made: Call[Any]) -> bool:
    """Whether a batch function can stand in for this call."""
    return made.function in _BATCHED


def as_batch(calls: Sequence[Call[Any]], skip_locked: bool) -> Call[Rows]:
    """One call with a row for each of these, which are either all rate hits or all not."""
    items = Jsonb(f"[{','.join(map(_as_item, calls))}]")
    if calls[0].function == RATE_HIT:
        batch: Call[Rows] = call("spend_rate_limit_batch", list, items, skip_locked)
    else:
        batch = call("run_calls", list, items)
    batch.repeatable = all(made.repeatable for made in calls)
    batch.durable = any(made.durable for made in calls)
    return batch


def _as_item(made: Call[Any]) -> str:
    template = _template(made.function, len(made.arguments), made.keywords)
    return template % tuple(map(_as_json, made.arguments))


@cache
def _template(function: str, count: int, keywords: tuple[str, ...]) -> str:
    names = parameters_of(function)[: count - len(keywords)] + keywords
    members = [] if function == RATE_HIT else [f'"call":"{function}"']
    return "{" + ",".join(members + [f'"{name}":%s' for name in names]) + "}"


def _as_json(value: object) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, str):
        return value if isinstance(value, Jsonb) else encode_basestring(value)
    if isinstance(value, datetime):
        return f'"{value.isoformat()}"'
    if value is None or isinstance(value, bool | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value)  # A Decimal keeps all its digits this way.
