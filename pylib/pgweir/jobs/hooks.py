"""What a worker does before and after each job."""

import sys
from collections.abc import Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
)
from typing import Any

from pgweir.jobs.records import JobRecord
from pgweir.middleware.context import JobContext
from pgweir.middleware.pipeline import AsyncCallNext, CallNext

Hook = Callable[[JobContext], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
"""Takes a run's context, and returns a context manager for the run to take place in."""
BurialHook = Callable[[JobRecord], object]
"""Takes the record of a job that has failed for good. It may be an `async def`."""


def run_inside(hooks: Sequence[Hook], job: JobContext, call: CallNext) -> Any:
    """Returns `call()` from inside the hooks. The asynchronous ones are left out."""
    if not (hooks := _with_framework_hooks(hooks)):
        return call()
    with ExitStack() as stack:
        for hook in hooks:
            if isinstance(manager := hook(job), AbstractContextManager):
                stack.enter_context(manager)
        return call()


async def await_inside(hooks: Sequence[Hook], job: JobContext, call: AsyncCallNext) -> Any:
    """Returns `await call()` from inside the hooks."""
    if not (hooks := _with_framework_hooks(hooks)):
        return await call()
    async with AsyncExitStack() as stack:
        for hook in hooks:
            if isinstance(manager := hook(job), AbstractAsyncContextManager):
                await stack.enter_async_context(manager)
            else:
                stack.enter_context(manager)
        return await call()


def _with_framework_hooks(hooks: Sequence[Hook]) -> Sequence[Hook]:
    # Django renews its connections only around requests, so in a worker a dropped one would fail
    # every later job.
    if "django.db" not in sys.modules:
        return hooks
    from pgweir.contrib.django.hooks import FreshConnections

    return [FreshConnections, *hooks]
