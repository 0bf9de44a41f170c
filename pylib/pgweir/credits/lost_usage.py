"""Booking the usage that a block logged because it could not reach the server."""

import json
from collections.abc import Generator, Mapping
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from pgweir.calls.call import Call, scalars, select
from pgweir.calls.executor import AsyncExecutor, Executor
from pgweir.calls.keys import key_text
from pgweir.calls.values import known_keywords, text, unfit, wrong_type
from pgweir.credits.bucket import Credits
from pgweir.credits.money import Money
from pgweir.credits.units import Currency
from pgweir.errors import InvalidArgument

_REQUIRED = "owner", "amount", "idempotency_key"
_OPTIONAL = "bucket", "occurred_at", "description", "metadata", "spender"
_CURRENCY = "select currency, scale from weir.money_buckets where bucket = $1"


def read_usage(logged: str | Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of record_usage. Money, which the log has as text, becomes a Decimal."""
    try:
        given = json.loads(logged) if isinstance(logged, str) else logged
    except (ValueError, RecursionError) as error:
        raise unfit("usage", f"is not JSON: {error}") from None
    if not isinstance(given, Mapping):
        raise wrong_type("usage", "a JSON object", given)
    known_keywords(given, _REQUIRED + _OPTIONAL)
    usage = {"bucket": "default"} | {name: v for name, v in given.items() if v is not None}
    if missing := [name for name in _REQUIRED if name not in usage]:
        raise unfit("usage", f"has no {', '.join(missing)}")
    parsed: dict[str, Any] = {}
    for name, parse in ("amount", Decimal), ("occurred_at", datetime.fromisoformat):
        if isinstance(written := usage.get(name), str):
            try:
                parsed[name] = parse(written)
            except (InvalidOperation, ValueError):
                raise unfit(name, f"cannot be read from {written!r}") from None
    return usage | parsed


def booking(
    executor: Executor | AsyncExecutor, usage: dict[str, Any]
) -> Generator[Call[Any], Any, Any]:
    """The calls that record it. The log names no currency, so the bucket's is looked up."""
    notes = dict(usage)
    owner, bucket = key_text("owner", notes.pop("owner")), text("bucket", notes.pop("bucket"))
    amount = notes.pop("amount")
    if not isinstance(amount, Decimal):
        return (yield Credits(executor, owner, bucket)._recording(amount, **notes))

    found = yield select(_CURRENCY, scalars, bucket=bucket)
    if not found:
        raise InvalidArgument(
            f"the amount is one of money, but bucket {bucket!r} has no currency",
            {"code": "not_a_money_bucket"},
        )
    currency, unit = found[0]["currency"], Decimal(f"1e-{found[0]['scale']}")
    # This stands in for a settlement, which would have rounded up too.
    amount = Currency(owner, bucket, currency).rounded_up("amount", amount, like=unit)
    return (yield Money(executor, owner, bucket, currency)._recording(amount, **notes))
