"""What Django adds around a move: its own rules, signals and `auto_now`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, replace
from itertools import starmap
from typing import Any

from django.core.exceptions import ValidationError

from pgweir.calls.keys import subject_text
from pgweir.contrib.django import signals
from pgweir.contrib.django.connection import get_weir
from pgweir.contrib.django.definitions import ModelTransition, denial, field_of
from pgweir.contrib.django.lookup import declarations
from pgweir.denials import Denial
from pgweir.lifecycles.results import (
    SubjectResult,
    TransitionDenied,
    TransitionOption,
    TransitionResult,
)


class Mover:
    """One lifecycle of one model on one database, as one user meets it."""

    def __init__(self, model: Any, alias: str, lifecycle: str | None, user: Any = None) -> None:
        self.model, self.alias, self.user = model, alias, user
        self.definition = model.lifecycle_definition(alias, lifecycle)
        self.name: str = self.definition["name"]
        self.key: str = field_of(model, self.definition["key"]).attname
        self.lifecycle = get_weir(alias).lifecycle(self.name)
        self.actor = user if getattr(user, "pk", None) is not None else None
        declaration = declarations(model).get(self.name)
        self._declared = declaration.definition.transitions if declaration else None

    def subject_of(self, row: Any) -> str:
        """The row's key, as text."""
        return subject_text("subject", getattr(row, self.key))

    def state_of(self, row: Any) -> str:
        """The row's state, as the instance has it."""
        state = getattr(row, field_of(self.model, self.definition["column"]).attname)
        return str(state or self.definition["initial"])

    def stored(self, keys: Iterable[Any], *, lock: bool = False) -> dict[str, Any]:
        """Fresh instances, by subject. A lock keeps a condition true until the move is made."""
        rows = self._having(keys).order_by(self.key)
        if lock:
            rows = rows.select_for_update(no_key=True)
        return {self.subject_of(row): row for row in rows}

    def by_column(self, changes: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """`changes` with columns for the names of fields, and keys for related instances."""

        def column(name: str, value: Any) -> tuple[str, Any]:
            fields = self.model._meta.concrete_fields
            found = [
                f
                for part in ("column", "name", "attname")
                for f in fields
                if getattr(f, part) == name
            ]
            if found and found[0].is_relation and isinstance(value, found[0].related_model):
                value = getattr(value, found[0].target_field.attname)
            return found[0].column if found else name, value

        return dict(starmap(column, changes.items())) if isinstance(changes, Mapping) else changes

    def _changed(self, row: Any, changes: Any) -> Any:
        row = copy(row)
        for field in self.model._meta.concrete_fields:
            if field.column in (changes or ()):
                with suppress(ValidationError):  # The database says what is wrong with the value.
                    setattr(row, field.attname, field.to_python(changes[field.column]))
        return row

    def denials(
        self, row: Any, transition: str, options: Mapping[str, Any], *, conditions: bool = True
    ) -> list[Denial]:
        """What the permission has against the row, and the conditions as `changes` leave it."""
        if self._declared is None:
            return []
        rules = self._declared.get(transition)
        # During a deploy the database may know it all the same, under rules that this code lacks.
        if rules is None:
            return [denial("unknown_transition", f"there is no transition {transition!r}")]
        if not isinstance(rules, ModelTransition):
            return []
        changed = self._changed(row, options["changes"]) if options.get("changes") else row
        return [
            *(() if options.get("system") else rules.permission_denials(row, self.user)),
            *(rules.condition_denials(changed, self.state_of(row)) if conditions else ()),
        ]

    def restricts(self, transition: str) -> bool:
        """Whether the model may keep some user from making this move."""
        if self._declared is None:
            return False
        rules = self._declared.get(transition)
        return rules is None or getattr(rules, "permission", None) is not None

    def explain(
        self, row: Any, action: str, to_state: str | None, denials: list[Denial], **more: int
    ) -> tuple[str, dict[str, Any]]:
        """The message and the details of a refusal, as the database would give them."""
        subject, causes = self.subject_of(row), "; ".join(each.message for each in denials)
        details = asdict(self.refused(row, to_state, denials)) | more
        details["denials"] = [each.details for each in denials]
        return f"cannot {action} {self.name} {subject!r}: {causes}", details

    def refusal(
        self, row: Any, transition: str, denials: list[Denial], **more: int
    ) -> TransitionDenied:
        """The exception for these denials."""
        action, target = f"apply {transition!r} to", self.target(transition)
        return TransitionDenied(*self.explain(row, action, target, denials, **more))

    def refused(self, row: Any, to_state: str | None, denials: list[Denial]) -> SubjectResult:
        """The result of a row that these denials kept from the database."""
        return SubjectResult(
            ok=False,
            from_state=self.state_of(row),
            to_state=to_state,
            version=None,
            history_id=None,
            replayed=False,
            denials=denials,
            retry_at=None,
            subject=self.subject_of(row),
        )

    def buttons(self, rows: Sequence[Any]) -> dict[Any, list[TransitionOption]]:
        """Each row's ways out of its state, by primary key, in one query."""
        found = self.lifecycle.transitions(map(self.subject_of, rows), actor=self.actor)
        return {
            row.pk: [self._button(row, option) for option in found[self.subject_of(row)]]
            for row in rows
        }

    def touch(self, keys: Iterable[Any], changes: Mapping[str, Any] | None) -> None:
        """Sets the `auto_now` fields of rows that have moved, unless `changes` did."""
        # A statement of its own, since a time among `changes` would make each replay a conflict.
        fields = [
            field
            for field in self.model._meta.concrete_fields
            if getattr(field, "auto_now", False) and field.column not in (changes or ())
        ]
        if fields:
            blank = self.model()
            self._having(keys).update(**{f.attname: f.pre_save(blank, False) for f in fields})

    def before(self, row: Any, transition: str, source: str) -> None:
        """Sends `pre_transition`, unless there is no such transition."""
        if target := self.target(transition):
            self._send(signals.pre_transition, row, name=transition, source=source, target=target)

    def after(self, row: Any, transition: str | None, result: TransitionResult) -> None:
        """Sends `post_transition`, or without a transition, `post_rollback`."""
        move = {"source": result.from_state, "target": result.to_state, "result": result}
        if transition is None:
            self._send(signals.post_rollback, row, **move)
        else:
            self._send(signals.post_transition, row, name=transition, **move)

    def _send(self, signal: Any, row: Any, **move: object) -> None:
        signal.send(self.model, instance=row, lifecycle=self.name, user=self.user, **move)

    def _button(self, row: Any, option: TransitionOption) -> TransitionOption:
        if denials := self.denials(row, option.transition, {}):
            return replace(option, ok=False, denials=denials + option.denials, retry_at=None)
        return option

    def target(self, transition: str) -> str | None:
        """The state that the transition leads to, if there is such a transition."""
        target: str | None = self.definition["transitions"].get(transition, {}).get("to")
        return target

    def _having(self, keys: Iterable[Any]) -> Any:
        return self.model._base_manager.using(self.alias).filter(**{f"{self.key}__in": list(keys)})
