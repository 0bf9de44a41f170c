"""Admin actions for transitions and freezes. A refusal is a message or a form error."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.db import DatabaseError, router, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from pgweir.contrib.django.models import LifecycleMixin, governed_columns
from pgweir.db import driver
from pgweir.errors import WeirError, is_conflict
from pgweir.lifecycles.subject import Audit

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

Step = Callable[[LifecycleMixin, HttpRequest, Audit], object]
_UNTIL = forms.DateTimeField(required=False)


class LifecycleActionForm(ActionForm):
    reason = forms.CharField(required=False, label="\N{EM SPACE}Reason:")
    until = forms.CharField(
        required=False,
        label="\N{EM SPACE}Freeze until:",
        widget=forms.TextInput({"type": "datetime-local"}),
    )


class LifecycleAdmin(_ModelAdmin):
    """For a model with LifecycleMixin. The logged-in user is the actor."""

    action_form = LifecycleActionForm

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        governed = governed_columns(self.model.lifecycle_definitions(self._alias()))
        names = [f.name for f in self.opts.concrete_fields if f.column in governed and obj]
        return list(dict.fromkeys([*super().get_readonly_fields(request, obj), *names]))

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        actions: dict[str, Any] = super().get_actions(request)
        if self.actions is None or not self.has_change_permission(request):
            return actions
        transitions = self.model.lifecycle_definition(self._alias())["transitions"]
        steps: dict[str, tuple[str, Step]] = {
            f"transition_{name}": (name.replace("_", " ").capitalize(), _applying(name))
            for name in sorted(transitions)
            if transitions[name].get("run_by") != "system"
        }
        steps |= {"freeze": ("Freeze", _freeze), "unfreeze": ("Unfreeze", _unfreeze)}
        for name, (label, step) in steps.items():
            description = f"{label.replace('%', '%%')} selected %(verbose_name_plural)s"
            actions[name] = (_for_each(label, step), name, description)
        return actions

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().changeform_view(request, *args, **kwargs)
        except (DatabaseError, WeirError) as error:
            # The save was rolled back. The same request again gives the form with its error.
            request.META["pgweir.refusal"] = _explain(error)
            return super().changeform_view(request, *args, **kwargs)

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form = super().get_form(request, obj, change, **kwargs)
        if not (refusal := request.META.get("pgweir.refusal")):
            return form
        return type(form.__name__, (form,), {"clean": lambda self: self.add_error(None, refusal)})

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        try:
            with (
                transaction.atomic(using=self._alias())
                if "_save" in request.POST
                else nullcontext()
            ):
                return super().changelist_view(request, extra_context)
        except (DatabaseError, WeirError) as error:
            if request.method != "POST":
                raise
            self.message_user(request, _explain(error), messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    def _alias(self) -> str:
        return router.db_for_write(self.model)


def _applying(name: str) -> Step:
    return lambda row, request, audit: row.apply_transition(name, **audit)


def _freeze(row: LifecycleMixin, request: HttpRequest, audit: Audit) -> None:
    row.subject().freeze(_UNTIL.clean(request.POST.get("until")), **audit)


def _unfreeze(row: LifecycleMixin, request: HttpRequest, audit: Audit) -> None:
    row.subject().unfreeze(actor=audit["actor"])


def _for_each(
    label: str, step: Step
) -> Callable[[LifecycleAdmin, HttpRequest, QuerySet[Any]], None]:
    def action(model_admin: LifecycleAdmin, request: HttpRequest, rows: QuerySet[Any]) -> None:
        user: Any = request.user
        audit: Audit = {"actor": user, "reason": request.POST.get("reason") or None}
        done = 0
        for row in rows:
            try:
                with transaction.atomic(using=model_admin._alias()):
                    step(row, request, audit)
                    model_admin.log_change(request, row, label)
                done += 1
            except (DatabaseError, WeirError, forms.ValidationError) as error:
                model_admin.message_user(request, f"{row}: {_explain(error)}", messages.ERROR)
        if done:
            model_admin.message_user(request, f"{label}: done for {done}.", messages.SUCCESS)

    return action


def _explain(error: Exception) -> str:
    """The sentence for a refusal. An error that is none of pgweir's is raised again."""
    if isinstance(error, forms.ValidationError):
        return " ".join(error.messages)
    if is_conflict(error):
        return "Someone else changed this at the same time; try again."
    if ours := error if isinstance(error, WeirError) else driver.translated(error):
        return str(ours)
    raise error
