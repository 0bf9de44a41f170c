"""The jobs that the worker tests run."""

import ctypes
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime

from pgweir import (
    Defer,
    Jobs,
    Middleware,
    RateLimited,
    ThrottlesExceptions,
    Timeout,
    WithoutOverlapping,
)

jobs = Jobs(pool_size=2)


def sql(query, *arguments):
    return jobs.weir.run(lambda tx: tx.connection.execute(query, arguments).fetchall())


@contextmanager
def recorded(job, n):
    insert = "insert into runs values (%s, %s, %s, %s) returning id"
    ((run,),) = sql(insert, job, n, os.getpid(), datetime.now(UTC))
    yield
    sql("update runs set ended = %s where id = %s returning id", datetime.now(UTC), run)


def may_go():
    """A test signals its jobs by creating the table `go`."""
    return sql("select to_regclass('go')")[0][0]


def wait_for_go():
    while not may_go():
        time.sleep(0.02)


for name in ("fetch", "push"):

    @jobs.job(name=name, middleware=[RateLimited(max=10, window=1, key="api")])
    def call_api(n, name=name):
        with recorded(name, n):
            pass


@jobs.job(max_attempts=1, middleware=[RateLimited(max=1, window=1)])
def fragile(n):
    pass


@jobs.job(middleware=[RateLimited(max=1, window=3600, key="tenant_{tenant}")])
def per_tenant(tenant):
    with recorded("per_tenant", tenant):
        pass


@jobs.job(middleware=[WithoutOverlapping(key="import_{n}")])
def exclusive(n):
    with recorded("exclusive", n):
        wait_for_go()


@jobs.job(middleware=lambda n, slots: [WithoutOverlapping(key="pool", wait=True, slots=slots)])
def pooled(n, slots):
    with recorded("pooled", n):
        while sql("select count(*) from runs")[0][0] < slots:  # the first ones fill every slot
            time.sleep(0.02)
        time.sleep(0.005 * slots**2)


@jobs.job(backoff="1 hour", middleware=[ThrottlesExceptions(max_attempts=3, decay_minutes=10)])
def flaky(n):
    with recorded("flaky", n):
        if not may_go():
            raise ConnectionError("the service is down")


def hang(how):
    if how == "sleep":
        time.sleep(600)
    elif how == "loop":
        while True:
            pass
    elif how == "socket":
        silent, _other_end = socket.socketpair()
        silent.recv(1)
    elif how == "c":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        ctypes.PyDLL(None).sleep(600)  # keeps the GIL too
    elif how == "query":
        sql("select pg_sleep(600)")


jobs.job(max_attempts=1, middleware=[Timeout(seconds=1)])(hang)


@jobs.job(max_attempts=2, backoff="0.01 seconds")
def misbehave(how):
    if how == "crash":
        os._exit(3)
    elif how == "exit":
        sys.exit(0)
    elif how == "kill worker":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    elif how == "defer for ever":
        raise Defer.until(datetime.max.replace(tzinfo=UTC))
    raise ValueError("unstorable \0 \ud800")


@jobs.job
def empty():
    pass


@jobs.job(middleware=[WithoutOverlapping(key="stuck")])
def stuck(how):
    if how == "c":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    with recorded("stuck", 0):
        hang(how)


class CountsToAThousand(Middleware):
    def handle(self, job, call_next):
        for n in range(1, 1001):
            job.supervisor.progress(job.job_id, {"done": n})
        call_next()
        job.supervisor.progress(job.job_id, "é")


jobs.job(name="counts", middleware=[CountsToAThousand()])(wait_for_go)
