"""Every comparison, with its target."""

from dataclasses import replace
from functools import partial

from bench import python_cases as python
from bench import queue_cases as queue
from bench import sql_cases as sql
from bench.harness import Comparison
from bench.workloads import HOLD_AND_CAPTURE, METERED, PLAIN_PAIR, RICH_PAIR, TRANSFER


def _without_and_with_the_disk(comparison: Comparison) -> list[Comparison]:
    durable = replace(comparison, name=f"{comparison.name}-durable", target=None)
    return [replace(comparison, durable=False), durable]


COMPARISONS = [
    *(
        Comparison(w.name, work, "floor", None, partial(sql.ledger_work, w, writes), durable=False)
        for w, writes, work in [
            (METERED, 1, "Deduction with a key and metadata, from a grant"),
            (HOLD_AND_CAPTURE, 1, "Hold and capture on such a bucket"),
            (TRANSFER, 2, "Transfer"),
        ]
    ),
    Comparison(
        "budgets", "Deduction under three budgets", "no budgets", 0.7, sql.budgets, durable=False
    ),
    Comparison("spenders", "Deduction among 10,000 budgets", "10", 0.9, sql.many_spenders),
    Comparison("idle", "Check after 1,095 idle days", "2 idle days", 0.9, sql.idle_periods),
    *_without_and_with_the_disk(
        Comparison("deduct", "Deduction, 1,000 owners", "floor", 0.45, sql.deduct)
    ),
    *_without_and_with_the_disk(
        Comparison("transition", "Transition, 50,000 subjects", "floor", 0.30, sql.transition)
    ),
    *(
        Comparison(pair.name, work, "floor", None, partial(sql.pair, pair), durable=False)
        for pair, work in [
            (PLAIN_PAIR, "Transition into a quota, and out"),
            (RICH_PAIR, "The same with a guard, a ttl, a cost and a job"),
        ]
    ),
    Comparison(
        "long-ledger",
        "Deduction and balance at 1,000,000 entries",
        "1,000 entries",
        0.9,
        sql.long_ledger,
    ),
    Comparison(
        "metered-past",
        "The same after 100,000 holds and grants",
        "10 of each",
        None,
        sql.long_metered_past,
    ),
    Comparison(
        "metered-neighbour",
        "Deduction beside a metered bucket",
        "no such bucket",
        0.9,
        sql.metered_neighbour,
        durable=False,
    ),
    Comparison("big-table", "Transition in 5,000,000 rows", "50,000 rows", 0.7, sql.big_table),
    Comparison("batch", "One hot owner, batches of 100", "single calls", 15, sql.batch),
    Comparison(
        "big-batch", "One hot owner, batches of 1,000", "batches of 100", None, sql.big_batch
    ),
    Comparison(
        "usual", "Python deduction, 300 entries", "lock, read, insert", 7, python.usual_deduction
    ),
    Comparison("wrapper", "Python deduction", "bare psycopg", 0.8, python.bare_call),
    Comparison("fsm", "Python transition with a quota", "django-fsm-2", 3, python.django_fsm),
    Comparison("pyrate", "Python rate limit", "PyrateLimiter", 3, python.pyrate),
    Comparison(
        "redis", "Python rate limit", "limits on Redis", 1, python.redis_limits, durable=False
    ),
    Comparison("enqueue", "Enqueue, 32 clients, 5 ms commit", "insert", 0.7, queue.slow_commit),
    Comparison("start", "An idle worker's start, median", "100 ms", 1, queue.idle_start),
    Comparison("pgqueuer-10", "Worker, batches of 10", "PgQueuer", 1, python.pgqueuer(10)),
    Comparison("pgqueuer-100", "Worker, batches of 100", "PgQueuer", 1, python.pgqueuer(100)),
    Comparison(
        "procrastinate", "Worker, batches of 100", "Procrastinate", 15, python.procrastinate
    ),
]
