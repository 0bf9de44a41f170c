"""Treats Django's connections around a job as Django does around a request."""

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.db import connections, reset_queries

from pgweir.contrib.django.tenants import tenant_of
from pgweir.middleware.context import JobContext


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
                if tenant_of(connection):  # One job's tenant must not be the next one's.
                    connection.set_schema_to_public()  # type: ignore[attr-defined]
        reset_queries()


def _close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
