"""The private names of Django that pgweir uses. Those of a model are in `django_model`.

`_meta`, `_state` and `_base_manager` are not among them, since Django documents those.
"""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from django.db.migrations.autodetector import MigrationAutodetector

Changes = dict[str, list[Any]]
"""The new migrations of each app."""


def add_to_every_autodetector(add_changes: Callable[[Changes, Any, Any], None]) -> None:
    """Has `add_changes(changes, graph, state)` called before the new migrations are named.

    Libraries replace the commands' autodetector with subclasses of their own, and drop any other's.
    So this changes the class that they all start from.
    """
    base: Any = MigrationAutodetector
    detect = getattr(base._detect_changes, "__wrapped__", base._detect_changes)

    @wraps(detect)
    def detect_more(self: Any, convert_apps: Any = None, graph: Any = None) -> Changes:
        changes: Changes = detect(self, convert_apps, graph)
        if graph is not None:
            add_changes(changes, graph, self.to_state)
        return changes

    base._detect_changes = detect_more


def is_testing() -> bool:
    """Whether Django's test runner, or pytest-django, has set up the test environment."""
    utilities = sys.modules.get("django.test.utils")
    return utilities is not None and hasattr(utilities._TestState, "saved_data")


def is_in_test_case(connection: Any) -> bool:
    """Whether the connection holds the transaction of a running TestCase."""
    return any(block._from_testcase for block in connection.atomic_blocks)


def savepoints_of_test(connection: Any) -> Iterator[str]:
    """The savepoints of the `atomic()` blocks that a test has open inside its TestCase's."""
    for block, name in zip(
        connection.atomic_blocks[::-1], connection.savepoint_ids[::-1], strict=False
    ):
        if block._from_testcase:
            return
        if name:
            yield name


def call_on_close(response: Any, callback: Callable[[], object]) -> None:
    """Has the response call this when it is closed, after it has closed its content."""
    response._resource_closers.append(callback)


def forget_rows(queryset: Any) -> None:
    """Makes the queryset read its rows again, as `update()` does."""
    queryset._result_cache = None


def insert(queryset: Any, row: Any, fields: list[Any]) -> None:
    """Inserts these fields as they are, with no signals, and into no parent's table."""
    queryset._insert([row], fields=fields, raw=True)


def delete(queryset: Any) -> None:
    """Deletes the rows with no signals, and nothing that refers to them."""
    queryset._raw_delete(queryset.db)


def admin_sites() -> list[Any]:
    """Every AdminSite that the project has made."""
    from django.contrib.admin.sites import all_sites  # Only system checks need the admin loaded.

    return list(all_sites)
