import shutil
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from limits import RateLimitItemPerSecond
from limits.aio import storage as async_storage, strategies as async_strategies
from limits.storage import RedisStorage
from limits.strategies import MovingWindowRateLimiter
from redis.asyncio import ConnectionPool

from bench.harness import MissingPeer


@contextmanager
def redis_server() -> Iterator[str]:
    """Starts a private server, and gives its address."""
    if not shutil.which("redis-server"):
        raise MissingPeer("no redis-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            storage = RedisStorage(address := f"redis://127.0.0.1:{port}")
            while not storage.check() and server.poll() is None:
                time.sleep(0.05)
            yield address
        finally:
            server.terminate()


@contextmanager
def hitting(hits: int) -> Iterator[Callable[[str], bool]]:
    with redis_server() as address:
        limiter = MovingWindowRateLimiter(RedisStorage(address))
        limit = RateLimitItemPerSecond(hits)
        yield lambda key: limiter.hit(limit, key)


@asynccontextmanager
async def hitting_async(
    address: str, hits: int, callers: int
) -> AsyncIterator[Callable[[str], Awaitable[bool]]]:
    pool = ConnectionPool.from_url(address, max_connections=callers)
    storage = async_storage.RedisStorage(
        f"async+{address}", implementation="redispy", connection_pool=pool
    )
    limiter, limit = async_strategies.MovingWindowRateLimiter(storage), RateLimitItemPerSecond(hits)
    try:
        yield lambda key: limiter.hit(limit, key)
    finally:
        await pool.aclose()
