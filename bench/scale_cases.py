"""How plans and the books grow with subscribers, owners, entries and idle periods."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

from bench import data
from bench.harness import Bench, Side, new_bench
from bench.memory import noting_peak
from bench.sql_cases import Sides
from pgweir.db.dsn import connect
from pgweir.testing import Clock

Prepare = Callable[[Bench, Clock, int], Side]
"""Fills a database to a size, and returns the side that works on it."""
_MONTH, _PLENTY = timedelta(days=31), 10**9
_DEFINE = "select weir.define_plan(%s, 'keep_usage')"
_MOVEMENTS = "select count(*) from weir.credit_movements('2000-01-01Z', '2999-01-01Z')"
_WARM_UP = "select from weir.credit_movements('2000-01-01Z', '2001-01-01Z', owner => 'user:1')"


def _plan(revision: int) -> str:
    """Each revision changes all the limits. Rollover makes every renewal write entries."""
    most = _PLENTY + revision
    plan = {
        "name": "pro",
        "allowances": {"default": {"amount": most, "rollover_max": 1000 * _PLENTY}},
        "budgets": [{"max": most}],
        "rates": {"tokens": {"max_hits": most, "per": "1 second"}},
        "slots": {"streams": {"max": 1000 + revision % 2}},
    }
    return json.dumps(plan)


def _subscribe(bench: Bench, owners: int, spends: int = 0) -> None:
    """Puts `user:1` and so on on the plan, each with this many deductions."""
    bench.run(_DEFINE, _plan(0))
    bench.run("select weir.subscribe('user:1', 'pro')")
    for start in range(0, spends, 1000):
        changes = [{"owner": "user:1", "amount": -1}] * min(spends - start, 1000)
        bench.run("select count(*) from weir.modify_credits_batch(%s)", json.dumps(changes))
    data.copy_first_owner(bench, owners)


@contextmanager
def _sized(prepare: Prepare, bench: Bench, size: int) -> Iterator[Side]:
    with Clock(bench.dsn) as clock:
        side = prepare(bench, clock, size)
        bench.run("vacuum analyze")
        yield side


@contextmanager
def two_sizes(prepare: Prepare, size: int, smaller_by: int, bench: Bench) -> Sides:
    """The same work at two sizes, in two databases so that a scan of a whole table shows."""
    large = bench.sized(size)
    with (
        new_bench(bench.options, durable=False) as other,
        _sized(prepare, bench, large) as ours,
        _sized(prepare, other, max(large // smaller_by, 1)) as theirs,
    ):
        yield ours, theirs
    bench.notes |= {f"{name}, on the other side": value for name, value in other.notes.items()}


def _per_second(bench: Bench, units: int, statement: str, *arguments: object) -> float:
    """Times one statement on a new backend, and notes that backend's peak memory."""
    with connect(bench.dsn) as db, noting_peak(bench, db):
        db.execute(_WARM_UP)
        start = time.perf_counter()
        db.execute(statement.encode(), arguments)
        return units / (time.perf_counter() - start)


def defining(bench: Bench, _: Clock, subscribers: int) -> Side:
    """Definitions a second, each with new terms."""
    _subscribe(bench, subscribers)
    return bench.looping(lambda call: bench.run(_DEFINE, _plan(call + 1)))


@contextmanager
def beside_a_definition(bench: Bench) -> Sides:
    """The definition stays uncommitted, so a request that waited for it would fail the run."""

    def requests_beside(statement: str, *arguments: object) -> float:
        with connect(bench.dsn) as db, db.transaction(force_rollback=True):
            db.execute(statement.encode(), arguments)
            return bench.pgbench("planned_request", owners=subscribers).per_second

    _subscribe(bench, subscribers := bench.sized(100_000))
    bench.set_default("lock_timeout", "5s")
    yield (
        lambda: requests_beside(_DEFINE, _plan(1)),
        lambda: requests_beside("select txid_current()"),
    )


def closing(bench: Bench, clock: Clock, owners: int, spends: int = 10) -> Side:
    """Owners a second. Each turn closes one more month, with a renewal due for every owner."""
    clock.advance(-(bench.options.rounds + 1) * _MONTH)
    _subscribe(bench, owners, spends)
    return lambda: _per_second(bench, owners, "call weir.close_books(%s)", clock.advance(_MONTH))


def closing_long_ledgers(bench: Bench, clock: Clock, spends: int) -> Side:
    """The same for 200 owners, by the length of their ledgers."""
    return closing(bench, clock, 200, spends)


def rolling_forward(bench: Bench, _: Clock, owners: int) -> Side:
    """Owners a second, with ten deductions each."""
    _subscribe(bench, owners, spends=10)
    return lambda: _per_second(bench, owners, _MOVEMENTS)


def rolling_one_forward(bench: Bench, _: Clock, spends: int) -> Side:
    """Entries a second, all of one owner."""
    _subscribe(bench, 1, spends)
    return lambda: _per_second(bench, spends, _MOVEMENTS)


def waking(bench: Bench, clock: Clock, periods: int) -> Side:
    """Idle periods a second that a first write stores. Each turn has an owner of its own."""
    turns = count()

    def side() -> float:
        owner = f"idle:{next(turns)}"
        clock.advance(timedelta(hours=-periods))
        bench.run("select weir.set_allowance(%s, 10, '1 hour', rollover_max => 1000000)", owner)
        clock.advance(timedelta(hours=periods))
        start = time.perf_counter()
        bench.run("select weir.deduct_credits(%s, 1)", owner)
        return periods / (time.perf_counter() - start)

    return side
