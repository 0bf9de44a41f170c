"""Comparisons in which pgbench drives both sides."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count

from bench import data
from bench.harness import Bench, Side
from bench.workloads import Workload, allowances, closed_listings
from pgweir.testing import Clock

Sides = Iterator[tuple[Side, Side]]


def _script(bench: Bench, name: str, operations: int = 1, **variables: object) -> Side:
    return lambda: operations * bench.pgbench(name, None, False, **variables).per_second


@contextmanager
def ledger_work(workload: Workload, bench: Bench, writes: int = 1) -> Sides:
    """Against `writes` floors for each call."""
    variables = workload.prepare(bench)
    data.ledger_floor(bench)
    floor = _script(bench, "deduct_floor", owners=data.OWNERS)
    yield _script(bench, workload.script, workload.calls, **variables), lambda: floor() / writes
    bench.notes["bytes per entry"] = bench.run("""
        select (pg_total_relation_size('weir_private.credit_entries')
                + pg_total_relation_size('weir_private.credit_subtotals')) / count(*)
        from weir.credit_entries""")


@contextmanager
def budgets(bench: Bench) -> Sides:
    capped, free = allowances(bench, "capped:"), allowances(bench, "free:")
    for spender in ("{}", "{team:1}", "{team:1,key:1}"):
        bench.run(f"""select count(*) from generate_series(1, {data.OWNERS}) n,
                      weir.set_budget('capped:' || n, '{spender}', 10000000000)""")
    yield (
        _script(bench, "spender", 1, keys=1, **capped),
        _script(bench, "spender", 1, keys=1, **free),
    )


@contextmanager
def many_spenders(bench: Bench) -> Sides:
    sides = []
    for prefix, keys in (("many:", bench.sized(10_000)), ("few:", 10)):
        variables = allowances(bench, prefix, owners=1)
        bench.run(f"""do $$ begin
            for n in 1 .. {keys} loop
              perform weir.set_budget('{prefix}1', array['team:1', 'key:' || n], 10000000000);
              commit;
            end loop; end $$""")
        sides.append(_script(bench, "spender", 1, keys=keys, **variables))
    yield sides[0], sides[1]


@contextmanager
def idle_periods(bench: Bench) -> Sides:
    """Reads only, since the first write would end the idle time."""
    with Clock(bench.dsn) as clock:
        for owner, days in (("long", 3 * 365), ("short", 2)):
            clock.set(datetime.now(UTC) - timedelta(days=days))
            bench.run("select weir.set_allowance(%s, 100, '1 day', rollover_max => 1000000)", owner)
    yield _script(bench, "check", owner="long"), _script(bench, "check", owner="short")


@contextmanager
def transition(bench: Bench) -> Sides:
    subjects = bench.sized(50_000)
    data.listings(bench, "listings", subjects)
    data.listings_table(bench, "floor_listings", subjects)
    bench.run("create table floor_history (like weir_private.history including all)")
    yield (
        _script(bench, "transition", 2, subjects=subjects, lifecycle="listings"),
        _script(bench, "transition_floor", 2, subjects=subjects),
    )
    bench.notes["bytes per history row"] = bench.run(
        "select pg_total_relation_size('weir_private.history') / count(*) from weir_private.history"
    )


@contextmanager
def pair(workload: Workload, bench: Bench) -> Sides:
    bench.run("""create table floor_history (
                   listing_id bigint, number bigserial, state text, at timestamptz default now(),
                   primary key (listing_id, number))""")
    yield (
        _script(bench, workload.script, workload.calls, **workload.prepare(bench)),
        _script(bench, "pair_floor", 2, **closed_listings(bench, "floor_listings")),
    )
    bench.discard_jobs()


@contextmanager
def long_ledger(bench: Bench) -> Sides:
    def on_a_short_ledger() -> float:
        data.add_history(bench, owner := f"short:{next(rounds)}", 1000)
        return bench.pgbench("deduct_and_read", owner=owner).per_second

    rounds = count()
    data.add_history(bench, "long", bench.sized(1_000_000))
    yield _script(bench, "deduct_and_read", owner="long"), on_a_short_ledger


@contextmanager
def long_metered_past(bench: Bench) -> Sides:
    bench.run("set synchronous_commit = off")
    for owner, times in (("long", bench.sized(100_000)), ("short", 10)):
        bench.run(f"""do $$ begin
            for i in 1 .. {times} loop
              perform weir.add_credits('{owner}', 1, expires_at => now() + interval '1 day');
              perform weir.capture_hold('{owner}', (weir.hold_credits('{owner}', 1)).hold_id);
              commit;
            end loop;
            perform weir.add_credits('{owner}', 10000000000, expires_at => '2999-01-01Z');
            perform weir.hold_credits('{owner}', 1, '1 day');
            end $$""")
    yield (
        _script(bench, "deduct_and_read", owner="long"),
        _script(bench, "deduct_and_read", owner="short"),
    )


@contextmanager
def metered_neighbour(bench: Bench) -> Sides:
    data.fund(bench)
    bench.run(f"""
        select weir.add_credits('metered:' || n, 10000000000),
               weir.add_credits('metered:' || n, 9, bucket => 'plan', expires_at => '2999-01-01Z'),
               weir.hold_credits('metered:' || n, 1, '1 day', 'plan')
        from generate_series(1, {data.OWNERS}) n""")
    yield (
        _script(bench, "deduct", owners=data.OWNERS, prefix="metered:"),
        _script(bench, "deduct", owners=data.OWNERS),
    )


@contextmanager
def big_table(bench: Bench) -> Sides:
    big, small = bench.sized(5_000_000), bench.sized(50_000)
    bench.notes["seconds to attach"] = round(data.listings(bench, "big", big), 3)
    data.listings(bench, "small", small)
    yield (
        _script(bench, "transition", 2, subjects=big, lifecycle="big"),
        _script(bench, "transition", 2, subjects=small, lifecycle="small"),
    )


def _batches(bench: Bench, size: int) -> Side:
    changes = json.dumps([{"owner": "user:1", "amount": -1}] * size)
    return _script(bench, "batch", size, changes=changes)


@contextmanager
def batch(bench: Bench) -> Sides:
    data.fund(bench, 1)
    yield _batches(bench, 100), _script(bench, "deduct", owners=1)


@contextmanager
def big_batch(bench: Bench) -> Sides:
    data.fund(bench, 1)
    yield _batches(bench, 1000), _batches(bench, 100)
