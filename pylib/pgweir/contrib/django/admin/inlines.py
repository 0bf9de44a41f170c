"""Forms and inlines that start a row in its first state, and leave the rest to transitions."""

from typing import Any

from django import forms
from django.db import router
from django.http import HttpRequest

from pgweir.contrib.django.definitions import field_of
from pgweir.contrib.django.models import LifecycleMixin, governed_columns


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


def governed_fields(model: type[Any]) -> list[str]:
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
    """A subclass of the formset that ignores what is posted for a saved row's governed fields."""
    names = governed_fields(formset.model)

    def add_fields(self: Any, form: Any, index: int | None) -> None:
        formset.add_fields(self, form, index)
        if form.instance._state.adding:
            offer_first_states(formset.model, form.fields)
        else:
            for name in form.fields.keys() & names:
                form.fields[name].disabled = True

    return type(formset.__name__, (formset,), {"add_fields": add_fields})
