"""Jobs whose queue is in DATABASES, and Django's connections around each run."""

from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, reset_queries

from pgweir.contrib.django.connection import AsyncDjangoWeir, DjangoWeir
from pgweir.jobs.registry import Jobs
from pgweir.middleware.context import JobContext


class DjangoJobs(Jobs):
    """`Jobs` on a database in DATABASES, where `enqueue` joins the open `atomic()`."""

    def __init__(self, alias: str = DEFAULT_DB_ALIAS, **options: Any) -> None:
        self._alias = alias
        super().__init__(**options)

    def configure(self, dsn: str | None = None, **options: Any) -> None:
        """Changes the clients' options. A DSN takes the place of DATABASES."""
        super().configure(dsn, **options)
        if self._dsn is None:
            self.weir = DjangoWeir(self._alias, **self._options)
            self.async_weir = AsyncDjangoWeir(self._alias, **self._options)


jobs = DjangoJobs()
"""The project's jobs, which `manage.py pgweir_worker` runs."""


class FreshConnections:
    """The hook that a worker puts around each job once Django is imported."""

    def __init__(self, job: JobContext) -> None:
        # Jobs that shared a thread would share its connection, and close it under each other.
        self._own_thread = ThreadSensitiveContext()

    def __enter__(self) -> None:
        _close_old_connections()

    def __exit__(self, *exception: object) -> None:
        _close_old_connections()

    async def __aenter__(self) -> None:
        await self._own_thread.__aenter__()  # type: ignore[no-untyped-call]

    async def __aexit__(self, *exception: object) -> None:
        try:
            if settings.configured:
                await sync_to_async(_close_connections)()
        finally:
            await self._own_thread.__aexit__(*exception)  # type: ignore[no-untyped-call]


def _close_old_connections() -> None:
    if settings.configured:
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:  # as it is under a TestCase
                connection.close_if_unusable_or_obsolete()
        reset_queries()


def _close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
