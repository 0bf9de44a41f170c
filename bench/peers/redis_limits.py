import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from limits import RateLimitItemPerSecond
from limits.storage import RedisStorage
from limits.strategies import MovingWindowRateLimiter

from bench.harness import MissingPeer


@contextmanager
def hitting(hits: int) -> Iterator[Callable[[str], bool]]:
    if not shutil.which("redis-server"):
        raise MissingPeer("no redis-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            storage = RedisStorage(f"redis://127.0.0.1:{port}")
            while not storage.check() and server.poll() is None:
                time.sleep(0.05)
            limiter, limit = MovingWindowRateLimiter(storage), RateLimitItemPerSecond(hits)
            yield lambda key: limiter.hit(limit, key)
        finally:
            server.terminate()
