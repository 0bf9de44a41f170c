"""Where an application declares its jobs."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import wraps
from typing import Any, ParamSpec, TypeVar, overload

from pgweir.calls.values import Duration, unfit, wrong_type
from pgweir.client import AsyncWeir, Weir
from pgweir.db.sources import Database, DefaultSource
from pgweir.errors import InvalidArgument
from pgweir.jobs.group_block import JobGroup
from pgweir.jobs.hooks import BurialHook, Hook
from pgweir.jobs.job import Job, PreparedJob, connection_of
from pgweir.middleware.failures import Exceptions, matcher
from pgweir.middleware.pipeline import MiddlewareList, Pipeline, seconds

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound=BurialHook)
H = TypeVar("H", bound=Hook)


class Jobs:
    """A set of jobs, and the database that holds their queue and their middleware's state.

    It takes a DSN, or a function that gives fresh parameters, and the keyword arguments of `Weir`.
    Nothing connects before the first use. Under the `weir` test fixture it uses the test's
    database, whatever its DSN.
    """

    def __init__(self, dsn: Database | None = None, **options: Any) -> None:
        self.registered: dict[str, Job[..., Any]] = {}
        self.schedules: dict[str, dict[str, Any]] = {}
        self.hooks: list[Hook] = []
        self.burial_hooks: list[BurialHook] = []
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

    def on_burial(self, hook: B) -> B:
        """Registers a function for a worker to call with the record of each buried job.

        It runs in the worker's main process, at most once for each burial, whatever the cause.
        """
        self.burial_hooks.append(hook)
        return hook

    def group(
        self,
        *,
        then: Job[..., Any] | PreparedJob | None = None,
        on_failure: Job[..., Any] | PreparedJob | None = None,
        using: object = None,
    ) -> JobGroup:
        """A block whose group takes the jobs that are enqueued with `options(group=...)`.

        `then` is enqueued once the block has ended and they have all succeeded, and `on_failure`
        when the first is buried or cancelled. Give either its arguments with `prepare`. `using` is
        your transaction, as for `Job.using`.
        """
        items = (_item_of("then", then), _item_of("on_failure", on_failure))
        return JobGroup(self, connection_of(using), *items)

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
        max_delay: Duration | None = ...,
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
        max_delay: Duration | None = None,
        **options: Any,
    ) -> Any:
        """Registers a function as a job, by default under its own name.

        `timeout` replaces the worker's default. `backoff` is the wait after the first failure.
        An exception that `retry_on` does not match buries the job at once. With `cron`, the job is
        also enqueued on that schedule; see `Job.periodic`.
        """
        retries = matcher("retry_on", retry_on)
        if cron is None and (time_zone, max_delay) != (None, None):
            raise unfit(
                "max_delay" if time_zone is None else "time_zone", "means nothing without cron"
            )

        def register(function: Callable[P, R]) -> Job[P, R]:
            pipeline = Pipeline(name or function.__name__, function, middleware)
            if pipeline.name in self.registered:
                raise InvalidArgument(f"there is already a job named {pipeline.name!r}")
            limit = None if timeout is None else seconds("timeout", timeout)
            job: Job[P, R] = Job(self, pipeline, limit, retries).options(**options)
            if cron is not None:
                zone = "UTC" if time_zone is None else time_zone
                job.periodic(cron, time_zone=zone, max_delay=max_delay)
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


def _item_of(name: str, job: object) -> Mapping[str, Any] | None:
    if isinstance(job, Job):
        job = job.prepare()
    if job is not None and not isinstance(job, PreparedJob):
        raise wrong_type(name, "a registered job, or what its `prepare` returns", job)
    return job.item if job else None
