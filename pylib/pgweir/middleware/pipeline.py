"""A function inside its middleware, the first of which is outermost."""

import inspect
import logging
import math
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import psycopg

from pgweir.calls.executor import at_once, finished, ready
from pgweir.calls.keys import Key, key_text
from pgweir.calls.values import whole
from pgweir.client import Calls
from pgweir.errors import InvalidArgument, WeirError
from pgweir.middleware.context import Clients, JobContext, Limit

CallNext = Callable[[], Any]
"""Runs the rest of the middleware and then the function, and returns the result."""
AsyncCallNext = Callable[[], Awaitable[Any]]
"""The same as CallNext for an `async def` job: await what it returns."""
KeySpec = Key | Callable[..., Key] | None
"""A key, a template such as "import_{supplier_id}", or a function of the job's arguments."""


class InvalidJob(InvalidArgument):
    """The arguments do not fit the function or a key, or would not arrive as they were sent."""

    code = "invalid_job"


class Middleware:
    """Code that runs around a job.

    Write `handle` for plain functions, `handle_async` for `async def` ones, or both.
    """

    def handle(self, job: JobContext, call_next: CallNext) -> Any:
        """Runs around a plain function. Return `call_next()`, or skip the job by not calling it."""
        raise NotImplementedError

    async def handle_async(self, job: JobContext, call_next: AsyncCallNext) -> Any:
        """Runs around an `async def` function. Return `await call_next()`, or skip the job."""
        raise NotImplementedError


class Keyed(Middleware, ABC):
    """Middleware whose state belongs to a key, by default the job's name."""

    def __init__(self, key: KeySpec) -> None:
        self._key = key if key is None or callable(key) else key_text("key", key)

    def handle(self, job: JobContext, call_next: CallNext) -> Any:
        return at_once(self._around(job, job.weir, lambda: ready(call_next())))

    async def handle_async(self, job: JobContext, call_next: AsyncCallNext) -> Any:
        return await self._around(job, job.async_weir, call_next)

    @abstractmethod
    async def _around(self, job: JobContext, weir: Calls[Any], call_next: AsyncCallNext) -> Any:
        """Runs around a function of either kind. `weir` is the client of that kind."""

    def key_for(self, job: JobContext) -> str:
        """The key for this run. Raises InvalidJob if the job's arguments do not make one."""
        if self._key is None:
            return job.name
        try:
            made = self._key(**job.args) if callable(self._key) else self._key.format_map(job.args)
            key = key_text("key", made)
        except Exception as error:
            raise InvalidJob(f"job {job.name}: cannot make its key: {error!r}") from error
        if not 1 <= len(key) <= 250:
            raise InvalidJob(f"job {job.name}: a key must have 1 to 250 characters")
        return key

    def names_in_key(self) -> set[str]:
        """The arguments that the key's template refers to."""
        fields = string.Formatter().parse(self._key) if isinstance(self._key, str) else ()
        return {re.split(r"[.\[]", name)[0] for _, name, _, _ in fields if name is not None}

    def limit(self, key: str) -> Limit | None:
        """What a job with this key waits for when it is turned away; None if it does not wait."""
        return None


MiddlewareList = Sequence[Middleware] | Callable[..., Sequence[Middleware]]
"""A list, or a function that takes the job's arguments by name and returns one."""


def seconds(name: str, value: float | timedelta) -> float:
    """A positive time in seconds. `name` is the argument to blame for any other value."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        raise InvalidArgument(f"{name} must be a positive number of seconds or a timedelta")
    return number


def at_least_one(name: str, value: int) -> int:
    """Returns `value` if it is a positive 64-bit int, or else raises an error about `name`."""
    if whole(name, value) < 1:
        raise InvalidArgument(f"{name} must be at least 1")
    return value


@contextmanager
def best_effort(action: str) -> Iterator[None]:
    """For bookkeeping whose failure must not replace the function's own result or error."""
    try:
        yield
    except (WeirError, psycopg.Error) as error:
        logging.getLogger("pgweir").warning("could not %s: %s", action, error)


class Pipeline:
    """A function inside its middleware. Mistakes that need no arguments to show fail here."""

    def __init__(self, name: str, function: Callable[..., Any], middleware: MiddlewareList) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidJob(f"job {name}: a generator's body would run after its middleware")
        self.name, self.function = name, function
        self.is_async = inspect.iscoroutinefunction(function)
        self._method = "handle_async" if self.is_async else "handle"
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._middleware = middleware if callable(middleware) else self._checked(middleware)

    def _checked(self, layers: Sequence[Middleware]) -> tuple[Middleware, ...]:
        for layer in layers:
            method = getattr(type(layer), self._method, None)
            if method in (None, getattr(Middleware, self._method)):
                raise InvalidJob(f"job {self.name}: {layer!r} has no {self._method} method")
            names = layer.names_in_key() if isinstance(layer, Keyed) and not self._rest else set()
            if missing := names - self._signature.parameters.keys():
                raise InvalidJob(
                    f"job {self.name}: the key of {type(layer).__name__} names "
                    f"{{{min(missing)}}}, which is not one of its arguments"
                )
        return tuple(layers)

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidJob(f"job {self.name}: the arguments do not fit: {error}") from None

    def _flat(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        named = bound.arguments
        rest: dict[str, Any] = named.pop(self._rest, {}) if self._rest else {}
        return named | rest

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, without defaults. Raises InvalidJob if they do not fit."""
        return self._flat(self._bind(args, kwargs))

    def context(
        self, clients: Clients, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> JobContext:
        """The context for one run with these arguments. Raises InvalidJob if they do not fit."""
        bound = self._bind(args, kwargs)
        bound.apply_defaults()
        return JobContext(self.name, self._flat(bound), clients, (args, kwargs))

    def _layers(self, job: JobContext) -> Sequence[Middleware]:
        if callable(self._middleware):
            return self._checked(self._middleware(**job.args))
        return self._middleware

    def limit_key(self, job: JobContext) -> str | None:
        """The `limit_key` to enqueue the job with, or None if it never waits for a limit.

        A job has only one. A rate limit or a breaker tends to hold up more jobs for longer than a
        lease does, so a lease is chosen last.
        """
        keyed = (layer for layer in self._layers(job) if isinstance(layer, Keyed))
        limits = [limit for layer in keyed if (limit := layer.limit(layer.key_for(job)))]
        return min(limits, key=lambda limit: limit.kind == "lease").limit_key if limits else None

    def run(self, job: JobContext) -> Any:
        """The function's result, or for `async def`, something to await for it."""
        args, kwargs = job.call

        def call_function() -> Any:
            job.started = True
            result = self.function(*args, **kwargs)
            return result if self.is_async else finished(result, "make its wrapper `async def` too")

        call_next: CallNext = call_function
        for layer in reversed(self._layers(job)):
            call_next = partial(getattr(layer, self._method), job, call_next)
        return call_next()
