"""Transitions, buttons and filters for many rows of a model with LifecycleMixin."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, Unpack

from asgiref.sync import sync_to_async
from django.db import models, transaction
from django.db.models.functions import Coalesce

from pgweir.compat.django import forget_rows
from pgweir.contrib.django.definitions import field_of
from pgweir.contrib.django.enforcement import require_in_force
from pgweir.contrib.django.moves import Mover
from pgweir.lifecycles.bulk import BatchOptions
from pgweir.lifecycles.results import SubjectResult, TransitionOption

if TYPE_CHECKING:
    _QuerySet = models.QuerySet[Any]
else:
    _QuerySet = models.QuerySet


class _Recorded(models.Func):
    """A column of weir.subjects. Its arguments are the lifecycle and the row's key."""

    template = """(select weir_s.%(column)s from weir.subjects weir_s
        where (weir_s.lifecycle, weir_s.subject) = (%(expressions)s::text collate "C"))"""


class LifecycleQuerySet(_QuerySet):
    """Use it as `objects = LifecycleQuerySet.as_manager()`."""

    def apply_transition(
        self,
        transition: str,
        *,
        user: Any = None,
        lifecycle: str | None = None,
        atomic: bool = False,
        **options: Unpack[BatchOptions],
    ) -> list[SubjectResult]:
        """Moves up to 10,000 rows, in the queryset's order, and returns a result for each.

        A refused row's result is false, and the others go ahead. With `atomic`, nothing changes
        and a refusal is raised as TransitionDenied.
        """
        alias = self.select_for_update().db  # the database that this queryset would write to
        mover = Mover(self.model, alias, lifecycle, user)
        options.setdefault("actor", mover.actor)
        options["changes"] = mover.by_column(options.get("changes"))
        with transaction.atomic(using=alias):
            keys = [str(key) for key in self.using(alias).values_list(mover.key, flat=True)]
            stored = mover.stored(keys, lock=True)
            rows = {key: stored[key] for key in keys if key in stored}
            results: dict[str, SubjectResult] = {}
            for position, (key, row) in enumerate(rows.items(), start=1):
                if not (denials := mover.denials(row, transition, options)):
                    mover.before(row, transition, mover.state_of(row))
                elif atomic:
                    raise mover.refusal(row, transition, denials, position=position)
                else:
                    results[key] = mover.refused(row, mover.target(transition), denials)
            allowed = [key for key in rows if key not in results]
            batch = mover.lifecycle.apply_many(allowed, transition, atomic=atomic, **options)
            results |= {result.subject: result for result in batch}
            moved = [result.subject for result in batch if result and not result.replayed]
            mover.touch(moved, options.get("changes"))
            for key, row in mover.stored(moved).items():
                mover.after(row, transition, results[key])
        forget_rows(self)
        return [results[key] for key in rows]

    apply_transition.alters_data = True  # type: ignore[attr-defined]
    # Like `delete`, so that moving a whole table takes an explicit `all()`.
    apply_transition.queryset_only = True  # type: ignore[attr-defined]

    async def aapply_transition(self, transition: str, **options: Any) -> list[SubjectResult]:
        """`apply_transition` for async code."""
        return await sync_to_async(self.apply_transition)(transition, **options)

    aapply_transition.alters_data = True  # type: ignore[attr-defined]
    aapply_transition.queryset_only = True  # type: ignore[attr-defined]

    def update(self, **values: Any) -> int:
        require_in_force(self.model, self.select_for_update().db)
        return super().update(**values)

    update.alters_data = True  # type: ignore[attr-defined]

    def buttons(
        self, user: Any = None, lifecycle: str | None = None
    ) -> dict[Any, list[TransitionOption]]:
        """Each row's `buttons`, by primary key. It takes one query beside that for the rows."""
        return Mover(self.model, self.db, lifecycle, user).buttons(list(self))

    async def abuttons(
        self, user: Any = None, lifecycle: str | None = None
    ) -> dict[Any, list[TransitionOption]]:
        """`buttons` for async code."""
        return await sync_to_async(self.buttons)(user, lifecycle)

    def with_status(self, lifecycle: str | None = None) -> Self:
        """Annotates each row with `weir_frozen`, `weir_entered_at` and `weir_expires_at`."""
        return self.annotate(**self._status(lifecycle))

    def frozen(self, frozen: bool = True, *, lifecycle: str | None = None) -> Self:
        """The rows that are frozen now, or with False, the others."""
        return self._where(lifecycle, weir_frozen=frozen)

    def entered_before(self, instant: datetime, *, lifecycle: str | None = None) -> Self:
        """The rows that have been in their present state since before this instant."""
        return self._where(lifecycle, weir_entered_at__lt=instant)

    def expiring_before(self, instant: datetime, *, lifecycle: str | None = None) -> Self:
        """The rows whose stay expires before this instant, overdue ones included."""
        return self._where(lifecycle, weir_expires_at__lt=instant)

    def _where(self, lifecycle: str | None, **condition: object) -> Self:
        return self.alias(**self._status(lifecycle)).filter(**condition)

    def _status(self, lifecycle: str | None) -> dict[str, Any]:
        definition = self.model.lifecycle_definition(self.db, lifecycle)
        key = field_of(self.model, definition["key"]).attname

        def recorded(column: str, kind: Any) -> _Recorded:
            return _Recorded(
                models.Value(definition["name"]), key, column=column, output_field=kind
            )

        return {
            "weir_frozen": Coalesce(recorded("frozen", models.BooleanField()), False),
            "weir_entered_at": recorded("entered_at", models.DateTimeField()),
            "weir_expires_at": recorded("expires_at", models.DateTimeField()),
        }
