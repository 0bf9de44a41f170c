"""Middleware around plain functions, without the queue."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from pgweir import (
    InvalidArgument,
    InvalidJob,
    Jobs,
    JobTimeout,
    LeaseHeld,
    LeaseLost,
    Middleware,
    RateLimited,
    RateLimitExceeded,
    Throttled,
    ThrottlesExceptions,
    Timeout,
    TimeoutNotEnforceable,
    Unavailable,
    UniqueJob,
    WithoutOverlapping,
)
from tests.jobs.support import is_sleeping
from tests.support import wait_until


@pytest.fixture(params=["plain", "async"])
def wrap(request, jobs):
    """Wraps a plain function, or the same as `async def`, and returns something to call."""

    def as_async(middleware, function):
        @jobs.wrap(middleware, name="job")
        async def wrapped(n=0):
            return await asyncio.to_thread(function, n)

        async def main(*arguments):
            async with jobs.async_weir:
                return await wrapped(*arguments)

        return lambda *arguments: asyncio.run(main(*arguments))

    def as_plain(middleware, function):
        return jobs.wrap(middleware, name="job")(lambda n=0: function(n))

    return as_async if request.param == "async" else as_plain


def test_the_first_middleware_is_outermost_and_may_skip(jobs):
    class Trace(Middleware):
        def __init__(self, name):
            self.name = name

        def handle(self, job, call_next):
            return [self.name, call_next() if job.args["go"] else None]

    function = jobs.wrap([Trace("outer"), Trace("inner")])(lambda go=True: "ran")
    assert (function(), function(go=False)) == (["outer", ["inner", "ran"]], ["outer", None])


def test_an_async_function_under_a_plain_decorator_does_not_pass_for_done(jobs):
    async def send():
        pass

    with pytest.raises(InvalidArgument, match="send was never run"):
        jobs.job(name="send")(lambda: send())()


def test_rate_limited(wrap, weir_clock):
    function = wrap([RateLimited(max=1, window=60, key="api_{n}")], str)
    assert (function(1), function(2)) == ("1", "2")
    with pytest.raises(RateLimitExceeded) as refused:
        function(1)
    assert refused.value.retry_at == weir_clock.advance("1 minute")
    assert function(1) == "1"


def test_throttles_counts_only_the_functions_own_exceptions(wrap, db, weir_clock):
    layers = [ThrottlesExceptions(2, 1), RateLimited(max=1, window=1)]
    function = wrap(layers, lambda n: 1 / n)
    for errors in (
        [ZeroDivisionError, RateLimitExceeded],
        [ZeroDivisionError, Throttled, Throttled],
    ):
        weir_clock.advance("1 second")
        for error in errors:
            with pytest.raises(error):
                function(0)
    assert db.value("select failures from weir.breakers") == 2
    weir_clock.advance("1 minute")
    assert function(1) == 1


def test_overlap_skips_or_waits_and_always_releases(wrap, db):
    skipping = wrap([UniqueJob()], lambda n: 1 / n)
    assert wrap([WithoutOverlapping("job")], lambda n: [skipping(1)])() == [None]
    with pytest.raises(LeaseHeld):
        wrap([UniqueJob()], wrap([UniqueJob(wait=True)], str))()
    with pytest.raises(ZeroDivisionError):
        skipping(0)
    assert db.rows("select * from weir.leases") == []


def test_a_key_is_renewed_while_the_function_runs(wrap, db, weir_clock):
    def outlast_the_first_ttl(_):
        for _ in range(4):  # at three renewals to a ttl, this outlasts one on the real clock too
            weir_clock.advance(ttl * 0.9)
            wait_until(lambda: db.value(expiry) == weir_clock.now() + ttl)
        return len(db.rows(expiry))

    ttl, expiry = timedelta(seconds=5), "select expires_at from weir.leases"
    assert wrap([WithoutOverlapping("k", ttl)], outlast_the_first_ttl)() == 1


def test_a_key_that_is_not_to_be_renewed_lapses(wrap, db):
    def outlast_the_key(_):
        return wait_until(lambda: not db.rows("select from weir.leases"))

    assert wrap([WithoutOverlapping("k", 0.3, renew=False)], outlast_the_key)()


def test_a_lost_key_is_reported(wrap, db):
    with pytest.raises(LeaseLost):
        wrap(
            [WithoutOverlapping("k", 0.2)], lambda _: (db.call("break_lease", "k"), time.sleep(0.3))
        )()


def test_a_database_error_is_never_taken_for_busy(tmp_path):
    function = Jobs(f"host={tmp_path.parent}").wrap([UniqueJob()])(lambda: None)
    with pytest.raises(Unavailable):
        function()


@pytest.mark.parametrize(("outer", "inner"), [(0.05, 30), (30, 0.05)])
def test_the_earliest_of_nested_timeouts_wins(jobs, outer, inner):
    def stubborn():
        while True:
            with suppress(Exception):
                time.sleep(30)

    before = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)[0] > 0
    with pytest.raises(JobTimeout, match=r"after 0\.05 seconds"):
        jobs.wrap([Timeout(outer), Timeout(inner)])(stubborn)()
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)[0] > 0) == before


def test_someone_elses_alarm_still_rings(jobs):
    previous = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            jobs.wrap([Timeout(30)])(lambda: time.sleep(30))()
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("how", ["query", "loop"])
def test_an_async_timeout_stops_only_its_own_task(jobs, db, how):
    @jobs.wrap([Timeout(0.2)])
    async def stuck():
        while how == "loop":
            pass
        await jobs.async_weir.run(lambda tx: tx.connection.execute("select pg_sleep(600)"))

    async def main():
        async with jobs.async_weir:
            return await asyncio.gather(asyncio.sleep(0.4, "fine"), stuck(), return_exceptions=True)

    neighbour, error = asyncio.run(main())
    assert (neighbour, type(error)) == ("fine", JobTimeout)
    wait_until(lambda: not is_sleeping(db))


def test_a_timeout_says_so_where_it_cannot_work(jobs):
    with ThreadPoolExecutor() as threads, pytest.raises(TimeoutNotEnforceable):
        threads.submit(jobs.wrap([Timeout(1)])(lambda: None)).result()


def test_mistakes_show_at_registration_or_enqueue(jobs, db):
    def task(supplier_id):
        pass

    with pytest.raises(InvalidJob, match=r"\{supplier\}"):
        jobs.job(middleware=[WithoutOverlapping("import_{supplier}")])(task)
    with pytest.raises(InvalidJob, match="no handle method"):
        jobs.job(middleware=[Middleware()])(task)
    registered = jobs.job(task)
    with pytest.raises(InvalidArgument, match="already"):
        jobs.job(task)
    with pytest.raises(InvalidJob, match="do not fit"):
        registered.enqueue(supplier=7)
    with pytest.raises(InvalidArgument, match="JSON"):
        registered.enqueue_many([{"supplier_id": datetime.now(UTC)}])
    assert db.rows("select from weir.jobs") == []


def test_a_job_is_enqueued_in_the_callers_transaction(jobs, db):
    task = jobs.job(name="task", queue="slow", middleware=[RateLimited(1, 1, "k{n}")])(lambda n: n)

    async def enqueue():
        async with jobs.async_weir:
            await jobs.async_weir.run(lambda tx: task.using(tx).enqueue_async(3))

    with db.transaction(force_rollback=True):
        task.using(db).enqueue(1)
    task.options(priority=4).enqueue_many([{"n": 2}])
    asyncio.run(enqueue())
    assert db.rows("select args, queue, priority, limit_key from weir.jobs order by job_id") == [
        ({"n": 2}, "slow", 4, "rate:k2"),
        ({"n": 3}, "slow", 0, "rate:k3"),
    ]


def test_around_a_real_procrastinate_task(jobs, weir_dsn, db):
    import procrastinate

    app, ran = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=weir_dsn)), []

    @app.task(name="sync")
    @jobs.wrap([WithoutOverlapping("supplier_{n}"), RateLimited(max=2, window=3600)])
    def sync(n):
        ran.append(n)

    async def main():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            for n in range(4):
                await sync.defer_async(n=n)
            await app.run_worker_async(wait=False, install_signal_handlers=False)

    db.call("acquire_lease", "supplier_0", "1 hour")
    asyncio.run(main())
    assert ran == [1, 2]
    assert db.column("select status::text from procrastinate_jobs order by id")[-1] == "failed"
