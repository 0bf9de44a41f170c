"""Every comparison."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench import (
    crowd_cases as crowd,
    python_cases as python,
    queue_cases as queue,
    scale_cases as scale,
    sql_cases as sql,
    web_cases as web,
    workloads,
)
from bench.harness import Comparison
from bench.workloads import Workload

_not_durable = partial(Comparison, durable=False)
# The work, and how to set it against its floor.
_CALLS: list[tuple[Workload, str, Callable[..., Any]]] = [
    (workloads.METERED, "Deduction with a key and metadata, from a grant", sql.ledger_work),
    (workloads.HOLD_AND_CAPTURE, "Hold and capture on such a bucket", sql.ledger_work),
    (workloads.TRANSFER, "Transfer", partial(sql.ledger_work, writes=2)),
    (workloads.DEDUCTION, "Plain deduction", sql.ledger_work),
    (workloads.PLAIN_PAIR, "Transition into a quota, and out", sql.pair),
    (workloads.RICH_PAIR, "The same with a guard, a ttl, a cost and a job", sql.pair),
]


def _hot(name: str, work: str, usage: crowd.Usage, delay: int = 0) -> Comparison:
    sides = partial(crowd.hot_owner, usage, commit_microseconds=delay)
    return Comparison(name, f"200 tasks, one owner: {work}", "not gathered", sides)


def _beside_redis(name: str, work: str, sides: Any) -> Comparison:
    return _not_durable(name, work, "limits on Redis", sides)


def _growth(name: str, work: str, prepare: scale.Prepare, size: int, small: int) -> Comparison:
    """`work` has a place for the size. A cost that grew with its square would give 0.1 or less."""
    sides = partial(scale.two_sizes, prepare, size, size // small)
    return _not_durable(name, work.format(f"{size:,}"), f"{small:,}", sides)


def _web(name: str, work: str, sides: Any) -> Comparison:
    return Comparison(name, f"Web requests, {work}", "Redis and a balance", sides)


USUAL = [
    _web("web", "1,000 owners", web.in_detail),
    _web("web-hot", "one owner", partial(web.beside_redis, owners=1)),
    _web(
        "web-shared", "one rate for all", partial(web.beside_redis, owners=1000, shares_tokens=True)
    ),
    Comparison("web-plan", "Web requests under a named plan", "limits spelt out", web.by_plan),
    _not_durable("request", "Admission and settlement", "floor", web.beside_floor),
    *(
        _not_durable(workload.name, work, "floor", partial(floor, workload))
        for workload, work, floor in _CALLS
    ),
    _hot("hot-deduct", "deductions", crowd.deduct),
    _beside_redis("many-rates", "200 tasks, 200 rate limits", partial(crowd.rate_limits, 200)),
    _beside_redis("redis", "One caller: rate limit", python.redis_limits),
    Comparison("wrapper", "One caller: deduction", "bare psycopg", python.bare_call),
    Comparison("pgqueuer-100", "Worker, batches of 100", "PgQueuer", python.pgqueuer(100)),
]
"""What a run without names measures."""

_ONE_MILLION = "Deduction and balance at 1,000,000 entries"
_METERED_PAST = "The same after 100,000 holds and grants"
_NEIGHBOUR = "Deduction beside a metered bucket"
_REDEFINING = "Admit and settle while a plan of 100,000 is being defined"

FURTHER = [
    _not_durable("budgets", "Deduction under three budgets", "no budgets", sql.budgets),
    _hot("slow-disk", "deductions, 2 ms commits", crowd.deduct, delay=2000),
    _hot("hot-hold", "hold and capture", crowd.hold_and_capture),
    _hot("hot-admit", "admit and settle", crowd.admit_and_settle),
    _beside_redis("hot-rate", "200 tasks, one rate limit", partial(crowd.rate_limits, 1)),
    Comparison("enqueue", "Enqueue, 32 clients, 5 ms commits", "insert", queue.slow_commit),
    Comparison("start", "An idle worker's start, median", "100 ms", queue.idle_start),
    Comparison("group", "Worker, a group of 100,000", "loose jobs", python.large_group),
    Comparison("schedules", "An idle look at 100,000 schedules", "10", queue.many_schedules),
    _not_durable("transition", "Transition, 50,000 subjects", "floor", sql.transition),
    Comparison("spenders", "Deduction among 10,000 budgets", "10", sql.many_spenders),
    Comparison("idle", "Check after 1,095 idle days", "2 idle days", sql.idle_periods),
    Comparison("long-ledger", _ONE_MILLION, "1,000 entries", sql.long_ledger),
    Comparison("metered-past", _METERED_PAST, "10 of each", sql.long_metered_past),
    _not_durable("metered-neighbour", _NEIGHBOUR, "no such bucket", sql.metered_neighbour),
    Comparison("big-table", "Transition in 5,000,000 rows", "50,000 rows", sql.big_table),
    Comparison("batch", "One hot owner, batches of 100", "single calls", sql.batch),
    Comparison("big-batch", "The same, batches of 1,000", "batches of 100", sql.big_batch),
    _growth("define-plan", "Defining a plan with {} subscribers", scale.defining, 100_000, 10),
    _not_durable("plan-requests", _REDEFINING, "no definition", scale.beside_a_definition),
    _growth("close-books", "Owners closed, of {}", scale.closing, 20_000, 2000),
    _growth(
        "close-long", "Owners closed, with {} entries each", scale.closing_long_ledgers, 1000, 10
    ),
    _growth("movements", "Owners rolled forward, of {}", scale.rolling_forward, 20_000, 2000),
    _growth(
        "movements-long", "Entries rolled forward, of {}", scale.rolling_one_forward, 50_000, 5000
    ),
    _growth("idle-write", "Idle periods stored by one write, of {}", scale.waking, 5000, 500),
    Comparison("fsm", "One caller: transition with a quota", "django-fsm-2", python.django_fsm),
    Comparison("pyrate", "One caller: rate limit", "PyrateLimiter", python.pyrate),
    Comparison("pgqueuer-10", "Worker, batches of 10", "PgQueuer", python.pgqueuer(10)),
    Comparison("procrastinate", "Worker, batches of 100", "Procrastinate", python.procrastinate),
]
"""What `--all` adds, beside the sweep over clients and isolation levels."""

COMPARISONS = USUAL + FURTHER
