"""Each function drains a queue of empty async jobs, and returns jobs a second."""

import asyncio
import time
from typing import Any

import asyncpg
import procrastinate
import uvloop
from pgqueuer import Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

from bench.harness import Bench


def _rate(times: list[float], count: int) -> float:
    assert len(times) == count, "the peer did not run every job"
    return count / (times[-1] - times[0])


def drain_pgqueuer(bench: Bench, count: int, batch_size: int) -> float:
    async def drain() -> None:
        info = bench.db.info
        connection = await asyncpg.connect(
            host=info.host,
            port=info.port,
            user=info.user,
            password=info.password,
            database=info.dbname,
        )
        queries = Queries.from_asyncpg_connection(connection)
        await queries.install()
        await queries.enqueue(["empty"] * count, [None] * count, [0] * count)
        bench.run("analyze")
        manager = QueueManager(queries)

        @manager.entrypoint("empty")
        async def empty(job: Any) -> None:
            times.append(time.perf_counter())

        await manager.run(batch_size=batch_size, mode=QueueExecutionMode.drain)
        await queries.uninstall()
        await connection.close()

    times: list[float] = []
    uvloop.run(drain())
    return _rate(times, count)


def drain_procrastinate(bench: Bench, count: int) -> float:
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=bench.dsn))

    @app.task(name="empty")
    async def empty() -> None:
        times.append(time.perf_counter())

    async def drain() -> None:
        async with app.open_async():
            if not bench.run("select to_regclass('procrastinate_jobs')"):
                await app.schema_manager.apply_schema_async()
            await empty.batch_defer_async(*[{}] * count)
            bench.run("analyze")
            await app.run_worker_async(wait=False, concurrency=50, install_signal_handlers=False)

    times: list[float] = []
    asyncio.run(drain())
    return _rate(times, count)
