"""What may stand for a key: an owner, an actor, a subject, an idempotency key, and so on."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol
from uuid import UUID

from pgweir.calls.values import text, wrong_type


class Model(Protocol):
    """A Django model instance. Django itself is not imported."""

    @property
    def pk(self) -> Any:
        """Its primary key, which is None until it is saved."""

    @property
    def _meta(self) -> Any: ...


Key = str | int | UUID | Model
"""Keys are stored as text, so 7 and "7" are the same key."""


def own_prefix(model: Any, alias: str | None = None) -> str:
    """A model's `weir_key`, or else "app_label.model"."""
    return str(getattr(model, "weir_key", None) or model._meta.label_lower)


find_prefix: Callable[[Any, str | None], str] = own_prefix
"""Django's app replaces it with one that asks the instance's database."""


def key_text(name: str, key: Key) -> str:
    """The text of the key given as argument `name`. A model instance is "prefix:pk"."""
    if isinstance(key, str):
        return text(name, key)
    if isinstance(key, int | UUID):
        return subject_text(name, key)
    primary_key = subject_text(name, key)
    alias = getattr(getattr(key, "_state", None), "db", None)
    return f"{find_prefix(key._meta.concrete_model, alias)}:{primary_key}"


def subject_text(name: str, key: Key) -> str:
    """The same for a subject, whose table is known. A model instance is its primary key."""
    if isinstance(key, str):
        return text(name, key)
    if isinstance(key, int | UUID) and not isinstance(key, bool):
        return str(key)
    if (primary_key := getattr(key, "pk", None)) is None or not hasattr(key, "_meta"):
        raise wrong_type(name, "text, an int, a UUID or a saved model instance", key)
    return text(name, str(primary_key))


def subject_texts(name: str, keys: Iterable[Key]) -> list[str]:
    """A list of subjects. One text is refused, since it would pass for a list of its letters."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise wrong_type(name, "a list of keys", keys)
    return [subject_text(f"subject {place}", key) for place, key in enumerate(keys, start=1)]
