"""A mixin for models whose table has a lifecycle."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, Self, Unpack

from django.core.exceptions import ImproperlyConfigured
from django.db import connections, models, router, transaction

from pgweir.contrib.django.connection import get_weir
from pgweir.db.executor import Executor
from pgweir.lifecycles.results import TransitionResult
from pgweir.lifecycles.subject import RollbackOptions, Subject, TransitionOptions

_definitions: dict[tuple[str, str], list[dict[str, Any]]] = {}


class LifecycleMixin(models.Model):
    """Applies transitions, and keeps a stale instance from writing its state and stamps back."""

    lifecycle_name: ClassVar[str | None] = None
    """Needed only if the table has several lifecycles."""

    class Meta:
        abstract = True

    @classmethod
    def lifecycle_definitions(cls, alias: str) -> list[dict[str, Any]]:
        """Those on this table. They are kept for the life of the process, once there are any."""
        key = alias, connections[alias].ops.quote_name(cls._meta.db_table)
        if not _definitions.get(key):
            _definitions[key] = get_weir(alias).lifecycles_on(key[1])
        return _definitions[key]

    @classmethod
    def lifecycle_definition(cls, alias: str, name: str | None = None) -> dict[str, Any]:
        """The named lifecycle, or the only one. Raises ImproperlyConfigured if there is none."""
        name = name or cls.lifecycle_name
        found = [d for d in cls.lifecycle_definitions(alias) if name in (None, d["name"])]
        if len(found) != 1:
            raise ImproperlyConfigured(
                f"{len(found)} lifecycles fit {cls.__name__}; define one, or set lifecycle_name"
            )
        return found[0]

    def subject(self, lifecycle: str | None = None) -> Subject[Executor]:
        """This row, for checks, freezes and history."""
        alias = router.db_for_write(type(self), instance=self)
        definition = self.lifecycle_definition(alias, lifecycle)
        key = next(f for f in self._meta.concrete_fields if f.column == definition["key"])
        return get_weir(alias).lifecycle(definition["name"]).subject(getattr(self, key.attname))

    def apply_transition(
        self, transition: str, *, lifecycle: str | None = None, **options: Unpack[TransitionOptions]
    ) -> TransitionResult:
        """Moves the row and reloads the instance. Save other edits first, or pass `changes`."""
        return self._move(lambda: self.subject(lifecycle).apply(transition, **options))

    def rollback_transition(
        self, *, lifecycle: str | None = None, **options: Unpack[RollbackOptions]
    ) -> TransitionResult:
        """Undoes the row's last transition, and reloads the instance."""
        return self._move(lambda: self.subject(lifecycle).rollback(**options))

    def _move(self, move: Callable[[], TransitionResult]) -> TransitionResult:
        alias = router.db_for_write(type(self), instance=self)
        with transaction.atomic(using=alias):
            result = move()
            self.refresh_from_db(using=alias)
        return result

    @classmethod
    def from_db(cls, db: str | None, field_names: Collection[str], values: Collection[Any]) -> Self:
        instance = super().from_db(db, field_names, values)
        instance._note_stored()
        return instance

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        from_queryset: Any = None,
    ) -> None:
        names = None if fields is None else list(fields)
        super().refresh_from_db(using, names, from_queryset)
        self._note_stored(names)

    def save_base(self, *args: Any, **kwargs: Any) -> None:
        super().save_base(*args, **kwargs)
        self._note_stored(kwargs.get("update_fields"))

    def _note_stored(self, names: Collection[str] | None = None) -> None:
        self._stored: dict[str, Any] = getattr(self, "_stored", {}) | {
            field.attname: self.__dict__[field.attname]
            for field in self._meta.concrete_fields
            if field.attname in self.__dict__ and (names is None or field.name in names)
        }

    def _do_update(self, base_qs: Any, using: Any, pk_val: Any, values: Any, *args: Any) -> Any:
        # A governed column is written only if it was assigned, and then the database has its say.
        governed = governed_columns(self.lifecycle_definitions(using))
        stored = getattr(self, "_stored", {})
        values = [
            (field, model, value)
            for field, model, value in values
            if field.column not in governed or stored.get(field.attname, ...) != value
        ]
        return super()._do_update(base_qs, using, pk_val, values, *args)


def governed_columns(definitions: list[dict[str, Any]]) -> set[str]:
    """The state and stamp columns, which only transitions should write."""
    states = [state for definition in definitions for state in definition["states"].values()]
    stamps = {stamp for state in states for stamp in state.get("stamps", ())}
    return stamps | {definition["column"] for definition in definitions}
