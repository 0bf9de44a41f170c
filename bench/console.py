"""How long the console's pages take on a large database, and how many rows they read."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from statistics import median
from urllib.parse import parse_qsl
from zoneinfo import ZoneInfo

import click
import httpx
import psycopg

from pgweir import Weir
from pgweir.cli.output import print_table
from pgweir.clock import Clock
from pgweir.cluster import Cluster
from pgweir.console import site
from pgweir.console.visits import Visit
from pgweir.contrib.console import Console, Operator
from pgweir.schema import migrate

# The rows that a parallel worker reads would not be counted.
_SETTINGS = {"shared_buffers": "2GB", "fsync": "off", "max_parallel_workers_per_gather": "0"}
_OWNERS = """
    select count(*) from generate_series(%(first)s::integer, %(first)s + 999) n, weir.subscribe(
      'user:' || n, case when n %% 1000 = 0 then 'rare' else 'usual' end) subscribed,
      weir.spend_rate_limit('requests:user:' || n, case when n %% 1000 = 0 then 1 else 60 end,
                            '100 days') spent"""
_ENTRIES = """
    select count(*) from weir.modify_credits_batch((
      select jsonb_agg(jsonb_build_object('owner', 'user:' || n %% %(owners)s, 'amount', -1))
      from generate_series(%(first)s::integer, %(first)s + 9999) n))"""
_JOBS = """
    insert into weir_private.jobs (
      created_at, run_at, finished_at, phase, priority, job, queue, args)
    select at, at, case when phase > 'running' then at end, phase, 0, 'job_' || n %% 20,
           'queue_' || n %% 4, jsonb_build_object('n', n)
    from generate_series(1, %(jobs)s) n, lateral (
      select now() - interval '23 hours' * (1 - n / %(jobs)s::float) as at, cast(case
        when n %% 10000 = 0 then 'buried' when n %% 100 = 1 then 'ready' else 'completed'
        end as weir_private.job_phase) as phase) made"""
_PAGES = [
    *("", "customers", "customers?q=user:777", "customers?q=:99999", "customer?owner=user:7"),
    *("plans", "plan?plan=rare", "books?month={month}&owner=user:7", "jobs", "job?job_id=7"),
    *("jobs?status=buried", "jobs?status=pending", "jobs?arg=n%3D5", "queues", "groups"),
    *("schedules", "limits", "limits?refusing=1", "limits?key=99999"),
    *("customers?q=:99999&all=1", "jobs?arg=n%3D5&all=1", "limits?key=99999&all=1"),
    *("plans?all=1", "books?month={month}"),
]
_ROWS_READ = """
    select relname, seq_tup_read + (
      select coalesce(sum(pg_stat_get_xact_tuples_returned(indexrelid)), 0) from pg_index
      where indrelid = relid)
    from pg_stat_xact_user_tables"""


def fill(dsn: str, owners: int) -> None:
    """Ten entries and ten jobs for each owner, the entries over two weeks."""
    with psycopg.connect(dsn, autocommit=True) as db, Weir(dsn) as weir:
        for name in ("usual", "rare"):
            weir.define_plan({"name": name, "allowances": {"default": {"amount": 1000}}})
        with Clock(dsn) as clock:
            step = (span := clock.now() - clock.set(clock.now() - timedelta(14))) / owners * 1000
            for first in range(0, owners, 1000):
                db.execute(_OWNERS, {"first": first})
            for first in range(0, 9 * owners, 10_000):
                db.execute(_ENTRIES, {"first": first, "owners": owners})
                clock.set(clock.now() + step)
        db.execute(_JOBS, {"jobs": 10 * owners})
        db.execute("vacuum analyze")
        for _ in range(span.days * 30):
            weir.sweep_step()


async def measure(dsn: str, page: str) -> tuple[int, str]:
    """The median of three times in milliseconds, and the most rows that it read of one table."""
    with psycopg.connect(dsn) as db, Weir(dsn) as weir:
        app = Console(weir, authorize=lambda request: Operator("bench", may_act=True))
        times = []
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            for _ in range(3):
                start = time.perf_counter()
                (await client.get(f"http://console/{page}")).raise_for_status()
                times.append(time.perf_counter() - start)
        name, _, query = page.partition("?")
        inside = weir.using(db)
        visit = Visit(
            inside,
            name or "overview",
            dict(parse_qsl(query)),
            lambda work: work(inside),
            "",
            lambda _: True,
            str,
            ZoneInfo("UTC"),
            ("", ""),
        )
        site.answer(visit, is_post=False)
        table, rows = max(db.execute(_ROWS_READ), key=lambda row: row[1])
    return round(1000 * median(times)), f"{rows:,} of {table}"


@click.command()
@click.option("--owners", type=click.IntRange(10_000), default=100_000, show_default=True)
def main(owners: int) -> None:
    """Fills a private server, and opens each page."""
    with Cluster(_SETTINGS) as cluster:
        migrate(dsn := cluster.dsn())
        fill(dsn, owners)
        month = f"{datetime.now(UTC) - timedelta(7):%Y-%m}"
        pages = [page.format(month=month) for page in _PAGES]
        rows = [(page or "overview", *asyncio.run(measure(dsn, page))) for page in pages]
    print_table(["page", "ms", "most rows read"], rows)


if __name__ == "__main__":
    main()
