"""What has happened in rows' lifecycles since a page was drawn.

For each row that it shows, a page carries the last history id, and digests of the columns that
transitions read, such as an amount. It posts those back.
"""

import json
from collections.abc import Iterable
from typing import Any

from django.db import connections, router
from django.http import HttpRequest
from django.utils.text import get_text_list

from pgweir.contrib.django.admin.inlines import definitions_of, words_for
from pgweir.contrib.django.admin.merging import digest
from pgweir.contrib.django.definitions import Document, columns_in, field_of

SEEN = "pgweir_seen"
_QUIET_KINDS = {"creation", "expiry_moved", "schedule_failed", "schedule_retried", "warning"}
_LAST_IDS = """
    select subject, max(history_id) from weir.lifecycle_history
    where lifecycle = %s and subject = any (%s) group by subject"""


def seen_now(model: Any, rows: Iterable[Any]) -> str:
    """The value for a page's hidden field."""
    seen = {}
    with connections[router.db_for_write(model)].cursor() as cursor:
        for definition in definitions_of(model):
            key = field_of(model, definition["key"]).attname
            by_subject = {str(getattr(row, key)): row for row in rows}
            cursor.execute(_LAST_IDS, [definition["name"], list(by_subject)])
            last_ids = dict(cursor.fetchall())
            seen[definition["name"]] = {
                subject: [last_ids.get(subject, 0), _digests(row, definition)]
                for subject, row in by_subject.items()
            }
    return json.dumps(seen)


def _digests(row: Any, definition: Document) -> dict[str, str]:
    fields = [field_of(type(row), column) for column in columns_in(definition["transitions"])]
    return {field.name: digest(field.value_from_object(row)) for field in fields}


def _seen(request: HttpRequest, row: Any, lifecycle: str) -> tuple[int, dict[str, str]] | None:
    try:
        last_id, digests = json.loads(request.POST[SEEN])[lifecycle][row.subject(lifecycle).key]
        return int(last_id), dict(digests)
    except (KeyError, TypeError, ValueError):
        return None


def edits(request: HttpRequest, row: Any, lifecycle: str) -> str:
    """A sentence for the columns that transitions read, if the posted page showed other values."""
    _, shown = _seen(request, row, lifecycle) or (0, {})
    now = _digests(row, row.lifecycle_definition(row._state.db, lifecycle))
    changed = [name for name in sorted(now) if shown.get(name, now[name]) != now[name]]
    labels = [row._meta.get_field(name).verbose_name for name in changed]
    return f"Someone changed the {get_text_list(labels, 'and')}." if labels else ""


def news(request: HttpRequest, row: Any, lifecycle: str) -> str:
    """Sentences for the moves and freezes that the posted page did not show, if it had the row."""
    if (seen := _seen(request, row, lifecycle)) is None:
        return ""
    history = row.subject(lifecycle).history()
    unseen = [e for e in history if e.history_id > seen[0] and e.kind not in _QUIET_KINDS]
    return " ".join(map(words_for(type(row)).story, reversed(unseen[:5])))
