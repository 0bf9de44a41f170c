"""Forms that write only what their user changed, so that an old page undoes nobody's work."""

import hashlib
import json
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any

from django import forms
from django.db.models import Model, QuerySet
from django.utils.html import format_html
from django.utils.timezone import is_aware

from pgweir.contrib.django.wording import local_time


class Merging:
    """Comes first among a ModelForm's bases. Each field posts a digest of the value that it showed.

    A field that its user left alone keeps what is stored. One that was changed both by its user and
    by someone else is an error, once.
    """

    kept: list[str]
    """The labels of the fields that keep someone else's newer value."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kept, self._shown = [], {}
        if self.instance._state.adding:
            return
        for name in self.initial.keys() & self.fields.keys():
            if not isinstance(field := self.fields[name], forms.FileField):
                self._shown[name] = self.data.get(self._seen_name(name), digest(self.initial[name]))
                field.widget.render = partial(self._with_digest, name, field.widget.render)

    def _seen_name(self: Any, name: str) -> str:
        return f"pgweir-seen-{self.add_prefix(name)}"

    def _with_digest(self: Any, field: str, render: Any, /, *args: Any, **kwargs: Any) -> str:
        hidden = self._seen_name(field), self._shown[field]
        widget = render(*args, **kwargs)
        return format_html('{}<input type="hidden" name="{}" value="{}">', widget, *hidden)

    def clean(self: Any) -> Any:
        for name in self._shown.keys() & self.cleaned_data.keys():
            stored = digest(self.initial[name])
            posted, shown = digest(self.cleaned_data[name]), self._shown[name]
            if posted in (shown, stored) or self.fields[name].disabled:
                self._keep_stored(name)
                if posted != stored:
                    self.kept.append(str(self[name].label))
            elif shown != stored:
                self._shown[name] = stored
                message = f"Someone changed this to “{self._stored_text(name)}” meanwhile."
                self.add_error(name, f"{message} Save again to replace that.")
        return super().clean()  # type: ignore[misc]

    def _keep_stored(self: Any, name: str) -> None:
        value = self.initial[name]
        if isinstance(self.fields[name], forms.ModelChoiceField):
            if digest(value) == digest(self.cleaned_data[name]):
                return
            related = getattr(self.instance, name)
            value = related.all() if hasattr(related, "through") else related
        elif digest(value) == digest(self.cleaned_data[name]) and not isinstance(
            value, datetime | time
        ):
            return
        self.cleaned_data[name] = value

    def _stored_text(self: Any, name: str) -> str:
        value = getattr(self.instance, name, self.initial[name])
        if hasattr(value, "through"):
            return ", ".join(map(str, value.all()))
        if isinstance(value, datetime) and is_aware(value):
            return local_time(value)
        display = getattr(self.instance, f"get_{name}_display", None)
        return "" if value is None else str(display() if display else value)


def merging(form: Any) -> Any:
    """A subclass of the ModelForm that merges."""
    return form if issubclass(form, Merging) else extended(form, Merging)


def extended(form: Any, mixin: type) -> Any:
    """A subclass with the same fields. Django would make them anew, and lose any changes."""
    subclass: Any = type(form.__name__, (mixin, form), {})
    subclass.base_fields = form.base_fields
    return subclass


def digest(value: object) -> str:
    """Stands for a value in a page, which need not be one that its reader may see."""
    return hashlib.sha256(json.dumps(_as_shown(value), sort_keys=True).encode()).hexdigest()[:16]


def _as_shown(value: Any) -> object:
    """Without what a trip through a page changes, such as line ends and microseconds."""
    match value:
        case Model():
            return str(value.pk)
        case QuerySet() | [Model(), *_]:
            return sorted(str(row.pk) for row in value)
        case list() | tuple():
            return [_as_shown(item) for item in value]
        case dict():
            return {str(key): _as_shown(item) for key, item in value.items()}
        case datetime() if is_aware(value):
            return str(value.astimezone(UTC).replace(microsecond=0))
        case datetime() | time():
            return str(value.replace(microsecond=0))
        case Decimal():
            return f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    return "" if value is None else "\n".join(str(value).strip().splitlines())
