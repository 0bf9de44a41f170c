"""What an admin can do to a row, from the list's actions and from the change page alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django import forms
from django.http import HttpRequest

from pgweir.contrib.django.admin.inlines import definitions_of
from pgweir.contrib.django.admin.staleness import edits, news
from pgweir.contrib.django.lookup import declarations
from pgweir.contrib.django.wording import as_label

_REASON = forms.CharField(required=False, empty_value=None)
_UNTIL = forms.DateTimeField(required=False)


@dataclass(frozen=True)
class Step:
    """A transition, a freeze or an unfreeze. `transition` is None for the last two."""

    name: str
    label: str
    lifecycle: str
    transition: str | None
    run: Callable[[Any, HttpRequest], object]
    permission: str | None
    """What a user needs besides the change permission, if that has a name."""

    def is_open_to(self, user: Any, row: Any = None) -> bool:
        needed = self.permission
        return bool(not needed or user.has_perm(needed) or (row and user.has_perm(needed, row)))

    def take(self, row: Any, request: HttpRequest) -> None:
        """Raises a refusal, which must end the atomic block. `row` is locked."""
        if not self.is_open_to(request.user, row):
            raise forms.ValidationError("You do not have permission to do this.")
        page = request, row, self.lifecycle
        if changed := news(*page) or (self.transition and edits(*page)):
            raise forms.ValidationError(f"It has changed since the page was loaded. {changed}")
        self.run(row, request)


def steps_of(model: type[Any]) -> dict[str, Step]:
    """Each user transition, freeze and unfreeze, by the name that a form posts."""
    definitions, meta = definitions_of(model), model._meta
    steps = []
    for definition in definitions:
        lifecycle, transitions = definition["name"], definition["transitions"]
        is_default = len(definitions) == 1 or lifecycle == model.lifecycle_name
        suffix, aside = ("", "") if is_default else (f":{lifecycle}", f" ({lifecycle})")
        for name in sorted(transitions):
            if transitions[name].get("run_by") != "system":
                names = f"transition_{name}{suffix}", as_label(name) + aside, lifecycle, name
                run = partial(_apply, name, lifecycle)
                steps.append(Step(*names, run, _named_permission(model, lifecycle, name)))
        for name, change in (("freeze", _freeze), ("unfreeze", _unfreeze)):
            permission = f"{meta.app_label}.{name}_{meta.model_name}"
            label, run = as_label(name) + aside, partial(change, lifecycle)
            steps.append(Step(name + suffix, label, lifecycle, None, run, permission))
    return {step.name: step for step in steps}


def _named_permission(model: Any, lifecycle: str, transition: str) -> str | None:
    declared = declarations(model).get(lifecycle)
    permission = declared and getattr(
        declared.definition.transitions[transition], "permission", None
    )
    return permission if isinstance(permission, str) else None


def _reason(request: HttpRequest) -> str | None:
    reason: str | None = _REASON.clean(request.POST.get("reason"))
    return reason


def _apply(transition: str, lifecycle: str, row: Any, request: HttpRequest) -> None:
    row.apply_transition(
        transition, lifecycle=lifecycle, user=request.user, reason=_reason(request)
    )


def _freeze(lifecycle: str, row: Any, request: HttpRequest) -> None:
    until = _UNTIL.clean(request.POST.get("until"))
    if row.subject(lifecycle).status().frozen:
        raise forms.ValidationError("It is frozen already.")
    row.subject(lifecycle).freeze(until, actor=request.user, reason=_reason(request))


def _unfreeze(lifecycle: str, row: Any, request: HttpRequest) -> None:
    if not row.subject(lifecycle).unfreeze(actor=request.user, reason=_reason(request)):
        raise forms.ValidationError("It is not frozen.")
