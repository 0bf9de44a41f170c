"""The admin of a model with lifecycles. A refusal is a message or a form error."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from django import forms
from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.contrib.admin.options import IS_POPUP_VAR
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path, reverse
from django.utils.text import Truncator

from pgweir.contrib.django.admin.inlines import definitions_of, words_for
from pgweir.contrib.django.admin.panels import panel
from pgweir.contrib.django.admin.refusals import REFUSALS, explain, summaries
from pgweir.contrib.django.admin.saving import SavingAdmin
from pgweir.contrib.django.admin.staleness import SEEN, seen_now
from pgweir.contrib.django.admin.steps import Step, steps_of


class LifecycleActionForm(ActionForm):
    """Adds to the list's actions a reason, a freeze's end, and a field to detect a stale page."""

    reason = forms.CharField(required=False, label="\N{EM SPACE}Reason:")
    until = forms.CharField(
        required=False,
        label="\N{EM SPACE}Freeze until:",
        widget=forms.TextInput({"type": "datetime-local"}),
    )
    pgweir_seen = forms.CharField(required=False, label="", widget=forms.HiddenInput)


class LifecycleAdmin(SavingAdmin):
    """For a model with LifecycleMixin, or with inlines of one. The logged-in user is the actor."""

    action_form = LifecycleActionForm

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # Django 5.2 has no locations, and its methods take no such argument.
        location = () if action_location is None else (action_location,)
        actions: dict[str, Any] = super().get_actions(request, *location)
        if self.actions is None or IS_POPUP_VAR in request.GET:
            return actions
        for name, step in steps_of(self.model).items():
            is_open = self.has_change_permission(request) and step.is_open_to(request.user)
            if is_open and (action := self.get_action(_bulk_action(step), *location)):
                actions[name] = action
        return actions

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self._step_view)
        name = f"{self.opts.app_label}_{self.opts.model_name}_lifecycle"
        return [path("<path:object_id>/lifecycle/", view, name=name), *super().get_urls()]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        response = super().changelist_view(request, extra_context)
        context = getattr(response, "context_data", None) or {}
        if (form := context.get("action_form")) is not None and "cl" in context:
            form.initial[SEEN] = seen_now(self.model, context["cl"].result_list)
        return response

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        response: Any = super().render_change_form(request, context, *args, **kwargs)
        edited = context.get("original")
        # Django finds the panel's template and styles only in an installed app.
        if edited is None or edited._state.adding or not apps.is_installed("pgweir.contrib.django"):
            return response
        row = self.model._base_manager.using(self._alias()).get(pk=edited.pk)
        # Before the panels, so that it misses nothing that is not shown.
        seen = seen_now(self.model, [row if request.method == "POST" else edited])
        may_change = self.has_change_permission(request, row)
        response.context_data |= {
            "pgweir_base": response.resolve_template(response.template_name),
            "pgweir_url": self._url(request, "lifecycle", row),
            "pgweir_seen": seen,
            "pgweir_panels": [
                panel(request, row, definition["name"], may_change)
                for definition in definitions_of(self.model)
            ],
        }
        response.template_name = "pgweir/admin/change_form.html"
        return response

    def _url(self, request: HttpRequest, view: str, row: Any) -> str:
        name = f"admin:{self.opts.app_label}_{self.opts.model_name}_{view}"
        url = reverse(name, args=[quote(row.pk)], current_app=self.admin_site.name)
        filters = self.get_preserved_filters(request)
        return add_preserved_filters({"preserved_filters": filters, "opts": self.opts}, url)

    def _step_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self.get_object(request, unquote(object_id))
        if not self.has_change_permission(request, row):
            raise PermissionDenied
        if row is None:  # The change page says that it is gone.
            return HttpResponseRedirect("../change/")
        step = steps_of(self.model).get(request.POST.get("step", ""))
        if step is None:  # Signing in again leads here, without what was posted.
            self.message_user(
                request, "Nothing was done. Press the button again.", messages.WARNING
            )
        elif refusal := self._take(request, step, row):
            self.message_user(request, f"{step.label} was refused. {refusal}", messages.ERROR)
        else:
            self.message_user(request, f"{step.label}: done.", messages.SUCCESS)
        return HttpResponseRedirect(self._url(request, "change", row))

    def _take(self, request: HttpRequest, step: Step, row: Any) -> str | None:
        """Takes the step and logs it, or returns why it was refused."""
        if not self.has_change_permission(request, row):
            return "You may not change this."
        try:
            with transaction.atomic(using=self._alias()):
                if (stored := self._lock(row)) is None:
                    return "It was deleted meanwhile."
                step.take(stored, request)
                self.log_change(request, row, step.label)
        except REFUSALS as error:
            return explain(error, words_for(self.model))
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
        if done:
            model_admin.message_user(request, f"{step.label}: done for {done}.", messages.SUCCESS)
        for summary in summaries(step.label, refused):
            model_admin.message_user(request, summary, messages.ERROR)

    action.__name__ = step.name
    return action
