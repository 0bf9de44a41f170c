"""What stored JSON drops from a value that still compares equal, and putting it back.

That is a dict's order, a datetime's zone, that 1e22 is a float, and which fields of a pydantic
model were set. The notes on a value are a JSON object, with those on its `parts` inside it.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

Notes = dict[str, Any]


def notes_on(sent: Any, arrived: Any) -> Notes:
    """What `restored` needs. Raises ValueError for a zone that cannot be put back."""
    if isinstance(sent, datetime):
        return _zone_of(sent)
    if isinstance(sent, time) and sent.tzinfo and sent.utcoffset() is None:
        raise ValueError(f"{sent!r} would lose its zone; send the zone's name beside it")
    if type(sent) is float and type(arrived) is int:
        return {"float": True}
    if isinstance(sent, set | frozenset | dict):
        for member in sent:
            if isinstance(member, datetime) and _zone_of(member):
                raise ValueError(f"as a key or in a set, {member!r} would lose its zone")
    notes: Notes = {}
    before, after = _parts(sent), _parts(arrived)
    if isinstance(sent, dict) and list(before) != list(after):
        notes["order"] = list(before)
    if _is_model(sent) and _is_model(arrived) and sent.model_fields_set != arrived.model_fields_set:
        notes["set"] = sorted(sent.model_fields_set)
    inner = {name: notes_on(part, after[name]) for name, part in before.items() if name in after}
    if parts := {name: found for name, found in inner.items() if found}:
        notes["parts"] = parts
    return notes


def restored(value: Any, notes: Notes | None) -> Any:
    """A freshly decoded value as it was sent. Notes that no longer fit it are passed over."""
    if not notes:
        return value
    if isinstance(value, datetime) and value.tzinfo and "zone" in notes:
        return value.astimezone(ZoneInfo(notes["zone"]))
    if type(value) is int and "float" in notes:
        return float(value)
    inner = notes.get("parts", {})
    parts = {name: restored(part, inner.get(name)) for name, part in _parts(value).items()}
    if isinstance(value, dict):
        keys = {_name_of(key): key for key in value}
        for name in dict.fromkeys([*notes.get("order", ()), *keys]):
            if name in keys:
                del value[keys[name]]
                value[keys[name]] = parts[name]
    elif isinstance(value, tuple):
        return getattr(value, "_make", tuple)(parts.values())
    elif isinstance(value, list | deque):
        for place, part in enumerate(parts.values()):
            value[place] = part
    else:
        _restore_fields(value, {name: parts[name] for name in inner.keys() & parts}, notes)
    return value


def _restore_fields(value: Any, changed: Mapping[str, Any], notes: Notes) -> None:
    extra = getattr(value, "model_extra", None) or {}
    for name, part in changed.items():
        if name in extra:
            extra[name] = part
        else:
            object.__setattr__(value, name, part)  # also if it is frozen
    if "set" in notes and _is_model(value):
        value.model_fields_set.intersection_update(notes["set"])


def _zone_of(moment: datetime) -> Notes:
    zone = moment.tzinfo
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo's, or pytz's
        return {"zone": name}
    if zone and zone.utcoffset(None) is None:
        raise ValueError(f"{moment!r} would lose its zone; give it a ZoneInfo or a fixed offset")
    return {}


def _is_model(value: Any) -> bool:
    return hasattr(type(value), "model_fields_set")


def _name_of(key: object) -> str:
    return str.__str__(key) if isinstance(key, str) else str(key)


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {_name_of(key): part for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return {str(place): part for place, part in enumerate(value)}
    if _is_model(value):
        return {**vars(value), **(value.model_extra or {})}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}
