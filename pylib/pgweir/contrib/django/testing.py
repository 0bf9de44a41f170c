"""Test helpers for Django."""

from datetime import UTC, datetime
from typing import Any, Self

import psycopg
from django.db import DEFAULT_DB_ALIAS, connections
from psycopg.pq import TransactionStatus

from pgweir import JobRecord, Jobs, clock
from pgweir.contrib.django.jobs import discover_jobs
from pgweir.worker import inline

__all__ = ["Clock", "run_due_jobs"]


def run_due_jobs(jobs: Jobs | None = None) -> list[JobRecord]:
    """Runs the due jobs and tasks that `pgweir_worker` would, or the due ones of `jobs`."""
    discovered = discover_jobs()
    return inline.run_due_jobs(jobs or discovered)


class Clock(clock.Clock):
    """Stops pgweir's time through Django's connection, so it works inside a TestCase too."""

    def __init__(self, alias: str = DEFAULT_DB_ALIAS) -> None:
        self._django = connections[alias]

    @property
    def _connection(self) -> Any:  # type: ignore[override]
        # Django may have reconnected since the last use.
        if self._django.connection is None:
            self._django.ensure_connection()
        return psycopg.Cursor(self._django.connection)

    def __enter__(self) -> Self:
        definition = "select pg_get_functiondef('weir_private.now'::regproc)"
        (self._real,) = self._connection.execute(definition).fetchone()
        self._connection.execute(clock._STOP)
        self.set(datetime.now(UTC).replace(microsecond=0))
        return self

    def __exit__(self, *exception: object) -> None:
        cursor = self._connection
        # An aborted transaction takes no statement, and its rollback restores the time anyway.
        if cursor.connection.info.transaction_status != TransactionStatus.INERROR:
            cursor.execute(f"{self._real}; drop sequence weir_private.test_clock")
