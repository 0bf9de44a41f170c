"""Where an application declares its jobs."""

import copy
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import update_wrapper, wraps
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from pgweir.client import AsyncWeir, Calls, Transaction, Weir
from pgweir.db.executor import Executor
from pgweir.db.sources import ApplicationDsn
from pgweir.db.values import Duration, document, known_keywords
from pgweir.errors import InvalidArgument
from pgweir.jobs.calls import Enqueued, EnqueueOptions
from pgweir.middleware.pipeline import MiddlewareList, Pipeline, at_least_one, seconds

P = ParamSpec("P")
R = TypeVar("R")


class Jobs:
    """A set of jobs, and the database that holds their queue and their middleware's state.

    It takes a DSN and the keyword arguments of `Weir`. Nothing connects before the first use.
    Under the `weir` test fixture it uses the test's database, whatever its DSN.
    """

    def __init__(self, dsn: str | None = None, **options: Any) -> None:
        self.registered: dict[str, Job[..., Any]] = {}
        self._dsn, self._options = dsn, options
        self.configure()

    def configure(self, dsn: str | None = None, **options: Any) -> None:
        """Changes the database or its options. Call it before the first use, or after `close`."""
        self._dsn = self._dsn if dsn is None else dsn
        self._options |= options
        database = ApplicationDsn(self._dsn) if isinstance(self._dsn, str) else self._dsn
        self.weir = Weir(database, **self._options)
        self.async_weir = AsyncWeir(database, **self._options)

    def close(self) -> None:
        """Closes the plain client's connections. A later call opens new ones."""
        self.weir.close()

    @overload
    def job(self, function: Callable[P, R], /) -> "Job[P, R]": ...
    @overload
    def job(
        self,
        /,
        *,
        name: str | None = ...,
        middleware: MiddlewareList = ...,
        timeout: float | timedelta | None = ...,
        queue: str | None = ...,
        priority: int | None = ...,
        max_attempts: int | None = ...,
        backoff: Duration | None = ...,
    ) -> Callable[[Callable[P, R]], "Job[P, R]"]: ...
    def job(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        middleware: MiddlewareList = (),
        timeout: float | timedelta | None = None,
        **options: Any,
    ) -> Any:
        """Registers a function as a job, by default under its own name.

        `timeout` replaces the worker's default. `backoff` is the wait after the first failure.
        """

        def register(function: Callable[P, R]) -> Job[P, R]:
            pipeline = Pipeline(name or function.__name__, function, middleware)
            if pipeline.name in self.registered:
                raise InvalidArgument(f"there is already a job named {pipeline.name!r}")
            limit = None if timeout is None else seconds("timeout", timeout)
            job: Job[P, R] = Job(self, pipeline, limit).options(**options)
            self.registered[pipeline.name] = job
            return job

        return register if function is None else register(function)

    def wrap(
        self, middleware: MiddlewareList, *, name: str | None = None
    ) -> Callable[[Callable[P, R]], Callable[P, R | None]]:
        """Runs a function through middleware wherever it is called, without the queue.

        A skipped call returns None. `name` is the default key; it defaults to `module.function`.
        """

        def decorate(function: Callable[P, R]) -> Any:
            full_name = name or f"{function.__module__}.{function.__qualname__}"
            pipeline = Pipeline(full_name, function, middleware)

            def run(*args: P.args, **kwargs: P.kwargs) -> Any:
                return pipeline.run(pipeline.context(self, args, kwargs))

            async def run_async(*args: P.args, **kwargs: P.kwargs) -> Any:
                return await run(*args, **kwargs)

            return wraps(function)(run_async if pipeline.is_async else run)

        return decorate


class Job(Generic[P, R]):
    """A registered function. Calling it runs it here and now, through its middleware."""

    def __init__(self, jobs: Jobs, pipeline: Pipeline, timeout: float | None) -> None:
        update_wrapper(self, pipeline.function, updated=())
        self._jobs, self.pipeline, self.timeout = jobs, pipeline, timeout
        self.name = pipeline.name
        self.enqueue_options: EnqueueOptions = {}
        self._connection: object = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.pipeline.run(self.pipeline.context(self._jobs, args, kwargs))
        return result

    def options(self, **options: Unpack[EnqueueOptions]) -> Self:
        """A copy that enqueues with these options."""
        known_keywords(options, EnqueueOptions.__annotations__)
        if (attempts := options.get("max_attempts")) is not None:
            at_least_one("max_attempts", attempts)
        job = copy.copy(self)
        job.enqueue_options = self.enqueue_options | options
        return job

    def using(self, connection: object) -> Self:
        """A copy that enqueues in your transaction: a connection, or the `tx` of `weir.run`."""
        job = copy.copy(self)
        job._connection = (
            connection.connection if isinstance(connection, Transaction) else connection
        )
        return job

    def enqueue(self, *args: P.args, **kwargs: P.kwargs) -> Enqueued:
        """Queues one run with these arguments, which must have a JSON form."""
        return self._client().enqueue(**self._item(args, kwargs))

    async def enqueue_async(self, *args: P.args, **kwargs: P.kwargs) -> Enqueued:
        """`enqueue` for asyncio."""
        weir = self._jobs.async_weir
        client = weir if self._connection is None else weir.using(self._connection)
        return await client.enqueue(**self._item(args, kwargs))

    def enqueue_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[Enqueued]:
        """One job for each mapping of keyword arguments, up to 10,000, in one call."""
        items = [self._item((), kwargs) for kwargs in arguments]
        document([item["args"] for item in items], "args", exact=True)
        return self._client().enqueue_many(items)

    def _client(self) -> Calls[Executor]:
        weir = self._jobs.weir
        return weir if self._connection is None else weir.using(self._connection)

    def _item(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        by_name = self.pipeline.by_name(args, kwargs)
        limit_key = self.pipeline.limit_key(self.pipeline.context(self._jobs, (), by_name))
        return {"job": self.name, "args": by_name, "limit_key": limit_key, **self.enqueue_options}
