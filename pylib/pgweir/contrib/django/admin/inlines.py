"""Inlines that show a saved row's state and stamps, and leave changing them to transitions."""

from typing import Any

from django.db import router
from django.http import HttpRequest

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


def with_state_locked(formset: Any) -> Any:
    """A subclass of the formset that ignores what is posted for a saved row's governed fields."""
    names = governed_fields(formset.model)

    def add_fields(self: Any, form: Any, index: int | None) -> None:
        formset.add_fields(self, form, index)
        if not form.instance._state.adding:
            for name in form.fields.keys() & names:
                form.fields[name].disabled = True

    return type(formset.__name__, (formset,), {"add_fields": add_fields})
