"""The view behind every operators' page."""

from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import DataError, router, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.text import capfirst

from pgweir.contrib.django.admin.listings import PAGE_SIZE, Action, Listing, Row, form_of
from pgweir.contrib.django.admin.refusals import REFUSALS, explain
from pgweir.contrib.django.connection import get_weir

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin


class OperatorPage(ModelAdmin):
    """Shows one of its listings, to a user with the model's view permission."""

    listings: ClassVar[tuple[Listing, ...]]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name=f"pgweir_{self.opts.model_name}_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        name = request.GET.get("show", self.listings[0].name)
        listing = next((each for each in self.listings if each.name == name), None)
        if listing is None:
            raise Http404
        if request.method == "POST":
            self._act(request, listing)
            return HttpResponseRedirect(request.get_full_path())
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            **self._table(request, listing),
            "title": capfirst(self.opts.verbose_name_plural),
            "opts": self.opts,
            "listing": listing,
            "listings": self.listings,
        }
        return TemplateResponse(request, "pgweir/admin/listing.html", context)

    def _table(self, request: HttpRequest, listing: Listing) -> dict[str, Any]:
        form, alias = listing.filter_form(request.GET), router.db_for_write(self.model)
        rows: list[Row] = []
        try:
            if form.is_valid():
                with transaction.atomic(using=alias):
                    rows = listing.read(alias, form.cleaned_data)
        except DataError:
            form.add_error(None, "This address names no page. Search again.")
        except REFUSALS as error:
            form.add_error(None, explain(error))
        actions = [action for action in listing.actions if _may(request, action)]
        first = {name: request.GET.get(name, "") for name in listing.filters}
        first["show"] = listing.name
        table = {
            "form": form,
            "headings": [(c.replace("_", " "), c in listing.amounts) for c in listing.columns],
            "rows": [_row(listing, row, actions) for row in rows[:PAGE_SIZE]],
            "has_actions": bool(actions),
        }
        if any(f"after_{column}" in request.GET for column in listing.key):
            table["first_page"] = urlencode(first)
        if listing.key and len(rows) > PAGE_SIZE:
            place = {f"after_{column}": rows[PAGE_SIZE - 1][column] for column in listing.key}
            table["next_page"] = urlencode(first | place)
        return table

    def _act(self, request: HttpRequest, listing: Listing) -> None:
        action = next((a for a in listing.actions if a.name == request.POST.get("action")), None)
        if action is None or not _may(request, action):
            raise PermissionDenied
        form, alias = form_of(action.fields, request.POST), router.db_for_write(self.model)
        if not form.is_valid():
            raise BadRequest(form.errors.as_text())
        target = ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in form.cleaned_data.items())
        try:
            with transaction.atomic(using=alias):
                if action.run(get_weir(alias), form.cleaned_data, request.user) is False:
                    outcome, level = "there was nothing to do", messages.WARNING
                else:
                    outcome, level = "done", messages.SUCCESS
                    self._log(request, action, target)
        except REFUSALS as error:
            outcome, level = explain(error).rstrip("."), messages.ERROR
        self.message_user(request, f"{capfirst(action.name)} ({target}): {outcome}.", level)

    def _log(self, request: HttpRequest, action: Action, target: str) -> None:
        user: Any = request.user
        LogEntry.objects.create(
            user_id=user.pk,
            content_type=ContentType.objects.get_for_model(self.model),
            object_repr=target[:200],
            action_flag=CHANGE,
            change_message=f"{capfirst(action.name)}: {target}",
        )


def _may(request: HttpRequest, action: Action) -> bool:
    user: Any = request.user
    return bool(user.has_perm(f"pgweir.{action.permission}"))


def _row(listing: Listing, row: Row, actions: list[Action]) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "cells": [(listing.shown(row, name), name in listing.amounts) for name in listing.columns],
        "buttons": [
            (action.name, [(name, str(row[name])) for name in action.fields])
            for action in actions
            if action.applies(row)
        ],
    }
    if listing.link:
        name, filters = listing.link
        shown["link"] = urlencode({"show": name} | {column: row[column] for column in filters})
    return shown
