"""The admin of a model with lifecycles. A refusal is a message or a form error."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from django import forms
from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.contrib.admin.options import IS_POPUP_VAR
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError, router, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path, reverse
from django.utils.text import Truncator
from django.views.decorators.http import require_POST

from pgweir.contrib.django.admin.inlines import (
    definitions_of,
    governed_fields,
    offer_first_states,
    with_state_locked,
)
from pgweir.contrib.django.admin.pages import ModelAdmin
from pgweir.contrib.django.admin.panels import panel
from pgweir.contrib.django.admin.refusals import REFUSALS, explain, summary
from pgweir.contrib.django.admin.steps import Step, steps_of
from pgweir.errors import WeirError


class LifecycleActionForm(ActionForm):
    reason = forms.CharField(required=False, label="\N{EM SPACE}Reason:")
    until = forms.CharField(
        required=False,
        label="\N{EM SPACE}Freeze until:",
        widget=forms.TextInput({"type": "datetime-local"}),
    )


class LifecycleAdmin(ModelAdmin):
    """For a model with LifecycleMixin, or with inlines of one. The logged-in user is the actor."""

    action_form = LifecycleActionForm

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        names = governed_fields(self.model) if obj else []
        return list(dict.fromkeys([*super().get_readonly_fields(request, obj), *names]))

    def get_formsets_with_inlines(self, request: HttpRequest, obj: Any = None) -> Iterator[Any]:
        for formset, inline in super().get_formsets_with_inlines(request, obj):
            yield with_state_locked(formset), inline

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # Django 5.2 has no locations, and its methods take no such argument.
        location = () if action_location is None else (action_location,)
        actions: dict[str, Any] = super().get_actions(request, *location)
        if self.actions is None or IS_POPUP_VAR in request.GET:
            return actions
        if self.has_change_permission(request):
            for name, step in steps_of(self.model).items():
                if action := self.get_action(_bulk_action(step), *location):
                    actions[name] = action
        return actions

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self._step_view))
        name = f"{self.opts.app_label}_{self.opts.model_name}_lifecycle"
        return [path("<path:object_id>/lifecycle/", view, name=name), *super().get_urls()]

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        response: Any = super().render_change_form(request, context, *args, **kwargs)
        row = context.get("original")
        # Django finds the panel's template and styles only in an installed app.
        if row is None or row._state.adding or not apps.is_installed("pgweir.contrib.django"):
            return response
        may_change = self.has_change_permission(request, row)
        response.context_data |= {
            "pgweir_base": response.resolve_template(response.template_name),
            "pgweir_url": self._url("lifecycle", row),
            "pgweir_panels": [
                panel(request, row, definition["name"], may_change)
                for definition in definitions_of(self.model)
            ],
        }
        response.template_name = "pgweir/admin/change_form.html"
        return response

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().changeform_view(request, *args, **kwargs)
        except (DatabaseError, WeirError) as error:
            # The save was rolled back. The same request again gives the form with its error.
            request.META["pgweir.refusal"] = explain(error)
            return super().changeform_view(request, *args, **kwargs)

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form = super().get_form(request, obj, change, **kwargs)
        if obj is None:
            offer_first_states(self.model, form.base_fields)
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
            self.message_user(request, explain(error), messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    def _alias(self) -> str:
        return router.db_for_write(self.model)

    def _url(self, view: str, row: Any) -> str:
        name = f"admin:{self.opts.app_label}_{self.opts.model_name}_{view}"
        return reverse(name, args=[quote(row.pk)], current_app=self.admin_site.name)

    def _step_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self.get_object(request, unquote(object_id))
        if not self.has_change_permission(request, row):
            raise PermissionDenied
        step = steps_of(self.model).get(request.POST.get("step", ""))
        if row is None or step is None:
            raise Http404
        if refusal := self._take(request, step, row):
            self.message_user(request, f"{step.label} was refused: {refusal}", messages.ERROR)
        else:
            self.message_user(request, f"{step.label}: done.", messages.SUCCESS)
        return HttpResponseRedirect(self._url("change", row))

    def _take(self, request: HttpRequest, step: Step, row: Any) -> str | None:
        """Takes the step and logs it, or returns why it was refused."""
        if not self.has_change_permission(request, row):
            return "you may not change this"
        try:
            with transaction.atomic(using=self._alias()):
                step.run(row, request)
                self.log_change(request, row, step.label)
        except REFUSALS as error:
            return explain(error)
        return None


def _bulk_action(step: Step) -> Callable[..., None]:
    @admin.action(description=f"{step.label.replace('%', '%%')} selected %(verbose_name_plural)s")
    def action(model_admin: LifecycleAdmin, request: HttpRequest, rows: Any) -> None:
        done, refused = 0, defaultdict(list)
        for row in rows:
            if refusal := model_admin._take(request, step, row):
                refused[refusal].append(Truncator(str(row)).chars(40))
            else:
                done += 1
        level = messages.SUCCESS if not refused else messages.WARNING if done else messages.ERROR
        model_admin.message_user(request, summary(step.label, done, refused), level)

    action.__name__ = step.name
    return action
