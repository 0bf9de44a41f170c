"""Times the upgrade from format 1 with 1,000,000 entries or jobs: `python -m bench.upgrade`."""

import time

from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from pgweir.schema import migrate
from pgweir.schema.scripts import step_files

ENTRIES = """
    select count(*) from weir.modify_credits_batch((
      select jsonb_agg(jsonb_build_object('owner', (n % 1000)::text, 'amount', 1))
      from generate_series(1, 10000) n))"""
FINISHED_JOBS = """
    insert into weir_private.jobs (
      created_at, run_at, finished_at, phase, priority, job, queue, args)
    select now(), now(), now(), 'completed', 0, 'send', 'default', jsonb_build_object('to', n)
    from generate_series(1, 10000) n"""


def seconds_to_upgrade(batch: str, batches: int) -> float:
    with Cluster() as cluster, connect(cluster.dsn()) as db:
        db.execute(step_files()[1].read_bytes())
        for _ in range(batches):
            db.execute(batch.encode())
        start = time.perf_counter()
        migrate(cluster.dsn())
        return time.perf_counter() - start


if __name__ == "__main__":
    for rows, batch, batches in [
        ("rows", ENTRIES, 0),
        ("entries", ENTRIES, 100),
        ("finished jobs", FINISHED_JOBS, 100),
    ]:
        seconds = seconds_to_upgrade(batch, batches)
        print(f"{batches * 10_000:,} {rows}: {seconds:.2f} s", flush=True)
