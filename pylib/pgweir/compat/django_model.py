"""The private methods of Django's Model that pgweir overrides.

They stand apart from `compat.django`, which is imported before a model can be defined.
"""

from contextlib import AbstractContextManager
from typing import Any

from django.db import models

Values = list[tuple[Any, Any, Any]]
"""What an UPDATE sets: a field, a model and a value for each column."""


class HookedModel(models.Model):
    """Gives a subclass a say at three steps of saving that Django has no public hook for."""

    class Meta:
        abstract = True

    def _before_bulk_write(self, names: list[str] | None) -> None:
        """Called by `bulk_update` with the names of its fields, and by `bulk_create` with None."""
        raise NotImplementedError

    def _loading_fixture(self, using: str) -> AbstractContextManager[object]:
        """A block around each write of a row from a fixture."""
        raise NotImplementedError

    def _values_to_update(self, model: Any, using: str, values: Values) -> Values:
        """Which of these values `save()` writes to the table of `model`."""
        raise NotImplementedError

    def _prepare_related_fields_for_save(self, operation_name: str, fields: Any = None) -> None:
        # The bulk writes of every manager call this, and nothing else of the instance.
        super()._prepare_related_fields_for_save(operation_name, fields)  # type: ignore[misc]
        if operation_name in ("bulk_create", "bulk_update"):
            self._before_bulk_write(fields and [field.name for field in fields])

    def _save_table(self, raw: bool = False, *args: Any, **kwargs: Any) -> Any:
        save = super()._save_table  # type: ignore[misc]
        if not raw:
            return save(raw, *args, **kwargs)
        _model, _force_insert, _force_update, using, *_ = args
        with self._loading_fixture(using):
            return save(raw, *args, **kwargs)

    def _do_update(
        self, base_qs: Any, using: Any, pk_val: Any, values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        values = self._values_to_update(base_qs.model, using, values)
        return super()._do_update(base_qs, using, pk_val, values, *args, **kwargs)
