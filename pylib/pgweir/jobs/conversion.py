"""Turns a job's arguments and result into JSON and back, as its annotations describe them."""

import dataclasses
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, get_type_hints

from pgweir.calls.values import document
from pgweir.jobs.notes import Notes, notes_on, restored
from pgweir.middleware.pipeline import InvalidJob

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# These come back from jsonb as they went in. A float may not: 1e23 comes back as an int.
_SCALARS = (int, str, bool, type(None))


class Codec:
    """Converts the values of one annotation. Its errors are ValueErrors that say what is wrong."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any] | None":
        """None if the annotation says nothing that can be used, so that only plain JSON passes."""
        if self._annotation is Any:
            return None
        import pydantic  # here, since it is slow to import and most jobs never need it

        try:
            adapter: TypeAdapter[Any] = pydantic.TypeAdapter(self._annotation)
            adapter.rebuild(raise_errors=True)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
            return None
        return adapter

    def _is_plain(self, value: object) -> bool:
        return type(value) in _SCALARS and self._annotation in (type(value), Any)

    @cached_property
    def reads_decimals(self) -> bool:
        """Whether the annotation has a Decimal in it, at any depth."""
        if self._annotation in _SCALARS or not self._adapter:
            return False
        return "'type': 'decimal'" in repr(self._adapter.core_schema)

    def encode(self, value: Any) -> tuple[Any, Notes]:
        """The value as plain JSON, and the notes on it, if decoding gives an equal value."""
        if self._is_plain(value) and type(value) is not float:
            return value, {}
        stored = json.loads(
            document(self._dumped(value), "it", exact=True) or "null",
            parse_float=_float_from_jsonb,
            object_pairs_hook=_object_from_jsonb,
        )
        arrives = self.decode(stored)
        notes = notes_on(value, arrives)
        if not _same(value, arrives := restored(arrives, notes)):
            if repr(value) == repr(arrives):
                raise ValueError(
                    f"{value!r:.200} would not arrive equal, though it prints alike: "
                    "JSON drops what is hidden, such as the text of a SecretStr"
                )
            raise ValueError(f"{value!r:.200} would arrive as {arrives!r:.200}")
        return stored, (notes | {"whole": True} if self._has_fields else notes)

    @cached_property
    def _has_fields(self) -> bool:
        return bool(self._adapter and "'fields': " in repr(self._adapter.core_schema))

    def _dumped(self, value: Any) -> Any:
        if not self._adapter:
            return value
        return self._adapter.dump_python(
            value, mode="json", by_alias=True, round_trip=True, warnings=False
        )

    def dropped(self, plain: Any, value: Any) -> str | None:
        """The name of a field of the JSON that decoding it as this value has passed over."""
        return next(_missing_keys(plain, self._dumped(value)), None)

    def decode(self, plain: Any) -> Any:
        """The value that this plain JSON stands for."""
        if self._is_plain(plain) or not self._adapter:
            return plain
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(json.dumps(plain))
        except ValidationError as error:
            problems = (
                ": ".join([*map(str, problem["loc"]), problem["msg"]])
                for problem in error.errors()[:3]
            )
            raise ValueError("; ".join(problems)) from None


class Conversion:
    """The codecs of one function. Annotations are read at first use, when their names exist."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        self._signature = inspect.signature(function)

    def _resolved(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        module = sys.modules.get(inspect.unwrap(self._function).__module__)
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            return get_type_hints(holder, vars(module) if module else {}, include_extras=True)["it"]
        except (NameError, TypeError, SyntaxError):  # such as a name imported only for type checks
            return Any

    @cached_property
    def _codecs(self) -> dict[str | None, Codec]:
        """By parameter name. The one under None serves `**kwargs`."""
        codecs: dict[str | None, Codec] = {None: Codec(Any)}
        for name, parameter in self._signature.parameters.items():
            annotation = self._resolved(parameter.annotation)
            codecs[None if parameter.kind is parameter.VAR_KEYWORD else name] = Codec(annotation)
        return codecs

    @cached_property
    def result(self) -> Codec:
        """The codec of the return annotation."""
        return Codec(self._resolved(self._signature.return_annotation))

    def encode(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Notes]:
        """Arguments as plain JSON, and the notes on them.

        Raises InvalidJob for one that would not arrive as it is.
        """
        problem = "cannot be sent as JSON under its annotation"
        encoded = self._each(arguments, Codec.encode, problem)
        pairs: dict[str, Any] = {name: pair or (None, {}) for name, pair in encoded.items()}
        notes: Notes = {"parts": {name: pair[1] for name, pair in pairs.items() if pair[1]}}
        if len(extras := [name for name in arguments if name not in self._codecs]) > 1:
            notes["order"] = extras
        plain = {name: pair[0] for name, pair in pairs.items()}
        return plain, {key: value for key, value in notes.items() if value}

    def decode(self, text: str, notes: str | None = None) -> dict[str, Any]:
        """Arguments from the queue's JSON texts. Raises InvalidJob for one that does not fit."""
        arguments = json.loads(text)
        if exact := [name for name in arguments if self._codec(name).reads_decimals]:
            with_all_digits = json.loads(text, parse_float=_float_or_digits)
            arguments |= {name: with_all_digits[name] for name in exact}
        decoded = self._each(arguments, Codec.decode, "does not fit its annotation")
        if not notes:
            return decoded
        for name, noted in (all_notes := json.loads(notes)).get("parts", {}).items():
            if "whole" in noted and name in decoded:
                self._require_whole(name, arguments[name], decoded[name])
        return dict(restored(decoded, all_notes))

    def _require_whole(self, name: str, plain: Any, value: Any) -> None:
        """A model would ignore a field that newer code has sent, such as `dry_run`."""
        if field := self._codec(name).dropped(plain, value):
            message = f"job {self._name}: argument {name} has the unknown field {field}"
            raise InvalidJob(message, {"argument": name, "field": field})

    def has_only_extras(self, text: str) -> bool:
        """Whether these arguments are all that the function needs, and some that it lacks."""
        given, parameters = json.loads(text).keys(), self._signature.parameters
        needed = {name for name, p in parameters.items() if p.default is p.empty}
        return needed <= given and not given <= parameters.keys()

    def _codec(self, name: str) -> Codec:
        return self._codecs.get(name) or self._codecs[None]

    def _each(
        self, arguments: Mapping[str, Any], convert: Callable[[Codec, Any], Any], problem: str
    ) -> dict[str, Any]:
        converted = {}
        for name, value in arguments.items():
            try:
                is_default = value is None and self._defaults_to_none(name)
                converted[name] = None if is_default else convert(self._codec(name), value)
            except (ValueError, TypeError, RecursionError) as error:
                message = f"job {self._name}: argument {name} {problem}: {error}"
                raise InvalidJob(message, {"argument": name}) from None
        return converted

    def _defaults_to_none(self, name: str) -> bool:
        parameter = self._signature.parameters.get(name)
        return parameter is not None and parameter.default is None


def _missing_keys(sent: Any, kept: Any) -> Iterator[str]:
    if isinstance(sent, dict) and isinstance(kept, dict):
        for key, part in sent.items():
            yield from _missing_keys(part, kept[key]) if key in kept else [key]
    elif isinstance(sent, list) and isinstance(kept, list):
        for part, kept_part in zip(sent, kept, strict=False):
            yield from _missing_keys(part, kept_part)


def _float_from_jsonb(text: str) -> float:
    return int(Decimal(text)) if "e+" in text else float(text)


def _object_from_jsonb(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(sorted(pairs, key=lambda pair: (len(pair[0].encode()), pair[0].encode())))


def _float_or_digits(text: str) -> float | str:
    """A number from SQL may have more digits than a float keeps. As text, a Decimal gets all."""
    return float(text) if repr(float(text)) == text else text


def _same(sent: Any, arrived: Any) -> bool:
    """Equality, except that times are compared as instants.

    To Python, a time in the hour that daylight time repeats equals no time in another zone.
    """
    if sent == arrived:
        return True
    if isinstance(sent, datetime) and isinstance(arrived, datetime):
        return bool(sent.tzinfo and arrived.tzinfo) and not sent - arrived
    if type(sent) is not type(arrived):
        return False
    if isinstance(sent, list | tuple):
        return len(sent) == len(arrived) and all(map(_same, sent, arrived))
    if type(sent) is dict:
        return sent.keys() == arrived.keys() and all(_same(sent[k], arrived[k]) for k in sent)
    if dataclasses.is_dataclass(sent):
        names = [field.name for field in dataclasses.fields(sent)]
        return all(_same(getattr(sent, name), getattr(arrived, name)) for name in names)
    return hasattr(sent, "model_dump") and _same(sent.__getstate__(), arrived.__getstate__())
