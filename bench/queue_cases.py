"""What the queue costs those who enqueue, and how soon it answers them."""

import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median

from bench.harness import Bench
from bench.sql_cases import Sides
from pgweir import Jobs, Weir

CLIENTS = 32
TARGET_DELAY_SECONDS = 0.1
jobs = Jobs()


@jobs.job
async def clock() -> float:
    return time.time()


@contextmanager
def slow_commit(bench: Bench) -> Sides:
    """Each flush waits 5 ms, as for a synchronous replica, so commits must share it to keep up."""
    bench.set_default("commit_delay", "5000")
    bench.set_default("commit_siblings", "0")
    bench.run("create table floor_jobs (job_id bigserial primary key, job text, args jsonb)")
    yield (
        lambda: bench.pgbench("enqueue", CLIENTS).per_second,
        lambda: bench.pgbench("enqueue_floor", CLIENTS).per_second,
    )
    bench.discard_jobs()


@contextmanager
def many_schedules(bench: Bench) -> Sides:
    """The call that an idle worker makes each second, which is all that schedules cost it."""

    def among(count: int) -> float:
        bench.run("truncate weir_private.periodic_jobs")
        bench.run(f"""
            select count(weir.set_periodic_job(n::text, 'clock', '@yearly'))
            from generate_series(1, {count}) n""")
        return bench.looping(lambda _: bench.run("select weir.tick_periodic_jobs()"))()

    yield lambda: among(bench.sized(100_000)), lambda: among(10)


@contextmanager
def idle_start(bench: Bench) -> Sides:
    """Each side is one over a delay: the median from an enqueue to the start, and the target."""

    def delay() -> float:
        time.sleep(random.uniform(0.1, 0.3))  # so that enqueues do not keep step with the polling
        sent = time.time()
        job_id = weir.enqueue("clock").job_id
        return float(weir.wait_for_job(job_id, timeout=60).result) - sent

    def ours() -> float:
        seconds = median(delay() for _ in range(5 * bench.options.seconds))
        bench.notes["median ms in the last turn"] = round(seconds * 1000)
        return 1 / seconds

    command = [sys.executable, "-m", "pgweir", "worker", f"{__name__}:jobs", "--log-level=WARNING"]
    environment = os.environ | {"PGWEIR_DSN": bench.dsn}
    with Weir(bench.dsn) as weir, subprocess.Popen(command, env=environment) as worker:
        try:
            yield ours, lambda: 1 / TARGET_DELAY_SECONDS
        finally:
            worker.terminate()
