"""The console's pages inside the admin, under Django's permissions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import connections, router, transaction
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseRedirect,
    StreamingHttpResponse,
)
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils import timezone
from django.utils.safestring import mark_safe

from pgweir import times
from pgweir.console import site
from pgweir.console.readers import Client
from pgweir.console.visits import Visit
from pgweir.contrib.django import admin_models as pages
from pgweir.contrib.django.connection import get_weir

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

_SECTIONS: dict[Any, str] = {
    pages.Overview: "overview",
    pages.Balance: "customers",
    pages.Budget: "customers",
    pages.Plan: "plans",
    pages.Job: "jobs",
    pages.Lifecycle: "lifecycles",
    pages.Quota: "lifecycles",
    pages.FailedSchedule: "lifecycles",
    pages.Limit: "limits",
}


def register_operator_pages(site: admin.AdminSite) -> None:
    """Adds the operators' pages to an admin site of your own. The default site has them."""
    site.register(list(_SECTIONS), OperatorPage)


class OperatorPage(ModelAdmin):
    """Serves the pages of its model's section. `show` in the query says which."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        """Lists each section once in the admin's index."""
        is_first = self._visible(request, _SECTIONS[self.model])[:1] == [self.model]
        return super().get_model_perms(request) if is_first else {}

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self._serve)
        return [path("", view, name=f"pgweir_{self.opts.model_name}_changelist")]

    def _serve(self, request: HttpRequest) -> Any:
        page = request.GET.get("show", _SECTIONS[self.model])
        if not self.has_view_permission(request):
            raise PermissionDenied
        if page == site.STYLE:
            return HttpResponse(site.style(), content_type="text/css")
        if site.section_of(page) != _SECTIONS[self.model]:
            raise Http404
        if not site.may_open((visit := self._visit(request, page)).may, page):
            raise PermissionDenied
        with transaction.atomic(using=(alias := router.db_for_write(self.model))):
            answer = site.answer(visit, request.method == "POST")
            if not isinstance(answer, site.Onward):  # It wrote nothing, and a read may have failed.
                transaction.set_rollback(True, alias)
        if isinstance(answer, site.Onward):
            if answer.outcome:
                self._log(request, answer.outcome)
            return HttpResponseRedirect(answer.address)
        if isinstance(answer, site.Shown):
            request.current_app = self.admin_site.name
            context = self.admin_site.each_context(request)
            context |= {"title": answer.title, "page": mark_safe(answer.html)}
            template = "pgweir/admin/console.html"
            return TemplateResponse(request, template, context, status=answer.status)
        return StreamingHttpResponse(answer, headers=site.CSV_HEADERS)

    def _visit(self, request: HttpRequest, page: str) -> Visit:
        user: Any = request.user
        alias = router.db_for_write(self.model)
        visible = {f"view_{model._meta.model_name}" for model in self._visible(request)}

        def transact(work: Callable[[Client], Any]) -> Any:
            with transaction.atomic(using=alias):
                with connections[alias].cursor() as cursor:  # as pgweir's own connections have it
                    cursor.execute("set local lock_timeout = '10s'")
                return work(get_weir(alias))

        def may(name: str) -> bool:
            return name in visible if name.startswith("view_") else user.has_perm(f"pgweir.{name}")

        def address_of(page: str) -> str:
            model = self._visible(request, site.section_of(page))[0]
            name = f"admin:pgweir_{model._meta.model_name}_changelist"
            return f"{reverse(name, current_app=self.admin_site.name)}?show={page}"

        fields = request.GET.dict() | request.POST.dict()
        return Visit(
            weir=get_weir(alias),
            page=page,
            fields={
                k: str(v) for k, v in fields.items() if k not in ("show", "csrfmiddlewaretoken")
            },
            transact=transact,
            actor=user.get_username(),
            may=may,
            address_of=address_of,
            zone=_current_zone(),
            csrf=("csrfmiddlewaretoken", get_token(request)),
        )

    def _visible(self, request: HttpRequest, section: str | None = None) -> list[Any]:
        """The models that are registered here, and that the user may view."""
        return [
            model
            for model, name in _SECTIONS.items()
            if section in (None, name)
            and self.admin_site.is_registered(model)
            and self.admin_site.get_model_admin(model).has_view_permission(request)
        ]

    def _log(self, request: HttpRequest, outcome: str) -> None:
        user: Any = request.user
        LogEntry.objects.create(
            user_id=user.pk,
            content_type=ContentType.objects.get_for_model(self.model),
            object_repr=outcome[:200],
            action_flag=CHANGE,
            change_message=outcome,
        )
        self.message_user(request, outcome, messages.SUCCESS)


def _current_zone() -> Any:
    """An active zone that is only an offset has no name that the database knows."""
    return times.zone(getattr(timezone.get_current_timezone(), "key", "UTC"))
