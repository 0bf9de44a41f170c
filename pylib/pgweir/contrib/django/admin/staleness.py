"""What has happened in rows' lifecycles since a page was drawn.

A page carries the last history id of each row that it shows, and posts that back.
"""

import json
from collections.abc import Iterable
from typing import Any

from django.db import connections, router
from django.http import HttpRequest

from pgweir.contrib.django.admin.inlines import definitions_of, words_for
from pgweir.contrib.django.definitions import field_of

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
            subjects = [str(getattr(row, key)) for row in rows]
            cursor.execute(_LAST_IDS, [definition["name"], subjects])
            seen[definition["name"]] = dict.fromkeys(subjects, 0) | dict(cursor.fetchall())
    return json.dumps(seen)


def news(request: HttpRequest, row: Any, lifecycle: str) -> str:
    """Sentences for the moves and freezes that the posted page did not show, if it had the row."""
    subject = row.subject(lifecycle)
    try:
        seen = int(json.loads(request.POST[SEEN])[lifecycle][subject.key])
    except (KeyError, TypeError, ValueError):
        return ""
    unseen = [e for e in subject.history() if e.history_id > seen and e.kind not in _QUIET_KINDS]
    return " ".join(map(words_for(type(row)).story, reversed(unseen[:5])))
