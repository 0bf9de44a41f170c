"""What the change page shows of a row's lifecycle."""

from functools import cache
from typing import Any

from django.db import connections, router, transaction
from django.http import HttpRequest

from pgweir.contrib.django.admin.inlines import words_for
from pgweir.contrib.django.admin.refusals import REFUSALS, explain
from pgweir.contrib.django.admin.steps import steps_of
from pgweir.contrib.django.keys import may_call
from pgweir.contrib.django.wording import Words, as_label, name_for
from pgweir.lifecycles.results import HistoryEntry

_HISTORY_SIZE = 20


def panel(request: HttpRequest, row: Any, lifecycle: str, may_change: bool) -> dict[str, Any]:
    """The template's context for one lifecycle. One that cannot be read says why."""
    shown: dict[str, Any] = {"lifecycle": lifecycle, "title": as_label(lifecycle)}
    words, cursor = words_for(type(row)), f"history_{lifecycle}"
    before = request.GET.get(cursor, "")
    try:
        with transaction.atomic(using=router.db_for_write(type(row), instance=row)):
            subject = row.subject(lifecycle)
            status = subject.status()
            history = subject.history(
                before=int(before) if before.isdecimal() and len(before) < 19 else None,
                limit=_HISTORY_SIZE + 1,
            )
    except REFUSALS as error:
        return shown | {"error": explain(error, words)}
    if may_change:
        shown |= _controls(request, row, lifecycle, status.frozen, words)
    if len(history) > _HISTORY_SIZE:
        query = request.GET.copy()
        query[cursor] = history[_HISTORY_SIZE - 1].history_id
        shown["older"] = query.urlencode()
    lines = _lines(history[:_HISTORY_SIZE], words)
    return shown | {"status": status, "state": words.label(status.state), "history": lines}


def _lines(history: list[HistoryEntry], words: Words) -> list[list[object]]:
    actor = cache(name_for)
    return [
        [
            entry.created_at,
            words.event(entry),
            *(state and words.label(state) for state in (entry.from_state, entry.to_state)),
            actor(entry.actor) if entry.actor else "The system" if entry.system else None,
            entry.reason,
        ]
        for entry in history
    ]


def _controls(
    request: HttpRequest, row: Any, lifecycle: str, frozen: bool, words: Words
) -> dict[str, Any]:
    """A row whose transitions cannot be judged, as with a negative price, can still be frozen."""
    options, shown = {}, {}
    try:
        with transaction.atomic(using=router.db_for_write(type(row), instance=row)):
            options = {o.transition: o for o in row.buttons(user=request.user, lifecycle=lifecycle)}
    except REFUSALS as error:
        shown["error"] = explain(error, words)
    buttons: list[dict[str, Any]] = []
    toggle = "unfreeze" if frozen else "freeze"
    for step in steps_of(type(row)).values():
        if step.lifecycle != lifecycle:
            continue
        if step.transition in options:
            option = options[step.transition]
            # The reason is typed after the page is drawn, so the lack of one disables nothing.
            against = [
                words.denial(d.details) for d in option.denials if d.code != "reason_required"
            ]
            label, to = as_label(option.transition), words.label(option.to_state)
            buttons.append({"name": step.name, "label": label, "to": to, "against": against})
        elif step.name.partition(":")[0] == toggle and step.is_open_to(request.user, row):
            button = {"name": step.name, "label": as_label(toggle), "until": not frozen}
            if not may_call(connections[row._state.db], f"{toggle}_subject"):
                button["against"] = ["This site's database role may not do this."]
            buttons.append(button)
    return shown | {"buttons": buttons}
