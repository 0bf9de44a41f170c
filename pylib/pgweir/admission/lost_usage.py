"""Reading the usage that a block logged because it could not reach the server."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from pgweir.calls.values import known_keywords, unfit, wrong_type

_REQUIRED = "owner", "used", "idempotency_key"
_OPTIONAL = "hold_id", "bucket", "currency", "spender", "occurred_at", "description", "metadata"
_MESSAGE = re.compile(r'\A.*record_lost_usage: (?=\{")', re.DOTALL)


def read_usage(logged: str | Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of weir.record_lost_usage. The log has money as text."""
    try:
        given = json.loads(_MESSAGE.sub("", logged)) if isinstance(logged, str) else logged
    except (ValueError, RecursionError) as error:
        raise unfit("usage", f"is not JSON: {error}") from None
    if not isinstance(given, Mapping):
        raise wrong_type("usage", "a JSON object", given)
    known_keywords(given, _REQUIRED + _OPTIONAL)
    usage = {"bucket": "default"} | {name: v for name, v in given.items() if v is not None}
    if missing := [name for name in _REQUIRED if name not in usage]:
        raise unfit("usage", f"has no {', '.join(missing)}")
    parsed: dict[str, Any] = {}
    for name, parse in ("used", Decimal), ("occurred_at", datetime.fromisoformat):
        if isinstance(written := usage.get(name), str):
            try:
                parsed[name] = parse(written)
            except (InvalidOperation, ValueError):
                raise unfit(name, f"cannot be read from {written!r}") from None
    return usage | parsed
