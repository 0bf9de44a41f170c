"""A mixin for models whose table has a lifecycle."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Unpack

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router, transaction
from django.db.backends.signals import connection_created
from django.db.models.expressions import DatabaseDefault
from django.utils import timezone

from pgweir.calls.executor import Executor
from pgweir.compat.django_model import HookedModel, Values
from pgweir.contrib.django import admin_models  # noqa: F401 (registers the app's models)
from pgweir.contrib.django.connection import get_weir
from pgweir.contrib.django.definitions import (
    ModelDefinition,
    ModelTransition,
    field_of,
    governed_columns,
)
from pgweir.contrib.django.enforcement import require_in_force
from pgweir.contrib.django.lookup import attached, declarations, definitions_by_table
from pgweir.contrib.django.moves import Mover
from pgweir.contrib.django.querysets import LifecycleQuerySet
from pgweir.contrib.django.refusals import translate_errors, trial, try_write, validate_state
from pgweir.contrib.django.rollbacks import roll_back
from pgweir.lifecycles.definition import Definition
from pgweir.lifecycles.results import TransitionOption, TransitionResult
from pgweir.lifecycles.subject import Audit, RollbackOptions, Subject, TransitionOptions

__all__ = [
    "LifecycleMixin",
    "LifecycleQuerySet",
    "ModelDefinition",
    "ModelTransition",
    "governed_columns",
]

_importing: ContextVar[tuple[Any, ...]] = ContextVar("importing", default=())

connection_created.connect(translate_errors)
for _connection in connections.all(initialized_only=True):
    translate_errors(_connection)


class LifecycleMixin(HookedModel):
    """Applies transitions, and keeps a stale instance from writing its state and stamps back."""

    lifecycles: ClassVar[Sequence[Definition]] = ()
    """The model's definitions, for which `makemigrations` writes the migrations."""
    lifecycle_name: ClassVar[str | None] = None
    """Needed only if the table has several lifecycles."""
    _is_tried_alone = True
    """False while a formset validates it, since that tries all its rows' writes together."""

    class Meta:
        abstract = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._note_stored()

    @classmethod
    def declared_lifecycles(cls) -> list[dict[str, Any]]:
        """The whole documents of `lifecycles`, the parents' included. It runs no query."""
        return [declaration.document for declaration in declarations(cls).values()]

    @classmethod
    def lifecycle_definitions(cls, alias: str) -> list[dict[str, Any]]:
        """Those on this table and its parents': as declared, or else as the database has them."""
        return [found for part in definitions_by_table(cls, alias).values() for found in part]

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

    @classmethod
    @contextmanager
    def importing(cls, using: str | None = None, **audit: Unpack[Audit]) -> Iterator[None]:
        """An atomic block in which rows may be made in any state, and over a quota.

        A new row gets those of its state's stamps that it lacks. It is for factories and data
        loads, and needs the manage level.
        """
        outer = _importing.set((*_importing.get(), cls._meta.concrete_model))
        try:
            with cls._imports(using or router.db_for_write(cls), audit):
                yield
        finally:
            _importing.reset(outer)

    @classmethod
    @contextmanager
    def _imports(cls, alias: str, audit: Audit) -> Iterator[None]:
        with transaction.atomic(using=alias), ExitStack() as imports:
            for part in definitions_by_table(cls, alias):
                for definition in attached(part, alias):
                    lifecycle = get_weir(alias).lifecycle(definition["name"])
                    imports.enter_context(lifecycle.importing(**audit))
            yield

    def subject(self, lifecycle: str | None = None) -> Subject[Executor]:
        """This row, for checks, freezes and history. It knows no permission or condition."""
        mover = self._mover(lifecycle)
        return mover.lifecycle.subject(mover.subject_of(self))

    def buttons(self, user: Any = None, lifecycle: str | None = None) -> list[TransitionOption]:
        """Every way out of the row's state, each with what would deny it to this user now."""
        return self._mover(lifecycle, user).buttons([self])[self.pk]

    def apply_transition(
        self,
        transition: str,
        *,
        user: Any = None,
        lifecycle: str | None = None,
        **options: Unpack[TransitionOptions],
    ) -> TransitionResult:
        """Moves the row and reloads the instance, or raises TransitionDenied.

        `user` is asked for the transition's permission, and is the default `actor`. Rules see the
        stored row, and `changes` may name fields. Unsaved edits stay on the instance, unsaved.
        """
        mover = self._mover(lifecycle, user)
        options.setdefault("actor", mover.actor)
        options["changes"] = mover.by_column(options.get("changes"))
        key = mover.subject_of(self)
        with transaction.atomic(using=mover.alias):
            if old := mover.stored([key], lock=True).get(key):
                if denials := mover.denials(old, transition, options):
                    raise mover.refusal(old, transition, denials)
                mover.before(self, transition, mover.state_of(old))
            result = mover.lifecycle.subject(key).apply(transition, **options)
            self._finish(mover, old, transition, result, options.get("changes"))
        return result

    apply_transition.alters_data = True  # type: ignore[attr-defined]

    def rollback_transition(
        self, *, user: Any = None, lifecycle: str | None = None, **options: Unpack[RollbackOptions]
    ) -> TransitionResult:
        """Undoes the row's last transition and reloads the instance, or raises RollbackDenied.

        `user` needs the permission of each transition that is undone, and is the default `actor`.
        """
        mover = self._mover(lifecycle, user)
        options.setdefault("actor", mover.actor)
        key = mover.subject_of(self)
        with transaction.atomic(using=mover.alias):
            old = mover.stored([key], lock=True).get(key)
            result = roll_back(mover, key, options)
            self._finish(mover, old, None, result, None)
        return result

    rollback_transition.alters_data = True  # type: ignore[attr-defined]

    async def abuttons(
        self, user: Any = None, lifecycle: str | None = None
    ) -> list[TransitionOption]:
        """`buttons` for async code."""
        return await sync_to_async(self.buttons)(user, lifecycle)

    async def aapply_transition(self, transition: str, **options: Any) -> TransitionResult:
        """`apply_transition` for async code."""
        return await sync_to_async(self.apply_transition)(transition, **options)

    async def arollback_transition(self, **options: Any) -> TransitionResult:
        """`rollback_transition` for async code."""
        return await sync_to_async(self.rollback_transition)(**options)

    def _mover(self, lifecycle: str | None, user: Any = None) -> Mover:
        return Mover(type(self), router.db_for_write(type(self), instance=self), lifecycle, user)

    def _finish(
        self,
        mover: Mover,
        old: Any,
        transition: str | None,
        result: TransitionResult,
        changes: Mapping[str, Any] | None,
    ) -> None:
        if not result.replayed:
            mover.touch([mover.subject_of(self)], changes)
        written = governed_columns([mover.definition]) | set(changes or ())
        kept = {
            field.attname: self.__dict__[field.attname]
            for field in self._meta.concrete_fields
            if field.column not in written and self._is_edited(field.attname, old)
        }
        before = dict(self.__dict__)
        self._reload(mover.alias, kept)
        try:
            if not result.replayed:
                mover.after(self, transition, result)
        except BaseException:  # undoes the move, so a later save() must not write any of it
            self.__dict__ = before
            raise

    def _reload(self, alias: str, kept: Mapping[str, Any]) -> None:
        fields = self._meta.concrete_fields
        loaded = [field.attname for field in fields if field.attname in self.__dict__]
        # A protected field of django-fsm takes a value only while the instance has none.
        protected = [field.attname for field in fields if getattr(field, "protected", None)]
        for name in protected:
            self.__dict__.pop(name, None)
        self.refresh_from_db(using=alias, fields={*loaded, *protected} if protected else None)
        for name, value in kept.items():
            if name in protected:
                del self.__dict__[name]
            setattr(self, name, value)

    def _is_edited(self, name: str, old: Any) -> bool:
        if name not in self.__dict__:
            return False
        value = self.__dict__[name]
        # An edit in place changes the noted value too, so only the stored row can show it.
        if isinstance(value, dict | list):
            return bool(value != getattr(old, name, value))
        return bool(value != self._stored.get(name, ...))

    def validate_constraints(self, exclude: Collection[str] | None = None) -> None:
        """Also reports a refused state and a full quota, so that a ModelForm shows them."""
        super().validate_constraints(exclude)
        alias = router.db_for_write(type(self), instance=self)
        for part, definitions in definitions_by_table(type(self), alias).items():
            for definition in definitions:
                validate_state(self, part, definition, alias, exclude or ())
        if self._is_tried_alone:
            with trial(alias):
                try_write(self, alias, exclude or ())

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
        self._prepare_write(kwargs.get("using"), is_fixture=kwargs.get("raw", False))
        super().save_base(*args, **kwargs)
        self._note_stored(kwargs.get("update_fields"))

    def _before_bulk_write(self, names: list[str] | None) -> None:
        self._prepare_write(None, is_fixture=False)
        self._note_stored(names)

    def _prepare_write(self, using: str | None, is_fixture: bool) -> None:
        alias = using or router.db_for_write(type(self), instance=self)
        require_in_force(type(self), alias)
        if self._state.adding and not is_fixture and isinstance(self, _importing.get()):
            for definition in self.lifecycle_definitions(alias):
                self._stamp(definition)

    def _stamp(self, definition: dict[str, Any]) -> None:
        state = getattr(self, field_of(self, definition["column"]).attname)
        for column in definition["states"].get(state, {}).get("stamps", ()):
            if getattr(self, (field := field_of(self, column)).attname) is None:
                setattr(self, field.attname, field.to_python(timezone.now()))

    def _note_stored(self, names: Collection[str] | None = None) -> None:
        self._stored: dict[str, Any] = self.__dict__.get("_stored", {}) | {
            field.attname: self.__dict__[field.attname]
            for field in self._meta.concrete_fields
            if field.attname in self.__dict__
            and (names is None or field.name in names or field.attname in names)
        }

    def _loading_fixture(self, using: str) -> AbstractContextManager[object]:
        # A fixture's rows are in whatever state they were dumped in.
        return self._imports(using, {"reason": "Loaded from a fixture"})

    def _values_to_update(self, model: Any, using: str, values: Values) -> Values:
        # A governed column is written only if it was assigned, and then the database has its say.
        governed = governed_columns(definitions_by_table(type(self), using)[model])
        stored = {} if self._state.adding else self._stored
        return [
            (field, holder, value)
            for field, holder, value in values
            if field.column not in governed or _was_assigned(field, stored, value)
        ]


def _was_assigned(field: Any, stored: Mapping[str, Any], value: object) -> bool:
    noted = stored.get(field.attname, ...)
    # What `bulk_create` left to the database has since come back, unseen.
    if isinstance(noted, DatabaseDefault):
        noted = getattr(noted.expression, "value", value)  # type: ignore[attr-defined]
    return bool(noted != value)
