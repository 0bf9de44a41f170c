"""What the change page shows of a row's lifecycle."""

from typing import Any

from django.db import router, transaction
from django.http import HttpRequest

from pgweir.contrib.django.admin.refusals import REFUSALS, explain
from pgweir.contrib.django.admin.steps import as_label, steps_of

_HISTORY_SIZE = 20


def panel(request: HttpRequest, row: Any, lifecycle: str, may_change: bool) -> dict[str, Any]:
    """The template's context for one lifecycle. One that cannot be read says why."""
    shown: dict[str, Any] = {"lifecycle": lifecycle, "may_change": may_change}
    cursor = f"history_{lifecycle}"
    before = request.GET.get(cursor, "")
    try:
        with transaction.atomic(using=router.db_for_write(type(row), instance=row)):
            subject = row.subject(lifecycle)
            shown["status"] = subject.status()
            history = subject.history(
                before=int(before) if before.isdecimal() and len(before) < 19 else None,
                limit=_HISTORY_SIZE + 1,
            )
            if may_change:
                shown["buttons"] = _buttons(request, row, lifecycle, shown["status"].frozen)
    except REFUSALS as error:
        return shown | {"error": explain(error)}
    if len(history) > _HISTORY_SIZE:
        shown["older"] = f"{cursor}={history[_HISTORY_SIZE - 1].history_id}"
    return shown | {"history": history[:_HISTORY_SIZE]}


def _buttons(request: HttpRequest, row: Any, lifecycle: str, frozen: bool) -> list[dict[str, Any]]:
    options = {o.transition: o for o in row.buttons(user=request.user, lifecycle=lifecycle)}
    buttons = []
    for step in steps_of(type(row)).values():
        if step.lifecycle != lifecycle:
            continue
        if step.transition in options:
            option = options[step.transition]
            # The reason is typed after the page is drawn, so the lack of one disables nothing.
            against = [d.message for d in option.denials if d.code != "reason_required"]
            label = as_label(option.transition)
            buttons.append(
                {"name": step.name, "label": label, "to": option.to_state, "against": against}
            )
        elif (plain := step.name.partition(":")[0]) == ("unfreeze" if frozen else "freeze"):
            buttons.append({"name": step.name, "label": as_label(plain), "until": not frozen})
    return buttons
