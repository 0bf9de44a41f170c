"""How deductions and transitions behave as the load changes."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from bench import data
from bench.harness import Load, Options, new_bench
from pgweir.db.dsn import connect
from pgweir.db.options import ISOLATION_LEVELS


@dataclass(frozen=True)
class Point:
    work: str
    hot: bool
    clients: int
    isolation: str
    old_snapshot: bool = False


def points(options: Options) -> list[Point]:
    usual = [
        Point(work, hot, options.clients, options.isolation)
        for work in ("deduct", "transition")
        for hot in (False, True)
    ]
    return list(
        dict.fromkeys(
            varied
            for point in usual
            for varied in (
                *(replace(point, clients=clients) for clients in (1, 2, 8, 32, 64)),
                *(replace(point, isolation=level) for level in ISOLATION_LEVELS),
                replace(point, old_snapshot=True),
            )
        )
    )


def measure(point: Point, options: Options) -> Load:
    """Rates are calls a second. A transition's latency is that of a reopen and a close."""
    options = replace(options, clients=point.clients, isolation=point.isolation)
    with new_bench(options, durable=False) as bench, ExitStack() as stack:
        variables: dict[str, object]
        if point.work == "deduct":
            data.fund(bench)
            variables = {"owners": 1 if point.hot else data.OWNERS}
        else:
            subjects = 2 * point.clients if point.hot else bench.sized(50_000)
            data.listings(bench, "listings", subjects, one_user=point.hot)
            variables = {"subjects": subjects, "lifecycle": "listings"}
        bench.run("analyze")
        if point.old_snapshot:
            reader = stack.enter_context(connect(bench.dsn))
            reader.execute("begin isolation level repeatable read; select from weir.settings")
        load = bench.pgbench(point.work, None, True, **variables)
    return replace(load, per_second=load.per_second * (2 if point.work == "transition" else 1))
