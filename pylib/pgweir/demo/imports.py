"""A rate-limited import that never overlaps itself, run by several workers as a group."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from pgweir import Jobs, RateLimited, WithoutOverlapping
from pgweir.demo.bursts import Connection

WORKERS, SUPPLIERS, IMPORTS, PER_SECOND = 3, 3, 24, 8
jobs = Jobs()


@jobs.job(
    middleware=[
        WithoutOverlapping(key="import_{supplier_id}", wait=True),
        RateLimited(max=PER_SECOND, window=1),
    ]
)
def import_products(supplier_id: int) -> None:
    """Imports nothing: it sleeps for 50 ms, and records when it ran and for which worker."""
    work = """
        insert into imports
        select %s, %s, acquired_at, statement_timestamp(), clock_timestamp()
        from weir.leases, pg_sleep(0.05) where key = %s"""
    arguments = supplier_id, os.getppid(), f"import_{supplier_id}"
    jobs.weir.run(lambda tx: tx.connection.execute(work, arguments))


@jobs.job
def summarize() -> str:
    """A sentence that counts the recorded imports and their suppliers."""
    query = "select count(*), count(distinct supplier_id) from imports"
    ((imports, suppliers),) = jobs.weir.run(lambda tx: tx.connection.execute(query).fetchall())
    return f"{imports} imports from {suppliers} suppliers"


@dataclass(frozen=True)
class ImportTally:
    """What the imports did. The peaks are per supplier at once, and in all per second."""

    done: int
    workers: int
    peak_overlap: int
    peak_rate: int
    summaries: list[str]


# The moment of a run's rate limit hit is not recorded, but it lies between the taking of its key
# and its start. So a run counts towards a second only if both of those fall inside that second.
_TALLY = """
select count(*), count(distinct worker_pid),
       max((select count(*) from imports b
            where b.supplier_id = a.supplier_id
              and b.started_at <= a.started_at and a.started_at < b.ended_at)),
       max((select count(*) from imports b
            where b.key_taken_at >= a.key_taken_at
              and b.started_at < a.key_taken_at + interval '1 second')),
       array(select return_value ->> 0 from weir.jobs where job = 'summarize')
from imports a"""


def run_imports(dsn: str, db: Connection) -> ImportTally:
    """Enqueues the imports, runs workers until the queue is empty, and reads what they did."""
    with jobs.group(then=summarize, using=db) as group:
        members = import_products.options(group=group).using(db)
        members.enqueue_many({"supplier_id": n % SUPPLIERS} for n in range(IMPORTS))
    command = [sys.executable, "-m", "pgweir", "worker", f"{__name__}:jobs", "--until-empty"]
    with ExitStack() as stack:
        workers = []
        for _ in range(WORKERS):
            environment = {**os.environ, "PGWEIR_DSN": dsn}
            workers.append(subprocess.Popen([*command, "--log-level=WARNING"], env=environment))
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.wait(120)
    return ImportTally(*db.execute(_TALLY).fetchall()[0])
