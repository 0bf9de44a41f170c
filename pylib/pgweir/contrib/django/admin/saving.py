"""Saves from the change page and from the list. One that is refused comes back with its edits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from django.contrib import messages
from django.db import DatabaseError, router, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.text import get_text_list

from pgweir.contrib.django.admin.console import ModelAdmin
from pgweir.contrib.django.admin.inlines import (
    definitions_of,
    governed_fields,
    offer_first_states,
    with_state_locked,
    words_for,
)
from pgweir.contrib.django.admin.merging import extended, merging
from pgweir.contrib.django.admin.refusals import explain
from pgweir.contrib.django.admin.staleness import news
from pgweir.errors import WeirError

# Keys of the request's META: the form that is being saved, and then why that was refused.
_SAVING, _REFUSAL = "pgweir.saving", "pgweir.refusal"


class SavingAdmin(ModelAdmin):
    """The part of LifecycleAdmin that deals with forms."""

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        names = governed_fields(self.model) if obj else []
        return list(dict.fromkeys([*super().get_readonly_fields(request, obj), *names]))

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form = super().get_form(request, obj, change, **kwargs)
        if obj is None:
            offer_first_states(self.model, form.base_fields)
        return _noting_refusals(request, merging(form))

    def get_changelist_form(self, request: HttpRequest, **kwargs: Any) -> Any:
        return _noting_refusals(request, merging(super().get_changelist_form(request, **kwargs)))

    def get_formsets_with_inlines(self, request: HttpRequest, obj: Any = None) -> Iterator[Any]:
        for formset, inline in super().get_formsets_with_inlines(request, obj):
            locked = with_state_locked(formset)
            locked.form = _noting_refusals(request, locked.form)
            yield locked, inline

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        row = super().get_object(request, object_id, from_field)
        if row is not None and request.META.get(_SAVING) is True:
            self._lock(row)  # so that nothing changes between merging and writing
            return super().get_object(request, object_id, from_field)
        return row

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        request.META[_SAVING] = form
        super().save_model(request, obj, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        forms = [form, *(each for formset in formsets for each in formset.forms)]
        said = [_kept_fields(each) for each in forms if getattr(each, "kept", None)]
        if change:
            names = [definition["name"] for definition in definitions_of(self.model)]
            said += [news(request, form.instance, name) for name in names]
        if meanwhile := " ".join(filter(None, said)):
            tell = partial(self.message_user, request, f"Meanwhile: {meanwhile}", messages.WARNING)
            transaction.on_commit(tell, using=self._alias())

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        view = partial(super().changeform_view, request, *args, **kwargs)
        return self._saved(request, view) if request.method == "POST" else view()

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        view = partial(super().changelist_view, request, extra_context)
        if "_save" in request.POST:
            return self._saved(request, view)
        try:
            return view()
        except (DatabaseError, WeirError) as error:  # as from a project's own action
            if request.method != "POST":
                raise
            self.message_user(request, explain(error, words_for(self.model)), messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    def _saved(self, request: HttpRequest, view: Callable[[], HttpResponse]) -> HttpResponse:
        request.META[_SAVING] = True
        try:
            with transaction.atomic(using=self._alias()):
                return view()
        except (DatabaseError, WeirError) as error:
            # The save was rolled back. The same request again gives the forms with the error.
            form = request.META.pop(_SAVING)
            words = words_for(form._meta.model if form is not True else self.model)
            request.META[_REFUSAL] = getattr(form, "prefix", ...), explain(error, words)
            with transaction.atomic(using=self._alias()):
                return view()

    def _alias(self) -> str:
        return router.db_for_write(self.model)

    def _lock(self, row: Any) -> Any:
        """Returns the row as it then is, or None if it is gone."""
        rows = self.model._base_manager.using(self._alias()).filter(pk=row.pk)
        return rows.select_for_update(no_key=True).first()


def _kept_fields(form: Any) -> str:
    return (
        f"Someone changed {get_text_list(form.kept, 'and')} of “{form.instance}”, which was kept."
    )


def _noting_refusals(request: HttpRequest, base: Any) -> Any:
    """A subclass of the form that says when it is saved, and shows the refusal of that."""

    class Noting:
        def clean(self: Any) -> Any:
            prefix, why = request.META.get(_REFUSAL, (None, None))
            if why and prefix in (self.prefix, ...):
                self.add_error(None, why)
            return base.clean(self)

        def save(self, *args: Any, **kwargs: Any) -> Any:
            request.META[_SAVING] = self
            return base.save(self, *args, **kwargs)

    return extended(base, Noting)
