"""Waiting for work, and waiting out a database that is away."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psycopg

from pgweir.errors import LockTimeout, OutcomeUnknown, Unavailable

log = logging.getLogger("pgweir.worker")
PASSING_ERRORS = (Unavailable, OutcomeUnknown, LockTimeout, psycopg.Error)
_OUTAGE_PAUSE_SECONDS = 0.5


async def wait_for(event: asyncio.Event, seconds: float | None = None) -> bool:
    """Returns whether the event was set before the time was up, and leaves it clear."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


@asynccontextmanager
async def outage_tolerated(action: str) -> AsyncIterator[None]:
    """Swallows a database error that may pass, logs it and pauses. Retrying is up to the caller."""
    try:
        yield
    except PASSING_ERRORS as error:
        log.warning("could not %s, and will try again: %s", action, str(error).partition("\n")[0])
        await asyncio.sleep(_OUTAGE_PAUSE_SECONDS)
