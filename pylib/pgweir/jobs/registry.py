"""Where an application declares its jobs."""

import copy
import json
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import timedelta
from functools import update_wrapper, wraps
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from pgweir.calls.arguments import batch
from pgweir.calls.executor import Executor
from pgweir.calls.values import Duration, known_keywords, unfit
from pgweir.client import AsyncWeir, Calls, Transaction, Weir
from pgweir.db.sources import Database, DefaultSource
from pgweir.errors import InvalidArgument
from pgweir.jobs.calls import Enqueued, EnqueueOptions
from pgweir.jobs.conversion import Conversion
from pgweir.jobs.handles import JobHandle
from pgweir.jobs.hooks import Hook
from pgweir.jobs.periodic import Periodic
from pgweir.middleware.context import JobContext
from pgweir.middleware.failures import Exceptions, matcher
from pgweir.middleware.pipeline import MiddlewareList, Pipeline, at_least_one, seconds

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")
H = TypeVar("H", bound=Hook)


class Jobs:
    """A set of jobs, and the database that holds their queue and their middleware's state.

    It takes a DSN, or a function that gives fresh parameters, and the keyword arguments of `Weir`.
    Nothing connects before the first use. Under the `weir` test fixture it uses the test's
    database, whatever its DSN.
    """

    def __init__(self, dsn: Database | None = None, **options: Any) -> None:
        self.registered: dict[str, Job[..., Any]] = {}
        self.schedules: dict[str, Periodic] = {}
        self.hooks: list[Hook] = []
        self._dsn, self._options = dsn, options
        self.configure()

    def configure(self, dsn: Database | None = None, **options: Any) -> None:
        """Changes the database or its options. Call it before the first use, or after `close`."""
        self._dsn = self._dsn if dsn is None else dsn
        self._options |= options
        database = None if self._dsn is None else DefaultSource(self._dsn)
        self.weir = Weir(database, **self._options)
        self.async_weir = AsyncWeir(database, **self._options)

    def close(self) -> None:
        """Closes the plain client's connections. A later call opens new ones."""
        self.weir.close()

    def around_job(self, hook: H) -> H:
        """Registers a hook: it takes a JobContext, and returns a context manager to run the job in.

        Hooks surround the middleware of every queued job, the first outermost. An asynchronous
        context manager is used for `async def` jobs only.
        """
        self.hooks.append(hook)
        return hook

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
        retry_on: Exceptions = ...,
        cron: str | None = ...,
        time_zone: str | None = ...,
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
        retry_on: Exceptions = BaseException,
        cron: str | None = None,
        time_zone: str | None = None,
        **options: Any,
    ) -> Any:
        """Registers a function as a job, by default under its own name.

        `timeout` replaces the worker's default. `backoff` is the wait after the first failure.
        An exception that `retry_on` does not match buries the job at once. With `cron`, the job is
        also enqueued on that schedule; see `Job.periodic`.
        """
        retries = matcher("retry_on", retry_on)
        if time_zone is not None and cron is None:
            raise unfit("time_zone", "means nothing without cron")

        def register(function: Callable[P, R]) -> Job[P, R]:
            pipeline = Pipeline(name or function.__name__, function, middleware)
            if pipeline.name in self.registered:
                raise InvalidArgument(f"there is already a job named {pipeline.name!r}")
            limit = None if timeout is None else seconds("timeout", timeout)
            job: Job[P, R] = Job(self, pipeline, limit, retries).options(**options)
            if cron is not None:
                job.periodic(cron, time_zone="UTC" if time_zone is None else time_zone)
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


class Job(Generic[P, R_co]):
    """A registered function. Calling it runs it here and now, through its middleware."""

    def __init__(
        self,
        jobs: Jobs,
        pipeline: Pipeline,
        timeout: float | None,
        retries: Callable[[BaseException], bool],
    ) -> None:
        update_wrapper(self, pipeline.function, updated=())
        self._jobs, self.pipeline, self.timeout = jobs, pipeline, timeout
        self.name, self.retries = pipeline.name, retries
        self.conversion = Conversion(pipeline.name, pipeline.function)
        self.enqueue_options: EnqueueOptions = {}
        self._connection: object = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        result: R_co = self.pipeline.run(self.pipeline.context(self._jobs, args, kwargs))
        return result

    @property
    def claim_defaults(self) -> dict[str, object]:
        """The options that a worker gives this job if it was enqueued without them."""
        return {name: self.enqueue_options.get(name) for name in ("max_attempts", "backoff")}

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

    @overload
    def enqueue(
        self: "Job[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobHandle[T]: ...
    @overload
    def enqueue(self: "Job[P, T]", /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[T]: ...
    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[Any]:
        """Queues one run. Raises InvalidJob if an argument would not arrive equal."""
        return self._handle(self._client().enqueue(**self._item(args, kwargs)))

    @overload
    async def enqueue_async(
        self: "Job[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue_async(
        self: "Job[P, T]", /, *args: P.args, **kwargs: P.kwargs
    ) -> JobHandle[T]: ...
    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[Any]:
        """`enqueue` for asyncio."""
        weir = self._jobs.async_weir
        client = weir if self._connection is None else weir.using(self._connection)
        return self._handle(await client.enqueue(**self._item(args, kwargs)))

    @overload
    def enqueue_many(
        self: "Job[P, Coroutine[Any, Any, T]]", arguments: Iterable[Mapping[str, Any]]
    ) -> list[JobHandle[T]]: ...
    @overload
    def enqueue_many(
        self: "Job[P, T]", arguments: Iterable[Mapping[str, Any]]
    ) -> list[JobHandle[T]]: ...
    def enqueue_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[JobHandle[Any]]:
        """One job for each mapping of keyword arguments, up to 10,000, in one call."""
        items = [self._item((), kwargs) for kwargs in arguments]
        return [self._handle(enqueued) for enqueued in self._client().enqueue_many(items)]

    @overload
    def handle(self: "Job[P, Coroutine[Any, Any, T]]", job_id: int) -> JobHandle[T]: ...
    @overload
    def handle(self: "Job[P, T]", job_id: int) -> JobHandle[T]: ...
    def handle(self, job_id: int) -> JobHandle[Any]:
        """The handle of a run of this job that was enqueued elsewhere."""
        return self._handle(Enqueued(job_id, created=False))

    def _handle(self, enqueued: Enqueued) -> JobHandle[Any]:
        return JobHandle(enqueued.job_id, enqueued.created, self._jobs, self.conversion, self.name)

    def periodic(
        self,
        cron: str,
        args: Mapping[str, Any] | None = None,
        *,
        time_zone: str = "UTC",
        name: str | None = None,
    ) -> None:
        """Has workers enqueue this job, with its options, once at each tick of a cron expression.

        Call it where the jobs are declared. `name` tells a job's schedules apart, and defaults to
        the job's. Raises InvalidArgument for a bad expression, zone or argument.
        """
        name = self.name if name is None else name
        if name in self._jobs.schedules:
            raise InvalidArgument(f"there is already a schedule named {name!r}; pass another name")
        if self.enqueue_options.get("run_at"):
            raise unfit("run_at", "cannot be set for a periodic job")
        (item,) = json.loads(batch("jobs", [self._item((), args or {})]) or "")
        self._jobs.schedules[name] = Periodic(name, cron, time_zone, item)

    def context(self, args: str) -> JobContext:
        """The context for a run with this JSON text. Raises InvalidJob if it does not fit."""
        return self.pipeline.context(self._jobs, (), self.conversion.decode(args))

    def _client(self) -> Calls[Executor]:
        weir = self._jobs.weir
        return weir if self._connection is None else weir.using(self._connection)

    def _item(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        by_name = self.pipeline.by_name(args, kwargs)
        plain = self.conversion.encode(by_name)
        limit_key = self.pipeline.limit_key(self.pipeline.context(self._jobs, (), by_name))
        return {"job": self.name, "args": plain, "limit_key": limit_key, **self.enqueue_options}
