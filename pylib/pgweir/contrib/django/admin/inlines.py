"""Forms and inlines that start a row in its first state, and leave the rest to transitions."""

from contextlib import suppress
from typing import Any

from django import forms
from django.db import IntegrityError, router, transaction
from django.forms.formsets import DELETION_FIELD_NAME
from django.http import HttpRequest

from pgweir.compat.django import delete
from pgweir.contrib.django.admin.merging import digest, merging
from pgweir.contrib.django.definitions import field_of
from pgweir.contrib.django.models import LifecycleMixin, governed_columns
from pgweir.contrib.django.refusals import trial, try_write
from pgweir.contrib.django.wording import Words


class LifecycleInlineMixin:
    """For an inline of a model with a lifecycle. Those of a LifecycleAdmin do not need it."""

    def get_formset(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> Any:
        inline: Any = super()
        return with_state_locked(inline.get_formset(request, obj, **kwargs))


def definitions_of(model: type[Any]) -> list[dict[str, Any]]:
    """The lifecycles on a model's table. A model without the mixin has none."""
    if not issubclass(model, LifecycleMixin):
        return []
    return model.lifecycle_definitions(router.db_for_write(model))


def words_for(model: type[Any]) -> Words:
    """The wording of states and history for all the lifecycles on a model's table."""
    return Words(model, definitions_of(model))


def governed_fields(model: type[Any]) -> list[str]:
    """The names of the state and stamp fields, which only transitions should write."""
    columns = governed_columns(definitions_of(model))
    return [field.name for field in model._meta.concrete_fields if field.column in columns]


def offer_first_states(model: type[Any], fields: dict[str, Any]) -> None:
    """Limits a new row's form to the initial state, or to an explicit `insert_states`."""
    for definition in definitions_of(model):
        field = field_of(model, definition["column"])
        if drawn := fields.get(field.name):
            states = definition.get("insert_states") or [definition["initial"]]
            first = definition["initial"] if definition["initial"] in states else states[0]
            labels = dict(field.flatchoices)
            fields[field.name] = forms.TypedChoiceField(
                choices=[(state, labels.get(state, state)) for state in states],
                initial=first,
                empty_value=first,
                label=drawn.label,
                help_text=drawn.help_text,
                disabled=drawn.disabled,
            )
    # "Save as new" posts none of these, since a saved row's page has them read-only.
    for name in fields.keys() & governed_fields(model):
        fields[name].required = False


def with_state_locked(formset: Any) -> Any:
    """A subclass of the formset that ignores what is posted for a saved row's governed fields.

    It merges, and tries its rows' writes together, so that one row can take another's place.
    """
    names = governed_fields(formset.model)

    def add_fields(self: Any, form: Any, index: int | None) -> None:
        formset.add_fields(self, form, index)
        form.instance._is_tried_alone = False
        if form.instance._state.adding:
            offer_first_states(formset.model, form.fields)
        else:
            for name in form.fields.keys() & names:
                form.fields[name].disabled = True
            if tick := form.fields.get(DELETION_FIELD_NAME):
                # Its value is the state that the page shows the row in.
                tick.widget.attrs["value"] = _state_digest(form.instance, names)

    def clean(self: Any) -> None:
        _refuse_stale_rows(self, names)
        formset.clean(self)
        if names:
            _try_together(self)

    def save_existing_objects(self: Any, commit: bool = True) -> Any:
        self.forms[: len(self.initial_forms)] = sorted(self.initial_forms, key=_stays)
        return formset.save_existing_objects(self, commit)

    members = {each.__name__: each for each in (add_fields, clean, save_existing_objects)}
    return type(formset.__name__, (formset,), members | {"form": merging(formset.form)})


def _state_digest(row: Any, names: list[str]) -> str:
    return "seen:" + digest([row.serializable_value(name) for name in names])


def _refuse_stale_rows(formset: Any, names: list[str]) -> None:
    for form in formset.initial_forms:
        row, tick = form.instance, form.data.get(form.add_prefix(DELETION_FIELD_NAME), "")
        if row._state.adding:
            problem = f"A {row._meta.verbose_name} here was deleted or moved meanwhile."
            raise forms.ValidationError(f"{problem} Nothing was saved. Load the page again.")
        if tick.startswith("seen:") and tick != _state_digest(row, names):
            problem = f"“{row}” has changed its state since the page was loaded."
            raise forms.ValidationError(f"{problem} Save again to delete it all the same.")


def _stays(form: Any) -> bool:
    return not getattr(form, "cleaned_data", {}).get(DELETION_FIELD_NAME)


def _try_together(formset: Any) -> None:
    alias = router.db_for_write(model := formset.model)
    gone = [form.instance.pk for form in formset.initial_forms if not _stays(form)]
    with trial(alias):
        with suppress(IntegrityError), transaction.atomic(using=alias):
            delete(model._base_manager.using(alias).filter(pk__in=gone))
        for form in filter(_stays, formset.forms):
            if form.has_changed() and not form.errors:
                given = form.fields.keys() - {getattr(getattr(formset, "fk", None), "name", None)}
                try:
                    try_write(form.instance, alias, {f.name for f in model._meta.fields} - given)
                except forms.ValidationError as error:
                    form.add_error(None, error)
