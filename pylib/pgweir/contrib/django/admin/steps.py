"""What an admin can do to a row, from the list's actions and from the change page alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django import forms
from django.http import HttpRequest

from pgweir.contrib.django.admin.inlines import definitions_of

_REASON = forms.CharField(required=False, empty_value=None)
_UNTIL = forms.DateTimeField(required=False)
_VERSION = forms.IntegerField(required=False, min_value=0, max_value=2**31 - 1)


@dataclass(frozen=True)
class Step:
    name: str
    label: str
    lifecycle: str
    transition: str | None
    run: Callable[[Any, HttpRequest], object]


def steps_of(model: type[Any]) -> dict[str, Step]:
    """Each user transition, freeze and unfreeze, by the name that a form posts."""
    definitions = definitions_of(model)
    steps = {}
    for definition in definitions:
        lifecycle, transitions = definition["name"], definition["transitions"]
        is_default = len(definitions) == 1 or lifecycle == model.lifecycle_name
        suffix, aside = ("", "") if is_default else (f":{lifecycle}", f" ({lifecycle})")
        plain: list[tuple[str, str | None, Callable[..., object]]] = [
            (f"transition_{name}", name, partial(_apply, name))
            for name in sorted(transitions)
            if transitions[name].get("run_by") != "system"
        ]
        plain += [("freeze", None, _freeze), ("unfreeze", None, _unfreeze)]
        for name, transition, run in plain:
            label = as_label(transition or name) + aside
            step = Step(name + suffix, label, lifecycle, transition, partial(run, lifecycle))
            steps[step.name] = step
    return steps


def as_label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _apply(transition: str, lifecycle: str, row: Any, request: HttpRequest) -> None:
    row.apply_transition(
        transition,
        lifecycle=lifecycle,
        user=request.user,
        reason=_REASON.clean(request.POST.get("reason")),
        expected_version=_VERSION.clean(request.POST.get("version")),
    )


def _freeze(lifecycle: str, row: Any, request: HttpRequest) -> None:
    until = _UNTIL.clean(request.POST.get("until"))
    reason = _REASON.clean(request.POST.get("reason"))
    row.subject(lifecycle).freeze(until, actor=request.user, reason=reason)


def _unfreeze(lifecycle: str, row: Any, request: HttpRequest) -> None:
    row.subject(lifecycle).unfreeze(actor=request.user)
