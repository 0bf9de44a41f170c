"""A real HTTP server on loopback, and a client that hangs up."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from tests.support import wait_until


@contextmanager
def serving(app, **options):
    """Runs an application under uvicorn in a thread, and yields a client for it."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, **{"ws": "none", **options}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def unread(client, path):
    """Sends a request, reads nothing, and hangs up at the end of the block."""
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
        line.sendall(f"GET {path} HTTP/1.1\r\nHost: testserver\r\n\r\n".encode())
        yield


def is_all_settled(db):
    return db.value("select count(*) from weir.credit_holds where status = 'open'") == 0
