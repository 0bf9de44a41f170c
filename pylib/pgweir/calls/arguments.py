"""Checks and converts each argument for the type of its parameter.

Left to the server, a value of the wrong type would abort the caller's transaction, with an error
that names no argument or claims that the function does not exist.
"""

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import cache, partial
from typing import Any

from pgweir.calls.catalog import FUNCTIONS, facts_of
from pgweir.calls.keys import key_text, subject_text, subject_texts
from pgweir.calls.values import (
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


def _numeric(name: str, value: Any) -> object:
    return value if isinstance(value, Decimal) else whole(name, value)


def _share(name: str, value: Any) -> object:
    return Decimal(str(value)) if isinstance(value, float) else _numeric(name, value)


_KEYS = [
    "actor",
    "dedupe_key",
    "from_owner",
    "holder",
    "idempotency_key",
    "key",
    "limit_key",
    "owner",
    "to_owner",
]
_BY_NAME: dict[str, Converter] = {
    **dict.fromkeys(_KEYS, key_text),
    **dict.fromkeys(["after_subject", "subject"], subject_text),
    "subjects": subject_texts,
    "share": _share,
    "args": lambda name, value: document(value, name, exact=True),
}
_BY_TYPE: dict[str, Converter] = {
    "text": text,
    "_text": texts,
    "regclass": text,
    "int8": whole,
    "int4": partial(whole, bits=32),
    "numeric": _numeric,
    "bool": flag,
    "timestamptz": moment,
    "interval": lambda name, value: duration(value, name),
    "jsonb": lambda name, value: document(value, name),
}


@cache
def converters_of(function: str) -> dict[str, Converter]:
    """The converter for each parameter of `weir.<function>`, in order."""
    parameters = facts_of(function).parameters
    return {name: _BY_NAME.get(name, _BY_TYPE[kind]) for name, kind in parameters.items()}


# Outside a call, a name means what it does in the functions, or else in the queries on views.
_ANYWHERE: dict[str, Converter] = {
    **{name: each for function in FUNCTIONS for name, each in converters_of(function).items()},
    "amount": _numeric,
    "status": text,
    "before": whole,
    "limit": whole,
}


def converted(name: str, value: object, convert: Converter | None = None) -> object:
    """The value as it is sent for the parameter of this name. Raises InvalidArgument if unfit."""
    if value is None or isinstance(value, Literal):
        return value
    return (convert or _ANYWHERE[name])(name, value)


def batch_item(item: Mapping[str, Any], name: str = "a job") -> dict[str, Any]:
    """An object in which a key may be whatever it may be as an argument."""
    if not isinstance(item, Mapping):
        raise wrong_type(name, "a mapping", item)
    return {**item, **{key: converted(key, item[key]) for key in _KEYS if key in item}}


def batch(name: str, items: Iterable[Mapping[str, Any]]) -> Literal | None:
    """A JSON array of such objects."""
    if not isinstance(items, Iterable):
        raise wrong_type(name, "an iterable", items)
    return document([batch_item(item, f"each of {name}") for item in items], name)
