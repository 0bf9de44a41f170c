"""Times the upgrade of a format 1 ledger of 1,000,000 entries: `python -m bench.upgrade`."""

import time

from pgweir.cluster import Cluster
from pgweir.db.dsn import connect
from pgweir.schema import MIGRATIONS, migrate

BATCH = """
    select count(*) from weir.modify_credits_batch((
      select jsonb_agg(jsonb_build_object('owner', (n % 1000)::text, 'amount', 1))
      from generate_series(1, 10000) n))"""


def seconds_to_upgrade(batches: int) -> float:
    with Cluster() as cluster, connect(cluster.dsn()) as db:
        db.execute(min(MIGRATIONS.glob("*.sql")).read_bytes())
        for _ in range(batches):
            db.execute(BATCH)
        start = time.perf_counter()
        migrate(cluster.dsn())
        return time.perf_counter() - start


if __name__ == "__main__":
    for batches in (0, 100):
        print(f"{batches * 10_000:,} entries: {seconds_to_upgrade(batches):.2f} s", flush=True)
