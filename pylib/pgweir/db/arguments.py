"""Checks and converts each argument by its name, which means one thing in all of `weir`.

Left to the server, a value of the wrong type would abort the caller's transaction, with an error
that names no argument or claims that the function does not exist.
"""

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from pgweir.db.keys import key_text, subject_text, subject_texts
from pgweir.db.values import (
    Literal,
    document,
    duration,
    flag,
    moment,
    text,
    texts,
    whole,
    wrong_type,
)

Converter = Callable[[str, Any], object]


def _amount(name: str, value: Any) -> object:
    return value if isinstance(value, Decimal) else whole(name, value)


def _share(name: str, value: Any) -> object:
    return Decimal(str(value)) if isinstance(value, float) else _amount(name, value)


_KEYS = "actor dedupe_key from_owner holder idempotency_key key limit_key owner to_owner"
_KINDS: dict[Converter, str] = {
    key_text: _KEYS,
    subject_text: "after_subject subject",
    subject_texts: "subjects",
    text: "bucket currency description job level lifecycle queue rate_key_prefix reason "
    "cron name on_change on_duplicate receipt role state status ticket time_zone transition worker",
    texts: "buckets jobs queues spender unset",
    whole: "after_entry_id before before_history_id cost entry_id expected_version hold_id job_id "
    "limit max max_failures max_hits minimum_balance rollover_max schedule_id to_history_id token "
    "below used version",
    partial(whole, bits=32): "batch_size max_attempts max_entries max_jobs max_reason_length "
    "claim max_rows priority scale slots",
    _share: "share",
    _amount: "amount balance credits",
    flag: "allow_overdraft atomic newest_first require_receipt skip_locked starting system",
    moment: "anchor as_of expires_at next_tick_at run_at since until",
    lambda name, value: duration(value, name): "backoff by decay keep_finished_jobs older_than "
    "every patience per ttl",
    lambda name, value: document(value, name): "changes claims defaults definition labels limits "
    "calls costs hits metadata outcomes payload progress request schedules",
    lambda name, value: document(value, name, exact=True): "args",
}
CONVERTERS = {name: convert for convert, names in _KINDS.items() for name in names.split()}


def converted(name: str, value: object) -> object:
    """The value as it is sent for the parameter of this name. Raises InvalidArgument if unfit."""
    if value is None or isinstance(value, Literal):
        return value
    convert = CONVERTERS.get(name)
    return convert(name, value) if convert else value


def batch(name: str, items: Iterable[Mapping[str, Any]]) -> Literal | None:
    """A JSON array of objects, in which a key may be whatever it may be as an argument."""
    keys = _KEYS.split()

    def with_keys(item: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(item, Mapping):
            raise wrong_type(f"each of {name}", "a mapping", item)
        return {**item, **{key: converted(key, item[key]) for key in keys if key in item}}

    if not isinstance(items, Iterable):
        raise wrong_type(name, "an iterable", items)
    return document([with_keys(item) for item in items], name)
