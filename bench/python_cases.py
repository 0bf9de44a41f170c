"""Comparisons with one Python client on each side. A peer is imported only when it is needed."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psycopg

from bench import data
from bench.harness import Bench, Side
from bench.sql_cases import Sides
from pgweir import Jobs, Weir

HITS, RATE_KEYS = 1_000_000, 100
_JOBS_A_SECOND = """
select count(*) / extract(epoch from max(finished_at) - min(finished_at)) from weir.jobs"""
jobs = Jobs()


@jobs.job
async def empty() -> None:
    pass


def _owner(call: int) -> str:
    return f"user:{call % data.OWNERS + 1}"


def _deducting(bench: Bench, weir: Weir) -> Side:
    return bench.looping(lambda call: weir.credits(_owner(call)).deduct(1))


@contextmanager
def bare_call(bench: Bench) -> Sides:
    def bare(call: int) -> Any:
        query = "select * from weir.try_deduct_credits(%s, %s)"
        return connection.execute(query, [_owner(call), 1]).fetchone()

    data.fund(bench)
    with Weir(bench.dsn) as weir, psycopg.connect(bench.dsn, autocommit=True) as connection:
        yield _deducting(bench, weir), bench.looping(bare)


@contextmanager
def django_fsm(bench: Bench) -> Sides:
    from bench.peers.fsm import transitions

    def moves(apply: Callable[[int, str], object]) -> Side:
        return bench.looping(
            lambda call: apply(
                call // 2 * 7919 % (rows // 2) * 2 + 1, ("reopen", "close")[call % 2]
            )
        )

    rows = bench.sized(50_000)
    data.listings(bench, "listings", rows)
    with Weir(bench.dsn) as weir, transitions(bench, rows) as theirs:
        lifecycle = weir.lifecycle("listings")
        yield moves(lambda key, name: lifecycle.subject(key).apply(name)), moves(theirs)


def _spending(bench: Bench, weir: Weir, keys: int, durable: bool) -> Side:
    limits = [weir.rate_limit(f"key:{n}", HITS, "1 second", durable=durable) for n in range(keys)]
    return bench.looping(lambda call: limits[call % keys].spend())


@contextmanager
def pyrate(bench: Bench) -> Sides:
    from bench.peers.pyrate import acquiring

    with Weir(bench.dsn) as weir, acquiring(bench.dsn, HITS) as acquire:
        yield _spending(bench, weir, 1, durable=True), bench.looping(lambda _: acquire())


@contextmanager
def redis_limits(bench: Bench) -> Sides:
    from bench.peers.redis_limits import hitting

    with Weir(bench.dsn) as weir, hitting(HITS) as hit:
        theirs = bench.looping(lambda call: hit(f"key:{call % RATE_KEYS}"))
        yield _spending(bench, weir, RATE_KEYS, durable=False), theirs


def _working(bench: Bench, batch_size: int, count: int = 20_000, grouped: bool = False) -> Side:
    """Jobs a second, from the first that ends to the last, as for the peers."""

    def drain() -> float:
        bench.run("truncate weir_private.jobs")
        with jobs.group(then=empty, using=bench.db) if grouped else nullcontext() as group:
            for _ in range(count // 5000):
                empty.options(group=group).using(bench.db).enqueue_many([{}] * bench.sized(5000))
        bench.run("analyze")
        options = (
            "--until-empty",
            "--log-level=WARNING",
            "--concurrency=500",
            f"--batch-size={batch_size}",
        )
        worker = [sys.executable, "-m", "pgweir", "worker", f"{__name__}:jobs", *options]
        subprocess.run(worker, env=os.environ | {"PGWEIR_DSN": bench.dsn}, check=True, timeout=600)
        return float(bench.run(_JOBS_A_SECOND))

    return drain


@contextmanager
def large_group(bench: Bench) -> Sides:
    yield _working(bench, 100, 100_000, grouped=True), _working(bench, 100, 100_000)
    assert bench.run("select bool_and(status = 'completed') from weir.job_groups")


def pgqueuer(batch_size: int) -> Callable[[Bench], AbstractContextManager[tuple[Side, Side]]]:
    @contextmanager
    def sides(bench: Bench) -> Sides:
        from bench.peers.queues import drain_pgqueuer

        yield (
            _working(bench, batch_size),
            lambda: drain_pgqueuer(bench, 4 * bench.sized(5000), batch_size),
        )

    return sides


@contextmanager
def procrastinate(bench: Bench) -> Sides:
    from bench.peers.queues import drain_procrastinate

    yield _working(bench, 100), lambda: drain_procrastinate(bench, bench.sized(2000))
