"""Calls on Django's own connection, and so inside its `atomic()` blocks."""

import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from django.db import Error, transaction

from pgweir.adapters.django_test_case import in_test_case
from pgweir.calls.call import Rows
from pgweir.calls.executor import AsyncExecutor
from pgweir.db import driver
from pgweir.db.links import Link
from pgweir.db.options import Options
from pgweir.db.waiting import entered


class DjangoLink(Link):
    """`django.db.connection`, or one of `django.db.connections`."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.alias: str = connection.alias

    async def driver_connection(self) -> object:
        # Django's cursors take these steps too. Without the first, a dead connection would be kept.
        self._connection.close_if_health_check_failed()
        self._connection.ensure_connection()
        return self._connection.connection

    async def fetch(self, sql: str, arguments: Sequence[object], prepare: bool) -> Rows:
        named = re.sub(r"\$(\d+)", r"%(p\1)s", sql)
        try:
            with (
                self._connection.cursor() as cursor,
                driver.preparing(self._connection.connection, prepare),
            ):
                cursor.execute(named, driver.by_name(driver.untyped(arguments)))
                return driver.as_text([row[0] for row in cursor.fetchall()])
        except (Error, UnicodeEncodeError) as error:
            driver.reraise(error)

    def transaction_if_none(self) -> AbstractAsyncContextManager[object]:
        autocommits = self._connection.get_autocommit()
        return entered(transaction.atomic(self.alias)) if autocommits else nullcontext()

    def own_side(self, options: Options) -> AsyncExecutor | None:
        return in_test_case(self.alias, options)

    async def is_broken(self) -> bool:
        raw = self._connection.connection
        return bool(self._connection.needs_rollback or raw is None or raw.closed)
