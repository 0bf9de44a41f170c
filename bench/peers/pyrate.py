from collections.abc import Callable, Iterator
from contextlib import contextmanager

from psycopg_pool import ConnectionPool
from pyrate_limiter import Duration, Limiter, PostgresBucket, Rate


@contextmanager
def acquiring(dsn: str, hits: int) -> Iterator[Callable[[], object]]:
    with (
        ConnectionPool(dsn, open=True) as pool,
        Limiter(PostgresBucket(pool, "bench", [Rate(hits, Duration.SECOND)])) as limiter,
    ):
        yield lambda: limiter.try_acquire("key")
