"""The jobs of the workload. Each run leaves a row."""

from pgweir import Jobs, WithoutOverlapping

jobs = Jobs()


def _record(job: str, key: object, lane: int | None) -> None:
    run = "insert into runs select %s, %s, %s, now(), clock_timestamp() from pg_sleep(0.001)"
    jobs.weir.run(lambda tx: tx.connection.execute(run, [job, str(key), lane]))


@jobs.job(max_attempts=50, backoff="0.1 seconds")
def index_listing(history_id: int, **_: str) -> None:
    _record("index_listing", history_id, None)


@jobs.job(
    max_attempts=50,
    backoff="0.1 seconds",
    middleware=[WithoutOverlapping("lane_{lane}", wait=True)],
)
def exclusive(key: str, lane: int) -> None:
    _record("exclusive", key, lane)
