"""Denials and history in words for a moderator: names, labels and local times."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from django.apps import apps
from django.db import connections, router
from django.utils import formats, timezone
from django.utils.text import capfirst, get_text_list

from pgweir.contrib.django.definitions import Document, field_named, field_of
from pgweir.contrib.django.keys import row_for
from pgweir.contrib.django.lookup import all_declarations
from pgweir.errors import WeirError
from pgweir.lifecycles.results import Denied, HistoryEntry

# For each name in braces, Words has a private method that takes the denial.
_SENTENCES = {
    "unknown_subject": "It no longer exists.",
    "deleted": "It has been deleted.",
    "unknown_transition": "This step no longer exists.",
    "terminal_state": "It is {state}, which is final.",
    "not_from_current_state": "It is {state}, and this step does not start from there.",
    "stale_version": "It has changed since this page was loaded.",
    "frozen": "It is frozen{until}.",
    "sealed": "It can no longer be changed.",
    "system_only": "Only the system can take this step.",
    "actor_required": "This step needs a signed-in user.",
    "reason_required": "This step needs a reason.",
    "permission_denied": "You do not have permission to do this.",
    "not_yet_available": "It is not available{until}.",
    "deadline_passed": "The deadline was {deadline}.",
    "min_dwell_not_reached": "It must stay as it is{until}.",
    "cooldown_active": "This step was taken too recently; wait{until}.",
    "max_occurrences_reached": "This step has been taken as often as it may be.",
    "rate_limited": "This step has been taken too often; wait{until}.",
    "condition_failed": "{rule}",
    "guard_failed": "{rule}",
    "handler_failed": "The step failed, and nothing was changed.",
    "quota_exceeded": "{quota}",
    "insufficient_credits": "{owner} needs {requested}, and has {available}.",
    "budget_exceeded": "{owner} has no room for {requested} in a budget{until}.",
    "wrong_parent_state": "{parent}",
    "children_not_ready": "{children}",
    "already_passed": "That time has passed.",
    "lock_timeout": "Someone else is changing this; try again.",
    "direct_state_write": "Only a transition can put it in that state.",
}
_EVENTS = {
    "creation": "Created",
    "import": "Imported",
    "expiry": "Expired",
    "rollback": "Undone",
    "override": "Overridden",
    "direct_write": "Edited directly",
    "freeze": "Frozen",
    "unfreeze": "Unfrozen",
    "warning": "Warned of expiry",
}


def as_label(name: str) -> str:
    """A name from a definition, as the start of a sentence."""
    return str(capfirst(name.replace("_", " ").strip()))


def local_time(instant: datetime | str) -> str:
    """In the active time zone and format."""
    moment = datetime.fromisoformat(instant) if isinstance(instant, str) else instant
    return formats.date_format(timezone.localtime(moment), "DATETIME_FORMAT")


def name_for(key: str) -> str:
    """What the instance behind an actor's or an owner's key is called, or else the key."""
    row = row_for(key) if apps.is_installed("pgweir.contrib.django") else None
    return key if row is None else str(row)


class Words:
    """For the lifecycles of one model."""

    def __init__(self, model: Any, definitions: Iterable[Document]) -> None:
        self.model, self._meta = model, model._meta
        fields = [field_of(model, definition["column"]) for definition in definitions]
        self._labels = {str(k): str(label) for field in fields for k, label in field.flatchoices}

    def label(self, state: str) -> str:
        """The state's label among the field's choices, or else its name."""
        return self._labels.get(state) or as_label(state)

    def event(self, entry: HistoryEntry) -> str:
        """What a row of history says happened."""
        if entry.kind == "transition":
            return as_label(entry.transition or "")
        what = _EVENTS.get(entry.kind) or as_label(entry.kind)
        return f"{what}: {as_label(entry.transition or '')}" if entry.kind == "rollback" else what

    def story(self, entry: HistoryEntry) -> str:
        """The same as a sentence, with who and when."""
        moved = entry.to_state and entry.to_state != entry.from_state
        parts = [
            self.event(entry),
            f" by {name_for(entry.actor)}" if entry.actor else "",
            f" on {local_time(entry.created_at)}",
            f", to {self.label(entry.to_state or '')}" if moved else "",
            f" ({entry.reason})" if entry.reason else "",
        ]
        return "".join(parts).rstrip(".") + "."

    def refusal(self, error: WeirError) -> str:
        """The sentences for one of pgweir's errors."""
        if isinstance(error, Denied):
            return " ".join(self.denial(denial.details) for denial in error.denials)
        if error.code in _SENTENCES:
            return self.denial(error.details)
        return f"{capfirst(str(error))}."

    def denial(self, figures: Mapping[str, Any]) -> str:
        """The sentence for a denial, or for the details of a refused write."""
        code = figures["code"]
        if code not in _SENTENCES or ("guard" in figures and code != "guard_failed"):
            return as_label(code) + "."
        return _SENTENCES[code].format_map(_Figures(self, figures)).replace("..", ".")

    def _state(self, figures: Mapping[str, Any]) -> str:
        return f"“{self.label(figures['state'])}”"

    def _until(self, figures: Mapping[str, Any]) -> str:
        return f" until {local_time(figures['retry_at'])}" if figures.get("retry_at") else ""

    def _deadline(self, figures: Mapping[str, Any]) -> str:
        return local_time(figures["deadline"])

    def _rule(self, figures: Mapping[str, Any]) -> str:
        name = figures.get("condition") or figures["guard"].rpartition(".")[2].strip('"')
        if not name.isidentifier() or name == "partial":
            return "One of its conditions is not met."
        return f"The condition “{as_label(name)}” is not met."

    def _owner(self, figures: Mapping[str, Any]) -> str:
        return name_for(figures["owner"])

    def _requested(self, figures: Mapping[str, Any]) -> str:
        return self._amount(-figures["requested"], figures["bucket"])

    def _available(self, figures: Mapping[str, Any]) -> str:
        return self._amount(figures["available"], figures["bucket"])

    def _amount(self, amount: int, bucket: str) -> str:
        with connections[router.db_for_write(self.model)].cursor() as cursor:
            query = "select currency, scale from weir.money_buckets where bucket = %s"
            cursor.execute(query, [bucket])
            currency, scale = cursor.fetchone() or ("credits", 0)
        return f"{formats.number_format(Decimal(amount).scaleb(-scale))} {currency}"

    def _quota(self, figures: Mapping[str, Any]) -> str:
        most = figures["max"]
        rows = self._meta.verbose_name if most == 1 else self._meta.verbose_name_plural
        scope = [self._value(*item) for item in figures["scope"].items()]
        whose = f" for {get_text_list(scope, 'and')}" if scope else ""
        how_many = f"At most {most}" if most else "No" if most == 0 else "No more"
        return f"{how_many} {rows} can be {self._state(figures)}{whose}."

    def _value(self, column: str, value: Any) -> str:
        if (field := field_named(self.model, column)) is None:
            return f"{as_label(column).lower()} {value}"
        if field.is_relation and value is not None:
            rows = field.related_model._base_manager
            value = rows.filter(**{field.target_field.name: value}).first() or value
        elif not isinstance(value, list | dict):
            value = dict(field.flatchoices).get(value, value)
        return f"no {field.verbose_name}" if value is None else f"{field.verbose_name} “{value}”"

    def _parent(self, figures: Mapping[str, Any]) -> str:
        name, label = _relative(figures["parent"])
        if figures["state"] is None:
            return f"It has no {name}."
        wanted = get_text_list([f"“{label(state)}”" for state in figures["required"]])
        return f"Its {name} is “{label(figures['state'])}”, and must be {wanted}."

    def _children(self, figures: Mapping[str, Any]) -> str:
        name, label = _relative(figures["children"])
        wanted = get_text_list([f"“{label(state)}”" for state in figures["required"]])
        others = sum(figures["found"].values())
        return f"Every {name} must be {wanted}, and {others} {'is' if others == 1 else 'are'} not."


class _Figures:
    def __init__(self, words: Words, figures: Mapping[str, Any]) -> None:
        self._words, self._figures = words, figures

    def __getitem__(self, name: str) -> object:
        return getattr(self._words, f"_{name}")(self._figures)


def _relative(lifecycle: str) -> tuple[str, Any]:
    """What another lifecycle's rows are called, and the function that labels their states."""
    for declared in all_declarations():
        if declared.document["name"] == lifecycle:
            return declared.model._meta.verbose_name, Words(
                declared.model, [declared.document]
            ).label
    return as_label(lifecycle).lower(), as_label
